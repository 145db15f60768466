// Reads detection_output's scores, and keeps for each anchor the key of its best candidate.
#pragma once

#include "core/detection_problem.h"
#include "core/order.h"
#include "cuda/class_row.cuh"

namespace detops::cuda {

// Ranks after every candidate.
template <class Key>
constexpr Key kNoKey = ~Key{0};

template <class Score>
struct SoftmaxTerms {
  Score peak, total;
};

// Covers the images of one pass, which it numbers from 0.
template <class Score>
struct ScoreTable {
  using Key = RankKey<Score>;

  DetectionProblem problem;
  int64_t first_image;
  Key* best;                   // [images, N]: no candidate that is left has a lower key
  Score* runner_up;            // [images, N]: no class but the best scores higher
  SoftmaxTerms<Score>* terms;  // [images, N], only for a softmax

  DETOPS_INLINE bool softmax() const { return problem.activation == Activation::kSoftmax; }

  DETOPS_DEVICE int64_t slot(int64_t image, int64_t anchor) const {
    return image * problem.num_anchors + anchor;
  }

  DETOPS_DEVICE int64_t offset(const View& view, int64_t image, int64_t anchor) const {
    return (first_image + image) * view.stride[0] + anchor * view.stride[1];
  }

  DETOPS_DEVICE uint32_t anchor_of(uint32_t index) const {
    return index / static_cast<uint32_t>(problem.num_classes);
  }

  DETOPS_DEVICE uint32_t label_of(uint32_t index) const {
    return index % static_cast<uint32_t>(problem.num_classes);
  }

  DETOPS_DEVICE SoftmaxTerms<Score> terms_of(int64_t image, int64_t anchor) const {
    return softmax() ? terms[slot(image, anchor)] : SoftmaxTerms<Score>{};
  }

  DETOPS_DEVICE Key key_of_score(uint32_t anchor, int label, Score score) const {
    const bool passes = score >= Score(problem.score_threshold);
    return passes ? rank_key(score, anchor * problem.num_classes + label) : kNoKey<Key>;
  }

  DETOPS_DEVICE Key key(uint32_t anchor, int label, Score raw, SoftmaxTerms<Score> row) const {
    if (label == problem.background || label >= problem.num_classes) return kNoKey<Key>;
    return key_of_score(anchor, label, activate(problem.activation, raw, row.peak, row.total));
  }

  // Of the anchor's candidates, only the best can have a lower key. It must have had one.
  DETOPS_DEVICE Key runner_up_key(int64_t image, uint32_t anchor) const {
    const bool has_others =
        problem.multi_label && problem.num_classes > 1 + (problem.background >= 0);
    return has_others ? key_of_score(anchor, 0, runner_up[slot(image, anchor)]) : kNoKey<Key>;
  }

  // The anchor must have had a candidate, or its terms mean nothing.
  DETOPS_DEVICE Key key_at(int64_t image, uint32_t index) const {
    const View& scores = problem.scores;
    const uint32_t anchor = anchor_of(index), label = label_of(index);
    const Score raw = scores.at<Score>(offset(scores, image, anchor) + label * scores.stride[2]);
    return key(anchor, label, raw, terms_of(image, anchor));
  }

  // Calls `visit(label, key)` on the candidates of one of the anchor's kLanes lanes.
  template <int kLanes, class Visit>
  DETOPS_DEVICE void for_each_candidate(int64_t image, uint32_t anchor, SoftmaxTerms<Score> terms,
                                        Visit visit) const {
    constexpr int kHeld = 8;  // each has its own copy of the activations' code
    ClassRow<Score, kLanes, kHeld> row(problem.scores, offset(problem.scores, image, anchor),
                                       problem.num_classes, true);
    row.scan([&](int label, Score raw) {
      const Key candidate = key(anchor, label, raw, terms);
      if (candidate != kNoKey<Key>) visit(label, candidate);
    });
  }
};

// kLanes adjacent lanes own one anchor of image y. Most anchors stop as soon as a bound shows that
// no class reaches the threshold, and most others, past a softmax's sum, activate only their two
// highest scores.
template <class Score, int kLanes>
DETOPS_KERNEL(kRowThreads)
void score_anchors(ScoreTable<Score> table) {
  using Key = RankKey<Score>;
  const DetectionProblem& problem = table.problem;
  const int64_t image = blockIdx.y, anchor = grid_thread() / kLanes;
  const View& mask = problem.anchor_mask;
  const int background = problem.background;
  const bool exists = anchor < problem.num_anchors;
  ClassRow<Score, kLanes> row(
      problem.scores, table.offset(problem.scores, image, anchor), problem.num_classes,
      exists && (!mask || mask.as<uint8_t>()[table.offset(mask, image, anchor)]));

  Score highest = -kInfinity<Score>;
  row.scan([&](int label, Score raw) {
    if (label != background) highest = max(highest, raw);
  });
  highest = warp_reduce<kLanes>(highest, Max{});
  SoftmaxTerms<Score> terms = {highest, 1};
  const auto bound = [&](Score raw) {
    return activation_bound(problem.activation, raw, terms.peak, terms.total);
  };

  if (table.softmax()) {
    if (row.wanted && background >= 0) terms.peak = max(highest, row.at(background));
    row.wanted &= bound(highest) >= Score(problem.score_threshold);  // the total is at least 1
    terms.total = row.sum([&](int, Score raw) { return exp(raw - terms.peak); });
  }
  const Score highest_bound = bound(highest);
  row.wanted &= highest_bound >= Score(problem.score_threshold);

  int top_label = INT32_MAX, ties = 0;
  Score second = -kInfinity<Score>;
  row.scan([&](int label, Score raw) {
    const bool is_top = (raw == highest) & (label != background);
    top_label = is_top ? min(top_label, label) : top_label;
    ties += is_top;
    second = (raw < highest) & (label != background) ? max(second, raw) : second;
  });
  top_label = warp_reduce<kLanes>(top_label, Min{});
  ties = warp_reduce<kLanes>(ties, Sum{});
  const Score second_bound = bound(warp_reduce<kLanes>(second, Max{}));

  // Distinct logits can activate to one score, and then the lowest label of all is the best.
  Key best = kNoKey<Key>;
  const Score top_score = activate(problem.activation, highest, terms.peak, terms.total);
  if (row.wanted && second_bound < top_score) {
    best = table.key_of_score(anchor, top_label, top_score);
  } else if (row.wanted) {
    table.template for_each_candidate<kLanes>(image, anchor, terms,
                                              [&](int, Key key) { best = min(best, key); });
  }
  best = warp_reduce<kLanes>(best, Min{});

  if (!exists || threadIdx.x % kLanes) return;
  const int64_t slot = table.slot(image, anchor);
  table.best[slot] = best;
  table.runner_up[slot] = ties > 1 ? highest_bound : second_bound;
  if (table.softmax()) table.terms[slot] = terms;
}

template <class Score>
ScoreTable<Score> make_score_table(Context& context, const DetectionProblem& problem,
                                   int64_t first_image, int64_t images) {
  ScoreTable<Score> table = {problem, first_image, nullptr, nullptr, nullptr};
  const int64_t anchors = problem.num_anchors;
  context.carve([&](Workspace& workspace) {
    table.best = workspace.take<RankKey<Score>>(images * anchors);
    table.runner_up = workspace.take<Score>(images * anchors);
    table.terms = workspace.take<SoftmaxTerms<Score>>(table.softmax() ? images * anchors : 0);
  });
  with_row_lanes(problem.scores, problem.num_classes, [&](auto lanes) {
    launch(context, score_anchors<Score, decltype(lanes)::value>,
           {ceil_div(anchors * lanes, kRowThreads), images}, kRowThreads, table);
  });
  return table;
}

}  // namespace detops::cuda

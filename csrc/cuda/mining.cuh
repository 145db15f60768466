// Keeps each image's hardest negatives, and marks the others as ignored.
#pragma once

#include "core/mining.h"
#include "core/multibox_target_problem.h"
#include "cuda/block/select.cuh"
#include "cuda/class_row.cuh"
#include "cuda/for_each.cuh"

namespace detops::cuda {

constexpr int kCutThreads = 1024;

template <class S>
struct Negatives {
  // No hardness has these rank bits, as every NaN's are zero.
  static constexpr BitsOf<S> kNoCandidate = ~BitsOf<S>{0};

  MultiboxTargetProblem problem;
  BitsOf<S>* ranks;  // [B, A]
  RankKey<S>* ends;  // [B]: the lowest key that is not kept

  static DETOPS_DEVICE RankKey<S> key(BitsOf<S> rank, uint32_t anchor) {
    return RankKey<S>{rank} << kKeyIndexBits | anchor;
  }
};

// kLanes adjacent lanes own one anchor, and add in the order of kSoftmaxSums.
template <class S, int kLanes>
DETOPS_KERNEL(kRowThreads)
void rank_negatives(Negatives<S> negatives) {
  const MultiboxTargetProblem& problem = negatives.problem;
  const uint32_t i = grid_thread() / kLanes, anchors = problem.num_anchors;
  const bool exists = i < problem.num_images * anchors;
  ClassRow<S, kLanes> row(problem.cls_logits,
                          exists ? problem.logits_offset(i / anchors, i % anchors) : 0,
                          problem.num_classes, exists && problem.matched_gt[i] == kNegative);
  const int background = problem.background;

  S largest = -kInfinity<S>;
  row.scan([&](int label, S logit) {
    if (label != background) largest = max(largest, logit);
  });
  const S shift = logit_shift(warp_reduce<kLanes>(largest, Max{}));
  const S sum =
      row.sum([&](int label, S logit) { return label == background ? 0 : exp(logit - shift); });

  if (!exists || threadIdx.x % kLanes) return;
  negatives.ranks[i] = row.wanted ? rank_bits(hardness_from_sum(sum, shift, row.at(background)))
                                  : Negatives<S>::kNoCandidate;
}

// A block owns one image.
template <class S>
DETOPS_KERNEL(kCutThreads)
void cut_negatives(Negatives<S> negatives) {
  using Key = RankKey<S>;
  const MultiboxTargetProblem& problem = negatives.problem;
  const int64_t image = blockIdx.x;
  const int anchors = problem.num_anchors;
  const BitsOf<S>* ranks = negatives.ranks + image * anchors;
  const int64_t keep = negatives_to_keep(problem.num_pos[image], problem.negative_ratio,
                                         problem.min_negatives, anchors);
  const auto for_each_key = [&](auto visit) {
    for (int i = threadIdx.x; i < anchors; i += kCutThreads) {
      if (ranks[i] != Negatives<S>::kNoCandidate) visit(Negatives<S>::key(ranks[i], i));
    }
  };
  const Key end = keep ? min(block_select<Key>(keep, 0, for_each_key), ~Key{1}) + 1 : 0;
  if (threadIdx.x == 0) negatives.ends[image] = end;
}

template <class S>
struct IgnoreEasyNegatives {
  Negatives<S> negatives;

  DETOPS_DEVICE void operator()(uint32_t i) const {
    const MultiboxTargetProblem& problem = negatives.problem;
    const uint32_t anchors = problem.num_anchors;
    const BitsOf<S> rank = negatives.ranks[i];
    if (rank == Negatives<S>::kNoCandidate) return;
    if (Negatives<S>::key(rank, i % anchors) < negatives.ends[i / anchors]) return;
    problem.matched_gt[i] = kIgnored;
    problem.cls_target[i] = problem.ignore_label;
  }
};

// The outputs must be complete but for this, with every candidate a negative.
template <class S>
void mine_negatives(Context& context, const MultiboxTargetProblem& problem) {
  const int64_t count = problem.num_images * problem.num_anchors;
  Negatives<S> negatives = {problem, nullptr, nullptr};
  context.carve([&](Workspace& workspace) {
    negatives.ranks = workspace.take<BitsOf<S>>(count);
    negatives.ends = workspace.take<RankKey<S>>(problem.num_images);
  });
  with_row_lanes(problem.cls_logits, problem.num_classes, [&](auto lanes) {
    launch(context, rank_negatives<S, decltype(lanes)::value>, ceil_div(count * lanes, kRowThreads),
           kRowThreads, negatives);
  });
  launch(context, cut_negatives<S>, problem.num_images, kCutThreads, negatives);
  for_each(context, count, IgnoreEasyNegatives<S>{negatives});
}

}  // namespace detops::cuda

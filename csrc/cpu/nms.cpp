// nms and nms_padded: rank the boxes, as few as max_output allows, and suppress.
#include "core/nms_problem.h"
#include "cpu/dispatch.h"
#include "cpu/few_boxes.h"
#include "cpu/read.h"
#include "cpu/shortlist.h"
#include "cpu/survivors.h"

namespace detops::cpu::DETOPS_ISA {
namespace {

constexpr int64_t kBoxesPerTask = 16384;
constexpr int64_t kBoxesWorthThreads = 512;

template <class Score>
void offer_boxes(const NmsProblem& problem, int64_t image, Shortlist<Score>& shortlist) {
  constexpr int kLine = 512, kWidth = kLanes<Score>;
  const View &scores = problem.scores, &labels = problem.labels;
  const bool has_padding = problem.padded && labels;
  Score scratch[kLine];
  for (int64_t first = 0; first < problem.num_boxes; first += kLine) {
    const int64_t count = min<int64_t>(kLine, problem.num_boxes - first);
    const int64_t offset = image * scores.stride[0] + first * scores.stride[1];
    const Score* line = read_line(scores, offset, scores.stride[1], count, scratch);
    for (int64_t i = 0; i < count; i += kWidth) {
      const int64_t index = first + i;
      const Vec<Score> tile = load_first(line + i, count - i, Score{0});
      uint32_t lanes = shortlist.may_enter(tile, index);
      if (!problem.filter_scores) lanes |= lanes_where(tile != tile);
      lanes &= first_lanes<Score>(count - i);
      for (uint32_t rest = has_padding ? lanes : 0; rest; rest &= rest - 1) {
        const int lane = lowest_lane(rest);
        const int64_t at = image * labels.stride[0] + (index + lane) * labels.stride[1];
        lanes ^= uint32_t{labels.at<int64_t>(at) < 0} << lane;
      }
      if (lanes) shortlist.offer(tile, lanes, index, 1);
    }
  }
}

template <class S, class Key>
void gather(const NmsProblem& problem, int64_t image, const Key* keys, int64_t count,
            Survivors<S, Key>& survivors, const Pool& pool) {
  survivors.make_room(count);
  const int64_t start = survivors.size;
  parallel_ranges(pool, count, kBoxesPerTask, [&](int64_t begin, int64_t end) {
    const View boxes = problem.boxes, labels = problem.labels;
    Key* __restrict ranked_keys = &survivors.keys[start];
    Box<S>* __restrict ranked_boxes = &survivors.boxes[start];
    const int64_t first_box = image * boxes.stride[0], first_label = image * labels.stride[0];
    const auto gather_boxes = [&](auto box_at) {
      for (int64_t i = begin; i < end; ++i) {
        ranked_keys[i] = keys[i];
        ranked_boxes[i] = box_at(first_box + key_index(keys[i]) * boxes.stride[1]);
      }
    };
    // The usual types get loops of their own, which are three times as fast.
    if (boxes.dtype == kDTypeOf<S> && boxes.stride[2] == 1) {
      gather_boxes(
          [&](int64_t offset) { return *reinterpret_cast<const Box<S>*>(boxes.as<S>() + offset); });
    } else {
      gather_boxes([&](int64_t offset) { return boxes.box_at<S>(offset, boxes.stride[2]); });
    }
    if (!labels) return;
    uint64_t* __restrict ranked_labels = &survivors.labels[start];
    const auto gather_labels = [&](auto bits_at) {
      for (int64_t i = begin; i < end; ++i) {
        ranked_labels[i] =
            bits_at(first_label + key_index(keys[i]) * labels.stride[1], key_index(keys[i]));
      }
    };
    if (labels.dtype == DType::kInt64) {
      gather_labels([&](int64_t offset, uint32_t) { return labels.as<uint64_t>()[offset]; });
    } else {
      gather_labels(
          [&](int64_t offset, uint32_t index) { return label_bits(labels, offset, index); });
    }
  });
}

// Returns how many it wrote to `indices`.
template <class S, class Score>
int64_t sort_and_suppress(const NmsProblem& problem, int64_t image, int64_t* indices,
                          const Pool& pool) {
  const int64_t limit = problem.max_output;
  const Score lowest = problem.filter_scores ? problem.score_threshold : -kInfinity<double>;
  Shortlist<Score> shortlist(lowest);
  Survivors<S, RankKey<Score>> survivors(static_cast<bool>(problem.labels));
  for (int64_t ranked = 0; survivors.size < limit && !shortlist.exhausted();) {
    shortlist.begin_round(round_size(limit - survivors.size, ranked, survivors.size),
                          problem.num_boxes);
    offer_boxes(problem, image, shortlist);
    const auto* keys = shortlist.end_round(true, pool);
    gather(problem, image, keys, shortlist.size(), survivors, pool);
    survivors.admit(shortlist.size(), {problem.iou_threshold, 1, limit}, pool);
    ranked += shortlist.size();
  }

  const int64_t count = min(survivors.size, limit);
  for (int64_t i = 0; i < count; ++i) indices[i] = key_index(survivors.keys[i]);
  return count;
}

template <class S, class Score>
void solve_image(const NmsProblem& problem, int64_t image, const Pool& pool) {
  const int64_t limit = problem.max_output;
  int64_t* indices = problem.indices + image * limit;
  int64_t count = -1;
  if (FewBoxes::suits(problem))
    count = FewBoxes(problem, image).suppress(problem.iou_threshold, limit, indices);
  if (count < 0) count = sort_and_suppress<S, Score>(problem, image, indices, pool);
  for (int64_t i = count; problem.padded && i < limit; ++i) indices[i] = -1;
  problem.counts[image] = count;
}

}  // namespace

template <>
void solve(const NmsProblem& problem, const Pool& pool) {
  const bool worth_threads = problem.num_images * problem.num_boxes >= kBoxesWorthThreads;
  with_compute_type(problem.boxes.dtype, [&](auto coordinate) {
    with_compute_type(problem.scores.dtype, [&](auto score) {
      for_each_image(worth_threads ? pool : Pool{}, problem.num_images,
                     problem.num_boxes >= 8 * kBoxesPerTask,
                     [&](int64_t image, const Pool& threads) {
                       solve_image<decltype(coordinate), decltype(score)>(problem, image, threads);
                     });
    });
  });
}

}  // namespace detops::cpu::DETOPS_ISA

// NMS without a sort, for few boxes in fewer clusters: take the best that is left, and strike out
// all that it suppresses.
#pragma once

#include "core/nms_problem.h"
#include "core/order.h"
#include "cpu/box_lanes.h"
#include "cpu/read.h"

namespace detops::cpu::DETOPS_ISA {

class FewBoxes {
 public:
  static bool suits(const NmsProblem& problem) {
    return problem.num_boxes <= kMaxBoxes && !problem.labels && !problem.filter_scores &&
           problem.boxes.dtype != DType::kFloat64 && problem.scores.dtype != DType::kFloat64;
  }

  FewBoxes(const NmsProblem& problem, int64_t image) : count_(problem.num_boxes) {
    const View &boxes = problem.boxes, &scores = problem.scores;
    boxes_ = read_boxes(boxes, image * boxes.stride[0], boxes.stride[1], boxes.stride[2], count_,
                        box_scratch_);
    float scratch[kMaxBoxes];
    const float* line =
        read_line(scores, image * scores.stride[0], scores.stride[1], count_, scratch);
    for (int first = 0; first < count_; first += kWidth) {
      Tile& tile = tiles_[first / kWidth];
      tile.boxes = load_boxes(boxes_ + first, count_ - first);
      tile.area = area(tile.boxes);
      // AVX2 only compares signed lanes.
      const Ints ranks = (Ints)rank_bits(load_first(line + first, count_ - first, 0.f)) ^ INT32_MIN;
      tile.ranks = lane_numbers<int32_t>() < count_ - first ? ranks : kGone;
    }
  }

  // Returns how many it wrote to `kept`, or -1 once so many are kept that sorting would be faster.
  int64_t suppress(double iou_threshold, int64_t limit, int64_t* kept) {
    const float threshold = iou_threshold_as<float>(iou_threshold);
    int best = strike([](const Tile&, Ints) { return Ints{}; });
    int64_t size = 0;
    for (; best >= 0 && size < limit; ++size) {
      if (size >= kFreeRounds && size % kFreeRounds == 0 && !pays_off(size)) return -1;
      kept[size] = best;
      const Box<V> box = splat_box<V>(boxes_[best]);
      const V box_area = area(box);
      best = strike([&](const Tile& tile, Ints indices) {
        return (iou(box, box_area, tile.boxes, tile.area) > threshold) | (indices == best);
      });
    }
    return size;
  }

 private:
  using V = Vec<float>;
  using Ints = Vec<int32_t>;
  static constexpr int kWidth = kLanes<float>, kMaxBoxes = 128;
  static constexpr int kFreeRounds = 2, kMaxRounds = 24;
  static constexpr int32_t kGone = INT32_MAX;  // no score ranks this low

  struct Tile {
    Box<V> boxes;
    V area;
    Ints ranks;
  };

  // Removes the boxes that are `struck`, and returns the best of the rest, or -1.
  template <class Struck>
  DETOPS_INLINE int strike(Struck struck) {
    Ints best_ranks = Ints{} + kGone, best_indices{}, indices = lane_numbers<int32_t>();
    for (int i = 0; i * kWidth < count_; ++i, indices += kWidth) {
      const Ints ranks = tiles_[i].ranks = struck(tiles_[i], indices) ? kGone : tiles_[i].ranks;
      best_indices = ranks < best_ranks ? indices : best_indices;
      best_ranks = min(best_ranks, ranks);
    }
    const Ints lowest = fold_lanes(best_ranks, [](Ints a, Ints b) { return min(a, b); });
    if (lowest[0] == kGone) return -1;
    int best = kMaxBoxes;
    for (uint32_t tied = lanes_where(best_ranks == lowest); tied; tied &= tied - 1) {
      best = min<int>(best, best_indices[lowest_lane(tied)]);
    }
    return best;
  }

  // Whether, at the rate so far, all boxes are gone within kMaxRounds.
  DETOPS_INLINE bool pays_off(int64_t rounds) const {
    int left = 0;
    for (int i = 0; i * kWidth < count_; ++i) {
      left += __builtin_popcount(lanes_where(tiles_[i].ranks != kGone));
    }
    return rounds * count_ <= kMaxRounds * (count_ - left);
  }

  const int count_;
  const Box<float>* boxes_;
  Tile tiles_[kMaxBoxes / kWidth];
  Box<float> box_scratch_[kMaxBoxes];
};

}  // namespace detops::cpu::DETOPS_ISA

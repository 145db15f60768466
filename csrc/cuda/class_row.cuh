// One anchor's scores, read by a few adjacent lanes.
#pragma once

#include "core/math.h"
#include "core/narrow.h"
#include "cuda/block/warp.cuh"

namespace detops::cuda {

constexpr int kRowThreads = 256;

// Calls `function` with the number of lanes for a row, as a constant. With 4, a warp reads 4
// classes of 8 anchors at a time, which suits both layouts. With 16, fewer long rows are open at
// once, so that a second pass finds them in the caches.
template <class Function>
void with_row_lanes(const View& scores, int64_t classes, Function function) {
  if (classes > 192 && scores.stride[2] == 1) {
    function(std::integral_constant<int, 16>{});
  } else {
    function(std::integral_constant<int, 4>{});
  }
}

// A lane holds kHeld scores in registers, so a row of up to kLanes * kHeld is read only once. The
// row is padded with -inf to a multiple of kSoftmaxSums classes.
template <class Score, int kLanes, int kHeld = 96 / sizeof(Score)>
class ClassRow {
 public:
  // `scores` is [images, anchors, classes].
  DETOPS_DEVICE ClassRow(const View& scores, int64_t offset, int classes, bool wanted)
      : wanted(wanted), scores_(scores), offset_(offset), classes_(classes) {}

  bool wanted;  // if not, the lanes read nothing, but still take part in the reductions

  DETOPS_DEVICE Score at(int label) const {
    return scores_.at<Score>(offset_ + label * scores_.stride[2]);
  }

  // Calls `visit(label, raw)` on this lane's classes and padding. Going backwards, it ends where
  // `sum` starts.
  template <class Visit>
  DETOPS_DEVICE void scan(Visit visit) {
    for (int first = (classes_ - 1) / kChunk * kChunk; wanted && first >= 0; first -= kChunk) {
      hold(first);
      for_each_slot([&](int slot) { visit(label_of(slot), held_[slot]); });
    }
  }

  // Adds `term(label, raw)` in the order of kSoftmaxSums. The whole warp must make the call.
  template <class Term>
  DETOPS_DEVICE Score sum(Term term) {
    Score sums[kTurns] = {};
    for (int first = 0; wanted && first < classes_; first += kChunk) {
      hold(first);
      for_each_slot([&](int slot) { sums[slot % kTurns] += term(label_of(slot), held_[slot]); });
    }
    DETOPS_UNROLL
    for (Score& part : sums) part = warp_reduce<kLanes>(part, Sum{});
    return pairwise_sum<kTurns>(sums);
  }

 private:
  static constexpr int kTurns = kSoftmaxSums / kLanes, kChunk = kLanes * kHeld;

  DETOPS_DEVICE int label_of(int slot) const {
    return first_held_ + static_cast<int>(threadIdx.x % kLanes) + slot * kLanes;
  }

  // Once this is unrolled, every slot is a register.
  template <class Function>
  DETOPS_DEVICE void for_each_slot(Function function) const {
    DETOPS_UNROLL
    for (int first = 0; first < kHeld; first += kTurns) {
      if (first * kLanes >= classes_ - first_held_) break;
      DETOPS_UNROLL
      for (int turn = 0; turn < kTurns; ++turn) function(first + turn);
    }
  }

  template <class Element>
  DETOPS_DEVICE void load(Element (&elements)[kHeld], Element padding) const {
    const int64_t stride = scores_.stride[2], start = offset_ + label_of(0) * stride;
    const int left = classes_ - label_of(0);
    DETOPS_UNROLL
    for (int slot = 0; slot < kHeld; ++slot) {
      elements[slot] =
          slot * kLanes < left ? scores_.as<Element>()[start + slot * kLanes * stride] : padding;
    }
  }

  DETOPS_DEVICE void hold(int first) {
    if (first == first_held_) return;
    first_held_ = first;
    if (sizeof(Score) == 8 || scores_.dtype == DType::kFloat32) {
      return load(held_, -kInfinity<Score>);
    }
    // Widening each on arrival would make the loads wait for memory one after another.
    const bool is_float16 = scores_.dtype == DType::kFloat16;
    uint16_t halves[kHeld];
    load<uint16_t>(halves, is_float16 ? narrow_to_float16(-kInfinity<float>)
                                      : narrow_to_bfloat16(-kInfinity<float>));
    if (is_float16) {
      for_each_slot([&](int slot) { held_[slot] = widen_float16(halves[slot]); });
    } else {
      for_each_slot([&](int slot) { held_[slot] = widen_bfloat16(halves[slot]); });
    }
  }

  const View& scores_;
  const int64_t offset_;
  const int classes_;
  int first_held_ = -1;
  Score held_[kHeld];
};

}  // namespace detops::cuda

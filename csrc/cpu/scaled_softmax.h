// The scaled softmax of a tile of anchors whose shifts and sums are known.
#pragma once

#include "core/math.h"
#include "cpu/runtime.h"
#include "cpu/simd.h"

namespace detops::cpu::DETOPS_ISA {

// A tile is kLanes rows, end to end. Vectors run across the rows' ends, so no lane is wasted.
template <class S>
class ScaledSoftmax {
 public:
  using V = Vec<S>;
  static constexpr int kWidth = kLanes<S>;

  explicit ScaledSoftmax(int64_t classes) : classes_(classes), rows_(kWidth * classes) {
    for (int row = 0; row < kWidth; ++row) {
      BitsOf<S>* const values = &rows_[row * classes];
      for (int64_t c = 0; c < classes; ++c) values[c] = row;
    }
  }

  // Writes exp(logit - shift) * scale, where lane i of those two is for row i. `out` may be
  // `logits`. Each prefetcher is called once for each class.
  template <class... Prefetchers>
  void write(const S* logits, V shifts, V scales, S* out, const Prefetchers... prefetchers) const {
    const BitsOf<S>* const rows = rows_.data();
    for_each_abreast(classes_, [&](int64_t first, auto count) __attribute__((always_inline)) {
      constexpr int kCount = decltype(count)::value;
      V terms[kCount];
#pragma GCC unroll 8
      for (int k = 0; k < kCount; ++k) {
        const int64_t at = (first + k) * kWidth;
        terms[k] = quick_exp(load(logits + at) - pick_lanes(shifts, load(rows + at)));
      }
#pragma GCC unroll 8
      for (int k = 0; k < kCount; ++k) {
        const int64_t at = (first + k) * kWidth;
        store(out + at, terms[k] * pick_lanes(scales, load(rows + at)));
      }
#pragma GCC unroll 1  // or each address would want a register
      for (int64_t c = first; c < first + kCount; ++c) (prefetchers(c), ...);
    });
  }

 private:
  const int64_t classes_;
  const Buffer<BitsOf<S>> rows_;  // of each value in a tile
};

}  // namespace detops::cpu::DETOPS_ISA

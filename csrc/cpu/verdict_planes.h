// Verdicts as planes that each hold one byte of every row, so that a slot's bits fill narrow lanes.
#pragma once

#include "core/metric_matching.h"
#include "cpu/transpose.h"

namespace detops::cpu::DETOPS_ISA {

template <int64_t kRows>
class VerdictPlanes {
 public:
  // Bit `slot % 8` of each byte is the slot's.
  DETOPS_INLINE uint8_t* true_positive(int slot) { return bytes_[slot / 8]; }
  DETOPS_INLINE uint8_t* ignored(int slot) { return bytes_[kPlanes / 2 + slot / 8]; }

  void clear(int64_t count) {
    for (auto& plane : bytes_) __builtin_memset(plane, 0, round_up(count, kWidth));
  }

  void read(const metrics::Verdict* verdicts, int64_t count) {
    for (int64_t first = 0; first < count; first += kWidth) {
      metrics::Verdict tail[kWidth];
      const metrics::Verdict* rows = verdicts + first;
      if (count - first < kWidth) {
        for (int i = 0; i < kWidth; ++i) tail[i] = rows[min<int64_t>(i, count - first - 1)];
        rows = tail;
      }
      Vec<uint8_t> vectors[kPlanes];
#pragma GCC unroll 16
      for (int k = 0; k < kPlanes; ++k) {
        vectors[k] = load_pieces<uint8_t>([=](int piece) __attribute__((always_inline)) {
          return reinterpret_cast<const uint8_t*>(rows + piece * kPlanes + k);
        });
      }
      transpose_squares<uint8_t>(vectors);
#pragma GCC unroll 16
      for (int k = 0; k < kPlanes; ++k) store(bytes_[k] + first, vectors[k]);
    }
  }

  void write(metrics::Verdict* verdicts, int64_t count) const {
    for (int64_t first = 0; first < count; first += kWidth) {
      Vec<uint8_t> vectors[kPlanes];
#pragma GCC unroll 16
      for (int k = 0; k < kPlanes; ++k) vectors[k] = load(bytes_[k] + first);
      transpose_squares<uint8_t>(vectors);
      metrics::Verdict tail[kWidth], *const rows = count - first < kWidth ? tail : verdicts + first;
#pragma GCC unroll 16
      for (int k = 0; k < kPlanes; ++k) {
        const auto address = [=](int piece) __attribute__((always_inline)) {
          return reinterpret_cast<uint8_t*>(rows + piece * kPlanes + k);
        };
        store_pieces<uint8_t>(address, vectors[k]);
      }
      for (int64_t i = first; rows == tail && i < count; ++i) verdicts[i] = tail[i - first];
    }
  }

 private:
  static constexpr int kPlanes = sizeof(metrics::Verdict), kWidth = kLanes<uint8_t>;
  static_assert(kPlanes == kPieceLanes<uint8_t> && kRows % kWidth == 0);

  alignas(64) uint8_t bytes_[kPlanes][kRows];
};

}  // namespace detops::cpu::DETOPS_ISA

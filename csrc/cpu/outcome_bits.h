// The outcomes as bit sets along the curves' order, where counting them takes a popcount.
#pragma once

#include "core/detection_accumulate_problem.h"
#include "cpu/row_order.h"

namespace detops::cpu::DETOPS_ISA {

DETOPS_INLINE int64_t count_bits(uint64_t word) { return __builtin_popcountll(word); }

// Bit i of a set stands for row order[i]. Bits from position `count` on mean nothing.
class OutcomeBits {
 public:
  OutcomeBits(const DetectionAccumulateProblem& problem, int64_t count, const Pool& pool)
      : problem_(problem),
        count_(count),
        slots_(problem.num_ranges * problem.num_thresholds),
        words_(count / 64 + 1),
        sets_(2 * (slots_ + problem.num_caps) * words_) {
    // Moving rows is the dear part, so each move carries the outcomes of 16 slots. Each cap rides
    // along as one more slot, whose true positives are the rows within it.
    const int64_t all_slots = slots_ + problem.num_caps;
    const Buffer<uint32_t> packed(problem.preds.count);
    for (int64_t slot = 0; slot < all_slots; slot += kPackedSlots) {
      const int64_t slots = min(kPackedSlots, all_slots - slot);
      parallel_ranges(pool, problem.preds.count, 2 * kRowsPerPart, [&](int64_t begin, int64_t end) {
        for (; begin < end; begin += kTile) {
          pack(slot, slots, begin, min(kTile, end - begin), &packed[begin]);
        }
      });
      parallel_ranges(pool, words_, kWordsPerTask, [&](int64_t begin, int64_t end) {
        for (; begin < end; begin += kTile / 64) {
          spread(packed.data(), slot, slots, begin, min(kTile / 64, end - begin));
        }
      });
    }
  }

  DETOPS_INLINE int64_t words() const { return words_; }

  DETOPS_INLINE const uint64_t* true_positives(int64_t range, int64_t threshold) const {
    return &sets_[2 * (range * problem_.num_thresholds + threshold) * words_];
  }

  // True and false positives.
  DETOPS_INLINE const uint64_t* counted(int64_t range, int64_t threshold) const {
    return true_positives(range, threshold) + words_;
  }

  DETOPS_INLINE const uint64_t* within_cap(int64_t cap) const {
    return &sets_[2 * (slots_ + cap) * words_];
  }

 private:
  static constexpr int64_t kPackedSlots = 16, kTile = 1024, kWordsPerTask = 128;

  DETOPS_INLINE const uint8_t* read_outcomes(int64_t slot, int64_t begin, int64_t count,
                                             uint8_t* scratch) const {
    const View& outcome = problem_.outcome;
    const int64_t range = slot / problem_.num_thresholds,
                  threshold = slot % problem_.num_thresholds;
    const uint8_t* line = outcome.as<uint8_t>() + range * outcome.stride[0] +
                          threshold * outcome.stride[1] + begin * outcome.stride[2];
    if (outcome.stride[2] == 1) {
      // More lines are read in turn than the processor follows by itself.
      for (int64_t j = 0; j < count; j += 64) __builtin_prefetch(line + kTile + j);
      return line;
    }
    for (int64_t j = 0; j < count; ++j) scratch[j] = line[j * outcome.stride[2]];
    return scratch;
  }

  DETOPS_INLINE const int32_t* read_ranks(int64_t begin, int64_t count, int32_t* scratch) const {
    const View& rank = problem_.rank;
    if (rank.dtype == DType::kInt32 && rank.stride[0] == 1) return rank.as<int32_t>() + begin;
    for (int64_t j = 0; j < count; ++j) scratch[j] = problem_.rank_of(begin + j);
    return scratch;
  }

  // Bit 2i of a row says whether it is a true positive in slot i, bit 2i + 1 whether it counts.
  void pack(int64_t first_slot, int64_t slots, int64_t begin, int64_t count,
            uint32_t* __restrict packed) const {
    uint8_t bytes[4][kTile], scratch[kTile];
    int32_t rank_scratch[kTile];
    const int32_t* ranks =
        first_slot + slots > slots_ ? read_ranks(begin, count, rank_scratch) : nullptr;
    for (auto& quarter : bytes) __builtin_memset(quarter, 0, count);
    for (int64_t i = 0; i < slots; ++i) {
      const uint8_t* line = scratch;
      if (first_slot + i < slots_) {
        line = read_outcomes(first_slot + i, begin, count, scratch);
      } else {
        const int32_t cap = problem_.caps[first_slot + i - slots_];
        for (int64_t j = 0; j < count; ++j)
          scratch[j] = ranks[j] < cap ? metrics::kTruePositive : 0;
      }
      const uint8_t hit = 1 << i % 4 * 2, counts = 2 * hit;
      uint8_t* __restrict quarter = bytes[i / 4];
      for (int64_t j = 0; j < count; ++j) {
        quarter[j] |= (line[j] == metrics::kTruePositive ? hit : 0) |
                      (line[j] < metrics::kIgnored ? counts : 0);
      }
    }
    for (int64_t j = 0; j < count; ++j) {
      packed[j] = bytes[0][j] | bytes[1][j] << 8 | bytes[2][j] << 16 | uint32_t{bytes[3][j]} << 24;
    }
  }

  // Fills `words` words of the slots' sets, from `word` on.
  void spread(const uint32_t* packed, int64_t first_slot, int64_t slots, int64_t word,
              int64_t words) const {
    alignas(64) uint32_t rows[kTile];
    alignas(64) uint8_t quarter[kTile];
    const int64_t* order = problem_.order + 64 * word;
    const int64_t size = 64 * words, known = min(size, count_ - 64 * word);
#pragma GCC unroll 8
    for (int64_t i = 0; i < known; ++i) rows[i] = packed[order[i]];
    for (int64_t i = known; i < size; ++i) rows[i] = 0;
    for (int bit = 0; bit < 2 * slots; ++bit) {
      for (int64_t i = 0; bit % 8 == 0 && i < size; ++i) quarter[i] = rows[i] >> bit;
      uint64_t* __restrict set = &sets_[(2 * first_slot + bit) * words_ + word];
      for (int64_t i = 0; i < words; ++i) set[i] = bit_of_each_byte(quarter + 64 * i, bit % 8);
    }
  }

  const DetectionAccumulateProblem& problem_;
  int64_t count_, slots_, words_;
  Buffer<uint64_t> sets_;
};

}  // namespace detops::cpu::DETOPS_ISA

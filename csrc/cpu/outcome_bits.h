// The outcomes as bit sets along the curves' order, where counting them takes a popcount.
#pragma once

#include "core/detection_accumulate_problem.h"
#include "cpu/read.h"
#include "cpu/row_order.h"
#include "cpu/verdict_planes.h"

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
        sets_((2 * slots_ + problem.num_caps) * words_) {
    // Moving rows is the dear part, so each move carries a whole verdict. Each cap rides along as
    // one more slot, whose true positives are the rows within it.
    const int64_t all_slots = slots_ + problem.num_caps;
    Buffer<Verdict> own;
    if (!problem.verdicts) own.reserve(problem.preds.count);
    Verdict* const verdicts = problem.verdicts ? problem.verdicts : own.data();
    for (int64_t slot = 0; slot < all_slots; slot += metrics::kMaxSlots) {
      const int64_t slots = min<int64_t>(metrics::kMaxSlots, all_slots - slot);
      parallel_ranges(pool, problem.preds.count, 2 * kRowsPerPart, [&](int64_t begin, int64_t end) {
        for (; begin < end; begin += kTile) {
          const int64_t size = min(kTile, end - begin);
          if (!problem.verdicts)
            pack(slot, min(slots, slots_ - slot), begin, size, verdicts + begin);
          add_caps(slot, slots, begin, size, verdicts + begin);
        }
      });
      parallel_ranges(pool, words_, kWordsPerTask, [&](int64_t begin, int64_t end) {
        for (; begin < end; begin += kTile / 64) {
          spread(verdicts, slot, slots, begin, min(kTile / 64, end - begin));
        }
      });
    }
  }

  DETOPS_INLINE int64_t words() const { return words_; }

  DETOPS_INLINE const uint64_t* true_positives(int64_t range, int64_t threshold) const {
    return set(range * problem_.num_thresholds + threshold);
  }

  // True and false positives.
  DETOPS_INLINE const uint64_t* counted(int64_t range, int64_t threshold) const {
    return true_positives(range, threshold) + (slots_ + problem_.num_caps) * words_;
  }

  DETOPS_INLINE const uint64_t* within_cap(int64_t cap) const { return set(slots_ + cap); }

 private:
  using Verdict = metrics::Verdict;
  static constexpr int64_t kTile = 1024, kWordsPerTask = 128;

  // The true positives of each slot and cap, and then what counts in each slot.
  DETOPS_INLINE uint64_t* set(int64_t index) const { return &sets_[index * words_]; }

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

  void pack(int64_t first_slot, int64_t slots, int64_t begin, int64_t count,
            Verdict* verdicts) const {
    VerdictPlanes<kTile> planes;
    uint8_t scratch[kTile];
    planes.clear(count);
    for (int64_t i = 0; i < slots; ++i) {
      const uint8_t* line = read_outcomes(first_slot + i, begin, count, scratch);
      const auto mark = [=, bit = static_cast<uint8_t>(1 << i % 8)](uint8_t* __restrict plane,
                                                                    auto holds) {
        for (int64_t j = 0; j < count; ++j) plane[j] |= holds(line[j]) ? bit : 0;
      };
      mark(planes.true_positive(i), [](uint8_t value) { return value == metrics::kTruePositive; });
      mark(planes.ignored(i), [](uint8_t value) { return value >= metrics::kIgnored; });
    }
    planes.write(verdicts, count);
  }

  void add_caps(int64_t first_slot, int64_t slots, int64_t begin, int64_t count,
                Verdict* __restrict verdicts) const {
    if (first_slot + slots <= slots_) return;
    int32_t scratch[kTile];
    const int32_t* ranks = read_ranks(begin, count, scratch);
    metrics::Slots within[kTile];
    for (int64_t j = 0; j < count; ++j) within[j] = 0;
    for (int64_t i = max<int64_t>(slots_ - first_slot, 0); i < slots; ++i) {
      const int32_t cap = problem_.caps[first_slot + i - slots_];
      for (int64_t j = 0; j < count; ++j) within[j] |= ranks[j] < cap ? uint64_t{1} << i : 0;
    }
    for (int64_t j = 0; j < count; ++j) verdicts[j].true_positive |= within[j];
  }

  // Fills `words` words of the slots' sets, from `word` on.
  void spread(const Verdict* verdicts, int64_t first_slot, int64_t slots, int64_t word,
              int64_t words) const {
    alignas(64) Verdict rows[kTile];
    const int64_t* order = problem_.order + 64 * word;
    const int64_t size = 64 * words, known = min(size, count_ - 64 * word);
#pragma GCC unroll 8
    for (int64_t i = 0; i < known; ++i) rows[i] = verdicts[order[i]];
    for (int64_t i = known; i < size; ++i) rows[i] = {};
    VerdictPlanes<kTile> planes;
    planes.read(rows, size);
    for (int64_t i = 0, slot = first_slot; i < slots; ++i, ++slot) {
      const auto fill = [&](uint64_t* __restrict bits, const uint8_t* plane, uint64_t flip) {
        for (int64_t k = 0; k < words; ++k)
          bits[k] = bit_of_each_byte(plane + 64 * k, i % 8) ^ flip;
        Prefetcher{bits + words, 64}(1);
        Prefetcher{bits + words, 64}(2);
      };
      fill(set(slot) + word, planes.true_positive(i), 0);
      if (slot < slots_)
        fill(set(slots_ + problem_.num_caps + slot) + word, planes.ignored(i), ~uint64_t{0});
    }
  }

  const DetectionAccumulateProblem& problem_;
  int64_t count_, slots_, words_;
  Buffer<uint64_t> sets_;
};

}  // namespace detops::cpu::DETOPS_ISA

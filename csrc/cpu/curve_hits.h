// The true positives of one class, range and threshold, and then those within one cap.
#pragma once

#include "cpu/outcome_bits.h"

namespace detops::cpu::DETOPS_ISA {

class Hits {
 public:
  Hits(const OutcomeBits& bits, int64_t threshold) : bits_(bits), threshold_(threshold) {}

  // The class has the positions [begin, end).
  void find(int64_t range, int64_t begin, int64_t end) {
    begin_ = begin;
    counted_bits_ = bits_.counted(range, threshold_);
    const uint64_t* hits = bits_.true_positives(range, threshold_);
    all_.reserve(end - begin + kAtOnce);
    int32_t* __restrict const all = all_.data();
    int64_t size = 0;
    for (int64_t first = begin / 64, last = end / 64, word = first; word <= last; ++word) {
      uint64_t rest = hits[word];
      if (word == first || word == last) rest &= bits_before(end, word) & ~bits_before(begin, word);
      // Some entries too many cost less than a branch for each.
      int32_t* next = all + size;
      size += count_bits(rest);
      for (; rest; next += kAtOnce) {
        for (int i = 0; i < kAtOnce; ++i, rest &= rest - 1) {
          next[i] = static_cast<int32_t>(64 * word + __builtin_ctzll(rest | uint64_t{1} << 63));
        }
      }
    }
    num_all_ = size;
  }

  // Returns how many are within `cap`, which `position` and `counted` then number from 1.
  int64_t keep_within(int64_t cap) {
    if (num_all_ == 0) return 0;
    const uint64_t* in_cap = bits_.within_cap(cap);
    const int64_t first = begin_ / 64, words = all_[num_all_ - 1] / 64 + 1 - first;
    totals_.reserve(words);
    positions_.reserve(num_all_ + 1);
    counted_.reserve(num_all_ + 1);
    int32_t *__restrict totals = totals_.data(), *__restrict positions = positions_.data(),
                        *__restrict counted = counted_.data();
    const auto counts = [in_cap, bits = counted_bits_](int64_t word) {
      return bits[word] & in_cap[word];
    };
    int64_t seen = -count_bits(counts(first) & bits_before(begin_, first));
    for (int64_t i = 0; i < words; seen += count_bits(counts(first + i++))) totals[i] = seen;

    int64_t found = 0;
    for (int64_t i = 0, size = num_all_; i < size; ++i) {
      const uint32_t position = all_[i], word = position / 64;
      const uint64_t up_to_here = counts(word) << (63 - position % 64);
      positions[found + 1] = position;
      counted[found + 1] = totals[word - first] + count_bits(up_to_here);
      found += up_to_here >> 63;
    }
    return found;
  }

  DETOPS_INLINE const int32_t* positions() const { return positions_.data(); }
  // The true and false positives up to and including each.
  DETOPS_INLINE const int32_t* counted() const { return counted_.data(); }

 private:
  static constexpr int kAtOnce = 4;

  const OutcomeBits& bits_;
  const int64_t threshold_;
  const uint64_t* counted_bits_ = nullptr;
  int64_t begin_ = 0, num_all_ = 0;
  Buffer<int32_t> all_, totals_, positions_, counted_;
};

}  // namespace detops::cpu::DETOPS_ISA

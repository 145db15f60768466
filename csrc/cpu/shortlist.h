// Hands out candidates best first, a round at a time, without storing or sorting the rest.
#pragma once

#include "core/math.h"
#include "cpu/sort.h"

namespace detops::cpu::DETOPS_ISA {

// In each round the caller offers every candidate. The list takes those that rank after the last
// round's and no worse than a cut, and it raises the cut whenever it fills up.
template <class S>
class Shortlist {
 public:
  using Key = RankKey<S>;

  // No score is at least NaN, so a list with that floor starts out exhausted.
  explicit Shortlist(S lowest_score) : floor_(rank_key(lowest_score, UINT32_MAX)) {
    if (lowest_score != lowest_score) cut_ = floor_;
  }

  // The round will yield about `wanted` to 2 * `wanted` of at most `offers` candidates.
  void begin_round(int64_t wanted, int64_t offers) {
    first_ = next_first_;
    set_cut(floor_);
    size_ = 0;
    capacity_ = min(2 * wanted, offers + 1);
    keys_.reserve(capacity_ + kLanes<S>);
  }

  // Starts the first round's cut at about the `wanted`-th highest of `bounds`, not at the floor,
  // from where it would take several times as many offers to rise. Any cut is correct.
  // A bound may be `slack` times the score that it stands for.
  void guess_cut(const S* bounds, int64_t count, int64_t wanted, S slack) {
    using Bits = BitsOf<S>;
    if (count < 2 * wanted) return;
    const Buffer<Bits> ranks(count);
    int64_t size = 0;
    for (int64_t i = 0; i + kLanes<S> <= count; i += kLanes<S>) {
      const Vec<S> tile = load(bounds + i);
      if (const uint32_t lanes = lanes_where(tile >= cut_score_))
        size += store_lanes(&ranks[size], rank_bits(tile), lanes);
    }
    if (size < 2 * wanted) return;
    const Bits nth = nth_smallest(ranks.data(), size, wanted, FloatFormat<S>::kMantissaBits - 6);
    set_cut(min(floor_, rank_key(score_from_rank_bits<S>(nth) / slack, UINT32_MAX)));
  }

  // The lanes whose score may make the cut, given that no index is below `lowest_index`.
  DETOPS_INLINE uint32_t may_enter(Vec<S> scores, uint32_t lowest_index) const {
    return lowest_index > key_index(cut_) ? lanes_where(scores > cut_score_)
                                          : lanes_where(scores >= cut_score_);
  }

  // Lane i has the index `index + i * step`.
  DETOPS_INLINE void offer(Vec<S> scores, uint32_t lanes, uint32_t index, uint32_t step) {
    if constexpr (kAppendsVectors) {
      const Vec<uint32_t> indices = index + step * lane_numbers<uint32_t>();
      const Vec<uint32_t> bits = rank_bits(scores);
      append((Vec<uint64_t>)interleave<0>(indices, bits), lanes & kAllKeys);
      append((Vec<uint64_t>)interleave<1>(indices, bits), lanes >> kLanes<Key>);
    } else {
      for (; lanes; lanes &= lanes - 1) {
        const int lane = lowest_lane(lanes);
        append(rank_key<S>(scores[lane], index + lane * step));
      }
    }
    if (size_ >= capacity_) drop_worse_half();
  }

  DETOPS_INLINE void offer(S score, uint32_t index) {
    append(rank_key(score, index));
    if (size_ >= capacity_) drop_worse_half();
  }

  // Returns the round's size() keys, best first.
  const Key* end_round(bool offered_in_index_order, const Pool& pool) {
    next_first_ = cut_ + 1;
    spare_.reserve(size_);
    return sort_keys(keys_.data(), spare_.data(), size_, offered_in_index_order, pool);
  }

  int64_t size() const { return size_; }

  // Whether the round turned away nothing that a later one could take.
  bool exhausted() const { return cut_ == floor_; }

 private:
  static constexpr bool kAppendsVectors = sizeof(S) == 4 && kVectorBytes >= 32;
  static constexpr uint32_t kAllKeys = (1u << kLanes<Key>)-1;

  DETOPS_INLINE void append(Key key) {
    keys_[size_] = key;
    size_ += key - first_ <= cut_ - first_;
  }

  DETOPS_INLINE void append(Vec<uint64_t> keys, uint32_t lanes) {
    lanes &= lanes_where(keys - first_ <= cut_ - first_);
    size_ += store_lanes(keys_.data() + size_, keys, lanes);
  }

  void set_cut(Key cut) {
    cut_ = cut;
    // Among NaNs, which rank first, no number can enter.
    cut_score_ = cut >> kKeyIndexBits ? key_score<S>(cut) : kNaN<S>;
  }

  // Any cut is correct, so the median of a sample will do.
  __attribute__((noinline)) void drop_worse_half() {
    constexpr int kSamples = 16;
    Key samples[kSamples], sorted[kSamples];
    const int64_t count = size_, num_samples = min<int64_t>(kSamples, count);
    for (int i = 0; i < num_samples; ++i) samples[i] = keys_[i * count / num_samples];
    sort_by_counting(samples, sorted, num_samples);
    set_cut(sorted[(num_samples - 1) / 2]);

    size_ = 0;
    int64_t i = 0;
    if constexpr (kAppendsVectors) {
      for (; i + kLanes<Key> <= count; i += kLanes<Key>) append(load(&keys_[i]), kAllKeys);
    }
    for (; i < count; ++i) append(keys_[i]);
    if (size_ >= capacity_) drop_worse_half();
  }

  Buffer<Key> keys_, spare_;
  int64_t size_ = 0, capacity_ = 0;
  Key floor_, first_ = 0, next_first_ = 0, cut_ = 0;
  S cut_score_ = 0;
};

// How many candidates to rank for `missing` more survivors, when `ranked` gave `kept` so far.
// Rounds grow at least geometrically, so together they cost a constant times the last.
DETOPS_INLINE int64_t round_size(int64_t missing, int64_t ranked, int64_t kept) {
  const double per_survivor = kept ? 4.0 * ranked / kept : 3.0;
  const double expected = min(missing * per_survivor, 32.0 * ranked + 3.0 * missing);
  return max(static_cast<int64_t>(expected), 2 * ranked) + 64;
}

}  // namespace detops::cpu::DETOPS_ISA

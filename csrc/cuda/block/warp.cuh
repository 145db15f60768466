// Operations across a warp. All 32 lanes must make the same call.
#pragma once

#include <type_traits>

#include "cuda/launch.cuh"

namespace detops::cuda {

constexpr unsigned kAllLanes = 0xffffffff;

DETOPS_DEVICE int lane_id() { return threadIdx.x % kWarpSize; }

DETOPS_DEVICE int warp_id() { return threadIdx.x / kWarpSize; }

DETOPS_DEVICE uint32_t lanes_below() { return (1u << lane_id()) - 1; }

// `count` may lie outside 0 to 32.
DETOPS_DEVICE uint32_t first_lanes(int count) {
  return count >= kWarpSize ? kAllLanes : (1u << max(count, 0)) - 1;
}

DETOPS_DEVICE uint32_t ballot(bool predicate) { return __ballot_sync(kAllLanes, predicate); }

// `lanes` must not be empty.
DETOPS_DEVICE int lowest_lane(uint32_t lanes) { return __ffs(lanes) - 1; }

// The `value` of the lane `source` modulo 32, for any plain type made of whole words.
template <class T>
DETOPS_DEVICE T shuffle(T value, int source) {
  using Word = std::conditional_t<sizeof(T) % 8 == 0, uint64_t, uint32_t>;
  struct Words {
    Word word[sizeof(T) / sizeof(Word)];
  } words = bit_cast<Words>(value);
  for (Word& word : words.word) word = __shfl_sync(kAllLanes, word, source & (kWarpSize - 1));
  return bit_cast<T>(words);
}

struct Sum {
  template <class T>
  DETOPS_DEVICE T operator()(T a, T b) const {
    return a + b;
  }
};

struct Min {
  template <class T>
  DETOPS_DEVICE T operator()(T a, T b) const {
    return min(a, b);
  }
};

struct Max {
  template <class T>
  DETOPS_DEVICE T operator()(T a, T b) const {
    return max(a, b);
  }
};

// Combines each group of kLanes lanes in adjacent pairs, and gives all of them the result.
// `combine` must be commutative.
template <int kLanes = kWarpSize, class T, class Combine>
DETOPS_DEVICE T warp_reduce(T value, Combine combine) {
  for (int step = 1; step < kLanes; step *= 2) {
    value = combine(value, shuffle(value, lane_id() ^ step));
  }
  return value;
}

// Combines the values of the lanes up to and including this one.
template <class T, class Combine>
DETOPS_DEVICE T warp_scan(T value, Combine combine) {
  for (int step = 1; step < kWarpSize; step *= 2) {
    const T earlier = shuffle(value, lane_id() - step);
    if (lane_id() >= step) value = combine(earlier, value);
  }
  return value;
}

}  // namespace detops::cuda

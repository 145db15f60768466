// Radix selection across a block of whole warps.
#pragma once

#include "cuda/atomic.cuh"
#include "cuda/block/scan.cuh"

namespace detops::cuda {

constexpr int kDigitBits = 11, kDigits = 1 << kDigitBits;

struct DigitCounts {
  uint32_t of_digit[kDigits];
  uint32_t cut_digit, before_cut, at_cut;
};

// Returns a cut such that `wanted` keys are at most the cut, or up to `slack` fewer, or ~Key{0} if
// there are no more than `wanted`. That is above `slack`, and the fewer than 2^32 keys are unique
// RankKeys.
//
// Every thread must make the same call. `for_each_key(visit)` calls `visit(key)` on this thread's
// share of the keys. It runs once per digit, until one splits the keys closely enough: for distinct
// float scores about three times, or twice with some slack.
template <class Key, class ForEachKey>
DETOPS_DEVICE Key block_select(uint32_t wanted, uint32_t slack, ForEachKey for_each_key) {
  constexpr int kKeyBits = sizeof(Key) == 8 ? 64 : 96;
  auto& counts = block_shared<DigitCounts>();
  const int share = ceil_div(kDigits, blockDim.x);
  const int begin = threadIdx.x * share, end = min(begin + share, kDigits);

  Key low = 0, high = ~Key{0};  // the cut lies between these
  for (int free_bits = kKeyBits; free_bits > 0;) {
    const int shift = max(free_bits - kDigitBits, 0);
    for (int digit = begin; digit < end; ++digit) counts.of_digit[digit] = 0;
    __syncthreads();
    for_each_key([&](Key key) {
      if (low <= key && key <= high) atomic_add(&counts.of_digit[int((key - low) >> shift)], 1);
    });
    __syncthreads();

    uint32_t mine = 0;
    for (int digit = begin; digit < end; ++digit) mine += counts.of_digit[digit];
    auto [before, total] = block_scan(mine, 0u, Sum{});
    if (total <= wanted) break;
    for (int digit = begin; digit < end; before += counts.of_digit[digit++]) {
      if (before < wanted && wanted - before <= counts.of_digit[digit]) {
        counts.cut_digit = digit;
        counts.before_cut = before;
        counts.at_cut = counts.of_digit[digit];
      }
    }
    __syncthreads();

    low += Key{counts.cut_digit} << shift;
    high = low + ((Key{1} << shift) - 1);
    wanted -= counts.before_cut;
    if (counts.at_cut == wanted) break;
    if (wanted <= slack) return low - 1;
    free_bits = shift;
  }
  return high;
}

}  // namespace detops::cuda

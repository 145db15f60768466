// Reductions and scans across a block of whole warps. Every thread must make the same call. Each
// call is a barrier, and may follow another at once.
#pragma once

#include "cuda/block/warp.cuh"

namespace detops::cuda {

template <class T>
struct WarpTotals {
  T of_warp[kWarpSize];
};

template <class T>
struct Scanned {
  T before;  // of the threads before this one
  T total;
};

// Finishes a scan, given the result within the warp and, in the last lane, the warp's total.
template <class T, class Combine>
DETOPS_DEVICE Scanned<T> scan_across_warps(T before_in_warp, T warp_total, T identity,
                                           Combine combine) {
  auto& totals = block_shared<WarpTotals<T>>();
  if (lane_id() == kWarpSize - 1) totals.of_warp[warp_id()] = warp_total;
  __syncthreads();
  Scanned<T> result = {identity, identity};
  for (int warp = 0; warp < static_cast<int>(blockDim.x / kWarpSize); ++warp) {
    if (warp == warp_id()) result.before = combine(result.total, before_in_warp);
    result.total = combine(result.total, totals.of_warp[warp]);
  }
  __syncthreads();
  return result;
}

template <class T, class Combine>
DETOPS_DEVICE Scanned<T> block_scan(T value, T identity, Combine combine) {
  const T through = warp_scan(value, combine);
  const T before = shuffle(through, lane_id() - 1);
  return scan_across_warps(lane_id() ? before : identity, through, identity, combine);
}

// The scan of flags, which gives each flagged thread a slot.
DETOPS_DEVICE Scanned<int> block_count(bool flag) {
  const uint32_t lanes = ballot(flag);
  return scan_across_warps<int>(__popc(lanes & lanes_below()), __popc(lanes), 0, Sum{});
}

// `combine` must be commutative.
template <class T, class Combine>
DETOPS_DEVICE T block_reduce(T value, T identity, Combine combine) {
  return scan_across_warps(identity, warp_reduce(value, combine), identity, combine).total;
}

// The sum, in a fixed order, for thread 0 alone. Most cards add doubles too slowly to repeat it.
template <class T>
DETOPS_DEVICE T sum_for_first_thread(T value) {
  auto& totals = block_shared<WarpTotals<T>>().of_warp;
  value = warp_reduce(value, Sum{});
  if (lane_id() == 0) totals[warp_id()] = value;
  __syncthreads();
  for (unsigned warp = 1; threadIdx.x == 0 && warp < blockDim.x / kWarpSize; ++warp) {
    value = value + totals[warp];
  }
  __syncthreads();
  return value;
}

}  // namespace detops::cuda

// Greedy suppression of one ranked box per thread. Only the right answer is a fixed point of
// "keep what no kept box suppresses", and usual scenes reach it in a few rounds.
#pragma once

#include "cuda/block/warp.cuh"

namespace detops::cuda {

// Which of a warp's boxes are kept. Bit i of `rivals` says that the earlier lane i would suppress
// this one. After k rounds the first k lanes are right.
DETOPS_DEVICE uint32_t warp_resolve(bool alive, uint32_t rivals) {
  uint32_t kept = ballot(alive), previous;
  do {
    previous = kept;
    kept = ballot(alive && !(rivals & previous));
  } while (kept != previous);
  return kept;
}

template <int kWarps>
DETOPS_DEVICE bool any_is_kept(const uint32_t (&rivals)[kWarps], const uint32_t* kept) {
  uint32_t kept_rivals = 0;
  DETOPS_UNROLL
  for (int warp = 0; warp < kWarps; ++warp) kept_rivals |= rivals[warp] & kept[warp];
  return kept_rivals;
}

// Returns whether this thread's box is kept, and sets bit i of kept[w], in shared memory, if that
// of thread 32 w + i is. rivals[w] has the bits of warp w's boxes that would suppress this one, and
// is 0 from its own warp on. After k rounds the first k warps are right.
template <int kWarps>
DETOPS_DEVICE bool block_resolve(bool alive, const uint32_t (&rivals)[kWarps],
                                 uint32_t rivals_in_warp, uint32_t* kept) {
  uint32_t lanes = 0;
  for (bool beaten = false;;) {
    const uint32_t previous = lanes;
    lanes = warp_resolve(alive && !beaten, rivals_in_warp);
    if (lane_id() == 0) kept[warp_id()] = lanes;
    if (!__syncthreads_or(lanes != previous)) break;
    beaten = any_is_kept(rivals, kept);
    __syncthreads();
  }
  return lanes >> lane_id() & 1;
}

}  // namespace detops::cuda

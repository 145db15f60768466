// A ranked box, and the test of one against another.
#pragma once

#include "core/box.h"
#include "cuda/block/warp.cuh"

namespace detops::cuda {

// The index of a box that a filter has excluded. Such boxes rank last.
constexpr uint32_t kExcluded = UINT32_MAX;

template <class S>
struct alignas(16) Candidate {
  Box<S> box;
  uint64_t label;  // only equal labels suppress each other
  uint32_t index;
  uint32_t dropped;  // a whole word, so that threads may all store 1 to it at once
};

// False only if the intersection is empty, which makes the IoU 0 or NaN.
template <class S>
DETOPS_DEVICE bool may_intersect(const Box<S>& a, const Box<S>& b) {
  return (a.x1 < b.x2) & (b.x1 < a.x2) & (a.y1 < b.y2) & (b.y1 < a.y2);
}

// `threshold` comes from iou_threshold_as.
template <class S>
DETOPS_DEVICE bool suppresses(const Candidate<S>& better, const Candidate<S>& worse, S threshold) {
  return (may_intersect(better.box, worse.box) | (threshold < 0)) && better.label == worse.label &&
         iou(better.box, worse.box) > threshold;
}

// Bit i is clear only if others[i], of 32, has another label or, unless `anywhere`, lies elsewhere.
// Without branches, the 32 tests overlap.
template <class S>
DETOPS_DEVICE uint32_t nearby_bits(const Candidate<S>* others, const Candidate<S>& candidate,
                                   bool anywhere) {
  uint32_t bits = 0;
  DETOPS_UNROLL
  for (int i = 0; i < kWarpSize; ++i) {
    const Candidate<S> other = others[i];
    const bool near = may_intersect(other.box, candidate.box) | anywhere;
    bits |= near & (other.label == candidate.label) ? 1u << i : 0;
  }
  return bits;
}

// Bit i says whether better[i] would suppress `worse`, for i below `count`. It reads 32.
template <class S>
DETOPS_DEVICE uint32_t rival_bits(const Candidate<S>* better, int count, const Candidate<S>& worse,
                                  S threshold) {
  uint32_t near = nearby_bits(better, worse, threshold < 0) & first_lanes(count), bits = 0;
  for (; near; near &= near - 1) {
    const int i = lowest_lane(near);
    if (iou(better[i].box, worse.box) > threshold) bits |= 1u << i;
  }
  return bits;
}

}  // namespace detops::cuda

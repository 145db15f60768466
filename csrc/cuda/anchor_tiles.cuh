// What the kernels of multibox_target share: the anchors in tiles of one per lane, each tile with
// an envelope that rules out most ground truths, and each ground truth's claim on an anchor.
#pragma once

#include "core/multibox_target_problem.h"
#include "cuda/block/warp.cuh"

namespace detops::cuda {

struct Target {
  MatchBox<float> box;
  bool real;  // not padding
};

struct AnchorTiles {
  MultiboxTargetProblem problem;
  uint32_t count;              // per image
  Envelope<float>* envelopes;  // [B, count], or [count] if the images share their anchors
  Target* targets;             // [B, G]
  uint64_t* claims;            // [B, G]: the rank_key of an anchor, or no_claim()

  DETOPS_INLINE bool shared() const { return problem.anchors.stride[0] == 0; }

  DETOPS_DEVICE uint64_t no_claim() const { return problem.rules.force_limit(); }

  DETOPS_DEVICE MatchBox<float> anchor(int64_t image, uint32_t index) const {
    return for_matching(problem.anchor(image, index));
  }

  DETOPS_DEVICE const Envelope<float>& envelope(int64_t image, uint32_t tile) const {
    return envelopes[(shared() ? 0 : image * count) + tile];
  }
};

// No anchor of the tile has a lower rank_key for a box whose iou_ceiling is `ceiling`.
DETOPS_DEVICE uint64_t best_possible_key(float ceiling, uint32_t tile) {
  return rank_key(ceiling, tile * kWarpSize);
}

// The tile that a warp owns, in a grid with one warp for each tile of each image. Adjacent warps
// take different images, so as not to queue for the same claims. Lanes past the last anchor repeat
// it.
struct WarpTile {
  DETOPS_DEVICE explicit WarpTile(const AnchorTiles& tiles)
      : image(static_cast<uint32_t>(grid_thread() / kWarpSize) %
              static_cast<uint32_t>(tiles.problem.num_images)),
        tile(static_cast<uint32_t>(grid_thread() / kWarpSize) /
             static_cast<uint32_t>(tiles.problem.num_images)),
        index(min<uint32_t>(tile * kWarpSize + lane_id(), tiles.problem.num_anchors - 1)) {}

  DETOPS_DEVICE bool repeats() const { return index != tile * kWarpSize + lane_id(); }

  // Lanes first go across the image's rows, to ask `matters(row, iou_ceiling)` of the real ones.
  // All then call `visit(row, iou)` for their own anchors, on the chosen rows in ascending order.
  template <class Matters, class Visit>
  DETOPS_DEVICE void for_each_target(const AnchorTiles& tiles, Matters matters, Visit visit) const {
    const int rows = tiles.problem.num_gt;
    const Target* targets = tiles.targets + image * rows;
    const Envelope<float> envelope = tiles.envelope(image, tile);
    const MatchBox<float> anchor = tiles.anchor(image, index);
    for (int first = 0; first < rows; first += kWarpSize) {
      const int mine = first + lane_id();
      const bool chosen = mine < rows && targets[mine].real &&
                          matters(mine, iou_ceiling(envelope, targets[mine].box));
      for (uint32_t lanes = ballot(chosen); lanes; lanes &= lanes - 1) {
        const int row = first + lowest_lane(lanes);
        visit(row, iou(anchor, targets[row].box));
      }
    }
  }

  int64_t image;
  uint32_t tile, index;
};

}  // namespace detops::cuda

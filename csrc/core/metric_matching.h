// Which ground truth a prediction is matched with, and what that makes it.
//
// Matching is repeated for each (area range, IoU threshold), called a slot. Up to 64 slots run at
// once, as the bits of a mask. Predictions take their turns by rank, and in each slot one goes to
// its best ground truth: of those with the slot in `open_slots`, the ones in the first tier that
// has any, and of those the `is_closer` one. That is a total order, so any search finds the same.
#pragma once

#include "core/view.h"

namespace detops::metrics {

enum class BoxLayout : int32_t { kXyxy, kXywh, kCxcywh };
enum class Matching : int32_t { kCoco, kFirst, kVoc };
enum Outcome : uint8_t { kFalsePositive = 0, kTruePositive = 1, kIgnored = 2 };

// The area is w * h, which can differ in the last bit from that of the corners.
template <class T>
struct SizedBox {
  Box<T> corners;
  T area;
};

// A box with a non-finite value keeps its area, but shrinks to a point that overlaps nothing.
template <class T>
DETOPS_INLINE SizedBox<T> sized_box(const Box<T>& values, BoxLayout format, double pixel_offset) {
  T x = values.x1, y = values.y1, w = values.x2, h = values.y2;
  if (format == BoxLayout::kXyxy) {
    w -= x;
    h -= y;
  } else if (format == BoxLayout::kCxcywh) {
    x -= w / 2;
    y -= h / 2;
  }
  w += pixel_offset;
  h += pixel_offset;
  const T right = x + w, bottom = y + h;
  const auto finite = right - right == bottom - bottom;
  return {{finite ? x : T{}, finite ? y : T{}, finite ? right : T{}, finite ? bottom : T{}}, w * h};
}

// Never NaN. Against a crowd, it is the part of the prediction that the crowd covers.
template <class T, class Mask>
DETOPS_INLINE T match_iou(const SizedBox<T>& pred, const SizedBox<T>& gt, Mask crowd) {
  const T shared = intersection(pred.corners, gt.corners);
  const T ratio = shared / (crowd ? pred.area : union_area(pred.area, gt.area, shared));
  return ratio > 0 ? ratio : T{};
}

// VOC's difficult objects come as crowds, but keep the plain IoU.
DETOPS_INLINE bool has_crowd_iou(Matching matching, bool crowd) {
  return crowd && matching != Matching::kVoc;
}

struct AreaRange {
  double low, high;

  // Both ends are inside, and so is NaN.
  template <class T>
  DETOPS_INLINE auto excludes(T area) const {
    return (area < low) | (area > high);
  }
};

using Slots = uint64_t;
constexpr int kMaxSlots = 64;

// A block of ranges times a block of thresholds. Its slot r * num_thresholds + t is range
// first_range + r at threshold first_threshold + t.
struct SlotBlock {
  Matching matching;
  int32_t first_range, num_ranges, first_threshold, num_thresholds;
  Slots first_range_slots, first_threshold_slots;
  double lowest_threshold;
  double thresholds[kMaxSlots];
  AreaRange ranges[kMaxSlots];

  DETOPS_INLINE Slots all() const { return first_range_slots * first_threshold_slots; }

  // These two give Slots for each lane of T.
  template <class T>
  DETOPS_INLINE BitsOf<T> reached_by(T iou) const {
    BitsOf<T> slots{};
    for (int t = 0; t < num_thresholds; ++t) {
      slots = iou >= thresholds[t] ? slots | first_threshold_slots << t : slots;
    }
    return slots;
  }

  template <class T>
  DETOPS_INLINE BitsOf<T> excluding(T area) const {
    BitsOf<T> slots{};
    for (int r = 0; r < num_ranges; ++r) {
      slots = ranges[r].excludes(area) ? slots | first_range_slots << r * num_thresholds : slots;
    }
    return slots;
  }
};

// pycocotools lowers a threshold of 1, which rounding could keep equal boxes from reaching.
DETOPS_INLINE double effective_threshold(Matching matching, double threshold) {
  return matching == Matching::kVoc ? threshold : min(threshold, 1 - 1e-10);
}

struct GroundTruth {
  Slots ignored;  // where it is not counted in num_gt
  Slots taken;
  uint32_t row;
  bool crowd;
};

DETOPS_INLINE GroundTruth free_ground_truth(const SlotBlock& block, uint32_t row, bool crowd,
                                            double area) {
  return {crowd ? block.all() : block.excluding(area), 0, row, crowd};
}

// Where `gt` may be chosen. VOC looks at taken ones too.
DETOPS_INLINE Slots offered_slots(Matching matching, const GroundTruth& gt) {
  return matching == Matching::kVoc ? ~Slots{0} : ~gt.taken;
}

// Where `gt` is a candidate.
DETOPS_INLINE Slots open_slots(const SlotBlock& block, const GroundTruth& gt, double iou) {
  return block.reached_by(iou) & offered_slots(block.matching, gt);
}

constexpr int kTiers = 2;

// Where `gt` belongs to `tier`. Counted ground truths come before ignored ones, except in VOC.
DETOPS_INLINE Slots tier_slots(Matching matching, const GroundTruth& gt, int tier) {
  const Slots second = matching == Matching::kVoc ? 0 : gt.ignored;
  return tier == 0 ? ~second : second;
}

DETOPS_INLINE bool is_closer(Matching matching, double iou, uint32_t row, double other_iou,
                             uint32_t other_row) {
  if (iou != other_iou) return iou > other_iou;
  return matching == Matching::kCoco ? row > other_row : row < other_row;
}

// A prediction's outcome in each slot; it is a false positive in those that are in neither mask.
struct Verdict {
  Slots true_positive, ignored;
};

// The verdict on a row that is dropped, or beyond the cap.
DETOPS_INLINE Verdict uncounted_verdict() { return {0, ~Slots{0}}; }

// Records that `gt` is a prediction's best ground truth in `slots`.
DETOPS_INLINE void settle(Verdict& verdict, GroundTruth& gt, Slots slots) {
  verdict.true_positive |= slots & ~gt.ignored & ~gt.taken;
  verdict.ignored |= slots & gt.ignored;
  if (!gt.crowd) gt.taken |= slots;
}

// Ends a prediction's turn: a miss does not count in the slots `excluding` its own area.
DETOPS_INLINE Verdict final_verdict(const Verdict& verdict, Slots excluding) {
  return {verdict.true_positive, verdict.ignored | (excluding & ~verdict.true_positive)};
}

// Bits is Slots, or any narrower part of it.
template <class Bits>
DETOPS_INLINE uint8_t outcome_in(Bits true_positive, Bits ignored, int slot) {
  const Bits bit = Bits{1} << slot;
  return (true_positive & bit ? kTruePositive : 0) | (ignored & bit ? kIgnored : 0);
}

}  // namespace detops::metrics

// Lets predictions take their ground truths, with the result of doing so one by one.
//
// Predictions and ground truths are sorted into groups of one class and image, and numbered by
// their positions there. Within a group, ground truths keep the order of their rows.
#pragma once

#include "core/detection_match_problem.h"
#include "cuda/atomic.cuh"
#include "cuda/block/scan.cuh"

namespace detops::cuda {

constexpr int kTurnThreads = 128;
constexpr int kShortlist = 8;

struct SortedTruth {
  metrics::SizedBox<double> box;
  bool crowd_iou;

  DETOPS_DEVICE double iou(const metrics::SizedBox<double>& pred) const {
    return intersection(pred.corners, box.corners) > 0 ? metrics::match_iou(pred, box, crowd_iou)
                                                       : 0;
  }
};

struct SortedPrediction {
  uint32_t rank;              // 0 for a dropped row
  uint32_t gt_begin, gt_end;  // its group's; none if it is dropped or beyond the cap
};

// The ground truths that reach the lowest threshold. A count above kShortlist means too many.
struct Shortlist {
  int count;
  uint32_t gts[kShortlist];
};

struct MatchTable {
  DetectionMatchProblem problem;
  const uint32_t* pred_rows;     // [P]
  SortedPrediction* preds;       // [P]
  Shortlist* shortlists;         // [P]
  SortedTruth* truths;           // [G]
  metrics::GroundTruth* states;  // [G]
  uint64_t* tickets;             // [G]: the highest that has asked for each
  metrics::Verdict* verdicts;    // [P], by row

  DETOPS_DEVICE metrics::SizedBox<double> pred_box(int64_t position) const {
    return problem.box(problem.pred_boxes, pred_rows[position]);
  }
};

// A ground truth's bid for the slots that a prediction has yet to settle.
struct Bid {
  double iou;
  uint32_t index;  // ascends with the ground truth's row
  int32_t tier;    // kTiers if it wins no slot

  static DETOPS_DEVICE Bid none() { return {0, 0, metrics::kTiers}; }

  static DETOPS_DEVICE Bid of(metrics::Matching matching, const metrics::GroundTruth& gt,
                              double iou, uint32_t index, metrics::Slots slots) {
    if (!slots) return none();
    return {iou, index, slots & metrics::tier_slots(matching, gt, 0) ? 0 : 1};
  }

  DETOPS_DEVICE explicit operator bool() const { return tier < metrics::kTiers; }
};

struct BetterBid {
  metrics::Matching matching;

  DETOPS_DEVICE Bid operator()(const Bid& a, const Bid& b) const {
    if (a.tier != b.tier) return a.tier < b.tier ? a : b;
    return metrics::is_closer(matching, a.iou, a.index, b.iou, b.index) ? a : b;
  }
};

// One prediction's turn, on copies of the ground truths that it can still take.
class ShortTurn {
 public:
  // Asks for the ground truths whose state it could change, or depends on changing.
  DETOPS_DEVICE void reserve(const MatchTable& table, const metrics::SlotBlock& block,
                             int64_t position, uint64_t ticket) {
    const Shortlist& list = table.shortlists[position];
    const metrics::SizedBox<double> box = table.pred_box(position);
    area_ = box.area;
    count_ = 0;
    for (int i = 0; i < list.count; ++i) {
      const uint32_t index = list.gts[i];
      const metrics::GroundTruth gt = table.states[index];
      const double iou = table.truths[index].iou(box);
      const metrics::Slots open = metrics::open_slots(block, gt, iou);
      const bool reserved = !gt.crowd && (open & ~gt.taken);
      if (reserved) atomic_max(&table.tickets[index], ticket);
      if (open) options_[count_++] = {gt, iou, open, index, reserved};
    }
  }

  DETOPS_DEVICE bool has_all(const MatchTable& table, uint64_t ticket) const {
    for (int i = 0; i < count_; ++i) {
      if (options_[i].reserved && table.tickets[options_[i].index] != ticket) return false;
    }
    return true;
  }

  DETOPS_DEVICE void take(const MatchTable& table, const metrics::SlotBlock& block,
                          int64_t position) {
    const metrics::Matching matching = block.matching;
    metrics::Verdict verdict = {};
    for (metrics::Slots unsettled = block.all();;) {
      Bid best = Bid::none();
      for (int i = 0; i < count_; ++i) {
        const Option& it = options_[i];
        best = BetterBid{matching}(best, Bid::of(matching, it.gt, it.iou, i, it.open & unsettled));
      }
      if (!best) break;
      Option& won = options_[best.index];
      const auto slots = won.open & unsettled & metrics::tier_slots(matching, won.gt, best.tier);
      metrics::settle(verdict, won.gt, slots);
      if (won.reserved) table.states[won.index].taken = won.gt.taken;
      unsettled &= ~slots;
    }
    table.verdicts[table.pred_rows[position]] =
        metrics::final_verdict(verdict, block.excluding(area_));
  }

 private:
  struct Option {
    metrics::GroundTruth gt;
    double iou;
    metrics::Slots open;
    uint32_t index;
    bool reserved;
  };

  Option options_[kShortlist];
  int count_;
  double area_;
};

// The turn of a prediction with too many candidates to list, taken by the whole block.
DETOPS_DEVICE void take_long_turn(const MatchTable& table, const metrics::SlotBlock& block,
                                  int64_t position) {
  const metrics::Matching matching = block.matching;
  const SortedPrediction pred = table.preds[position];
  const metrics::SizedBox<double> box = table.pred_box(position);
  metrics::Verdict verdict = {};
  for (metrics::Slots unsettled = block.all(); unsettled;) {
    Bid best = Bid::none();
    for (uint32_t i = pred.gt_begin + threadIdx.x; i < pred.gt_end; i += kTurnThreads) {
      const double iou = table.truths[i].iou(box);
      if (iou < block.lowest_threshold) continue;
      const metrics::GroundTruth gt = table.states[i];
      const metrics::Slots slots = metrics::open_slots(block, gt, iou) & unsettled;
      best = BetterBid{matching}(best, Bid::of(matching, gt, iou, i, slots));
    }
    best = block_reduce(best, Bid::none(), BetterBid{matching});
    if (!best) break;
    metrics::GroundTruth gt = table.states[best.index];
    const metrics::Slots slots = metrics::open_slots(block, gt, best.iou) & unsettled &
                                 metrics::tier_slots(matching, gt, best.tier);
    metrics::settle(verdict, gt, slots);
    unsettled &= ~slots;
    __syncthreads();
    if (threadIdx.x == 0) table.states[best.index].taken = gt.taken;
    __syncthreads();
  }
  if (threadIdx.x > 0) return;
  table.verdicts[table.pred_rows[position]] =
      metrics::final_verdict(verdict, block.excluding(box.area));
}

// A block owns whole groups, about kTurnThreads predictions, and a thread one prediction at a time.
// In each round the first prediction to ask for a ground truth gets it, and one that gets all it
// asked for takes its turn: nothing that comes before it can affect it any more.
static DETOPS_KERNEL(kTurnThreads) void take_turns(MatchTable table, metrics::SlotBlock block) {
  const int64_t count = table.problem.preds.count;
  const auto group_start = [&](int64_t i) { return i < count ? i - table.preds[i].rank : count; };
  const int64_t end = group_start((blockIdx.x + int64_t{1}) * kTurnThreads);
  uint64_t round = 0;
  for (int64_t first = group_start(blockIdx.x * int64_t{kTurnThreads}); first < end;) {
    const int64_t position = first + threadIdx.x, last = min(first + kTurnThreads, end);
    const int listed = position < last ? table.shortlists[position].count : 0;
    const int64_t stop = __syncthreads_or(listed > kShortlist)
                             ? block_reduce(listed > kShortlist ? position : last, last, Min{})
                             : last;
    for (bool waiting = listed > 0 && position < stop; __syncthreads_or(waiting);) {
      const uint64_t ticket = ++round * kTurnThreads - threadIdx.x;
      ShortTurn turn;
      if (waiting) turn.reserve(table, block, position, ticket);
      __syncthreads();
      if (!waiting || !turn.has_all(table, ticket)) continue;
      turn.take(table, block, position);
      waiting = false;
    }
    if (stop < last) take_long_turn(table, block, stop);
    first = stop + (stop < last);
  }
}

}  // namespace detops::cuda

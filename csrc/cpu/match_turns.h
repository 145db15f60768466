// Lets predictions take their turns at the ground truths of their image and class.
//
// Turns go through each step in batches: a short loop with one job keeps many
// cache misses in flight, and only the last step has branches that depend on the boxes.
#pragma once

#include "cpu/ground_truths.h"
#include "cpu/read.h"

namespace detops::cpu::DETOPS_ISA {

// The verdicts of the few rows that met a ground truth. Until the outcomes are written, such a row
// has a ticket for its entry in place of its rank, which spares a table with a verdict for each
// row.
class Verdicts {
 public:
  struct Entry {
    metrics::Verdict verdict;
    int32_t rank;
  };

  // Memory that no entry reaches is never touched.
  explicit Verdicts(int64_t rows) : entries_(rows) {}

  // Ranks are -1 or more. No ticket overflows, as there are under 2^31 rows.
  DETOPS_INLINE static int32_t ticket(int64_t index) { return static_cast<int32_t>(-2 - index); }
  static constexpr int32_t kLowestRank = -1;

  DETOPS_INLINE Entry& operator[](int32_t ticket) const { return entries_[-2 - int64_t{ticket}]; }

  // The index of the first of `count` entries that no other thread gets.
  DETOPS_INLINE int64_t claim(int64_t count) {
    return __atomic_fetch_add(&size_, count, __ATOMIC_RELAXED);
  }

 private:
  Buffer<Entry> entries_;
  int64_t size_ = 0;
};

class Turns {
 public:
  Turns(const DetectionMatchProblem& problem, const metrics::SlotBlock& block,
        const GroundTruths& gts, Verdicts& verdicts)
      : problem_(problem), block_(block), gts_(gts), verdicts_(verdicts) {}

  // A prediction whose class has the ground truths [gt_begin, gt_end) in its image.
  struct Turn {
    uint32_t row;
    int32_t gt_begin, gt_end;
  };

  static constexpr int64_t kBatch = 1024;

  // Plays up to kBatch turns, in order.
  void play(const Turn* turns, int64_t count) {
    for (int64_t i = 0; i < count;) {
      i = compare(turns, i, count);
      list_overlaps();
      settle_overlaps();
    }
  }

 private:
  using Slots = metrics::Slots;
  static constexpr int64_t kTilesPerBatch = 256;

  struct Candidate {
    double iou;
    Slots slots;
    metrics::GroundTruth* gt;
  };

  // One prediction beside a vector of ground truths.
  struct Tile {
    double ious[kLanes<double>];
    uint64_t first_pair;
    uint32_t lanes;  // that reach the lowest threshold
  };

  // Fills tiles from turn `i` on, and returns where it stopped. No address waits for an IoU.
  int64_t compare(const Turn* turns, int64_t i, int64_t count) {
    const DetectionMatchProblem problem = problem_;
    const Prefetcher prefetch_box = row_prefetcher(problem.pred_boxes);
    const double lowest = block_.lowest_threshold;
    int64_t size = 0;
    for (; i < count && size < kTilesPerBatch; ++i) {
      prefetch_box(turns[min(i + kPrefetchRows, count - 1)].row);
      const Turn turn = turns[i];
      const int64_t room = size + (turn.gt_end - turn.gt_begin) / kLanes<double> + 2;
      if (room > tiles_.capacity()) tiles_.reserve(room + kTilesPerBatch, size);
      const auto append = [row = turn.row](Tile* tile, int64_t first, Vec<double> ious,
                                           uint32_t lanes) {
        store(tile->ious, ious);
        tile->first_pair = uint64_t{row} << kKeyIndexBits | first;
        tile->lanes = lanes;
        return tile + 1;
      };
      Tile* const tiles = tiles_.data();
      size = gts_.search(turn.gt_begin, turn.gt_end, problem.box(problem.pred_boxes, turn.row),
                         lowest, tiles + size, append) -
             tiles;
    }
    num_tiles_ = size;
    return i;
  }

  void list_overlaps() {
    const int64_t count = num_tiles_;
    ious_.reserve(max(count, 2 * kTilesPerBatch) * kLanes<double> + 1);
    pairs_.reserve(ious_.capacity());
    const Tile* const tiles = tiles_.data();
    double* const ious = ious_.data();
    uint64_t* const pairs = pairs_.data();
    int64_t size = 0;
    for (const Tile* tile = tiles; tile < tiles + count; ++tile) {
      const uint32_t lanes = tile->lanes;
      const Vec<double> values = load(tile->ious);
      store_lanes(pairs + size, tile->first_pair + lane_numbers<uint64_t>(), lanes);
      size += store_lanes(ious + size, values, lanes);
    }
    num_overlaps_ = size;
  }

  void settle_overlaps() {
    const int64_t count = num_overlaps_;
    reached_.reserve(count);
    rows_.reserve(count);
    found_.reserve(count);
    candidates_.reserve(count);
    store(&ious_[count], Vec<double>{});
    for (int64_t i = 0; i < count; i += kLanes<double>) {
      store(&reached_[i], block_.reached_by(load(&ious_[i])));
    }

    const metrics::Matching matching = block_.matching;
    uint64_t* const pairs = pairs_.data();
    pairs[count] = ~uint64_t{0};
    int64_t num_found = 0;
    for (int64_t i = 0; i < count;) {
      const uint32_t row = pairs[i] >> kKeyIndexBits;
      const auto next_candidate = [&]() -> Candidate {
        metrics::GroundTruth& gt = gts_[key_index(pairs[i])];
        const Candidate next{ious_[i], reached_[i] & metrics::offered_slots(matching, gt), &gt};
        ++i;
        return next;
      };
      metrics::Verdict verdict{};
      if (pairs[i + 1] >> kKeyIndexBits != row) {
        const Candidate only = next_candidate();
        metrics::settle(verdict, *only.gt, only.slots);
      } else {
        int64_t size = 0;
        while (pairs[i] >> kKeyIndexBits == row) {
          size += (candidates_[size] = next_candidate()).slots != 0;
        }
        verdict = choose(matching, candidates_.data(), size);
      }
      rows_[num_found] = row;
      found_[num_found] = verdict;
      num_found += (verdict.true_positive | verdict.ignored) != 0;
    }

    const int64_t first = verdicts_.claim(num_found);
    for (int64_t i = 0; i < num_found; ++i) {
      int32_t& rank = problem_.rank[rows_[i]];
      const int32_t ticket = Verdicts::ticket(first + i);
      verdicts_[ticket] = {found_[i], rank};
      rank = ticket;
    }
  }

  // Each round finds the best candidate for some slots, so there are at most as many as slots.
  static metrics::Verdict choose(metrics::Matching matching, Candidate* candidates, int64_t count) {
    using namespace metrics;
    Verdict verdict{};
    for (int tier = 0; tier < kTiers && count > 1;) {
      Candidate best{-1, 0, nullptr};
      for (int64_t i = 0; i < count; ++i) {
        const Candidate next = candidates[i];
        const Slots slots = next.slots & tier_slots(matching, *next.gt, tier);
        if (slots &&
            (!best.gt || is_closer(matching, next.iou, next.gt->row, best.iou, best.gt->row))) {
          best = {next.iou, slots, next.gt};
        }
      }
      if (!best.gt) {
        ++tier;
        continue;
      }
      settle(verdict, *best.gt, best.slots);
      int64_t kept = 0;
      for (int64_t i = 0; i < count; ++i) {
        candidates[kept] = candidates[i];
        kept += (candidates[kept].slots &= ~best.slots) != 0;
      }
      count = kept;
    }
    if (count == 1) settle(verdict, *candidates->gt, candidates->slots);
    return verdict;
  }

  const DetectionMatchProblem& problem_;
  const metrics::SlotBlock& block_;
  const GroundTruths& gts_;
  Verdicts& verdicts_;

  int64_t num_tiles_ = 0, num_overlaps_ = 0;
  Buffer<Tile> tiles_;
  Buffer<uint64_t> pairs_;  // a prediction's row above the position of a ground truth
  Buffer<double> ious_;
  Buffer<Slots> reached_;
  Buffer<Candidate> candidates_;
  Buffer<uint32_t> rows_;  // those that `found_` is about
  Buffer<metrics::Verdict> found_;
};

}  // namespace detops::cpu::DETOPS_ISA

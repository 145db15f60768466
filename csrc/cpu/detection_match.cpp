// detection_match: walk each image's predictions by score, settling up to 64 slots at once.
#include "cpu/box_lanes.h"
#include "cpu/dispatch.h"
#include "cpu/match_turns.h"
#include "cpu/read.h"
#include "cpu/verdict_planes.h"

namespace detops::cpu::DETOPS_ISA {
namespace {

using namespace metrics;
using Problem = DetectionMatchProblem;

// The predictions of one image, best first.
class ImageRows {
 public:
  // Reads those of the image that starts at position `begin` of `order`, and ends by `end`.
  void read(const PlainPredictions preds, const int32_t* ranks, const RowOrder& order,
            int64_t begin, int64_t end) {
    const int64_t image = preds.images[order[begin]];
    int64_t stop = begin;
    for (; stop < end && preds.images[order[stop]] == image; ++stop) {
      // Rows that come in no order lie in other cache lines for each column.
      const uint32_t later = order[min(stop + kPrefetchRows, end - 1)];
      if (later - order[stop] <= 2 * kPrefetchRows) continue;
      __builtin_prefetch(preds.images + later);
      __builtin_prefetch(preds.labels + later);
      __builtin_prefetch(preds.scores + later);
      __builtin_prefetch(ranks + later, 1);
    }
    const int64_t count = size_ = stop - begin;
    rows_.reserve(count);
    scores_.reserve(count);
    keys_.reserve(count);
    spare_.reserve(count);
    Row* const rows = rows_.data();
    double* const scores = scores_.data();
    uint64_t* const keys = keys_.data();
    for (int64_t i = 0; i < count; ++i) {
      const uint32_t row = order[begin + i];
      rows[i] = {row, static_cast<int32_t>(preds.labels[row])};
      scores[i] = preds.scores[row];
      keys[i] = i;
    }
    sort_rows(keys, spare_.data(), count, Pool{},
              [scores](uint32_t i) { return rank_bits(scores[i]); });
    sorted_.reserve(count);
    Row* const sorted = sorted_.data();
    for (int64_t i = 0; i < count; ++i) sorted[i] = rows[key_index(keys[i])];
  }

  struct Row {
    uint32_t number;
    int32_t label;
  };

  DETOPS_INLINE int64_t size() const { return size_; }
  DETOPS_INLINE Row* data() const { return sorted_.data(); }

 private:
  int64_t size_ = 0;
  Buffer<Row> rows_, sorted_;
  Buffer<double> scores_;
  Buffer<uint64_t> keys_, spare_;
};

// What one class has in the image at hand.
struct Group {
  int32_t gt_begin, gt_end, predictions;
};

// Classes do not interact, so a table of their groups spares a sort by class. It is left as found.
void match_images(const Problem& problem, const PlainPredictions preds, const RowOrder& order,
                  int64_t begin, int64_t end, const GroundTruths& gts, Group* __restrict groups,
                  Turns& turns) {
  int32_t* const ranks = problem.rank;
  const int64_t max_det = problem.max_det;
  ImageRows rows;
  Turns::Turn waiting[Turns::kBatch];
  int64_t num_waiting = 0, gt_end = 0;
  for (; begin < end; begin += rows.size()) {
    const uint64_t image = preds.image_key(order[begin]);
    const auto is_earlier = [&](int64_t i) { return gts.image_key(i) < image; };
    const bool skips = gt_end < gts.size() && is_earlier(gt_end);
    const int64_t gt_begin = skips ? first_failing(gt_end, gts.size(), is_earlier) : gt_end;
    for (gt_end = gt_begin; gt_end < gts.size() && gts.image_key(gt_end) == image; ++gt_end) {
      Group& group = groups[gts.label(gt_end)];
      group.gt_begin = group.gt_end ? group.gt_begin : gt_end;
      group.gt_end = gt_end + 1;
    }

    rows.read(preds, ranks, order, begin, end);
    ImageRows::Row *const first = rows.data(), *const last = first + rows.size();
    // Apart, since a count that the last row may have changed holds up the loads that follow it.
    for (auto* row = first; row < last; ++row)
      ranks[row->number] = groups[row->label].predictions++;
    for (auto* row = first; row < last; ++row) {
      const auto [number, label] = *row;
      Group& group = groups[label];
      const Turns::Turn turn{number, group.gt_begin, group.gt_end};
      const bool plays = (ranks[number] < max_det) & (turn.gt_end > 0);
      group.predictions = 0;
      waiting[num_waiting] = turn;
      num_waiting += plays;
      if (num_waiting < Turns::kBatch) continue;
      turns.play(waiting, num_waiting);
      num_waiting = 0;
    }
    for (int64_t i = gt_begin; i < gt_end; ++i) groups[gts.label(i)] = {};
  }
  turns.play(waiting, num_waiting);
}

// The final verdicts of consecutive rows, and their bytes of `outcome`.
class OutcomeTile {
 public:
  static constexpr int64_t kRows = 1024;

  OutcomeTile(const Problem& problem, const SlotBlock& block, int64_t begin, int64_t count)
      : problem_(problem), block_(block), begin_(begin), count_(count) {}

  void write(const Verdicts& verdicts) {
    judge_as_misses();
    redeem_tickets(verdicts);
    write_bytes();
    if (!problem_.verdicts) return;
    __builtin_memcpy(problem_.verdicts + begin_, verdicts_, count_ * sizeof(Verdict));
  }

 private:
  void judge_as_misses() {
    using V = Vec<double>;
    constexpr int kStage = 64;
    const View boxes = problem_.pred_boxes;
    Box<double> scratch[kStage];
    for (int64_t first = 0; first < count_; first += kStage) {
      const int64_t size = min<int64_t>(kStage, count_ - first);
      const Box<double>* stage = read_boxes(boxes, (begin_ + first) * boxes.stride[0],
                                            boxes.stride[0], boxes.stride[1], size, scratch);
      for (int64_t i = 0; i < size; i += kLanes<double>) {
        const V area =
            sized_box(load_boxes(stage + i, size - i), problem_.box_format, problem_.pixel_offset)
                .area;
        store(excluded_ + first + i, block_.excluding(area));
      }
    }
    const int32_t* ranks = problem_.rank + begin_;
    const int64_t max_det = problem_.max_det;
    for (int64_t i = 0; i < count_; ++i) {
      const bool counts = (ranks[i] >= 0) & (ranks[i] < max_det);
      const Verdict verdict = counts ? final_verdict({}, excluded_[i]) : uncounted_verdict();
      verdicts_[i].true_positive = verdict.true_positive;
      verdicts_[i].ignored = verdict.ignored;
    }
  }

  void redeem_tickets(const Verdicts& verdicts) {
    int32_t* ranks = problem_.rank + begin_;
    uint32_t holders[kRows];
    int64_t size = 0, row = 0;
    for (; row + kLanes<int32_t> <= count_; row += kLanes<int32_t>) {
      size += store_lanes(holders + size, lane_numbers<uint32_t>() + static_cast<uint32_t>(row),
                          lanes_where(load(ranks + row) < Verdicts::kLowestRank));
    }
    for (; row < count_; ++row) {
      if (ranks[row] < Verdicts::kLowestRank) holders[size++] = row;
    }
    for (int64_t k = 0; k < size; ++k) __builtin_prefetch(&verdicts[ranks[holders[k]]]);
    for (int64_t k = 0; k < size; ++k) {
      const int64_t i = holders[k];
      const Verdicts::Entry& entry = verdicts[ranks[i]];
      verdicts_[i] = final_verdict(entry.verdict, excluded_[i]);
      ranks[i] = entry.rank;
    }
  }

  // Eight slots at a time, so that lanes stay narrow.
  void write_bytes() const {
    const int64_t count = count_;
    VerdictPlanes<kRows> planes;
    planes.read(verdicts_, count);
    for (int slot = 0; slot < block_.num_ranges * block_.num_thresholds; ++slot) {
      const uint8_t *true_positive = planes.true_positive(slot), *ignored = planes.ignored(slot);
      const int64_t range = block_.first_range + slot / block_.num_thresholds;
      const int64_t threshold = block_.first_threshold + slot % block_.num_thresholds;
      uint8_t* __restrict outcome =
          problem_.outcome + begin_ +
          (range * problem_.num_thresholds + threshold) * problem_.preds.count;
      for (int64_t i = 0; i < count; ++i) {
        outcome[i] = outcome_in(true_positive[i], ignored[i], slot % 8);
      }
    }
  }

  const Problem& problem_;
  const SlotBlock& block_;
  const int64_t begin_, count_;
  alignas(kVectorBytes) Slots excluded_[kRows];
  alignas(kVectorBytes) Verdict verdicts_[kRows];
};

void count_ground_truths(const Problem& problem, const SlotBlock& block, const GroundTruths& gts) {
  int64_t* counts = problem.num_gt + block.first_range * problem.num_classes;
  for (int64_t i = 0; i < block.num_ranges * problem.num_classes; ++i) counts[i] = 0;
  for (int64_t i = 0; i < gts.size(); ++i) {
    const int64_t label = gts.label(i);
    for (int r = 0; r < block.num_ranges; ++r) {
      counts[r * problem.num_classes + label] += ~gts[i].ignored >> r * block.num_thresholds & 1;
    }
  }
}

}  // namespace

template <>
void solve(const Problem& problem, const Pool& pool) {
  const int64_t count = problem.preds.count;
  const PredictionColumns columns(problem.preds, pool);
  const PlainPredictions preds = columns.plain();
  RowOrder order(
      count, pool, [preds](int64_t row) { return !preds.is_dropped(row); },
      [preds](int64_t row) { return preds.labels[row]; });
  GroundTruths gts(problem, pool);
  *problem.largest_labels = {order.largest_label(), gts.largest_label()};
  const int64_t largest_label = max(order.largest_label(), gts.largest_label());
  if (largest_label >= problem.num_classes) return;

  order.sort(0, order.chosen(), pool, [preds](uint32_t row) { return preds.image_key(row); });
  const Parts parts(order.chosen(), pool);
  int64_t cuts[kMaxParts + 1];
  cut_between_runs(parts, cuts, [&](int64_t i) { return preds.image_key(order[i]); });
  for (int64_t i = order.chosen(); i < count; ++i) problem.rank[order[i]] = -1;

  for_each_slot_block(problem, [&](const SlotBlock& block) {
    gts.reset(block, pool);
    if (block.first_threshold == 0) count_ground_truths(problem, block, gts);
    Verdicts verdicts(count);
    parallel_tasks(pool, parts.size, [&](int64_t part) {
      if (cuts[part] == cuts[part + 1]) return;
      Buffer<Group> groups;
      groups.assign(largest_label + 1, {});
      Turns turns(problem, block, gts, verdicts);
      match_images(problem, preds, order, cuts[part], cuts[part + 1], gts, groups.data(), turns);
    });
    parallel_ranges(pool, count, 2 * kRowsPerPart, [&](int64_t begin, int64_t end) {
      for (; begin < end; begin += OutcomeTile::kRows) {
        OutcomeTile(problem, block, begin, min(OutcomeTile::kRows, end - begin)).write(verdicts);
      }
    });
  });
}

}  // namespace detops::cpu::DETOPS_ISA

// detection_match: sort the rows into groups of one class and image, list the ground truths near
// each prediction with the whole device, then let the predictions take their turns.
#include "core/positions.h"
#include "cuda/match_turns.cuh"
#include "cuda/row_order.cuh"

namespace detops::cuda {
namespace {

using metrics::SlotBlock;

struct PredictionRows {
  metrics::Predictions preds;

  DETOPS_INLINE const metrics::Rows& rows() const { return preds; }
  DETOPS_DEVICE bool chosen(uint32_t row) const { return !preds.is_dropped(row); }

  DETOPS_DEVICE uint64_t key(Field field, uint32_t row) const {
    return field == Field::kImage ? preds.image_key(row) : preds.score_key(row);
  }
};

struct TruthRows {
  metrics::Rows gts;

  DETOPS_INLINE const metrics::Rows& rows() const { return gts; }
  DETOPS_DEVICE bool chosen(uint32_t row) const { return gts.label(row) >= 0; }
  DETOPS_DEVICE uint64_t key(Field, uint32_t row) const { return gts.image_key(row); }
};

// Rows in the order of their groups.
struct Groups {
  metrics::Rows rows;
  SortPairs sorted;

  DETOPS_DEVICE uint128_t key(int64_t position) const {
    return uint128_t{sorted.keys[position]} << 64 | rows.image_key(sorted.values[position]);
  }

  DETOPS_DEVICE uint32_t count_before(uint128_t group) const {
    return first_failing(0, rows.count, [&](int64_t i) { return key(i) < group; });
  }
};

struct RankPredictions {
  MatchTable table;
  Groups preds, gts;

  DETOPS_DEVICE void operator()(int64_t i) const {
    const DetectionMatchProblem& problem = table.problem;
    const bool dropped = preds.sorted.keys[i] == static_cast<uint64_t>(problem.num_classes);
    const uint128_t group = preds.key(i);
    SortedPrediction pred = {};
    if (!dropped) pred.rank = i - preds.count_before(group);
    if (!dropped && pred.rank < problem.max_det) {
      pred.gt_begin = gts.count_before(group);
      pred.gt_end = gts.count_before(group + 1);
    }
    table.preds[i] = pred;
    problem.rank[table.pred_rows[i]] = dropped ? -1 : static_cast<int32_t>(pred.rank);
  }
};

// Also counts them, once for each range.
struct FreeTruths {
  MatchTable table;
  const uint32_t* rows;
  SlotBlock block;

  DETOPS_DEVICE void operator()(int64_t i) const {
    const DetectionMatchProblem& problem = table.problem;
    const int64_t label = problem.gts.label(rows[i]);
    if (label < 0) return;
    const metrics::SizedBox<double> box = problem.box(problem.gt_boxes, rows[i]);
    const metrics::GroundTruth gt = problem.ground_truth(block, rows[i], box.area);
    table.truths[i] = {box, metrics::has_crowd_iou(block.matching, gt.crowd)};
    table.states[i] = gt;
    table.tickets[i] = 0;
    for (int r = 0; block.first_threshold == 0 && r < block.num_ranges; ++r) {
      if (gt.ignored >> r * block.num_thresholds & 1) continue;
      atomic_add(&problem.num_gt[(block.first_range + r) * problem.num_classes + label], 1);
    }
  }
};

// Also writes the verdict that stands if the list is empty.
struct ListCandidates {
  MatchTable table;
  SlotBlock block;

  DETOPS_DEVICE void operator()(int64_t i) const {
    const SortedPrediction pred = table.preds[i];
    const metrics::SizedBox<double> box = table.pred_box(i);
    Shortlist& list = table.shortlists[i];
    int count = 0;
    for (uint32_t gt = pred.gt_begin; gt < pred.gt_end && count <= kShortlist; ++gt) {
      if (table.truths[gt].iou(box) < block.lowest_threshold) continue;
      if (count < kShortlist) list.gts[count] = gt;
      ++count;
    }
    list.count = count;
    const uint32_t row = table.pred_rows[i];
    const bool counts = !table.problem.preds.is_dropped(row) && pred.rank < table.problem.max_det;
    table.verdicts[row] = counts ? metrics::final_verdict({}, block.excluding(box.area))
                                 : metrics::uncounted_verdict();
  }
};

struct WriteOutcomes {
  MatchTable table;
  SlotBlock block;

  DETOPS_DEVICE void operator()(int64_t row) const {
    const DetectionMatchProblem& problem = table.problem;
    const metrics::Verdict verdict = table.verdicts[row];
    for (int r = 0; r < block.num_ranges; ++r) {
      const int64_t line = (block.first_range + r) * problem.num_thresholds + block.first_threshold;
      for (int t = 0; t < block.num_thresholds; ++t) {
        problem.outcome[(line + t) * problem.preds.count + row] = metrics::outcome_in(
            verdict.true_positive, verdict.ignored, r * block.num_thresholds + t);
      }
    }
  }
};

}  // namespace

template <>
void solve(const DetectionMatchProblem& problem, Context& context) {
  const int64_t num_preds = problem.preds.count, num_gts = problem.gts.count;
  const int64_t classes = problem.num_classes;
  const Groups preds = {problem.preds, order_rows(context, PredictionRows{problem.preds}, classes,
                                                  {by_score(problem.preds), kByImage})};
  const Groups gts = {problem.gts,
                      order_rows(context, TruthRows{problem.gts}, classes, {kByImage})};

  MatchTable table = {};
  table.problem = problem;
  table.pred_rows = preds.sorted.values;
  context.carve([&](Workspace& workspace) {
    table.preds = workspace.take<SortedPrediction>(num_preds);
    table.shortlists = workspace.take<Shortlist>(num_preds);
    table.verdicts = workspace.take<metrics::Verdict>(num_preds);
    table.truths = workspace.take<SortedTruth>(num_gts);
    table.states = workspace.take<metrics::GroundTruth>(num_gts);
    table.tickets = workspace.take<uint64_t>(num_gts);
  });
  fill<int64_t>(context, problem.num_gt, problem.num_ranges * classes, 0);
  for_each(context, num_preds, RankPredictions{table, preds, gts});
  for_each_slot_block(problem, [&](const SlotBlock& block) {
    for_each(context, num_gts, FreeTruths{table, gts.sorted.values, block});
    for_each(context, num_preds, ListCandidates{table, block});
    launch(context, take_turns, ceil_div(num_preds, kTurnThreads), kTurnThreads, table, block);
    for_each(context, num_preds, WriteOutcomes{table, block});
  });
}

}  // namespace detops::cuda

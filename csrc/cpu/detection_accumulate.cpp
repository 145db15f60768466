// detection_accumulate: sort once, then visit only the true positives of each curve.
#include "cpu/curve_order.h"
#include "cpu/curve_samples.h"
#include "cpu/dispatch.h"

namespace detops::cpu::DETOPS_ISA {
namespace {

using namespace metrics;
using Problem = DetectionAccumulateProblem;

constexpr int64_t kValuesWorthThreads = 16384;

// Counts the members of a bit set before any position.
class RunningCount {
 public:
  RunningCount(const uint64_t* set, int64_t words) : set_(set), totals_(words) {
    for (int64_t word = 0, total = 0; word < words; total += count_bits(set[word++])) {
      totals_[word] = total;
    }
  }

  DETOPS_INLINE int64_t before(int64_t end) const {
    return totals_[end / 64] + count_bits(set_[end / 64] & ((uint64_t{1} << end % 64) - 1));
  }

 private:
  const uint64_t* set_;
  Buffer<int64_t> totals_;
};

void write_counts(const Problem& problem, const OutcomeBits& bits, const double* scores,
                  const Pool& pool) {
  const int64_t classes = problem.num_classes, cuts = problem.num_cuts, rows = problem.preds.count;
  const int64_t* offsets = problem.class_offsets;
  const Buffer<int32_t> ends(classes * cuts);
  parallel_ranges(pool, classes * cuts, 1024, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const double cut = problem.preds.rounded_cut(problem.cuts[i % cuts]);
      ends[i] = first_failing(offsets[i / cuts], offsets[i / cuts + 1],
                              [&](int64_t position) { return scores[position] >= cut; });
    }
  });
  parallel_tasks(pool, problem.num_thresholds, [&](int64_t t) {
    const RunningCount hits(bits.true_positives(0, t), bits.words());
    const RunningCount counted(bits.counted(0, t), bits.words());
    for (int64_t c = 0; c < classes; ++c) {
      const int64_t num_gt = problem.num_gt_of(0, c);
      const int64_t hit_base = hits.before(offsets[c]), base = counted.before(offsets[c]);
      for (int64_t i = c * cuts; i < (c + 1) * cuts; ++i) {
        problem.write_operating_point(t * classes * cuts + i, hits.before(ends[i]) - hit_base,
                                      counted.before(ends[i]) - base, num_gt);
      }
      for (int64_t i = offsets[c]; problem.rank_curves && i < offsets[c + 1]; ++i) {
        const int64_t found = hits.before(i + 1) - hit_base;
        problem.rank_precision[t * rows + i] = precision_of(found, counted.before(i + 1) - base);
        problem.rank_recall[t * rows + i] = recall_of(found, num_gt);
      }
    }
    for (int64_t i = offsets[classes]; problem.rank_curves && i < rows; ++i) {
      problem.rank_precision[t * rows + i] = problem.rank_recall[t * rows + i] = 0;
    }
  });
}

}  // namespace

template <>
void solve(const Problem& problem, const Pool& threads) {
  const int64_t per_class =
      problem.num_ranges * problem.num_caps * (problem.num_points + 1) + problem.num_cuts;
  const int64_t values =
      problem.num_thresholds * (problem.preds.count + problem.num_classes * per_class);
  const Pool pool = values >= kValuesWorthThreads ? threads : Pool{};
  CurveOrder order(problem, pool);
  if (!order.fill()) return;
  const OutcomeBits bits(problem, problem.class_offsets[problem.num_classes], pool);
  write_curves(problem, bits, order.scores(), pool);
  write_counts(problem, bits, order.scores(), pool);
}

}  // namespace detops::cpu::DETOPS_ISA

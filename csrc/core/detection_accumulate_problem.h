// All that a back end needs to run detection_accumulate.
#pragma once

#include "core/metric_curves.h"
#include "core/metric_matching.h"
#include "core/metric_rows.h"

namespace detops {

struct DetectionAccumulateProblem {
  metrics::Predictions preds;  // P rows
  View outcome;                // [S, T, P] uint8; a value above kIgnored is ignored too
  View rank;                   // [P]
  View num_gt;                 // [S, C]; any integers, even ones that no matching could give

  int64_t num_classes, num_thresholds, num_ranges;  // C, T and S; T and S are at least 1
  int64_t num_caps, num_points, num_cuts;           // M >= 1; R, 0 for the exact area; K
  int64_t largest_cap;
  const int64_t* caps;          // [M], in host memory
  const double* recall_points;  // [R], in host memory
  const double* cuts;           // [K], in host memory
  bool rank_curves;
  bool ranks_follow_rows;  // where image, class and score are equal, as detection_match has it
  // [P] or null; `outcome` as detection_match left it on the CPU, if S * T + M <= kMaxSlots. The
  // spare slots are scratch.
  metrics::Verdict* verdicts;

  // NaN where num_gt is not positive.
  double *ap, *ar;               // [T, C, S, M]
  double *pr_curve, *pr_scores;  // [T, R, C, S, M]; on the CPU they may be null
  // These take the first range and the largest cap.
  int64_t* counts;                       // [T, C, K, 3]
  double *precision, *recall, *f1;       // [T, C, K]
  int64_t* order;                        // [P]; rows that are on no curve come last, ascending
  int64_t* class_offsets;                // [C + 1]
  double *rank_precision, *rank_recall;  // [T, P] if rank_curves; 0 from class_offsets[C] on
  metrics::LargestLabels* largest_labels;

  DETOPS_INLINE int64_t rank_of(int64_t row) const {
    return rank.at<int64_t>(row * rank.stride[0]);
  }

  DETOPS_INLINE bool is_on_a_curve(int64_t row) const {
    return metrics::is_on_a_curve(preds.label(row), preds.score(row), rank_of(row), largest_cap);
  }

  DETOPS_INLINE int64_t num_gt_of(int64_t range, int64_t label) const {
    return max<int64_t>(num_gt.at<int64_t>(range * num_gt.stride[0] + label * num_gt.stride[1]), 0);
  }

  // Writes element `index` of the [T, C, K] outputs.
  DETOPS_INLINE void write_operating_point(int64_t index, int64_t true_positives, int64_t counted,
                                           int64_t ground_truths) const {
    counts[3 * index] = true_positives;
    counts[3 * index + 1] = counted - true_positives;
    counts[3 * index + 2] = ground_truths - true_positives;
    precision[index] = metrics::precision_of(true_positives, counted);
    recall[index] = metrics::recall_of(true_positives, ground_truths);
    f1[index] = metrics::f1_of(true_positives, counted, ground_truths);
  }
};

}  // namespace detops

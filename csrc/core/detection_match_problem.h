// All that a back end needs to run detection_match.
#pragma once

#include "core/metric_matching.h"
#include "core/metric_rows.h"

namespace detops {

struct DetectionMatchProblem {
  metrics::Predictions preds;  // P rows
  metrics::Rows gts;           // G rows; a negative label is padding
  View pred_boxes;             // [P, 4]
  View gt_boxes;               // [G, 4]
  View gt_crowd, gt_area;      // [G], optional

  int64_t num_classes;
  metrics::BoxLayout box_format;
  double pixel_offset;
  metrics::Matching matching;
  int64_t max_det;
  int32_t num_thresholds, num_ranges;     // T and S, both at least 1
  const double* iou_thresholds;           // [T], in host memory
  const metrics::AreaRange* area_ranges;  // [S], in host memory

  uint8_t* outcome;  // [S, T, P]; kIgnored for rows that are dropped or have rank >= max_det
  int32_t* rank;     // [P]; -1 for dropped rows
  int64_t* num_gt;   // [S, C]
  metrics::LargestLabels* largest_labels;
  metrics::Verdict* verdicts;  // [P] or null; `outcome` again, on the CPU, if S * T <= kMaxSlots

  DETOPS_INLINE metrics::SizedBox<double> box(const View& boxes, int64_t row) const {
    return metrics::sized_box(boxes.box_at<double>(row * boxes.stride[0], boxes.stride[1]),
                              box_format, pixel_offset);
  }

  DETOPS_INLINE metrics::GroundTruth ground_truth(const metrics::SlotBlock& block, uint32_t row,
                                                  double box_area) const {
    const bool crowd = gt_crowd && gt_crowd.at<double>(row * gt_crowd.stride[0]) != 0;
    const double area = gt_area ? gt_area.at<double>(row * gt_area.stride[0]) : box_area;
    return metrics::free_ground_truth(block, row, crowd, area);
  }
};

// Calls `visit(block)` on the host, for blocks that together hold each slot once.
template <class Visit>
inline __attribute__((always_inline)) void for_each_slot_block(const DetectionMatchProblem& problem,
                                                               Visit visit) {
  using namespace metrics;
  const int threshold_step = min(problem.num_thresholds, kMaxSlots);
  const int range_step = kMaxSlots / threshold_step;
  for (int s = 0; s < problem.num_ranges; s += range_step) {
    for (int t = 0; t < problem.num_thresholds; t += threshold_step) {
      SlotBlock block{};
      block.matching = problem.matching;
      block.first_range = s;
      block.num_ranges = min(range_step, problem.num_ranges - s);
      block.first_threshold = t;
      block.num_thresholds = min(threshold_step, problem.num_thresholds - t);
      block.lowest_threshold = 1;
      for (int i = 0; i < block.num_thresholds; ++i) {
        block.thresholds[i] = effective_threshold(block.matching, problem.iou_thresholds[t + i]);
        block.lowest_threshold = min(block.lowest_threshold, block.thresholds[i]);
        block.first_range_slots |= Slots{1} << i;
      }
      for (int i = 0; i < block.num_ranges; ++i) {
        block.ranges[i] = problem.area_ranges[s + i];
        block.first_threshold_slots |= Slots{1} << i * block.num_thresholds;
      }
      visit(block);
    }
  }
}

}  // namespace detops

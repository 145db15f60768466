// The rows that the metric's two steps share, and the keys that order them.
//
// Every key ascends, and the row number settles what the keys leave tied:
//   matching   takes rows by image_key, then label, then score_key;
//   the curves take rows by label, then score_key, then image_key, then rank.
#pragma once

#include "core/order.h"
#include "core/view.h"

namespace detops::metrics {

DETOPS_INLINE uint64_t image_key_of(int64_t image) {
  return static_cast<uint64_t>(image) ^ (uint64_t{1} << 63);
}

DETOPS_INLINE bool is_dropped(int64_t label, double score) {
  return (label < 0) | (score != score);
}

DETOPS_INLINE bool is_on_a_curve(int64_t label, double score, int64_t rank, int64_t largest_cap) {
  return !is_dropped(label, score) & (rank >= 0) & (rank < largest_cap);
}

// The label and image of each prediction or ground truth.
struct Rows {
  int64_t count;
  View labels, images;  // [count]

  DETOPS_INLINE int64_t label(int64_t row) const {
    return labels.at<int64_t>(row * labels.stride[0]);
  }

  DETOPS_INLINE uint64_t image_key(int64_t row) const {
    return image_key_of(images.at<int64_t>(row * images.stride[0]));
  }
};

struct Predictions : Rows {
  View scores;  // [count]

  // Widening is exact, so every dtype ranks as it would in its own precision.
  DETOPS_INLINE double score(int64_t row) const {
    return scores.at<double>(row * scores.stride[0]);
  }

  DETOPS_INLINE uint64_t score_key(int64_t row) const { return rank_bits(score(row)); }

  DETOPS_INLINE bool is_dropped(int64_t row) const {
    return metrics::is_dropped(label(row), score(row));
  }

  // What `score(row) >= result` must compare with: the cut in the precision of the scores.
  DETOPS_INLINE double rounded_cut(double cut) const {
    return scores.dtype == DType::kFloat64 ? cut : static_cast<float>(cut);
  }
};

// The largest labels that a back end saw, in host memory. If one is not below num_classes, the CPU
// stops there and the binding raises. A back end that cannot tell the host asserts instead.
struct LargestLabels {
  int64_t pred = -1, gt = -1;
};

}  // namespace detops::metrics

// Precision, recall and their averages, from integer counts.
//
// A curve is the predictions of one class, in order, under one threshold, range and cap. Precision
// only rises at a true positive, so those alone decide the envelope: at the k-th it is the largest
// `curve_precision` from there on. `counted` is the number of true and false positives so far.
#pragma once

#include "core/lanes.h"

namespace detops::metrics {

DETOPS_INLINE double ratio_or_zero(double part, double whole) {
  return whole > 0 ? part / whole : 0;
}

DETOPS_INLINE double precision_of(int64_t true_positives, int64_t counted) {
  return ratio_or_zero(true_positives, counted);
}

DETOPS_INLINE double recall_of(int64_t true_positives, int64_t num_gt) {
  return ratio_or_zero(true_positives, num_gt);
}

// One division, so that equal fractions give equal bits.
DETOPS_INLINE double f1_of(int64_t true_positives, int64_t counted, int64_t num_gt) {
  return ratio_or_zero(2.0 * true_positives, static_cast<double>(counted) + num_gt);
}

// pycocotools guards this division with an epsilon, which moves the last bit of 1 / 1.
DETOPS_INLINE double curve_precision(double true_positives, double counted) {
  return true_positives / (counted + 0x1p-52);
}

// The fewest true positives whose recall is at least `point`, which is in [0, 1]; num_gt > 0.
// The curve is sampled at that true positive, or for 0 at its first prediction, counted or not.
// Where it has no such position, precision and score are 0. INT32_MAX stands for any more.
DETOPS_INLINE int32_t true_positives_to_reach(double point, double num_gt) {
  // Rounding leaves the product within one of the answer.
  const auto guess = static_cast<int32_t>(min<double>(point * num_gt, INT32_MAX - 1));
  return guess + (guess / num_gt < point);
}

// Sampled AP adds the samples one by one, in the order of the recall points, starting from 0.
DETOPS_INLINE double sampled_average(double sum, int64_t num_points) { return sum / num_points; }

// Exact AP adds the envelope at every true positive. The sum is kept in fixed point, to 2^-63, so
// its terms and partial sums can be added in any order.
struct EnvelopeSum {
  uint64_t high, low;

  DETOPS_INLINE void add(double precision) {
    const auto fixed = static_cast<uint64_t>(precision * 0x1p63);
    high += fixed >> 32;
    low += fixed & 0xffffffff;
  }

  DETOPS_INLINE double area(int64_t num_gt) const {
    return (static_cast<double>(high) * 0x1p-31 + static_cast<double>(low) * 0x1p-63) / num_gt;
  }
};

}  // namespace detops::metrics

// All that the CPU needs to average AP and AR over the classes. Both are NaN without ground truth.
#pragma once

#include <cstdint>

namespace detops {

struct ClassMeansProblem {
  int64_t num_thresholds, num_classes, curves_per_class;  // T, C and S * M
  const double *ap, *ar;                                  // [T, C, S, M]
  double* means;                                          // [2, T, S, M]; NaN if all classes are
};

}  // namespace detops

// The means behind a metric's summary. Classes are added in order.
#include "core/class_means_problem.h"
#include "cpu/dispatch.h"

namespace detops::cpu::DETOPS_ISA {
namespace {

void average(const double* table, int64_t classes, int64_t curves, double* __restrict means,
             double* __restrict counts) {
  for (int64_t i = 0; i < curves; ++i) means[i] = counts[i] = 0;
  for (int64_t c = 0; c < classes; ++c) {
    for (int64_t i = 0; i < curves; ++i) {
      const double value = table[c * curves + i];
      const uint64_t defined = -uint64_t{value == value};  // GCC would branch on a select
      means[i] += bit_cast<double>(bit_cast<uint64_t>(value) & defined);
      counts[i] += bit_cast<double>(bit_cast<uint64_t>(1.0) & defined);
    }
  }
  for (int64_t i = 0; i < curves; ++i) means[i] /= counts[i];
}

}  // namespace

template <>
void solve(const ClassMeansProblem& problem, const Pool&) {
  const int64_t classes = problem.num_classes, curves = problem.curves_per_class;
  const Buffer<double> counts(curves);
  for (int64_t t = 0; t < problem.num_thresholds; ++t) {
    const int64_t first = t * classes * curves;
    double* const means = problem.means + t * curves;
    average(problem.ap + first, classes, curves, means, counts.data());
    average(problem.ar + first, classes, curves, means + problem.num_thresholds * curves,
            counts.data());
  }
}

}  // namespace detops::cpu::DETOPS_ISA

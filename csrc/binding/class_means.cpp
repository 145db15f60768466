// Private: torch's nanmean costs more than a small call of the metric. It is for the CPU alone, as
// its results are read there.
#include "binding/backend.h"
#include "core/class_means_problem.h"

namespace detops::binding {
namespace {

const double* plain_values(const Checks& checks, const char* name, const Tensor& tensor,
                           const View& view) {
  if (view.dtype != DType::kFloat64 || !tensor.is_contiguous()) {
    checks.fail(name, "be contiguous float64", "another dtype or layout");
  }
  return view.as<double>();
}

Tensor class_means(const Tensor& ap, const Tensor& ar) {
  Checks checks("summary");
  const Input precisions = checks.tensor("ap", ap, Kind::kFloating, {"T", "C", "S", "M"});
  const auto [t, c, s, m] = precisions.size;
  const Input recalls =
      checks.tensor("ar", ar, Kind::kFloating, {{"T", t}, {"C", c}, {"S", s}, {"M", m}});
  const int64_t curves = checks.in_range("S * M", saturating_product(s, m), 0, kMaxOutputRows);
  checks.in_range("T * S * M", saturating_product(t, max<int64_t>(curves, 1)), 0, kMaxOutputRows);
  Tensor means = empty({2 * t * curves}, DType::kFloat64, checks.device());
  cpu::run(ClassMeansProblem{t, c, curves, plain_values(checks, "ap", ap, precisions.view),
                             plain_values(checks, "ar", ar, recalls.view), data<double>(means)},
           {});
  return means;
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(torch_detops, m) {
  m.def("_class_means(Tensor ap, Tensor ar) -> Tensor");
}

DETOPS_REGISTER_FOR(CPU, "_class_means", class_means)

}  // namespace detops::binding

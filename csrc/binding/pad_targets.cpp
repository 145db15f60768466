// Private: pad_targets without a call from Python for each image.
#include <tuple>
#include <vector>

#include "binding/backend.h"
#include "core/padding_problem.h"

namespace detops::binding {
namespace {

std::tuple<Tensor, Tensor> pad_targets(const std::vector<Tensor>& boxes,
                                       const std::vector<Tensor>& labels) {
  Checks checks("pad_targets");
  const int64_t b = boxes.size();
  checks.in_range("the number of labels", labels.size(), b, b);
  std::vector<ImageObjects> images(b);
  int64_t g = 0;
  DType dtype = DType::kFloat32;
  for (int64_t i = 0; i < b; ++i) {
    const Input own = checks.tensor("boxes", boxes[i], Kind::kNumber, {"G", 4});
    const Dim count("G", own.size[0]);
    images[i] = {count.size, own.view,
                 checks.tensor("labels", labels[i], Kind::kInteger, {count}).view};
    g = max(g, count.size);
    dtype = max(dtype, own.view.dtype);
  }
  checks.in_range("the number of padded rows", saturating_product(b, g), 0, kMaxOutputRows);

  Tensor gt_boxes = empty({b, g, 4}, dtype, checks.device());
  Tensor gt_labels = empty({b, g}, DType::kInt64, checks.device());
  run(PaddingProblem{b, g, images.data(), dtype, gt_boxes.mutable_data_ptr(),
                     data<int64_t>(gt_labels)},
      checks.device());
  return {std::move(gt_boxes), std::move(gt_labels)};
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(torch_detops, m) {
  m.def("_pad_targets(Tensor[] boxes, Tensor[] labels) -> (Tensor, Tensor)");
}

DETOPS_REGISTER("_pad_targets", pad_targets)

}  // namespace detops::binding

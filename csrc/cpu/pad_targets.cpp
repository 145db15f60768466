// pad_targets. Rows that need no converting are copied at once.
#include "core/padding_problem.h"
#include "cpu/dispatch.h"

namespace detops::cpu::DETOPS_ISA {
namespace {

template <class S>
void pad(const ImageObjects image, int64_t rows, Box<S>* boxes, int64_t* labels) {
  const bool plain = image.boxes.dtype == kDTypeOf<S> && image.boxes.stride[0] == 4 &&
                     image.boxes.stride[1] == 1 && image.labels.dtype == DType::kInt64 &&
                     image.labels.stride[0] == 1;
  const int64_t copied = plain ? image.count : 0;
  if (copied) {
    __builtin_memcpy(boxes, image.boxes.data, copied * sizeof(*boxes));
    __builtin_memcpy(labels, image.labels.data, copied * sizeof(*labels));
  }
  for (int64_t row = copied; row < rows; ++row) {
    boxes[row] = image.box<S>(row);
    labels[row] = image.label(row);
  }
}

}  // namespace

template <>
void solve(const PaddingProblem& problem, const Pool&) {
  with_compute_type(problem.output_type, [&](auto zero) {
    auto* const boxes = static_cast<Box<decltype(zero)>*>(problem.gt_boxes);
    const int64_t rows = problem.num_rows;
    for (int64_t i = 0; i < problem.num_images; ++i) {
      pad(problem.images[i], rows, boxes + i * rows, problem.gt_labels + i * rows);
    }
  });
}

}  // namespace detops::cpu::DETOPS_ISA

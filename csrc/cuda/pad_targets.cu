// pad_targets, with one padded row per thread.
#include "core/padding_problem.h"
#include "cuda/upload.cuh"

namespace detops::cuda {
namespace {

template <class S>
struct PadRows {
  PaddingProblem problem;  // whose images are on the device

  DETOPS_DEVICE void operator()(int64_t i) const {
    const ImageObjects& image = problem.images[i / problem.num_rows];
    static_cast<Box<S>*>(problem.gt_boxes)[i] = image.box<S>(i % problem.num_rows);
    problem.gt_labels[i] = image.label(i % problem.num_rows);
  }
};

}  // namespace

template <>
void solve(const PaddingProblem& given, Context& context) {
  PaddingProblem problem = given;
  problem.images = upload(context, given.images, given.num_images);
  with_compute_type(problem.output_type, [&](auto zero) {
    for_each(context, problem.num_images * problem.num_rows, PadRows<decltype(zero)>{problem});
  });
}

}  // namespace detops::cuda

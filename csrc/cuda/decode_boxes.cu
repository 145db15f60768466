// decode_boxes, encode_boxes and their gradients, with one box per thread.
#include "core/box_source.h"
#include "cuda/for_each.cuh"

namespace detops::cuda {
namespace {

template <class S>
struct CodeBoxes {
  DecodeProblem problem;

  DETOPS_DEVICE void operator()(int64_t i) const {
    const uint32_t per_anchor = problem.boxes_per_anchor;
    const int64_t per_image = problem.num_anchors * per_anchor;
    const uint32_t index = i % per_image;
    static_cast<Box<S>*>(problem.boxes)[i] =
        problem.source.final_box<S>(i / per_image, index / per_anchor, index % per_anchor);
  }
};

template <class S>
struct PullBack {
  CodingGradientProblem problem;

  DETOPS_DEVICE void operator()(uint32_t i) const {
    const BoxSource& source = problem.coding.source;
    const uint32_t anchors = problem.coding.num_anchors, image = i / anchors, anchor = i % anchors;
    static_cast<Box<S>*>(problem.coding.boxes)[i] = source.pull_back(
        image, source.raw_box<S>(image, anchor, 0), source.anchor_box<S>(image, anchor),
        source.variances_of<S>(image, anchor), BoxSource::row<S>(problem.grad, image, anchor));
  }
};

}  // namespace

template <>
void solve(const CodingGradientProblem& problem, Context& context) {
  const DecodeProblem& coding = problem.coding;
  with_compute_type(coding.source.compute_type, [&](auto coordinate) {
    for_each(context, coding.num_images * coding.num_anchors,
             PullBack<decltype(coordinate)>{problem});
  });
}

template <>
void solve(const DecodeProblem& problem, Context& context) {
  const int64_t count = problem.num_images * problem.num_anchors * problem.boxes_per_anchor;
  with_compute_type(problem.source.compute_type, [&](auto coordinate) {
    for_each(context, count, CodeBoxes<decltype(coordinate)>{problem});
  });
}

}  // namespace detops::cuda

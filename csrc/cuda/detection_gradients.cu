// The gradients of detection_output. A sort brings an anchor's rows together, for one thread.
#include "core/detection_gradient_problem.h"
#include "cuda/device_sort.h"
#include "cuda/for_each.cuh"

namespace detops::cuda {
namespace {

using Problem = DetectionGradientProblem;

// Each image's rows keep their stretch of the sorted arrays, with the padding last.
struct KeyByAnchor {
  Problem problem;
  SortPairs pairs;

  DETOPS_DEVICE void operator()(int64_t i) const {
    const int64_t image = i / problem.max_detections, row = i % problem.max_detections;
    pairs.keys[i] = image * (problem.num_anchors + 1) + problem.anchor_of(image, row);
    pairs.values[i] = row;
  }
};

struct RowAt {
  const uint32_t* rows;
  DETOPS_INLINE int64_t operator()(int64_t i) const { return rows[i]; }
};

template <Problem::Input kInput, class T>
struct PullBackAnchor {
  Problem problem;
  SortPairs pairs;

  DETOPS_DEVICE void operator()(int64_t i) const {
    const uint64_t key = pairs.keys[i];
    const int64_t image = i / problem.max_detections;
    const int64_t anchor = key - image * (problem.num_anchors + 1);
    if (anchor == problem.num_anchors || (i > 0 && pairs.keys[i - 1] == key)) return;
    int64_t end = i + 1;
    while (end < (image + 1) * problem.max_detections && pairs.keys[end] == key) ++end;
    problem.pull_back<kInput, T>(image, anchor, end - i, RowAt{pairs.values + i});
  }
};

template <Problem::Input kInput>
void pull_back(const Context& context, const Problem& problem, const SortPairs& pairs,
               DType dtype) {
  with_compute_type(dtype, [&](auto zero) {
    for_each(context, problem.num_images * problem.max_detections,
             PullBackAnchor<kInput, decltype(zero)>{problem, pairs});
  });
}

}  // namespace

template <>
void solve(const Problem& problem, Context& context) {
  clear(context, problem.boxes_grad, problem.boxes_grad_bytes);
  clear(context, problem.scores_grad, problem.scores_grad_bytes);
  const int64_t rows = problem.num_images * problem.max_detections;
  SortPairs pairs;
  context.carve([&](Workspace& workspace) { pairs = SortPairs::take(workspace, rows); });
  for_each(context, rows, KeyByAnchor{problem, pairs});
  sort_pairs(context, pairs, rows, 0, bits_for(problem.num_images * (problem.num_anchors + 1)));
  if (problem.out_boxes_grad) {
    pull_back<Problem::Input::kBoxes>(context, problem, pairs, problem.source.compute_type);
  }
  if (problem.out_scores_grad) {
    pull_back<Problem::Input::kScores>(context, problem, pairs, problem.scores.dtype);
  }
}

}  // namespace detops::cuda

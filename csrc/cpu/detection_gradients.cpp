// The gradients of detection_output: zeros, and then the few anchors that were chosen.
#include "core/detection_gradient_problem.h"
#include "cpu/clear.h"
#include "cpu/dispatch.h"
#include "cpu/sort.h"

namespace detops::cpu::DETOPS_ISA {
namespace {

using Problem = DetectionGradientProblem;

constexpr int64_t kBytesPerTask = 1 << 19, kRowsWorthThreads = 128;

void clear_all(void* gradient, int64_t bytes, const Pool& pool) {
  char* const start = static_cast<char*>(gradient);
  parallel_ranges(pool, bytes, kBytesPerTask,
                  [=](int64_t begin, int64_t end) { clear(start + begin, start + end, bytes); });
}

// `keys` hold an anchor above a row, and ascend.
template <Problem::Input kInput, class T>
void pull_back(const Problem problem, int64_t image, const uint64_t* keys, int64_t count) {
  for (int64_t begin = 0, end = 0; begin < count; begin = end) {
    const uint64_t anchor = keys[begin] >> kKeyIndexBits;
    while (end < count && keys[end] >> kKeyIndexBits == anchor) ++end;
    problem.pull_back<kInput, T>(image, anchor, end - begin,
                                 [=](int64_t i) { return key_index(keys[begin + i]); });
  }
}

void pull_back_image(const Problem& problem, int64_t image) {
  const Buffer<uint64_t> unsorted(problem.max_detections), spare(problem.max_detections);
  int64_t count = 0;
  for (int64_t row = 0; row < problem.max_detections; ++row) {
    const int64_t anchor = problem.anchor_of(image, row);
    unsorted[count] = anchor << kKeyIndexBits | row;
    count += anchor < problem.num_anchors;
  }
  const uint64_t* keys = sort_keys(unsorted.data(), spare.data(), count, true, Pool{});
  if (problem.out_boxes_grad) {
    with_compute_type(problem.source.compute_type, [&](auto zero) {
      pull_back<Problem::Input::kBoxes, decltype(zero)>(problem, image, keys, count);
    });
  }
  if (problem.out_scores_grad) {
    with_compute_type(problem.scores.dtype, [&](auto zero) {
      pull_back<Problem::Input::kScores, Vec<decltype(zero)>>(problem, image, keys, count);
    });
  }
}

}  // namespace

template <>
void solve(const Problem& problem, const Pool& pool) {
  clear_all(problem.boxes_grad, problem.boxes_grad_bytes, pool);
  clear_all(problem.scores_grad, problem.scores_grad_bytes, pool);
  const int64_t rows = problem.num_images * problem.max_detections;
  if (rows == 0) return;
  parallel_tasks(rows >= kRowsWorthThreads ? pool : Pool{}, problem.num_images,
                 [&](int64_t image) { pull_back_image(problem, image); });
}

}  // namespace detops::cpu::DETOPS_ISA

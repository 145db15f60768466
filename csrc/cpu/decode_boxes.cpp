#include "cpu/box_lanes.h"
#include "cpu/decode.h"
#include "cpu/dispatch.h"
#include "cpu/read.h"

namespace detops::cpu::DETOPS_ISA {
namespace {

constexpr int64_t kBoxesPerTask = 4096;

// `count` rows of a [B, N, 4] view, or of [B, N, 1, 4] if `last` is 3. In place where possible.
template <class S>
DETOPS_INLINE const Box<S>* read_rows(const View& view, int last, int64_t image, int64_t first,
                                      int count, Box<S>* scratch) {
  if (!view) return scratch;
  const int64_t offset = image * view.stride[0] + first * view.stride[1];
  return read_boxes(view, offset, view.stride[1], view.stride[last], count, scratch);
}

// For one box per anchor. The source is a copy, which no store to `boxes` can change.
template <class S>
void decode_rows(const BoxSource source, int64_t image, int64_t first, int64_t count,
                 Box<S>* boxes) {
  Box<S> raw[kDecodeStage], anchors[kDecodeStage], variances[kDecodeStage];
  for (int64_t i = 0; i < count; i += kDecodeStage) {
    const int size = min<int64_t>(kDecodeStage, count - i);
    finish_boxes(source, image, read_rows(source.boxes, 3, image, first + i, size, raw),
                 read_rows(source.anchors, 2, image, first + i, size, anchors),
                 read_rows(source.anchor_variances, 2, image, first + i, size, variances), size,
                 boxes + i);
  }
}

template <class S>
void decode_range(const DecodeProblem& problem, int64_t begin, int64_t end) {
  const uint32_t per_anchor = problem.boxes_per_anchor;
  const int64_t per_image = problem.num_anchors * per_anchor;
  while (begin < end) {
    const uint32_t first = begin % per_image;
    const int64_t count = min(end - begin, per_image - first);
    const auto address =
        [=, next = BoxAddress{first / per_anchor, first % per_anchor}](int64_t) mutable {
          const BoxAddress current = next;
          if (++next.label == per_anchor) next = {next.anchor + 1, 0};
          return current;
        };
    Box<S>* boxes = static_cast<Box<S>*>(problem.boxes) + begin;
    if (per_anchor == 1) {
      decode_rows(problem.source, begin / per_image, first, count, boxes);
    } else {
      decode_boxes(problem.source, begin / per_image, count, address, boxes);
    }
    begin += count;
  }
}

template <class S>
void pull_back_rows(const CodingGradientProblem problem, int64_t image, int64_t first, int size) {
  const BoxSource& source = problem.coding.source;
  Box<S> scratch[4][kDecodeStage];
  const Box<S>* raw = read_rows(source.boxes, 3, image, first, size, scratch[0]);
  const Box<S>* anchors = read_rows(source.anchors, 2, image, first, size, scratch[1]);
  const Box<S>* variances = read_rows(source.anchor_variances, 2, image, first, size, scratch[2]);
  const Box<S>* grad = read_rows(problem.grad, 2, image, first, size, scratch[3]);
  auto* out =
      static_cast<Box<S>*>(problem.coding.boxes) + image * problem.coding.num_anchors + first;
  for (int i = 0; i < size; i += kLanes<S>) {
    const auto tile = [=](const Box<S>* rows) { return load_boxes(rows + i, size - i); };
    const Box<Vec<S>> scales = load_variances(source, variances + i, size - i);
    store_boxes(out + i, source.pull_back(image, tile(raw), tile(anchors), scales, tile(grad)),
                size - i);
  }
}

}  // namespace

template <>
void solve(const CodingGradientProblem& problem, const Pool& pool) {
  const int64_t per_image = problem.coding.num_anchors,
                count = problem.coding.num_images * per_image;
  with_compute_type(problem.coding.source.compute_type, [&](auto coordinate) {
    parallel_ranges(pool, count, kBoxesPerTask, [&](int64_t begin, int64_t end) {
      for (int size; begin < end; begin += size) {
        const int64_t first = begin % per_image;
        size = min<int64_t>(kDecodeStage, min(end - begin, per_image - first));
        pull_back_rows<decltype(coordinate)>(problem, begin / per_image, first, size);
      }
    });
  });
}

template <>
void solve(const DecodeProblem& problem, const Pool& pool) {
  const int64_t count = problem.num_images * problem.num_anchors * problem.boxes_per_anchor;
  with_compute_type(problem.source.compute_type, [&](auto coordinate) {
    parallel_ranges(pool, count, kBoxesPerTask, [&](int64_t begin, int64_t end) {
      decode_range<decltype(coordinate)>(problem, begin, end);
    });
  });
}

}  // namespace detops::cpu::DETOPS_ISA

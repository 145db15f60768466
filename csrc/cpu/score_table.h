// One image's scores, and what a first pass learns about each anchor.
#pragma once

#include "core/detection_problem.h"
#include "cpu/read.h"
#include "cpu/runtime.h"

namespace detops::cpu::DETOPS_ISA {

template <class S>
struct ScoreTable {
  ScoreTable(const DetectionProblem& problem, int64_t image)
      : view(problem.scores),
        start(image * view.stride[0]),
        num_anchors(problem.num_anchors),
        num_classes(problem.num_classes),
        background(problem.background),
        activation(problem.activation),
        threshold(static_cast<S>(problem.score_threshold)),
        bounds(num_anchors) {
    if (softmax()) peaks.reserve(num_anchors);
    gates.assign(round_up(num_classes, kLanes<S>), kNaN<S>);
    for (int64_t label = 0; label < num_classes; ++label) {
      if (label != background) gates[label] = 0;
    }
  }

  bool softmax() const { return activation == Activation::kSoftmax; }

  // About how far above an anchor's best score its bound may be.
  S slack() const { return activation == Activation::kNone ? 1 : softmax() ? 1.08 : 1.0001; }

  // No raw score below this reaches the threshold.
  S raw_floor() const {
    if (activation == Activation::kNone) return threshold;
    const S logit = log(threshold / (1 - threshold)) - S{0.01};
    const bool holds = !softmax() && activation_bound(activation, logit, S{}, S{}) < threshold;
    return holds ? logit : -kInfinity<S>;
  }

  bool is_open(int64_t label) const { return gates[label] == 0; }

  // All of one anchor's raw scores.
  DETOPS_INLINE const S* row(int64_t anchor, S* scratch) const {
    return read_line(view, start + anchor * view.stride[1], view.stride[2], num_classes, scratch);
  }

  // Likewise for a vector of anchors, of which `count` exist. The others repeat the last.
  DETOPS_INLINE void rows(int64_t first, int count, S* scratch, const S** lines) const {
    if (count == kLanes<S> && view.dtype == kDTypeOf<S> && view.stride[2] == 1) {
      const int64_t step = view.stride[1];
      const S* const line = view.as<S>() + start + first * step;
      for (int i = 0; i < kLanes<S>; ++i) lines[i] = line + i * step;
      return;
    }
    for (int i = 0; i < count; ++i) lines[i] = row(first + i, scratch + i * num_classes);
    for (int i = count; i < kLanes<S>; ++i) lines[i] = lines[i - 1];
  }

  // One class's raw scores for `count` consecutive anchors.
  DETOPS_INLINE const S* column(int64_t label, int64_t anchor, int64_t count, S* scratch) const {
    const int64_t offset = start + anchor * view.stride[1] + label * view.stride[2];
    return read_line(view, offset, view.stride[1], count, scratch);
  }

  const View view;
  const int64_t start, num_anchors, num_classes, background;
  const Activation activation;
  const S threshold;

  Buffer<S> gates;   // per class, added to its scores: 0, or NaN to drop them
  Buffer<S> bounds;  // per anchor: none of its candidates scores higher; NaN rules all out
  Buffer<S> peaks;   // per anchor: the highest logit, for a softmax
};

}  // namespace detops::cpu::DETOPS_ISA

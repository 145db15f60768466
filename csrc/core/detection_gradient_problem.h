// All that a back end needs for the gradients of detection_output's boxes and scores.
//
// It clears them, groups each image's rows by anchor, and calls `pull_back` on each group.
#pragma once

#include "core/detection_problem.h"
#include "core/softmax_share.h"

namespace detops {

struct DetectionGradientProblem {
  int64_t num_images, num_anchors, num_classes, max_detections;
  BoxSource source;
  bool boxes_per_class;
  View scores;  // [B, N, C]
  Activation activation;

  View out_scores, labels, anchor_indices;  // [B, K]
  View out_boxes_grad;                      // [B, K, 4], optional
  View out_scores_grad;                     // [B, K], optional

  // Contiguous, like the inputs in shape and dtype. One whose output has no gradient has no bytes.
  void *boxes_grad, *scores_grad;
  int64_t boxes_grad_bytes, scores_grad_bytes;

  // num_anchors for padding, and for whatever else names no candidate.
  DETOPS_INLINE int64_t anchor_of(int64_t image, int64_t row) const {
    const uint64_t anchor = cell<int64_t>(anchor_indices, image, row);
    const uint64_t label = cell<int64_t>(labels, image, row);
    const bool exists =
        anchor < static_cast<uint64_t>(num_anchors) && label < static_cast<uint64_t>(num_classes);
    return exists ? anchor : num_anchors;
  }

  enum class Input { kBoxes, kScores };

  // The anchor has the `count` ascending rows `row_at(i)`, whose labels differ. T is the input's
  // compute type, or for the scores a vector of it. The input's output must have a gradient.
  template <Input kInput, class T, class RowAt>
  DETOPS_INLINE void pull_back(int64_t image, int64_t anchor, int64_t count, RowAt row_at) const {
    if constexpr (kInput == Input::kBoxes) {
      pull_back_boxes<T>(image, anchor, count, row_at);
    } else {
      pull_back_scores<T>(image, anchor, count, row_at);
    }
  }

 private:
  template <class T>
  static DETOPS_INLINE T cell(const View& view, int64_t image, int64_t row) {
    return view.at<T>(image * view.stride[0] + row * view.stride[1]);
  }

  template <class S, class RowAt>
  DETOPS_INLINE void pull_back_boxes(int64_t image, int64_t anchor, int64_t count,
                                     RowAt row_at) const {
    const int64_t slot = image * num_anchors + anchor;
    Box<S> sum = {};
    for (int64_t i = 0; i < count; ++i) {
      const int64_t row = row_at(i), label = cell<int64_t>(labels, image, row);
      const Box<S> raw = source.raw_box<S>(image, anchor, label);
      const Box<S> part = source.pull_back(
          image, raw, source.anchors ? source.anchor_box<S>(image, anchor) : raw,
          source.variances_of<S>(image, anchor), BoxSource::row<S>(out_boxes_grad, image, row));
      if (boxes_per_class) write_box(slot * num_classes + label, part);
      sum = {sum.x1 + part.x1, sum.y1 + part.y1, sum.x2 + part.x2, sum.y2 + part.y2};
    }
    if (!boxes_per_class) write_box(slot, sum);
  }

  template <class S>
  DETOPS_INLINE void write_box(int64_t slot, const Box<S>& box) const {
    const S values[4] = {box.x1, box.y1, box.x2, box.y2};
    for (int k = 0; k < 4; ++k)
      write_float(boxes_grad, source.boxes.dtype, 4 * slot + k, values[k]);
  }

  // What a row gives its own logit, apart from the share that a softmax takes from them all.
  DETOPS_INLINE double own_slope(int64_t image, int64_t row) const {
    const double grad = cell<double>(out_scores_grad, image, row);
    if (activation == Activation::kNone) return grad;
    const double score = cell<double>(out_scores, image, row);
    return grad * (activation == Activation::kSigmoid ? score * (1 - score) : score);
  }

  template <class T, class RowAt>
  DETOPS_INLINE void pull_back_scores(int64_t image, int64_t anchor, int64_t count,
                                      RowAt row_at) const {
    using Score = ScalarOf<T>;
    const LogitRow logits{scores, image * scores.stride[0] + anchor * scores.stride[1],
                          num_classes};
    const int64_t first = (image * num_anchors + anchor) * num_classes;
    const bool softmax = activation == Activation::kSoftmax;
    SoftmaxShare<Score> share = {};
    if (softmax) {
      double weight = 0;
      for (int64_t i = 0; i < count; ++i) weight += own_slope(image, row_at(i));
      share = logits.write_shares<T>(
          weight, static_cast<char*>(scores_grad) + first * element_bytes(scores.dtype));
    }
    for (int64_t i = 0; i < count; ++i) {
      const int64_t row = row_at(i), label = cell<int64_t>(labels, image, row);
      const Score shared = softmax ? share.of(logits.at<Score>(label)) : 0;
      write_float(scores_grad, scores.dtype, first + label, own_slope(image, row) + shared);
    }
  }
};

}  // namespace detops

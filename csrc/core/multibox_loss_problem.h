// All that a back end needs for multibox_loss, or for its gradients.
#pragma once

#include "core/narrow.h"

namespace detops {

// The cls_target of an anchor that counts, if it is no column of the logits. It is in host memory:
// the CPU stops there and the binding raises. A back end that cannot tell the host asserts instead.
struct BadLabel {
  bool found = false;
  int64_t label = 0;
};

// Over the batch, or a part of it.
struct LossSums {
  double loc, cls;

  DETOPS_INLINE LossSums operator+(const LossSums& other) const {
    return {loc + other.loc, cls + other.cls};
  }
};

// The derivatives of the caller's result by LossSums::loc and LossSums::cls.
struct LossWeights {
  double loc, cls;
};

DETOPS_INLINE double smooth_l1(double error) {
  const double size = max(error, -error), capped = min(size, 1.0);
  return capped * (size - 0.5 * capped);
}

DETOPS_INLINE double smooth_l1_slope(double error) { return clamp(error, -1.0, 1.0); }

struct MultiboxLossProblem {
  int64_t num_images, num_anchors, num_classes;
  View loc_preds, loc_target;   // [B, A, 4]
  View cls_logits;              // [B, A, C]
  View cls_target, matched_gt;  // [B, A]
  View num_pos;                 // [B]

  // [B, 2, A], in the logits' compute type: the shift and the sum of each counted anchor's
  // softmax, in the back end's own order. The loss writes them for its gradients.
  void* softmax_terms;
  BadLabel* bad_label;

  // The forward pass writes these scalars.
  void *loc_loss, *cls_loss;

  // The backward pass reads the scalars' gradients, and writes those of the predictions, which are
  // contiguous and in the predictions' dtypes. It leaves out a loss whose gradient is absent.
  View loc_grad, cls_grad;
  void *loc_preds_grad, *cls_logits_grad;

  DETOPS_INLINE bool is_backward() const { return loc_grad || cls_grad; }

  DETOPS_INLINE DType loc_loss_type() const {
    return compute_type(max(loc_preds.dtype, loc_target.dtype));
  }

  DETOPS_INLINE DType cls_loss_type() const { return compute_type(cls_logits.dtype); }

  DETOPS_INLINE double positives(int64_t image) const {
    return num_pos.at<double>(image * num_pos.stride[0]);
  }

  DETOPS_INLINE double loc_error(int64_t image, int64_t anchor, int k) const {
    const auto value = [&](const View& view) {
      return view.at<double>(image * view.stride[0] + anchor * view.stride[1] + k * view.stride[2]);
    };
    return value(loc_preds) - value(loc_target);
  }

  DETOPS_INLINE void write_losses(const LossSums& sums, double all_positives) const {
    write_float(loc_loss, loc_loss_type(), 0, sums.loc / max(all_positives, 1.0));
    write_float(cls_loss, cls_loss_type(), 0, sums.cls / max(all_positives, 1.0));
  }

  DETOPS_INLINE LossWeights weights(double all_positives) const {
    const auto weight = [&](const View& grad) {
      return grad ? grad.at<double>(0) / max(all_positives, 1.0) : 0;
    };
    return {weight(loc_grad), weight(cls_grad)};
  }
};

}  // namespace detops

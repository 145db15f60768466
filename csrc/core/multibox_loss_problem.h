// All that a back end needs for multibox_loss, or for its gradients.
#pragma once

#include "core/view.h"

namespace detops {

struct LossSums {
  double loc = 0, cls = 0;
  bool has_bad_label = false;  // the cls_target of an anchor that counts is no column of the logits
  int64_t bad_label = 0;
};

struct MultiboxLossProblem {
  int64_t num_images, num_anchors, num_classes;
  View loc_preds, loc_target;   // [B, A, 4]
  View cls_logits;              // [B, A, C]
  View cls_target, matched_gt;  // [B, A]

  LossSums* sums;
  // [B, 2, A], in the logits' compute type: the shift and the sum of each counted anchor's
  // softmax, in the back end's own order. The loss writes them for its gradients.
  void* softmax_terms;

  // If set, these get the derivatives of loc_weight * sums->loc + cls_weight * sums->cls. They are
  // contiguous, in the dtypes of the predictions.
  void *loc_preds_grad, *cls_logits_grad;
  double loc_weight, cls_weight;
};

}  // namespace detops

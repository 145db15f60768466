// A detector's box outputs, and how they become final corners.
#pragma once

#include "core/coder.h"
#include "core/dual.h"
#include "core/view.h"

namespace detops {

struct BoxSource {
  View boxes;             // [B, N, C, 4]: offsets if there are anchors
  View anchors;           // [B, N, 4], optional
  View anchor_variances;  // [B, N, 4], optional: replaces `variances`
  View image_hw;          // [B, 2], optional: replaces `clip_hw`
  DType compute_type;     // float32 or float64

  BoxFormat format;  // of the anchors, or of the boxes if there are none
  Coding coding;
  Box<double> variances;
  double max_log_scale;  // infinite for no cap
  bool clips;
  double clip_hw[2];
  bool inverse;  // for encode_boxes: `boxes` are corners, and `finish` gives their offsets

  template <class S>
  DETOPS_INLINE Box<S> raw_box(int64_t image, int64_t anchor, int64_t label) const {
    const int64_t* stride = boxes.stride;
    return boxes.box_at<S>(image * stride[0] + anchor * stride[1] + label * stride[2], stride[3]);
  }

  template <class S>
  DETOPS_INLINE Box<S> anchor_box(int64_t image, int64_t anchor) const {
    return row<S>(anchors, image, anchor);
  }

  template <class S>
  DETOPS_INLINE Box<S> variances_of(int64_t image, int64_t anchor) const {
    if (anchor_variances) return row<S>(anchor_variances, image, anchor);
    return {S(variances.x1), S(variances.y1), S(variances.x2), S(variances.y2)};
  }

  // From the three values above; the last two are unused without anchors.
  template <class T>
  DETOPS_INLINE Box<T> finish(int64_t image, const Box<T>& raw, const Box<T>& anchor,
                              const Box<T>& scales) const {
    using S = ScalarOf<T>;
    if (inverse) return encode(raw, scales, anchor, format, coding);
    const Box<T> box = anchors ? decode(raw, scales, anchor, format, coding, S(max_log_scale))
                               : corners(raw, format);
    if (!clips) return box;
    return clip(box, splat<T>(image_side<S>(image, 0)), splat<T>(image_side<S>(image, 1)));
  }

  // The gradient of `raw`, given that of `finish`. No x depends on a y, so two runs find all
  // slopes.
  template <class T>
  DETOPS_INLINE Box<T> pull_back(int64_t image, const Box<T>& raw, const Box<T>& anchor,
                                 const Box<T>& scales, const Box<T>& grad) const {
    const T zero{}, one = splat<T>(1);
    const Box<Dual<T>> fixed_anchor = with_slopes(anchor, zero, zero),
                       fixed_scales = with_slopes(scales, zero, zero);
    const auto by_first = finish(image, with_slopes(raw, one, zero), fixed_anchor, fixed_scales);
    const auto by_second = finish(image, with_slopes(raw, zero, one), fixed_anchor, fixed_scales);
    return {chained(by_first.x1.slope, grad.x1) + chained(by_first.x2.slope, grad.x2),
            chained(by_first.y1.slope, grad.y1) + chained(by_first.y2.slope, grad.y2),
            chained(by_second.x1.slope, grad.x1) + chained(by_second.x2.slope, grad.x2),
            chained(by_second.y1.slope, grad.y1) + chained(by_second.y2.slope, grad.y2)};
  }

  template <class S>
  DETOPS_INLINE Box<S> final_box(int64_t image, int64_t anchor, int64_t label) const {
    const Box<S> raw = raw_box<S>(image, anchor, label);
    return finish(image, raw, anchors ? anchor_box<S>(image, anchor) : raw,
                  variances_of<S>(image, anchor));
  }

  // Of a [B, N, 4] view.
  template <class S>
  static DETOPS_INLINE Box<S> row(const View& view, int64_t image, int64_t anchor) {
    return view.box_at<S>(image * view.stride[0] + anchor * view.stride[1], view.stride[2]);
  }

 private:
  template <class T>
  static DETOPS_INLINE Box<Dual<T>> with_slopes(const Box<T>& box, T first, T second) {
    return {{box.x1, first}, {box.y1, first}, {box.x2, second}, {box.y2, second}};
  }

  template <class S>
  DETOPS_INLINE S image_side(int64_t image, int axis) const {
    if (!image_hw) return static_cast<S>(clip_hw[axis]);
    return image_hw.at<S>(image * image_hw.stride[0] + axis * image_hw.stride[1]);
  }
};

struct DecodeProblem {
  int64_t num_images, num_anchors, boxes_per_anchor;
  BoxSource source;
  void* boxes;  // [B, N, boxes_per_anchor, 4] of source.compute_type
};

// For one box per anchor. `coding.boxes` gets the gradient of the input, not the result.
struct CodingGradientProblem {
  DecodeProblem coding;
  View grad;  // [B, N, 4]
};

}  // namespace detops

// All that a back end needs to run pad_targets.
#pragma once

#include "core/view.h"

namespace detops {

struct ImageObjects {
  int64_t count;
  View boxes;   // [count, 4]
  View labels;  // [count]

  // Past the last object, these give the padding.
  template <class S>
  DETOPS_INLINE Box<S> box(int64_t row) const {
    return row < count ? boxes.box_at<S>(row * boxes.stride[0], boxes.stride[1]) : Box<S>{};
  }

  DETOPS_INLINE int64_t label(int64_t row) const {
    return row < count ? labels.at<int64_t>(row * labels.stride[0]) : -1;
  }
};

struct PaddingProblem {
  int64_t num_images, num_rows;
  const ImageObjects* images;  // [B], in host memory

  DType output_type;   // float32 or float64
  void* gt_boxes;      // [B, G, 4]
  int64_t* gt_labels;  // [B, G]
};

}  // namespace detops

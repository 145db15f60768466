// Decodes boxes a vector at a time.
#pragma once

#include "core/box_source.h"
#include "cpu/box_lanes.h"

namespace detops::cpu::DETOPS_ISA {

// Staging many vectors at once lets scattered stores finish before they are loaded.
constexpr int kDecodeStage = 64;

struct BoxAddress {
  uint32_t anchor, label;
};

// Each anchor's own, or else the four that all share. `variances` is then not read.
template <class S>
DETOPS_INLINE Box<Vec<S>> load_variances(const BoxSource& source, const Box<S>* variances,
                                         int count) {
  return source.anchor_variances ? load_boxes(variances, count)
                                 : splat_box<Vec<S>>(source.variances_of<S>(0, 0));
}

// BoxSource::finish on arrays. Those that the source lacks are not read.
template <class S>
DETOPS_INLINE void finish_boxes(const BoxSource& source, int64_t image, const Box<S>* raw,
                                const Box<S>* anchors, const Box<S>* variances, int count,
                                Box<S>* __restrict boxes) {
  for (int i = 0; i < count; i += kLanes<S>) {
    const Box<Vec<S>> tile = load_boxes(raw + i, count - i);
    const Box<Vec<S>> anchor = source.anchors ? load_boxes(anchors + i, count - i) : tile;
    const Box<Vec<S>> scales = load_variances(source, variances + i, count - i);
    store_boxes(boxes + i, source.finish(image, tile, anchor, scales), count - i);
  }
}

// Writes to `boxes[i]` the final box at `address(i)`, which is called once for each i, in order.
template <class S, class Address>
void decode_boxes(const BoxSource& source, int64_t image, int64_t count, Address address,
                  Box<S>* __restrict boxes) {
  Box<S> raw[kDecodeStage], anchors[kDecodeStage], variances[kDecodeStage];
  const bool has_anchors = static_cast<bool>(source.anchors);
  const bool shared_variances = !source.anchor_variances;
  for (int64_t first = 0; first < count; first += kDecodeStage) {
    const int size = min<int64_t>(kDecodeStage, count - first);
    for (int i = 0; i < size; ++i) {
      const BoxAddress at = address(first + i);
      raw[i] = source.raw_box<S>(image, at.anchor, at.label);
      if (has_anchors) anchors[i] = source.anchor_box<S>(image, at.anchor);
      if (!shared_variances) variances[i] = source.variances_of<S>(image, at.anchor);
    }
    finish_boxes(source, image, raw, anchors, variances, size, boxes + first);
  }
}

}  // namespace detops::cpu::DETOPS_ISA

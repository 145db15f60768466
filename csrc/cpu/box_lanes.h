// Moves boxes between memory and one in each lane.
#pragma once

#include "cpu/transpose.h"

namespace detops::cpu::DETOPS_ISA {

// AVX2 has no cheap shuffle of two whole vectors.
constexpr bool kShufflesWithinPieces = kVectorBytes == 32;

// One box per lane, from `count` >= 1 consecutive boxes. Spare lanes hold zero boxes.
template <class S>
DETOPS_INLINE Box<Vec<S>> load_boxes(const Box<S>* boxes, int64_t count) {
  const S* values = &boxes->x1;
  Vec<S> v[4];
  if (kShufflesWithinPieces && count >= kLanes<S>) {
    constexpr int kSide = kPieceLanes<S>;
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) {
      const S* first = values + 4 * (i % kSide) + i / kSide * kSide;
      v[i] = load_pieces<S>([=](int piece) { return first + 4 * kSide * piece; });
    }
    for (int i = 0; i < 4; i += kSide) transpose_squares<S>(v + i);
    return {v[0], v[1], v[2], v[3]};
  }
  for (int i = 0; i < 4; ++i) {
    const int64_t offset = min<int64_t>(i * kLanes<S>, 4 * count);
    v[i] = count >= kLanes<S> ? load(values + i * kLanes<S>)
                              : load_first(values + offset, 4 * count - offset, S{0});
  }
  const Vec<S> x_low = even_lanes(v[0], v[1]), x_high = even_lanes(v[2], v[3]);
  const Vec<S> y_low = odd_lanes(v[0], v[1]), y_high = odd_lanes(v[2], v[3]);
  return {even_lanes(x_low, x_high), even_lanes(y_low, y_high), odd_lanes(x_low, x_high),
          odd_lanes(y_low, y_high)};
}

template <class V>
DETOPS_INLINE Box<ScalarOf<V>> box_in_lane(const Box<V>& boxes, int lane) {
  return {boxes.x1[lane], boxes.y1[lane], boxes.x2[lane], boxes.y2[lane]};
}

// The inverse of load_boxes.
template <class S>
DETOPS_INLINE void store_boxes(Box<S>* boxes, const Box<Vec<S>>& tile, int64_t count) {
  if (count < kLanes<S>) {
    for (int lane = 0; lane < count; ++lane) boxes[lane] = box_in_lane(tile, lane);
    return;
  }
  S* const values = &boxes->x1;
  if (kShufflesWithinPieces) {
    constexpr int kSide = kPieceLanes<S>;
    Vec<S> v[4] = {tile.x1, tile.y1, tile.x2, tile.y2};
    for (int i = 0; i < 4; i += kSide) transpose_squares<S>(v + i);
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) {
      S* first = values + 4 * (i % kSide) + i / kSide * kSide;
      store_pieces<S>([=](int piece) { return first + 4 * kSide * piece; }, v[i]);
    }
    return;
  }
  const Vec<S> x_low = interleave<0>(tile.x1, tile.x2), x_high = interleave<1>(tile.x1, tile.x2);
  const Vec<S> y_low = interleave<0>(tile.y1, tile.y2), y_high = interleave<1>(tile.y1, tile.y2);
  store(values, interleave<0>(x_low, y_low));
  store(values + kLanes<S>, interleave<1>(x_low, y_low));
  store(values + 2 * kLanes<S>, interleave<0>(x_high, y_high));
  store(values + 3 * kLanes<S>, interleave<1>(x_high, y_high));
}

template <class V>
DETOPS_INLINE void set_lane(Box<V>& boxes, int lane, const Box<ScalarOf<V>>& box) {
  using S = ScalarOf<V>;
  reinterpret_cast<S*>(&boxes.x1)[lane] = box.x1;
  reinterpret_cast<S*>(&boxes.y1)[lane] = box.y1;
  reinterpret_cast<S*>(&boxes.x2)[lane] = box.x2;
  reinterpret_cast<S*>(&boxes.y2)[lane] = box.y2;
}

}  // namespace detops::cpu::DETOPS_ISA

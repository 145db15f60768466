// One anchor's scores, read by a few adjacent lanes.
#pragma once

#include "core/math.h"
#include "core/view.h"
#include "cuda/block/warp.cuh"

namespace detops::cuda {

constexpr int kRowThreads = 256;
// A warp then reads 4 classes of 8 anchors at a time, which suits both layouts of the scores.
constexpr int kRowLanes = 4;

// Calls `function` with a view of the same data, without strides, whose dtype the compiler knows.
// Choosing the type outside a loop lets its loads wait for memory together.
template <class Score, class Function>
DETOPS_DEVICE void with_known_type(const View& scores, Function function) {
  if (sizeof(Score) == 8 || scores.dtype == DType::kFloat32) {
    function(View{scores.data, kDTypeOf<Score>});
  } else if (scores.dtype == DType::kFloat16) {
    function(View{scores.data, DType::kFloat16});
  } else {
    function(View{scores.data, DType::kBFloat16});
  }
}

template <class Score, int kLanes = kRowLanes>
struct ClassRow {
  static constexpr int kTurns = kSoftmaxSums / kLanes;

  const View& scores;  // [images, anchors, classes]
  int64_t offset;
  int classes;
  bool wanted;  // if not, the lanes read nothing, but still take part in the reductions

  // Calls `visit(turn, label, raw)` on this lane's classes, in ascending order. `turn` is
  // label % kSoftmaxSums / kLanes, and a constant once the loop is unrolled.
  template <class Visit>
  DETOPS_DEVICE void scan(Visit visit) const {
    for (int first = threadIdx.x % kLanes; wanted && first < classes; first += kSoftmaxSums) {
      Score raw[kTurns] = {};
      with_known_type<Score>(scores, [&](const View& typed) {
        DETOPS_UNROLL
        for (int turn = 0; turn < kTurns; ++turn) {
          const int label = first + turn * kLanes;
          if (label < classes) raw[turn] = typed.at<Score>(offset + label * scores.stride[2]);
        }
      });
      DETOPS_UNROLL
      for (int turn = 0; turn < kTurns; ++turn) {
        if (first + turn * kLanes < classes) visit(turn, first + turn * kLanes, raw[turn]);
      }
    }
  }

  // Adds `term(label, raw)` in the order of kSoftmaxSums. The whole warp must make the call.
  template <class Term>
  DETOPS_DEVICE Score sum(Term term) const {
    Score sums[kTurns] = {};
    scan([&](int turn, int label, Score raw) { sums[turn] += term(label, raw); });
    DETOPS_UNROLL
    for (Score& part : sums) part = warp_reduce<kLanes>(part, Sum{});
    return pairwise_sum<kTurns>(sums);
  }
};

}  // namespace detops::cuda

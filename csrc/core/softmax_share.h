// The gradient that each logit of a softmax gets through the total.
#pragma once

#include "core/math.h"
#include "core/narrow.h"

namespace detops {

template <class S>
struct SoftmaxShare {
  S peak, scale;

  template <class T>
  DETOPS_INLINE T of(T logit) const {
    return exp(logit - peak) * scale;
  }
};

// One anchor of a [B, N, C] view.
struct LogitRow {
  const View& logits;
  int64_t start, classes;

  template <class S>
  DETOPS_INLINE S at(int64_t label) const {
    return logits.at<S>(start + label * logits.stride[2]);
  }

  // Writes -weight times the softmax to `row`, in the logits' dtype. T is a scalar or a vector.
  template <class T>
  DETOPS_INLINE SoftmaxShare<ScalarOf<T>> write_shares(double weight, void* row) const {
    SoftmaxShare<ScalarOf<T>> share;
    with_stored_type<ScalarOf<T>>(logits.dtype, [&](auto stored) {
      share = write_shares<T, decltype(stored)::kValue>(weight, row);
    });
    return share;
  }

 private:
  static constexpr int kGroup = kSoftmaxSums;

  // Logits come in groups, which are a few vectors on a CPU, and which a GPU loads together.
  template <class T>
  struct Group {
    T parts[kGroup * sizeof(ScalarOf<T>) / sizeof(T)];
  };

  template <class S>
  struct Values {
    S of_class[kGroup];
  };

  template <class T, DType kStored>
  DETOPS_INLINE Group<T> read(int64_t first) const {
    using S = ScalarOf<T>;
    const View typed{logits.data, kStored};
    const int64_t step = logits.stride[2], offset = start + first * step, left = classes - first;
    Values<S> values;
    if (step == 1 && left >= kGroup) {
      for (int k = 0; k < kGroup; ++k) values.of_class[k] = typed.at<S>(offset + k);
    } else {
      for (int k = 0; k < kGroup; ++k) {
        values.of_class[k] = k < left ? typed.at<S>(offset + k * step) : -kInfinity<S>;
      }
    }
    return bit_cast<Group<T>>(values);
  }

  template <class T, DType kStored>
  DETOPS_INLINE SoftmaxShare<ScalarOf<T>> write_shares(double weight, void* row) const {
    using S = ScalarOf<T>;
    constexpr int kParts = sizeof(Group<T>) / sizeof(T);
    Group<T> highest = read<T, kStored>(0), sums = {};
    for (int64_t first = kGroup; first < classes; first += kGroup) {
      const Group<T> group = read<T, kStored>(first);
      for (int k = 0; k < kParts; ++k) highest.parts[k] = max(highest.parts[k], group.parts[k]);
    }
    S peak = -kInfinity<S>;
    for (const S logit : bit_cast<Values<S>>(highest).of_class) peak = max(peak, logit);
    for (int64_t first = 0; first < classes; first += kGroup) {
      const Group<T> group = read<T, kStored>(first);
      for (int k = 0; k < kParts; ++k) sums.parts[k] += exp(group.parts[k] - peak);
    }
    const S total = pairwise_sum(bit_cast<Values<S>>(sums).of_class);
    const SoftmaxShare<S> share = {peak, static_cast<S>(-weight / total)};
    for (int64_t first = 0; first < classes; first += kGroup) {
      Group<T> group = read<T, kStored>(first);
      for (int k = 0; k < kParts; ++k) group.parts[k] = share.of(group.parts[k]);
      const Values<S> values = bit_cast<Values<S>>(group);
      if (first + kGroup <= classes) {
        for (int k = 0; k < kGroup; ++k) write_float(row, kStored, first + k, values.of_class[k]);
        continue;
      }
      for (int k = 0; k < kGroup; ++k) {
        if (first + k < classes) write_float(row, kStored, first + k, values.of_class[k]);
      }
    }
    return share;
  }
};

}  // namespace detops

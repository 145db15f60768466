// One image's class logits, and the sums of their exponentials for a tile of anchors at a time.
#pragma once

#include "core/mining.h"
#include "cpu/read.h"
#include "cpu/runtime.h"
#include "cpu/transpose.h"

namespace detops::cpu::DETOPS_ISA {

template <class S>
class AnchorLogits {
 public:
  using V = Vec<S>;
  static constexpr int kWidth = kLanes<S>;

  AnchorLogits(const View& logits, int64_t image, int64_t num_classes)
      : logits_(logits), start_(image * logits.stride[0]), num_classes_(num_classes) {}

  // Whether a vector is best read as classes of one anchor, not anchors of one class.
  DETOPS_INLINE bool by_rows() const { return num_classes_ >= kWidth && !class_major(); }

  DETOPS_INLINE const S* row(int64_t anchor, S* scratch) const {
    return read_line(logits_, offset(anchor, 0), logits_.stride[2], num_classes_, scratch);
  }

  // Whether `rows` may be used.
  DETOPS_INLINE bool dense() const {
    return logits_.stride[2] == 1 && logits_.stride[1] == num_classes_;
  }

  DETOPS_INLINE const S* rows(int64_t first, int64_t count, S* scratch) const {
    return read_line(logits_, offset(first, 0), 1, count * num_classes_, scratch);
  }

  DETOPS_INLINE const S* column(int64_t c, int64_t first, int64_t count, S* scratch) const {
    return read_line(logits_, offset(first, c), logits_.stride[1], count, scratch);
  }

  DETOPS_INLINE int64_t num_classes() const { return num_classes_; }

  // Fills a vector for each class, with a lane for each of `count` <= kWidth ascending anchors.
  // `scratch` has room for as many.
  void read_tile(const uint32_t* anchors, int64_t count, V* columns, S* scratch) const {
    const int64_t classes = num_classes_;
    const bool adjacent = are_adjacent(anchors, count);
    if (adjacent && class_major()) {
      for (int64_t c = 0; c < classes; ++c)
        columns[c] = load(column(c, anchors[0], kWidth, scratch));
      return;
    }
    const S* lines[kWidth];
    if (adjacent && dense()) {
      const S* block = rows(anchors[0], kWidth, scratch);
      for (int i = 0; i < kWidth; ++i) lines[i] = block + i * classes;
    } else {
      for (int i = 0; i < kWidth; ++i) {
        lines[i] = i < count ? row(anchors[i], scratch + i * classes) : lines[0];
      }
    }
    rows_to_columns(lines, classes, columns);
  }

  // The same tile as kWidth rows, end to end. Spare ones are zero. `scratch` has room for two
  // tiles.
  DETOPS_INLINE const S* read_rows(const uint32_t* anchors, int64_t count, S* scratch) const {
    const int64_t classes = num_classes_;
    const bool adjacent = are_adjacent(anchors, count);
    if (adjacent && dense()) return rows(anchors[0], kWidth, scratch);
    S* lines[kWidth];
    for (int i = 0; i < kWidth; ++i) lines[i] = scratch + i * classes;
    if (adjacent && class_major()) {
      V* const columns = reinterpret_cast<V*>(scratch) + classes;
      read_tile(anchors, count, columns, scratch);
      columns_to_rows([=](int64_t c) { return columns[c]; }, classes, lines);
      return scratch;
    }
    for (int i = 0; i < count; ++i) {
      const S* const values = row(anchors[i], lines[i]);
      if (values != lines[i]) __builtin_memcpy(lines[i], values, classes * sizeof(S));
    }
    for (int64_t i = count * classes; i < kWidth * classes; ++i) scratch[i] = 0;
    return scratch;
  }

  DETOPS_INLINE void prefetch_row(int64_t anchor) const {
    const int64_t bytes = element_bytes(logits_.dtype), step = logits_.stride[2] * bytes;
    const Prefetcher prefetch{logits_.as<char>() + offset(anchor, 0) * bytes,
                              max<int64_t>(step, 64)};
    const int64_t lines = step >= 64 ? num_classes_ : num_classes_ * step / 64 + 1;
    for (int64_t i = 0; i < lines; ++i) prefetch(i);
  }

  // Prefetching one of these for each class fetches the tile of the anchors from `first` on.
  DETOPS_INLINE Prefetcher tile_prefetcher(int64_t first) const {
    const int64_t bytes = element_bytes(logits_.dtype);
    const int64_t step = class_major() ? logits_.stride[2] * bytes : tile_step_;
    return {logits_.as<char>() + offset(first, 0) * bytes, step};
  }

 private:
  DETOPS_INLINE static bool are_adjacent(const uint32_t* anchors, int64_t count) {
    return count == kWidth && anchors[kWidth - 1] - anchors[0] == kWidth - 1;
  }

  DETOPS_INLINE bool class_major() const { return logits_.stride[1] < logits_.stride[2]; }

  DETOPS_INLINE int64_t offset(int64_t anchor, int64_t c) const {
    return start_ + anchor * logits_.stride[1] + c * logits_.stride[2];
  }

  const View logits_;
  const int64_t start_, num_classes_;
  const int64_t tile_step_ = ceil_div(kWidth * logits_.stride[1] * element_bytes(logits_.dtype),
                                      max<int64_t>(num_classes_, 1));
};

// The softmax of up to kWidth anchors, one in each lane.
template <class S, Vec<S> kExp(Vec<S>) = exp>
class SoftmaxTile {
 public:
  using V = Vec<S>;

  explicit SoftmaxTile(const AnchorLogits<S>& logits)
      : logits_(logits), classes_(logits.num_classes()), columns_(2 * classes_) {}

  DETOPS_INLINE void read(const uint32_t* anchors, int64_t count) {
    logits_.read_tile(anchors, count, columns_.data(), scratch());
  }

  // The logits after `read`, and their terms after `exponentiate`.
  DETOPS_INLINE const V* columns() const { return columns_.data(); }
  // As large, and free between calls.
  DETOPS_INLINE S* scratch() const { return reinterpret_cast<S*>(&columns_[classes_]); }

  struct Sums {
    V sum, shift;
  };

  // Turns each logit into exp(logit - shift), or 0 in the column `skipped`, which may be -1. Each
  // prefetcher is called for each column, as there is time here to wait for memory.
  template <class... Prefetchers>
  Sums exponentiate(int64_t skipped, const Prefetchers... prefetchers) {
    V* const columns = columns_.data();
    if (skipped >= 0) columns[skipped] = splat<V>(-kInfinity<S>);
    const V shift = logit_shift(largest());
    if (skipped >= 0) columns[skipped] = shift;

    for_each_abreast(classes_, [&](int64_t c, auto count) __attribute__((always_inline)) {
      constexpr int kCount = decltype(count)::value;
      V terms[kCount];
#pragma GCC unroll 8
      for (int k = 0; k < kCount; ++k) terms[k] = kExp(columns[c + k] - shift);
#pragma GCC unroll 8
      for (int k = 0; k < kCount; ++k) columns[c + k] = terms[k];
#pragma GCC unroll 1
      for (int k = 0; k < kCount; ++k) (prefetchers(c + k), ...);
    });
    if (skipped >= 0) columns[skipped] = V{};
    return {sum(), shift};
  }

 private:
  DETOPS_INLINE V largest() const {
    V parts[4];
    for (V& part : parts) part = splat<V>(-kInfinity<S>);
    int64_t c = 0;
    for (; c + 4 <= classes_; c += 4) {
      for (int k = 0; k < 4; ++k) parts[k] = max(parts[k], columns_[c + k]);
    }
    for (; c < classes_; ++c) parts[0] = max(parts[0], columns_[c]);
    return max(max(parts[0], parts[1]), max(parts[2], parts[3]));
  }

  DETOPS_INLINE V sum() const {
    V parts[kSoftmaxSums];
#pragma GCC unroll 16
    for (int k = 0; k < kSoftmaxSums; ++k) parts[k] = k < classes_ ? columns_[k] : V{};
    for (int64_t c = kSoftmaxSums; c < classes_; c += kSoftmaxSums) {
#pragma GCC unroll 16
      for (int k = 0; k < kSoftmaxSums; ++k) {
        if (c + k < classes_) parts[k] += columns_[c + k];
      }
    }
    return pairwise_sum(parts);
  }

  const AnchorLogits<S>& logits_;
  const int64_t classes_;
  const Buffer<V> columns_;
};

}  // namespace detops::cpu::DETOPS_ISA

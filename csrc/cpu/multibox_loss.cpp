// multibox_loss and its gradients. Only the predictions of anchors that count are read.
#include "core/matching.h"
#include "core/multibox_loss_problem.h"
#include "cpu/anchor_logits.h"
#include "cpu/clear.h"
#include "cpu/dispatch.h"
#include "cpu/narrow.h"
#include "cpu/read.h"
#include "cpu/scaled_softmax.h"

namespace detops::cpu::DETOPS_ISA {
namespace {

using Problem = MultiboxLossProblem;

// Blocks are summed apart and then in order, so the bits do not depend on the threads.
constexpr int64_t kAnchorsPerBlock = 1024;
constexpr int64_t kAhead = 32;  // anchors, whose logits are prefetched
constexpr int64_t kLogitsWorthThreads = 1 << 16;

// The rows of a gradient that belong to one block. Those that are not written become zero.
class GradientRows {
 public:
  GradientRows(void* image_start, DType dtype, int64_t columns, int64_t begin, int64_t all_rows)
      : start_(static_cast<char*>(image_start)),
        dtype_(dtype),
        columns_(columns),
        all_rows_(all_rows),
        next_(begin) {}

  DETOPS_INLINE char* address(int64_t row) const { return start_ + row * row_bytes_; }

  // Rows for the caller to fill.
  DETOPS_INLINE void* take(int64_t first, int64_t count) {
    clear_until(first);
    next_ = max(next_, first + count);
    return address(first);
  }

  template <class S>
  DETOPS_INLINE void write(int64_t first, int64_t count, const S* values) {
    write_line(take(first, count), dtype_, values, count * columns_);
  }

  DETOPS_INLINE void clear_until(int64_t end) {
    if (end > next_) clear(address(next_), address(end), all_rows_ * row_bytes_);
    next_ = max(next_, end);
  }

 private:
  char* const start_;
  const DType dtype_;
  const int64_t columns_, row_bytes_ = columns_ * element_bytes(dtype_);
  const int64_t all_rows_;  // of the batch
  int64_t next_;
};

struct BlockResult {
  LossSums sums = {};
  BadLabel bad_label;
};

template <class S>
class Block {
 public:
  Block(const Problem& problem, int64_t image, int64_t begin)
      : problem_(problem),
        image_(image),
        begin_(begin),
        end_(min(begin + kAnchorsPerBlock, problem.num_anchors)),
        logits_(problem.cls_logits, image, problem.num_classes) {}

  BlockResult run(const ScaledSoftmax<S>& softmax, const LossWeights& weights) {
    BlockResult result;
    list_anchors();
    if (!read_labels(result.bad_label)) return result;
    if (!problem_.is_backward()) result.sums.loc = loc_loss();
    if (problem_.loc_grad) write_loc_gradient(weights.loc);
    for (int64_t i = 0; sparse() && i < num_counted_; ++i) logits_.prefetch_row(counted_[i]);
    if (!problem_.is_backward()) result.sums.cls = cls_loss();
    if (problem_.cls_grad) write_cls_gradient(softmax, weights.cls);
    return result;
  }

 private:
  static constexpr int kWidth = kLanes<S>;

  DETOPS_INLINE int64_t offset(const View& view, int64_t anchor) const {
    return image_ * view.stride[0] + anchor * view.stride[1];
  }

  // Appends `first + i` for each bit i of `members`, and returns the new size.
  DETOPS_INLINE static int64_t append(uint32_t* list, int64_t size, uint32_t first,
                                      uint64_t members) {
    if (members == ~uint64_t{0}) {
      for (uint32_t i = 0; i < 64; ++i) list[size + i] = first + i;
      return size + 64;
    }
    for (; members; members &= members - 1) list[size++] = first + __builtin_ctzll(members);
    return size;
  }

  void list_anchors() {
    const View matched = problem_.matched_gt;
    const int64_t size = end_ - begin_;
    int64_t scratch[kAnchorsPerBlock];
    const int64_t* rows =
        read_line(matched, offset(matched, begin_), matched.stride[1], size, scratch);
    int64_t num_counted = 0, num_positives = 0;
    for (int64_t first = 0; first < size; first += 64) {
      int64_t tail[64];
      const int64_t* states = rows + first;
      if (size - first < 64) {
        for (int i = 0; i < 64; ++i) tail[i] = first + i < size ? states[i] : kIgnored;
        states = tail;
      }
      uint64_t ignored = 0, unmatched = 0;
#pragma GCC unroll 16
      for (int i = 0; i < 64; i += kLanes<int64_t>) {
        ignored |= uint64_t{lanes_where(load(states + i) == kIgnored)} << i;
        unmatched |= uint64_t{lanes_where(load(states + i) < 0)} << i;
      }
      num_counted = append(counted_, num_counted, begin_ + first, ~ignored);
      num_positives = append(positives_, num_positives, begin_ + first, ~unmatched);
    }
    num_counted_ = num_counted;
    num_positives_ = num_positives;
  }

  bool read_labels(BadLabel& bad_label) {
    const View& view = problem_.cls_target;
    int64_t scratch[kAnchorsPerBlock];
    const int64_t* labels =
        read_line(view, offset(view, begin_), view.stride[1], end_ - begin_, scratch);
    const uint64_t classes = problem_.num_classes;
    const int64_t count = num_counted_;
    if (count < end_ - begin_) {
      for (int64_t i = 0; i < count; ++i) scratch[i] = labels[counted_[i] - begin_];
      labels = scratch;
    }
    uint64_t largest = 0;  // as unsigned, so that a negative label is too large
    for (int64_t i = 0; i < count; ++i) {
      largest = max<uint64_t>(largest, labels[i]);
      labels_[i] = labels[i];
    }
    if (count && largest >= classes) {
      while (static_cast<uint64_t>(*labels) < classes) ++labels;
      bad_label = {true, *labels};
      return false;
    }
    for (int64_t i = num_counted_; i % kLanes<float>; ++i) labels_[i] = 0;
    return true;
  }

  double loc_loss() const {
    double sums[4] = {};
    for (int64_t i = 0; i < num_positives_; ++i) {
      for (int k = 0; k < 4; ++k)
        sums[k] += smooth_l1(problem_.loc_error(image_, positives_[i], k));
    }
    return pairwise_sum<4>(sums);
  }

  GradientRows gradient_rows(void* gradient, DType dtype, int64_t columns) const {
    const int64_t skipped = image_ * problem_.num_anchors * columns * element_bytes(dtype);
    return {static_cast<char*>(gradient) + skipped, dtype, columns, begin_,
            problem_.num_images * problem_.num_anchors};
  }

  void write_loc_gradient(double weight) const {
    GradientRows rows = gradient_rows(problem_.loc_preds_grad, problem_.loc_preds.dtype, 4);
    rows.clear_until(end_);
    for (int64_t i = 0; i < num_positives_; ++i) {
      double slopes[4];
      for (int k = 0; k < 4; ++k) {
        slopes[k] = weight * smooth_l1_slope(problem_.loc_error(image_, positives_[i], k));
      }
      rows.write(positives_[i], 1, slopes);
    }
  }

  DETOPS_INLINE int64_t tile_size(int64_t first, int64_t width) const {
    return min(num_counted_ - first, width);
  }

  // As after mining.
  DETOPS_INLINE bool sparse() const { return 8 * num_counted_ < end_ - begin_; }

  DETOPS_INLINE Prefetcher next_tile(int64_t i) const {
    if (sparse()) return {counted_, 0};
    for (const View* view : {&problem_.matched_gt, &problem_.cls_target}) {
      const Prefetcher targets{view->data, element_bytes(view->dtype)};
      for (int j = 0; j < kWidth; j += 8) targets(offset(*view, end_ + i + j));
    }
    return logits_.tile_prefetcher(counted_[i] + kAhead);
  }

  // The block's stretch starts with the terms of its counted anchors.
  DETOPS_INLINE S* softmax_terms(int which) const {
    return static_cast<S*>(problem_.softmax_terms) + (2 * image_ + which) * problem_.num_anchors +
           begin_;
  }

  void save_softmax_terms(int which, const S* values) const {
    S* const terms = softmax_terms(which);
    __builtin_memcpy(terms, values, num_counted_ * sizeof(S));
    __builtin_memset(terms + num_counted_, 0, (end_ - begin_ - num_counted_) * sizeof(S));
  }

  double cls_loss() const {
    SoftmaxTile<S, quick_exp> tile(logits_);
    alignas(kVectorBytes) S own[kAnchorsPerBlock], sums[kAnchorsPerBlock], shifts[kAnchorsPerBlock];
    for (int64_t i = 0; i < num_counted_; i += kWidth) {
      tile.read(counted_ + i, tile_size(i, kWidth));
      const S* values = reinterpret_cast<const S*>(tile.columns());
      for (int j = 0; j < kWidth; ++j) own[i + j] = values[labels_[i + j] * kWidth + j];
      const auto [sum, shift] = tile.exponentiate(-1, next_tile(i));
      store(sums + i, sum);
      store(shifts + i, shift);
    }
    for (int64_t i = 0; i < num_counted_; i += kWidth) {
      store(own + i, hardness_from_sum(load(sums + i), load(shifts + i), load(own + i)));
    }
    save_softmax_terms(0, shifts);
    save_softmax_terms(1, sums);
    constexpr int kTotals = 16;
    for (int64_t i = num_counted_; i % kTotals; ++i) own[i] = 0;
    double totals[kTotals] = {};
    for (int64_t i = 0; i < num_counted_; i += kTotals) {
      for (int k = 0; k < kTotals; ++k) totals[k] += own[i + k];
    }
    return pairwise_sum<kTotals>(totals);
  }

  void write_cls_gradient(const ScaledSoftmax<S>& softmax, const S weight) const {
    const int64_t classes = problem_.num_classes;
    const DType dtype = problem_.cls_logits.dtype;
    GradientRows rows = gradient_rows(problem_.cls_logits_grad, dtype, classes);
    const Buffer<S> scratch(2 * kWidth * classes);
    const S *saved_shifts = softmax_terms(0), *sums = softmax_terms(1);
    alignas(kVectorBytes) S shifts[kAnchorsPerBlock], scales[kAnchorsPerBlock];
    for (int64_t i = 0, count = num_counted_; i < count; ++i) {
      shifts[i] = saved_shifts[i];
      scales[i] = weight / sums[i];
    }
    for (int64_t i = num_counted_; i % kWidth; ++i) shifts[i] = scales[i] = 0;
    if (sparse()) rows.clear_until(end_);
    for (int64_t i = 0; i < num_counted_; i += kWidth) {
      const int64_t count = tile_size(i, kWidth);
      const uint32_t* const anchors = counted_ + i;
      const bool adjacent = anchors[count - 1] - anchors[0] == count - 1;
      const bool in_place = adjacent && count == kWidth && dtype == kDTypeOf<S>;
      S* const slopes = in_place ? static_cast<S*>(rows.take(anchors[0], count)) : scratch.data();
      const Prefetcher output{rows.address(anchors[0] + kWidth),
                              sparse() ? 0 : kWidth * element_bytes(dtype)};
      softmax.write(logits_.read_rows(anchors, count, scratch.data()), load(shifts + i),
                    load(scales + i), slopes, next_tile(i), output);
      for (int64_t j = 0; j < count; ++j) slopes[j * classes + labels_[i + j]] -= weight;
      if (in_place) continue;
      if (adjacent) {
        rows.write(anchors[0], count, slopes);
      } else {
        for (int64_t j = 0; j < count; ++j) rows.write(anchors[j], 1, slopes + j * classes);
      }
    }
    rows.clear_until(end_);
  }

  const Problem& problem_;
  const int64_t image_, begin_, end_;
  const AnchorLogits<S> logits_;
  int64_t num_counted_ = 0, num_positives_ = 0;
  uint32_t counted_[kAnchorsPerBlock], positives_[kAnchorsPerBlock];
  int32_t labels_[kAnchorsPerBlock];  // of the counted anchors
};

}  // namespace

template <>
void solve(const MultiboxLossProblem& problem, const Pool& pool) {
  const int64_t per_image = ceil_div(problem.num_anchors, kAnchorsPerBlock);
  const int64_t count = problem.num_images * per_image;
  const int64_t logits = problem.num_images * problem.num_anchors * (problem.num_classes + 4);
  // Threads that fault in the same huge page both clear it, so each takes a long stretch.
  const int64_t grain = logits < kLogitsWorthThreads ? count : ceil_div(count, 4 * pool.threads);
  double positives = 0;
  for (int64_t i = 0; i < problem.num_images; ++i) positives += problem.positives(i);
  const LossWeights weights = problem.weights(positives);
  const Buffer<BlockResult> parts(count);
  with_compute_type(problem.cls_logits.dtype, [&](auto zero) {
    using S = decltype(zero);
    const ScaledSoftmax<S> softmax(problem.cls_grad ? problem.num_classes : 0);
    parallel_ranges(pool, count, max<int64_t>(grain, 1), [&](int64_t i, int64_t end) {
      for (; i < end; ++i) {
        parts[i] = Block<S>(problem, i / per_image, i % per_image * kAnchorsPerBlock)
                       .run(softmax, weights);
      }
    });
  });
  LossSums total = {};
  for (int64_t i = 0; i < count && !problem.bad_label->found; ++i) {
    total = total + parts[i].sums;
    *problem.bad_label = parts[i].bad_label;
  }
  if (!problem.is_backward()) problem.write_losses(total, positives);
}

}  // namespace detops::cpu::DETOPS_ISA

// multibox_loss and its gradients. Only the predictions of anchors that count are read.
#include "core/matching.h"
#include "core/mining.h"
#include "core/multibox_loss_problem.h"
#include "cuda/block/scan.cuh"
#include "cuda/class_row.cuh"

namespace detops::cuda {
namespace {

using Problem = MultiboxLossProblem;

constexpr int kThreads = kRowThreads;

// A block owns `rows` adjacent anchors of the batch: a multiple of `step`, and up to one per
// thread.
int rows_per_block(const Problem& problem, int step) {
  constexpr int64_t kLogitsPerBlock = 1 << 13;
  const int64_t rows = ceil_div(kLogitsPerBlock, max<int64_t>(problem.num_classes, 1));
  return min<int64_t>(round_up(rows, step), kThreads);
}

// Anchor `row` of the batch, which has at most 2^28.
struct Anchor {
  DETOPS_DEVICE Anchor(const Problem& problem, uint32_t row)
      : image(row / static_cast<uint32_t>(problem.num_anchors)),
        index(row % static_cast<uint32_t>(problem.num_anchors)) {}

  DETOPS_DEVICE int64_t offset(const View& view) const {
    return image * view.stride[0] + index * view.stride[1];
  }

  DETOPS_DEVICE int64_t integer(const View& view) const { return view.at<int64_t>(offset(view)); }

  DETOPS_DEVICE int label(const Problem& problem) const {
    const int64_t value = integer(problem.cls_target);
    DETOPS_DEVICE_ASSERT(value >= 0 && value < problem.num_classes,
                         "multibox_loss: cls_target must be one of the columns of cls_logits");
    return value;
  }

  // `which` is 0 for the softmax's shift, and 1 for its sum.
  template <class S>
  DETOPS_DEVICE S& term(const Problem& problem, int which) const {
    return static_cast<S*>(
        problem.softmax_terms)[(2 * image + which) * problem.num_anchors + index];
  }

  int64_t image, index;
};

DETOPS_DEVICE int rows_of_block(const Problem& problem, int rows) {
  return min<int64_t>(problem.num_images * problem.num_anchors - int64_t{blockIdx.x} * rows, rows);
}

struct CountedRows {
  uint32_t rows[kThreads];
};

// The block lists its anchors that count, as mining leaves few, and gives each kLanes lanes.
template <class S, int kLanes>
DETOPS_KERNEL(kThreads)
void sum_losses(Problem problem, int rows, LossSums* parts) {
  auto& counted = block_shared<CountedRows>().rows;
  const uint32_t own_row = blockIdx.x * rows + threadIdx.x;
  LossSums sums = {};
  int64_t matched = kIgnored;
  if (static_cast<int>(threadIdx.x) < rows_of_block(problem, rows)) {
    const Anchor own(problem, own_row);
    matched = own.integer(problem.matched_gt);
    if (matched == kIgnored) own.term<S>(problem, 0) = own.term<S>(problem, 1) = 0;
    for (int k = 0; matched >= 0 && k < 4; ++k) {
      sums.loc += smooth_l1(problem.loc_error(own.image, own.index, k));
    }
  }
  const bool counts = matched != kIgnored;
  const Scanned<int> place = block_count(counts);
  if (counts) counted[place.before] = own_row;
  __syncthreads();

  const View& logits = problem.cls_logits;
  for (int first = warp_id() * kWarpSize / kLanes; first < place.total;
       first += kThreads / kLanes) {
    const int i = first + lane_id() / kLanes;
    const Anchor anchor(problem, counted[min(i, place.total - 1)]);
    ClassRow<S, kLanes> row(logits, anchor.offset(logits), problem.num_classes, i < place.total);
    S largest = -kInfinity<S>;
    row.scan([&](int, S logit) { largest = max(largest, logit); });
    const S labelled = row.at(anchor.label(problem));
    const S shift = logit_shift(warp_reduce<kLanes>(largest, Max{}));
    const S sum = row.sum([&](int, S logit) { return quick_exp(logit - shift); });
    if (!row.wanted || threadIdx.x % kLanes) continue;
    anchor.term<S>(problem, 0) = shift;
    anchor.term<S>(problem, 1) = sum;
    sums.cls += hardness_from_sum(sum, shift, labelled);
  }
  sums = sum_for_first_thread(sums);
  if (threadIdx.x == 0) parts[blockIdx.x] = sums;
}

DETOPS_DEVICE double positives_for_first_thread(const Problem& problem) {
  double sum = 0;
  for (int64_t i = threadIdx.x; i < problem.num_images; i += kThreads) sum += problem.positives(i);
  return sum_for_first_thread(sum);
}

// One block adds in a fixed order, so every run gives the same bits.
DETOPS_KERNEL(kThreads)
void finish_losses(Problem problem, const LossSums* parts, int64_t count) {
  LossSums sums = {};
  for (int64_t i = threadIdx.x; i < count; i += kThreads) sums = sums + parts[i];
  sums = sum_for_first_thread(sums);
  const double positives = positives_for_first_thread(problem);
  if (threadIdx.x == 0) problem.write_losses(sums, positives);
}

DETOPS_KERNEL(kThreads)
void weigh_losses(Problem problem, LossWeights* weights) {
  const double positives = positives_for_first_thread(problem);
  if (threadIdx.x == 0) *weights = problem.weights(positives);
}

template <class S>
struct SoftmaxRows {
  struct Row {
    int64_t offset;
    S shift, scale;
  } of_thread[kThreads];
  int labels[kThreads];  // -1 if the anchor does not count
};

// Each thread prepares an anchor. The block then runs straight through their rows of the gradient.
template <class S>
DETOPS_KERNEL(kThreads)
void write_gradients(Problem problem, int rows, const LossWeights* weights) {
  auto& shared = block_shared<SoftmaxRows<S>>();
  const View& logits = problem.cls_logits;
  const int64_t first_row = int64_t{blockIdx.x} * rows;
  const int count = rows_of_block(problem, rows), classes = problem.num_classes;
  const S weight = weights->cls;
  if (static_cast<int>(threadIdx.x) < count) {
    const Anchor own(problem, first_row + threadIdx.x);
    const int64_t matched = own.integer(problem.matched_gt);
    for (int k = 0; problem.loc_grad && k < 4; ++k) {
      const double slope =
          matched < 0 ? 0
                      : weights->loc * smooth_l1_slope(problem.loc_error(own.image, own.index, k));
      write_float(problem.loc_preds_grad, problem.loc_preds.dtype,
                  4 * (first_row + threadIdx.x) + k, slope);
    }
    shared.labels[threadIdx.x] = matched == kIgnored ? -1 : own.label(problem);
    if (matched != kIgnored) {
      shared.of_thread[threadIdx.x] = {own.offset(logits), own.term<S>(problem, 0),
                                       weight / own.term<S>(problem, 1)};
    }
  }
  __syncthreads();
  if (!problem.cls_grad || classes == 0) return;

  with_stored_type<S>(logits.dtype, [&](auto stored) {
    const View typed{logits.data, decltype(stored)::kValue};
    constexpr int kLoads = 8;  // that wait for memory together
    const int row_step = kThreads / classes, column_step = kThreads % classes;
    int row = threadIdx.x / classes, column = threadIdx.x % classes;
    for (int64_t at = first_row * classes + threadIdx.x; row < count; at += kLoads * kThreads) {
      struct {
        int row, column, label;
        S logit;
      } items[kLoads];
      DETOPS_UNROLL
      for (auto& item : items) {
        item = {row, column, row < count ? shared.labels[row] : -1, 0};
        if (item.label >= 0) {
          item.logit = typed.at<S>(shared.of_thread[row].offset + column * logits.stride[2]);
        }
        column += column_step;
        row += row_step + (column >= classes);
        if (column >= classes) column -= classes;
      }
      DETOPS_UNROLL
      for (int j = 0; j < kLoads; ++j) {
        const auto& item = items[j];
        S slope = 0;
        if (item.label >= 0) {
          const auto& softmax = shared.of_thread[item.row];
          slope = quick_exp(item.logit - softmax.shift) * softmax.scale;
          if (item.column == item.label) slope -= weight;
        }
        if (item.row < count) {
          write_float(problem.cls_logits_grad, typed.dtype, at + j * kThreads, slope);
        }
      }
    }
  });
}

template <class S, int kLanes>
void forward(const Problem& problem, Context& context) {
  const int rows = rows_per_block(problem, kThreads / kLanes);
  const int64_t blocks = ceil_div(problem.num_images * problem.num_anchors, rows);
  LossSums* parts;
  context.carve([&](Workspace& workspace) { parts = workspace.take<LossSums>(blocks); });
  launch(context, sum_losses<S, kLanes>, blocks, kThreads, problem, rows, parts);
  launch(context, finish_losses, 1, kThreads, problem, parts, blocks);
}

template <class S>
void backward(const Problem& problem, Context& context) {
  const int rows = rows_per_block(problem, 1);
  const int64_t blocks = ceil_div(problem.num_images * problem.num_anchors, rows);
  LossWeights* weights;
  context.carve([&](Workspace& workspace) { weights = workspace.take<LossWeights>(1); });
  launch(context, weigh_losses, 1, kThreads, problem, weights);
  launch(context, write_gradients<S>, blocks, kThreads, problem, rows, weights);
}

}  // namespace

template <>
void solve(const Problem& problem, Context& context) {
  with_compute_type(problem.cls_logits.dtype, [&](auto zero) {
    using S = decltype(zero);
    if (problem.is_backward()) return backward<S>(problem, context);
    with_row_lanes(problem.cls_logits, problem.num_classes,
                   [&](auto lanes) { forward<S, decltype(lanes)::value>(problem, context); });
  });
}

}  // namespace detops::cuda

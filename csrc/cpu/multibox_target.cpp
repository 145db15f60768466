// multibox_target: match each image, mine its negatives, then write every output once.
#include "core/coder.h"
#include "cpu/box_lanes.h"
#include "cpu/dispatch.h"
#include "cpu/matcher.h"
#include "cpu/miner.h"

namespace detops::cpu::DETOPS_ISA {
namespace {

using Problem = MultiboxTargetProblem;

constexpr int64_t kAnchorsPerTask = 16384, kAnchorsPerWrite = 1024;
constexpr int64_t kAnchorsWorthThreads = 4096;

// `count` <= kTile boxes, one per lane; `box(i)` returns each.
template <class Read>
DETOPS_INLINE Box<Floats> gather_boxes(int64_t count, const Read& box) {
  Box<float> boxes[kTile] = {};
  for (int64_t i = 0; i < count; ++i) boxes[i] = box(i);
  return load_boxes(boxes, kTile);
}

void index_anchors(const Problem& problem, int64_t image, BoxTree& tree, const Pool& pool) {
  const View& view = problem.anchors;
  const bool dense = view.dtype == DType::kFloat32 && view.stride[1] == 4 && view.stride[2] == 1;
  const auto read = [&](int64_t first, int64_t count) {
    if (!dense) {
      return gather_boxes(count, [&](int64_t i) { return problem.anchor(image, first + i); });
    }
    const float* values = view.as<float>() + image * view.stride[0];
    return load_boxes(reinterpret_cast<const Box<float>*>(values) + first, count);
  };
  tree.build(problem.num_anchors, read, pool);
}

// The rows of one image that are not padding.
struct GroundTruth {
  GroundTruth(const Problem& problem, int64_t image) : rows(problem.num_gt) {
    int64_t size = 0;
    for (int64_t row = 0; row < problem.num_gt; ++row) {
      rows[size] = row;
      size += problem.gt_label(image, row) >= 0;
    }
    const auto read = [&](int64_t first, int64_t count) {
      return gather_boxes(count, [&](int64_t i) { return problem.gt_box(image, rows[first + i]); });
    };
    tree.build(size, read, Pool{});
  }

  Buffer<int32_t> rows;
  BoxTree tree;
};

void write_positives(const Problem& problem, int64_t image, const GroundTruth& gts,
                     const int32_t* states, const uint32_t* anchors, int64_t count) {
  const int64_t start = image * problem.num_anchors;
  const auto row = [&](int64_t i) { return gts.rows[states[anchors[i]]]; };
  const Box<Floats> offsets =
      encode(gather_boxes(count, [&](int64_t i) { return problem.gt_box(image, row(i)); }),
             splat_box<Floats>(problem.variances),
             gather_boxes(count, [&](int64_t i) { return problem.anchor(image, anchors[i]); }));
  for (int64_t i = 0; i < count; ++i) {
    problem.cls_target[start + anchors[i]] = problem.gt_label(image, row(i));
    problem.loc_target[start + anchors[i]] = box_in_lane(offsets, i);
    problem.matched_gt[start + anchors[i]] = row(i);
  }
}

// Fills a block as if it had no positives, and corrects those while it is still in the cache.
void write_block(const Problem& problem, int64_t image, const GroundTruth& gts,
                 const int32_t* states, int64_t begin, int64_t end) {
  const int64_t start = image * problem.num_anchors;
  const int64_t background = problem.background, ignore_label = problem.ignore_label;
  int64_t* __restrict const labels = problem.cls_target + start;
  int64_t* __restrict const matches = problem.matched_gt + start;
  for (int64_t i = begin; i < end; ++i) {
    const int64_t state = states[i];
    matches[i] = state;
    labels[i] = state == kNegative ? background : ignore_label;
  }
  __builtin_memset(problem.loc_target + start + begin, 0, (end - begin) * sizeof(Box<float>));

  uint32_t positives[kAnchorsPerWrite];
  int64_t count = 0;
  for (int64_t i = begin; i < end; i += kTile) {
    uint32_t lanes = lanes_where(load(states + i) >= 0) & first_lanes<float>(end - i);
    for (; lanes; lanes &= lanes - 1) positives[count++] = i + lowest_lane(lanes);
  }
  for (int64_t i = 0; i < count; i += kTile) {
    write_positives(problem, image, gts, states, positives + i, min<int64_t>(count - i, kTile));
  }
}

void solve_image(const Problem& problem, int64_t image, const BoxTree& anchors, const Pool& pool) {
  const int64_t num_anchors = problem.num_anchors;
  const GroundTruth gts(problem, image);
  const Buffer<int32_t> buffer(num_anchors);
  int32_t* const states = buffer.data();
  Matcher(anchors, gts.tree, problem.rules, states).run(pool);

  int32_t num_pos = 0, num_candidates = 0;
  for (int64_t i = 0; i < num_anchors; ++i) {
    num_pos += states[i] >= 0;
    num_candidates += states[i] == kNegative;
  }
  problem.num_pos[image] = num_pos;

  const int64_t keep =
      negatives_to_keep(num_pos, problem.negative_ratio, problem.min_negatives, num_candidates);
  if (problem.cls_logits && keep < num_candidates) {
    with_compute_type(problem.cls_logits.dtype, [&](auto logit) {
      Miner<decltype(logit)>(problem, image).run(states, keep, pool);
    });
  }

  parallel_ranges(pool, num_anchors, kAnchorsPerTask, [&](int64_t begin, int64_t end) {
    for (; begin < end; begin += kAnchorsPerWrite) {
      write_block(problem, image, gts, states, begin, min(begin + kAnchorsPerWrite, end));
    }
  });
}

}  // namespace

template <>
void solve(const MultiboxTargetProblem& problem, const Pool& all_threads) {
  if (problem.num_images == 0) return;
  const bool worth_threads = problem.num_images * problem.num_anchors >= kAnchorsWorthThreads;
  const Pool pool = worth_threads ? all_threads : Pool{};
  const bool shared = problem.anchors.stride[0] == 0;
  BoxTree shared_anchors;
  if (shared) index_anchors(problem, 0, shared_anchors, pool);

  const bool large = problem.num_anchors >= 4 * kAnchorsPerTask;
  for_each_image(pool, problem.num_images, large, [&](int64_t image, const Pool& threads) {
    BoxTree own_anchors;
    if (!shared) index_anchors(problem, image, own_anchors, threads);
    solve_image(problem, image, shared ? shared_anchors : own_anchors, threads);
  });
}

}  // namespace detops::cpu::DETOPS_ISA

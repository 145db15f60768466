// multibox_target: find each ground truth's best anchor, settle disputes over anchors, assign
// every anchor, and mine. IoUs are computed where they are needed, and never stored.
#include "core/coder.h"
#include "cuda/bipartite.cuh"
#include "cuda/mining.cuh"

namespace detops::cuda {
namespace {

constexpr int kTileWarps = 8, kTileThreads = kTileWarps * kWarpSize;

// The whole warp must make the call.
DETOPS_DEVICE void write_envelope(const AnchorTiles& tiles, uint32_t i) {
  const uint32_t anchor = i % tiles.count * kWarpSize + lane_id();
  const Envelope<float> envelope =
      warp_reduce(envelope_of(tiles.anchor(i / tiles.count,
                                           min<uint32_t>(anchor, tiles.problem.num_anchors - 1))),
                  [](const Envelope<float>& a, const Envelope<float>& b) { return merge(a, b); });
  if (lane_id() == 0) tiles.envelopes[i] = envelope;
}

// No IoU is below 0, so anchor 0 is claimed until a better one is found, if 0 can be forced.
DETOPS_DEVICE void write_target(const AnchorTiles& tiles, uint32_t i) {
  const MultiboxTargetProblem& problem = tiles.problem;
  const uint32_t rows = problem.num_gt, image = i / rows, row = i % rows;
  const int64_t label = problem.gt_label(image, row);
  DETOPS_DEVICE_ASSERT(label < 0 || label != problem.background,
                       "multibox_target: gt_labels must differ from background");
  tiles.targets[i] = {for_matching(problem.gt_box(image, row)), label >= 0};
  const bool claims = label >= 0 && problem.rules.force != Force::kNone;
  tiles.claims[i] = claims ? min(tiles.no_claim(), rank_key(0.f, 0)) : tiles.no_claim();
}

// Three small jobs in one launch, each for as many items as it has.
DETOPS_KERNEL(kTileThreads)
void prepare_tiles(AnchorTiles tiles, int64_t num_envelopes, int64_t num_targets) {
  const int64_t i = grid_thread();
  if (i / kWarpSize < num_envelopes) write_envelope(tiles, i / kWarpSize);
  if (i < num_targets) write_target(tiles, i);
  if (i < tiles.problem.num_images) tiles.problem.num_pos[i] = 0;
}

// A warp owns a tile. Claims only improve, so reading one too early merely costs work.
DETOPS_KERNEL(kTileThreads)
void claim_anchors(AnchorTiles tiles) {
  const WarpTile own(tiles);
  if (own.tile >= tiles.count) return;
  uint64_t* claims = tiles.claims + own.image * tiles.problem.num_gt;
  own.for_each_target(
      tiles,
      [&](int row, float ceiling) {
        return ceiling > 0 && best_possible_key(ceiling, own.tile) < atomic_load(&claims[row]);
      },
      [&](int row, float overlap) {
        const uint64_t best = warp_reduce(rank_key(overlap, own.index), Min{});
        if (lane_id() == 0) atomic_min(&claims[row], best);
      });
}

// The row that the lane's anchor is assigned to, or kNegative or kIgnored, before mining.
DETOPS_DEVICE int assigned_row(const AnchorTiles& tiles, const WarpTile& own) {
  const MatchRules& rules = tiles.problem.rules;
  const uint64_t* claims = tiles.claims + own.image * tiles.problem.num_gt;
  const uint64_t no_claim = tiles.no_claim();
  const bool all_best = rules.force == Force::kAllBest;
  int first_real = INT32_MAX, best_row = 0, claimant = kNegative;
  float best_iou = 0;
  bool ties_a_claim = false;
  own.for_each_target(
      tiles,
      [&](int row, float ceiling) {
        first_real = min(first_real, row);
        const uint64_t claim = claims[row];
        // An anchor forced by all_best goes to its own best row, however low their IoU.
        if (all_best) return ceiling > 0 || (claim != no_claim && key_score<float>(claim) == 0);
        return ceiling >= rules.lowest_relevant_iou() ||
               (claim != no_claim && key_index(claim) / kWarpSize == own.tile);
      },
      [&](int row, float overlap) {
        if (overlap > best_iou) best_row = row;
        best_iou = max(best_iou, overlap);
        const uint64_t claim = claims[row];
        if (claim == no_claim) return;
        if (key_index(claim) == own.index) claimant = row;
        ties_a_claim |= overlap == key_score<float>(claim);
      });

  first_real = warp_reduce(first_real, Min{});
  if (first_real == INT32_MAX) return kNegative;
  if (best_iou == 0) best_row = first_real;
  if (all_best && ties_a_claim) return best_row;
  return claimant >= 0 ? claimant : rules.by_threshold(best_iou, best_row);
}

// One store instead of four. A fresh tensor is aligned enough.
struct alignas(16) AlignedBox {
  Box<float> box;
};

// A warp owns a tile, and writes all of its outputs.
DETOPS_KERNEL(kTileThreads)
void assign_anchors(AnchorTiles tiles) {
  const MultiboxTargetProblem& problem = tiles.problem;
  const WarpTile own(tiles);
  if (own.tile >= tiles.count) return;
  const int row = assigned_row(tiles, own);
  const int positives = __popc(ballot(row >= 0 && !own.repeats()));
  if (lane_id() == 0 && positives) atomic_add(&problem.num_pos[own.image], positives);
  if (own.repeats()) return;

  int64_t label = row == kNegative ? problem.background : problem.ignore_label;
  Box<float> offsets = {};
  if (row >= 0) {
    label = problem.gt_label(own.image, row);
    offsets = encode(problem.gt_box(own.image, row), problem.variances,
                     problem.anchor(own.image, own.index));
  }
  const int64_t i = own.image * problem.num_anchors + own.index;
  problem.cls_target[i] = label;
  problem.matched_gt[i] = row;
  reinterpret_cast<AlignedBox*>(problem.loc_target)[i] = {offsets};
}

}  // namespace

// B * A and B * G are at most 2^28, so 32 bits number the items and every grid fits.
template <>
void solve(const MultiboxTargetProblem& problem, Context& context) {
  const int64_t images = problem.num_images, count = ceil_div(problem.num_anchors, kWarpSize);
  if (images == 0) return;
  AnchorTiles tiles = {problem, static_cast<uint32_t>(count), nullptr, nullptr, nullptr};
  const int64_t envelopes = tiles.shared() ? count : images * count;
  const int64_t targets = images * problem.num_gt;
  context.carve([&](Workspace& workspace) {
    tiles.envelopes = workspace.take<Envelope<float>>(envelopes);
    tiles.targets = workspace.take<Target>(targets);
    tiles.claims = workspace.take<uint64_t>(targets);
  });
  const int64_t threads = max(images, max(envelopes * kWarpSize, targets));
  launch(context, prepare_tiles, ceil_div(threads, kTileThreads), kTileThreads, tiles, envelopes,
         targets);
  if (count == 0) return;

  const int64_t blocks = ceil_div(images * count, kTileWarps);
  if (problem.rules.force != Force::kNone) {
    launch(context, claim_anchors, blocks, kTileThreads, tiles);
  }
  if (problem.rules.force == Force::kBipartite && problem.num_gt > 1) {
    resolve_disputes(context, tiles);
  }
  launch(context, assign_anchors, blocks, kTileThreads, tiles);
  if (problem.cls_logits) {
    with_compute_type(problem.cls_logits.dtype,
                      [&](auto logit) { mine_negatives<decltype(logit)>(context, problem); });
  }
}

}  // namespace detops::cuda

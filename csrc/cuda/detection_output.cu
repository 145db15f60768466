// detection_output: score the anchors, then walk the best candidates with one block per image.
// Where shapes and options could give that block too much work, all candidates go through the
// kernels of nms instead.
#include <stdexcept>
#include <string>

#include "cuda/detection_walk.cuh"
#include "cuda/rank.cuh"
#include "cuda/suppress.cuh"

namespace detops::cuda {
namespace {

// Upper bounds for one image, from shapes and options alone.
struct Bounds {
  int64_t candidates;
  int64_t entering;  // past top_k
  int64_t listed;    // by the walk at a time
  int64_t kept;      // by the walk
};

Bounds bounds_for(const DetectionProblem& problem) {
  const int64_t per_anchor = problem.multi_label ? problem.num_classes : 1;
  const int64_t candidates = problem.num_anchors * per_anchor, groups = num_top_k_groups(problem);
  const int64_t entering =
      groups ? min(candidates, min(problem.top_k, candidates) * groups) : candidates;
  return {candidates, entering, min<int64_t>(problem.num_anchors, kDetectionTile) * per_anchor,
          keeps_more_than_rows(problem) ? entering : min(entering, problem.max_detections)};
}

// Estimated, not measured, for scores and boxes that make the walk see every candidate it can.
double longest_walk_seconds(const DetectionProblem& problem, const Bounds& bounds) {
  constexpr double kPerTile = 50e-6, kPerKey = 0.5e-9, kPerPair = 0.05e-9;
  const bool closes_levels = problem.top_k != kNoLimit && !problem.top_k_per_class;
  const int64_t walked =
      closes_levels ? min(bounds.candidates, bounds.entering + problem.num_levels * bounds.listed)
                    : bounds.candidates;
  const double keys = problem.num_anchors + bounds.listed + num_counters(problem);
  return ceil_div(walked, kDetectionTile - kSelectionSlack) * (kPerTile + keys * kPerKey) +
         kPerPair * bounds.entering * bounds.kept;
}

bool should_walk(const DetectionProblem& problem, const Bounds& bounds) {
  constexpr double kMaxWalkSeconds = 30;
  const bool can_walk = longest_walk_seconds(problem, bounds) <= kMaxWalkSeconds;
  if (!threshold_adapts(problem.iou_threshold, problem.eta)) {
    // The walk's time grows with the square of the survivors, and the sort's with the candidates.
    const bool keeps_many =
        bounds.kept > 2048 && bounds.kept * bounds.kept > 64 * bounds.candidates;
    return can_walk && !keeps_many;
  }
  if (can_walk) return true;
  throw std::invalid_argument(
      "detection_output: eta must be 1 on CUDA for " + std::to_string(bounds.candidates) +
      " candidates per image and up to " + std::to_string(bounds.kept) +
      " survivors (or set top_k, or lower max_detections), got " + std::to_string(problem.eta));
}

template <class S, class Score>
void walk(Context& context, const ScoreTable<Score>& table, int64_t images, const Bounds& bounds) {
  WalkMemory<S, Score> memory = {bounds.listed, bounds.kept, nullptr, nullptr, nullptr};
  context.carve([&](Workspace& workspace) {
    memory.lists = workspace.take<RankKey<Score>>(images * bounds.listed);
    memory.kept = workspace.take<Candidate<S>>(images * bounds.kept);
    memory.counters = workspace.take<uint32_t>(images * num_counters(table.problem));
  });
  launch(context, walk_candidates<S, Score>, images, kDetectionTile, table, memory);
}

// The Source of rank.cuh. Without multi_label, the i-th candidate is anchor i's best.
template <class S, class ScoreType>
struct AllCandidates {
  using Score = ScoreType;
  using Key = RankKey<Score>;

  ScoreTable<Score> table;

  DETOPS_DEVICE Key key(int64_t image, uint32_t i) const {
    const bool multi_label = table.problem.multi_label;
    const Key best = table.best[table.slot(image, multi_label ? table.anchor_of(i) : i)];
    return multi_label && best != kNoKey<Key> ? table.key_at(image, i) : best;
  }

  // kNoKey becomes kUnranked.
  DETOPS_DEVICE BitsOf<Score> rank(int64_t image, uint32_t i) const {
    return key(image, i) >> kKeyIndexBits;
  }

  DETOPS_DEVICE Candidate<S> candidate(int64_t image, uint32_t i) const {
    return decode_candidate<S>(table, image, key_index(key(image, i)));
  }
};

// A block owns one image's ranked candidates.
template <class S, class Score>
DETOPS_KERNEL(kDetectionTile)
void apply_top_k(ScoreTable<Score> table, Suppression<S> job, uint32_t* counters) {
  RowWriter<Score> writer(table, blockIdx.x, counters);
  Candidate<S>* ranked = job.ranked + blockIdx.x * job.size;
  for (int64_t first = 0; first < job.size && ranked[first].index != kExcluded;
       first += kDetectionTile) {
    const int64_t i = first + threadIdx.x;
    const uint32_t index = i < job.size ? ranked[i].index : kExcluded;
    const bool enters = writer.enter(index != kExcluded, index);
    if (i < job.size && !enters) ranked[i].dropped = true;
  }
}

// A block owns one image's survivors.
template <class S, class Score>
DETOPS_KERNEL(kDetectionTile)
void write_survivors(ScoreTable<Score> table, Suppression<S> job, uint32_t* counters) {
  RowWriter<Score> writer(table, blockIdx.x, counters);
  const Candidate<S>* kept = job.kept + blockIdx.x * job.limit;
  const int64_t count = job.counts[blockIdx.x];
  for (int64_t first = 0; first < count && writer.rows_left() > 0; first += kDetectionTile) {
    const int64_t i = first + threadIdx.x;
    writer.emit(i < count, kept[min(i, count - 1)]);
  }
  writer.pad();
}

template <class S, class Score>
void sort_and_suppress(Context& context, const ScoreTable<Score>& table, int64_t images,
                       const Bounds& bounds) {
  const DetectionProblem& problem = table.problem;
  const bool skips_rows = problem.max_per_class < problem.max_detections;
  Suppression<S> job = {};
  job.images = images;
  job.size = bounds.candidates;
  job.limit = skips_rows ? bounds.entering : bounds.kept;
  uint32_t* counters;
  context.carve([&](Workspace& workspace) {
    job.ranked = workspace.take<Candidate<S>>(images * job.size);
    job.kept = workspace.take<Candidate<S>>(images * job.limit);
    job.counts = workspace.take<int64_t>(images);
    counters = workspace.take<uint32_t>(images * num_counters(problem));
  });
  rank_candidates(context, AllCandidates<S, Score>{table}, images, job.size, job.ranked);
  if (problem.top_k != kNoLimit) {
    launch(context, apply_top_k<S, Score>, images, kDetectionTile, table, job, counters);
  }
  suppress(context, job, problem.iou_threshold);
  launch(context, write_survivors<S, Score>, images, kDetectionTile, table, job, counters);
}

template <class S, class Score>
void solve_in_passes(const DetectionProblem& problem, Context& context) {
  const Bounds bounds = bounds_for(problem);
  const bool walks = should_walk(problem, bounds);
  // Passes bound the grids, the memory and the time of a launch.
  const int64_t work = 1 + bounds.candidates + 8 * num_counters(problem);
  const int64_t step = min(clamp<int64_t>((int64_t{1} << 31) / work, 1, kMaxImagesPerPass),
                           walks ? kMaxImagesPerPass : images_per_pass(bounds.candidates));
  for (int64_t first = 0; first < problem.num_images; first += step) {
    const int64_t images = min(step, problem.num_images - first);
    const ScoreTable<Score> table = make_score_table<Score>(context, problem, first, images);
    if (walks) {
      walk<S>(context, table, images, bounds);
    } else {
      sort_and_suppress<S>(context, table, images, bounds);
    }
    context.recycle();
  }
}

}  // namespace

template <>
void solve(const DetectionProblem& given, Context& context) {
  DetectionProblem problem = given;
  // Without anchors, all that is left is to write the padding.
  if (!problem.num_classes || !problem.max_detections || !problem.top_k || !problem.max_per_class) {
    problem.num_anchors = 0;
  }
  with_compute_type(problem.source.compute_type, [&](auto coordinate) {
    with_compute_type(problem.scores.dtype, [&](auto score) {
      solve_in_passes<decltype(coordinate), decltype(score)>(problem, context);
    });
  });
}

}  // namespace detops::cuda

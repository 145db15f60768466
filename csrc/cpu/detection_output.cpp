// Per-class NMS and then a global top-k equal one walk in rank order that stops at K survivors. So
// only a shortlist of the best candidates is sorted and decoded, and another if that falls short.
#include "cpu/decode.h"
#include "cpu/dispatch.h"
#include "cpu/quotas.h"
#include "cpu/score_columns.h"
#include "cpu/score_rows.h"
#include "cpu/survivors.h"

namespace detops::cpu::DETOPS_ISA {
namespace {

constexpr int64_t kScoresWorthThreads = 1 << 12;
constexpr int64_t kScoresPerTask = 1 << 17;
// Up to this many classes, a row would leave most lanes of a vector empty.
constexpr int64_t kFewClasses = 4;

// Ends an image's output after `count` rows.
void pad_image(const DetectionProblem& problem, int64_t image, int64_t count) {
  for (int64_t row = count; row < problem.max_detections; ++row) {
    problem.write_row(image, row, Box<float>{}, 0.f, -1, -1);
  }
  problem.counts[image] = count;
}

template <class S, class Score, class Reader>
class ImageDetector {
 public:
  ImageDetector(const DetectionProblem& problem, int64_t image, const Pool& pool)
      : problem_(problem),
        image_(image),
        pool_(pool),
        classes_(problem.num_classes),
        table_(problem, image),
        reader_(table_),
        quotas_(problem),
        survivors_(!problem.class_agnostic && several_classes_) {}

  void run() {
    const int64_t anchors = problem_.num_anchors;
    const int64_t tasks = clamp<int64_t>(anchors * classes_ / kScoresPerTask, 1, pool_.threads);
    parallel_ranges(pool_, anchors, round_up(ceil_div(anchors, tasks), kLanes<Score>),
                    [&](int64_t begin, int64_t end) { summarise(begin, end); });
    finish();
  }

  // The first pass, over the anchors from `begin`, a multiple of the vector width, to `end`.
  void summarise(int64_t begin, int64_t end) const {
    reader_.summarise(begin, end);
    if (const View mask = problem_.anchor_mask) {
      const uint8_t* wanted = mask.as<uint8_t>() + image_ * mask.stride[0];
      Score* bounds = table_.bounds.data();
      for (int64_t i = begin; i < end; ++i)
        bounds[i] = wanted[i * mask.stride[1]] ? bounds[i] : kNaN<Score>;
    }
  }

  // All that follows the first pass.
  void finish() {
    Shortlist<Score> shortlist(table_.threshold);
    const int64_t offers = problem_.num_anchors * (problem_.multi_label ? classes_ : 1);
    int64_t ranked = 0, count = 0;
    for (bool first = true;
         count < problem_.max_detections && !shortlist.exhausted() && (first || narrow_search());
         first = false) {
      const int64_t wanted = round_size(problem_.max_detections - count, ranked, count);
      shortlist.begin_round(wanted, offers);
      if (first && several_classes_) {
        shortlist.guess_cut(table_.bounds.data(), problem_.num_anchors, wanted, table_.slack());
      }
      reader_.offer(problem_.multi_label, shortlist);
      const Key* keys =
          shortlist.end_round(reader_.offers_in_index_order() || !problem_.multi_label, pool_);
      admit(keys, shortlist.size());
      ranked += shortlist.size();
      count = write_survivors();
    }
    pad_image(problem_, image_, count);
  }

 private:
  using Key = RankKey<Score>;

  BoxAddress address(Key key) const {
    return {key_index(key) / classes_, key_index(key) % classes_};
  }

  void admit(const Key* keys, int64_t size) {
    survivors_.make_room(size);
    const int64_t start = survivors_.size;
    Key* entered = &survivors_.keys[start];
    int64_t count = 0;
    for (int64_t i = 0; i < size; ++i) {
      const BoxAddress at = address(keys[i]);
      entered[count] = keys[i];
      if (survivors_.labelled) survivors_.labels[start + count] = at.label;
      count += quotas_.enter(at.anchor, at.label);
    }
    decode_boxes(
        problem_.source, image_, count, [&](int64_t i) { return address(entered[i]); },
        &survivors_.boxes[start]);

    // Across classes, a box past max_per_class still suppresses but fills no row.
    const int64_t per_class = min(problem_.max_detections, problem_.max_per_class);
    const bool skips_rows = problem_.class_agnostic && per_class < problem_.max_detections;
    survivors_.admit(
        count, {problem_.iou_threshold, problem_.eta, skips_rows ? kNoLimit : per_class}, pool_);
  }

  int64_t write_survivors() {
    quotas_.restart_output();
    int64_t count = 0;
    for (int64_t i = 0; i < survivors_.size && count < problem_.max_detections; ++i) {
      const Key key = survivors_.keys[i];
      const BoxAddress at = address(key);
      if (!quotas_.emit(at.label)) continue;
      problem_.write_row(image_, count++, survivors_.boxes[i], key_score<Score>(key), at.label,
                         at.anchor);
    }
    return count;
  }

  // Hides the levels and classes whose quotas are used up. Returns whether any row can still come.
  bool narrow_search() {
    bool level_matters[kMaxLevels] = {}, rows_can_come = false;
    for (int64_t label = 0; label < classes_; ++label) {
      bool class_matters = false;
      for (int level = 0; level < problem_.num_levels; ++level) {
        if (quotas_.matters(level, label)) class_matters = level_matters[level] = true;
      }
      rows_can_come |= class_matters && !quotas_.output_is_full(label);
      // Otherwise the class still competes to be its anchors' best.
      if (!class_matters && problem_.multi_label) table_.gates[label] = kNaN<Score>;
    }
    for (int level = 0; rows_can_come && level < problem_.num_levels; ++level) {
      if (level_matters[level]) continue;
      const int64_t begin = level ? problem_.level_ends[level - 1] : 0;
      for (int64_t i = begin; i < problem_.level_ends[level]; ++i) table_.bounds[i] = kNaN<Score>;
    }
    return rows_can_come;
  }

  const DetectionProblem& problem_;
  const int64_t image_;
  const Pool pool_;
  const uint32_t classes_;
  const bool several_classes_ = classes_ - (problem_.background >= 0) > 1;
  ScoreTable<Score> table_;
  const Reader reader_;
  Quotas quotas_;
  Survivors<S, Key> survivors_;
};

// One image more than the threads can share evenly. Before their own images, the helper threads
// take most of its first pass. That leaves the calling one time for the rest, after its own.
template <class Detector>
void solve_with_odd_image(const DetectionProblem& problem, const Pool& pool) {
  const int64_t helpers = pool.threads - 1, each = problem.num_images / pool.threads;
  const int64_t anchors = problem.num_anchors;
  const int64_t share = round_up(ceil_div(3 * anchors, 3 * helpers + 1), kLanes<float>);
  Detector odd(problem, problem.num_images - 1, Pool{});
  int64_t parts_left = pool.threads;
  parallel_tasks(pool, pool.threads * (each + 1), [&](int64_t task) {
    const int64_t thread = task / (each + 1), step = (task + (thread == 0)) % (each + 1);
    if (step) return Detector(problem, thread * each + step - 1, Pool{}).run();
    const int64_t begin = (helpers - thread) * share;
    if (begin < anchors) odd.summarise(begin, min(begin + share, anchors));
    if (!__atomic_sub_fetch(&parts_left, 1, __ATOMIC_ACQ_REL)) odd.finish();
  });
}

template <class Detector>
void solve_batch(const DetectionProblem& problem, const Pool& pool) {
  const int64_t images = problem.num_images, scores = problem.num_anchors * problem.num_classes;
  const bool large = scores >= 16 * kScoresPerTask;
  if (images > 1 && images % pool.threads == 1 && scores >= kScoresPerTask && !large) {
    return solve_with_odd_image<Detector>(problem, pool);
  }
  for_each_image(
      images * scores >= kScoresWorthThreads ? pool : Pool{}, images, large,
      [&](int64_t image, const Pool& threads) { Detector(problem, image, threads).run(); });
}

}  // namespace

template <>
void solve(const DetectionProblem& problem, const Pool& pool) {
  if (!problem.num_anchors || !problem.num_classes || !problem.max_detections) {
    for (int64_t image = 0; image < problem.num_images; ++image) pad_image(problem, image, 0);
    return;
  }
  const int64_t* stride = problem.scores.stride;
  const bool by_rows =
      problem.num_classes > kFewClasses && (stride[2] == 1 || stride[2] < stride[1]);
  with_compute_type(problem.source.compute_type, [&](auto coordinate) {
    with_compute_type(problem.scores.dtype, [&](auto score) {
      using S = decltype(coordinate);
      using Score = decltype(score);
      by_rows ? solve_batch<ImageDetector<S, Score, ScoreRows<Score>>>(problem, pool)
              : solve_batch<ImageDetector<S, Score, ScoreColumns<Score>>>(problem, pool);
    });
  });
}

}  // namespace detops::cpu::DETOPS_ISA

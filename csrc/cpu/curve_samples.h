// AP, AR and the sampled curves, from the true positives of each curve alone.
#pragma once

#include "cpu/curve_hits.h"
#include "cpu/transpose.h"

namespace detops::cpu::DETOPS_ISA {

// Consecutive curves of [C, S, M] that are sampled together, so that each recall point writes whole
// cache lines. A pair is a class with a range, and has a curve for each cap.
class CurveBlock {
 public:
  static constexpr int64_t kMaxCurves = 512;

  // Whole cache lines of about 256 curves. There are at most 64 caps.
  static int64_t pairs_per_block(int64_t caps) { return 8 * max<int64_t>(32 / caps, 1); }

  CurveBlock(const DetectionAccumulateProblem& problem, const OutcomeBits& bits,
             const double* scores, int64_t first_pair, int64_t num_pairs)
      : problem_(problem),
        bits_(bits),
        scores_(scores),
        first_pair_(first_pair),
        count_(num_pairs * problem.num_caps),
        needed_(problem.num_points * pitch_) {
    const int64_t caps = problem.num_caps, ranges = problem.num_ranges;
    for (int64_t pair = first_pair, i = 0; i < count_; ++pair) {
      const int64_t label = pair / ranges, num_gt = problem.num_gt_of(pair % ranges, label);
      for (int64_t cap = 0; cap < caps; ++cap, ++i) {
        num_gt_[i] = num_gt;
        first_scores_[i] = num_gt ? first_score(label, cap) : 0;
        has_gt_[i / kWidth] |= num_gt > 0;
      }
    }
    samples_[0] = {kNaN<double>, kNaN<double>};
    for (int64_t i = 0; i < pitch_; ++i) starts_[i] = lasts_[i] = 0;
    for (int64_t first = 0; first < count_; first += kWidth) {
      if (has_gt_[first / kWidth]) find_needed(first);
    }
  }

  void write(int64_t threshold) {
    const int64_t caps = problem_.num_caps, ranges = problem_.num_ranges;
    const int64_t offset = threshold * all_curves() + first_pair_ * caps;
    double *ap = problem_.ap + offset, *ar = problem_.ar + offset;
    Hits hits(bits_, threshold);
    size_ = 1;
    for (int64_t i = 0, count = count_; i < count; ++i) ap[i] = ar[i] = kNaN<double>;
    for (int64_t pair = first_pair_, first = 0; first < count_; ++pair, first += caps) {
      if (!num_gt_[first]) continue;
      const int64_t* offsets = problem_.class_offsets + pair / ranges;
      hits.find(pair % ranges, offsets[0], offsets[1]);
      for (int64_t cap = 0, i = first; cap < caps; ++cap, ++i) {
        const int64_t found = hits.keep_within(cap);
        add_curve(i, hits, found);
        ar[i] = metrics::recall_of(found, num_gt_[i]);
        if (problem_.num_points) continue;
        metrics::EnvelopeSum sum{};
        for (int64_t k = 1; k <= found; ++k) sum.add(precisions_[k]);
        ap[i] = sum.area(num_gt_[i]);
      }
    }
    if (!problem_.num_points) return;
    alignas(kVectorBytes) double sums[kMaxCurves];
    problem_.pr_curve ? write_samples(threshold, sums) : add_up_samples(sums);
    for (int64_t i = 0; i < count_; ++i) {
      if (num_gt_[i]) ap[i] = metrics::sampled_average(sums[i], problem_.num_points);
    }
  }

 private:
  using V = Vec<double>;
  using Indices = Vec<int64_t>;
  static constexpr int kWidth = kLanes<double>;

  struct Sample {
    double precision, score;
  };

  struct SampleLanes {
    V precisions, scores;
  };

  DETOPS_INLINE int64_t all_curves() const {
    return problem_.num_classes * problem_.num_ranges * problem_.num_caps;
  }

  // For a vector of curves from `first` on.
  void find_needed(int64_t first) {
    double totals[kWidth];
    for (int k = 0; k < kWidth; ++k)
      totals[k] = first + k < count_ ? max<int64_t>(num_gt_[first + k], 1) : 1;
    for (int64_t r = 0, points = problem_.num_points; r < points; ++r) {
      int32_t* __restrict needed = &needed_[r * pitch_ + first];
      const double point = problem_.recall_points[r];
#pragma GCC unroll 1
      for (int k = 0; k < kWidth; ++k)
        needed[k] = metrics::true_positives_to_reach(point, totals[k]);
    }
  }

  // Of the class's first prediction within the cap, or 0 if there is none.
  double first_score(int64_t label, int64_t cap) const {
    const int64_t begin = problem_.class_offsets[label], end = problem_.class_offsets[label + 1];
    for (int64_t word = begin / 64; 64 * word < end; ++word) {
      const uint64_t members =
          bits_.within_cap(cap)[word] & bits_before(end, word) & ~bits_before(begin, word);
      if (members) return scores_[64 * word + __builtin_ctzll(members)];
    }
    return 0;
  }

  DETOPS_INLINE Sample* add_samples(int64_t i, int64_t count) {
    if (size_ + count > samples_.capacity()) samples_.reserve(2 * (size_ + count), size_);
    starts_[i] = size_;
    lasts_[i] = count - 1;
    size_ += count;
    return &samples_[starts_[i]];
  }

  // Sample k of a curve is at its k-th true positive, sample 0 at its first prediction, and one
  // more stands for every recall that it does not reach.
  DETOPS_INLINE void add_curve(int64_t i, const Hits& hits, int64_t found) {
    Sample* __restrict curve = add_samples(i, found + 2);
    const int32_t *positions = hits.positions(), *counted = hits.counted();
    precisions_.reserve(found + 1);
    double* __restrict precisions = precisions_.data();
    for (int32_t k = 0; k < found; ++k) {
      precisions[k + 1] = metrics::curve_precision(k + 1, counted[k + 1]);
    }
    double highest = 0;
    for (int64_t k = found; k > 0; --k) precisions[k] = highest = max(highest, precisions[k]);
    // A long curve gets only the samples that will be read.
    const int64_t points = problem_.num_points;
    const double* scores = problem_.pr_scores ? scores_ : nullptr;
    for (int64_t r = 0; r < min(found, points); ++r) {
      const int64_t k = found <= points ? r + 1 : clamp<int64_t>(needed_[r * pitch_ + i], 1, found);
      curve[k] = {precisions[k], scores ? scores[positions[k]] : 0};
    }
    curve[0] = {highest, first_scores_[i]};
    curve[found + 1] = {0, 0};
  }

  DETOPS_INLINE Indices needed(int64_t point, int64_t first) const {
    return load_widened(&needed_[point * pitch_ + first]);
  }

  // The `wanted` samples of a vector of curves from `first` on.
  DETOPS_INLINE SampleLanes gather(int64_t first, Indices wanted) const {
    const Sample* samples = samples_.data();
    int64_t picks[kWidth];
    store(picks, load(starts_ + first) + min(wanted, load(lasts_ + first)));
    const V low = load_pieces<double>([&](int k) { return &samples[picks[k]].precision; });
    const V high =
        load_pieces<double>([&](int k) { return &samples[picks[kWidth / 2 + k]].precision; });
    return {even_lanes(low, high), odd_lanes(low, high)};
  }

  // Where objects are few, most points repeat the sample before.
  void add_up_samples(double* sums) const {
    for (int64_t i = 0; i < count_; i += kWidth) {
      if (!has_gt_[i / kWidth]) continue;
      const Indices lasts = load(lasts_ + i);
      Indices previous = Indices{} - 1;
      V sum = {}, precisions = {};
      for (int64_t point = 0, points = problem_.num_points; point < points; ++point) {
        const Indices wanted = min(needed(point, i), lasts);
        if (lanes_where(wanted != previous)) precisions = gather(i, wanted).precisions;
        previous = wanted;
        sum += precisions;
      }
      store(sums + i, sum);
    }
  }

  // The same sums, a point at a time, in the order of the outputs.
  void write_samples(int64_t threshold, double* sums) const {
    const int64_t count = count_, points = problem_.num_points, curves = all_curves();
    alignas(kVectorBytes) double tails[kMaxCurves];
    for (int64_t i = 0; i < pitch_; ++i) {
      sums[i] = 0;
      tails[i] = samples_[starts_[i] + lasts_[i]].precision;
    }
    const auto sample = [&](int64_t point, int64_t i)
                            __attribute__((always_inline)) -> SampleLanes {
      if (!has_gt_[i / kWidth]) return {splat<V>(kNaN<double>), splat<V>(kNaN<double>)};
      const Indices wanted = needed(point, i);
      const SampleLanes lanes = lanes_where(wanted < load(lasts_ + i))
                                    ? gather(i, wanted)
                                    : SampleLanes{load(tails + i), load(tails + i)};
      store(sums + i, load(sums + i) + lanes.precisions);
      return lanes;
    };
    for (int64_t point = 0; point < points; ++point) {
      const int64_t offset =
          (threshold * points + point) * curves + first_pair_ * problem_.num_caps;
      double *const precisions = problem_.pr_curve + offset, *const scores =
                                                                 problem_.pr_scores + offset;
      int64_t i = 0;
      for (; i + kWidth <= count; i += kWidth) {
        const SampleLanes lanes = sample(point, i);
        // The next points lie too far away for the processor to foresee.
        Prefetcher{precisions + i, curves * int64_t{sizeof(double)}}(1);
        Prefetcher{scores + i, curves * int64_t{sizeof(double)}}(1);
        store(precisions + i, lanes.precisions);
        store(scores + i, lanes.scores);
      }
      if (i == count) continue;
      const SampleLanes lanes = sample(point, i);
      for (int k = 0; i + k < count; ++k) {
        precisions[i + k] = lanes.precisions[k];
        scores[i + k] = lanes.scores[k];
      }
    }
  }

  const DetectionAccumulateProblem& problem_;
  const OutcomeBits& bits_;
  const double* const scores_;
  const int64_t first_pair_, count_, pitch_ = round_up(count_, kWidth);
  const Buffer<int32_t> needed_;  // [R, pitch]: the sample that each recall point reads
  int64_t num_gt_[kMaxCurves];
  bool has_gt_[kMaxCurves / kWidth] = {};  // of each vector of curves
  double first_scores_[kMaxCurves];

  // At the threshold at hand: the samples of all curves, end to end. Those without ground truth
  // share the first.
  Buffer<Sample> samples_{2048};
  Buffer<double> precisions_;  // the envelope of the latest curve, from 1
  int64_t size_ = 0;
  alignas(kVectorBytes) int64_t starts_[kMaxCurves],
      lasts_[kMaxCurves];  // the latter from the start
};

// `scores` follow the order of the curves.
inline void write_curves(const DetectionAccumulateProblem& problem, const OutcomeBits& bits,
                         const double* scores, const Pool& pool) {
  const int64_t pairs = problem.num_classes * problem.num_ranges;
  const int64_t step = CurveBlock::pairs_per_block(problem.num_caps),
                blocks = ceil_div(pairs, step);
  // Each band of thresholds is a stretch of the outputs. Threads start in different ones, as the
  // first write to a page is the dearest.
  const int64_t thresholds = problem.num_thresholds;
  const int64_t bands =
      min<int64_t>(thresholds, pool.threads * (blocks < 4 && pool.threads > 1 ? 2 : 1));
  // If the work is mostly filling, it is even, and a band is best left in one core's cache.
  const int64_t run = problem.preds.count < pairs ? pairs : step;
  const int64_t runs = ceil_div(pairs, max<int64_t>(run, 1));
  parallel_tasks(pool, runs * bands, [&](int64_t task) {
    const int64_t begin = task % runs * run, band = task / runs;
    for (int64_t first = begin; first < begin + run; first += step) {
      CurveBlock block(problem, bits, scores, first, min(step, pairs - first));
      for (int64_t t = thresholds * band / bands; t < thresholds * (band + 1) / bands; ++t) {
        block.write(t);
      }
    }
  });
}

}  // namespace detops::cpu::DETOPS_ISA

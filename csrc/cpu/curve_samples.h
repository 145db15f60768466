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
        first_scores_[i] = first_score(label, cap);
        has_gt_[i / kWidth] |= num_gt > 0;
      }
    }
    for (int64_t first = 0; first < count_; first += kWidth) {
      if (has_gt_[first / kWidth]) find_needed(first);
    }
  }

  void write(int64_t threshold) {
    const int64_t caps = problem_.num_caps, ranges = problem_.num_ranges;
    const int64_t first = threshold * all_curves() + first_pair_ * caps;
    double *ap = problem_.ap + first, *ar = problem_.ar + first;
    Hits hits(bits_, threshold);
    size_ = 0;
    for (int64_t pair = first_pair_, i = 0; i < count_; ++pair) {
      const int64_t* offsets = problem_.class_offsets + pair / ranges;
      if (num_gt_[i]) hits.find(pair % ranges, offsets[0], offsets[1]);
      for (int64_t cap = 0; cap < caps; ++cap, ++i) {
        if (!num_gt_[i]) {
          *add_samples(i, 1) = {kNaN<double>, kNaN<double>};
          ap[i] = ar[i] = kNaN<double>;
          continue;
        }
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
    problem_.pr_curve ? sample<true>(threshold, ap) : sample<false>(threshold, ap);
  }

 private:
  using V = Vec<double>;
  static constexpr int kWidth = kLanes<double>;

  struct Sample {
    double precision, score;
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
    if (size_ + count > samples_.capacity()) {
      samples_.reserve(max<int64_t>(2 * (size_ + count), 2048), size_);
    }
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
    const double* scores = scores_;
    for (int64_t r = 0; r < min(found, points); ++r) {
      const int64_t k = found <= points ? r + 1 : clamp<int64_t>(needed_[r * pitch_ + i], 1, found);
      curve[k] = {precisions[k], scores[positions[k]]};
    }
    curve[0] = {highest, first_scores_[i]};
    curve[found + 1] = {0, 0};
  }

  template <bool kWritesCurves>
  void sample(int64_t threshold, double* ap) const {
    using Indices = Vec<int64_t>;
    const int64_t count = count_, points = problem_.num_points, curves = all_curves();
    const Sample* samples = samples_.data();
    alignas(kVectorBytes) double sums[kMaxCurves], tails[kMaxCurves];
    for (int64_t i = 0; i < count; ++i) {
      sums[i] = num_gt_[i] ? 0 : kNaN<double>;
      tails[i] = samples[starts_[i] + lasts_[i]].precision;
    }
    for (int64_t point = 0; point < points; ++point) {
      const int64_t offset =
          (threshold * points + point) * curves + first_pair_ * problem_.num_caps;
      const auto write = [precision = problem_.pr_curve, score = problem_.pr_scores, offset,
                          curves](int64_t i, auto precisions,
                                  auto scores) __attribute__((always_inline)) {
        if constexpr (!kWritesCurves) return;
        // The next points lie too far away for the processor to foresee.
        Prefetcher{precision + offset + i, curves * int64_t{sizeof(double)}}(1);
        Prefetcher{score + offset + i, curves * int64_t{sizeof(double)}}(1);
        __builtin_memcpy(precision + offset + i, &precisions, sizeof(precisions));
        __builtin_memcpy(score + offset + i, &scores, sizeof(scores));
      };
      const int32_t* needed = &needed_[point * pitch_];
      int64_t i = 0;
      for (; i + kWidth <= count; i += kWidth) {
        if (!has_gt_[i / kWidth]) {
          write(i, splat<V>(kNaN<double>), splat<V>(kNaN<double>));
          continue;
        }
        const Indices wanted = load_widened(needed + i), lasts = load(lasts_ + i);
        V precisions = load(tails + i), scores = precisions;
        if (lanes_where(wanted < lasts)) {
          int64_t picks[kWidth];
          store(picks, load(starts_ + i) + min(wanted, lasts));
          const V low = load_pieces<double>([&](int k) { return &samples[picks[k]].precision; });
          const V high =
              load_pieces<double>([&](int k) { return &samples[picks[kWidth / 2 + k]].precision; });
          precisions = even_lanes(low, high);
          scores = odd_lanes(low, high);
        }
        write(i, precisions, scores);
        store(sums + i, load(sums + i) + precisions);
      }
      for (; i < count; ++i) {
        const Sample sample =
            samples[starts_[i] + (num_gt_[i] ? min<int64_t>(needed[i], lasts_[i]) : 0)];
        sums[i] += sample.precision;
        write(i, sample.precision, sample.score);
      }
    }
    for (int64_t i = 0; i < count; ++i) ap[i] = metrics::sampled_average(sums[i], points);
  }

  const DetectionAccumulateProblem& problem_;
  const OutcomeBits& bits_;
  const double* const scores_;
  const int64_t first_pair_, count_, pitch_ = round_up(count_, kWidth);
  const Buffer<int32_t> needed_;  // [R, pitch]: the sample that each recall point reads
  int64_t num_gt_[kMaxCurves];
  bool has_gt_[kMaxCurves / kWidth] = {};  // of each vector of curves
  double first_scores_[kMaxCurves];

  // At the threshold at hand: the samples of all curves, end to end.
  Buffer<Sample> samples_;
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
  const int64_t bands = min<int64_t>(thresholds, pool.threads * (blocks < 4 ? 2 : 1));
  parallel_tasks(pool, blocks * bands, [&](int64_t task) {
    const int64_t first = task / bands * step, band = task % bands;
    CurveBlock block(problem, bits, scores, first, min(step, pairs - first));
    for (int64_t t = thresholds * band / bands; t < thresholds * (band + 1) / bands; ++t) {
      block.write(t);
    }
  });
}

}  // namespace detops::cpu::DETOPS_ISA

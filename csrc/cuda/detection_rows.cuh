// What happens to detection_output's candidates before and after suppression.
#pragma once

#include "core/quota_counts.h"
#include "cuda/atomic.cuh"
#include "cuda/block/scan.cuh"
#include "cuda/candidate.cuh"
#include "cuda/detection_scores.cuh"

namespace detops::cuda {

// A block takes this many ranked candidates at a time, one per thread.
constexpr int kDetectionTile = 512;

DETOPS_INLINE int64_t num_counters(const DetectionProblem& problem) {
  return num_top_k_groups(problem) + num_capped_classes(problem);
}

template <class S, class Score>
DETOPS_DEVICE Candidate<S> decode_candidate(const ScoreTable<Score>& table, int64_t image,
                                            uint32_t index) {
  const DetectionProblem& problem = table.problem;
  const uint32_t label = table.label_of(index);
  return {problem.source.final_box<S>(table.first_image + image, table.anchor_of(index), label),
          problem.class_agnostic ? 0 : label, index, false};
}

// Counts out one image's quotas and rows. Every thread of the block must make the same calls, which
// take one candidate per thread, in rank order from thread to thread and from call to call.
template <class Score>
class RowWriter {
 public:
  // `counters` is [images, num_counters].
  DETOPS_DEVICE RowWriter(const ScoreTable<Score>& table, int64_t image, uint32_t* counters)
      : table_(table),
        problem_(table.problem),
        image_(image),
        quotas_{problem_, counters + image * num_counters(problem_), nullptr} {
    quotas_.emitted = quotas_.entered + num_top_k_groups(problem_);
    for (int i = threadIdx.x; i < num_counters(problem_); i += blockDim.x) quotas_.entered[i] = 0;
    __syncthreads();
  }

  DETOPS_DEVICE const QuotaCounts& quotas() const { return quotas_; }

  DETOPS_DEVICE int64_t rows_left() const { return problem_.max_detections - rows_; }

  // Whether there is a candidate, and top_k lets it into NMS.
  DETOPS_DEVICE bool enter(bool present, uint32_t index) {
    if (problem_.top_k == kNoLimit) return present;
    const int level = present ? problem_.level_of(table_.anchor_of(index)) : 0;
    return within_quota(present, quotas_.group(level, table_.label_of(index)), quotas_.entered,
                        problem_.top_k);
  }

  // Whether the candidate survived, and got a row.
  template <class S>
  DETOPS_DEVICE bool emit(bool survives, const Candidate<S>& candidate) {
    const uint32_t label = table_.label_of(candidate.index);
    const bool wanted =
        problem_.max_per_class == kNoLimit
            ? survives
            : within_quota(survives, label, quotas_.emitted, problem_.max_per_class);
    const Scanned<int> place = block_count(wanted);
    const bool fits = wanted && place.before < rows_left();
    if (fits) {
      const Score score = key_score<Score>(table_.key_at(image_, candidate.index));
      problem_.write_row(table_.first_image + image_, rows_ + place.before, candidate.box, score,
                         label, table_.anchor_of(candidate.index));
    }
    rows_ += min<int64_t>(place.total, rows_left());
    return fits;
  }

  DETOPS_DEVICE void pad() const {
    const int64_t image = table_.first_image + image_;
    for (int64_t row = rows_ + threadIdx.x; row < problem_.max_detections; row += blockDim.x) {
      problem_.write_row(image, row, Box<float>{}, 0.f, -1, -1);
    }
    if (threadIdx.x == 0) problem_.counts[image] = rows_;
  }

 private:
  struct Groups {
    uint32_t of_thread[kDetectionTile];
  };

  // Counts each member in its group, and says whether fewer than `limit` came before it.
  static DETOPS_DEVICE bool within_quota(bool member, uint32_t group, uint32_t* counts,
                                         int64_t limit) {
    auto& groups = block_shared<Groups>().of_thread;
    groups[threadIdx.x] = member ? group : UINT32_MAX;
    uint32_t before = member ? counts[group] : 0;
    __syncthreads();
    if (member) atomic_add(&counts[group], 1);
    __syncthreads();
    // The order matters only in a group that is filling up.
    if (member && before < limit && counts[group] > limit) {
      for (unsigned i = 0; i < threadIdx.x; ++i) before += groups[i] == group;
    }
    __syncthreads();
    return member && before < limit;
  }

  const ScoreTable<Score>& table_;
  const DetectionProblem& problem_;
  const int64_t image_;
  QuotaCounts quotas_;
  int64_t rows_ = 0;
};

}  // namespace detops::cuda

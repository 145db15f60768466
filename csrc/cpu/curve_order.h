// Puts the rows in the order of the curves: by class in one pass, then each class within the cache.
#pragma once

#include "core/detection_accumulate_problem.h"
#include "cpu/read.h"
#include "cpu/row_order.h"

namespace detops::cpu::DETOPS_ISA {

class CurveOrder {
 public:
  CurveOrder(const DetectionAccumulateProblem& problem, const Pool& pool)
      : problem_(problem), pool_(pool), num_buckets_(problem.num_classes + 1) {}

  // Fills `order` and `class_offsets`. False if a label is out of range.
  bool fill() {
    if (!split_by_class()) return false;
    const int64_t *offsets = problem_.class_offsets, classes = problem_.num_classes;
    const Parts parts(offsets[classes], pool_);
    const int64_t large = max(parts.rows / pool_.threads, 8 * kRowsPerPart);
    parallel_tasks(pool_, parts.size, [&](int64_t part) {
      Buffer<uint64_t> keys, spare;
      int64_t c =
          first_failing(0, classes, [&](int64_t i) { return offsets[i] < parts.begin(part); });
      for (; offsets[c] < parts.begin(part + 1); ++c) {
        if (offsets[c + 1] - offsets[c] < large) sort_class(c, keys, spare, Pool{});
      }
    });
    Buffer<uint64_t> keys, spare;
    for (int64_t c = 0; c < classes; ++c) {
      if (offsets[c + 1] - offsets[c] >= large) sort_class(c, keys, spare, pool_);
    }
    return true;
  }

  // Along `order`.
  DETOPS_INLINE const double* scores() const { return scores_.data(); }

 private:
  static constexpr int64_t kTile = 512;

  template <class T>
  DETOPS_INLINE static const T* read(const View& column, int64_t first, int64_t count, T* scratch) {
    return read_line(column, first * column.stride[0], column.stride[0], count, scratch);
  }

  struct Survey {
    int64_t largest_label;
    bool images_ascend;
  };

  // A row's bucket is its label, or the last one if it is on no curve.
  Survey choose_buckets(int64_t begin, int64_t end, int32_t* __restrict buckets,
                        uint32_t* __restrict sizes) const {
    const metrics::Predictions preds = problem_.preds;
    const int64_t last = num_buckets_ - 1, cap = problem_.largest_cap;
    int64_t largest = -1, descents = 0;
    int64_t label_tile[kTile], rank_tile[kTile], image_tile[kTile + 1];
    double score_tile[kTile];
    for (; begin < end; begin += kTile) {
      const int64_t count = min(kTile, end - begin);
      const int64_t* labels = read(preds.labels, begin, count, label_tile);
      const int64_t* ranks = read(problem_.rank, begin, count, rank_tile);
      const double* scores = read(preds.scores, begin, count, score_tile);
      for (int64_t i = 0; i < count; ++i) {
        const bool on_a_curve = metrics::is_on_a_curve(labels[i], scores[i], ranks[i], cap);
        buckets[begin + i] = min(on_a_curve ? labels[i] : last, last);
        largest = max(largest, labels[i]);
      }
      for (int64_t i = 0; i < count; ++i) ++sizes[buckets[begin + i]];
      if (descents) continue;
      const int64_t with_next = min(count + 1, preds.count - begin);
      const int64_t* images = read(preds.images, begin, with_next, image_tile);
      for (int64_t i = 1; i < with_next; ++i) descents += images[i] < images[i - 1];
    }
    return {largest, descents == 0};
  }

  // `next` is where each bucket's next row goes.
  void move_rows(int64_t begin, int64_t end, const int32_t* buckets,
                 uint32_t* __restrict next) const {
    const auto move = [](auto* column, uint32_t place, auto value) {
      column[place] = value;
      __builtin_prefetch(column + place + 16, 1);
    };
    int64_t *const order = problem_.order, *const moved_images = images_.data();
    double* const moved_scores = scores_.data();
    double score_tile[kTile];
    int64_t image_tile[kTile];
    for (; begin < end; begin += kTile) {
      const int64_t count = min(kTile, end - begin);
      const double* scores = read(problem_.preds.scores, begin, count, score_tile);
      const int64_t* images =
          ties_in_order_ ? nullptr : read(problem_.preds.images, begin, count, image_tile);
      for (int64_t i = 0; i < count; ++i) {
        const uint32_t place = next[buckets[begin + i]]++;
        move(order, place, begin + i);
        move(moved_scores, place, scores[i]);
        if (images) move(moved_images, place, images[i]);
      }
    }
  }

  // A counting sort, which leaves the rows of a class ascending.
  bool split_by_class() {
    const int64_t count = problem_.preds.count;
    const Parts parts(count, pool_, min<int64_t>(pool_.threads, count / num_buckets_));
    const int64_t pitch = round_up(num_buckets_, 32);  // no two threads share a cache line
    const Buffer<int32_t> buckets(count);
    Buffer<uint32_t> tables;
    tables.assign(parts.size * pitch, 0);
    Survey surveys[kMaxParts];
    parallel_tasks(pool_, parts.size, [&](int64_t part) {
      surveys[part] = choose_buckets(parts.begin(part), parts.begin(part + 1), buckets.data(),
                                     &tables[part * pitch]);
    });
    int64_t& largest = problem_.largest_labels->pred;
    for (int64_t part = 0; part < parts.size; ++part) {
      largest = max(largest, surveys[part].largest_label);
      ties_in_order_ &= surveys[part].images_ascend;
    }
    if (largest >= problem_.num_classes) return false;

    for (int64_t bucket = 0, total = 0; bucket < num_buckets_; ++bucket) {
      problem_.class_offsets[bucket] = total;
      for (int64_t part = 0; part < parts.size; ++part) {
        const uint32_t size = tables[part * pitch + bucket];
        tables[part * pitch + bucket] = total;
        total += size;
      }
    }
    scores_.reserve(count);
    if (!ties_in_order_) images_.reserve(count);
    parallel_tasks(pool_, parts.size, [&](int64_t part) {
      move_rows(parts.begin(part), parts.begin(part + 1), buckets.data(), &tables[part * pitch]);
    });
    return true;
  }

  void sort_class(int64_t label, Buffer<uint64_t>& key_room, Buffer<uint64_t>& spare_room,
                  const Pool& pool) const {
    const int64_t first = problem_.class_offsets[label];
    const int64_t count = problem_.class_offsets[label + 1] - first;
    if (count < 2) return;
    key_room.reserve(count);
    spare_room.reserve(count);
    uint64_t *const keys = key_room.data(), *const spare = spare_room.data();
    int64_t* const rows = problem_.order + first;
    double* const scores = &scores_[first];
    const auto in_ranges = [&](auto task) { parallel_ranges(pool, count, 8 * kRowsPerPart, task); };

    in_ranges([=](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) keys[i] = i;
    });
    const auto by_score = [scores](uint32_t i) { return rank_bits(scores[i]); };
    if (ties_in_order_) {
      sort_rows(keys, spare, count, pool, by_score);
    } else {
      const auto by_image = [images = &images_[first]](uint32_t i) {
        return metrics::image_key_of(images[i]);
      };
      const auto by_rank = [this, rows](uint32_t i) -> uint64_t {
        return problem_.rank_of(rows[i]);
      };
      if (problem_.ranks_follow_rows) {
        sort_rows(keys, spare, count, pool, by_score, by_image);
      } else {
        sort_rows(keys, spare, count, pool, by_score, by_image, by_rank);
      }
    }
    in_ranges([=](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) {
        const uint32_t from = key_index(keys[i]);
        keys[i] = rows[from];
        spare[i] = bit_cast<uint64_t>(scores[from]);
      }
    });
    in_ranges([=](int64_t begin, int64_t end) {
      __builtin_memcpy(rows + begin, keys + begin, (end - begin) * sizeof(*rows));
      __builtin_memcpy(scores + begin, spare + begin, (end - begin) * sizeof(*scores));
    });
  }

  const DetectionAccumulateProblem& problem_;
  const Pool pool_;
  const int64_t num_buckets_;
  bool ties_in_order_ = problem_.ranks_follow_rows;  // equal scores may stay as their rows stand
  Buffer<double> scores_;
  Buffer<int64_t> images_;
};

}  // namespace detops::cpu::DETOPS_ISA

// A one-dimensional input as a plain array, so that loops over it hold no test of its type.
#pragma once

#include "core/metric_rows.h"
#include "cpu/read.h"
#include "cpu/runtime.h"

namespace detops::cpu::DETOPS_ISA {

// T is int64_t or double. The input is read in place if it is contiguous and of that type.
template <class T>
class Column {
 public:
  Column(const View& view, int64_t count, const Pool& pool) : values_(view.as<T>()) {
    if (view.dtype == kDTypeOf<T> && view.stride[0] == 1) return;
    copy_.reserve(count);
    values_ = copy_.data();
    parallel_ranges(pool, count, kValuesPerTask, [&](int64_t begin, int64_t end) {
      read_line(view, begin * view.stride[0], view.stride[0], end - begin, &copy_[begin]);
    });
  }

  DETOPS_INLINE const T* data() const { return values_; }

 private:
  static constexpr int64_t kValuesPerTask = 32768;

  const T* values_;
  Buffer<T> copy_;
};

// metrics::Predictions, as plain arrays. Cheap to copy.
struct PlainPredictions {
  const int64_t *labels, *images;
  const double* scores;

  DETOPS_INLINE uint64_t image_key(int64_t row) const { return metrics::image_key_of(images[row]); }

  DETOPS_INLINE bool is_dropped(int64_t row) const {
    return metrics::is_dropped(labels[row], scores[row]);
  }
};

class PredictionColumns {
 public:
  PredictionColumns(const metrics::Predictions& preds, const Pool& pool)
      : labels_(preds.labels, preds.count, pool),
        images_(preds.images, preds.count, pool),
        scores_(preds.scores, preds.count, pool) {}

  DETOPS_INLINE PlainPredictions plain() const {
    return {labels_.data(), images_.data(), scores_.data()};
  }

 private:
  Column<int64_t> labels_, images_;
  Column<double> scores_;
};

}  // namespace detops::cpu::DETOPS_ISA

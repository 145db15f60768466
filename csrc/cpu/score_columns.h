// Reads a ScoreTable with one anchor per lane: for class-major scores, and for very few classes.
#pragma once

#include "cpu/score_table.h"
#include "cpu/shortlist.h"

namespace detops::cpu::DETOPS_ISA {

template <class S>
class ScoreColumns {
 public:
  explicit ScoreColumns(ScoreTable<S>& table)
      : table_(table),
        one_class_(table.num_classes - (table.background >= 0) == 1),
        groups_(ceil_div(table.num_classes, kGroupSize)),
        vectors_(ceil_div(table.num_anchors, kWidth)) {
    if (table.softmax()) totals_.reserve(table.num_anchors);
    group_passes_.assign(groups_ * vectors_, false);
    group_highest_.reserve(groups_ * vectors_);
  }

  bool offers_in_index_order() const { return one_class_; }

  // Fills in the table for the anchors from `begin`, a multiple of the vector width, to `end`.
  void summarise(int64_t begin, int64_t end) const {
    // Long runs suit the prefetcher; a softmax reads twice, and wants its block to stay in cache.
    const int64_t step = table_.softmax() ? kSoftmaxRun : kRun;
    for (int64_t first = begin; first < end; first += step) {
      const int64_t count = min(step, end - first);
      find_highest(first, count);
      if (table_.softmax()) find_softmax_terms(first, count);
      if (table_.activation == Activation::kNone) continue;
      for (int64_t anchor = first; anchor < first + count; anchor += kWidth) {
        const V best = load(&table_.bounds[anchor]), peak = peaks(anchor), total = totals(anchor);
        store(&table_.bounds[anchor], one_class_
                                          ? activate(table_.activation, best, peak, total)
                                          : activation_bound(table_.activation, best, peak, total));
      }
    }
  }

  void offer(bool multi_label, Shortlist<S>& shortlist) const {
    const int64_t classes = table_.num_classes;
    for (int64_t first = 0; first < table_.num_anchors; first += kWidth) {
      const V bounds = load(&table_.bounds[first]);
      const uint32_t index = first * classes;
      const uint32_t anchors =
          shortlist.may_enter(bounds, index) & first_lanes<S>(table_.num_anchors - first);
      if (!anchors) continue;
      if (one_class_) {
        shortlist.offer(bounds, anchors, index + (table_.background == 0), classes);
      } else if (multi_label) {
        for_each_class(first, shortlist, [&](int64_t label, V scores) {
          if (const uint32_t lanes = shortlist.may_enter(scores, index) & anchors) {
            shortlist.offer(scores, lanes, index + label, classes);
          }
        });
      } else {
        offer_best_classes(first, anchors, shortlist);
      }
    }
  }

 private:
  using V = Vec<S>;
  static constexpr int kWidth = kLanes<S>;
  static constexpr int64_t kRun = 4096, kSoftmaxRun = 256;
  // Classes are read, and later skipped, this many at a time.
  static constexpr int kGroupSize = 8;

  DETOPS_INLINE V peaks(int64_t anchor) const {
    return table_.softmax() ? load(&table_.peaks[anchor]) : V{};
  }

  DETOPS_INLINE V totals(int64_t anchor) const {
    return table_.softmax() ? load(&totals_[anchor]) : V{};
  }

  // Sets `values[i]` to `update(values[i], score, i)` along part of a column, a vector at a time.
  template <class Update>
  DETOPS_INLINE void update_along(int64_t label, int64_t first, int64_t count, S* values,
                                  Update update) const {
    S scratch[kSoftmaxRun];
    const S* column = table_.column(label, first, count, scratch);
    int64_t i = 0;
#pragma GCC unroll 2
    for (; i + kWidth <= count; i += kWidth) {
      store(values + i, update(load(values + i), load(column + i), i));
    }
    if (i < count)
      store(values + i, update(load(values + i), load_first(column + i, count - i, S{0}), i));
  }

  DETOPS_INLINE int64_t group_slot(int64_t group, int64_t anchor) const {
    return group * vectors_ + anchor / kWidth;
  }

  // Leaves each anchor's highest raw score in the bounds. A single class keeps its NaNs.
  void find_highest(int64_t first, int64_t count) const {
    S* const highest = &table_.bounds[first];
    if (one_class_) {
      const S* column = table_.column(table_.background == 0, first, count, highest);
      if (column != highest) __builtin_memcpy(highest, column, count * sizeof(S));
      return;
    }
    const bool in_place = table_.view.dtype == kDTypeOf<S> && table_.view.stride[1] == 1;
    const Buffer<S> scratch(in_place ? 0 : kGroupSize * count);
    const V lowest = splat<V>(-kInfinity<S>), floor = splat<V>(floor_);
    for (int64_t i = 0; i < count; i += kWidth) store(highest + i, lowest);
    for (int64_t group = 0; group < groups_; ++group) {
      const S* columns[kGroupSize];
      int size = 0;
      for (int64_t label = group * kGroupSize; label < group_end(group); ++label) {
        if (label == table_.background) continue;
        columns[size] = table_.column(label, first, count, &scratch[in_place ? 0 : size * count]);
        ++size;
      }
      bool* const passes = &group_passes_[group_slot(group, first)];
      V* const results = &group_highest_[group_slot(group, first)];
      const auto reduce = [&](int64_t i, int columns_used, auto read) {
        V best = lowest;
        for (int c = 0; c < columns_used; ++c) best = max(best, read(columns[c] + i));
        if (!lanes_where(best >= floor)) return;
        passes[i / kWidth] = true;
        results[i / kWidth] = best;
        store(highest + i, max(load(highest + i), best));
      };
      int64_t i = 0;
      for (; size == kGroupSize && i + kWidth <= count; i += kWidth) {
        reduce(i, kGroupSize, [](const S* values) {
          __builtin_prefetch(values + 16 * kWidth);
          return load(values);
        });
      }
      for (; i < count; i += kWidth) {
        reduce(i, size, [&](const S* values) { return load_first(values, count - i, S{0}); });
      }
    }
  }

  int64_t group_end(int64_t group) const {
    return min((group + 1) * kGroupSize, table_.num_classes);
  }

  void find_softmax_terms(int64_t first, int64_t count) const {
    S* peaks = &table_.peaks[first];
    for (int64_t i = 0; i < count; i += kWidth) store(peaks + i, load(&table_.bounds[first + i]));
    if (table_.background >= 0) {
      update_along(table_.background, first, count, peaks,
                   [](V peak, V logit, int64_t) { return max(peak, logit); });
    }
    const int used = min<int64_t>(kSoftmaxSums, table_.num_classes);
    alignas(V) S sums[kSoftmaxSums][kSoftmaxRun];
    __builtin_memset(sums, 0, used * sizeof(sums[0]));
    for (int64_t label = 0; label < table_.num_classes; ++label) {
      update_along(label, first, count, sums[label % kSoftmaxSums],
                   [=](V sum, V logit, int64_t i) { return sum + exp(logit - load(peaks + i)); });
    }
    for (int64_t i = 0; i < count; i += kWidth) {
      V terms[kSoftmaxSums];
      for (int j = 0; j < kSoftmaxSums; ++j) terms[j] = j < used ? load(sums[j] + i) : V{};
      store(&totals_[first + i], pairwise_sum(terms));
    }
  }

  // Visits the activated scores of the open classes that may make the cut, for a vector of anchors.
  template <class Visit>
  DETOPS_INLINE void for_each_class(int64_t first, const Shortlist<S>& shortlist,
                                    Visit visit) const {
    const int64_t count = min<int64_t>(kWidth, table_.num_anchors - first);
    const Activation activation = table_.activation;
    const V peak = peaks(first), total = totals(first);
    S scratch[kWidth];
    for (int64_t group = 0; group < groups_; ++group) {
      const int64_t slot = group_slot(group, first);
      if (!group_passes_[slot]) continue;
      if (groups_ > 1) {
        const V bound = activation_bound(activation, group_highest_[slot], peak, total);
        if (!shortlist.may_enter(bound, first * table_.num_classes)) continue;
      }
      for (int64_t label = group * kGroupSize; label < group_end(group); ++label) {
        if (!table_.is_open(label)) continue;
        const V raw = load_first(table_.column(label, first, count, scratch), count, S{0});
        visit(label, activate(activation, raw, peak, total));
      }
    }
  }

  DETOPS_INLINE void offer_best_classes(int64_t first, uint32_t anchors,
                                        Shortlist<S>& shortlist) const {
    V best = splat<V>(kNaN<S>);
    BitsOf<V> labels = {};
    for_each_class(first, shortlist, [&](int64_t label, V scores) {
      const auto better = (scores > best) | (best != best);
      best = better ? scores : best;
      labels = better ? BitsOf<V>{} + static_cast<BitsOf<S>>(label) : labels;
    });
    for (anchors &= lanes_where(best == best); anchors; anchors &= anchors - 1) {
      const int lane = lowest_lane(anchors);
      shortlist.offer(best[lane], (first + lane) * table_.num_classes + labels[lane]);
    }
  }

  ScoreTable<S>& table_;
  const bool one_class_;  // then the bounds are the scores themselves
  const int64_t groups_, vectors_;
  const S floor_ = table_.raw_floor();
  Buffer<S> totals_;  // per anchor, for a softmax
  // For each group and vector of anchors: whether a score may reach the threshold, and if so the
  // highest raw ones.
  Buffer<bool> group_passes_;
  Buffer<V> group_highest_;
};

}  // namespace detops::cpu::DETOPS_ISA

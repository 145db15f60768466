// Reads a ScoreTable with one class per lane: for many classes that are adjacent in memory.
#pragma once

#include "core/rough_odds.h"
#include "cpu/score_table.h"
#include "cpu/shortlist.h"

namespace detops::cpu::DETOPS_ISA {

template <class S>
class ScoreRows {
 public:
  explicit ScoreRows(ScoreTable<S>& table) : table_(table) {}

  bool offers_in_index_order() const { return true; }

  // Fills in the table for the anchors from `begin`, a multiple of the vector width, to `end`.
  void summarise(int64_t begin, int64_t end) const {
    const int64_t classes = table_.num_classes;
    const Buffer<S> scratch(min<int64_t>(kWidth, end - begin) * classes);
    for (int64_t first = begin; first < end; first += kWidth) {
      const int count = min<int64_t>(kWidth, end - first);
      const S* rows[kWidth];
      table_.rows(first, count, scratch.data(), rows);
      const V best = highest_open(rows);
      V peak = best, total = {};
      if (table_.softmax()) {
        if (table_.background >= 0) {
          V background = {};
          for (int i = 0; i < count; ++i) background[i] = rows[i][table_.background];
          peak = max(peak, background);
        }
        total = total_floors(rows, count, best, peak);
        store(&table_.peaks[first], peak);
      }
      store(&table_.bounds[first], activation_bound(table_.activation, best, peak, total));
    }
  }

  void offer(bool multi_label, Shortlist<S>& shortlist) const {
    const int64_t classes = table_.num_classes;
    const Buffer<S> scratch(classes), terms(classes);
    for (int64_t first = 0; first < table_.num_anchors; first += kWidth) {
      uint32_t anchors = shortlist.may_enter(load(&table_.bounds[first]), first * classes);
      for (anchors &= first_lanes<S>(table_.num_anchors - first); anchors; anchors &= anchors - 1) {
        const int64_t anchor = first + lowest_lane(anchors);
        const S* row = table_.row(anchor, scratch.data());
        if (multi_label) {
          for_each_vector(anchor, row, terms.data(), [&](int64_t label, V scores) {
            const uint32_t index = anchor * classes + label;
            if (const uint32_t lanes = shortlist.may_enter(scores, index)) {
              shortlist.offer(scores, lanes, index, 1);
            }
          });
        } else {
          offer_best_class(anchor, row, terms.data(), shortlist);
        }
      }
    }
  }

 private:
  using V = Vec<S>;
  static constexpr int kWidth = kLanes<S>;

  // A lane for each of kWidth rows. Rows go abreast, as each alone is a short chain of waits.
  DETOPS_INLINE V highest_open(const S* const* rows) const {
    constexpr int kAbreast = kWidth < 4 ? kWidth : 4;
    const int64_t classes = table_.num_classes;
    const S* gates = table_.gates.data();
    const auto higher = [](V a, V b) { return max(a, b); };
    const int64_t row_bytes = table_.view.stride[1] * sizeof(S);
    V groups[kWidth / kAbreast];
    for (V& group : groups) {
      V highest[kAbreast];
      for (V& lanes : highest) lanes = splat<V>(-kInfinity<S>);
      int64_t label = 0;
      for (; label + kWidth < classes; label += kWidth) {
        const V gate = load(gates + label);
        for (int i = 0; i < kAbreast; ++i) {
          Prefetcher{rows[i] + label, row_bytes}(kWidth);
          highest[i] = max(highest[i], load(rows[i] + label) + gate);
        }
      }
      for (int i = 0; i < kAbreast; ++i) {
        const V tail = load_first(rows[i] + label, classes - label, S{0});
        highest[i] = max(highest[i], tail + load(gates + label));
      }
      group = fold_pairs<kAbreast>(highest, higher);
      rows += kAbreast;
    }
    return fold_pairs<kWidth / kAbreast>(groups, higher);
  }

  // At most each anchor's total. Few anchors are ever offered, and only those get an exact one.
  DETOPS_INLINE V total_floors(const S* const* rows, int count, V best, V peak) const {
    const int64_t classes = table_.num_classes;
    const V one = splat<V>(1);
    const auto needed = activation_bound(Activation::kSoftmax, best, peak, one) >= table_.threshold;
    uint32_t rest = lanes_where(needed) & first_lanes<S>(count);
    if (!rest) return one;
    V sums[kWidth];
    for (V& sum : sums) sum = V{};
    for (; rest; rest &= rest - 1) {
      const int i = lowest_lane(rest);
      const V reference = splat<V>(peak[i]);
      V sum{};
      int64_t label = 0;
      for (; label + kWidth < classes; label += kWidth) {
        sum += rough_odds_term(load(rows[i] + label), reference, V{});
      }
      const V tail = load_first(rows[i] + label, classes - label, -kInfinity<S>);
      sums[i] = sum + rough_odds_term(tail, reference, V{});
    }
    const V odds = fold_pairs<kWidth>(sums, [](V a, V b) { return a + b; });
    return max(one, rough_odds_floor(odds, classes));
  }

  // Leaves exp(logit - peak) in `terms`, and returns their total in every lane.
  DETOPS_INLINE V exponentiate(const S* row, S peak, S* terms) const {
    constexpr int kVectors = kSoftmaxSums / kWidth;
    const int64_t classes = table_.num_classes;
    V sums[kVectors] = {};
    for (int64_t label = 0; label < classes; label += kWidth) {
      const V tile = exp(load_first(row + label, classes - label, peak) - peak);
      store(terms + label, tile);
      sums[label / kWidth % kVectors] += lane_numbers<S>() < S(classes - label) ? tile : V{};
    }
    const auto add = [](V a, V b) { return a + b; };
    return fold_lanes(fold_pairs<kVectors>(sums, add), add);
  }

  // Visits the activated scores, with NaN in the lanes of closed and absent classes. `terms` is
  // scratch.
  template <class Visit>
  DETOPS_INLINE void for_each_vector(int64_t anchor, const S* row, S* terms, Visit visit) const {
    const int64_t classes = table_.num_classes;
    const S* gates = table_.gates.data();
    if (!table_.softmax()) {
      for (int64_t label = 0; label < classes; label += kWidth) {
        const V raw = load_first(row + label, classes - label, S{0});
        visit(label, activate(table_.activation, raw, V{}, V{}) + load(gates + label));
      }
      return;
    }
    const V total = exponentiate(row, table_.peaks[anchor], terms);
    for (int64_t label = 0; label < classes; label += kWidth) {
      visit(label, load(terms + label) / total + load(gates + label));
    }
  }

  // Distinct logits can activate to one score, so the classes are compared after activation.
  DETOPS_INLINE void offer_best_class(int64_t anchor, const S* row, S* activated,
                                      Shortlist<S>& shortlist) const {
    V highest = splat<V>(table_.bounds[anchor]);
    if (table_.activation != Activation::kNone) {
      highest = splat<V>(-kInfinity<S>);
      for_each_vector(anchor, row, activated, [&](int64_t label, V scores) {
        store(activated + label, scores);
        highest = max(highest, scores);
      });
      highest = fold_lanes(highest, [](V a, V b) { return max(a, b); });
      row = activated;
    }
    for (int64_t label = 0; label < table_.num_classes; label += kWidth) {
      const V scores = load_first(row + label, table_.num_classes - label, S{0});
      if (const uint32_t lanes = lanes_where(scores + load(&table_.gates[label]) == highest)) {
        return shortlist.offer(highest[0],
                               anchor * table_.num_classes + label + lowest_lane(lanes));
      }
    }
  }

  ScoreTable<S>& table_;
};

}  // namespace detops::cpu::DETOPS_ISA

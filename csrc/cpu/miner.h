// Keeps one image's hardest negatives. A rough pass over all logits, at the speed of memory, leaves
// few contenders, and only those get their exact hardness.
#pragma once

#include "core/multibox_target_problem.h"
#include "core/rough_odds.h"
#include "cpu/anchor_logits.h"
#include "cpu/sort.h"

namespace detops::cpu::DETOPS_ISA {

template <class S>
class Miner {
 public:
  Miner(const MultiboxTargetProblem& problem, int64_t image)
      : logits_(problem.cls_logits, image, problem.num_classes),
        num_anchors_(problem.num_anchors),
        num_classes_(problem.num_classes),
        background_(problem.background) {}

  // Turns all but the `keep` hardest kNegative states, of which there are more, into kIgnored.
  void run(int32_t* states, int64_t keep, const Pool& pool) const {
    const Buffer<Bits> ranks(num_anchors_);
    const Buffer<uint32_t> contenders(num_anchors_);
    const Bits rough_cut = keep ? rank_roughly(states, keep, ranks.data(), pool) : 0;
    const int64_t count = keep ? list_contenders(ranks.data(), rough_cut, contenders.data()) : 0;
    for (int64_t i = 0, end = num_anchors_; i < end; ++i) {
      states[i] = states[i] == kNegative ? kIgnored : states[i];
    }
    if (!keep) return;

    const int64_t grain = round_up(ceil_div(kLogitsPerTask / 8, num_classes_), kWidth);
    parallel_ranges(pool, count, grain, [&](int64_t begin, int64_t end) {
      rank_exactly(&contenders[begin], end - begin, &ranks[begin]);
    });
    const Bits cut = nth_smallest(ranks.data(), count, keep, 0);
    int64_t ties = keep;
    for (int64_t i = 0; i < count; ++i) ties -= ranks[i] < cut;
    for (int64_t i = 0; i < count; ++i) {
      const bool kept = ranks[i] < cut || (ranks[i] == cut && ties-- > 0);
      states[contenders[i]] = kept ? kNegative : kIgnored;
    }
  }

 private:
  using V = Vec<S>;
  using Bits = BitsOf<S>;
  static constexpr int kWidth = kLanes<S>;
  static constexpr int64_t kLogitsPerTask = 1 << 19, kColumnLength = 8192 / sizeof(S);
  // The processor's own prefetching stops at each page.
  static constexpr int64_t kLogitsAhead = 2048;

  // Fills `ranks` with the rank_bits of the rough odds, and returns a contender's highest.
  Bits rank_roughly(const int32_t* states, int64_t keep, Bits* ranks, const Pool& pool) const {
    const int64_t grain = round_up(ceil_div(kLogitsPerTask, num_classes_), kColumnLength);
    parallel_ranges(pool, num_anchors_, grain, [&](int64_t begin, int64_t end) {
      if (logits_.by_rows()) {
        rough_by_rows(begin, end, ranks);
      } else {
        for (int64_t i = begin; i < end; i += kColumnLength) {
          rough_by_columns(i, min(end - i, kColumnLength), ranks + i);
        }
      }
      for (int64_t i = begin; i < end; ++i) ranks[i] |= -Bits{states[i] != kNegative};
    });
    const Bits nth = nth_smallest(ranks, num_anchors_, keep, FloatFormat<S>::kMantissaBits - 5);
    return rank_bits(rough_odds_floor(score_from_rank_bits<S>(nth), num_classes_));
  }

  void rough_by_rows(int64_t begin, int64_t end, Bits* ranks) const {
    // A row's last vector overlaps the one before. Those lanes and the background's are turned off.
    const int64_t classes = num_classes_, background = background_, last = classes - kWidth;
    const int64_t num_whole = ceil_div(classes, kWidth) - 1;
    const Buffer<V> highest(num_whole + 1);
    for (int64_t i = 0; i <= num_whole; ++i) {
      const V c = lane_numbers<S>() + static_cast<S>(min(i * kWidth, last));
      const auto counts = (c >= static_cast<S>(i * kWidth)) & (c != static_cast<S>(background));
      highest[i] = counts ? splat<V>(kRoughExponentHigh) : splat<V>(kRoughExponentLow);
    }
    const bool dense = logits_.dense();
    const int64_t rows_ahead = ceil_div(kLogitsAhead, classes);
    const Buffer<S> scratch(dense ? kWidth * classes : classes);
    for (int64_t first = begin; first < end; first += kWidth) {
      const int64_t count = min<int64_t>(end - first, kWidth);
      const S* block = dense ? logits_.rows(first, count, scratch.data()) : nullptr;
      V sums[kWidth];
      for (int64_t i = count; i < kWidth; ++i) sums[i] = V{};
      for (int64_t i = 0; i < count; ++i) {
        const S* row = dense ? block + i * classes : logits_.row(first + i, scratch.data());
        const V reference = splat<V>(row[background]);
        logits_.prefetch_row(first + i + rows_ahead);
        V sum = rough_odds_term(load(row + last), reference, highest[num_whole]);
        for (int64_t j = 0; j < num_whole; ++j) {
          sum += rough_odds_term(load(row + j * kWidth), reference, highest[j]);
        }
        sums[i] = sum;
      }
      store(ranks + first, rank_bits(fold_pairs<kWidth>(sums, [](V a, V b) { return a + b; })));
    }
  }

  // Reads a few columns abreast, as one stream at a time leaves memory idle.
  void rough_by_columns(int64_t first, int64_t count, Bits* ranks) const {
    S background_scratch[kColumnLength];
    V sums[kColumnLength / kWidth] = {};
    const S* background = logits_.column(background_, first, count, background_scratch);
    int64_t done = 0;
    for (; done + 4 < num_classes_; done += 4) add_columns<4>(done, first, count, background, sums);
    for (; done + 1 < num_classes_; ++done) add_columns<1>(done, first, count, background, sums);
    for (int64_t i = 0; i < count; i += kWidth) store(ranks + i, rank_bits(sums[i / kWidth]));
  }

  // `done` counts the columns before these, leaving out the background's.
  template <int kCount>
  void add_columns(int64_t done, int64_t first, int64_t count, const S* background, V* sums) const {
    S scratch[kCount][kColumnLength];
    const S* columns[kCount];
    for (int j = 0; j < kCount; ++j) {
      columns[j] = logits_.column(done + j + (done + j >= background_), first, count, scratch[j]);
    }
    const V highest = splat<V>(kRoughExponentHigh);
    const auto add = [&](int64_t i, auto read) {
      const V reference = read(background + i);
      V sum = sums[i / kWidth];
      for (const S* column : columns) {
        Prefetcher{column + i, sizeof(S)}(kLogitsAhead / 8);
        sum += rough_odds_term(read(column + i), reference, highest);
      }
      sums[i / kWidth] = sum;
    };
    int64_t i = 0;
    for (; i + kWidth <= count; i += kWidth) add(i, [](const S* values) { return load(values); });
    if (i < count) add(i, [&](const S* values) { return load_first(values, count - i, S{0}); });
  }

  int64_t list_contenders(const Bits* ranks, Bits cut, uint32_t* contenders) const {
    int64_t count = 0;
    for (int64_t i = 0, end = num_anchors_; i < end; i += kWidth) {
      uint32_t lanes = lanes_where(load(ranks + i) <= cut) & first_lanes<S>(end - i);
      if constexpr (kWidth == 16) {
        const auto indices = lane_numbers<uint32_t>() + static_cast<uint32_t>(i);
        count += store_lanes(contenders + count, indices, lanes);
      } else {
        for (; lanes; lanes &= lanes - 1) contenders[count++] = i + lowest_lane(lanes);
      }
    }
    return count;
  }

  void rank_exactly(const uint32_t* anchors, int64_t count, Bits* ranks) const {
    SoftmaxTile<S> tile(logits_);
    for (int64_t i = 0; i < count; i += kWidth) {
      const int64_t lanes = min<int64_t>(count - i, kWidth);
      tile.read(anchors + i, lanes);
      const V backgrounds = tile.columns()[background_];
      const auto [sum, shift] = tile.exponentiate(background_);
      store(ranks + i, rank_bits(hardness_from_sum(sum, shift, backgrounds)));
    }
  }

  const AnchorLogits<S> logits_;
  const int64_t num_anchors_, num_classes_, background_;
};

}  // namespace detops::cpu::DETOPS_ISA

// Greedy suppression within one label.
//
// A box meets only the kept boxes before it. They sit in a plain list while they are few, then in a
// grid, and in a tree if the grid proves a bad fit. Each only skips pairs that cannot suppress.
#pragma once

#include "cpu/box_lanes.h"
#include "cpu/kept_grid.h"
#include "cpu/kept_list.h"
#include "cpu/kept_tree.h"
#include "cpu/suppress.h"

namespace detops::cpu::DETOPS_ISA {

template <class S>
class GreedyWalk {
 public:
  GreedyWalk(const Box<S>* boxes, int64_t count, const SuppressRule& rule, uint32_t* kept)
      : boxes_(boxes),
        count_(count),
        limit_(min(rule.limit, count)),
        eta_(rule.eta),
        exact_threshold_(rule.iou_threshold),
        threshold_(iou_threshold_as<S>(rule.iou_threshold)),
        kept_(kept) {}

  // Returns the number of positions written to `kept`.
  int64_t run(const Pool& pool) {
    if (count_ == 1 || (eta_ == 1 && !(threshold_ < 1))) {  // no IoU exceeds 1
      while (!done()) keep(next_++);
    } else if (threshold_ < 0) {
      walk_below_zero();
    } else {
      walk_list();
      if (!done()) walk_grid(false, pool);
      if (!done()) walk_tree(pool);
    }
    return min(num_kept_, limit_);
  }

 private:
  using V = Vec<S>;
  using Grid = KeptGrid<S>;
  static constexpr int kWidth = kLanes<S>;

  // A grid probe costs about as much as kListSize boxes of the list, and building the grid about
  // as much as kFewLeft probes.
  static constexpr int kListSize = 8 * kWidth;
  static constexpr int kFewLeft = 32 * kWidth;
  // What the tree costs per box, in blocks tested by the grid.
  static constexpr int64_t kTreeWorkPerBox = 100;
  // Likewise for a grid that fits the scene.
  static constexpr int64_t kGridWorkPerBox = 16;
  static constexpr int64_t kScreenTaskSize = 1024;

  bool done() const { return next_ >= count_ || num_kept_ >= limit_; }

  DETOPS_INLINE void keep(int64_t position) {
    kept_[num_kept_++] = position;
    if (eta_ != 1) {
      exact_threshold_ = decayed_threshold(exact_threshold_, eta_);
      threshold_ = iou_threshold_as<S>(exact_threshold_);
    }
  }

  // Even disjoint boxes suppress, so only those whose IoUs are all NaN pile up.
  void walk_below_zero() {
    const Buffer<Box<S>> list(count_);
    for (int64_t size = 0; !done(); ++next_) {
      const Box<S>& box = boxes_[next_];
      int64_t i = 0;
      while (i < size && !(iou(list[i], box) > threshold_)) ++i;
      if (i < size) continue;
      keep(next_);
      // A NaN area never suppresses, and all boxes of zero area act alike.
      if (area(box) == area(box) && (size == 0 || area(box) != 0)) list[size++] = box;
    }
  }

  void walk_list() {
    KeptList<S, kListSize + kFewLeft + kWidth> list(eta_ == 1 ? threshold_ : kNaN<S>);
    for (; !done() && (list.size() < kListSize || count_ - next_ <= kFewLeft); next_ += kWidth) {
      const Box<S>* boxes = boxes_ + next_;
      const Box<V> tile = load_boxes(boxes, count_ - next_);
      V highest = list.highest_iou(tile);
      uint32_t alive = first_lanes<S>(count_ - next_) & ~lanes_where(highest > threshold_);

      // Dividing beforehand, for lanes that may not need it, shortens the chain of decisions.
      V ious[kWidth];
      for (uint32_t rest = alive; rest; rest &= rest - 1) {
        ious[lowest_lane(rest)] = iou(splat_box<V>(boxes[lowest_lane(rest)]), tile);
      }
      while (alive) {
        const int lane = lowest_lane(alive);
        keep(next_ + lane);
        list.add(boxes[lane]);
        highest = max(highest, ious[lane]);
        alive &= (alive - 1) & ~lanes_where(highest > threshold_);
      }
    }
  }

  // Gives up once it has cost as much as the next structure would.
  void walk_grid(bool folded, const Pool& pool) {
    const double lowest_threshold = eta_ == 1 ? exact_threshold_ : min(exact_threshold_, eta_ / 2);
    Grid grid(boxes_, count_, lowest_threshold, folded);
    int64_t budget = (grid.is_finer_folded() ? kGridWorkPerBox : kTreeWorkPerBox) * count_;
    const auto file = [&](const Box<S>& box) {
      if (can_overlap(box)) budget -= grid.add(box);
    };
    for (int64_t i = 0; i < num_kept_; ++i) file(boxes_[kept_[i]]);

    const auto admit = [&](const Box<S>* boxes, int64_t count, auto position_of) {
      const int64_t work = grid.scan(boxes, count, threshold_, [&](int i) {
        keep(position_of(i));
        file(boxes[i]);
      });
      budget -= work;
    };

    bool mostly_suppressed = false;
    while (!done() && budget > 0) {
      // Windows grow, since on a busy machine each wait for the threads can take milliseconds.
      const int64_t window = max(4 * pool.threads * kScreenTaskSize, next_ / 4);
      const int64_t start = next_, end = min(count_, start + window), kept_before = num_kept_;
      if (pool.threads > 1 && mostly_suppressed && end - start >= 2 * kScreenTaskSize) {
        const int64_t passed = screen(grid, end, pool, budget);
        for (int64_t i = 0; i < passed && budget > 0; i += Grid::kMaxScan) {
          const int64_t count = min<int64_t>(Grid::kMaxScan, passed - i);
          Box<S> boxes[Grid::kMaxScan];
          for (int64_t j = 0; j < count; ++j) boxes[j] = boxes_[screened_[i + j]];
          admit(boxes, count, [&](int j) { return screened_[i + j]; });
          next_ = screened_[i + count - 1] + 1;
        }
        if (budget > 0) next_ = end;
      }
      while (next_ < end && !done() && budget > 0) {
        const int64_t count = min<int64_t>(Grid::kMaxScan, end - next_);
        admit(boxes_ + next_, count, [&](int j) { return next_ + j; });
        next_ += count;
      }
      mostly_suppressed = 3 * (num_kept_ - kept_before) < end - start;
    }
    if (!done() && grid.is_finer_folded()) walk_grid(true, pool);
  }

  // Lists in screened_ the boxes before `end` that the grid as it stands does not suppress. The
  // rest are suppressed for good, so threads can find them in any order.
  int64_t screen(const Grid& grid, int64_t end, const Pool& pool, int64_t& budget) {
    struct Result {
      int64_t passed, work;
    };
    const int64_t tasks = ceil_div(end - next_, kScreenTaskSize);
    const Buffer<Result> results(tasks);
    screened_.reserve(end - next_);
    parallel_ranges(pool, end - next_, kScreenTaskSize, [&](int64_t begin, int64_t stop) {
      Result result = {};
      for (int64_t i = begin; i < stop && result.work < budget; i += Grid::kMaxScan) {
        const int64_t first = next_ + i, count = min<int64_t>(Grid::kMaxScan, stop - i);
        result.work += grid.scan(boxes_ + first, count, threshold_,
                                 [&](int j) { screened_[begin + result.passed++] = first + j; });
      }
      results[begin / kScreenTaskSize] = result;
    });
    int64_t passed = 0;
    for (int64_t task = 0; task < tasks; ++task) {
      const uint32_t* positions = &screened_[task * kScreenTaskSize];
      for (int64_t i = 0; i < results[task].passed; ++i) screened_[passed++] = positions[i];
      budget -= results[task].work;
    }
    return passed;
  }

  void walk_tree(const Pool& pool) {
    KeptTree<S> tree(boxes_, count_, pool);
    for (int64_t i = 0; i < num_kept_; ++i) {
      if (can_overlap(boxes_[kept_[i]])) tree.add(kept_[i]);
    }
    for (; !done(); ++next_) {
      if (can_overlap(boxes_[next_])) {
        if (tree.suppresses(next_, threshold_)) continue;
        tree.add(next_);
      }
      keep(next_);
    }
  }

  const Box<S>* boxes_;
  int64_t count_, limit_;
  double eta_, exact_threshold_;
  S threshold_;
  uint32_t* kept_;
  int64_t num_kept_ = 0, next_ = 0;
  Buffer<uint32_t> screened_;
};

}  // namespace detops::cpu::DETOPS_ISA

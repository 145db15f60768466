// Kept boxes in a tree over position and size: slower than the grid, but it suits any scene.
//
// The shape is fixed beforehand by median splits over all candidates. Nodes bound only the boxes
// kept so far, and a search enters a node only if those bounds allow an IoU above the threshold.
#pragma once

#include <algorithm>

#include "cpu/box_lanes.h"
#include "cpu/runtime.h"

namespace detops::cpu::DETOPS_ISA {

template <class S>
class KeptTree {
 public:
  KeptTree(const Box<S>* boxes, int64_t count, const Pool& pool) : boxes_(boxes), slots_(count) {
    const Buffer<Item> items(count);
    int64_t size = 0;
    for (int64_t i = 0; i < count; ++i) {
      const Box<S>& box = boxes[i];
      if (!can_overlap(box)) continue;
      const S w = width(box), h = height(box);
      items[size++] = {{box.x1 + w / 2, w, box.y1 + h / 2, h}, static_cast<uint32_t>(i)};
    }
    arrange(items.data(), size, pool);
    for (int64_t slot = 0; slot < size; ++slot) slots_[items[slot].position] = slot;

    int64_t level_size = max<int64_t>(ceil_div(size, kWidth), 1), num_nodes = 0;
    leaves_.assign(level_size, Box<V>{});
    do {
      level_start_[depth_++] = num_nodes;
      level_size = ceil_div(level_size, kWidth);
      num_nodes += level_size;
    } while (level_size > 1);
    const V inf = splat<V>(kInfinity<S>);
    nodes_.assign(num_nodes, {{inf, inf, -inf, -inf}, V{}, V{}, inf});
  }

  // Both take a position in the constructor's `boxes`, of a box that can_overlap.
  void add(int64_t position) {
    const Box<S>& box = boxes_[position];
    int64_t index = slots_[position];
    set_lane(leaves_[index / kWidth], index % kWidth, box);
    const Box<V> wide = splat_box<V>(box);
    for (int level = 0; level < depth_; ++level) {
      index /= kWidth;
      Node& node = nodes_[level_start_[level] + index / kWidth];
      const auto child = lane_numbers<S>() == static_cast<S>(index % kWidth);
      const auto lower = [&](V& bound, V value) { bound = child ? min(bound, value) : bound; };
      const auto raise = [&](V& bound, V value) { bound = child ? max(bound, value) : bound; };
      lower(node.hull.x1, wide.x1);
      lower(node.hull.y1, wide.y1);
      raise(node.hull.x2, wide.x2);
      raise(node.hull.y2, wide.y2);
      raise(node.max_width, width(wide));
      raise(node.max_height, height(wide));
      lower(node.min_area, area(wide));
    }
  }

  bool suppresses(int64_t position, S threshold) const {
    const Box<V> box = splat_box<V>(boxes_[position]);
    const V box_area = area(box);
    // Its own leaf holds the boxes most like it.
    return leaf_suppresses(slots_[position] / kWidth, box, box_area, threshold) ||
           search(depth_ - 1, 0, box, box_area, threshold);
  }

 private:
  using V = Vec<S>;
  static constexpr int kWidth = kLanes<S>;

  struct Item {
    S feature[4];  // centre and side along x, then along y
    uint32_t position;
  };

  // One child per lane.
  struct Node {
    Box<V> hull;
    V max_width, max_height, min_area;
  };

  // The feature that varies most within a sample, measured in mean box sides.
  static int widest_feature(const Item* items, int64_t count) {
    const int64_t step = max<int64_t>(count / 16, 1);
    S low[4], high[4], total[4] = {};
    for (int f = 0; f < 4; ++f) low[f] = high[f] = items[0].feature[f];
    for (int64_t i = 0; i < count; i += step) {
      for (int f = 0; f < 4; ++f) {
        low[f] = min(low[f], items[i].feature[f]);
        high[f] = max(high[f], items[i].feature[f]);
        total[f] += items[i].feature[f];
      }
    }
    const auto spread = [&](int f) { return (high[f] - low[f]) / total[f | 1]; };
    int widest = 0;
    for (int f = 1; f < 4; ++f) widest = spread(f) > spread(widest) ? f : widest;
    return widest;
  }

  // Splits fall on powers of two, so that every node owns a consecutive range of items.
  static int64_t split(Item* items, int64_t count) {
    int64_t left = kWidth;
    while (2 * left < count) left *= 2;
    const int f = widest_feature(items, count);
    std::nth_element(items, items + left, items + count,
                     [f](const Item& a, const Item& b) { return a.feature[f] < b.feature[f]; });
    return left;
  }

  static void arrange(Item* items, int64_t count, const Pool& pool) {
    if (count <= kWidth) return;
    const int64_t left = split(items, count);
    parallel_tasks(pool, 2, [=](int64_t side) {
      arrange(items + side * left, side ? count - left : left, Pool{});
    });
  }

  DETOPS_INLINE bool leaf_suppresses(int64_t leaf, const Box<V>& box, V box_area,
                                     S threshold) const {
    return lanes_where(iou(leaves_[leaf], area(leaves_[leaf]), box, box_area) > threshold);
  }

  bool search(int level, int64_t index, const Box<V>& box, V box_area, S threshold) const {
    const Node& node = nodes_[level_start_[level] + index];
    // Rounding is monotonic, so these bound the very values that `iou` computes.
    const V most_shared = min(overlap_width(node.hull, box), node.max_width) *
                          min(overlap_height(node.hull, box), node.max_height);
    const V least_union = max((box_area + node.min_area) - most_shared, box_area * S{0.9999f});
    for (uint32_t lanes = lanes_where(most_shared / least_union > threshold); lanes;
         lanes &= lanes - 1) {
      const int64_t child = index * kWidth + lowest_lane(lanes);
      if (level ? search(level - 1, child, box, box_area, threshold)
                : leaf_suppresses(child, box, box_area, threshold)) {
        return true;
      }
    }
    return false;
  }

  const Box<S>* boxes_;
  Buffer<uint32_t> slots_;  // per position: leaf * kWidth + lane
  Buffer<Box<V>> leaves_;   // zero boxes where none is kept
  Buffer<Node> nodes_;      // level by level, the leaves' parents first
  int64_t level_start_[32];
  int depth_ = 0;
};

}  // namespace detops::cpu::DETOPS_ISA

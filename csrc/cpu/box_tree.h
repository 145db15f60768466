// Finds the boxes of a fixed list that have a high IoU with a query.
//
// Boxes stay in their order, one vector to a tile, under a tree of envelopes. Anchors come cell by
// cell and level by level, so a query opens few tiles. In any other order it may open them all.
#pragma once

#include "core/matching.h"
#include "cpu/box_lanes.h"
#include "cpu/runtime.h"

namespace detops::cpu::DETOPS_ISA {

using Floats = Vec<float>;
constexpr int kTile = kLanes<float>;

class BoxTree {
 public:
  using Query = MatchBox<Floats>;

  // `read(first, count)` returns up to kTile boxes, one per lane.
  template <class Read>
  void build(int64_t size, const Read& read, const Pool& pool) {
    size_ = size;
    counts_[0] = ceil_div(size, kTile);
    int64_t num_nodes = 0;
    height_ = 0;
    do {
      starts_[++height_] = num_nodes;
      num_nodes += counts_[height_] = ceil_div(counts_[height_ - 1], kTile);
    } while (counts_[height_] > 1);
    tiles_.reserve(counts_[0]);
    nodes_.reserve(num_nodes);

    parallel_ranges(pool, counts_[1], kBoxesPerTask / (kTile * kTile), [&](int64_t i, int64_t end) {
      for (; i < end; ++i) {
        for (int64_t tile = i * kTile; tile < min((i + 1) * kTile, counts_[0]); ++tile) {
          tiles_[tile] = for_matching(read(tile * kTile, min<int64_t>(size - tile * kTile, kTile)));
        }
        nodes_[i] = summarise<kTile>(i * kTile, counts_[0] - 1,
                                     [&](int64_t tile) { return envelope_of(tiles_[tile]); });
      }
    });
    for (int level = 2; level <= height_; ++level) {
      for (int64_t i = 0; i < counts_[level]; ++i) {
        nodes_[starts_[level] + i] = summarise<kTile>(
            i * kTile, counts_[level - 1] - 1, [&](int64_t j) { return node(level - 1, j); });
      }
    }
  }

  int64_t size() const { return size_; }
  int64_t num_tiles() const { return counts_[0]; }

  DETOPS_INLINE Query query_for(int64_t index) const {
    const MatchBox<Floats>& tile = tiles_[index / kTile];
    const int lane = index % kTile;
    return {splat_box<Floats>(box_in_lane(tile.box, lane)), splat<Floats>(tile.area[lane])};
  }

  // The lowest rank_key(IoU, index) below `limit`, or else `limit`. `closed`, unless null, holds
  // for each tile the lanes to pass over.
  uint64_t best(const Query& query, uint64_t limit, const uint16_t* closed = nullptr) const {
    if (size_ <= kTile) return size_ ? best_in_tile(query, limit, closed, 0) : limit;
    return best_under(query, limit, closed, height_, 0);
  }

  // Calls `visit(tile, ious)` on at least those tiles of [begin, end) in which an IoU reaches
  // `floor`. Lanes past the last box have IoU 0.
  template <class Visit>
  void for_each_tile(const Query& query, float floor, int64_t begin, int64_t end,
                     const Visit& visit) const {
    if (begin < end) visit_under(query, floor, begin, end, visit, height_, 0);
  }

 private:
  static constexpr int64_t kBoxesPerTask = 32768;
  static constexpr int kTileBits = __builtin_ctz(kTile);
  static constexpr int kMaxLevels = 32 / kTileBits + 1;

  // Lane i of a node is the envelope of its child i. Level 1 has tiles for children.
  using Node = Envelope<Floats>;

  DETOPS_INLINE const Node& node(int level, int64_t i) const { return nodes_[starts_[level] + i]; }

  // As fold_pairs, on children `first` onwards. Those past `last` repeat it.
  template <int kCount, class Child>
  static Node summarise(int64_t first, int64_t last, const Child& child) {
    if constexpr (kCount == 1) {
      return child(min(first, last));
    } else {
      const Node a = summarise<kCount / 2>(first, last, child);
      const Node b = summarise<kCount / 2>(first + kCount / 2, last, child);
      const auto pick = [&](auto lanes) -> Node {
        return {{lanes(a.hull.x1, b.hull.x1), lanes(a.hull.y1, b.hull.y1),
                 lanes(a.hull.x2, b.hull.x2), lanes(a.hull.y2, b.hull.y2)},
                lanes(a.max_width, b.max_width),
                lanes(a.max_height, b.max_height),
                lanes(a.min_area, b.min_area),
                lanes(a.max_area, b.max_area)};
      };
      return merge(pick([](Floats x, Floats y) { return even_lanes(x, y); }),
                   pick([](Floats x, Floats y) { return odd_lanes(x, y); }));
    }
  }

  // The lanes that may rank before `limit`, given that no index is below `lowest_index`.
  static DETOPS_INLINE uint32_t may_beat(Floats ious, int64_t lowest_index, uint64_t limit) {
    const float bar = key_score<float>(limit);
    return lowest_index >= key_index(limit) ? lanes_where(ious > bar) : lanes_where(ious >= bar);
  }

  // The first of `lanes`, which is not empty, to hold their highest value. None is negative.
  static DETOPS_INLINE int highest_lane(Floats values, uint32_t lanes) {
    const auto chosen = ((BitsOf<Floats>{} + lanes) >> lane_numbers<uint32_t>() & 1) != 0;
    Floats highest = chosen ? values : Floats{};
    for (int i = 0; i < kTileBits; ++i) {
      highest = max(even_lanes(highest, highest), odd_lanes(highest, highest));
    }
    return lowest_lane(lanes & lanes_where(values == highest));
  }

  DETOPS_INLINE uint64_t best_in_tile(const Query& query, uint64_t limit, const uint16_t* closed,
                                      int64_t tile) const {
    const Floats ious = iou(tiles_[tile], query);
    const int64_t first = tile * kTile;
    uint32_t lanes = may_beat(ious, first, limit) & first_lanes<float>(size_ - first);
    if (closed) lanes &= ~uint32_t{closed[tile]};
    if (!lanes) return limit;
    const int lane = highest_lane(ious, lanes);
    return min(limit, rank_key<float>(ious[lane], first + lane));
  }

  // Opens the most promising child first, as its result rules out most of the others.
  uint64_t best_under(const Query& query, uint64_t limit, const uint16_t* closed, int level,
                      int64_t i) const {
    const Floats ceilings = iou_ceiling(node(level, i), query);
    const int64_t first = i * kTile;
    const int shift = level * kTileBits;
    uint32_t lanes =
        may_beat(ceilings, first << shift, limit) & first_lanes<float>(counts_[level - 1] - first);
    for (int lane = lanes ? highest_lane(ceilings, lanes) : 0; lanes;) {
      limit = level == 1 ? best_in_tile(query, limit, closed, first + lane)
                         : best_under(query, limit, closed, level - 1, first + lane);
      lanes ^= 1u << lane;
      if (lanes) lanes &= may_beat(ceilings, (first + lowest_lane(lanes)) << shift, limit);
      if (lanes) lane = lowest_lane(lanes);
    }
    return limit;
  }

  template <class Visit>
  void visit_under(const Query& query, float floor, int64_t begin, int64_t end, const Visit& visit,
                   int level, int64_t i) const {
    const int64_t first = i * kTile;
    const int shift = (level - 1) * kTileBits;
    uint32_t lanes = lanes_where(iou_ceiling(node(level, i), query) >= floor) &
                     first_lanes<float>(((end - 1) >> shift) + 1 - first) &
                     ~first_lanes<float>(max<int64_t>((begin >> shift) - first, 0));
    for (; lanes; lanes &= lanes - 1) {
      const int64_t child = first + lowest_lane(lanes);
      if (level == 1) {
        visit(child, iou(tiles_[child], query));
      } else {
        visit_under(query, floor, begin, end, visit, level - 1, child);
      }
    }
  }

  Buffer<MatchBox<Floats>> tiles_;
  Buffer<Node> nodes_;
  int64_t size_ = 0, counts_[kMaxLevels + 1] = {}, starts_[kMaxLevels + 1] = {};
  int height_ = 0;
};

}  // namespace detops::cpu::DETOPS_ISA

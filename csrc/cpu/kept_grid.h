// Kept boxes filed in a uniform grid: constant time per box while sizes and density are even.
//
// Cells that span the scene are too coarse for crowds that lie far apart, as when each class has
// been shifted to a region of its own. A folded grid has small cells, many of which share a list.
#pragma once

#include <algorithm>

#include "core/grid.h"
#include "cpu/box_lanes.h"
#include "cpu/runtime.h"
#include "cpu/sort.h"

namespace detops::cpu::DETOPS_ISA {

template <class S>
class KeptGrid {
 public:
  static constexpr int kMaxScan = 256;

  // Fits the cells to `boxes`. No threshold passed to `scan` may be below `lowest_threshold`.
  KeptGrid(const Box<S>* boxes, int64_t count, double lowest_threshold, bool folded)
      : margins_(margins_for<S>(lowest_threshold)) {
    fit_cells(boxes, count, folded);
    heads_.assign(large_boxes_ + 1, 0);
    reserve_blocks(min<int64_t>(large_boxes_, count) + 16);
    blocks_[0] = Box<V>{};
    previous_[0] = 0;
  }

  bool is_finer_folded() const { return finer_folded_; }

  // Returns the work done, in the unit of one block tested.
  DETOPS_INLINE int64_t add(const Box<S>& box) {
    const Box<S> inner = inner_box(box, margins_.kept);
    const int32_t left = x_.cell(inner.x1), right = x_.cell(inner.x2);
    const int32_t top = y_.cell(inner.y1), bottom = y_.cell(inner.y2);
    const int64_t cells = int64_t{right - left + 1} * (bottom - top + 1);
    if (cells > kMaxCellsPerBox) {
      append(large_boxes_, box);
      return kAppendWork;
    }
    for (int32_t row = top; row <= bottom; ++row) {
      for (int32_t column = left; column <= right; ++column) {
        append((row * columns_ + column) & fold_, box);
      }
    }
    return kAppendWork * cells;
  }

  // Calls `survives(i)`, in order, for each of up to kMaxScan boxes that no box in the grid
  // suppresses. The callback may add boxes and lower `threshold`. Returns the work done.
  template <class Survives>
  DETOPS_INLINE int64_t scan(const Box<S>* boxes, int count, const S& threshold,
                             Survives survives) const {
    Probes probes;
    locate(boxes, count, probes);
    int64_t work = 0;
    for (int i = 0; i < count; ++i) {
      if (num_blocks_ > kBlocksInCache) prefetch(probes.first_cell + i);
      if (!suppresses(boxes[i], probes, i, threshold, work)) survives(i);
    }
    return work;
  }

 private:
  using V = Vec<S>;
  static constexpr int kWidth = kLanes<S>;
  static constexpr int kLookahead = 8;
  static constexpr int kMaxCellsPerBox = 256;
  static constexpr int kAppendWork = 6;
  static constexpr double kFoldedScale = 4;  // a folded cell's side, in box sides
  static constexpr uint32_t kUnfolded = UINT32_MAX;
  static constexpr int64_t kBlocksInCache = (256 << 10) / sizeof(Box<V>);

  // The rectangle of cells that each box must look in; no rows if it can overlap nothing.
  struct Probes {
    uint32_t first_cell[kMaxScan + 2 * kLookahead];
    int32_t columns[kMaxScan], rows[kMaxScan];
  };

  struct Sample {
    S value;
    bool operator<(Sample other) const { return value < other.value; }
  };

  // A range of centres that stray boxes cannot stretch, and the typical side along it.
  struct Extent {
    double start, length, side;
  };

  static Extent measure(Sample* centres, Sample* sides, int count) {
    const int trim = count / 16;
    const auto select = [=](Sample* values, int rank) {
      std::nth_element(values, values + rank, values + count);
      return static_cast<double>(values[rank].value);
    };
    const double low = select(centres, trim), high = select(centres, count - 1 - trim);
    const double largest_side = select(sides, count - 1 - trim);
    double side = 0;
    for (int i = 0; i < count; ++i) side += min<double>(sides[i].value, largest_side) / count;
    // Evenly spread centres reach this far past the trimmed sample.
    const double reach = (high - low) * (trim + 2) / max(count - 1 - 2 * trim, 1);
    return {low - reach, max(high - low + 2 * reach, side), side};
  }

  static GridAxis<S> folded_axis(const Extent& extent) {
    constexpr double kCells = 0x1p21;
    const double side = kFoldedScale * extent.side;
    return {S(extent.start + (extent.length - kCells * side) / 2), S(1 / side), S(kCells)};
  }

  void fit_cells(const Box<S>* boxes, int64_t count, bool folded) {
    constexpr int kMaxSamples = 512;
    Sample centre_x[kMaxSamples], centre_y[kMaxSamples], widths[kMaxSamples], heights[kMaxSamples];
    const int64_t draws = clamp<int64_t>(count / 64, 16, kMaxSamples);
    int samples = 0;
    for (int64_t draw = 0; draw < draws; ++draw) {
      // Golden-ratio steps cannot fall in time with the rows of a lattice.
      const Box<S>& box = boxes[uint64_t{static_cast<uint32_t>(draw * 0x9e3779b9u)} * count >> 32];
      if (!can_overlap(box)) continue;
      centre_x[samples] = {box.x1 + width(box) / 2};
      centre_y[samples] = {box.y1 + height(box) / 2};
      widths[samples] = {width(box)};
      heights[samples++] = {height(box)};
    }
    if (samples == 0) return;
    const Extent x = measure(centre_x, widths, samples), y = measure(centre_y, heights, samples);

    if (folded) {
      x_ = folded_axis(x);
      y_ = folded_axis(y);
      large_boxes_ = 1 << bit_width(static_cast<uint64_t>(clamp<int64_t>(count / 8, 16, 1 << 22)));
      fold_ = large_boxes_ - 1;
      // Being odd, this spreads a column of cells over all the lists.
      columns_ = static_cast<uint32_t>(__builtin_sqrt(large_boxes_) * 1.1) | 1;
      return;
    }

    // A cell's side, in box sides: small where boxes crowd, large where that saves appends.
    const double across = x.length / x.side, down = y.length / y.side;
    const double crowding = count / (across * down);
    const double scale = clamp(__builtin_sqrt(2.0 * kWidth / crowding), 1.0, 1e9);
    const double max_cells = min(count / 2.0 + 1, 0x1p23);  // cell numbers stay exact in float
    const double columns = clamp(max(1.0, across / scale), 1.0, max_cells);
    const double rows = clamp(max(1.0, down / scale), 1.0, max_cells / columns);
    columns_ = static_cast<int32_t>(columns);
    const int32_t num_rows = static_cast<int32_t>(rows);
    x_ = {static_cast<S>(x.start), static_cast<S>(columns_ / x.length), S(columns_ - 1)};
    y_ = {static_cast<S>(y.start), static_cast<S>(num_rows / y.length), S(num_rows - 1)};
    large_boxes_ = columns_ * num_rows;
    finer_folded_ = across * down > 4 * kFoldedScale * kFoldedScale * large_boxes_;
  }

  DETOPS_INLINE void locate(const Box<S>* boxes, int count, Probes& probes) const {
    using Ints = Vec<int32_t, kWidth>;
    using Cells = Vec<uint32_t, kWidth>;
    for (int i = 0; i < count; i += kWidth) {
      const Box<V> tile = load_boxes(boxes + i, count - i);
      const Box<V> inner = inner_box(tile, margins_.candidate);
      const Ints left = __builtin_convertvector(x_.cell(inner.x1), Ints);
      const Ints right = __builtin_convertvector(x_.cell(inner.x2), Ints);
      const Ints top = __builtin_convertvector(y_.cell(inner.y1), Ints);
      const Ints bottom = __builtin_convertvector(y_.cell(inner.y2), Ints);
      Ints columns = right - left + 1, rows = bottom - top + 1;
      if (fold_ != kUnfolded) {  // a very large box visits each list once
        const V cells = __builtin_convertvector(columns, V) * __builtin_convertvector(rows, V);
        const Ints everywhere = __builtin_convertvector(cells > S(large_boxes_), Ints);
        columns = everywhere ? Ints{} + large_boxes_ : columns;
        rows = everywhere ? Ints{} + 1 : rows;
      }
      store(probes.first_cell + i, ((Cells)top * columns_ + (Cells)left) & fold_);
      store(probes.columns + i, columns);
      store(probes.rows + i, rows & __builtin_convertvector(can_overlap(tile), Ints));
    }
    for (int i = 0; i < 2 * kLookahead; ++i) probes.first_cell[count + i] = 0;
  }

  DETOPS_INLINE void prefetch(const uint32_t* cells) const {
    __builtin_prefetch(&heads_[cells[2 * kLookahead]]);
    const char* block = reinterpret_cast<const char*>(&blocks_[heads_[cells[kLookahead]] / kWidth]);
    for (size_t byte = 0; byte < sizeof(Box<V>); byte += 64) __builtin_prefetch(block + byte);
  }

  DETOPS_INLINE bool suppresses(const Box<S>& box, const Probes& probes, int i, S threshold,
                                int64_t& work) const {
    const Box<V> candidate = splat_box<V>(box);
    const V candidate_area = area(candidate);
    const auto found_in = [&](uint32_t cell) {
      uint64_t block = heads_[cell] / kWidth;
      do {
        ++work;
        const Box<V>& kept = blocks_[block];
        if (lanes_where(iou(kept, area(kept), candidate, candidate_area) > threshold)) return true;
        block = previous_[block];
      } while (block);
      return false;
    };
    uint32_t cell = probes.first_cell[i];
    for (int32_t row = 0; row < probes.rows[i]; ++row, cell += columns_) {
      int32_t column = 0;
      do {
        if (found_in((cell + column) & fold_)) return true;
      } while (++column < probes.columns[i]);
    }
    return heads_[large_boxes_] && probes.rows[i] && found_in(large_boxes_);
  }

  DETOPS_INLINE void append(uint32_t cell, const Box<S>& box) {
    uint64_t slot = heads_[cell] + 1;
    if (slot == 1 || slot % kWidth == 0) {
      if (num_blocks_ == blocks_.capacity()) reserve_blocks(2 * num_blocks_);
      blocks_[num_blocks_] = Box<V>{};  // zero boxes overlap nothing
      previous_[num_blocks_] = (slot - 1) / kWidth;
      slot = num_blocks_++ * kWidth;
    }
    set_lane(blocks_[slot / kWidth], slot % kWidth, box);
    heads_[cell] = slot;
  }

  __attribute__((noinline)) void reserve_blocks(int64_t capacity) {
    blocks_.reserve(capacity, num_blocks_);
    previous_.reserve(capacity, num_blocks_);
  }

  Margins<S> margins_;
  GridAxis<S> x_ = {}, y_ = {};
  uint32_t columns_ = 1;       // the step from a row to the next
  uint32_t fold_ = kUnfolded;  // the bits of a cell's number that choose its list
  bool finer_folded_ = false;
  int32_t large_boxes_ = 1;    // the cell after the last, which every candidate looks in
  Buffer<uint64_t> heads_;     // per cell: block * kWidth + lane of its newest box, or 0
  Buffer<Box<V>> blocks_;      // block 0 stays empty
  Buffer<uint32_t> previous_;  // per block: the one before it in its cell, or 0
  int64_t num_blocks_ = 1;
};

}  // namespace detops::cpu::DETOPS_ISA

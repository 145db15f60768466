// The ground truths of detection_match, grouped by image and class and searchable by overlap.
#pragma once

#include "core/detection_match_problem.h"
#include "cpu/column.h"
#include "cpu/read.h"
#include "cpu/row_order.h"

namespace detops::cpu::DETOPS_ISA {

class GroundTruths {
 public:
  GroundTruths(const DetectionMatchProblem& problem, const Pool& pool)
      : problem_(problem),
        labels_(problem.gts.labels, problem.gts.count, pool),
        images_(problem.gts.images, problem.gts.count, pool),
        order_(
            problem.gts.count, pool,
            [labels = labels_.data()](int64_t row) { return labels[row] >= 0; },
            [labels = labels_.data()](int64_t row) { return labels[row]; }),
        size_(order_.chosen()),
        stride_(size_ + kLanes<double>),
        columns_(kColumns * stride_),
        states_(size_) {
    order_.sort(
        0, size_, pool,
        [images = images_.data()](uint32_t row) { return metrics::image_key_of(images[row]); },
        [labels = labels_.data()](uint32_t row) -> uint64_t { return labels[row]; });
    for (int64_t first = 0; first + kLargeGroup < size_; first += kLargeGroup / 2) {
      if (!same_group(first, first + kLargeGroup / 2)) continue;
      const int64_t begin =
          first_failing(0, first, [&](int64_t i) { return !same_group(i, first); });
      const int64_t end =
          first_failing(first, size_, [&](int64_t i) { return same_group(i, first); });
      if (end - begin > kLargeGroup) arrange_by_place(begin, end, pool);
      first = end - kLargeGroup / 2;
    }
  }

  DETOPS_INLINE int64_t size() const { return size_; }
  DETOPS_INLINE int64_t largest_label() const { return order_.largest_label(); }
  DETOPS_INLINE int64_t label(int64_t i) const { return labels_.data()[order_[i]]; }
  DETOPS_INLINE uint64_t image_key(int64_t i) const {
    return metrics::image_key_of(images_.data()[order_[i]]);
  }
  DETOPS_INLINE metrics::GroundTruth& operator[](int64_t i) const { return states_[i]; }

  // Frees every ground truth, for the matching of `block`.
  void reset(const metrics::SlotBlock& block, const Pool& pool) {
    parallel_ranges(pool, size_, kRowsPerPart, [&](int64_t begin, int64_t end) {
      const Prefetcher prefetchers[] = {row_prefetcher(problem_.gt_boxes),
                                        row_prefetcher(problem_.gt_crowd),
                                        row_prefetcher(problem_.gt_area)};
      for (int64_t i = begin; i < end; ++i) {
        for (const auto& prefetch : prefetchers) prefetch(order_[min(i + kPrefetchRows, end - 1)]);
        const auto box = problem_.box(problem_.gt_boxes, order_[i]);
        states_[i] = problem_.ground_truth(block, order_[i], box.area);
        const double crowd = metrics::has_crowd_iou(block.matching, states_[i].crowd);
        const auto& [x1, y1, x2, y2] = box.corners;
        const double values[kColumns] = {x1, y1, x2, y2, box.area, crowd};
        for (int c = 0; c < kColumns; ++c) columns_[c * stride_ + i] = values[c];
      }
    });
    for (int c = 0; c < kColumns; ++c) store(&columns_[c * stride_ + size_], Vec<double>{});
    if (has_large_group_) build_tree();
  }

  // Calls `out = found(out, first, ious, lanes)` on vectors of the group [begin, end), of which at
  // most two are partial. `lanes` are those whose IoU is at least `lowest`, and all such ground
  // truths are reported once.
  template <class Out, class Found>
  DETOPS_INLINE Out search(int64_t begin, int64_t end, const metrics::SizedBox<double> pred,
                           double lowest, const Out out, const Found found) const {
    if (end - begin <= kLargeGroup || lowest == 0)
      return scan(begin, end, pred, lowest, out, found);
    Out next = out;
    search_node(1, 0, leaves_ * kLeafSize, begin, end, pred.corners,
                [&next, this, pred, lowest, found](int64_t first, int64_t last) {
                  next = scan(first, last, pred, lowest, next, found);
                });
    return next;
  }

 private:
  static constexpr int kColumns = 6;
  static constexpr int64_t kLeafSize = 32, kLargeGroup = 256;

  DETOPS_INLINE bool same_group(int64_t a, int64_t b) const {
    return image_key(a) == image_key(b) && label(a) == label(b);
  }

  // Puts neighbours side by side, along a Z curve through the ranks of their coordinates.
  void arrange_by_place(int64_t begin, int64_t end, const Pool& pool) {
    if (!has_large_group_) places_.assign(problem_.gts.count, 0);
    has_large_group_ = true;
    const int64_t count = end - begin;
    const Buffer<uint64_t> keys(count), spare(count);
    for (int axis = 0; axis < 2; ++axis) {
      const auto coordinate = [&, axis](uint32_t row) {
        const Box<double> box = problem_.box(problem_.gt_boxes, row).corners;
        return rank_bits(axis ? box.y1 : box.x1);
      };
      for (int64_t i = 0; i < count; ++i) keys[i] = order_[begin + i];
      sort_rows(keys.data(), spare.data(), count, pool, coordinate);
      for (int64_t i = 0; i < count; ++i) {
        uint64_t& place = places_[key_index(keys[i])];
        for (int bit = 0; i >> bit; ++bit) place |= (i >> bit & 1) << (2 * bit + axis);
      }
    }
    order_.sort(begin, end, pool, [&](uint32_t row) { return places_[row]; });
  }

  DETOPS_INLINE static Box<double> hull(const Box<double>& a, const Box<double>& b) {
    return {min(a.x1, b.x1), min(a.y1, b.y1), max(a.x2, b.x2), max(a.y2, b.y2)};
  }

  // Node n bounds nodes 2n and 2n + 1, and each leaf kLeafSize consecutive boxes.
  void build_tree() {
    constexpr double kFar = kInfinity<double>;
    leaves_ = int64_t{1} << bit_width<uint64_t>(size_ / kLeafSize);
    bounds_.assign(2 * leaves_, {kFar, kFar, -kFar, -kFar});
    for (int64_t i = 0; i < size_; ++i) {
      const double* at = &columns_[i];
      Box<double>& leaf = bounds_[leaves_ + i / kLeafSize];
      leaf = hull(leaf, {at[0], at[stride_], at[2 * stride_], at[3 * stride_]});
    }
    for (int64_t n = leaves_ - 1; n > 0; --n) bounds_[n] = hull(bounds_[2 * n], bounds_[2 * n + 1]);
  }

  // `node` covers `span` positions from `first`.
  template <class Scan>
  void search_node(int64_t node, int64_t first, int64_t span, int64_t begin, int64_t end,
                   const Box<double> box, const Scan& scan_leaf) const {
    if (first >= end || first + span <= begin) return;
    if (!(overlap_width(box, bounds_[node]) > 0 && overlap_height(box, bounds_[node]) > 0)) return;
    if (span == kLeafSize) return scan_leaf(max(first, begin), min(first + span, end));
    search_node(2 * node, first, span / 2, begin, end, box, scan_leaf);
    search_node(2 * node + 1, first + span / 2, span / 2, begin, end, box, scan_leaf);
  }

  template <class Out, class Found>
  DETOPS_INLINE Out scan(int64_t begin, int64_t end, const metrics::SizedBox<double>& pred,
                         double lowest, Out out, const Found found) const {
    using V = Vec<double>;
    const metrics::SizedBox<V> preds{splat_box<V>(pred.corners), splat<V>(pred.area)};
    const double* const columns = columns_.data();
    const int64_t stride = stride_;
    for (int64_t i = begin; i < end; i += kLanes<double>) {
      const auto column = [&](int c) { return load(columns + c * stride + i); };
      const metrics::SizedBox<V> gts{{column(0), column(1), column(2), column(3)}, column(4)};
      const V ious = metrics::match_iou(preds, gts, column(5) != 0);
      out = found(out, i, ious, lanes_where(ious >= lowest) & first_lanes<double>(end - i));
    }
    return out;
  }

  const DetectionMatchProblem& problem_;
  Column<int64_t> labels_, images_;
  RowOrder order_;
  int64_t size_, stride_;
  Buffer<double> columns_;  // corners, area, and whether the IoU is a crowd's
  Buffer<metrics::GroundTruth> states_;

  bool has_large_group_ = false;
  Buffer<uint64_t> places_;
  int64_t leaves_ = 0;
  Buffer<Box<double>> bounds_;
};

}  // namespace detops::cpu::DETOPS_ISA

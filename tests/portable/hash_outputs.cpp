// Runs the CPU kernels on generated inputs, without torch, and prints a hash of each call's
// outputs. Every processor and compiler must print the same lines. The instruction set comes first.
#include <cinttypes>
#include <cstdio>
#include <random>
#include <vector>

#include "core/detection_accumulate_problem.h"
#include "core/detection_match_problem.h"
#include "core/detection_problem.h"
#include "core/multibox_loss_problem.h"
#include "core/multibox_target_problem.h"
#include "core/nms_problem.h"
#include "cpu/dispatch.h"

namespace {

using namespace detops;
using Integers = std::vector<int64_t>;
constexpr int kImages = 2, kCases = 24;

// The engine is the same everywhere, but the library's distributions are not.
std::mt19937_64 engine;
int64_t below(int64_t end) { return engine() % end; }
double uniform(double low, double high) { return low + (high - low) * (engine() >> 11) * 0x1p-53; }

template <class T>
T pick(std::initializer_list<T> choices) {
  return choices.begin()[below(choices.size())];
}

Integers integers(int64_t count, int64_t low, int64_t end) {
  Integers values(count);
  for (int64_t& value : values) value = low + below(end - low);
  return values;
}

// In half of the calls, a few values become NaN, infinite, subnormal or -0.
template <class S>
std::vector<S> spoiled(std::vector<S> values) {
  if (below(2)) return values;
  for (S& value : values) {
    if (below(300) == 0) value = pick<S>({kNaN<S>, kInfinity<S>, -kInfinity<S>, S(1e-41), S(-0.0)});
  }
  return values;
}

// In half of the calls, full of ties.
template <class S>
std::vector<S> numbers(int64_t count, double low, double high) {
  const bool coarse = below(2);
  std::vector<S> values(count);
  for (S& value : values) value = coarse ? low + (high - low) * below(64) / 64 : uniform(low, high);
  return spoiled(values);
}

// Tenths of a pixel give IoUs within a rounding error of the thresholds, where a fused
// multiply-add would show.
template <class S>
std::vector<S> boxes(int64_t count, int side) {
  std::vector<S> values;
  for (int64_t i = 0; i < count; ++i) {
    const int64_t x = below(side), y = below(side), width = 2 + below(9), height = 2 + below(9);
    for (int64_t corner : {x, y, x + width, y + height}) values.push_back(corner * S(10.1));
  }
  return spoiled(values);
}

template <class T>
View view(const std::vector<T>& values, int64_t a, int64_t b = 0, int64_t c = 0, int64_t d = 0) {
  const DType integer = sizeof(T) == 1   ? DType::kUInt8
                        : sizeof(T) == 4 ? DType::kInt32
                                         : DType::kInt64;
  return {values.data(), std::is_integral_v<T> ? integer : kDTypeOf<T>, {a, b, c, d}};
}

template <class T>
std::vector<T> output(T*& pointer, int64_t count) {
  std::vector<T> values(count);
  pointer = values.data();
  return values;
}

// Processors differ in the sign of a NaN that they produce, so all NaNs count as one.
template <class... T>
void report(const char* op, const std::vector<T>&... outputs) {
  uint64_t hash = 0xcbf29ce484222325;
  const auto add = [&](const auto& values) {
    for (double value : values) {
      hash = (hash ^ (value == value ? bit_cast<uint64_t>(value) : 1)) * 0x100000001b3;
      hash ^= hash >> 32;
    }
  };
  (add(outputs), ...);
  std::printf("%s %016" PRIx64 "\n", op, hash);
}

template <class S>
void nms() {
  NmsProblem p{};
  const int64_t n = pick({70, 900, 20000});
  const auto corners = boxes<S>(kImages * n, pick({12, 300}));
  const auto scores = numbers<S>(kImages * n, 0, 1);
  const auto labels = integers(kImages * n, -1, 5);
  p.num_images = kImages;
  p.num_boxes = p.max_output = n;
  p.boxes = view(corners, 4 * n, 4, 1);
  p.scores = view(scores, n, 1);
  if (below(2)) p.labels = view(labels, n, 1);
  p.iou_threshold = pick({0.1, 0.25, 0.5, 0.75});
  p.filter_scores = below(2);
  p.score_threshold = 0.25;
  p.padded = true;
  const auto indices = output(p.indices, kImages * n), counts = output(p.counts, kImages);
  cpu::run(p, {});
  report("nms", indices, counts);
}

template <class S>
void detection_output() {
  DetectionProblem p{};
  const int64_t n = pick({150, 3000}), c = pick({2, 21, 81}), k = pick({20, 1000});
  const auto offsets = numbers<S>(kImages * n * 4, -3, 3), anchors = boxes<S>(n, 30);
  const auto logits = numbers<S>(kImages * n * c, -12, 4);
  p.num_images = kImages;
  p.num_anchors = p.level_ends[1] = n;
  p.num_classes = c;
  p.source.boxes = view(offsets, 4 * n, 4, 0, 1);
  p.source.anchors = view(anchors, 0, 4, 1);
  p.source.compute_type = p.output_type = kDTypeOf<S>;
  p.source.coding = pick({Coding::kCenterSize, Coding::kCenterSize, Coding::kCornerSize});
  p.source.variances = {0.1, 0.1, 0.2, 0.2};
  p.source.max_log_scale = 0.5;
  p.source.clips = below(2);
  p.source.clip_hw[0] = 280;
  p.source.clip_hw[1] = 330;
  p.scores = below(2) ? view(logits, n * c, c, 1) : view(logits, n * c, 1, n);
  p.activation = pick({Activation::kNone, Activation::kSigmoid, Activation::kSoftmax});
  p.background = pick({-1, 0});
  p.score_threshold = pick({0.01, 0.3});
  p.multi_label = below(3);
  p.top_k = pick<int64_t>({40, kNoLimit});
  p.top_k_per_class = below(2);
  p.num_levels = 2;
  p.level_ends[0] = n / 3;
  p.iou_threshold = pick({0.3, 0.7});
  p.eta = pick({1.0, 0.9});
  p.class_agnostic = below(3) == 0;
  p.max_per_class = pick<int64_t>({15, kNoLimit});
  p.max_detections = k;
  std::vector<S> corners(kImages * k * 4), scores(kImages * k);
  p.out_boxes = corners.data();
  p.out_scores = scores.data();
  const auto labels = output(p.labels, kImages * k), rows = output(p.anchor_indices, kImages * k);
  const auto counts = output(p.counts, kImages);
  cpu::run(p, {});
  report("detection_output", corners, scores, labels, rows, counts);
}

template <class S>
void multibox_target() {
  MultiboxTargetProblem p{};
  const int64_t a = pick({90, 5000}), g = pick({3, 60}), c = pick({3, 81});
  const auto anchors = boxes<S>(a, 20), truth = boxes<S>(kImages * g, 20);
  const auto labels = integers(kImages * g, 1, c);
  const auto logits = numbers<S>(kImages * a * c, -6, 6);
  p.num_images = kImages;
  p.num_anchors = a;
  p.num_gt = g;
  p.anchors = view(anchors, 0, 4, 1);
  p.gt_boxes = view(truth, 4 * g, 4, 1);
  p.gt_labels = view(labels, g, 1);
  if (below(3)) {
    p.num_classes = c;
    p.cls_logits = below(2) ? view(logits, a * c, c, 1) : view(logits, a * c, 1, a);
    p.negative_ratio = 1.5;
  }
  p.rules = {0.5f, below(2) == 0, pick({0.4f, kInfinity<float>}), Force(below(4)), 1e-6f};
  p.variances = {0.1f, 0.1f, 0.2f, 0.2f};
  p.ignore_label = -1;
  std::vector<float> offsets(kImages * a * 4);
  p.loc_target = reinterpret_cast<Box<float>*>(offsets.data());
  const auto classes = output(p.cls_target, kImages * a), rows = output(p.matched_gt, kImages * a);
  const auto positives = output(p.num_pos, kImages);
  cpu::run(p, {});
  report("multibox_target", classes, offsets, rows, positives);
}

template <class S>
void detection_metric_curves() {
  constexpr int64_t c = 4, t = 3, s = 2, m = 2, r = 4, k = 2, caps[m] = {3, 50};
  constexpr double thresholds[t] = {0.25, 0.5, 0.75}, points[r] = {0, 0.1, 0.3, 1};
  constexpr double cuts[k] = {0, 0.5};
  const metrics::AreaRange ranges[s] = {{0, 1e10}, {1024, 5000}};
  const int64_t n = pick({100, 9000}), g = n / 4, images = pick({2, 60});
  const auto found = boxes<S>(n, 8), truth = boxes<S>(g, 8), scores = numbers<S>(n, 0, 1);
  const auto labels = integers(n, -1, c), gt_labels = integers(g, -1, c);
  const auto ids = integers(n, 0, images), gt_ids = integers(g, 0, images);
  Integers crowd(g);
  for (int64_t& flag : crowd) flag = below(20) == 0;
  metrics::LargestLabels largest;

  DetectionMatchProblem match{};
  match.preds = {{n, view(labels, 1), view(ids, 1)}, view(scores, 1)};
  match.gts = {g, view(gt_labels, 1), view(gt_ids, 1)};
  match.pred_boxes = view(found, 4, 1);
  match.gt_boxes = view(truth, 4, 1);
  match.gt_crowd = view(crowd, 1);
  match.matching = metrics::Matching(below(3));
  match.iou_thresholds = thresholds;
  match.area_ranges = ranges;
  DetectionAccumulateProblem p{};
  p.num_classes = match.num_classes = c;
  p.num_thresholds = match.num_thresholds = t;
  p.num_ranges = match.num_ranges = s;
  p.largest_cap = match.max_det = caps[1];
  p.largest_labels = match.largest_labels = &largest;
  const auto outcome = output(match.outcome, s * t * n);
  const auto rank = output(match.rank, n);
  const auto num_gt = output(match.num_gt, s * c);
  cpu::run(match, {});
  report("detection_match", outcome, rank, num_gt);

  p.preds = match.preds;
  p.outcome = view(outcome, t * n, n, 1);
  p.rank = view(rank, 1);
  p.num_gt = view(num_gt, c, 1);
  p.num_caps = m;
  p.num_points = pick<int64_t>({r, 0});
  p.num_cuts = k;
  p.caps = caps;
  p.recall_points = points;
  p.cuts = cuts;
  p.rank_curves = true;
  const int64_t cells = t * c * s * m, operating_points = t * c * k;
  const auto ap = output(p.ap, cells), ar = output(p.ar, cells);
  const auto curve = output(p.pr_curve, r * cells), curve_scores = output(p.pr_scores, r * cells);
  const auto counts = output(p.counts, 3 * operating_points);
  const auto precision = output(p.precision, operating_points);
  const auto recall = output(p.recall, operating_points), f1 = output(p.f1, operating_points);
  const auto order = output(p.order, n), offsets = output(p.class_offsets, c + 1);
  const auto rank_precision = output(p.rank_precision, t * n);
  const auto rank_recall = output(p.rank_recall, t * n);
  cpu::run(p, {});
  report("detection_accumulate", ap, ar, curve, curve_scores, counts, precision, recall, f1, order,
         offsets, rank_precision, rank_recall);
}

template <class S>
void multibox_loss() {
  const int64_t n = pick({90, 1500}), c = pick({2, 7, 81}), rows = kImages * n;
  const auto offsets = numbers<S>(4 * rows, -2, 2), targets = numbers<S>(4 * rows, -2, 2);
  const auto logits = numbers<S>(rows * c, -12, 4);
  const auto labels = integers(rows, 0, c), matched = integers(rows, pick({-1, -2}), 1);
  const auto num_pos = integers(kImages, 0, 9);
  const std::vector<double> loc_grad{0.3}, cls_grad{0.7};
  BadLabel bad_label;
  std::vector<S> softmax_terms(2 * rows), losses(2);
  MultiboxLossProblem p{kImages,
                        n,
                        c,
                        view(offsets, 4 * n, 4, 1),
                        view(targets, 4 * n, 4, 1),
                        below(2) ? view(logits, n * c, c, 1) : view(logits, n * c, 1, n),
                        view(labels, n, 1),
                        view(matched, n, 1),
                        view(num_pos, 1),
                        softmax_terms.data(),
                        &bad_label,
                        &losses[0],
                        &losses[1],
                        {},
                        {},
                        nullptr,
                        nullptr};
  cpu::run(p, {});
  p.loc_grad = view(loc_grad, 0);
  p.cls_grad = view(cls_grad, 0);
  std::vector<S> offsets_grad(offsets.size()), logits_grad(logits.size());
  p.loc_preds_grad = offsets_grad.data();
  p.cls_logits_grad = logits_grad.data();
  cpu::run(p, {});
  report("multibox_loss", losses, offsets_grad, logits_grad);
}

template <class S>
void coding_gradient() {
  constexpr int64_t n = 333;
  CodingGradientProblem p{};
  BoxSource& source = p.coding.source;
  source.inverse = below(2);
  const auto input = source.inverse ? boxes<S>(n, 30) : numbers<S>(4 * n, -3, 3);
  const auto anchors = boxes<S>(n, 30), grad = numbers<S>(4 * n, -1, 1);
  p.coding.num_images = p.coding.boxes_per_anchor = 1;
  p.coding.num_anchors = n;
  source.boxes = view(input, 0, 4, 0, 1);
  source.anchors = view(anchors, 0, 4, 1);
  source.compute_type = kDTypeOf<S>;
  source.coding = pick({Coding::kCenterSize, Coding::kCenterSize, Coding::kCornerSize});
  source.variances = {0.1, 0.1, 0.2, 0.2};
  source.max_log_scale = 0.5;
  p.grad = view(grad, 0, 4, 1);
  std::vector<S> input_grad(4 * n);
  p.coding.boxes = input_grad.data();
  cpu::run(p, {});
  report("coding_gradient", input_grad);
}

template <class S>
void every_op() {
  nms<S>();
  detection_output<S>();
  multibox_target<S>();
  detection_metric_curves<S>();
  multibox_loss<S>();
  coding_gradient<S>();
}

}  // namespace

int main() {
  const char* const names[] = {"baseline", "avx2", "avx512"};
  std::printf("%s\n", names[static_cast<int>(cpu::active_isa())]);
  for (int i = 0; i < kCases; ++i) {
    every_op<float>();
    every_op<double>();
  }
}

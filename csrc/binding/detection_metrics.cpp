#include <tuple>
#include <vector>

#include "binding/backend.h"
#include "core/detection_accumulate_problem.h"
#include "core/detection_match_problem.h"

namespace detops::binding {
namespace {

using metrics::AreaRange;
using Floats = std::vector<double>;
using Integers = std::vector<int64_t>;
using OptionalTensor = std::optional<Tensor>;

constexpr int64_t kMaxThresholds = 1024, kMaxRanges = 64, kMaxCaps = 64;
constexpr int64_t kMaxGridPoints = 1 << 20;
// Of an output that has a value for each prediction.
constexpr int64_t kMaxOutputBytes = int64_t{1} << 35;

// The private twins of the ops leave pr_curve and pr_scores empty, for Python to fill when read.
enum class PrCurves { kWritten, kLeftOut };

void check_fractions(const Checks& checks, const char* name, const Floats& values) {
  for (double value : values) {
    if (!(value >= 0 && value <= 1)) checks.fail(name, "lie in [0, 1]", number_text(value));
  }
}

void check_size(const Checks& checks, const char* name, std::initializer_list<int64_t> sizes,
                int64_t limit) {
  int64_t size = 1;
  for (int64_t factor : sizes) size = saturating_product(size, factor);
  checks.in_range(name, size, 0, limit);
}

void check_label(const Checks& checks, const char* name, int64_t largest, int64_t num_classes) {
  if (largest < num_classes) return;
  checks.fail(name, "be below num_classes=" + std::to_string(num_classes), std::to_string(largest));
}

metrics::Predictions check_predictions(Checks& checks, const Tensor& scores, const Tensor& labels,
                                       const Tensor& images, Dim p) {
  metrics::Predictions preds{};
  const Input score_input = checks.tensor("pred_scores", scores, Kind::kFloating, {p});
  p.size = preds.count =
      checks.in_range("the number of predictions", score_input.size[0], 0, kMaxItems);
  preds.scores = score_input.view;
  preds.labels = checks.tensor("pred_labels", labels, Kind::kInteger, {p}).view;
  preds.images = checks.tensor("pred_images", images, Kind::kInteger, {p}).view;
  return preds;
}

// Each step checks its arguments when made, so the composition refuses before it starts any work.
class MatchStep {
 public:
  MatchStep(Checks& checks, const Tensor& pred_boxes, const Tensor& pred_scores,
            const Tensor& pred_labels, const Tensor& pred_images, const Tensor& gt_boxes,
            const Tensor& gt_labels, const Tensor& gt_images, int64_t num_classes,
            const OptionalTensor& gt_crowd, const OptionalTensor& gt_area,
            std::string_view box_format, int64_t pixel_offset, const Floats& iou_thresholds,
            const Floats& area_ranges, std::string_view matching)
      : checks_(checks) {
    const Input preds = checks.tensor("pred_boxes", pred_boxes, Kind::kNumber, {"P", 4});
    problem.pred_boxes = preds.view;
    problem.preds =
        check_predictions(checks, pred_scores, pred_labels, pred_images, {"P", preds.size[0]});
    const Input gts = checks.tensor("gt_boxes", gt_boxes, Kind::kNumber, {"G", 4});
    const Dim g("G", checks.in_range("the number of ground truths", gts.size[0], 0, kMaxItems));
    problem.gt_boxes = gts.view;
    problem.gts = {g.size, checks.tensor("gt_labels", gt_labels, Kind::kInteger, {g}).view,
                   checks.tensor("gt_images", gt_images, Kind::kInteger, {g}).view};
    problem.gt_crowd = checks.tensor("gt_crowd", gt_crowd, Kind::kAny, {g}).view;
    problem.gt_area = checks.tensor("gt_area", gt_area, Kind::kNumber, {g}).view;

    problem.num_classes = checks.in_range("num_classes", num_classes, 0, kMaxClasses);
    problem.box_format =
        checks.choice<metrics::BoxLayout>("box_format", box_format, {"xyxy", "xywh", "cxcywh"});
    problem.pixel_offset = checks.in_range("pixel_offset", pixel_offset, 0, 1);
    problem.matching =
        checks.choice<metrics::Matching>("matching", matching, {"coco", "first", "voc"});
    problem.num_thresholds =
        checks.in_range("the number of iou_thresholds", iou_thresholds.size(), 1, kMaxThresholds);
    check_fractions(checks, "iou_thresholds", iou_thresholds);
    problem.iou_thresholds = iou_thresholds.data();
    read_ranges(area_ranges);
    check_size(checks, "the size of outcome [S, T, P]",
               {problem.num_ranges, problem.num_thresholds, problem.preds.count}, kMaxOutputBytes);
  }

  std::tuple<Tensor, Tensor, Tensor> run(int64_t max_det) {
    const Device device = checks_.device();
    const int64_t s = problem.num_ranges, p = problem.preds.count;
    Tensor outcome = empty({s, problem.num_thresholds, p}, DType::kUInt8, device);
    Tensor rank = empty({p}, DType::kInt32, device);
    Tensor num_gt = empty({s, problem.num_classes}, DType::kInt64, device);
    metrics::LargestLabels largest;
    problem.max_det = max_det;
    problem.outcome = data<uint8_t>(outcome);
    problem.rank = data<int32_t>(rank);
    problem.num_gt = data<int64_t>(num_gt);
    problem.largest_labels = &largest;
    binding::run(problem, device);
    check_label(checks_, "pred_labels", largest.pred, problem.num_classes);
    check_label(checks_, "gt_labels", largest.gt, problem.num_classes);
    return {std::move(outcome), std::move(rank), std::move(num_gt)};
  }

  DetectionMatchProblem problem{};

 private:
  void read_ranges(const Floats& ends) {
    if (ends.size() % 2) {
      checks_.fail("area_ranges", "hold pairs", std::to_string(ends.size()) + " numbers");
    }
    const int count = checks_.in_range("the number of area_ranges", ends.size() / 2, 0, kMaxRanges);
    ranges_[0] = {-kInfinity<double>, kInfinity<double>};
    for (int i = 0; i < count; ++i) {
      const auto [low, high] = ranges_[i] = {ends[2 * i], ends[2 * i + 1]};
      if (low <= high) continue;
      checks_.fail("area_ranges", "have low <= high",
                   "(" + number_text(low) + ", " + number_text(high) + ")");
    }
    problem.num_ranges = max(count, 1);
    problem.area_ranges = ranges_;
  }

  Checks& checks_;
  AreaRange ranges_[kMaxRanges];
};

class AccumulateStep {
 public:
  AccumulateStep(Checks& checks, const metrics::Predictions& preds, int64_t s, int64_t t, int64_t c,
                 const Integers& max_dets, const Floats& recall_thresholds,
                 const Floats& score_thresholds, bool rank_curves)
      : checks_(checks) {
    problem.preds = preds;
    problem.num_ranges = checks.in_range("the number of area ranges", s, 1, kMaxRanges);
    problem.num_thresholds = checks.in_range("the number of IoU thresholds", t, 1, kMaxThresholds);
    problem.num_classes = checks.in_range("the number of classes", c, 0, kMaxClasses);

    // No rank reaches kMaxItems.
    checks.in_range("the number of max_dets", max_dets.size(), 0, kMaxCaps);
    for (int64_t cap : max_dets.empty() ? Integers{kMaxItems} : max_dets) {
      cap = min(checks.in_range("max_dets", cap, 0, INT64_MAX), kMaxItems);
      caps_[problem.num_caps++] = cap;
      problem.largest_cap = max(problem.largest_cap, cap);
    }
    problem.caps = caps_;
    problem.num_points = checks.in_range("the number of recall_thresholds",
                                         recall_thresholds.size(), 0, kMaxGridPoints);
    check_fractions(checks, "recall_thresholds", recall_thresholds);
    problem.recall_points = recall_thresholds.data();
    problem.num_cuts = checks.in_range("the number of score_thresholds", score_thresholds.size(), 0,
                                       kMaxGridPoints);
    problem.cuts = score_thresholds.data();
    problem.rank_curves = rank_curves;

    check_size(checks, "the size of pr_curve [T, R, C, S, M]",
               {t, max<int64_t>(problem.num_points, 1), c, s, problem.num_caps}, kMaxOutputRows);
    check_size(checks, "the size of counts [T, C, K, 3]", {t, c, problem.num_cuts, 3},
               kMaxOutputRows);
    check_size(checks, "the size of outcome [S, T, P]", {s, t, preds.count}, kMaxOutputBytes);
    check_size(checks, "the size of rank_precision [T, P]", {t, preds.count, rank_curves},
               kMaxOutputBytes / sizeof(double));
  }

  auto run(const Tensor& outcome, const Tensor& rank, const Tensor& num_gt, PrCurves pr_curves) {
    const int64_t p = problem.preds.count, s = problem.num_ranges, t = problem.num_thresholds;
    const int64_t c = problem.num_classes, m = problem.num_caps;
    // The CUDA kernels find AP from the written curves.
    const bool lean = pr_curves == PrCurves::kLeftOut && !runs_on_cuda(checks_.device());
    const int64_t r = lean ? 0 : problem.num_points;
    const int64_t k = problem.num_cuts, ranked = problem.rank_curves ? p : 0;
    problem.outcome = checks_.tensor("outcome", outcome, Kind::kInteger, {"S", "T", "P"}).view;
    problem.rank = checks_.tensor("rank", rank, Kind::kInteger, {{"P", p}}).view;
    problem.num_gt = checks_.tensor("num_gt", num_gt, Kind::kInteger, {"S", "C"}).view;
    auto outputs = std::tuple{output(problem.ap, {t, c, s, m}),
                              output(problem.ar, {t, c, s, m}),
                              output(problem.pr_curve, {t, r, c, s, m}, empty_recycled),
                              output(problem.pr_scores, {t, r, c, s, m}, empty_recycled),
                              output(problem.counts, {t, c, k, 3}),
                              output(problem.precision, {t, c, k}),
                              output(problem.recall, {t, c, k}),
                              output(problem.f1, {t, c, k}),
                              output(problem.order, {p}),
                              output(problem.class_offsets, {c + 1}),
                              output(problem.rank_precision, {t, ranked}),
                              output(problem.rank_recall, {t, ranked})};
    if (lean) problem.pr_curve = problem.pr_scores = nullptr;
    metrics::LargestLabels largest;
    problem.largest_labels = &largest;
    binding::run(problem, checks_.device());
    check_label(checks_, "pred_labels", largest.pred, c);
    return outputs;
  }

  DetectionAccumulateProblem problem{};

 private:
  template <class T>
  Tensor output(T*& values, std::initializer_list<int64_t> sizes,
                decltype(&empty) make = empty) const {
    const DType dtype = std::is_same_v<T, double> ? DType::kFloat64 : DType::kInt64;
    Tensor tensor = make(sizes, dtype, checks_.device());
    values = data<T>(tensor);
    return tensor;
  }

  Checks& checks_;
  int64_t caps_[kMaxCaps];
};

auto detection_match(const Tensor& pred_boxes, const Tensor& pred_scores, const Tensor& pred_labels,
                     const Tensor& pred_images, const Tensor& gt_boxes, const Tensor& gt_labels,
                     const Tensor& gt_images, int64_t num_classes, const OptionalTensor& gt_crowd,
                     const OptionalTensor& gt_area, std::string box_format, int64_t pixel_offset,
                     Floats iou_thresholds, Floats area_ranges, std::optional<int64_t> max_det,
                     std::string matching) {
  Checks checks("detection_match");
  return MatchStep(checks, pred_boxes, pred_scores, pred_labels, pred_images, gt_boxes, gt_labels,
                   gt_images, num_classes, gt_crowd, gt_area, box_format, pixel_offset,
                   iou_thresholds, area_ranges, matching)
      .run(checks.in_range("max_det", max_det.value_or(kMaxItems), 0, INT64_MAX));
}

template <PrCurves kPrCurves>
auto detection_accumulate(const Tensor& pred_scores, const Tensor& pred_labels,
                          const Tensor& pred_images, const Tensor& outcome, const Tensor& rank,
                          const Tensor& num_gt, Integers max_dets, Floats recall_thresholds,
                          Floats score_thresholds, bool rank_curves) {
  Checks checks("detection_accumulate");
  const auto preds = check_predictions(checks, pred_scores, pred_labels, pred_images, "P");
  const Input outcomes =
      checks.tensor("outcome", outcome, Kind::kAny, {"S", "T", {"P", preds.count}});
  if (outcomes.view.dtype != DType::kUInt8) {
    checks.fail("outcome", "be uint8, as detection_match returns it",
                torch::headeronly::toString(outcome.scalar_type()));
  }
  const Input totals =
      checks.tensor("num_gt", num_gt, Kind::kInteger, {{"S", outcomes.size[0]}, "C"});
  return AccumulateStep(checks, preds, outcomes.size[0], outcomes.size[1], totals.size[1], max_dets,
                        recall_thresholds, score_thresholds, rank_curves)
      .run(outcome, rank, num_gt, kPrCurves);
}

template <PrCurves kPrCurves>
auto detection_metric_curves(const Tensor& pred_boxes, const Tensor& pred_scores,
                             const Tensor& pred_labels, const Tensor& pred_images,
                             const Tensor& gt_boxes, const Tensor& gt_labels,
                             const Tensor& gt_images, int64_t num_classes,
                             const OptionalTensor& gt_crowd, const OptionalTensor& gt_area,
                             std::string box_format, int64_t pixel_offset, Floats iou_thresholds,
                             Floats area_ranges, std::string matching, Integers max_dets,
                             Floats recall_thresholds, Floats score_thresholds, bool rank_curves) {
  Checks checks("detection_metric_curves");
  MatchStep match(checks, pred_boxes, pred_scores, pred_labels, pred_images, gt_boxes, gt_labels,
                  gt_images, num_classes, gt_crowd, gt_area, box_format, pixel_offset,
                  iou_thresholds, area_ranges, matching);
  AccumulateStep accumulate(checks, match.problem.preds, match.problem.num_ranges,
                            match.problem.num_thresholds, num_classes, max_dets, recall_thresholds,
                            score_thresholds, rank_curves);
  accumulate.problem.ranks_follow_rows = true;
  cpu::Buffer<metrics::Verdict> verdicts;
  const int64_t slots = match.problem.num_ranges * match.problem.num_thresholds;
  if (!runs_on_cuda(checks.device()) && slots + accumulate.problem.num_caps <= metrics::kMaxSlots) {
    verdicts.reserve(match.problem.preds.count);
    match.problem.verdicts = accumulate.problem.verdicts = verdicts.data();
  }
  auto matches = match.run(accumulate.problem.largest_cap);
  auto curves =
      accumulate.run(std::get<0>(matches), std::get<1>(matches), std::get<2>(matches), kPrCurves);
  return std::tuple_cat(std::move(curves), std::move(matches));
}

// NumPy's linspace(0, 1, 101), which is not k / 100.
std::string coco_recall_points() {
  std::string text = "[0.0";
  for (int k = 1; k < 100; ++k) text += ", " + number_text(k * 0.01);
  return text + ", 1.0]";
}

}  // namespace

// An empty list stands for Python's None: one unbounded range, no cap, or the exact area.
STABLE_TORCH_LIBRARY_FRAGMENT(torch_detops, m) {
  const std::string match_arguments =
      "Tensor pred_boxes, Tensor pred_scores, Tensor pred_labels, Tensor pred_images, "
      "Tensor gt_boxes, Tensor gt_labels, Tensor gt_images, SymInt num_classes, "
      "Tensor? gt_crowd=None, Tensor? gt_area=None, *, str box_format='xyxy', int pixel_offset=0, "
      "float[] iou_thresholds=[0.5, 0.55, 0.6, 0.65, 0.7, 0.75, 0.8, 0.85, 0.8999999999999999, "
      "0.95], float[] area_ranges=[0.0, 1e10, 0.0, 1024.0, 1024.0, 9216.0, 9216.0, 1e10], ";
  const std::string curve_options =
      "int[] max_dets=[1, 10, 100], float[] recall_thresholds=" + coco_recall_points() +
      ", float[] score_thresholds=[0.0], bool rank_curves=False";
  const std::string matches = "Tensor outcome, Tensor rank, Tensor num_gt";
  const std::string curves =
      "Tensor ap, Tensor ar, Tensor pr_curve, Tensor pr_scores, Tensor counts, Tensor precision, "
      "Tensor recall, Tensor f1, Tensor order, Tensor class_offsets, Tensor rank_precision, "
      "Tensor rank_recall";
  m.def(("detection_match(" + match_arguments + "int? max_det=100, str matching='coco') -> (" +
         matches + ")")
            .c_str());
  for (const std::string& schema :
       {"detection_accumulate(Tensor pred_scores, Tensor pred_labels, Tensor pred_images, " +
            matches + ", *, " + curve_options + ") -> (" + curves + ")",
        "detection_metric_curves(" + match_arguments + "str matching='coco', " + curve_options +
            ") -> (" + curves + ", " + matches + ")"}) {
    m.def(schema.c_str());
    m.def(("_lean_" + schema).c_str());
  }
}

DETOPS_REGISTER("detection_match", detection_match)
DETOPS_REGISTER("detection_accumulate", detection_accumulate<PrCurves::kWritten>)
DETOPS_REGISTER("detection_metric_curves", detection_metric_curves<PrCurves::kWritten>)
DETOPS_REGISTER_FOR(CPU, "_lean_detection_accumulate", detection_accumulate<PrCurves::kLeftOut>)
DETOPS_REGISTER_FOR(CPU, "_lean_detection_metric_curves",
                    detection_metric_curves<PrCurves::kLeftOut>)

}  // namespace detops::binding

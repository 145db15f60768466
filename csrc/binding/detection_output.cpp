#include <tuple>

#include "binding/backend.h"
#include "binding/box_source.h"
#include "core/detection_gradient_problem.h"

namespace detops::binding {
namespace {

void set_levels(const Checks& checks, const std::optional<std::vector<int64_t>>& level_sizes,
                DetectionProblem& problem) {
  problem.num_levels = 1;
  problem.level_ends[0] = problem.num_anchors;
  if (!level_sizes) return;
  problem.num_levels =
      checks.in_range("the length of level_sizes", level_sizes->size(), 1, kMaxLevels);
  int64_t total = 0;
  for (int level = 0; level < problem.num_levels; ++level) {
    total += checks.in_range("each of level_sizes", (*level_sizes)[level], 0, kMaxItems);
    problem.level_ends[level] = static_cast<int32_t>(total);
  }
  if (total != problem.num_anchors) {
    checks.fail("level_sizes", "sum to N=" + std::to_string(problem.num_anchors),
                std::to_string(total));
  }
}

int64_t check_rows(const Checks& checks, int64_t max_detections, int64_t images) {
  return checks.in_range("max_detections", max_detections, 0,
                         kMaxOutputRows / max<int64_t>(images, 1));
}

// The arguments that the op shares with its backward. Returns those of the boxes.
template <class Problem>
Input check_heads(Checks& checks, const Tensor& boxes, const Tensor& scores,
                  const DecodeArguments& decoding, const std::string& activation,
                  Problem& problem) {
  const Input score_input = checks.tensor("scores", scores, Kind::kFloating, {"B", "N", "C"});
  const Dim b("B", score_input.size[0]), n("N", score_input.size[1]), c("C", score_input.size[2]);
  const Input box_input = checks.tensor("boxes", boxes, Kind::kFloating, {b, n, 4}, {b, n, c, 4});
  problem.num_images = checks.in_range("the number of images", b.size, 0, kMaxOutputRows);
  problem.num_anchors = checks.in_range("the number of anchors", n.size, 0, kMaxItems);
  problem.num_classes = checks.in_range("the number of classes", c.size, 0, kMaxClasses);
  checks.in_range("the number of scores per image", n.size * c.size, 0, kMaxItems);
  checks.in_range("the number of scores in the batch", b.size * n.size * c.size, 0, kMaxScores);
  problem.scores = score_input.view;
  problem.source = check_box_source(checks, box_input, decoding);
  problem.activation =
      checks.choice<Activation>("activation", activation, {"none", "sigmoid", "softmax"});
  return box_input;
}

std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor> detection_output(
    const Tensor& boxes, const Tensor& scores, const std::optional<Tensor>& anchors,
    const std::optional<Tensor>& anchor_variances, const std::optional<Tensor>& image_hw,
    const std::optional<Tensor>& anchor_mask, int64_t max_detections,
    std::optional<double> score_threshold, double iou_threshold, const std::string& box_format,
    const std::string& coding, const std::vector<double>& variances,
    std::optional<double> max_log_scale, const std::optional<std::vector<double>>& clip_hw,
    const std::string& activation, std::optional<int64_t> background, bool multi_label,
    std::optional<int64_t> top_k, bool top_k_per_class,
    const std::optional<std::vector<int64_t>>& level_sizes, bool class_agnostic, double eta,
    std::optional<int64_t> max_per_class) {
  Checks checks("detection_output");
  DetectionProblem problem{};
  check_heads(
      checks, boxes, scores,
      {anchors, anchor_variances, image_hw, box_format, coding, variances, max_log_scale, clip_hw},
      activation, problem);
  const Dim b("B", problem.num_images), n("N", problem.num_anchors), c("C", problem.num_classes);
  problem.anchor_mask = checks.tensor("anchor_mask", anchor_mask, Kind::kBool, {b, n}).view;
  if (background && (*background < 0 || *background >= c.size)) {
    checks.fail("background",
                "be None or one of the " + std::to_string(c.size) + " columns of scores",
                std::to_string(*background));
  }
  problem.background = background.value_or(-1);
  problem.score_threshold = score_threshold.value_or(-kInfinity<double>);
  problem.multi_label = multi_label;
  problem.top_k = checks.in_range("top_k", top_k.value_or(kNoLimit), 0, kNoLimit);
  problem.top_k_per_class = top_k_per_class;
  set_levels(checks, level_sizes, problem);

  problem.iou_threshold = iou_threshold;
  if (!(eta > 0 && eta <= 1)) checks.fail("eta", "be in (0, 1]", number_text(eta));
  problem.eta = eta;
  problem.class_agnostic = class_agnostic;
  problem.max_per_class =
      checks.in_range("max_per_class", max_per_class.value_or(kNoLimit), 0, kNoLimit);
  const int64_t k = problem.max_detections = check_rows(checks, max_detections, b.size);

  problem.output_type =
      problem.scores.dtype == DType::kFloat64 ? DType::kFloat64 : problem.source.compute_type;
  Tensor out_boxes = empty({b.size, k, 4}, problem.output_type, checks.device());
  Tensor out_scores = empty({b.size, k}, problem.output_type, checks.device());
  Tensor labels = empty({b.size, k}, DType::kInt64, checks.device());
  Tensor anchor_indices = empty({b.size, k}, DType::kInt64, checks.device());
  Tensor counts = empty({b.size}, DType::kInt64, checks.device());
  problem.out_boxes = out_boxes.mutable_data_ptr();
  problem.out_scores = out_scores.mutable_data_ptr();
  problem.labels = data<int64_t>(labels);
  problem.anchor_indices = data<int64_t>(anchor_indices);
  problem.counts = data<int64_t>(counts);
  run(problem, checks.device());
  return {std::move(out_boxes), std::move(out_scores), std::move(labels), std::move(anchor_indices),
          std::move(counts)};
}

// Private: the general gradients are composed of torch's own ops. An output without a gradient
// gives its input a gradient of no images.
std::tuple<Tensor, Tensor> backward(
    const std::optional<Tensor>& out_boxes_grad, const std::optional<Tensor>& out_scores_grad,
    const Tensor& boxes, const Tensor& scores, const std::optional<Tensor>& anchors,
    const std::optional<Tensor>& anchor_variances, const std::optional<Tensor>& image_hw,
    const Tensor& out_scores, const Tensor& labels, const Tensor& anchor_indices,
    const std::string& box_format, const std::string& coding, const std::vector<double>& variances,
    std::optional<double> max_log_scale, const std::optional<std::vector<double>>& clip_hw,
    const std::string& activation) {
  Checks checks("detection_output");
  DetectionGradientProblem problem{};
  const Input box_input = check_heads(
      checks, boxes, scores,
      {anchors, anchor_variances, image_hw, box_format, coding, variances, max_log_scale, clip_hw},
      activation, problem);
  problem.boxes_per_class = box_input.rank == 4;
  const Dim b("B", problem.num_images);
  const Input rows = checks.tensor("out_scores", out_scores, Kind::kFloating, {b, "K"});
  const Dim k("K", problem.max_detections = check_rows(checks, rows.size[1], b.size));
  problem.out_scores = rows.view;
  problem.labels = checks.tensor("labels", labels, Kind::kInteger, {b, k}).view;
  problem.anchor_indices =
      checks.tensor("anchor_indices", anchor_indices, Kind::kInteger, {b, k}).view;
  problem.out_boxes_grad =
      checks.tensor("boxes_grad", out_boxes_grad, Kind::kFloating, {b, k, 4}).view;
  problem.out_scores_grad =
      checks.tensor("scores_grad", out_scores_grad, Kind::kFloating, {b, k}).view;

  const int64_t n = problem.num_anchors, c = problem.num_classes;
  const int64_t images = out_boxes_grad ? b.size : 0;
  const DType box_type = box_input.view.dtype, score_type = problem.scores.dtype;
  Tensor boxes_grad = problem.boxes_per_class
                          ? empty_recycled({images, n, c, 4}, box_type, checks.device())
                          : empty_recycled({images, n, 4}, box_type, checks.device());
  Tensor scores_grad =
      empty_recycled({out_scores_grad ? b.size : 0, n, c}, score_type, checks.device());
  problem.boxes_grad = boxes_grad.mutable_data_ptr();
  problem.scores_grad = scores_grad.mutable_data_ptr();
  problem.boxes_grad_bytes = boxes_grad.numel() * element_bytes(box_type);
  problem.scores_grad_bytes = scores_grad.numel() * element_bytes(score_type);
  run(problem, checks.device());
  return {std::move(boxes_grad), std::move(scores_grad)};
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(torch_detops, m) {
  m.def(
      "detection_output(Tensor boxes, Tensor scores, Tensor? anchors=None, "
      "Tensor? anchor_variances=None, Tensor? image_hw=None, Tensor? anchor_mask=None, *, "
      "SymInt max_detections, float? score_threshold=None, float iou_threshold=0.5, "
      "str box_format='xyxy', str coding='center_size', float[] variances=[0.1, 0.1, 0.2, 0.2], "
      "float? max_log_scale=None, float[]? clip_hw=None, str activation='none', "
      "SymInt? background=None, bool multi_label=True, SymInt? top_k=None, bool "
      "top_k_per_class=True, "
      "SymInt[]? level_sizes=None, bool class_agnostic=False, float eta=1.0, "
      "SymInt? max_per_class=None) "
      "-> (Tensor boxes, Tensor scores, Tensor labels, Tensor anchor_indices, Tensor counts)");
  m.def(
      "_detection_output_backward(Tensor? boxes_grad, Tensor? scores_grad, Tensor boxes, "
      "Tensor scores, Tensor? anchors, Tensor? anchor_variances, Tensor? image_hw, "
      "Tensor out_scores, Tensor labels, Tensor anchor_indices, str box_format, str coding, "
      "float[] variances, float? max_log_scale, float[]? clip_hw, str activation) "
      "-> (Tensor, Tensor)");
}

DETOPS_REGISTER("detection_output", detection_output)
DETOPS_REGISTER("_detection_output_backward", backward)

}  // namespace detops::binding

#include "binding/backend.h"
#include "binding/box_source.h"

namespace detops::binding {
namespace {

// Serves both directions: the two ops take the same shapes and options. Given the `grad` of the
// result, it returns that of `tensor`.
Tensor convert(bool inverse, const Tensor& tensor, const DecodeArguments& arguments,
               const Tensor* grad = nullptr) {
  Checks checks(inverse ? "encode_boxes" : "decode_boxes");
  const char* name = inverse ? "boxes" : "offsets";
  const Input input = tensor.dim() >= 4 && !grad
                          ? checks.tensor(name, tensor, Kind::kFloating, {"B", "N", "C", 4})
                          : checks.tensor(name, tensor, Kind::kFloating, {"N", 4}, {"B", "N", 4});
  DecodeProblem problem{};
  problem.source = check_box_source(checks, input, arguments);
  problem.source.inverse = inverse;
  const int64_t b = problem.num_images = input.rank > 2 ? input.size[0] : 1;
  const int64_t n = problem.num_anchors = input.size[input.rank > 2];
  const int64_t c = problem.boxes_per_anchor = input.rank == 4 ? input.size[2] : 1;
  checks.in_range("the number of boxes per image", saturating_product(n, c), 0, kMaxItems);
  checks.in_range("the number of boxes", saturating_product(b, n * c), 0, kMaxItems);

  const DType dtype = problem.source.compute_type;
  Tensor boxes = input.rank == 2   ? empty({n, 4}, dtype, checks.device())
                 : input.rank == 3 ? empty({b, n, 4}, dtype, checks.device())
                                   : empty({b, n, c, 4}, dtype, checks.device());
  problem.boxes = boxes.mutable_data_ptr();
  if (grad) {
    const Input rows = input.rank == 2
                           ? checks.tensor("grad", *grad, Kind::kFloating, {{"N", n}, 4})
                           : checks.tensor("grad", *grad, Kind::kFloating, {{"B", b}, {"N", n}, 4});
    run(CodingGradientProblem{problem, rows.broadcast_to(3)}, checks.device());
  } else {
    run(problem, checks.device());
  }
  return boxes;
}

Tensor decode_boxes(const Tensor& offsets, const Tensor& anchors,
                    const std::optional<Tensor>& anchor_variances,
                    const std::optional<Tensor>& image_hw, const std::string& box_format,
                    const std::string& coding, const std::vector<double>& variances,
                    std::optional<double> max_log_scale,
                    const std::optional<std::vector<double>>& clip_hw) {
  return convert(
      false, offsets,
      {anchors, anchor_variances, image_hw, box_format, coding, variances, max_log_scale, clip_hw});
}

Tensor encode_boxes(const Tensor& boxes, const Tensor& anchors,
                    const std::optional<Tensor>& anchor_variances, const std::string& box_format,
                    const std::string& coding, const std::vector<double>& variances) {
  return convert(true, boxes,
                 {anchors, anchor_variances, {}, box_format, coding, variances, {}, {}});
}

// Private: the general gradients are composed of torch's own ops.
Tensor coding_backward(const Tensor& grad, const Tensor& input, const Tensor& anchors,
                       const std::optional<Tensor>& anchor_variances,
                       const std::optional<Tensor>& image_hw, bool inverse,
                       const std::string& box_format, const std::string& coding,
                       const std::vector<double>& variances, std::optional<double> max_log_scale,
                       const std::optional<std::vector<double>>& clip_hw) {
  return convert(
      inverse, input,
      {anchors, anchor_variances, image_hw, box_format, coding, variances, max_log_scale, clip_hw},
      &grad);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(torch_detops, m) {
  m.def(
      "decode_boxes(Tensor offsets, Tensor anchors, Tensor? anchor_variances=None, "
      "Tensor? image_hw=None, *, str box_format='xyxy', str coding='center_size', "
      "float[] variances=[0.1, 0.1, 0.2, 0.2], float? max_log_scale=None, float[]? clip_hw=None) "
      "-> Tensor");
  m.def(
      "encode_boxes(Tensor boxes, Tensor anchors, Tensor? anchor_variances=None, *, "
      "str box_format='xyxy', str coding='center_size', float[] variances=[0.1, 0.1, 0.2, 0.2]) "
      "-> Tensor");
  m.def(
      "_coding_backward(Tensor grad, Tensor input, Tensor anchors, Tensor? anchor_variances, "
      "Tensor? image_hw, bool inverse, str box_format, str coding, float[] variances, "
      "float? max_log_scale, float[]? clip_hw) -> Tensor");
}

DETOPS_REGISTER("decode_boxes", decode_boxes)
DETOPS_REGISTER("encode_boxes", encode_boxes)
DETOPS_REGISTER("_coding_backward", coding_backward)

}  // namespace detops::binding

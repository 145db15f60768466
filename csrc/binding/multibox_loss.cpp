// Private: in a stored program, multibox_loss is composed of torch's own ops.
#include <tuple>

#include "binding/backend.h"
#include "core/multibox_loss_problem.h"

namespace detops::binding {
namespace {

class Loss {
 public:
  Loss(const Tensor& loc_preds, const Tensor& cls_logits, const Tensor& cls_target,
       const Tensor& loc_target, const Tensor& matched_gt, const Tensor& num_pos) {
    const Input matches = checks.tensor("matched_gt", matched_gt, Kind::kInteger, {"B", "A"});
    const Dim b("B", matches.size[0]), a("A", matches.size[1]);
    const Input logits = checks.tensor("cls_logits", cls_logits, Kind::kFloating, {b, a, "C"});
    problem.num_images = checks.in_range("the number of images", b.size, 0, kMaxOutputRows);
    problem.num_anchors = checks.in_range("the number of anchors", a.size, 0,
                                          kMaxOutputRows / max<int64_t>(b.size, 1));
    problem.num_classes = checks.in_range("the number of classes", logits.size[2], 0, kMaxClasses);
    checks.in_range("the number of logits", b.size * a.size * logits.size[2], 0, kMaxScores);
    problem.matched_gt = matches.view;
    problem.cls_logits = logits.view;
    problem.loc_preds = checks.tensor("loc_preds", loc_preds, Kind::kFloating, {b, a, 4}).view;
    problem.loc_target = checks.tensor("loc_target", loc_target, Kind::kFloating, {b, a, 4}).view;
    problem.cls_target = checks.tensor("cls_target", cls_target, Kind::kInteger, {b, a}).view;
    problem.num_pos = checks.tensor("num_pos", num_pos, Kind::kNumber, {b}).view;
  }

  void solve() {
    BadLabel bad;
    problem.bad_label = &bad;
    run(problem, checks.device());
    if (bad.found) {
      checks.fail("cls_target",
                  "be one of the " + std::to_string(problem.num_classes) +
                      " columns of cls_logits, for the background too",
                  std::to_string(bad.label));
    }
  }

  Checks checks{"multibox_loss"};
  MultiboxLossProblem problem{};
};

std::tuple<Tensor, Tensor, Tensor> forward(const Tensor& loc_preds, const Tensor& cls_logits,
                                           const Tensor& cls_target, const Tensor& loc_target,
                                           const Tensor& matched_gt, const Tensor& num_pos) {
  Loss loss(loc_preds, cls_logits, cls_target, loc_target, matched_gt, num_pos);
  MultiboxLossProblem& problem = loss.problem;
  const Device device = loss.checks.device();
  Tensor softmax_terms =
      empty({problem.num_images, 2, problem.num_anchors}, problem.cls_loss_type(), device);
  Tensor loc_loss = empty({}, problem.loc_loss_type(), device);
  Tensor cls_loss = empty({}, problem.cls_loss_type(), device);
  problem.softmax_terms = softmax_terms.mutable_data_ptr();
  problem.loc_loss = loc_loss.mutable_data_ptr();
  problem.cls_loss = cls_loss.mutable_data_ptr();
  loss.solve();
  return {std::move(loc_loss), std::move(cls_loss), std::move(softmax_terms)};
}

// A loss without a gradient gives its predictions a gradient of no images.
std::tuple<Tensor, Tensor> backward(const Tensor& loc_preds, const Tensor& cls_logits,
                                    const Tensor& cls_target, const Tensor& loc_target,
                                    const Tensor& matched_gt, const Tensor& num_pos,
                                    const Tensor& softmax_terms,
                                    const std::optional<Tensor>& loc_grad,
                                    const std::optional<Tensor>& cls_grad) {
  Loss loss(loc_preds, cls_logits, cls_target, loc_target, matched_gt, num_pos);
  MultiboxLossProblem& problem = loss.problem;
  const View terms = loss.checks
                         .tensor("softmax_terms", softmax_terms, Kind::kFloating,
                                 {{"B", problem.num_images}, 2, {"A", problem.num_anchors}})
                         .view;
  if (terms.dtype != problem.cls_loss_type() || !softmax_terms.is_contiguous()) {
    loss.checks.fail("softmax_terms", "be as _multibox_loss_forward returned it",
                     "another dtype or layout");
  }
  problem.softmax_terms = const_cast<void*>(terms.data);
  problem.loc_grad = loss.checks.tensor("loc_grad", loc_grad, Kind::kFloating, {}).view;
  problem.cls_grad = loss.checks.tensor("cls_grad", cls_grad, Kind::kFloating, {}).view;
  const int64_t b = problem.num_images, a = problem.num_anchors;
  const Device device = loss.checks.device();
  Tensor cls_logits_grad =
      empty_recycled({cls_grad ? b : 0, a, problem.num_classes}, problem.cls_logits.dtype, device);
  Tensor loc_preds_grad = empty_recycled({loc_grad ? b : 0, a, 4}, problem.loc_preds.dtype, device);
  problem.loc_preds_grad = loc_preds_grad.mutable_data_ptr();
  problem.cls_logits_grad = cls_logits_grad.mutable_data_ptr();
  if (problem.is_backward()) loss.solve();
  return {std::move(loc_preds_grad), std::move(cls_logits_grad)};
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(torch_detops, m) {
  const std::string inputs =
      "Tensor loc_preds, Tensor cls_logits, Tensor cls_target, Tensor loc_target, "
      "Tensor matched_gt, Tensor num_pos";
  m.def(("_multibox_loss_forward(" + inputs + ") -> (Tensor, Tensor, Tensor)").c_str());
  m.def(("_multibox_loss_backward(" + inputs +
         ", Tensor softmax_terms, Tensor? loc_grad, Tensor? cls_grad) -> (Tensor, Tensor)")
            .c_str());
}

DETOPS_REGISTER("_multibox_loss_forward", forward)
DETOPS_REGISTER("_multibox_loss_backward", backward)

}  // namespace detops::binding

"""SSD's loss on the results of multibox_target."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ._autograd import differentiable, fake_gradients
from ._calls import Tensors
from ._dtypes import compute_dtype
from ._extension import has_kernels_for, ops, register
from ._transforms import is_transformed
from .targets import IGNORED, Targets

_fused_backward = ops._multibox_loss_backward.default
_NO_CLASS = -(2**31)


def multibox_loss(loc_preds: Tensor, cls_logits: Tensor, targets: Targets) -> tuple[Tensor, Tensor]:
    """SSD's loss: smooth L1 over the positives, and cross-entropy over all but ignored anchors.

    Each sum is divided by the batch's number of positives, or by 1 if there are none. Which anchors
    count is read from `matched_gt`, so any `ignore_label` will do. Nothing waits for the device.

    Args:
        loc_preds: [B, A, 4] offsets.
        cls_logits: [B, A, C], with a column for each label and one for the background.
        targets: From `multibox_target`.

    Returns:
        (loc_loss, cls_loss): float32 scalars, or float64 for a float64 input.

    >>> from torch_detops import multibox_target
    >>> anchors = torch.tensor([[0.0, 0, 10, 10], [20, 20, 30, 30]])
    >>> gt_boxes, gt_labels = torch.tensor([[[21.0, 20, 31, 30]]]), torch.tensor([[1]])
    >>> targets = multibox_target(anchors, gt_boxes, gt_labels)
    >>> multibox_loss(torch.zeros(1, 2, 4), torch.zeros(1, 2, 2), targets)
    (tensor(0.5000), tensor(1.3863))
    """
    _, loc_target, matched_gt, _ = targets
    for name, tensor, columns in ("loc_preds", loc_preds, "4"), ("cls_logits", cls_logits, "C"):
        if not isinstance(tensor, Tensor):
            raise ValueError(f"multibox_loss: {name} must be a tensor, got {tensor!r:.60}")
        if tensor.shape[:-1] != matched_gt.shape or (columns == "4" and tensor.shape[-1] != 4):
            batch, count = matched_gt.shape
            raise ValueError(
                f"multibox_loss: {name} must have shape [B={batch}, A={count}, {columns}], "
                f"got {list(tensor.shape)}"
            )
        if not tensor.is_floating_point():
            raise ValueError(f"multibox_loss: {name} must be floating, got {tensor.dtype}")

    # The kernel would tie a stored program to a private op.
    stored = torch.compiler.is_exporting() or torch.jit.is_tracing()
    fused = has_kernels_for(cls_logits) and not (
        loc_target.requires_grad or is_transformed() or stored
    )
    inputs = loc_preds, cls_logits, *targets
    return _fused_loss(inputs, ())[:2] if fused else _composed_loss(*inputs)


def _composed_loss(
    loc_preds: Tensor,
    cls_logits: Tensor,
    cls_target: Tensor,
    loc_target: Tensor,
    matched_gt: Tensor,
    num_pos: Tensor,
) -> tuple[Tensor, Tensor]:
    # Selecting, unlike multiplying by a mask, keeps a NaN at another anchor out of the gradient.
    errors = (loc_preds - loc_target).where(matched_gt.unsqueeze(-1) >= 0, 0)
    loc_loss = functional.smooth_l1_loss(
        errors, errors.new_zeros(()).expand_as(errors), reduction="sum"
    )
    ignored = matched_gt == IGNORED
    logits = cls_logits.masked_fill(ignored.unsqueeze(-1), 0).to(compute_dtype(cls_logits))
    cls_loss = functional.cross_entropy(
        logits.flatten(0, 1),
        cls_target.long().masked_fill(ignored, _NO_CLASS).flatten(),
        ignore_index=_NO_CLASS,
        reduction="none",  # on CUDA, "sum" leaves all the adding to one block
    ).sum()
    positives = num_pos.sum().clamp(min=1)
    return loc_loss / positives, cls_loss / positives


@register("_multibox_loss_forward", differentiable=True)
def _fake_loss(
    loc_preds: Tensor, cls_logits: Tensor, cls_target: Tensor, loc_target: Tensor, *others: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    (batch, count, _), dtype = cls_logits.shape, compute_dtype(cls_logits)
    return (
        loc_preds.new_empty((), dtype=compute_dtype(loc_preds, loc_target)),
        cls_logits.new_empty((), dtype=dtype),
        cls_logits.new_empty((batch, 2, count), dtype=dtype),
    )


@register("_multibox_loss_backward")
def _fake_backward(*args: Any) -> tuple[Tensor, ...]:
    return fake_gradients(args[:2], args[-2:])


def _save(ctx: Any, inputs: Any, outputs: tuple[Tensor, Tensor, Tensor]) -> Tensors:
    # A hook that rounds the logits would leave them at odds with their softmax's terms.
    hooked = torch._C._autograd._top_saved_tensors_default_hooks(False) is not None
    ctx.mark_non_differentiable(outputs[2])
    ctx.set_materialize_grads(False)
    return *inputs, None if hooked else outputs[2]


def _backward(ctx: Any, loc_grad: Tensor | None, cls_grad: Tensor | None, _: None) -> Tensors:
    *inputs, softmax_terms = ctx.saved_tensors
    needs = ctx.needs_input_grad
    grads = loc_grad if needs[0] else None, cls_grad if needs[1] else None
    if torch.is_grad_enabled():  # the gradients will be differentiated in turn
        preds = [tensor.view_as(tensor) for tensor in inputs[:2]]  # one may derive from the other
        return [
            grad if grad is None else torch.autograd.grad(loss, pred, grad, create_graph=True)[0]
            for loss, pred, grad in zip(
                _composed_loss(*preds, *inputs[2:]), preds, grads, strict=True
            )
        ]
    if softmax_terms is None:
        softmax_terms = _fused_loss(inputs, ())[2]
    if is_transformed():  # the kernel would drop the tangents of `grads`
        units = _fused_backward(*inputs, softmax_terms, *[softmax_terms.new_ones(())] * 2)
        return [
            grad if grad is None else unit * grad for unit, grad in zip(units, grads, strict=True)
        ]
    results = _fused_backward(*inputs, softmax_terms, *grads)
    return None if grads[0] is None else results[0], None if grads[1] is None else results[1]


_fused_loss = differentiable(ops._multibox_loss_forward.default, {}, _save, _backward)

"""The derivatives of detection_output, with the selection held fixed.

The usual backward pass goes to a kernel. The rest is in torch ops, which compile and differentiate.
"""

from typing import Any

import torch
from torch import Tensor

from ._autograd import fake_gradients
from ._calls import Tensors
from ._coding_gradients import DECODING_OPTIONS, coded_tangent, decode_gradients, kernel_suffices
from ._extension import ops, register


def save(ctx: Any, inputs: Tensors, output: tuple[Tensor, ...]) -> Tensors:
    ctx.set_materialize_grads(False)
    return *inputs[:5], *output[1:4]


def _by_kernel(ctx: Any, saved: Tensors, grads: Tensors) -> Tensors:
    values = map(ctx.options.get, (*DECODING_OPTIONS, "activation"))
    results = ops._detection_output_backward.default(*grads, *saved, *values)
    return [None if grad is None else result for grad, result in zip(grads, results, strict=True)]


@register("_detection_output_backward")
def _fake_backward(*args: Any) -> tuple[Tensor, ...]:
    return fake_gradients(args[2:4], args[:2])


class _Selection:
    """Moves values between per-anchor inputs and the [B, K] rows of the output."""

    def __init__(self, labels: Tensor, anchors: Tensor) -> None:
        self.valid = labels >= 0
        images = torch.arange(labels.shape[0], device=labels.device)[:, None].expand_as(labels)
        self.index = images, anchors.clamp(min=0), labels.clamp(min=0)

    def _box_index(self, boxes: Tensor) -> tuple[Tensor, ...]:
        return self.index[1:2] if boxes.dim() == 2 else self.index[: boxes.dim() - 1]

    def gather_boxes(self, tensors: Tensors) -> list[Any]:
        # Padding points at anchor 0, whose values may be NaN.
        return [
            boxes
            if boxes is None
            else boxes[self._box_index(boxes)].where(self.valid[..., None], 0)
            for boxes in tensors
        ]

    def scatter_boxes(self, rows: Tensor, like: Tensor) -> Tensor:
        rows = rows.where(self.valid[..., None], 0)
        return rows.new_zeros(like.shape).index_put_(self._box_index(like), rows, accumulate=True)


def _box_gradients(
    ctx: Any, saved: Any, grad: Tensor, selection: _Selection
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    boxes, _, anchors, variances, image_hw = saved[:5]
    inputs = boxes, anchors, None if anchors is None else variances
    rows = selection.gather_boxes(inputs)
    for_anchors = any(ctx.needs_input_grad[2:4])
    row_grads = decode_gradients(
        grad, rows[0], rows[1], rows[2], image_hw, ctx.options, for_anchors
    )
    boxes_grad, anchors_grad, variances_grad = (
        selection.scatter_boxes(row_grad, tensor)
        if row_grad is not None and tensor is not None and ctx.needs_input_grad[i]
        else None
        for row_grad, tensor, i in zip(row_grads, inputs, (0, 2, 3), strict=True)
    )
    return boxes_grad, anchors_grad, variances_grad


def _times_own_slope(values: Tensor, scores: Tensor, activation: str) -> Tensor:
    """That of each score by its logit, apart from the share that a softmax takes from them all."""
    if activation == "none":
        return values
    return values * (scores * (1 - scores) if activation == "sigmoid" else scores)


def _score_gradient(ctx: Any, saved: Any, grad: Tensor, selection: _Selection) -> Tensor:
    logits, scores = saved[1], saved[5]
    activation = ctx.options["activation"]
    grad = _times_own_slope(grad, scores, activation).where(selection.valid, 0)
    result = grad.new_zeros(logits.shape).index_put_(selection.index, grad, accumulate=True)
    if activation != "softmax":
        return result

    # Every logit of a chosen anchor has a share in its softmax. Visit each such anchor once.
    images, anchors, _ = selection.index
    zeros = grad.new_zeros(logits.shape[:2])
    weights = zeros.index_put((images, anchors), grad, accumulate=True)
    uses = zeros.index_put((images, anchors), selection.valid.to(grad.dtype), accumulate=True)
    uses, anchors = uses.topk(torch.sym_min(grad.shape[1], logits.shape[1]), sorted=False)
    index = images[:, :1], anchors
    probabilities = logits[index].to(grad.dtype).where(uses[..., None] > 0, 0).softmax(-1)
    return result.index_put_(index, -weights[index][..., None] * probabilities, accumulate=True)


def backward(
    ctx: Any, boxes_grad: Tensor | None, scores_grad: Tensor | None, *unused: None
) -> Tensors:
    saved, needs = ctx.saved_tensors, ctx.needs_input_grad  # a checkpoint unpacks only once
    given = [grad for grad in (boxes_grad, scores_grad) if grad is not None]
    if given and all(kernel_suffices(grad, any(needs[2:4])) for grad in given):
        wanted = boxes_grad if needs[0] else None, scores_grad if needs[1] else None
        return _by_kernel(ctx, saved, wanted)
    *inputs, _, _, labels, anchor_indices = saved
    grads: list[Tensor | None] = [None] * 4
    if 0 in inputs[1].shape:  # nothing to index
        grads = [tensor if tensor is None else torch.zeros_like(tensor) for tensor in inputs]
    else:
        selection = _Selection(labels, anchor_indices)
        if boxes_grad is not None:
            grads[0], grads[2], grads[3] = _box_gradients(ctx, saved, boxes_grad, selection)
        if scores_grad is not None and needs[1]:
            grads[1] = _score_gradient(ctx, saved, scores_grad, selection)
    return grads


def push_forward(ctx: Any, *tangents: Tensor | None) -> Tensors:
    boxes, logits, anchors, variances, image_hw, scores, labels, anchor_indices = ctx.saved_tensors
    boxes_tangent, scores_tangent = scores.new_zeros((*scores.shape, 4)), torch.zeros_like(scores)
    if 0 in logits.shape:  # nothing to index
        return boxes_tangent, scores_tangent, None, None, None
    selection, activation = _Selection(labels, anchor_indices), ctx.options["activation"]
    rows = selection.gather_boxes((boxes, anchors, None if anchors is None else variances))
    row_tangents = selection.gather_boxes((tangents[0], *tangents[2:4]))
    moves = coded_tangent(decode_gradients, (*rows, image_hw), row_tangents, ctx.options)
    boxes_tangent = boxes_tangent + moves.where(selection.valid[..., None], 0)

    if (logits_tangent := tangents[1]) is not None:
        change, chosen = logits_tangent[selection.index].to(scores.dtype), selection.index[:2]
        if activation == "softmax":
            others = logits[chosen].to(scores.dtype).where(selection.valid[..., None], 0)
            change = change - (others.softmax(-1) * logits_tangent[chosen]).sum(-1)
        scores_tangent = _times_own_slope(change, scores, activation).where(selection.valid, 0)
    return boxes_tangent, scores_tangent, None, None, None

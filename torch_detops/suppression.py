"""Non-maximum suppression."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import has_torch_function_variadic

from ._extension import dispatch, ops, raise_if_bad_input, register, with_value_errors

_nms = with_value_errors(ops.nms.default)
_NMS_HANDLE = ops.nms.default._handle
_nms_padded = with_value_errors(ops.nms_padded.default)


def nms(
    boxes: Tensor,
    scores: Tensor,
    iou_threshold: float,
    *,
    labels: Tensor | None = None,
    score_threshold: float | None = None,
    max_output: int | None = None,
) -> Tensor:
    """Greedy non-maximum suppression, with the indices of `torchvision.ops.nms` on the CPU.

    Boxes are ranked by score: NaN first, ties by lower index. A box is dropped when its IoU with a
    better kept box is strictly above `iou_threshold`. Flat, flipped and NaN boxes overlap nothing.
    The length of the result depends on the values; `nms_padded` has fixed shapes.

    Args:
        boxes: [N, 4] as (x1, y1, x2, y2). Half types are widened to float32.
        scores: [N].
        labels: [N]. Only boxes with equal labels suppress each other.
        score_threshold: Keeps only `score >= score_threshold`, which no NaN is.
        max_output: Returns only the first this many indices.

    Returns:
        int64 [K], indices into `boxes`, best first.

    >>> boxes = torch.tensor([[0.0, 0, 10, 10], [1, 1, 11, 11], [20, 20, 30, 30]])
    >>> nms(boxes, torch.tensor([0.8, 0.9, 0.7]), 0.5)
    tensor([1, 2])
    """
    # Each argument slows a small call, and keywords do by a fifth.
    if (
        score_threshold is None
        and max_output is None
        and not is_dynamo_compiling()
        and not has_torch_function_variadic(boxes, scores, iou_threshold, labels)
    ):
        try:  # a wrapper would be a twentieth of a small call
            if labels is None:
                return dispatch(_NMS_HANDLE, boxes, scores, iou_threshold)
            return dispatch(_NMS_HANDLE, boxes, scores, iou_threshold, labels)
        except RuntimeError as error:
            raise_if_bad_input(error)
            raise
    return _nms(
        boxes, scores, iou_threshold, labels, score_threshold=score_threshold, max_output=max_output
    )


def batched_nms(boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float) -> Tensor:
    """`nms` within each value of `idxs` [N], under torchvision's name and signature.

    Coordinates are never shifted, so the result is that of one `nms` per value, merged by rank.

    >>> boxes = torch.tensor([[0.0, 0, 10, 10]]).expand(3, 4)
    >>> batched_nms(boxes, torch.tensor([0.9, 0.8, 0.7]), torch.tensor([4, 4, 1]), 0.5)
    tensor([0, 2])
    """
    return _nms(boxes, scores, iou_threshold, idxs)


def nms_padded(
    boxes: Tensor,
    scores: Tensor,
    iou_threshold: float,
    *,
    max_output: int,
    labels: Tensor | None = None,
    score_threshold: float | None = None,
) -> tuple[Tensor, Tensor]:
    """`nms` on each image of a batch, with shapes that do not depend on the values.

    Args:
        boxes: [B, N, 4] as (x1, y1, x2, y2).
        scores: [B, N].
        labels: [B, N] integers. A negative label marks padding, which is never kept.

    Returns:
        int64 indices [B, max_output], best first and padded with -1, and int64 counts [B].

    >>> boxes = torch.tensor([[[0.0, 0, 10, 10], [1, 1, 11, 11], [20, 20, 30, 30]]])
    >>> nms_padded(boxes, torch.tensor([[0.8, 0.9, 0.7]]), 0.5, max_output=4)
    (tensor([[ 1,  2, -1, -1]]), tensor([2]))
    """
    return _nms_padded(
        boxes, scores, iou_threshold, labels, max_output=max_output, score_threshold=score_threshold
    )


@register("nms")
def _fake_nms(boxes: Tensor, *args: Any, **options: Any) -> Tensor:
    return boxes.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.int64)


@register("nms_padded")
def _fake_nms_padded(
    boxes: Tensor, *args: Any, max_output: int, **options: Any
) -> tuple[Tensor, Tensor]:
    batch = boxes.shape[0]
    return (
        boxes.new_empty(batch, max_output, dtype=torch.int64),
        boxes.new_empty(batch, dtype=torch.int64),
    )


@torch.library.register_vmap("torch_detops::nms_padded")
def _vmap_nms_padded(
    info: Any, in_dims: tuple[int | None, ...], *args: Any, **options: Any
) -> tuple[tuple[Tensor, Tensor], tuple[int, int]]:
    mapped = [
        (arg.expand(info.batch_size, *arg.shape) if dim is None else arg.movedim(dim, 0))
        if isinstance(arg, Tensor)
        else arg
        for arg, dim in zip(args, in_dims, strict=True)
    ]
    merged = [arg.flatten(0, 1) if isinstance(arg, Tensor) else arg for arg in mapped]
    indices, counts = _nms_padded(*merged, **options)
    images = mapped[0].shape[:2]
    return (indices.unflatten(0, images), counts.unflatten(0, images)), (0, 0)

"""Boxes as offsets from anchors."""

from collections.abc import Sequence
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

from ._autograd import differentiable
from ._calls import is_plain
from ._coding_gradients import backward, decode_gradients, encode_gradients, push_forward
from ._dtypes import compute_dtype
from ._extension import ops, register

BoxFormat = Literal["xyxy", "cxcywh"]
Coding = Literal["center_size", "corner", "corner_size"]
DEFAULT_VARIANCES = (0.1, 0.1, 0.2, 0.2)


def split_variances(variances: Sequence[float] | Tensor) -> tuple[Tensor | None, Sequence[float]]:
    """The two arguments that the ops have for the one of the Python functions."""
    return (variances, DEFAULT_VARIANCES) if isinstance(variances, Tensor) else (None, variances)


def split_clip_hw(
    clip_hw: Sequence[float] | Tensor | None, like: Tensor
) -> tuple[Tensor | None, Sequence[float] | None]:
    """Likewise. A list of floats cannot be symbolic, so traced sizes travel as a tensor."""
    if clip_hw is None or isinstance(clip_hw, Tensor):
        return clip_hw, None
    if torch.compiler.is_compiling() and is_plain(clip_hw) and len(clip_hw) == 2:
        return torch.stack([like.new_full((), side, dtype=torch.float64) for side in clip_hw]), None
    return None, clip_hw


def decode_boxes(
    offsets: Tensor,
    anchors: Tensor,
    *,
    box_format: BoxFormat = "xyxy",
    coding: Coding = "center_size",
    variances: Sequence[float] | Tensor = DEFAULT_VARIANCES,
    max_log_scale: float | None = None,
    clip_hw: Sequence[float] | Tensor | None = None,
) -> Tensor:
    """Every box that `detection_output` could return, with the same bits. Differentiable.

    Args:
        offsets: [N, 4], [B, N, 4], or per class [B, N, C, 4].
        anchors: [N, 4] or [B, N, 4], in `box_format`.
        coding: With d = offsets * variances, "center_size" moves the centre by d[:2] anchor sizes
            and scales the size by exp(d[2:]). "corner" adds d to the corners, and "corner_size"
            adds d anchor sizes.
        variances: Four numbers, or a tensor [N, 4] or [B, N, 4].
        max_log_scale: Caps d[2:] under "center_size".
        clip_hw: The (height, width) to clip to, or a tensor [B, 2] of them.

    Returns:
        Corners (x1, y1, x2, y2) shaped like `offsets`: float32, or float64 if an input is.

    >>> decode_boxes(torch.tensor([[5.0, 0, 0, 0]]), torch.tensor([[0.0, 0, 10, 10]]))
    tensor([[ 5.,  0., 15., 10.]])
    """
    anchor_variances, variances = split_variances(variances)
    image_hw, clip_hw = split_clip_hw(clip_hw, offsets)
    options = box_format, coding, variances, max_log_scale, clip_hw
    return _decode_boxes((offsets, anchors, anchor_variances, image_hw), options)


def encode_boxes(
    boxes: Tensor,
    anchors: Tensor,
    *,
    box_format: BoxFormat = "xyxy",
    coding: Coding = "center_size",
    variances: Sequence[float] | Tensor = DEFAULT_VARIANCES,
) -> Tensor:
    """The offsets that `decode_boxes`, given the same options, turns back into `boxes`.

    For float32 they have the bits of `multibox_target`'s `loc_target`. Differentiable. Under
    "center_size" a flat box gives -inf, and a flipped one NaN.

    Args:
        boxes: [N, 4], [B, N, 4], or per class [B, N, C, 4], always as (x1, y1, x2, y2).
        anchors: [N, 4] or [B, N, 4], in `box_format`.

    Returns:
        Offsets shaped like `boxes`: float32, or float64 if an input is.

    >>> encode_boxes(torch.tensor([[5.0, 0, 15, 10]]), torch.tensor([[0.0, 0, 10, 10]]))
    tensor([[5., 0., 0., 0.]])
    """
    anchor_variances, variances = split_variances(variances)
    return _encode_boxes((boxes, anchors, anchor_variances), (box_format, coding, variances))


@register("decode_boxes", differentiable=True)
@register("encode_boxes", differentiable=True)
def _fake_coded_boxes(
    offsets: Tensor,
    anchors: Tensor,
    anchor_variances: Tensor | None = None,
    *args: Any,
    **options: Any,
) -> Tensor:
    return offsets.new_empty(offsets.shape, dtype=compute_dtype(offsets, anchors, anchor_variances))


_DEFAULTS = decode_boxes.__kwdefaults__ or {}
_decode_boxes = differentiable(
    ops.decode_boxes.default,
    _DEFAULTS,
    lambda ctx, inputs, boxes: inputs,
    partial(backward, decode_gradients),
    partial(push_forward, decode_gradients),
)
_encode_boxes = differentiable(
    ops.encode_boxes.default,
    _DEFAULTS,
    lambda ctx, inputs, offsets: (offsets, *inputs),
    partial(backward, encode_gradients),
    partial(push_forward, encode_gradients),
)

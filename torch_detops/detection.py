"""A detector's raw outputs to final detections, in one op."""

import enum
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from . import _detection_gradients
from ._autograd import differentiable
from ._dtypes import compute_dtype
from ._extension import ops, register
from .coding import DEFAULT_VARIANCES, BoxFormat, Coding, split_clip_hw, split_variances


class Detections(NamedTuple):
    """Up to K detections per image, best first. Padding is 0, or -1 for labels and indices."""

    boxes: Tensor
    """[B, K, 4] as (x1, y1, x2, y2)."""
    scores: Tensor
    """[B, K], after the activation."""
    labels: Tensor
    """[B, K] int64: the column of the input scores."""
    anchor_indices: Tensor
    """[B, K] int64: the row of the inputs, to gather masks or keypoints with."""
    counts: Tensor
    """[B] int64: the number of rows before the padding."""

    def to_list(self) -> list[dict[str, Tensor]]:
        """One unpadded dict per image, as torchvision's models return. Waits for the device."""
        # Iterating over a tensor would give views that autograd forbids changing in place.
        return [
            {"boxes": self.boxes[i, :n], "scores": self.scores[i, :n], "labels": self.labels[i, :n]}
            for i, n in enumerate(self.counts.tolist())
        ]


torch.utils._pytree._register_namedtuple(Detections, serialized_type_name="torch_detops.Detections")


class _Unset(enum.Enum):
    UNSET = enum.auto()


def detection_output(
    boxes: Tensor,
    scores: Tensor,
    anchors: Tensor | None = None,
    *,
    max_detections: int,
    score_threshold: float | None = None,
    iou_threshold: float = 0.5,
    box_format: BoxFormat = "xyxy",
    coding: Coding = "center_size",
    variances: Sequence[float] | Tensor = DEFAULT_VARIANCES,
    max_log_scale: float | None = None,
    clip_hw: Sequence[float] | Tensor | None = None,
    activation: Literal["none", "sigmoid", "softmax"] = "none",
    background: int | _Unset | None = _Unset.UNSET,
    anchor_mask: Tensor | None = None,
    multi_label: bool = True,
    top_k: int | None = None,
    top_k_per_class: bool = True,
    level_sizes: Sequence[int] | None = None,
    class_agnostic: bool = False,
    eta: float = 1.0,
    max_per_class: int | None = None,
) -> Detections:
    """Activates and filters scores, decodes and clips boxes, runs NMS, and keeps the best.

    A candidate is one class of one anchor. Candidates rank by score, then by lower anchor, then by
    lower class; NaN scores are dropped. Output shapes depend on B and `max_detections` alone, and
    nothing waits for the device. `boxes` and `scores` of the result are differentiable, with the
    selection held fixed; they are float32, or float64 if an input is.

    Args:
        boxes: [B, N, 4] or per class [B, N, C, 4]: offsets if `anchors` is given, else boxes.
        scores: [B, N, C]. Slices and transposes cost no copy.
        anchors: [N, 4] or [B, N, 4].
        max_detections: K, the number of rows per image.
        score_threshold: Keeps activated scores `>= score_threshold`.
        iou_threshold: Drops a candidate whose IoU with a better survivor is strictly above it.
        box_format: That of `anchors`, or of `boxes` if there are none.
        coding, variances, max_log_scale, clip_hw: See `decode_boxes`. Clipping precedes NMS.
        activation: "softmax" runs over all C columns, and needs `background` to be stated.
        background: A column that yields no detections, or None.
        anchor_mask: [B, N] bool. False drops the anchor.
        multi_label: If False, each anchor offers only its best class, the lowest on ties.
        top_k: Lets only the best this many candidates into NMS, per level and class.
        top_k_per_class: If False, `top_k` counts all classes of a level together.
        level_sizes: The number of anchors in each pyramid level. By default there is one level.
        class_agnostic: If True, boxes of different classes suppress each other too.
        eta: After each survivor, multiplies its class's IoU threshold while that is above 0.5.
        max_per_class: Leaves out further survivors of a class. They still suppress.

    >>> boxes = torch.tensor([[[0.0, 0, 10, 10], [1, 1, 11, 11], [20, 20, 30, 30]]])
    >>> scores = torch.tensor([[[0.8, 0.0], [0.9, 0.1], [0.2, 0.7]]])
    >>> found = detection_output(boxes, scores, max_detections=3, score_threshold=0.5)
    >>> found.anchor_indices, found.labels, found.counts
    (tensor([[ 1,  2, -1]]), tensor([[ 0,  1, -1]]), tensor([2]))
    """
    if isinstance(background, _Unset):
        if activation == "softmax":
            raise ValueError(
                "detection_output: background must be stated with activation='softmax' "
                "(its column, or None if every column is a class), got nothing"
            )
        background = None
    anchor_variances, variances = split_variances(variances)
    image_hw, clip_hw = split_clip_hw(clip_hw, boxes)
    tensors = boxes, scores, anchors, anchor_variances, image_hw, anchor_mask
    options = (
        max_detections,
        score_threshold,
        iou_threshold,
        box_format,
        coding,
        variances,
        max_log_scale,
        clip_hw,
        activation,
        background,
        multi_label,
        top_k,
        top_k_per_class,
        level_sizes,
        class_agnostic,
        eta,
        max_per_class,
    )
    return Detections(*_detection_output(tensors, options))


@register("detection_output", differentiable=True)
def _fake_detection_output(
    boxes: Tensor,
    scores: Tensor,
    anchors: Tensor | None = None,
    anchor_variances: Tensor | None = None,
    *args: Any,
    max_detections: int,
    **options: Any,
) -> tuple[Tensor, ...]:
    rows = scores.shape[0], max_detections
    dtype = compute_dtype(boxes, scores, anchors, None if anchors is None else anchor_variances)
    return (
        scores.new_empty((*rows, 4), dtype=dtype),
        scores.new_empty(rows, dtype=dtype),
        scores.new_empty(rows, dtype=torch.int64),
        scores.new_empty(rows, dtype=torch.int64),
        scores.new_empty(rows[:1], dtype=torch.int64),
    )


_detection_output = differentiable(
    ops.detection_output.default,
    detection_output.__kwdefaults__ or {},
    _detection_gradients.save,
    _detection_gradients.backward,
    _detection_gradients.push_forward,
)

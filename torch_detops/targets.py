"""Training targets for a detector's anchors."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from ._extension import ops, register, with_value_errors
from .coding import DEFAULT_VARIANCES

_multibox_target = with_value_errors(ops.multibox_target.default)

IGNORED = -2  # in `matched_gt`


class Targets(NamedTuple):
    """What each anchor should predict."""

    cls_target: Tensor
    """[B, A] int64: a positive's label, `background` for a negative, or `ignore_label`."""
    loc_target: Tensor
    """[B, A, 4] float32: a positive's offsets, as from `encode_boxes`; zero for the others."""
    matched_gt: Tensor
    """[B, A] int64: a positive's row of `gt_boxes`, -1 for a negative, -2 if ignored."""
    num_pos: Tensor
    """[B] int64: the number of positives."""


torch.utils._pytree._register_namedtuple(Targets, serialized_type_name="torch_detops.Targets")


def multibox_target(
    anchors: Tensor,
    gt_boxes: Tensor,
    gt_labels: Tensor,
    cls_logits: Tensor | None = None,
    *,
    pos_iou: float = 0.5,
    pos_inclusive: bool = False,
    neg_iou: float | None = None,
    force: Literal["bipartite", "best_anchor", "all_best", "none"] = "bipartite",
    force_min_iou: float = 1e-6,
    negative_ratio: float | None = None,
    min_negatives: int = 0,
    variances: Sequence[float] = DEFAULT_VARIANCES,
    background: int = 0,
    ignore_label: int = -1,
) -> Targets:
    """Assigns ground truths to anchors, picks negatives and encodes offsets.

    IoUs are float32, and 0 for flat, flipped and NaN boxes. Ties go to the lower anchor, then the
    lower row. In an image without objects every anchor can be a negative. Shapes do not depend on
    the values, and the result carries no graph.

    Args:
        anchors: [A, 4] or [B, A, 4] as (x1, y1, x2, y2).
        gt_boxes: [B, G, 4], in the same unit.
        gt_labels: [B, G] columns of the scores, never `background`. A negative one marks padding.
        cls_logits: [B, A, C], to mine hard negatives. Goes together with `negative_ratio`.
        pos_iou: An anchor is positive if its best IoU is above this, or equal with `pos_inclusive`.
        neg_iou: Other anchors are ignored unless their best IoU is below this.
        force: Which pairs with IoU above `force_min_iou` match whatever `pos_iou` says.
            "bipartite" takes the best pair of unused anchor and unused ground truth, repeatedly.
            "best_anchor" gives each ground truth its best anchor; the highest row wins a dispute.
            "all_best" gives each anchor with some ground truth's best IoU to its own best one.
        negative_ratio: Keeps this many negatives per positive, rounded down but at least
            `min_negatives`: those of lowest background probability. The rest are ignored.
        variances: Offsets are divided by these.

    >>> anchors = torch.tensor([[0.0, 0, 10, 10], [20, 20, 30, 30]])
    >>> gt_boxes, gt_labels = torch.tensor([[[21.0, 20, 31, 30]]]), torch.tensor([[7]])
    >>> targets = multibox_target(anchors, gt_boxes, gt_labels)
    >>> targets.cls_target, targets.loc_target[0, 1]
    (tensor([[0, 7]]), tensor([1., 0., 0., 0.]))
    """
    return Targets(
        *_multibox_target(
            anchors,
            gt_boxes,
            gt_labels,
            cls_logits,
            pos_iou=pos_iou,
            pos_inclusive=pos_inclusive,
            neg_iou=neg_iou,
            force=force,
            force_min_iou=force_min_iou,
            negative_ratio=negative_ratio,
            min_negatives=min_negatives,
            variances=variances,
            background=background,
            ignore_label=ignore_label,
        )
    )


@register("multibox_target")
def _fake_multibox_target(
    anchors: Tensor, gt_boxes: Tensor, *args: Any, **options: Any
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    batch, count = gt_boxes.shape[0], anchors.shape[-2]
    return (
        anchors.new_empty(batch, count, dtype=torch.int64),
        anchors.new_empty(batch, count, 4, dtype=torch.float32),
        anchors.new_empty(batch, count, dtype=torch.int64),
        anchors.new_empty(batch, dtype=torch.int64),
    )

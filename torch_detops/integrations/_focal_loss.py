"""RetinaNet's classification loss, without the one-hot targets that take most of its time."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .._extras import needs_extra
from ..targets import IGNORED

with needs_extra("torchvision"):
    from torchvision.models.detection import retinanet
    from torchvision.ops import focal_loss

_ALPHA = 0.25


def is_stock(head: Any) -> bool:
    """Whether the head's loss is still torchvision's. Users replace it at any of these places."""

    def comes_from(function: Any, source: Any) -> bool:
        # Unlike __module__, this is not copied by functools.wraps.
        return getattr(function, "__globals__", None) is vars(source)

    def has_loss_of(module: Any, kind: Any) -> bool:
        function = getattr(module.compute_loss, "__func__", None)
        return function is kind.compute_loss and comes_from(function, retinanet)

    return (
        has_loss_of(head, retinanet.RetinaNetHead)
        and has_loss_of(head.classification_head, retinanet.RetinaNetClassificationHead)
        and head.classification_head.BETWEEN_THRESHOLDS == IGNORED
        and comes_from(retinanet.sigmoid_focal_loss, focal_loss)
        and retinanet.sigmoid_focal_loss.__defaults__[:2] == (_ALPHA, 2)
    )


def classification_loss(logits: Tensor, gt_labels: Tensor, matched_gt: Tensor) -> Tensor:
    """The mean, over images, of the focal loss of `logits` [B, A, C] per positive anchor."""
    images, anchors = torch.where(matched_gt >= 0)
    own = images, anchors, gt_labels[images, matched_gt[images, anchors]]
    others = logits.masked_fill((matched_gt == IGNORED).unsqueeze(-1), -math.inf)
    others[own] = -math.inf
    divisors = len(logits) * (matched_gt >= 0).sum(1).clamp(min=1)
    negatives = _cost_of_a_negative(others).sum((1, 2)) / divisors
    positives = _cost_of_a_negative(-logits[own]) / divisors[images]
    return (1 - _ALPHA) * negatives.sum() + _ALPHA * positives.sum()


def _cost_of_a_negative(logits: Tensor) -> Tensor:
    """p^2 times -log(1 - p). It is 0 at -inf, and so is its slope."""
    return logits.sigmoid().square() * functional.softplus(logits, threshold=40)

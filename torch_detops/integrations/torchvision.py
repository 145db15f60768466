"""Gives torchvision's SSD, SSDLite and RetinaNet our post-processing and target assignment."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from .._dtypes import compute_dtype
from .._extras import needs_extra
from ..loss import multibox_loss
from . import _focal_loss
from ._accelerated import Accelerated, Sizes, Tensors, batched, padded_objects

with needs_extra("torchvision"):
    from torchvision.models.detection._utils import BoxCoder, Matcher, SSDMatcher
    from torchvision.models.detection.retinanet import RetinaNet
    from torchvision.models.detection.ssd import SSD

__all__ = ["accelerate"]

_REPLACED_METHODS = ("forward", "postprocess_detections", "compute_loss")


class _AcceleratedSSD(Accelerated):
    _detection_options: ClassVar[dict[str, Any]] = {"activation": "softmax", "background": 0}
    neg_to_pos_ratio: float

    def postprocess_detections(
        self, head_outputs: Tensors, image_anchors: Sequence[Tensor], image_shapes: Sizes
    ) -> list[Tensors]:
        return self._select(head_outputs, batched(image_anchors), image_shapes, None).to_list()

    def _negative_options(self, head_outputs: Mapping[str, Tensor]) -> dict[str, Any]:
        ratio = math.ceil(self.neg_to_pos_ratio)
        return {"cls_logits": head_outputs["cls_logits"], "negative_ratio": ratio}

    def _losses(
        self, targets: Sequence[Tensors], head_outputs: Tensors, anchors: Tensor
    ) -> Tensors:
        """Only the few anchors that were matched or mined enter the losses."""
        gt_boxes, gt_labels = padded_objects(targets)
        ratio, has_label_0 = self.neg_to_pos_ratio, bool((gt_labels == 0).any())
        assigned = self._assign(
            gt_boxes, gt_labels, head_outputs, anchors, keep_labels=not has_label_0
        )
        _, loc_target, matched_gt, num_pos = assigned
        lacks_negatives = (1 + ratio) * int(num_pos.max()) > matched_gt.shape[1]
        counts_other_rows = has_label_0 or lacks_negatives or ratio != math.ceil(ratio)
        logits = head_outputs["cls_logits"]
        # multibox_loss widens the loss of half types.
        if not counts_other_rows and logits.dtype == compute_dtype(logits):
            loc_loss, cls_loss = multibox_loss(head_outputs["bbox_regression"], logits, assigned)
            return {"bbox_regression": loc_loss, "classification": cls_loss}

        (rows,) = torch.where(matched_gt.flatten() >= -1)
        images, matched = rows // matched_gt.shape[1], _take(matched_gt, rows)
        labels = functional.pad(gt_labels, (1, 0))[images, matched + 1]
        entropy = functional.cross_entropy(_take(logits, rows), labels, reduction="none")
        if counts_other_rows:
            entropy = entropy[_objects_and_hardest(entropy.detach(), labels > 0, images, ratio)]

        positives = rows[matched >= 0]
        offsets = _take(head_outputs["bbox_regression"], positives)
        wanted = _take(loc_target, positives).to(compute_dtype(offsets))
        errors = functional.smooth_l1_loss(offsets.to(wanted.dtype), wanted, reduction="sum")
        count = max(1, len(positives))
        return {"bbox_regression": errors / count, "classification": entropy.sum() / count}


def _take(per_anchor: Tensor, rows: Tensor) -> Tensor:
    return per_anchor.flatten(0, 1).index_select(0, rows)


def _objects_and_hardest(loss: Tensor, is_object: Tensor, images: Tensor, ratio: float) -> Tensor:
    """The rows that torchvision counts, among rows grouped by image.

    It rounds the number of negatives up, takes an anchor matched to label 0 for a negative, and
    counts objects again when negatives run out. Mining at the next whole ratio has kept every row
    that it could want.
    """
    order = loss.masked_fill(is_object, -math.inf).argsort(descending=True, stable=True)
    order = order[images[order].argsort(stable=True)]
    rank = torch.arange(len(images), device=images.device) - torch.searchsorted(images, images)
    num_objects = torch.zeros_like(images.bincount()).index_add_(0, images, is_object.long())
    return torch.cat([order[is_object[order]], order[rank < ratio * num_objects[images]]])


class _AcceleratedRetinaNet(Accelerated):
    _detection_options: ClassVar[dict[str, Any]] = {
        "activation": "sigmoid",
        "top_k_per_class": False,
    }

    def postprocess_detections(
        self,
        head_outputs: Mapping[str, list[Tensor]],
        anchors: Sequence[list[Tensor]],
        image_shapes: Sizes,
    ) -> list[Tensors]:
        """The stock method's arguments are split by level. `forward` saves joining them."""
        joined = {name: torch.cat(levels, 1) for name, levels in head_outputs.items()}
        level_sizes = [len(level) for level in anchors[0]]
        joined_anchors = batched([torch.cat(levels) for levels in anchors])
        return self._select(joined, joined_anchors, image_shapes, level_sizes).to_list()

    def compute_loss(
        self, targets: Sequence[Tensors], head_outputs: Tensors, anchors: Tensor | Sequence[Tensor]
    ) -> Tensors:
        gt_boxes, gt_labels = padded_objects(targets)
        matched = self._assign(gt_boxes, gt_labels, head_outputs, batched(anchors)).matched_gt
        if isinstance(anchors, Tensor):
            anchors = list(anchors.expand(len(targets), -1, -1))
        head, logits = self.head, head_outputs["cls_logits"]
        arguments = targets, head_outputs, anchors, list(matched)
        # In half types, the stock loss is what its own roundings make it.
        if logits.dtype != compute_dtype(logits) or not _focal_loss.is_stock(head):
            return head.compute_loss(*arguments)
        return {
            "classification": _focal_loss.classification_loss(logits, gt_labels, matched),
            "bbox_regression": head.regression_head.compute_loss(*arguments),
        }

    _losses = compute_loss

    def _negative_options(self, head_outputs: Mapping[str, Tensor]) -> dict[str, Any]:
        return {"neg_iou": self.proposal_matcher.low_threshold}

    def _level_sizes(self, features: list[Tensor], num_anchors: int) -> list[int]:
        cells = [feature.shape[-2] * feature.shape[-1] for feature in features]
        return [count * (num_anchors // sum(cells)) for count in cells]


@functools.cache
def _accelerated_class(stock_class: type) -> Any:
    mixin = _AcceleratedSSD if issubclass(stock_class, SSD) else _AcceleratedRetinaNet

    def reduce(model: nn.Module, protocol: int) -> tuple[Any, ...]:
        # pickle cannot find by name a class that was made at run time.
        return _blank_model, (stock_class,), model.__getstate__()

    members = {"__reduce_ex__": reduce, "__module__": __name__}
    return type(f"Accelerated{stock_class.__name__}", (mixin, stock_class), members)


def _blank_model(stock_class: type) -> nn.Module:
    """Saved models name this function."""
    return object.__new__(_accelerated_class(stock_class))


def _check_supported(model: Any) -> None:
    if not isinstance(model, SSD | RetinaNet):
        raise ValueError(
            "accelerate: model must be torchvision's SSD, SSDLite or RetinaNet (call it before "
            f"wrapping or compiling the model), got {type(model).__name__}"
        )
    family = SSD if isinstance(model, SSD) else RetinaNet
    for name in _REPLACED_METHODS:
        if name in vars(model) or getattr(type(model), name) is not getattr(family, name):
            raise ValueError(
                f"accelerate: model.{name} must be {family.__name__}'s own, as it will be "
                f"replaced, got one that this {type(model).__name__} overrides"
            )
    for name, known in {"box_coder": [BoxCoder], "proposal_matcher": [Matcher, SSDMatcher]}.items():
        if (actual := type(getattr(model, name))) not in known:
            expected = " or ".join(kind.__name__ for kind in known)
            raise ValueError(
                f"accelerate: model.{name} must be torchvision's {expected}, got {actual.__name__}"
            )


def accelerate[Model: nn.Module](model: Model) -> Model:
    """Makes an SSD, SSDLite or RetinaNet use `detection_output` and `multibox_target`, in place.

    Parameters and `state_dict` keys stay as they are. So do detections, losses and gradients, up to
    rounding and the order of tied scores. The model gains `detect(images)`, which returns padded
    `Detections` for export. It can be copied and saved, but not scripted.

    >>> from torchvision.models.detection import ssdlite320_mobilenet_v3_large
    >>> model = accelerate(ssdlite320_mobilenet_v3_large(weights_backbone=None)).eval()
    >>> model([torch.rand(3, 240, 320)])[0]["boxes"].shape
    torch.Size([300, 4])
    """
    if not isinstance(model, Accelerated):
        _check_supported(model)
        stock_class: type = type(model)
        model.__class__ = _accelerated_class(stock_class)
    return model

"""What torchvision's one-stage detectors have in common, on our ops."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Literal, NoReturn
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from .._dtypes import compute_dtype
from .._extras import needs_extra
from ..detection import Detections, detection_output
from ..padding import pad_targets
from ..targets import Targets, multibox_target

with needs_extra("torchvision"):
    import numpy
    from torchvision.models.detection._utils import Matcher, SSDMatcher
    from torchvision.models.detection.anchor_utils import AnchorGenerator, DefaultBoxGenerator
    from torchvision.models.detection.image_list import ImageList

Tensors = dict[str, Tensor]
Sizes = Sequence[Sequence[int]]

_latest_anchors: WeakKeyDictionary[nn.Module, tuple[object, Tensor]] = WeakKeyDictionary()


@torch.compiler.assume_constant_result
def _just_above(threshold: float, dtype: torch.dtype) -> float:
    """torchvision keeps `score > threshold`, which is `score >=` the next number up."""
    if dtype == torch.float64:
        return math.nextafter(threshold, math.inf)
    return float(numpy.nextafter(numpy.float32(threshold), numpy.float32(math.inf)))


def batched(anchors: Tensor | Sequence[Tensor]) -> Tensor:
    return anchors if isinstance(anchors, Tensor) else torch.stack(list(anchors))


def _anchors(generator: nn.Module, images: ImageList, features: list[Tensor]) -> Tensor:
    if type(generator) not in (AnchorGenerator, DefaultBoxGenerator):
        return batched(generator(images, features))
    # These two give every image the same anchors.
    first_image = ImageList(images.tensors, images.image_sizes[:1])
    if type(generator) is AnchorGenerator or torch.compiler.is_compiling():
        return generator(first_image, features)[0]
    # Making SSD's anchors takes longer than post-processing an image, and they seldom change.
    sizes = [tensor.shape[-2:] for tensor in (images.tensors, *features)]
    key = repr(generator), sizes, features[0].dtype, features[0].device
    latest = _latest_anchors.get(generator)
    if latest is None or latest[0] != key:
        with torch.inference_mode(False):
            latest = _latest_anchors[generator] = key, generator(first_image, features)[0]
    return latest[1]


def _forced_matches(matcher: Matcher) -> Literal["best_anchor", "all_best", "none"]:
    if isinstance(matcher, SSDMatcher):
        return "best_anchor"
    return "all_best" if matcher.allow_low_quality_matches else "none"


def _check_targets(targets: Sequence[Tensors] | None, num_images: int) -> None:
    if targets is None or len(targets) != num_images:
        raise ValueError(
            f"accelerate: targets must hold one dict for each of the {num_images} images in "
            f"training, got {None if targets is None else len(targets)}"
        )
    for image, target in enumerate(targets):
        boxes = target.get("boxes")
        if not isinstance(boxes, Tensor) or boxes.shape[1:] != (4,):
            actual = list(boxes.shape) if isinstance(boxes, Tensor) else type(boxes).__name__
            raise ValueError(
                f"accelerate: targets[{image}]['boxes'] must be a tensor [G, 4], got {actual}"
            )


def padded_objects(targets: Sequence[Tensors]) -> tuple[Tensor, Tensor]:
    """`pad_targets`, refusing the boxes that the stock models refuse."""
    # The stock models never read the labels of an image without boxes, so some give it a dummy.
    targets = [
        target if len(target["boxes"]) else {**target, "labels": target["boxes"].new_empty(0)}
        for target in targets
    ]
    gt_boxes, gt_labels = pad_targets(targets)
    is_object = gt_labels >= 0
    if is_object.sum() != sum(len(target["labels"]) for target in targets):
        image = next(i for i, target in enumerate(targets) if (target["labels"] < 0).any())
        raise ValueError(
            f"accelerate: targets[{image}]['labels'] must not be negative, "
            f"got {int(targets[image]['labels'].min())}"
        )
    is_bad = is_object & ~(gt_boxes[..., 2:] > gt_boxes[..., :2]).all(-1)
    if is_bad.any():
        image, row = is_bad.nonzero()[0].tolist()
        raise ValueError(
            f"accelerate: targets[{image}]['boxes'][{row}] must have a positive width and height, "
            f"got {gt_boxes[image, row].tolist()} after resizing"
        )
    return gt_boxes, gt_labels


class Accelerated(nn.Module):
    """Stands before a stock class. It has no state, and reads the model's settings on each call."""

    _detection_options: ClassVar[dict[str, Any]]
    # The stock model's members.
    anchor_generator: Any
    backbone: Any
    box_coder: Any
    head: Any
    proposal_matcher: Any
    transform: Any
    detections_per_img: int | None
    nms_thresh: float
    score_thresh: float
    topk_candidates: int

    def forward(
        self, images: Sequence[Tensor], targets: Sequence[Tensors] | None = None
    ) -> Tensors | list[Tensors]:
        """As the stock model: the losses in training, else the detections of each image."""
        if not self.training:
            found, sizes = self._detect_in_resized(images)
            original_sizes = [image.shape[-2:] for image in images]
            return self.transform.postprocess(found.to_list(), sizes, original_sizes)
        _check_targets(targets, len(images))
        resized, resized_targets = self.transform(images, targets)
        head_outputs, anchors, _ = self._predict(resized)
        return self._losses(resized_targets, head_outputs, anchors)

    def detect(self, images: Sequence[Tensor] | Tensor) -> Detections:
        """What `forward` returns in eval mode, padded to fixed shapes. For export and compile."""
        found, sizes = self._detect_in_resized(images)
        ratios = [
            [image.shape[-1] / width, image.shape[-2] / height] * 2
            for image, (height, width) in zip(images, sizes, strict=True)
        ]
        return Detections(found.boxes * found.boxes.new_tensor(ratios)[:, None], *found[1:])

    def assign_targets(
        self,
        targets: Sequence[Tensors],
        head_outputs: Mapping[str, Tensor],
        anchors: Tensor | Sequence[Tensor],
    ) -> Targets:
        """`multibox_target` as the model is set up. `cls_target` is 1 for every positive."""
        return self._assign(*padded_objects(targets), head_outputs, batched(anchors))

    def _assign(
        self,
        gt_boxes: Tensor,
        gt_labels: Tensor,
        head_outputs: Mapping[str, Tensor],
        anchors: Tensor,
        keep_labels: bool = False,
    ) -> Targets:
        matcher = self.proposal_matcher
        return multibox_target(
            anchors,
            gt_boxes,
            # These models accept objects of label 0.
            gt_labels if keep_labels else torch.where(gt_labels < 0, -1, 1),
            pos_iou=matcher.high_threshold,
            pos_inclusive=True,
            force=_forced_matches(matcher),
            force_min_iou=-1,
            variances=self._variances(),
            **self._negative_options(head_outputs),
        )

    def _negative_options(self, head_outputs: Mapping[str, Tensor]) -> dict[str, Any]:
        raise NotImplementedError

    def _losses(
        self, targets: Sequence[Tensors], head_outputs: Tensors, anchors: Tensor
    ) -> Tensors:
        raise NotImplementedError

    def _variances(self) -> list[float]:
        return [1 / weight for weight in self.box_coder.weights]

    def _predict(self, images: ImageList) -> tuple[Tensors, Tensor, list[Tensor]]:
        maps = self.backbone(images.tensors)
        features = [maps] if isinstance(maps, Tensor) else list(maps.values())
        return self.head(features), _anchors(self.anchor_generator, images, features), features

    def _level_sizes(self, features: list[Tensor], num_anchors: int) -> list[int] | None:
        return None

    def _detect_in_resized(self, images: Sequence[Tensor] | Tensor) -> tuple[Detections, Sizes]:
        resized, _ = self.transform(images)
        head_outputs, anchors, features = self._predict(resized)
        level_sizes = self._level_sizes(features, anchors.shape[-2])
        sizes = resized.image_sizes
        return self._select(head_outputs, anchors, sizes, level_sizes), sizes

    def _select(
        self, head_outputs: Tensors, anchors: Tensor, sizes: Sizes, level_sizes: list[int] | None
    ) -> Detections:
        logits = head_outputs["cls_logits"]
        cap, candidates = self.detections_per_img, logits.shape[1] * logits.shape[2]
        return detection_output(
            head_outputs["bbox_regression"],
            logits,
            anchors,
            max_detections=candidates if cap is None else min(cap, candidates),
            score_threshold=_just_above(self.score_thresh, compute_dtype(logits)),
            iou_threshold=self.nms_thresh,
            variances=self._variances(),
            max_log_scale=self.box_coder.bbox_xform_clip,
            clip_hw=torch.tensor(sizes, device=logits.device),
            top_k=self.topk_candidates,
            level_sizes=level_sizes,
            **self._detection_options,
        )

    def __prepare_scriptable__(self) -> NoReturn:
        raise ValueError("accelerate: torch.jit.script is not supported; use torch.export")

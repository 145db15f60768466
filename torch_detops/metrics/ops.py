"""The metric's two steps, and their composition."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._calls import quickest_call
from .._extension import ops, register
from .curves import MetricCurves, Settings
from .deferral import completed_on_demand, worth_deferring
from .options import (
    COCO_AREAS,
    COCO_CAPS,
    COCO_IOU,
    COCO_RECALL,
    DEFAULTS,
    ONE_CUT,
    Caps,
    ClassNames,
    Grid,
    Ranges,
    as_caps,
    as_grid,
    as_names,
    as_ranges,
    flattened,
)

_match = quickest_call(ops.detection_match.default, DEFAULTS)
_accumulate = quickest_call(ops.detection_accumulate.default, DEFAULTS)
_metric_curves = quickest_call(ops.detection_metric_curves.default, DEFAULTS)
_lean_accumulate = quickest_call(ops._lean_detection_accumulate.default, DEFAULTS)
_lean_metric_curves = quickest_call(ops._lean_detection_metric_curves.default, DEFAULTS)


class Matches(NamedTuple):
    """What `detection_match` decided, in the order of its input."""

    outcome: Tensor
    """uint8 [S, T, P]: 0 false positive, 1 true positive, 2 ignored, dropped or over the cap."""
    rank: Tensor
    """int32 [P]: the position by score within its image and class, or -1 for a dropped row."""
    num_gt: Tensor
    """int64 [S, C]: the ground truths that are not ignored."""


def detection_match(
    pred_boxes: Tensor,
    pred_scores: Tensor,
    pred_labels: Tensor,
    pred_images: Tensor,
    gt_boxes: Tensor,
    gt_labels: Tensor,
    gt_images: Tensor,
    num_classes: int,
    *,
    gt_crowd: Tensor | None = None,
    gt_area: Tensor | None = None,
    box_format: str = "xyxy",
    pixel_offset: int = 0,
    iou_thresholds: Grid = COCO_IOU,
    area_ranges: Ranges | None = COCO_AREAS,
    max_det: int | None = 100,
    matching: str = "coco",
) -> Matches:
    """Matches predictions with ground truths, for S area ranges and T IoU thresholds.

    Within an image and class, predictions go by score, ties by lower row, and match when
    `IoU >= threshold`. Rows with a negative label or a NaN score are dropped. A box with a
    non-finite value has IoU 0. Images do not interact, so batches of whole images can be matched
    apart, and their results joined for one `detection_accumulate`.

    Args:
        pred_boxes: [P, 4], rows in any order. All boxes are widened to float64.
        pred_scores, pred_labels, pred_images: [P]. Labels are below `num_classes`; image ids are
            any integers.
        gt_boxes, gt_labels, gt_images: [G, 4], [G] and [G], likewise.
        gt_crowd: [G], nonzero for a crowd region, or under "voc" for a difficult object.
        gt_area: [G], what the area ranges test. The default is each box's own area.
        box_format: "xyxy", "xywh" or "cxcywh".
        pixel_offset: Added to every width and height: 1 for VOC's inclusive corners.
        area_ranges: (low, high) pairs, both ends included. None is one unbounded range.
        max_det: Only the best this many of each image and class count. None is no cap.
        matching: "coco" takes the free ground truth of highest IoU, the last row on ties; "first"
            takes the first row. "voc" looks only at the highest IoU, free or not.

    >>> boxes = torch.tensor([[0.0, 0, 10, 10], [0, 0, 10, 9]])
    >>> scores, zeros = torch.tensor([0.8, 0.9]), torch.tensor([0, 0])
    >>> truth = boxes[:1], zeros[:1], zeros[:1]
    >>> found = detection_match(boxes, scores, zeros, zeros, *truth, 1, iou_thresholds=[0.5, 0.95])
    >>> found.outcome[0].tolist(), found.rank.tolist()
    ([[0, 1], [1, 0]], [1, 0])
    """
    op = "detection_match"
    preds = pred_boxes, pred_scores, pred_labels, pred_images
    gts = gt_boxes, gt_labels, gt_images
    thresholds = as_grid(op, "iou_thresholds", iou_thresholds)
    ends = flattened(as_ranges(op, area_ranges))
    options = box_format, pixel_offset, thresholds, ends, max_det, matching
    return Matches(*_match((*preds, *gts, num_classes, gt_crowd, gt_area), options))


def detection_accumulate(
    pred_scores: Tensor,
    pred_labels: Tensor,
    pred_images: Tensor,
    outcome: Tensor,
    rank: Tensor,
    num_gt: Tensor,
    *,
    max_dets: Caps | None = COCO_CAPS,
    recall_thresholds: Grid | None = COCO_RECALL,
    score_thresholds: Grid = ONE_CUT,
    rank_curves: bool = False,
    iou_thresholds: Grid | None = None,
    area_ranges: Ranges | None = None,
    class_names: ClassNames | None = None,
) -> MetricCurves:
    """Turns the results of `detection_match` into AP, AR, counts and curves.

    Each class goes by score, ties by image id and then rank. So the per-prediction tensors of many
    batches may be concatenated in any order, with `num_gt` summed, and give the bits of one call.

    Args:
        max_dets: M caps per image and class, none above the `max_det` of the matching. None is no
            cap.
        recall_thresholds: R points at which AP samples the curve. None takes the exact area.
        score_thresholds: K cuts, at which to count the predictions with `score >= cut`.
        rank_curves: Whether to return precision and recall after every prediction.
        iou_thresholds, area_ranges: Those given to `detection_match`. They only tell the result
            which entry is which. The default is COCO's, if there are as many as in COCO.
        class_names: By label, for the result's table and plot.

    >>> scores, zeros = torch.tensor([0.9, 0.8]), torch.tensor([0, 0])
    >>> outcome, rank = torch.tensor([[[0, 1]]], dtype=torch.uint8), torch.tensor([0, 1])
    >>> curves = detection_accumulate(scores, zeros, zeros, outcome, rank, torch.tensor([[1]]))
    >>> curves.ap.flatten().tolist()
    [0.0, 0.5, 0.5]
    """
    op = "detection_accumulate"
    caps = as_caps(op, max_dets)
    points = as_grid(op, "recall_thresholds", recall_thresholds)
    preds, matches = (pred_scores, pred_labels, pred_images), (outcome, rank, num_gt)
    num_classes = num_gt.shape[-1] if isinstance(num_gt, Tensor) and num_gt.dim() else 0
    lean = worth_deferring(pred_scores, num_classes, caps, points)
    options = caps, points, as_grid(op, "score_thresholds", score_thresholds), rank_curves
    outputs = (_lean_accumulate if lean else _accumulate)((*preds, *matches), options)
    settings = Settings(
        _axis("iou_thresholds", as_grid(op, "iou_thresholds", iou_thresholds), outcome, COCO_IOU),
        _axis("area_ranges", as_ranges(op, area_ranges), outcome, COCO_AREAS),
        caps,
        as_names(class_names),
    )
    curves = MetricCurves.of([*outputs, *matches], pred_scores, settings)
    return completed_on_demand(curves, preds, points) if lean else curves


def _axis(name: str, given: tuple[Any, ...], outcome: Tensor, coco: tuple[Any, ...]) -> Any:
    size = outcome.shape[1 if name == "iou_thresholds" else 0]
    if given and len(given) != size:
        raise ValueError(
            f"detection_accumulate: {name} must have the {size} entries that outcome has, "
            f"got {len(given)}"
        )
    return given or (coco if size == len(coco) else ())


def detection_metric_curves(
    pred_boxes: Tensor,
    pred_scores: Tensor,
    pred_labels: Tensor,
    pred_images: Tensor,
    gt_boxes: Tensor,
    gt_labels: Tensor,
    gt_images: Tensor,
    num_classes: int,
    *,
    gt_crowd: Tensor | None = None,
    gt_area: Tensor | None = None,
    box_format: str = "xyxy",
    pixel_offset: int = 0,
    iou_thresholds: Grid = COCO_IOU,
    area_ranges: Ranges | None = COCO_AREAS,
    matching: str = "coco",
    max_dets: Caps | None = COCO_CAPS,
    recall_thresholds: Grid | None = COCO_RECALL,
    score_thresholds: Grid = ONE_CUT,
    rank_curves: bool = False,
    class_names: ClassNames | None = None,
) -> MetricCurves:
    """`detection_match` under the largest of `max_dets`, then `detection_accumulate`.

    The defaults give pycocotools' results for boxes, with NaN where it has -1.

    >>> truth = torch.tensor([[0.0, 0, 10, 10], [20, 20, 30, 30]])
    >>> boxes, scores = torch.tensor([[0.0, 0, 10, 8], [50, 50, 60, 60]]), torch.tensor([0.75, 0.5])
    >>> zeros = torch.tensor([0, 0])
    >>> curves = detection_metric_curves(boxes, scores, zeros, zeros, truth, zeros, zeros, 1)
    >>> round(curves.summary()["map_50"], 3)
    0.505
    >>> curves.best_f1()
    BestF1(threshold=0.75, precision=1.0, recall=0.5, f1=0.6666666666666666)
    """
    op = "detection_metric_curves"
    settings = Settings(
        as_grid(op, "iou_thresholds", iou_thresholds),
        as_ranges(op, area_ranges),
        as_caps(op, max_dets),
        as_names(class_names),
    )
    points = as_grid(op, "recall_thresholds", recall_thresholds)
    preds = pred_scores, pred_labels, pred_images
    lean = worth_deferring(pred_scores, num_classes, settings.max_dets, points)
    inputs = pred_boxes, *preds, gt_boxes, gt_labels, gt_images, num_classes, gt_crowd, gt_area
    options = (
        *(box_format, pixel_offset, settings.iou_thresholds, flattened(settings.area_ranges)),
        *(matching, settings.max_dets, points),
        *(as_grid(op, "score_thresholds", score_thresholds), rank_curves),
    )
    outputs = (_lean_metric_curves if lean else _metric_curves)(inputs, options)
    curves = MetricCurves.of(outputs, pred_scores, settings)
    return completed_on_demand(curves, preds, points) if lean else curves


@register("detection_match")
def _fake_match(
    *args: Any,
    iou_thresholds: Sequence[float] = COCO_IOU,
    area_ranges: Sequence[float] = flattened(COCO_AREAS),
    **options: Any,
) -> tuple[Tensor, ...]:
    boxes, num_classes = args[0], args[7]
    s, p = max(len(area_ranges) // 2, 1), boxes.shape[0]
    return (
        boxes.new_empty(s, len(iou_thresholds), p, dtype=torch.uint8),
        boxes.new_empty(p, dtype=torch.int32),
        boxes.new_empty(s, num_classes, dtype=torch.int64),
    )


@register("detection_accumulate")
def _fake_accumulate(
    *args: Tensor,
    max_dets: Sequence[int] = COCO_CAPS,
    recall_thresholds: Sequence[float] = COCO_RECALL,
    score_thresholds: Sequence[float] = ONE_CUT,
    rank_curves: bool = False,
    **options: Any,
) -> tuple[Tensor, ...]:
    outcome, _, num_gt = args[3:]
    (s, t, p), c = outcome.shape, num_gt.shape[1]
    m, r, k = max(len(max_dets), 1), len(recall_thresholds), len(score_thresholds)

    def floats(copies: int, *shape: int) -> list[Tensor]:
        return [outcome.new_empty(shape, dtype=torch.float64) for _ in range(copies)]

    return (
        *floats(2, t, c, s, m),
        *floats(2, t, r, c, s, m),
        outcome.new_empty(t, c, k, 3, dtype=torch.int64),
        *floats(3, t, c, k),
        outcome.new_empty(p, dtype=torch.int64),
        outcome.new_empty(c + 1, dtype=torch.int64),
        *floats(2, t, p if rank_curves else 0),
    )


@register("detection_metric_curves")
def _fake_metric_curves(*args: Any, **options: Any) -> tuple[Tensor, ...]:
    matches = _fake_match(*args, **options)
    return *_fake_accumulate(*args[1:4], *matches, **options), *matches


@register("_lean_detection_accumulate")
def _fake_lean_accumulate(*args: Any, **options: Any) -> tuple[Tensor, ...]:
    return _fake_accumulate(*args, **options | {"recall_thresholds": ()})


@register("_lean_detection_metric_curves")
def _fake_lean_metric_curves(*args: Any, **options: Any) -> tuple[Tensor, ...]:
    return _fake_metric_curves(*args, **options | {"recall_thresholds": ()})

"""The metric, fed one batch at a time."""

from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from .._extension import ops, with_value_errors
from ..detection import Detections
from ..metrics import MetricCurves, detection_accumulate, detection_metric_curves
from ..metrics.options import (
    COCO_AREAS,
    COCO_CAPS,
    COCO_IOU,
    COCO_RECALL,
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
from .batches import BOX_FORMATS, ImageId, Rows, read_ids, read_preds, read_targets, refuse
from .distributed import count_ranks, gather
from .records import Record, concatenate, in_id_order, read_record

_detection_match = with_value_errors(ops.detection_match.default)
_NAME = "DetectionEvaluator"
_STATE_VERSION = 1
# The ops' limits, applied early so that no batch is accepted that `compute` would refuse.
_MAX_CLASSES, _MAX_OUTPUT_VALUES = 2**20, 2**28


class DetectionEvaluator:
    """Scores a detector batch by batch, with the result of one `detection_metric_curves` call.

    Each batch is matched at once, on the device of its tensors, and neither boxes nor graphs are
    kept. Under `torch.distributed`, every rank calls `compute` and gets the same result.

    Args:
        num_classes: The largest label + 1. None follows the labels seen.
        pred_format, target_format: "xyxy", "xywh" or "cxcywh". `Detections` are always xyxy, and
            torchvision's `BoundingBoxes` state their own format.
        process_group: The ranks that share the images. The default is all of them.

    The other options are those of `detection_metric_curves`.

    >>> boxes, labels = torch.tensor([[0.0, 0, 10, 10], [20, 20, 30, 30]]), torch.tensor([1, 2])
    >>> preds = [{"boxes": boxes[:1], "scores": torch.tensor([0.9]), "labels": labels[:1]}]
    >>> evaluator = DetectionEvaluator()
    >>> evaluator.update(preds, [{"boxes": boxes, "labels": labels, "image_id": 42}])
    >>> round(evaluator.compute().summary()["map"], 3)
    0.5
    """

    def __init__(
        self,
        num_classes: int | None = None,
        *,
        pred_format: str = "xyxy",
        target_format: str = "xyxy",
        pixel_offset: int = 0,
        iou_thresholds: Grid = COCO_IOU,
        area_ranges: Ranges | None = COCO_AREAS,
        matching: str = "coco",
        max_dets: Caps | None = COCO_CAPS,
        recall_thresholds: Grid | None = COCO_RECALL,
        score_thresholds: Grid = (0.0,),
        rank_curves: bool = False,
        class_names: ClassNames | None = None,
        process_group: Any = None,
    ) -> None:
        for name, value in (("pred_format", pred_format), ("target_format", target_format)):
            if value not in BOX_FORMATS:
                refuse(name, "be one of 'xyxy', 'xywh', 'cxcywh'", repr(value))
        self.pred_format, self.target_format = pred_format, target_format
        self.process_group = process_group
        self.class_names = dict(as_names(class_names))
        curve: dict[str, Any] = {
            "iou_thresholds": as_grid(_NAME, "iou_thresholds", iou_thresholds),
            "area_ranges": as_ranges(_NAME, area_ranges),
            "max_dets": as_caps(_NAME, max_dets),
            "recall_thresholds": as_grid(_NAME, "recall_thresholds", recall_thresholds),
            "score_thresholds": as_grid(_NAME, "score_thresholds", score_thresholds),
            "rank_curves": rank_curves,
        }
        self._curve_options = curve

        boxes = torch.empty(0, 4, device="cpu")
        scores, ids = boxes[:, 0], boxes[:, 0].long()
        try:
            trial = detection_metric_curves(
                *(boxes, scores, ids, ids, boxes, ids, ids, 1),
                **curve,
                pixel_offset=pixel_offset,
                matching=matching,
            )
        except ValueError as error:
            raise ValueError(str(error).replace("detection_metric_curves", _NAME)) from None
        # Plain values, and not NumPy's, which a stored state could not hold.
        self._match_options: dict[str, Any] = {
            "pixel_offset": int(pixel_offset),
            "iou_thresholds": list(curve["iou_thresholds"]),
            "area_ranges": list(flattened(curve["area_ranges"])),
            "max_det": max(curve["max_dets"], default=None),
            "matching": str(matching),
        }
        per_class = max(tensor.numel() for tensor in trial)
        self._max_classes = min(_MAX_CLASSES, _MAX_OUTPUT_VALUES // per_class)
        if num_classes is not None and not (
            isinstance(num_classes, Integral) and 0 <= num_classes <= self._max_classes
        ):
            expected = f"be None or an integer in [0, {self._max_classes}]"
            refuse("num_classes", expected, repr(num_classes))
        self.num_classes = None if num_classes is None else int(num_classes)
        self._empty = Record.empty(*trial.outcome.shape[:2])
        self.reset()

    def reset(self) -> None:
        """Forgets every image."""
        self._records: list[Record] = []
        self._seen: set[ImageId] = set()

    def update(
        self,
        preds: Detections | Sequence[Mapping[str, Any]],
        targets: tuple[Tensor, Tensor] | Sequence[Mapping[str, Any]],
        image_ids: Sequence[ImageId | None] | Tensor | None = None,
    ) -> None:
        """Adds a batch of whole images. One that is refused changes nothing. Waits for the device.

        Args:
            preds: `Detections`, or a dict per image of "boxes" [N, 4], "scores" and "labels" [N].
            targets: Padded (gt_boxes [B, G, 4], gt_labels [B, G]), or a dict per image of "boxes"
                and "labels", and optionally "iscrowd", "area" and "image_id". Negative labels are
                padding. A dict of only "image_id" is an image without objects.
            image_ids: An integer or string per image; the default is each target's "image_id".
                They break ties between scores, and may not repeat in one process. Without them
                images are numbered as they arrive, which several ranks cannot do.
        """
        found = read_preds(preds, self.pred_format)
        truth = read_targets(targets, self.target_format, self._match_options["pixel_offset"])
        if truth.num_images != found.num_images:
            refuse("targets", f"have the {found.num_images} images of preds", truth.num_images)
        ids = read_ids(image_ids, targets, found.num_images)
        new_ids = _unique(ids, self._seen)
        if ids:
            self._records.append(self._match(ids, found, truth))
            self._seen |= new_ids

    def compute(self, *, sync: bool = True) -> MetricCurves:
        """The result for all images so far, with its rows in the order of their ids.

        Under `torch.distributed` this is a collective call, and an image that several ranks saw
        counts once. `sync=False` takes only this rank's images, and involves no other.
        """
        if sync and count_ranks(self.process_group) > 1:
            record = self._gathered()
        else:
            record = self._merged()
        record = in_id_order(record)
        classes = record.label_range()[1] + 1 if self.num_classes is None else self.num_classes
        counted = record.gt_counted.long()
        num_gt = counted.new_zeros(len(counted), classes)
        num_gt.index_add_(1, record.gt_labels.long(), counted)
        return detection_accumulate(
            *(record.pred_scores, record.pred_labels, record.pred_images),
            *(record.pred_outcome, record.pred_rank, num_gt),
            **self._curve_options,
            class_names=self.class_names,
        )

    def state_dict(self) -> dict[str, Any]:
        """This rank's images, as values that `torch.load(weights_only=True)` accepts."""
        options = self._match_options.items()
        return {
            "version": _STATE_VERSION,
            "options": {k: list(v) if isinstance(v, list) else v for k, v in options},
            **self._merged()._asdict(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Replaces the images by those of `state`, which must have been matched in the same way."""
        if not isinstance(state, Mapping):
            refuse("state", "be a dict from state_dict()", type(state).__name__)
        if (version := state.get("version")) != _STATE_VERSION:
            refuse("state['version']", f"be {_STATE_VERSION}", version)
        for name, value in self._match_options.items():
            if (saved := state.get("options", {}).get(name, "none")) != value:
                refuse(f"the state's {name}", f"be this evaluator's {value!r}", repr(saved))
        record = read_record(state, self._empty)
        lowest, highest = record.label_range()
        if lowest < 0:
            refuse("the state's labels", "not be negative", lowest)
        self._check_label("the state's labels", highest)
        self._seen, self._records = _unique(record.image_ids, set()), [record]

    def _check_label(self, name: str, label: int) -> None:
        if self.num_classes is not None and label >= self.num_classes:
            refuse(name, f"be below num_classes={self.num_classes}", label)
        if label >= self._max_classes:
            refuse(name, f"be below {self._max_classes} (number the classes from 0)", label)

    def _match(self, ids: list[ImageId | None], found: Rows, truth: Rows) -> Record:
        device = (found if found.labels.numel() else truth).boxes.device
        if found.box_format != truth.box_format:
            found, truth = found.as_xywh(), truth.as_xywh()
        found, pred_classes = self._unpadded("preds", found, device)
        truth, gt_classes = self._unpadded("targets", truth, device)
        scores = found.extras["scores"]
        outcome, rank, _ = _detection_match(
            *(found.boxes, scores, found.labels, found.images),
            *(truth.boxes, truth.labels, truth.images, max(pred_classes, gt_classes)),
            *(truth.extras.get("iscrowd"), truth.extras.get("area")),
            box_format=truth.box_format,
            **self._match_options,
        )
        return Record(
            ids,
            *(found.images.int(), scores.clone(), found.labels.int(), outcome, rank),
            *(truth.images.int(), truth.labels.int(), self._counted(truth)),
        )

    def _counted(self, truth: Rows) -> Tensor:
        """Repeated images are dropped later, so counts are needed for each ground truth.

        They are the `num_gt` of a matching in which each is a class of its own.
        """
        size = truth.labels.numel()
        if size > _MAX_CLASSES:
            parts = (slice(i, i + _MAX_CLASSES) for i in range(0, size, _MAX_CLASSES))
            return torch.cat([self._counted(truth.map(itemgetter(part))) for part in parts], 1)
        own = torch.arange(size, device=truth.boxes.device)
        no_boxes, no_scores, no_ids = truth.boxes[:0], truth.boxes.new_empty(0), own[:0]
        _, _, num_gt = _detection_match(
            *(no_boxes, no_scores, no_ids, no_ids, truth.boxes, own, own, size),
            *(truth.extras.get("iscrowd"), truth.extras.get("area")),
            box_format=truth.box_format,
            **self._match_options,
        )
        return num_gt.bool()

    def _unpadded(self, name: str, rows: Rows, device: torch.device) -> tuple[Rows, int]:
        """Also returns the largest label + 1."""
        rows = rows.map(lambda column: column if column.device == device else column.to(device))
        lowest, highest = map(int, rows.labels.aminmax()) if rows.labels.numel() else (0, -1)
        self._check_label(f"the labels of {name}", highest)
        if lowest < 0:
            kept = (rows.labels >= 0).nonzero()[:, 0]
            rows = rows.map(lambda column: column.index_select(0, kept))
        return rows, max(highest + 1, 0)

    def _device(self) -> torch.device:
        records = (record for record in self._records if len(record.pred_scores))
        return next(records, self._empty).pred_scores.device

    def _merged(self) -> Record:
        return concatenate(self._records, self._empty.to(self._device()))

    def _gathered(self) -> Record:
        options = {"num_classes": self.num_classes, **self._match_options, **self._curve_options}
        replies = gather(lambda: (options, self._merged().to("cpu")), self.process_group)
        # Every rank checks the same replies, so all raise or none does.
        for rank, (theirs, record) in enumerate(replies):
            for name, value in replies[0][0].items():
                if repr(theirs[name]) != repr(value):
                    refuse(name, f"be {value} as on rank 0", f"{theirs[name]} on rank {rank}")
            if None in record.image_ids:
                raise ValueError(
                    f"{_NAME}: with several ranks every image needs an id, or one that a sampler "
                    f"repeats would count twice, but rank {rank} has images without. Pass "
                    "image_ids to update (dataset indices will do), or give each target an "
                    "'image_id'."
                )
        return concatenate([record for _, record in replies], self._empty.to(self._device()))


def _unique(ids: Iterable[ImageId | None], seen: set[ImageId]) -> set[ImageId]:
    new: set[ImageId] = set()
    for image in ids:
        if image in seen or image in new:
            raise ValueError(
                f"{_NAME}: image id {image!r} was already seen in this process. Call reset() "
                "between epochs, and give each image an id of its own."
            )
        if image is not None:
            new.add(image)
    return new

"""Checks a batch in any of the accepted forms, and flattens it into rows."""

from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from .._dtypes import compute_dtype
from ..detection import Detections

ImageId = int | str
BOX_FORMATS = ("xyxy", "xywh", "cxcywh")
_MAX_VALUES = 2**30
_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


class Rows(NamedTuple):
    """The predictions or the ground truths of a batch. The tensors may be the caller's own."""

    num_images: int
    images: Tensor  # positions in the batch
    boxes: Tensor  # float64
    labels: Tensor  # int64; negative for padding
    extras: dict[str, Tensor]  # "scores"; or "iscrowd" and "area", where any image has them
    box_format: str

    def map(self, change: Callable[[Tensor], Tensor]) -> "Rows":
        images, boxes, labels = change(self.images), change(self.boxes), change(self.labels)
        extras = {name: change(column) for name, column in self.extras.items()}
        return Rows(self.num_images, images, boxes, labels, extras, self.box_format)

    def as_xywh(self) -> "Rows":
        return self._replace(boxes=_as_xywh(self.boxes, self.box_format), box_format="xywh")


def refuse(name: str, expected: str, actual: object) -> NoReturn:
    raise ValueError(f"DetectionEvaluator: {name} must {expected}, got {actual}")


def read_preds(preds: Any, box_format: str) -> Rows:
    if isinstance(preds, Detections):
        rows = _read_padded("preds.boxes", preds.boxes, "preds.labels", preds.labels, "xyxy")
        scores = _column("preds.scores", preds.scores, preds.labels.shape)
        counts = _column("preds.counts", preds.counts, preds.labels.shape[:1])
        padding = torch.arange(scores.shape[1], device=counts.device) >= counts[:, None]
        labels = rows.labels.masked_fill(padding.flatten(), -1)
        return rows._replace(labels=labels, extras={"scores": _as_scores(scores.flatten())})
    if not isinstance(preds, Sequence) or isinstance(preds, str):
        refuse("preds", "be Detections or a list with one dict per image", type(preds).__name__)
    rows, sizes = _read_dicts("preds", preds, box_format)
    parts = [
        _as_scores(_column(f"preds[{i}]['scores']", _entry("preds", i, pred, "scores"), [size]))
        for i, (pred, size) in enumerate(zip(preds, sizes, strict=True))
    ]
    rows.extras["scores"] = _chained(parts, rows.boxes.device, torch.float32)
    return rows


def read_targets(targets: Any, box_format: str, pixel_offset: int) -> Rows:
    if not isinstance(targets, Sequence) or isinstance(targets, str):
        expected = "be (gt_boxes, gt_labels) or a list with one dict per image"
        refuse("targets", expected, type(targets).__name__)
    if len(targets) == 2 and isinstance(targets[0], Tensor):
        return _read_padded("gt_boxes", targets[0], "gt_labels", targets[1], box_format)
    rows, sizes = _read_dicts("targets", targets, box_format)
    starts = list(accumulate(sizes, initial=0))
    for key in ("iscrowd", "area"):
        if all(target.get(key) is None for target in targets):
            continue
        parts = []
        for i, (target, size) in enumerate(zip(targets, sizes, strict=True)):
            if target.get(key) is not None:
                part = _column(f"targets[{i}]['{key}']", target[key], [size])
                if part.dtype == torch.float16:  # an area from 256 x 256 on has overflowed
                    part = part.clamp(max=torch.finfo(part.dtype).max)
                part = part.to(rows.boxes)
            elif key == "area":
                boxes = _as_xywh(rows.boxes[starts[i] : starts[i + 1]], rows.box_format)
                part = (boxes[:, 2] + pixel_offset) * (boxes[:, 3] + pixel_offset)
            else:
                part = rows.boxes.new_zeros(size)
            parts.append(part)
        rows.extras[key] = _chained(parts, rows.boxes.device, torch.float64)
    return rows


def read_ids(image_ids: Any, targets: Sequence[Any], count: int) -> list[ImageId | None]:
    """None for each image that has no id."""
    if image_ids is None:
        if not all(isinstance(target, Mapping) for target in targets):
            return [None] * count
        ids = [target.get("image_id") for target in targets]
        return [_as_id(f"targets[{i}]['image_id']", value) for i, value in enumerate(ids)]
    ids = image_ids.tolist() if hasattr(image_ids, "tolist") else image_ids
    if not isinstance(ids, Sequence) or isinstance(ids, str):
        refuse("image_ids", "be a list or tensor with one id per image", repr(ids))
    if len(ids) != count:
        refuse("image_ids", f"have one id for each of the {count} images", len(ids))
    return [_as_id(f"image_ids[{i}]", value) for i, value in enumerate(ids)]


def nonempty_on(device: torch.device, parts: Sequence[Tensor]) -> list[Tensor]:
    """Ready for torch.cat, in whose dtype empty parts would have a say."""
    return [part if part.device == device else part.to(device) for part in parts if part.numel()]


def _chained(
    parts: Sequence[Tensor], device: torch.device, dtype_if_empty: torch.dtype, *row: int
) -> Tensor:
    """Like torch.cat, but a lone part is not copied."""
    if not (parts := nonempty_on(device, parts)):
        return torch.empty(0, *row, dtype=dtype_if_empty, device=device)
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def _as_id(name: str, value: Any) -> ImageId | None:
    plain = value.tolist() if hasattr(value, "tolist") else value
    plain = plain[0] if isinstance(plain, list) and len(plain) == 1 else plain
    if plain is not None and type(plain) not in (int, str):
        refuse(name, "be an integer or a string", repr(value))
    return plain


def _entry(name: str, index: int, image: Any, key: str) -> Any:
    if not isinstance(image, Mapping):
        refuse(f"{name}[{index}]", "be a dict", type(image).__name__)
    if key in image:
        return image[key]
    # This is how torchvision's CocoDetection wrapper gives an image without objects.
    if name == "targets" and image.keys() <= {"image_id"}:
        return []
    refuse(f"{name}[{index}]", f"have the key '{key}'", f"only {list(image)}")


def _tensor(name: str, value: Any, dtype: torch.dtype | None = torch.float64) -> Tensor:
    """A plain tensor with no graph. `dtype` is for lists, which have none."""
    if not isinstance(value, Tensor):
        dtype = None if hasattr(value, "dtype") else dtype
        try:
            value = torch.as_tensor(value, dtype=dtype, device="cpu")
        except (TypeError, ValueError, RuntimeError) as error:
            refuse(name, "be a tensor or a list of numbers", f"{value!r:.60} ({error})")
    elif type(value) is not Tensor:
        value = value.as_subclass(Tensor)
    if value.numel() > _MAX_VALUES:
        refuse(name, f"hold at most {_MAX_VALUES} values", value.numel())
    if value.is_complex():
        refuse(name, "be real", value.dtype)
    return value.detach() if value.requires_grad else value


def _column(
    name: str, value: Any, shape: Sequence[int], dtype: torch.dtype | None = torch.float64
) -> Tensor:
    column = _tensor(name, value, dtype)
    if column.shape != tuple(shape) and (column.numel() or 0 not in shape):
        refuse(name, f"have shape {list(shape)}, like the boxes", list(column.shape))
    return column


def _labels(name: str, value: Any, shape: Sequence[int]) -> Tensor:
    labels = _column(name, value, shape, None)
    if labels.dtype in (torch.uint16, torch.uint32):  # which few of torch's ops take
        return labels.long()
    if labels.dtype not in _INTEGERS and labels.numel():
        refuse(name, "have an integer dtype (convert it with .long())", labels.dtype)
    return labels


def _as_scores(scores: Tensor) -> Tensor:
    dtype = compute_dtype(scores)
    return scores if scores.dtype == dtype else scores.to(dtype)


def _format_of(name: str, boxes: Any, default: str) -> str:
    """torchvision's BoundingBoxes state their own."""
    own = getattr(getattr(boxes, "format", None), "name", default).lower()
    if own not in BOX_FORMATS:
        refuse(name, "be in the format XYXY, XYWH or CXCYWH", own.upper())
    return own


def _as_xywh(boxes: Tensor, box_format: str) -> Tensor:
    """The op's own conversion, for images or sides that differ in format."""
    boxes = boxes.to(torch.float64, copy=True)
    if box_format == "xyxy":
        boxes[:, 2:].sub_(boxes[:, :2])
    elif box_format == "cxcywh":
        boxes[:, :2].sub_(boxes[:, 2:] / 2)
    return boxes


def _read_padded(name: str, boxes: Any, labels_name: str, labels: Any, box_format: str) -> Rows:
    box_format, boxes = _format_of(name, boxes, box_format), _tensor(name, boxes)
    if boxes.dim() != 3 or boxes.shape[2] != 4:
        refuse(name, "have shape [B, N, 4]", list(boxes.shape))
    count, size = boxes.shape[:2]
    labels = _labels(labels_name, labels, (count, size)).flatten().long()
    images = torch.arange(count, device=boxes.device)[:, None].expand(count, size).flatten()
    return Rows(count, images, boxes.flatten(0, 1).double(), labels, {}, box_format)


def _read_dicts(name: str, images: Sequence[Any], box_format: str) -> tuple[Rows, list[int]]:
    sizes, boxes, labels, formats = [], [], [], []
    for i, image in enumerate(images):
        path = f"{name}[{i}]['boxes']"
        given = _entry(name, i, image, "boxes")
        own_format, values = _format_of(path, given, box_format), _tensor(path, given)
        if values.numel() and (values.dim() != 2 or values.shape[1] != 4):
            refuse(path, "have shape [N, 4]", list(values.shape))
        sizes.append(values.numel() // 4)
        column = _labels(f"{name}[{i}]['labels']", _entry(name, i, image, "labels"), sizes[-1:])
        if sizes[-1]:
            boxes.append(values)
            labels.append(column)
            formats.append(own_format)

    # Joining first is faster, but mixed dtypes could be promoted to one that rounds some boxes.
    if len({(part.dtype, own) for part, own in zip(boxes, formats, strict=True)}) == 1:
        box_format = formats[0]
    else:
        boxes, box_format = list(map(_as_xywh, boxes, formats)), "xywh"
    device = boxes[0].device if boxes else torch.device("cpu")
    if len(sizes) == 1:
        owners = torch.zeros(sizes, dtype=torch.int64, device=device)
    else:
        counts = torch.tensor(sizes, dtype=torch.int64, device=device)
        owners = torch.repeat_interleave(counts, output_size=sum(sizes))
    rows = Rows(
        len(images),
        owners,
        _chained(boxes, device, torch.float64, 4).double(),
        _chained(labels, device, torch.int64).long(),
        {},
        box_format,
    )
    return rows, sizes

"""Each image's objects, stacked into the padded tensors that multibox_target takes."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ._dtypes import compute_dtype
from ._extension import has_kernels_for, ops, with_value_errors
from ._transforms import is_transformed

_pad_targets = with_value_errors(ops._pad_targets.default)
_MAX_ROWS = 2**28


def _image_objects(target: Mapping[str, Tensor], name: str) -> tuple[Tensor, Tensor]:
    if not isinstance(target, Mapping):
        raise ValueError(f"pad_targets: {name} must be a dict, got {type(target).__name__}")
    for key in ("boxes", "labels"):
        if not isinstance(target.get(key), Tensor):
            actual = type(target[key]).__name__ if key in target else "no such key"
            raise ValueError(f"pad_targets: {name}['{key}'] must be a tensor, got {actual}")
    boxes, labels = target["boxes"], target["labels"]
    if boxes.numel() == 0 and labels.numel() == 0:  # torch.tensor([]) is [0] and float32
        return boxes.new_empty(0, 4), labels.new_empty(0, dtype=torch.int64)
    if boxes.dim() != 2 or boxes.shape[1] != 4:
        raise ValueError(
            f"pad_targets: {name}['boxes'] must have shape [G, 4], got {list(boxes.shape)}"
        )
    if labels.shape != boxes.shape[:1]:
        raise ValueError(
            f"pad_targets: {name}['labels'] must have shape [G={len(boxes)}], "
            f"got {list(labels.shape)}"
        )
    if labels.is_floating_point() or labels.is_complex() or labels.dtype == torch.bool:
        raise ValueError(
            f"pad_targets: {name}['labels'] must have an integer dtype (convert it with .long()), "
            f"got {labels.dtype}"
        )
    return _as_corners(boxes, name), labels.long()


def _as_corners(boxes: Tensor, name: str) -> Tensor:
    """Floating xyxy. torchvision's BoundingBoxes state their own format."""
    box_format = boxes.format.name if hasattr(boxes, "format") else "XYXY"
    boxes = boxes.to(compute_dtype(boxes))
    if type(boxes) is not Tensor and not torch.compiler.is_compiling():
        boxes = boxes.as_subclass(Tensor)
    if box_format == "XYXY":
        return boxes
    point, size = boxes.split(2, -1)
    if box_format == "XYWH":
        return torch.cat([point, point + size], -1)
    if box_format == "CXCYWH":
        return torch.cat([point - size / 2, point + size / 2], -1)
    raise ValueError(f"pad_targets: {name}['boxes'] must be XYXY, XYWH or CXCYWH, got {box_format}")


def _pad_at_once(targets: Sequence[Mapping[str, Tensor]]) -> tuple[Tensor, Tensor] | None:
    """One call for the whole batch. None if an image needs converting, a gradient or an error."""
    try:
        boxes: list[Any] = [one.get("boxes") for one in targets]
        labels = [one.get("labels") for one in targets]
        formats = {getattr(tensor, "format", None) for tensor in boxes}
        with torch._C.DisableTorchFunctionSubclass():
            if (
                has_kernels_for(boxes[0])
                and all(one is None or one.name == "XYXY" for one in formats)
                and not torch._C._any_requires_grad(boxes)
            ):
                return _pad_targets(boxes, labels)
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError):
        pass
    return None


def _stack_padded(tensors: list[Tensor], value: int) -> Tensor:
    """pad_sequence as one copy, where that makes one per tensor."""
    if torch.compiler.is_compiling():
        return pad_sequence(tensors, batch_first=True, padding_value=value)
    counts = [tensor.shape[0] for tensor in tensors]
    if (rows := len(counts) * max(counts)) > _MAX_ROWS:
        raise ValueError(
            f"pad_targets: the number of padded rows must be at most {_MAX_ROWS}, got {rows}"
        )
    filler = tensors[0].new_full((max(counts), *tensors[0].shape[1:]), value)
    tails = {count: filler[count:] for count in set(counts)}
    pieces = tensors * 2
    pieces[::2], pieces[1::2] = tensors, [tails[count] for count in counts]
    return torch.cat(pieces).view(len(tensors), *filler.shape)


def pad_targets(targets: Sequence[Mapping[str, Tensor]]) -> tuple[Tensor, Tensor]:
    """Stacks one dict of "boxes" [G, 4] and "labels" [G] per image, as torchvision's models take.

    Boxes are (x1, y1, x2, y2), or torchvision's `BoundingBoxes` in their own format.

    Returns:
        gt_boxes [B, G, 4] padded with 0 (float32, or float64 if an input is), and int64 gt_labels
        [B, G] padded with -1. G is the most objects in an image.

    >>> one = {"boxes": torch.tensor([[0.0, 0, 10, 10]]), "labels": torch.tensor([3])}
    >>> none = {"boxes": torch.zeros(0, 4), "labels": torch.zeros(0, dtype=torch.int64)}
    >>> pad_targets([one, none])[1]
    tensor([[ 3],
            [-1]])
    """
    if isinstance(targets, Mapping):
        raise ValueError("pad_targets: targets must be a list with one dict per image, got a dict")
    targets = list(targets)
    if not targets:
        return torch.zeros(0, 0, 4, dtype=torch.float32), torch.zeros(0, 0, dtype=torch.int64)
    eager = not (torch.compiler.is_compiling() or is_transformed())
    if eager and (padded := _pad_at_once(targets)):
        return padded

    images = [_image_objects(target, f"targets[{i}]") for i, target in enumerate(targets)]
    devices = [tensor.device for image in images for tensor in image]
    if strays := [i for i, device in enumerate(devices) if device != devices[0]]:
        raise ValueError(
            f"pad_targets: targets[{strays[0] // 2}] must be on {devices[0]} like the first boxes, "
            f"got {devices[strays[0]]}"
        )
    dtype = compute_dtype(*[boxes for boxes, _ in images])
    return (
        _stack_padded([boxes.to(dtype) for boxes, _ in images], 0),
        _stack_padded([labels for _, labels in images], -1),
    )

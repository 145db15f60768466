"""COCO files as the metric's inputs."""

import io
import os
import struct
import warnings
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from .records import sorted_ids

if TYPE_CHECKING:
    from .coco_json import Annotation, Result

_Numbering = dict[Any, int]
_IDS_SHOWN = 100


class CocoData(NamedTuple):
    """What `load_coco` read."""

    inputs: dict[str, Any]
    """Keyword arguments for `detection_metric_curves` or `detection_match`."""
    class_names: list[str]
    """By label."""


def load_coco(
    gt_path: str | os.PathLike[str],
    results_path: str | os.PathLike[str],
    *,
    device: torch.device | str = "cpu",
) -> CocoData:
    """Reads a COCO dataset and a detector's results: a list, or a dataset with scores.

    Boxes stay float64 xywh and scores float64. Categories become labels from 0, and images numbers
    from 0, each in the sorted order of their ids. A missing `area` is w * h.

    As in pycocotools, entries are left out if the dataset does not list their category, and so are
    annotations of an image that it does not list; a warning counts them. A result for such an
    image, or a malformed entry, raises a ValueError that names the file and the entry.
    """
    from .coco_json import read_dataset

    dataset = read_dataset(Path(gt_path))
    names = {c.id: str(c.id if c.name is None else c.name) for c in dataset.categories}
    images, labels = _numbering([image.id for image in dataset.images]), _numbering(names)
    class_names = [names[category] for category in labels]

    preds, root = _read_preds(Path(results_path), images, labels)
    if (preds["images"] < 0).any():
        row = int((preds["images"] < 0).nonzero()[0])
        ids = _unlisted(images, preds["images"][row : row + 1])
        raise ValueError(
            f"{results_path}: image_id {ids[0]!r} at `{root}[{row}]` is not among the images of "
            f"{gt_path}{_hint(images, ids)}"
        )
    gts = _gt_columns(dataset.annotations, images, labels)
    _check_finite(preds["boxes"], results_path, root, "bbox")
    _check_finite(preds["scores"][:, None], results_path, root, "score")
    _check_finite(gts["boxes"], gt_path, "$.annotations", "bbox")

    inputs: dict[str, Any] = {"num_classes": len(class_names), "box_format": "xywh"}
    for side, columns, what in (
        ("pred", preds, f"detections of {results_path}"),
        ("gt", gts, f"annotations of {gt_path}"),
    ):
        columns = _only_listed(columns, "labels", labels, f"{what} whose category_id")
        columns = _only_listed(columns, "images", images, f"{what} whose image_id")
        inputs |= {f"{side}_{key}": column.to(device) for key, column in columns.items()}
    return CocoData(inputs, class_names)


def _numbering(ids: Iterable[Any]) -> _Numbering:
    """Each id's place in their sorted order. Other ids get negative numbers when looked up."""
    places = {value: place for place, value in enumerate(sorted_ids(ids))}
    return defaultdict(count(-1 - len(places), -1).__next__, places)


def _unlisted(numbering: _Numbering, numbers: Tensor) -> list[Any]:
    ids = list(numbering)
    return sorted_ids(ids[-1 - number] for number in numbers[numbers < 0].unique().tolist())


def _hint(numbering: _Numbering, unlisted: list[Any]) -> str:
    listed = {str(value) for value, number in numbering.items() if number >= 0}
    mixed = listed.intersection(map(str, unlisted))
    return " (the same id is a string in one place and a number in the other)" if mixed else ""


def _read_preds(
    path: Path, images: _Numbering, labels: _Numbering
) -> tuple[dict[str, Tensor], str]:
    from .coco_json import read_results

    stream = io.BytesIO()
    pack = _row_format(1).pack
    write: Any = stream.write

    def visit(row: "Result") -> None:
        x, y, w, h = row.bbox
        write(pack(images[row.image_id], labels[row.category_id], x, y, w, h, row.score))
        del row.image_id, row.bbox, row.score

    size, root = read_results(path, visit)
    write = None  # `visit` lives until the next garbage collection, and the stream need not
    return _columns(stream, size, "scores"), root


def _gt_columns(
    rows: Sequence["Annotation"], images: _Numbering, labels: _Numbering
) -> dict[str, Tensor]:
    stream = io.BytesIO()
    pack, write = _row_format(2).pack, stream.write
    for row in rows:
        (x, y, w, h), image, label = row.bbox, images[row.image_id], labels[row.category_id]
        area = w * h if row.area is None else row.area
        write(pack(image, label, x, y, w, h, area, row.iscrowd or 0))
    columns = _columns(stream, len(rows), "area", "crowd")
    return columns | {"crowd": columns["crowd"].bool()}


def _row_format(extras: int) -> struct.Struct:
    """An image, a label, a box and further numbers. Packing is far faster than torch.tensor."""
    return struct.Struct(f"2q{4 + extras}d")


def _columns(stream: io.BytesIO, size: int, *extras: str) -> dict[str, Tensor]:
    """Of the last `size` rows: where a file repeats a key, its last list counts."""
    data, dtype = stream.getbuffer(), torch.float64
    values = (
        torch.frombuffer(data, dtype=dtype) if data else torch.empty(0, dtype=dtype, device="cpu")
    )
    table = values.view(-1, 6 + len(extras))
    table = table[len(table) - size :]
    ids = table.view(torch.int64)
    columns = {"images": ids[:, 0], "labels": ids[:, 1], "boxes": table[:, 2:6]}
    columns |= {name: table[:, 6 + i] for i, name in enumerate(extras)}
    return {name: column.clone() for name, column in columns.items()}


def _check_finite(rows: Tensor, path: object, root: str, field: str) -> None:
    """JSON has no NaN, but numbers may come as strings."""
    if not rows.sum().isfinite() and len(bad := (~rows.isfinite()).nonzero()):
        raise ValueError(f"{path}: `{root}[{int(bad[0, 0])}].{field}` must be finite")


def _only_listed(
    columns: dict[str, Tensor], key: str, numbering: _Numbering, what: str
) -> dict[str, Tensor]:
    listed = columns[key] >= 0
    if listed.all():
        return columns
    ids = _unlisted(numbering, columns[key])
    shown = ", ".join(map(repr, ids[:_IDS_SHOWN])) + ", ..." * (len(ids) > _IDS_SHOWN)
    message = f"left out {int((~listed).sum())} {what} the ground truth does not list: {shown}"
    warnings.warn(message + _hint(numbering, ids), stacklevel=3)
    return {name: column[listed] for name, column in columns.items()}

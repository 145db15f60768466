"""COCO's grids, and the metric's options as the plain tuples that ops and results hold."""

from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from typing import Any

import torch

Grid = float | Iterable[float]
Ranges = Iterable[Sequence[float]]
Caps = int | Iterable[int]
ClassNames = Sequence[str] | Mapping[int, str]

# Bit for bit NumPy's linspace, as in pycocotools. Rounder values would change results.
COCO_IOU = (0.5, 0.55, 0.6, 0.65, 0.7, 0.75, 0.8, 0.85, 0.8999999999999999, 0.95)
COCO_RECALL = tuple(k * 0.01 for k in range(101))
COCO_AREAS = ((0.0, 1e10), (0.0, 32.0**2), (32.0**2, 96.0**2), (96.0**2, 1e10))
COCO_CAPS = (1, 10, 100)
ONE_CUT = (0.0,)
AREA_NAMES = ("all", "small", "medium", "large")
_COCO_ENDS = tuple(end for pair in COCO_AREAS for end in pair)

# The ops' own defaults. The functions below keep them the same objects, which calls leave out.
DEFAULTS = {
    "box_format": "xyxy",
    "pixel_offset": 0,
    "iou_thresholds": COCO_IOU,
    "area_ranges": _COCO_ENDS,
    "max_det": 100,
    "matching": "coco",
    "max_dets": COCO_CAPS,
    "recall_thresholds": COCO_RECALL,
    "score_thresholds": ONE_CUT,
    "rank_curves": False,
}


def _is(values: Any, default: Any) -> bool:
    return not torch.compiler.is_compiling() and values is default


def _listed(values: Any) -> Any:
    if isinstance(values, tuple):
        return values
    values = values.tolist() if hasattr(values, "tolist") else values
    return [values] if isinstance(values, int | float | Real) else values


def as_grid(op: str, name: str, values: Grid | None) -> tuple[float, ...]:
    if isinstance(values, tuple) and _is(values, DEFAULTS.get(name)):
        return values
    try:
        return () if values is None else tuple(map(float, _listed(values)))
    except (TypeError, ValueError):
        raise ValueError(f"{op}: {name} must be a sequence of numbers, got {values!r}") from None


def as_ranges(op: str, ranges: Ranges | None) -> tuple[tuple[float, float], ...]:
    if _is(ranges, COCO_AREAS):
        return COCO_AREAS
    try:
        return () if ranges is None else tuple([(float(a), float(b)) for a, b in _listed(ranges)])
    except (TypeError, ValueError):
        raise ValueError(f"{op}: area_ranges must be (low, high) pairs, got {ranges!r}") from None


def as_caps(op: str, caps: Caps | None) -> tuple[int, ...]:
    if _is(caps, COCO_CAPS):
        return COCO_CAPS
    values = as_grid(op, "max_dets", caps)
    if not all(value % 1 == 0 and abs(value) < 2**63 for value in values):
        raise ValueError(f"{op}: max_dets must be int64 integers or None, got {caps!r}")
    return tuple([int(value) for value in values])


def as_names(names: ClassNames | None) -> tuple[tuple[int, str], ...]:
    if names is None:
        return ()
    pairs = names.items() if isinstance(names, Mapping) else enumerate(names)
    try:
        return tuple([(int(label), str(name)) for label, name in pairs])
    except (TypeError, ValueError):
        raise ValueError(
            f"class_names must be a list of names or a dict from labels to names, got {names!r:.60}"
        ) from None


def flattened(ranges: Ranges) -> tuple[float, ...]:
    return _COCO_ENDS if _is(ranges, COCO_AREAS) else tuple([end for r in ranges for end in r])

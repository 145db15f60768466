"""COCO's summary statistics: which entries of `ap` and `ar` each one averages."""

import math
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from .._calls import quickest_call
from .._extension import ops, register
from .options import AREA_NAMES, COCO_AREAS

if TYPE_CHECKING:
    from .curves import Settings


class Statistic(NamedTuple):
    """A mean of `ap` or `ar` over the classes that have ground truth."""

    key: str
    value: float
    iou_threshold: float | None  # None for the mean over all of them
    area: str | None  # None for the first range
    cap: int | None


# Each statistic without its value, and its entries in the flat means [2, T, S, M].
_Plan = list[tuple[Statistic, slice]]
_latest_plan: dict[object, _Plan] = {}
_class_means = quickest_call(ops._class_means.default, {})


@register("_class_means")
def _fake_class_means(ap: Tensor, ar: Tensor) -> Tensor:
    thresholds, _, ranges, caps = ap.shape
    return ap.new_empty(2 * thresholds * ranges * caps)


def summarise(ap: Tensor, ar: Tensor, settings: "Settings") -> dict[str, float]:
    # On the CPU, so that every device gives the same bits.
    tables = ap.cpu().double().contiguous(), ar.cpu().double().contiguous()
    means = _class_means(tables, ()).tolist()
    return {
        statistic.key: math.fsum(terms) / len(terms) if (terms := means[entries]) else math.nan
        for statistic, entries in _plan(ap.shape, settings)
    }


def statistics(ap: Tensor, ar: Tensor, settings: "Settings") -> list[Statistic]:
    values = summarise(ap, ar, settings)
    return [s._replace(value=values[s.key]) for s, _ in _plan(ap.shape, settings)]


def _plan(shape: torch.Size, settings: "Settings") -> _Plan:
    # torch.compile would warn about functools.lru_cache.
    key = shape, settings[:3]
    if (plan := _latest_plan.get(key)) is None:
        _latest_plan.clear()
        plan = _latest_plan[key] = _make_plan(shape, settings)
    return plan


def _make_plan(shape: torch.Size, settings: "Settings") -> _Plan:
    num_thresholds, _, num_ranges, num_caps = shape
    step, last = num_ranges * num_caps, settings.largest_cap_index()
    caps = settings.max_dets or (None,)
    sizes = dict(zip(AREA_NAMES[1:], COCO_AREAS[1:], strict=True))

    def mean(
        key: str, iou: float | None = None, area: str | None = None, m: int = last
    ) -> tuple[Statistic, slice]:
        statistic = Statistic(key, math.nan, iou, area, caps[m])
        t = 0 if iou is None else settings.threshold_index(iou)
        if t is None or (area and sizes[area] not in settings.area_ranges):
            return statistic, slice(0, 0)
        s = settings.area_ranges.index(sizes[area]) if area else 0
        start = (key.startswith("mar") * num_thresholds + t) * step + s * num_caps + m
        return statistic, slice(start, start + (num_thresholds if iou is None else 1) * step, step)

    return [
        mean("map"),
        mean("map_50", 0.5),
        mean("map_75", 0.75),
        *(mean(f"map_{area}", area=area) for area in sizes),
        *(mean("mar" if cap is None else f"mar_{cap}", m=m) for m, cap in enumerate(caps)),
        *(mean(f"mar_{area}", area=area) for area in sizes),
    ]

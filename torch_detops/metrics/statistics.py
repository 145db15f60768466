"""COCO's summary statistics: which entries of `ap` and `ar` each one averages."""

import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .options import AREA_NAMES, COCO_AREAS, Settings


class Statistic(NamedTuple):
    """A mean of `ap` or `ar` over the classes that have ground truth."""

    key: str
    value: float
    iou_threshold: float | None  # None for the mean over all of them
    area: str | None  # None for the first range
    cap: int | None


def summarise(ap: Tensor, ar: Tensor, settings: Settings) -> dict[str, float]:
    # On the CPU, so that every device gives the same bits.
    ap, ar = ap.cpu(), ar.cpu()
    sums = torch.cat([ap.nansum(1), ar.nansum(1)]).flatten().tolist()
    first = ap[0]  # a class without ground truth is NaN at every threshold, in both
    classes = (first == first).sum(0).flatten().tolist()
    summary = {}
    for statistic, entries in _plan(ap.shape, *settings[:3]):
        terms = sums[entries]
        count = len(terms) * classes[entries.start % len(classes)]
        summary[statistic.key] = math.fsum(terms) / count if count else math.nan
    return summary


def statistics(ap: Tensor, ar: Tensor, settings: Settings) -> list[Statistic]:
    values = summarise(ap, ar, settings)
    return [s._replace(value=values[s.key]) for s, _ in _plan(ap.shape, *settings[:3])]


@functools.lru_cache(maxsize=16)
def _plan(
    shape: torch.Size, ious: Any, ranges: Any, max_dets: Any
) -> list[tuple[Statistic, slice]]:
    """Each statistic without its value, and its entries in the flat sums [2, T, S, M]."""
    settings = Settings(ious, ranges, max_dets, ())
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

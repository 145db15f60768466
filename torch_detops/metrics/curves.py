"""The metric's result."""

import json
import math
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from .._dtypes import compute_dtype
from .best_f1 import BestF1, find_best_f1
from .options import ClassNames, as_names
from .statistics import Statistic, statistics, summarise
from .table import format_table

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# Wide enough for a grid that was made in float32.
_SAME_THRESHOLD = 1e-6
_PR_FIELDS = ("pr_curve", "pr_scores")


class Settings(NamedTuple):
    """What the axes of a result stand for. An empty tuple is the option's None."""

    iou_thresholds: tuple[float, ...]
    area_ranges: tuple[tuple[float, float], ...]
    max_dets: tuple[int, ...]
    class_names: tuple[tuple[int, str], ...]

    def threshold_index(self, iou_threshold: float) -> int | None:
        distances = [abs(value - iou_threshold) for value in self.iou_thresholds]
        nearest = min(distances, default=math.inf)
        return distances.index(nearest) if nearest <= _SAME_THRESHOLD else None

    def default_threshold_index(self) -> int:
        return self.threshold_index(0.5) or 0

    def largest_cap_index(self) -> int:
        return self.max_dets.index(max(self.max_dets)) if self.max_dets else 0


@dataclass(frozen=True, eq=False, repr=False)
class MetricCurves:
    """AP, AR, counts and curves. It prints as a table, and unpacks into its first twelve fields.

    Sizes: T IoU thresholds, R recall points, C classes, S area ranges, M caps, K score cuts and P
    predictions. Floats are float64. Counts and rank curves take the first range and the largest
    cap, and give 0 for a zero denominator. The methods wait for the device.
    """

    ap: Tensor
    """[T, C, S, M], NaN where there is no ground truth, as are the next three."""
    ar: Tensor
    """[T, C, S, M]."""
    pr_curve: Tensor
    """[T, R, C, S, M]: the best precision at each recall or beyond."""
    pr_scores: Tensor
    """[T, R, C, S, M]: the score at which each recall is reached, or 0."""
    counts: Tensor
    """int64 [T, C, K, 3]: true positives, false positives and misses at `score >= cut`."""
    precision: Tensor
    """[T, C, K]."""
    recall: Tensor
    """[T, C, K]."""
    f1: Tensor
    """[T, C, K]."""
    order: Tensor
    """int64 [P]: rows by class and then score. Those dropped or over the cap come last."""
    class_offsets: Tensor
    """int64 [C + 1]: class c is `order[class_offsets[c]:class_offsets[c + 1]]`."""
    rank_precision: Tensor
    """[T, P] along `order`, or [T, 0] without `rank_curves`."""
    rank_recall: Tensor
    """[T, P], likewise."""
    outcome: Tensor
    """As in `Matches`, and so are the next two."""
    rank: Tensor
    num_gt: Tensor
    scores: Tensor
    """[P]: a copy of `pred_scores`, in float32 unless they were float64."""
    settings: Settings

    @staticmethod
    def of(outputs: Sequence[Tensor], scores: Tensor, settings: Settings) -> "MetricCurves":
        """Wraps what `torch.ops.torch_detops.detection_metric_curves` returned."""
        dtype = compute_dtype(scores)
        return _unflatten([*outputs, scores.detach().to(dtype, copy=True)], settings)

    def _defer_pr_curves(self, get: Callable[[], Sequence[Tensor]]) -> "MetricCurves":
        """From now on, `pr_curve` and `pr_scores` are what `get` returns."""
        for name in _PR_FIELDS:
            del vars(self)[name]
        vars(self)["_get_pr_curves"] = get
        return self

    if not TYPE_CHECKING:  # it would hide users' typos from their checkers

        def __getattr__(self, name: str) -> Tensor:
            if name not in _PR_FIELDS:
                raise AttributeError(f"'MetricCurves' object has no attribute {name!r}")
            return self._get_pr_curves()[_PR_FIELDS.index(name)]

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return tuple([getattr(self, name) for name in _TENSOR_FIELDS[:12][index]])
        return getattr(self, _TENSOR_FIELDS[:12][index])

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self[:])

    def __len__(self) -> int:
        return 12

    def __repr__(self) -> str:
        return self.table()

    def to(self, device: torch.device | str) -> "MetricCurves":
        """The same result on another device."""
        return _unflatten([tensor.to(device) for tensor in _tensors(self)], self.settings)

    def summary(self) -> dict[str, float]:
        """COCO's statistics: `map`, `map_50`, `map_75`, `map_small`, `map_medium`, `map_large`,
        `mar_<cap>` for each cap (`mar` if there is none), `mar_small`, `mar_medium`, `mar_large`.

        They take the first area range and the largest cap unless the key names another. A value is
        NaN if it has no ground truth, or if its threshold or COCO range was not asked for.
        """
        return summarise(self.ap, self.ar, self.settings)

    def statistics(self) -> list[Statistic]:
        """`summary`, with what each value stands for."""
        return statistics(self.ap, self.ar, self.settings)

    def best_f1(self, iou_threshold: float = 0.5, per_class: bool = False) -> BestF1:
        """The score threshold of highest F1, with its precision, recall and F1.

        It is exact: every distinct score is tried, and keeping `score >= threshold` reproduces the
        three values. The highest threshold wins a tie. With no prediction to count, the threshold
        is NaN and the rest are 0. It takes the first area range and the largest cap.

        Args:
            iou_threshold: One of those that were evaluated.
            per_class: Gives float64 tensors [C], and not floats from counts pooled over classes.
        """
        return find_best_f1(self, self._index_of("best_f1", iou_threshold), per_class)

    def per_class(self) -> list[dict[str, Any]]:
        """A dict for each label: `name`, `objects`, `detections`, `ap`, `ap_50`, `ap_75`, `ar`, and
        the fields of `best_f1` at IoU 0.5, or at the first threshold if that was not evaluated.

        They take the first area range and the largest cap. What is undefined is NaN.
        """
        settings, names = self.settings, dict(self.settings.class_names)
        ap, ar = (x[:, :, 0, settings.largest_cap_index()].cpu() for x in (self.ap, self.ar))
        indices = {"ap_50": settings.threshold_index(0.5), "ap_75": settings.threshold_index(0.75)}
        columns = {
            "objects": self.num_gt[0],
            "detections": self.class_offsets.diff(),
            "ap": ap.mean(0),
            **{key: ap[0] * math.nan if t is None else ap[t] for key, t in indices.items()},
            "ar": ar.mean(0),
            **find_best_f1(self, settings.default_threshold_index(), per_class=True)._asdict(),
        }
        rows = zip(*(column.tolist() for column in columns.values()), strict=True)
        return [
            {"name": names.get(label, str(label)), **dict(zip(columns, row, strict=True))}
            for label, row in enumerate(rows)
        ]

    def table(self, *, per_class: bool = True, class_names: ClassNames | None = None) -> str:
        """The statistics, the best F1, and a row for each class that has objects or predictions."""
        return format_table(self._named(class_names), per_class)

    def plot(
        self,
        path: str | os.PathLike[str] | None = None,
        *,
        iou_threshold: float | None = None,
        class_names: ClassNames | None = None,
    ) -> "Figure":
        """Draws the PR curves, and precision, recall and F1 against confidence.

        Needs the `plot` extra. The figure is not known to pyplot, so it needs no display.

        Args:
            path: Also saves the figure there, in the format of the suffix.
            iou_threshold: The default is 0.5, or the first if that was not evaluated.
        """
        from .plots import draw

        if iou_threshold is None:
            t = self.settings.default_threshold_index()
        else:
            t = self._index_of("plot", iou_threshold)
        figure = draw(self._named(class_names), t)
        if path is not None:
            figure.savefig(path)
        return figure

    def _index_of(self, method: str, iou_threshold: float) -> int:
        index = self.settings.threshold_index(iou_threshold)
        if index is None:
            known = self.settings.iou_thresholds or "(pass iou_thresholds to detection_accumulate)"
            raise ValueError(
                f"{method}: iou_threshold must be one of those evaluated {known}, "
                f"got {iou_threshold}"
            )
        return index

    def _named(self, names: ClassNames | None) -> "MetricCurves":
        if names is None:
            return self
        named = object.__new__(MetricCurves)  # `replace` would compute deferred curves
        vars(named).update(vars(self), settings=self.settings._replace(class_names=as_names(names)))
        return named


_TENSOR_FIELDS = [field.name for field in fields(MetricCurves)][:-1]


def _tensors(curves: MetricCurves) -> tuple[Tensor, ...]:
    return tuple([getattr(curves, name) for name in _TENSOR_FIELDS])


def _unflatten(tensors: Any, settings: Settings) -> MetricCurves:
    arguments: list[Any] = [*tensors, settings]
    return MetricCurves(*arguments)


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value


# An exported program then has only tensors as outputs, and stores the settings beside them.
pytree.register_pytree_node(
    MetricCurves,
    lambda curves: (list(_tensors(curves)), curves.settings),
    _unflatten,
    serialized_type_name="torch_detops.MetricCurves",
    to_dumpable_context=json.dumps,
    from_dumpable_context=lambda text: Settings(*_tuples(json.loads(text))),
    flatten_with_keys_fn=lambda curves: (
        [(pytree.GetAttrKey(name), getattr(curves, name)) for name in _TENSOR_FIELDS],
        curves.settings,
    ),
)

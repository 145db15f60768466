"""Puts off `pr_curve` and `pr_scores`: few callers read them, and they can be most of the work."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import has_torch_function_unary

from .._extension import ops
from .curves import MetricCurves

_ROWS_PER_CALL = 2048  # that cost as much to copy as the calls that copy them


def worth_deferring(
    scores: Any, num_classes: Any, caps: Sequence[int], points: Sequence[float]
) -> bool:
    """Whether this is an eager CPU call whose curves would far outweigh a copy of its rows.

    The op has not checked the arguments yet.
    """
    if torch.compiler.is_compiling() or torch._C._is_tracing():
        return False
    if type(scores) is not Tensor or not scores.is_cpu or not isinstance(num_classes, int):
        return False
    # A mode may be recording a graph, which must name the public op.
    if torch._C._len_torch_dispatch_stack() or has_torch_function_unary(scores):
        return False
    return 4 * num_classes * max(len(caps), 1) * len(points) > scores.numel() + _ROWS_PER_CALL


def completed_on_demand(
    curves: MetricCurves, preds: Sequence[Tensor], points: Sequence[float]
) -> MetricCurves:
    """`curves`, from a lean op, with what that left out computed when it is first read."""
    if curves.pr_curve.shape[1] == len(points):
        return curves
    return curves._defer_pr_curves(_PrCurves(curves, preds, points))


class _PrCurves:
    def __init__(
        self, curves: MetricCurves, preds: Sequence[Tensor], points: Sequence[float]
    ) -> None:
        # The caller may overwrite any of these in the meantime.
        rows = *preds, curves.outcome, curves.rank, curves.num_gt
        self._rows = [column.detach().clone() for column in rows]
        self._options = {"max_dets": curves.settings.max_dets, "recall_thresholds": points}
        self._inference = torch.is_inference_mode_enabled()
        self._computed: Sequence[Tensor] = ()

    def __call__(self) -> Sequence[Tensor]:
        if self._computed:
            return self._computed
        with torch.inference_mode(self._inference):
            curves = ops.detection_accumulate(*self._rows, **self._options)[2:4]
        if type(curves[0]) is Tensor:  # and not a tracer's stand-in
            self._computed = curves
        return curves

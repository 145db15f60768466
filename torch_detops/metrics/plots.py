"""A result as a picture."""

import math
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from .._extras import needs_extra
from .best_f1 import sweep
from .table import class_names, iou_text, threshold_text

with needs_extra("plot"):
    from matplotlib import font_manager, rcParams
    from matplotlib.axes import Axes
    from matplotlib.collections import LineCollection
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D

if TYPE_CHECKING:
    from .curves import MetricCurves

# The default colours run out after ten. With more classes, the best and the worst get them.
_NAMED_CLASSES = 10
_LONGEST_NAME = 28
_POINTS_PER_LINE = 1000


def draw(curves: "MetricCurves", t: int) -> Figure:
    figure = Figure(figsize=(12, 6), dpi=120, layout="constrained")
    panels = figure.subplots(1, 2)
    for axes in panels:
        axes.set_ylim(0, 1.02)
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    _draw_precision_recall(panels[0], curves, t)
    _draw_confidence(panels[1], curves, t)
    return figure


def _envelopes(curves: "MetricCurves", t: int, labels: list[int], recalls: Tensor) -> Tensor:
    """The best precision of each class at each recall or beyond, however AP was sampled."""
    classes, points = (tensor.cpu() for tensor in sweep(curves, t, per_class=True))
    bounds = torch.arange(curves.num_gt.shape[1] + 1, device="cpu")
    offsets = torch.searchsorted(classes, bounds).tolist()
    lines = recalls.new_zeros(len(labels), len(recalls))
    for line, label in zip(lines, labels, strict=True):
        _, precision, recall, _ = points[:, offsets[label] : offsets[label + 1]]
        envelope = torch.cat([precision.new_zeros(1), precision.flip(0)]).cummax(0).values.flip(0)
        line.copy_(envelope[torch.searchsorted(recall, recalls)])
    return lines


def _draw_precision_recall(axes: Axes, curves: "MetricCurves", t: int) -> None:
    axes.set(xlim=(0, 1.01), xlabel="Recall", ylabel="Precision")
    axes.set_title(f"Precision against recall at {iou_text(curves, t)}")
    ap = curves.ap[t, :, 0, curves.settings.largest_cap_index()].tolist()
    labels = sorted((c for c in range(len(ap)) if not math.isnan(ap[c])), key=lambda c: -ap[c])
    if not labels:
        axes.text(0.5, 0.5, "No ground truth", ha="center", transform=axes.transAxes)
        return
    recalls = torch.arange(501, dtype=torch.float64, device="cpu") / 500
    lines = _envelopes(curves, t, labels, recalls)
    half = _NAMED_CLASSES // 2
    others = range(half, len(labels) - half)

    mean = sum(ap[c] for c in labels) / len(labels)
    handles = axes.plot(recalls, lines.mean(0), color="black", linewidth=2.5, zorder=3)
    names = [
        name if len(name) <= _LONGEST_NAME else name[: _LONGEST_NAME - 1] + "…"
        for name in class_names(curves)
    ]
    texts = [
        f"{mean:.3f}  " + (f"mean of {len(labels)} classes" if labels[1:] else names[labels[0]])
    ]
    if others:
        points = torch.stack([recalls.expand_as(lines), lines], 2)[others].numpy()
        alpha = min(0.4, 3 / math.sqrt(len(others)))
        axes.add_collection(
            LineCollection(list(points), colors="0.6", lw=0.6, alpha=alpha, zorder=1)
        )
        handles.append(Line2D([], [], color="0.6", linewidth=0.8))
        texts.append(f"{len(others)} between the {half} best and worst")
    for i, label in enumerate(labels if labels[1:] else []):
        if i not in others:
            handles += axes.plot(recalls, lines[i], linewidth=1.3)
            texts.append(f"{ap[label]:.3f}  {names[label]}")
    if others:
        handles.insert(half + 1, handles.pop(1))
        texts.insert(half + 1, texts.pop(1))
    _add_legend(axes, handles, texts, "AP")


def _draw_confidence(axes: Axes, curves: "MetricCurves", t: int) -> None:
    axes.set(xlim=(0, 1), xlabel="Confidence threshold")
    axes.set_title(f"All classes pooled, at {iou_text(curves, t)}")
    points = sweep(curves, t, per_class=False)[1].cpu()
    if not points.shape[1]:
        axes.text(0.5, 0.5, "No detections", ha="center", transform=axes.transAxes)
        return
    peak = points[3].argmax()
    threshold, *best = points[:, peak].tolist()
    finite = points[0][points[0].isfinite()].tolist() or [0.0]
    low, high = min(finite[-1], 0), max(finite[0], 1)
    axes.set_xlim(low, high)

    # Steps narrower than a pixel are left out.
    grid = torch.linspace(-high, -low, _POINTS_PER_LINE, dtype=torch.float64, device="cpu")
    shown = torch.searchsorted(-points[0], grid).clamp(max=points.shape[1] - 1)
    cuts, *lines = points[:, torch.cat([shown, peak[None]]).unique()]
    cuts = torch.cat([cuts.clamp(low, high), cuts.new_tensor([low])])
    handles, texts = [], []
    styles = [("precision", "tab:blue", 1.5), ("recall", "tab:orange", 1.5), ("F1", "black", 2.5)]
    for line, value, (name, color, width) in zip(lines, best, styles, strict=True):
        steps = torch.cat([line, line[-1:]])
        handles += axes.step(cuts, steps, where="post", color=color, linewidth=width)
        axes.plot([threshold], [value], "o", color=color, markeredgecolor="white", zorder=4)
        texts.append(f"{value:.3f}  {name}")
    handles.append(axes.axvline(threshold, color="tab:red", linestyle="--", linewidth=1))
    texts.append(f"score >= {threshold_text(threshold, curves.scores.dtype)}")
    _add_legend(axes, handles, texts, "At the best F1")


def _add_legend(axes: Axes, handles: list[Line2D], texts: list[str], title: str) -> None:
    # Names are set afterwards, as matplotlib would read "$" as maths and a leading "_" as hidden.
    legend = axes.legend(
        handles,
        ["-"] * len(texts),
        title=title,
        loc="upper center",
        bbox_to_anchor=(0.5, -0.13),
        ncols=2,
        frameon=False,
    )
    families = _families_for("".join(texts))
    for entry, text in zip(legend.get_texts(), texts, strict=True):
        entry.set(text=text, parse_math=False, usetex=False, fontfamily=families)


def _families_for(text: str) -> list[str]:
    """The configured fonts, then installed ones for the letters that those lack."""

    def lacking(path: str, letters: set[int]) -> set[int]:
        return letters - font_manager.get_font(path).get_charmap().keys()

    families = list(rcParams["font.family"])
    missing = lacking(font_manager.findfont(font_manager.FontProperties()), set(map(ord, text)))
    for font in font_manager.fontManager.ttflist:
        # "Last Resort" claims every letter, and draws a box for each.
        usable = font.style == "normal" and font.weight == 400 and "Last Resort" not in font.name
        if missing and usable and (rest := lacking(font.fname, missing)) != missing:
            families.append(font.name)
            missing = rest
    return families

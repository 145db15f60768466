"""detection_output, one image and one candidate at a time."""

from collections import Counter

import numpy as np
import torch

from .nms import widen


def compute_dtype(*values):
    is_double = any(torch.is_tensor(value) and value.dtype == torch.float64 for value in values)
    return torch.float64 if is_double else torch.float32


def activate(scores, activation="none"):
    scores = widen(scores)
    if activation == "softmax":
        return scores.softmax(-1)
    return scores.sigmoid() if activation == "sigmoid" else scores


def _corners(centres, sizes):
    return torch.cat([centres - sizes / 2, centres + sizes / 2], -1)


def _describe(boxes, box_format):
    """Corners, centres and sizes."""
    first, second = boxes[..., :2], boxes[..., 2:]
    if box_format == "cxcywh":
        return _corners(first, second), first, second
    return boxes, (first + second) / 2, second - first


def _clip(boxes, clip_hw):
    hw = torch.as_tensor(clip_hw, dtype=boxes.dtype)
    limits = hw[..., [1, 0, 1, 0]].reshape(-1, *[1] * (boxes.dim() - 2), 4)
    return boxes.clamp(min=0).clamp(max=limits)


def decode(
    boxes,
    anchors=None,
    *,
    box_format="xyxy",
    coding="center_size",
    variances=(0.1, 0.1, 0.2, 0.2),
    max_log_scale=None,
    clip_hw=None,
):
    """Corners for every row of `boxes`, [B, N, 4] or [B, N, C, 4]. Differentiable."""
    if anchors is None:
        result = _describe(widen(boxes), box_format)[0]
        return result if clip_hw is None else _clip(result, clip_hw)

    dtype = compute_dtype(boxes, anchors, variances)
    anchors = anchors.to(dtype)
    variances = torch.as_tensor(variances, dtype=dtype, device=anchors.device).expand_as(anchors)
    if boxes.dim() == 4:
        anchors, variances = anchors[..., None, :], variances[..., None, :]
    corners, centres, sizes = _describe(anchors, box_format)
    offsets = boxes.to(dtype) * variances
    if coding == "corner":
        result = corners + offsets
    elif coding == "corner_size":
        result = corners + offsets * torch.cat([sizes, sizes], -1)
    else:
        shifts, log_scales = offsets[..., :2], offsets[..., 2:]
        if max_log_scale is not None:
            log_scales = log_scales.clamp(max=max_log_scale)
        result = _corners(centres + shifts * sizes, log_scales.exp() * sizes)
    return result if clip_hw is None else _clip(result, clip_hw)


@np.errstate(all="ignore")
def _iou(box, others):
    """Rounded after every operation, in the dtype of the boxes. `others` is [4, n]."""
    x1, y1, x2, y2 = others
    width = np.fmax(0, np.minimum(box[2], x2) - np.maximum(box[0], x1))
    height = np.fmax(0, np.minimum(box[3], y2) - np.maximum(box[1], y1))
    inter = width * height
    return inter / (((box[2] - box[0]) * (box[3] - box[1]) + (x2 - x1) * (y2 - y1)) - inter)


@np.errstate(over="ignore")
def _ranked_candidates(scores, mask, background, multi_label, score_threshold):
    """Anchors and labels, by score descending, then anchor, then label."""
    eligible = ~np.isnan(scores) & mask[:, None]
    if background is not None:
        eligible[:, background] = False
    if not multi_label:
        best = np.max(scores, axis=1, keepdims=True, where=eligible, initial=-np.inf)
        eligible &= scores == best
        eligible &= eligible.cumsum(axis=1) == 1
    if score_threshold is not None:
        eligible &= scores >= scores.dtype.type(score_threshold)
    anchors, labels = eligible.nonzero()
    order = np.lexsort((labels, anchors, -scores[anchors, labels]))
    return anchors[order], labels[order]


def _first_of_each(groups, limit):
    seen = Counter()
    chosen = np.zeros(len(groups), dtype=bool)
    for place, group in enumerate(groups.tolist()):
        seen[group] += 1
        chosen[place] = seen[group] <= limit
    return chosen


def _survivors(boxes, groups, iou_threshold, eta):
    """Yields the place of each ranked box that no earlier survivor of its group suppresses."""
    members = {group: np.flatnonzero(groups == group) for group in np.unique(groups).tolist()}
    columns = {group: boxes[places].T.copy() for group, places in members.items()}
    thresholds = dict.fromkeys(members, float(iou_threshold))
    largest_iou = np.full(len(boxes), np.nan)  # with any survivor so far; NaN exceeds nothing
    for place, group in enumerate(groups.tolist()):
        if largest_iou[place] > thresholds[group]:
            continue
        yield place
        rivals = members[group]
        largest_iou[rivals] = np.fmax(largest_iou[rivals], _iou(boxes[place], columns[group]))
        if thresholds[group] > 0.5:
            thresholds[group] *= eta


def select(
    boxes,
    scores,
    *,
    max_detections,
    score_threshold=None,
    iou_threshold=0.5,
    background=None,
    anchor_mask=None,
    multi_label=True,
    top_k=None,
    top_k_per_class=True,
    level_sizes=None,
    class_agnostic=False,
    eta=1.0,
    max_per_class=None,
):
    """The five outputs, from final corners and activated scores. Differentiable in both."""
    batch, num_anchors, num_classes = scores.shape
    if boxes.dim() == 3:
        boxes = boxes[:, :, None].expand(-1, -1, num_classes, -1)
    if anchor_mask is None:
        anchor_mask = torch.ones(batch, num_anchors, dtype=torch.bool)
    level_sizes = [num_anchors] if level_sizes is None else level_sizes
    level_of_anchor = np.repeat(np.arange(len(level_sizes)), level_sizes)

    dtype = compute_dtype(boxes, scores)
    out_boxes = torch.zeros(batch, max_detections, 4, dtype=dtype)
    out_scores = torch.zeros(batch, max_detections, dtype=dtype)
    out_labels, out_anchors = torch.full((2, batch, max_detections), -1)
    counts = torch.zeros(batch, dtype=torch.int64)
    for image in range(batch):
        anchors, labels = _ranked_candidates(
            scores[image].detach().numpy(),
            anchor_mask[image].numpy(),
            background,
            multi_label,
            score_threshold,
        )
        if top_k is not None:
            groups = level_of_anchor[anchors] * num_classes + labels * top_k_per_class
            chosen = _first_of_each(groups, top_k)
            anchors, labels = anchors[chosen], labels[chosen]

        ranked_boxes = boxes[image].detach().numpy()[anchors, labels]
        emitted, seen = [], Counter()
        for place in _survivors(ranked_boxes, labels * (not class_agnostic), iou_threshold, eta):
            if len(emitted) == max_detections:
                break
            seen[labels[place]] += 1
            if max_per_class is None or seen[labels[place]] <= max_per_class:
                emitted.append(place)

        anchors, labels = torch.from_numpy(anchors[emitted]), torch.from_numpy(labels[emitted])
        counts[image] = count = len(emitted)
        out_boxes[image, :count] = boxes[image, anchors, labels]
        out_scores[image, :count] = scores[image, anchors, labels]
        out_labels[image, :count] = labels
        out_anchors[image, :count] = anchors
    return out_boxes, out_scores, out_labels, out_anchors, counts


DECODING_OPTIONS = ("box_format", "coding", "variances", "max_log_scale", "clip_hw")


def detection_output(
    boxes, scores, anchors=None, *, activation="none", decode=decode, activate=activate, **options
):
    """`decode` and `activate` can be replaced, as two right exponentials may differ by a bit."""
    decoding = {name: options.pop(name) for name in DECODING_OPTIONS if name in options}
    return select(decode(boxes, anchors, **decoding), activate(scores, activation), **options)

"""The cases that have a target of their own, and their neighbours."""

import math
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import torchvision
from torch import Tensor
from torchvision.models.detection import RetinaNet
from torchvision.models.detection._utils import BoxCoder
from torchvision.models.detection.ssd import SSD

import torch_detops as detops
from tests import metric_scenes, scenes, target_scenes
from tests.backends import moved

from .. import bench_multibox_target
from ..data import head
from ..detections import found
from ..harness import Case, Cases, Peer

BATCH = 32
METRICS_CASE, METRICS_SECONDS_ON_AN_H100 = "metrics, 500k detections", 5e-3


def nms(
    device: torch.device,
    layout: str,
    n: int,
    target: float | None,
    labels: int = 0,
    iou: float = 0.5,
) -> Case:
    # Whole coordinates and distinct scores leave torchvision's CUDA kernel no borderline case.
    boxes = scenes.scene(layout, n)[0].round().to(device)
    boxes -= boxes.min()
    scores = torch.randperm(n, generator=scenes.generator(0)).float().to(device)
    name, inputs = "nms", [boxes, scores, iou]
    if labels:
        name, inputs = "batched_nms", [boxes, scores, torch.arange(n, device=device) % labels, iou]
    peer = Peer(partial(getattr(torchvision.ops, name), *inputs), torch.equal)
    ours = partial(getattr(detops, name), *inputs)
    return Case(ours, {"torchvision": peer}, target, lambda kept: f"{len(kept):,} kept")


def same_detections(ours: detops.Detections, theirs: list[dict[str, Tensor]]) -> bool:
    """torchvision's exp and IoU round differently, which can change a row here and there."""
    shared = 0
    for images in zip(ours.to_list(), theirs, strict=True):
        a, b = (torch.column_stack([i["labels"], i["scores"], i["boxes"] / 100]) for i in images)
        shared += int((torch.cdist(a, b, p=math.inf) < 1e-4).any(1).sum())
    rows = max(int(ours.counts.sum()), sum(len(image["scores"]) for image in theirs))
    return shared >= 0.995 * rows > 0


def detection_case(
    model: type[SSD] | type[RetinaNet], inputs: list[Tensor], side: int, **options: Any
) -> Case:
    offsets, logits, anchors = inputs
    settings = SimpleNamespace(
        box_coder=BoxCoder(tuple(1 / variance for variance in options["variances"])),
        score_thresh=options["score_threshold"],
        nms_thresh=options["iou_threshold"],
        topk_candidates=options["top_k"],
        detections_per_img=options["max_detections"],
    )
    heads: dict[str, Any] = {"bbox_regression": offsets, "cls_logits": logits}
    priors: Any = anchors
    if sizes := options.get("level_sizes"):
        heads = {name: head.split(sizes, 1) for name, head in heads.items()}
        priors = anchors.split(sizes)
    batch = len(logits)
    theirs = partial(
        model.postprocess_detections, settings, heads, [priors] * batch, [(side, side)] * batch
    )
    options |= {"clip_hw": (side, side), "max_log_scale": math.log(1000 / 16)}
    return Case(
        partial(detops.detection_output, *inputs, **options),
        {"torchvision": Peer(theirs, same_detections)},
        20 if batch == BATCH else None,
        found,
    )


def random_heads(anchors: Tensor, batch: int, classes: int, spread: float) -> list[Tensor]:
    rng = torch.Generator(anchors.device).manual_seed(0)
    normal = partial(torch.randn, batch, len(anchors), generator=rng, device=anchors.device)
    return [normal(4), normal(classes).mul_(spread), anchors]


def ssd(device: torch.device, batch: int) -> Case:
    inputs = random_heads(target_scenes.ssd300_anchors().to(device), batch, 81, 1.5)
    inputs[1][..., 0] += 6
    options = {"max_detections": 200, "score_threshold": 0.01, "iou_threshold": 0.45, "top_k": 400}
    options |= {"activation": "softmax", "background": 0, "variances": (0.1, 0.1, 0.2, 0.2)}
    return detection_case(SSD, inputs, 300, **options)


def retinanet(device: torch.device, batch: int, side: int = 640) -> Case:
    inputs = random_heads(target_scenes.retinanet_anchors(side).to(device), batch, 91, 1)
    inputs[0] /= 5
    inputs[1] -= 6
    options = {"max_detections": 300, "score_threshold": 0.05, "iou_threshold": 0.5, "top_k": 1000}
    options |= {"activation": "sigmoid", "variances": (1, 1, 1, 1), "top_k_per_class": False}
    sizes = [9 * (side >> level) ** 2 for level in range(3, 8)]
    return detection_case(RetinaNet, inputs, side, level_sizes=sizes, **options)


def yolox(device: torch.device, batch: int, score_threshold: float) -> Case:
    """Real outputs, class-major, with the photographs repeated to fill the batch."""
    data = head("yolox_nano")
    chosen = torch.arange(batch) % len(data["boxes"])
    boxes, tables = (
        data["boxes"][chosen].to(device),
        data["scores"][chosen].mT.contiguous().to(device),
    )

    def theirs() -> list[dict[str, Tensor]]:
        images = []
        for image_boxes, table in zip(boxes, tables, strict=True):
            labels, rows = torch.where(table >= score_threshold)
            candidates = {
                "boxes": image_boxes[rows],
                "scores": table[labels, rows],
                "labels": labels,
            }
            kept = torchvision.ops.batched_nms(*candidates.values(), 0.65)[:300]
            images.append({name: column[kept] for name, column in candidates.items()})
        return images

    options = {"max_detections": 300, "score_threshold": score_threshold, "iou_threshold": 0.65}
    return Case(
        partial(detops.detection_output, boxes, tables.mT, **options),
        {"torchvision": Peer(theirs, same_detections)},
        20 if batch == BATCH else None,
        found,
    )


def targets(device: torch.device, batch: int, model: str, mining: bool = False) -> Case:
    anchors, side, options = {
        "SSD": (target_scenes.ssd300_anchors(), 300, target_scenes.SSD),
        "RetinaNet": (target_scenes.retinanet_anchors(), 1024, target_scenes.RETINANET),
    }[model]
    images = target_scenes.random_targets([1 + 5 * i % 14 for i in range(batch)], side)
    anchors = anchors.to(device)
    logits = random_heads(anchors, batch, 81, 1)[1] if mining else None
    return bench_multibox_target.case(anchors, moved(images, device), options, 20, logits)


def metrics(device: torch.device, images: int) -> Case:
    inputs = moved(metric_scenes.dataset(0, images, 80, 7 * images, 100 * images, side=500), device)
    return Case(partial(detops.detection_metric_curves, **inputs), {})


def cases(device: torch.device, scale: int) -> Cases:
    """`scale` divides the sizes."""
    for n, target in (1_000, 2), (10_000, 2), (100_000, 5):
        for layout in "clustered", "scattered":
            yield f"nms, {n:,} {layout}", partial(nms, device, layout, n // scale, target)
    yield "batched_nms, 10,000 x 80", partial(nms, device, "clustered", 10_000 // scale, None, 80)
    batch = BATCH // scale
    yield "detection_output, SSD300, 1 image", partial(ssd, device, 1)
    yield "detection_output, SSD300, 32 images", partial(ssd, device, batch)
    yield "detection_output, RetinaNet 640, 32 images", partial(retinanet, device, batch)
    yield "detection_output, real YOLOX, 1 image, score 0.25", partial(yolox, device, 1, 0.25)
    yield (
        "detection_output, real YOLOX, 32 images, score 0.001",
        partial(yolox, device, batch, 0.001),
    )
    yield "multibox_target, SSD300, 32 images", partial(targets, device, batch, "SSD")
    yield "multibox_target, the same with mining", partial(targets, device, batch, "SSD", True)
    yield "multibox_target, RetinaNet, 32 images", partial(targets, device, batch, "RetinaNet")
    yield "metrics, 40k detections", partial(metrics, device, 400 // scale)
    yield METRICS_CASE, partial(metrics, device, 5000 // scale)

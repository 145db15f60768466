"""detection_output beside OpenVINO, LiteRT, ONNX Runtime and torchvision pipelines."""

from functools import partial
from typing import Any

import numpy as np
import torch
import torchvision
from torch import Tensor

import torch_detops as detops
from tests import scenes

from .data import head
from .detections import found, same_scores
from .harness import Case, Cases, Peer
from .peers import litert_ssd, onnxruntime_nms, openvino_ssd


def same_rows(ours: detops.Detections, rows: np.ndarray) -> bool:
    """OpenVINO's rows: every one of ours is among them, and there are no others."""
    rows = torch.from_numpy(rows[np.cumprod(rows[:, 0] >= 0).astype(bool)])
    for index, image in enumerate(ours.to_list()):
        mine = torch.column_stack([image["labels"], image["scores"], image["boxes"]])
        theirs = rows[rows[:, 0] == index, 1:]
        gaps = torch.cdist(mine, theirs, p=float("inf"))
        if len(mine) != len(theirs) or not (gaps < 1e-5).any(1).all():
            return False
    return True


def ssd_head(
    name: str, images: int, best_class: bool, target: float | None, **options: Any
) -> Case:
    data = head(name)
    offsets, scores, priors = data["loc"][:images], data["scores"][:images], data["priors"]
    anchors = scenes.corners(*priors.split(2, -1))
    peers = {}
    if "top_k" not in options:
        litert = litert_ssd.detection_postprocess(
            scores.shape, priors, regular=not best_class, **options
        )
        peers["LiteRT"] = Peer(lambda: litert(offsets, scores), same_scores)
    if best_class:
        options |= {"multi_label": False, "class_agnostic": True}
    else:
        openvino = openvino_ssd.detection_output(scores.shape, anchors, **options)
        peers["OpenVINO"] = Peer(lambda: openvino(offsets, scores), same_rows)
    ours = partial(detops.detection_output, offsets, scores, anchors, background=0, **options)
    return Case(ours, peers, target, found)


def yolox(score_threshold: float, target: float) -> Case:
    data = head("yolox_nano")
    boxes, class_major = data["boxes"][:3], data["scores"][:3].transpose(1, 2).contiguous()
    scores, limit, t = class_major.transpose(1, 2), 300, 0.65
    just_below = np.nextafter(np.float32(score_threshold), np.float32(0))
    onnx = onnxruntime_nms.non_max_suppression(t, just_below, limit)
    feed = boxes.numpy(), class_major.numpy()

    def same_best(ours: detops.Detections, rows: np.ndarray) -> bool:
        kept = feed[1][tuple(rows.T)]
        return same_scores(ours, [np.sort(kept[rows[:, 0] == i])[-limit:] for i in range(3)])

    def with_torchvision() -> list[Tensor]:
        results = []
        for image_boxes, table in zip(boxes, class_major, strict=True):
            (rows,) = torch.where(table.amax(0) >= score_threshold)
            table = table[:, rows]
            labels, columns = torch.where(table >= score_threshold)
            passed = table[labels, columns]
            kept = torchvision.ops.batched_nms(image_boxes[rows[columns]], passed, labels, t)
            results.append(passed[kept[:limit]])
        return results

    peers = {
        "onnxruntime": Peer(lambda: onnx(*feed), same_best),
        "torchvision": Peer(with_torchvision, same_scores),
    }
    options = {"max_detections": limit, "score_threshold": score_threshold, "iou_threshold": t}
    return Case(partial(detops.detection_output, boxes, scores, **options), peers, target, found)


def ssd300(target: float) -> Case:
    rng, count = scenes.generator(0), 8732
    anchors = scenes.corners(
        torch.rand(count, 2, generator=rng), scenes.log_uniform((count, 2), 0.07, 0.6, rng)
    )
    offsets = torch.randn(8, count, 4, generator=rng)
    logits = 1.5 * torch.randn(8, count, 81, generator=rng)
    logits[..., 0] += 6
    options = {"max_detections": 200, "score_threshold": 0.01, "iou_threshold": 0.45, "top_k": 400}
    openvino = openvino_ssd.detection_output(logits.shape, anchors, **options)

    model = torchvision.models.detection.ssdlite320_mobilenet_v3_large(
        weights_backbone=None,
        score_thresh=0.01,
        nms_thresh=0.45,
        topk_candidates=400,
        detections_per_img=200,
    )
    # Far from the image's edges, so that torchvision's clipping changes nothing.
    inputs = {"bbox_regression": offsets, "cls_logits": logits}, [anchors + 2] * 8, [(5, 5)] * 8
    peers = {
        "softmax + OpenVINO": Peer(lambda: openvino(offsets, logits.softmax(-1)), same_rows),
        "torchvision": Peer(
            lambda: model.postprocess_detections(*inputs),
            lambda ours, images: same_scores(ours, [image["scores"] for image in images]),
        ),
    }
    options |= {"activation": "softmax", "background": 0}
    return Case(
        partial(detops.detection_output, offsets, logits, anchors, **options), peers, target, found
    )


def cases() -> Cases:
    ssd = partial(ssd_head, "ssd_mobilenet_v1", max_detections=100, iou_threshold=0.6)
    faces = partial(ssd_head, "ultraface_rfb640", 3, False, max_detections=200, iou_threshold=0.3)
    yield "real SSD 3x1917x91, score 0.01", partial(ssd, 3, False, 30, score_threshold=0.01)
    yield "real SSD 3x1917x91, score 0.3", partial(ssd, 3, False, 5, score_threshold=0.3)
    yield "real SSD 1x1917x91, best class", partial(ssd, 1, True, 5, score_threshold=0.3)
    yield "real faces 3x17640x2, score 0.02", partial(faces, 5, score_threshold=0.02)
    yield (
        "real faces 3x17640x2, score 0.02, top 750",
        partial(faces, 5, score_threshold=0.02, top_k=750),
    )
    yield "real YOLOX 3x3549x80, score 0.001", partial(yolox, 0.001, 5)
    yield "real YOLOX 3x3549x80, score 0.25", partial(yolox, 0.25, 5)
    yield "SSD300 8x8732x81 logits, softmax, score 0.01", partial(ssd300, 30)

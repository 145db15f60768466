"""nms and batched_nms beside torchvision, ONNX Runtime, lsnms and powerboxes."""

from functools import partial
from typing import Any

import lsnms
import numpy as np
import torch
import torchvision
from torch import Tensor

import torch_detops as detops
from tests import scenes

from .data import head
from .harness import Case, Cases, Peer
from .peers import HAS_POWERBOXES
from .peers.onnxruntime_nms import non_max_suppression

# Past this size the peers that test every pair take seconds, and are far from the fastest.
QUADRATIC_LIMIT = 20_000


def same_boxes(ours: Tensor, theirs: Any) -> bool:
    """Peers round IoUs in their own ways, so one box in 10,000 may differ."""
    return len(np.setxor1d(ours.numpy(), np.asarray(theirs, np.int64))) <= len(ours) // 10_000


def kept(result: Tensor) -> str:
    return f"{len(result):,} kept"


def plain(boxes: Tensor, scores: Tensor, t: float, target: float | None) -> Case:
    # lsnms takes no negative coordinate, and several peers break ties in their own way.
    boxes, ranks = boxes - boxes.min(), scores.argsort(descending=True, stable=True).argsort()
    scores = (len(ranks) - ranks) / len(ranks) if len(scores.unique()) < len(scores) else scores
    box_array, score_array = boxes.numpy(), scores.numpy()
    peers = {"lsnms": Peer(lambda: lsnms.nms(box_array, score_array, t), same_boxes)}
    if len(boxes) <= QUADRATIC_LIMIT:
        onnx, feed = non_max_suppression(t), (box_array[None], score_array[None, None])
        peers |= {
            "torchvision": Peer(lambda: torchvision.ops.nms(boxes, scores, t), torch.equal),
            "onnxruntime": Peer(
                lambda: onnx(*feed), lambda ours, rows: same_boxes(ours, rows[:, 2])
            ),
        }
    if HAS_POWERBOXES:
        import powerboxes

        inputs = box_array, score_array.astype(np.float64), t, 0
        peers["powerboxes R-tree"] = Peer(partial(powerboxes.rtree_nms, *inputs), same_boxes)
        if len(boxes) <= QUADRATIC_LIMIT:
            peers["powerboxes"] = Peer(partial(powerboxes.nms, *inputs), same_boxes)
    return Case(lambda: detops.nms(boxes, scores, t), peers, target, kept)


def generated(layout: str, n: int, t: float = 0.5, target: float | None = None) -> Case:
    return plain(*scenes.scene(layout, n), t, target)


def faces(n: int, target: float) -> Case:
    data = head("ultraface_rfb640")
    best = data["scores"][0, :, 1].topk(n).indices.sort().values
    boxes = data["boxes"][0, best] * 640
    return plain(boxes, data["scores"][0, best, 1], 0.5, target)


def class_aware(target: float) -> Case:
    data = head("yolox_nano")
    image = ((data["scores"] > 0.001).sum((1, 2)) - 2300).abs().argmin()
    anchors, labels = torch.where(data["scores"][image] > 0.001)
    boxes, scores = data["boxes"][image, anchors], data["scores"][image, anchors, labels]
    # ONNX takes a dense table, in which other pairs of box and class fail the score threshold.
    dense = torch.zeros(1, int(labels.max()) + 1, len(boxes))
    dense[0, labels, torch.arange(len(boxes))] = scores
    onnx, feed = non_max_suppression(0.5, 0), (boxes[None].numpy(), dense.numpy())
    arrays = (boxes - boxes.min()).numpy(), scores.numpy(), 0.5, 0.0, labels.numpy()
    peers = {
        "onnxruntime": Peer(lambda: onnx(*feed), lambda ours, rows: same_boxes(ours, rows[:, 2])),
        "lsnms": Peer(lambda: lsnms.nms(*arrays), same_boxes),
        "torchvision": Peer(
            lambda: torchvision.ops.batched_nms(boxes, scores, labels, 0.5), same_boxes
        ),
    }
    return Case(
        lambda: detops.batched_nms(boxes, scores, labels, 0.5),
        peers,
        target,
        lambda result: f"{len(boxes):,} boxes, {kept(result)}",
    )


def cases() -> Cases:
    yield "100 clustered", partial(generated, "clustered", 100, target=1)
    yield "1k clustered", partial(generated, "clustered", 1000, target=4)
    yield "1k real faces", partial(faces, 1000, 4)
    yield "10k clustered", partial(generated, "clustered", 10_000, target=15)
    yield "17k real faces", partial(faces, 17_640, 15)
    yield "100k scattered", partial(generated, "scattered", 100_000, target=15)
    yield "1M clustered", partial(generated, "clustered", 1_000_000, target=15)
    yield "batched_nms, real YOLOX", partial(class_aware, 8)
    yield "1k scattered", partial(generated, "scattered", 1000)
    yield "10k scattered", partial(generated, "scattered", 10_000)
    yield "10k clustered, IoU 0.1", partial(generated, "clustered", 10_000, 0.1)
    yield "10k clustered, IoU 0.9", partial(generated, "clustered", 10_000, 0.9)
    yield "10k mixed sizes", partial(generated, "mixed_sizes", 10_000)

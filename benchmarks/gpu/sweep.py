"""Cases of the CPU's sweeps, with their inputs on the card."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tests.backends import moved
from tests.target_scenes import RETINANET

from .. import bench_sweep_detection_output as detection
from .. import bench_sweep_targets as targets
from .. import bench_sweep_training as training
from ..harness import Case, Cases, Peer
from .cases import nms


def on(device: torch.device, make: Callable[..., Case], *args: Any, **options: Any) -> Case:
    """The case's calls must be partials, which hold their inputs."""

    def move(call: Any) -> partial[Any]:
        return partial(call.func, *moved(call.args, device), **moved(call.keywords, device))

    def move_peer(peer: Peer) -> Peer:
        return Peer(move(peer.run), lambda *results: peer.agrees(*moved(results, "cpu")))

    case = make(*args, **options)
    peers = {name: move_peer(peer) for name, peer in case.peers.items()}
    return replace(case, ours=move(case.ours), peers=peers)


def cases(device: torch.device, scale: int) -> Cases:
    """`scale` divides the sizes."""
    batch, class_major = 32 // scale, targets.LOGIT_FORMS["class-major"]
    for layout, n in (
        ("clustered", 100),
        ("chained", 10_000),
        ("one_pile", 5000),
        ("mixed_sizes", 30_000),
    ):
        yield (
            f"nms, {n:,} {layout.replace('_', ' ')}",
            partial(nms, device, layout, n // scale, None),
        )
    for iou in 1 / 16, 15 / 16:  # exact in float32, to which torchvision rounds them on CUDA
        yield (
            f"nms, 5,000 clustered, IoU {iou}",
            partial(nms, device, "clustered", 5000 // scale, None, iou=iou),
        )

    for shape in (1, 8400, 80), (32, 8400, 1), (32, 8400, 80), (8, 900, 1200), (1, 200_000, 80):
        scaled = max(shape[0] // scale, 1), *shape[1:]
        name = f"detection_output, {'x'.join(map(str, shape))}"
        yield name, partial(on, device, detection.case, scaled)
    for name, options in {
        "float16": {"change": Tensor.half},
        "class-major": {"change": class_major},
        "best class": {"multi_label": False},
    }.items():
        make = partial(on, device, detection.case, (batch, 8400, 80), **options)
        yield f"detection_output, 32x8400x80, {name}", make
    for name, options in {
        "softmax, float64": {"activation": "softmax", "background": 0, "change": Tensor.double},
        "all scores tied": {"change": torch.zeros_like},
        "saturated scores": {"change": lambda tensor: tensor + 30 * (tensor.shape[-1] > 4)},
        "nothing passes": {"score_threshold": 0.99},
        "class-agnostic, IoU 0.05": {"class_agnostic": True, "iou_threshold": 0.05},
        "max_per_class and eta": {"max_per_class": 50, "eta": 0.9},
    }.items():
        yield f"detection_output, 2x8400x80, {name}", partial(on, device, detection.case, **options)
    make = partial(detection.backward, "softmax", (2, 8400, 80), device)
    yield "detection_output and backward, 2x8400x80, softmax", make
    yield "decode_boxes, 32x8732", partial(on, device, detection.decoding, batch, 8732)
    yield "encode_boxes, 140,000", partial(on, device, detection.encoding, 140_000 // scale)
    make = partial(on, device, detection.decoding, batch, 8732, detection.with_gradient)
    yield "decode_boxes and backward, 32x8732", make
    make = partial(on, device, detection.encoding, 140_000 // scale, detection.with_gradient)
    yield "encode_boxes and backward, 140,000", make

    yield "multibox_target, 1 image", partial(on, device, targets.assign, batch=1)
    yield (
        "multibox_target, 32 images, bipartite",
        partial(on, device, targets.bipartite, batch=batch),
    )
    yield (
        "multibox_target, 32 images of 100 objects",
        partial(on, device, targets.assign, RETINANET, batch=batch, objects=100),
    )
    yield (
        "multibox_target, 2 images, mining 1,200 classes",
        partial(on, device, targets.assign, batch=2, classes=1200),
    )
    yield "pad_targets, 32 images", partial(on, device, training.padding, batch, 7)
    for name, options in {
        "mined": {"mined": True},
        "mined, bfloat16": {"mined": True, "change": Tensor.bfloat16},
        "all anchors": {"mined": False},
        "all anchors, class-major": {"mined": False, "change": class_major},
    }.items():
        make = partial(training.loss, batch=batch, device=device, **options)
        yield f"multibox_loss and backward, 32x8732x81, {name}", make
    make = partial(training.loss, False, batch=max(4 // scale, 1), classes=1200, device=device)
    yield "multibox_loss and backward, 4x8732x1200, all anchors", make

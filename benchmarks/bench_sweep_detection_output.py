"""detection_output and decode_boxes across shapes, types, strides, options and interfaces."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torchvision
from torch import Tensor
from torchvision.models.detection._utils import BoxCoder

import torch_detops as detops
from tests import scenes
from tests.reference.detection_output import activate, decode

from .detections import found, same_scores
from .harness import Case, Cases, Peer

K = 100
# The peer lets only this many candidates into NMS, as tuned pipelines do. It is enough here.
PEER_CANDIDATES = 500


def head(batch: int, anchors: int, classes: int) -> list[Tensor]:
    """Offsets, logits and anchors."""
    rng = scenes.generator(0)
    centres = 640 * torch.rand(anchors, 2, generator=rng)
    return [
        torch.randn(batch, anchors, 4, generator=rng),
        torch.randn(batch, anchors, classes, generator=rng) - 4,
        scenes.corners(centres, scenes.log_uniform((anchors, 2), 16, 160, rng)),
    ]


def composed(
    offsets: Tensor, logits: Tensor, anchors: Tensor, **options: Any
) -> list[tuple[Tensor, Tensor]]:
    """Each image's boxes and scores, from torch and torchvision."""
    scores = activate(logits, options.get("activation", "none"))
    if options.get("background") is not None:
        scores = scores[..., 1:]
    if "anchor_mask" in options:
        scores = scores.where(options["anchor_mask"][..., None], -torch.inf)
    classes = scores.shape[-1]
    if options.get("multi_label", True):
        scores, flat = scores.flatten(1).topk(min(PEER_CANDIDATES, scores[0].numel()))
        rows, labels = flat // classes, flat % classes
    else:
        scores, labels = scores.max(-1)
        scores, rows = scores.topk(PEER_CANDIDATES)
        labels = labels.gather(1, rows)
    index = torch.arange(len(rows), device=rows.device)[:, None], rows, labels
    decoding = {
        name: options[name] for name in ("coding", "clip_hw", "max_log_scale") if name in options
    }
    boxes = decode(offsets[index[: offsets.dim() - 1]], anchors[rows], **decoding)
    if options.get("class_agnostic"):
        labels = torch.zeros_like(labels)
    results = []
    for image in zip(boxes, scores, labels, strict=True):
        if "score_threshold" in options:
            image = [tensor[image[1] >= options["score_threshold"]] for tensor in image]
        kept = torchvision.ops.batched_nms(*image, options.get("iou_threshold", 0.5))[:K]
        results.append((image[0][kept], image[1][kept]))
    return results


def agrees(ours: detops.Detections, theirs: list[tuple[Tensor, Tensor]]) -> bool:
    return same_scores(detops.Detections(*ours), [scores for _, scores in theirs])


def case(
    shape: tuple[int, int, int] = (2, 8400, 80),
    change: Callable[[Tensor], Tensor] = lambda tensor: tensor,
    ours: Callable[..., Any] = detops.detection_output,
    theirs: Callable[..., Any] = composed,
    **options: Any,
) -> Case:
    offsets, logits, anchors = head(*shape)
    if options.pop("per_class", False):
        offsets = torch.randn(*shape, 4, generator=scenes.generator(1))
    inputs = change(offsets), change(logits), anchors
    options = {"activation": "sigmoid"} | options
    peer = Peer(partial(theirs, *inputs, **options), agrees)
    run = partial(ours, *inputs, max_detections=K, **options)
    return Case(run, {"torch": peer}, describe=lambda result: found(detops.Detections(*result)))


def same_tensors(ours: Any, theirs: Any) -> bool:
    pairs = [(ours, theirs)] if torch.is_tensor(ours) else zip(ours, theirs, strict=True)
    return all(torch.allclose(a, b, rtol=1e-3, atol=1e-3) for a, b in pairs)


def backward(
    activation: str, shape: tuple[int, int, int], device: torch.device | str = "cpu"
) -> Case:
    offsets, logits, anchors = (tensor.to(device) for tensor in head(*shape))
    inputs = offsets.requires_grad_(), logits.requires_grad_()
    options = {"activation": activation, "background": 0, "clip_hw": (640, 640)}

    def ours() -> tuple[Tensor, ...]:
        result = detops.detection_output(*inputs, anchors, max_detections=K, **options)
        return torch.autograd.grad(result.boxes.sum() + result.scores.sum(), inputs)

    def theirs() -> tuple[Tensor, ...]:
        images = composed(*inputs, anchors, **options)
        return torch.autograd.grad(
            sum(boxes.sum() + scores.sum() for boxes, scores in images), inputs
        )

    return Case(ours, {"torch": Peer(theirs, same_tensors)})


def decoding(
    batch: int,
    count: int,
    wrap: Callable[..., Any] = lambda call: call,
    dtype: torch.dtype = torch.float32,
    **options: Any,
) -> Case:
    offsets, _, anchors = head(batch, count, 1)
    ours, theirs = (
        partial(wrap(call), offsets.to(dtype), anchors, **options)
        for call in (detops.decode_boxes, decode)
    )
    return Case(ours, {"torch": Peer(theirs, same_tensors)})


def encoding(count: int, wrap: Callable[..., Any] = lambda call: call) -> Case:
    boxes, anchors = (scenes.scene("one_pile", count, seed)[0] for seed in (0, 1))
    peer = Peer(partial(wrap(BoxCoder((10, 10, 5, 5)).encode_single), boxes, anchors), same_tensors)
    return Case(partial(wrap(detops.encode_boxes), boxes, anchors), {"torchvision": peer})


def with_gradient(call: Callable[..., Tensor]) -> Callable[..., tuple[Tensor, ...]]:
    def run(offsets: Tensor, *args: Any, **options: Any) -> tuple[Tensor, ...]:
        offsets = offsets.detach().requires_grad_()
        return torch.autograd.grad(call(offsets, *args, **options), offsets, offsets.detach())

    return run


def cases() -> Cases:
    for shape in (
        (1, 1, 1),
        (1, 8400, 80),
        (64, 8400, 80),
        (1, 84_000, 80),
        (2, 8400, 1),
        (2, 8400, 3),
        (2, 8400, 6),
        (2, 900, 1200),
    ):
        yield "x".join(map(str, shape)), partial(case, shape)
    for name, change in {
        "float16": Tensor.half,
        "bfloat16": Tensor.bfloat16,
        "float64": Tensor.double,
        "class-major": lambda tensor: tensor.mT.contiguous().mT,
        "class-major float16": lambda tensor: tensor.half().mT.contiguous().mT,
        "no unit stride": scenes.strided_copy,
        "all scores tied": torch.zeros_like,
        "saturated scores": lambda tensor: tensor + 30 * (tensor.shape[-1] > 4),
    }.items():
        yield f"2x8400x80, {name}", partial(case, change=change)
    softmax = {"activation": "softmax", "background": 0}
    for name, options in {
        "no activation": {"activation": "none"},
        "softmax": softmax,
        "softmax, class-major": softmax | {"change": lambda tensor: tensor.mT.contiguous().mT},
        "softmax, float64": softmax | {"change": Tensor.double},
        "nothing passes": {"score_threshold": 0.99},
        "IoU 0.05": {"iou_threshold": 0.05},
        "IoU 0.95": {"iou_threshold": 0.95},
        "best class": {"multi_label": False},
        "class-agnostic": {"class_agnostic": True},
        "per-class boxes": {"per_class": True},
        "corner coding, clipped": {"coding": "corner", "clip_hw": (480, 640)},
        "masked": {"anchor_mask": torch.arange(2 * 8400).view(2, -1) % 2 == 0},
        "top_k by level": {"top_k": 400, "level_sizes": [6400, 1600, 400]},
        "max_per_class and eta": {"max_per_class": 50, "eta": 0.9},
        "through torch.ops": {"ours": torch.ops.torch_detops.detection_output},
    }.items():
        yield f"2x8400x80, {name}", partial(case, **options)
    yield "2x8400x6, softmax", partial(case, (2, 8400, 6), **softmax)
    yield (
        "2x8400x80, compiled",
        lambda: case(ours=torch.compile(detops.detection_output), theirs=torch.compile(composed)),
    )
    for activation in "sigmoid", "softmax":
        for shape in (2, 8400, 80), (1, 1000, 21):
            yield (
                f"{'x'.join(map(str, shape))}, {activation}, with backward",
                partial(backward, activation, shape),
            )
    yield "decode_boxes 1x1000", partial(decoding, 1, 1000)
    yield "decode_boxes 16x8732", partial(decoding, 16, 8732)
    yield "decode_boxes 16x8732, float16", partial(decoding, 16, 8732, dtype=torch.float16)
    yield "decode_boxes 16x8732, corner", partial(decoding, 16, 8732, coding="corner")
    yield "decode_boxes 16x8732, compiled", partial(decoding, 16, 8732, torch.compile)
    yield "decode_boxes 1x1000, with backward", partial(decoding, 1, 1000, with_gradient)
    yield "decode_boxes 16x8732, with backward", partial(decoding, 16, 8732, with_gradient)
    for count in 1000, 140_000:
        yield f"encode_boxes {count}", partial(encoding, count)
        yield f"encode_boxes {count}, with backward", partial(encoding, count, with_gradient)

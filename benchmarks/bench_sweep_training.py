"""multibox_loss, multibox_prior and pad_targets beside their plain compositions."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from torchvision.tv_tensors import BoundingBoxes

import torch_detops as detops
from tests import target_scenes
from tests.backends import moved

from .bench_multibox_target import Images
from .bench_sweep_targets import LOGIT_FORMS, Change, same, ssd_scene
from .harness import Case, Cases, Peer


def widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def entropy(logits: Tensor, labels: Tensor) -> Tensor:
    """On CUDA, the reduction "sum" would leave all the adding to one block."""
    loss = partial(functional.cross_entropy, widened(logits), labels, ignore_index=-1)
    return loss(reduction="sum") if logits.is_cpu else loss(reduction="none").sum()


def dense_loss(offsets: Tensor, logits: Tensor, targets: detops.Targets) -> tuple[Tensor, Tensor]:
    errors = functional.smooth_l1_loss(widened(offsets), targets.loc_target, reduction="none")
    loc_loss = errors.where(targets.matched_gt[..., None] >= 0, 0).sum()
    cls_loss = entropy(logits.flatten(0, 1), targets.cls_target.flatten())
    positives = targets.num_pos.sum().clamp(min=1)
    return loc_loss / positives, cls_loss / positives


def indexed_loss(offsets: Tensor, logits: Tensor, targets: detops.Targets) -> tuple[Tensor, Tensor]:
    positive = torch.where(targets.matched_gt >= 0)
    counted = torch.where(targets.cls_target >= 0)
    loc_loss = functional.smooth_l1_loss(
        widened(offsets[positive]), targets.loc_target[positive], reduction="sum"
    )
    cls_loss = entropy(logits[counted], targets.cls_target[counted])
    positives = max(len(positive[0]), 1)
    return loc_loss / positives, cls_loss / positives


def close(ours: tuple[Tensor, ...], theirs: tuple[Tensor, ...]) -> bool:
    return all(
        (a - b).abs().max() <= max(1e-5, 2 * torch.finfo(a.dtype).eps) * b.abs().max()
        for a, b in zip(ours, theirs, strict=True)
    )


def loss(
    mined: bool,
    backward: bool = True,
    batch: int = 8,
    classes: int = 81,
    change: Change = same,
    compiled: bool = False,
    device: torch.device | str = "cpu",
) -> Case:
    anchors, images, logits = ssd_scene(batch, classes=max(classes, 2))
    boxes, labels = detops.pad_targets(images)
    mining = {"cls_logits": logits, "negative_ratio": 3} if mined else {}
    targets = detops.multibox_target(anchors, boxes, labels, **mining)
    targets.cls_target.clamp_(max=classes - 1)
    predictions = torch.randn_like(targets.loc_target), change(logits[..., :classes].contiguous())
    inputs = [tensor.to(device).detach().requires_grad_(backward) for tensor in predictions]
    targets = moved(targets, device)

    def step(function: Callable[..., tuple[Tensor, Tensor]]) -> Callable[[], tuple[Tensor, ...]]:
        function = torch.compile(function, dynamic=False) if compiled else function

        def run() -> tuple[Tensor, ...]:
            losses = function(*inputs, targets)
            return *losses, *(torch.autograd.grad(losses, inputs) if backward else ())

        return run

    torch.compiler.reset()
    peers = {"torch": Peer(step(dense_loss), close)}
    if not compiled:  # its sizes depend on the data, which breaks the graph
        peers["torch, indexed"] = Peer(step(indexed_loss), close)
    return Case(step(detops.multibox_loss), peers)


def shifted_priors(side: int, sizes: list[float], ratios: list[float]) -> Tensor:
    """As torchvision's AnchorGenerator does it."""
    shapes = [(size, ratios[0]) for size in sizes] + [(sizes[0], ratio) for ratio in ratios[1:]]
    halves = torch.tensor([(size * ratio**0.5, size / ratio**0.5) for size, ratio in shapes]) / 2
    centres = (torch.arange(side) + 0.5) * 8
    y, x = (grid.reshape(-1) for grid in torch.meshgrid(centres, centres, indexing="ij"))
    return (torch.stack([x, y, x, y], 1)[:, None] + torch.cat([-halves, halves], 1)).view(-1, 4)


def priors(side: int, per_cell: int) -> Case:
    shapes = [32.0], [1 + i / 4 for i in range(per_cell)]
    peer = Peer(partial(shifted_priors, side, *shapes), partial(torch.allclose, atol=1e-4))
    ours = partial(detops.multibox_prior, (side, side), (8 * side, 8 * side), *shapes)
    return Case(ours, {"torch": peer})


def padded_sequences(images: Images) -> tuple[Tensor, Tensor]:
    return (
        pad_sequence([image["boxes"] for image in images], batch_first=True),
        pad_sequence([image["labels"] for image in images], batch_first=True, padding_value=-1),
    )


def padding(batch: int, objects: int, change: Callable[[Tensor], Any] = same) -> Case:
    counts = [1 + (objects - 1 + 37 * i) % (2 * objects - 1) for i in range(batch)]
    images = target_scenes.random_targets(counts, 300)
    images = [image | {"boxes": change(image["boxes"])} for image in images]
    peer = Peer(partial(padded_sequences, images), lambda a, b: all(map(torch.equal, a, b)))
    return Case(partial(detops.pad_targets, images), {"pad_sequence": peer})


def cases() -> Cases:
    for mined, kind in (True, "loss, mined"), (False, "loss, all anchors"):
        yield f"{kind}, no backward", partial(loss, mined, backward=False)
        for batch in 1, 64:
            yield f"{kind}, batch {batch}, 21 classes", partial(loss, mined, True, batch, 21)
        yield f"{kind}, batch 32", partial(loss, mined, batch=32)
        for classes in 1, 2, 8, 81:
            yield f"{kind}, {classes} classes", partial(loss, mined, classes=classes)
        yield f"{kind}, 1,200 classes", partial(loss, mined, batch=1, classes=1200)
        for name, change in LOGIT_FORMS.items():
            yield f"{kind}, {name}", partial(loss, mined, change=change)
        yield f"{kind}, compiled", partial(loss, mined, compiled=True)

    for side, per_cell in (1, 1), (38, 4), (64, 9), (128, 1), (128, 9), (400, 9):
        yield f"multibox_prior, {side} x {side} x {per_cell}", partial(priors, side, per_cell)

    for batch, objects in (1, 7), (16, 7), (64, 7), (64, 300), (640, 7):
        name = f"pad_targets, {batch} images of {objects} objects"
        yield name, partial(padding, batch, objects)
    as_v2 = partial(BoundingBoxes, format="XYXY", canvas_size=(300, 300))
    yield "pad_targets, 64 images, float64", partial(padding, 64, 7, Tensor.double)
    yield "pad_targets, 64 images, BoundingBoxes", partial(padding, 64, 7, as_v2)

"""Accelerated torchvision models beside the stock ones, through the models' own methods."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torchvision.models import detection
from torchvision.models.detection.image_list import ImageList

from tests import scenes
from tests.target_scenes import RETINANET, SSD
from torch_detops import Targets
from torch_detops.integrations.torchvision import accelerate

from .bench_multibox_target import agrees, torchvision_targets
from .harness import Case, Cases, Peer

Tensors = dict[str, Tensor]

MODELS = {
    "SSD300": (detection.ssd300_vgg16, (300, 300)),
    "SSDLite": (detection.ssdlite320_mobilenet_v3_large, (320, 320)),
    "RetinaNet": (detection.retinanet_resnet50_fpn, (800, 1088)),
}


class Fixed(nn.Module):
    """Stands in for a part of the model that `accelerate` leaves alone."""

    def __init__(self, result: Any) -> None:
        super().__init__()
        self.result = result

    def forward(self, *inputs: Any) -> Any:
        return self.result


def objects(batch: int, hw: tuple[int, int]) -> list[Tensors]:
    """1 to 14 per image, of widely mixed sizes. COCO has about 7."""
    rng, side = scenes.generator(1), torch.tensor(hw[::-1])
    targets = []
    for count in torch.randint(1, 15, (batch,), generator=rng).tolist():
        sizes = scenes.log_uniform((count, 2), 0.04, 0.9, rng) * side
        origins = torch.rand(count, 2, generator=rng) * (side - sizes)
        labels = torch.randint(1, 91, (count,), generator=rng)
        targets.append({"boxes": torch.cat([origins, origins + sizes], 1), "labels": labels})
    return targets


class Setup:
    """A stock and an accelerated model whose network returns generated outputs at no cost."""

    def __init__(self, name: str, batch: int) -> None:
        build, hw = MODELS[name]
        stock, rng = build(weights_backbone=None).eval(), scenes.generator(0)
        self.images = torch.zeros(()).expand(batch, 3, *hw)
        self.targets, self.sizes = objects(batch, hw), [hw] * batch
        resized = ImageList(self.images, self.sizes)
        maps = stock.backbone.to("meta")(self.images.to("meta"))
        maps = {key: torch.zeros(()).expand(value.shape) for key, value in maps.items()}
        self.anchors = stock.anchor_generator(resized, list(maps.values()))

        # Most anchors are confidently background, as after training.
        shape = batch, len(self.anchors[0])
        logits = torch.randn(*shape, 91, generator=rng) + torch.randn(*shape, 1, generator=rng)
        if name == "RetinaNet":
            logits -= 8
        else:
            logits[..., 0] += 8
        self.head = {"cls_logits": logits, "bbox_regression": torch.randn(*shape, 4, generator=rng)}
        stock.backbone, stock.head.forward = Fixed(maps), Fixed(self.head).forward
        self.resized = resized
        self.stock, self.fast = stock, accelerate(copy.copy(stock))


def same_detections(ours: list[Tensors], theirs: list[Tensors]) -> bool:
    """Rows whose scores are a rounding error apart may change places."""
    for a, b in zip(ours, theirs, strict=True):
        if len(a["scores"]) != len(b["scores"]) or (a["scores"] - b["scores"]).abs().max() > 1e-6:
            return False
        rows = [torch.cat([d["boxes"], d["labels"][:, None]], 1) for d in (a, b)]
        if torch.cdist(*rows, p=torch.inf).amin(0).max() > 1e-3:
            return False
    return True


def same_losses(ours: Tensors, theirs: Tensors) -> bool:
    return all(torch.isclose(ours[name], loss, rtol=1e-5) for name, loss in theirs.items())


def versus_stock(
    setup: Setup, call: Callable[[Any], Any], same: Callable[..., bool], target: float | None
) -> Case:
    stock = Peer(lambda: call(setup.stock), same)
    return Case(lambda: call(setup.fast), {"torchvision": stock}, target)


def post_processing(name: str, batch: int) -> Case:
    setup = Setup(name, batch)
    arguments = setup.head, setup.anchors, setup.sizes
    return versus_stock(setup, lambda m: m.postprocess_detections(*arguments), same_detections, 30)


def after_the_network(name: str, batch: int) -> Case:
    """All of `forward` but the image transform, the backbone and the head: anchors included."""
    setup = Setup(name, batch)
    setup.stock.transform.forward = Fixed((setup.resized, None)).forward
    return versus_stock(setup, lambda model: model(setup.images), same_detections, None)


def assignment_and_loss(name: str, batch: int) -> Case:
    """SSD mines negatives inside its loss, so assignment is timed with it, through `forward`."""
    setup = Setup(name, batch)
    setup.stock.transform.forward = Fixed((setup.resized, setup.targets)).forward
    for output in setup.head.values():
        output.requires_grad_()
    # RetinaNet's focal loss takes nearly all of this time, and is composed of torch's ops.
    target = None if name == "RetinaNet" else 10
    setup.stock.train(), setup.fast.train()
    return versus_stock(
        setup, lambda model: model(setup.images, setup.targets), same_losses, target
    )


def assignment(name: str, batch: int) -> Case:
    """Matching, offsets and SSD's mining. The stock models do the last two inside their losses."""
    setup = Setup(name, batch)
    anchors, is_ssd = setup.anchors[0], name != "RetinaNet"
    logits, rules = (setup.head["cls_logits"], SSD) if is_ssd else (None, RETINANET)
    stock = functools.partial(torchvision_targets, anchors, setup.targets, logits, rules)
    ours = functools.partial(setup.fast.assign_targets, setup.targets, setup.head, anchors)
    units = torch.tensor([10, 10, 5, 5]) / torch.tensor(setup.stock.box_coder.weights)

    def same_targets(found: Targets, theirs: Any) -> bool:
        return agrees(found._replace(loc_target=found.loc_target * units), theirs)

    return Case(ours, {"torchvision": Peer(stock, same_targets)}, 10)


def cases() -> Cases:
    for title, make, sizes in [
        ("postprocess_detections", post_processing, {"SSD300": [1, 8], "SSDLite": [1, 8]}),
        ("eval, after the network", after_the_network, {"SSDLite": [1], "RetinaNet": [2]}),
        ("assign_targets", assignment, {"SSD300": [8, 32], "SSDLite": [32], "RetinaNet": [2]}),
        (
            "assignment and loss",
            assignment_and_loss,
            {"SSD300": [8, 32], "SSDLite": [32], "RetinaNet": [2]},
        ),
    ]:
        for name, batches in sizes.items():
            for batch in batches:
                yield f"{title}, {name}, batch {batch}", functools.partial(make, name, batch)

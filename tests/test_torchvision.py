"""Accelerated models against the stock ones that they were copied from."""

import copy
import functools
import io
import math

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_map
from torchvision.models import detection
from torchvision.models.detection import retinanet
from torchvision.models.detection._utils import BoxCoder, BoxLinearCoder, Matcher
from torchvision.models.detection.anchor_utils import AnchorGenerator, DefaultBoxGenerator
from torchvision.models.detection.ssd import SSD

from tests import backends, scenes
from torch_detops.integrations.torchvision import accelerate

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
NUM_CLASSES = 6


class Pyramid(nn.Module):
    """A backbone that costs nothing."""

    def __init__(self, out_channels):
        super().__init__()
        self.out_channels = out_channels
        self.levels = nn.ModuleList(nn.Conv2d(3, 8, stride, stride) for stride in (8, 16))

    def forward(self, images):
        return {str(i): level(images) for i, level in enumerate(self.levels)}


class NamedSSD(SSD):
    def name(self):
        return "mine"


class ShiftedAnchors(DefaultBoxGenerator):
    def forward(self, images, features):
        return [anchors + 3 * i for i, anchors in enumerate(super().forward(images, features))]


def small_ssd(kind=SSD, generator=DefaultBoxGenerator, **settings):
    anchors = generator([[2], [2, 3]], scales=[0.15, 0.4, 0.7])
    return kind(Pyramid([8, 8]), anchors, (96, 128), NUM_CLASSES, **settings)


def small_retinanet(**settings):
    anchors = AnchorGenerator(((16, 24), (40, 56)), ((0.5, 1, 2),) * 2)
    return detection.RetinaNet(
        Pyramid(8), NUM_CLASSES, 96, 160, anchor_generator=anchors, **settings
    )


OFFLINE = {"weights_backbone": None, "num_classes": NUM_CLASSES}
SMALL_IMAGES = {"min_size": 96, "max_size": 160}
BUILDERS = {
    "ssd300": lambda: detection.ssd300_vgg16(**OFFLINE),
    "ssdlite": lambda: detection.ssdlite320_mobilenet_v3_large(**OFFLINE),
    "retinanet v2": lambda: detection.retinanet_resnet50_fpn_v2(**OFFLINE, **SMALL_IMAGES),
    "ssd": small_ssd,
    "ssd with limits": lambda: small_ssd(topk_candidates=7, detections_per_img=10**12),
    "ssd with a fractional ratio": lambda: small_ssd(positive_fraction=0.3, iou_thresh=0.4),
    "ssd short of negatives": lambda: small_ssd(positive_fraction=0.125, iou_thresh=0.15),
    "ssd subclass, anchors per image": lambda: small_ssd(NamedSSD, ShiftedAnchors),
    "retinanet": small_retinanet,
    "retinanet with limits": lambda: small_retinanet(topk_candidates=20, score_thresh=0.6),
    "retinanet, nothing forced": lambda: small_retinanet(proposal_matcher=Matcher(0.6, 0.3)),
}
PUBLISHED, SMALL = list(BUILDERS)[:3], list(BUILDERS)[3:]


def images_and_targets():
    rng = scenes.generator(0)
    images = [torch.rand(3, *hw, generator=rng) for hw in [(200, 310), (260, 210), (220, 220)]]
    targets = [
        {"boxes": scenes.one_pile(n, rng) / 3 + 100 * torch.rand(n, 1, generator=rng) + 35}
        for n in (5, 0, 2)
    ]
    for target in targets:
        target["labels"] = torch.arange(1, len(target["boxes"]) + 1)
    return images, targets


class Recorded(nn.Module):
    """Stands in for a large backbone."""

    def __init__(self, features):
        super().__init__()
        self.features = features

    def forward(self, images):
        return self.features


@functools.cache
def stock_model(name):
    """With head weights that give varied scores: those of a fresh SSDLite all tie."""
    torch.manual_seed(0)
    model = BUILDERS[name]().eval()
    with torch.no_grad():
        if name in PUBLISHED:
            batch = model.transform(images_and_targets()[0])[0].tensors
            maps = model.backbone.to("meta")(batch.to("meta"))
            model.backbone = Recorded({key: torch.randn(maps[key].shape) for key in maps})
        for layer in model.head.modules():
            if isinstance(layer, nn.Conv2d):
                nn.init.kaiming_normal_(
                    layer.weight, nonlinearity="linear" if name in PUBLISHED else "relu"
                )
                if layer.bias is not None:
                    layer.bias.zero_()
    return model


def pair(name):
    return copy.deepcopy(stock_model(name)), accelerate(copy.deepcopy(stock_model(name)))


def rows_of(found):
    """In units of the tolerance: 1e-3 px, 1e-6 of a score, and half a label."""
    assert found["labels"].dtype == torch.int64
    columns = [1e3 * found["boxes"].double(), 1e6 * found["scores"].double(), 2 * found["labels"]]
    return torch.column_stack(columns)


def assert_same_detections(actual, expected):
    assert len(actual) == len(expected)
    for ours, theirs in zip(actual, expected, strict=True):
        assert ours.keys() == theirs.keys()
        assert len(theirs["scores"].unique()) > max(5, 0.9 * len(theirs["scores"]))
        torch.testing.assert_close(ours["scores"], theirs["scores"], rtol=0, atol=1e-6)
        # Rows whose scores are a rounding error apart may change places.
        assert torch.cdist(rows_of(theirs), rows_of(ours), p=math.inf).amin(1).max() <= 1


def assert_same_training(stock, fast, images, targets):
    expected, actual = stock.train()(images, targets), fast.train()(images, targets)
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=0)
    for losses in (expected, actual):
        sum(losses.values()).backward()
    for (name, theirs), ours in zip(stock.named_parameters(), fast.parameters(), strict=True):
        assert (ours.grad - theirs.grad).norm() <= 1e-5 * theirs.grad.norm(), name
    return expected


@pytest.mark.parametrize("name", BUILDERS)
@torch.no_grad()
def test_same_detections_and_state_dict_keys(name):
    stock, fast = pair(name)
    images, _ = images_and_targets()
    expected = stock(images)
    assert_same_detections(fast(images), expected)
    assert_same_detections(fast.detect(images).to_list(), expected)
    assert list(fast.state_dict()) == list(stock.state_dict())
    assert isinstance(fast, type(stock))


@pytest.mark.parametrize("name", BUILDERS)
def test_same_losses_and_gradients(name):
    losses = assert_same_training(*pair(name), *images_and_targets())
    assert all(loss > 0 for loss in losses.values())


@pytest.mark.cuda_only
@pytest.mark.parametrize("name", ["ssd", "ssd with a fractional ratio", "retinanet"])
def test_same_detections_and_training_on_cuda(device, name, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "enabled", False)  # it may round to TF32
    stock, fast = (model.to(device) for model in pair(name))
    images, targets = backends.moved(images_and_targets(), device)
    with torch.no_grad():
        assert_same_detections(fast(images), stock(images))
    assert_same_training(stock, fast, images, targets)


@pytest.mark.parametrize("name", ["ssd", "retinanet"])
@pytest.mark.parametrize(
    "kind", ["no objects", "a dummy label", "label 0", "outside every anchor", "float64"]
)
def test_same_training_on_unusual_targets(name, kind):
    (stock, fast), (images, targets) = pair(name), images_and_targets()
    if kind == "no objects":
        targets = [targets[1]] * 3
    elif kind == "a dummy label":
        targets[1]["labels"] = torch.zeros(1, dtype=torch.int64)
    elif kind == "label 0":
        targets[0]["labels"] -= 1
    elif kind == "outside every anchor":
        targets[2]["boxes"][0] += 5000
    else:
        stock, fast, images = stock.double(), fast.double(), [image.double() for image in images]
        targets = [target | {"boxes": target["boxes"].double()} for target in targets]
    assert_same_training(stock, fast, images, targets)


@pytest.mark.parametrize("scale", [1, 30, 3000])
def test_focal_loss_on_confident_logits_and_nan_at_ignored_anchors(scale):
    (stock, fast), (_, targets) = pair("retinanet"), images_and_targets()
    boxes = torch.cat([target["boxes"] for target in targets]).repeat(40, 1)
    anchors = [boxes + 4 * torch.randn(boxes.shape, generator=scenes.generator(0))] * len(targets)
    values = torch.randn(len(targets), len(boxes), 4 + NUM_CLASSES, generator=scenes.generator(1))
    head = {"bbox_regression": values[..., :4], "cls_logits": scale * values[..., 4:]}
    ignored = fast.assign_targets(targets, head, anchors).matched_gt == -2
    assert ignored.any()
    head["cls_logits"][ignored] = math.nan
    logits = head["cls_logits"].requires_grad_()
    losses = [m.compute_loss(targets, head, anchors)["classification"] for m in (fast, stock)]
    torch.testing.assert_close(*losses, rtol=1e-5, atol=0)
    grads = [torch.autograd.grad(loss, logits)[0] for loss in losses]
    torch.testing.assert_close(*grads, rtol=1e-5, atol=1e-8)


@pytest.mark.parametrize(
    "place", ["head", "classification head", "its class", "function", "defaults", "ignored"]
)
def test_a_focal_loss_that_the_user_replaced_is_used(monkeypatch, place):
    (stock, fast), (images, targets) = pair("retinanet"), images_and_targets()
    usual = stock.train()(images, targets)["classification"]

    def doubled(function):
        @functools.wraps(function)
        def call(*args, **options):
            return tree_map(lambda loss: 2 * loss, function(*args, **options))

        return call

    kind, function = retinanet.RetinaNetClassificationHead, retinanet.sigmoid_focal_loss
    for head in stock.head, fast.head:
        if place == "head":
            head.compute_loss = doubled(head.compute_loss)
        elif place == "classification head":
            head.classification_head.compute_loss = doubled(head.classification_head.compute_loss)
        elif place == "ignored":
            head.classification_head.BETWEEN_THRESHOLDS = -3
    if place == "its class":
        monkeypatch.setattr(kind, "compute_loss", doubled(kind.compute_loss))
    elif place == "function":
        monkeypatch.setattr(retinanet, "sigmoid_focal_loss", doubled(function))
    elif place == "defaults":
        monkeypatch.setattr(function, "__defaults__", (0.5, 1, "none"))
    changed = assert_same_training(stock, fast, images, targets)["classification"]
    assert not torch.isclose(changed, usual, rtol=1e-4)


@pytest.mark.parametrize("name", ["ssd", "retinanet"])
def test_under_autocast(name):
    (stock, fast), (images, targets) = pair(name), images_and_targets()
    with torch.autocast("cpu"):
        assert fast(images)[0]["boxes"].dtype == torch.float32
        losses, expected = fast.train()(images, targets), stock.train()(images, targets)
    torch.testing.assert_close(losses, expected, rtol=1e-4, atol=0)
    sum(losses.values()).backward()


@pytest.mark.parametrize("name", ["ssd", "retinanet"])
@torch.no_grad()
def test_the_stock_forward_can_call_our_methods(name):
    (stock, fast), (images, targets) = pair(name), images_and_targets()
    assert_same_detections(type(stock).forward(fast, images), stock(images))
    expected = stock.train()(images, targets)
    torch.testing.assert_close(type(stock).forward(fast.train(), images, targets), expected)


@pytest.mark.parametrize("name", ["ssd", "retinanet"])
@torch.no_grad()
def test_settings_changed_afterwards_apply(name):
    (stock, fast), (images, _) = pair(name), images_and_targets()
    for model in (stock, fast):
        model.score_thresh, model.nms_thresh, model.detections_per_img = 0.3, 0.2, 40
        model.box_coder = BoxCoder((8, 6, 4, 3), bbox_xform_clip=0.1)
    assert_same_detections(fast(images), stock(images))


@pytest.mark.parametrize("name", ["ssd", "retinanet"])
def test_uncapped_detections_can_be_changed_in_place(name):
    models, (images, _) = pair(name), images_and_targets()
    results = []
    for model in models:
        model.detections_per_img = None
        results.append(model(images))
        results[-1][0]["scores"] *= 0.5
    with torch.no_grad():
        assert_same_detections(results[1], results[0])


def test_anchors_follow_the_generator_and_the_image_size():
    (stock, fast), (images, targets) = pair("ssd"), images_and_targets()
    for steps, size in [(None, (128, 96)), ([9, 17], (128, 96)), ([9, 17], (64, 112))]:
        for model in (stock, fast):
            model.anchor_generator.steps, model.transform.fixed_size = steps, size
        with torch.inference_mode():
            assert_same_detections(fast(images), stock(images))
    fast(images)[0]["boxes"].sum().backward()
    fast.zero_grad()
    assert_same_training(stock, fast, images, targets)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_score_equal_to_the_threshold_is_dropped(dtype):
    head = {
        "bbox_regression": torch.zeros(1, 1, 4),
        "cls_logits": torch.zeros(1, 1, 2, dtype=dtype),
    }
    for model in pair("ssd"):
        for model.score_thresh, count in [(0.5, 0), (0.5 - torch.finfo(dtype).eps / 4, 1)]:
            head["bbox_regression"] = head["bbox_regression"].to(dtype)
            (found,) = model.postprocess_detections(head, [torch.ones(1, 4)], [(9, 9)])
            assert len(found["scores"]) == count


@pytest.mark.parametrize("name", ["ssd subclass, anchors per image", "retinanet"])
@torch.no_grad()
def test_copies_are_accelerated_and_independent(name):
    (stock, fast), (images, _) = pair(name), images_and_targets()
    assert accelerate(fast) is fast
    torch.save(fast, file := io.BytesIO())
    copies = copy.deepcopy(fast), torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for parameter in fast.parameters():
        parameter.zero_()
    for model in copies:
        assert type(model) is type(fast)
        assert_same_detections(model(images), stock(images))
    fast.load_state_dict(stock.state_dict())
    assert_same_detections(fast(images), stock(images))


class Padded(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, images):
        return self.model.detect(images)


@pytest.mark.parametrize("name", ["ssd", "retinanet"])
@torch.no_grad()
def test_export_and_compile(name):
    (stock, fast), (images, _) = pair(name), images_and_targets()
    expected, others = stock(images), [image.flip(1) for image in images]
    assert_same_detections(torch.export.export(fast, (others,)).module()(images), expected)
    padded = torch.export.export(Padded(fast), (others,)).module()
    assert_same_detections(padded(images).to_list(), expected)
    compiled = torch.compile(fast.detect, backend="aot_eager", fullgraph=True, dynamic=False)
    assert_same_detections(compiled(images).to_list(), expected)


@torch.no_grad()
def test_the_whole_model_compiles():
    (stock, fast), (images, targets) = pair("ssd"), images_and_targets()
    compiled = torch.compile(fast, backend="eager")
    assert_same_detections(compiled(images), stock(images))
    torch.testing.assert_close(compiled.train()(images, targets), stock.train()(images, targets))


class OwnPostProcessing(SSD):
    def postprocess_detections(self, *args):
        return []


def with_member(name, value):
    model = small_ssd()
    setattr(model, name, value)
    return model


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nn.Linear(1, 1), "model must be torchvision's SSD, SSDLite or .* got Linear"),
        (
            lambda: nn.DataParallel(small_ssd()),
            "model must be .*before wrapping.* got DataParallel",
        ),
        (lambda: small_ssd(OwnPostProcessing), "model.postprocess_detections must be SSD's own"),
        (lambda: with_member("compute_loss", print), "model.compute_loss must be SSD's own"),
        (
            lambda: with_member("box_coder", BoxLinearCoder()),
            "model.box_coder .* got BoxLinearCoder",
        ),
        (lambda: with_member("proposal_matcher", None), "model.proposal_matcher .* got NoneType"),
    ],
)
def test_unsupported_models(make, message):
    with pytest.raises(ValueError, match=f"^accelerate: {message}"):
        accelerate(make())


def test_bad_use_is_explained():
    model, (images, targets) = accelerate(small_ssd()), images_and_targets()
    with pytest.raises(ValueError, match=r"one dict for each of the 3 images.* got None"):
        model(images)
    targets[2]["boxes"][1] = torch.tensor([5, 5, 5, 9])
    with pytest.raises(
        ValueError, match=r"targets\[2\]\['boxes'\]\[1\] must have a positive width"
    ):
        model(images, targets)
    targets[0]["labels"][3] = -1
    with pytest.raises(ValueError, match=r"targets\[0\]\['labels'\] must not be negative, got -1"):
        model(images, targets)
    with pytest.raises(ValueError, match=r"targets\[0\]\['boxes'\] must be a tensor .* got \[4\]"):
        model(images[:1], [{"boxes": torch.ones(4), "labels": torch.ones(1).long()}])


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_scripting_is_refused():
    with pytest.raises(ValueError, match=r"use torch\.export"):
        torch.jit.script(accelerate(small_ssd()))

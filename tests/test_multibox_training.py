"""multibox_prior and pad_targets."""

import itertools
import math

import pytest
import torch
from torchvision.tv_tensors import BoundingBoxes

import torch_detops as detops
from tests import scenes, target_scenes
from tests.backends import moved


def test_priors_come_cell_by_cell_then_by_size_then_by_ratio():
    shapes = [(20, 2), (33.3, 2), (20, 1), (20, 1 / 3)]
    expected = []
    for row, column, (size, ratio) in itertools.product(range(3), range(7), shapes):
        x, y = (column + 0.5) * 200 / 7, (row + 0.5) * 100 / 3
        dx, dy = size * math.sqrt(ratio) / 2, size / math.sqrt(ratio) / 2
        expected.append([x - dx, y - dy, x + dx, y + dy])
    anchors = detops.multibox_prior((3, 7), (100, 200), [20, 33.3], [2, 1, 1 / 3])
    assert torch.equal(anchors, torch.tensor(expected)) and anchors.is_contiguous()


@pytest.mark.parametrize("columns", [91, 92, 96])
def test_priors_of_a_large_map_with_one_shape(columns):
    y, x = torch.cartesian_prod(torch.arange(100), torch.arange(columns)).unbind(1)
    expected = 8 * torch.stack([x, y, x, y], 1) + torch.tensor([-4.0, 2, 12, 6])
    assert torch.equal(
        detops.multibox_prior((100, columns), (800, 8 * columns), [8], [4]), expected
    )


def test_priors_of_an_empty_map_and_on_another_device():
    assert detops.multibox_prior((0, 7), (10, 10), [2], [1]).shape == (0, 4)
    assert detops.multibox_prior((2, 7), (10, 10), [2], [1], device="meta").is_meta


def test_priors_and_padding_compile():
    def prepare(image, targets):
        anchors = detops.multibox_prior(image[::8, ::8].shape, image.shape, [16, 24], [1, 2])
        return anchors, detops.pad_targets(targets)

    torch.compiler.reset()
    compiled = torch.compile(prepare, backend="aot_eager", fullgraph=True)
    for shape, counts in ((32, 48), (3, 0)), ((64, 40), (2, 5)):
        inputs = torch.zeros(shape), target_scenes.random_targets(counts, 32)
        torch.testing.assert_close(compiled(*inputs), prepare(*inputs), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"feature_hw": 3}, r"feature_hw must be a sequence of numbers, got 3"),
        ({"feature_hw": (3, 2.5)}, r"feature_hw must be 2 whole numbers.*got \(3, 2.5\)"),
        ({"feature_hw": (3, -1)}, r"feature_hw must be 2 whole numbers.*got \(3, -1\)"),
        ({"image_hw": (3, 30, 30)}, r"image_hw must be 2 positive.*got \(3, 30, 30\)"),
        ({"sizes": []}, r"sizes must be one or more positive, finite numbers, got \[\]"),
        ({"ratios": [1, math.nan]}, r"ratios must be one or more.*got \[1, nan\]"),
        ({"feature_hw": (10**6, 10**6)}, r"the number of anchors must be at most 268435456, got"),
    ],
)
def test_bad_priors_are_named(change, message):
    arguments = {"feature_hw": (3, 3), "image_hw": (30, 30), "sizes": [8], "ratios": [1]}
    with pytest.raises(ValueError, match=f"^multibox_prior: {message}"):
        detops.multibox_prior(**arguments | change)


def image(boxes, labels, dtype=None):
    return {"boxes": torch.tensor(boxes, dtype=dtype), "labels": torch.tensor(labels)}


@pytest.mark.parametrize("dtype", [torch.int64, torch.float16, torch.float32, torch.float64])
@pytest.mark.parametrize(
    "empty", [image([], []), {"boxes": torch.zeros(0, 4), "labels": torch.zeros(0).long()}]
)
def test_pad_targets(device, dtype, empty):
    first = image([[1, 2, 3, 4]], [7], dtype)
    first["labels"] = first["labels"].to(torch.uint8)
    last = image([[0, 0, 5, 5], [1, 1, 6, 6]], [2, 0], dtype)
    boxes, labels = detops.pad_targets(moved([first, empty, last], device))
    assert boxes.dtype == torch.promote_types(dtype, torch.float32) and labels.dtype == torch.int64
    assert boxes.tolist() == [[[1, 2, 3, 4], [0] * 4], [[0] * 4] * 2, last["boxes"].tolist()]
    assert labels.tolist() == [[7, -1], [-1, -1], [2, 0]]


@pytest.mark.parametrize("count", [0, 2])
def test_pad_targets_without_objects(count):
    boxes, labels = detops.pad_targets([image([], [])] * count)
    assert boxes.shape == (count, 0, 4) and labels.shape == (count, 0)
    assert detops.multibox_target(torch.ones(3, 4), boxes, labels).num_pos.tolist() == [0] * count


@pytest.mark.parametrize(
    ("box_format", "box"),
    [("XYXY", [2, 4, 5, 10]), ("XYWH", [2, 4, 3, 6]), ("CXCYWH", [3.5, 7, 3, 6])],
)
def test_bounding_boxes_are_read_in_their_own_format(box_format, box):
    boxes = BoundingBoxes([box], format=box_format, canvas_size=(20, 20))
    padded, _ = detops.pad_targets([{"boxes": boxes, "labels": torch.tensor([1])}])
    assert type(padded) is torch.Tensor and padded.tolist() == [[[2, 4, 5, 10]]]


@pytest.mark.parametrize(
    ("targets", "message"),
    [
        (image([], []), r"targets must be a list with one dict per image, got a dict"),
        ([torch.zeros(1, 4)], r"targets\[0\] must be a dict, got Tensor"),
        ([{"boxes": torch.zeros(1, 4)}], r"targets\[0\]\['labels'\] must be a tensor, got no such"),
        (
            [image([1, 2, 3, 4], [1])],
            r"targets\[0\]\['boxes'\] must have shape \[G, 4\], got \[4\]",
        ),
        ([image([], []), image([[0] * 4], [1, 2])], r"targets\[1\].* shape \[G=1\], got \[2\]"),
        ([image([[0] * 4], [1.5])], r".*\['labels'\] must have an integer dtype.*torch.float32"),
        (
            [image([], []), {key: value.to("meta") for key, value in image([], []).items()}],
            r"targets\[1\] must be on cpu like the first boxes, got meta",
        ),
    ],
)
def test_bad_targets_are_named(targets, message):
    with pytest.raises(ValueError, match=f"^pad_targets: {message}"):
        detops.pad_targets(targets)


@pytest.mark.parametrize("count", [1, 5, 40])
@pytest.mark.parametrize("requires_grad", [False, True])
def test_padding_any_number_of_images(device, count, requires_grad):
    images = target_scenes.random_targets([i * 7 % 5 for i in range(1, count + 1)], 100)
    images = moved(images, device)
    images[0]["boxes"] = scenes.strided_copy(images[0]["boxes"]).requires_grad_(requires_grad)
    boxes, labels = detops.pad_targets(iter(images))
    assert boxes.requires_grad == requires_grad
    assert boxes.is_contiguous() and labels.shape[1] == max(len(one["boxes"]) for one in images)
    for row_boxes, row_labels, one in zip(boxes.tolist(), labels.tolist(), images, strict=True):
        missing = len(row_labels) - len(one["labels"])
        assert row_boxes == one["boxes"].tolist() + [[0] * 4] * missing
        assert row_labels == one["labels"].tolist() + [-1] * missing

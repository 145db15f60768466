"""encode_boxes, and its agreement with multibox_target and the decoders."""

import math

import pytest
import torch
from torchvision.ops import box_convert

import torch_detops as detops
from tests import scenes, target_scenes

CODINGS = ["center_size", "corner", "corner_size"]


def boxes_like(*shape, seed, device, dtype=torch.float64):
    boxes = scenes.one_pile(math.prod(shape), scenes.generator(seed))
    return boxes.reshape(*shape, 4).to(device, dtype)


@pytest.mark.parametrize(
    ("coding", "expected"),
    [
        ("center_size", [7, -2.5, 5 * math.log(2), 5 * math.log(0.5)]),
        ("corner", [20, 0, 60, -50]),
        ("corner_size", [2, 0, 6, -2.5]),
    ],
)
def test_hand_worked(device, coding, expected):
    box, anchor = torch.tensor([[[2.0, 0, 22, 10]], [[0, 0, 10, 20]]], device=device)
    offsets = detops.encode_boxes(box, anchor, coding=coding)
    torch.testing.assert_close(offsets.cpu(), torch.tensor([expected], dtype=torch.float32))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_log_is_within_2_ulp_everywhere(device, dtype):
    info, rng = torch.finfo(dtype), scenes.generator(0)
    low, high = math.log(info.tiny * info.eps), math.log(info.max)
    uniform = torch.rand(3, 30_000, generator=rng, dtype=torch.float64)
    sweep = [(low + (high - low) * uniform[0]).exp(), 0.5 + 1.5 * uniform[1], 1 + 1e-4 * uniform[2]]
    special = torch.tensor([0, -0.0, 1, -1, math.inf, -math.inf, math.nan, info.max], dtype=dtype)
    widths = torch.cat([*sweep, special]).to(dtype)
    boxes = torch.stack([torch.zeros_like(widths)] * 2 + [widths] * 2, 1).to(device)
    anchors = boxes.new_tensor([0, 0, 1, 1]).expand_as(boxes)
    logs = detops.encode_boxes(boxes, anchors, variances=(1, 1, 1, 1))[:, 2].cpu()
    expected = widths.double().log()
    torch.testing.assert_close(logs.double(), expected, rtol=1.5 * info.eps, atol=0, equal_nan=True)


@pytest.mark.parametrize("box_format", ["xyxy", "cxcywh"])
@pytest.mark.parametrize("coding", CODINGS)
@pytest.mark.parametrize("shape", [(37,), (2, 37), (2, 37, 3), (0, 37)])
def test_decode_boxes_inverts_it(device, box_format, coding, shape):
    boxes = boxes_like(*shape, seed=0, device=device)
    anchors = box_convert(boxes_like(37, seed=1, device=device), "xyxy", box_format)
    for variances in (0.1, 0.3, 1, 2), anchors.abs() / 100:
        options = {"box_format": box_format, "coding": coding, "variances": variances}
        offsets = detops.encode_boxes(scenes.strided_copy(boxes), anchors, **options)
        torch.testing.assert_close(detops.decode_boxes(offsets, anchors, **options), boxes)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.seeded
def test_it_has_the_bits_of_loc_target(device, dtype):
    anchors = target_scenes.ssd300_anchors().to(device, dtype)
    boxes, labels = detops.pad_targets(target_scenes.random_targets([30, 9], 300))
    boxes = boxes.to(device, dtype)
    targets = detops.multibox_target(anchors, boxes, labels.to(device))
    matched = boxes.take_along_dim(targets.matched_gt.clamp(min=0)[..., None], 1)
    positive = targets.matched_gt >= 0
    assert positive.sum() > 100
    assert torch.equal(
        detops.encode_boxes(matched, anchors)[positive], targets.loc_target[positive]
    )


@pytest.mark.parametrize("box_format", ["xyxy", "cxcywh"])
@pytest.mark.parametrize("coding", CODINGS)
@pytest.mark.parametrize("shape", [(3,), (2, 3), (2, 3, 2)])
def test_gradients(device, box_format, coding, shape):
    def encode(boxes, anchors, variances=(0.1, 0.3, 1, 2)):
        options = {"box_format": box_format, "coding": coding, "variances": variances}
        return detops.encode_boxes(boxes, anchors, **options)

    boxes = boxes_like(*shape, seed=0, device=device)
    anchors = box_convert(boxes_like(3, seed=1, device=device), "xyxy", box_format)
    assert torch.autograd.gradcheck(
        encode, (boxes.requires_grad_(), anchors), check_batched_grad=True
    )
    inputs = [tensor.requires_grad_() for tensor in (boxes, anchors, 1 + anchors.abs() / 100)]
    assert torch.autograd.gradcheck(encode, inputs[:2], fast_mode=True)
    assert torch.autograd.gradcheck(encode, inputs, fast_mode=True)
    assert torch.autograd.gradgradcheck(encode, inputs, fast_mode=True)


def test_opcheck(device):
    boxes = boxes_like(2, 5, seed=0, device=device, dtype=torch.float16).requires_grad_()
    anchors = boxes_like(5, seed=1, device=device, dtype=torch.float32).requires_grad_()
    torch.library.opcheck(torch.ops.torch_detops.encode_boxes.default, (boxes, anchors))


def test_bad_input_is_named():
    with pytest.raises(ValueError, match=r"^encode_boxes: boxes must have shape .*got \[3, 5\]"):
        detops.encode_boxes(torch.zeros(3, 5), torch.zeros(3, 4))
    with pytest.raises(ValueError, match=r"^encode_boxes: anchors .* \[N=3, 4\], got \[2, 4\]"):
        detops.encode_boxes(torch.zeros(3, 4), torch.zeros(2, 4))


def test_default_targets_decode_to_the_ground_truth(device):
    anchors = target_scenes.ssd300_anchors().to(device)
    images = target_scenes.random_targets([12, 0, 1], 300)
    targets = detops.multibox_target(anchors, *(t.to(device) for t in detops.pad_targets(images)))
    scores = torch.nn.functional.one_hot(targets.cls_target, 81).float()
    detections = detops.detection_output(
        targets.loc_target, scores, anchors, max_detections=50, score_threshold=0.5, background=0
    )
    rows = targets.matched_gt.gather(1, detections.anchor_indices.clamp(min=0)).cpu()
    for found, row, image in zip(detections.to_list(), rows, images, strict=True):
        row = row[: len(found["labels"])]
        assert sorted(row.tolist()) == list(range(len(image["labels"])))
        assert torch.equal(found["labels"].cpu(), image["labels"][row])
        torch.testing.assert_close(found["boxes"].cpu(), image["boxes"][row], rtol=0, atol=1e-4)

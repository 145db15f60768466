"""The CUDA kernels of nms against the CPU's, on both sides of each tile and path boundary."""

import math

import pytest
import torch

import torch_detops as detops
from tests import scenes
from tests.backends import assert_equals_cpu

pytestmark = pytest.mark.cuda_only

WINDOW, LARGEST_COUNTED, LARGEST_SCANNED, IMAGES_PER_PASS = 4096, 8192, 32768, 4096


def batch(layout, images, n):
    boxes, scores = scenes.scene(layout, images * n)
    return boxes.reshape(images, n, 4), (scores.reshape(images, n) * 500).round()


@pytest.mark.parametrize("step", [-1, 0, 1])
@pytest.mark.parametrize("n", [32, 128, 1024, WINDOW, LARGEST_COUNTED])
def test_sizes_around_each_tile(device, n, step):
    boxes, scores = batch("clustered", 1, n + step)
    assert_equals_cpu(device, detops.nms, boxes[0], scores[0], 0.5)


def test_one_chain_through_every_warp_and_window(device):
    boxes = scenes.scene("chained", WINDOW + 100)[0]
    kept = assert_equals_cpu(device, detops.nms, boxes, torch.ones(len(boxes)), 0.5)
    assert kept.tolist() == list(range(0, len(boxes), 2))


def test_more_survivors_than_one_sweep_of_the_scan(device):
    boxes = scenes.scene("disjoint", 3 * WINDOW)[0]
    boxes = torch.cat([boxes, boxes[::97]])
    kept = assert_equals_cpu(device, detops.nms, boxes, torch.ones(len(boxes)), 0.5)
    assert len(kept) == 3 * WINDOW


@pytest.mark.parametrize("limit", [1023, 1024, 1025, WINDOW, WINDOW + 1])
def test_max_output_around_each_tile(device, limit):
    boxes, scores = scenes.scene("disjoint", WINDOW + 50)
    assert len(assert_equals_cpu(device, detops.nms, boxes, scores, 0.5, max_output=limit)) == limit


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_sorted_batch_whose_images_end_in_different_windows(device, dtype):
    boxes, scores = batch("lattice", 4, WINDOW + 300)
    labels = torch.arange(scores.numel()).reshape(scores.shape) % 3
    labels[0], labels[1, WINDOW:], labels[2, WINDOW + 1 :] = -1, -1, -1
    scores = scenes.spoil(scores.to(dtype), 0.01, scenes.generator(0))
    assert_equals_cpu(device, detops.nms_padded, boxes, scores, 0.3, labels=labels, max_output=5000)


def test_more_images_than_one_pass(device):
    boxes, scores = batch("one_pile", IMAGES_PER_PASS + 2, 3)
    assert_equals_cpu(device, detops.nms_padded, boxes, scores, 0.4, max_output=4)


@pytest.mark.parametrize(
    ("layout", "t", "num_labels", "dtype"),
    [
        ("clustered", 0.5, 1, torch.float32),
        ("lattice", 0.6, 700, torch.float64),
        ("mixed_sizes", 0, 2, torch.float32),
        ("one_pile", 0.8, 3, torch.float32),
        ("identical", math.nan, 1, torch.float32),
        ("scattered", -1, 5, torch.float32),
    ],
)
def test_sizes_that_search_a_tree(device, layout, t, num_labels, dtype):
    boxes, scores = scenes.scene(layout, LARGEST_SCANNED + 1)
    boxes = scenes.spoil(boxes.to(dtype), 0.001, scenes.generator(0))
    labels = torch.arange(len(scores)) % num_labels
    limit = 9000 if math.isnan(t) else None
    assert_equals_cpu(device, detops.nms, boxes, scores, t, labels=labels, max_output=limit)


def test_largest_size_without_a_tree(device):
    assert_equals_cpu(device, detops.nms, *scenes.scene("one_pile", LARGEST_SCANNED), 0.7)


def test_each_image_searches_its_own_tree(device):
    boxes, scores = batch("one_pile", 2, LARGEST_SCANNED + 33)
    options = {"max_output": 9000, "score_threshold": 300}
    assert_equals_cpu(device, detops.nms_padded, boxes, scores, 0.75, **options)


@pytest.mark.no_emulation
@pytest.mark.parametrize(("images", "n"), [(1, 150_000), (48, 5000)])
@pytest.mark.parametrize("layout", scenes.LAYOUTS)
def test_more_blocks_than_run_at_once(device, layout, images, n):
    assert_equals_cpu(device, detops.nms_padded, *batch(layout, images, n), 0.4, max_output=n)

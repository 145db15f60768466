"""The CUDA kernels of multibox_target against the CPU's, on both sides of each boundary."""

import math

import pytest
import torch

import torch_detops as detops
from tests import backends, scenes, target_scenes
from tests.backends import assert_equals_cpu

pytestmark = pytest.mark.cuda_only

TILE, BLOCK, MATCHING_THREADS, CUT_THREADS = 32, 256, 512, 1024
FORCES = ["bipartite", "best_anchor", "all_best", "none"]


def truth(counts, side=300):
    return detops.pad_targets(target_scenes.random_targets(counts, side, num_classes=3))


def pile(count, jitter):
    noise = torch.randn(1, count, 4, generator=scenes.generator(0))
    return torch.tensor([100.0, 80, 220, 190]) + jitter * noise, torch.ones(1, count).long()


@pytest.mark.parametrize("step", [-1, 0, 1])
@pytest.mark.parametrize("count", [TILE, BLOCK, CUT_THREADS])
@pytest.mark.parametrize("force", FORCES)
def test_anchors_around_each_tile(device, force, count, step):
    anchors = target_scenes.ssd300_anchors()[-(count + step) :]
    logits = torch.randn(3, len(anchors), 3, generator=scenes.generator(0)).round()
    options = {"force": force, "negative_ratio": 2, "min_negatives": 5, "neg_iou": 0.4}
    assert_equals_cpu(device, detops.multibox_target, anchors, *truth([7, 0, 2]), logits, **options)


@pytest.mark.parametrize("step", [-1, 0, 1])
@pytest.mark.parametrize("count", [TILE, MATCHING_THREADS])
@pytest.mark.parametrize(("force", "floor"), [("bipartite", 0.3), ("all_best", -1)])
def test_objects_around_each_tile(device, force, floor, count, step):
    anchors = target_scenes.ssd300_anchors()[::29]
    options = {"force": force, "force_min_iou": floor}
    assert_equals_cpu(device, detops.multibox_target, anchors, *truth([count + step]), **options)


@pytest.mark.parametrize("force", FORCES)
def test_first_object_after_a_tile_of_padding_and_anchors_for_each_image(device, force):
    boxes, labels = truth([TILE + 3, TILE + 3])
    labels[0, : TILE + 1] = -1
    anchors = target_scenes.ssd300_anchors()[: 2 * 70].view(2, 70, 4)
    options = {"force": force, "pos_iou": 0, "pos_inclusive": True}
    targets = assert_equals_cpu(device, detops.multibox_target, anchors, boxes, labels, **options)
    assert targets.matched_gt[0].min() == TILE + 1


@pytest.mark.parametrize("step", [0, 1])
def test_disputes_over_the_last_tile_of_a_sweep(device, step):
    anchors = target_scenes.retinanet_anchors(320)[: MATCHING_THREADS * TILE + step]
    boxes = anchors[-1].expand(1, 9, 4)
    assert_equals_cpu(device, detops.multibox_target, anchors, boxes, torch.ones(1, 9).long())


@pytest.mark.parametrize("floor", [-1, 1e-6])
def test_more_objects_in_dispute_than_anchors(device, floor):
    anchors = target_scenes.ssd300_anchors()[::150]
    options = {"force_min_iou": floor, "pos_iou": math.inf}
    targets = assert_equals_cpu(device, detops.multibox_target, anchors, *pile(90, 9), **options)
    assert (targets.num_pos.item() == len(anchors)) == (floor < 0)


@pytest.mark.parametrize("jitter", [0, 0.01, 5])
def test_a_pile_takes_a_few_searches_for_each_object(device, jitter):
    """Searching again for all the losers of each dispute would take about 50 for each."""
    inputs = target_scenes.ssd300_anchors(), *pile(100, jitter)
    before = backends.barriers()
    assert_equals_cpu(device, detops.multibox_target, *inputs, pos_iou=math.inf)
    barriers_per_search = 8
    assert backends.barriers() - before <= 3 * 100 * barriers_per_search


@pytest.mark.parametrize("classes", [3, 4, 5, 15, 16, 17, 33, 49, 96, 97, 192, 193, 385])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_classes_around_each_step_of_a_row(device, dtype, classes):
    rng = scenes.generator(classes)
    logits = scenes.spoil(torch.randn(2, 150, classes, generator=rng), 0.002, rng).to(dtype)
    boxes, labels = truth([2, 1])
    inputs = target_scenes.ssd300_anchors()[-150:], boxes, labels - 1, logits
    options = {"negative_ratio": 1, "min_negatives": 70, "background": classes - 1}
    assert_equals_cpu(device, detops.multibox_target, *inputs, **options)


@pytest.mark.no_emulation
@pytest.mark.parametrize("force", FORCES)
def test_more_blocks_than_run_at_once(device, force):
    anchors = target_scenes.ssd300_anchors()
    logits = torch.randn(64, len(anchors), 3, generator=scenes.generator(0))
    inputs = anchors, *truth(range(0, 128, 2)), logits
    assert_equals_cpu(device, detops.multibox_target, *inputs, force=force, negative_ratio=3)

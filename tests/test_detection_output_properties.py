"""detection_output on seeded random calls: equal to the reference, whatever runs it."""

import functools
import itertools
import math

import pytest
import torch

import torch_detops as detops
from tests import backends, scenes
from tests.detection_scenes import (
    CLASS_COUNTS,
    MEMORY_LAYOUTS,
    assert_same,
    describe,
    placed,
    random_call,
    run,
)
from tests.reference import detection_output as reference


def own_activation(scores, activation):
    """Every activated score, as the op reports it when nothing is dropped."""
    if activation == "none":
        return reference.activate(scores)
    batch, n, num_classes = scores.shape
    found = detops.detection_output(
        torch.zeros(batch, n, 4),
        scores,
        max_detections=n * num_classes,
        iou_threshold=1,
        activation=activation,
        background=None,
    )
    images, rows = torch.where(found.labels >= 0)
    places = images, found.anchor_indices[images, rows], found.labels[images, rows]
    activated = found.scores.new_full(scores.shape, math.nan)
    activated[places] = found.scores[images, rows]
    # The bound on the error is tested elsewhere; this one keeps the oracle from drifting.
    expected = reference.activate(scores, activation)
    torch.testing.assert_close(activated, expected, rtol=0, atol=2e-6, equal_nan=True)
    return activated


def own_decoding(boxes, anchors, **options):
    decode = reference.decode if anchors is None else detops.decode_boxes
    return decode(boxes, anchors, **options)


def with_answer(call, exact):
    """Inexact calls borrow the op's exponential, whose last bit can turn a tie."""
    borrowed = {} if exact else {"decode": own_decoding, "activate": own_activation}
    with backends.cpu_kernels():
        return call, reference.detection_output(**call, **borrowed)


@functools.cache
def small_cases(num_classes, exact):
    """Cached, so that all back ends are held to the same bits."""
    pick = scenes.picker(num_classes)
    sizes = [1, 2, 15, 16, 17, 63, 65, 150] + [300, 700] * (num_classes < 20)
    return [
        with_answer(random_call(seed, (pick([1, 2, 3]), pick(sizes), num_classes), exact), exact)
        for seed in range(1000 * num_classes, 1000 * num_classes + 20)
    ]


@pytest.mark.parametrize("exact", [True, False], ids=["exact", "rounded"])
@pytest.mark.parametrize("num_classes", CLASS_COUNTS)
@pytest.mark.seeded
def test_every_option_in_every_layout(device, num_classes, exact):
    cases = itertools.product(small_cases(num_classes, exact), MEMORY_LAYOUTS)
    for (call, expected), layout in backends.thinned(cases, 6):
        assert_same(run(device, call, layout), expected, (layout, describe(call)))


@functools.cache
def large_cases(shape):
    seeds = range(sum(shape), sum(shape) + 6)
    return [with_answer(random_call(seed, shape, seed % 2), seed % 2) for seed in seeds]


@pytest.mark.parametrize(
    "shape", [(1, 40_000, 1), (1, 30_000, 2), (2, 9_000, 5), (1, 2_000, 81), (9, 700, 17)], ids=str
)
@pytest.mark.seeded
def test_large_inputs_on_any_number_of_threads(device, set_threads, shape):
    for call, expected in large_cases(shape):
        for threads, layout in enumerate(["row-major", "class-major", "sliced"], start=1):
            for count in backends.thinned({threads, 2}, 2):
                set_threads(count)
                assert_same(run(device, call, layout), expected, (count, layout, describe(call)))


@pytest.mark.no_emulation
@pytest.mark.parametrize(("threads", "shape"), [(2, (3, 1_700, 80)), (4, (5, 19, 7_000))], ids=str)
@pytest.mark.seeded
def test_one_image_more_than_the_threads_share(device, set_threads, threads, shape):
    set_threads(threads)
    for call, expected in large_cases(shape):
        for layout in "row-major", "class-major":
            assert_same(run(device, call, layout), expected, (layout, describe(call)))


@functools.cache
def crowded_case(order, options):
    """The best anchors repeat five boxes, so most of the output lies deep in the ranking."""
    n, num_classes, rng = 12_000, 6, scenes.generator(0)
    crowd = scenes.disjoint(5, rng)[torch.randint(5, (n,), generator=rng)]
    crowd += torch.rand(n, 4, generator=rng)
    is_rare = torch.rand(n, 1, generator=rng) < 0.01
    boxes = torch.where(is_rare, scenes.one_pile(n, rng), crowd)
    noise = torch.rand(n, num_classes, generator=rng)
    scores = {
        "random": noise,
        "tied": torch.ones_like(noise),
        "rising": torch.linspace(0.1, 1, noise.numel()).view_as(noise),
        "falling": torch.linspace(1, 0.1, noise.numel()).view_as(noise),
        "one class leads": noise + (torch.arange(num_classes) == 2),
        "periodic": noise + (torch.arange(n)[:, None] % 16 == 0),
    }[order] * torch.where(is_rare, noise.flip(0), 1)
    call = {"boxes": boxes[None], "scores": scores[None], "max_detections": 120}
    return with_answer(call | dict(options), exact=True)


@pytest.mark.parametrize(
    "order", ["random", "tied", "rising", "falling", "one class leads", "periodic"]
)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"class_agnostic": True, "max_per_class": 4},
        {"multi_label": False, "max_per_class": 12},
        {"iou_threshold": 0.85, "eta": 0.97},
        {"top_k": 3_500, "level_sizes": (8_000, 3_000, 1_000)},
        {"top_k": 30_000, "level_sizes": (8_000, 4_000), "top_k_per_class": False},
    ],
    ids=lambda options: ",".join(options),
)
def test_heavy_suppression(device, order, options):
    call, expected = crowded_case(order, tuple(options.items()))
    assert expected[4].item() > 5
    for layout in backends.thinned(["row-major", "class-major"], 2):
        assert_same(run(device, call, layout), expected, layout)


@pytest.mark.parametrize("shape", [(0, 5, 3), (2, 0, 3), (2, 5, 0), (0, 0, 0)], ids=str)
def test_empty_dimensions(device, shape):
    for seed in range(30):
        call = random_call(seed, shape, exact=seed % 2)
        assert_same(run(device, call), reference.detection_output(**call), describe(call))


def test_broadcast_inputs(device):
    rng = scenes.generator(0)
    boxes, scores = scenes.lattice(200, rng).to(device), torch.rand(200, generator=rng).to(device)
    for expanded in (scores[:, None].expand(3, 200, 20), scores[:20].expand(3, 200, 20)):
        call = {"boxes": boxes[:, None].expand(3, 200, 20, 4), "scores": expanded}
        found = detops.detection_output(**call, max_detections=300)
        expected = reference.detection_output(**placed(call, "cpu"), max_detections=300)
        assert_same([tensor.cpu() for tensor in found], expected)


def test_inputs_are_not_written(device):
    for seed in range(20):
        call = placed(random_call(seed, (2, 50, 6), exact=False), device)
        before = {name: value.clone() for name, value in call.items() if torch.is_tensor(value)}
        detops.detection_output(**call)
        for name, value in before.items():
            assert torch.equal(call[name].view(torch.uint8), value.view(torch.uint8)), name


def test_most_random_calls_find_something_and_suppress_something():
    """Guards the generator: comparing empty outputs would prove nothing."""
    cases = small_cases(5, True) + small_cases(17, False) + small_cases(64, True)
    found = [answer[4].sum() > 0 for _, answer in cases]
    suppressed = [
        not torch.equal(detops.detection_output(**call | {"iou_threshold": 2})[3], answer[3])
        for call, answer in cases
    ]
    assert sum(found) > 0.7 * len(cases) and sum(suppressed) > 0.25 * len(cases)

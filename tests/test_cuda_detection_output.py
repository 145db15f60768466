"""detection_output's CUDA kernels against the CPU's, on both sides of each tile and path."""

import pytest
import torch

import torch_detops as detops
from tests import backends, scenes
from tests.backends import assert_equals_cpu
from tests.detection_scenes import random_call

pytestmark = pytest.mark.cuda_only

TILE, MOST_WALKED_ROWS, IMAGES_PER_PASS, SORTED_IMAGES_PER_PASS = 512, 2048, 4096, 128


def scene(layout, images, n, num_classes):
    rng = scenes.generator(n)
    boxes = scenes.LAYOUTS[layout](images * n, rng).reshape(images, n, 4)
    return {"boxes": boxes, "scores": torch.rand(images, n, num_classes, generator=rng)}


def check(device, call, **options):
    return assert_equals_cpu(device, detops.detection_output, **call | options)


@pytest.mark.parametrize("step", [-1, 0, 1])
@pytest.mark.parametrize("n", [32, 64, TILE, 2 * TILE, 4 * TILE])
def test_anchors_around_each_tile(device, n, step):
    check(device, scene("clustered", 2, n + step, 1), max_detections=1000)
    check(device, scene("clustered", 1, n + step, 3), max_detections=1000, multi_label=False)


@pytest.mark.parametrize("num_classes", [TILE - 1, TILE, TILE + 1, 2 * TILE + 1])
def test_one_anchor_fills_a_tile(device, num_classes):
    call = scene("identical", 1, 2, num_classes)
    call["scores"][:, 1] -= 1
    assert check(device, call, max_detections=2000).counts == num_classes
    assert check(device, call, max_detections=2000, max_per_class=1, top_k=1).counts == num_classes


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("num_classes", [47, 49, 96, 97, 192, 193, 385])
def test_classes_around_each_step_of_a_row(device, dtype, num_classes):
    call = scene("clustered", 1, 20, num_classes)
    scores = scenes.spoil(10 * call["scores"] - 5, 0.2 / num_classes, scenes.generator(0)).to(dtype)
    scores[0, 0] = -torch.inf
    for activation, layout in ("softmax", scores), ("none", scenes.strided_copy(scores)):
        options = {"activation": activation, "background": num_classes - 1}
        check(device, call, scores=layout, max_detections=100, **options)


@pytest.mark.parametrize("activation", ["none", "sigmoid", "softmax"])
@pytest.mark.parametrize("gap", [0, 1e-6, 0.01, 0.3])
def test_anchors_are_opened_again_for_their_second_class(device, activation, gap):
    call = scene("disjoint", 1, 700, 3)
    call["scores"][..., 1] = call["scores"][..., 2] - gap
    options = {"activation": activation, "background": None, "score_threshold": 0.2}
    assert check(device, call, max_detections=MOST_WALKED_ROWS, **options).counts > 2 * TILE


@pytest.mark.parametrize(("num_classes", "background"), [(1, None), (2, 0), (3, 0)])
def test_anchors_with_one_candidate_are_opened_once(device, num_classes, background):
    call = scene("identical", 1, 4 * TILE, num_classes)
    call["scores"][..., -1] += 1
    call["scores"][..., 1:-1] = -1
    options = {"background": background, "score_threshold": 0 if num_classes > 2 else None}
    barriers = []
    for multi_label in True, False:
        before = backends.barriers()
        assert check(device, call, max_detections=9, multi_label=multi_label, **options).counts == 1
        barriers.append(backends.barriers() - before)
    assert barriers[0] == barriers[1]


@pytest.mark.parametrize("step", [-1, 0, 1])
@pytest.mark.parametrize("rows", [32, TILE, 2 * TILE, MOST_WALKED_ROWS])
def test_rows_around_each_tile_and_the_sort(device, rows, step):
    call = scene("scattered", 1, 1500, 2)
    found = check(device, call, max_detections=rows + step, iou_threshold=0.3)
    assert found.counts == rows + step


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_tied_scores_are_selected_by_the_last_digit(device, dtype):
    call = scene("chained", 1, 3000, 1)
    found = check(device, call, scores=torch.ones(1, 3000, 1, dtype=dtype), max_detections=1200)
    assert found.anchor_indices[0].tolist() == list(range(0, 2400, 2))


@pytest.mark.parametrize("seed", range(40))
def test_every_option_where_all_candidates_are_sorted(device, seed):
    call = random_call(seed, (2, 2100, 2 + seed % 2), exact=False)
    top_k = [None, 2050, 700][seed % 3]
    if top_k == 700:
        call |= {"level_sizes": (1500, 0, 600)}
    check(device, call, max_detections=2100, eta=1.0, top_k=top_k)


@pytest.mark.parametrize("class_agnostic", [False, True])
def test_sorted_survivors_past_max_per_class_fill_no_row(device, class_agnostic):
    call = scene("scattered", 1, 3000, 3)
    call["scores"][..., 0] += 0.5
    options = {"max_per_class": 600, "class_agnostic": class_agnostic}
    assert 600 < check(device, call, max_detections=2100, **options).counts <= 1800


@pytest.mark.parametrize(
    ("images", "n", "rows"), [(IMAGES_PER_PASS + 1, 2, 3), (SORTED_IMAGES_PER_PASS + 1, 4096, 2100)]
)
def test_more_images_than_one_pass(device, images, n, rows):
    mask = torch.zeros(images, n, dtype=torch.bool)
    mask[:2, :50] = mask[-2:, :50] = True
    sides = 150 + torch.arange(images)[:, None].expand(images, 2) % 7
    call = scene("one_pile", images, n, 1)
    assert check(device, call, max_detections=rows, anchor_mask=mask, clip_hw=sides).counts[-1] > 0


@pytest.mark.no_emulation
def test_too_many_candidates_to_walk(device):
    check(device, scene("identical", 1, 6_000_000, 1), max_detections=5)


def test_eta_is_refused_where_the_walk_could_take_minutes(device):
    boxes = torch.zeros(1, 1, 4, device=device).expand(1, 10**6, 4)
    message = r"^detection_output: eta must be 1 on CUDA for 1000000 candidates .* got 0.9"
    with pytest.raises(ValueError, match=message):
        detops.detection_output(
            boxes, boxes[..., :1], max_detections=10**6, iou_threshold=0.7, eta=0.9
        )


@pytest.mark.no_emulation
@pytest.mark.parametrize("rows", [300, 3000])
@pytest.mark.parametrize("layout", ["clustered", "one_pile"])
def test_more_blocks_than_run_at_once(device, layout, rows):
    options = {"activation": "softmax", "background": 0, "top_k": 400, "max_detections": rows}
    check(device, scene(layout, 300, 2000, 5), **options)

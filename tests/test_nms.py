"""nms and batched_nms: hand-worked cases, then equality with torchvision."""

import math

import pytest
import torch
import torchvision

import torch_detops as detops
from tests import scenes
from tests.reference import nms as reference

NAN, INF = math.nan, math.inf
A, B, C = (0, 0, 10, 10), (1, 1, 11, 11), (20, 20, 30, 30)
APART = [(20 * i, 0, 20 * i + 10, 10) for i in range(5)]
TOUCHING = [A, A, (10, 0, 20, 10), C]
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


def tensors(boxes, scores=None, dtype=torch.float32, device="cpu"):
    scores = [1 - i / len(boxes) for i in range(len(boxes))] if scores is None else scores
    make = {"dtype": dtype, "device": device}
    return torch.tensor(boxes, **make).reshape(-1, 4), torch.tensor(scores, **make)


def run_nms(device, boxes, scores, iou_threshold, labels=None, **options):
    labels = None if labels is None else labels.to(device)
    kept = detops.nms(boxes.to(device), scores.to(device), iou_threshold, labels=labels, **options)
    assert kept.dtype == torch.int64 and kept.device.type == device.type
    return kept.tolist()


def edge(name, boxes, expected, scores=None, t=0.5, dtype=torch.float32):
    return pytest.param(*tensors(boxes, scores, dtype), t, expected, id=name)


EDGE_CASES = [
    edge("empty", [], []),
    edge("chain", [A, (3, 0, 13, 10), (6, 0, 16, 10)], [0, 2]),
    edge("ties", [A, A, A, C], [0, 3], [0.5] * 4),
    edge("signed zero", [A, A], [0], [-0.0, 0.0]),
    edge("negative boxes", [[v - 100 for v in box] for box in (A, B, C)], [0, 2]),
    edge("negative scores", [A, B, C], [0, 2], [-4.1, -4.2, -4.3]),
    edge("nan score", [A, B, C], [1, 2], [0.9, NAN, 0.7]),
    edge("special scores", APART, [1, 3, 0, 4, 2], [INF, NAN, -INF, -NAN, 0]),
    *(edge(f"nan coordinate {i}", [(*A[:i], NAN, *A[i + 1 :]), A, B], [0, 1]) for i in range(4)),
    edge("infinite box", [(0, 0, INF, INF)] * 2 + [A], [0, 1, 2], t=0),
    edge("area overflows", [(0, 0, 1e20, 1e20)] * 2, [0, 1]),
    edge("area fits float64", [(0, 0, 1e20, 1e20)] * 2, [0], dtype=torch.float64),
    edge("area underflows", [(0, 0, 1e-30, 1e-30)] * 2, [0, 1]),
    edge("subnormal area", [(0, 0, 1e-20, 1e-20)] * 2, [0]),
    *(
        edge(f"iou = t = 0.{k}", [A, (0, 0, 10, k)], [0, 1] if k in (5, 7, 9) else [0], t=k / 10)
        for k in range(1, 10)
    ),
    *(
        edge(f"float64 iou = t = 0.{k}", [A, (0, 0, 10, k)], [0, 1], t=k / 10, dtype=torch.float64)
        for k in range(1, 10)
    ),
    edge("zero area", [(5, 5, 5, 5)] * 2 + [A], [0, 1, 2], t=0),
    edge("flipped twice", [(10, 10, 0, 0)] * 2 + [A], [0, 1, 2], t=0),
    edge("flipped once", [(10, 0, 0, 10)] * 2 + [A], [0, 1, 2], t=0),
    edge("t = 0", TOUCHING, [0, 2, 3], t=0),
    *(edge(f"t = {t}", TOUCHING, [0, 1, 2, 3], t=t) for t in (1, 1.5, 1e300, INF, NAN)),
    *(edge(f"t = {t}", TOUCHING, [0], t=t) for t in (-0.1, -1e-300, -1e300, -INF)),
]


@pytest.mark.parametrize(("boxes", "scores", "t", "expected"), EDGE_CASES)
def test_edge_case(device, boxes, scores, t, expected):
    assert torchvision.ops.nms(boxes, scores, t).tolist() == expected
    assert run_nms(device, boxes, scores, t) == expected


@pytest.mark.parametrize("layout", scenes.LAYOUTS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.seeded
def test_layouts_equal_torchvision(device, layout, dtype):
    boxes, scores = (tensor.to(dtype) for tensor in scenes.scene(layout, 2500))
    for t in (-0.5, 0, 0.01, 0.3, 0.5, 0.7, 0.95):
        assert (
            run_nms(device, boxes, scores, t) == torchvision.ops.nms(boxes, scores, t).tolist()
        ), t


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.seeded
def test_spoiled_scenes_equal_torchvision(device, seed):
    pick, rng = scenes.picker(seed), scenes.generator(seed)
    for _ in range(40):
        n = pick([1, 2, 7, 15, 16, 17, 33, 64, 65, 128, 129, 300, 700, 1500])
        dtype = pick([torch.float32, torch.float64])
        scale = pick([1, 1, 1, 0.1, 1e-16, 1e-21, 1e-23, 1e17, 3e18])
        boxes = scenes.LAYOUTS[pick(["lattice", "clustered", "mixed_sizes"])](n, rng).to(dtype)
        boxes = scenes.spoil((boxes + pick([0, 0, -50, 1e7])) * scale, pick([0, 0.02]), rng)
        scores = torch.randint(-3, pick([3, 1000]), (n,), generator=rng).to(dtype)
        scores = scenes.spoil(scores, pick([0, 0.2]), rng)
        t = pick([-1, 0, 1e-9, 0.1, 0.2, 0.25, 1 / 3, 0.5, 0.6, 2 / 3, 0.75, 0.999])
        assert run_nms(device, boxes, scores, t) == torchvision.ops.nms(boxes, scores, t).tolist()


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.seeded
def test_few_boxes_in_fewer_piles_equal_torchvision(device, seed):
    pick, rng = scenes.picker(seed), scenes.generator(seed)
    for _ in range(60):
        n = pick([3, 16, 17, 50, 100, 127, 128, 129])
        piles = torch.randint(pick([1, 4, 12, 30]), (n, 1), generator=rng)
        boxes = scenes.spoil(scenes.one_pile(n, rng) + 500 * piles, pick([0, 0.01]), rng)
        scores = torch.randint(-2, pick([-1, 2, 1000]), (n,), generator=rng).float()
        scores = scenes.spoil(scores, pick([0, 0.2]), rng)
        t, limit = pick([-1, 0, 0.1, 0.3, 0.5, NAN]), pick([None, None, 3])
        expected = torchvision.ops.nms(boxes, scores, t)[:limit].tolist()
        assert run_nms(device, boxes, scores, t, max_output=limit) == expected


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.seeded
def test_options_equal_reference(device, seed):
    pick, rng = scenes.picker(seed), scenes.generator(seed)
    for _ in range(40):
        n = pick([0, 1, 20, 130, 600, 3000])
        boxes = scenes.LAYOUTS[pick(["lattice", "clustered", "one_pile"])](n, rng).to(pick(FLOATS))
        scores = torch.randint(-10, 10, (n,), generator=rng) / 10
        scores = scores + pick([0, 0.1]) * torch.rand(n, generator=rng, dtype=torch.float64)
        scores = scenes.spoil(scores, pick([0, 0.1, 0.9]), rng).to(pick(FLOATS))
        small = torch.randint(pick([1, 3, 40]), (n,), generator=rng)
        options = {
            "labels": pick(
                [
                    None,
                    small,
                    small.int() - 2,
                    small.byte(),
                    small > 0,
                    (small << 40) + small % 2,
                    small << 50,
                    scenes.spoil(small / 3, 0.1, rng),
                ]
            ),
            "score_threshold": pick([None, None, -INF, -0.3, 0, 0.7, INF, NAN]),
            "max_output": pick([None, 0, 1, 5, 50, 10**12]),
        }
        t = pick([-1, 0, 0.3, 0.5, 0.8, 1])
        expected = reference.nms(boxes, scores, t, **options).tolist()
        assert run_nms(device, boxes, scores, t, **options) == expected


@pytest.mark.no_emulation
@pytest.mark.parametrize(
    ("layout", "n", "t", "num_labels"),
    [
        ("clustered", 40_000, 0.4, 1),
        ("clustered", 40_000, 0.5, 30),
        ("one_pile", 140_000, 0.7, 2),
        ("one_pile", 30_000, 0.85, 1),
        ("far_islands", 12_000, 0.1, 1),
        ("crossing_strips", 12_000, 0.01, 1),
        ("mixed_sizes", 30_000, 0.001, 1),
    ],
)
def test_large_scenes_on_any_number_of_threads(device, set_threads, layout, n, t, num_labels):
    boxes, scores = scenes.scene(layout, n)
    scores, labels = (scores * 5000).round(), torch.arange(n) % num_labels
    expected = reference.nms(boxes, scores, t, labels).tolist()
    for threads in (1, 2, 3):
        set_threads(threads)
        assert run_nms(device, boxes, scores, t, labels) == expected


def test_score_threshold_is_inclusive_in_the_precision_of_the_scores(device):
    boxes, scores = tensors(APART[:3], [0.7, NAN, 0.6999999])
    assert run_nms(device, boxes, scores, 0.5, score_threshold=0.7) == [0]
    assert run_nms(device, boxes, scores.double(), 0.5, score_threshold=0.7) == []
    assert run_nms(device, boxes, scores, 0.5, score_threshold=-INF) == [0, 2]


def test_float64_scores_rank_in_float64_beside_float32_boxes(device):
    scores = torch.tensor([0.99999998, 0.99999999], dtype=torch.float64)
    assert run_nms(device, tensors([A, A])[0], scores, 0.5) == [1]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_half_precision_score_ranks_as_its_float32(device, dtype):
    scores = torch.arange(-(2**15), 2**15).short().view(dtype)
    boxes = torch.zeros(len(scores), 4)
    expected = scores.float().argsort(descending=True, stable=True).tolist()
    assert run_nms(device, boxes, scores, 0.5) == expected
    assert run_nms(device, boxes, scenes.strided_copy(scores), 0.5) == expected


@pytest.mark.parametrize("dtype", FLOATS)
def test_any_strides_and_inputs_stay_unchanged(device, dtype):
    boxes, scores = scenes.scene("clustered", 900)
    inputs = [boxes.to(dtype), scores.to(dtype), torch.arange(900) % 3]
    views = [scenes.strided_copy(tensor.to(device)) for tensor in inputs]
    kept = detops.batched_nms(*views, 0.5)
    assert kept.tolist() == reference.nms(*inputs[:2], 0.5, inputs[2]).tolist()
    assert all(torch.equal(view.cpu(), tensor) for view, tensor in zip(views, inputs, strict=True))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("mode", ["grad", "no_grad", "inference", "autocast"])
def test_result_has_no_graph_in_any_mode(device, mode):
    boxes, scores = (t.requires_grad_() for t in tensors([A, B, C], device=device))
    context = {
        "grad": torch.enable_grad,
        "no_grad": torch.no_grad,
        "inference": torch.inference_mode,
        "autocast": lambda: torch.autocast(device.type),
    }
    with context[mode]():
        kept = detops.nms(boxes, scores, 0.5)
    assert kept.tolist() == [0, 2] and not kept.requires_grad


def test_ties_keep_index_order_at_every_size(device):
    for n in (1000, 1001):
        boxes = scenes.scene("disjoint", n)[0]
        assert run_nms(device, boxes, torch.ones(n), 0.5, torch.zeros(n)) == list(range(n))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_areas_do_not_overflow(device, dtype):
    assert run_nms(device, *tensors([(0, 0, 400, 400), (8, 8, 408, 408)], dtype=dtype), 0.5) == [0]


def test_labels_stay_apart_at_negative_coordinates(device):
    boxes, scores = tensors([(-40, -40, 2, 2)] * 2)
    assert run_nms(device, boxes, scores, 0.5, torch.tensor([0, 1])) == [0, 1]


@pytest.mark.parametrize("bad", [NAN, INF])
def test_one_bad_box_does_not_turn_suppression_off(device, bad):
    boxes, scores = tensors([A, A, (bad, 0, 5, 5)])
    assert run_nms(device, boxes, scores, 0.5, torch.tensor([0, 0, 1])) == [0, 2]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"boxes": torch.zeros(3, 4).long()}, r"boxes must be float16.*\.float\(\).*got int64"),
        ({"boxes": torch.zeros(3, 4).cfloat()}, r"boxes must be float16.*got ComplexFloat"),
        ({"boxes": torch.zeros(0)}, r"boxes must have shape \[N, 4\], got \[0\]"),
        ({"boxes": torch.zeros(3, 5)}, r"boxes must have shape \[N, 4\], got \[3, 5\]"),
        ({"scores": torch.zeros(3, 1)}, r"scores must have shape \[N=3\], got \[3, 1\]"),
        ({"scores": torch.zeros(3).int()}, r"scores must be float16.*got int32"),
        ({"labels": torch.zeros(2)}, r"labels must have shape \[N=3\], got \[2\]"),
        ({"max_output": -1}, r"max_output must be at least 0, got -1"),
        (
            {"boxes": torch.zeros(4).expand(2**31, 4), "scores": torch.zeros(1).expand(2**31)},
            r"the number of boxes must be at most 2147483647, got 2147483648",
        ),
    ],
)
def test_bad_input_is_named(change, message):
    arguments = {"boxes": torch.zeros(3, 4), "scores": torch.zeros(3), "iou_threshold": 0.5}
    with pytest.raises(ValueError, match=f"^nms: {message}"):
        detops.nms(**arguments | change)


@pytest.mark.no_emulation
@pytest.mark.parametrize("layout", ["far_islands", "shifted_by_class"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_distant_crowds_with_stray_boxes_equal_torchvision(device, layout, dtype):
    """Enough boxes for the folded grid, and a few that cover many or all of its cells."""
    rng = scenes.generator(0)
    boxes = scenes.LAYOUTS[layout](4500, rng).to(dtype)
    boxes = torch.cat([boxes, boxes + torch.randn(boxes.shape, generator=rng)])
    boxes[::150, 2:] += scenes.log_uniform((60, 2), 1, 1e5, rng)
    boxes[4500::150] = boxes[:4500:150] + 1
    boxes[1::1000] -= 1e9
    boxes, scores = scenes.spoil(boxes, 0.002, rng), torch.rand(9000, generator=rng).to(dtype)
    for t in (0.001, 0.3, 0.8):
        assert run_nms(device, boxes, scores, t) == torchvision.ops.nms(boxes, scores, t).tolist()

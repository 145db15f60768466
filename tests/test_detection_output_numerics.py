"""The error of the op's own exp, sigmoid and softmax, in units of the last place."""

import decimal

import pytest
import torch

import torch_detops as detops
from tests import scenes
from tests.detection_scenes import CLASS_COUNTS, INF, NAN, run

DTYPES = [torch.float32, torch.float64]
# Just past where exp underflows to zero.
REACH = {torch.float32: 105, torch.float64: 750}


def activated(device, logits, activation):
    """The score that is reported for each of `logits` [N, C], or NaN where none is."""
    call = {"boxes": torch.zeros(1, len(logits), 4), "scores": logits[None], "background": None}
    found = run(device, call | {"activation": activation, "max_detections": logits.numel()})
    rows = slice(found.counts[0])
    scores = torch.full_like(logits, NAN)
    scores[found.anchor_indices[0, rows], found.labels[0, rows]] = found.scores[0, rows]
    return scores


def exp(device, values):
    """A box centred on zero with an anchor of size 2 has its far corner at exp(offset)."""
    offsets = torch.nn.functional.pad(values[:, None], (3, 0)).to(device)
    anchors = torch.tensor([-1, -1, 1, 1], dtype=values.dtype, device=device).expand_as(offsets)
    return detops.decode_boxes(offsets, anchors, variances=(1, 1, 1, 1))[:, 3].cpu()


def worst_ulps(actual, values, function):
    """`function` is evaluated to 28 digits."""
    info = torch.finfo(actual.dtype)
    exact = [function(decimal.Decimal(value)) for value in values.tolist()]
    errors = [float(decimal.Decimal(a) - e) for a, e in zip(actual.tolist(), exact, strict=True)]
    binades = torch.tensor([max(float(e), info.tiny) for e in exact], dtype=torch.float64).log2()
    return (
        torch.tensor(errors, dtype=torch.float64).abs() / binades.floor().exp2()
    ).max() / info.eps


def arguments(low, high, dtype):
    uniform = torch.rand(1500, generator=scenes.generator(0), dtype=torch.float64)
    return torch.cat([low + (high - low) * uniform, 20 * uniform - 10, (uniform - 0.5) ** 5]).to(
        dtype
    )


@pytest.mark.parametrize("dtype", DTYPES)
def test_exp(device, dtype):
    values = arguments(-REACH[dtype], 88 if dtype == torch.float32 else 709, dtype)
    assert worst_ulps(exp(device, values), values, lambda x: x.exp()) <= 2


@pytest.mark.parametrize("dtype", DTYPES)
def test_exp_of_special_values(device, dtype):
    values = torch.tensor([0, -0.0, -INF, -1e30, 1e4, 1e30, INF, NAN], dtype=dtype)
    torch.testing.assert_close(exp(device, values), values.exp(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", DTYPES)
def test_sigmoid(device, dtype):
    values = arguments(-87 if dtype == torch.float32 else -708, 40, dtype)
    scores = activated(device, values[:, None], "sigmoid")[:, 0]
    assert worst_ulps(scores, values, lambda x: 1 / (1 + (-x).exp())) <= 4


@pytest.mark.parametrize("dtype", DTYPES)
def test_sigmoid_of_special_values(device, dtype):
    values = torch.tensor([[0, -0.0, -INF, -1e30, -1e4, 1e4, 1e30, INF, NAN]], dtype=dtype)
    scores = activated(device, values, "sigmoid")
    torch.testing.assert_close(scores, values.sigmoid(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("num_classes", [*CLASS_COUNTS, 1204])
def test_softmax(device, dtype, num_classes):
    # Multiples of 1/64, so that subtracting the row's largest is exact at any offset.
    logits = (192 * torch.randn(30, num_classes, generator=scenes.generator(0))).round() / 64
    logits = (logits + torch.tensor([[0], [-1000], [1000]]).repeat(10, 1)).to(dtype)
    scores = activated(device, logits, "softmax").double()
    rtol = 12 * torch.finfo(dtype).eps
    torch.testing.assert_close(scores, logits.double().softmax(1), rtol=rtol, atol=0)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("spread", [0, 0.01, 0.3, 2, 30])
@pytest.mark.parametrize("num_classes", [7, 40])
def test_the_best_softmax_scores_are_found_among_many(device, dtype, spread, num_classes):
    """Estimates decide which anchors are looked at. They must not hide any."""
    logits = spread * torch.randn(900, num_classes, generator=scenes.generator(1), dtype=dtype)
    best = activated(device, logits, "softmax").flatten().sort(descending=True, stable=True)
    inputs = logits.new_zeros(1, 900, 4).to(device), logits[None].to(device)
    options = {"activation": "softmax", "background": None, "max_detections": 50}
    for threshold in 0, best.values[49].item():
        found = detops.detection_output(*inputs, score_threshold=threshold, **options)
        indices = found.anchor_indices[0] * num_classes + found.labels[0]
        assert indices.tolist() == best.indices[:50].tolist()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("absent_classes", [0, 20])
def test_softmax_of_special_values(device, dtype, absent_classes):
    rows = [[0, -INF, 0], [3e38, -3e38, 0], [NAN, 0, 1], [0, 1, NAN], [0, INF, 1], [-INF] * 3]
    logits = torch.tensor([row + [-INF] * absent_classes for row in rows], dtype=dtype)
    scores = activated(device, logits, "softmax")
    torch.testing.assert_close(scores, logits.softmax(1), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("activation", ["sigmoid", "softmax"])
def test_a_reported_score_passes_as_a_threshold_and_the_next_float_does_not(
    device, activation, dtype
):
    """Shortcuts that filter logits before activating them must lose nothing at the boundary."""
    rng = scenes.generator(0)
    centres = torch.tensor([-100, -87, -30, -4.6, -1e-3, 0, 0.85, 9, 16, 17, 36], dtype=dtype)
    nudges = 1 + torch.finfo(dtype).eps * torch.randint(-8, 9, (40, 11), generator=rng).to(dtype)
    logits = torch.stack([centres * nudges, torch.zeros_like(nudges)], -1).reshape(-1, 2)
    scores = activated(device, logits, activation)
    call = {"boxes": torch.zeros(1, 440, 4), "scores": logits[None], "max_detections": 880}
    call |= {"activation": activation, "background": None}
    for score in scores[:33].flatten():
        for threshold in (score, score.nextafter(score + 1)):
            found = run(device, call | {"score_threshold": threshold.item()})
            assert found.counts.item() == (scores >= threshold).sum()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("logit", [-104, -100, -87, -4.6, 0, 0.85, 9, 14, 16.5, 35, 36.5, 40])
def test_a_lone_sigmoid_score_at_the_threshold_passes(device, dtype, logit):
    """Its neighbours cannot keep a shortcut from skipping it."""
    logits = torch.full((20, 50), -INF, dtype=dtype).T
    logits[33, 11] = logit
    scores = activated(device, logits, "sigmoid")
    call = {"boxes": torch.zeros(1, 50, 4), "scores": logits[None], "max_detections": 1}
    call |= {"activation": "sigmoid", "score_threshold": scores.max().item()}
    found = run(device, call, "class-major")
    assert found.counts.item() == 1 and found.scores.item() == scores.max()

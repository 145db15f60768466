"""Reproducible calls of detection_output, and the means to run and compare them."""

import math

import torch

import torch_detops as detops
from tests import scenes

NAN, INF = math.nan, math.inf
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
# On both sides of each width at which a row of scores is read differently.
CLASS_COUNTS = [1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 33, 63, 64, 65, 91, 130]


def _transposed(tensor):
    return tensor.mT.contiguous().mT if tensor.dim() > 1 else tensor


def _sliced(tensor):
    """Columns of a wider tensor, whose other columns would win if they were read."""
    wide = tensor.new_full((*tensor.shape[:-1], tensor.shape[-1] + 5), 100)
    return wide[..., 3:-2].copy_(tensor)


MEMORY_LAYOUTS = {
    "row-major": torch.Tensor.contiguous,
    "class-major": _transposed,
    "sliced": _sliced,
    "sliced class-major": lambda tensor: _sliced(tensor.mT).mT,
    "strided": scenes.strided_copy,
}


def placed(call, device, layout="row-major"):
    """The same arguments, with their tensors on `device` and stored in `layout`."""
    return {
        name: MEMORY_LAYOUTS[layout](value.to(device)) if torch.is_tensor(value) else value
        for name, value in call.items()
    }


def run(device, call, layout="row-major"):
    result = detops.detection_output(**placed(call, device, layout))
    assert all(tensor.device.type == device.type for tensor in result)
    return type(result)(*(tensor.cpu() for tensor in result))


def assert_same(actual, expected, context="", box_atol=0, score_atol=0):
    """Compares the five outputs, dtypes included."""
    names = ["boxes", "scores", "labels", "anchor_indices", "counts"]
    tolerances = [box_atol, score_atol, 0, 0, 0]
    outputs = list(zip(names, actual, expected, tolerances, strict=True))
    for name, ours, theirs, atol in reversed(outputs):
        torch.testing.assert_close(
            ours,
            theirs,
            rtol=0,
            atol=atol,
            equal_nan=True,
            msg=lambda text, name=name: f"{name}: {text}\n{context}",
        )


def describe(call):
    return {
        name: (value.dtype, *value.shape) if torch.is_tensor(value) else value
        for name, value in call.items()
    }


def centre_form(boxes):
    return torch.cat([(boxes[..., :2] + boxes[..., 2:]) / 2, boxes[..., 2:] - boxes[..., :2]], -1)


def _with_non_finite(values, fraction, rng):
    picks = torch.tensor([NAN, INF, -INF])[torch.randint(3, values.shape, generator=rng)]
    return torch.where(torch.rand(values.shape, generator=rng) < fraction, picks, values)


def _geometry(shape, exact, pick, rng):
    """With `exact`, all numbers are small binary fractions and no step of decoding rounds."""
    batch, n, num_classes = shape
    layout = "lattice" if exact else pick(["clustered", "one_pile", "lattice"])
    box_shape = pick([(batch, n, 4)] * 3 + [(batch, n, num_classes, 4)])
    call = {"box_format": pick(["xyxy", "cxcywh"])}

    def make_boxes(shape):
        boxes = scenes.LAYOUTS[layout](math.prod(shape[:-1]), rng).reshape(shape)
        return centre_form(boxes) if call["box_format"] == "cxcywh" else boxes

    if pick([True, False, False]):
        call["boxes"] = scenes.spoil(make_boxes(box_shape), pick([0, 0, 0.03]), rng)
    else:
        anchors = make_boxes(pick([(n, 4), (batch, n, 4)]))
        per_anchor = 2.0 ** -torch.randint(3, anchors.shape, generator=rng)
        call["anchors"] = anchors.to(pick([*FLOATS, torch.float32, torch.float32]))
        call["coding"] = pick(["center_size", "center_size", "corner", "corner_size"])
        if exact:
            offsets = torch.randint(-2, 3, box_shape, generator=rng) / 2
            if call["coding"] == "center_size":
                call["max_log_scale"] = pick([None, 0.0])
                offsets[..., 2:] = offsets[..., 2:].abs() * (call["max_log_scale"] is not None)
            call["boxes"] = _with_non_finite(offsets, pick([0, 0, 0.03]), rng)
            call["variances"] = pick([(1, 1, 1, 1), (0.25, 0.5, 1, 2), per_anchor.to(pick(FLOATS))])
        else:
            call["boxes"] = scenes.spoil(
                torch.randn(box_shape, generator=rng), pick([0, 0.03]), rng
            )
            call["variances"] = pick([(0.1, 0.1, 0.2, 0.2), (0.05, 0.1, 0.3, 0.2), per_anchor / 7])
            call["max_log_scale"] = pick([None, None, 0.1])
    call["boxes"] = call["boxes"].to(pick([*FLOATS, torch.float32, torch.float32]))

    side = 3 + math.isqrt(n) if layout == "lattice" else 150
    per_image = torch.randint(side // 2, side + 2, (batch, 2), generator=rng)
    call["clip_hw"] = pick([None, None, (side // 2 + 0.5, side), per_image, per_image / 2])
    return call


def _scores(shape, exact, pick, rng):
    """From three distinct values to all distinct, and from dense to nearly all very low."""
    steps = pick([1, 10, 1000, 2**40])
    scores = (
        steps * (2 * torch.rand(shape, generator=rng, dtype=torch.float64) - 1)
    ).round() / steps
    activation = "none" if exact else pick(["none", "sigmoid", "softmax"])
    if activation != "none":
        scores *= pick([1, 6, 30, 120])
    scores -= 8 * (torch.rand(shape, generator=rng) < pick([0, 0, 0.97]))
    scores = scenes.spoil(scores, pick([0, 0, 0.003, 0.2]), rng)
    return {"scores": scores.to(pick([*FLOATS, torch.float32])), "activation": activation}


def _selection(shape, pick, rng):
    batch, n, num_classes = shape
    cuts = sorted(torch.randint(n + 1, (pick([0, 1, 4]),), generator=rng).tolist())
    level_sizes = [end - start for start, end in zip([0, *cuts], [*cuts, n], strict=True)]

    columns = [0, num_classes // 2, num_classes - 1] if num_classes else []

    def usually(common, rare):
        return pick(pick([common] * 7 + [rare]))

    return {
        "max_detections": usually([5, 30, 100, 400], [0, 1, 2000]),
        "score_threshold": usually([None, None, 0, 0.01, 0.1, 0.7], [-INF, -0.3, 1, INF, NAN]),
        "iou_threshold": usually([0, 0.1, 1 / 3, 0.5, 0.6, 0.9], [-1, -1e-9, 1, 1.5, NAN]),
        "background": pick([None, None, *columns]),
        "anchor_mask": pick([None, None, torch.rand(batch, n, generator=rng) < pick([0.1, 0.8])]),
        "multi_label": pick([True, True, False]),
        "top_k": usually([None, None, None, 3, 20, 200, 1000], [0, 1, 10**12]),
        "top_k_per_class": pick([True, False]),
        "level_sizes": pick([None, level_sizes]),
        "class_agnostic": pick([False, False, True]),
        "eta": pick([1.0, 1.0, 0.99, 0.9, 0.5]),
        "max_per_class": usually([None, None, None, 2, 10], [0, 1, 10**12]),
    }


def random_call(seed, shape, exact):
    """Arguments for scores of `shape`, with every option drawn at random.

    With `exact`, no activation is applied and any right decoder gives the same bits.
    """
    pick, rng = scenes.picker(seed), scenes.generator(seed)
    geometry, scores = _geometry(shape, exact, pick, rng), _scores(shape, exact, pick, rng)
    return geometry | scores | _selection(shape, pick, rng)


def smooth_call(seed, coding, activation="none", n=12):
    """float64 arguments with no tie, and with boxes on both sides of each clamp."""
    pick, rng = scenes.picker(seed), scenes.generator(seed)
    shape = pick([(2, n, 4), (2, n, 3, 4)])
    box_format = pick(["xyxy", "cxcywh"])
    anchors = scenes.one_pile(2 * n, rng).double().view(2, n, 4)
    anchors = centre_form(anchors) if box_format == "cxcywh" else anchors
    anchors = pick([anchors, anchors[0]])
    call = {
        "boxes": torch.randn(shape, generator=rng, dtype=torch.float64),
        "scores": torch.randn(2, n, 3, generator=rng, dtype=torch.float64),
        "box_format": box_format,
        "clip_hw": pick([None, (90, 140), torch.tensor([[150, 100], [110, 130]])]),
        "activation": activation,
        "background": pick([None, 0]),
        "multi_label": pick([True, True, False]),
        "max_detections": pick([4, 3 * n]),
    }
    if coding is None:
        call["boxes"] += anchors if len(shape) == 3 else anchors[..., None, :]
        return call
    per_anchor = torch.rand(anchors.shape, generator=rng, dtype=torch.float64) / 4
    variances = pick([(0.1, 0.15, 0.2, 0.25), per_anchor])
    decoding = {"coding": coding, "variances": variances, "max_log_scale": pick([None, 0.05])}
    return call | decoding | {"anchors": anchors}

"""The metric ops as citizens of torch: errors, limits, memory, autograd, compile and export."""

import functools
import io
import math

import pytest
import torch

import torch_detops as detops
from benchmarks.harness import peak_memory
from tests import backends
from tests.metric_scenes import PRED_KEYS, assert_same_bits, dataset, on
from torch_detops.metrics.options import DEFAULTS

OPS = torch.ops.torch_detops
REQUIRED = (*PRED_KEYS, "gt_boxes", "gt_labels", "gt_images", "num_classes")


def required(device="cpu", **sizes):
    scene = on(device, dataset(**sizes))
    for key in ("pred_boxes", "gt_boxes"):
        scene[key][:, 2:] += scene[key][:, :2]
    return [scene[key] for key in REQUIRED]


def test_raw_ops_with_required_arguments_equal_the_functions(device):
    arguments = required(device, images=1, classes=2)
    matches, curves = detops.detection_match(*arguments), detops.detection_metric_curves(*arguments)
    assert matches.rank.max() > 100
    assert_same_bits(OPS.detection_match(*arguments), matches)
    assert_same_bits(OPS.detection_accumulate(*arguments[1:4], *matches), curves)
    assert_same_bits(detops.detection_accumulate(*arguments[1:4], *matches), curves)
    assert_same_bits(OPS.detection_metric_curves(*arguments), [*curves, *matches])


def test_options_that_eager_calls_leave_out_are_the_schemas_defaults():
    for op in OPS.detection_match, OPS.detection_accumulate, OPS.detection_metric_curves:
        for argument in op.default._schema.arguments:
            value = argument.default_value
            if argument.kwarg_only:
                assert DEFAULTS[argument.name] == (tuple(value) if type(value) is list else value)


@pytest.mark.parametrize("empty", [False, True])
def test_opcheck(empty):
    arguments = required(preds=0 if empty else 50)
    arguments[1].requires_grad_()
    matching = {"iou_thresholds": [0.5], "area_ranges": []} if empty else {}
    curves = {"max_dets": [], "recall_thresholds": [], "score_thresholds": []} if empty else {}
    curves["rank_curves"] = not empty
    matches = OPS.detection_match(*arguments, **matching)
    torch.library.opcheck(OPS.detection_match.default, arguments, matching)
    # opcheck takes NaN for a difference, so every class is given ground truth.
    columns = [*arguments[1:4], *matches[:2], matches[2] + 1]
    torch.library.opcheck(OPS.detection_accumulate.default, columns, curves)
    torch.library.opcheck(OPS.detection_metric_curves.default, arguments, matching | curves)
    with backends.cpu_kernels():
        tables = torch.rand(2, 5, 0 if empty else 4, 3, 0 if empty else 2, dtype=torch.float64)
        torch.library.opcheck(OPS._class_means.default, tuple(tables))
        torch.library.opcheck(OPS._lean_detection_accumulate.default, columns, curves)
        torch.library.opcheck(
            OPS._lean_detection_metric_curves.default, arguments, matching | curves
        )


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode, "autocast"])
def test_results_have_no_graph_in_any_mode(device, mode):
    arguments = [x.float() if i in (0, 1, 4) else x for i, x in enumerate(required(device))]
    expected = detops.detection_metric_curves(*arguments)
    for i in (0, 1, 4):
        arguments[i].requires_grad_()
    with torch.autocast(device.type) if mode == "autocast" else mode():
        curves = detops.detection_metric_curves(*arguments)
        assert curves.best_f1() == expected.best_f1()
        assert_same_bits(curves, expected)
    assert not any(tensor.requires_grad for tensor in [*curves, curves.scores])


def two_steps(*arguments):
    options = {"iou_thresholds": [0.5, 0.75], "area_ranges": None}
    matches = detops.detection_match(*arguments, **options, max_det=None)
    return detops.detection_accumulate(
        *arguments[1:4], *matches, **options, max_dets=None, rank_curves=True
    )


def one_step(*arguments):
    return detops.detection_metric_curves(*arguments, class_names=["cat", "dog"])


@pytest.mark.parametrize("function", [one_step, two_steps])
def test_one_compiled_graph_serves_every_size(function):
    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
    for seed, (preds, gts, classes) in enumerate([(50, 20, 3), (700, 90, 5), (33, 400, 2)]):
        arguments = required(seed=seed, preds=preds, gts=gts, classes=classes)
        with torch.compiler.set_stance("fail_on_recompile" if seed else "default"):
            curves = compiled(*arguments)
        assert_same_bits(curves, function(*arguments))
        assert str(curves) == str(function(*arguments))


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("function", [one_step, two_steps])
def test_export_survives_saving(function, strict):
    class Metric(torch.nn.Module):
        def forward(self, *tensors):
            return function(*tensors, 4)

    p, g = ({0: torch.export.Dim(name)} for name in "PG")
    program = torch.export.export(
        Metric(), tuple(required()[:7]), dynamic_shapes=[(p,) * 4 + (g,) * 3], strict=strict
    )
    torch.export.save(program, file := io.BytesIO())
    arguments = required(seed=1, preds=77, gts=31)
    curves = torch.export.load(io.BytesIO(file.getvalue())).module()(*arguments[:7])
    assert_same_bits(curves, function(*arguments))
    assert str(curves) == str(function(*arguments))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"pred_boxes": torch.zeros(5, 5)}, r"pred_boxes must have shape \[P, 4\], got \[5, 5\]"),
        ({"pred_scores": torch.zeros(4)}, r"pred_scores must have shape \[P=5\], got \[4\]"),
        ({"pred_scores": torch.zeros(5).int()}, r"pred_scores must be float16.*got int32"),
        ({"pred_labels": torch.zeros(5)}, r"pred_labels must have an integer dtype.*got float32"),
        ({"gt_images": torch.zeros(2).long()}, r"gt_images must have shape \[G=3\], got \[2\]"),
        ({"gt_crowd": torch.zeros(3, 1)}, r"gt_crowd must have shape \[G=3\], got \[3, 1\]"),
        ({"gt_area": torch.zeros(0)}, r"gt_area must have shape \[G=3\], got \[0\]"),
        ({"pred_labels": torch.arange(5)}, r"pred_labels must be below num_classes=4, got 4"),
        ({"gt_labels": torch.arange(3) << 40}, r"gt_labels must be below num_classes=4, got 2199"),
        ({"num_classes": -1}, r"num_classes must be at least 0, got -1"),
        ({"num_classes": 10**12}, r"num_classes must be at most 1048576, got 1000000000000"),
        ({"box_format": "yxyx"}, r"box_format must be one of 'xyxy', 'xywh', 'cxcywh', got 'yxyx'"),
        ({"matching": "best"}, r"matching must be one of 'coco', 'first', 'voc', got 'best'"),
        ({"pixel_offset": 2}, r"pixel_offset must be at most 1, got 2"),
        ({"iou_thresholds": [50]}, r"iou_thresholds must lie in \[0, 1\], got 50"),
        ({"iou_thresholds": [math.nan]}, r"iou_thresholds must lie in \[0, 1\], got nan"),
        ({"iou_thresholds": []}, r"the number of iou_thresholds must be at least 1, got 0"),
        ({"iou_thresholds": [0.5] * 1025}, r"the number of iou_thresholds must be at most 1024"),
        ({"iou_thresholds": "0.5"}, r"iou_thresholds must be a sequence of numbers, got '0.5'"),
        ({"area_ranges": [0, 9]}, r"area_ranges must be \(low, high\) pairs, got \[0, 9\]"),
        ({"area_ranges": [(9, 0)]}, r"area_ranges must have low <= high, got \(9, 0\)"),
        ({"area_ranges": [(0, 1)] * 65}, r"the number of area_ranges must be at most 64, got 65"),
    ],
)
@pytest.mark.parametrize("name", ["detection_match", "detection_metric_curves"])
def test_bad_matching_input_is_named(name, change, message):
    with pytest.raises(ValueError, match=f"^{name}: {message}"):
        getattr(detops, name)(**dataset(preds=5, gts=3) | change)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"outcome": torch.zeros(4, 10, 5)}, r"outcome must be uint8.*got Float"),
        ({"outcome": torch.zeros(4, 10, 6).byte()}, r"outcome must have shape \[S, T, P=5\]"),
        (
            {"outcome": torch.zeros(4, 0, 5).byte()},
            r"the number of IoU thresholds must be at least",
        ),
        ({"rank": torch.zeros(6).int()}, r"rank must have shape \[P=5\], got \[6\]"),
        ({"num_gt": torch.zeros(3, 4).long()}, r"num_gt must have shape \[S=4, C\], got \[3, 4\]"),
        ({"pred_labels": torch.arange(5)}, r"pred_labels must be below num_classes=4, got 4"),
        ({"max_dets": [-1]}, r"max_dets must be at least 0, got -1"),
        ({"max_dets": [1.5]}, r"max_dets must be int64 integers or None, got \[1.5\]"),
        ({"max_dets": range(65)}, r"the number of max_dets must be at most 64, got 65"),
        ({"recall_thresholds": [1.01]}, r"recall_thresholds must lie in \[0, 1\], got 1.01"),
        ({"iou_thresholds": [0.5]}, r"iou_thresholds must have the 10 entries .*, got 1"),
        ({"num_gt": torch.zeros(4, 10**5).long()}, r"the size of pr_curve .* at most 268435456"),
        (
            {"num_gt": torch.zeros(4, 1000).long(), "score_thresholds": range(10**4)},
            r"the size of counts \[T, C, K, 3\] must be at most 268435456, got 300000000",
        ),
    ],
)
def test_bad_accumulating_input_is_named(change, message):
    scene = dataset(preds=5, gts=3)
    arguments = {key: scene[key] for key in PRED_KEYS[1:]}
    arguments |= detops.detection_match(**scene)._asdict()
    with pytest.raises(ValueError, match=f"^detection_accumulate: {message}"):
        detops.detection_accumulate(**arguments | change)


@pytest.mark.parametrize(
    ("rows", "what"), [(2**31, "number of predictions"), (2**30, "size of out")]
)
def test_too_many_rows_are_refused_at_once(rows, what):
    scene = dataset(preds=1)
    scene |= {key: scene[key].expand(rows, *scene[key].shape[1:]) for key in PRED_KEYS}
    with pytest.raises(ValueError, match=f"the {what}.* must be at most"):
        detops.detection_metric_curves(**scene)


@pytest.mark.parametrize("recall_thresholds", [None, [0, 0.5, 1]])
def test_matches_that_no_matching_could_give_are_survived(device, recall_thresholds):
    scene = dataset(preds=256, classes=5)
    outcome = torch.arange(256).byte().repeat(1, 2, 1)
    outcome[0, 1] = 1
    rank = torch.tensor([0, 2**40, -(2**40), 0] * 64)
    num_gt = torch.tensor([[1, 2**63 - 1, 2**40, 0, -(2**63)]])
    columns = [*(scene[key] for key in PRED_KEYS[1:]), outcome, rank, num_gt]
    curves = detops.detection_accumulate(
        *(column.to(device) for column in columns), recall_thresholds=recall_thresholds
    )
    assert curves.counts[:, :, 0, :2].sum(1).tolist() == [[0, 1], [128, 0]]
    assert curves.ap[1, :, 0, 0].isnan().tolist() == [False, False, False, True, True]


@pytest.mark.parametrize(
    "sizes",
    [
        {"classes": 1200, "images": 500, "gts": 20_000, "preds": 200_000},
        {"classes": 1, "images": 1, "gts": 20_000, "preds": 20_000, "side": 10_000},
    ],
    ids=["1200 classes", "20000 boxes in one image"],
)
def test_memory_is_the_outputs_and_a_little_for_each_row(sizes):
    call = functools.partial(detops.detection_metric_curves, **dataset(**sizes), max_dets=None)
    curves = call()
    outputs = sum(tensor.nbytes for tensor in [*curves, curves.outcome])
    assert 0.1 < curves.summary()["map"] < 0.9
    rows = 128 * (sizes["preds"] + sizes["gts"]) + 2**23
    assert peak_memory(lambda: tuple(call())) < outputs + rows
    assert peak_memory(lambda: call().summary()) < outputs - 2 * curves.pr_curve.nbytes + rows

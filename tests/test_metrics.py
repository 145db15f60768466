"""The metric's values: hand-worked cases, then pycocotools, VOC and the sequential definition."""

import functools
import json
import math

import numpy as np
import pytest
import torch

import torch_detops as detops
from tests import scenes
from tests.metric_scenes import (
    PRED_KEYS,
    apart,
    assert_same_bits,
    dataset,
    map_tensors,
    on,
    one_image,
    select,
)
from tests.reference import metrics as reference
from tests.reference import pycoco

NAN, INF = math.nan, math.inf
A = (0, 0, 10, 10)
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
VOC = {"matching": "voc", "pixel_offset": 1, "area_ranges": None, "max_dets": None}
CURVE_OPTIONS = ("max_dets", "recall_thresholds", "score_thresholds", "rank_curves")


def evaluate(device, scene, **options):
    return detops.detection_metric_curves(**on(device, scene | options)).to("cpu")


def outcomes(device, scene, threshold=0.5, **options):
    options = {"iou_thresholds": [threshold], "area_ranges": None} | options
    return detops.detection_match(**on(device, scene | options)).outcome[0, 0].tolist()


def assert_equals_reference(curves, scene):
    options = {key: scene[key] for key in CURVE_OPTIONS if key in scene}
    caps = options.get("max_dets", [100])
    arguments = {key: value for key, value in scene.items() if key not in options}
    matches = reference.match(**arguments, max_det=caps and max(caps))
    expected = reference.accumulate(*(scene[key] for key in PRED_KEYS[1:]), *matches, **options)
    expected |= zip(("outcome", "rank", "num_gt"), matches, strict=True)
    for name, values in expected.items():
        torch.testing.assert_close(
            getattr(curves, name),
            torch.as_tensor(values),
            rtol=0,
            atol=1e-14 if name == "ap" else 0,
            equal_nan=True,
            msg=lambda text, name=name: f"{name}: {text}",
        )


def assert_equals_pycocotools(curves, expected):
    np.testing.assert_array_equal(curves.pr_curve, expected["precision"])
    np.testing.assert_array_equal(curves.pr_scores, expected["scores"])
    np.testing.assert_array_equal(curves.ar, expected["recall"])
    summary = list(curves.summary().values())
    np.testing.assert_allclose(summary, expected["stats"], rtol=0, atol=1e-14)


def test_default_grids_are_numpys():
    assert list(detops.metrics.COCO_IOU) == reference.COCO_IOU
    assert list(detops.metrics.COCO_RECALL) == reference.COCO_RECALL


def test_tied_overlaps_go_to_the_last_row_in_coco_and_else_the_first(device):
    scene = one_image([(1, 0, 11, 10), (-2, 0, 8, 10)], [A, (2, 0, 12, 10)])
    assert outcomes(device, scene) == [1, 1]
    assert outcomes(device, scene, matching="first") == [1, 0]


def test_voc_never_falls_back_on_a_second_best(device):
    scene = one_image([A, A], [A, (0, 0, 10, 9)])
    assert outcomes(device, scene) == [1, 1]
    assert outcomes(device, scene, matching="voc") == [1, 0]
    assert outcomes(device, scene, matching="voc", gt_crowd=torch.tensor([1, 0])) == [2, 2]


def test_a_crowd_takes_any_number_but_yields_to_a_counted_object(device):
    scene = one_image([A, A, A], [(0, 0, 10, 6), (0, 0, 100, 100)])
    assert outcomes(device, scene, gt_crowd=torch.tensor([False, True])) == [1, 2, 2]


def test_an_object_outside_the_range_is_used_up(device):
    options = {"area_ranges": [(50, 100)], "gt_area": torch.tensor([101])}
    assert outcomes(device, one_image([A, A, (0, 0, 7, 7)], [A]), **options) == [2, 0, 2]


def test_thresholds_are_inclusive_at_both_ends(device):
    assert outcomes(device, one_image([(0, 0, 10, 5)], [A])) == [1]
    assert outcomes(device, one_image([(50, 50, 60, 60)], [A]), 0) == [1]
    box = (0.7, 0, 0.1, 1)
    scene = one_image([box], [box], dtype=torch.float64)
    assert reference.iou(box, box, crowd=False) < 1
    assert outcomes(device, scene, 1, box_format="xywh") == [1]


def test_the_cap_is_per_image_and_class_and_dropped_rows_take_no_place(device):
    scene = one_image([A] * 5, [A], [0.5, NAN, 0.9, 0.7, 0.1])
    scene |= {"pred_labels": torch.tensor([0, 0, -1, 0, 1]), "num_classes": 2}
    curves = evaluate(device, scene, max_dets=[1])
    assert curves.rank.tolist() == [1, -1, -1, 0, 0]
    assert curves.outcome[0, 0].tolist() == [2, 2, 2, 1, 0]
    assert curves.order.tolist() == [3, 4, 0, 1, 2]
    assert curves.class_offsets.tolist() == [0, 1, 2]


@pytest.mark.parametrize("hits", [1, 150])
def test_map_takes_the_largest_cap_whatever_it_is(device, hits):
    summary = evaluate(device, one_image(apart(hits), apart(hits)), max_dets=(1, 10, 300)).summary()
    assert summary["map"] == pytest.approx(1, abs=1e-15) and summary["mar_300"] == 1
    assert math.isnan(summary["map_large"])


@pytest.mark.parametrize("box", [(NAN,) * 4, (0, NAN, 10, 10), (0, 0, 10, NAN)])
def test_a_nan_box_is_a_false_positive(device, box):
    curves = evaluate(device, one_image([box], [A]))
    assert curves.summary()["map"] == 0 and curves.counts[0, 0, 0].tolist() == [0, 1, 1]


def test_grids_are_float64(device):
    summary = evaluate(device, one_image(apart(7), apart(10))).summary()
    assert summary["map_50"] == pytest.approx(70 / 101, abs=1e-15)
    summary = evaluate(device, one_image([(0, 0, 10, 6)], [A])).summary()
    assert summary["map"] == pytest.approx(0.3, abs=1e-15)


def test_a_cut_is_inclusive_in_the_precision_of_the_scores(device):
    scene = one_image(apart(2), apart(2), [0.7, 0.6999999]) | {"score_thresholds": [0.7, NAN, -INF]}
    assert evaluate(device, scene).counts[0, 0, :, 0].tolist() == [1, 0, 2]
    widened = scene["pred_scores"].double()
    assert evaluate(device, scene, pred_scores=widened).counts[0, 0, :, 0].tolist() == [0, 0, 2]


@functools.cache
def tied_set(seed):
    crowded = {"images": 2, "classes": 2, "preds": 700} if seed % 3 == 2 else {}
    scene = dataset(seed, grid=[None, 8, 16, 32][seed % 4], **crowded)
    return scene, pycoco.evaluate(*pycoco.as_coco(scene))


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.seeded
def test_seeded_sets_equal_pycocotools(device, seed):
    scene, expected = tied_set(seed)
    assert_equals_pycocotools(evaluate(device, scene), expected)


@pytest.mark.parametrize("name", ["padilla_example", "cartucho_example", "voc_difficult_100"])
def test_voc_figures(device, data_dir, name):
    case = json.loads((data_dir / "voc" / f"{name}.json").read_bytes())
    preds, gts = case["detections"], case["ground_truth"]
    names = {key: sorted({row[key] for row in preds + gts}) for key in ("label", "image")}
    scene = {"num_classes": len(names["label"]), "iou_thresholds": [case["iou_threshold"]], **VOC}
    for side, rows in (("pred", preds), ("gt", gts)):
        scene[f"{side}_boxes"] = torch.tensor([row["box"] for row in rows])
        for key, values in names.items():
            scene[f"{side}_{key}s"] = torch.tensor([values.index(row[key]) for row in rows])
    scene["pred_scores"] = torch.tensor([row["score"] for row in preds], dtype=torch.float64)
    scene["gt_crowd"] = torch.tensor([row["difficult"] for row in gts])

    for key, points in (("mAP_all_points", None), ("mAP_11_point", [k / 10 for k in range(11)])):
        curves = evaluate(device, scene, recall_thresholds=points)
        assert curves.summary()["map"] == pytest.approx(case["computed"][key], abs=1e-12)
        if published := (case["published"] or {}).get(key):
            assert curves.summary()["map"] == pytest.approx(published, abs=5e-5)
        for label, ap in case["computed"]["AP_all_points"].items() if points is None else ():
            assert curves.ap[0, names["label"].index(label), 0, 0] == pytest.approx(ap, abs=1e-12)


def random_case(seed):
    pick, rng = scenes.picker(seed), scenes.generator(seed)
    sizes = {"images": pick([1, 3, 20]), "classes": pick([1, 2, 7]), "grid": pick([None, 16, 32])}
    scene = dataset(seed, gts=pick([0, 1, 9, 30]), preds=pick([0, 1, 63, 64, 65, 150]), **sizes)
    scene["box_format"] = pick(["xywh", "cxcywh", "xyxy"])
    for key in ("pred_boxes", "gt_boxes"):
        scene[key][:, 2:] += scene[key][:, :2] * (scene["box_format"] == "xyxy")
    scene["pred_scores"] -= pick([0, 0.5])
    for key in ("pred_boxes", "gt_boxes", "pred_scores", "gt_area"):
        scene[key] = scenes.spoil(scene[key], pick([0, 0, 0.05]), rng).to(pick(FLOATS))
    scale = pick([1, 1, -(2**55)])
    for side in ("pred", "gt"):
        labels = scene[f"{side}_labels"]
        labels[torch.rand(len(labels), generator=rng) < pick([0, 0.2])] = -1
        scene[f"{side}_labels"] = labels.to(pick([torch.int32, torch.int64]))
        scene[f"{side}_images"] *= scale
    many = [k / 69 for k in range(70)]
    return scene | {
        "gt_crowd": pick([None, scene["gt_crowd"], scene["gt_crowd"].long()]),
        "gt_area": pick([None, scene["gt_area"]]),
        "pixel_offset": pick([0, 0, 1]),
        "matching": pick(["coco", "first", "voc"]),
        "iou_thresholds": pick([[0.5], [0.75, 0, 1, 0.25], reference.COCO_IOU, many[::3], many]),
        "area_ranges": pick([None, [(1024, 9216), (0, INF)], reference.COCO_AREAS]),
        "max_dets": pick([None, [0], [5, 2], [1, 10, 100]]),
        "recall_thresholds": pick([None, [1, 0, 0.3], reference.COCO_RECALL]),
        "score_thresholds": pick([[], [0.0], [0.3, -INF, 0.7, NAN, INF, -0.1]]),
        "rank_curves": pick([False, True]),
    }


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.seeded
def test_every_option_dtype_and_stride_equals_the_definition(device, seed):
    for case in range(10 * seed, 10 * seed + 10):
        scene = random_case(case)
        views = map_tensors(scenes.strided_copy if case % 2 else torch.clone, on(device, scene))
        assert_equals_reference(evaluate(device, views), scene)
        tensors = [key for key in scene if torch.is_tensor(scene[key])]
        assert_same_bits([views[key] for key in tensors], [scene[key] for key in tensors])


@pytest.mark.parametrize("matching", ["coco", "first", "voc"])
@pytest.mark.seeded
def test_hundreds_of_objects_in_one_image_and_class(device, matching):
    scene = dataset(1, images=2, classes=1, gts=700, preds=120, grid=16, side=500)
    scene["gt_boxes"] = scenes.spoil(scene["gt_boxes"], 0.01, scenes.generator(0))
    for thresholds in ([0.3, 0.6], [0]):
        options = {"matching": matching, "iou_thresholds": thresholds, "area_ranges": [(0, 9216)]}
        assert_equals_reference(evaluate(device, scene | options), scene | options)


@functools.cache
def large_set(classes, dtype):
    """Large enough for every threaded path; the reference sees a sample of its images."""
    scene = dataset(2, images=3000, classes=classes, gts=9000, preds=140_000)
    scene["pred_labels"][::50] = -1
    scene["pred_scores"] = scene["pred_scores"].to(dtype)
    if dtype == torch.float64:
        scene["pred_scores"][::2] = 0.5 + 1e-14 * scene["pred_scores"][::2]
    scene |= {"iou_thresholds": [0.5, 0.75], "area_ranges": [(0, 1e10), (0, 1024)]}
    sample = scene["pred_images"] % 97 == 0
    return scene, sample, reference.match(**select(scene, sample, scene["gt_images"] % 97 == 0))


@pytest.mark.parametrize(("classes", "dtype"), [(1, torch.float64), (9, torch.bfloat16)])
def test_large_sets_on_any_number_of_threads(device, set_threads, classes, dtype):
    scene, sample, (outcome, rank, _) = large_set(classes, dtype)
    options = {"score_thresholds": [0.2, 0.5], "rank_curves": True}
    results = []
    for threads in (1, 2, 3):
        set_threads(threads)
        results.append(evaluate(device, scene, **options))
        assert_same_bits(results[-1], results[0])
    curves = results[-1]
    np.testing.assert_array_equal(curves.outcome[:, :, sample], outcome)
    np.testing.assert_array_equal(curves.rank[sample], rank)
    matches = (tensor.numpy() for tensor in (curves.outcome, curves.rank, curves.num_gt))
    expected = reference.accumulate(*(scene[key] for key in PRED_KEYS[1:]), *matches, **options)
    for name, values in expected.items():
        np.testing.assert_allclose(getattr(curves, name), values, rtol=0, atol=1e-14, err_msg=name)


@pytest.mark.parametrize("thresholds", [61, 62, 63, 64, 65])
def test_slots_and_caps_that_just_fit_in_a_word_or_just_do_not(device, thresholds):
    scene = dataset(7, images=3, classes=2, gts=30, preds=150) | {
        "iou_thresholds": np.linspace(0.1, 0.9, thresholds).tolist(),
        "area_ranges": [(0, 9216)],
        "max_dets": [20, 3],
        "recall_thresholds": [0, 0.2],
    }
    assert_equals_reference(evaluate(device, scene), scene)


@pytest.mark.parametrize(("classes", "caps"), [(70, 1), (23, 3), (3, 33), (3, 64)])
@pytest.mark.parametrize("gts", [2, 150])
def test_more_curves_than_are_sampled_at_once(device, classes, caps, gts):
    scene = dataset(6, images=3, classes=classes, gts=gts) | {
        "max_dets": list(range(caps, 0, -1)),
        "iou_thresholds": [0.3, 0.6, 0.7],
        "recall_thresholds": [0.9, 0, 0.25, 1, 0.1],
    }
    assert_equals_reference(evaluate(device, scene), scene)


@pytest.mark.parametrize("matching", ["coco", "voc"])
@pytest.mark.parametrize(("gts", "preds"), [(3500, 12), (3, 2500)])
def test_a_pile_in_which_all_boxes_overlap(device, matching, gts, preds):
    scene = dataset(7, images=1, classes=1, gts=gts, preds=preds, side=1) | {
        "matching": matching,
        "max_dets": None,
        "iou_thresholds": [0.001, 0.8],
    }
    assert_equals_reference(evaluate(device, scene), scene)


@pytest.mark.parametrize("recall_thresholds", [None, reference.COCO_RECALL])
def test_every_back_end_gives_the_bits_of_the_default_one(device, recall_thresholds):
    scene = dataset(3, gts=600, preds=9000) | {"recall_thresholds": recall_thresholds}
    curves = tuple(evaluate(device, scene))
    detops.set_cpu_isa(detops.available_cpu_isas()[0])
    assert_same_bits(curves, detops.detection_metric_curves(**scene))


@pytest.mark.parametrize("swapped", [None, 1, 4500, 8999])
def test_tied_rows_that_come_image_by_image(device, set_threads, swapped):
    """These need no sorting by image, unless one pair is out of order."""
    set_threads(3)
    scene = dataset(5, images=5000, classes=2, gts=5000, preds=9000, grid=16)
    scene["pred_images"] = torch.arange(9000) // (1 if swapped else 3)
    scene["pred_scores"][:] = 0.5
    if swapped:
        scene["pred_images"][swapped - 1 : swapped + 1] += torch.tensor([1, -1])
        scene["pred_labels"][swapped] = scene["pred_labels"][swapped - 1]
    expected = (scene["pred_labels"] * 9000 + scene["pred_images"]).argsort(stable=True)
    assert torch.equal(detops.detection_metric_curves(**on(device, scene)).order.cpu(), expected)


def test_batches_joined_in_any_order_give_the_bits_of_one_call(device):
    scene = on(device, dataset(4, grid=16))
    batches = [
        select(scene, scene["pred_images"] % 3 == i, scene["gt_images"] % 3 == i) for i in (2, 0, 1)
    ]
    outcome, rank, num_gt = zip(
        *(detops.detection_match(**batch) for batch in batches), strict=True
    )
    columns = [torch.cat([batch[key] for batch in batches]) for key in PRED_KEYS[1:]]
    columns += [torch.cat(outcome, 2), torch.cat(rank)]
    shuffle = torch.randperm(500, generator=scenes.generator(0)).to(device)
    views = [scenes.strided_copy(column[..., shuffle]) for column in columns]
    joined = detops.detection_accumulate(*views, scenes.strided_copy(sum(num_gt)))
    whole = detops.detection_metric_curves(**scene)
    assert_same_bits(joined[:8], whole[:8])
    assert joined.summary() == whole.summary() and joined.best_f1() == whole.best_f1()

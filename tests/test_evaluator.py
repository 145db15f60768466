"""DetectionEvaluator in one process: input forms, ids, refusals and stored state."""

import gc
import io
import json
import random
import weakref

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn.utils.rnn import pad_sequence
from torchmetrics.detection import MeanAveragePrecision
from torchvision import datasets, tv_tensors
from torchvision.ops import box_convert

import torch_detops as detops
from tests.backends import moved
from tests.evaluation_scenes import BOX, all_tensors, as_dicts, by_image, image_ids, pred, target
from tests.metric_scenes import assert_same_bits, dataset, on
from tests.processes import ROOT

XYWH = {"pred_format": "xywh", "target_format": "xywh"}


def computed(*batches, **options):
    evaluator = detops.DetectionEvaluator(**options)
    for batch in batches:
        evaluator.update(*batch)
    return evaluator.compute()


def assert_same_result(actual, expected):
    assert_same_bits(all_tensors(actual), all_tensors(expected))


def whole_pixels(seed=0):
    """Boxes that every format and dtype holds exactly."""
    scene = dataset(seed, grid=8, side=60)
    del scene["gt_crowd"], scene["gt_area"]
    for key in ("pred_boxes", "gt_boxes"):
        scene[key] = box_convert(scene[key].clamp(max=120), "xywh", "xyxy").float()
    return by_image(scene | {"box_format": "xyxy", "pred_scores": scene["pred_scores"].float()})


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"matching": "voc", "pixel_offset": 1, "area_ranges": None, "recall_thresholds": None},
        {"max_dets": [3, 1], "iou_thresholds": 0.3, "score_thresholds": [0.5], "rank_curves": True},
        {"matching": "first", "max_dets": None, "area_ranges": [(0, 4000), (2000, 1e9)]},
    ],
    ids=["coco", "voc", "cuts", "first"],
)
def test_any_batching_and_order_gives_the_bits_of_one_call(device, options):
    scene = on(device, by_image(dataset(1, grid=16)))
    expected = detops.detection_metric_curves(**scene, **options)
    ids = image_ids(scene)
    for size in (1, 5, len(ids)):
        random.Random(size).shuffle(ids)
        batches = (as_dicts(scene, ids[i : i + size]) for i in range(0, len(ids), size))
        result = computed(*batches, **XYWH, **options)
        assert_same_result(result, expected)
        assert result.ap.device == device and str(result) == str(expected)


def test_what_torchmetrics_accepts_gives_its_result():
    scene = dataset(2)
    preds, targets = as_dicts(scene, [*image_ids(scene), -1])
    for image in preds + targets:
        image["boxes"] = box_convert(image["boxes"], "xywh", "xyxy").round().long()
    preds[0] = {"boxes": torch.tensor([]), "scores": torch.tensor([]), "labels": torch.tensor([])}
    targets[1] = {"boxes": torch.tensor([]), "labels": torch.tensor([]), "image_id": 10}
    del targets[2]["area"], targets[3]["iscrowd"]
    peer = MeanAveragePrecision()
    peer.update(preds, targets)
    theirs = peer.compute()
    grids = {"iou_thresholds": peer.iou_thresholds, "recall_thresholds": peer.rec_thresholds}
    ours = computed((preds, targets, range(len(preds))), **grids).summary()
    assert ours == pytest.approx({key: theirs[key].item() for key in ours}, abs=1e-6)


@pytest.mark.parametrize("convert", [torch.Tensor.tolist, torch.Tensor.numpy])
def test_columns_may_be_lists_or_arrays(convert):
    scene = by_image(dataset(3))
    batch = [
        [{k: convert(v) if torch.is_tensor(v) else v for k, v in image.items()} for image in side]
        for side in as_dicts(scene, [*image_ids(scene), 1000])
    ]
    assert_same_result(computed(batch, **XYWH), detops.detection_metric_curves(**scene))


def test_each_image_keeps_its_own_dtype_and_format(device):
    scene = on(device, whole_pixels())
    preds, targets = as_dicts(scene, image_ids(scene))
    dtypes = [torch.int32, torch.float16, torch.uint8, torch.float64, torch.bfloat16]
    for i, (found, truth) in enumerate(zip(preds, targets, strict=True)):
        found["boxes"] = box_convert(found["boxes"], "xyxy", "cxcywh").to(dtypes[i % 5])
        found["labels"] = found["labels"].to([torch.int32, torch.uint8][i % 2])
        name = ["xyxy", "xywh", "cxcywh"][i % 3]
        boxes = box_convert(truth["boxes"], "xyxy", name)
        truth["boxes"] = tv_tensors.BoundingBoxes(boxes, format=name, canvas_size=(300, 300))
    result = computed((preds, targets), pred_format="cxcywh", target_format="xywh")
    assert_same_result(result, detops.detection_metric_curves(**scene))


def test_padded_detections_and_targets(device):
    scene = on(device, whole_pixels(4))
    ids = [*image_ids(scene), 1000]
    preds, targets = as_dicts(scene, ids)
    # Rows past the counts look valid, and still do not count.
    boxes, scores, labels = (pad_sequence([p[key] for p in preds], True) for key in preds[0])
    counts = labels.new_tensor([len(p["labels"]) for p in preds])
    detections = detops.Detections(boxes, scores, labels, labels, counts)
    expected = detops.detection_metric_curves(**scene)
    for batch in (
        (detections, detops.pad_targets(targets), torch.tensor(ids)),
        (detections, moved(targets, "cpu")),
        (detections.to_list(), list(detops.pad_targets(targets))),
    ):
        pred_format = "xywh" if batch[0] is detections else "xyxy"
        assert_same_result(computed(batch, pred_format=pred_format), expected)


@pytest.mark.parametrize("keys", [None, ("boxes", "labels", "iscrowd", "area")])
def test_targets_straight_from_the_wrapped_coco_dataset(tmp_path, keys):
    Image.new("RGB", (64, 64)).save(tmp_path / "image.png")
    box = {"category_id": 3, "bbox": [10, 10, 20, 20], "area": 2000.5, "iscrowd": 0}
    coco = {
        "images": [{"id": i, "file_name": "image.png"} for i in (5, 6, 7)],
        "annotations": [box | {"id": 1, "image_id": 5}, box | {"id": 2, "image_id": 7}],
    }
    (tmp_path / "gt.json").write_text(json.dumps(coco))
    plain = datasets.CocoDetection(tmp_path, tmp_path / "gt.json")
    wrapped = datasets.wrap_dataset_for_transforms_v2(plain, target_keys=keys)
    targets = [wrapped[i][1] for i in range(3)]
    assert targets[1] == {"image_id": 6}
    preds = [pred([10.0, 10, 30, 30], label=3, score=score) for score in (0.9, 0.8, 0.7)]
    summary = computed((preds, targets)).summary()
    assert summary["map"] == pytest.approx((51 + 50 * 2 / 3) / 101)
    assert summary["mar_medium" if keys else "mar_small"] == 1


def test_no_graph_box_or_input_is_kept():
    weight = torch.ones((), requires_grad=True)
    found = {key: v * weight if v.is_floating_point() else v for key, v in pred(BOX).items()}
    plain, truth = pred(BOX, score=0.5), target(BOX)
    evaluator = detops.DetectionEvaluator()
    evaluator.update([found], [truth])
    evaluator.update([plain], [truth])
    expected = evaluator.compute()
    inputs = [*found.values(), *plain.values(), *truth.values()]
    references = [weakref.ref(tensor) for tensor in [weight, *inputs]]
    with torch.no_grad():
        torch._foreach_add_(inputs, 5)
    del weight, found, plain, truth, inputs
    gc.collect()
    assert not any(reference() is not None for reference in references)
    assert_same_result(evaluator.compute(), expected)
    state = [value for value in evaluator.state_dict().values() if torch.is_tensor(value)]
    assert not any(tensor.requires_grad for tensor in state)
    assert [tensor.tolist() for tensor in state if tensor.is_floating_point()] == [
        pytest.approx([0.9, 0.5])
    ]


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad, torch.autocast])
def test_batches_from_any_mode_join(mode):
    evaluator = detops.DetectionEvaluator()
    with mode("cpu") if mode is torch.autocast else mode():
        evaluator.update([pred(BOX)], [target(BOX)], [2])
    evaluator.update([pred()], [target(BOX)], [1])
    assert evaluator.compute().summary()["map"] == pytest.approx(51 / 101)


def test_a_batch_may_have_more_objects_than_there_can_be_classes():
    count = 2**20 + 3
    crowd = torch.arange(count) % 3 == 0
    boxes, labels = torch.tensor([0.0, 0, 9, 9]).expand(count, 4), torch.zeros(count).long()
    evaluator = detops.DetectionEvaluator()
    evaluator.update([pred(BOX)], [{"boxes": boxes, "labels": labels, "iscrowd": crowd}])
    assert torch.equal(evaluator.state_dict()["gt_counted"][0], ~crowd)


def test_classes_follow_the_labels_and_reset_forgets_everything():
    evaluator = detops.DetectionEvaluator(class_names={4: "cat"})
    evaluator.update([], [])
    assert evaluator.compute().num_gt.shape == (4, 0)
    evaluator.update([pred(BOX, label=6)], [target(BOX, label=4)], [1])
    assert evaluator.compute().num_gt[0].tolist() == [0, 0, 0, 0, 1, 0, 0]
    assert "\ncat " in str(evaluator.compute())
    evaluator.reset()
    evaluator.update([pred(BOX)], [target(BOX)], [1])
    assert evaluator.compute().num_gt[0].tolist() == [1]
    assert computed(num_classes=3).num_gt[0].tolist() == [0, 0, 0]


@pytest.mark.parametrize(
    ("own", "given", "hit_is_first"),
    [
        ([None, None], None, True),
        ([10, 9], None, False),
        ([torch.tensor([10]), np.int64(9)], None, False),
        ([10, 9], np.array([1, 2]), True),
        ([None, None], ["10", "9"], True),
        ([None, None], [2**70, -1], False),
    ],
)
def test_ids_or_else_arrival_break_ties(own, given, hit_is_first):
    targets = [target(BOX, image_id=own[0]), target(image_id=own[1])]
    summary = computed(([pred(BOX), pred(BOX)], targets, given)).summary()
    assert summary["map"] == pytest.approx(1 if hit_is_first else 0.5)


GOOD = pred(BOX), target(BOX)
REFUSED = {
    r"image id 1 was already seen.*reset\(\)": (*GOOD, 1),
    "image id 2 was already seen": (*GOOD, 2),
    r"image_ids\[1\] must be an integer or a string, got 1.5": (*GOOD, 1.5),
    "labels of preds must be below num_classes=3, got 3": (pred(BOX, label=3), GOOD[1], 3),
    "labels of targets must be below num_classes=3, got 7": (GOOD[0], target(BOX, label=7), 3),
    r"preds\[1\] must have the key 'scores'": (target(BOX), GOOD[1], 3),
    r"preds\[1\] must be a dict, got NoneType": (None, GOOD[1], 3),
    r"targets\[1\] must have the key 'boxes'": (GOOD[0], {"bbox": [BOX], "labels": [0]}, 3),
    r"\['boxes'\] must have shape \[N, 4\], got \[4\]": (GOOD[0] | {"boxes": BOX}, GOOD[1], 3),
    r"\['scores'\] must have shape \[1\].*\[2\]": (GOOD[0] | {"scores": [1, 1]}, GOOD[1], 3),
    r"\['area'\] must have shape \[1\].*\[0\]": (GOOD[0], target(BOX, area=[]), 3),
    r"\['labels'\] must have an integer dtype": (GOOD[0], target(BOX, label=0.5), 3),
    r"\['labels'\] must be a tensor or a list": (GOOD[0], GOOD[1] | {"labels": ["cat"]}, 3),
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_refused_batch_changes_nothing(device, message):
    evaluator = detops.DetectionEvaluator(3)
    evaluator.update(*moved(([pred()], [target(BOX)]), device), [1])
    before = evaluator.compute()
    found, truth, image = REFUSED[message]
    with pytest.raises(ValueError, match=f"DetectionEvaluator: .*{message}"):
        evaluator.update(*moved(([GOOD[0], found], [GOOD[1], truth]), device), [2, image])
    assert_same_result(evaluator.compute(), before)
    evaluator.update(*moved(([GOOD[0]], [GOOD[1]]), device), [2])
    assert evaluator.compute().summary()["map"] == pytest.approx(51 / 101)


@pytest.mark.parametrize(
    ("batch", "options", "message"),
    [
        ((GOOD[0], [GOOD[1]]), {}, "preds must be Detections or a list"),
        (([GOOD[0]], GOOD[1]), {}, r"targets must be \(gt_boxes, gt_labels\) or a list"),
        (([GOOD[0]], []), {}, "targets must have the 1 images of preds, got 0"),
        (([GOOD[0]], [GOOD[1]], [1, 2]), {}, "one id for each of the 1 images, got 2"),
        (([GOOD[0]], tuple(GOOD[1].values())), {}, r"gt_boxes must have shape \[B, N, 4\]"),
        (([pred(BOX, label=2**40)], [GOOD[1]]), {}, r"be below \d+ \(number the classes from 0"),
        ((), {"num_classes": 2**40}, "num_classes must be None or an integer in"),
        ((), {"num_classes": 3.0}, "num_classes must be None or an integer in"),
        ((), {"pred_format": "yxyx"}, "pred_format must be one of"),
        ((), {"iou_thresholds": [50]}, r"iou_thresholds must lie in \[0, 1\], got 50"),
    ],
)
def test_bad_batches_and_options_are_named(batch, options, message):
    with pytest.raises(ValueError, match=f"DetectionEvaluator: .*{message}"):
        computed(batch, **options)


def test_state_survives_weights_only_loading_and_goes_on(device):
    scene = on(device, by_image(dataset(5, grid=16)))
    ids = image_ids(scene)
    first, second = detops.DetectionEvaluator(**XYWH), detops.DetectionEvaluator(**XYWH)
    with torch.inference_mode():
        first.update(*as_dicts(scene, ids[::2]))
    torch.save(first.state_dict(), file := io.BytesIO())
    second.update(*as_dicts(scene, ids[:2]))
    second.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    with pytest.raises(ValueError, match="already seen"):
        second.update(*as_dicts(scene, ids[:1]))
    second.update(*as_dicts(scene, ids[1::2]))
    assert_same_result(second.compute(), detops.detection_metric_curves(**scene))


def stored_state():
    """Saved by version 0.1.0 from the batch below. Never save it again: users have such files."""
    return torch.load(ROOT / "tests/golden/evaluator_state_v1.pt", weights_only=True)


STORED_BATCH = (
    [pred(BOX, [0, 0, 10, 6], label=1), pred(), pred([0.0, 0, 50, 50], score=0.25)],
    [target(BOX, label=1), target(BOX, label=1), target([0.0, 0, 50, 40], BOX, iscrowd=[0, 1])],
    [7, "b.jpg", 3],
)


def test_the_stored_sample_of_version_1_loads():
    evaluator = detops.DetectionEvaluator()
    evaluator.load_state_dict(stored_state())
    assert [row["ap"] for row in evaluator.compute().per_class()] == pytest.approx([0.7, 51 / 101])
    assert_same_result(evaluator.compute(), computed(STORED_BATCH))
    assert evaluator.state_dict().keys() == stored_state().keys()


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({"version": 2}, {}, r"state\['version'\] must be 1, got 2"),
        ({}, {"max_dets": [300]}, "max_det must be this evaluator's 300, got 100"),
        ({}, {"num_classes": 1}, "labels must be below num_classes=1, got 1"),
        ({"image_ids": [7]}, {}, r"pred_images'\] must lie in \[0, 1\)"),
        ({"image_ids": [7, 7, 3]}, {}, "image id 7 was already seen"),
        ({"pred_rank": torch.zeros(2).int()}, {}, r"pred_rank'\] must be torch.int32 \[3\]"),
        ({"gt_counted": None}, {}, r"gt_counted'\] must be a tensor"),
    ],
)
def test_a_state_that_does_not_fit_is_refused_and_changes_nothing(change, options, message):
    evaluator = detops.DetectionEvaluator(**options)
    evaluator.update([pred(BOX)], [target(BOX)])
    before = evaluator.compute()
    with pytest.raises(ValueError, match=message):
        evaluator.load_state_dict(stored_state() | change)
    assert_same_result(evaluator.compute(), before)


def test_a_float16_area_that_overflowed_is_large():
    box = [0.0, 0, 300, 300]
    truth = target(box, area=torch.tensor([90_000.0]).half())
    summary = computed(([pred(box)], [truth])).summary()
    assert summary["map"] == summary["map_large"] == pytest.approx(1)


@pytest.mark.parametrize("dtype", [np.uint16, np.uint32])
def test_wide_unsigned_labels(dtype):
    truth = [target(BOX) | {"labels": np.array([2], dtype)}, target(BOX, label=1)]
    assert computed(([pred(BOX, label=2), pred()], truth)).num_gt[0].tolist() == [0, 1, 1]


def test_a_state_with_numpy_options_loads_safely():
    options = {"pixel_offset": np.int64(1), "matching": np.str_("voc")}
    evaluator, stream = detops.DetectionEvaluator(**options), io.BytesIO()
    evaluator.update([pred(BOX)], [target(BOX)])
    torch.save(evaluator.state_dict(), stream)
    restored = detops.DetectionEvaluator(**options)
    restored.load_state_dict(torch.load(io.BytesIO(stream.getvalue()), weights_only=True))
    assert_same_result(restored.compute(), evaluator.compute())


def test_the_default_device_has_no_say():
    boxes = tv_tensors.BoundingBoxes([BOX], format="XYXY", canvas_size=(20, 20))
    batch = (
        [pred(BOX)] * 2,
        [{"boxes": boxes, "labels": [0]}, {"boxes": np.ones((1, 4)), "labels": [0]}],
    )
    expected = computed(batch)
    with torch.device("meta"):
        curves = computed(batch)
        table = curves.table()
        curves.plot()
    assert_same_result(curves, expected)
    assert table == expected.table()


def test_refusals_give_the_cause():
    backwards = target(BOX, BOX) | {"boxes": np.ones((2, 4))[::-1]}
    with pytest.raises(ValueError, match="stride in the given numpy array is negative"):
        computed(([pred()], [backwards]))
    with pytest.raises(ValueError, match=r"num_classes must .* got tensor\(80\)"):
        detops.DetectionEvaluator(torch.tensor(80))
    with pytest.raises(ValueError, match=r"class_names must .* from labels to names"):
        detops.DetectionEvaluator(class_names={"cat": 0})

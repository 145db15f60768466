"""`torch-detops eval` and load_coco."""

import gc
import json
import math
import os
import re
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
import torch

import torch_detops as detops
from tests.metric_scenes import dataset
from tests.processes import ROOT, output_of
from tests.reference import pycoco
from torch_detops.cli import main

BOX = [0, 0, 10, 10]
HIT = {"image_id": 1, "category_id": 1, "bbox": BOX, "score": 0.9}


def truth(*annotations, images=(1,), categories=(1,)):
    return {
        "images": [{"id": image} for image in images],
        "categories": [{"id": c, "name": f"class {c}"} for c in categories],
        "annotations": [{"image_id": 1, "category_id": 1, "bbox": BOX} | a for a in annotations],
    }


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Saves two files, each given as bytes or as values, and returns (status, stdout, stderr)."""
    monkeypatch.chdir(tmp_path)

    def run(gt, results, *options):
        for name, content in (("gt.json", gt), ("results.json", results)):
            data = content if isinstance(content, bytes) else json.dumps(content).encode()
            (tmp_path / name).write_bytes(data)
        return main(["eval", "gt.json", "results.json", *options]), *capsys.readouterr()

    return run


@pytest.fixture
def report(run):
    def report(gt, results, *options):
        status, out, err = run(gt, results, "--json", *options)
        assert (status, err) == (0, "")
        return json.loads(out, parse_constant=pytest.fail)

    return report


def assert_statistics(report, expected):
    values = np.array(list(report.values())[:12], dtype=float)
    np.testing.assert_allclose(values, expected, rtol=0, atol=1e-12)


@pytest.mark.parametrize("index", range(4))
def test_real_files_give_the_figures_of_pycocotools(data_dir, report, index):
    case = json.loads((data_dir / "coco/expected.json").read_bytes())["cases"][index]
    files = [(data_dir / "coco" / case[key]).read_bytes() for key in ("gt", "results")]
    found = report(*files, "--per-class")
    assert_statistics(found, [math.nan if v == -1 else v for v in case["stats"].values()])
    ids = sorted(category["id"] for category in json.loads(files[0])["categories"])
    aps = {str(i): row["ap"] for i, row in zip(ids, found["per_class"], strict=True)}
    expected = {key: ap for key, ap in case["AP_per_category"].items() if ap not in (-1, None)}
    assert {k: ap for k, ap in aps.items() if ap is not None} == pytest.approx(expected, abs=1e-12)


@pytest.mark.parametrize("index", range(4))
def test_real_files_give_the_arrays_of_pycocotools(data_dir, index):
    case = json.loads((data_dir / "coco/expected.json").read_bytes())["cases"][index]
    paths = [data_dir / "coco" / case[key] for key in ("gt", "results")]
    curves = detops.detection_metric_curves(**detops.load_coco(*paths).inputs)
    expected = pycoco.evaluate(*(json.loads(path.read_bytes()) for path in paths))
    np.testing.assert_array_equal(curves.pr_curve, expected["precision"])
    np.testing.assert_array_equal(curves.pr_scores, expected["scores"])
    np.testing.assert_array_equal(curves.ar, expected["recall"])


@pytest.mark.parametrize(
    ("image_id", "category_id"),
    [(lambda i: 1000 - i, lambda c: 90 - 7 * c), (lambda i: f"{i}.jpg", lambda c: c)],
    ids=["gaps", "strings and from 0"],
)
def test_ids_rank_in_sorted_order_as_in_pycocotools(report, image_id, category_id):
    gt, results = pycoco.as_coco(dataset(7, images=20, preds=3000, grid=16))
    for row in gt["annotations"] + results:
        row |= {
            "image_id": image_id(row["image_id"]),
            "category_id": category_id(row["category_id"]),
        }
    for key, renamed in (("images", image_id), ("categories", category_id)):
        gt[key] = [row | {"id": renamed(row["id"])} for row in gt[key]]
    assert_statistics(report(gt, results), pycoco.evaluate(gt, results)["stats"])


def test_boxes_and_scores_stay_float64(report):
    found = report(truth({"bbox": [0, 0, 10, 10.1]}), [HIT | {"bbox": [0, 0, 10, 7.575]}])
    assert found["map"] == pytest.approx(0.6)
    miss = HIT | {"bbox": [50, 50, 10, 10], "score": 0.99999998}
    assert report(truth({}), [miss, HIT | {"score": 0.99999999}])["map"] == pytest.approx(1)


def saved(encoding, **options):
    return lambda value: json.dumps(value, **options).replace("\n", "\r\n").encode(encoding)


def with_fields(**fields):
    def add(value):
        if isinstance(value, dict):
            return value | {"annotations": add(value["annotations"]), "info": fields}
        return [row | fields for row in value]

    return add


FORMS = {
    "byte-order mark": saved("utf-8-sig"),
    "UTF-16": saved("utf-16"),
    "indented": saved("utf-8", indent=2, sort_keys=True),
    "compact": saved("utf-8", separators=(",", ":")),
    "extra fields": with_fields(segmentation={"counts": "a\\b"}, id=0, ignore=1, note=None),
    "objects in entries": with_fields(points=[{"x": 1}] * 20),
    "JSON in strings": with_fields(note="}, {" * 50),
    "ids as floats": lambda value: re.sub(r'(_id": \d+)', r"\1.0", json.dumps(value)).encode(),
    "quoted numbers": lambda value: re.sub(r"(\d+\.\d+)", r'"\1"', json.dumps(value)).encode(),
    "a whole dataset": lambda v: v if isinstance(v, dict) else truth() | {"annotations": v},
}


@pytest.mark.parametrize("form", FORMS)
def test_files_as_people_save_them(report, form):
    scene = dataset(8, preds=4000, grid=4)
    files = pycoco.as_coco(scene)
    assert report(*map(FORMS[form], files)) == detops.detection_metric_curves(**scene).summary()


def test_area_and_iscrowd_are_optional_and_undefined_values_are_null(report):
    large = {"bbox": [0, 0, 100, 100], "area": None, "iscrowd": None}
    found = report(truth({}, large, {"iscrowd": True}), [HIT])
    assert [found[f"mar_{area}"] for area in ("small", "medium", "large")] == [1, None, 0]
    assert report(truth({}), [])["map"] == 0 and report(truth(), [HIT])["map"] is None


def test_what_is_left_out_gets_one_line(run):
    strays = [HIT | {"category_id": category, "score": 1} for category in (9, 0, 9)]
    status, out, err = run(truth({}), [*strays, HIT], "--json")
    assert status == 0 and json.loads(out)["map"] == pytest.approx(1)
    assert err == (
        "torch-detops: warning: left out 3 detections of results.json whose category_id the ground "
        "truth does not list: 0, 9\n"
    )
    status, out, err = run(truth({}, {"image_id": 5}), [HIT], "--json")
    assert json.loads(out)["mar_1"] == 1 and re.fullmatch(r".*1 annotations of gt.json.*5\n", err)


MANY = [HIT] * 5000
AS_DATASET = truth({"score": 0.9})


@pytest.mark.parametrize(
    ("gt", "results", "message"),
    [
        (
            truth(),
            [*MANY, HIT | {"image_id": "1"}],
            r"results.json: .*'1' at `\$\[5000\]`.*a string",
        ),
        (truth(images=[2]), AS_DATASET, r"image_id 1 at `\$.annotations\[0\]` .* of gt.json"),
        (truth(), [*MANY, HIT | {"bbox": [1, 2, 3]}], r"results.json: .*\[5000\].bbox.*four"),
        (truth(), [HIT | {"bbox": [*BOX, 0.9]}], r"results.json: .*\$\[0\].bbox.*four"),
        (truth(), [HIT | {"bbox": [0, 0, "a", 1]}], r"results.json: .*\$\[0\].bbox\[2\]"),
        (truth(), [HIT | {"score": None}], r"results.json: .*\$\[0\].score"),
        (truth({}, {"bbox": None}), [], r"gt.json: .*\$.annotations\[1\].bbox.*four"),
        ([HIT], truth({}), "gt.json: .*swapped"),
        ([], truth({}), "gt.json: .*swapped"),
        (AS_DATASET, truth({}), "results.json: .*`score`.*swapped"),
        (truth(), json.dumps(MANY).encode()[:-9], "results.json: not valid JSON: .*truncated"),
        (truth(), [HIT | {"bbox": [math.nan] * 4}], r'results.json: .*"image_id": 1, .*\[NaN'),
        (truth(), [HIT, HIT | {"score": "nan"}], r"results.json: `\$\[1\].score` must be finite"),
        (truth({"bbox": [0, 0, "inf", 1]}), [], r"gt.json: `\$.annotations\[0\].bbox` must be fin"),
        (truth(), b"", "results.json: not valid JSON"),
        (b"\x89PNG\r\n", [], "gt.json: not valid JSON"),
        (truth(), "\n".join([json.dumps(HIT)] * 2).encode(), "results.json: .*not JSON Lines"),
        (b'{"info": ' + b"[" * 100_000, [], "gt.json: not valid JSON"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_a_bad_file_gets_one_line_naming_the_entry(run, gt, results, message):
    status, out, err = run(gt, results)
    assert (status, out) == (1, "") and re.fullmatch(f"torch-detops: error: .*{message}.*\n", err)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--device", "cuda:99"], "--device cuda:99: "),
        (["--device", "abacus"], "--device abacus: "),
        (["--max-dets", "-1"], "max_dets must be at least 0"),
        (["--plot", "absent/curves.png"], "absent/curves.png: No such file"),
        (["--plot", "curves.doc"], "Format 'doc' is not supported"),
    ],
)
def test_a_bad_option_gets_one_line(run, options, message):
    status, out, err = run(truth({}), [HIT], *options)
    assert status == 1 and re.fullmatch(f"torch-detops: error: .*{message}.*\n", err)
    assert ("map_50" in out) == ("--plot" in options)


def test_of_a_repeated_key_the_last_list_counts(report):
    miss, hit = (json.dumps([HIT | {"bbox": box}]) for box in ([50, 50, 5, 5], BOX))
    for first, last, expected in (miss, hit, 1), (hit, miss, 0), (hit, "[]", 0):
        results = f'{{"annotations": {first}, "annotations": {last}}}'.encode()
        assert report(truth({}), results)["map"] == pytest.approx(expected)


def test_loading_leaves_nothing_large_to_the_garbage_collector(tmp_path):
    paths = tmp_path / "gt.json", tmp_path / "results.json"
    for path, content in zip(paths, [truth({}), [HIT] * 20_000], strict=True):
        path.write_text(json.dumps(content))
    detops.load_coco(*paths)
    gc.disable()
    tracemalloc.start()
    try:
        detops.load_coco(*paths)
        kept, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
        gc.enable()
    assert kept < 100_000
    assert peak < paths[1].stat().st_size + 150 * 20_000


def test_a_missing_file_is_named(tmp_path, capsys):
    assert main(["eval", str(tmp_path / "absent.json"), str(tmp_path)]) == 1
    assert capsys.readouterr().err.endswith("absent.json: No such file or directory\n")


def test_max_dets_and_device(report, device):
    pytest.importorskip("msgspec")  # `make gpu-check` installs nothing
    boxes = [{"bbox": [20 * i, 0, 10, 10]} for i in range(150)]
    files = truth(*boxes), [HIT | box for box in boxes]
    assert report(*files, "--device", str(device))["map"] == pytest.approx(67 / 101)
    found = report(*files, "--max-dets", "300")
    assert found == report(*files, "--max-dets", "1", "10", "300") and len(found) == 12
    assert (found["map"], found["mar_300"]) == pytest.approx((1, 1))


def test_the_table_and_plot_come_from_what_load_coco_returns(run, tmp_path):
    gt = truth({}, {"category_id": 0}, categories=(1, 0))
    gt["categories"][1]["name"] = "_кот $x$"
    status, out, err = run(gt, [HIT], "--per-class", "--plot", "curves.svg")
    inputs, names = detops.load_coco("gt.json", tmp_path / "results.json")
    assert names == ["_кот $x$", "class 1"] and inputs["gt_labels"].tolist() == [1, 0]
    assert inputs["pred_boxes"].dtype == inputs["pred_scores"].dtype == torch.float64
    curves = detops.detection_metric_curves(**inputs, class_names=names)
    assert (status, out, err) == (0, f"{curves}\n", "") and names[0] in out
    assert names[0] in (tmp_path / "curves.svg").read_text("utf-8")
    assert run(gt, [HIT])[1] == curves.table(per_class=False) + "\n"


def test_a_reader_that_leaves_early_costs_no_plot(run, tmp_path):
    run(truth({}), [HIT])
    reader, writer = os.pipe()
    os.close(reader)
    command = sys.executable, "-m", "torch_detops", "eval", "gt.json", "results.json"
    variables = os.environ | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run([*command, "--plot", "curves.png"], stdout=writer, env=variables)
    os.close(writer)
    assert done.returncode == 0 and (tmp_path / "curves.png").exists()


def test_as_a_module_on_an_ascii_terminal_and_with_no_extra_imported(run, tmp_path):
    run(truth({}) | {"categories": [{"id": 1, "name": "猫"}]}, [HIT])
    script = (
        "import runpy, sys, torch_detops; assert 'msgspec' not in sys.modules\n"
        "sys.modules.update(matplotlib=None, lightning=None, torchvision=None)\n"
        "runpy.run_module('torch_detops', run_name='__main__')"
    )
    command = sys.executable, "-c", script, "eval", "gt.json", "results.json", "--per-class"
    out = output_of(*command, cwd=tmp_path, PYTHONPATH=ROOT, PYTHONIOENCODING="ascii")
    assert re.search(r"^map +1\.000 ", out, re.M) and "\n\\u732b " in out

"""MetricCurves: the summary, the best F1, the table and the plot."""

import dataclasses
import io
import math
import pickle
import sys

import pytest
import torch

import torch_detops as detops
from tests.metric_scenes import PRED_KEYS, apart, assert_same_bits, dataset, on, one_image, select
from tests.scenes import generator, strided_copy

NAN = math.nan
KEYS = ["map", "map_50", "map_75", "map_small", "map_medium", "map_large"]
KEYS += ["mar_1", "mar_10", "mar_100", "mar_small", "mar_medium", "mar_large"]
ODD_NAMES = ["$5 or $6", "_hidden", r"$\broken{$", "кошка", "two\nlines"]


def evaluate(scene, **options):
    return detops.detection_metric_curves(**scene | options)


def undefined(summary):
    return [key for key, value in summary.items() if math.isnan(value)]


def test_summary_finds_thresholds_ranges_and_caps_by_value():
    scene = dataset()
    full = evaluate(scene).summary()
    assert list(full) == KEYS and not undefined(full)
    assert all(type(value) is float for value in full.values())

    areas = detops.metrics.COCO_AREAS
    shuffled = evaluate(
        scene,
        iou_thresholds=detops.metrics.COCO_IOU[::-1],
        area_ranges=[areas[0], *areas[:0:-1]],
        max_dets=[100, 1, 10],
    )
    assert shuffled.summary() == full

    partial = evaluate(scene, iou_thresholds=0.75, area_ranges=areas[::2], max_dets=None).summary()
    assert undefined(partial) == ["map_50", "map_small", "map_large", "mar_small", "mar_large"]
    assert partial["map"] == partial["map_75"] == full["map_75"]
    assert [key for key in partial if key not in KEYS] == ["mar"]


def test_summary_leaves_out_whatever_is_nan():
    curves = evaluate(dataset())
    before = curves.summary()
    curves.ap[0, 0] = NAN
    after = curves.summary()
    assert after["map_50"] == pytest.approx(curves.ap[0, 1:, 0, 2].nanmean().item(), abs=1e-15)
    assert after["map_50"] != before["map_50"] and after["mar_100"] == before["mar_100"]


@pytest.mark.parametrize("classes", [0, 1, 7, 300])
@pytest.mark.parametrize("change", [torch.Tensor.double, torch.Tensor.float, strided_copy])
def test_summary_is_the_mean_over_classes_of_any_tables(classes, change):
    tables = torch.rand(2, 10, classes, 4, 3, dtype=torch.float64, generator=generator(0))
    tables = tables.masked_fill(tables[:1, :1, :, :, :1] < 0.3, NAN)
    ap, ar = map(change, tables)
    summary = dataclasses.replace(evaluate(dataset()), ap=ap, ar=ar).summary()
    for key, entries in {
        "map": ap[:, :, 0, 2],
        "map_75": ap[5, :, 0, 2],
        "map_large": ap[:, :, 3, 2],
        "mar_1": ar[:, :, 0, 0],
        "mar_small": ar[:, :, 1, 2],
    }.items():
        assert summary[key] == pytest.approx(
            float(entries.double().nanmean()), abs=1e-14, nan_ok=True
        )


def test_options_may_be_tensors_and_float32_grids_keep_their_names():
    grid, areas = torch.linspace(0.5, 0.95, 10), torch.tensor(detops.metrics.COCO_AREAS)
    curves = evaluate(dataset(), iou_thresholds=grid, area_ranges=areas, max_dets=torch.tensor(5))
    assert not undefined(curves.summary()) and "mar_5" in curves.summary()
    assert 0 < curves.best_f1(0.55).f1 <= curves.best_f1().f1


def test_accumulate_is_told_its_thresholds_unless_they_are_cocos():
    scene = dataset()
    columns = [scene[key] for key in PRED_KEYS[1:]]
    options = {"iou_thresholds": [0.75, 0.5], "area_ranges": None}
    matches = detops.detection_match(**scene, **options)
    untold = detops.detection_accumulate(*columns, *matches)
    assert "map_50" in undefined(untold.summary()) and "the first IoU threshold" in str(untold)
    with pytest.raises(ValueError, match="pass iou_thresholds to detection_accumulate"):
        untold.best_f1()
    told = detops.detection_accumulate(*columns, *matches, **options)
    assert told.best_f1() == evaluate(scene).best_f1()


def test_best_f1_never_cuts_inside_a_tie(device):
    scene = one_image(apart(2) + apart(4, y=50), apart(3), [0.9] + [0.6] * 5)
    curves = evaluate(on(device, scene), score_thresholds=[0.9, 0.6])
    assert curves.best_f1() == (scene["pred_scores"][0].item(), 1, 1 / 3, 0.5)
    assert curves.f1[0, 0].tolist() == [0.5, 4 / 9]


def test_the_highest_of_equally_good_thresholds_wins(device):
    scene = one_image([*apart(1), *apart(2, y=50), apart(2)[1]], apart(2), [4, 3, 2, 1])
    curves = evaluate(on(device, scene), score_thresholds=[4, 1])
    assert curves.f1[0, 0].tolist() == [2 / 3, 2 / 3]
    assert curves.best_f1().threshold == curves.best_f1(per_class=True).threshold.item() == 4


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("grid", [None, 16])
def test_best_f1_is_the_best_of_all_cuts_and_applying_it_reproduces_it(device, dtype, grid):
    scene = on(device, dataset(5, grid=grid) | {"max_dets": [6]})
    scores = scene["pred_scores"] = scene["pred_scores"].to(dtype)
    scene["pred_labels"][::9] = -1
    cuts = scores.unique().flip(0)
    curves = evaluate(scene, score_thresholds=cuts)

    def point(counts):
        tp, fp, fn = counts.tolist()
        return tp / max(tp + fp, 1), tp / (tp + fn), 2 * tp / (2 * tp + fp + fn)

    def best_of(counts):
        points = [(cut, *point(row)) for cut, row in zip(cuts.tolist(), counts, strict=True)]
        return max(points, key=lambda point: point[3])

    for t, iou in ((0, 0.5), (3, 0.65)):
        best = curves.best_f1(iou)
        assert best == best_of(curves.counts[t].sum(0))
        deployed = evaluate(select(scene, scores >= best.threshold))
        assert point(deployed.counts[t, :, 0].sum(0)) == best[1:]
        rows = torch.stack(curves.best_f1(iou, per_class=True), 1).tolist()
        assert [tuple(row) for row in rows] == [best_of(counts) for counts in curves.counts[t]]


def test_best_f1_of_classes_without_predictions_or_objects(device):
    scene = one_image(apart(2), apart(2), [0.75, 0.5]) | {"num_classes": 4}
    scene |= {"pred_labels": torch.tensor([1, 3]), "gt_labels": torch.tensor([1, 2])}
    best = evaluate(on(device, scene)).best_f1(per_class=True)
    assert repr(best) == (
        "BestF1(threshold=[nan, 0.75, nan, 0.5], precision=[0.0, 1.0, 0.0, 0.0], "
        "recall=[0.0, 1.0, 0.0, 0.0], f1=[0.0, 1.0, 0.0, 0.0])"
    )
    threshold, *rest = evaluate(on(device, one_image([], apart(1)))).best_f1()
    assert math.isnan(threshold) and rest == [0, 0, 0]


def test_an_iou_threshold_that_was_not_evaluated_is_refused():
    curves = evaluate(dataset(), iou_thresholds=[0.3])
    with pytest.raises(ValueError, match=r"best_f1: iou_threshold .* \(0.3,\), got 0.5"):
        curves.best_f1()
    assert "Best F1 at IoU 0.3" in str(curves)


def test_a_result_stands_alone():
    scene = dataset()
    curves = evaluate(scene, class_names={2: "cat"})
    expected = curves.best_f1()
    scene["pred_scores"].zero_()
    restored = pickle.loads(pickle.dumps(curves))
    assert restored.best_f1() == expected and str(restored) == str(curves)
    ap, *_, rank_recall = restored
    assert_same_bits([ap, rank_recall], [curves.ap, curves.rank_recall])


def test_saved_results_open_with_torchs_default_settings():
    curves, zeros = evaluate(dataset(), class_names=["cat"]), torch.zeros(1)
    others = [curves.best_f1(), detops.Matches(*[zeros] * 3), detops.Targets(*[zeros] * 4)]
    others.append(detops.Detections(*[zeros] * 5))
    torch.save([curves, *others], stream := io.BytesIO())
    opened, *rest = torch.load(io.BytesIO(stream.getvalue()))
    assert_same_bits(opened, curves)
    assert opened.settings == curves.settings
    assert rest == others and list(map(type, rest)) == list(map(type, others))


def test_table():
    scene = one_image(apart(3), apart(2) + apart(1, y=50), [0.7, 0.123456789, 0.1])
    scene |= {"pred_labels": torch.tensor([0, 2, 2]), "gt_labels": torch.tensor([0, 2, 2])}
    curves = evaluate(scene, num_classes=3, class_names=["猫", "unused", "dog_$"], max_dets=[10])
    assert str(curves).splitlines() == [
        "statistic   value        IoU    area  max dets",
        "map         0.752  0.50:0.95     all        10",
        "map_50      0.752       0.50     all        10",
        "map_75      0.752       0.75     all        10",
        "map_small   0.752  0.50:0.95   small        10",
        "map_medium      -  0.50:0.95  medium        10",
        "map_large       -  0.50:0.95   large        10",
        "mar_10      0.750  0.50:0.95     all        10",
        "mar_small   0.750  0.50:0.95   small        10",
        "mar_medium      -  0.50:0.95  medium        10",
        "mar_large       -  0.50:0.95   large        10",
        "",
        "Best F1 at IoU 0.5: 0.800 (precision 1.000, recall 0.667) with score >= 0.12345679",
        "",
        "class  objects  detections     AP   AP50   AP75     AR  best F1      P      R    score >=",
        "猫           1           1  1.000  1.000  1.000  1.000    1.000  1.000  1.000         0.7",
        "dog_$        2           2  0.505  0.505  0.505  0.500    0.667  1.000  0.500  0.12345679",
    ]
    assert "dog_$" not in curves.table(per_class=False)


def legend_texts(axes):
    return [text.get_text() for text in axes.get_legend().get_texts()]


@pytest.mark.filterwarnings("error")
def test_plot_shows_the_results_and_names_stay_text(tmp_path):
    curves = evaluate(dataset(classes=5), class_names=ODD_NAMES)
    left, right = curves.plot(tmp_path / "curves.png", iou_threshold=0.75).axes
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")
    ap = curves.ap[5, :, 0, 2].tolist()
    named = {f"{ap[c]:.3f}  {name}".replace("\n", " ") for c, name in enumerate(ODD_NAMES)}
    assert set(legend_texts(left)[1:]) == named
    recall, mean = map(torch.as_tensor, left.lines[0].get_data())
    assert recall[35] == 0.07 and mean[35] == pytest.approx(curves.pr_curve[5, 7, :, 0, 2].mean())

    best = curves.best_f1(0.75)
    marks = [line.get_xydata().tolist() for line in right.lines if line.get_marker() == "o"]
    assert marks == [[[best.threshold, value]] for value in best[1:]]
    assert f"score >= {best.threshold}" in legend_texts(right)


def test_plot_names_only_the_best_and_worst_of_many_classes():
    curves = evaluate(dataset(classes=80, gts=800, preds=3000), recall_thresholds=None)
    left = curves.plot().axes[0]
    ranked = curves.ap[0, :, 0, 2].argsort(descending=True, stable=True).tolist()
    texts = legend_texts(left)
    assert [int(text.split()[1]) for text in texts[1:6] + texts[7:]] == ranked[:5] + ranked[-5:]
    assert len(left.collections[0].get_segments()) == 70


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("scene", "expected"),
    [
        (one_image([], []) | {"num_classes": 0}, "No detections."),
        (one_image([], apart(1)), "No detections."),
        (one_image(apart(1), []), "score >= 1.0"),
        (one_image(apart(3), apart(1), [math.inf, -7, -math.inf]), "score >= inf"),
    ],
)
def test_degenerate_results_print_and_plot(scene, expected):
    curves = evaluate(scene)
    assert expected in str(curves)
    curves.plot().savefig(io.BytesIO(), format="svg")


def test_plot_without_matplotlib_names_the_extra(monkeypatch):
    monkeypatch.delitem(sys.modules, "torch_detops.metrics.plots", raising=False)
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ImportError, match=r'matplotlib.*pip install "\.\[plot\]"'):
        evaluate(dataset()).plot()

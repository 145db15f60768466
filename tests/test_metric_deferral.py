"""Curves that are computed when first read cannot be told from those of the raw op."""

import copy
import dataclasses
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import torch_detops as detops
from tests import backends, scenes
from tests.metric_scenes import PRED_KEYS, assert_same_bits, dataset
from torch_detops.metrics import deferral

OPS = torch.ops.torch_detops


@pytest.fixture(autouse=True)
def _on_the_cpu():
    with backends.cpu_kernels():
        yield


def deferred_and_expected(scene, two_steps=False):
    expected = OPS.detection_metric_curves(**scene)[:12]
    if two_steps:
        preds = (scene[key] for key in PRED_KEYS[1:])
        curves = detops.detection_accumulate(*preds, *detops.detection_match(**scene))
    else:
        curves = detops.detection_metric_curves(**scene)
    assert "pr_curve" not in vars(curves)
    return curves, expected


@pytest.mark.seeded
@pytest.mark.parametrize("isa", detops.available_cpu_isas())
def test_random_cases_equal_the_raw_op(isa, monkeypatch):
    monkeypatch.setattr(deferral, "_ROWS_PER_CALL", 0)  # so that the smallest are deferred too
    for seed in range(30):
        pick = scenes.picker(seed)
        scene = dataset(seed, pick([1, 9]), pick([7, 100]), pick([0, 5, 300]), pick([0, 1, 80]))
        scene["pred_scores"] = scene["pred_scores"].round(decimals=pick([0, 1, 9]))
        scene["max_dets"] = pick([[], [2], [100, 1, 3]])
        scene["recall_thresholds"] = pick([[0.5, 0, 1], torch.linspace(0, 1, 37).tolist()])
        with backends.use(isa, seed=""):
            assert_same_bits(*deferred_and_expected(scene))


@pytest.mark.parametrize("two_steps", [False, True])
def test_overwriting_inputs_and_other_fields_changes_nothing(two_steps):
    curves, expected = deferred_and_expected(scene := dataset(), two_steps)
    for tensor in [*scene.values(), *vars(curves).values()]:
        if torch.is_tensor(tensor):
            tensor.zero_()
    assert_same_bits((curves.pr_curve, curves.pr_scores), expected[2:4])


def test_they_are_computed_once_and_only_when_read():
    curves, _ = deferred_and_expected(dataset())
    with torch.profiler.profile() as unread:
        curves.summary(), curves.per_class(), curves[0], curves[-1], curves[:2], curves[4:]
    with torch.profiler.profile() as read:
        assert curves.pr_scores is curves[3] and curves.pr_curve is curves.pr_curve
    names = [[event.name for event in profile.events()] for profile in (unread, read)]
    assert [calls.count("torch_detops::detection_accumulate") for calls in names] == [0, 1]
    assert not hasattr(curves, "pr_curves")


@pytest.mark.parametrize(
    "duplicate",
    [
        copy.copy,
        copy.deepcopy,
        dataclasses.replace,
        lambda curves: curves.to("cpu"),
        lambda curves: pickle.loads(pickle.dumps(curves)),
        torch.compile(lambda curves: [x.clone() for x in curves], fullgraph=True, backend="eager"),
    ],
)
def test_copies_are_whole(duplicate):
    curves, expected = deferred_and_expected(dataset())
    assert_same_bits(duplicate(curves), expected)
    assert_same_bits(curves, expected)


def test_threads_that_read_at_once_agree():
    for _ in range(20):
        curves, expected = deferred_and_expected(dataset())
        with ThreadPoolExecutor(4) as pool:
            for result in pool.map(tuple, [curves] * 4):
                assert_same_bits(result, expected)


@pytest.mark.parametrize("made_in_inference", [False, True])
def test_the_mode_of_the_first_reader_leaves_no_trace(made_in_inference):
    with torch.inference_mode(made_in_inference):
        curves, expected = deferred_and_expected(dataset())
    with FakeTensorMode(allow_non_fake_inputs=True):
        assert curves.pr_curve.shape == expected[2].shape
    with torch.inference_mode(not made_in_inference):
        assert curves.pr_curve.is_inference() == made_in_inference
    assert_same_bits(curves, expected)


@pytest.mark.parametrize("pre_dispatch", [False, True])
def test_a_traced_graph_computes_them_with_the_public_op(pre_dispatch):
    scene, other = dataset(0), dataset(1)

    def pr_curve(scores):
        return detops.detection_metric_curves(**scene | {"pred_scores": scores}).pr_curve

    graph = make_fx(pr_curve, pre_dispatch=pre_dispatch)(scene["pred_scores"])
    assert "torch_detops.detection_metric_curves" in graph.code
    assert_same_bits([graph(other["pred_scores"])], [pr_curve(other["pred_scores"])])

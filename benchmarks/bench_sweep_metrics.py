"""The metric on inputs and options other than the usual ones, through each interface."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

import torch_detops as detops
from tests import scenes
from tests.metric_scenes import map_tensors

from .bench_evaluation import evaluator
from .bench_metrics import case, synthetic
from .harness import Case, Cases
from .peers.coco_evaluators import Inputs

USUAL = 500, 20, 4000, 40_000


def sized(*sizes: int) -> Case:
    return case(synthetic(*sizes))


def changed(change: Callable[[Inputs], Inputs]) -> Case:
    inputs = synthetic(*USUAL)
    return case(inputs | change(inputs))


def as_dtype(dtype: torch.dtype, inputs: Inputs) -> Inputs:
    """Areas would overflow float16."""
    return {key: inputs[key].to(dtype) for key in ("pred_boxes", "pred_scores", "gt_boxes")}


def tiny_and_huge(inputs: Inputs) -> Inputs:
    def rescaled(side: str) -> Tensor:
        return inputs[f"{side}_boxes"] * 10.0 ** (inputs[f"{side}_labels"] % 5 - 2)[:, None]

    return {"pred_boxes": rescaled("pred"), "gt_boxes": rescaled("gt")}


def with_options(comparable: bool = True, **options: Any) -> Case:
    """The peers always compute COCO's statistics, so other options are timed alone."""
    inputs = synthetic(*USUAL) | options
    return case(inputs) if comparable else case(inputs, peers=())


def through(call: Callable[..., detops.MetricCurves]) -> Case:
    inputs = synthetic(*USUAL)
    made = case(inputs)
    made.ours = lambda: call(**inputs).summary()
    return made


def with_curves(*sizes: int) -> Case:
    """Also reads the sampled curves, which the peers always compute."""
    inputs = synthetic(*sizes)
    made = case(inputs)
    made.ours = lambda: detops.detection_metric_curves(**inputs).to("cpu").summary()
    return made


def in_two_steps(**inputs: Any) -> detops.MetricCurves:
    matches = torch.ops.torch_detops.detection_match(**inputs)
    preds = (inputs[f"pred_{key}"] for key in ("scores", "labels", "images"))
    return detops.detection_accumulate(*preds, *matches)


def method(name: str, **options: Any) -> Case:
    curves = detops.detection_metric_curves(**synthetic(*USUAL))
    return Case(partial(getattr(curves, name), **options), {})


def cases() -> Cases:
    yield "1 detection", partial(sized, 1, 1, 1, 1)
    yield "1 image, 100 detections", partial(sized, 1, 80, 7, 100)
    yield "64 images", partial(sized, 64, 80, 450, 6400)
    yield "8 images of 2,500 objects", partial(sized, 8, 1, 20_000, 20_000, 3500)
    yield "mostly empty images", partial(sized, 50_000, 20, 4000, 8000)
    for classes in 1, 3, 1200:
        yield f"{classes:,} classes", partial(sized, 500, classes, 4000, 40_000)
    yield "1 image, curves read", partial(with_curves, 1, 80, 7, 100)
    for classes in 80, 1200:
        yield f"{classes:,} classes, curves read", partial(with_curves, 500, classes, 4000, 40_000)
    for name, change in {
        "float16": partial(as_dtype, torch.float16),
        "bfloat16": partial(as_dtype, torch.bfloat16),
        "float32": partial(as_dtype, torch.float32),
        "no unit stride": partial(map_tensors, scenes.strided_copy),
        "all scores tied": lambda inputs: {"pred_scores": torch.ones_like(inputs["pred_scores"])},
        "nothing matches": lambda inputs: {"gt_boxes": inputs["gt_boxes"] + 1000},
        "all crowds but one": lambda inputs: {"gt_crowd": torch.arange(4000) > 0},
        "tiny and huge boxes": tiny_and_huge,
    }.items():
        yield name, partial(changed, change)
    yield "rank curves", partial(with_options, rank_curves=True)
    yield "1,000 score cuts", partial(with_options, score_thresholds=torch.linspace(0, 1, 1000))
    for name, options in {
        "voc matching, exact area": {"matching": "voc", "recall_thresholds": None},
        "first matching, no cap": {"matching": "first", "max_dets": None},
        "IoU 0.05 to 0.95": {"iou_thresholds": torch.linspace(0.05, 0.95, 19)},
    }.items():
        yield name, partial(with_options, False, **options)
    yield "two steps, through torch.ops", partial(through, in_two_steps)
    yield "compiled", lambda: through(torch.compile(detops.detection_metric_curves))
    yield "best_f1", partial(method, "best_f1")
    yield "best_f1 per class", partial(method, "best_f1", per_class=True)
    yield "evaluator, dicts in batches of 64", partial(evaluator, "ssd", 64)
    yield "evaluator, padded, one by one", partial(evaluator, "yolox", 1, True)

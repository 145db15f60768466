"""Each bench_<suite>.py is a suite, whose `cases()` yields names and makers of cases."""

import importlib
import platform
from pathlib import Path

import torch

import torch_detops as detops

from .harness import Cases
from .peers import HAS_POWERBOXES

SUITES = sorted(path.stem.removeprefix("bench_") for path in Path(__file__).parent.glob("bench_*"))


def cases_of(suite: str) -> Cases:
    return importlib.import_module(f".bench_{suite}", __package__).cases()


def describe_setup() -> str:
    setup = f"Python {platform.python_version()}, torch {torch.__version__}, "
    setup += f"{detops.get_cpu_isa()}, {torch.get_num_threads()} threads"
    absent = ", and **without powerboxes**, the fastest peer of `nms` on 100 boxes or fewer"
    return setup if HAS_POWERBOXES else setup + absent

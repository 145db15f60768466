"""Runs every suite, and rewrites the figures and the chart of docs/benchmarks.md."""

import multiprocessing
import statistics
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

import torch_detops as detops

from . import chart
from .harness import TABLE_HEAD, Result, measure, table_row
from .suites import SUITES, cases_of, describe_setup

PAGE = Path(__file__).parents[1] / "docs" / "benchmarks.md"
MARKER = "<!-- `python -m benchmarks.report` writes the rest of this page. -->"
TABLES = {
    "nms": "nms",
    "detection_output": "detection_output",
    "multibox_target": "multibox_target",
    "metrics": "Arrays to the 12 COCO statistics",
    "evaluation": "Evaluator and COCO files",
    "torchvision": "Accelerated torchvision models",
    "nms_worst_cases": "A million awkward boxes",
}
SWEEPS = [suite for suite in SUITES if suite.startswith("sweep_")]
SWEEP_ROUNDS = 5

Results = dict[str, Result]


def run(suite: str, isa: str, threads: int) -> Results:
    detops.set_cpu_isa(isa)
    torch.set_num_threads(threads)
    results = {}
    for name, make in cases_of(suite):
        result = measure(make(), SWEEP_ROUNDS) if suite in SWEEPS else measure(make())
        results[name] = result
        print(suite, isa, threads, table_row(name, result), flush=True)
    return results


def run_apart(suite: str, isa: str, threads: int) -> Results:
    """So that no suite inherits another's thread pools and heap."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(run, suite, isa, threads).result()


def table(results: Results) -> str:
    return "\n".join([TABLE_HEAD, *(table_row(name, result) for name, result in results.items())])


def slowest_thresholds(results: Results) -> Results:
    slowest = {name.split(",")[0]: name for name in sorted(results, key=lambda n: results[n].ours)}
    return {name: result for name, result in results.items() if name in slowest.values()}


def spread(results: Results) -> str:
    ratios = [result.ratio for result in results.values() if result.ratio and result.target]
    return f"{min(ratios):.1f}x, {statistics.median(ratios):.0f}x"


def main() -> int:
    isa, threads = detops.get_cpu_isa(), torch.get_num_threads()
    setups = {f"{isa}, {threads} threads": (isa, threads), f"{isa}, 1 thread": (isa, 1)}
    if isa == "avx512":
        setups[f"avx2, {threads} threads"] = "avx2", threads
    usual = next(iter(setups))
    runs = {
        (suite, setup): run_apart(suite, *setups[setup])
        for suite in SUITES
        for setup in (setups if suite in SWEEPS else [usual])
    }

    chart.draw(runs["scaling", usual], PAGE.with_name("time_against_size.png"))
    parts = [f"Measured with {describe_setup()}."]
    parts.append("![Time against size, for each op and its fastest peer](time_against_size.png)")
    for suite, title in TABLES.items():
        results = runs[suite, usual]
        results = slowest_thresholds(results) if suite == "nms_worst_cases" else results
        parts += [f"## {title}", table(results)]

    rows = [["Suite", "Cases", *setups], ["---", *["---:"] * (1 + len(setups))]]
    for suite in SWEEPS:
        spreads = (spread(runs[suite, setup]) for setup in setups)
        rows.append([f"`{suite}`", str(len(runs[suite, usual])), *spreads])
    parts += ["## Sweeps", "The lowest and the median ratio, among cases that have a target."]
    parts.append("\n".join(f"| {' | '.join(row)} |" for row in rows))

    lost = {
        f"{suite}: {name}" + f"; {setup}" * (setup != usual): result
        for (suite, setup), results in runs.items()
        for name, result in results.items()
        if not result.ok or (setup == usual and (result.ratio or 1) < 1)
    }
    parts += ["## Every case that loses or misses its target", table(lost)]
    method = PAGE.read_text().partition(MARKER)[0]
    PAGE.write_text("\n\n".join([method + MARKER, *parts]) + "\n")
    return int(not all(result.ok for result in lost.values()))


if __name__ == "__main__":
    sys.exit(main())

"""The CUDA kernels beside torch and torchvision on the same card, eager.

Exits 1 if an output differs from a peer's or from the CPU kernels', or if a target is missed.
"""

import argparse
import re
import sys
import traceback
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

import torch
import torchvision
from torch.utils._pytree import tree_leaves

from tests.backends import moved

from ..data import MissingData
from ..harness import TABLE_HEAD, Case, measure, table_row
from . import cases, kernels, sweep


def equals_the_cpu(call: partial[Any]) -> bool:
    expected = call.func(*moved(call.args, "cpu"), **moved(call.keywords, "cpu"))
    pairs = zip(tree_leaves(moved(call(), "cpu")), tree_leaves(expected), strict=True)
    return all(a.shape == b.shape and a.isclose(b, 0, 0, equal_nan=True).all() for a, b in pairs)


def peak_device_memory(call: Callable[[], Any]) -> int:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return torch.cuda.max_memory_allocated() - before


def run(name: str, case: Case, device: torch.device, card: str) -> bool:
    on_gpu, synchronize = device.type == "cuda", torch.get_device_module(device).synchronize

    def waiting(call: Callable[[], Any]) -> Callable[[], Any]:
        return lambda: (call(), synchronize())[0]

    exact = not isinstance(case.ours, partial) or equals_the_cpu(case.ours)
    peers = {peer: replace(it, run=waiting(it.run)) for peer, it in case.peers.items()}
    case = replace(case, ours=waiting(case.ours), peers=peers)
    result = measure(case, 5 if on_gpu else 1, peak_device_memory if on_gpu else lambda call: 0)
    limited = name == cases.METRICS_CASE and "H100" in card
    late = limited and result.ours > cases.METRICS_SECONDS_ON_AN_H100
    remarks = " **DIFFERS from the CPU**" * (not exact) + " **missed**" * late
    row = table_row(name + remarks, result)
    if on_gpu:
        print(row, flush=True)
        return result.ok and not remarks
    ok = not result.disagreeing and not remarks  # a rehearsal's times say nothing of a GPU
    print(f"{name}: outputs agree" if ok else row, flush=True)
    return ok


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("-k", default="", metavar="REGEX", help="only cases whose name matches")
    parser.add_argument("--rehearse", action="store_true", help="on the CPU, at 1/16 of the sizes")
    parser.add_argument("--kernels", action="store_true", help="then profile our calls")
    args = parser.parse_args()
    device = torch.device("cpu" if args.rehearse else "cuda")
    card = "a rehearsal on the CPU at 1/16 size" if args.rehearse else torch.cuda.get_device_name()
    print(f"{card}; torch {torch.__version__}, torchvision {torchvision.__version__}\n")
    if not args.rehearse:
        print(TABLE_HEAD)
    ok, scale, calls = True, 16 if args.rehearse else 1, {}
    for name, make in chain(cases.cases(device, scale), sweep.cases(device, scale)):
        if not re.search(args.k, name):
            continue
        try:
            case = make()
            ok &= run(name, case, device, card)
            if args.kernels:
                calls[name] = case.ours
        except MissingData as reason:
            print(f"| {name} | | skipped: {reason} | | | |")
        except Exception:  # the later cases may still work, and time on a GPU is scarce
            traceback.print_exc()
            ok = False
    # Once the profiler has run, every launch is slower.
    if calls:
        print(f"\n{kernels.TABLE_HEAD}")
    for name, call in calls.items():
        print(kernels.table_row(name, call), flush=True)
    return 0 if ok else 1


if __name__ == "__main__":
    sys.exit(main())

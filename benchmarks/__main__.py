"""Prints one Markdown table per suite. Exits 1 if a peer's output differs or a target is missed."""

import argparse
import re
import sys

import torch

import torch_detops as detops

from .data import MissingData
from .harness import ROUNDS, TABLE_HEAD, measure, table_row
from .suites import SUITES, cases_of, describe_setup


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", default=SUITES, help=f"any of {', '.join(SUITES)}")
    parser.add_argument("-k", default="", metavar="REGEX", help="only cases whose name matches")
    parser.add_argument("--isa", choices=detops.available_cpu_isas(), default=detops.get_cpu_isa())
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    args = parser.parse_args()
    if unknown := set(args.suites) - set(SUITES):
        parser.error(f"no such suite: {', '.join(sorted(unknown))}")

    detops.set_cpu_isa(args.isa)
    torch.set_num_threads(args.threads)
    print(describe_setup())
    ok = True
    for suite in args.suites:
        print(f"\n### {suite}\n\n{TABLE_HEAD}")
        for name, make in cases_of(suite):
            if not re.search(args.k, name):
                continue
            try:
                result = measure(make(), args.rounds)
            except MissingData as reason:
                print(f"| {name} | | skipped: {reason} | | | |")
                continue
            print(table_row(name, result), flush=True)
            ok &= result.ok
    return 0 if ok else 1


if __name__ == "__main__":
    sys.exit(main())

"""Checks two layers for PyPTO 0.1.1 against PyTorch, and times them against their modern twins.

A ratio is the old spelling's time over the modern one's. Times are first deciles, and include what
a caller must do for each call: wrapping tensors with `from_torch`, or allocating the results.
"""

import argparse
import itertools
import math
import sys
import warnings

from benchmarks.harness import comparison, machine, timing
from benchmarks.harness.table import Table
from benchmarks.releases import launch
from benchmarks.releases.layers import LAYERS, problem
from benchmarks.releases.problem import SIZES, SPELLINGS


def check(args: argparse.Namespace) -> None:
    for layer, size in itertools.product(args.layers, args.sizes):
        found = problem(layer, size, args.small)
        for spelling in args.spellings:
            print(f"{layer}, {size}, {spelling}: off by at most {found.verify(spelling):.1e}")


def compare(args: argparse.Namespace) -> int:
    results, times = comparison.Results(), dict.fromkeys(["old, ms", "modern, ms"], ".3f")
    table = Table({"layer": 18, "tokens": "d", "error": ".1e", **times, "ratio": ".2f"})
    for layer, size in itertools.product(args.layers, args.sizes):
        found = problem(layer, size, args.small)
        error, meter = max(map(found.verify, SPELLINGS)), machine.LoadMeter()
        old, modern = timing.best_times(found.calls, args.rounds).values()
        table.row(
            f"{layer}, {size}{meter.warning()}", found.tokens, error, old, modern, old / modern
        )
        if old / modern > args.need_highest:
            results.failures.append(f"{layer}, {size}")
    print()
    table = Table({"launch of a tiny kernel": 23, "microseconds": ".2f"})
    for name, ms in timing.best_times(launch.calls(), args.rounds).items():
        table.row(name, ms * 1e3)
    return results.status()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--layers", nargs="+", choices=LAYERS, default=list(LAYERS))
    add("--sizes", nargs="+", choices=SIZES, default=SIZES)
    add("--small", action="store_true", help="at the sizes of the tests")
    add("--check", nargs="+", choices=SPELLINGS, dest="spellings", help="only verify these")
    add("--rounds", type=int, default=15)
    add("--need-highest", type=float, default=math.inf, metavar="R", help="the greatest ratio")
    args = parser.parse_args()
    if args.spellings:
        check(args)
        return 0
    # The old layers mean to have the meanings of their release.
    warnings.filterwarnings("ignore", ".*since the kernel is for PyPTO")
    machine.prepare()
    return compare(args)


if __name__ == "__main__":
    sys.exit(main())

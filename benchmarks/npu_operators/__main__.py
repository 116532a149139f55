"""Times each fused operator of `torch_npu` and its PyTorch peers, which run on CPU tensors."""

import argparse
import importlib
import pkgutil
import sys
from statistics import geometric_mean

import torch

import torch_npu  # noqa: F401
from benchmarks.harness import machine, timing
from benchmarks.harness.comparison import Results
from benchmarks.harness.table import Table
from benchmarks.npu_operators import families
from benchmarks.npu_operators.case import SIZES, contenders

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
COLUMNS = {"case": 36, "size": 7, "ours, µs": "9.1f", "best, µs": "9.1f", "/best": ".2f", "peer": 9}


def selected(words):
    """The functions that make cases, by name. A word is a family, or a part of a name."""
    found = {}
    for family in (x.name for x in pkgutil.iter_modules(families.__path__)):
        for make in importlib.import_module(f"{families.__name__}.{family}").CASES:
            if not words or any(word == family or word in make.__name__ for word in words):
                found[make.__name__] = make
    return found or sys.exit(f"no family or case is named by {' '.join(words)}")


def main(args):
    machine.prepare(args.threads)
    makers, results = selected(args.names), Results()
    rows = {f"{name}/{size}": (name, size) for name in makers for size in args.size or SIZES}

    def measure(row):
        name, size = rows[row]
        torch.manual_seed(0)
        case = makers[name](size, DTYPES[args.dtype])
        calls = contenders(case, "cpu" if args.cpu else "npu", not args.no_compile)
        meter = machine.LoadMeter()
        return None if args.check else (timing.best_times(calls, args.rounds), meter.warning())

    if args.check:
        for row, _ in results.each(rows, measure):
            print("right:", row, flush=True)
        return results.status()
    table, ratios = Table(COLUMNS), {}
    for row, (times, warning) in results.each(rows, measure):
        (name, size), ours, best = rows[row], times.pop("ours"), min(times, key=times.get)
        ratios.setdefault(size, []).append(ratio := times[best] / ours)
        table.row(name, size, ours * 1e3, times[best] * 1e3, ratio, best + warning)
    for title, summary in ("geometric mean", geometric_mean), ("worst", min):
        for size, values in ratios.items():
            table.row(title, size, "", "", summary(values), "")
    return results.status()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="families, or parts of names (default: all)")
    parser.add_argument("--size", choices=SIZES, action="append", help="(default: both)")
    parser.add_argument("--dtype", choices=DTYPES, default="bf16")
    parser.add_argument("--cpu", action="store_true", help="run ours on CPU tensors too")
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile")
    parser.add_argument("--check", action="store_true", help="only verify the results")
    parser.add_argument("--threads", type=int, help="(default: all)")
    parser.add_argument("--rounds", type=int, default=9, help="turns of 60 ms for each contender")
    sys.exit(main(parser.parse_args()))

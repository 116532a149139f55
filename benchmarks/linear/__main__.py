"""Times linear layers with constant weights against ONNX Runtime and OpenVINO, at like precision.

All take FP32 activations, and may pack their weights beforehand. A ratio is the better peer's time
over ours. Times are first deciles, and a turn begins once the last contender's threads are idle.
"""

import argparse
import itertools
import sys

import torch

from benchmarks.harness import comparison, machine, timing
from benchmarks.harness.table import Table
from benchmarks.linear import kernels, peers
from benchmarks.linear.weights import KINDS, Kind, Weights, random_weights


def measure(kind: Kind, weights: Weights, rows: int, rounds: int) -> tuple[dict[str, float], str]:
    n, k = weights.codes.shape
    x, out, calls = torch.randn(rows, k), torch.empty(rows, n), {}
    for contender in kernels.layers, peers.onnx_runtime, peers.open_vino:
        calls |= contender(kind, weights, x, out)
    wanted = x @ weights.values().T
    for name, call in calls.items():
        out.fill_(torch.nan)
        call()
        if not (error := torch.dist(out, wanted) / wanted.norm()) <= kind.error:
            raise AssertionError(f"{name} is off by {error:.1e}, and {kind.error:.0e} is allowed")
    meter = machine.LoadMeter()
    found = timing.by_turns(calls, rounds=rounds, turn_ms=40, samples=2, before=timing.rest)
    return {name: timing.first_decile(ms) for name, ms in found.items()}, meter.warning()


def size(text: str) -> tuple[int, int]:
    n, k = map(int, text.split("x"))
    return n, k


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--kinds", nargs="+", choices=KINDS, default=list(KINDS))
    add("--rows", nargs="+", type=int, default=[1, 16, 512])
    add("--sizes", nargs="+", type=size, default=[(4096, 4096), (8960, 1536)], metavar="NxK")
    add("--rounds", type=int, default=5)
    add("--need-lowest", type=float, default=0, metavar="R", help="the least ratio")
    args, results = parser.parse_args(), comparison.Results()
    machine.prepare()
    times = dict.fromkeys(["ours, ms", "ONNX Runtime", "OpenVINO"], ".3f")
    table = Table({"layer": 9, "N x K": 11, "rows": "d", **times, "ratio": ".2f"})
    for (n, k), name in itertools.product(args.sizes, args.kinds):
        torch.manual_seed(0)
        weights = random_weights(KINDS[name], n, k)
        for rows in args.rows:
            found, warning = measure(KINDS[name], weights, rows, args.rounds)
            ours, *theirs = (
                min(ms for contender, ms in found.items() if contender.startswith(prefix))
                for prefix in ("ours", "ONNX", "OpenVINO")
            )
            table.row(name + warning, f"{n} x {k}", rows, ours, *theirs, min(theirs) / ours)
            if min(theirs) / ours < args.need_lowest:
                results.failures.append(f"{name}, {n} x {k}, {rows} rows")
    return results.status()


if __name__ == "__main__":
    sys.exit(main())

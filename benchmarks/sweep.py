"""Times each family of operations, in a small tiled kernel, against eager torch on one thread.

A ratio is torch's time over ours, so below 1 we are slower. Values are checked first. Times are
minima of the process's CPU time, which other load on the machine disturbs little.
"""

import argparse
import statistics
import sys
import time

import torch

from benchmarks.harness import comparison, machine, timing
from benchmarks.harness.table import Table
from benchmarks.operations import ROWS, compare


def measure(name: str) -> list[float]:
    torch.manual_seed(0)
    trial = ROWS[name]()
    trial.ours()
    if trial.check:
        trial.check()
    else:
        compare(trial.out, trial.peer())
    calls = {"ours": trial.ours, "torch": trial.peer}
    found = timing.by_turns(calls, rounds=3, turn_ms=30, clock=time.process_time)
    return [min(samples) for samples in found.values()]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="only the rows whose name holds one of these")
    parser.add_argument("--need-lowest", type=float, default=0, metavar="R", help="least ratio")
    args = parser.parse_args()
    names = [name for name in ROWS if any(word in name for word in args.words or [""])]
    if not names:
        parser.error("no row has such a name")
    machine.prepare(threads=1)
    results, ratios = comparison.Results(), []
    table = Table({"case": 36, "ours, ms": ".3f", "torch, ms": ".3f", "ratio": ".2f"})
    for name, (ours, theirs) in results.each(names, measure):
        ratios.append(theirs / ours)
        table.row(name, ours, theirs, ratios[-1])
        if ratios[-1] < args.need_lowest:
            results.failures.append(f"{name} (below {args.need_lowest})")
    if ratios:
        counts = (f"{sum(r < limit for r in ratios)} below {limit}x" for limit in (0.5, 0.9))
        mean = statistics.geometric_mean(ratios)
        print(f"\n{len(ratios)} rows: {', '.join(counts)}, geometric mean {mean:.2f}")
    return results.status()


if __name__ == "__main__":
    sys.exit(main())

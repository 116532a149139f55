"""Compares workloads with their PyTorch peers, on any device."""

import argparse
import json
import math
import sys
import traceback
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from statistics import geometric_mean
from typing import Any, get_args

import torch

from benchmarks.harness import timing
from benchmarks.harness.table import Table
from benchmarks.workloads.common import Case, Formula, Kind, verify_peer

Row = dict[str, Any]
CLASSES = (*get_args(Kind), "overall")
HOPELESS = 20  # A peer this many times slower than the best, and over a second, is not timed.
_COLUMNS = {
    "workload": 20,
    "class": 9,
    "cold s": ".2f",
    **dict.fromkeys(["ours, ms", "eager, ms", "best, ms"], ".4f"),
    "/eager": ".2f",
    "/best": ".2f",
    "rate": 13,
    "best peer": 9,
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--no-compile-peer", action="store_true", help="leave out torch.compile")
    parser.add_argument("--json", type=Path, help="also write the results to this file")


def peers(case: Case, *, compiles: bool, may_fail: bool = False) -> dict[str, Formula]:
    """The verified peers, less those that fall back to emulated 16-bit arithmetic."""
    if torch.overrides.has_torch_function(tuple(case.inputs)):
        raise RuntimeError("a TorchFunctionMode is active, which would slow the peers down")
    found, seconds = dict(case.eager), {}
    if compiles:
        torch.compiler.reset()
        found["torch.compile"] = torch.compile(case.fusable, dynamic=False, fullgraph=True)
    for name, peer in found.items():
        try:
            seconds[name] = verify_peer(case, name, peer)
        except Exception as error:
            if not may_fail:
                raise
            print(f"the peer {name!r} failed: {str(error)[:300]}", file=sys.stderr)
    if "torch.compile" in seconds:  # Its first call compiled it.
        seconds["torch.compile"] = timing.milliseconds(found["torch.compile"]) / 1e3
    limit = max(HOPELESS * min(seconds.values()), 1.0)
    return {name: found[name] for name in seconds if seconds[name] <= limit}


def row(case: Case, first_call: float, times: Mapping[str, float], warning: str) -> Row:
    """`first_call` is in seconds, and `times` has the milliseconds of "ours" and of the peers."""
    theirs = {name: ms for name, ms in times.items() if name != "ours"}
    ours, best = times["ours"], min(theirs, key=theirs.__getitem__)
    eager = min((theirs[name] for name in case.eager if name in theirs), default=math.nan)
    return {
        "kind": case.kind,
        "dtype": str(case.inputs[0].dtype),
        "cold_s": max(first_call - ours / 1e3, 0.0),
        "ours_ms": ours,
        "eager_ms": eager,
        "best_ms": theirs[best],
        "best": best,
        "peers_ms": theirs,
        "over_eager": eager / ours,
        "over_best": theirs[best] / ours,
        "rate": (case.flops or case.bytes_moved) / ours / 1e6,
        "unit": "GFLOP/s" if case.flops else "GB/s",
        "warning": warning,
    }


class Results:
    """Runs a step for each name, and goes on after one that raises."""

    def __init__(self) -> None:
        self.failures: list[str] = []

    def each(self, names: Iterable[str], step: Callable[[str], Any]) -> Iterable[tuple[str, Any]]:
        for name in names:
            try:
                result = step(name)
            except Exception:
                traceback.print_exc()
                self.failures.append(name)
            else:
                yield name, result

    def status(self) -> int:
        for failure in self.failures:
            print("FAILED", failure)
        return 1 if self.failures else 0


def tabulate(results: Results, names: Iterable[str], measure: Callable[[str], Row]) -> Row:
    """Prints a row for each workload, and the mean of each class. It gives them for `save`."""
    table, rows, means = Table(_COLUMNS), [], {}
    for name, x in results.each(names, measure):
        rows.append({"name": name, **x})
        keys = "kind", "cold_s", "ours_ms", "eager_ms", "best_ms", "over_eager", "over_best"
        notes = f"{x['rate']:.1f} {x['unit']}", x["best"] + x["warning"]
        table.row(name, *(x[key] for key in keys), *notes)
    for kind in CLASSES:
        if group := [x for x in rows if kind in (x["kind"], "overall")]:
            keys = "over_eager", "over_best"
            means[kind] = {key: geometric_mean(x[key] for x in group) for key in keys}
            table.row("geometric mean", kind, *[""] * 4, *means[kind].values(), "", "")
    return {"workloads": rows, "means": means, "failures": results.failures}


def save(report: Row, path: Path | None) -> None:
    if path:
        path.write_text(json.dumps(report, indent=2) + "\n")

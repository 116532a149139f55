"""The time of each whole-tensor kernel over that of its tiled workload, and its memory.

rows     the usual number, and then a few, for which the launch counts
scratch  the runtime's memory beside the arguments, in KiB, at the usual rows and at ten times those
peak     how far the process's resident memory rises in a launch with a new scratch, likewise
"""

import argparse
import ctypes
import dataclasses
import functools
import re
from pathlib import Path

from benchmarks import scaling
from benchmarks.harness import loading, machine, timing
from benchmarks.harness.table import Table
from benchmarks.whole_tensors import kernels
from benchmarks.workloads import common
from pypto.runtime import threads

NAMES = ["softmax", "add_rms_norm", "swiglu", "rope", "quant_per_token", "gated_mlp"]
FEW_ROWS = [1, 37]


def both(name, rows):
    tiled = loading.workload(name).make(False, rows, *scaling.SIZES[name](1)[1:])
    tensors = *tiled.inputs, *(out.tensor for out in tiled.outputs)
    return tiled, dataclasses.replace(
        tiled, run=functools.partial(getattr(kernels, name), *tensors)
    )


def ratio(name, rows):
    tiled, whole = both(name, rows)
    common.verify(tiled)
    common.verify(whole)
    times = timing.best_times({"tiled": tiled.run, "whole": whole.run})
    return times["whole"] / times["tiled"]


def kibibytes(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def memory(name, rows):
    """The peak would show any memory of run-time size, which is not part of the scratch."""
    _, whole = both(name, rows)
    scratch = scaling.scratch(whole)
    threads.idle.clear()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = kibibytes("VmRSS")
    whole.run()
    return scratch, kibibytes("VmHWM") - before


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", default=NAMES, help="workloads (default: all six)")
    names = parser.parse_args().names
    machine.prepare(threads=2)
    times = dict.fromkeys(["usual rows", *(f"{n} rows" for n in FEW_ROWS)], ".2f")
    sizes = dict.fromkeys(["scratch", "x10", "peak", "peak x10"], "d")
    table = Table({"": 16, **times, **sizes})
    for name in names:
        usual = scaling.SIZES[name](1)[0]
        scratches, peaks = zip(*(memory(name, usual * times) for times in (1, 10)))
        table.row(name, *(ratio(name, rows) for rows in (usual, *FEW_ROWS)), *scratches, *peaks)

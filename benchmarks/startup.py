"""What a program waits for before its kernels run: the import, compiling, and the disk cache.

Each sample is from a new process, and each figure is the best and the median of `--repeat`. A
kernel's start is its first call, tracing included, less the time of its second. `define` is running
the workload's file, in which the first `jit` of a process also sets up the back end.
"""

import argparse
import json
import os
import runpy
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

WORKLOADS = Path(__file__).parent / "workloads"


def milliseconds(function):
    start = time.perf_counter()
    result = function()
    return (time.perf_counter() - start) * 1e3, result


def measure(name):
    __import__("torch")
    imported, _ = milliseconds(lambda: __import__("pypto"))
    sys.path.insert(0, str(WORKLOADS))
    define, names = milliseconds(lambda: runpy.run_path(str(WORKLOADS / f"{name}.py")))
    run = names["make"](False).run
    (first, _), (second, _) = milliseconds(run), milliseconds(run)
    return {"import": imported, "start": first - second, "define": define}


def sample(name, cache):
    """Not a fork, which would pay to copy each page of torch's objects that it touches."""
    command = [sys.executable, __file__, "--measure", name]
    return json.loads(subprocess.check_output(command, env=os.environ | {"PYPTO_CACHE_DIR": cache}))


def summary(samples, key):
    values = [each[key] for each in samples]
    return f"{min(values):.0f} / {statistics.median(values):.0f}"


def main(names, repeat):
    print(f"{'best / median, ms':18}{'cold':>12}{'define':>12}{'cached':>12}{'define':>12}")
    every = []
    for name in names:
        cold, cached = [], []
        for _ in range(repeat):
            with tempfile.TemporaryDirectory() as cache:
                cold.append(sample(name, cache))
                cached.append(sample(name, cache))
        cells = (summary(samples, key) for samples in (cold, cached) for key in ("start", "define"))
        print(f"{name:18}" + "".join(f"{cell:>12}" for cell in cells), flush=True)
        every += cold + cached
    print(f"import pypto adds {summary(every, 'import')} ms to import torch")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    known = sorted({path.stem for path in WORKLOADS.glob("*.py")} - {"run", "common"})
    parser.add_argument("names", nargs="*", default=known, help="workloads (default: all)")
    parser.add_argument("--repeat", type=int, default=3)
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        print(json.dumps(measure(options.measure)))
    else:
        main(options.names, options.repeat)

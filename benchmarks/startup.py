"""What a program waits for before its kernels run: the import, compiling, and the disk cache.

Each figure is from a new process, and is the best of `--repeat`. A kernel's start is its first
call, tracing included, less the time of its second. `define` is running the workload's file, in
which the first `jit` of a process also loads the back end.
"""

import argparse
import json
import os
import runpy
import sys
import tempfile
import time
import traceback
from pathlib import Path

WORKLOADS = Path(__file__).parent / "workloads"


def milliseconds(function):
    start = time.perf_counter()
    result = function()
    return (time.perf_counter() - start) * 1e3, result


def in_a_child(function):
    """Forking spares each sample the import of torch. The parent has compiled nothing."""
    read, write = os.pipe()
    if os.fork() == 0:
        try:
            os.write(write, json.dumps(function()).encode())
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(0)
    os.close(write)
    os.wait()
    with open(read) as pipe:
        return json.load(pipe)


def start(name):
    define, names = milliseconds(lambda: runpy.run_path(str(WORKLOADS / f"{name}.py")))
    run = names["make"](False).run
    (first, _), (second, _) = milliseconds(run), milliseconds(run)
    return define, first - second


def main(names, repeat):
    of_torch, _ = milliseconds(lambda: __import__("torch"))
    imports = [in_a_child(lambda: milliseconds(lambda: __import__("pypto"))[0]) for _ in range(3)]
    print(f"import torch {of_torch:.0f} ms; import pypto adds {min(imports):.0f} ms")
    __import__("pypto")
    sys.path.insert(0, str(WORKLOADS))
    print(f"{'ms':18}{'cold':>8}{'define':>8}{'cached':>8}{'define':>8}")
    for name in names:
        cold, cached = [], []
        for _ in range(repeat):
            with tempfile.TemporaryDirectory() as os.environ["PYPTO_CACHE_DIR"]:
                cold.append(in_a_child(lambda name=name: start(name)))
                cached.append(in_a_child(lambda name=name: start(name)))
        best = [min(column) for samples in (cold, cached) for column in [*zip(*samples)][::-1]]
        print(f"{name:18}" + "".join(f"{ms:8.0f}" for ms in best), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    known = sorted({path.stem for path in WORKLOADS.glob("*.py")} - {"run", "common"})
    parser.add_argument("names", nargs="*", default=known, help="workloads (default: all)")
    parser.add_argument("--repeat", type=int, default=1)
    options = parser.parse_args()
    main(options.names, options.repeat)

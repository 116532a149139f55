"""How the thread pool scales, and how it behaves in company.

Each figure is the mean time of a call on one thread over that on `--threads`, taking turns, so
that stalls count. Above 1, threads help.

    alone    calls back to back
    torch    each call follows a multithreaded torch operator, whose time is included
    busy     another process spins all the while
"""

import argparse
import contextlib
import os
import runpy
import statistics
import subprocess
import sys
import time
from pathlib import Path

import torch

import pypto

WORKLOADS = Path(__file__).parent / "workloads"
ROUNDS, TURN_SECONDS = 3, 0.12


@pypto.jit
def gelu_rows(x: pypto.Tensor([pypto.DYNAMIC, 1024]), out: pypto.Tensor([pypto.DYNAMIC, 1024])):
    for row in pypto.loop(0, x.shape[0], 2):
        tile = x[row : row + 2, :]
        out[row:, :] = tile * pypto.sigmoid(tile * 1.702)


def short_kernel(rows):
    x, out = torch.randn(rows, 1024), torch.empty(rows, 1024)
    return lambda: gelu_rows(x, out)


def workload(name):
    sys.path.insert(0, str(WORKLOADS))
    return runpy.run_path(str(WORKLOADS / f"{name}.py"))["make"](False).run


def mean_seconds(call):
    call()
    start, count = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < TURN_SECONDS:
        call()
        count += 1
    return elapsed / count


def compare(call, threads):
    """The time on one thread, and the speed-up."""
    times = {1: [], threads: []}
    for _ in range(ROUNDS):
        for count, samples in times.items():
            torch.set_num_threads(count)
            samples.append(mean_seconds(call))
    one, many = map(statistics.median, times.values())
    return one, one / many


@contextlib.contextmanager
def a_busy_core():
    with subprocess.Popen([sys.executable, "-S", "-c", "while True: pass"]) as process:
        try:
            yield
        finally:
            process.kill()


def report(name, call, threads):
    x = torch.randn(2**18)
    call()
    one, alone = compare(call, threads)
    _, with_torch = compare(lambda: (torch.tanh(x, out=x), call()), threads)
    with a_busy_core():
        _, busy = compare(call, threads)
    print(f"{name:20}{one * 1e6:12.1f}{alone:8.2f}{with_torch:8.2f}{busy:8.2f}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "names",
        nargs="*",
        default=["32", "128", "512", "matmul_fp32", "matmul_bf16", "flash_attention", "gated_mlp"],
        help="workloads, or numbers of rows for a short element-wise kernel",
    )
    parser.add_argument("--threads", type=int, default=max(len(os.sched_getaffinity(0)), 2))
    options = parser.parse_args()
    print(f"{'':20}{'1 thread µs':>12}{'alone':>8}{'torch':>8}{'busy':>8}")
    for name in options.names:
        if name.isdigit():
            report(f"{name} rows", short_kernel(int(name)), options.threads)
        else:
            report(name, workload(name), options.threads)

"""How the thread pool scales, and how it behaves in company.

Each figure is the mean time of a call on one thread over that on `--threads`, taking turns, so
that stalls count. Above 1, threads help.

    alone    calls back to back
    torch    each call follows a multithreaded torch operator, whose time is included
    busy     another process spins all the while
"""

import argparse
import contextlib
import subprocess
import sys

import torch

import pypto
from benchmarks.harness import loading, machine, timing
from benchmarks.harness.table import Table


@pypto.jit
def gelu_rows(x: pypto.Tensor([pypto.DYNAMIC, 1024]), out: pypto.Tensor([pypto.DYNAMIC, 1024])):
    for row in pypto.loop(0, x.shape[0], 2):
        tile = x[row : row + 2, :]
        out[row:, :] = tile * pypto.sigmoid(tile * 1.702)


def short_kernel(rows):
    x, out = torch.randn(rows, 1024), torch.empty(rows, 1024)
    return lambda: gelu_rows(x, out)


def compare(call, threads):
    """The milliseconds on one thread, and the speed-up."""
    calls = {1: call, threads: call}
    found = timing.by_turns(calls, rounds=3, batch_ms=120, before=torch.set_num_threads)
    one, many = timing.medians(found)
    return one, one / many


@contextlib.contextmanager
def a_busy_core():
    with subprocess.Popen([sys.executable, "-S", "-c", "while True: pass"]) as process:
        try:
            yield
        finally:
            process.kill()


def measure(call, threads):
    x = torch.randn(2**18)
    call()
    one, alone = compare(call, threads)
    _, with_torch = compare(lambda: (torch.tanh(x, out=x), call()), threads)
    with a_busy_core():
        _, busy = compare(call, threads)
    return one * 1e3, alone, with_torch, busy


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
    parser.add_argument("--threads", type=int, default=max(machine.cpus(), 2))
    options = parser.parse_args()
    machine.prepare(options.threads)
    table = Table(
        {"": 20, "1 thread, µs": ".1f"} | dict.fromkeys(["alone", "torch", "busy"], ".2f")
    )
    for word in options.names:
        if word.isdigit():
            table.row(f"{word} rows", *measure(short_kernel(int(word)), options.threads))
            continue
        for name, path in loading.workloads(word).items():
            table.row(name, *measure(loading.workload(path).make(False).run, options.threads))

"""Whether a long-lived process grows: over many launches, and over many distinct kernels."""

import argparse
import gc
import linecache
import os
from pathlib import Path

import torch

import pypto
from benchmarks.harness import machine
from benchmarks.harness.table import Table

SOURCE = """
@pypto.jit
def kernel(x: pypto.Tensor([pypto.DYNAMIC, 8]), out: pypto.Tensor([pypto.DYNAMIC, 8])):
    for i in pypto.loop(x.shape[0]):
        out[i:, :] = x[i : i + 1] * {factor}
"""


def defined(factor: float):
    """A kernel with code of its own, as a notebook's cell gives each time that it is run."""
    text, names = SOURCE.format(factor=factor), {"pypto": pypto}
    linecache.cache["<cell>"] = len(text), None, text.splitlines(True), "<cell>"
    exec(compile(text, "<cell>", "exec"), names)
    return names["kernel"]


def recorded(factor: float, x: torch.Tensor, out: torch.Tensor) -> None:
    a, b = (pypto.from_torch(t, dynamic_axis=[0]) for t in (x, out))
    with pypto.function("kernel", a, b):
        for i in pypto.loop(a.shape[0]):
            b[i:, :] = a[i : i + 1] * factor
    pypto.runtime._device_run_once_data_from_host(a, b)


def megabytes() -> float:
    gc.collect()
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return pages * os.sysconf("SC_PAGESIZE") / 2**20


def report(table: Table, what: str, count: int, step) -> None:
    """Prints the resident size after each quarter of the steps."""
    step(0)
    sizes = [megabytes()]
    for quarter in range(4):
        for k in range(quarter * count // 4, (quarter + 1) * count // 4):
            step(k)
        sizes.append(megabytes())
    table.row(f"{count} {what}", *sizes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--launches", type=int, default=1_000_000)
    parser.add_argument("--kernels", type=int, default=4000)
    options = parser.parse_args()
    x, out, kernel = torch.ones(4, 8), torch.empty(4, 8), defined(2.0)
    table = Table({"resident MB after": 24} | {f"{share}%": ".1f" for share in range(0, 101, 25)})
    report(table, "launches", options.launches, lambda k: kernel(x[: k % 4 + 1], out))
    report(table, "recorded kernels", options.kernels, lambda k: recorded(k + 0.25, x, out))
    report(table, "jit kernels", options.kernels, lambda k: defined(k + 0.5)(x, out))


if __name__ == "__main__":
    with machine.empty_cache():
        main()

"""How compile time and memory grow with an unrolled body, with arguments, and with nested loops.

Each stage of the body has a width of its own, so that no two of its loop nests can share code.
"""

import argparse
import os
import resource
import runpy
import subprocess
import sys
from pathlib import Path

import torch

import pypto
from benchmarks.harness import machine, timing
from benchmarks.harness.table import Table

ROWS, OPERATIONS_PER_STAGE = 16, 16
PROCESSES = resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN  # LLVM may run in a child


@pypto.jit
def unrolled(x: pypto.Tensor(), w: pypto.Tensor(), out: pypto.Tensor(), stages: int):
    for row in pypto.loop(0, x.shape[0], ROWS):
        total = pypto.zeros(ROWS, 1)
        for stage in range(stages):
            width = 17 + stage
            tile = pypto.view(x, [ROWS, 32], [row, 0])
            scores = pypto.matmul(tile, pypto.view(w, [32, width], [0, 0]), pypto.DT_FP32)
            scores = scores * 0.25 + 1.0
            weights = pypto.exp(scores - pypto.amax(scores, -1, True))
            weights = weights / pypto.sum(weights, -1, True)
            gain = pypto.sum(weights * scores, -1, True)
            total = total * 0.5 + pypto.abs(gain)
        out[row:, :] = total


def operations(count: int) -> float:
    stages = -(-count // OPERATIONS_PER_STAGE)
    x, w, out = torch.randn(40, 32), torch.randn(32, 17 + stages), torch.empty(40, 1)
    ms = timing.milliseconds(lambda: unrolled(x, w, out, stages))
    total = torch.zeros(40, 1)
    for stage in range(stages):
        scores = x @ w[:, : 17 + stage] * 0.25 + 1
        total = total * 0.5 + (scores.softmax(-1) * scores).sum(-1, True).abs()
    torch.testing.assert_close(out, total, rtol=1e-4, atol=1e-4)
    return ms


def first_call(lines: list[str], *tensors: torch.Tensor) -> float:
    path = Path(os.environ["PYPTO_CACHE_DIR"], "generated.py")
    path.write_text("\n".join(["import pypto", "Rows = pypto.Tensor([-1, 64])", *lines]))
    kernel = pypto.jit(runpy.run_path(str(path))["kernel"])
    return timing.milliseconds(lambda: kernel(*tensors))


def arguments(count: int) -> float:
    """Each tensor is updated by a loop of its own, as in a fused optimizer."""
    names = [f"a{k}" for k in range(count)]
    lines = [f"def kernel({', '.join(f'{a}: Rows' for a in names)}):"]
    lines += [
        f" for i in pypto.loop(0, {a}.shape[0], 8): {a}[i:, :] = -{a}[i:i+8, :]" for a in names
    ]
    return first_call(lines, *torch.ones(count, 9, 64))


def nested_unrolls(depth: int) -> float:
    """The bounds come from data, and each loop multiplies the number of bodies by 4."""
    loop = "for i{0}, _ in pypto.loop_unroll(n[{0}], unroll_list=[8, 4, 2]):"
    row = " + ".join(f"i{k}" for k in range(depth))
    lines = ["def kernel(x: Rows, n: pypto.Tensor(), out: Rows):"]
    lines += [" " * (k + 1) + loop.format(k) for k in range(depth)]
    lines += [" " * (depth + 1) + f"out[{row}:, :] = -x[{row} : {row} + 8, :]"]
    return first_call(lines, torch.ones(9, 64), torch.ones(depth).int(), torch.ones(9, 64))


SIZES = {operations: (512, 5008), arguments: (64, 256), nested_unrolls: (2, 3, 4)}

if __name__ == "__main__":
    kinds = {kind.__name__: kind for kind in SIZES}
    parser = argparse.ArgumentParser(description=__doc__)
    for name in kinds:
        parser.add_argument(f"--{name}", type=int, help="print the seconds and MB for one size")
    chosen = {name: size for name, size in vars(parser.parse_args()).items() if size}
    for name, size in chosen.items():
        with machine.empty_cache():
            ms = kinds[name](size)
        print(ms / 1e3, sum(resource.getrusage(who).ru_maxrss for who in PROCESSES) / 1024)
    if not chosen:
        machine.prepare()
        table = Table({"what grows": 14, "size": "d", "seconds": ".2f", "peak MB": ".0f"})
        for name, kind in kinds.items():
            for size in SIZES[kind]:
                command = [sys.executable, "-m", "benchmarks.compile_time", f"--{name}={size}"]
                table.row(name, size, *map(float, subprocess.check_output(command).split()))

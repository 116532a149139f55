"""How compile time and memory grow with the size of an unrolled body.

Each stage has a width of its own, so that no two of its loop nests can share code.
"""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
import time

import torch

import pypto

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


def measure(operations: int) -> None:
    stages = -(-operations // OPERATIONS_PER_STAGE)
    x, w, out = torch.randn(40, 32), torch.randn(32, 17 + stages), torch.empty(40, 1)
    start = time.perf_counter()
    unrolled(x, w, out, stages)
    seconds = time.perf_counter() - start
    total = torch.zeros(40, 1)
    for stage in range(stages):
        scores = x @ w[:, : 17 + stage] * 0.25 + 1
        total = total * 0.5 + (scores.softmax(-1) * scores).sum(-1, True).abs()
    torch.testing.assert_close(out, total, rtol=1e-4, atol=1e-4)
    peak = sum(resource.getrusage(who).ru_maxrss for who in PROCESSES) / 1024
    print(f"{stages * OPERATIONS_PER_STAGE:10}{stages:9}{seconds:9.2f}{peak:9.0f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--operations", type=int, help="measure one size, in this process")
    if operations := parser.parse_args().operations:
        with tempfile.TemporaryDirectory() as os.environ["PYPTO_CACHE_DIR"]:
            measure(operations)
    else:
        print("operations  matmuls  seconds  peak MB", flush=True)
        for size in 500, 5000:
            subprocess.run([sys.executable, __file__, f"--operations={size}"], check=True)

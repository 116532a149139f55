"""How the memory of `npu_fusion_attention` grows with the length, forward and backward.

Each length runs in a process of its own. The peak is that of its resident memory, over what it had
with the operands made and the kernels compiled, so it includes the results.
"""

import multiprocessing
from pathlib import Path

import torch

import torch_npu
from benchmarks.harness.table import Table

HEADS, KEY_HEADS, WIDTH = 4, 2, 64
LENGTHS = 2048, 4096, 8192, 16384
COLUMNS = {"length": 6, "forward, MiB": ".1f", "backward, MiB": ".1f", "all scores, MiB": ".0f"}


def _status(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024


def _with_peak(call):
    Path("/proc/self/clear_refs").write_text("5")  # The peak starts again from here.
    before = _status("VmRSS")
    return call(), _status("VmHWM") - before


def _peaks(length, mask):
    operands = [
        torch.randn(1, length, n, WIDTH, dtype=torch.bfloat16, device="npu", requires_grad=True)
        for n in (HEADS, KEY_HEADS, KEY_HEADS)
    ]
    options = {"atten_mask": mask, "sparse_mode": 3, "scale": WIDTH**-0.5}
    (out, *_), forward = _with_peak(
        lambda: torch_npu.npu_fusion_attention(*operands, HEADS, "BSND", **options)
    )
    return forward, _with_peak(lambda: torch.autograd.grad(out, operands, out))[1]


def measure(length):
    mask = torch.ones(2048, 2048, dtype=torch.bool, device="npu").triu(1)
    _peaks(64, mask)
    return _peaks(length, mask)


if __name__ == "__main__":
    table = Table(COLUMNS)
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for length, peaks in zip(LENGTHS, pool.imap(measure, LENGTHS)):
            table.row(length, *peaks, HEADS * length**2 * 4 / 2**20)

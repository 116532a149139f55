"""Operators on the npu device against the same calls on CPU tensors, timed in turns."""

import functools

import torch

import torch_npu  # noqa: F401
from benchmarks.harness import machine, timing
from benchmarks.harness.table import Table

LARGE = (31, 43, 41, 97)


def cases():
    data, source = torch.randn(LARGE).half(), torch.randn(LARGE).half()
    index = torch.randint(0, 30, LARGE)
    yield "scatter, FP16 [31, 43, 41, 97], dim 0", torch.scatter, (data, 0, index, source)
    yield "scatter of a number, the same", torch.scatter, (data, 0, index, 10)
    yield "gather, the same", torch.gather, (data, 0, index)
    rows, columns = torch.randn(4096, 1024), torch.randint(0, 1024, (4096, 256))
    yield "scatter_add, FP32 [4096, 1024], dim 1", torch.scatter_add, (rows, 1, columns, rows)
    few = torch.randint(0, 4096, (512,))
    yield "index_add, 512 rows of the same", torch.index_add, (rows, 0, few, rows[:512])
    a, b = torch.randn(128, 1024).bfloat16(), torch.randn(1024, 1024).bfloat16()
    yield "linear, BF16 128 x 1024 x 1024", torch.nn.functional.linear, (a, b)
    yield "add, FP32 [8, 8]", torch.add, (torch.randn(8, 8), torch.randn(8, 8))
    yield "add, FP32 [4096, 1024]", torch.add, (rows, rows)


def main():
    machine.prepare()
    table = Table({"": 40, "CPU, ms": ".3f", "npu, ms": ".3f", "ratio": ".2f"})
    for name, function, on_cpu in cases():
        on_npu = [x.npu() if torch.is_tensor(x) else x for x in on_cpu]
        torch.testing.assert_close(function(*on_npu).cpu(), function(*on_cpu), rtol=0.02, atol=1e-3)
        sides = {"cpu": on_cpu, "npu": on_npu}
        calls = {side: functools.partial(function, *given) for side, given in sides.items()}
        cpu, npu = timing.medians(timing.by_turns(calls, rounds=11))
        table.row(name, cpu, npu, cpu / npu)


if __name__ == "__main__":
    main()

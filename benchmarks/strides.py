"""Workloads on column slices of wider tensors, against the same calls on contiguous ones."""

import argparse
import functools

import torch

import pypto
from benchmarks.harness import loading, machine, timing
from benchmarks.harness.table import Table

Rows = pypto.Tensor([pypto.DYNAMIC, pypto.STATIC])


def double(x: Rows, out: Rows):
    """It only moves memory, so it shows what the hardware fetches in vain between the rows."""
    out[:] = x * 2


def kernel_of(name):
    """A new function each time, so that no side pays for the launchers of another."""
    return pypto.jit(double) if name == "double" else getattr(loading.workload(name), name)


def cases():
    """A kernel's name, the shapes of its inputs and its outputs, and its other arguments."""
    for shape in (2048, 576), (8192, 4096):
        yield "double", [shape], [shape], []
    for rows, columns in (4, 64), (64, 576), (4096, 64), (4096, 2048):
        yield "softmax", [(rows, columns)], [(rows, columns)], []
    for rows, columns in (2, 576), (128, 576), (2048, 4096):
        shape = rows, columns
        yield "add_rms_norm", [shape, shape, (columns,)], [shape, shape], [1e-6]
        yield "swiglu", [(rows, 2 * columns)], [shape], []
    for rows in 2, 128, 4096:
        yield "rope", [(rows, 9, 64), (rows, 64), (rows, 64)], [(rows, 9, 64)], []
    for rows, size in (4, 576), (512, 1024):
        yield "matmul_bf16", [(rows, size), (size, size)], [(rows, size)], []


def sliced(x):
    """The same values as the middle third of each row of a wider tensor, as `qkv.chunk` gives."""
    if x.dim() == 1:
        return x
    return x.flatten(1).repeat(1, 3).chunk(3, 1)[1].view(x.shape)


def transposed(x):
    return x.mT.contiguous().mT


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int)
    machine.prepare(parser.parse_args().threads)
    forms = "sliced input", "all sliced", "copied input"
    table = Table({"": 30, "contiguous, µs": ".1f", **{f"{x}, ratio": ".2f" for x in forms}})
    for name, read, written, others in cases():
        dtype = torch.float32 if name in ("double", "softmax") else torch.bfloat16
        x, *tensors = (torch.randn(shape).to(dtype) for shape in (*read, *written))
        sides = [
            [x, *tensors],
            [sliced(x), *tensors],
            list(map(sliced, [x, *tensors])),
            [transposed(x), *tensors],
        ]
        calls, results = {}, []
        for number, side in enumerate(sides):
            calls[number] = functools.partial(kernel_of(name), *side, *others)
            side[-1].zero_()
            calls[number]()
            results.append(side[-1].clone())
        assert all(torch.equal(result, results[0]) for result in results)
        found = timing.by_turns(calls, rounds=9, turn_ms=10, samples=2, batch_ms=0.2)
        base, *times = map(timing.first_decile, found.values())
        table.row(f"{name} {list(x.shape)}", 1e3 * base, *(time / base for time in times))


if __name__ == "__main__":
    main()

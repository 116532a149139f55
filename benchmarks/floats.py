"""Kernels that get other floats at each call, against the same kernels with constants."""

import argparse
import functools
import itertools
import linecache
import math

import torch

import pypto
from benchmarks.harness import machine, timing
from benchmarks.harness.table import Table
from pypto import Tensor

Rows = Tensor([pypto.DYNAMIC, pypto.STATIC])


def adamw(p, g, m, v, lr, step, beta1, beta2, eps, decay):
    m[:] = beta1 * m + (1 - beta1) * g
    v[:] = beta2 * v + (1 - beta2) * g * g
    scale = pypto.sqrt(v) / math.sqrt(1 - beta2**step) + eps
    p[:] = p * (1 - lr * decay) - lr / (1 - beta1**step) * m / scale


def axpy(p, g, m, v, alpha):
    p[:] = m + alpha * g


def softmax(p, g, m, v, temperature):
    p[:] = pypto.softmax(g / temperature, -1)


def rms_norm(p, g, m, v, eps):
    p[:] = pypto.rms_norm(g, epsilon=eps)


def quantise(p, g, m, v, scale, limit):
    p[:] = pypto.cast(pypto.cast(pypto.clip(g * scale, -limit, limit), pypto.DT_INT8), p.dtype)


# Two sets of numbers for each, between which the calls alternate.
CASES = {
    adamw: [(1e-3, 5, 0.9, 0.999, 1e-8, 0.01), (2e-3, 6, 0.8, 0.99, 1e-7, 0.02)],
    axpy: [(0.3,), (0.4,)],
    softmax: [(0.7,), (0.8,)],
    rms_norm: [(1e-6,), (1e-5,)],
    quantise: [(30.0, 127.0), (20.0, 100.0)],
}


def kernels(body, constants):
    """One that is passed the numbers, and one that has the `constants` in its text."""
    names = ", ".join(f"a{k}" for k in range(len(constants)))
    return [
        pypto.jit(define(body, parameters, numbers))
        for parameters, numbers in ((names, names), ("", ", ".join(map(repr, constants))))
    ]


def define(body, parameters, numbers):
    text = f"def kernel(p: Rows, g: Rows, m: Rows, v: Rows, {parameters}):\n"
    text += f"    body(p, g, m, v, {numbers})\n"
    file, names = f"<{body.__name__}({numbers})>", {"Rows": Rows, "body": body}
    linecache.cache[file] = len(text), None, text.splitlines(keepends=True), file
    exec(compile(text, file, "exec"), names)
    return names["kernel"]


def twice(kernel, first, second):
    kernel(*first)
    kernel(*second)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int)
    machine.prepare(parser.parse_args().threads)
    table = Table({"": 34, "constants, µs": ".2f", "passed, µs": ".2f", "ratio": ".2f"})
    shapes = [(1, 64), (4096, 8), (64, 1024), (4096, 1024)]
    for (body, sets), dtype in itertools.product(CASES.items(), (torch.float32, torch.bfloat16)):
        for shape in shapes:
            passed, constant = kernels(body, sets[0])
            tensors = [torch.rand(shape).to(dtype) for _ in range(4)]
            copies = [x.clone() for x in tensors]
            passed(*tensors, *sets[0])
            constant(*copies)
            assert all(map(torch.equal, tensors, copies))
            calls = {
                "constant": functools.partial(twice, constant, tensors, tensors),
                "passed": functools.partial(twice, passed, *([*tensors, *x] for x in sets)),
            }
            found = timing.by_turns(calls, rounds=7, turn_ms=5, samples=2, batch_ms=0.2)
            base, time = (500 * timing.first_decile(x) for x in found.values())
            name = f"{body.__name__} {str(dtype).removeprefix('torch.')} {list(shape)}"
            table.row(name, base, time, time / base)


if __name__ == "__main__":
    main()

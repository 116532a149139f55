"""Measures the largest error of each CPU library function, and prints a Markdown table.

docs/accuracy.md describes the method.
"""

import argparse
import ctypes
import itertools
import os

import numpy as np
import torch

import pypto
from benchmarks.harness.table import Table
from pypto.backends.cpu import llvm, maths, target
from pypto.backends.cpu.loop import Routine
from pypto.backends.cpu.loop.printer import Module
from pypto.ir.primitives import PRIMITIVES
from pypto.ir.types import Type

CHUNK = 2**16
NAMES = [name for name in maths.FUNCTIONS[Type.F32] if PRIMITIVES[name].is_library] + ["digamma"]


def composed(name):
    """The same for an operation that is no primitive."""

    @pypto.jit
    def kernel(x: pypto.Tensor(), out: pypto.Tensor()):
        out[:] = getattr(pypto, name)(x)

    def run(x):
        kernel(torch.from_numpy(x), out := torch.empty(CHUNK))
        return out.numpy()

    run(np.zeros(CHUNK, np.float32))  # It compiles for the processor that is chosen now.
    return run


def compiled(name, cpu):
    """The function on arrays of CHUNK elements, as generated under PYPTO_CPU=cpu."""
    os.environ["PYPTO_CPU"] = cpu
    if name not in PRIMITIVES:
        return composed(name)
    r = Routine("run", target.current())
    out, *sources = r.parameters(1 + PRIMITIVES[name].arity)
    with r.loop(0, 4 * CHUNK, 4 * r.target.lanes) as offset:
        operands = (r.load(Type.F32, r.target.lanes, source, offset) for source in sources)
        r.store(maths.FUNCTIONS[Type.F32][name](*operands), out, offset)
    module = Module()
    module.add(r, export=True)
    library = llvm.Library([llvm.object_code(module.text(), r.target)], ["run"], {})
    signature = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * len(r.params))

    def run(*arrays):
        result = np.empty(CHUNK, np.float32)
        signature(library["run"])(result.ctypes.data, *(x.ctypes.data for x in arrays))
        return result

    return run


def reference(name, *operands):
    wide = [x.astype(np.float64) for x in operands]
    if name in ("erf", "erfc", "digamma"):
        return getattr(torch, name)(torch.from_numpy(wide[0])).numpy()
    return getattr(np, name)(*wide)


def least_size(name, x, *_):
    """Below this size a result is the difference of larger terms, and has their errors."""
    if name != "digamma":
        return 0
    return np.where(x < 0, np.abs(reference(name, 1 - x)).clip(min=1), 0)


def ulp_errors(got, exact, least=0):
    """Infinite where only one is NaN. An infinity counts as the number after the largest."""
    got, exact = (np.clip(x.astype(np.float64), -(2.0**128), 2.0**128) for x in (got, exact))
    binade = (np.maximum(np.abs(exact), least).view(np.int64) & 0x7FF << 52).view(np.float64)
    errors = np.abs(got - exact) / (np.clip(binade, 2.0**-126, 2.0**127) * 2.0**-23)
    errors[np.isnan(errors)] = np.inf
    errors[np.isnan(got) & np.isnan(exact)] = 0
    return errors


def patterns(stride):
    steps = np.arange(CHUNK, dtype=np.uint32) * np.uint32(stride)
    for first in range(0, 2**32, CHUNK * stride):
        yield ((steps + np.uint32(first)).view(np.float32),)


def pairs(count):
    """In turn: unrelated bit patterns, numbers of like size, and pairs with a finite power."""
    rng = np.random.default_rng(0)
    for chunk in range(-(-count // CHUNK)):
        x, y = rng.integers(2**32, size=(2, CHUNK), dtype=np.uint32).view(np.float32)
        if chunk % 3 == 1:
            y = x * rng.standard_normal(CHUNK) * 4
        elif chunk % 3 == 2:
            x = np.exp2(rng.standard_normal(CHUNK) * np.exp2(rng.uniform(-20, 6, CHUNK)))
            y = rng.uniform(-150, 128, CHUNK) / np.log2(x)
        yield x.astype(np.float32), y.astype(np.float32)


def measure(name, cpus, samples):
    """The largest error and its operands, for each target."""
    functions = [compiled(name, cpu) for cpu in cpus]
    worst = [(0.0, "")] * len(cpus)
    for operands in samples:
        exact, least = reference(name, *operands), least_size(name, *operands)
        for k, function in enumerate(functions):
            errors = ulp_errors(function(*operands), exact, least)
            at = errors.argmax()
            if errors[at] > worst[k][0]:
                worst[k] = errors[at], ", ".join(str(x[at]) for x in operands)
    return worst


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("functions", nargs="*", default=NAMES, help="default: all")
    parser.add_argument("--stride", type=int, default=101, help="between the bit patterns tried")
    parser.add_argument("--every", dest="stride", action="store_const", const=1, help="stride 1")
    parser.add_argument("--pairs", type=int, default=2**25, help="samples for two operands")
    parser.add_argument("--cpu", nargs="+", default=["native", "baseline"], help="as PYPTO_CPU")
    args = parser.parse_args()
    if unknown := set(args.functions) - set(NAMES):
        parser.error(f"{', '.join(sorted(unknown))}: not among {', '.join(NAMES)}")
    torch.set_num_threads(1)
    np.seterr(all="ignore")
    columns = {"Function": 0}
    for cpu in args.cpu:
        columns |= {f"{cpu} (ulp)": ".2f", f"{cpu}, at": 28}
    table = Table(columns)
    for name in args.functions:
        unary = name not in PRIMITIVES or PRIMITIVES[name].arity == 1
        samples = patterns(args.stride) if unary else pairs(args.pairs)
        table.row(f"`{name}`", *itertools.chain(*measure(name, args.cpu, samples)))


if __name__ == "__main__":
    main()

"""Compiles primitives into functions on NumPy arrays."""

import ctypes
import itertools
import os
import random
from unittest import mock

import numpy as np

from pypto.backends.cpu import elementwise, llvm, target
from pypto.backends.cpu.conversions import carrier
from pypto.backends.cpu.loop import Routine
from pypto.backends.cpu.loop.printer import Module
from pypto.backends.cpu.loop.verifier import verify
from pypto.ir.types import Type


def variants(case, exhaustive):
    """Pairs of a target and a lane count: all, or one for each target, drawn by the case."""
    if exhaustive:
        return list(itertools.product(["native", "avx2", "baseline"], [1, 2, 4, 8, 16]))
    return list(zip(["native", "baseline"], random.Random(str(case)).sample([1, 8, 16], 2)))


def assert_same(got, expected, operands, *, ulps=0, zero_sign=True):
    """NaN matches any NaN. `ulps` is how many floats away a finite result may be."""
    assert got.dtype == expected.dtype
    whole = f"i{got.itemsize}"
    with np.errstate(invalid="ignore"):
        same = (got.view(whole) == expected.view(whole)) | (got != got) & (expected != expected)
    if ulps:
        distance = np.abs(got.view(whole).astype(np.int64) - expected.view(whole))
        same |= (distance <= ulps) & np.isfinite(got) & np.isfinite(expected)
    if not zero_sign:
        same |= got == expected
    at = same.argmin()
    assert same.all(), f"{[x[at] for x in operands]} gave {got[at]}, not {expected[at]}"


def machine(cpu):
    """The target under PYPTO_CPU=cpu."""
    with mock.patch.dict(os.environ, PYPTO_CPU=cpu):
        return target.current()


def _memory(dtype):
    return Type.U8 if dtype is Type.BOOL else carrier(dtype)


class Lanewise:
    """`op` over arrays. An operand is the type of an array, or `(type, constant)`."""

    def __init__(self, op, operands, result, cpu, lanes):
        self.result, self.lanes = result, lanes
        r = Routine("run", machine(cpu))
        count, out = r.parameters(2)
        with r.loop(0, count, lanes) as i:
            values = []
            for operand in operands:
                if isinstance(operand, Type):
                    source = operand
                    x = r.load(_memory(source), lanes, r.param(), i * source.size)
                    values.append(x.ne(0) if source is Type.BOOL else x)
                else:
                    source, number = operand
                    values.append(r.const(number, source))
            y = elementwise.apply(op, source, result, *values).splat(lanes)
            assert y.dtype is carrier(result)
            r.store(y.to(_memory(result)), out, i * result.size)
        verify(r)
        module = Module()
        module.add(r, export=True)
        self.text, self.target = module.text(), r.target
        self._library = llvm.Library([llvm.object_code(self.text, r.target)], ["run"], {})
        signature = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * len(r.params))
        self._run = signature(self._library["run"])

    def __call__(self, *arrays):
        count = len(arrays[0])
        arrays = [np.concatenate([x, np.zeros(-count % self.lanes, x.dtype)]) for x in arrays]
        out = np.empty(len(arrays[0]), self.result.numpy)
        self._run(count, out.ctypes.data, *(x.ctypes.data for x in arrays))
        return out[:count]

"""Vectors whose length is no power of two, which are the tails of rows."""

import ctypes

import numpy as np
import pytest

from pypto.backends.cpu import llvm, target
from pypto.backends.cpu.loop import Routine, select
from pypto.backends.cpu.loop.printer import Module
from pypto.ir.types import Type


@pytest.mark.parametrize("dtype", [Type.F32, Type.F64, Type.I8, Type.I16, Type.I32, Type.I64])
def test_a_store_of_any_width_of_a_value_that_llvm_finds_to_be_constant(dtype):
    machine, widths, module = target.current(), range(2, 65), Module()
    for width in widths:
        r = Routine(f"fill{width}", machine)
        address = r.param()
        with r.loop(0, 2) as row:
            never = row.bitcast(Type.U64) < 0
            value = select(never, r.const(2, dtype), r.const(0, dtype)) + 2
            tail = value.splat(1 << (width - 1).bit_length()).resize(width)
            r.store(tail, address, row * (65 * dtype.size))
        module.add(r, export=True)
    library = llvm.Library([llvm.object_code(module.text(), machine)], module.exports, {})
    for width in widths:
        out = np.zeros((2, 65), dtype.numpy)
        ctypes.CFUNCTYPE(None, ctypes.c_void_p)(library[f"fill{width}"])(out.ctypes.data)
        assert out.tolist() == [[2] * width + [0] * (65 - width)] * 2

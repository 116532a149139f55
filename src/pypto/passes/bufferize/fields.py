"""Finds the bit fields that arithmetic takes out of a byte, however a program spells them.

    high = floor(f32(byte) / 16)            high = f32(byte >> 4)
    low = f32(byte) - 16 * high     =>      low = f32(byte & 15)

A byte has 256 values, so an expression of one byte is simply evaluated for all of them.
"""

from typing import NamedTuple

import numpy as np

from pypto.analysis import cost
from pypto.ir import nests, primitives, remarks
from pypto.ir.types import Array, Type
from pypto.passes.bufferize import simplifying

MAX_CODES = 16  # An integer may hold so many, each of which is decoded by code of its own.

_BYTES = np.arange(256, dtype=np.uint8)
# A field comes out of one of these operations.
_LAST_STEPS = {"floor", "ceil", "trunc", "rint", "floor_div", "floor_mod", "fmod", "convert"}
_LAST_STEPS |= {"add", "sub", "select"}
# These are correctly rounded, so NumPy computes what every back end would.
_EXACT = _LAST_STEPS | {"mul", "div", "neg", "abs", "and", "or", "xor", "shl", "shr", "bitcast"}
_EXACT |= {"eq", "ne", "lt", "le", "inside"}


class Field(NamedTuple):
    """So many `bits` of an integer, from bit `shift` on."""

    source: nests.Value
    shift: int
    bits: int
    is_signed: bool

    def value(self, dtype: Type) -> nests.Value:
        """The plainest expression for it, given that the source is a byte."""
        byte = Type.I8 if self.is_signed else Type.U8
        x, above = self.source, 8 - self.shift - self.bits
        x = x if x.dtype is byte else nests.Apply(byte, "bitcast", (x,))
        if self.is_signed:
            steps = [("shl", above), ("shr", 8 - self.bits)]
        else:
            steps = [("shr", self.shift), ("and", 2**self.bits - 1 if above else 0)]
        for op, number in steps:
            x = nests.Apply(byte, op, (x, nests.Const(byte, number))) if number else x
        return simplifying.apply(dtype, "convert", (x,))


class _Function(NamedTuple):
    byte: nests.Value
    results: Array  # There is one for each pattern of the byte's bits.


class Finder:
    """Remembers which values of one nest are functions of a single byte."""

    def __init__(self) -> None:
        self._functions: dict[nests.Value, _Function | None] = {}

    def simplified(self, value: nests.Value) -> nests.Value:
        if not isinstance(value, nests.Apply) or value.op not in _LAST_STEPS:
            return value
        if value.dtype.is_half or value.dtype is Type.BOOL or cost.instructions([value]) <= 3:
            return value
        function = self._function(value)
        simpler = function and _as_field(function, value.dtype)
        if not simpler or cost.instructions([simpler]) >= cost.instructions([value]):
            return value
        remarks.note("technique", None, "bit field")
        return simpler

    def _function(self, value: nests.Value) -> _Function | None:
        if value not in self._functions:
            found = self._composed(value) if isinstance(value, nests.Apply) else None
            if not found and value.dtype.is_integer and value.dtype.size == 1:
                found = _Function(value, _BYTES.view(value.dtype.numpy))
            self._functions[value] = found
        return self._functions[value]

    def _composed(self, value: nests.Apply) -> _Function | None:
        if value.op not in _EXACT:
            return None
        sources, operands = set(), []
        for x in value.operands:
            if isinstance(x, nests.Const):
                operands.append(np.full(256, x.number, x.dtype.numpy))
            elif function := self._function(x):
                sources.add(function.byte)
                operands.append(function.results)
            else:
                return None
        if len(sources) != 1:
            return None
        return _Function(sources.pop(), primitives.evaluate(value.op, value.dtype, *operands))


def _as_field(function: _Function, dtype: Type) -> nests.Value | None:
    """A field plus a constant that gives the same bits for every byte, if there is one."""
    byte, results = function
    used = [k for k in range(8) if (results != results[_BYTES ^ 1 << k]).any()]
    if not used or not np.isfinite(results).all():
        return None
    shift, bits, offset = used[0], used[-1] + 1 - used[0], results[0]
    unsigned = (_BYTES.astype(int) >> shift) % 2**bits
    for is_signed in False, True:
        numbers = unsigned - is_signed * (unsigned >> bits - 1 << bits)
        if (numbers.astype(dtype.numpy) + offset).tobytes() == results.tobytes():
            field = Field(byte, shift, bits, is_signed).value(dtype)
            moved = nests.Apply(dtype, "add", (field, nests.Const(dtype, offset.item())))
            return moved if offset else field
    return None

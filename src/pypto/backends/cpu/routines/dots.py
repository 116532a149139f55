"""How each type multiplies on each target.

Every form is `total = dot(total, a, b)` on 32-bit lanes, where a lane of `a` and of `b` is a unit:
`group` neighbours along K. So one micro-kernel and one packed layout serve them all.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from pypto.backends.cpu.conversions import convert
from pypto.backends.cpu.loop import Value, fma
from pypto.backends.cpu.target import Target
from pypto.ir.types import Type

_PAIR_PRODUCTS = {4: "sse2.pmadd.wd", 8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}


@dataclass(frozen=True)
class Dot:
    dtype: Type
    total: Type  # also the type in which units are loaded
    group: int
    step: Callable[[Value, Value, Value], Value]
    # The instruction wants B unsigned. It gets B + 128, and A's row sums take the excess back.
    biased: bool = False

    def of_a(self, x: Value) -> Value:
        """Consecutive elements of A, as stored in units."""
        if self.dtype.size * self.group == 4:
            return x
        if self.dtype.is_half:
            return convert(x, self.dtype, Type.F32)
        return x.to(Type.I16 if self.group == 2 else Type.I32)

    def of_b(self, rows: Sequence[Value]) -> Value:
        """A vector of units from `group` rows of B."""
        if self.group == 1:
            return self.of_a(rows[0])
        bits = 32 // self.group
        parts = ((row.to(Type.I32) & 2**bits - 1) << bits * k for k, row in enumerate(rows))
        return self.of_words(functools.reduce(operator.or_, parts))

    def of_words(self, units: Value) -> Value:
        return units ^ 0x80808080 if self.biased else units


def choose(dtype: Type, target: Target) -> Dot:
    if dtype is Type.I8:
        if target.has("avx512vnni" if target.lanes == 16 else "avxvnni"):
            return Dot(dtype, Type.I32, 4, byte_dot, biased=True)
        if target.is_x86:
            return Dot(dtype, Type.I32, 2, pair_dot)
        return Dot(dtype, Type.I32, 1, lambda total, a, b: total + a * b)
    # Processors with AMX run the BF16 dot product at a lower rate than plain FMA.
    if dtype is Type.BF16 and target.has("avx512bf16") and not target.has("amx-bf16"):
        return Dot(dtype, Type.F32, 2, bf16_dot)
    return Dot(dtype, Type.F32, 1, lambda total, a, b: fma(a, b, total))


def _x86(name: str, model: Value, *args: Value) -> Value:
    return model.routine.instruction(f"llvm.x86.{name}", model.dtype, model.lanes, *args)


def byte_dot(total: Value, a: Value, b: Value) -> Value:
    name = f"avx512.vpdpbusd.{32 * total.lanes}"
    return _x86(name, total, total, b.bitcast(Type.I8), a.bitcast(Type.I8))


def pair_dot(total: Value, a: Value, b: Value) -> Value:
    return total + _x86(
        _PAIR_PRODUCTS[total.lanes], total, a.bitcast(Type.I16), b.bitcast(Type.I16)
    )


def bf16_dot(total: Value, a: Value, b: Value) -> Value:
    name = f"avx512bf16.dpbf16ps.{32 * total.lanes}"
    return _x86(name, total, total, a.bitcast(Type.BF16), b.bitcast(Type.BF16))

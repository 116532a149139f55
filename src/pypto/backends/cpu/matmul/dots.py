"""How each type multiplies on each target.

Every form is `total = dot(total, a, b)` on 32-bit lanes, where a lane of `a` and of `b` is a unit:
`group` neighbours along K. So the same kernels and packed layouts serve them all. F64 alone has
wider units, and is never streamed.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

from pypto.backends.cpu import shuffles
from pypto.backends.cpu.loop import Value, fma
from pypto.backends.cpu.target import Target
from pypto.ir.types import Type

UNIT = 4  # bytes
_NARROWEST = 16  # No dot instruction takes fewer bytes.

_PAIR_PRODUCTS = {4: "sse2.pmadd.wd", 8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}
_BYTE_PRODUCTS = {4: "ssse3.pmadd.ub.sw.128", 8: "avx2.pmadd.ub.sw", 16: "avx512.pmaddubs.w.512"}


@dataclass(frozen=True)
class Dot:
    member: Type  # A unit is made of such elements.
    # The instruction wants B unsigned. It gets B + bias, and `correction` takes the excess back.
    bias: int = 0
    is_tiled: bool = False  # The matrix unit takes the place of `step`.
    instruction: Callable[[Value, Value, Value], Value] = field(kw_only=True)

    @property
    def total(self) -> Type:
        """The type of the sums, in which units are also loaded."""
        if self.member.is_half:
            return Type.F32
        return self.member if self.member.is_float else Type.I32

    @property
    def unit(self) -> int:
        """The bytes of a unit."""
        return self.total.size

    @property
    def word(self) -> Type:
        """The type in which units are moved."""
        return Type[f"I{8 * self.unit}"]

    @property
    def group(self) -> int:
        return self.unit // self.member.size

    def lanes(self, target: Target) -> int:
        """The units in a register."""
        return target.lanes * UNIT // self.unit

    def step(self, total: Value, a: Value, b: Value) -> Value:
        """Takes any power of two of lanes. An `a` with fewer lanes than `b` is repeated."""
        lanes = max(min(total.lanes, self.lanes(total.routine.target)), _NARROWEST // self.unit)
        a = a.splat(lanes) if a.lanes == 1 else shuffles.joined([a] * -(-lanes // a.lanes))
        lefts = shuffles.split(a, lanes)
        totals, rights = (shuffles.split(x.resize(max(x.lanes, lanes)), lanes) for x in (total, b))
        sums = [
            self.instruction(old, lefts[k % len(lefts)], right)
            for k, (old, right) in enumerate(zip(totals, rights))
        ]
        return shuffles.joined(sums).resize(total.lanes)

    def correction(self, row: Value, length: Value) -> Value:
        """What to add to each sum of the row of A that has `length` bytes at this address."""
        r, lanes = row.routine, row.routine.target.lanes
        bias = r.const(self.bias * 0x01010101, Type.I32, lanes)
        total = r.cell(r.const(0, Type.I32, lanes))
        with r.loop(0, whole := length & -UNIT * lanes, UNIT * lanes) as at:
            total.value = self.step(total.value, r.load(Type.I32, lanes, row, at), bias)
        excess = r.cell(total.value.fold(Value.__add__))
        with r.loop(whole, length) as at:
            excess.value += r.load(Type.I8, 1, row, at).to(Type.I32) * self.bias
        return -excess.value


def choose(dtype: Type, target: Target) -> Dot:
    if dtype is Type.BF16 and target.has("amx-bf16"):
        return Dot(dtype, is_tiled=True, instruction=bf16_dot)
    if dtype is Type.I8 and target.has("amx-int8"):
        return Dot(dtype, is_tiled=True, instruction=byte_dot)
    return in_registers(dtype, target)


def in_registers(dtype: Type, target: Target, low: int = -128, high: int = 127) -> Dot:
    """The best form without a matrix unit. Integers in B are known to lie in `[low, high]`."""
    if dtype is Type.I8:
        if target.has("avx512vnni" if target.lanes == 16 else "avxvnni"):
            return Dot(dtype, bias=max(-low, 0), instruction=byte_dot)
        if target.has("dotprod"):
            return Dot(dtype, instruction=neon_byte_dot)
        if target.has("ssse3") and high - min(low, 0) < 128:
            return Dot(dtype, bias=max(-low, 0), instruction=small_byte_dot)
        if target.is_x86:
            return Dot(Type.I16, instruction=pair_dot)
        return Dot(Type.I32, instruction=lambda total, a, b: total + a * b)
    # Processors built for AMX run the BF16 dot product at a lower rate than plain FMA.
    if dtype is Type.BF16 and target.has("avx512bf16") and not target.cpu.endswith("rapids"):
        return Dot(dtype, instruction=bf16_dot)
    if dtype is Type.BF16 and target.has("bf16"):
        return Dot(dtype, instruction=neon_bf16_dot)
    return Dot(dtype, instruction=FMA.instruction) if dtype is Type.F64 else FMA


FMA = Dot(Type.F32, instruction=lambda total, a, b: fma(a, b, total))


def _call(name: str, model: Value, *args: Value) -> Value:
    return model.routine.instruction(f"llvm.{name}", model.dtype, model.lanes, *args)


def byte_dot(total: Value, a: Value, b: Value) -> Value:
    name = f"x86.avx512.vpdpbusd.{32 * total.lanes}"
    return _call(name, total, total, b.bitcast(Type.I8), a.bitcast(Type.I8))


def small_byte_dot(total: Value, a: Value, b: Value) -> Value:
    """B is below 128, so that the sum of two products cannot saturate 16 bits."""
    ones = total.routine.const(1, Type.I16, 2 * total.lanes)
    pairs = _call(
        f"x86.{_BYTE_PRODUCTS[total.lanes]}", ones, b.bitcast(Type.I8), a.bitcast(Type.I8)
    )
    return pair_dot(total, pairs, ones)


def pair_dot(total: Value, a: Value, b: Value) -> Value:
    name = f"x86.{_PAIR_PRODUCTS[total.lanes]}"
    return total + _call(name, total, a.bitcast(Type.I16), b.bitcast(Type.I16))


def bf16_dot(total: Value, a: Value, b: Value) -> Value:
    name = f"x86.avx512bf16.dpbf16ps.{32 * total.lanes}"
    return _call(name, total, total, a.bitcast(Type.BF16), b.bitcast(Type.BF16))


def neon_byte_dot(total: Value, a: Value, b: Value) -> Value:
    name = "aarch64.neon.sdot.v4i32.v16i8"
    return _call(name, total, total, b.bitcast(Type.I8), a.bitcast(Type.I8))


def neon_bf16_dot(total: Value, a: Value, b: Value) -> Value:
    name = "aarch64.neon.bfdot.v4f32.v8bf16"
    return _call(name, total, total, b.bitcast(Type.BF16), a.bitcast(Type.BF16))

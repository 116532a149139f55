"""Conversions between element types. In registers, a 16-bit float is its bits."""

import functools
import operator

import numpy as np

from pypto.backends.cpu import shuffles
from pypto.backends.cpu.loop import Value, select
from pypto.ir.types import Type

_CURRENT_MODE = 4  # of rounding, as the operand of an AVX-512 intrinsic


def carrier(dtype: Type) -> Type:
    """The type that holds `dtype` in a register."""
    return Type.U16 if dtype.is_half else dtype


def convert(x: Value, source: Type, target: Type) -> Value:
    """See `primitives.convert`."""
    if source is target:
        return x
    if source is Type.BF16:
        return _from_bf16(x)
    if source is Type.F16:
        return _from_f16(x)
    if target is Type.BF16:
        return _to_bf16(x)
    if target is Type.F16:
        return _to_f16(x)
    if target is Type.BOOL:
        return x.ne(0)
    if target is Type.I64 and converts_to_lowest(x) and not x.routine.target.has("avx512dq"):
        return _to_long(x)
    if source.is_float and target.is_integer:
        return _to_integer(x, target)
    if (x.op, source, target) == ("shr", Type.U32, Type.U16) and x.args[1].constant == 16:
        return _upper_halves(x.args[0])
    if source.is_integer and _packs_bytes(x, target):
        return _packed((x & 0xFF).to(Type.I32), Type.U8).to(target)
    return x.to(target)


def _fills(x: Value, registers: int) -> bool:
    """Whether `x` has 32-bit lanes, enough for so many registers of AVX2 or AVX-512."""
    machine = x.routine.target
    is_wide = machine.lanes >= 8 and machine.has("avx512bw" if machine.lanes == 16 else "avx2")
    return is_wide and x.dtype.size == 4 and x.lanes >= registers * machine.lanes


def _packs_bytes(x: Value, target: Type) -> bool:
    return target.size == 1 and _fills(x, 4)


def converts_to_lowest(x: Value) -> bool:
    """Whether `or_lowest` takes `x`."""
    return x.dtype is Type.F32 and _fills(x, 1)


def _packed(x: Value, target: Type) -> Value:
    """Saturates I32 to bytes. The packs keep to segments, and one shuffle then mends the order."""
    r, lanes = x.routine, x.routine.target.lanes
    spelling = "llvm.x86.avx512.{}.512" if lanes == 16 else "llvm.x86.avx2.{}"
    parts = shuffles.split(x, lanes)
    last = "packsswb" if target.kind == "i" else "packuswb"
    for name, dtype in ("packssdw", Type.I16), (last, target):
        pairs, count = zip(parts[::2], parts[1::2]), 4 * lanes // dtype.size
        parts = [r.instruction(spelling.format(name), dtype, count, *pair) for pair in pairs]
    order = [segment + k for k in range(4) for segment in range(0, lanes, 4)]
    return shuffles.joined([y.bitcast(Type.U32).shuffle(order).bitcast(target) for y in parts])


def or_lowest(x: Value, rounds: bool = False) -> Value:
    """F32 to I32 by x86's own instruction, which gives the lowest I32 for what does not fit."""
    r, lanes, verb = x.routine, x.routine.target.lanes, "cvt" if rounds else "cvtt"
    name, settings = f"llvm.x86.avx.{verb}.ps2dq.256", []
    if lanes == 16:
        name, every_lane = f"llvm.x86.avx512.mask.{verb}ps2dq.512", r.const(-1, Type.I16)
        settings = [r.const(0, Type.I32, lanes), every_lane, r.const(_CURRENT_MODE, Type.I32)]
    parts = shuffles.split(x, lanes)
    return shuffles.joined([r.instruction(name, Type.I32, lanes, y, *settings) for y in parts])


def any_too_large(x: Value) -> Value:
    """Whether any lane is NaN or reaches 2 ** 31 in size. It shares the work of `or_lowest`."""
    lowest = or_lowest(x).fold(Value.min, shuffles.native(x))
    return lowest.eq(Type.I32.limits[0]).any()


def fitting(x: Value, target: Type) -> Value:
    """Converts to an integer type that the caller expects to hold `x`. Other lanes are junk."""
    return or_lowest(x) if target is Type.I32 and converts_to_lowest(x) else x.to(target)


def _upper_halves(x: Value) -> Value:
    """With AVX-512, one shuffle narrows two registers."""
    if not x.routine.target.has("avx512bw") or x.lanes < 2 * x.routine.target.lanes:
        return (x >> 16).to(Type.U16)
    return shuffles.strided(x.bitcast(Type.U16), 2, 1)


def _from_bf16(x: Value) -> Value:
    r = x.routine
    if r.target.lanes != 8 or not r.target.has("avx2") or x.lanes < 8:
        return (x.to(Type.U32) << 16).bitcast(Type.F32)
    # A load fills both halves of a register at no cost, and then one shuffle does for two steps.
    picks = [k // 4 * 2 + k % 2 if k & 2 else 32 for k in range(32)]
    control = r.iota(32, Type.U8).shuffle(picks, 0x80)
    doubled = (shuffles.joined([part] * 2).bitcast(Type.U8) for part in shuffles.split(x, 8))
    parts = [r.instruction("llvm.x86.avx2.pshuf.b", Type.U8, 32, y, control) for y in doubled]
    return shuffles.joined([part.bitcast(Type.F32) for part in parts])


def _to_bf16(x: Value) -> Value:
    r = x.routine
    if not r.target.has("avx512bf16") or x.lanes < r.target.lanes:
        return _rounded_by_hand(x)
    if _was_integer(x):
        return _rounded_natively(x)
    # The instruction would flush subnormals, which are rare enough for a branch.
    result = r.cell(_rounded_natively(x))
    flags = functools.reduce(operator.or_, map(_is_subnormal, shuffles.split(x, r.target.lanes)))
    with r.when(flags.any(), rare=True):
        result.value = _rounded_by_hand(x)
    return result.value


def to_bf16_without_branch(x: Value, may_flush: bool) -> Value:
    r = x.routine
    is_native = may_flush and r.target.has("avx512bf16") and x.lanes >= r.target.lanes
    return _rounded_natively(x) if is_native else _rounded_by_hand(x)


def rounded_to_bf16(x: Value) -> Value:
    """The nearest BF16, as an F32."""
    return (_with_carry(x) & 0xFFFF0000).bitcast(Type.F32)


def leading_bits(x: Value) -> Value:
    """The same in two instructions, unless `x` is so large that this gives an infinity or NaN.

    It is Veltkamp's splitting: the inner product rounds away the low 16 bits of `x`, to even.
    """
    return x.intrinsic("fma", 2.0**16, -(x * (2.0**16 - 1)))


def _was_integer(x: Value) -> bool:
    """Then it is neither NaN nor subnormal."""
    return x.op == "convert" and not x.args[0].dtype.is_float


def _is_subnormal(x: Value) -> Value:
    name, kind = f"llvm.x86.avx512.fpclass.ps.{32 * x.lanes}", x.routine.const(0x20, Type.I32)
    return x.routine.instruction(name, Type.BOOL, x.lanes, x, kind)


def _rounded_natively(x: Value) -> Value:
    """Names the instruction, since LLVM aborts on an `fptrunc` of which some lanes are constant."""
    r, lanes = x.routine, x.routine.target.lanes
    name = f"llvm.x86.avx512bf16.cvtne2ps2bf16.{32 * lanes}"
    parts = shuffles.split(x, lanes)
    pairs = zip(parts[::2], parts[1::2] or parts)
    rounded = [r.instruction(name, Type.BF16, 2 * lanes, high, low) for low, high in pairs]
    return shuffles.joined([y.bitcast(Type.U16) for y in rounded]).resize(x.lanes)


def _rounded_by_hand(x: Value) -> Value:
    return _upper_halves(_with_carry(x))


def _with_carry(x: Value) -> Value:
    """Bits whose upper half is the nearest BF16."""
    if _was_integer(x) and x.args[0].dtype.size == 1:
        return x.bitcast(Type.U32)
    if _was_integer(x) and x.routine.target.has("fma"):
        return leading_bits(x).bitcast(Type.U32)
    bits = x.bitcast(Type.U32)
    return select(x.ne(x), 0xFFFFFFFF, bits + 0x7FFF + (bits >> 16 & 1))


def _converts_f16(x: Value) -> bool:
    return x.routine.target.has("f16c") or not x.routine.target.is_x86


def _from_f16(x: Value) -> Value:
    if _converts_f16(x):
        return x.bitcast(Type.F16).to(Type.F32)
    bits = x.to(Type.U32)
    shifted = (bits & 0x7FFF) << 13
    scaled = (shifted.bitcast(Type.F32) * 2.0**112).bitcast(Type.U32)
    magnitude = select(shifted >= 0x7C00 << 13, shifted | 0x7F800000, scaled)
    return (magnitude | (bits & 0x8000) << 16).bitcast(Type.F32)


def _to_f16(x: Value) -> Value:
    if _converts_f16(x):
        return x.to(Type.F16).bitcast(Type.U16)
    size = x.intrinsic("fabs")
    bits = size.bitcast(Type.U32)
    normal = (bits - (112 << 23) + 0xFFF + (bits >> 13 & 1)) >> 13
    # Beside 0.5, the last place of an F32 is that of an F16 subnormal, so the addition rounds.
    subnormal = (size + 0.5).bitcast(Type.U32) - 0x3F000000
    magnitude = select(size < 2.0**-14, subnormal, normal.min(0x7C00))
    sign = x.bitcast(Type.U32) >> 16 & 0x8000
    return (select(x.ne(x), 0x7E00, magnitude) | sign).to(Type.U16)


def _to_long(x: Value) -> Value:
    """AVX2 converts to I64 a lane at a time, but the numbers usually fit I32."""
    result = x.routine.cell(or_lowest(x).to(Type.I64))
    with x.routine.when(any_too_large(x), rare=True):
        result.value = _to_integer(x, Type.I64)
    return result.value


def _to_integer(x: Value, target: Type) -> Value:
    low, high = target.limits
    ceiling = x.dtype.fit(high)
    exact = ceiling == high
    if not exact:
        ceiling = float(np.nextafter(x.dtype.numpy.type(ceiling), x.dtype.numpy.type(0)))
    rounds = (x.op, x.attr) == ("intrinsic", "rint") and target.size <= 4 and target is not Type.U32
    if rounds and x.dtype is Type.F32:
        (x,) = x.args
    if _packs_bytes(x, target):
        return _packed(or_lowest(select(x.ne(x), 0, x.min(ceiling)), rounds), target)
    if target is Type.I32 and converts_to_lowest(x):
        return select(x.ne(x), 0, or_lowest(x, rounds) ^ -(x > ceiling).to(target))
    inside = select(x.ne(x), 0, x).max(low).min(ceiling)
    if rounds and x.dtype is Type.F32:
        result = x.routine.instruction("llvm.lrint", Type.I32, x.lanes, inside)
    else:
        result = inside.to(Type.I32 if target.size < 4 else target)
    if target.size < 4 and x.lanes > 1:
        # This needless clamp lets LLVM narrow with the saturating packs, which cost less.
        result = result.max(low).min(high)
    result = result.to(target)
    return result if exact else select(x > ceiling, high, result)

"""The 8- and 4-bit floats, as conversions between F32 and their U8 codes."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from pypto.ir.types import Type
from pypto.language.dtypes import DataType
from pypto.language.enums import CastMode
from pypto.language.ops.rounding import whole
from pypto.language.ops.value import Value

# The layout of F32.
MANTISSA, BIAS, INFINITY = 23, 127, 0x7F800000
# The layout of F16: the widths of its fields, and the exponent of its smallest normal number.
_HALF_EXPONENT, _HALF_MANTISSA, _HALF_LOWEST = 5, 10, -14


def magnitude_bits(x: Value) -> Value:
    """These are ordered like the magnitudes, with NaN above infinity."""
    return x.bitcast(Type.I32) & 0x7FFFFFFF


def _sign_of(x: Value, width: int) -> Value:
    return x.bitcast(Type.I32) >> 31 & 1 << width - 1


class Format(Protocol):
    """`decode` takes U8 codes. `encode` gives I32 ones, which share their lanes with F32."""

    @property
    def largest(self) -> float: ...

    def decode(self, code: Value) -> Value: ...

    def encode(self, x: Value, mode: CastMode) -> Value: ...


@dataclass(frozen=True)
class Minifloat:
    """A sign, an exponent and a mantissa, with subnormals below `2 ** lowest`."""

    width: int
    mantissa: int
    lowest: int
    largest: float
    overflow: int  # the code for anything beyond `largest`
    ends_in_nan: bool = False  # whether that code, the last, is NaN though there is no infinity

    def decode(self, code: Value) -> Value:
        """The fields move into those of an F16, whose subnormals the hardware converts for us."""
        exponent, shift = self.width - 1 - self.mantissa, _HALF_MANTISSA - self.mantissa
        signed = (code << 8 - self.width).bitcast(Type.I8).to(Type.I16)
        bits = signed << 8 - _HALF_EXPONENT + exponent
        # The bits of the exponent that this format lacks now hold copies of the sign.
        spare = (1 << 15) - (1 << _HALF_MANTISSA + exponent)
        if self.ends_in_nan:
            # Only the last code carries into the one spare bit, which then makes the F16 a NaN.
            bits ^= bits + (1 << shift) & spare
        elif spare:
            bits &= ~spare
        return bits.bitcast(Type.F16).widened() * 2.0 ** (self.lowest - _HALF_LOWEST)

    def encode(self, x: Value, mode: CastMode) -> Value:
        # Anything larger overflows as this does, and the bound keeps the arithmetic finite.
        size = magnitude_bits(x).min(BIAS + math.frexp(self.largest)[1] << MANTISSA)
        power = (size & INFINITY).max(BIAS + self.lowest << MANTISSA)
        dropped = MANTISSA - self.mantissa
        if mode == CastMode.CAST_RINT:
            # Beside this number, the last place of an F32 is one step, so the addition rounds.
            large = power + (dropped << MANTISSA)
            steps = (size.bitcast(Type.F32) + large.bitcast(Type.F32)).bitcast(Type.I32) - large
        else:
            per_step = 2 * BIAS + self.mantissa - (power >> MANTISSA) << MANTISSA
            rounded = abs(whole(x * per_step.bitcast(Type.F32), mode))
            steps = rounded.min(2 << self.mantissa).to(Type.I32)
        first = (power >> dropped) - (BIAS + self.lowest << self.mantissa)
        digits = (first + steps).min(self.overflow)
        return x.eq(x).select(digits, (1 << self.width - 1) - 1) | _sign_of(x, self.width)


class PowerOfTwo:
    """An exponent alone. There is neither a sign nor a zero."""

    largest = 2.0**BIAS

    def decode(self, code: Value) -> Value:
        power = (code.to(Type.I32) << MANTISSA).max(1 << MANTISSA - 1).bitcast(Type.F32)
        return code.eq(255).select(math.nan, power)

    def encode(self, x: Value, mode: CastMode) -> Value:
        half = 1 << MANTISSA - 1
        carries = {CastMode.CAST_FLOOR: 0, CastMode.CAST_TRUNC: 0, CastMode.CAST_CEIL: 2 * half - 1}
        bits = magnitude_bits(x).min(INFINITY)
        return (bits > half).select(bits + carries.get(mode, half) >> MANTISSA, 0)


class _Band(NamedTuple):
    """The codes from `prefix` on, for exponents of magnitude `first` and more."""

    prefix: int
    first: int
    mantissa: int
    negative: int  # the bit that is set for a negative exponent


class HiFloat8:
    """A tapered format: the further the exponent is from 0, the shorter the mantissa."""

    largest = 32768.0
    _BANDS = (
        _Band(0x08, 0, 3, 0x08),
        _Band(0x10, 1, 3, 0x08),
        _Band(0x20, 2, 3, 0x10),
        _Band(0x40, 4, 2, 0x10),
        _Band(0x60, 8, 1, 0x10),
    )
    # Codes below the first band stand for `2 ** (code + _DENORMAL)`.
    _DENORMAL, _INFINITY, _NAN = -23, 0x6F, 0x80

    def decode(self, code: Value) -> Value:
        code = code.to(Type.I32)
        digits = code & 0x7F
        bits = digits.eq(0).select(0, digits + (BIAS + self._DENORMAL) << MANTISSA)
        for prefix, first, mantissa, negative in self._BANDS:
            rest = digits - prefix
            size = ((rest & negative - 1) >> mantissa) + first
            exponent = (rest < negative).select(size, -size) + BIAS
            fraction = (rest & (1 << mantissa) - 1) << MANTISSA - mantissa
            bits = (rest >= 0).select(exponent << MANTISSA | fraction, bits)
        magnitude = digits.eq(self._INFINITY).select(INFINITY, bits)
        number = (magnitude | code >> 7 << 31).bitcast(Type.F32)
        return code.eq(self._NAN).select(math.nan, number)

    def encode(self, x: Value, mode: CastMode) -> Value:
        """Ties always go away from zero."""
        # Infinity has the code that would follow the largest value.
        exact = magnitude_bits(abs(x).min(1.5 * self.largest)).min(INFINITY)
        size = abs((exact >> MANTISSA) - BIAS)
        bits = exact + (1 << MANTISSA - 1) & -1 << MANTISSA
        for band in reversed(self._BANDS):
            step, last = 1 << MANTISSA - band.mantissa, max(2 * band.first - 1, 0)
            bits = (size <= last).select(exact + step // 2 & -step, bits)
        exponent = (bits >> MANTISSA) - BIAS
        size, fraction = abs(exponent), bits & (1 << MANTISSA) - 1
        digits = denormal = (exponent - self._DENORMAL).max(1)
        for prefix, first, mantissa, negative in self._BANDS:
            rest = size - first << mantissa | fraction >> MANTISSA - mantissa
            rest = (exponent < 0).select(rest + negative, rest)
            digits = (size >= first).select(rest + prefix, digits)
        code = (size < 16).select(digits, denormal) | _sign_of(x, 8)
        return x.eq(x).select((abs(x) < 2.0**self._DENORMAL).select(0, code), self._NAN)


_E4M3 = Minifloat(8, 3, -6, 448.0, 0x7F, ends_in_nan=True)
_E2M1 = Minifloat(4, 1, 0, 6.0, 7)
_E1M2 = Minifloat(4, 2, 0, 1.75, 7)

FORMATS: dict[DataType, Format] = {
    DataType.DT_FP8: _E4M3,
    DataType.DT_FP8E4M3: _E4M3,
    DataType.DT_FP8E5M2: Minifloat(8, 2, -14, 57344.0, 0x7C),
    DataType.DT_FP8E8M0: PowerOfTwo(),
    DataType.DT_HF8: HiFloat8(),
    DataType.DT_FP4_E2M1: _E2M1,
    DataType.DT_FP4_E2M1X2: _E2M1,
    DataType.DT_FP4_E1M2: _E1M2,
    DataType.DT_FP4_E1M2X2: _E1M2,
}

"""Circular functions and their inverses."""

import math

from pypto.backends.cpu.loop import Value, fma, select
from pypto.backends.cpu.maths.doubles.pairs import exact_sum, halves
from pypto.backends.cpu.maths.floats import bits, fabs, polynomial, rounder
from pypto.backends.cpu.maths.rounding import rint
from pypto.backends.cpu.maths.trigonometric import angle
from pypto.ir.types import Type

_ROUNDER = rounder(Type.F64)
_HALF_PI = math.pi / 2, 6.123233995736766e-17
# The same in parts. All but the last have 33 bits, so their products with n are exact
_PARTS = 1.5707963267341256, 6.077100506303966e-11, 2.0222662487111665e-21, 8.4784276603689e-32
_LARGEST_ANGLE = 2.0**20  # up to here.

# 2 / pi, in digits of 24 bits
_TWO_OVER_PI = (
    "a2f983 6e4e44 1529fc 2757d1 f534dd c0db62 95993c 439041 fe5163 abdebb c561b7 246e3a 424dd2 "
    "e00649 2eea09 d1921c fe1deb 1cb129 a73ee8 8235f5 2ebb44 84e99c 7026b4 5f7e41 3991d6 398353 "
    "39f49c 845f8b bdf928 3b1ff8 97ffde 05980f ef2f11 8b5a0a 6d1f6d 367ecf 27cb09 b74f46 3f669e "
    "5fea2d 7527ba c7ebe5 f17b3d 0739f7 8a5292 ea6bfb 5fb11f 8d5d08 560330"
)
_DIGITS_TAKEN = 9  # They suffice for the F64 that is nearest to a multiple of a quarter turn.

_SINE = [(-1) ** (k // 2) / math.factorial(k) for k in range(17, 1, -2)]
_COSINE = [(-1) ** (k // 2) / math.factorial(k) for k in range(16, -1, -2)]
_ARCTANGENT = [(-1) ** (k // 2) / k for k in range(41, 1, -2)]


def _quarter_turns(x: Value) -> tuple[Value, Value]:
    """n, of which only the lowest two bits count, and `x - n * pi / 2`."""
    r, is_large = x.routine, fabs(x) > _LARGEST_ANGLE
    rounded = fma(x, 2 / math.pi, _ROUNDER)
    n = rounded - _ROUNDER
    rest = exact_sum(fma(n, -_PARTS[0], x), n * -_PARTS[1]).plus(n * -_PARTS[2])
    turns, left = r.cell(bits(rounded)), r.cell(rest.high + fma(n, -_PARTS[3], rest.low))
    with r.when(is_large.any(), rare=True):
        for cell, value in zip((turns, left), _large_quarter_turns(x)):
            cell.value = select(is_large, value, cell.value)
    return turns.value, left.value


def _large_quarter_turns(x: Value) -> tuple[Value, Value]:
    """Payne and Hanek's reduction, which skips the digits of `2 / pi` that give whole turns."""
    r, digits = x.routine, _TWO_OVER_PI.split()
    table = r.stack(4 * len(digits))
    for place, text in enumerate(digits):
        r.store(r.const(int(text, 16), Type.I32), table, 4 * place)
    last_place = ((bits(x) >> 52) & 0x7FF) - 1075
    first = (last_place - 2).max(0) * 2731 >> 16  # It divides by 24.
    parts = [r.cell(part) for part in halves(x * (999 - 24 * first << 52).bitcast(Type.F64))]
    coarse, middle, fine = (r.cell(x.like(0)) for _ in range(3))
    with r.loop(0, _DIGITS_TAKEN) as k:
        digit = r.load(Type.I32, x.lanes, table, 4 * (first + k)).to(Type.F64)
        for part in parts:
            term = part.value * digit
            term -= 4 * rint(term * 0.25)
            # Multiples of 2^-44 add up exactly, and so do small multiples of 2^-88.
            for total, unit in (coarse, 2.0**-44), (middle, 2.0**-88):
                multiple = term + _ROUNDER * unit - _ROUNDER * unit
                total.value, term = total.value + multiple, term - multiple
            fine.value, part.value = fine.value + term, part.value * 2.0**-24
    rounded = coarse.value + _ROUNDER
    rest = exact_sum(coarse.value - (rounded - _ROUNDER), middle.value).plus(fine.value)
    return bits(rounded), rest.times(*_HALF_PI).rounded()


def _sine(turns: Value, r: Value) -> Value:
    """`sin(turns * pi / 2 + r)`."""
    square = r * r
    sine = fma(r * square, polynomial(square, *_SINE), r)
    size = select((turns & 1).eq(0), sine, polynomial(square, *_COSINE))
    return (bits(size) ^ (turns & 2) << 62).bitcast(Type.F64)


def sin(x: Value) -> Value:
    return select(x.eq(0), x, _sine(*_quarter_turns(x)))


def cos(x: Value) -> Value:
    turns, r = _quarter_turns(x)
    return _sine(turns + 1, r)


def tan(x: Value) -> Value:
    turns, r = _quarter_turns(x)
    return select(x.eq(0), x, _sine(turns, r) / _sine(turns + 1, r))


def _arctangent(slope: Value) -> Value:
    """Up to a slope of 1. The upper half of that octant is measured from its diagonal."""
    upper = slope > math.tan(math.pi / 8)
    t = select(upper, (slope - 1) / (slope + 1), slope)
    result = fma(t * t * t, polynomial(t * t, *_ARCTANGENT), t)
    return select(upper, result + _HALF_PI[1] / 2 + _HALF_PI[0] / 2, result)


def atan2(y: Value, x: Value) -> Value:
    return angle(y, x, _arctangent)


def atan(x: Value) -> Value:
    return atan2(x, x.like(1))


def _other_side(x: Value) -> Value:
    return ((1 - x) * (1 + x)).intrinsic("sqrt")


def asin(x: Value) -> Value:
    return atan2(x, _other_side(x))


def acos(x: Value) -> Value:
    return atan2(_other_side(x), x)

"""The primitives of the tile IR, as vector instructions."""

import operator
from collections.abc import Callable

from pypto.backends.cpu import conversions, maths, shuffles
from pypto.backends.cpu.conversions import carrier, convert
from pypto.backends.cpu.loop import Value, fma, select
from pypto.backends.cpu.maths.floats import bits, fabs, rounder
from pypto.backends.cpu.maths.rounding import floor
from pypto.ir.types import Type


def apply(op: str, source: Type, result: Type, *operands: Value) -> Value:
    """`op` on operands whose last has the type `source`. No content of a lane can trap."""
    if op == "select":
        return select(*operands)
    if op == "convert":
        return convert(operands[0], source, result)
    if op == "bitcast":
        return operands[0].bitcast(carrier(result))
    lanes = max(x.lanes for x in operands)
    return (_EXACT.get(op) or maths.FUNCTIONS[source][op])(*(x.splat(lanes) for x in operands))


def _extreme(pick: Callable[[Value, Value], Value]) -> Callable[[Value, Value], Value]:
    def extreme(a: Value, b: Value) -> Value:
        if not a.dtype.is_float:
            return pick(a, b)
        if a.op == "const":
            a, b = b, a
        if a.routine.target.has("avx512f"):  # There the choice is only a mask on the instruction.
            return select(b.eq(b), pick(b, a), b)
        # The instruction keeps a NaN in `a`, and all bits set make one for a NaN in `b`.
        picked = bits(pick(b, a))
        return (picked | -b.ne(b).to(picked.dtype)).bitcast(a.dtype)

    return extreme


def extreme_of_three(op: str, a: Value, b: Value, c: Value) -> Value:
    """Of floats. One comparison finds a NaN in either of `b` and `c`."""
    pick = Value.min if op == "min" else Value.max
    picked = bits(pick(pick(b, c), a))
    return (picked | -b.binary("unordered", c).to(picked.dtype)).bitcast(a.dtype)


def any_outside(x: Value, bound: float) -> Value:
    """Whether the size of any lane reaches a positive `bound`. NaN does."""
    if bound == 2**31 and conversions.converts_to_lowest(x):
        return conversions.any_too_large(x)
    # Magnitudes are ordered like their bits. Only that of the lowest integer needs the top one.
    whole = Type[f"{'I' if x.dtype.is_float else 'U'}{8 * x.dtype.size}"]
    highest = _abs(x).bitcast(whole).fold(Value.max, shuffles.native(x))
    return (highest >= x.routine.const(bound, x.dtype).bitcast(whole)).any()


def _abs(x: Value) -> Value:
    if x.dtype.is_float:
        return fabs(x)
    if x.dtype.kind != "i":
        return x
    is_poison_at_lowest = x.routine.const(False, Type.BOOL)
    return x.routine.instruction("llvm.abs", x.dtype, x.lanes, x, is_poison_at_lowest)


def _floor_divide(a: Value, b: Value) -> Value:
    if a.dtype.size < 8:
        # There is no vector integer division, but such quotients floor exactly as floats.
        wide = Type.F64 if a.dtype.size == 4 else Type.F32
        quotient = floor(a.to(wide) / b.to(wide))
        return select(b.eq(0), 0, bits(quotient + rounder(wide)).to(a.dtype))
    if a.dtype.kind == "u":
        return select(b.eq(0), 0, a / b.max(1))
    quotient = truncating_divide(a, b)
    inexact = (quotient * b).ne(a) & b.ne(0)
    return quotient - (inexact & ((a ^ b) < 0)).to(a.dtype)


def truncating_divide(a: Value, b: Value) -> Value:
    """Signed division that gives 0 for a divisor of 0 and wraps for -1, where hardware traps."""
    if (b.constant or 0) > 0:
        return a / b
    special = b.eq(0) | b.eq(-1)
    return select(special, a * b, a / select(special, 1, b))


def _floor_modulo(a: Value, b: Value) -> Value:
    return select(b.eq(0), 0, a - _floor_divide(a, b) * b)


def _gcd(a: Value, b: Value) -> Value:
    """Euclid's, until every lane is done. Only an unsigned type holds the size of every integer."""
    unsigned = Type[f"U{8 * a.dtype.size}"]
    x, y = (a.routine.cell(_abs(operand).to(unsigned)) for operand in (a, b))
    with a.routine.repeat() as again:
        x.value, y.value = select(y.value.eq(0), x.value, y.value), _floor_modulo(x.value, y.value)
        again(y.value.ne(0).any())
    return x.value.to(a.dtype)


def _fits(count: Value) -> Value:
    return (count >= 0) & (count < 8 * count.dtype.size)


def _shift_left(a: Value, count: Value) -> Value:
    return select(_fits(count), a << (count & 8 * a.dtype.size - 1), 0)


def _shift_right(a: Value, count: Value) -> Value:
    shifted = a >> select(_fits(count), count, 8 * a.dtype.size - 1)
    return shifted if a.dtype.kind == "i" else select(_fits(count), shifted, 0)


_EXACT: dict[str, Callable[..., Value]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "fma": fma,
    "leading": conversions.leading_bits,
    "div": operator.truediv,
    "neg": operator.neg,
    "abs": _abs,
    "min": _extreme(Value.min),
    "max": _extreme(Value.max),
    "sqrt": lambda x: x.intrinsic("sqrt"),
    "floor_div": _floor_divide,
    "floor_mod": _floor_modulo,
    "gcd": _gcd,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "shl": _shift_left,
    "shr": _shift_right,
    "eq": Value.eq,
    "ne": Value.ne,
    "lt": operator.lt,
    "le": operator.le,
    "inside": lambda a, b: (-b < a) & (a < b),
}

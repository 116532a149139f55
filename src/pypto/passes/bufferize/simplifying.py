"""Exact identities between values, applied as they are built."""

from pypto.analysis.ranges import EXACT_UP_TO
from pypto.ir import nests
from pypto.ir.types import Type

_ROUNDINGS = ("rint", "floor", "ceil", "trunc")


def apply(dtype: Type, op: str, operands: tuple[nests.Value, ...]) -> nests.Value:
    first, last = operands[0], operands[-1]
    if op == "convert":
        return _convert(first, dtype)
    if op == "mul" and isinstance(last, nests.Const) and abs(last.number) == 1:
        return first if last.number == 1 else nests.Apply(dtype, "neg", (first,))
    if op in _ROUNDINGS and _is_whole(first):
        return first
    if op == "select" and isinstance(first, nests.Const):
        return operands[1] if first.number else last
    if op == "and" and dtype is Type.BOOL:
        for known, other in (first, last), (last, first):
            if isinstance(known, nests.Const):
                return other if known.number else known
    if dtype is Type.BOOL and first.dtype is Type.I64:
        # A comparison of 32-bit integers takes half as many vectors.
        narrow = tuple(x for x in map(_as_i32, operands) if x)
        operands = narrow if len(narrow) == len(operands) == 2 else operands
    return nests.Apply(dtype, op, operands)


def _as_i32(x: nests.Value) -> nests.Value | None:
    """The same number as an I32, if it is known to fit."""
    low, high = Type.I32.limits
    if isinstance(x, nests.Const) and low <= x.number <= high:
        return nests.Const(Type.I32, x.number)
    if isinstance(x, nests.Index) and low <= x.expr.lo and x.expr.hi <= high:
        return nests.Index(Type.I32, x.expr)
    source = operand_of(x, "convert")
    return _convert(source, Type.I32) if source and _holds(Type.I32, source.dtype) else None


def operand_of(value: nests.Value, op: str) -> nests.Value | None:
    """`x`, if `value` is `op(x)`."""
    return value.operands[0] if isinstance(value, nests.Apply) and value.op == op else None


def _convert(x: nests.Value, target: Type) -> nests.Value:
    if x.dtype is target:
        return x
    source = operand_of(x, "convert")
    if source and source.dtype is target and _holds(x.dtype, target):
        return source
    if (
        source
        and x.dtype.is_integer
        and not source.dtype.is_float
        and _holds(x.dtype, source.dtype)
    ):
        return _convert(source, target)
    if x.dtype is Type.BF16 and target is Type.F32 and (word := _upper_half_of(x)):
        kept = nests.Apply(Type.U32, "and", (word, nests.Const(Type.U32, 0xFFFF0000)))
        return nests.Apply(target, "bitcast", (kept,))
    if source and source.dtype.is_half and not target.is_half and x.dtype is Type.F32:
        # A small integer passes through a 16-bit float unchanged.
        number = operand_of(source, "convert")
        if (
            number
            and (whole := operand_of(number, "convert"))
            and _holds(source.dtype, whole.dtype)
        ):
            return _convert(number, target)
    if x.dtype.is_float and target.is_integer:
        x = _saturated(x, target)
    return nests.Apply(target, "convert", (x,))


def _upper_half_of(x: nests.Value) -> nests.Value | None:
    """`word`, if `x` has the bits of `word >> 16` for a U32."""
    bits = operand_of(x, "bitcast")
    match bits and operand_of(bits, "convert"):
        case nests.Apply(Type.U32, "shr", (word, nests.Const(number=16))):
            return word
    return None


def _holds(wide: Type, narrow: Type) -> bool:
    """Whether every value of `narrow` survives a conversion to `wide`."""
    if narrow is Type.BOOL:
        return True
    if not narrow.is_integer:
        return narrow.is_float and wide.is_float and wide.size > narrow.size
    low, high = (-EXACT_UP_TO[wide], EXACT_UP_TO[wide]) if wide.is_float else wide.limits
    return low <= narrow.limits[0] and narrow.limits[1] <= high


def _is_whole(x: nests.Value) -> bool:
    """Infinities and NaN count as whole."""
    if x.dtype.is_integer or (isinstance(x, nests.Apply) and x.op in _ROUNDINGS):
        return True
    source = operand_of(x, "convert")
    return source is not None and _is_whole(source)


def _saturated(x: nests.Value, target: Type) -> nests.Value:
    """A simpler float that truncates and saturates to the same `target`.

    Ascend has no direct cast from F32 to I8, so programs go by way of I32 and F16. A conversion
    keeps order, so where it also keeps every whole number of the target, it changes no result.
    """
    simplest = x
    while _holds(x.dtype, target) and (source := operand_of(x, "convert")):
        if x.dtype.is_integer:
            # A float saturates on its way to an integer, but another integer would wrap.
            harmless = source.dtype.is_float
        else:
            harmless = _is_whole(source) or _holds(x.dtype, source.dtype)
        if not harmless:
            break
        x = source
        simplest = x if x.dtype.is_float and not x.dtype.is_half else simplest
    return operand_of(simplest, "trunc") or simplest

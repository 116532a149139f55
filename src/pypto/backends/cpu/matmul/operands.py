"""Questions about the expression of an operand, and its specialisation to values of its digits."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence

from pypto.analysis import effects
from pypto.backends.cpu.matmul.dots import UNIT
from pypto.backends.cpu.matmul.nodes import STRIP
from pypto.backends.cpu.schedule import MAX_STRIDE
from pypto.ir import nests, rewriting
from pypto.ir.expr import MAX_EXTENT, Expr, Sym, expr
from pypto.ir.types import Type
from pypto.passes.bufferize import elements, simplifying
from pypto.passes.bufferize.fields import MAX_CODES


def specialiser(values: Mapping[Sym, Expr]) -> rewriting.Rewriter:
    """Replaces indices, and folds the choices that this decides."""

    def change(value: nests.Value) -> nests.Value:
        value = rewriting.substituted(value, values)
        match value:
            case nests.Index() if value.expr.value is not None:
                return nests.Const(value.dtype, value.expr.value)
            case nests.Within(limit=(place, size)) if not (place.terms or size.terms):
                return nests.Const(Type.BOOL, 0 <= place.const < size.const)
            case nests.Apply():
                return simplifying.apply(value.dtype, value.op, value.operands)
        return value

    return rewriting.Rewriter(change)


def unrollings(digits: Sequence[nests.Axis]) -> Iterator[dict[Sym, Expr]]:
    """All values of some digits, in row-major order."""
    for numbers in itertools.product(*(range(axis.capacity) for axis in digits)):
        yield {axis.index: expr(number) for axis, number in zip(digits, numbers)}


def converted(value: nests.Value, dtype: Type) -> nests.Value:
    """An operand in another type. A matmul may flush subnormal BF16, so it rounds quickly."""
    match value:
        case nests.Apply(op="select", operands=(nests.Within() as test, *choices)):
            return nests.Apply(dtype, "select", (test, *(converted(x, dtype) for x in choices)))
    value = simplifying.apply(dtype, "convert", (value,))
    wide = simplifying.operand_of(value, "convert")
    return nests.Apply(dtype, "flush", (wide,)) if wide and dtype is Type.BF16 else value


def biased(value: nests.Value, bias: int) -> nests.Value:
    """Bytes plus a dot's bias, which wraps round. A table of codes absorbs the sum."""
    number = nests.Const(Type.I8, Type.I8.fit(bias))
    return nests.Apply(Type.I8, "add", (value, number)) if bias else value


def hastened(value: nests.Value) -> nests.Value:
    """A quicker form of an F32 that was just rounded to BF16.

    It is right wherever it is finite, except that a subnormal keeps more bits than it should.
    """
    half = simplifying.operand_of(value, "convert")
    wide = half and half.dtype is Type.BF16 and simplifying.operand_of(half, "convert")
    return nests.Apply(Type.F32, "leading", (wide,)) if wide else value


def guarded(value: nests.Value, limit: nests.Limit) -> nests.Value:
    """`value` where the limit holds. Elsewhere it is zero, and reads no memory."""

    def guard(part: nests.Value) -> nests.Value:
        if isinstance(part, nests.Access):
            return dataclasses.replace(part, limits=(*part.limits, limit))
        return part

    safe: nests.Value = rewriting.Rewriter(guard)(value)
    return safe if isinstance(safe, nests.Access) else elements.limited(safe, [limit])


def moves_with(value: nests.Value, axis: nests.Axis) -> bool:
    return axis.index in effects.value_syms([value])


def main_access(value: nests.Value, axes: Sequence[nests.Axis]) -> nests.Access | None:
    """The read that goes through most memory: the weights, as opposed to their scales."""
    reads = (x for x in nests.values([value]) if isinstance(x, nests.Access))
    return max(reads, key=lambda access: _bytes(access, axes), default=None)


def bytes_read(value: nests.Value, axes: Sequence[nests.Axis]) -> int:
    main = main_access(value, axes)
    return max(_bytes(main, axes), 1) if main else 1


def _bytes(access: nests.Access, axes: Sequence[nests.Axis]) -> int:
    """Roughly how much memory an access touches over a box. Windows and tables repeat theirs."""
    size, points = access.dtype.size, nests.capacity(x for x in axes if moves_with(access, x))
    moving = [axis for axis in axes if axis.index in access.offset.syms]
    span = size + sum(distance(access, axis) * (axis.capacity - 1) for axis in moving)
    reach = min(span, nests.capacity(moving) * size)
    return min(reach * math.prod(lookup.size.hi for lookup in access.lookups), points * size)


def selectors(value: nests.Value, digits: nests.Axes, main: nests.Access | None) -> nests.Axes:
    """The small digits that choose within what `main` has read, such as a nibble of a byte."""
    found: list[nests.Axis] = []
    for axis in reversed(digits):
        is_small = axis.hi.value == axis.capacity and nests.capacity([axis, *found]) <= MAX_CODES
        if is_small and moves_with(value, axis) and main and not moves_with(main, axis):
            found.insert(0, axis)
    return tuple(found) if len(found) < len(digits) else ()


def distance(access: nests.Access | None, axis: nests.Axis) -> int:
    """Roughly the bytes from one index to the next. It is huge if they are not evenly spaced."""
    stride = access.stride(axis).value if access and axis.capacity > 1 else None
    return abs(stride) if stride else MAX_EXTENT


def lies_along_n(access: nests.Access | None, k: nests.Axis, n: nests.Axis) -> bool:
    """Whether vectors should run along the last digit of N, rather than that of K."""
    if distance(access, n) <= distance(access, k):
        return True
    # A strided window has neighbours along K, but too few of them to fill a vector.
    is_close = access is not None and distance(access, n) <= MAX_STRIDE * access.dtype.size
    return is_close and k.capacity < n.capacity


def lies_in_strips(access: nests.Access, k: nests.Axes, n: nests.Axes) -> bool:
    """Whether each cache line has a word of K for a strip of columns, as `prepack` arranges it."""
    if access.limits or access.lookups or len(n) < 2 or access.dtype.size > UNIT:
        return False
    inner = k[-1].capacity if access.dtype.size < UNIT else 1
    has_words = inner == 1 or (len(k) > 1 and distance(access, k[-1]) == access.dtype.size)
    is_strip = n[-1].hi.value == STRIP and distance(access, n[-1]) == UNIT
    return is_strip and has_words and inner * access.dtype.size == UNIT


def flat_stride(access: nests.Access, digits: nests.Axes) -> Expr | None:
    """The bytes from one position to the next, if the digits walk evenly through memory."""
    moving = [axis for axis in digits if axis.capacity > 1] or [digits[-1]]
    step = access.stride(moving[-1])
    pairs = itertools.pairwise(moving)
    return (
        step if all(access.stride(a) is access.stride(b) * b.capacity for a, b in pairs) else None
    )

"""Operations that move elements without changing them."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING

from pypto.ir import scalar
from pypto.ir.expr import ZERO, Expr, Int
from pypto.ir.tile import UNBOUNDED
from pypto.ir.types import Type
from pypto.language import trace
from pypto.language.dtypes import DataType
from pypto.language.ops import operands as check
from pypto.language.ops.conversion import constant
from pypto.language.ops.operands import INTEGERS, PLAIN, Scalar
from pypto.language.ops.registry import operation
from pypto.language.ops.value import (
    Value,
    alternate,
    filled,
    iota,
    join,
    primitive,
    replaced,
    splat,
    strided,
)

if TYPE_CHECKING:
    from pypto.language.symbolic import SymInt
    from pypto.language.tensor import Tensor


@operation
def transpose(input: Tensor, dim0: int, dim1: int) -> Tensor:
    """Swaps two axes."""
    x = check.held("transpose", input)
    first, second = (check.axis("transpose", dim, x.rank) for dim in (dim0, dim1))
    return input if first == second else check.result(x.swap(first, second), input.dtype)


@operation
def permute(input_tensor: Tensor, dims: Sequence[int]) -> Tensor:
    """Reorders the axes: axis `k` of the result is axis `dims[k]` of the input."""
    x = check.held("permute", input_tensor, dynamic=True)
    axes = [check.axis("permute", dim, x.rank) for dim in check.sequence("permute", dims)]
    if sorted(axes) != list(range(x.rank)):
        raise RuntimeError(f"permute: {list(dims)} is no permutation of {x.rank} axes")
    return check.result(x.transpose(axes), input_tensor.dtype)


@operation
def expand_clone(
    input: Tensor, shape: Sequence[SymInt], *, valid_shape: Sequence[SymInt] | None = None
) -> Tensor:
    """Repeats the axes of size 1 to fill `shape`. The result is fully valid unless told."""
    x = check.held("expand_clone", input)
    sizes, valid = check.box("expand_clone", shape, valid_shape)
    if len(sizes) != x.rank or not check.stretches(x.shape, sizes):
        raise RuntimeError(f"expand_clone cannot expand {input.shape} to {list(shape)}")
    for axis, want in enumerate(sizes):
        (x,) = check.narrowed([x], axis - x.rank, valid[axis])
        if x.shape[axis] != 1 and UNBOUNDED in (x.shape[axis], want):
            trace.current().require_equal(
                x.valid[axis], valid[axis], "expand_clone keeps that axis"
            )
            x = x.along(axis, want, valid[axis])
    return check.result(x.broadcast(sizes, valid), input.dtype)


def alike(parts: Sequence[Value]) -> Sequence[Value]:
    """Values of one dtype in one type, which is F32 if any of them is unrounded."""
    return [x.widened() for x in parts] if len({x.type for x in parts}) > 1 else parts


@operation
def concat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Joins tensors along `dim`. Each takes up its static size, and the result is fully valid."""
    parts = [check.held("concat", x) for x in check.sequence("concat", tensors)]
    if not parts:
        raise RuntimeError("concat needs at least one tensor")
    dtype, axis = check.same_dtype("concat", *tensors), check.axis("concat", dim, parts[0].rank)
    for other in (k for k in range(min(x.rank for x in parts)) if k != axis):
        parts = check.matched("concat", *((x, other) for x in parts))
    if len({(x.rank, *replaced(x.shape, axis)) for x in parts}) > 1:
        raise RuntimeError(f"concat cannot join {[x.shape for x in tensors]} along dim {dim}")
    if all(x.shape[axis] != UNBOUNDED for x in parts):
        return check.result(join(alike(parts), axis), dtype)
    lengths, box = [x.sizes[axis] for x in parts], replaced(parts[0].shape, axis, UNBOUNDED)
    valid = replaced(parts[0].sizes, axis, sum(lengths, ZERO))
    return check.result(chained(alike(parts), axis, lengths, box, valid), dtype)


def chained(
    parts: Sequence[Value],
    axis: int,
    lengths: Sequence[Expr],
    box: Sequence[int],
    valid: Sequence[Expr],
) -> Value:
    """The parts end to end, where each one's offset is an expression."""
    starts, rank = itertools.accumulate(lengths), len(box)
    whole, position = parts[0].window(box, valid), iota(rank, axis, box[axis], valid[axis])
    for x, start in zip(parts[1:], starts):
        moved = x.window(box, valid, replaced([ZERO] * rank, axis, -start))
        is_before = position < splat(start, position.type, rank)
        whole = primitive("select", is_before, whole, moved, valid=valid)
    return whole


def _padded(op: str, x: Tensor, amounts: Sequence[int] | None, mode: str, value: Scalar) -> Tensor:
    source, fill = check.held(op, x), check.number(op, value, x.dtype)
    if mode != "constant":
        raise RuntimeError(f"{op} supports only the mode 'constant', but got {mode!r}")
    if x.dtype in INTEGERS and check.is_fraction(fill):
        raise check.value_error(f"{op} cannot fill {x.dtype.name} with the float {fill}")
    shape = list(source.shape)
    valid: list[Int] = list(source.valid if amounts else source.sizes)
    for axis, amount in enumerate(amounts or ()):
        shape[~axis] = min(shape[~axis] + amount, UNBOUNDED)
        valid[~axis] += amount
    if x.dtype in PLAIN and fill == 0 and str(fill) != "-0.0":
        return check.result(source.window(shape, valid), x.dtype)
    padding = constant(fill, x.dtype, source.rank).to(source.type)
    return check.result(filled(source, shape, valid, padding), x.dtype)


@operation
def pad(x: Tensor, padding: Sequence[int], mode: str = "constant", value: Scalar = 0) -> Tensor:
    """Grows the last axes by `padding`, which is `(0, right)` or `(0, right, 0, bottom)`.

    The valid shape grows as much, and all that was not valid becomes `value`.
    """
    widths, rank = check.integers("pad", padding), check.tensor("pad", x).dim
    if len(widths) not in range(2, 2 * rank + 1, 2) or any(widths[::2]) or min(widths) < 0:
        raise RuntimeError(
            f"pad needs (0, right) or (0, right, 0, bottom), but got {widths} for {x.shape}"
        )
    return _padded("pad", x, widths[1::2], mode, value)


@operation
def fillpad(x: Tensor, mode: str = "constant", value: Scalar = 0) -> Tensor:
    """A fully valid copy, in which all that was not valid is `value`."""
    return _padded("fillpad", x, None, mode, value)


def _triangle(op: str, input: Tensor, diagonal: SymInt) -> Tensor:
    x = check.held(op, input, PLAIN)
    if x.rank < 2:
        raise RuntimeError(f"{op} needs at least two axes, but got the shape {input.shape}")
    limit: Expr = scalar.clamp(trace.integer(diagonal), -x.sizes[-2], x.sizes[-1])
    edge = x.iota(x.rank - 2).to(Type.I32) + splat(limit, Type.I32, x.rank)
    column = x.iota(x.rank - 1).to(Type.I32)
    kept = column >= edge if op == "triu" else column <= edge
    return check.result(primitive("select", kept, x, 0, valid=x.valid), input.dtype)


@operation
def triu(input: Tensor, diagonal: SymInt = 0) -> Tensor:
    """Zeroes the elements below `diagonal`, in the last two axes."""
    return _triangle("triu", input, diagonal)


@operation
def tril(input: Tensor, diagonal: SymInt = 0) -> Tensor:
    """Zeroes the elements above `diagonal`, in the last two axes."""
    return _triangle("tril", input, diagonal)


def _every(op: str, x: Value, start: int, step: int, dtype: DataType) -> Tensor:
    if x.shape[-1] % step:
        raise RuntimeError(f"{op} needs a last axis that {step} divides, but got {list(x.shape)}")
    return check.result(strided(x, start, step), dtype)


@operation
def gathermask(self: Tensor, pattern_mode: int) -> Tensor:
    """Every second element of the last axis (modes 1, 2), every fourth (3 to 6), or all (7)."""
    x, mode = check.held("gathermask", self), check.integer("gathermask", pattern_mode)
    if not 1 <= mode <= 7:
        raise RuntimeError(f"gathermask needs a pattern_mode from 1 to 7, but got {mode}")
    if mode == 7:
        return check.result(x, self.dtype)
    start, step = (mode - 1, 2) if mode < 3 else (mode - 3, 4)
    return _every("gathermask", x, start, step, self.dtype)


def _twins(op: str, input: Tensor, other: Tensor) -> Sequence[Value]:
    a, b = check.held(op, input), check.held(op, other)
    check.same_dtype(op, input, other)
    a, b = check.broadcastable(op, [a, b])
    if a.shape != b.shape:
        raise RuntimeError(f"{op} needs equal shapes, but got {input.shape} and {other.shape}")
    return alike([a, b])


@operation
def interleave(input: Tensor, other: Tensor) -> list[Tensor]:
    """Alternates two tensors along the last axis, and returns the two halves of that."""
    a, b = _twins("interleave", input, other)
    last, length = a.rank - 1, a.shape[-1]
    if length % 2:
        raise RuntimeError(f"interleave needs an even last axis, but got {input.shape}")
    both = alternate(a, b)
    halves = (both.along(last, length, a.valid[last], start) for start in (0, length))
    return [check.result(half, input.dtype) for half in halves]


@operation
def deinterleave(input: Tensor, other: Tensor | None = None) -> list[Tensor]:
    """The even and the odd elements along the last axis of `input`, followed by `other`."""
    if other is None:
        x = check.held("deinterleave", input)
        return [_every("deinterleave", x, start, 2, input.dtype) for start in (0, 1)]
    a, b = _twins("deinterleave", input, other)
    both = join([a, b], a.rank - 1)
    halves = (strided(both, start, 2).window(a.shape, a.valid) for start in (0, 1))
    return [check.result(half, input.dtype) for half in halves]

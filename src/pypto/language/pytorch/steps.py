"""Subscripts in which a slice has a step. Their indices are affine, so accesses are strided."""

from __future__ import annotations

from collections.abc import Sequence
from numbers import Integral
from typing import TYPE_CHECKING, Any

from pypto import language
from pypto.error import FeError
from pypto.ir import scalar, unbounded
from pypto.ir.expr import MAX_EXTENT, ONE, Expr, expr
from pypto.ir.tile import UNBOUNDED, Ref
from pypto.ir.types import Type
from pypto.language import bounds, trace
from pypto.language.choices import per_option
from pypto.language.ops import operands as check
from pypto.language.ops.scattering import write_at
from pypto.language.ops.value import Value, iota, replaced, splat
from pypto.language.symbolic import SymbolicScalar, to_expr

if TYPE_CHECKING:
    from pypto.language.tensor import Tensor

_OP = "a slice with a step"


def step_of(item: object) -> int:
    """That of a slice, and 1 for any other item of a subscript."""
    if not isinstance(item, slice) or item.step is None:
        return 1
    step = to_expr(item.step).value
    if step is None or step < 1:
        text = f"the step of a slice must be a positive constant, not {item.step}"
        raise FeError(ValueError(text + "\nhelp: use flip to reverse an axis" * bool(step)))
    return min(step, MAX_EXTENT)


def read(tensor: Tensor, key: Any) -> Tensor:
    items = language.indexing.per_axis(tensor, key)
    dense = tensor[tuple(map(_dense, items, tensor.shape))]
    x = check.held(_OP, dense)
    for axis, item in enumerate(item for item in items if isinstance(item, slice)):
        x = x if (step := step_of(item)) == 1 else _every(x, axis, step)
    return check.result(x, tensor.dtype)


def _dense(item: Any, size: Any) -> Any:
    """The item without its step. Constant bounds follow Python's rules."""
    if step_of(item) == 1:
        return item
    if not all(x is None or isinstance(x, Integral) for x in (item.start, item.stop)):
        return slice(item.start, item.stop)
    start, length = language.indexing.python_range(item, trace.integer(size))
    return slice(SymbolicScalar._of(start), SymbolicScalar._of(start + length))


def _every(x: Value, axis: int, step: int) -> Value:
    valid = replaced(x.valid, axis, scalar.ceil_divide(x.valid[axis], step))
    if x.shape[axis] == UNBOUNDED:
        places = [iota(x.rank, k, *extent) for k, extent in enumerate(zip(x.shape, valid))]
        return x.gather(replaced(places, axis, places[axis] * step), valid)
    runs = x.split(axis, min(step, max(x.shape[axis], 1)))
    return runs.along(axis + 1, 1, 1).squeeze(axis + 1)


@per_option("tensor")
def write(tensor: Tensor, key: Any, value: Any) -> None:
    """The value must have the shape that a read would give, or broadcast to it."""
    items = language.indexing.per_axis(tensor, key)
    steps = [*map(step_of, items)]
    firsts, lengths = language.indexing.box(tensor, [*map(_dense, items, tensor.shape)])
    starts = [scalar.tame(trace.integer(first)) for first in firsts]
    counts = [scalar.ceil_divide(trace.integer(n), step) for n, step in zip(lengths, steps)]
    check.same_dtype(_OP, tensor, check.tensor(_OP, value))
    sliced = [axis for axis, item in enumerate(items) if isinstance(item, slice)]
    x = _fitted(value, [counts[axis] for axis in sliced])
    axes = iter(zip(x.shape, x.valid))
    x = x.reshape(*zip(*(next(axes) if axis in sliced else (1, 1) for axis in range(len(items)))))
    ref = tensor._storage()
    (_store if _has_whole_runs(ref, starts, steps) else _scatter)(ref, starts, steps, x)
    bounds.check_store(_OP, tensor, starts, x.valid)


def _has_whole_runs(ref: Ref, starts: Sequence[Expr], steps: Sequence[int]) -> bool:
    return ref.buffer not in trace.current().packed and all(
        step == 1 or (start.interval[0] >= 0 and scalar.exact_divide(size, step) is not None)
        for size, start, step in zip(ref.shape, starts, steps)
    )


def _store(ref: Ref, starts: Sequence[Expr], steps: Sequence[int], x: Value) -> None:
    """To one element of each run of `step`. Unlike a scatter, a store is tiled and interleaved."""
    sizes, origin, shape, valid = list(ref.shape), list(starts), list(x.shape), list(x.valid)
    for axis, step in reversed(list(enumerate(steps))):
        if step > 1:
            start = origin[axis]
            sizes[axis : axis + 1] = scalar.divide(sizes[axis], step), expr(step)
            origin[axis : axis + 1] = scalar.divide(start, step), scalar.remainder(start, step)
            shape.insert(axis + 1, 1)
            valid.insert(axis + 1, ONE)
    trace.builder().store(Ref(ref.buffer, tuple(sizes)), origin, x.reshape(shape, valid).tile)


def _scatter(ref: Ref, starts: Sequence[Expr], steps: Sequence[int], x: Value) -> None:
    counters = (iota(x.rank, k, *extent) for k, extent in enumerate(zip(x.shape, x.valid)))
    places = [
        counter.to(Type.I64) * step + splat(start, Type.I64, x.rank)
        for counter, start, step in zip(counters, starts, steps)
    ]
    write_at(ref, places, x, x.valid)


def _fitted(value: Tensor, sizes: Sequence[Expr]) -> Value:
    x, box = check.read(_OP, value), unbounded.capacity(sizes)
    if not check.stretches(x.shape, box):
        raise FeError(
            ValueError(f"a slice of shape {list(sizes)} cannot take one of {value.shape}")
        )
    x = x.ranked(len(box))
    valid = list(sizes)
    for axis, size in enumerate(sizes):
        (x,) = check.narrowed([x], axis - x.rank, size)
        if x.shape[axis] == box[axis] != UNBOUNDED:
            valid[axis] = x.valid[axis]
        elif x.shape[axis] != 1:
            trace.current().require_equal(size, x.valid[axis], "the value must fill the slice")
            x = x.along(axis, box[axis], size)
    return x.broadcast(box, valid)

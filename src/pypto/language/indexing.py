"""Subscripts of a tensor."""

from __future__ import annotations

from collections.abc import Sequence
from numbers import Integral
from typing import Any

from pypto.error import FeError
from pypto.ir import scalar
from pypto.ir.expr import ONE, ZERO, Expr
from pypto.language import bounds, dtypes, ops, pitfalls, trace, views
from pypto.language.cells import Alias
from pypto.language.choices import per_option
from pypto.language.observing import observed
from pypto.language.ops import operands as check
from pypto.language.symbolic import SymbolicScalar, SymInt, to_expr
from pypto.language.symbolic_terms import Written
from pypto.language.tensor import Tensor
from pypto.language.trace import Origin


@observed
def read(tensor: Tensor, key: Any) -> Any:
    if is_whole(key):
        return tensor
    if isinstance(key, slice) and isinstance(key.stop, Tensor):
        return ops.gather(tensor, key.start, key.stop)
    items = _without_steps(per_axis(tensor, key))
    starts, shape = box(tensor, items)
    if not any(isinstance(item, slice) for item in items):
        return _element(tensor, [trace.integer(start) for start in starts])
    part = views.view(tensor, shape, starts)
    indexed = [axis for axis, item in enumerate(items) if not isinstance(item, slice)]
    if not indexed:
        return part
    x = check.held("view", part)
    # The result is valid along the other axes even if an index lies past the end of its own.
    claimed = [ONE if axis in indexed else extent for axis, extent in enumerate(x.valid)]
    bounds.check_view(tensor, [trace.integer(start) for start in starts], claimed)
    return check.result(x.squeeze(*indexed), part.dtype, part.format)


@observed
def write(tensor: Tensor, key: Any, value: Any) -> None:
    if is_whole(key):
        views.move(value, tensor)
        return
    if isinstance(key, slice) and isinstance(key.stop, Tensor):
        ops.scatter_(tensor, key.start, key.stop, value)
        return
    items = _without_steps(per_axis(tensor, key))
    slices = sum(isinstance(item, slice) for item in items)
    if not slices:
        _check_integers(tensor, "written")
        tile = trace.builder().splat(
            trace.integer(value), dtypes.storage(tensor.dtype), [1] * tensor.dim
        )
        value = Tensor._of(tile, tensor.dtype, tensor.format)
    elif not isinstance(value, Tensor):
        text = f"only a tensor can be stored in a slice, not {value!r}"
        advice = "\nhelp: use pypto.full or pypto.full_like" * check.is_scalar(value)
        raise FeError(TypeError(text + advice))
    elif slices < len(items):
        if value.dim != slices:
            text = f"a subscript with {slices} slices cannot take a tensor of shape {value.shape}"
            raise FeError(ValueError(text))
        x = check.read("assemble", value)
        axes = iter(zip(x.shape, x.valid))
        shape, valid = zip(*(next(axes) if isinstance(i, slice) else (1, 1) for i in items))
        value = check.result(x.reshape(shape, valid), value.dtype, value.format)
    views.assemble(value, _starts(tensor, items), tensor)
    sizes, given = tensor.shape, value._handle.kind.shape

    def length(axis: int) -> Expr:
        return python_range(items[axis], trace.integer(sizes[axis]))[1]

    filled = [axis for axis, own in enumerate(given) if _is_to_fill(items[axis], own)]
    views.require_filled(value, tensor, filled, length)


def _is_to_fill(item: Any, own: Expr) -> bool:
    """Whether a slice is more than a start, and a value of length `own` cannot be a tile's tail."""
    if not isinstance(item, slice) or (item.start is not None and item.stop is None):
        return False
    has_ends = all(isinstance(x, Integral | SymbolicScalar) for x in (item.start, item.stop))
    is_row = has_ends and to_expr(item.stop) - to_expr(item.start) is ONE
    return bool(own.terms) or (own is ONE and not is_row)


def is_whole(key: Any) -> bool:
    items = key if isinstance(key, tuple) else (key,)
    return all(
        isinstance(item, slice) and item.start is item.stop is item.step is None for item in items
    )


def per_axis(tensor: Tensor, key: Any) -> list[Any]:
    """An index or a slice for each axis."""
    items = list(key) if isinstance(key, tuple) else [key]
    ellipses = [k for k, item in enumerate(items) if item is ...]
    missing = tensor.dim - len(items) + len(ellipses)
    if len(ellipses) > 1:
        raise FeError(IndexError("a subscript can have only one ellipsis"))
    if missing < 0 or tensor.is_empty():
        raise FeError(IndexError(f"too many indices for a tensor of shape {tensor.shape}: {key}"))
    at = ellipses[0] if ellipses else len(items)
    items[at : at + 1] = [slice(None)] * missing
    return items


def box(tensor: Tensor, items: Sequence[Any]) -> tuple[list[SymInt], list[SymInt]]:
    """The start and the length along each axis."""
    starts, shape = _starts(tensor, items), list[SymInt]([1] * len(items))
    for axis, (item, size) in enumerate(zip(items, tensor.shape)):
        if isinstance(item, slice):
            starts[axis], shape[axis] = _span(item, starts[axis], size)
    return starts, shape


def _without_steps(items: list[Any]) -> list[Any]:
    for item in items:
        if isinstance(item, slice) and item.step is not None and to_expr(item.step).value != 1:
            raise FeError(ValueError(f"the step of a slice must be 1, not {item.step}"))
    return items


def _position(index: Any, size: SymInt) -> SymInt:
    if isinstance(index, SymbolicScalar) and not isinstance(index._term, Written):
        return index
    try:
        value = to_expr(index).const
    except TypeError:
        text = f"an index must be an int, a SymbolicScalar or a slice of them, not {index!r}"
        raise FeError(TypeError(text)) from None
    return size + value if value < 0 else value


def _starts(tensor: Tensor, items: Sequence[Any]) -> list[SymInt]:
    firsts = [item.start if isinstance(item, slice) else item for item in items]
    return [
        0 if first is None and item is not None else _position(first, size)
        for item, first, size in zip(items, firsts, tensor.shape)
    ]


def _span(item: slice, start: SymInt, size: SymInt) -> tuple[SymInt, SymInt]:
    """The start and the length of a slice. One of run-time length follows Python's rules."""
    now, stop = trace.current(), size if item.stop is None else _position(item.stop, size)
    length = to_expr(stop) - to_expr(start)
    if length.terms:
        length = now.spelling(length)
    if length.terms:
        length = SymbolicScalar._of(length).simplify()._expr
    extent = now.constant_length(length)
    if extent is None and now.takes_whole_tensors:
        first, count = python_range(item, trace.integer(size))
        return SymbolicScalar._of(first), SymbolicScalar._of(count)
    if extent is None or extent < 0:
        advice = "use pypto.view, with a constant shape and a valid_shape"
        text = f"the length of the slice {start}:{stop} must be a constant, and not negative"
        raise ValueError(f"{text}\nhelp: {advice}")
    if extent > 1 and isinstance(item.start, int) and item.start < 0:
        text = f"the start {item.start} lies before its axis, and is not clamped as in torch"
        advice = "for an axis of length n, start at pypto.max(n - count, 0)"
        pitfalls.require(lambda: scalar.less_equal(0, to_expr(start)), f"{text}\nhelp: {advice}")
    return start, extent


def python_range(item: slice, size: Expr) -> tuple[Expr, Expr]:
    """The start and the length that Python gives a slice of a sequence of this size."""

    def within(index: SymInt | None, default: Expr) -> Expr:
        e = default if index is None else scalar.tame(trace.integer(index))
        return scalar.select(scalar.less(e, 0), scalar.maximum(e + size, 0), e)

    # A start past the end stays as it is, so that the shifts of nested slices add up to constants.
    start, stop = within(item.start, ZERO), scalar.minimum(within(item.stop, size), size)
    return start, scalar.maximum(stop - start, 0)


def _check_integers(tensor: Tensor, done: str) -> None:
    if dtypes.is_coded(tensor.dtype) or not dtypes.storage(tensor.dtype).is_integer:
        text = f"single elements can be {done} only in integer tensors, not in {tensor.dtype.name}"
        raise FeError(TypeError(f"{text}\nhelp: use slices of length 1"))


@per_option("tensor", only_reads=True)
def _element(tensor: Tensor, indices: Sequence[Expr]) -> SymbolicScalar:
    _check_integers(tensor, "read")
    bounds.check_element(tensor, indices)
    now, handle, unit = trace.current(), tensor._handle, [1] * len(indices)
    tile, cell = handle.window(indices, unit, unit), handle.cell
    source = cell.memory.ref() if isinstance(cell, Alias) else cell
    version = sum(slot.storage.version for slot in cell.slots.values())
    origin = Origin((source, *map(now.spelling, indices)), version)
    name = f"{tensor.name or 'tensor'}[{', '.join(map(repr, indices))}]"
    return SymbolicScalar._of(now.defined(now.builder.extract(tile, name[:60]), origin))

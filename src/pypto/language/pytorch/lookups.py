"""Subscripts that hold tensors: of positions, or one mask."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from pypto import language
from pypto.ir import scalar, unbounded
from pypto.ir.expr import Expr
from pypto.language import bounds, ops
from pypto.language.choices import per_option
from pypto.language.dtypes import DT_BOOL, DT_UINT8
from pypto.language.ops import operands as check
from pypto.language.ops.elementwise import apply
from pypto.language.ops.scattering import write_at
from pypto.language.ops.value import Value, iota
from pypto.language.pytorch import pointwise, shapes
from pypto.language.symbolic import SymbolicScalar

if TYPE_CHECKING:
    from pypto.language.tensor import Tensor

_OP = "a subscript"


class _Places(NamedTuple):
    """An index for each axis of a tensor, and the box that those stretch to."""

    indices: list[Value]
    shape: list[int]
    valid: list[Expr]


def read(tensor: Tensor, key: Any) -> Tensor:
    items = _items(tensor, key)
    dense = tensor[tuple(slice(None) if check.is_tensor(x) else x for x in items)]
    axis, given = _positions(dense, [x for x in items if check.is_tensor(x) or type(x) is slice])
    if len(given) == 1 and given[0].dim <= 2:
        return ops.index_select(dense, axis, given[0])
    x = check.held(_OP, dense)
    places = _places(dense, axis, given)
    return check.result(x.gather(places.indices, places.valid), tensor.dtype)


@per_option("tensor")
def write(tensor: Tensor, key: Any, value: Any) -> None:
    """The value is a number, or broadcasts to the shape that a read would give."""
    if check.is_tensor(key) and key.dtype is DT_BOOL and not check.is_tensor(value):
        while key.dim < tensor.dim:
            key = key.unsqueeze(-1)
        tensor.copy_(pointwise.masked_fill(tensor, key, value))
        return
    items = _items(tensor, key)
    if not all(check.is_tensor(x) or language.indexing.is_whole(x) for x in items):
        raise check.type_error("beside tensors, a subscript that is assigned to takes only `:`")
    indices, shape, valid = _places(tensor, *_positions(tensor, items))
    source = value if check.is_tensor(value) else ops.full([1], value, tensor.dtype)
    check.same_dtype(_OP, tensor, source)
    sizes = [*map(SymbolicScalar._of, unbounded.sizes(shape, valid))]
    x = check.read(_OP, shapes.expanded(_OP, source, sizes))
    valid = [*map(scalar.minimum, valid, x.valid)]
    write_at(tensor._storage(), indices, x.window(shape, valid), valid)


def _items(tensor: Tensor, key: Any) -> list[Any]:
    items = key if isinstance(key, tuple) else (key,)
    if any(x is None for x in items):
        raise check.type_error("a subscript cannot hold both None and a tensor; use unsqueeze")
    if any(check.is_tensor(x) and x.dtype is DT_BOOL for x in items):
        advice = "keep the shape, with pypto.where or masked_fill"
        raise check.type_error(
            f"a mask picks a number of elements that data decides\nhelp: {advice}"
        )
    return language.indexing.per_axis(tensor, key)


def _positions(tensor: Tensor, items: Sequence[Any]) -> tuple[int, list[Tensor]]:
    """The first axis that a tensor indexes, and the positions along it and the next ones."""
    axes = [axis for axis, x in enumerate(items) if check.is_tensor(x)]
    if axes[-1] - axes[0] >= len(axes):
        raise check.type_error("the tensors in a subscript must be next to each other")
    return axes[0], [_from_the_start(items[axis], tensor.shape[axis]) for axis in axes]


def _from_the_start(index: Tensor, size: Any) -> Tensor:
    if check.tensor(_OP, index, check.INTEGERS - {DT_UINT8}).dtype in check.UNSIGNED:
        return index
    index = index.long()
    return ops.where(index < 0, index + size, index)


def _places(tensor: Tensor, first: int, given: Sequence[Tensor]) -> _Places:
    listed = check.broadcastable(_OP, [check.read(_OP, x.long()) for x in given])
    box = functools.reduce(lambda a, b: apply(_OP, "add", [a, b]), listed)
    listed = [x.ranked(box.rank) for x in listed]
    # A position counts only where each of its indices is valid.
    counts = [
        functools.reduce(scalar.minimum, (x.valid[k] for x in listed if x.shape[k] == size))
        for k, size in enumerate(box.shape)
    ]
    stop, capacity = first + len(given), tensor._handle.kind.capacity
    shape = [*capacity[:first], *box.shape, *capacity[stop:]]
    valid = [*(extents := tensor._handle.valid())[:first], *counts, *extents[stop:]]
    kept = [k for k in range(len(shape)) if not first <= k < first + box.rank]
    indices = [iota(len(shape), k, shape[k], valid[k]) for k in kept]
    for axis, (x, end) in enumerate(zip(listed, bounds.ends(tensor)[first:]), first):
        used = x.window(x.shape, [*map(scalar.minimum, x.valid, counts)])
        bounds.check_indices(_OP, tensor, axis, used.tile, end)
        indices.insert(axis, used.unsqueeze(first, tensor.dim - stop))
    return _Places(indices, shape, valid)

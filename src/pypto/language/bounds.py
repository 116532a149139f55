"""Emits the checks of accesses that would lose or invent data.

Every access is safe without them, since outside is zero. Only what a user asks for is checked: the
compositions that pad, convolve or sort rely on those zeros. Under `runtime_debug_mode=4`, Ascend's
bounds check, everything that leaves its tensor is a fault, negative indices and overhangs too.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from pypto.ir import scalar
from pypto.ir.builder import user_position
from pypto.ir.expr import INT_MAX, ONE, ZERO, Expr
from pypto.ir.prover import at_most
from pypto.ir.tile import AccessKind, Site, Tile
from pypto.ir.types import Type
from pypto.language import trace
from pypto.language.cells import Alias
from pypto.language.options import option

if TYPE_CHECKING:
    from pypto.language.tensor import Tensor

_BOUNDS_CHECK_MODE = 4


def _is_strict() -> bool:
    return bool(option("debug", "runtime_debug_mode") == _BOUNDS_CHECK_MODE)


def stored_shape(tensor: Tensor) -> list[Expr]:
    """The shape of what underlies a tensor. The storage of an alias bounds its first axis."""
    base, kind, _ = tensor._underlying()
    sizes = base.slot(kind).ref().shape if isinstance(base, Alias) else kind.shape
    return list(map(trace.current().visible, sizes))


def ends(tensor: Tensor) -> list[Expr]:
    """Where each axis ends. An alias ends with its storage, and a view with its source at most."""
    sizes, (base, _, origin) = stored_shape(tensor), tensor._underlying()
    if base is tensor._handle.cell:
        return sizes
    rests = (size - scalar.tame(base.trace.visible(start)) for size, start in zip(sizes, origin))
    return [scalar.clamp(rest, 0, n) for rest, n in zip(rests, tensor._handle.kind.shape)]


def _site(kind: AccessKind, op: str, tensor: Tensor, axis: int) -> Site:
    return Site(kind, op, f"axis {axis} of {_name(tensor)}", user_position())


def _name(tensor: Tensor) -> str:
    if tensor.name:
        return repr(tensor.name)
    base = tensor._underlying().base
    if isinstance(base, Alias) and base.in_parameter and base.memory.storage.ref.buffer.name:
        return f"a view of {base.memory.storage.ref.buffer.name!r}"
    return "the tensor"


def check_indices(op: str, tensor: Tensor, axis: int, indices: Tile, size: Expr) -> None:
    """Checks the valid `indices` of a gather or a scatter against `size`."""
    builder = trace.builder()
    if indices.dtype is Type.U64:  # The largest would be negative as scalars.
        indices = builder.map("min", indices, INT_MAX)
    exist = scalar.any_in(indices.valid)
    if exist is ZERO:
        return
    site = _site("index", op, tensor, axis)
    highest = builder.extreme("max", indices)
    builder.check(site, [scalar.less_equal(size, highest), exist], highest, size)
    if _is_strict():
        lowest = builder.extreme("min", indices)
        builder.check(site, [scalar.less(lowest, 0), exist], lowest, size)


def check_store(op: str, target: Tensor, offsets: Sequence[Expr], valid: Sequence[Expr]) -> None:
    """Checks that some of a valid box lands in `target`, unless a negative offset skips it."""
    if _is_strict():
        _check_whole("store", op, target, offsets, valid)
        return
    for axis, (offset, extent, size) in enumerate(zip(offsets, valid, ends(target))):
        if (beyond := _is_beyond(offset, extent, size)) is not ZERO:
            others = (scalar.less_equal(0, x) for k, x in enumerate(offsets) if k != axis)
            conditions = [beyond, scalar.any_in(valid), *others]
            trace.builder().check(_site("store", op, target, axis), conditions, offset, size)


def check_view(source: Tensor, offsets: Sequence[Expr], valid: Sequence[Expr]) -> None:
    """Checks that no offset which data gives puts a valid box beyond the end of `source`."""
    if _is_strict():
        _check_whole("view", "view", source, offsets, valid)
    elif any(offset.wild for offset in offsets):
        for axis, (offset, extent, size) in enumerate(zip(offsets, valid, ends(source))):
            if offset.wild and (beyond := _is_beyond(offset, extent, size)) is not ZERO:
                site, conditions = (
                    _site("view", "view", source, axis),
                    [beyond, scalar.any_in(valid)],
                )
                trace.builder().check(site, conditions, offset, size, only_data=True)


def check_element(source: Tensor, indices: Sequence[Expr]) -> None:
    """Real kernels read past their block tables, so only the strict mode checks this."""
    if _is_strict():
        _check_whole("index", "element read", source, indices, [ONE] * len(indices))


def _is_beyond(offset: Expr, extent: Expr, size: Expr) -> Expr:
    """Whether a span starts at or after `size`, where it is not empty."""
    if at_most(scalar.tame(offset) + scalar.if_positive(extent), size):
        return ZERO
    return scalar.less_equal(size, offset)


def _check_whole(
    kind: AccessKind, op: str, tensor: Tensor, offsets: Sequence[Expr], valid: Sequence[Expr]
) -> None:
    builder, exists = trace.builder(), scalar.any_in(valid)
    for axis, (offset, extent, size) in enumerate(zip(offsets, valid, ends(tensor))):
        site, past = _site(kind, op, tensor, axis), scalar.less(size, scalar.tame(offset) + extent)
        builder.check(site, [scalar.less(offset, 0), exists], offset, size)
        builder.check(site, [past, exists], scalar.maximum(offset, size), size)

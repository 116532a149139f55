"""Emits the checks of accesses that would lose or invent data.

Every access is safe without them, since outside is zero. Only what a user asks for is checked: the
compositions that pad, convolve or sort rely on those zeros. Under `runtime_debug_mode=4`, Ascend's
bounds check, everything that leaves its tensor is a fault, negative indices and overhangs too.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from pypto.analysis import ranges
from pypto.ir import scalar
from pypto.ir.builder import user_position
from pypto.ir.expr import INT_MAX, ONE, ZERO, Expr
from pypto.ir.tile import AccessKind, Ref, Site, Tile
from pypto.ir.types import Type
from pypto.language import trace
from pypto.language.cells import Alias
from pypto.language.options import option

if TYPE_CHECKING:
    from pypto.language.tensor import Tensor

_BOUNDS_CHECK_MODE = 4
_NAMELESS = "the tensor"

Box = Sequence[Expr]  # one integer for each axis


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


def _site(kind: AccessKind, op: str, name: str, axis: int) -> Site:
    return Site(kind, op, f"axis {axis} of {name}", user_position())


def _name(tensor: Tensor) -> str:
    if tensor.name:
        return repr(tensor.name)
    base = tensor._underlying().base
    if isinstance(base, Alias) and base.in_parameter and base.memory.storage.ref.buffer.name:
        return f"a view of {base.memory.storage.ref.buffer.name!r}"
    return _NAMELESS


def check_indices(op: str, tensor: Tensor, axis: int, indices: Tile, size: Expr) -> None:
    """Checks the valid `indices` of a gather or a scatter against `size`."""
    builder, (low, high) = trace.builder(), ranges.interval(indices)
    if low >= 0 and high < size.interval[0]:
        return  # Codes for a table need no search, which would keep them from being fused.
    if indices.dtype is Type.U64:  # The largest would be negative as scalars.
        indices = builder.map("min", indices, INT_MAX)
    site, highest = _site("index", op, _name(tensor), axis), builder.extreme("max", indices)
    builder.check(site, [(size, highest), *indices.valid], highest, size)
    if _is_strict():
        lowest = builder.extreme("min", indices)
        builder.check(site, [(lowest, -ONE), *indices.valid], lowest, size)


def check_store(op: str, target: Tensor, offsets: Box, valid: Box) -> None:
    """Checks that some of a valid box lands in `target`, unless a negative offset skips it."""
    check_landing(op, _name(target), ends(target), offsets, valid)


def check_move(target: Ref, valid: Box) -> None:
    """Checks the store of a whole value, from the origin of a parameter."""
    name = repr(target.buffer.name) if target.buffer.name else _NAMELESS
    check_landing("move", name, target.shape, [ZERO] * len(valid), valid)


def check_landing(op: str, name: str, sizes: Box, offsets: Box, valid: Box) -> None:
    """Checks a store into the memory called `name`, which need not be a tensor's."""
    if _is_strict():
        _check_whole("store", op, name, sizes, offsets, valid)
        return
    for axis, (offset, size) in enumerate(zip(offsets, sizes)):
        if offset.interval[1] >= size.interval[0]:
            site = _site("store", op, name, axis)
            others = ((ZERO, other) for k, other in enumerate(offsets) if k != axis)
            trace.builder().check(site, [(size, offset), *valid, *others], offset, size)


def check_view(source: Tensor, offsets: Box, valid: Box) -> None:
    """Checks that no offset which data gives puts a valid box beyond the end of `source`."""
    if _is_strict() or any(offset.wild for offset in offsets):
        check_window("view", _name(source), ends(source), offsets, valid)


def check_window(op: str, name: str, sizes: Box, offsets: Box, valid: Box) -> None:
    """Checks a view of the memory called `name`, which need not be a tensor's."""
    if _is_strict():
        _check_whole("view", op, name, sizes, offsets, valid)
        return
    for axis, (offset, size) in enumerate(zip(offsets, sizes)):
        if offset.wild:
            site = _site("view", op, name, axis)
            trace.builder().check(site, [(size, offset), *valid], offset, size, only_data=True)


def check_element(source: Tensor, indices: Box) -> None:
    """Real kernels read past their block tables, so only the strict mode checks this."""
    if _is_strict():
        _check_whole(
            "index", "element read", _name(source), ends(source), indices, [ONE] * len(indices)
        )


def _check_whole(
    kind: AccessKind, op: str, name: str, sizes: Box, offsets: Box, valid: Box
) -> None:
    builder = trace.builder()
    for axis, (offset, extent, size) in enumerate(zip(offsets, valid, sizes)):
        site, last = _site(kind, op, name, axis), scalar.tame(offset) + extent - 1
        builder.check(site, [(offset, -ONE), *valid], offset, size)
        builder.check(site, [(size, last), *valid], scalar.maximum(offset, size), size)

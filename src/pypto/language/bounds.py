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
    site, highest = _site("index", op, tensor, axis), builder.extreme("max", indices)
    builder.check(site, [(size, highest), *indices.valid], highest, size)
    if _is_strict():
        lowest = builder.extreme("min", indices)
        builder.check(site, [(lowest, -ONE), *indices.valid], lowest, size)


def check_store(op: str, target: Tensor, offsets: Sequence[Expr], valid: Sequence[Expr]) -> None:
    """Checks that some of a valid box lands in `target`, unless a negative offset skips it."""
    if _is_strict():
        _check_whole("store", op, target, offsets, valid)
        return
    for axis, (offset, size) in enumerate(zip(offsets, ends(target))):
        if offset.interval[1] >= size.interval[0]:
            site = _site("store", op, target, axis)
            others = ((ZERO, other) for k, other in enumerate(offsets) if k != axis)
            trace.builder().check(site, [(size, offset), *valid, *others], offset, size)


def check_view(source: Tensor, offsets: Sequence[Expr], valid: Sequence[Expr]) -> None:
    """Checks that no offset which data gives puts a valid box beyond the end of `source`."""
    if _is_strict():
        _check_whole("view", "view", source, offsets, valid)
    elif any(offset.wild for offset in offsets):
        for axis, (offset, size) in enumerate(zip(offsets, ends(source))):
            if offset.wild:
                site = _site("view", "view", source, axis)
                trace.builder().check(site, [(size, offset), *valid], offset, size, only_data=True)


def check_element(source: Tensor, indices: Sequence[Expr]) -> None:
    """Real kernels read past their block tables, so only the strict mode checks this."""
    if _is_strict():
        _check_whole("index", "element read", source, indices, [ONE] * len(indices))


def _check_whole(
    kind: AccessKind, op: str, tensor: Tensor, offsets: Sequence[Expr], valid: Sequence[Expr]
) -> None:
    builder = trace.builder()
    for axis, (offset, extent, size) in enumerate(zip(offsets, valid, ends(tensor))):
        site, last = _site(kind, op, tensor, axis), scalar.tame(offset) + extent - 1
        builder.check(site, [(offset, -ONE), *valid], offset, size)
        builder.check(site, [(size, last), *valid], scalar.maximum(offset, size), size)

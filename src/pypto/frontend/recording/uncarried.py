"""Places that a loop of the recording form rebinds from their own old values.

    for i in pypto.loop(n):
        acc = acc + x[i : i + 1]
    out[:] = acc

Python runs the body once, so every iteration starts from the first `acc`. Whoever reads such a
place after the loop has expected a total. The launch then fails, unless the loop had one trip.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

import numpy as np

from pypto.frontend.recording import places
from pypto.ir import scalar
from pypto.ir import tile as ir
from pypto.ir.expr import ZERO, Expr, Sym
from pypto.language import trace
from pypto.language.cells import UntilMoved, Value
from pypto.language.control import Index, Loop
from pypto.language.symbolic import SymbolicScalar
from pypto.language.tensor import Tensor
from pypto.language.unknown import Unknown


def on_use(name: str, is_right: Expr, position: ir.Position | None) -> Callable[[], None]:
    """Gives a function that makes the launch fail where it is called, unless `is_right` holds."""
    now = trace.current()
    text = f"'{name}' is read after this loop, but assignment carries nothing round it"
    advice = f"write `{name}[:] = ...` on a tensor, which carries in every form and release"

    def check() -> None:
        if trace.active() is now:
            now.require(is_right, f"{text}\nhelp: {advice}", position)

    return check


def as_traced(loop: Loop, value: object) -> Expr:
    """Whether an updated place holds what one trip left, or what an empty loop has restored."""
    is_restored = isinstance(value, Tensor)  # `Survivors` sees to that.
    return (scalar.less_equal if is_restored else scalar.equal)(loop.count, 1)


def marked(name: str, value: Any, check: Callable[[], None]) -> Any:
    """A tensor or a number like `value`, whose use calls `check`. Anything else gives None."""
    if isinstance(value, Tensor):
        value._handle.cell.on_read = UntilMoved(value._handle.cell, check)
        return value
    if isinstance(value, SymbolicScalar):
        sym, e = Sym(name, wild=True), value._expr

        def bind() -> Expr:
            check()
            return e

        trace.current().promised[sym] = bind
        return SymbolicScalar._of(sym.expr)
    if isinstance(value, places.Number):
        return Unknown.of(value.item() if isinstance(value, np.generic) else value, check)
    return None


def is_update(loop: Loop, old: Any, new: Any, changes: Sequence[tuple[Any, Any]]) -> bool:
    """Whether another trip could give another value, for a place that the body read and assigned.

    The path has just ended, and `changes` has the old and the new value of each changed place.
    """
    if new is old or isinstance(new, Index):
        return False
    if isinstance(old, Tensor) and isinstance(new, Tensor):
        if loop.is_ending or is_same_data(new, old):
            return False
        if _is_older(new):
            return any(_is(new, before) and not _is(new, after) for before, after in changes)
        is_read = trace.current().block.encloses(old._handle.cell.last_reader)
        return is_read or any(_is(old, after) and not _is(old, before) for before, after in changes)
    if isinstance(old, SymbolicScalar) and isinstance(new, SymbolicScalar):
        return old._expr is not new._expr
    return not (type(old) is type(new) and isinstance(old, places.Number | str) and old == new)


def _is(tensor: Tensor, value: object) -> bool:
    return isinstance(value, Tensor) and value.id == tensor.id


def _is_older(tensor: Tensor) -> bool:
    return not tensor._handle.made_in(trace.current().block)


def is_same_data(new: Tensor, old: Tensor) -> bool:
    """A reshape or a cast gives the same when it is repeated, so it needs no carrying."""
    cell, buffers = new._handle.cell, _buffers(old)
    if not isinstance(cell, Value):
        return not buffers.isdisjoint(_buffers(new))
    tile, unpacked = cell.initial, trace.current().unpacked
    while tile not in unpacked and (
        isinstance(tile, ir.Reshape | ir.Window) or getattr(tile, "op", "") == "convert"
    ):
        tile = tile.operands[0]
    tile = unpacked[tile].pairs.tile if tile in unpacked else tile
    return isinstance(tile, ir.Load) and tile.ref.buffer in buffers


def _buffers(tensor: Tensor) -> set[ir.Buffer]:
    return {slot.storage.ref.buffer for slot in tensor._handle.cell.slots.values()}


class Uncarried:
    """Follows the variables of the frames that run a loop, and what its body names in them."""

    def __init__(self, frame: FrameType, loop: Loop) -> None:
        self._loop, self._paths = loop, 0
        self._updates = [_Updates(x) for x in places.scopes(frame)] if loop.body.repeats else []

    def end_path(self) -> None:
        self._paths += 1
        for updates in self._updates:
            updates.find(self._loop)

    def end_loop(self) -> None:
        for updates in self._updates:
            now = updates.scope.named_places() if updates.found else {}
            for name, position in updates.found.items():
                if held := now.get(name):
                    # Each path has updated a number again, whichever of them runs.
                    is_known = isinstance(held.value, Tensor) or self._paths == 1
                    is_right = as_traced(self._loop, held.value) if is_known else ZERO
                    value = marked(name, held.value, on_use(name, is_right, position))
                    if value is not None and value is not held.value:
                        held.put(value)


class _Updates:
    def __init__(self, scope: places.Scope) -> None:
        self.scope, self._line = scope, scope.frame.f_lineno
        self._olds = scope.named_places()
        self.found: dict[str, ir.Position] = {}  # with the line that assigns each place

    def find(self, loop: Loop) -> None:
        olds, now = self._olds, self.scope.named_places()
        changed = {k: x for k, x in now.items() if k in olds and x.value is not olds[k].value}
        changes = [(olds[name].value, held.value) for name, held in changed.items()]
        for name, held in changed.items():
            old, new = olds[name].value, held.value
            if not is_update(loop, old, new, changes):
                continue
            if line := self._updating_line(held.labels, old, new):
                self.found.setdefault(name, ir.Position(self.scope.frame.f_code.co_filename, line))

    def _updating_line(self, labels: Sequence[str], old: Any, new: Any) -> int | None:
        body = self.scope.body
        for label in labels:
            if line := body.updating_line(label):
                return line
        if body.assigned.isdisjoint(labels) and isinstance(old, Tensor) and not _is_older(new):
            # A helper has assigned it. A read of the tensor shows a read of its only place.
            return self._line if sum(x.value is old for x in self._olds.values()) == 1 else None
        return None

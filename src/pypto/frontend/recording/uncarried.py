"""Places that a loop of the recording form rebinds from their own old values.

    for i in pypto.loop(n):
        acc = acc + x[i : i + 1]
    out[:] = acc

Python runs the body once, so every iteration starts from the first `acc`. Whoever reads such a
place after the loop has expected a total. The launch then fails, unless the loop had one trip.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from types import FrameType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from pypto.frontend.recording import bytecode, frames
from pypto.ir import scalar
from pypto.ir import tile as ir
from pypto.ir.expr import Expr, Sym
from pypto.language import trace
from pypto.language.cells import Value
from pypto.language.control import Index, Loop
from pypto.language.symbolic import SymbolicScalar
from pypto.language.tensor import Tensor
from pypto.language.unknown import Unknown

_DEPTH = 3  # how deep to look into the objects and containers that the body names
_WIDTH = 256  # how many items of each container to look at
_Number = SymbolicScalar | int | float | np.integer | np.floating


def on_use(name: str, is_right: Expr, position: ir.Position | None) -> Callable[[], None]:
    """Gives a function that makes the launch fail where it is called, unless `is_right` holds."""
    now = trace.current()
    text = f"'{name}' is read after this loop, but assignment carries nothing round it"
    advice = f"write `{name}[:] = ...` on a tensor, which carries in every form and release"

    def check() -> None:
        if trace.active() is now:
            now.require(is_right, f"{text}\nhelp: {advice}", position)

    return check


def as_traced(loop: Loop, value: object, *, is_variable: bool) -> Expr:
    """Whether an updated place holds what one trip left, or what an empty loop has restored."""
    is_restored = is_variable and isinstance(value, Tensor)  # `Survivors` sees to that.
    return (scalar.less_equal if is_restored else scalar.equal)(loop.count, 1)


def marked(name: str, value: Any, check: Callable[[], None]) -> Any:
    """A tensor or a number like `value`, whose use calls `check`. Anything else gives None."""
    if isinstance(value, Tensor):
        value._handle.cell.on_read = check
        return value
    if isinstance(value, SymbolicScalar):
        sym, e = Sym(name, wild=True), value._expr

        def bind() -> Expr:
            check()
            return e

        trace.current().promised[sym] = bind
        return SymbolicScalar._of(sym.expr)
    if isinstance(value, _Number):
        return Unknown.of(value.item() if isinstance(value, np.generic) else value, check)
    return None


def is_update(old: Any, new: Any, news: Sequence[Any]) -> bool:
    """Whether another trip could give another value, for a place that the body read and assigned.

    The path has just ended, and `news` are the values that it has assigned to any place.
    """
    if new is old or isinstance(new, Index):
        return False
    if isinstance(old, Tensor) and isinstance(new, Tensor):
        is_read = trace.current().block.encloses(old._handle.cell.last_reader)
        is_used = is_read or any(x is old for x in news) or _is_older(new)
        return is_used and not is_same_data(new, old)
    if isinstance(old, SymbolicScalar) and isinstance(new, SymbolicScalar):
        return old._expr is not new._expr
    return not (type(old) is type(new) and isinstance(old, _Number | str) and old == new)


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


class _Held(NamedTuple):
    """A value in a place. `labels` are those of the place and of the places that lead to it."""

    value: Any
    labels: tuple[str, ...]
    put: Callable[[Any], None]


class Uncarried:
    """Follows the variables of the frames that run a loop, and what its body names in them."""

    def __init__(self, frame: FrameType, loop: Loop) -> None:
        self._loop = loop
        self._scopes = [_Scope(frame)] if loop.body.repeats else []
        while self._scopes and frame.f_code.co_flags & inspect.CO_GENERATOR and frame.f_back:
            self._scopes.append(_Scope(frame := frame.f_back))

    def end_path(self) -> None:
        for scope in self._scopes:
            scope.find_updates()

    def end_loop(self) -> None:
        for scope in self._scopes:
            places = scope.places() if scope.updates else {}
            for name, position in scope.updates.items():
                if held := places.get(name):
                    is_right = as_traced(self._loop, held.value, is_variable=len(held.labels) == 1)
                    value = marked(name, held.value, on_use(name, is_right, position))
                    if value is not None and value is not held.value:
                        with contextlib.suppress(AttributeError, TypeError):  # It is immutable.
                            held.put(value)


class _Scope:
    def __init__(self, frame: FrameType) -> None:
        self._frame, self._body = frame, bytecode.body_at(frame.f_code, frame.f_lasti)
        self._line, self._olds = frame.f_lineno, self.places()
        self.updates: dict[str, ir.Position] = {}  # with the line that assigns each place

    def places(self) -> dict[str, _Held]:
        frame, named = self._frame, self._body.names
        variables = {name: frame.f_globals[name] for name in named if name in frame.f_globals}
        found: dict[str, _Held] = {}
        for name, value in (variables | dict(frames.variables(frame))).items():
            if name in named or isinstance(value, Tensor):
                held = _Held(value, (name,), functools.partial(_rebind, frame, name))
                found.update(_within(name, held, named))
        return found

    def find_updates(self) -> None:
        olds = self._olds
        changed = {
            k: x for k, x in self.places().items() if k in olds and x.value is not olds[k].value
        }
        news = [held.value for held in changed.values()]
        for name, (new, labels, _) in changed.items():
            old = olds[name].value
            if is_update(old, new, news) and (line := self._updating_line(labels, old, new)):
                self.updates.setdefault(name, ir.Position(self._frame.f_code.co_filename, line))

    def _updating_line(self, labels: Sequence[str], old: Any, new: Any) -> int | None:
        body = self._body
        for label in labels:
            if line := body.updating_line(label):
                return line
        if body.assigned.isdisjoint(labels) and isinstance(old, Tensor) and not _is_older(new):
            # A helper has assigned it. A read of the tensor shows a read of its only place.
            return self._line if sum(x.value is old for x in self._olds.values()) == 1 else None
        return None


def _within(name: str, held: _Held, named: set[str]) -> Iterator[tuple[str, _Held]]:
    """A place, and those inside its value, if they hold a tensor, a number or None."""
    value, labels, _ = held
    if isinstance(value, Tensor | _Number | None):
        yield name, held
    elif len(labels) > _DEPTH:
        return
    elif isinstance(value, dict | list | tuple | deque):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        for key, item in itertools.islice(items, _WIDTH):
            put = functools.partial(_set_item, value, key)
            inner = _Held(item, (*labels, f"{labels[-1]}[{key!r}]"), put)
            yield from _within(f"{name}[{key!r}]", inner, named)
    else:
        keys = [*getattr(value, "__dict__", ()), *getattr(type(value), "__slots__", ())]
        for key in keys:
            if f".{key}" in named or not isinstance(value, ModuleType | type):
                item = _attribute(value, key)
                inner = _Held(item, (*labels, f".{key}"), functools.partial(setattr, value, key))
                yield from _within(f"{name}.{key}", inner, named)


def _attribute(holder: object, key: str) -> Any:
    """An attribute in an object's dictionary or slots. This runs none of the user's code."""
    if key in (own := getattr(holder, "__dict__", {})):
        return own[key]
    try:
        return object.__getattribute__(holder, key)
    except AttributeError:
        return None


def _set_item(holder: Any, key: object, value: object) -> None:
    holder[key] = value


def _rebind(frame: FrameType, name: str, value: object) -> None:
    if name in frames.variables(frame):
        frames.rebind(frame, {name: value})
    else:
        frame.f_globals[name] = value

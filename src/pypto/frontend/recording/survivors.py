"""What is left in Python's variables after a loop of the recording form.

Each path through the body makes its own tensors and scalars, and Python keeps only the latest.
Their names tell which of them belong together, and the latest are made to stand for all.
"""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from types import FrameType, ModuleType
from typing import Any

from pypto.frontend.recording.frames import variables
from pypto.frontend.recording.uncarried import is_same_data
from pypto.ir import scalar
from pypto.ir.expr import Expr, Sym
from pypto.ir.prover import at_most
from pypto.language import trace
from pypto.language.control import Loop
from pypto.language.handle import Handle, common_kind, conflict, joined
from pypto.language.memory import merged
from pypto.language.symbolic import SymbolicScalar
from pypto.language.tensor import Tensor
from pypto.language.trace import Point, Trace
from pypto.language.writes import clock

_DEPTH = 2  # how deep in containers to look. To read a tensor that lies deeper is an error.


def _named(
    values: Mapping[Any, Any], depth: int = 0, prefix: str = ""
) -> Iterator[tuple[str, Any]]:
    """The tensors and integers among the values, and in the containers and objects among them."""
    for key, value in values.items():
        name = f"{prefix}[{key!r}]" if prefix else key
        if isinstance(value, Tensor | SymbolicScalar | int):
            yield name, value
        elif depth < _DEPTH and not isinstance(value, ModuleType | type):
            if isinstance(value, list | tuple | deque):
                value = dict(enumerate(value))
            held = value if isinstance(value, dict) else getattr(value, "__dict__", {})
            yield from _named(held, depth + 1, name)


class Survivors:
    """The variables of the function that holds a loop."""

    def __init__(self, now: Trace, frame: FrameType, loop: Loop) -> None:
        self._trace, self._frame, self._loop = now, frame, loop
        self._top = {name: x for name, x in variables(frame).items() if isinstance(x, Tensor)}
        self._before = None if at_most(1, loop.count) else now.mark()  # if the loop may not run
        self._tensors: dict[str, list[tuple[Tensor, Point, Handle]]] = {}
        self._computed: set[str] = set()  # names that got more than a cast or reshape of their own
        self._written: dict[str, list[tuple[Point, Handle]]] = {}  # in place, and not rebound
        self._began = clock()  # when the present path did
        self._integers: dict[str, list[tuple[Point, Any]]] = {}

    def end_path(self, end: Point, is_only: bool) -> None:
        made, values = {}, variables(self._frame)
        rebound = ((name, values.get(name)) for name in self._top if self._before)
        for name, value in rebound if is_only else _named(values):
            if isinstance(value, SymbolicScalar | int) and not is_only:
                self._integers.setdefault(name, []).append((end, value))
            elif isinstance(value, Tensor) and value._handle.made_in(end.block):
                made[name] = value
                self._tensors.setdefault(name, []).append((value, end, value._handle.twin()))
        for name, tensor in () if is_only else self._top.items():
            handle = tensor._handle
            if name not in made and handle.is_written_since(self._began):
                self._written.setdefault(name, []).append((end, handle.twin()))
        self._began = clock()
        for name, tensor in made.items():
            if name in self._top:  # the next path begins with what the name meant at the top
                if not is_same_data(tensor, self._top[name]):
                    self._computed.add(name)
                tensor._handle = self._top[name]._handle

    def end_loop(self, after: Point) -> None:
        seen: dict[int, Sequence[int]] = {}
        for name, made in self._tensors.items():
            tensor, _, latest = made[-1]
            lineage = [other.id for other, _, _ in made]
            if seen.setdefault(tensor.id, lineage) == lineage:
                sides = [*self._written.get(name, ()), *((end, handle) for _, end, handle in made)]
                tensor._handle = self._joined(name, sides, after)
            else:
                tensor._handle = latest  # it has two names that differ on another path
        for name, values in self._integers.items():
            end, last = values[-1]
            if isinstance(last, SymbolicScalar) and self._is_local(last._expr, end):
                sym = Sym(name, wild=True)
                integers = [(point, SymbolicScalar(value)._expr) for point, value in values]
                self._trace.promised[sym] = functools.partial(
                    merged, self._trace, name, integers, after
                )
                last._become(sym.expr)

    def _joined(self, name: str, sides: list[tuple[Point, Handle]], after: Point) -> Handle:
        """A name that the loop rebinds keeps its earlier value if the loop does not run."""
        last = sides[-1][1]
        if self._before and name in self._top and not last.storage and not last.cell.is_blank:
            first = self._top[name]._handle.twin()
            if first.type.reshapes_to(last.type) and not first.cell.is_blank:
                handle = _join(name, [(self._before, first), *sides], after, reshape=True)
                if not handle.type.conflict:
                    return handle
            if self._loop.chunk.factor > 1 and name not in self._computed:
                return self._top[name]._handle  # The next factor's body converts it again.
            if not first.cell.is_blank:
                return self._needing_a_trip(name, _join(name, sides, after) if sides[1:] else last)
        return _join(name, sides, after) if len(sides) > 1 else last

    def _needing_a_trip(self, name: str, handle: Handle) -> Handle:
        """The earlier value has another type, so it cannot stand in for that of an empty loop."""
        now, loop = self._trace, self._loop
        has_run = scalar.less_equal(1, loop.count)
        text = f"'{name}' is read after this loop, which assigns it but has not run"
        advice = "give the new value another name, or assign it before the loop"

        def check() -> None:
            if trace.active() is now:
                now.require(has_run, f"{text}\nhelp: {advice}", loop.position)

        handle.cell.on_read = handle.cell.on_read or check
        return handle

    def _is_local(self, e: Expr, end: Point) -> bool:
        """Whether it depends on what only this path has defined."""
        homes = self._trace.builder.home
        return any(end.block.encloses(homes.get(sym)) for sym in e.syms)


def _join(
    name: str, sides: Sequence[tuple[Point, Handle]], home: Point, *, reshape: bool = False
) -> Handle:
    """The value that `name` had at whichever of the points was passed last."""
    now, handles = trace.current(), [handle for _, handle in sides]
    written = [handle for handle in handles if not handle.cell.is_blank] or handles[-1:]
    last, kind = written[-1], common_kind(name, handles, reshape=reshape)
    is_one_memory = all(handle.storage is last.storage is not None for handle in written)
    if (is_one_memory and (reshape or not kind.conflict)) or not (kind.is_static or written[1:]):
        return last.twin()
    if not kind.is_static:
        is_sized_at_launch = kind.count.syms.issubset(now.builder.dims)
        if not (is_sized_at_launch and all(handle.type.matches(kind) for handle in written)):
            return joined(conflict(name, [handle.type for handle in written]), sides, home)
        before = sides[0][0]  # its memory has to exist on each side
        while before.block is not home.block:
            before = now.opened[before.block]
        home = before
    return joined(kind, sides, home)

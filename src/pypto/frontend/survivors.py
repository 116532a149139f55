"""What is left in Python's variables after a loop of the recording form.

Each path through the body makes its own tensors and scalars, and Python keeps only the latest.
Their names tell which of them belong together, and the latest are made to stand for all.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from types import FrameType
from typing import Any

from pypto.frontend.items import entries, keys
from pypto.ir.expr import Expr, Sym
from pypto.ir.prover import at_most
from pypto.language.handle import Handle, join
from pypto.language.memory import merged
from pypto.language.symbolic import SymbolicScalar
from pypto.language.tensor import Tensor
from pypto.language.trace import Point, Trace

_REACH = 2, 1024  # how deep in containers to look, and in how long ones


def _named(values: Mapping[str, Any], depth: int = 0) -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        yield name, value
        if depth < _REACH[0] and 0 < len(held := entries(value)) <= _REACH[1]:
            yield from _named({f"{name}[{key!r}]": held[key] for key in keys(held)}, depth + 1)


class Survivors:
    """The variables of the function that holds a loop."""

    def __init__(self, trace: Trace, frame: FrameType, trips: Expr) -> None:
        self._trace, self._frame = trace, frame
        self._top = {name: x for name, x in frame.f_locals.items() if isinstance(x, Tensor)}
        self._before = None if at_most(1, trips) else trace.mark()  # if the loop may not run
        self._tensors: dict[str, list[tuple[Tensor, Point, Handle]]] = {}
        self._integers: dict[str, list[tuple[Point, Any]]] = {}

    def end_path(self, end: Point, is_only: bool) -> None:
        made, values = {}, self._frame.f_locals
        rebound = ((name, values.get(name)) for name in self._top if self._before)
        for name, value in rebound if is_only else _named(values):
            if isinstance(value, SymbolicScalar | int) and not is_only:
                self._integers.setdefault(name, []).append((end, value))
            elif isinstance(value, Tensor) and value._handle.made_in(end.block):
                made[name] = value
                self._tensors.setdefault(name, []).append((value, end, value._handle.twin()))
        for name, tensor in made.items():
            if name in self._top:  # the next path begins with what the name meant at the top
                tensor._handle = self._top[name]._handle

    def end_loop(self, after: Point) -> None:
        seen: dict[int, Sequence[int]] = {}
        for name, made in self._tensors.items():
            tensor, _, latest = made[-1]
            lineage = [other.id for other, _, _ in made]
            if seen.setdefault(tensor.id, lineage) == lineage:
                sides = [(end, handle) for _, end, handle in made]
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
                handle = join(name, [(self._before, first), *sides], after, reshape=True)
                if not handle.type.conflict:
                    return handle
        return join(name, sides, after) if len(sides) > 1 else last

    def _is_local(self, e: Expr, end: Point) -> bool:
        """Whether it depends on what only this path has defined."""
        homes = self._trace.builder.home
        return any(end.block.encloses(homes.get(sym)) for sym in e.syms)

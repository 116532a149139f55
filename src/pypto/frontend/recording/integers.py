"""Gives a phi to each place that the paths through a loop leave with different run-time scalars.

Plain ints are Python's own, and keep what the last path has left.
"""

from __future__ import annotations

import functools
from collections import defaultdict

from pypto.frontend.recording.places import Held, Key
from pypto.ir.builder import Block
from pypto.ir.expr import Expr, Sym, expr
from pypto.language import trace
from pypto.language.control import Loop
from pypto.language.memory import merged
from pypto.language.symbolic import SymbolicScalar
from pypto.language.trace import Point


def _integers(places: dict[Key, Held]) -> dict[Key, SymbolicScalar | int]:
    return {key: x.value for key, x in places.items() if isinstance(x.value, SymbolicScalar | int)}


def _expr(value: SymbolicScalar | int) -> Expr:
    return value._expr if isinstance(value, SymbolicScalar) else expr(int(value))


class Integers:
    def __init__(self, loop: Loop, before: Point, places: dict[Key, Held]) -> None:
        self._trace, self._body, self._before = trace.current(), loop.body, before
        self._entries = self._latest = _integers(places)
        self._sides: dict[Key, list[tuple[Point, SymbolicScalar | int]]] = defaultdict(list)
        self._paths = 0

    def end_path(self, places: dict[Key, Held], end: Point) -> None:
        found, self._latest = self._latest, _integers(places)
        self._paths += 1
        for key, value in self._latest.items():
            # Equal ints may be one object, so only a scalar shows that the path has left it alone.
            if not (isinstance(value, SymbolicScalar) and value is found.get(key)):
                self._sides[key].append((end, value))

    def end_loop(self, places: dict[Key, Held], after: Point) -> None:
        phis = {
            key: self._phi(key, after) for key, held in places.items() if self._differs(key, held)
        }
        for key, phi in phis.items():
            places[key].put(SymbolicScalar._of(phi))
        for key, phi in phis.items():  # A frozen object has kept the last path's scalar.
            end, last = self._sides[key][-1]
            if isinstance(last, SymbolicScalar) and self._is_from(end.block, last):
                last._become(phi)

    def _differs(self, key: Key, held: Held) -> bool:
        values = [value for _, value in self._sides.get(key, ())]
        if not any(self._is_from(self._body, value) for value in values):
            return False
        if len(values) == 1 and held.is_item and key not in self._entries:
            return False  # It was appended, and the container has the other paths' items too.
        return len(values) < self._paths or len(set(map(_expr, values))) > 1

    def _phi(self, key: Key, after: Point) -> Expr:
        entry = [(self._before, self._entries[key])] if key in self._entries else []
        sides = [(point, _expr(value)) for point, value in [*entry, *self._sides[key]]]
        sym = Sym(name := key[1], wild=True)
        self._trace.promised[sym] = functools.partial(merged, self._trace, name, sides, after)
        return sym.expr

    def _is_from(self, block: Block, value: SymbolicScalar | int) -> bool:
        """Whether it depends on something that the block defines."""
        homes = self._trace.builder.home
        return any(block.encloses(homes.get(sym)) for sym in _expr(value).syms)

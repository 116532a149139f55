"""Joins the tensors that the paths through a loop have left in one place.

A phi is a new variable that each path assigns. Where one of its tensors has another name too, it
is a choice instead, so that a write through either name shows through the other.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from pypto.frontend.recording.places import pinned
from pypto.ir import scalar
from pypto.ir.builder import Block
from pypto.ir.expr import Expr, expr
from pypto.language import trace
from pypto.language.cells import Cell, UntilMoved
from pypto.language.choices import Choice, Source, choose, holding, is_unchanged, number
from pypto.language.handle import Handle, common_kind, conflict, joined
from pypto.language.tensor import Tensor
from pypto.language.trace import Point


class Unfolded(NamedTuple):
    phis: list[Source]
    assignments: list[Source]


class Phis:
    """The phis of one trace whose first source is what their places held before the loop."""

    def __init__(self) -> None:
        self._sources: dict[tuple[str, Cell], Sequence[Source]] = {}

    def add(self, names: Iterable[str], phi: Tensor, sources: Sequence[Source]) -> None:
        if all(source.handle.type.matches(phi._handle.type) for source in sources):
            self._sources.update({(name, phi._handle.cell): sources for name in names})

    def unfolded(self, name: str, source: Source, entry: Tensor | None) -> Unfolded | None:
        """Where inner loops have assigned a place, if it otherwise still holds `entry`."""
        found = Unfolded([], [])
        while source.tensor is not entry:
            cell = source.handle.cell
            if cell.written or cell.variable is None or cell.home.block is not source.point.block:
                return None
            if (sources := self._sources.get((name, cell))) is None:
                return None
            found.phis.append(source)
            source, found.assignments[:0] = sources[0], sources[1:]
        return found


def inherit_checks(phi: Tensor, bypassed: Sequence[Source]) -> None:
    """Makes a read of `phi` count as one of the inner phis whose assignments it has taken over."""
    now, checked = trace.current(), [source for source in bypassed if source.handle.cell.on_read]

    @functools.cache
    def check() -> None:
        for source in checked:
            with now.at(source.point):
                source.handle.cell.note_read()

    if checked:
        phi._handle.cell.on_read = UntilMoved(phi._handle.cell, check)


class _Escaped(Choice):
    """A choice from inside a loop, as the code after the loop sees it.

    Its options from before the loop remain. One variable stands for those that the loop has made.
    """

    def __init__(self, inner: Choice, kept: Sequence[Source], variable: Source) -> None:
        super().__init__(variable.handle.type, inner.home, [*kept, variable])
        self._inner = inner
        if all(is_unchanged(source.tensor, source.time) for source in kept):
            self.copy = variable.handle.cell
            for source in self.sources:
                self.watch(source.tensor)

    def selector(self) -> Expr:
        *kept, rest = (number(source.tensor) for source in self.sources)
        chosen = self._inner.selector()
        return sum((scalar.equal(chosen, k) * (k - rest) for k in kept), expr(rest))


class Joiner:
    """Makes the phis of the loop with `body`, which began at the time `start`, at `home`.

    `made` has the ids of the tensors that its body has made, and `shared` those with several names.
    """

    def __init__(
        self, body: Block, start: int, home: Point, made: set[int], shared: set[int]
    ) -> None:
        self._body, self._start = body, start
        self._home, self._made, self._shared = home, made, shared
        self._variables: dict[tuple[Point, int], Tensor] = {}

    def phi(
        self, name: str, sources: Sequence[Source], entry: Tensor | None, *, reshape: bool = False
    ) -> Tensor:
        def is_shared(source: Source) -> bool:
            is_alias = source.tensor.id not in self._made and source.tensor is not entry
            is_memory = reshape and source.tensor is not entry and bool(source.handle.storage)
            is_choice = isinstance(source.handle.cell, Choice)
            return is_alias or is_memory or is_choice or source.tensor.id in self._shared

        if any(map(is_shared, sources)):
            return self._choice(name, sources, reshape)
        sides = [(source.point, source.handle) for source in sources]
        return Tensor._holding(_join(name, sides, self._home, reshape=reshape))

    def is_from_before(self, tensor: Tensor, sources: Sequence[Source]) -> bool:
        """Whether it is one of the sources, and was there before the loop."""
        return tensor.id not in self._made and any(tensor is x.tensor for x in sources)

    def private(self, phi: Tensor, sources: Sequence[Source]) -> Tensor:
        """The same tensor, with a cell that no name from before the loop has."""
        if not self.is_from_before(phi, sources):
            return phi
        kind, options = phi._handle.type, [x._replace(tensor=pinned(x.tensor)) for x in sources]
        return holding(kind, Choice(kind, self._home, options))

    def _choice(self, name: str, sources: Sequence[Source], reshape: bool) -> Tensor:
        options = [source._replace(tensor=self._option(name, source)) for source in sources]
        return choose(name, options, self._home, reshape=reshape)

    def _option(self, name: str, source: Source) -> Tensor:
        """Only its own path can address what a path has made, so that moves to a variable."""
        point, tensor, handle, _ = source
        is_memory = handle.cell.is_shared if isinstance(handle.cell, Choice) else handle.storage
        if tensor.id not in self._made or is_memory:
            return pinned(tensor)
        if (point, tensor.id) not in self._variables:
            variable = _join(name, [(point, handle)], self._home)
            self._variables[point, tensor.id] = Tensor._holding(variable)
        stand_in = self._variables[point, tensor.id]
        if not isinstance(inner := handle.cell, Choice):
            return stand_in
        older = (x for x in inner.options() if not x._handle.made_in(self._body))
        kept = [Source.of(point, x)._replace(time=self._start) for x in older]
        return holding(handle.type, _Escaped(inner, kept, Source.of(point, stand_in)))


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

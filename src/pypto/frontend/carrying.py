"""Python variables that a run-time loop assigns, in the jit form."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from pypto.error import FeError
from pypto.frontend.names import UNBOUND, Conflict, Deferred, Merged, Side, alike, is_integer
from pypto.ir import scalar
from pypto.ir.builder import Block
from pypto.language import trace
from pypto.language.cells import Cell
from pypto.language.handle import Handle, joined
from pypto.language.memory import Register
from pypto.language.standin import StandIn
from pypto.language.symbolic import SymbolicScalar, to_expr
from pypto.language.tensor import Tensor
from pypto.language.trace import Point


class Leftover(Deferred):
    """What the previous factor of a `loop_unroll` left. It gives way to a value of another type."""

    def __init__(self, name: str, entry: Side, inner: Side) -> None:
        super().__init__(name, [inner])
        self.is_vacant, self._entry, self._inner = True, entry, inner

    def resolve(self, like: Any) -> Any:
        if isinstance(like, Tensor):
            left = self._entry.resolved().handle
            if left is None or not left.type.matches(like._handle.type):
                return UNBOUND
        inner = self._inner.resolved(like)
        return self._settle(inner.value, inner.handle)


class Borrowed:
    """A tensor that a loop writes through a name which it also rebinds.

    The tensor's memory carries the name. Its own value is put aside when the name leaves it, and
    given back after the loop, for whoever else holds it.
    """

    _HELD, _LEFT, _SAVED = range(3)

    def __init__(
        self, stand_in: StandIn, rebindings: Iterator[Point], end: Point, last: Handle
    ) -> None:
        assert stand_in.origin
        now, self.tensor = stand_in.trace, stand_in.origin
        self._state = state = Register(now, "rebound", stand_in.home, 0, self._SAVED)
        self._saved = Handle(stand_in.kind, Cell(now, stand_in.kind, stand_in.home))
        with now.at(stand_in.home):
            state.set(self._HELD)
        for point in rebindings:
            with now.at(point):
                state.set(scalar.maximum(state.get(), self._LEFT))
        with now.at(end):
            is_leaving = scalar.equal(state.get(), self._LEFT)
            state.set(state.get() + is_leaving)
            with now.when(is_leaving):
                self._saved.move(self.tensor._handle)
            self.tensor._handle.move(last)

    def give_back(self) -> None:
        if self._saved.type.matches(self.tensor._handle.type):
            with trace.current().when(self._state.get()):
                self.tensor._handle.move(self._saved)


class Carried(Deferred):
    """The value at the top of a loop: that from before it, and then that of the previous trip."""

    def __init__(self, name: str, entry: Side, top: Point, body: Block) -> None:
        super().__init__(name, [entry])
        self.entry, self._top, self.body = entry, top, body
        self.hint: Any = None  # what the other side of a branch has assigned
        self.variable: Handle | None = None  # holds a tensor's value after the loop too
        self.is_carried = False  # whether a trip reads what the one before has assigned
        self.is_speculative = False  # whether it was resolved without anyone asking
        self.borrowed: Borrowed | None = None
        self._optional = False  # whether only a side that may never be taken has read it
        self._register: Register | None = None
        self._stand_in: StandIn | None = None
        self._final: Side | None = None

    def resolve(self, like: Any) -> Any:
        if self.result is UNBOUND:
            self._optional = self.is_vacant and like is not None
            if self.is_vacant and like is None:
                like = self.hint.resolve(None) if isinstance(self.hint, Deferred) else self.hint
            if self.result is UNBOUND:  # unless the hint has come round to it
                self._begin(self.entry.resolved(like), like if self.is_vacant else None)
                self.connect()
        return self.result

    def _begin(self, entry: Side, like: Any) -> None:
        now, value, handle = trace.current(), entry.value, entry.handle
        if isinstance(like, Tensor) and not (handle and handle.type.matches(like._handle.type)):
            kind = like._handle.type
            if not kind.is_static or like._handle.storage:
                return  # memory that is shared is not copied from trip to trip
            value = Tensor._holding(handle := Handle(kind, Cell(now, kind, entry.point)))
        elif is_integer(like) and not is_integer(value):
            value, handle = to_expr(like).value or 0, None
        if handle and handle.type.is_static and handle.type.shape and not handle.type.conflict:
            origin = value if value._handle.cell is handle.cell else Tensor._holding(handle)
            self._stand_in = StandIn(origin, entry.point, self._top)
            self._settle(Tensor._holding(Handle(origin._handle.type, self._stand_in), self.name))
        elif is_integer(value):
            self._register = Register(now, self.name, entry.point)
            with now.at(entry.point):
                self._register.set(trace.integer(value))
            with now.at(self._top):
                self._settle(SymbolicScalar._of(self._register.get(), self.name))
        elif value is not UNBOUND and (value is not None or like is None):
            self._settle(value, handle)

    def finish(self, final: Side) -> None:
        """Notes what the body leaves in the name. `connect` follows, once all names know that."""
        self._final = final

    def connect(self) -> None:
        if self.result is not UNBOUND and self._final:
            self._connect(self._final)

    def is_kept(self, value: Any) -> bool:
        return value is self or (value is self.result and value is not UNBOUND)

    def _connect(self, final: Side) -> None:
        self._final = None
        last = final.resolved(self.result)
        if self._carry(final, reusable=True):
            return
        if isinstance(final.value, Merged):  # what only the last trip assigns is not carried
            now, sides = trace.current(), final.value.sides
            onward = [s for s in sides if not now.only_in_last_trip(s.point.block, self.body)]
            if len(onward) == 1 and self._carry(onward[0], reusable=False):
                return
        if not (self._optional or self._is_unread):
            conflict = last.value
            if not isinstance(conflict, Conflict):
                conflict = Conflict.of(self.name, self.result, last.value)
            raise FeError(TypeError(f"{conflict.text}, and a loop's next iteration reads it"))
        self._carry(final._replace(value=UNBOUND), reusable=False)

    @property
    def _is_unread(self) -> bool:
        stand_in = self._stand_in
        return self.is_speculative and not (stand_in and (stand_in.slots or stand_in.written))

    def _rebindings(self, final: Side) -> Iterator[Point]:
        """The points at which the name has come to mean another tensor."""
        pending, seen = [final], set()
        while pending:
            side = pending.pop()
            if (merge := side.merge) is None and not self.is_kept(side.value):
                yield side.point
            elif merge and merge not in seen:
                seen.add(merge)
                pending += merge.sides

    def _carry(self, final: Side, reusable: bool) -> bool:
        """Passes `final` on to the next trip, if its type allows that."""
        now, stand_in, end = trace.current(), self._stand_in, final.point
        last = final.resolved(self.result)
        unchanged = last.value is UNBOUND or alike(last.value, self.result)
        if self.handle and last.handle and last.handle.storage:
            entry = stand_in.entry if stand_in else self.handle
            unchanged = unchanged or last.handle.storage is entry.storage
        if unchanged:
            self._dissolve()
        elif self._register and is_integer(last.value):
            with now.at(end):
                self._register.set(trace.integer(last.value))
        elif stand_in and stand_in.origin and last.handle:
            kind, origin = last.handle.type, stand_in.origin._handle
            if kind.conflict or (stand_in.written and origin.is_parameter):
                return False
            if not (kind.reshapes_to(stand_in.kind) or last.handle.cell.is_blank):
                return False
            if stand_in.written:
                self._dissolve()
                self.borrowed = Borrowed(stand_in, self._rebindings(final), end, last.handle)
            else:
                sides = [(stand_in.home, stand_in.entry), (end, last.handle)]
                carried = joined(stand_in.kind, sides, stand_in.home)
                stand_in.carry(carried)
                self.variable = carried if reusable and kind == stand_in.kind else None
        else:
            return False
        self.is_carried |= not (unchanged or self._is_unread or self.is_vacant)
        return True

    def _dissolve(self) -> None:
        if self._stand_in and self._stand_in.origin:
            self._stand_in.dissolve()
            self.result._handle = self._stand_in.origin._handle

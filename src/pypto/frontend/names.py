"""Python variables across run-time control flow, in the jit form.

Where a name's value depends on the path taken, it holds a `Deferred`, and rewritten code asks for
the value when it reads the name. So only what is really read is ever merged or carried.
"""

from __future__ import annotations

import abc
import enum
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from pypto.error import FeError
from pypto.ir.builder import Block
from pypto.language import trace
from pypto.language.cells import Cell
from pypto.language.handle import CONFLICT, Handle, join, joined
from pypto.language.memory import Register
from pypto.language.standin import StandIn
from pypto.language.symbolic import SymbolicScalar, to_expr
from pypto.language.tensor import Tensor
from pypto.language.trace import Point

UNBOUND: Any = object()


@dataclass(frozen=True)
class Conflict:
    """The value of a name that no one variable can hold."""

    text: str

    @staticmethod
    def of(name: str, *values: object) -> Conflict:
        shown = (str(x._handle.type) if isinstance(x, Tensor) else repr(x) for x in values)
        listed = " or ".join(dict.fromkeys(shown))
        return Conflict(f"{CONFLICT} {name}: it is {listed}, depending on the path taken")


class Side(NamedTuple):
    """What a name held at a point. A tensor may move on, so its handle of that time is kept."""

    point: Point
    value: Any
    handle: Handle | None = None

    @staticmethod
    def of(point: Point, value: Any) -> Side:
        if isinstance(value, Deferred) and value.result is not UNBOUND:
            value = value.result
        return Side(point, value, value._handle.twin() if isinstance(value, Tensor) else None)

    def resolved(self, like: Any = None) -> Side:
        if not isinstance(self.value, Deferred):
            return self
        return Side(self.point, self.value.resolve(like), self.value.handle)

    @property
    def is_vacant(self) -> bool:
        """Whether the name has no value to speak of, so that it can take any type."""
        if isinstance(self.value, Deferred):
            return self.value.is_vacant
        if self.handle:
            return self.handle.cell.is_blank
        return self.value is UNBOUND or self.value is None


def is_integer(value: object) -> bool:
    integers = int | SymbolicScalar | np.integer | np.bool_
    return isinstance(value, integers) and not isinstance(value, enum.Enum)


def alike(a: Any, b: Any) -> bool:
    """Whether either value can stand for the other."""
    if a is b:
        return True
    if is_integer(a) and is_integer(b):
        return to_expr(a) is to_expr(b)
    if type(a) is not type(b):
        return False
    if isinstance(a, dict):
        return alike(list(a.items()), list(b.items()))
    if isinstance(a, list | tuple):
        return len(a) == len(b) and all(map(alike, a, b))
    return isinstance(a, float | str | bytes | range) and repr(a) == repr(b)


class Deferred(abc.ABC):
    result: Any = UNBOUND
    handle: Handle | None = None  # that of the result, as it was made

    def __init__(self, name: str, sources: list[Side]) -> None:
        self.name = name
        self.is_vacant = all(side.is_vacant for side in sources)
        self.may_be_none: bool = any(
            side.value.may_be_none if isinstance(side.value, Deferred) else side.value is None
            for side in sources
        )

    def read(self) -> Any:
        value = self.resolve(None)
        if isinstance(value, Conflict):
            raise FeError(TypeError(value.text))
        if value is UNBOUND:
            raise UnboundLocalError(f"the variable '{self.name}' is read before it is assigned")
        return value

    def _settle(self, value: Any, handle: Handle | None = None) -> Any:
        self.result = value
        self.handle = handle or (value._handle.twin() if isinstance(value, Tensor) else None)
        return value

    @abc.abstractmethod
    def resolve(self, like: Any) -> Any:
        """The value. If the name is vacant, it is given one that can be merged with `like`."""


class Merged(Deferred):
    """The value from whichever side was passed last before `after`."""

    def __init__(self, name: str, sides: list[Side], after: Point, reshape: bool = False) -> None:
        super().__init__(name, sides)
        self.sides, self._after, self._reshape = sides, after, reshape

    def resolve(self, like: Any) -> Any:
        if self.result is UNBOUND:
            for side in self.sides:
                if not side.is_vacant:
                    like = side.resolved().value
            sides = [side.resolved(like) for side in self.sides]
            if self.result is UNBOUND:  # unless a loop's back edge has come round to it
                self._merge([side for side in sides if side.value is not UNBOUND])
        return self.result

    def _merge(self, sides: list[Side]) -> None:
        if any(side.handle or is_integer(side.value) for side in sides):
            sides = [side for side in sides if side.value is not None]
        values = [side.value for side in sides]
        if not values:
            return
        if all(alike(value, values[-1]) for value in values):
            self._settle(values[-1], sides[-1].handle)
        elif conflict := next((value for value in values if isinstance(value, Conflict)), None):
            self._settle(conflict)
        elif all(map(is_integer, values)):
            self._settle(self._merge_integers(sides))
        elif all(side.handle for side in sides):
            pairs = [(side.point, side.handle) for side in sides if side.handle]
            handle = join(self.name, pairs, self._after, reshape=self._reshape)
            text = handle.type.conflict
            self._settle(Conflict(text) if text else Tensor._holding(handle, self.name))
        elif any(side.handle and side.is_vacant for side in sides):
            self._merge([side for side in sides if not side.is_vacant])
        else:
            self._settle(Conflict.of(self.name, *values))

    def _merge_integers(self, sides: list[Side]) -> SymbolicScalar:
        now, values = trace.current(), []
        for side in sides:
            with now.at(side.point):
                values.append(trace.integer(side.value))
        lows, highs = zip(*(value.interval for value in values))
        register = Register(now, self.name, self._after, min(lows), max(highs))
        for side, value in zip(sides, values):
            with now.at(side.point):
                register.set(value)
        with now.at(self._after):
            return SymbolicScalar._of(register.get(), self.name)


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


class Carried(Deferred):
    """The value at the top of a loop: that from before it, and then that of the previous trip."""

    def __init__(self, name: str, entry: Side, top: Point, body: Block) -> None:
        super().__init__(name, [entry])
        self.entry, self._top, self.body = entry, top, body
        self.hint: Any = None  # what the other side of a branch has assigned
        self.variable: Handle | None = None  # holds a tensor's value after the loop too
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
        if self._carry(last, reusable=True):
            return
        if isinstance(final.value, Merged):  # what only the last trip assigns is not carried
            now, sides = trace.current(), final.value.sides
            onward = [s for s in sides if not now.only_in_last_trip(s.point.block, self.body)]
            if len(onward) == 1 and self._carry(onward[0].resolved(self.result), reusable=False):
                return
        if not self._optional:
            conflict = last.value
            if not isinstance(conflict, Conflict):
                conflict = Conflict.of(self.name, self.result, last.value)
            raise FeError(TypeError(f"{conflict.text}, and a loop's next iteration reads it"))
        self._carry(final._replace(value=UNBOUND), reusable=False)

    def _carry(self, last: Side, reusable: bool) -> bool:
        """Passes `last` on to the next trip, if its type allows that."""
        now, stand_in, end = trace.current(), self._stand_in, last.point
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
                with now.at(end):
                    origin.move(last.handle)
            else:
                sides = [(stand_in.home, stand_in.entry), (end, last.handle)]
                carried = joined(stand_in.kind, sides, stand_in.home)
                stand_in.carry(carried)
                self.variable = carried if reusable and kind == stand_in.kind else None
        else:
            return False
        return True

    def _dissolve(self) -> None:
        if self._stand_in and self._stand_in.origin:
            self._stand_in.dissolve()
            self.result._handle = self._stand_in.origin._handle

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
from pypto.language import trace
from pypto.language.handle import CONFLICT, Handle, join
from pypto.language.memory import merged
from pypto.language.symbolic import SymbolicScalar, to_expr
from pypto.language.symbolic_terms import fold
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
        listed = " or ".join(texts := dict.fromkeys(shown)) + " or another" * (len(texts) == 1)
        return Conflict(f"{CONFLICT} {name}: it is {listed}, depending on the path taken")


class Side(NamedTuple):
    """What a name held at a point. A tensor may move on, so its handle of that time is kept."""

    point: Point
    value: Any
    handle: Handle | None = None
    merge: Merged | None = None  # what the value is the result of

    @staticmethod
    def of(point: Point, value: Any) -> Side:
        merge = value if isinstance(value, Merged) else None
        if isinstance(value, Deferred) and value.result is not UNBOUND:
            value = value.result
        handle = value._handle.twin() if isinstance(value, Tensor) else None
        return Side(point, value, handle, merge)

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
        # A name may have passed through thousands of branches unread: too many to recurse.
        return fold(self, Merged._unresolved, lambda x, _: x._resolve(like if x is self else None))

    def _unresolved(self) -> list[Merged]:
        earlier = (side.value for side in self.sides if not side.is_vacant)
        return [x for x in earlier if isinstance(x, Merged) and x.result is UNBOUND]

    def _resolve(self, like: Any) -> Any:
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
            integers = [(side.point, to_expr(side.value)) for side in sides]
            e = merged(trace.current(), self.name, integers, self._after)
            self._settle(SymbolicScalar._of(e, self.name))
        elif all(side.handle for side in sides):
            pairs = [(side.point, side.handle) for side in sides if side.handle]
            handle = join(self.name, pairs, self._after, reshape=self._reshape)
            text = handle.type.conflict
            self._settle(Conflict(text) if text else Tensor._holding(handle, self.name))
        elif any(side.handle and side.is_vacant for side in sides):
            self._merge([side for side in sides if not side.is_vacant])
        else:
            self._settle(Conflict.of(self.name, *values))

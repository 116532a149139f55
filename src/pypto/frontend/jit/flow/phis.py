"""Values that depend on the path taken at run time.

Where paths meet, each place that they assign differently gets a phi, as in SSA form. A phi emits
no code until the program reads it. So only what is really read becomes a variable, and it is no
error that the paths leave a temporary with different types.
"""

from __future__ import annotations

import abc
import enum
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import numpy as np

from pypto.frontend.jit.flow import places, records
from pypto.frontend.jit.flow.places import UNBOUND, Snapshot
from pypto.ir.expr import Expr, expr
from pypto.language import choices, floats, trace
from pypto.language.cells import Cell, PathDependent
from pypto.language.choices import Source
from pypto.language.handle import CONFLICT
from pypto.language.memory import merged
from pypto.language.symbolic import SymbolicScalar, to_expr
from pypto.language.symbolic_terms import fold
from pypto.language.tensor import Tensor
from pypto.language.trace import Point
from pypto.language.unknown import Unknown

Frozen = dict[int, object]  # by their ids, objects that stand for others on some paths

ONLY_VARIABLES = "only tensors and integers can differ from path to path"


class Presence(enum.IntEnum):
    """Whether a phi has a value on the path taken."""

    PRESENT = 0
    NONE = 1  # it is None there, or something else that its variable cannot hold
    UNBOUND = 2


@dataclass(frozen=True)
class Conflict:
    """What a place holds when no one variable can. `sample` is its value on some path."""

    text: str
    sample: Any = None

    @staticmethod
    def of(name: object, *values: object) -> Conflict:
        texts = dict.fromkeys(map(_shown, values))
        listed = " or ".join(texts) + " or another" * (len(texts) == 1)
        what = "it depends" if isinstance(values[0], Snapshot) else f"it is {listed}, depending"
        return Conflict(f"{CONFLICT} {name}: {what} on the path taken", sample_of(values[-1]))

    def refuse(self) -> NoReturn:
        raise PathDependent(
            self.text if "help:" in self.text else f"{self.text}\nhelp: {ONLY_VARIABLES}"
        )

    __bool__ = refuse


class StaleField(PathDependent):
    """A loop's body reads a field that the trip before has replaced."""


@dataclass(frozen=True)
class Stale(Conflict):
    """What a field holds in which the objects of several paths differ."""

    is_carried: bool = False  # whether those paths are the trips of a loop that is still open

    def refuse(self) -> NoReturn:
        raise (StaleField if self.is_carried else PathDependent)(self.text)


def blended(
    name: str,
    values: Sequence[Any],
    stale: Collection[str],
    frozen: Frozen,
    *,
    is_carried: bool = False,
) -> Any:
    """A record that stands for the `values`, which differ at most in the `stale` fields."""

    def conflict(field: str) -> Stale:
        text = f"{CONFLICT} {name}.{field}: a run-time loop or branch replaces this field"
        advice = "keep it in a variable" + ", or replace it before it is read" * is_carried
        return Stale(f"{text}\nhelp: {advice}", is_carried=is_carried)

    made = records.replaced(values[-1], stale, conflict)
    holders = (x for record in (*values, made) for x in (record, places.attributes(record)))
    frozen |= {id(holder): holder for holder in holders if holder is not None}
    return made


def _shown(value: object) -> str:
    if isinstance(value, Tensor):
        return str(value._handle.type)
    if isinstance(value, SymbolicScalar) and not value.is_concrete():
        return "an integer"
    is_short = is_integer(value) or isinstance(value, float | str | None)
    return repr(value) if is_short else f"a {type(value).__name__}"


def is_integer(value: object) -> bool:
    integers = int | SymbolicScalar | np.integer | np.bool_
    return isinstance(value, integers) and not isinstance(value, enum.Enum | Unknown)


def alike(a: Any, b: Any, containers: list[object] | None = None) -> bool:
    """Whether either value can stand for the other.

    Equal lists and dicts can only while nothing changes them. They count as alike if there is a
    list of `containers` to add them to.
    """
    if a is b:
        return True
    if is_integer(a) and is_integer(b):
        return to_expr(a) is to_expr(b)
    if type(a) is not type(b) or isinstance(a, Unknown):
        return False
    if isinstance(a, list | dict) and containers is not None:
        containers += a, b
        a, b = (tuple(x.items() if isinstance(x, dict) else x) for x in (a, b))
    if isinstance(a, tuple):
        return len(a) == len(b) and all(alike(x, y, containers) for x, y in zip(a, b))
    if isinstance(a, Snapshot):
        return bool(a == b)
    if is_alike := isinstance(a, float | str | bytes | range) and repr(a) == repr(b):
        floats.watcher.get().fix((a, b))
    return is_alike


def sample_of(value: Any) -> Any:
    """The value on one of the paths, if it has one on any."""
    return value.sample if isinstance(value, Phi | Conflict) else value


class Side(NamedTuple):
    """What a place held at a point. `phi` is what `value` is, or is the result of."""

    point: Point
    value: Any
    source: Source | None = None
    phi: Phi | None = None

    @staticmethod
    def of(point: Point, value: Any) -> Side:
        phi = value if isinstance(value, Phi) else None
        if phi is not None and phi.result is not UNBOUND:
            value = phi.result
        return Side(
            point, value, Source.of(point, value) if isinstance(value, Tensor) else None, phi
        )

    def resolved(self, like: Any = None) -> Side:
        if not isinstance(phi := self.value, Phi):
            return self
        value = phi.resolve(like)
        return Side(self.point, value, phi.source and phi.source._replace(point=self.point), phi)

    @property
    def is_vacant(self) -> bool:
        """Whether there is no value to speak of, so that the place can take any type."""
        if isinstance(self.value, Phi):
            return self.value.is_vacant
        if self.source:
            return self.source.handle.cell.is_blank
        return self.value is UNBOUND or self.value is None

    @property
    def absences(self) -> frozenset[Presence]:
        if self.phi is not None:
            return self.phi.absences
        if self.value is UNBOUND or self.value is None:
            return frozenset({Presence.NONE if self.value is None else Presence.UNBOUND})
        return frozenset()

    def presence(self) -> Expr:
        if self.phi is not None:
            return self.phi.presence()
        return expr(int(max(self.absences, default=Presence.PRESENT)))


class Phi(abc.ABC):
    """What a place holds where paths have met. Its `result` is `UNBOUND` until it is resolved."""

    result: Any = UNBOUND
    source: Source | None = None  # the result, if it is a tensor, as it was where the paths met

    def __init__(self, name: str, sides: Sequence[Side]) -> None:
        self.name = name
        self.is_vacant = all(side.is_vacant for side in sides)
        self.absences = frozenset().union(*(side.absences for side in sides))
        samples = (sample_of(side.value) for side in reversed(sides))
        self.sample: Any = next((x for x in samples if x is not UNBOUND and x is not None), None)

    def __bool__(self) -> NoReturn:
        raise PathDependent(f"{CONFLICT} {self.name}: it depends on the path taken")

    def read(self, absences: Sequence[Presence] = (Presence.NONE,)) -> Any:
        """The value. The launch fails if it comes here on a path with one of the `absences`."""
        value, now = self.resolve(None), trace.current()
        if isinstance(value, Conflict):
            value.refuse()
        if value is UNBOUND:
            raise UnboundLocalError(f"the variable '{self.name}' is read before it is assigned")
        for absence in self.absences.intersection(absences) if value is not None else ():
            what = "is None, or of another type," if absence is Presence.NONE else "does not exist"
            text = f"{CONFLICT} {self.name}: it {what} on the path taken"
            advice = "give it a first value of the same type, before the loop or branch"
            is_present = SymbolicScalar._of(self.presence()) != int(absence)
            now.require(is_present._expr, f"{text}\nhelp: {advice}")
        return value

    def tested(self) -> Any:
        """The value, for a comparison with None."""
        value = self.resolve(None)
        if Presence.NONE in self.absences and not isinstance(value, Conflict | None):
            Conflict.of(self.name, None, value).refuse()
        return self.read()

    @abc.abstractmethod
    def resolve(self, like: Any) -> Any:
        """The value. If the place is vacant, it is given one that can be merged with `like`."""

    @abc.abstractmethod
    def presence(self) -> Expr:
        """The `Presence` on the path taken."""

    def _settle(self, value: Any, source: Source | None = None) -> None:
        self.result, self.source = value, source
        if source is None and isinstance(value, Tensor):
            self.source = Source.of(value._handle.cell.home, value)


class Merge(Phi):
    """The value from whichever side was passed last before `after`.

    Containers that turn out to stand for one another are added to `frozen`, by their ids.
    """

    _reshapes = False  # whether the earlier sides' tensors may have another shape than the last

    def __init__(self, name: str, sides: Sequence[Side], after: Point, frozen: Frozen) -> None:
        super().__init__(name, sides)
        self.sides, self.after, self._frozen = sides, after, frozen
        self._presence: Expr | None = None

    def resolve(self, like: Any) -> Any:
        # A name may have passed through thousands of branches unread: too many to recurse.
        fold(self, Merge._unresolved, lambda x, _: x._resolve(like if x is self else None))
        return self.result

    def _unresolved(self) -> list[Merge]:
        earlier = (side.value for side in self.sides if not side.is_vacant)
        return [x for x in earlier if isinstance(x, Merge) and x.result is UNBOUND]

    def _resolve(self, like: Any) -> None:
        if self.result is UNBOUND:
            for side in self.sides:
                if not side.is_vacant:
                    like = side.resolved().value
            sides = [side.resolved(like) for side in self.sides]
            if self.result is UNBOUND:  # unless a loop's back edge has come round to it
                self._merge([side for side in sides if side.value is not UNBOUND])

    def _merge(self, sides: list[Side]) -> None:
        if any(side.source or is_integer(side.value) for side in sides):
            sides = [side for side in sides if side.value is not None]
        values, containers = [side.value for side in sides], list[object]()
        conflicts = [value for value in values if isinstance(value, Conflict | Unknown)]
        if not values:
            return
        if conflicts:
            self._settle(conflicts[0])
        elif all(side.source for side in sides):
            self._merge_tensors([side.source for side in sides if side.source])
        elif all(alike(value, values[-1], containers) for value in values):
            self._frozen |= {id(container): container for container in containers}
            self._settle(values[-1])
        elif all(map(is_integer, values)):
            integers = [(side.point, to_expr(side.value)) for side in sides]
            e = merged(trace.current(), self.name, integers, self.after)
            trace.current().phi_inputs |= {sym: [x for _, x in integers] for sym in e.syms}
            self._settle(SymbolicScalar._of(e, self.name))
        elif any(side.source and side.is_vacant for side in sides):
            self._merge([side for side in sides if not side.is_vacant])
        elif (stale := records.differences(values, alike)) is not None:
            self._settle(blended(self.name, values, stale, self._frozen))
        else:
            self._settle(Conflict.of(self.name, *values))

    def _merge_tensors(self, sources: list[Source]) -> None:
        if all(source.tensor is sources[-1].tensor for source in sources):
            self._settle(sources[-1].tensor, sources[-1])
            return
        tensor = choices.choose(self.name, sources, self.after, reshape=self._reshapes)
        own = next((source for source in sources if source.tensor is tensor), None)
        text = "" if own else tensor._handle.type.conflict
        self._settle(Conflict(text) if text else tensor, own)

    def presence(self) -> Expr:
        fold(self, Merge._without_presence, lambda x, _: x._merge_presence())
        assert self._presence is not None
        return self._presence

    def _without_presence(self) -> list[Merge]:
        earlier = (side.phi for side in self.sides if self._presence is None)
        return [phi for phi in earlier if isinstance(phi, Merge) and phi._presence is None]

    def _merge_presence(self) -> None:
        if self._presence is None:
            values = [(side.point, side.presence()) for side in self.sides]
            self._presence = first = values[0][1]
            if any(value is not first or value.terms for _, value in values):
                self._presence = merged(trace.current(), f"{self.name} is set", values, self.after)


class Exit(Merge):
    """The value after a loop. The last side is the end of its body, and any other is its entry."""

    variable: Cell | None = None  # in which the loop has left the value, if it is a tensor
    _reshapes = True

    def _merge_tensors(self, sources: list[Source]) -> None:
        kind = sources[-1].handle.type
        if self.variable and all(x.handle.type == self.variable.kind for x in sources):
            self._settle(choices.copied(self.name, kind, sources, self.after, self.variable))
        else:
            super()._merge_tensors(sources)

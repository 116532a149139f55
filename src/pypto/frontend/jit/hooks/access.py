"""What the hooks for names, attributes and items share.

Each access is told to two observers. `Reads` makes the guards from it, and `State` follows it
through run-time control flow.
"""

from __future__ import annotations

import abc
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

from pypto.frontend.jit.flow.phis import Conflict, Phi, Presence, sample_of
from pypto.frontend.jit.flow.places import UNBOUND, Entry, Field, Place
from pypto.frontend.jit.hooks import control, operators
from pypto.frontend.jit.hooks.control import Thunk
from pypto.frontend.jit.structured import Structured, active
from pypto.language.symbolic import SymbolicScalar
from pypto.language.tensor import Tensor
from pypto.language.unknown import refuse_unknown

# `Reads` names a place by a holder, a key, and whether that is an attribute.
Named = tuple[Any, Any, bool]

OURS = Tensor, SymbolicScalar


def read_first(
    form: Structured, places: Sequence[Place], native: Thunk, named: Named | None = None
) -> Any:
    """Reads the first of the places that exists. `native` does so wherever none holds a phi."""
    for at, place in enumerate(places) if form.state.is_watching else ():
        form.state.expose(place.holder, place.key)
        if (phi := form.state.pending(place)) is not None:
            if named:
                report_merged(form, named, place, phi, form.tests_for_none)
            return _merged_value(form, phi, places[at + 1 :])
        if place.get() is not UNBOUND:
            break
    return native()


def report_merged(
    form: Structured, named: Named, place: Place, phi: Phi | Conflict, is_tested: bool
) -> None:
    """A tensor from before the trace cannot be merged, so only its presence may matter."""
    matters = is_tested or not isinstance(sample_of(phi), Tensor)
    holder, key, is_attribute = named
    holder = place.holder if isinstance(place, Field) else holder
    may_be_old = matters and not form.state.is_defined(place)
    form.reads.merged(holder, key, is_attribute, phi, may_be_old=may_be_old)


def _merged_value(form: Structured, phi: Phi | Conflict, defaults: Sequence[Place]) -> Any:
    """On the paths where an attribute does not exist, that of its class counts."""
    if isinstance(phi, Conflict) or form.tests_for_none:
        return control.read(phi)
    default = next((place for place in defaults if place.get() is not UNBOUND), None)
    if default and Presence.UNBOUND in phi.absences:
        return control.choose(
            _exists(phi), phi.read, lambda: read_first(form, defaults, default.get)
        )
    return phi.read([Presence.NONE, Presence.UNBOUND])


def _exists(phi: Phi) -> SymbolicScalar:
    return SymbolicScalar._of(phi.presence()) != int(Presence.UNBOUND)


def presence(form: Structured, places: Sequence[Place], named: Named) -> SymbolicScalar | None:
    """Whether any of the places exists, if that depends on the path."""
    tests = []
    for place in places if form.state.is_watching else ():
        form.state.expose(place.holder, place.key)
        phi = form.state.pending(place)
        if isinstance(phi, Phi) and not (exists := _exists(phi)).is_concrete():
            report_merged(form, named, place, phi, is_tested=True)
            tests.append(exists)
        elif isinstance(phi, Conflict):
            phi.refuse()
        elif place.get() is not UNBOUND:
            return None
    return functools.reduce(operator.or_, tests) if tests else None


class Reference(abc.ABC):
    """The target of an assignment. `Reference(...)[...] = value` is valid in any statement."""

    __slots__ = ("holder", "key")
    is_attribute = False

    def __init__(self, holder: Any, key: Any) -> None:
        self.holder, self.key = holder, key

    @abc.abstractmethod
    def get(self) -> Any: ...

    @abc.abstractmethod
    def place(self, form: Structured) -> Place | None:
        """Where the value is kept, unless some code decides that."""

    @abc.abstractmethod
    def put(self, value: Any) -> None:
        """Assigns as Python would. `UNBOUND` deletes."""

    def put_by_code(self, value: Any) -> None:
        """The same, where there is no `place`."""
        self.put(value)

    def __setitem__(self, _: object, value: Any) -> None:
        if (form := active()) is None:
            self.put(value)
        elif isinstance(self.holder, OURS):
            form.reads.escape((self.key, value))
            refuse_unknown([value])
            self.put(form.reads.numbers.fix(value))
        elif (place := self.place(form)) is None:
            self.put_by_code(value)
        else:
            form.reads.write(self.holder, self.key, self.is_attribute, form.state.lifetime())
            old, value = form.state.get(place), form.reads.kept(self.holder, value)
            if value is UNBOUND and isinstance(place, Entry) and form.state.regions:
                place.remember_order()
            self.put(value)
            form.state.wrote(place, old)

    def __delitem__(self, _: object) -> None:
        self[...] = UNBOUND

    def assign(self, value: Any) -> Any:
        """`(target := value)`."""
        self[...] = value
        return value

    def updating(self, operation: str) -> Callable[[Any], None]:
        """An augmented assignment: this reads the target, and the result takes the operand."""
        form = active()
        place = self.place(form) if form and not isinstance(self.holder, OURS) else None
        old = form.state.get(place) if form and place else UNBOUND
        if not (form and place and operators.is_number_or_text(old)):
            value = self.get()
            return lambda other: self.__setitem__(..., operators.operate(operation, value, other))
        # A counter that the kernel never reads must neither make it stale nor be an error.
        form.reads.update(self.holder, self.key, self.is_attribute)
        is_followed = operators.is_followed(old)
        if is_followed:
            old = read_first(form, [place], lambda: old)

        def update(other: Any) -> None:
            before = form.state.get(place)
            place.put(form.reads.kept(self.holder, operators.update(operation, old, other)))
            form.state.wrote(place, before, defines=is_followed)

        return update

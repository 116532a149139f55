"""The hooks for globals and closure variables.

Each is given a lambda that mentions the name, so Python's own compiler has found its scope.
"""

from __future__ import annotations

from types import FunctionType
from typing import Any

from pypto.frontend.jit.flow.places import UNBOUND, Entry, Place, Variable
from pypto.frontend.jit.guards.plain import MISSING
from pypto.frontend.jit.hooks import control
from pypto.frontend.jit.hooks.access import Reference, report_merged
from pypto.frontend.jit.numbers import settled
from pypto.frontend.jit.structured import Structured, active


def name(mention: FunctionType) -> Any:
    if (form := active()) is None:
        return mention()
    place = _variable(mention)
    if form.state.is_watching:
        form.state.expose(place.holder, place.key)
        if (phi := form.state.pending(place)) is not None:
            report_merged(form, (place.holder, place.name, False), place, phi, form.tests_for_none)
            return control.read(phi)
    value = MISSING
    try:
        value = mention()
    finally:
        value = form.reads.variable(place.holder, place.name, value)
    return control.read(value)


def _variable(mention: FunctionType) -> Place:
    code = mention.__code__
    if mention.__closure__:
        return Variable(mention.__closure__[0], code.co_freevars[0])
    return Entry(mention.__globals__, code.co_names[0], code.co_names[0])


class Name(Reference):
    __slots__ = ("_mention", "_variable")

    def __init__(self, mention: FunctionType) -> None:
        self._mention, self._variable = mention, _variable(mention)
        super().__init__(self._variable.holder, self._variable.name)

    def get(self) -> Any:
        return name(self._mention)

    def place(self, form: Structured) -> Place:
        return self._variable

    def put(self, value: Any) -> None:
        if value is UNBOUND and self._variable.get() is UNBOUND:
            raise NameError(f"name '{self.key}' is not defined")
        self._variable.put(settled(value))

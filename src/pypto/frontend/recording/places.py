"""Finds what Python's variables hold, for a trace that has no hooks to tell it of assignments."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections import deque
from collections.abc import Callable, Collection, Iterator
from itertools import islice
from types import FrameType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from pypto.frontend.recording import bytecode, frames
from pypto.ir.builder import PACKAGE_DIR
from pypto.language.symbolic import SymbolicScalar
from pypto.language.tensor import Tensor

Number = SymbolicScalar | int | float | np.integer | np.floating

_DEPTH = 3  # how deep to look into the objects and containers that a loop's body names
_WIDTH = 256  # how many items of each container to look at
_FEW = 16


class Held(NamedTuple):
    """A value in a place. `labels` are those of the place and of the places that lead to it."""

    value: Any
    labels: tuple[str, ...]
    holder: object  # the frame, container or object that has the place
    setter: Callable[[Any], None]

    def put(self, value: object) -> None:
        """Assigns to the place, unless its holder is immutable."""
        with contextlib.suppress(AttributeError, TypeError):
            self.setter(value)


class Reported(NamedTuple):
    """A place that a hook has seen a loop rebind from one tensor, `entry`, to another."""

    name: str
    entry: Tensor
    get: Callable[[], Any]
    put: Callable[[Any], None]


class Scope:
    """A frame that is running a loop, and the body of its `for` statement."""

    def __init__(self, frame: FrameType) -> None:
        self.frame, self.body = frame, bytecode.body_at(frame.f_code, frame.f_lasti)

    def places(self, *, only_named: bool) -> dict[str, Held]:
        """Those with a tensor, a number or None. Variables with a tensor always count as named."""
        frame, named = self.frame, self.body.names
        variables = {name: frame.f_globals[name] for name in named if name in frame.f_globals}
        found: dict[str, Held] = {}
        for name, value in (variables | dict(frames.variables(frame))).items():
            if name in named or isinstance(value, Tensor) or not only_named:
                held = Held(value, (name,), frame, functools.partial(self._rebind, name))
                found.update(self._within(name, held, _DEPTH - (name not in named)))
        return found

    def _rebind(self, name: str, value: object) -> None:
        if name in frames.variables(self.frame):
            frames.rebind(self.frame, {name: value})
        else:
            self.frame.f_globals[name] = value

    def _within(self, name: str, held: Held, depth: int) -> Iterator[tuple[str, Held]]:
        value, labels = held.value, held.labels
        if isinstance(value, Tensor | Number | None):
            yield name, held
        elif not depth or str(type(value).__module__).startswith("pypto."):
            return
        elif isinstance(value, dict | list | tuple | deque):
            if labels[0] not in self.body.names and _is_data(value):
                return
            items = value.items() if isinstance(value, dict) else enumerate(value)
            for key, item in islice(items, _WIDTH):
                setter = functools.partial(_set_item, value, key)
                inner = Held(item, (*labels, f"{labels[-1]}[{key!r}]"), value, setter)
                yield from self._within(f"{name}[{key!r}]", inner, depth - 1)
        else:
            for key in [*getattr(value, "__dict__", ()), *getattr(type(value), "__slots__", ())]:
                if f".{key}" in self.body.names or not isinstance(value, ModuleType | type):
                    setter = functools.partial(setattr, value, key)
                    inner = Held(_attribute(value, key), (*labels, f".{key}"), value, setter)
                    yield from self._within(f"{name}.{key}", inner, depth - 1)


def scopes(frame: FrameType) -> list[Scope]:
    """The frame that runs a loop and, if that is a generator's, the frames that it yields to."""
    found = [Scope(frame)]
    while frame.f_back and _passes_on(frame):
        if not (frame := frame.f_back).f_code.co_filename.startswith(PACKAGE_DIR):
            found.append(Scope(frame))
    return found


def _passes_on(frame: FrameType) -> bool:
    code = frame.f_code
    return bool(code.co_flags & inspect.CO_GENERATOR) or code.co_filename.startswith(PACKAGE_DIR)


def _is_data(items: Collection[Any]) -> bool:
    """Whether it is a table of plain values, such as a test's expected results."""
    values = items.values() if isinstance(items, dict) else items
    return len(items) > _FEW and {int, float, bool, str} >= set(map(type, islice(values, _WIDTH)))


def _attribute(holder: object, key: str) -> Any:
    """An attribute in an object's dictionary or slots. This runs none of the user's code."""
    if key in (own := getattr(holder, "__dict__", {})):
        return own[key]
    try:
        return object.__getattribute__(holder, key)
    except AttributeError:
        return None


def _set_item(holder: Any, key: object, value: object) -> None:
    holder[key] = value

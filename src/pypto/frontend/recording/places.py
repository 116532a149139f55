"""Finds what Python's variables hold, for a trace that has no hooks to tell it of assignments."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections import Counter, deque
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
Key = tuple[int, str]  # a number that tells equal names apart, and the name of a place

_DEPTH = 3  # how deep to look into the objects and containers that a loop's body names
_WIDTH = 256  # how many items of each container to look at, among the named places
_FEW = 16  # A container of more plain values than this is data, unless the body assigns to it.


class Held(NamedTuple):
    """A value in a place. `labels` are those of the place and of the places that lead to it."""

    name: str
    value: Any
    labels: tuple[str, ...]
    holder: object  # the frame, container or object that has the place
    setter: Callable[[Any], None]

    @property
    def is_item(self) -> bool:
        return any(label.endswith("]") for label in self.labels)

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
        self._assigned = {label.partition("[")[0] for label in self.body.assigned}

    def named_places(self) -> dict[str, Held]:
        """Those that the body names, and the variables with a tensor."""
        roots = (x for x in self._roots() if x.labels[0] in self.body.names or _is_tensor(x))
        return dict(x for root in roots for x in self._within(root, _DEPTH, _WIDTH))

    def all_places(self) -> dict[str, Held]:
        """A helper may assign what the body does not name, so this looks into every variable."""
        depths = (
            (root, _DEPTH - (root.labels[0] not in self.body.names)) for root in self._roots()
        )
        return dict(x for root, depth in depths for x in self._within(root, depth, None))

    def tell_apart(self) -> None:
        """Gives its own object to each place that the body assigns, if it shares one.

        Otherwise `t = x` would go unnoticed in a loop that `t = x` also precedes.
        """
        tensors = list(filter(_is_tensor, self.named_places().values()))
        holders = Counter(id(held.value) for held in tensors)
        for held in tensors:
            if held.labels[-1] in self._assigned and holders[id(held.value)] > 1:
                held.put(pinned(held.value))

    def _roots(self) -> Iterator[Held]:
        frame = self.frame
        used = {name: frame.f_globals[name] for name in self.body.names if name in frame.f_globals}
        for name, value in (used | dict(frames.variables(frame))).items():
            yield Held(name, value, (name,), frame, functools.partial(self._rebind, name))

    def _rebind(self, name: str, value: object) -> None:
        if name in frames.variables(self.frame):
            frames.rebind(self.frame, {name: value})
        else:
            self.frame.f_globals[name] = value

    def _within(self, held: Held, depth: int, width: int | None) -> Iterator[tuple[str, Held]]:
        """A place, or those inside its value, if they hold a tensor, a number or None."""
        if isinstance(held.value, Tensor | Number | None):
            yield held.name, held
        elif depth and not str(type(held.value).__module__).startswith("pypto."):
            is_container = isinstance(held.value, dict | list | tuple | deque)
            if is_container and self._assigned.isdisjoint(held.labels) and _is_data(held.value):
                return
            for inner in islice(_items(held), width) if is_container else self._attributes(held):
                yield from self._within(inner, depth - 1, width)

    def _attributes(self, held: Held) -> Iterator[Held]:
        name, owner, labels, *_ = held
        for key in [*getattr(owner, "__dict__", ()), *getattr(type(owner), "__slots__", ())]:
            if f".{key}" in self.body.names or not isinstance(owner, ModuleType | type):
                value, setter = _attribute(owner, key), functools.partial(setattr, owner, key)
                yield Held(f"{name}.{key}", value, (*labels, f".{key}"), owner, setter)


def pinned(tensor: Tensor) -> Tensor:
    """Another object for the same tensor. It keeps this handle when the first gets another."""
    other = Tensor._holding(tensor._handle, tensor.name)
    other._id = tensor.id
    return other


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


def _is_tensor(held: Held) -> bool:
    return isinstance(held.value, Tensor)


def _is_data(container: Collection[Any]) -> bool:
    types = set(map(type, container.values() if isinstance(container, dict) else container))
    return len(container) > _FEW and all(
        issubclass(x, float | int | str | np.number) for x in types
    )


def _items(held: Held) -> Iterator[Held]:
    name, container, labels, *_ = held
    if isinstance(container, tuple):  # To change an item is to assign the tuple's own place.
        holder, setter = held.holder, _rebuilder(held)
    else:
        holder, setter = container, container.__setitem__
    for key, item in container.items() if isinstance(container, dict) else enumerate(container):
        path = *labels, f"{labels[-1]}[{key!r}]"
        yield Held(f"{name}[{key!r}]", item, path, holder, functools.partial(setter, key))


def _rebuilder(held: Held) -> Callable[[int, Any], None]:
    items, make = list(held.value), getattr(type(held.value), "_make", type(held.value))

    def set_item(index: int, value: Any) -> None:
        items[index] = value
        held.put(make(items))

    return set_item


def _attribute(holder: object, key: str) -> Any:
    """An attribute in an object's dictionary or slots. This runs none of the user's code."""
    if key in (own := getattr(holder, "__dict__", {})):
        return own[key]
    try:
        return object.__getattribute__(holder, key)
    except AttributeError:
        return None

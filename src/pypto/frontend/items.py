"""Tensors that a run-time loop or branch assigns to an item or an attribute: `state[h] = ...`.

Each such place is treated as one more variable.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator, Mapping, MutableMapping, Sequence
from types import MemberDescriptorType, ModuleType
from typing import Any, NoReturn

from pypto.error import FeError
from pypto.frontend.carrying import Carried
from pypto.frontend.names import UNBOUND, Conflict, Deferred
from pypto.ir.expr import ONE
from pypto.language import trace
from pypto.language.cells import Cell, Kind
from pypto.language.dtypes import DT_FP32
from pypto.language.handle import Handle
from pypto.language.tensor import Tensor

# The way from a variable to what is assigned: the names of attributes, and None for a subscript.
Route = Sequence[str | None]


class _Slots(MutableMapping[str, Any]):
    """In place of the `__dict__` that an object with `__slots__` lacks."""

    def __init__(self, owner: object) -> None:
        self.owner = owner

    def __getitem__(self, name: str) -> Any:
        try:
            return object.__getattribute__(self.owner, name)
        except AttributeError:
            raise KeyError(name) from None

    def __setitem__(self, name: str, value: Any) -> None:
        object.__setattr__(self.owner, name, value)

    def __delitem__(self, name: str) -> None:
        object.__delattr__(self.owner, name)

    def __iter__(self) -> Iterator[str]:
        fields = (field for base in type(self.owner).__mro__ for field in vars(base).items())
        return (n for n, x in fields if type(x) is MemberDescriptorType and n in self)

    def __len__(self) -> int:
        return sum(1 for _ in self)


def entries(value: Any) -> Any:
    """The sequence or mapping that holds an object's items or attributes."""
    if isinstance(value, list | tuple | dict | deque):
        return value
    if isinstance(value, Tensor | ModuleType):
        return ()
    if type(fields := getattr(value, "__dict__", None)) is dict:
        return fields
    is_ours = str(type(value).__module__).startswith("pypto.")
    return _Slots(value) if hasattr(type(value), "__slots__") and not is_ours else ()


def keys(holder: Any) -> Iterable[Any]:
    return holder if isinstance(holder, Mapping) else range(len(holder))


def identity(holder: object) -> int:
    return id(holder.owner if isinstance(holder, _Slots) else holder)


class _Conflicted(Tensor):
    """What an item holds for a `Conflict`. It says so however it is used."""

    __slots__ = ()

    def __iter__(self) -> NoReturn:
        raise FeError(TypeError(self._handle.type.conflict))

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        raise FeError(TypeError(self._handle.type.conflict))


class Item:
    """Stands in for a cell. No hook sees an item being read, so it never holds a `Deferred`."""

    def __init__(self, holder: Any, key: Any) -> None:
        self._holder, self._key = holder, key

    @property
    def cell_contents(self) -> Any:
        try:
            return self._holder[self._key]
        except LookupError:
            return UNBOUND

    @cell_contents.setter
    def cell_contents(self, value: Any) -> None:
        if isinstance(value, Carried):
            value.is_speculative = True
        if isinstance(value, Deferred):
            value = value.resolve(None)
        if isinstance(value, Conflict):
            now, kind = trace.current(), Kind(DT_FP32, (ONE,), conflict=value.text)
            value = _Conflicted._holding(Handle(kind, Cell(now, kind, now.here())))
        if value is not UNBOUND and self.cell_contents is not UNBOUND:
            self._holder[self._key] = value


def places(name: str, value: Any, route: Route) -> Iterator[tuple[Any, tuple[str, Item]]]:
    """The items at the end of the route that hold a tensor, each with a key and a name."""
    holder, (step, *rest) = entries(value), route
    if (step is None) != (holder is value):
        return
    for key in list(keys(holder)) if step is None else {step}.intersection(holder):
        inner = f"{name}[{key!r}]" if step is None else f"{name}.{key}"
        if rest:
            yield from places(inner, holder[key], rest)
        elif isinstance(holder[key], Tensor) and not isinstance(holder, tuple):
            yield (identity(holder), key), (inner, Item(holder, key))

"""Tensors that a run-time loop or branch assigns to an item or an attribute: `state[h] = ...`.

Each such place is treated as one more variable.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from types import ModuleType
from typing import Any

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


def entries(value: Any) -> Any:
    """The list, tuple or dict that holds an object's items or attributes."""
    if isinstance(value, list | tuple | dict):
        return value
    fields = None if isinstance(value, Tensor | ModuleType) else getattr(value, "__dict__", None)
    return fields if type(fields) is dict else ()


def keys(holder: Any) -> Iterable[Any]:
    return holder if isinstance(holder, dict) else range(len(holder))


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
            value = Tensor._holding(Handle(kind, Cell(now, kind, now.here())))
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
            yield (id(holder), key), (inner, Item(holder, key))

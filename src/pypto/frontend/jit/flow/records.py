"""An object that differs from path to path, but only in some of its fields.

    for i in pypto.loop(n):
        context = dataclasses.replace(context, i=i)
        body(context)

One copy stands for the objects of all paths. It is an error to read a field in which they differ.
"""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

from pypto.frontend.jit import library
from pypto.frontend.jit.flow import places


def fields(value: Any) -> Mapping[str, Any] | None:
    """The fields of a named tuple, a dataclass or a plain object of the user's."""
    kind = type(value)
    if isinstance(value, tuple):
        return dict(zip(kind._fields, value)) if hasattr(kind, "_fields") else None
    is_plain = all(not library.package(base) for base in kind.__mro__[:-1]) and kind is not object
    if not (is_plain or kind is SimpleNamespace) or isinstance(value, type):
        return None
    if not any("__slots__" in vars(base) for base in kind.__mro__):
        return places.attributes(value)
    if dataclasses.is_dataclass(value) and places.attributes(value) is None:
        return {x.name: getattr(value, x.name, None) for x in dataclasses.fields(value)}
    return None


def differences(values: Sequence[Any], alike: Callable[[Any, Any], bool]) -> set[str] | None:
    """The fields in which the values differ, if they are records of one class."""
    *others, last = values
    if (own := fields(last)) is None or any(type(x) is not type(last) for x in others):
        return None
    theirs = [fields(x) or {} for x in others]
    if any(x.keys() != own.keys() for x in theirs):
        return None
    return {name for name in own if not all(alike(x[name], own[name]) for x in theirs)}


def replaced(record: Any, names: Collection[str], value: Callable[[str], object]) -> Any:
    """A copy with other values in these fields, for which none of the user's code runs."""
    changed = {**(fields(record) or {}), **{name: value(name) for name in names}}
    if isinstance(record, tuple):
        return tuple.__new__(type(record), changed.values())
    made = copy.copy(record) if type(record) is SimpleNamespace else object.__new__(type(record))
    if (own := places.attributes(made)) is not None:
        own.update(changed)
    else:
        for name, held in changed.items():
            object.__setattr__(made, name, held)
    return made

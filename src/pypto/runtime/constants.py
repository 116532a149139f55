"""The constant arguments of a kernel as JSON, which is how a saved graph has them."""

from __future__ import annotations

import dataclasses
import enum
import functools
import sys
from types import SimpleNamespace
from typing import Any

import torch

_SEQUENCES: dict[str, Any] = {"list": list, "tuple": tuple, "Size": torch.Size}


class Opaque(Exception):
    """A value that only its own process can have."""


def is_record(kind: type) -> bool:
    """Whether an instance is no more than its attributes."""
    return kind is SimpleNamespace or dataclasses.is_dataclass(kind)


def record(kind: type, fields: dict[str, Any]) -> Any:
    """An instance with these attributes. None of its class's code runs."""
    made = SimpleNamespace() if kind is SimpleNamespace else object.__new__(kind)
    for name, value in fields.items():
        object.__setattr__(made, name, value)
    return made


def field_names(value: Any) -> list[str]:
    if hasattr(value, "__dict__"):
        return [*vars(value)]
    return [field.name for field in dataclasses.fields(value)]


def encoded(value: Any) -> Any:
    """Raises `Opaque` unless the value is plain data, or can be found by its name."""
    kind = type(value)
    if value is None or kind in (bool, int, float, str):
        return value
    if kind in _SEQUENCES.values():
        return [kind.__name__, *map(encoded, value)]
    if kind is dict:
        return ["dict", *map(encoded, value.items())]
    if isinstance(value, tuple) and hasattr(kind, "_fields"):
        return ["namedtuple", _name(kind), *map(encoded, value)]
    if is_record(kind):
        return ["record", _name(kind), {k: encoded(getattr(value, k)) for k in field_names(value)}]
    if isinstance(value, enum.Enum):
        return ["name", f"{_name(kind)}.{value.name}"]
    if isinstance(value, torch.dtype):
        return ["name", str(value).replace(".", ":")]
    if hasattr(value, "__qualname__") and _found(_name(value)) is value:
        return ["name", _name(value)]
    raise Opaque(f"a {kind.__name__}")


def decoded(data: Any) -> Any:
    """Names are looked up in the modules that have been imported. Nothing is called."""
    match data:
        case [str(kind), *items] if kind in _SEQUENCES:
            return _SEQUENCES[kind](map(decoded, items))
        case ["dict", *items]:
            return dict(map(decoded, items))
        case ["namedtuple", name, *items] if hasattr(kind := _found(name), "_fields"):
            return tuple.__new__(kind, map(decoded, items))
        case ["record", name, fields] if is_record(kind := _found(name)):
            return record(kind, {k: decoded(x) for k, x in fields.items()})
        case ["name", name] if (found := _found(name)) is not None:
            return found
        case [_, name, *_]:
            raise Opaque(name)
    return data


def _name(definition: Any) -> str:
    return f"{getattr(definition, '__module__', '')}:{definition.__qualname__}"


def _found(name: str) -> Any:
    module, _, path = name.partition(":")
    return functools.reduce(
        lambda x, k: getattr(x, k, None), path.split("."), sys.modules.get(module)
    )

"""Tells whether two compile-time values would give the same kernel."""

from __future__ import annotations

from collections.abc import Mapping
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

from pypto.frontend.captures import is_plain
from pypto.language.symbolic import SymbolicScalar
from pypto.language.tensor import Tensor


def fingerprint(value: Any, kept: list[object]) -> str:
    """A text that changes with the value's type, its `str`, its contents and its fields.

    Where that has to be an address, the object is added to `kept`, and must stay alive.
    """
    return _text(value, kept, {})


def _text(value: Any, kept: list[object], seen: dict[int, tuple[int, object]]) -> str:
    kind = type(value)
    if is_plain(value) or isinstance(value, SymbolicScalar):
        return f"{kind.__qualname__}:{value!r}"
    if id(value) in seen:
        return f"<{seen[id(value)][0]}>"
    if isinstance(value, FunctionType | BuiltinFunctionType | ModuleType | type):
        kept.append(value)
        return f"@{id(value)}"
    seen[id(value)] = len(seen), value
    parts: list[Any]
    if isinstance(value, MethodType):
        parts = [value.__func__, value.__self__]
    elif isinstance(value, Mapping):
        parts = list(value.items())
    elif isinstance(value, list | tuple):
        parts = list(value)
    elif isinstance(value, np.ndarray | torch.Tensor):
        parts = [str(value.dtype), repr(value.tolist())]
    elif isinstance(value, Tensor):
        parts = [value.id]
    else:
        kept.append(value)  # its `str` may hold addresses too
        parts = _described(value)
    inner = ",".join(_text(part, kept, seen) for part in parts)
    if isinstance(value, list | tuple | dict):
        del seen[id(value)]  # passing one list twice is the same as passing two equal ones
    return f"{_text(kind, kept, seen)}({inner})"


def _described(value: Any) -> list[Any]:
    kind: Any = type(value)
    slots = [name for base in kind.__mro__ for name in getattr(base, "__slots__", ())]
    fields = {name: getattr(value, name, None) for name in slots} | getattr(value, "__dict__", {})
    if kind.__repr__ is not object.__repr__ or kind.__str__ is not object.__str__:
        return [str(value), fields]
    return [fields or id(value)]

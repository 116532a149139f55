"""What a trace may have read inside an object that it passed on, looped over or called.

Any field counts whose name occurs in the code that ran. Too many only cost a compilation.
"""

from __future__ import annotations

import functools
import inspect
import math
import operator
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Set
from types import FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy
import torch

from pypto.frontend import source
from pypto.frontend.captures import (
    MISSING,
    Capture,
    captured,
    computed,
    is_librarys_module,
    is_plain,
)

# Each launch repeats the checks.
MAX_OBJECTS, MAX_ITEMS = 256, 4096


def names_in(functions: Iterable[FunctionType]) -> set[str]:
    return {name for f in functions for part in source.nested(f.__code__) for name in part.co_names}


def within(roots: Iterable[object], names: Set[str]) -> Iterator[Capture]:
    waiting, seen = deque(roots), set[int]()
    while waiting and len(seen) < MAX_OBJECTS:
        value: Any = waiting.popleft()
        if id(value) in seen or _is_opaque(value):
            continue
        seen.add(id(value))
        if isinstance(value, MethodType):
            waiting.append(value.__self__)
        elif isinstance(value, numpy.ndarray | torch.Tensor):
            yield from _numbers(value)
        elif isinstance(value, list | tuple | dict):
            if len(value) <= MAX_ITEMS:
                waiting += (items := _items(value))
                yield computed(functools.partial(_still_holds, value, items))
        else:
            for capture in _fields(value, names):
                waiting.append(capture.value)
                yield capture


def _is_opaque(value: object) -> bool:
    if isinstance(value, type):
        return is_librarys_module(sys.modules.get(value.__module__))
    is_ours = str(type(value).__module__).partition(".")[0] == "pypto"
    is_code = isinstance(value, FunctionType) or is_librarys_module(value)
    return is_ours or is_code or is_plain(value)


def _items(container: Any) -> list[object]:
    return [*container, *(container.values() if isinstance(container, dict) else ())]


def _still_holds(container: Any, items: list[object]) -> bool:
    now = _items(container)
    return len(now) == len(items) and all(map(operator.is_, now, items))


def _numbers(array: Any) -> Iterator[Capture]:
    has_values = isinstance(array, numpy.ndarray) or not (array.is_meta or array.is_sparse)
    if has_values and math.prod(array.shape) <= MAX_ITEMS:
        known = repr(array.tolist())
        yield computed(lambda: repr(array.tolist()) == known)


def _fields(value: object, names: Set[str]) -> Iterator[Capture]:
    classes = (value if isinstance(value, type) else type(value)).__mro__
    holders: list[Any] = [getattr(value, "__dict__", {}), *map(vars, classes)]
    if isinstance(value, torch.nn.Module):
        holders += value._modules, value._parameters, value._buffers
    waiting, known = sorted(names), set(names)
    for name in waiting:
        if (holder := next((x for x in holders if name in x), None)) is None:
            continue
        field = holder[name]
        if isinstance(field, MemberDescriptorType):  # a slot
            yield computed(functools.partial(_slot, value, name))
        elif isinstance(field, property) and isinstance(field.fget, FunctionType):
            waiting += sorted(more := names_in([field.fget]) - known)
            known |= more
            yield from captured(field.fget)
        elif isinstance(value, ModuleType | type) or not inspect.isroutine(field):
            yield Capture(holder, name, field)
            if name not in holders[0]:  # where it would hide the class's
                yield Capture(holders[0], name, MISSING)


def _slot(value: object, name: str) -> object:
    return getattr(value, name, MISSING)

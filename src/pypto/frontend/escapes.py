"""What a trace may have read inside an object that it passed on, looped over or called.

Any field counts whose name occurs in the code that ran. Too many cost a compilation.
"""

from __future__ import annotations

import ast
import dataclasses
import functools
import inspect
import logging
import math
import operator
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType, MemberDescriptorType, MethodType
from typing import Any, NamedTuple

import numpy
import torch

from pypto.frontend import source
from pypto.frontend.captures import (
    METADATA,
    MISSING,
    Capture,
    captured,
    computed,
    is_library,
    is_librarys_module,
    is_plain,
)

# Each launch repeats the checks.
MAX_OBJECTS, MAX_ITEMS = 256, 4096


_NEEDS_ALL = frozenset({"vars", "__dict__", "asdict", "astuple"})
_UNNAMED = "__getitem__", "__getattr__", "__iter__", "__contains__", "__len__"


class Names(NamedTuple):
    """Those that occur in some code."""

    spelt: frozenset[str] = frozenset()
    strings: frozenset[str] = frozenset()
    deep: frozenset[str] = frozenset()  # of which more is read than a shape
    incremented: frozenset[str] = frozenset()

    def __or__(self, other: Names) -> Names:
        return Names(*map(operator.or_, self, other))

    @property
    def asked(self) -> frozenset[str]:
        """The strings that may name a field, even one that is not there."""
        return self.strings if self.spelt & {"getattr", "hasattr"} else frozenset()


def names_in(functions: Iterable[FunctionType]) -> Names:
    each = (_names(function.__code__, source.find(function)) for function in functions)
    return functools.reduce(operator.or_, each, Names())


@functools.lru_cache(maxsize=1024)
def _names(code: CodeType, found: source.Source | None) -> Names:
    parts = list(source.nested(code))
    strings = {x for part in parts for x in part.co_consts if type(x) is str and x.isidentifier()}
    spelt = {name for part in parts for name in part.co_names}
    nodes = list(ast.walk(found.definition)) if found else []
    taken = [node for node in nodes if isinstance(node, ast.Attribute)]
    measured = {node.value for node in taken if node.attr in METADATA}
    shallow = {x.attr for x in taken} - {x.attr for x in taken if x not in measured}
    counted = {node.target for node in nodes if isinstance(node, ast.AugAssign)}
    incremented = {node.attr for node in taken if node in counted}
    return Names(*map(frozenset, (spelt, strings, spelt - shallow | strings, incremented)))


def within(roots: Iterable[object], names: Names) -> Iterator[Capture]:
    waiting, seen = deque(roots), set[int]()
    while waiting and len(seen) < MAX_OBJECTS:
        value: Any = waiting.popleft()
        if id(value) in seen or _is_opaque(value):
            continue
        seen.add(id(value))
        if isinstance(value, MethodType):
            waiting.append(value.__self__)
        elif isinstance(value, functools.partial):
            waiting += value.func, *value.args, *value.keywords.values()
        elif isinstance(value, numpy.ndarray | torch.Tensor):
            yield from _numbers(value)
        elif isinstance(value, list | tuple | dict | set | deque):
            if len(value) <= MAX_ITEMS:
                waiting += (items := _items(value))
                if not isinstance(value, tuple):
                    yield computed(functools.partial(_still_holds, value, items))
        else:
            for capture in _fields(value, names):
                waiting += [capture.value] * capture.escapes
                yield capture


def _is_opaque(value: object) -> bool:
    if isinstance(value, type):
        return is_librarys_module(sys.modules.get(value.__module__))
    is_ours = str(type(value).__module__).partition(".")[0] == "pypto"
    is_code = isinstance(value, FunctionType) or is_librarys_module(value)
    return is_ours or is_code or is_plain(value) or isinstance(value, logging.Logger)


def _items(container: Any) -> list[object]:
    return [*container, *(container.values() if isinstance(container, dict) else ())]


def _still_holds(container: Any, items: list[object]) -> bool:
    now = _items(container)
    return len(now) == len(items) and all(map(operator.is_, now, items))


def _numbers(array: Any) -> Iterator[Capture]:
    is_dense = isinstance(array, numpy.ndarray) or (
        array.layout is torch.strided and not (array.is_nested or torch.nn.parameter.is_lazy(array))
    )
    if is_dense and math.prod(array.shape) <= MAX_ITEMS:
        known = _state(array)
        yield computed(lambda: _state(array) == known)


def _state(array: Any) -> object:
    if isinstance(array, numpy.ndarray):
        return array.shape, array.tobytes()
    if not array.is_cpu or array.is_quantized:  # to read a device would stall its stream
        return array.is_inference() or array._version
    packed = array.detach().clone(memory_format=torch.contiguous_format).view(-1)
    return array.shape, packed.view(torch.uint8).numpy().tobytes()


def _fields(value: object, names: Names) -> Iterator[Capture]:
    own: Any = getattr(value, "__dict__", {})
    classes = (value if isinstance(value, type) else type(value)).__mro__
    holders: list[Any] = [own, *map(vars, classes)]
    if isinstance(value, torch.nn.Module):
        holders += value._modules, value._parameters, value._buffers
    waiting = [
        *sorted(names.spelt | names.asked),
        *_UNNAMED,
        *(own if names.spelt & _NEEDS_ALL else ()),
    ]
    seen, absent = set[str](), set[str]()
    for name in waiting:
        if name in seen:
            continue
        seen.add(name)
        if (holder := next((x for x in holders if name in x), None)) is None:
            absent |= names.asked & {name}
            continue
        field = holder[name]
        if isinstance(field, MemberDescriptorType):  # a slot
            yield dataclasses.replace(computed(functools.partial(_slot, value, name)), escapes=True)
            continue
        code = field.fget if isinstance(field, property) else field
        is_unnamed = name in _UNNAMED and field is not torch.nn.Module.__getattr__
        if isinstance(code, FunctionType) and (code is not field or is_unnamed):
            is_users = not is_library(code.__code__.co_filename)
            names |= names_in([code]) if is_users else _names(code.__code__, None)
            waiting += sorted((names.spelt | names.asked) - seen)
            yield from captured(code) if is_users else ()
        if holder is own or not (inspect.isdatadescriptor(field) or _is_librarys(field)):
            is_array = isinstance(field, numpy.ndarray | torch.Tensor)
            yield Capture(holder, name, field, escapes=name in names.deep or not is_array)
            if name not in own:  # where it would hide the class's
                yield Capture(own, name, MISSING)
    if absent and isinstance(own, dict):
        yield computed(lambda: absent.isdisjoint(own))


def _is_librarys(field: object) -> bool:
    """Whether it is a method that nobody is expected to replace."""
    if isinstance(field, FunctionType):
        return is_library(field.__code__.co_filename)
    return inspect.isroutine(field)


def _slot(value: object, name: str) -> object:
    return getattr(value, name, MISSING)

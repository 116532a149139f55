"""What a trace has read from outside its arguments. If any of it changes, the kernel is stale."""

from __future__ import annotations

import ast
import copy
import enum
import functools
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import numpy
import torch

from pypto.frontend import source
from pypto.frontend.source import is_library as is_library

MISSING: Any = object()
METADATA = "shape", "size", "dtype", "ndim", "dim", "numel", "device"  # of an array
_READS_WHOLE = MISSING, "get", "items", "values", "keys", "copy", "index", "count"

_counts: dict[tuple[int, Any], object] = {}

# A variable, followed by the attributes (names) and constant subscripts (1-tuples) taken of it.
Chain = tuple[Any, ...]


def is_plain(value: object) -> bool:
    """Whether the value is immutable, and its `repr` says all about it."""
    if isinstance(value, tuple):
        return all(map(is_plain, value))
    return isinstance(value, int | float | str | bytes | enum.Enum | torch.dtype | None)


def _is_data(value: object) -> bool:
    items = [*value.items()] if type(value) is dict else value
    return type(items) in (list, tuple) and all(is_plain(x) or _is_data(x) for x in items)  # type: ignore[attr-defined]


@dataclass(eq=False)
class Capture:
    """The value at `key` of a mapping, or in a cell. `contents` is a copy of a list or a dict."""

    holder: Mapping[Any, Any] | CellType
    key: Any
    value: Any
    contents: Any = None
    escapes: bool = False  # whether the function's text leaves open which parts of it are read

    def holds(self) -> bool:
        """Whether it is as it was. An equal number or string is as good as the same one."""
        now = lookup(self.holder, self.key)
        if now is not self.value and is_plain(now) and is_plain(self.value):
            self.value = now if repr(now) == repr(self.value) else self.value
        return now is self.value and (self.contents is None or repr(now) == repr(self.contents))


class _Computed(dict[str, Any]):
    """A holder of what lies in no mapping. Whatever the key, it gives `compute()`."""

    def __init__(self, compute: Callable[[], object]) -> None:
        self._compute = compute

    def __missing__(self, key: str) -> object:
        return self._compute()


def computed(compute: Callable[[], object]) -> Capture:
    return Capture(_Computed(compute), "value", compute())


def code_of(function: FunctionType) -> Capture:
    """Tools that reload modules replace a function's code in place."""
    return computed(lambda: function.__code__)


def lookup(holder: Mapping[Any, Any] | CellType, key: Any) -> Any:
    if not isinstance(holder, CellType):
        return holder[key] if isinstance(holder, _Computed) else holder.get(key, MISSING)
    try:
        return holder.cell_contents
    except ValueError:
        return MISSING


def _chains(node: ast.AST) -> Iterator[Chain]:
    steps: list[Any] = []
    while isinstance(node, ast.Attribute | ast.Subscript):
        if not isinstance(node.ctx, ast.Load):
            steps = [None]  # the object is written to, and not read as a whole
        elif isinstance(node, ast.Attribute):
            steps.insert(0, node.attr)
        elif isinstance(node.slice, ast.Constant):
            steps.insert(0, (node.slice.value,))
        else:
            steps = []
        if isinstance(node, ast.Subscript):
            yield from _chains(node.slice)
        node = node.value
    if not isinstance(node, ast.Name):
        for child in ast.iter_child_nodes(node):
            yield from _chains(child)
    elif isinstance(node.ctx, ast.Load):
        yield (node.id, *steps)


@functools.lru_cache(maxsize=1024)
def _reads(code: CodeType, found: source.Source | None) -> list[Chain]:
    """The chains that start at a global or at a closure variable."""
    names = {name for part in source.nested(code) for name in part.co_names}
    names = names - {*code.co_varnames, *code.co_cellvars} | set(code.co_freevars)
    if found is None:
        return [(name, None) for name in sorted(names)]
    body = found.definition.body
    chains = (c for node in (body if isinstance(body, list) else [body]) for c in _chains(node))
    return [chain for chain in dict.fromkeys(chains) if chain[0] in names]


def captured(function: FunctionType) -> list[Capture]:
    """The globals and closure variables that the function reads, and the parts it takes of them."""
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or ()))
    captures: list[Capture] = []
    for name, *steps in _reads(function.__code__, source.find(function)):
        if name in cells or name in function.__globals__:
            captures += _follow(cells.get(name, function.__globals__), name, steps)
    return captures


def counter(capture: Capture) -> Capture:
    """Holds at whatever value a trace has left, or else two kernels would make each other stale."""
    holder, key, place = capture.holder, capture.key, (id(capture.holder), capture.key)
    _counts[place] = capture.value
    return computed(lambda: lookup(holder, key) is _counts[place])


def _follow(holder: Mapping[Any, Any] | CellType, key: Any, steps: list[Any]) -> Iterator[Capture]:
    value = lookup(holder, key)
    step = steps[0] if steps else MISSING
    whole = step in _READS_WHOLE or (isinstance(step, tuple) and type(value) is list)
    keeps_contents = whole and type(value) in (list, dict) and _is_data(value)
    inner = _holder_of(value, step)
    escapes = step is not None and inner is None and not keeps_contents
    if isinstance(value, list | dict | set | deque):
        # A kernel that appends to a list does not depend on it.
        escapes &= whole or isinstance(step, tuple) or not hasattr(type(value), str(step))
    elif isinstance(value, numpy.ndarray | torch.Tensor):
        escapes &= step not in METADATA
    yield Capture(holder, key, value, copy.deepcopy(value) if keeps_contents else None, escapes)
    if inner is not None:
        own = getattr(value, "__dict__", None)
        if isinstance(step, str) and isinstance(own, dict) and step not in own:
            yield Capture(own, step, MISSING)  # which would hide the class's
        yield from _follow(inner, step[0] if isinstance(step, tuple) else step, steps[1:])


def _holder_of(value: Any, step: Any) -> Mapping[Any, Any] | None:
    """The mapping from which the step plainly takes its result."""
    if isinstance(step, tuple):
        return value if isinstance(value, dict) else None
    if not isinstance(step, str) or is_librarys_module(value):
        return None
    for owner in (value, *(value if isinstance(value, type) else type(value)).__mro__):
        fields = getattr(owner, "__dict__", None)
        if isinstance(fields, Mapping) and step in fields:
            is_bound = hasattr(fields[step], "__get__")  # a method or a property
            is_plain_field = not is_bound or (owner is value and not isinstance(value, type))
            return fields if is_plain_field else None
    return None


def is_librarys_module(value: object) -> bool:
    return isinstance(value, ModuleType) and is_library(getattr(value, "__file__", None) or "")

"""The containers that some code can reach, and what they hold."""

from __future__ import annotations

import functools
import operator
from collections import deque
from collections.abc import Hashable, Iterable, Iterator, Mapping
from types import FunctionType, MethodType
from typing import Any

from pypto.frontend import source
from pypto.frontend.captures import is_library
from pypto.frontend.items import entries
from pypto.frontend.names import Deferred
from pypto.frontend.targets import get, mentioned
from pypto.language.tensor import Tensor

MAX_CONTAINERS, MAX_ITEMS = 256, 1024
_MAX_DEPTH = 4  # at which a tensor counts as part of a value
_SIMPLE = frozenset({int, float, bool, str, type(None), Tensor})

Contents = dict[Hashable, Any]
Named = Iterable[tuple[str, Any]]


def contents(holder: Any) -> Contents:
    return dict(holder if isinstance(holder, Mapping) else enumerate(holder))


def _values(holder: Any) -> list[Any]:
    return list(holder.values() if isinstance(holder, Mapping) else holder)


def still_holds(holder: Any, old: Contents) -> bool:
    return len(now := _values(holder)) == len(old) and all(map(operator.is_, now, old.values()))


def containers(roots: Named) -> Iterator[tuple[str, Any]]:
    """The nearest mutable ones, each under a name of its own that is the same in every trace."""
    waiting, seen, names = deque(roots), set[int](), set[str]()
    while waiting and len(seen) < MAX_CONTAINERS:
        name, value = waiting.popleft()
        value = value.result if isinstance(value, Deferred) else value
        if id(value) in seen or str(type(value).__module__).startswith("pypto."):
            continue
        if isinstance(value, MethodType):
            waiting += (name, value.__self__), (name, value.__func__)
        elif type(value) is functools.partial:
            waiting += ((name, x) for x in (value.func, *value.args, *value.keywords.values()))
        elif isinstance(value, FunctionType):
            if not is_library(value.__code__.co_filename):
                seen.add(id(value))
                waiting += _variables(name, value)
        elif (holder := entries(value)) != () and len(holder) <= MAX_ITEMS:
            seen.add(id(value))
            while name in names:
                name += "'"
            names.add(name)
            if not _SIMPLE.issuperset(map(type, _values(holder))):
                items = contents(holder).items()
                waiting += ((f"{name}[{k!r}]", x) for k, x in items if type(x) not in _SIMPLE)
            if not isinstance(holder, tuple):
                yield name, holder


def _variables(name: str, function: FunctionType) -> Named:
    yield from ((inner, get(cell)) for inner, cell in mentioned(function).values())
    defaults = *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()
    yield from ((name, default) for default in defaults)
    used = (inner for part in source.nested(function.__code__) for inner in part.co_names)
    yield from ((x, function.__globals__[x]) for x in used if x in function.__globals__)


def tensors_in(value: object, depth: int = _MAX_DEPTH) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif depth and type(value) not in _SIMPLE and len(holder := entries(value)) <= MAX_ITEMS:
        for item in _values(holder):
            yield from tensors_in(item, depth - 1)


def has_tensor(value: object) -> bool:
    return next(tensors_in(value), None) is not None


class Snapshot:
    """Lets a kernel be traced again from the same start.

    Beyond its arguments, only holders of tensors are put back: other threads may be using the rest.
    """

    def __init__(self, kernel: object, arguments: Named) -> None:
        self._arguments = [(x, contents(x)) for _, x in containers(arguments)]
        self._others = [(x, contents(x)) for _, x in containers([("", kernel)])]

    def counted(self) -> set[tuple[int, Hashable]]:
        """The places of the integers that have changed since."""
        return {
            (id(holder), key)
            for holder, old in self._others
            if not still_holds(holder, old)
            for key in _differences(old, contents(holder))
            if type(old.get(key)) is int
        }

    def restore(self) -> None:
        for holder, old in self._arguments:
            _put_back(holder, old, _differences(old, contents(holder)))
        for holder, old in self._others:
            keys = _differences(old, now := contents(holder))
            if any(has_tensor((old.get(key), now.get(key))) for key in keys):
                _put_back(holder, old, keys)


def _differences(old: Contents, now: Contents) -> list[Hashable]:
    return [key for key in old | now if old.get(key, old) is not now.get(key, now)]


def _put_back(holder: Any, old: Contents, keys: list[Hashable]) -> None:
    for key in reversed(keys):
        if key not in old:
            del holder[key]
    for key in filter(old.__contains__, keys):
        if isinstance(holder, Mapping) or key < len(holder):  # type: ignore[operator]
            holder[key] = old[key]
        else:
            holder.append(old[key])

"""Numbers from outside a kernel that are guarded by their type, and not by their value.

Such an *open* number is a copy that only this trace has, so it is known by its identity. Arithmetic
on it gives another, whose path is the formula. The guards evaluate those, and the launch passes the
ones that have reached a tile:

    if not (type(v1) is k1): return False       # lr
    v2 = v1 > k2                                # assert lr > 0
    if not (v2 is k3): return False
    v3 = k4 - v1                                # x * (1 - lr)

Any other use *fixes* the number, which adds the guard on its value. An open float escapes as any
object from outside does, so the hooks that keep those from going stale see all such uses.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from pypto.frontend.jit import library
from pypto.frontend.jit.guards import plain
from pypto.frontend.jit.guards.builder import GuardBuilder, Path
from pypto.language import floats
from pypto.language.unknown import Unknown

FLOATS = frozenset({float, np.float16, np.float32, np.float64})

_MOST = 128  # open numbers in a trace, since each costs every launch a little
_MOST_INTS = 16  # Beyond these, an int is more likely a size than part of a formula.
_LONGEST = 16  # of the tuples, lists and dicts whose floats are opened together
_PACKAGES = "builtins", "math", "numpy", "operator"
_SIGNS = {"add": "+", "sub": "-", "mul": "*", "truediv": "/", "lt": "<", "le": "<="}
_SIGNS |= {"gt": ">", "ge": ">=", "eq": "==", "ne": "!="}
# These are quicker than a call, and the types of the operands decide that of the result.
_TEMPLATES: dict[object, str] = {operator.neg: "-{}"} | {
    function: f"{{}} {sign} {{}}"
    for name, sign in _SIGNS.items()
    for prefix in ("", "i")
    if (function := getattr(operator, prefix + name, None))
}


@dataclass
class History:
    """What the traces of one kernel have read, which decides the numbers that the next leaves open.

    A float that comes with the arguments always is. A global is more likely a true constant, from
    which the compiler may gain, so it is open only once it has changed. The same goes for an int,
    such as a count of steps, in a kernel that has open floats.
    """

    first: dict[str, Hashable] = field(default_factory=dict)  # by the name of the path
    has_floats: bool = False

    def opens(self, path: Path, value: object) -> bool:
        has_changed = self.first.setdefault(path.name, token := plain.token(value)) != token
        if type(value) is int:
            return has_changed and self.has_floats
        return has_changed or path.from_argument


class OpenInt(int):
    """Python has one object for each small int, so a copy needs a class of its own."""

    __slots__ = ()

    def __int__(self) -> int:
        return int(floats.watcher.get().fix(self).real)

    def __reduce__(self) -> tuple[type, tuple[int]]:
        return int, (int(self),)


class _Number(NamedTuple):
    copy: Any  # Holding it keeps its id unique.
    value: Any
    path: Path
    ints: frozenset[int]  # the ids of the open ints from outside that it stems from


class OpenNumbers(floats.Watcher):
    def __init__(self, guards: GuardBuilder, history: History | None) -> None:
        """Without a `history` all numbers are constants."""
        self._guards, self._history = guards, history
        self._open: dict[int, _Number] = {}
        self._tuples: dict[int, tuple[object, object]] = {}  # each copy, and its original
        self._results: dict[Hashable, Any] = {}  # by the function and its operands
        self._fixed: set[int] = set()
        self._fixes_all, self._int_steps = False, 0

    def __bool__(self) -> bool:
        return bool(self._open)

    def is_open(self, value: object) -> bool:
        return id(value) in self._open

    def original(self, value: object) -> object:
        """The very object that Python would have had in place of a copy."""
        found = self._open.get(id(value)) or self._tuples.get(id(value))
        return found[1] if found else value

    def for_identity(self, a: object, b: object) -> tuple[object, object]:
        """The operands for an `is`. Only its value can tell a number from another of its type."""
        first, second = self.original(a), self.original(b)
        if a is not b and type(first) is type(second):
            self.fix((a, b))
        return first, second

    def may_open_some(self, items: Collection[object]) -> bool:
        """Whether it is worth guarding the items of a container one by one."""
        is_short = bool(self._history) and len(items) <= _LONGEST
        return is_short and not FLOATS.isdisjoint(map(type, items))

    def opened(self, path: Path, value: Any) -> Any:
        """Guards a plain value, and gives what the kernel is to get for it."""
        kind, guards, history = type(value), self._guards, self._history
        if kind is tuple and self.may_open_some(value):
            guards.require_type(path, tuple)
            guards.require_equal(Path(f"len({path.name})", "len({})", [path]), len(value))
            paths = (Path(f"{path.name}[{k}]", f"{{}}[{k}]", [path]) for k in range(len(value)))
            copy = tuple(map(self.opened, paths, value))
            self._tuples[id(copy)] = copy, value
            return copy
        may_open = (kind in FLOATS or kind is int) and len(self._open) < _MOST
        if may_open and history and history.opens(path, value):
            guards.require_class(path, kind)
            return self._add(value, path, None)
        guards.require_equal(path, value)
        return value

    def _add(self, value: Any, path: Path, ints: frozenset[int] | None) -> Any:
        is_int = type(value) is int
        copy = OpenInt(value) if is_int else operator.neg(-value)
        if ints is None:
            ints = frozenset([id(copy)] if is_int else [])
        self._open[id(copy)] = _Number(copy, value, path, ints)
        return copy

    def can_compute(self, function: object, operands: Iterable[object]) -> bool:
        """Whether the call is one for `compute`."""
        is_pure = library.effect(function) is library.Effect.WHOLE
        is_free = library.package(function) in _PACKAGES and library.receiver(function) is None
        return is_pure and is_free and all(map(is_number, operands))

    def compute(self, function: Callable[..., Any], *operands: Any) -> Any:
        inputs = [self._open[id(x)] for x in operands if id(x) in self._open]
        if not (inputs and all(map(is_number, operands))):
            return function(*map(self.fix, operands))
        if function is float and type(operands[0]) is float:
            return operands[0]
        key = function, *(id(x) if self.is_open(x) else _token(x) for x in operands)
        if key in self._results:
            return self._results[key]
        if not self._has_room(inputs):
            return function(*map(self.fix, operands))
        result = None
        try:
            result = function(*map(self.original, operands))
        finally:
            # The kernel may catch an exception, or get an object that guards cannot compare.
            for operand in () if is_number(result) else operands:
                self.fix(operand)
        if is_number(result):
            result = self._results[key] = self._result(function, operands, inputs, result)
        return result

    def _has_room(self, inputs: list[_Number]) -> bool:
        if all(type(x.value) is int for x in inputs):
            self._int_steps += 1
            if self._int_steps > _MOST_INTS:
                return False
        return len(self._open) < _MOST

    def _result(
        self, function: Any, operands: Iterable[object], inputs: list[_Number], result: Any
    ) -> Any:
        """A float stays open, as does an int that stems from ints. Anything else is guarded."""
        guards, paths = self._guards, [*map(self._path, operands)]
        names = [x.name for x in paths]
        if template := _TEMPLATES.get(function):
            path = Path(f"({template.format(*names)})", template, paths)
        else:
            name = f"{function.__name__}({', '.join(names)})"
            path = Path(name, f"{{}}({'{}, ' * len(paths)})", [guards.constant(function), *paths])
        kind = type(result)
        if not (kind in FLOATS or (kind is int and all(type(x.value) is int for x in inputs))):
            guards.require_equal(path, result)
            return result
        if not template:
            guards.require_class(path, kind)
        guards.evaluate(path)  # If it raises for another value, so must the kernel.
        return self._add(result, path, frozenset().union(*(x.ints for x in inputs)))

    def _path(self, number: object) -> Path:
        if found := self._open.get(id(number)):
            return found.path
        return Path(repr(number), "", (), self._guards.constant(number).variable)

    def fix(self, value: Any) -> Any:
        """A tuple or a slice is fixed part by part. An int comes back as one of Python's own."""
        if number := self._open.get(id(value)):
            if id(value) not in self._fixed:
                self._fixed.add(id(value))
                self._guards.require_equal(number.path, number.value)
            return number.value if type(value) is OpenInt else value
        if self._open and type(value) in (tuple, slice):
            for part in value if type(value) is tuple else (value.start, value.stop, value.step):
                self.fix(part)
        return value

    def fix_int(self, value: object) -> Any:
        return self.fix(value) if type(value) is OpenInt else value

    def fix_all(self) -> None:
        """For a trace in which code that is not observed may get at any of them."""
        self._fixes_all = True

    def finish(self, passed: Iterable[float]) -> list[Path]:
        """Gives the paths of the floats that a launch passes. Ints are open only for their sake."""
        passed = list(passed)
        needed = set[int]().union(*(self._open[id(x)].ints for x in passed if self.is_open(x)))
        for key, number in self._open.items():
            if self._fixes_all or (key in number.ints and key not in needed):
                self.fix(number.copy)
        if self._history and passed:
            self._history.has_floats = True
        return [*map(self._path, passed)]


def is_number(value: object) -> bool:
    """Whether it is a real number, whose arithmetic is none of the user's."""
    is_real = isinstance(value, int | float | np.integer | np.floating | np.bool_)
    return is_real and not isinstance(value, Unknown) and bool(library.package(type(value)))


def _token(constant: Any) -> tuple[object, ...]:
    return type(constant), repr(constant), getattr(constant, "whole", None)

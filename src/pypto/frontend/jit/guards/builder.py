"""Guards: the generated function that checks whether a trace is still valid.

An object from outside a kernel is known by the path along which the trace reached it. The function
follows the same paths from the kernel and its arguments, and compares what it finds:

    def holds(v0, v1):                            # the kernel, and its argument `config`
        if not (v0.__code__ is k0): return False
        if not (type(v1) is k1()): return False   # `k1` is a weak reference
        v2 = v1.scale
        if not (v2 is k2 or type(v2) is k3 and v2 == k2): return False
        return True

So guards hold for any objects that would give the same trace, and keep none of them alive.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from types import CodeType, FunctionType
from typing import Any

from pypto.frontend.jit import library
from pypto.frontend.jit.guards import plain

_LONGEST_NAME = 120


@dataclass(eq=False, slots=True)
class Path:
    """An expression, in which each `{}` stands for one of `operands`."""

    name: str  # how reports spell it
    template: str
    operands: Sequence[Path] = ()
    variable: str = ""  # It gets one when a guard first needs it.
    from_argument: bool = False  # whether it begins at an argument of the call

    def __post_init__(self) -> None:
        self.from_argument |= any(x.from_argument for x in self.operands)
        if len(self.name) > _LONGEST_NAME:
            self.name = f"{self.name[: _LONGEST_NAME // 2]}…{self.name[-_LONGEST_NAME // 3 :]}"


class Check:
    """Statements that return False unless all guards hold. A launcher has them inline.

    The `parameters` are the kernel and its non-tensor arguments. An exception counts as False.
    The statements leave the floats that a launch passes in the variables `floats`.
    """

    def __init__(
        self, parameters: list[str], lines: list[str], constants: dict[str, Any], floats: list[str]
    ) -> None:
        self.parameters, self.lines, self.constants = parameters, lines, constants
        self.floats = floats
        self._run = self._function([*lines, f"return [{', '.join(floats)}]"], "False")

    def holds(self, *roots: object) -> bool:
        return self.passed(roots) is not None

    def passed(self, roots: Sequence[object]) -> list[float] | None:
        """The floats for a launch, or None unless the guards hold."""
        return None if (floats := self._run(*roots)) is False else floats

    def first_failure(self, roots: Sequence[object]) -> int:
        """The index of the first line that fails."""
        lines = (x.replace("return False", f"return {k}") for k, x in enumerate(self.lines))
        line = "error.__traceback__.tb_lineno - 3"
        return int(self._function([*lines, "return 0"], line)(*roots))

    def visited(self, roots: Sequence[object]) -> list[object]:
        """The objects along the paths, as far as the guards hold."""
        lines = [x.replace("return False", "return locals()") for x in self.lines]
        return list(self._function([*lines, "return locals()"], "locals()")(*roots).values())

    def _function(self, lines: list[str], on_error: str) -> Callable[..., Any]:
        body = "".join(f"\n  {line}" for line in lines)
        head = f"def check({', '.join(self.parameters)}):\n try:"
        return generate(
            f"{head}{body}\n except Exception as error: return {on_error}", self.constants
        )


@dataclass(frozen=True, eq=False)
class Guards:
    """The conditions under which a trace may be used again.

    Without a `check` the trace serves one launch only, and `reason` says why.
    """

    check: Check | None = None
    reason: str = ""
    expected: dict[str, object] = field(default_factory=dict)  # by name, for `openpto explain`


class GuardBuilder:
    def __init__(self) -> None:
        self._constants: dict[str, Any] = {}
        self._spelt: dict[int, Path] = {}
        self._parameters: list[str] = []
        self._lines: list[str] = []
        self._variables = 0
        self._names: list[str] = []  # of what each line reads
        self._expected: dict[str, object] = {}
        self.only_arguments = False  # All that no argument leads to is known never to change.

    def parameter(self, name: str, is_argument: bool = False) -> Path:
        self._parameters.append(variable := self._new_variable())
        return Path(name, "", (), variable, is_argument)

    def constant(self, value: object) -> Path:
        if (path := self._spelt.get(id(value))) is None:
            self._constants[variable := f"k{len(self._constants)}"] = value
            path = self._spelt[id(value)] = Path("", "", (), variable)
        return path

    def reference(self, name: str, value: object) -> Path:
        """A path to this very object. It leads to None once an object of the user's has died."""
        if _is_permanent(value):
            return Path(name, "", (), self.constant(value).variable)
        return Path(name, "{}()", [self.constant(weakref.ref(value))])

    def require(self, name: str, expected: object, template: str, *operands: Path) -> None:
        if self.only_arguments and not any(x.from_argument for x in operands):
            return
        condition = template.format(*map(self._variable, operands))
        self._names.append(name)
        self._expected.setdefault(name, expected)
        self._lines.append(f"if not ({condition}): return False")

    def require_equal(self, path: Path, value: Any) -> None:
        """The path must lead to a plain value that is interchangeable with this one."""
        kind, operands = type(value), [path, self.constant(value)]
        if value is None or value is plain.MISSING or kind is bool:
            template = "{0} is {1}"
        elif kind in plain.EXACT or (kind is float and abs(value) > 0):
            template = "{0} is {1} or type({0}) is {2} and {0} == {1}"
            operands.append(self.constant(kind))
        else:
            template = "{0} is {1} or type({0}) is {2} and {3}({0}) == {4}"
            operands += [self.constant(x) for x in (kind, plain.token, plain.token(value))]
        self.require(path.name, value, template, *operands)

    def require_identity(self, path: Path, value: object) -> None:
        template = "{} is {}" if _is_permanent(value) else "{} is {} is not None"
        self.require(path.name, Identity(id(value)), template, path, self.reference("", value))

    def require_type(self, path: Path, kind: type) -> None:
        self.require(
            path.name, Identity(id(kind)), "type({}) is {}", path, self.reference("", kind)
        )

    def require_class(self, path: Path, kind: type) -> None:
        """The same for a number, which a report is not to take for a value that has changed."""
        name = f"the type of {path.name}"
        self.require(name, kind.__name__, "type({}) is {}", path, self.constant(kind))

    def evaluate(self, path: Path) -> None:
        """The path must lead to any value."""
        self._variable(path)

    def finish(self, roots: Sequence[object], floats: Sequence[Path]) -> Guards:
        """The guards, provided that they hold now: a trace may have changed what it had read."""
        variables = [*map(self._variable, floats)]
        check = Check(self._parameters, self._lines, self._constants, variables)
        if check.holds(*roots):
            return Guards(check, "", self._expected)
        return self.abandon(f"{self._names[check.first_failure(roots)]} changes while it is traced")

    def abandon(self, reason: str) -> Guards:
        return Guards(None, reason, self._expected)

    def _new_variable(self) -> str:
        self._variables += 1
        return f"v{self._variables - 1}"

    def _variable(self, path: Path) -> str:
        if not path.variable:
            expression = path.template.format(*map(self._variable, path.operands))
            path.variable = self._new_variable()
            self._names.append(path.name)
            self._lines.append(f"{path.variable} = {expression}")
        return path.variable


@dataclass(frozen=True)
class Identity:
    """What a report knows of a value that it cannot show."""

    key: object


def _is_permanent(value: object) -> bool:
    """Whether a strong reference to the value can keep nothing of the user's alive."""
    if isinstance(value, FunctionType) and value.__closure__:
        return False
    is_definition = isinstance(value, library.DEFINITIONS) or library.is_routine(value)
    return (is_definition and bool(library.package(value))) or not type(value).__weakrefoffset__


def generate(text: str, names: dict[str, Any]) -> Callable[..., Any]:
    """The function that the text defines, with `names` as its globals."""
    # The interpreter specialises code for one set of globals, so each function gets a copy.
    return FunctionType(_compiled(text).replace(), names)


@functools.lru_cache(maxsize=256)
def _compiled(text: str) -> CodeType:
    module = compile(text, f"{__file__}:generated", "exec")
    return next(part for part in module.co_consts if isinstance(part, CodeType))

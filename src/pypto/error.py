"""The errors of the language, and how they reach the user.

An error that leaves a kernel quotes the user's line, and its traceback has none of our frames.
To see them, run Python in development mode (`PYTHONDEVMODE=1`).
"""

from __future__ import annotations

import ast
import copy
import difflib
import dis
import enum
import functools
import itertools
import linecache
import os
import re
import sys
import traceback
import warnings
from collections.abc import Callable, Iterable
from types import FrameType, TracebackType
from typing import Any, NamedTuple, NoReturn, ParamSpec, Self, TypeVar

__all__ = [
    "FeError",
    "ParserError",
    "PassError",
    "PyptoError",
    "PyptoGeneralError",
    "PyptoRtError",
    "RenderedParserError",
    "VerifyError",
]

P = ParamSpec("P")
R = TypeVar("R")

_PACKAGE_DIR = os.path.dirname(__file__) + os.sep
_LIBRARIES = sys.stdlib_module_names | {"llvmlite", "ml_dtypes", "numpy", "torch"}
# A scalar must print so, but an error is to speak the user's language.
_DYNAMIC_AXIS = re.compile(r"RUNTIME_GetInputShapeDim\(ARG_(\w+),(\d+)\)")


class ExternalError(enum.IntEnum):
    """The kind of a mistake. An error's code is `0xF00000` plus one of these."""

    INVALID_TYPE = 1
    INVALID_VAL = 2
    RUNTIME_ERROR = 3
    NAME_ERROR = 4
    NOT_IMPLEMENTED_ERROR = 5
    KEY_ERROR = 6
    INVALID_OPERATION = 7
    OUT_OF_RANGE = 8
    BAD_FD = 9
    DYNAMIC_SHAPE_COMPUTE_UNSUPPORTED = 10
    UNKNOWN = COMMON_EXTERNAL_ERROR = 0xFFFF


_KINDS: dict[type, ExternalError] = {
    TypeError: ExternalError.INVALID_TYPE,
    ValueError: ExternalError.INVALID_VAL,
    RuntimeError: ExternalError.RUNTIME_ERROR,
    NameError: ExternalError.NAME_ERROR,
    NotImplementedError: ExternalError.NOT_IMPLEMENTED_ERROR,
    KeyError: ExternalError.KEY_ERROR,
    IndexError: ExternalError.OUT_OF_RANGE,
}


def _code(cause: str | BaseException) -> int:
    if isinstance(cause, PyptoError):
        return cause.code
    kinds = (_KINDS[base] for base in type(cause).__mro__ if base in _KINDS)
    return next(kinds, ExternalError.UNKNOWN)


class Span(NamedTuple):
    """Part of a line of the user's program. Columns count UTF-8 bytes, as in `ast`."""

    file: str
    line: int
    start: int | None = None
    end: int | None = None

    def excerpt(self) -> str:
        """The position and, if the source is available, the line with the part marked."""
        heading = f"{self.file}:{self.line}:"
        source = linecache.getline(self.file, self.line).rstrip().encode()
        if not source:
            return heading
        indent = len(source) - len(source.lstrip())
        start = max(self.start or 0, indent)
        before = source[indent:start].decode(errors="ignore")
        marked = source[start : self.end].decode(errors="ignore")
        marker = " " * len(before) + "^" * max(len(marked), 1)
        return f"{heading}\n    {source[indent:].decode()}\n    {marker}"


class PyptoError(Exception):
    """The base of the language's errors. `msg` is a text, or an exception to wrap."""

    node: ast.AST | None = None
    span: Span | None = None

    def __init__(self, code: int, msg: str | BaseException) -> None:
        self.code = 0xF00000 | code
        text = _DYNAMIC_AXIS.sub(r"\1.shape[\2]", str(msg))
        if isinstance(msg, PyptoError):
            self.span = msg.span
        if "ErrCode" not in text:
            kind = f"{type(msg).__name__}: " if isinstance(msg, BaseException) else ""
            text = f"ErrCode: {self.code:X}, {kind}{text}"
        super().__init__(text)

    @staticmethod
    def of(exception: BaseException) -> PyptoError:
        """The plain error whose code follows from the class of `exception`."""
        return PyptoError(_code(exception), exception)

    def at(self, span: Span) -> Self:
        """Ends the text with an excerpt of `span`, unless it has one already."""
        if self.span is None:
            self.span, self.args = span, (f"{self}\n{span.excerpt()}",)
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        # The constructors do not take `args`, which copying and pickling would give them.
        return _rebuild, (type(self), self.args), self.__dict__


def _rebuild(cls: type[PyptoError], args: tuple[object, ...]) -> PyptoError:
    return cls.__new__(cls, *args)


class ParserError(PyptoError):
    """The source of a kernel is refused at the syntax tree's `node`."""

    def __init__(self, node: ast.AST | None, msg: str | BaseException) -> None:
        super().__init__(_code(msg), msg)
        self.node = node


class RenderedParserError(ParserError):
    """A `ParserError` whose excerpt has been printed."""


class PyptoGeneralError(PyptoError):
    """An error whose code follows from the exception that it wraps."""

    def __init__(self, msg: str | BaseException) -> None:
        super().__init__(_code(msg), msg)


class FeError(PyptoGeneralError):
    """A kernel, its arguments or its options are invalid."""


class FeValueError(FeError, ValueError):
    """An `FeError` that programs also catch as the built-in class, as they do the next two."""


class FeRuntimeError(FeError, RuntimeError):
    pass


class FeAssertionError(FeError, AssertionError):
    pass


class PyptoRtError(PyptoGeneralError):
    """A launch is invalid."""


class RtAssertionError(PyptoRtError, AssertionError):
    """An `assert` of the kernel has failed in a launch."""


class PassError(PyptoGeneralError):
    """A compiler pass, or its configuration, failed."""


class VerifyError(PyptoGeneralError):
    """A request for verification is invalid."""


def suggestion(name: str, known: Iterable[str]) -> str:
    """A line of help that names what is nearest to an unknown name, or nothing."""
    names = [x for x in known if not x.startswith("_") or name.startswith("_")]
    # The case of the letters only decides between names that differ in nothing else.
    folded = difflib.get_close_matches(name.lower(), map(str.lower, names), 1, 0)
    nearest = difflib.get_close_matches(name, [x for x in names if x.lower() in folded], 1, 0)
    return f"\nhelp: did you mean {nearest[0]!r}?" if nearest else ""


def unknown_keyword(function: str, keyword: str, known: Iterable[str]) -> TypeError:
    """Python's own error for such a call, with a `suggestion`."""
    text = f"{function}() got an unexpected keyword argument {keyword!r}"
    return TypeError(text + suggestion(keyword, known))


def unknown_names(module: str) -> Callable[[str], NoReturn]:
    """A `__getattr__` for the module of this name, whose error has a `suggestion`."""

    def __getattr__(name: str) -> NoReturn:
        own = vars(sys.modules[module])
        names = own["__dir__"]() if "__dir__" in own else own.get("__all__", own)
        advice = "" if name.startswith("__") else suggestion(name, names)
        # An import would replace an AttributeError with its own text, or else find a submodule.
        if _is_importing() and f"{module}.{name}" not in sys.modules:
            raise ImportError(f"cannot import name {name!r} from {module!r}{advice}", name=module)
        raise AttributeError(f"module {module!r} has no attribute {name!r}{advice}")

    return __getattr__


def _is_importing() -> bool:
    """Whether `from ... import` is what has called a module's `__getattr__`."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code.co_name == "__getattr__":
        frame = frame.f_back
    return frame is not None and dis.opname[frame.f_code.co_code[frame.f_lasti]] == "IMPORT_FROM"


__getattr__ = unknown_names(__name__)


_warned: dict[str, dict[Any, Any]] = {}  # for each file, so that a line warns once


def warn(text: str, position: tuple[str, int] | None) -> None:
    """Gives a Python warning at a line of the user's."""
    file, line = position or ("", 0)
    warnings.warn_explicit(text, UserWarning, file, line, registry=_warned.setdefault(file, {}))


Wrapper = Callable[[Exception], PyptoError]


def for_user(caught: Exception, wrapper: Wrapper) -> PyptoError:
    """`caught` as the user should see it: with their line quoted, and only their frames.

    A `PyptoError` keeps its class, and `wrapper` wraps anything else.
    """
    if wrapper is FeError and isinstance(caught, AssertionError):
        wrapper = FeAssertionError
    error = copy.copy(caught) if isinstance(caught, PyptoError) else wrapper(caught)
    if isinstance(caught, AttributeError) and caught.name and _is_our_object(caught.obj):
        advice = "" if "\nhelp: " in str(caught) else suggestion(caught.name, dir(caught.obj))
        error.args = (f"{error}{advice}",)
    if span := user_span(caught):
        error.at(span)
    if sys.flags.dev_mode:
        error.__cause__ = caught
    else:
        cause = caught.__cause__
        steps = traceback.walk_tb(cause.__traceback__ if cause else None)
        error.__cause__ = None if any(_is_ours(frame) for frame, _ in steps) else cause
    shown = None
    for step in reversed(_user_steps(caught)):
        shown = TracebackType(shown, step.tb_frame, step.tb_lasti, step.tb_lineno)
    return error.with_traceback(shown)


def boundary(wrapper: Wrapper) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Decorates an entry point, so that whatever it raises comes out through `for_user`.

    An `__exit__` decorated so reports the exception of its block by raising it again.
    """

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        @functools.wraps(function)
        def guarded(*args: P.args, **kwargs: P.kwargs) -> R:
            try:
                return function(*args, **kwargs)
            except Exception as caught:
                error = for_user(caught, wrapper)
                shown = error.__traceback__
                try:
                    raise error
                finally:
                    # Raising put this frame on the traceback; leaving `finally` does not.
                    error.__traceback__ = shown

        return guarded

    return decorate


def _catch_and_wrap_error(what: str) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Decorates a function, so that it raises only `PyptoError`s, which say `what` failed."""

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        def wrapper(caught: Exception) -> PyptoError:
            error = PyptoGeneralError(caught)
            error.args = (f"{error}\nFailed to {what} '{function.__name__}'.",)
            return error

        return boundary(wrapper)(function)

    return decorate


def user_span(caught: BaseException) -> Span | None:
    """The user's innermost expression that raised `caught`, or else their current call."""
    if steps := _user_steps(caught):
        return _span(steps[-1].tb_frame, steps[-1].tb_lasti, steps[-1].tb_lineno)
    callers = (step for step in traceback.walk_stack(sys._getframe()) if is_users_frame(step[0]))
    return next((_span(frame, frame.f_lasti, line) for frame, line in callers), None)


def _span(frame: FrameType, instruction: int, line: int) -> Span:
    positions = itertools.islice(frame.f_code.co_positions(), max(instruction, 0) // 2, None)
    _, last_line, start, end = next(positions)
    return Span(frame.f_code.co_filename, line, start, end if last_line == line else None)


def _user_steps(caught: BaseException) -> list[TracebackType]:
    steps, step = [], caught.__traceback__
    while step is not None:
        if is_users_frame(step.tb_frame):
            steps.append(step)
        step = step.tb_next
    return steps


def _is_our_object(owner: object) -> bool:
    """Our modules make their own suggestions."""
    return str(getattr(owner, "__module__", "")).startswith("pypto.")


def _is_ours(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(_PACKAGE_DIR)


def is_users_frame(frame: FrameType) -> bool:
    if _is_ours(frame):
        return False
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    is_generated = frame.f_code.co_qualname.startswith("__create_fn__.")  # by `dataclasses`
    is_generated |= frame.f_code.co_filename.startswith("<eval_with_key>")  # by `torch.fx`
    return not is_generated and package not in _LIBRARIES

"""The list of torch's functions, and the record of the lines that spell something as torch does."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, cast

from pypto.language import trace
from pypto.language.calls import F
from pypto.language.calls import public as _public
from pypto.language.extensions import Extension
from pypto.language.observing import shown

NAMES: list[str] = []

_is_inside = ContextVar("is_inside", default=False)


def note(name: str) -> None:
    if (now := trace.active()) and not _is_inside.get():
        now.uses(Extension.TORCH_SPELLING, name)


@contextmanager
def spelling(name: str) -> Iterator[None]:
    """Records the user's use of `name`, but not what that is composed of."""
    note(name)
    token = _is_inside.set(True)
    try:
        yield
    finally:
        _is_inside.reset(token)


def spelt(name: str) -> Callable[[F], F]:
    """Makes each call of a function a `spelling` of `name`."""

    def decorate(function: F) -> F:
        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> object:
            with spelling(name):
                return function(*args, **kwargs)

        return cast(F, call)

    return decorate


def operation(function: F) -> F:
    """Exports a function as `pypto.<its name>`, and as a method if it takes a tensor first."""
    NAMES.append(function.__name__)
    return _public(spelt(function.__name__)(shown(function)))


def method(function: F) -> F:
    function.__qualname__ = f"Tensor.{function.__name__}"
    return _public(spelt(function.__qualname__)(function))

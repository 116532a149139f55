"""The functions that programs call. A call may be translated before it gets to one."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

from pypto.error import suggestion

F = TypeVar("F", bound=Callable[..., object])

Function = Callable[..., Any]

_translations: dict[str, list[Function]] = {}  # by the qualified name of the function


def translate(name: str, translation: Function) -> None:
    """Puts a translation before the public function of this name, and before its earlier ones.

    It gets the function to call, followed by the program's arguments.
    """
    _translations.setdefault(name, []).append(translation)


def public(function: F) -> F:
    """Marks a function that programs call. An unknown keyword's error names the nearest one."""
    name = function.__qualname__

    @functools.wraps(function)
    def checked(*args: Any, **kwargs: Any) -> object:
        try:
            return function(*args, **kwargs)
        except TypeError:
            known = inspect.signature(function).parameters
            if any(x.kind is x.VAR_KEYWORD for x in known.values()) or kwargs.keys() <= {*known}:
                raise
        keyword = next(keyword for keyword in kwargs if keyword not in known)
        text = f"{name}() got an unexpected keyword argument {keyword!r}"
        raise TypeError(text + suggestion(keyword, known))

    @functools.cache
    def route() -> Function:
        """It is built at the first call, when all of the package has been imported."""
        first: Function = checked
        for translation in _translations.get(name, ()):
            first = functools.update_wrapper(functools.partial(translation, first), function)
        return first

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> object:
        return route()(*args, **kwargs)

    return cast(F, call)

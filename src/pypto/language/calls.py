"""The functions that programs call. A call may be translated before it gets to one."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, cast

from pypto.error import unknown_keyword

F = TypeVar("F", bound=Callable[..., object])

Function = Callable[..., Any]

_translations: dict[str, list[Function]] = {}  # by the qualified name of the function
_keywords: dict[str, list[str]] = {}  # those that only its translations take


def translate(name: str, translation: Function, keywords: Iterable[str] = ()) -> None:
    """Puts a translation before the public function of this name, and before its earlier ones.

    It gets the function to call, followed by the program's arguments, which may have `keywords`.
    """
    _translations.setdefault(name, []).append(translation)
    _keywords.setdefault(name, []).extend(keywords)


def keywords(name: str) -> list[str]:
    """Those that only the translations of a function take."""
    return _keywords.get(name, [])


def rename(name: str, keyword: str, parameter: str | int, note: Callable[[], None]) -> None:
    """Lets a function take `keyword` for a parameter, which is given by its name or position."""

    def translation(function: Function, /, *args: Any, **kwargs: Any) -> Any:
        if keyword in kwargs:
            own = parameters(function)[parameter] if isinstance(parameter, int) else parameter
            if own not in kwargs:
                note()
                kwargs[own] = kwargs.pop(keyword)
        return function(*args, **kwargs)

    translate(name, translation, [keyword])


@functools.cache
def parameters(function: Function) -> list[str]:
    return list(inspect.signature(function).parameters)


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
        given = [x.name for x in known.values() if x.kind is x.POSITIONAL_OR_KEYWORD][: len(args)]
        free = [x.name for x in known.values() if x.kind is not x.VAR_POSITIONAL]
        meant = [x for x in (*free, *keywords(name)) if x not in (*given, *kwargs)]
        raise unknown_keyword(name, keyword, meant or [x for x in free if x != "self"])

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

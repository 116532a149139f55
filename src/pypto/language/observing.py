"""Lets a tool see each call that a kernel makes to the language, and each finished trace."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, Protocol, TypeVar, cast

from pypto.language.calls import public

F = TypeVar("F", bound=Callable[..., object])


class Observer(Protocol):
    interprets: bool  # whether it takes the program's kernels away from the back end

    def call(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """Makes the call. Calls that operations make to each other come here too."""

    def finish(self, traced: Any) -> None:
        """Gets the front end's result, and may give it a `runner`."""


observer: Observer | None = None


def observed(function: F) -> F:
    """Marks a public function, whose calls the observer sees once they are translated."""
    return public(shown(function))


def shown(function: F) -> F:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> object:
        if observer is None:
            return function(*args, **kwargs)
        return observer.call(function, args, kwargs)

    return cast(F, call)

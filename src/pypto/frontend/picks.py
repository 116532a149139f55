"""A name that a run-time branch sets to one of two tensors from before it.

The name gets a variable of its own, like any other. So that it is the same tensor as the one that
was picked, a write to either is followed by a copy to the other.
"""

from __future__ import annotations

import functools
from typing import Any

from pypto.frontend.names import Merged, Side
from pypto.ir.expr import Expr
from pypto.language import trace
from pypto.language.tensor import Tensor
from pypto.language.trace import Point


def is_candidate(side: Side) -> bool:
    """Whether the value is older than the side of the branch, and no parameter."""
    if isinstance(side.merge, Pick):
        return True
    handle = side.handle
    return bool(handle and not handle.made_in(side.point.block) and not handle.is_parameter)


class Pick(Merged):
    def __init__(self, name: str, sides: list[Side], after: Point, condition: Expr) -> None:
        super().__init__(name, sides, after)
        self._trace = trace.current()
        links = [(condition, sides[0]), (1 - condition, sides[1])]
        for is_picked, side in links:
            _on_write(side.merge or side.value, functools.partial(self._copy_from, is_picked, side))
        self.followers = [functools.partial(self._copy_to, *link) for link in links]

    def _settle(self, value: Any, handle: Any = None) -> Any:
        if isinstance(value, Tensor) and all(value is not side.value for side in self.sides):
            value._followers = self.followers
        return super()._settle(value, handle)

    def _copy_from(self, is_picked: Expr, side: Side, visited: set[int]) -> None:
        if self._trace is trace.current():  # the tensor may outlive the kernel
            _copy(side.resolved().value, self.resolve(None), is_picked, visited)

    def _copy_to(self, is_picked: Expr, side: Side, visited: set[int]) -> None:
        _copy(self.result, side.resolved().value, is_picked, visited)


def _on_write(value: Any, follow: Any) -> None:
    if isinstance(value, Pick):
        value.followers.append(follow)
    else:
        tensor = value.result if isinstance(value, Merged) else value
        tensor._followers = [*tensor._followers, follow]


def _copy(source: Any, target: Any, condition: Expr, visited: set[int]) -> None:
    if not (isinstance(source, Tensor) and isinstance(target, Tensor)) or target.id in visited:
        return
    if source._handle.type.matches(target._handle.type):
        with trace.current().when(condition):
            target._target().move(source._handle)
            target._changed(visited)

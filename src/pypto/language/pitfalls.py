"""Lines that PyPTO takes, but that would mean something else in PyTorch.

They keep their meaning in a program of PyPTO's. In a kernel that is written as in PyTorch they are
errors. Which of the two a kernel is may show only in a later line, so the checks wait for its end.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING

import torch

from pypto.error import FeError, Span
from pypto.ir.builder import user_position
from pypto.ir.expr import Expr
from pypto.language import dtypes, trace
from pypto.language.dtypes import DataType
from pypto.language.extensions import Extension
from pypto.language.symbolic import SymbolicScalar
from pypto.language.writes import clock

if TYPE_CHECKING:
    from pypto.language.tensor import Tensor

_SIGNS = (Extension.DYNAMIC_OPERAND, Extension.TORCH_SPELLING)


def _is_pytorchs(uses: Iterable[trace.Use]) -> bool:
    return any(use.extension in _SIGNS for use in uses)


def _at_the_end(check: Callable[[], None]) -> None:
    if (now := trace.current()).takes_whole_tensors and now.foreseen is None:
        now.final_checks.append(lambda: check() if _is_pytorchs(now.extensions) else None)


def require(condition: Callable[[], Expr], text: str) -> None:
    """Has the launch fail at this line. A program of PyPTO's never computes the `condition`."""
    now, position = trace.current(), user_position()
    point = now.revisited or now.here()

    def check() -> None:
        with now.at(point):
            now.require(condition(), text, position)

    if _is_pytorchs(now.foreseen or ()):
        check()
    _at_the_end(check)


def _refuse(error: Exception, unless: Callable[[], bool] = lambda: False) -> None:
    position = user_position()

    def check() -> None:
        if not unless():
            raise FeError(error).at(Span(*position)) if position else FeError(error)

    _at_the_end(check)


def lost_write(op: str) -> RuntimeError:
    text = f"the result of {op} is a copy, so a write to it would not reach its source as in torch"
    advice = "write to the source, as in `out[i:j] = ...`, or to a clone() of this result"
    return RuntimeError(f"{text}\nhelp: {advice}")


def check_written_view(view: Tensor) -> None:
    """A write to a view is meant for its source, unless the view is read afterwards.

    A read in an earlier line counts if a loop brings it round again.
    """
    handle, time = view._handle, clock()
    cell, loop = handle.cell, trace.current().loop_inside(handle.cell.home.block)

    def has_effect() -> bool:
        return handle.cell.aliased or max(cell.last_read, handle.cell.last_read) > time

    if not (loop and loop.encloses(cell.last_reader)):
        _refuse(lost_write(view._view_by), unless=has_effect)


def check_comparison(left: object, others: Iterable[object]) -> None:
    """A tensor's dtype equals none of torch's, and its shape no tuple, though in torch they may."""
    for right in others if isinstance(left, DataType | torch.dtype | list | tuple) else ():
        for ours, theirs in (left, right), (right, left):
            if isinstance(theirs, torch.dtype) and (own := dtypes.of_torch(theirs)) and own is ours:
                text = f"{theirs} is not equal to {own}, and a kernel's tensors have the latter"
                _refuse(TypeError(f"{text}\nhelp: compare with pypto.{own.name}"))
            elif type(ours) is list and isinstance(theirs, tuple) and _may_be_one(ours, theirs):
                text = f"the list {ours} is not equal to any tuple, and a shape is a list here"
                _refuse(TypeError(f"{text}\nhelp: compare it with a list"))


def _may_be_one(a: Sequence[object], b: Sequence[object]) -> bool:
    """Whether both are shapes, with the same constant sizes."""
    if not (0 < len(a) == len(b) and all(type(x) in (int, SymbolicScalar) for x in (*a, *b))):
        return False
    return all(SymbolicScalar in (type(m), type(n)) or m == n for m, n in zip(a, b))

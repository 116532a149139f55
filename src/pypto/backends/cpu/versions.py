"""A second version of a nest, for the usual case: all accesses in range, and short rows full.

The conditions are tested once, at the corners of the box, before either version is called.
"""

import dataclasses
import math

from pypto._tuning import options
from pypto.backends.cpu import schedule
from pypto.ir import nests, rewriting
from pypto.ir.expr import ZERO, Expr, expr
from pypto.ir.types import Type
from pypto.passes.bufferize import simplifying


def usual(nest: nests.Nest) -> tuple[list[Expr], nests.Nest]:
    """Expressions, and a simpler nest that does the same if none of them is negative."""
    if math.prod(axis.capacity for axis in nest.axes) < options().versioned_points:
        return [], nest
    margins: dict[Expr, None] = {}
    simpler = _unchecker(nest.axes, margins).nest(nest)
    *outer, last = nest.axes
    if outer and last.lo is ZERO and last.hi.terms and last.capacity <= schedule.SHORT_ROW:
        margins[last.hi - last.capacity] = None
        simpler.axes = (*outer, last._replace(hi=expr(last.capacity)))
    return [e for e in margins if e.lo < 0], simpler


def without_checks(value: nests.Value, axes: nests.Axes) -> tuple[list[Expr], nests.Value]:
    """The same for one value over a box."""
    margins: dict[Expr, None] = {}
    simpler = _unchecker(axes, margins)(value)
    return [e for e in margins if e.lo < 0], simpler


def _unchecker(axes: nests.Axes, margins: dict[Expr, None]) -> rewriting.Rewriter:
    """Drops the checks that may hold throughout a box, and adds what that assumes to `margins`."""

    def assumed(limit: nests.Limit) -> bool:
        found = _margins(limit, axes)
        if found is not None:
            margins.update(dict.fromkeys(found))
        return found is not None

    def unchecked(value: nests.Value) -> nests.Value:
        match value:
            case nests.Within() if assumed(value.limit):
                return nests.Const(Type.BOOL, True)
            case nests.Access() if value.limits:
                kept = tuple(limit for limit in value.limits if not assumed(limit))
                return dataclasses.replace(value, limits=kept)
            case nests.Apply() if value.op in ("select", "and", "convert"):
                return simplifying.apply(value.dtype, value.op, value.operands)
        return value

    return rewriting.Rewriter(unchecked)


def _margins(limit: nests.Limit, axes: tuple[nests.Axis, ...]) -> list[Expr] | None:
    """The room on each side of a limit's range, unless there is none even when the box is full."""
    low, steps = nests.affine(limit.place, [axis.index for axis in axes])
    high = low
    for axis, step in zip(axes, steps):
        if step.value is None:
            return None
        ends = step * axis.lo, step * (axis.hi - 1)
        low, high = low + ends[step.const < 0], high + ends[step.const >= 0]
    margins = [low, limit.size - 1 - high]
    return None if any(e.hi < 0 or e.wraps for e in margins) else margins

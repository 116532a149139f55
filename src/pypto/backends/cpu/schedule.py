"""Chooses the loops of a nest: which axes join, which one is vectorised, and how widely."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from pypto.ir import nests, primitives
from pypto.ir.expr import ZERO, Expr
from pypto.ir.prover import at_most

MAX_LANES = 64


class Linear(NamedTuple):
    """`base + sum(step * index)`, with one step for each loop, whose index counts from 0."""

    base: Expr
    steps: tuple[Expr, ...]


@dataclass
class Schedule:
    extents: list[Expr]  # of the loops
    linear: dict[Expr, Linear]  # for each expression that the indices appear in
    along: int | None  # the loop that is reduced or scanned
    vector: int | None = None
    lanes: int = 1  # in the vector loop's main part

    def step(self, e: Expr) -> Expr:
        """The change in `e` from one lane to the next."""
        return ZERO if self.vector is None else self.linear[e].steps[self.vector]


def cost(values: Sequence[nests.Value]) -> int:
    """Roughly the instructions that one vector of each value takes."""
    return sum(
        primitives.cost(x.op) if isinstance(x, nests.Apply) else isinstance(x, nests.Access)
        for x in nests.values(values)
    )


def _expressions(values: Sequence[nests.Value]) -> Iterator[Expr]:
    for value in nests.values(values):
        if isinstance(value, nests.Index):
            yield value.expr
        elif isinstance(value, nests.Within):
            yield value.limit.place
        elif isinstance(value, nests.Access):
            yield from (value.offset, *(limit.place for limit in value.limits))


def at_point(axes: Sequence[nests.Axis], values: Sequence[nests.Value]) -> dict[Expr, Linear]:
    found = {}
    for e in dict.fromkeys(_expressions(values)):
        rest, steps = nests.affine(e, [axis.index for axis in axes])
        found[e] = Linear(sum((s * x.lo for s, x in zip(steps, axes)), start=rest), tuple(steps))
    return found


def choose(nest: nests.Nest, native_lanes: int) -> Schedule:
    """For a nest that has points, except perhaps along the axis that it reduces."""
    values = [*nests.operands(nest), *nests.targets(nest)]
    linear = at_point(nest.axes, values)
    extents = {k: axis.hi - axis.lo for k, axis in enumerate(nest.axes)}
    extents = {k: n for k, n in extents.items() if k == nest.along or not at_most(n, 1)}
    for outer, inner in itertools.pairwise(list(extents)):
        n = extents[inner]
        joins = n.value is not None and nest.along not in (outer, inner)
        if joins and all(form.steps[outer] is form.steps[inner] * n for form in linear.values()):
            extents[inner] *= extents.pop(outer)
    loops = list(extents)
    linear = {
        e: Linear(base, tuple(steps[k] for k in loops)) for e, (base, steps) in linear.items()
    }
    along = None if nest.along is None else loops.index(nest.along)
    schedule = Schedule(list(extents.values()), linear, along, len(loops) - 1 if loops else None)
    if schedule.vector is not None and not all(_vectorises(out, schedule) for out in nest.outputs):
        schedule.vector = None
    if schedule.vector is not None:
        schedule.lanes = native_lanes * _unrolling(nest, values, schedule)
        while schedule.lanes > 1 and at_most(schedule.extents[-1], schedule.lanes // 2):
            schedule.lanes //= 2
    return schedule


def _varies(values: Sequence[nests.Value], schedule: Schedule) -> bool:
    return any(schedule.step(e) is not ZERO for e in _expressions(values))


def _vectorises(out: nests.Output, schedule: Schedule) -> bool:
    target = out.target
    if not target.lookups:
        return out.mode != "scan" or schedule.along != schedule.vector
    # Scattered writes keep their order, unless the lanes form one contiguous run.
    return (
        schedule.step(target.offset).value == target.dtype.size
        and all(schedule.step(limit.place) is ZERO for limit in target.limits)
        and not _varies([lookup.place for lookup in target.lookups], schedule)
    )


def _unrolling(nest: nests.Nest, values: Sequence[nests.Value], schedule: Schedule) -> int:
    """Wider vectors fill registers with narrow types, and hide the latency of a reduction."""
    accesses = [x for x in nests.values(values) if isinstance(x, nests.Access)]
    if any(
        schedule.step(x.offset).value not in (0, x.dtype.size)
        or _varies([lookup.place for lookup in x.lookups], schedule)
        for x in accesses
    ):
        return 1
    work = cost(values)
    if nest.along is not None and work <= 10:
        return 4
    return 2 if work <= 100 else 1

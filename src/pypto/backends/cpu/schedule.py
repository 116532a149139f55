"""Chooses the loops of a nest: which axes join, which one is vectorised, and how widely."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from pypto.backends.cpu import shuffles
from pypto.ir import nests, primitives
from pypto.ir.expr import ZERO, Expr
from pypto.ir.prover import at_most

SHORT_ROW = 256  # elements, up to which rows are taken several at a time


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
    row: int | None = None  # a second loop that lanes are spread over,
    rows: int = 1  # and by how much it steps

    def step(self, e: Expr) -> Expr:
        """The change in `e` from one lane to the next."""
        return ZERO if self.vector is None else self.linear[e].steps[self.vector]

    def row_step(self, e: Expr) -> Expr:
        return ZERO if self.row is None else self.linear[e].steps[self.row]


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


def choose(
    nest: nests.Nest, native_lanes: int, ahead: Sequence[nests.Access] = (), *, brief: bool = False
) -> Schedule:
    """For a nest that has points, except perhaps along the axis that it reduces."""
    values = [*nests.operands(nest), *nests.targets(nest)]
    linear = at_point(nest.axes, [*values, *ahead])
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
        schedule.lanes = _lanes(schedule, nest, values, native_lanes)
        if not brief:
            _add_rows(schedule, nest, values, native_lanes)
    return schedule


def _lanes(schedule: Schedule, nest: nests.Nest, values: Sequence[nests.Value], native: int) -> int:
    accesses = [x for x in nests.values(values) if isinstance(x, nests.Access)]
    irregular = any(
        schedule.step(x.offset).value not in (0, x.dtype.size)
        or _varies([lookup.place for lookup in x.lookups], schedule)
        for x in accesses
    )
    scans = schedule.along == schedule.vector and any(x.mode == "scan" for x in nest.outputs)
    work, extent = cost(values), schedule.extents[-1]
    if irregular or scans or _folds_short_rows(schedule, nest):
        lanes = native
    elif nest.along is None and 28 <= work <= 60 and not at_most(extent, 2 * SHORT_ROW):
        # A long chain fills the processor's queues before the next step can begin.
        lanes = min(8 * native, 64)
    else:
        lanes = native * _vectors_at_once(work)
    while lanes > 1 and at_most(extent, lanes // 2):
        lanes //= 2
    return lanes


def _vectors_at_once(work: int) -> int:
    """Several fill registers with narrow types and hide latency, but take longer to compile."""
    return 4 if work <= 60 else 2 if work <= 120 else 1


def _folds_short_rows(schedule: Schedule, nest: nests.Nest) -> bool:
    """Such rows have one vector each, so a sum has one order however many are taken together."""
    if nest.along is None or schedule.along != schedule.vector:
        return False
    return len(nest.axes) > 1 and nest.axes[nest.along].capacity <= SHORT_ROW


def _add_rows(
    schedule: Schedule, nest: nests.Nest, values: Sequence[nests.Value], native: int
) -> None:
    """Spreads lanes over a second loop, where rows are short or an input is transposed."""
    others = [k for k in range(len(schedule.extents) - 1) if k != schedule.along]
    accesses = [x for x in nests.values(values) if isinstance(x, nests.Access)]
    length, work = schedule.extents[-1].value, cost(values)
    if (
        not others
        or length is None
        or any(out.mode == "scan" for out in nest.outputs)
        or any(x.limits or x.lookups for x in accesses)
        or any(isinstance(x, nests.Within) for x in nests.values(values))
    ):
        return
    row, rows = others[-1], native // schedule.lanes
    edges = [
        shuffles.side(x.dtype.size)
        for x in accesses
        if schedule.linear[x.offset].steps[row].value == x.dtype.size
        and schedule.step(x.offset).value not in (0, x.dtype.size)
    ]
    if edges and length >= max(edges) and not at_most(schedule.extents[row], max(edges) - 1):
        # Whole cache lines if there is little else to do, or else the least that can be turned.
        rows = max(*edges, 16 if work <= 6 and length >= 16 else 1)
        if schedule.along != schedule.vector:
            schedule.lanes = max(schedule.lanes, rows)
    elif _folds_short_rows(schedule, nest):
        rows = native * _vectors_at_once(work) // schedule.lanes
    while rows > 1 and at_most(schedule.extents[row], rows - 1):
        rows //= 2
    if rows > 1:
        schedule.row, schedule.rows = row, rows


def _varies(values: Sequence[nests.Value], schedule: Schedule) -> bool:
    return any(schedule.step(e) is not ZERO for e in _expressions(values))


def _vectorises(out: nests.Output, schedule: Schedule) -> bool:
    target = out.target
    if not target.lookups:
        # Products are not regrouped: a zero and an overflow could meet that never would in order.
        in_order = out.mode == "scan" and out.combine == "mul" and target.dtype.is_float
        return not in_order or schedule.along != schedule.vector
    # Scattered writes keep their order, unless the lanes form one contiguous run.
    return (
        schedule.step(target.offset).value == target.dtype.size
        and all(schedule.step(limit.place) is ZERO for limit in target.limits)
        and not _varies([lookup.place for lookup in target.lookups], schedule)
    )

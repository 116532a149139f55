"""Generates the loops of a nest."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from pypto.backends.cpu import elementwise, schedule
from pypto.backends.cpu.frames import Callee, Frame, Names
from pypto.backends.cpu.loop import Cell, Value, select
from pypto.backends.cpu.points import Lanes, Points
from pypto.ir import nests, primitives
from pypto.ir import tile as ir
from pypto.ir.prover import at_most

_SCALAR = Lanes(1, 1)


def scalar_value(frame: Frame, value: nests.Value) -> Value:
    plan = schedule.Schedule([], schedule.at_point([], [value]), None)
    return Points(frame, plan, {}, _SCALAR).value(value)


def generate(nest: nests.Nest, frame: Frame, streams: dict[ir.Buffer, Value]) -> Callee | None:
    """The routine to call. A single point is computed in `frame` itself instead."""
    plan = schedule.choose(nest, frame.routine.target.lanes)
    if not plan.extents:
        points = Points(frame, plan, {}, _SCALAR)
        for out in nest.outputs:
            points.write(out.target, points.value(out.value), out.combine)
        return None
    callee = Callee("nest", frame)
    _Loops(nest, plan, callee, {b: callee.passed(flag).ne(0) for b, flag in streams.items()}).emit()
    return callee


class _Loops:
    """Independent loops, then the vector loop, then the loop that combines if that is another."""

    def __init__(
        self,
        nest: nests.Nest,
        plan: schedule.Schedule,
        names: Names,
        streams: dict[ir.Buffer, Value],
    ) -> None:
        self.nest, self.plan, self.names, self.r = nest, plan, names, names.routine
        # Only long runs that the innermost loop writes in order fill whole cache lines.
        long = plan.along in (None, plan.vector) and not at_most(plan.extents[-1], 32)
        self.streams = streams if long else {}
        self.indices: dict[int, Value] = {}
        self.combining = [out for out in nest.outputs if out.mode != "store"]
        self.constant = set(nests.buffers(nest)) - {out.target.buffer for out in nest.outputs}

    def emit(self) -> None:
        plan = self.plan
        with ExitStack() as loops:
            for k, extent in enumerate(plan.extents):
                if k not in (plan.along, plan.vector):
                    loops.enter_context(self.loop(k, 0, self.names.integer(extent), 1))
            if plan.vector is not None and plan.vector == plan.along:
                self.across_lanes(plan.vector)
            else:
                for lanes in self.vectors():
                    self.body(lanes, []) if plan.along is None else self.per_lane(plan.along, lanes)

    @contextmanager
    def loop(self, k: int, start: Value | int, stop: Value | int, step: int) -> Iterator[Value]:
        with self.r.loop(start, stop, step) as index:
            self.indices[k] = index
            yield index
            del self.indices[k]

    def vectors(self, totals: Sequence[Cell] = ()) -> Iterator[Lanes]:
        """Opens the main part of the vector loop and then its tail, and yields inside each."""
        k, width = self.plan.vector, self.plan.lanes
        if k is None:
            yield _SCALAR
            return
        extent = self.names.integer(self.plan.extents[k])
        whole = extent & -width
        if whole.constant != 0:
            with self.loop(k, 0, whole, width):
                yield Lanes(width, width)
        if width == 1 or extent.constant == whole.constant is not None:
            return
        if extent.constant is not None:
            left = extent.constant - whole.constant
            with self.loop(k, whole, extent, width):
                yield Lanes(1 << (left - 1).bit_length(), left)
        else:
            width = min(width, self.r.target.lanes)
            for out, total in zip(self.combining, totals):
                total.value = total.value.fold(functools.partial(_combined, out), width)
            with self.loop(k, whole, extent, width) as index:
                yield Lanes(width, extent - index)

    def points(self, lanes: Lanes) -> Points:
        return Points(self.names, self.plan, dict(self.indices), lanes, self.constant)

    def start(self, along: int, width: int) -> list[Cell]:
        empty, totals = self.names.integer(self.plan.extents[along]) <= 0, []
        for out in self.combining:
            assert out.combine
            dtype = out.value.dtype
            usual, finite = (
                primitives.identity(out.combine, dtype, empty=e) for e in (False, True)
            )
            first = self.r.const(usual, dtype, width)
            totals.append(self.r.cell(first if usual == finite else select(empty, finite, first)))
        return totals

    def body(self, lanes: Lanes, totals: Sequence[Cell]) -> None:
        points, cells = self.points(lanes), iter(totals)
        for out in self.nest.outputs:
            value = points.value(out.value)
            if out.mode == "store":
                points.write(out.target, value, out.combine, self.streams.get(out.target.buffer))
                continue
            assert out.combine
            total, neutral = next(cells), primitives.identity(out.combine, value.dtype)
            if self.plan.along == self.plan.vector:
                value = select(points.mask, value.splat(lanes.width), neutral)
                value = value.resize(total.value.lanes, neutral)
            total.value = _combined(out, total.value, value)
            if out.mode == "scan":
                points.write(out.target, total.value)

    def across_lanes(self, along: int) -> None:
        totals = self.start(along, self.plan.lanes)
        for lanes in self.vectors(totals):
            self.body(lanes, totals)
        for out, total in zip(self.combining, totals):
            result = total.value.fold(functools.partial(_combined, out))
            self.points(_SCALAR).write(out.target, result)

    def per_lane(self, along: int, lanes: Lanes) -> None:
        totals = self.start(along, lanes.width)
        with self.loop(along, 0, self.names.integer(self.plan.extents[along]), 1):
            self.body(lanes, totals)
        for out, total in zip(self.combining, totals):
            if out.mode == "reduce":
                self.points(lanes).write(out.target, total.value)


def _combined(out: nests.Output, a: Value, b: Value) -> Value:
    assert out.combine
    return elementwise.apply(out.combine, a.dtype, a.dtype, a, b)

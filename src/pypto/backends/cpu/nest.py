"""Generates the loops of a nest."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from pypto.backends.cpu import elementwise, schedule, shuffles, transposing
from pypto.backends.cpu.conversions import convert
from pypto.backends.cpu.frames import Callee, Frame
from pypto.backends.cpu.indices import Lanes
from pypto.backends.cpu.loop import Cell, Value, select
from pypto.backends.cpu.maths.floats import bits
from pypto.backends.cpu.points import Points
from pypto.backends.cpu.prefetching import NOTHING, Requests
from pypto.ir import nests, primitives, scalar
from pypto.ir import tile as ir
from pypto.ir.expr import ONE, ZERO, Expr
from pypto.ir.types import Type, power_of_two
from pypto.passes.bufferize import simplifying

_SCALAR = Lanes(1, 1)


def scalar_value(frame: Frame, value: nests.Value) -> Value:
    plan = schedule.Schedule([], schedule.at_point([], [value]), None)
    return Points(frame, plan, {}, _SCALAR).value(value)


class Hints(NamedTuple):
    """What the surroundings of a nest know about it."""

    is_cold: Expr = ZERO  # whether the arguments of the launch overflow the caches
    large: Mapping[ir.Buffer, Expr] = {}  # whether each output is worth writing past them
    ahead: Requests = NOTHING  # to prefetch, over the same box
    brief: bool = False  # whether the size of its code matters more than its speed
    sizes: Mapping[ir.Buffer, Expr] = {}  # of the parameters, in bytes


def generate(nest: nests.Nest, frame: Frame, hints: Hints) -> Callee | None:
    """The routine to call. A single point is computed in `frame` itself instead."""
    plan = schedule.choose(
        nest, frame.routine.target.lanes, hints.ahead.accesses, brief=hints.brief
    )
    if not plan.extents:
        points = Points(frame, plan, {}, _SCALAR)
        for out in nest.outputs:
            points.write(out.target, points.value(out.value), out.combine)
        return None
    callee = Callee("nest", frame)
    _Loops(nest, plan, callee, hints).emit()
    return callee


class _Loops:
    """Independent loops, then the vector loop, then the loop that combines if that is another."""

    def __init__(self, nest: nests.Nest, plan: schedule.Schedule, names: Callee, hints: Hints):
        self.nest, self.plan, self.names, self.r = nest, plan, names, names.routine
        # Transposed blocks are written in short runs, whose lines the hardware does not prefetch.
        is_slow = ONE if plan.stagings else hints.is_cold
        flags = {buffer: scalar.logical_and(is_slow, x) for buffer, x in hints.large.items()}
        self.streams = {b: names.integer(x).ne(0) for b, x in flags.items() if x is not ZERO}
        self.prefetches = hints.is_cold if hints.ahead.is_optional else ONE
        self.ahead = () if self.prefetches is ZERO else hints.ahead.accesses
        self.sizes = hints.sizes
        self.starts: dict[int, Value] = {}  # of the current block, for the loops that are cut
        self.counts: dict[int, Value] = {}
        self.indices: dict[int, Value] = {}
        self.combining = [out for out in nest.outputs if out.mode != "store"]
        self.constant = set(nests.buffers(nest)) - {out.target.buffer for out in nest.outputs}
        self.woven = schedule.interleaved(nest, plan)

    def emit(self) -> None:
        plan = self.plan
        unrolled = len(plan.extents) - 1 if plan.unrolled > 1 else None
        with ExitStack() as loops:
            for k, extent in enumerate(plan.extents):
                if k not in (plan.along, plan.vector, plan.row, *plan.blocks, unrolled):
                    loops.enter_context(self.loop(k, 0, self.names.integer(extent), 1))
            for k, size in plan.blocks.items():
                loops.enter_context(self.block(k, size))
            if plan.stagings:
                corner = Points(self.names, plan, self.indices | self.starts, _SCALAR)
                for staging in plan.stagings:
                    transposing.fill(staging, self.names, corner, self.counts)
                row, _ = plan.blocks
                loops.enter_context(self.loop(row, 0, self.counts[row], 1))
            if unrolled is not None:
                self.one_by_one(unrolled)
                return
            for rows in self.rows():
                self.row(rows)

    def row(self, rows: int) -> None:
        """Emits the vector loop and all that is inside it, for `rows` rows at a time."""
        plan = self.plan
        if plan.vector is not None and plan.vector == plan.along:
            self.across_lanes(plan.vector, rows)
            return
        for lanes in self.vectors(rows):
            if plan.along is not None:
                self.per_lane(plan.along, lanes)
            elif plan.inner is not None:
                with self.loop(plan.inner, 0, self.counts[plan.inner], 1):
                    self.body(lanes, [])
            else:
                self.body(lanes, [])

    def one_by_one(self, k: int) -> None:
        """Emits an unrolled loop over single points, and then one over those that are left."""
        extent, count = self.names.integer(self.plan.extents[k]), self.plan.unrolled
        with self.loop(k, 0, whole := extent & -count, count) as first:
            for step in range(count):
                self.indices[k] = first + step
                self.body(_SCALAR, [])
        if extent.constant is None or extent.constant != whole.constant:
            with self.loop(k, whole, extent, 1):
                self.body(_SCALAR, [])

    @contextmanager
    def block(self, k: int, size: int) -> Iterator[None]:
        """Opens a loop over the blocks of loop `k`, which then counts from the start of each."""
        extent = self.names.integer(self.plan.extents[k])
        with self.r.loop(0, extent, size) as start:
            is_even = extent.constant is not None and extent.constant % size == 0
            self.starts[k] = start
            self.counts[k] = extent.like(size) if is_even else (extent - start).min(size)
            yield

    @contextmanager
    def loop(self, k: int, start: Value | int, stop: Value | int, step: int) -> Iterator[Value]:
        with self.r.loop(start, stop, step) as index:
            self.indices[k] = index + self.starts.get(k, 0)
            yield index
            del self.indices[k]

    def drifts(self, out: nests.Output) -> bool:
        nest, plan = self.nest, self.plan
        assert nest.along is not None and plan.along is not None
        length = min(nest.axes[nest.along].capacity, plan.extents[plan.along].hi)
        return nests.drifts(out, length // (plan.lanes if plan.along == plan.vector else 1))

    @contextmanager
    def summing(self, k: int, stop: Value, step: int, totals: Sequence[Cell]) -> Iterator[None]:
        """A loop that combines into `totals`. Long sums move on to F64 after each run of terms."""
        r, run = self.r, step * nests.MAX_F32_TERMS
        pairs = zip(self.combining, totals)
        sums = [total for out, total in pairs if out.mode == "reduce" and self.drifts(out)]
        if not sums:
            with self.loop(k, 0, stop, step):
                yield
            return
        grand_totals = [r.cell(r.const(0, Type.F64, total.value.lanes)) for total in sums]
        with r.loop(0, stop, run) as start:
            for total in sums:
                total.value = r.const(0, Type.F32, total.value.lanes)
            with self.loop(k, start, stop.min(start + run), step):
                yield
            for total, grand in zip(sums, grand_totals):
                grand.value += total.value.to(Type.F64)
        for total, grand in zip(sums, grand_totals):
            total.value = grand.value.to(Type.F32)

    def rows(self) -> Iterator[int]:
        """Opens the loop over groups of rows, then one over those left, and yields inside each."""
        k, rows = self.plan.row, self.plan.rows
        if k is None:
            yield 1
            return
        extent = self.names.integer(self.plan.extents[k])
        with self.loop(k, 0, whole := extent & -rows, rows):
            yield rows
        if extent.constant is None or extent.constant != whole.constant:
            with self.loop(k, whole, extent, 1):
                yield 1

    def vectors(self, rows: int, totals: Sequence[Cell] = ()) -> Iterator[Lanes]:
        """Opens the main part of the vector loop and then its tail, and yields inside each."""
        k, width = self.plan.vector, self.plan.lanes
        if k is None:
            yield _SCALAR
            return
        extent = self.counts[k] if k in self.counts else self.names.integer(self.plan.extents[k])
        whole = extent & -width
        if whole.constant != 0:
            with self.summing(k, whole, width, totals):
                yield Lanes(width, width, rows)
        if width == 1 or extent.constant == whole.constant is not None:
            return
        if extent.constant is not None:
            left = extent.constant - whole.constant
            with self.loop(k, whole, extent, width):
                yield Lanes(width if rows > 1 else power_of_two(left), left, rows)
        else:
            width = min(width, self.r.target.lanes)
            for out, total in zip(self.combining, totals):
                if out.mode == "reduce":
                    total.value = total.value.fold(functools.partial(_combined, out), width)
            with self.loop(k, whole, extent, width) as index:
                yield Lanes(width, extent - index)

    def points(self, lanes: Lanes) -> Points:
        return Points(self.names, self.plan, dict(self.indices), lanes, self.constant, self.sizes)

    def start(self, along: int, width: int) -> list[Cell]:
        empty, totals = self.names.integer(self.plan.extents[along]) <= 0, []
        for out in self.combining:
            assert out.combine
            dtype = Type.F64 if out.mode == "scan" and self.drifts(out) else out.value.dtype
            usual, finite = (
                primitives.identity(out.combine, dtype, empty=e) for e in (False, True)
            )
            lanes = width
            if along == self.plan.vector and out.mode == "scan":
                lanes = 1
            elif along == self.plan.vector and width == self.plan.lanes > self.r.target.lanes:
                lanes //= 2 if _checks_for_nan(out) else 1
                lanes = self.r.target.lanes if _narrow_magnitude(out) else lanes
            first = self.r.const(usual, dtype, lanes)
            totals.append(self.r.cell(first if usual == finite else select(empty, finite, first)))
        return totals

    def body(self, lanes: Lanes, totals: Sequence[Cell]) -> None:
        points, cells = self.points(lanes), iter(totals)
        if self.ahead and isinstance(lanes.active, int):
            with ExitStack() as guard:
                if self.prefetches is not ONE:
                    guard.enter_context(self.r.when(self.names.integer(self.prefetches).ne(0)))
                requests = self.points(lanes)
                for access in self.ahead:
                    requests.prefetch(access)
        if self.woven:
            for group in self.woven:
                points.weave(group, self.streams.get(group[0].target.buffer))
            return
        for out in self.nest.outputs:
            if out.mode == "store":
                stream = self.streams.get(out.target.buffer)
                points.write(out.target, points.value(out.value), out.combine, stream)
                continue
            assert out.combine
            total, neutral = next(cells), primitives.identity(out.combine, out.value.dtype)
            if (half := _narrow_magnitude(out)) and lanes.total > total.value.lanes:
                sizes = select(points.mask, points.value(half).splat(lanes.total) & 0x7FFF, 0)
                highest = convert(sizes.fold(Value.max, total.value.lanes), half.dtype, Type.F32)
                total.value = _combined(out, total.value, highest)
                continue
            value = points.value(out.value)
            if self.plan.along != self.plan.vector:
                total.value = _combined(out, total.value, value.to(total.value.dtype))
                if out.mode == "scan":
                    points.write(out.target, total.value.to(value.dtype))
                continue
            value = select(points.mask, value.splat(lanes.total), neutral)
            if out.mode == "scan":
                sums = shuffles.scanned(value, neutral, functools.partial(_combined, out))
                sums = sums.to(total.value.dtype)
                points.write(out.target, _combined(out, total.value, sums).to(value.dtype))
                total.value = _combined(out, total.value, sums.shuffle([sums.lanes - 1]))
            elif value.lanes > total.value.lanes:
                total.value = elementwise.extreme_of_three(
                    out.combine, total.value, *shuffles.split(value, total.value.lanes)
                )
            else:
                value = value.resize(total.value.lanes, neutral)
                total.value = _combined(out, total.value, value)

    def across_lanes(self, along: int, rows: int) -> None:
        totals = self.start(along, rows * self.plan.lanes)
        for lanes in self.vectors(rows, totals):
            self.body(lanes, totals)
        for out, total in zip(self.combining, totals):
            if out.mode == "reduce":
                results = shuffles.folded_rows(total.value, rows, functools.partial(_combined, out))
                column = dataclasses.replace(self.plan, vector=self.plan.row, row=None)
                points = Points(self.names, column, dict(self.indices), Lanes(rows, rows))
                points.write(out.target, results)

    def per_lane(self, along: int, lanes: Lanes) -> None:
        totals = self.start(along, lanes.total)
        with self.summing(along, self.names.integer(self.plan.extents[along]), 1, totals):
            self.body(lanes, totals)
        for out, total in zip(self.combining, totals):
            if out.mode == "reduce":
                self.points(lanes).write(out.target, total.value)


def _of_magnitudes(out: nests.Output) -> bool:
    """Magnitudes are ordered like their bits, with NaN on top and a negative start below all."""
    is_abs = simplifying.operand_of(out.value, "abs") is not None
    return out.combine == "max" and out.value.dtype.is_float and is_abs


def _narrow_magnitude(out: nests.Output) -> nests.Value | None:
    """The 16-bit float whose greatest magnitude `out` finds, which is cheaper before widening."""
    widened = simplifying.operand_of(out.value, "abs")
    source = widened and simplifying.operand_of(widened, "convert")
    finds = out.mode == "reduce" and _of_magnitudes(out)
    return source if finds and source and source.dtype.is_half else None


def _checks_for_nan(out: nests.Output) -> bool:
    return out.combine in ("min", "max") and out.value.dtype.is_float and not _of_magnitudes(out)


def _combined(out: nests.Output, a: Value, b: Value) -> Value:
    assert out.combine
    if _of_magnitudes(out):
        return bits(a).max(bits(b)).bitcast(a.dtype)
    return elementwise.apply(out.combine, a.dtype, a.dtype, a, b)

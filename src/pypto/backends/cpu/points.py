"""Generates the reads, arithmetic and writes of a nest at one vector of points."""

import functools
import operator
from collections.abc import Iterable, Mapping, Set
from typing import NamedTuple

from pypto.backends.cpu import elementwise
from pypto.backends.cpu.conversions import carrier, convert
from pypto.backends.cpu.frames import Names
from pypto.backends.cpu.loop import Value, select
from pypto.backends.cpu.schedule import Schedule
from pypto.ir import nests
from pypto.ir import tile as ir
from pypto.ir.expr import ZERO, Expr
from pypto.ir.types import Type


class Lanes(NamedTuple):
    """A vector of `width` points, of which the first `active` exist."""

    width: int
    active: int | Value


class _Location(NamedTuple):
    base: Value
    offset: Value  # changes with the innermost loop, or has a lane for each point
    allowed: Value  # a scalar, unless the offset has lanes
    edges: list[nests.Limit]  # further conditions, which differ between contiguous lanes
    lanes: int  # 1 if all points are at one address


class Points:
    """A value that is the same in all lanes is computed as a scalar, and so leaves the loop."""

    def __init__(
        self,
        names: Names,
        schedule: Schedule,
        indices: Mapping[int, Value],
        lanes: Lanes,
        constant: Set[ir.Buffer] = frozenset(),
    ) -> None:
        """`indices` has the open loops, outermost first. The routine never writes `constant`."""
        self.names, self.r, self.schedule = names, names.routine, schedule
        self.indices, self.lanes, self.constant = indices, lanes, constant
        self._values: dict[nests.Value, Value] = {}
        self._memory: dict[tuple[ir.Buffer, Expr, Type], Value] = {}

    # Integers

    def _terms(self, e: Expr) -> list[Value]:
        steps = self.schedule.linear[e].steps
        return [index * self.names.integer(steps[k]) for k, index in self.indices.items()]

    def _first(self, e: Expr) -> Value:
        """`e` in the first lane."""
        return sum(self._terms(e), start=self.names.integer(self.schedule.linear[e].base))

    def _spread(self, e: Expr, first: Value) -> Value:
        if (step := self.schedule.step(e)) is ZERO:
            return first
        lanes = self.r.iota(self.lanes.width, first.dtype)
        return lanes * self.names.integer(step).to(first.dtype) + first

    def _within(self, limit: nests.Limit) -> Value:
        first, size = self._first(limit.place), self.names.integer(limit.size)
        width = self.lanes.width
        if width == 1 or self.schedule.step(limit.place).value != 1:
            return _below(self._spread(limit.place, first), size)
        # Lane numbers are compared, which fit 32 bits whatever the positions are.
        lane = self.r.iota(width, Type.I32)
        inside = lane < (size - first).max(0).min(width).to(Type.I32)
        return (
            inside
            if limit.place.lo >= 0
            else inside & (lane >= (-first).max(0).min(width).to(Type.I32))
        )

    @functools.cached_property
    def mask(self) -> Value:
        """Which lanes exist."""
        width, active = self.lanes
        if isinstance(active, int) and active == width:
            return self.r.const(True, Type.BOOL)
        return self.r.iota(width, Type.I32) < self.r.lift(active).min(width).to(Type.I32)

    # Values

    def value(self, node: nests.Value) -> Value:
        if node not in self._values:
            self._values[node] = self._value(node)
        return self._values[node]

    def _value(self, node: nests.Value) -> Value:
        match node:
            case nests.Const() if node.dtype.is_half:
                return self.r.const(node.dtype.half_bits(node.number), Type.U16)
            case nests.Const():
                return self.r.const(node.number, node.dtype)
            case nests.Index():
                return self._spread(node.expr, self._first(node.expr).to(node.dtype))
            case nests.Within():
                return self._within(node.limit)
            case nests.Apply():
                operands = map(self.value, node.operands)
                return elementwise.apply(node.op, node.operands[-1].dtype, node.dtype, *operands)
        assert isinstance(node, nests.Access)
        if node.limits or node.lookups:
            return self._read(node)
        if (key := (node.buffer, node.offset, node.dtype)) not in self._memory:
            self._memory[key] = self._read(node)
        return self._memory[key]

    # Memory

    def _locate(self, access: nests.Access) -> _Location:
        step, width = self.schedule.step(access.offset), self.lanes.width
        *outer, offset = self._terms(access.offset) or [self.r.const(0)]
        base = self.names.address(access.buffer, self.schedule.linear[access.offset].base)
        base = sum(outer, start=base)
        edges = [x for x in access.limits if width > 1 and self.schedule.step(x.place) is not ZERO]
        allowed = _all(
            self.r.const(True, Type.BOOL),
            (self._within(x) for x in access.limits if x not in edges),
        )
        for lookup in access.lookups:
            place = self.value(lookup.place).to(Type.I64)
            allowed &= _below(place, self.names.integer(lookup.size))
            base += place * self.names.integer(lookup.stride)
        if base.lanes == 1 and (width == 1 or step.value == access.dtype.size):
            return _Location(base, offset, allowed, edges, width)
        if base.lanes == 1 and step is ZERO and not edges:
            return _Location(base, offset, allowed, [], 1)
        allowed = _all(allowed & self.mask, map(self._within, edges))
        return _Location(base, self._spread(access.offset, offset).splat(width), allowed, [], width)

    def _redirected(self, where: _Location, harmless: Value) -> tuple[Value, Value]:
        """The base and offset, sent to harmless memory where the access is not allowed."""
        base, offset, allowed = where[:3]
        if allowed.constant and base.lanes == 1:
            return base, offset
        if offset.lanes > 1:
            return select(allowed, base + offset, harmless), self.r.const(0)
        return select(allowed, base, harmless), offset & -allowed.to(Type.I64)

    def _read(self, access: nests.Access) -> Value:
        r, where = self.r, self._locate(access)
        dtype = Type.U8 if access.dtype is Type.BOOL else carrier(access.dtype)
        load = functools.partial(r.load, dtype, invariant=access.buffer in self.constant)
        at, (width, active) = self._redirected(where, r.zeros()), self.lanes
        if where.lanes == 1 or where.offset.lanes > 1:
            value = load(where.lanes, *at)
        elif isinstance(active, Value):
            value = load(width, *at, mask=_all(self.mask, map(self._within, where.edges)))
        elif not where.edges:
            value = load(active, *at).resize(width)
        else:
            ends = [
                _below(
                    self._first(x.place) + lane * self.names.integer(self.schedule.step(x.place)),
                    self.names.integer(x.size),
                )
                for x in where.edges
                for lane in (0, active - 1)
            ]
            mask, cell = self.mask, r.cell(r.const(0, dtype, width))
            with r.when(_all(ends[0], ends[1:])):
                cell.value = load(active, *at).resize(width)
            with r.otherwise():
                cell.value = load(width, *at, mask=_all(mask, map(self._within, where.edges)))
            value = cell.value
        return value.ne(0) if access.dtype is Type.BOOL else value

    def write(
        self,
        access: nests.Access,
        value: Value,
        combine: ir.Combine | None = None,
        stream: Value | None = None,
    ) -> None:
        """If `stream` holds at run time, whole aligned vectors go past the caches."""
        r, dtype, (width, active) = self.r, access.dtype, self.lanes
        if combine:
            wide = Type.F32 if dtype.is_half else dtype
            old, new = (convert(x, dtype, wide) for x in (self.value(access), value))
            value = convert(elementwise.apply(combine, wide, wide, old, new), wide, dtype)
        where = self._locate(access)
        self._memory[access.buffer, access.offset, dtype] = value
        self._values.pop(access, None)
        data = (value.to(Type.U8) if dtype is Type.BOOL else value).splat(width)
        at = where[:2] if where.allowed.constant else self._redirected(where, r.stack(8 * width))
        if width == 1 or where.offset.lanes > 1:
            r.store(data, *at)
        elif isinstance(active, Value):
            r.store(data, *at, mask=self.mask)
        elif stream is None or active < width:
            r.store(data.resize(active), *at)
        else:
            with r.when(stream & (where.base & min(width * dtype.size, 64) - 1).eq(0)):
                r.stream(data, *at)
            with r.otherwise():
                r.store(data, *at)


def _below(place: Value, size: Value) -> Value:
    """`0 <= place < size`, for a size that is not negative."""
    return place.to(Type.U64) < size.to(Type.U64)


def _all(first: Value, others: Iterable[Value]) -> Value:
    return functools.reduce(operator.and_, others, first)

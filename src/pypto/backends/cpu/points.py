"""Generates the reads, arithmetic and writes of a nest at one vector of points."""

import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from typing import NamedTuple

from pypto._locks import cached_property
from pypto.backends.cpu import elementwise, shuffles
from pypto.backends.cpu.conversions import carrier, convert
from pypto.backends.cpu.frames import Names
from pypto.backends.cpu.loop import Value, select
from pypto.backends.cpu.patches import Patch
from pypto.backends.cpu.schedule import Schedule
from pypto.ir import nests
from pypto.ir import tile as ir
from pypto.ir.expr import ZERO, Expr
from pypto.ir.types import LINE, Type


class Lanes(NamedTuple):
    """A vector of points: `rows` rows of `width`, of which the first `active` exist.

    Several rows are taken only where no access needs a check, and `active` is known.
    """

    width: int
    active: int | Value
    rows: int = 1

    @property
    def total(self) -> int:
        return self.rows * self.width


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
        places = [divmod(k, self.lanes.width) for k in range(self.lanes.total)]
        for axis, step in (1, self.schedule.step(e)), (0, self.schedule.row_step(e)):
            if step is not ZERO:
                picks = [place[axis] for place in places]
                first = (
                    self._numbers(picks, first.dtype) * self.names.integer(step).to(first.dtype)
                    + first
                )
        return first

    def _numbers(self, picks: list[int], dtype: Type) -> Value:
        lanes = self.r.iota(len(picks), dtype)
        return lanes if picks == list(range(len(picks))) else lanes.shuffle(picks)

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

    @cached_property
    def mask(self) -> Value:
        """Which lanes exist."""
        width, active, _ = self.lanes
        if isinstance(active, int) and active == width:
            return self.r.const(True, Type.BOOL)
        columns = self._numbers([k % width for k in range(self.lanes.total)], Type.I32)
        return columns < self.r.lift(active).min(width).to(Type.I32)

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

    def _address(self, access: nests.Access) -> tuple[Value, Value]:
        """Of the first lane, but for lookups: a base, and what the innermost loop adds."""
        *outer, offset = self._terms(access.offset) or [self.r.const(0)]
        base = self.names.address(access.buffer, self.schedule.linear[access.offset].base)
        return sum(outer, start=base), offset

    def _patch(self, access: nests.Access) -> Patch | None:
        width, active, rows = self.lanes
        if access.limits or access.lookups or isinstance(active, Value):
            return None
        down = self.schedule.row_step(access.offset) if rows > 1 else ZERO
        across = self.schedule.step(access.offset) if width > 1 else ZERO
        integer = self.names.integer
        return Patch(rows, width, active, integer(down), integer(across), access.dtype.size)

    def _locate(self, access: nests.Access) -> _Location:
        step, width = self.schedule.step(access.offset), self.lanes.width
        base, offset = self._address(access)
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
        dtype = Type.U8 if access.dtype is Type.BOOL else carrier(access.dtype)
        load = functools.partial(self.r.load, dtype, invariant=access.buffer in self.constant)
        if patch := self._patch(access):
            base, offset = self._address(access)
            value = patch.read(lambda lanes, extra: load(lanes, *_moved(base, offset, extra)))
        else:
            value = self._read_with_checks(access, dtype, load)
        return value.ne(0) if access.dtype is Type.BOOL else value

    def _read_with_checks(
        self, access: nests.Access, dtype: Type, load: Callable[..., Value]
    ) -> Value:
        r, where = self.r, self._locate(access)
        at, (width, active, _) = self._redirected(where, r.zeros()), self.lanes
        if where.lanes == 1 or where.offset.lanes > 1:
            value = load(where.lanes, *at)
        elif isinstance(active, Value):
            mask = _all(self.mask, map(self._within, where.edges))
            cell = r.cell(r.const(0, dtype, width))
            for needed in _masks(mask, dtype):
                cell.value = load(width, *at, mask=needed)
            value = cell.value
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
        return value

    def write(
        self,
        access: nests.Access,
        value: Value,
        combine: ir.Combine | None = None,
        stream: Value | None = None,
    ) -> None:
        """If `stream` holds at run time, whole aligned vectors go past the caches."""
        r, dtype, (width, active, _) = self.r, access.dtype, self.lanes
        if combine:
            wide = Type.F32 if dtype.is_half else dtype
            old, new = (convert(x, dtype, wide) for x in (self.value(access), value))
            value = convert(elementwise.apply(combine, wide, wide, old, new), wide, dtype)
        self._values.pop(access, None)
        self._memory.pop(key := (access.buffer, access.offset, dtype), None)
        data = self._stored(value)
        if patch := self._patch(access):
            self._memory[key] = value
            base, offset = self._address(access)
            patch.write(lambda x, extra: _store(x, *_moved(base, offset, extra), stream), data)
            return
        where = self._locate(access)
        at = where[:2] if where.allowed.constant else self._redirected(where, r.stack(8 * width))
        if width == 1 or where.offset.lanes > 1:
            r.store(data, *at)
        elif isinstance(active, Value) or where.edges:
            for mask in _masks(_all(self.mask, map(self._within, where.edges)), dtype):
                r.store(data, *at, mask=mask)
        else:
            _store(data.resize(active), *at, stream if where.allowed.constant else None)

    def _stored(self, value: Value) -> Value:
        return (value.to(Type.U8) if value.dtype is Type.BOOL else value).splat(self.lanes.total)

    def weave(self, outputs: Sequence[nests.Output], stream: Value | None) -> None:
        """Writes unchecked outputs whose elements alternate in memory, as whole vectors."""
        first, count = outputs[0].target, len(outputs)
        patch, (base, offset) = self._patch(first), self._address(first)
        assert patch
        data = shuffles.woven([self._stored(self.value(out.value)) for out in outputs])
        across = self.r.const(patch.size)
        patch = patch._replace(
            width=patch.width * count, active=patch.active * count, across=across
        )
        patch.write(lambda x, extra: _store(x, *_moved(base, offset, extra), stream), data)

    def prefetch(self, access: nests.Access) -> None:
        """Asks for the lines of a contiguous access, wherever they are."""
        (width, _, rows), size = self.lanes, access.dtype.size
        if self.schedule.step(access.offset).value != size or (access.lookups and rows > 1):
            return
        base, offset = self._locate(access)[:2]
        down = self.schedule.row_step(access.offset)
        if down.value == width * size:
            width, rows = rows * width, 1
        for row, line in itertools.product(range(rows), range(0, width * size, LINE)):
            if base.lanes == 1:
                self.r.prefetch(*_moved(base, offset + line, self.names.integer(down) * row))


def _masks(mask: Value, dtype: Type) -> Iterator[Value | None]:
    """Where a masked access takes a branch for each lane, one branch first tries to do without."""
    r = mask.routine
    if r.target.has("avx512bw") or (r.target.has("avx") and dtype.size >= 4):
        yield mask
        return
    with r.when((~mask).mask_bits().eq(0)):
        yield None
    with r.otherwise():
        yield mask


def _moved(base: Value, offset: Value, extra: Value) -> tuple[Value, Value]:
    """A constant becomes part of the instruction. Anything else leaves the loop with the base."""
    return (base + extra, offset) if extra.constant is None else (base, offset + extra)


def _store(data: Value, base: Value, offset: Value, stream: Value | None) -> None:
    r, size = data.routine, data.lanes * data.dtype.size
    if stream is None or size < LINE // 2 or size & size - 1:
        r.store(data, base, offset)
        return
    alignment = min(size, 4 * r.target.lanes)
    with r.when(stream & (base + offset & alignment - 1).eq(0)):
        r.stream(data, base, offset)
    with r.otherwise():
        r.store(data, base, offset)


def _below(place: Value, size: Value) -> Value:
    """`0 <= place < size`, for a size that is not negative."""
    return place.to(Type.U64) < size.to(Type.U64)


def _all(first: Value, others: Iterable[Value]) -> Value:
    return functools.reduce(operator.and_, others, first)

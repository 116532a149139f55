"""Generates the reads, arithmetic and writes of a nest at one vector of points."""

import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from contextlib import contextmanager
from typing import NamedTuple

from pypto.backends.cpu import elementwise, runs, shuffles, tables
from pypto.backends.cpu.conversions import (
    carrier,
    convert,
    fitting,
    rounded_to_bf16,
    to_bf16_without_branch,
)
from pypto.backends.cpu.frames import Names
from pypto.backends.cpu.indices import Indices, Lanes, below
from pypto.backends.cpu.loop import Value, select
from pypto.backends.cpu.patches import Load, Patch
from pypto.backends.cpu.runs import Span
from pypto.backends.cpu.schedule import Schedule
from pypto.ir import nests, remarks
from pypto.ir import tile as ir
from pypto.ir.expr import ZERO, Expr
from pypto.ir.types import LINE, Type


class _Location(NamedTuple):
    base: Value
    offset: Value  # changes with the innermost loop, or has a lane for each point
    allowed: Value  # a scalar, unless the offset has lanes
    edges: list[nests.Limit]  # further conditions, which differ between the lanes of a run
    stride: int | None  # the elements from one lane to the next, unless the offset has lanes


class Points(Indices):
    """A value that is the same in all lanes is computed as a scalar, and so leaves the loop."""

    def __init__(
        self,
        names: Names,
        schedule: Schedule,
        indices: Mapping[int, Value],
        lanes: Lanes,
        constant: Set[ir.Buffer] = frozenset(),
        sizes: Mapping[ir.Buffer, Expr] = {},
    ) -> None:
        """The routine never writes `constant`. `sizes` has the bytes of some buffers, for speed."""
        super().__init__(names, schedule, indices, lanes)
        self.constant, self.sizes = constant, sizes
        self._values: dict[nests.Value, Value] = {}
        self._memory: dict[tuple[ir.Buffer, Expr, Type], Value] = {}
        self._bounds: dict[nests.Value, float] = {}  # that the sizes of some values are below
        self._tables: tables.Finder | None = None
        self._is_table = False
        if tables.are_offered(self.r.target, Type.F32, lanes.total):
            self._tables = tables.Finder(self.r.target, lanes.total, self._varies)

    def _varies(self, e: Expr) -> bool:
        return self.schedule.step(e) is not ZERO or self.schedule.row_step(e) is not ZERO

    # Values

    def value(self, node: nests.Value) -> Value:
        if node not in self._values:
            self._values[node] = self._value(node)
        return self._values[node]

    def _value(self, node: nests.Value) -> Value:
        if self._tables and (table := self._tables.table(node)):
            remarks.note("technique", None, "table")
            # A source that the nest has just stored may turn out to be the same in all lanes.
            codes = self.value(table.source).splat(self.lanes.total)
            return tables.looked_up(self._entries(node, table), codes, table.shift)
        match node:
            case nests.Const() if node.dtype.is_half:
                return self.r.const(node.dtype.half_bits(node.number), Type.U16)
            case nests.Const():
                return self.r.const(node.number, node.dtype)
            case nests.Index() if node.dtype.is_float:
                wide = self.names.integer(node.expr).bitcast(Type.F64)
                if node.dtype.is_half:
                    return convert(wide.to(Type.F32), Type.F32, node.dtype)
                return wide.to(node.dtype)
            case nests.Index():
                return self._spread(node.expr, self._first(node.expr).to(node.dtype))
            case nests.Within():
                return self._within(node.limit)
            case nests.Apply(op="select", operands=(nests.Apply(op="inside") as test, _, _)):
                return self._usually(node, test)
            case nests.Apply(op="convert", operands=(x,)) if self._fits(x, node.dtype):
                return fitting(self.value(x), node.dtype)
            case nests.Apply(op="convert", operands=(nests.Apply(op="convert") as half,)) if (
                half.dtype is Type.BF16 and not self._has_cheap_rounding(half)
            ):
                return rounded_to_bf16(self.value(half.operands[0]))
            case nests.Apply(op="convert", dtype=Type.BF16) if self._is_table:
                return to_bf16_without_branch(self.value(node.operands[0]), may_flush=False)
            case nests.Apply(op="flush"):
                return to_bf16_without_branch(self.value(node.operands[0]), may_flush=True)
            case nests.Apply():
                operands = map(self.value, node.operands)
                return elementwise.apply(node.op, node.operands[-1].dtype, node.dtype, *operands)
        assert isinstance(node, nests.Access)
        node = self.schedule.staged.get(node, node)
        if self._is_table and node.dtype.is_half:
            # A scale is cheaper to widen after it is broadcast, since no scalar unit is needed.
            return self._read(node).splat(tables.ENTRIES)
        if node.limits or node.lookups:
            return self._read(node)
        if (key := (node.buffer, node.offset, node.dtype)) not in self._memory:
            self._memory[key] = self._read(node)
        return self._memory[key]

    def _has_cheap_rounding(self, half: nests.Value) -> bool:
        """Whether the BF16 is at hand anyway, so that widening it beats rounding in place."""
        return half in self._values or bool(self._tables and self._tables.table(half))

    def _entries(self, node: nests.Value, table: tables.Table) -> Value:
        """The value of `node` for each code. It has no branches, so it can leave the loops."""
        lanes = Lanes(tables.ENTRIES, tables.ENTRIES)
        maker = Points(self.names, self.schedule, self.indices, lanes, self.constant, self.sizes)
        maker._tables, maker._is_table = None, True
        maker._values[table.source] = self.r.iota(lanes.width, table.source.dtype) << table.shift
        return maker.value(node)

    def _usually(self, choice: nests.Apply, test: nests.Apply) -> Value:
        """A `select` whose second choice is computed only if some lane needs it."""
        tested, bound = test.operands
        x = self.value(tested)
        if x.lanes == 1 or not isinstance(bound, nests.Const) or not bound.number > 0:
            return select(*map(self.value, choice.operands))
        with self._tentatively():
            self._bounds[tested] = bound.number
            result = self.r.cell(self.value(choice.operands[1]).splat(x.lanes))
        with self.r.when(elementwise.any_outside(x, bound.number), rare=True), self._tentatively():
            result.value = select(*map(self.value, choice.operands))
        return result.value

    @contextmanager
    def _tentatively(self) -> Iterator[None]:
        """What is learnt inside is forgotten afterwards."""
        known = self._values, self._memory, self._bounds
        self._values, self._memory, self._bounds = known[0].copy(), known[1].copy(), known[2].copy()
        yield
        self._values, self._memory, self._bounds = known

    def _fits(self, x: nests.Value, dtype: Type) -> bool:
        """Whether a conversion of `x` to a signed integer has no need to saturate."""
        return dtype.kind == "i" and self._bounds.get(x, math.inf) <= -dtype.limits[0]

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

    def _checked(
        self, access: nests.Access, limits: Iterable[nests.Limit]
    ) -> tuple[Value, Value, Value]:
        """The base and offset with the lookups, and whether those and `limits` allow the access."""
        base, offset = self._address(access)
        allowed = _all(self.r.const(True, Type.BOOL), map(self._within, limits))
        for lookup in access.lookups:
            place = self.value(lookup.place).to(Type.I64)
            allowed &= below(place, self.names.integer(lookup.size))
            base += place * self.names.integer(lookup.stride)
        return base, offset, allowed

    def origin(self, access: nests.Access, limits: Iterable[nests.Limit]) -> tuple[Value, Value]:
        """The address at a single point, and whether its lookups and `limits` hold there."""
        base, offset, allowed = self._checked(access, limits)
        return base + offset, allowed

    def _locate(self, access: nests.Access, *, writes: bool = False) -> _Location:
        width = self.lanes.width
        edges = [x for x in access.limits if width > 1 and self.schedule.step(x.place) is not ZERO]
        base, offset, allowed = self._checked(access, (x for x in access.limits if x not in edges))
        stride = self.schedule.stride(access) if width > 1 else 1
        if base.lanes == 1 and (stride == 1 if writes else stride is not None):
            return _Location(base, offset, allowed, edges, stride)
        allowed = _all(allowed & self.mask, map(self._within, edges))
        return _Location(base, self._spread(access.offset, offset).splat(width), allowed, [], None)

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
        if patch := self._patch(access):
            value = patch.read(self._loader(access, dtype, *self._address(access)))
        elif (lookup := self._only_varying_lookup(access)) and self._is_short(lookup, dtype):
            value = self._permute(access, lookup, dtype)
        elif lookup and not self.schedule.is_brief:
            value = self._gather(access, lookup, dtype)
        else:
            value = self._read_with_checks(access, dtype)
        return value.ne(0) if access.dtype is Type.BOOL else value

    def _loader(self, access: nests.Access, dtype: Type, base: Value, offset: Value) -> Load:
        def load(count: int, extra: Value) -> Value:
            at = _moved(base, offset, extra)
            return runs.read_first(dtype, count, *at, invariant=access.buffer in self.constant)

        return load

    def _only_varying_lookup(self, access: nests.Access) -> nests.Lookup | None:
        """The lookup that alone tells the lanes of `access` apart, if its indices are signed."""
        varying = [x for x in access.lookups if self.value(x.place).lanes > 1]
        places = access.offset, *(limit.place for limit in access.limits)
        if len(varying) != 1 or any(self.schedule.step(e) is not ZERO for e in places):
            return None
        return varying[0] if varying[0].place.dtype.kind == "i" else None

    def _is_short(self, lookup: nests.Lookup, dtype: Type) -> bool:
        """Whether all that the lookup can choose from lies together, and fits a table."""
        is_dense = lookup.stride.value == dtype.size
        lanes = self.value(lookup.place).lanes
        fits = 0 < (lookup.size.value or 0) <= tables.ENTRIES
        return fits and is_dense and tables.are_offered(self.r.target, dtype, lanes)

    def _permute(self, access: nests.Access, lookup: nests.Lookup, dtype: Type) -> Value:
        """Loads the whole of a short table, and lets a shuffle choose from it."""
        remarks.note("technique", None, "short lookup")
        r, index, size = self.r, self.value(lookup.place), lookup.size.const
        others = tuple(x for x in access.lookups if x is not lookup)
        base, allowed = self.origin(dataclasses.replace(access, lookups=others), access.limits)
        at = select(allowed, base, r.zeros()), r.const(0)
        entries = runs.read_first(dtype, size, *at, invariant=access.buffer in self.constant)
        found = tables.looked_up(entries.resize(tables.ENTRIES), index, 0)
        return select((index >= 0) & (index < size), found, 0)

    def _gather(self, access: nests.Access, lookup: nests.Lookup, dtype: Type) -> Value:
        """One load for each lane, since the gather instructions are slower on most processors.

        An index that is out of range reads the last element, and a mask then drops that.
        """
        r, index, size = self.r, self.value(lookup.place), self.names.integer(lookup.size)
        others = tuple(x for x in access.lookups if x is not lookup)
        base, allowed = self.origin(dataclasses.replace(access, lookups=others), access.limits)
        allowed &= size > 0
        base, size = select(allowed, base, r.zeros()), select(allowed, size, 0)
        if index.dtype.size < 8:
            index, size = index.to(Type.I32), size.min(2**31)
        unsigned = Type.U64 if index.dtype.size == 8 else Type.U32
        index, last = index.to(unsigned), (size - 1).max(0).to(unsigned)
        if stored := self._each_from_memory(lookup.place):
            places = [x.to(unsigned).min(last) for x in stored]
        else:
            places = runs.scalars(index.min(last))
        stride = self.names.integer(lookup.stride)
        elements = [r.load(dtype, 1, base, place.to(Type.I64) * stride) for place in places]
        return select(index < size.to(unsigned), shuffles.joined(elements), 0)

    def _each_from_memory(self, node: nests.Value) -> list[Value]:
        """The lanes of a plain read as scalars, which are quicker to load again than to extract."""
        if not isinstance(node, nests.Access) or node.buffer not in self.constant:
            return []
        if not (patch := self._patch(node)):
            return []
        base, offset = self._address(node)
        extras = (patch.across * min(k, patch.active - 1) for k in range(patch.width))
        return [self.r.load(node.dtype, 1, *_moved(base, offset, extra)) for extra in extras]

    def _read_with_checks(self, access: nests.Access, dtype: Type) -> Value:
        r, where, (width, active, _) = self.r, self._locate(access), self.lanes
        stride, edges = where.stride, where.edges
        if stride == 0 and edges:
            span = self._existing(edges)
            where = where._replace(allowed=where.allowed & span.length.ne(0))
            element = r.load(dtype, 1, *self._redirected(where, r.zeros()))
            return select(span.mask(width, dtype.size), element, 0)
        at = self._redirected(where, r.zeros())
        if width == 1 or not stride:
            lanes = 1 if stride == 0 else width
            return r.load(dtype, lanes, *at, invariant=access.buffer in self.constant)

        def in_part() -> Value:
            span, room = self._existing(edges).spread(stride), self._room(access, where.allowed)
            return shuffles.strided(runs.read(dtype, width * stride, *at, span, room), stride)

        if isinstance(active, Value) or (edges and self._stand_still(edges)):
            return in_part()
        patch = Patch(1, width, active, r.const(0), r.const(stride * dtype.size), dtype.size)
        load = self._loader(access, dtype, *at)
        if not edges:
            return patch.read(load)
        ends = [
            below(
                self._first(x.place) + lane * self.schedule.step(x.place).const,
                self.names.integer(x.size),
            )
            for x in edges
            for lane in (0, active - 1)
        ]
        cell = r.cell(r.const(0, dtype, width))
        with r.when(_all(ends[0], ends[1:])):
            cell.value = patch.read(load)
        with r.otherwise():
            cell.value = in_part()
        return cell.value

    def _stand_still(self, edges: Sequence[nests.Limit]) -> bool:
        """Whether their masks are computed outside the innermost loop, and so cost nothing."""
        loops = [k for k, index in self.indices.items() if index.constant is None]
        return not (loops and any(self.moves(limit, loops[-1]) for limit in edges))

    def _room(self, access: nests.Access, allowed: Value) -> Span | None:
        """The addresses of the buffer, or all of them where the access goes to the zeros."""
        buffer = access.buffer
        size = self.sizes.get(buffer)
        if runs.has_masked_loads(self.r.target, access.dtype) or size is None:
            return None
        start, stop = (self.names.address(buffer, end) for end in (ZERO, size))
        return Span(select(allowed, start, 0), select(allowed, stop, Type.I64.limits[1]))

    def write(
        self,
        access: nests.Access,
        value: Value,
        combine: ir.Combine | None = None,
        stream: Value | None = None,
    ) -> None:
        """If `stream` holds at run time, whole aligned vectors go past the caches."""
        r, dtype, (width, active, _) = self.r, access.dtype, self.lanes
        key = access.buffer, access.offset, dtype
        is_scatter = width == 1 and bool(access.lookups) and dtype is not Type.BOOL
        if combine and not is_scatter:
            value = _combined(combine, dtype, self.value(access), value)
        self._values.pop(access, None)
        self._memory.pop(key, None)
        if is_scatter:
            # A branch is predicted, whereas a redirected address would hold up the next loads.
            base, offset, allowed = self._checked(access, access.limits)
            with r.when(~allowed, rare=True):
                pass
            with r.otherwise():
                if combine:
                    value = _combined(combine, dtype, r.load(value.dtype, 1, base, offset), value)
                r.store(value, base, offset)
            return
        data = self._stored(value)
        if patch := self._patch(access):
            self._memory[key] = value
            base, offset = self._address(access)
            patch.write(lambda x, extra: self._store(x, *_moved(base, offset, extra), stream), data)
            return
        where = self._locate(access, writes=True)
        at = where[:2] if where.allowed.constant else self._redirected(where, r.stack(8 * width))
        if width == 1 or where.offset.lanes > 1:
            r.store(data, *at)
        elif isinstance(active, Value) or where.edges:
            runs.write(data, *at, self._existing(where.edges))
        else:
            self._store(data.resize(active), *at, stream if where.allowed.constant else None)

    def _store(self, data: Value, base: Value, offset: Value, stream: Value | None) -> None:
        r, plan, size = self.r, self.schedule, data.lanes * data.dtype.size
        # Streaming pays only for whole lines, which the next step may complete if it goes along.
        goes_along = plan.along in (None, plan.vector) and plan.inner is None
        if stream is None or size < (LINE // 2 if goes_along else LINE) or size & size - 1:
            runs.write_first(data, base, offset)
            return
        alignment = min(size, 4 * r.target.lanes) if goes_along else LINE
        with r.when(stream & (base + offset & alignment - 1).eq(0)):
            r.stream(data, base, offset)
        with r.otherwise():
            r.store(data, base, offset)

    def _stored(self, value: Value) -> Value:
        return (value.to(Type.U8) if value.dtype is Type.BOOL else value).splat(self.lanes.total)

    def weave(self, outputs: Sequence[nests.Output], stream: Value | None) -> None:
        """Writes unchecked outputs whose elements alternate in memory, as whole vectors."""
        first, count = outputs[0].target, len(outputs)
        patch, (base, offset) = self._patch(first), self._address(first)
        data = shuffles.woven([self._stored(self.value(out.value)) for out in outputs])
        if patch is None:
            runs.write(data, base, offset, self._existing([]).spread(count, count))
            return
        across = self.r.const(patch.size)
        patch = patch._replace(
            width=patch.width * count, active=patch.active * count, across=across
        )
        patch.write(lambda x, extra: self._store(x, *_moved(base, offset, extra), stream), data)

    def prefetch(self, access: nests.Access) -> None:
        """Asks for the lines of an access whose lanes lie close together, wherever they are."""
        (width, _, rows), step = self.lanes, self.schedule.step(access.offset).value
        if step is None or not 0 < step <= LINE or (access.lookups and rows > 1):
            return
        base, offset, _ = self._checked(access, [])
        down = self.schedule.row_step(access.offset)
        if down.value == width * step:
            width, rows = rows * width, 1
        for row, line in itertools.product(range(rows), range(0, width * step, LINE)):
            if base.lanes == 1:
                self.r.prefetch(*_moved(base, offset + line, self.names.integer(down) * row))


def _combined(combine: ir.Combine, dtype: Type, old: Value, new: Value) -> Value:
    wide = Type.F32 if dtype.is_half else dtype
    old, new = (convert(x, dtype, wide) for x in (old, new))
    return convert(elementwise.apply(combine, wide, wide, old, new), wide, dtype)


def _moved(base: Value, offset: Value, extra: Value) -> tuple[Value, Value]:
    """A constant becomes part of the instruction. Anything else leaves the loop with the base."""
    return (base + extra, offset) if extra.constant is None else (base, offset + extra)


def _all(first: Value, others: Iterable[Value]) -> Value:
    return functools.reduce(operator.and_, others, first)

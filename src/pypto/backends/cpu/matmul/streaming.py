"""Generates the fused loop of a product of few rows, in which B never leaves the registers.

A step evaluates B at a few *lines* of one digit, each a vector along another digit, once for each
*term*: each value of the unrolled digits. The layout says which digits those are. The vectors
become units, and meet a few rows of A.

    for each pass, a stretch of K:
        for each group of columns:
            for each few rows:
                for each step along K: totals += a * units

A step that is ragged, or in which a read may be out of range, goes through the stack instead.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import NamedTuple

from pypto.backends.cpu import schedule, shuffles, versions
from pypto.backends.cpu.conversions import carrier
from pypto.backends.cpu.frames import Callee, Frame
from pypto.backends.cpu.indices import Lanes
from pypto.backends.cpu.loop import Value, select
from pypto.backends.cpu.matmul import layouts, operands
from pypto.backends.cpu.matmul.dots import UNIT
from pypto.backends.cpu.matmul.nodes import STRIP, Layout, Stream
from pypto.backends.cpu.tables import Decoder
from pypto.backends.cpu.target import Target
from pypto.ir import nests, scalar
from pypto.ir.expr import ZERO, Sym
from pypto.ir.types import LINE, Type

_PASS_LINES = 16  # A pass along N reads so many rows of B at a time, which memory can keep up with.
_PASS_WORDS = 1024  # A pass in strips stays in the second cache until all rows of A have met it.
_STRIP_AHEAD = 32  # lines
_SMALL = 16 * 1024  # A B of so few bytes needs neither passes nor prefetching.


class _Term(NamedTuple):
    k: int  # Its offset along K, in elements,
    n: int  # and along N.
    checked: nests.Value
    unchecked: nests.Value


# Gives the members of B for a term and the number of a line, or None if they are all zero.
_Read = Callable[[_Term, int], Value | None]
# A set of totals: the offset of a term along N, and the number of a part of the group's columns.
_Key = tuple[int, int]


def call_on(node: nests.Contraction, plan: layouts.Plan, target: Target) -> Stream:
    unrolled = tuple(axis.index for axis in plan.unrolled)
    terms = nests.capacity(axis for axis in node.n if axis.index in unrolled)
    most = 8 if plan.layout is Layout.TRANSPOSED or target.registers == 32 else 4
    most = min(4 if plan.layout is Layout.ALONG_K else most, max(target.registers // 2 // terms, 1))
    return Stream(
        node.axes,
        node.outputs,
        node.along,
        node.k_digits,
        node.is_ordered,
        node.initial,
        rows_at_once=node.m.capacity,
        dot=plan.dot,
        layout=plan.layout,
        unrolled=unrolled,
        rows=min(node.m.capacity, most),
    )


def generate(node: Stream, frame: Frame) -> Callee:
    callee = Callee("stream", frame)
    _Kernel(node, callee).emit()
    return callee


def _power_of_two(n: int) -> int:
    return 1 << (n - 1).bit_length()


class _Kernel:
    def __init__(self, node: Stream, names: Callee) -> None:
        self.node, self.names, self.r, self.dot = node, names, names.routine, node.dot
        self.k, self.n = (
            [x for x in side if x.index not in node.unrolled] for side in (node.k, node.n)
        )
        self.dtype = node.factors[1].dtype
        self.indices: dict[Sym, Value] = {}
        self.terms, self.in_range = self.unrolled()
        self.n_terms = sorted({term.n for term in self.terms})
        self.main = operands.main_access(self.terms[0].unchecked, (*self.k, *self.n))
        self.is_small = not self.main or (
            nests.capacity([*self.k, *self.n]) * self.main.dtype.size <= _SMALL
        )
        self.choose_shape()
        self.axes = [*self.n, *self.k]
        values = [x for term in self.terms for x in (term.checked, term.unchecked)]
        self.schedule = schedule.Schedule(
            [axis.hi for axis in self.axes],
            schedule.at_point(self.axes, values),
            along=None,
            vector=self.axes.index(self.vector),
        )
        if node.layout is Layout.STRIPS:
            self.schedule.row = self.axes.index(self.n[-1])

    def unrolled(self) -> tuple[list[_Term], Value]:
        """The terms, and whether those without range checks will do in this call."""
        node, found, margins = self.node, [], []
        # A window that reaches into padding fails its checks as a rule, so it keeps them.
        reads = (x for x in nests.values([node.factors[1]]) if isinstance(x, nests.Access))
        is_padded = self.is_along_n and any(x.place.const < 0 for y in reads for x in y.limits)
        for values in operands.unrollings([x for x in node.axes if x.index in node.unrolled]):
            checked = operands.specialiser(values)(node.factors[1])
            room, unchecked = versions.without_checks(checked, (*self.k, *self.n))
            room, unchecked = ([], checked) if is_padded else (room, unchecked)
            margins += room
            k, n = (scalar.substitute(nests.position(x), values).const for x in (node.k, node.n))
            found.append(_Term(k, n, checked, unchecked))
        if not margins:
            return found, self.r.const(True, Type.BOOL)
        least = functools.reduce(
            operator.or_, map(self.names.caller.integer, dict.fromkeys(margins))
        )
        return found, self.names.passed(least) >= 0

    def choose_shape(self) -> None:
        """Sets the digits of lines and vectors, and how much of each a step takes."""
        node, target = self.node, self.r.target
        # Half of the registers hold totals, and eight of those hide the latency of any dot.
        totals = max(target.registers // 2 // (node.rows * len(self.n_terms)), 1)
        totals, members = 1 << totals.bit_length() - 1, UNIT * target.lanes // self.dtype.size
        self.vector, self.line = self.k[-1], self.n[-1]
        match node.layout:
            case Layout.ALONG_N:
                self.vector, self.line = self.line, self.vector
                taps = len(self.terms) // len(self.n_terms)
                self.lines = layouts.lines_along_n(self.line, taps, self.dot)
                most = 8 if len(self.terms) * self.lines <= 2 and not self.is_small else 4
                self.width = min(
                    min(totals, most) * target.lanes, _power_of_two(self.vector.capacity)
                )
            case Layout.ALONG_K:
                self.lines = min(totals, 4, _power_of_two(self.line.capacity))
                doubles = (
                    totals >= 8
                    and len(self.terms) <= 2
                    and self.vector.capacity % (2 * members) == 0
                )
                self.width = min(members << doubles, _power_of_two(self.vector.capacity))
            case Layout.TRANSPOSED:
                squares = 1 if node.rows > 2 else 2 if target.lanes == 16 else 4 // node.rows
                squares = min(squares, _power_of_two(-(-self.line.capacity // target.lanes)))
                self.lines, self.width = squares * target.lanes, LINE // self.dtype.size
            case Layout.STRIPS:
                self.line, self.width = self.n[-2], self.vector.capacity
                vectors = max(STRIP * self.width // members, 1)
                self.lines = min(max(totals // vectors, 1), 4, _power_of_two(self.line.capacity))

    @property
    def is_along_n(self) -> bool:
        return self.node.layout is Layout.ALONG_N

    def extent(self, axis: nests.Axis) -> Value:
        return self.names.integer(axis.hi)

    # Loops

    def emit(self) -> None:
        r, node = self.r, self.node
        self.columns, self.group = (
            (self.vector, self.width) if self.is_along_n else (self.line, self.lines)
        )
        self.depths, self.step = (
            (self.line, self.lines) if self.is_along_n else (self.vector, self.width)
        )
        self.corrections = r.stack(UNIT * node.m.capacity) if self.dot.bias else None
        if self.corrections is not None:
            with r.loop(0, self.extent(node.m)) as row:
                correction = self.dot.correction(self.row_of_a(row), self.length_of_a())
                r.store(correction, self.corrections, row * UNIT)
        first, stretch = self.k[0], self.stretch()
        if stretch >= first.capacity:
            self.saved = None
            self.sweep(r.const(0), self.extent(first))
            return
        self.saved = r.cell(r.stack(self.saved_bytes()))
        start = self.saved.value
        with r.loop(0, self.extent(first).max(1), stretch) as at:
            self.saved.value = start
            self.sweep(at, (at + stretch).min(self.extent(first)))

    def stretch(self) -> int:
        """How many values of the first digit of K a pass takes."""
        node, (first, *inner) = self.node, self.k
        if self.is_along_n and not self.is_small and nests.capacity(self.n) > self.width:
            lines = max(
                _PASS_LINES * self.dot.group // (len(self.terms) // len(self.n_terms)), _PASS_LINES
            )
            return max(lines // nests.capacity(inner), 1) if inner else max(lines, self.lines)
        if node.layout is Layout.STRIPS and node.m.capacity > node.rows:
            return max(_PASS_WORDS // nests.capacity(inner[:-1]), 1)
        return first.capacity

    def saved_bytes(self) -> int:
        """The room for all totals between two passes."""
        outer = (x for x in self.n if x is not self.columns and x is not self.strip)
        groups = nests.capacity(outer) * -(-self.columns.capacity // self.group)
        rows = -(-self.node.m.capacity // self.node.rows) * self.node.rows
        return groups * rows * len(self.keys) * self.total_lanes * UNIT

    @property
    def strip(self) -> nests.Axis | None:
        return self.n[-1] if self.node.layout is Layout.STRIPS else None

    def sweep(self, start: Value, stop: Value) -> None:
        """One pass over all columns. A ragged end of known length has code of its own."""
        r, extent = self.r, self.extent(self.columns)
        with ExitStack() as loops:
            for axis in self.n:
                if axis is self.strip:
                    self.indices[axis.index] = r.const(0)
                elif axis is not self.columns:
                    self.indices[axis.index] = loops.enter_context(r.loop(0, self.extent(axis)))
            whole = extent if extent.constant is None else extent & -self.group
            for first, last in (r.const(0), whole), (whole, extent):
                if first is last or first.constant == last.constant is not None:
                    continue
                with r.loop(first, last, self.group) as column:
                    self.indices[self.columns.index] = column
                    count: int | Value = (extent - column).min(self.group)
                    if extent.constant is not None:
                        count = min(last.constant - first.constant, self.group)
                    with r.loop(0, self.extent(self.node.m), self.node.rows) as row:
                        self.tile(row, count, start, stop)

    def tile(self, row: Value, count: int | Value, start: Value, stop: Value) -> None:
        """The sums of a few rows and `count` columns, over a stretch of the first digit of K."""
        r, node = self.r, self.node
        last = self.extent(node.m) - 1
        is_even = node.m.hi.value is not None and node.m.hi.value % node.rows == 0
        # A missing row repeats the last one.
        self.rows = [row + i if is_even or not i else (row + i).min(last) for i in range(node.rows)]
        zero = r.const(0, self.dot.total, self.total_lanes)
        self.totals = [{key: r.cell(zero) for key in self.keys} for _ in self.rows]
        cells = [cell for totals in self.totals for cell in totals.values()]
        slots = [(cell, k * UNIT * self.total_lanes) for k, cell in enumerate(cells)]
        if node.initial:
            with r.when(start.eq(0)):
                self.resume(count)
        if self.saved:
            with r.when(start.ne(0)):
                for cell, offset in slots:
                    cell.value = r.load(self.dot.total, self.total_lanes, self.saved.value, offset)
        self.sums(count, start, stop)
        if not self.saved:
            self.finish(count)
            return
        with r.when(stop < self.extent(self.k[0])):
            for cell, offset in slots:
                r.store(cell.value, self.saved.value, offset)
        with r.otherwise():
            self.finish(count)
        self.saved.value += len(cells) * UNIT * self.total_lanes

    def sums(self, count: int | Value, start: Value, stop: Value) -> None:
        r, axis, step = self.r, self.depths, self.step
        with ExitStack() as loops:
            for outer in self.k[:-1]:
                ends = (start, stop) if outer is self.k[0] else (0, self.extent(outer))
                self.indices[outer.index] = loops.enter_context(r.loop(*ends))
            first, last = (start, stop) if axis is self.k[0] else (r.const(0), self.extent(axis))
            known = axis.hi.value
            if known is not None and known <= step and self.is_along_n:
                whole, depth = last, known  # The missing lines are known to be zero.
            else:
                whole, depth = (
                    (last if known is not None and known % step == 0 else last / step * step),
                    step,
                )
                whole = (
                    r.const(last.constant // step * step) if last.constant is not None else whole
                )
            is_fast = (
                self.in_range if isinstance(count, int) else self.in_range & count.eq(self.group)
            )
            active = count if isinstance(count, int) else self.group
            with ExitStack() as fast:
                if not is_fast.constant:
                    fast.enter_context(r.when(is_fast))
                with r.loop(first, whole, step) as self.indices[axis.index]:
                    self.prefetch()
                    self.multiply(self.reader(active, depth), None)
            if not is_fast.constant or not (
                whole is last or whole.constant == last.constant is not None
            ):
                with r.loop(select(is_fast, whole, first), last, step) as at:
                    self.indices[axis.index] = at
                    left = (last - at).min(step)
                    self.multiply(self.staged(r.lift(count), left), left)

    # Reading B

    def points(self, line: Value | int, active: int | Value) -> Decoder:
        indices = {k: self.indices[axis.index] for k, axis in enumerate(self.axes)}
        indices[self.axes.index(self.line)] += line
        lanes = Lanes(self.width, active, STRIP if self.strip else 1)
        constant = set(nests.buffers(self.node)) - {self.node.total.buffer}
        return Decoder(
            self.names,
            self.schedule,
            indices,
            lanes,
            constant,
            flushes=[x.unchecked for x in self.terms],
        )

    def reader(self, columns: int, depth: int) -> _Read:
        lines, active = (depth, columns) if self.is_along_n else (columns, depth)
        points = functools.cache(lambda line: self.points(line, active))

        def read(term: _Term, line: int) -> Value | None:
            return points(line).value(term.unchecked).splat(self.members) if line < lines else None

        return read

    @property
    def members(self) -> int:
        """The elements of one line."""
        return self.width * (STRIP if self.strip else 1)

    def staged(self, columns: Value, depth: Value) -> _Read:
        """Evaluates each line with all of its checks, in a loop, and keeps it on the stack."""
        r, size = self.r, self.members * self.dtype.size
        lines, active = (depth, columns) if self.is_along_n else (columns, depth)
        stack, zero = (
            r.stack(self.lines * len(self.terms) * size),
            r.const(0, carrier(self.dtype), self.members),
        )
        with r.loop(0, self.lines) as line:
            start = stack + line * (len(self.terms) * size)
            with r.when(line < lines):
                points = self.points(line, self.width if self.strip else active)
                for k, term in enumerate(self.terms):
                    value = points.value(term.checked).splat(self.members)
                    r.store(select(points.mask, value, zero), start, k * size)
            with r.otherwise():
                for k in range(len(self.terms)):
                    r.store(zero, start, k * size)

        def read(term: _Term, line: int) -> Value:
            slot = line * len(self.terms) + self.terms.index(term)
            return r.load(zero.dtype, self.members, stack, slot * size)

        return read

    def prefetch(self) -> None:
        """Asks for the lines that the next pass, or the next group of columns, will read here."""
        if self.is_small or not self.main or self.main.lookups:
            return
        size = self.members * self.main.dtype.size
        ahead = self.main.stride(self.line) * self.lines
        if self.is_along_n:
            ahead = self.main.stride(self.k[0]) * min(self.stretch(), _PASS_LINES * self.dot.group)
        elif self.strip:
            ahead = ZERO + _STRIP_AHEAD * LINE
        for line in range(self.lines):
            address, _ = self.points(line, self.width).origin(self.main, ())
            for offset in range(0, size, LINE):
                self.r.prefetch(address + self.names.integer(ahead), offset)

    # Multiplying

    @functools.cached_property
    def keys(self) -> list[_Key]:
        parts = 1 if self.is_along_n else self.lines
        if self.node.layout is Layout.TRANSPOSED:
            parts //= self.r.target.lanes
        return list(itertools.product(self.n_terms, range(parts)))

    @functools.cached_property
    def total_lanes(self) -> int:
        if self.node.layout is Layout.TRANSPOSED:
            return self.r.target.lanes
        return self.width if self.is_along_n else self.members * self.dtype.size // UNIT

    def row_of_a(self, row: Value) -> Value:
        a = self.node.factors[0]
        assert isinstance(a, nests.Access)
        base = nests.affine(a.offset, [axis.index for axis in self.node.axes])[0]
        return self.names.address(a.buffer, base) + row * self.names.integer(a.stride(self.node.m))

    def length_of_a(self) -> Value:
        return self.names.integer(nests.length(self.node.k))

    def multiply(self, read: _Read, left: Value | None) -> None:
        """One step. `left` is how much of it exists along K, if that may be less than all."""
        r, size = self.r, self.node.factors[0].dtype.size
        place = nests.position(self.node.k)
        here = sum(
            (self.indices[x.index] * place.split(x.index)[0].const for x in self.k), r.const(0)
        )
        lefts: dict[tuple[int, int], list[Value]] = {}

        def factors(row: int, k: int) -> list[Value]:
            at = self.row_of_a(self.rows[row]), (here + k) * size
            if self.node.layout is not Layout.ALONG_K:
                return [r.load(self.dot.total, self.partial_sums, *at)]
            mask = None if left is None else r.iota(self.width, Type.I32) < left.to(Type.I32)
            return self.units(r.load(carrier(self.dtype), self.width, *at, mask=mask), bias=0)

        for key, k, units in self.products(read):
            for row, totals in enumerate(self.totals):
                if (row, k) not in lefts:
                    lefts[row, k] = factors(row, k)
                for a, b in zip(lefts[row, k], units, strict=True):
                    totals[key].value = self.dot.step(totals[key].value, a, b)

    @property
    def partial_sums(self) -> int:
        """How many lanes of the totals each column has."""
        if self.node.layout is Layout.ALONG_K:
            return self.total_lanes
        return self.total_lanes // STRIP if self.strip else 1

    def units(self, members: Value, bias: int) -> list[Value]:
        """The units in a vector, in the order of K. For FMA a word of BF16 holds two."""
        if self.dtype is self.dot.member:
            return [(members + bias if bias else members).bitcast(self.dot.total)]
        words = members.bitcast(Type.U32)
        return [half.bitcast(Type.F32) for half in (words << 16, words & 0xFFFF0000)]

    def products(self, read: _Read) -> Iterator[tuple[_Key, int, list[Value]]]:
        """The totals that each vector of units goes to, and the offset along K of its factor."""
        group, bias, lanes = self.dot.group, self.dot.bias, self.r.target.lanes
        zero = self.r.const(0, carrier(self.dtype), self.members)

        def members(term: _Term, line: int) -> Value:
            found = read(term, line)
            return zero if found is None else found

        if self.is_along_n:
            taps = len(self.terms) // len(self.n_terms)
            for k, n in itertools.product(range(0, self.lines * taps, group), self.n_terms):
                terms = [term for term in self.terms if term.n == n]
                rows = [members(terms[at % taps], at // taps) for at in range(k, k + group)]
                yield (n, 0), k, self.units(shuffles.woven(rows), bias)
        elif self.node.layout is Layout.TRANSPOSED:
            for part in range(self.lines // lanes):
                rows = [members(self.terms[0], part * lanes + k) for k in range(lanes)]
                squares = zip(*(shuffles.split(row.bitcast(Type.I32), lanes) for row in rows))
                words = (word for square in squares for word in shuffles.square(square))
                turned = (x for word in words for x in self.units(word.bitcast(zero.dtype), bias))
                yield from (((0, part), k * group, [unit]) for k, unit in enumerate(turned))
        else:
            for line, term in itertools.product(range(self.lines), self.terms):
                if (found := read(term, line)) is None:
                    continue
                units = self.units(found, bias)
                if self.strip:
                    yield from (((term.n, line), term.k + k, [x]) for k, x in enumerate(units))
                else:
                    yield (term.n, line), term.k, units

    # Totals

    def address_of_totals(self, row: Value, n: int) -> Value:
        node, total = self.node, self.node.total
        base = nests.affine(total.offset, [axis.index for axis in node.axes])[0]
        steps = (self.indices[x.index] * self.weight(x) for x in self.n)
        start = self.names.address(total.buffer, base) + row * self.names.integer(
            total.stride(node.m)
        )
        return start + (sum(steps, self.r.const(n))) * UNIT

    def weight(self, axis: nests.Axis) -> int:
        return nests.position(self.node.n).split(axis.index)[0].const

    def resume(self, count: int | Value) -> None:
        r, lanes = self.r, self.total_lanes
        for row, totals in zip(self.rows, self.totals):
            for (_, part), total in totals.items():
                mask = r.iota(lanes, Type.I32) < (r.lift(count) - part * lanes).to(Type.I32)
                at = self.address_of_totals(row, part * lanes)
                total.value = r.load(self.dot.total, lanes, at, mask=mask)

    def finish(self, count: int | Value) -> None:
        r, columns = self.r, self.group * (STRIP if self.strip else 1)
        count, step = count * (STRIP if self.strip else 1), self.weight(self.n[-1])
        for row, totals in zip(self.rows, self.totals):
            for n in self.n_terms:
                sums = shuffles.joined([cell.value for key, cell in totals.items() if key[0] == n])
                if self.partial_sums > 1:
                    sums = shuffles.folded_rows(sums, columns, Value.__add__)
                if self.corrections is not None:
                    sums += r.load(Type.I32, 1, self.corrections, row * UNIT)
                _store(sums, self.address_of_totals(row, n), step, count)


def _store(sums: Value, address: Value, step: int, count: int | Value) -> None:
    """Writes the first `count` lanes, `step` elements apart."""
    r = sums.routine

    def one_by_one() -> None:
        r.store(sums, stack := r.stack(UNIT * sums.lanes))
        with r.loop(0, count) as k:
            r.store(r.load(sums.dtype, 1, stack, k * UNIT), address, k * (step * UNIT))

    if step > 1:
        one_by_one()
    elif isinstance(count, int):
        r.store(sums.resize(count), address)
    else:
        with r.when(count.eq(sums.lanes)):
            r.store(sums, address)
        with r.otherwise():
            one_by_one()

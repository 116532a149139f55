"""Generates the fused loop of a product of few rows, in which B never leaves the registers.

    for each pass, which is a stretch of K:
        for each few rows of A:
            for each group of columns:
                for each step along K: totals += a * units of B

`steps` says what a step reads, and `results` where the totals go. A step that is ragged, or whose
reads may be out of range, evaluates B with all of its checks in a small loop, and takes it from the
stack. So does one that has rounded B hastily, and met a number too large for that.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import NamedTuple

from pypto._tuning import options
from pypto.backends.cpu import schedule, versions
from pypto.backends.cpu.conversions import carrier
from pypto.backends.cpu.frames import Callee, Frame
from pypto.backends.cpu.indices import Lanes
from pypto.backends.cpu.loop import Cell, Value, select
from pypto.backends.cpu.matmul import operands
from pypto.backends.cpu.matmul.dots import UNIT
from pypto.backends.cpu.matmul.nodes import STRIP, Layout, Stream
from pypto.backends.cpu.matmul.prefetch import Lines, Prefetcher
from pypto.backends.cpu.matmul.results import Results, Tile
from pypto.backends.cpu.matmul.steps import STEPS, Product, Read, Term
from pypto.backends.cpu.points import Points
from pypto.ir import nests, remarks, scalar
from pypto.ir import tile as ir
from pypto.ir.expr import Expr, Sym
from pypto.ir.types import Type

_FAR = 512 * 1024  # What is prefetched from further ahead may be gone again when it is wanted.
_NEAR = 1024  # Then a line is prefetched so many bytes ahead of itself.
_FEW = 4  # So many rows, or so many vectors of B, fit the registers beside the totals.
_WAYS = 8  # A set of the first cache holds at least so many lines.
_LAG = 4  # Staggered rows are so many steps apart.

_Factors = Callable[[Value, int], list[Value]]


class _Range(NamedTuple):
    """Some values of a digit of K."""

    start: Value
    stop: Value


def generate(node: Stream, frame: Frame, sizes: Mapping[ir.Buffer, Expr]) -> Callee:
    callee = Callee("stream", frame)
    _Kernel(node, callee, sizes).emit()
    return callee


class _Kernel:
    def __init__(self, node: Stream, names: Callee, sizes: Mapping[ir.Buffer, Expr]) -> None:
        self.node, self.names, self.r, self.sizes = node, names, names.routine, sizes
        self.k, self.n = (
            tuple(x for x in side if x.index not in node.unrolled) for side in (node.k, node.n)
        )
        self.axes = (*self.n, *self.k)
        self.indices: dict[Sym, Value] = {}
        terms, self.in_range = self.unrolled()
        self.step = step = STEPS[node.layout](node, self.k, self.n, terms, self.r.target)
        step.terms = self.hastened(terms)
        self.is_hasty = step.terms != terms
        if self.is_hasty:
            remarks.note("technique", node.position, "hasty rounding")
        values = [x for term in terms for x in (term.checked, term.unchecked)]
        self.schedule = schedule.Schedule(
            [axis.hi for axis in self.axes],
            schedule.at_point(self.axes, values),
            along=None,
            vector=self.axes.index(step.vector),
            row=self.axes.index(step.strip) if step.strip else None,
        )
        self.main = operands.main_access(terms[0].unchecked, self.axes)
        self.is_small = operands.bytes_read(terms[0].unchecked, self.axes) <= options().near_bytes
        self.stretch = min(self.choose_stretch(), self.k[0].capacity)
        self.corrections = self.r.stack(UNIT * node.m.capacity)
        column = functools.partial(self.position, node.n, self.n)
        self.results = Results(node, step, names, self.n, column, self.corrections)

    def unrolled(self) -> tuple[list[Term], Value]:
        """The terms, and whether those without range checks will do in this call."""
        node, terms, margins = self.node, [], dict[Expr, None]()
        b = operands.biased(node.factors[1], node.dot.bias)
        # A window that reaches into padding fails its checks as a rule, so it keeps them.
        reads = (x for x in nests.values([node.factors[1]]) if isinstance(x, nests.Access))
        is_padded = any(limit.place.const < 0 for x in reads for limit in x.limits)
        for values in operands.unrollings([x for x in node.axes if x.index in node.unrolled]):
            checked = unchecked = operands.specialiser(values)(b)
            if not (is_padded and node.layout is Layout.ALONG_N):
                room, unchecked = versions.without_checks(checked, self.axes)
                margins |= dict.fromkeys(room)
            k, n = (scalar.substitute(nests.position(x), values).const for x in (node.k, node.n))
            terms.append(Term(k, n, checked, unchecked))
        if not margins:
            return terms, self.r.const(True, Type.BOOL)
        signs = functools.reduce(operator.or_, map(self.names.caller.integer, margins))
        return terms, self.names.passed(signs) >= 0

    def hastened(self, terms: list[Term]) -> list[Term]:
        """The terms with a quicker rounding, if sums that it spoils can be taken again."""
        axis, depth = self.step.depths
        is_even = axis.hi.value is not None and axis.hi.value % depth == 0
        is_free = self.node.may_flush and not self.node.is_ordered
        if not (is_free and is_even and self.r.target.has("fma")):
            return terms
        return [x._replace(unchecked=operands.hastened(x.unchecked)) for x in terms]

    def choose_stretch(self) -> int:
        """How many values of the first digit of K a pass takes."""
        node, step, (first, *inner) = self.node, self.step, self.k
        if self.is_small:
            return first.capacity
        if step.runs_along_n and nests.capacity(self.n) > step.width:
            # Each term along N has totals and scales of its own to fetch for every pass.
            lines = options().pass_lines * step.lines * max(len(step.offsets) // 2, 1)
            if self.main and (stride := self.main.stride(step.line).value):
                # Rows that are a large power of two apart meet in a few sets of the first cache.
                way = 2 * options().crowding_bytes  # Its sets repeat after so many bytes.
                lines = min(lines, _WAYS * way // math.gcd(stride, way))
            depth = lines // nests.capacity(inner)
        elif node.m.capacity > node.rows:
            # These rows of A stay in the first cache while all columns go past them.
            size = node.rows * node.factors[0].dtype.size * nests.weight(node.k, first)
            depth = options().near_bytes // size
        else:
            return first.capacity
        multiple = 1 if inner else step.depths[1]
        return max(depth // multiple, 1) * multiple

    def extent(self, axis: nests.Axis) -> Value:
        return self.names.integer(axis.hi)

    # Loops

    def emit(self) -> None:
        r, node, step = self.r, self.node, self.step
        if node.dot.bias:
            with r.loop(0, self.extent(node.m)) as row:
                r.store(self.correction(row), self.corrections, row * UNIT)
        depth = self.extent(self.k[0])
        if self.stretch == self.k[0].capacity:
            self.sweep(_Range(r.const(0), depth), None)
            return
        remarks.note("technique", node.position, "passes")
        columns, group = step.columns
        outer = nests.capacity(x for x in self.n if x not in (columns, step.strip))
        tiles = outer * -(-columns.capacity // group) * -(-node.m.capacity // node.rows)
        saved = r.stack(tiles * node.rows * len(step.totals) * step.total_lanes * UNIT)
        with r.loop(0, depth.max(1), self.stretch) as start:
            self.sweep(_Range(start, (start + self.stretch).min(depth)), r.cell(saved))

    def sweep(self, stretch: _Range, saved: Cell | None) -> None:
        """One pass. Between passes the totals of one tile after another lie at `saved`."""
        r, node, step = self.r, self.node, self.step
        zero, size = r.const(0, node.dot.total, step.total_lanes), UNIT * step.total_lanes
        with r.loop(0, self.extent(node.m), node.rows) as first:
            rows = [first + k for k in range(node.rows)]
            if node.m.hi.value is None or node.m.hi.value % node.rows:
                # A missing row repeats the last one.
                rows[1:] = (row.min(self.extent(node.m) - 1) for row in rows[1:])
            for count in self.groups():
                totals = [{name: r.cell(zero) for name in step.totals} for _ in rows]
                tile = Tile(first / node.rows, rows, count, totals)
                cells = [cell for own in totals for cell in own.values()]
                if node.initial:
                    self.results.resume(tile)
                if not saved:
                    self.sums(tile, stretch)
                    self.results.finish(tile)
                    continue
                with r.when(stretch.start.ne(0)):
                    for k, cell in enumerate(cells):
                        cell.value = r.load(zero.dtype, zero.lanes, saved.value, k * size)
                self.sums(tile, stretch)
                with r.when(stretch.stop < self.extent(self.k[0])):
                    for k, cell in enumerate(cells):
                        r.store(cell.value, saved.value, k * size)
                with r.otherwise():
                    self.results.finish(tile)
                saved.value += len(cells) * size

    def groups(self) -> Iterator[int | Value]:
        """Opens the loops over N, and yields inside them how many columns the group has.

        A ragged end of known length has code of its own.
        """
        r, (columns, group) = self.r, self.step.columns
        with ExitStack() as loops:
            for axis in self.n:
                if axis is self.step.strip:
                    self.indices[axis.index] = r.const(0)
                elif axis is not columns:
                    self.indices[axis.index] = loops.enter_context(r.loop(0, self.extent(axis)))
            if (known := columns.hi.value) is None:
                with r.loop(0, self.extent(columns), group) as self.indices[columns.index]:
                    yield (self.extent(columns) - self.indices[columns.index]).min(group)
                return
            for first, last in (0, known - known % group), (known - known % group, known):
                if first < last:
                    with r.loop(first, last, group) as self.indices[columns.index]:
                        yield min(last - first, group)

    def sums(self, tile: Tile, stretch: _Range) -> None:
        r, step, (axis, depth) = self.r, self.step, self.step.depths
        count, is_fast = tile.columns, self.in_range
        # A vector along N takes a mask at little cost, but lines are all or nothing.
        if isinstance(count, Value) and not step.runs_along_n:
            is_fast &= count.eq(step.columns[1])
            count = step.columns[1]
        known = axis.hi.value
        if known is not None and step.runs_along_n and known < depth:
            depth = max(known, 1)  # The missing lines are known to be zero.
        ahead = self.ahead(tile, stretch)
        if known is not None and known % depth == 0:
            cells = [cell for own in tile.totals for cell in own.values()]
            before = [cell.value for cell in cells]
            # With the branch outside the loops, the totals stay in their registers.
            with _when(is_fast), self.runs(stretch) as run:
                self.fast_steps(tile, run, count, depth, ahead)
            if self.is_hasty:
                is_fast &= _is_finite(functools.reduce(operator.add, (x.value for x in cells)))
            if not is_fast.constant:
                with r.when(~is_fast, rare=self.is_hasty):
                    for cell, value in zip(cells, before):
                        cell.value = value
                    with self.runs(stretch) as run:
                        self.staged_steps(tile, run, depth)
            return
        with self.runs(stretch) as (first, last):
            whole = last / depth * depth
            with _when(is_fast):
                self.fast_steps(tile, _Range(first, whole), count, depth, ahead)
            self.staged_steps(tile, _Range(select(is_fast, whole, first), last), depth)

    @contextmanager
    def runs(self, stretch: _Range) -> Iterator[_Range]:
        """Opens the loops over all digits of K but the last, and gives the range of that one."""
        ranges = [stretch, *(_Range(self.r.const(0), self.extent(x)) for x in self.k[1:])]
        with ExitStack() as loops:
            for axis, ends in zip(self.k[:-1], ranges):
                self.indices[axis.index] = loops.enter_context(self.r.loop(*ends))
            yield ranges[-1]

    def fast_steps(
        self, tile: Tile, run: _Range, columns: int | Value, depth: int, ahead: Prefetcher | None
    ) -> None:
        r, step, lag = self.r, self.step, self.lag()
        if may_lag := lag.constant != 0:
            remarks.note("technique", self.node.position, "lag")
        with r.loop(
            run.start, run.stop + lag * (step.lines - step.lines // step.turns), depth
        ) as at:
            for line in self.turns(tile):
                self.indices[self.k[-1].index] = own = at - line * lag
                with r.when((run.start <= own) & (own < run.stop)) if may_lag else nullcontext():
                    self.multiply(tile, self.reader(line, columns, depth), None)
                if ahead:
                    ahead.ask(line, step.lines // step.turns)
            if ahead:
                ahead.advance()

    def staged_steps(self, tile: Tile, run: _Range, depth: int) -> None:
        with self.r.loop(*run, depth) as at:
            self.indices[self.k[-1].index], left = at, (run.stop - at).min(depth)
            staged = self.stage(self.r.lift(tile.columns), left)
            for line in self.turns(tile):
                self.multiply(tile, functools.partial(self.read_staged, staged, line), left)

    def lag(self) -> Value:
        """How many elements along K a turn is behind the first, for each line between them.

        Rows that are a large power of two apart would otherwise all meet in one set of the cache.
        """
        step = self.step
        period = options().crowding_bytes
        is_long = step.vector.capacity * step.dtype.size >= period
        if not (self.main and is_long and step.turns > 1 and len(self.k) == 1):
            return self.r.const(0)
        is_crowded = (self.names.integer(self.main.stride(step.line)) % period).eq(0)
        return select(is_crowded, self.r.const(_LAG * step.width // step.lanes), 0)

    def turns(self, tile: Tile) -> Iterator[Value]:
        """Yields the first line of a turn, inside a loop that brings its totals to the front."""
        step = self.step
        with self.r.loop(0, step.lines, step.lines // step.turns) as line:
            yield line
            for totals in tile.totals if step.turns > 1 else ():
                first, *others = (cell.value for cell in totals.values())
                for cell, value in zip(totals.values(), [*others, first]):
                    cell.value = value

    # Reading B

    def points(self, line: Value, active: int | Value) -> Points:
        step = self.step
        indices = {k: self.indices[axis.index] for k, axis in enumerate(self.axes)}
        indices[self.axes.index(step.line)] += line
        lanes = Lanes(step.width, active, STRIP if step.strip else 1)
        constant = set(nests.buffers(self.node)) - {self.node.total.buffer}
        return Points(self.names, self.schedule, indices, lanes, constant, self.sizes)

    def reader(self, first: Value, columns: int | Value, depth: int) -> Read:
        step = self.step
        lines, active = (depth, columns) if step.runs_along_n else (columns, depth)
        points = functools.cache(lambda line: self.points(first + line, active))

        def read(term: Term, line: int) -> Value:
            if isinstance(lines, int) and line >= lines:
                return self.r.const(0, carrier(step.dtype), step.members)
            return points(line).value(term.unchecked).splat(step.members)

        return read

    def stage(self, columns: Value, depth: Value) -> Value:
        """Evaluates each line with all of its checks. Gives the address of the results."""
        r, step = self.r, self.step
        lines, active = (depth, columns) if step.runs_along_n else (columns, depth)
        size, zero = step.members * step.dtype.size, r.const(0, carrier(step.dtype), step.members)
        stack = r.stack(step.lines * len(step.terms) * size)
        with r.loop(0, step.lines) as line:
            start = stack + line * (len(step.terms) * size)
            with r.when(line < lines):
                points = self.points(line, step.width if step.strip else active)
                for k, term in enumerate(step.terms):
                    r.store(select(points.mask, points.value(term.checked), zero), start, k * size)
            with r.otherwise():
                for k in range(len(step.terms)):
                    r.store(zero, start, k * size)
        return stack

    def read_staged(self, stack: Value, first: Value, term: Term, line: int) -> Value:
        step = self.step
        slot = (first + line) * len(step.terms) + step.terms.index(term)
        size = step.members * step.dtype.size
        return self.r.load(carrier(step.dtype), step.members, stack, slot * size)

    # Prefetching

    def ahead(self, tile: Tile, stretch: _Range) -> Prefetcher | None:
        """Plans to ask for the next pass, or else the next group, while a tile is multiplied."""
        r, node, step, main = self.r, self.node, self.step, self.main
        if self.is_small or not main or main.lookups:
            return None
        sources = {x.buffer for x in nests.values(node.factors[1:]) if isinstance(x, nests.Access)}
        if step.strip and node.rows == 1 and len(sources) == 1:
            return None  # With no scales to apply, the loads themselves keep memory busy.
        stride = self.names.integer(main.stride(self.k[0]))
        across = self.names.integer(main.stride(step.line))
        inner = self.k[-2] if step.strip else step.depths[0]
        along = self.names.integer(main.stride(inner)) * (1 if step.strip else step.depths[1])
        line_bytes = operands.bytes_read(main, self.k) * step.members // step.width
        if self.stretch < self.k[0].capacity or node.m.capacity > node.rows:
            following = self.names.integer(main.stride(self.n[0])) * self.n[0].capacity
            is_last = stretch.stop >= self.extent(self.k[0])
            distance = select(is_last, following - stride * stretch.start, stride * self.stretch)
        elif step.runs_along_n:
            distance = stride * (options().pass_lines * step.lines)
        else:
            used = self.extent(self.k[0]) * line_bytes / self.k[0].capacity
            is_near = used * step.lines <= _FAR
            distance = select(is_near, across * step.lines, _NEAR)
            # If the next group has no gaps, memory is fastest in the order of addresses.
            is_dense = is_near & across.eq(used)
            across, along = (
                select(is_dense, along, across),
                select(is_dense, along * step.lines, along),
            )
        self.indices |= {axis.index: r.const(0) for axis in self.k} | {
            self.k[0].index: stretch.start
        }
        start = self.points(r.const(0), step.width).origin(main, ())[0] + distance
        # All tiles of a column share the work, so that memory is busy throughout.
        tiles = (self.extent(node.m) + node.rows - 1) / node.rows
        tiles = tiles if node.m.capacity > node.rows else r.const(1)
        depth = step.depths[1]
        steps = ((stretch.stop - stretch.start) * nests.capacity(self.k[1:]) + depth - 1) / depth
        lines = Lines(start, along, across, step.members * main.dtype.size)
        return Prefetcher(lines, tile.number * steps, tiles)

    # Multiplying

    def row_of_a(self, row: Value) -> Value:
        node, a = self.node, self.node.factors[0]
        assert isinstance(a, nests.Access)
        base = nests.affine(a.offset, [axis.index for axis in node.axes])[0]
        return self.names.address(a.buffer, base) + row * self.names.integer(a.stride(node.m))

    def correction(self, row: Value) -> Value:
        """A row of A has a run for each value of the digits that stand before the ragged one."""
        r, node = self.r, self.node
        digits = node.k[node.k.index(self.k[0]) :]
        length, total = self.names.integer(nests.length(digits)), r.cell(r.const(0, Type.I32))
        with r.loop(0, nests.capacity(node.k), nests.capacity(digits)) as start:
            total.value += node.dot.correction(self.row_of_a(row) + start, length)
        return total.value

    def position(self, digits: nests.Axes, rolled: nests.Axes) -> Value:
        terms = (self.indices[x.index] * nests.weight(digits, x) for x in rolled)
        return sum(terms, self.r.const(0))

    def multiply(self, tile: Tile, read: Read, left: Value | None) -> None:
        """One step. `left` is how much of it exists along K, if that may be less than all."""
        r, node, step = self.r, self.node, self.step
        here, size = self.position(node.k, self.k), node.factors[0].dtype.size

        def factors(row: Value, k: int) -> list[Value]:
            at = self.row_of_a(row), (here + k) * size
            if node.layout is not Layout.ALONG_K:
                return [r.load(node.dot.total, step.partial_sums, *at)]
            mask = None if left is None else r.iota(step.width, Type.I32) < left.to(Type.I32)
            return step.units(r.load(carrier(step.dtype), step.width, *at, mask=mask))

        def add(products: Sequence[Product], rows: range, left_units: _Factors) -> None:
            for (name, k, units), row in itertools.product(products, rows):
                total = tile.totals[row][name]
                for a, b in zip(left_units(tile.rows[row], k), units, strict=True):
                    total.value = node.dot.step(total.value, a, b)

        half = node.rows if node.rows <= _FEW or node.m.hi.value else node.rows // 2
        products, shared = step.products(read), functools.cache(factors)
        while some := list(itertools.islice(products, 1 if half == node.rows else _FEW)):
            add(some, range(half), shared)
            if half < node.rows:  # A tile that is half empty takes half the dots.
                with r.when(tile.rows[0] + half < self.extent(node.m)):
                    add(some, range(half, node.rows), functools.cache(factors))


def _is_finite(x: Value) -> Value:
    total = x.fold(operator.add)
    return (total - total).eq(0)


def _when(condition: Value) -> AbstractContextManager[None]:
    return nullcontext() if condition.constant else condition.routine.when(condition)

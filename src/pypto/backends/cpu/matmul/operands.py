"""Reads a matmul's operands as vectors of units. Past K they are zero."""

from collections.abc import Iterator, Sequence

from pypto.backends.cpu.conversions import carrier
from pypto.backends.cpu.loop import Routine, Value, select
from pypto.backends.cpu.matmul.dots import Dot
from pypto.backends.cpu.target import Target
from pypto.ir.types import LINE, Type


def panel(target: Target) -> int:
    """Six rows of this many columns leave just enough registers for the operands."""
    return target.lanes * (4 if target.registers == 32 else 2)


def spill(target: Target) -> int:
    """Rows of C are written up to the next multiple of this many columns."""
    return 4 * target.lanes


def ceil(a: Value, b: Value | int) -> Value:
    return (a + b - 1) / b


def part(dtype: Type, lanes: int, start: Value, count: Value) -> Value:
    """The first `count` elements, then zeros."""
    mask = start.routine.iota(lanes, Type.I32) < count.max(0).min(lanes).to(Type.I32)
    return start.routine.load(carrier(dtype), lanes, start, mask=mask)


def vectors(wide: Value, lanes: int) -> list[Value]:
    return [wide.shuffle(range(first, first + lanes)) for first in range(0, wide.lanes, lanes)]


class Rows:
    """A B whose rows run along N, at `count` rows from `first` on."""

    def __init__(
        self, dot: Dot, stored: Type, b: Value, stride: Value, k: Value, first: Value, count: int
    ) -> None:
        self.dot, self.stored, self.r = dot, stored, b.routine
        self.b, self.stride, self.k, self.first, self.count = b, stride, k, first, count
        self.lanes = self.r.target.lanes

    def units(self, column: Value, width: int, n: Value) -> list[list[Value]]:
        """For each unit, the vectors of `width` columns."""
        r, stored, size = self.r, self.stored, self.stored.size
        corner = self.b + self.first * self.stride + column * size
        staged = r.stack(self.count * width * size)
        inside = (self.first + self.count <= self.k) & (column + width <= n)
        with r.when(~inside, rare=True), r.loop(0, self.count) as row:
            live = select(self.first + row < self.k, n - column, 0)
            edge = part(stored, width, corner + row * self.stride, live)
            r.store(edge, staged, row * (width * size))
        at, step = select(inside, corner, staged), select(inside, self.stride, width * size)
        rows = []
        for _ in range(self.count):
            rows.append(r.load(carrier(stored), width, at))
            at += step
        group = self.dot.group
        return [
            vectors(self.dot.of_rows(rows[first : first + group], stored), self.lanes)
            for first in range(0, self.count, group)
        ]


class Columns:
    """A B whose rows run along K, at one vector of columns. A step reads a vector of each."""

    def __init__(
        self, dot: Dot, stored: Type, b: Value, stride: Value, n: Value, k: Value, first: Value
    ) -> None:
        self.dot, self.stored, self.r = dot, stored, b.routine
        self.lanes = self.r.target.lanes
        self.step = 4 * self.lanes // stored.size
        self.start, self.stride, self.k, self.columns = b + first * stride, stride, k, n - first

    def units(self, at: Value) -> Iterator[Value]:
        """Those of the step that starts `at` elements along K."""
        r, lanes, size = self.r, self.lanes, self.stored.size
        corner, staged = self.start + at * size, r.stack(4 * lanes * lanes)
        inside = (at + self.step <= self.k) & (self.columns >= lanes)
        with r.when(~inside, rare=True), r.loop(0, lanes) as row:
            live = select(row < self.columns, self.k - at, 0)
            edge = part(self.stored, self.step, corner + row * self.stride, live)
            r.store(edge, staged, row * (4 * lanes))
        source, step = select(inside, corner, staged), select(inside, self.stride, 4 * lanes)
        rows = []
        for _ in range(lanes):
            rows.append(r.load(Type.I32, lanes, source))
            source += step
        for word in _transposed(rows):
            yield from self.dot.of_word(word, self.stored)


def _transposed(rows: Sequence[Value]) -> list[Value]:
    """A square of words. Each stage is one shuffle instruction for each vector."""
    lanes = len(rows)

    def mix(x: Value, y: Value, *picks: int) -> Value:
        groups = range(0, lanes, 4)
        return x.shuffle([g + pick % 4 + pick // 4 * lanes for g in groups for pick in picks], y)

    def quarters(x: Value, y: Value, odd: int) -> Value:
        return x.shuffle([g + i for g in range(4 * odd, 2 * lanes, 8) for i in range(4)], y)

    fours = []
    for a, b, c, d in zip(*(rows[first::4] for first in range(4))):
        low = mix(a, b, 0, 4, 1, 5), mix(c, d, 0, 4, 1, 5)
        high = mix(a, b, 2, 6, 3, 7), mix(c, d, 2, 6, 3, 7)
        fours.append([mix(*x, *at) for x in (low, high) for at in ((0, 1, 4, 5), (2, 3, 6, 7))])
    for _ in range(len(fours).bit_length() - 1):
        pairs = list(zip(fours[::2], fours[1::2]))
        fours = [[quarters(x, y, odd) for x, y in zip(*pair)] for odd in (0, 1) for pair in pairs]
    return [word for four in fours for word in four]


def pack_a(dot: Dot, target: Target) -> Routine:
    """Rows of units, `pitch` bytes apart and zero up to a multiple of `multiple` elements.

    The last line of a row starts with its correction, which is zero unless the dot is biased.
    """
    r = Routine("pack_a", target)
    packed, pitch, source, stride, rows, k, multiple = r.parameters(7)
    lanes, size, unit = target.lanes * dot.group, dot.dtype.size, 4 // dot.group
    whole = k & -lanes
    with r.loop(0, rows) as row:
        into, start = packed + row * pitch, source + row * stride
        correction = r.cell(r.const(0, Type.I32, target.lanes))

        def put(x: Value, at: Value) -> None:
            r.store(dot.members(x, dot.dtype), into, at * unit)
            if dot.biased:
                bias = dot.of_bits(r.const(0, Type.I32, target.lanes))
                correction.value = dot.step(correction.value, x.bitcast(Type.I32), bias)

        with r.loop(0, whole, lanes) as at:
            r.prefetch(start + rows * stride, at * size)
            put(r.load(carrier(dot.dtype), lanes, start, at * size), at)
        with r.loop(whole, (k + multiple - 1) & -multiple, lanes) as at:
            put(part(dot.dtype, lanes, start + at * size, k - at), at)
        r.store(-correction.value.fold(Value.__add__), into, pitch - LINE)
    return r

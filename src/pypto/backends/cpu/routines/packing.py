"""Copies blocks of a matmul's operands into the order in which the micro-kernel reads them.

A becomes rows of units. B becomes panels, each `panel` columns wide and one unit-row after another.
Past K, A is zero and B is finite.
"""

from collections.abc import Sequence

from pypto.backends.cpu.conversions import carrier
from pypto.backends.cpu.loop import Routine, Value, select
from pypto.backends.cpu.routines.dots import Dot
from pypto.backends.cpu.target import Target
from pypto.ir.types import Type

DEPTH = 256  # units in a packed row of A
ROW_BYTES = 4 * DEPTH + 64  # then comes the row's correction, for a biased dot
_ROWS_AHEAD = 8


def panel(target: Target) -> int:
    """Six rows of this many columns leave just enough registers for the operands."""
    return target.lanes * (4 if target.registers == 32 else 2)


def _part(r: Routine, dtype: Type, lanes: int, base: Value, offset: Value, count: Value) -> Value:
    """The first `count` elements, then zeros."""
    mask = r.iota(lanes, Type.I32) < count.min(lanes).to(Type.I32)
    return r.load(carrier(dtype), lanes, base, offset, mask=mask)


def pack_a(dot: Dot, target: Target) -> Routine:
    r = Routine("pack_a", target)
    packed, source, stride, rows, k = r.parameters(5)
    lanes, size, unit = target.lanes * dot.group, dot.dtype.size, 4 // dot.group
    whole = k & -lanes
    with r.loop(0, rows) as row:
        into, start = packed + row * ROW_BYTES, source + row * stride
        correction = r.cell(r.const(0, Type.I32, target.lanes))

        def put(x: Value, at: Value) -> None:
            r.store(dot.of_a(x), into, at * unit)
            if dot.biased:
                bias = dot.of_words(r.const(0, Type.I32, target.lanes))
                correction.value = dot.step(correction.value, x.bitcast(Type.I32), bias)

        with r.loop(0, whole, lanes) as at:
            r.prefetch(start + rows * stride, at * size)
            put(r.load(carrier(dot.dtype), lanes, start, at * size), at)
        with r.when(whole < k):
            put(_part(r, dot.dtype, lanes, start, whole * size, k - whole), whole)
        if dot.biased:
            r.store(-correction.value.fold(Value.__add__), into, 4 * DEPTH)
    return r


def pack_b(dot: Dot, target: Target) -> Routine:
    """From rows along N."""
    r = Routine("pack_b", target)
    packed, source, stride, n, k = r.parameters(5)
    width, size = panel(target), dot.dtype.size
    units, whole = (k + dot.group - 1) / dot.group, n & -width
    with r.loop(0, units) as unit:
        numbers = [unit * dot.group + member for member in range(dot.group)]
        # A row past K is never read: the one before stands in, and is then cleared.
        starts = [source + number.min(k - 1) * stride for number in numbers]

        def put(rows: Sequence[Value], column: Value) -> None:
            real = [rows[0], *(select(i < k, x, 0) for i, x in zip(numbers[1:], rows[1:]))]
            r.store(dot.of_b(real), packed + unit * (4 * width), column * (4 * units))

        with r.loop(0, whole, width) as column:
            for start in starts:
                for line in range(0, width * size, 64):
                    r.prefetch(start + _ROWS_AHEAD * dot.group * stride + line, column * size)
            put(
                [r.load(carrier(dot.dtype), width, start, column * size) for start in starts],
                column,
            )
        with r.when(whole < n):
            put(
                [_part(r, dot.dtype, width, start, whole * size, n - whole) for start in starts],
                whole,
            )
    return r


def pack_transposed_b(dot: Dot, target: Target) -> Routine:
    """From rows along K. A step transposes four 32-bit words of as many rows as there are lanes."""
    r = Routine("pack_b", target)
    packed, source, stride, n, k = r.parameters(5)
    lanes, width, size = target.lanes, panel(target), dot.dtype.size
    units, whole = (k + dot.group - 1) / dot.group, k * size & -16
    per_step = 16 // (size * dot.group)
    staged, last = r.stack(16 * lanes), r.stack(4 * width * per_step)

    def step(starts: Sequence[Value], offset: Value, into: Value) -> None:
        words = _transposed([r.load(Type.I32, 4, start, offset) for start in starts])
        for number, vector in enumerate(unit for word in words for unit in _units(dot, word)):
            r.store(vector, into, 4 * width * number)

    with r.loop(0, (n + width - 1) & -width, lanes) as first:
        # Columns past N repeat the last one. Their results are never read.
        starts = [source + (first + lane).min(n - 1) * stride for lane in range(lanes)]
        into = packed + (first & -width) * (4 * units) + (first & width - 1) * 4
        with r.loop(0, whole, 16) as offset:
            # Each step asks for a quarter of the next panel's lines.
            ahead = source + (first + width + (offset >> 4 & 3) * (lanes // 4)) * stride
            for lane in range(lanes // 4):
                r.prefetch(ahead + lane * stride, offset)
            step(starts, offset, into + offset * (4 * width * per_step // 16))
        with r.when(whole < k * size):
            with r.loop(0, lanes) as row:
                start = source + (first + row).min(n - 1) * stride
                rest = _part(r, dot.dtype, 16 // size, start, whole, k - whole / size)
                r.store(rest, staged, 16 * row)
            step([staged + 16 * lane for lane in range(lanes)], r.const(0), last)
            done = whole / (size * dot.group)
            with r.loop(done, units) as unit:
                vector = r.load(Type.I32, lanes, last, (unit - done) * (4 * width))
                r.store(vector, into, unit * (4 * width))
    return r


def _units(dot: Dot, word: Value) -> list[Value]:
    """The units that a vector of transposed words holds, in the order of K."""
    size = dot.dtype.size
    if size * dot.group == 4:
        return [dot.of_words(word)]
    if dot.dtype is Type.BF16:
        return [word << 16, word & 0xFFFF0000]
    if dot.dtype is Type.F16:
        return [dot.of_b([(word >> shift).to(Type.U16)]) for shift in (0, 16)]
    elements = [word << 24 - 8 * byte >> 24 for byte in range(4)]
    return [dot.of_b(elements[at : at + dot.group]) for at in range(0, 4, dot.group)]


def _transposed(rows: Sequence[Value]) -> list[Value]:
    """Four vectors, each with one word of every row. No shuffle crosses a 128-bit lane."""
    a, b, c, d = (_joined(rows[first::4]) for first in range(4))

    def mix(x: Value, y: Value, *picks: int) -> Value:
        groups = range(0, x.lanes, 4)
        return x.shuffle([g + pick % 4 + pick // 4 * x.lanes for g in groups for pick in picks], y)

    low = mix(a, b, 0, 4, 1, 5), mix(c, d, 0, 4, 1, 5)
    high = mix(a, b, 2, 6, 3, 7), mix(c, d, 2, 6, 3, 7)
    return [mix(*pair, *picks) for pair in (low, high) for picks in ((0, 1, 4, 5), (2, 3, 6, 7))]


def _joined(parts: Sequence[Value]) -> Value:
    if len(parts) == 1:
        return parts[0]
    first, second = _joined(parts[: len(parts) // 2]), _joined(parts[len(parts) // 2 :])
    return first.shuffle(range(2 * first.lanes), second)

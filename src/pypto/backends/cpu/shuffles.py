"""Rearrangements of lanes, in steps that are single instructions on every target.

LLVM lowers one wide shuffle poorly, and x86 moves lanes cheaply only within 16 bytes.
"""

from collections.abc import Callable, Sequence

from pypto.backends.cpu.loop import Value

_SEGMENT = 16  # bytes


def native(x: Value) -> int:
    """How many such elements fill a register."""
    return 4 * x.routine.target.lanes // x.dtype.size


def split(x: Value, lanes: int) -> list[Value]:
    if lanes >= x.lanes:
        return [x]
    return [x.shuffle(range(first, first + lanes)) for first in range(0, x.lanes, lanes)]


def joined(parts: Sequence[Value]) -> Value:
    """A power of two of equal vectors, end to end."""
    if len(parts) == 1:
        return parts[0]
    low, high = joined(parts[: len(parts) // 2]), joined(parts[len(parts) // 2 :])
    return low.shuffle(range(2 * low.lanes), high)


def woven(parts: Sequence[Value]) -> Value:
    """The first lane of each, then the second of each, and so on, for a power of two of parts."""
    count, lanes, dtype = len(parts), parts[0].lanes, parts[0].dtype
    if count == 1 or lanes < side(dtype.size):
        picks = [k % count * lanes + k // count for k in range(count * lanes)]
        return joined(parts).shuffle(picks)
    group = 1
    while len(parts) > 1:
        parts = [_zipped(a, b, group) for a, b in zip(parts[::2], parts[1::2])]
        group *= 2
    return parts[0]


def _zipped(a: Value, b: Value, group: int) -> Value:
    """Takes `group` lanes from each in turn, a register at a time."""
    lanes = min(max(native(a), group), a.lanes)
    picks = [
        k + source + j
        for k in range(0, lanes, group)
        for source in (0, lanes)
        for j in range(group)
    ]
    pairs = zip(split(a, lanes), split(b, lanes))
    return joined([x.shuffle(half, y) for x, y in pairs for half in (picks[:lanes], picks[lanes:])])


def strided(x: Value, stride: int, first: int = 0) -> Value:
    """The lanes `x[first::stride]`, a register at a time."""
    if stride == 1:
        return x
    lanes = min(native(x), x.lanes // stride) * stride
    return joined([part.shuffle(range(first, lanes, stride)) for part in split(x, lanes)])


def side(size: int) -> int:
    """The edge of the squares that `transposed` turns, for elements of `size` bytes."""
    return _SEGMENT // size


def transposed(columns: Sequence[Value]) -> list[Value]:
    """The rows of a strip of squares, from its columns."""
    edge = columns[0].lanes
    return _turned_in_segments([joined(columns[k::edge]) for k in range(edge)])


def _turned_in_segments(vectors: Sequence[Value]) -> list[Value]:
    """Transposes each square that has one segment of every vector as its rows."""
    edge, lanes = len(vectors), vectors[0].lanes
    half = edge // 2
    low = [k - k % edge + k % edge // 2 + k % 2 * lanes for k in range(lanes)]
    high = [k + half for k in low]
    for _ in range(half.bit_length()):
        pairs = zip(vectors, vectors[half:])
        vectors = [a.shuffle(picks, b) for a, b in pairs for picks in (low, high)]
    return list(vectors)


def square(rows: Sequence[Value]) -> list[Value]:
    """Transposes as many whole registers as each has lanes, by one shuffle a stage for each."""
    lanes, edge = len(rows), side(rows[0].dtype.size)
    even = [first + k for first in range(0, 2 * lanes, 2 * edge) for k in range(edge)]
    groups = [_turned_in_segments(rows[first : first + edge]) for first in range(0, lanes, edge)]
    for _ in range(len(groups).bit_length() - 1):
        groups = [
            [a.shuffle(picks, b) for a, b in zip(*pair)]
            for picks in (even, [k + edge for k in even])
            for pair in zip(groups[::2], groups[1::2])
        ]
    return [column for group in groups for column in group]


def folded_rows(x: Value, rows: int, combine: Callable[[Value, Value], Value]) -> Value:
    """One lane for each row. A row is combined in the same order as `Value.fold` would."""
    if rows == 1:
        return x.fold(combine)
    lanes, width = min(native(x), x.lanes), x.lanes // rows
    if width > lanes:
        x, width = joined([row.fold(combine, lanes) for row in split(x, width)]), lanes
    vectors, owners = split(x, lanes), [lane // width for lane in range(x.lanes)]
    while width > 1:
        if len(vectors) == 1:
            vectors, owners = vectors * 2, owners * 2
        half, block = width // 2, min(max(width, side(x.dtype.size)), lanes)
        low = [
            source + k
            for first in range(0, lanes, block)
            for source in (0, lanes)
            for k in range(first, first + block)
            if k % width < half
        ]
        pairs = zip(vectors[::2], vectors[1::2])
        vectors = [
            combine(a.shuffle(low, b), a.shuffle([k + half for k in low], b)) for a, b in pairs
        ]
        owners = [owners[first + k] for first in range(0, len(owners), 2 * lanes) for k in low]
        width = half
    return joined(vectors).shuffle([owners.index(row) for row in range(rows)])


def scanned(x: Value, neutral: float, combine: Callable[[Value, Value], Value]) -> Value:
    """The inclusive running combination of the lanes."""
    for level in range((x.lanes - 1).bit_length()):
        # The upper half of each group takes in the last lane of the lower half.
        half = 1 << level
        picks = [(k & -half) - 1 if k & half else x.lanes for k in range(x.lanes)]
        source = x
        if x.dtype.is_float and half * x.dtype.size == _SEGMENT and x.lanes == 2 * half:
            # As one shuffle, LLVM inserts into an arbitrary register and so waits for its value.
            source = x.shuffle([k | half - 1 for k in range(x.lanes)]).intrinsic("arithmetic.fence")
            picks = [k - half if k & half else x.lanes for k in range(x.lanes)]
        x = combine(source.shuffle(picks, neutral), x)
    return x

"""Finds the positions of the largest keys of a row, in order.

A cheap lower bound on the last wanted key leaves few candidates. Each becomes an I64 entry, its key
above its inverted position, so that entries are distinct and the larger one always comes first.
"""

import operator

from pypto.backends.cpu import shuffles
from pypto.backends.cpu.loop import Cell, Routine, Value, select
from pypto.backends.cpu.loop.printer import Module
from pypto.backends.cpu.target import Target
from pypto.ir.types import Type

_LINE = 16  # keys in a cache line, and the width of most steps on every target
_BAND = 8  # streams that the hardware prefetches well
_FEW_GROUPS = 64
_DIGITS, _BUCKETS = 4, 256
_LOWEST, _HIGHEST = Type.I32.limits


def work_bytes(capacity: int) -> int:
    """The scratch for a row of at most `capacity` keys: two arrays of entries, and padding."""
    return 16 * (-(-capacity // _LINE) + 1) * _LINE


def build(target: Target) -> Module:
    """`sort_keys(keys, length, result, count, work)`, for `count <= length` I32 keys.

    It writes the I32 positions of the `count` largest, largest first, ties by lower position.
    """
    r = Routine("sort_keys", target)
    keys, length, result, count, work = r.parameters(5)
    with r.when(count > 0):
        bound = r.cell(r.const(_LOWEST, Type.I32))
        groups = (2 * count + _LINE - 1) & -_LINE
        with r.when(groups < length):
            _group_maxima(r, keys, length, work, groups)
            with r.when(groups <= _FEW_GROUPS):
                _bound_by_counting(r, work, groups, count, bound)
            with r.otherwise():
                _bound_by_bisection(r, work, groups, count, bound)
        found = _candidates(r, keys, length, bound.value, count, work)
        with r.when(found <= 20 * target.lanes):
            _rank_by_counting(r, work, found, result, count)
        with r.otherwise():
            entries = _radix_sort(r, work, work + 8 * found, found)
            with r.loop(0, count) as i:
                r.store(~r.load(Type.I32, 1, entries, 8 * i), result, 4 * i)
    module = Module()
    module.add(r, export=True)
    return module


def _group_maxima(r: Routine, keys: Value, length: Value, maxima: Value, groups: Value) -> None:
    """Groups are strided, so that a sorted row is no worse than any. The ragged end is left out."""
    end = length - groups + 1
    with r.loop(0, end, _BAND * groups) as band:
        earlier = select(band.eq(0), keys, maxima)
        with r.loop(0, groups, _LINE) as group:
            best = r.cell(r.load(Type.I32, _LINE, earlier, 4 * group))
            with r.loop(4 * band, 4 * end.min(band + _BAND * groups), 4 * groups) as offset:
                best.value = best.value.max(r.load(Type.I32, _LINE, keys + 4 * group, offset))
            r.store(best.value, maxima, 4 * group)


def _bound_by_counting(r: Routine, keys: Value, length: Value, count: Value, bound: Cell) -> None:
    """The `count`-th largest key is the least of those that fewer than `count` exceed."""
    least = r.cell(r.const(_HIGHEST, Type.I32, _LINE))
    with r.loop(0, length, _LINE) as i:
        these = r.load(Type.I32, _LINE, keys, 4 * i)
        above = _count_above(r, these, keys, length)
        least.value = least.value.min(select(above < count.to(Type.I32), these, _HIGHEST))
    bound.value = least.value.fold(Value.min)


def _count_above(r: Routine, these: Value, items: Value, length: Value) -> Value:
    """How many items exceed each lane. It reads up to a multiple of four."""
    above, size = r.cell(these.like(0)), these.dtype.size
    with r.loop(0, size * length, 4 * size) as offset:
        for k in range(4):
            item = r.load(these.dtype, 1, items, offset + k * size)
            above.value = above.value - select(item > these, these.like(-1), 0)
    return above.value


def _bound_by_bisection(r: Routine, keys: Value, length: Value, count: Value, bound: Cell) -> None:
    """A value that `count` keys reach, and not many more unless they are equal."""
    step = r.cell(1 << 31)
    with r.repeat() as again:
        trial = bound.value + step.value.to(Type.I32)
        below = r.cell(r.const(0, Type.I32, _LINE))
        with r.loop(0, 4 * length, 4 * _LINE) as offset:
            short = r.load(Type.I32, _LINE, keys, offset) < trial
            below.value = below.value - select(short, below.value.like(-1), 0)
        surplus = length - below.value.fold(operator.add).to(Type.I64) - count
        bound.value = select(surplus >= 0, trial, bound.value)
        step.value = step.value >> 1
        again(step.value.ne(0) & ((surplus < 0) | (surplus > count >> 4)))


def _candidates(
    r: Routine, keys: Value, length: Value, bound: Value, count: Value, entries: Value
) -> Value:
    """Makes entries of the keys that reach `bound`, in order of position. Gives their number."""
    found, start = r.cell(0), r.const(0)
    for width in 64, r.target.lanes, 1:
        stop = length & -width
        with r.loop(start, stop, width) as first:
            # A key that only equals the bound loses to every earlier candidate.
            least = select(found.value < count, bound, bound.min(_HIGHEST - 1) + 1)
            hits = r.cell((r.load(Type.I32, width, keys, 4 * first) >= least).mask_bits())
            if width == 64:
                with r.when(hits.value.eq(-1)):  # as in every step of a full sort
                    _take_all(r, keys, first, width, entries + 8 * found.value)
                    found.value, hits.value = found.value + width, r.const(0)
            with r.when(hits.value.ne(0)), r.repeat() as again:
                nonzero = r.const(True, Type.BOOL)
                position = first + r.instruction("llvm.cttz.i64", Type.I64, 1, hits.value, nonzero)
                key = r.load(Type.I32, 1, keys, 4 * position).to(Type.I64)
                r.store(key << 32 | position ^ 0xFFFFFFFF, entries, 8 * found.value)
                found.value = found.value + 1
                hits.value = hits.value & hits.value - 1
                again(hits.value.ne(0))
        start = stop
    return found.value


def _take_all(r: Routine, keys: Value, first: Value, count: int, entries: Value) -> None:
    lanes = r.target.lanes
    with r.loop(0, count, lanes) as i:
        positions = r.iota(lanes, Type.I32) + (first + i).to(Type.I32)
        these = r.load(Type.I32, lanes, keys + 4 * first, 4 * i)
        r.store(shuffles.woven([~positions, these]), entries, 8 * i)


def _rank_by_counting(
    r: Routine, entries: Value, found: Value, result: Value, count: Value
) -> None:
    """Quadratic, but free of unpredictable branches."""
    lanes = r.target.lanes
    ranks, nowhere = r.stack(8 * lanes), r.stack(4)
    # The padding exceeds nothing, and every entry exceeds it, so it is never among the first.
    r.store(r.const(Type.I64.limits[0], Type.I64, lanes), entries, 8 * found)
    with r.loop(0, found, lanes) as first:
        r.store(_count_above(r, r.load(Type.I64, lanes, entries, 8 * first), entries, found), ranks)
        for lane in range(lanes):
            rank = r.load(Type.I64, 1, ranks, 8 * lane)
            position = ~r.load(Type.I32, 1, entries + 8 * first, 8 * lane)
            r.store(position, select(rank < count, result + 4 * rank, nowhere))


def _radix_sort(r: Routine, entries: Value, spare: Value, found: Value) -> Value:
    """Stable, by descending key. Gives whichever of the two arrays ends up sorted."""
    table_bytes = 4 * _BUCKETS
    tables = r.stack(_DIGITS * table_bytes)

    def bucket(array: Value, digit: Value, offset: Value) -> Value:
        byte = r.load(Type.U8, 1, array + 4 + digit, offset).to(Type.I64)
        return tables + digit * table_bytes + 4 * byte

    def advance(counter: Value) -> Value:
        before = r.load(Type.U32, 1, counter)
        r.store(before + 1, counter)
        return before.to(Type.I64)

    with r.loop(0, _DIGITS * table_bytes, 4 * _LINE) as offset:
        r.store(r.const(0, Type.U32, _LINE), tables, offset)
    with r.loop(0, 8 * found, 8) as offset:
        for place in range(_DIGITS):
            advance(bucket(entries, r.const(place), offset))
    source, sink = r.cell(entries), r.cell(spare)
    with r.loop(0, _DIGITS) as digit:
        alike = r.load(Type.U32, 1, bucket(source.value, digit, r.const(0)))
        with r.when(alike.to(Type.I64) < found):
            # Buckets start from the largest byte, and the top byte is signed.
            largest = select(digit.eq(_DIGITS - 1), r.const(0x7F), 0xFF)
            total = r.cell(r.const(0, Type.U32))
            with r.loop(0, _BUCKETS) as i:
                slot = 4 * (i ^ largest)
                size = r.load(Type.U32, 1, tables + digit * table_bytes, slot)
                r.store(total.value, tables + digit * table_bytes, slot)
                total.value = total.value + size
            with r.loop(0, 8 * found, 8) as offset:
                entry = r.load(Type.I64, 1, source.value, offset)
                r.store(entry, sink.value, 8 * advance(bucket(source.value, digit, offset)))
            source.value, sink.value = sink.value, source.value
    return source.value

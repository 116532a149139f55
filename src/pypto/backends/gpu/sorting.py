"""Sorts, as ordinary nests.

A key and its position are packed into one I64, so that all entries differ and ties need no care.
A few of the largest are picked one by one. Otherwise each entry of a run is ranked by counting
those above it, and runs are merged in pairs, each entry finding its place by bisection.
"""

import math

from pypto.backends.gpu import statements
from pypto.ir import nests, scalar
from pypto.ir import tile as ir
from pypto.ir.expr import ONE, ZERO, Expr, Int, Sym, expr
from pypto.ir.types import Type, power_of_two

MAX_PICKS = 16
RUN = 256

_LOWEST, _HIGHEST = -(2**63), 2**63 - 1


def lower(node: nests.Sort, own: list[ir.Buffer]) -> list[ir.Node]:
    """Adds the locals that it needs to `own`."""
    sort = _Sort(node, own)
    found = sort.by_picking() if statements.top(node.count) <= MAX_PICKS else sort.by_ranking()
    for new in ir.walk(found):
        new.position = node.position
    return found


def _number(n: Int) -> nests.Value:
    return nests.Index(Type.I64, expr(n))


def _apply(op: str, *operands: nests.Value, dtype: Type = Type.I64) -> nests.Value:
    return nests.Apply(dtype, op, operands)


def _above(a: nests.Value, b: nests.Value) -> nests.Value:
    return _apply("lt", b, a, dtype=Type.BOOL)


def _axis(capacity: int, stop: Expr) -> nests.Axis:
    return nests.Axis(Sym("x", 0, capacity - 1, upper=[stop - 1]), ZERO, stop)


class _Sort:
    def __init__(self, node: nests.Sort, own: list[ir.Buffer]) -> None:
        self.node, self.own = node, own
        self.capacity = statements.top(node.length)

    def temporary(self, width: int, dtype: Type = Type.I64) -> nests.Access:
        """The first of `width` elements for each row."""
        tops = [statements.top(axis) for axis in self.node.axes]
        self.own.append(ir.Buffer("sorted", dtype, math.prod(tops) * width))
        row = ZERO
        for axis, size in zip(self.node.axes, tops):
            row = row * size + axis.index.expr
        return nests.Access(dtype, self.own[-1], row * (width * dtype.size))

    def at(self, row: nests.Access, i: Expr | nests.Value, size: Expr | None) -> nests.Access:
        """Element `i` of a row, which is checked against `size` if one is given."""
        step = expr(row.dtype.size)
        if isinstance(i, Expr):
            limits = (nests.Limit(i, size),) if size is not None else ()
            return nests.Access(row.dtype, row.buffer, row.offset + i * step, limits)
        assert size is not None
        return nests.Access(row.dtype, row.buffer, row.offset, (), (nests.Lookup(i, size, step),))

    def entry(self, i: Expr, *, checked: bool = False) -> nests.Value:
        """Strictly between the lowest and the highest I64."""
        keys, length = self.node.keys, self.node.length
        row = nests.Access(Type.I32, keys.buffer, keys.offset.split(length.index)[1])
        key = _apply("convert", self.at(row, i, length.hi if checked else None))
        return _apply("add", _apply("mul", key, _number(2**32)), _number(2**31 - 1 - i))

    def result(self, place: Expr | nests.Value, entry: nests.Value) -> nests.Output:
        result, count = self.node.result, self.node.count
        row = nests.Access(Type.I32, result.buffer, result.offset.split(count.index)[1])
        position = _apply("sub", _number(2**31 - 1), _apply("and", entry, _number(2**32 - 1)))
        target = self.at(row, place, None if isinstance(place, Expr) else count.hi)
        return nests.Output(target, _apply("convert", position, dtype=Type.I32))

    def by_picking(self) -> list[ir.Node]:
        rows, length = self.node.axes, self.node.length
        entries = self.at(self.temporary(self.capacity), length.index.expr, None)
        last, best = self.temporary(1), self.temporary(1)
        left = _apply("select", _above(last, entries), entries, _number(_LOWEST))
        pick = scalar.counter("pick", self.node.count.hi)
        body: list[ir.Node] = [
            nests.Nest((*rows, length), (nests.Output(best, left, "max", "reduce"),), len(rows)),
            nests.Nest(rows, (nests.Output(last, best),)),
            nests.Nest(rows, (self.result(pick.expr, best),)),
        ]
        return [
            nests.Nest((*rows, length), (nests.Output(entries, self.entry(length.index.expr)),)),
            nests.Nest(rows, (nests.Output(last, _number(_HIGHEST)),)),
            nests.For(pick, self.node.count.hi, body),
        ]

    def by_ranking(self) -> list[ir.Node]:
        rows, length = self.node.axes, self.node.length
        if self.capacity <= RUN:
            other = _axis(self.capacity, length.hi)
            rank = self.at(self.temporary(self.capacity, Type.I32), length.index.expr, None)
            entry = self.entry(length.index.expr)
            return [
                self.counted((length, other), rank, self.entry(other.index.expr), entry),
                statements.Permutation((*rows, length), (self.result(rank, entry),)),
            ]
        # Padding sorts last, and its entries differ too.
        size = power_of_two(self.capacity)
        everything, row = _axis(size, expr(size)), self.temporary(size)
        i = everything.index.expr
        inside = nests.Within(Type.BOOL, nests.Limit(i, length.hi))
        padding = _number(_LOWEST + 2**31 - 1 - i)
        padded = _apply("select", inside, self.entry(i, checked=True), padding)
        out: list[ir.Node] = [
            nests.Nest((*rows, everything), (nests.Output(self.at(row, i, None), padded),))
        ]
        run, own, other = (_axis(n, expr(n)) for n in (size // RUN, RUN, RUN))
        first = run.index.expr * RUN
        rank = self.at(self.temporary(size, Type.I32), first + own.index.expr, None)
        entry, rival = (self.at(row, first + x.index.expr, None) for x in (own, other))
        row = self.temporary(size)
        place = self.at(self.at(row, first, None), rank, expr(RUN))
        out.append(self.counted((run, own, other), rank, rival, entry))
        out.append(statements.Permutation((*rows, run, own), (nests.Output(place, entry),)))
        width = RUN
        while width < size:
            row, width = self.merged(row, width, size, out), 2 * width
        count = self.node.count
        found = self.result(count.index.expr, self.at(row, count.index.expr, expr(size)))
        return [*out, nests.Nest((*rows, count), (found,))]

    def counted(
        self, axes: tuple[nests.Axis, ...], rank: nests.Access, rival: nests.Value, own: nests.Value
    ) -> nests.Nest:
        axes = (*self.node.axes, *axes)
        ahead = _apply("convert", _above(rival, own), dtype=Type.I32)
        return nests.Nest(axes, (nests.Output(rank, ahead, "add", "reduce"),), len(axes) - 1)

    def merged(self, row: nests.Access, width: int, size: int, out: list[ir.Node]) -> nests.Access:
        """Joins the sorted runs of `width` entries in pairs."""
        pair, side, own = (_axis(n, expr(n)) for n in (size // (2 * width), 2, width))
        first = pair.index.expr * (2 * width)
        entry = self.at(row, first + side.index.expr * width + own.index.expr, None)
        rivals = self.at(row, first + (ONE - side.index.expr) * width, None)
        ahead = _number(0)
        for step in [*(width >> k for k in range(1, width.bit_length())), 1]:
            rival = self.at(rivals, _apply("add", ahead, _number(step - 1)), expr(width))
            more = _apply("add", ahead, _number(step))
            ahead = _apply("select", _above(rival, entry), more, ahead)
        joined = self.temporary(size)
        place = _apply("add", ahead, _number(own.index.expr))
        target = self.at(self.at(joined, first, None), place, expr(2 * width))
        axes = (*self.node.axes, pair, side, own)
        out.append(statements.Permutation(axes, (nests.Output(target, entry),)))
        return joined

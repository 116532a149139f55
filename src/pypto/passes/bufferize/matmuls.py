"""Lowers a matmul to calls on matrices that are read in place wherever they can be."""

import dataclasses
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import NamedTuple, TypeVar

from pypto.ir import nests, scalar
from pypto.ir import tile as ir
from pypto.ir.expr import ONE, ZERO, Expr, expr
from pypto.ir.types import Type
from pypto.passes.bufferize.elements import Elements, Place, Point
from pypto.passes.bufferize.storage import Storage, whole
from pypto.passes.tile.staging import MAX_ROWS

_T = TypeVar("_T")


class _Operand(NamedTuple):
    matrix: nests.Matrix
    transposed: bool = False
    in_range: Expr = ONE  # whether the matrix may be read in place


def lower(storage: Storage, node: ir.Matmul, panel: int) -> Place:
    a, b, *begun = node.operands
    if a.dtype is b.dtype and 4 * node.shape[-1] <= panel and node.shape[-2] > MAX_ROWS:
        # So few columns would leave vectors empty. As few rows they do not, and the bits are equal.
        swapped = ir.Matmul(*_turned(node), (_transposed(b), _transposed(a)))
        place = lower(storage, swapped, panel)
        return dataclasses.replace(
            place, strides=_swapped(place.strides), sizes=_swapped(place.sizes)
        )
    m, n, k = *node.valid[-2:], scalar.minimum(a.valid[-1], b.valid[-2])
    columns = -(-node.shape[-1] // panel) * panel
    # Rows a large power of two apart would all fall into the same sets of the cache.
    padded = (*node.shape[:-1], columns + 16 * (columns % 256 == 0))
    result = storage.places[begun[0]] if begun else Place.of(storage.temporary(node, padded))
    with ExitStack() as loops:
        batch: Point = ()
        for count in node.valid[:-2]:
            if count is ONE:
                batch += (ZERO,)
            else:
                index = scalar.counter("batch", count)
                loops.enter_context(storage.loop(index, count, parallel=True))
                batch += (index.expr,)
        c = nests.Matrix(result.buffer, result.offset([*batch, ZERO, ZERO]), result.strides[-2])

        def multiply(left: _Operand, right: _Operand) -> None:
            matrices = c, left.matrix, right.matrix, right.transposed
            storage.emit(nests.Matmul(a.dtype, b.dtype, *matrices, m, n, k, bool(begun)))

        left, right = _Slice(storage, a, batch, (m, k)), _Slice(storage, b, batch, (k, n))
        direct = left.in_place(transposable=False), right.in_place(transposable=True)
        in_range = scalar.logical_and(*(operand.in_range for operand in direct))
        if in_range is ONE:
            multiply(*direct)
            return result
        with storage.block() as fast:
            multiply(*direct)
        with storage.block() as clipped:
            slices = zip((left, right), direct)
            multiply(*(x if x.in_range is ONE else part.copied() for part, x in slices))
        storage.emit(ir.If(in_range, fast, clipped))
    return result


def _swapped(items: Sequence[_T]) -> tuple[_T, ...]:
    return (*items[:-2], items[-1], items[-2])


def _turned(tile: ir.Tile) -> tuple[Type, tuple[int, ...], Point]:
    return tile.dtype, _swapped(tile.shape), _swapped(tile.valid)


def _transposed(tile: ir.Tile) -> ir.Tile:
    return ir.Transpose(*_turned(tile), (tile,), _swapped(range(len(tile.shape))))


def _unmasked(value: nests.Value) -> tuple[nests.Value, list[nests.Limit]]:
    """What `value` is wherever some limits hold."""
    match value:
        case nests.Apply(op="select", operands=(test, inner, _)):
            leaves = [x for x in nests.values([test]) if getattr(x, "op", None) != "and"]
            limits = [x.limit for x in leaves if isinstance(x, nests.Within)]
            if len(limits) == len(leaves):
                inner, more = _unmasked(inner)
                return inner, limits + more
    return value, []


class _Slice:
    """The leading `extents` of one matrix of an operand."""

    def __init__(self, storage: Storage, tile: ir.Tile, batch: Point, extents: Point) -> None:
        self.storage, self.tile, self.extents = storage, tile, extents
        batch = tuple(ZERO if size == 1 else i for i, size in zip(batch, tile.shape))
        self.read: Callable[[Elements, Point], nests.Value] = lambda elements, point: elements.read(
            tile, (*batch, *point)
        )

    def in_place(self, *, transposable: bool) -> _Operand:
        axes, point = self.storage.box(self.tile.shape[-2:], whole(self.extents))
        indices = [axis.index for axis in axes.values()]
        value, limits = _unmasked(self.read(Elements(self.storage, set(indices)), point))
        if not isinstance(value, nests.Access) or value.lookups:
            return self.copied()
        base, found = nests.affine(value.offset, indices)
        size = expr(self.tile.dtype.size)
        down, across = (dict(zip(axes, found)).get(k, size) for k in range(2))
        if across is not size and not (transposable and down is size):
            return self.copied()
        # Views only ever move forward, so the two corners decide.
        first, last = dict.fromkeys(indices, ZERO), {x.index: x.hi - 1 for x in axes.values()}
        limits += value.limits
        checks = [scalar.less_equal(0, scalar.substitute(i, first)) for i, _ in limits]
        checks += [scalar.less(scalar.substitute(i, last), stop) for i, stop in limits]
        matrix = nests.Matrix(value.buffer, base, down if across is size else across)
        return _Operand(matrix, across is not size, scalar.logical_and(*checks))

    def copied(self) -> _Operand:
        flat = ir.Tile(self.tile.dtype, self.tile.shape[-2:], self.extents, ())
        place = Place.of(self.storage.temporary(flat))

        def compute(elements: Elements, point: Point) -> nests.Output:
            target = nests.Access(flat.dtype, place.buffer, place.offset(point))
            return nests.Output(target, self.read(elements, point))

        self.storage.emit(*self.storage.covering(flat.shape, whole(self.extents), compute))
        return _Operand(nests.Matrix(place.buffer, ZERO, place.strides[0]))

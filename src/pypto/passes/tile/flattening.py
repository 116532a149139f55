"""Merges neighbouring axes of whole tensors, such as the batch and the sequence.

    x = load a[b, s, k]                      x = load a[b * s, k]
    y = matmul(exp(x), w[1, k, n])    ->     y = matmul(exp(x), w[k, n])
    store out[b, s, n] = y                   store out[b * s, n] = y

A batch that shares its weights should read them once, however short its sequences. Dynamic axes
merge only in memory, so such a product goes through two locals, as the user's own reshapes do.
Stores and sums then take the merged layout where their operands allow it. That leaves most of the
locals needless, and makes one long axis of two that may be short.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Sequence, Set
from typing import Any, TypeVar

from pypto.ir import remarks, reshapes, rewriting, scalar, unbounded
from pypto.ir import tile as ir
from pypto.ir.expr import ONE, ZERO, Expr
from pypto.ir.tile import UNBOUNDED
from pypto.passes import compiler_pass
from pypto.passes.bufferize.fusion import merges_axes
from pypto.passes.tile import dead_code
from pypto.passes.tile.strides import Spacings
from pypto.passes.tile.tiling.parts import operand_axes

_T = TypeVar("_T")
_ENOUGH_ROWS = 64  # A product of so many pays for reading its weights.
_MERGEABLE = (ir.Splat, ir.Map, ir.Window, ir.Reshape, ir.Concat, ir.Reduce, ir.Scan)


@compiler_pass
def run(function: ir.Function, spacings: Spacings) -> ir.Function:
    if not unbounded.occurs(function):
        return function
    body = _with_flat_products(function.body)
    tiles = (x for x in ir.walk(body) if isinstance(x, ir.Tile))
    extents = {v for x in tiles for n, v in zip(x.shape, x.valid) if n == UNBOUNDED}
    # A strided argument would be copied for a merged layout, and a tile computed in both layouts
    # would cost twice. Either is worth it only where a product or the user has merged those axes.
    for is_eager in (False,) if spacings else (True, False):
        merger = _Merger(extents, is_eager)
        merged = dead_code.run(dataclasses.replace(function, body=merger.block(body)))
        if _work(merged.body) <= _work(body):
            break
    return dead_code.run(dataclasses.replace(merged, body=_forwarded(merged)))


def _work(block: Sequence[ir.Node]) -> int:
    return sum(isinstance(x, ir.Map | ir.Reduce | ir.Scan) for x in ir.walk(block))


def _with_flat_products(block: Sequence[ir.Node]) -> list[ir.Node]:
    results: dict[ir.Tile, ir.Tile] = {}

    def expand(node: ir.Node) -> list[ir.Node]:
        if not (isinstance(node, ir.Matmul) and _shares_weights(node)):
            return [node]
        remarks.note("technique", node.position, "shared weights")
        (a, b), axis = node.operands, len(node.shape) - 3
        *before, rows = _reshaped(a, _merged_box(a, axis))
        weights = _squeezed(b, axis)
        product = ir.Matmul(node.dtype, *_merged_box(node, axis), (rows, weights))
        inside, flat = expand(product), results.get(product, product)
        *after, results[node] = _reshaped(flat, (node.shape, node.valid))
        nodes = [*before, rows, weights, *inside, *after, results[node], node]
        for new in nodes:
            new.position = node.position
        return nodes

    return rewriting.replaced(rewriting.expanded(block, expand), results)


def _reshaped(tile: ir.Tile, box: unbounded.Box) -> tuple[Any, ...]:
    """The nodes that give a tile another shape. The last one is the result."""
    if reshapes.keeps_unbounded(tile.shape, box[0]):
        return (ir.Reshape(tile.dtype, *box, (tile,), False),)
    return unbounded.through_memory(tile, box)


def _shares_weights(node: ir.Matmul) -> bool:
    a, b = node.operands
    is_shared = len(node.shape) > 2 and set(b.shape[:-2]) == {1} and UNBOUNDED not in b.shape
    return (
        is_shared
        and UNBOUNDED in a.shape[-3:-1]
        and a.shape[-3] > 1
        and not _ENOUGH_ROWS <= a.shape[-2] < UNBOUNDED
        and a.valid[-3:-1] == node.valid[-3:-1] == unbounded.sizes(a.shape, a.valid)[-3:-1]
    )


class _Merger:
    """Merges axes whose product is one of `extents`, and if it `is_eager` any two dynamic ones."""

    def __init__(self, extents: Set[Expr], is_eager: bool) -> None:
        self._extents, self._is_eager = extents, is_eager
        self._merged: dict[tuple[ir.Tile, int], ir.Tile | None] = {}
        self._made = defaultdict[ir.Node, list[ir.Node]](list)  # These follow an old node.
        self._totals: dict[ir.Tile, ir.Tile] = {}

    def block(self, nodes: Sequence[ir.Node]) -> list[ir.Node]:
        nodes = rewriting.expanded(nodes, self._root)
        return rewriting.replaced(self._with_made(nodes), self._totals)

    def _is_wanted(self, x: ir.Tile, axis: int, is_plain: bool = False) -> bool:
        pair = x.shape[axis : axis + 2]
        if self._is_eager and not is_plain and set(pair) == {UNBOUNDED}:
            return True
        is_known = x.valid[axis] * x.valid[axis + 1] in self._extents
        return is_known and UNBOUNDED in pair and 1 not in pair

    def _root(self, node: ir.Node) -> list[ir.Node]:
        match node:
            case ir.Store():
                return [self._store(node)]
            case ir.Reduce(operands=(ir.Reduce(operands=(x,)) as first,)) if first.op == node.op:
                axis = min(first.axis, node.axis)
                if abs(first.axis - node.axis) == 1 and self._is_wanted(x, axis):
                    return [*self._reduced(node, self._merge(x, axis), axis), node]
        return [node]

    def _reduced(self, node: ir.Reduce, x: ir.Tile | None, axis: int) -> list[ir.Node]:
        """Makes two reductions one, along the merged axis of `x`."""
        if x is None:
            return []
        box, at = (_joined(node.shape, axis, 1), _joined(node.valid, axis, ONE)), node.position
        total = ir.Reduce(node.dtype, *box, (x,), node.op, axis, position=at)
        self._totals[node] = ir.Reshape(node.dtype, node.shape, node.valid, (total,), False)
        return [total, self._totals[node]]

    def _with_made(self, nodes: Sequence[ir.Node]) -> list[ir.Node]:
        return rewriting.expanded(nodes, lambda x: [x, *self._with_made(self._made.get(x, ()))])

    def _store(self, node: ir.Store) -> ir.Store:
        x = node.value
        if isinstance(x, ir.Reshape) and UNBOUNDED in x.shape and merges_axes(x) and _fills(node):
            # A merged axis could not be cut, and memory takes any shape.
            (source,) = x.operands
            is_full = source.valid == unbounded.sizes(source.shape, source.valid)
            if is_full and scalar.product(source.valid) is scalar.product(x.valid):
                ref, origin = ir.Ref(node.ref.buffer, source.valid), (ZERO,) * len(source.shape)
                return self._store(dataclasses.replace(node, ref=ref, offsets=origin, value=source))
        is_plain = isinstance(x, ir.Load | ir.Splat)  # Later passes look for whole copies.
        for axis in reversed(range(len(x.shape) - 1)):
            place = _merged_place(node, x, axis) if self._is_wanted(x, axis, is_plain) else None
            if place and (value := self._merge(x, axis)):
                remarks.note("technique", node.position, "merged axes")
                return self._store(dataclasses.replace(node, value=value, **place))
        return node

    def _merge(self, tile: ir.Tile, axis: int) -> ir.Tile | None:
        """`tile` with `axis` and the next one as one, if its sources can be read so."""
        if (tile, axis) not in self._merged:
            new = None
            if (fields := self._fields(tile, axis)) is not None:
                shape, valid = _merged_box(tile, axis)
                new = dataclasses.replace(tile, shape=shape, valid=valid, **fields)
                self._made[tile].append(new)
            self._merged[tile, axis] = new
        return self._merged[tile, axis]

    def _fields(self, tile: ir.Tile, axis: int) -> dict[str, Any] | None:
        if isinstance(tile, ir.Load):
            return _merged_place(tile, tile, axis)
        outer, inner = operand_axes(tile, axis), operand_axes(tile, axis + 1)
        if outer is None or inner is None or not isinstance(tile, _MERGEABLE):
            return None
        operands: list[ir.Tile] = []
        for x, first, second in zip(tile.operands, outer, inner):
            new: ir.Tile | None
            if first is None and second is None:
                self._made[x].append(new := _squeezed(x, axis))
            elif (
                first is None or second != first + 1 or x.valid[second] is not tile.valid[axis + 1]
            ) or not (new := self._merge(x, first)):
                return None
            operands.append(new)
        fields: dict[str, Any] = {"operands": tuple(operands)}
        if isinstance(tile, ir.Concat | ir.Reduce | ir.Scan):
            fields["axis"] = tile.axis - (tile.axis > axis)
        elif isinstance(tile, ir.Window):
            if tile.offsets[axis] is not ZERO or tile.offsets[axis + 1] is not ZERO:
                return None
            fields["offsets"] = _joined(tile.offsets, axis, ZERO)
        return fields


def _fills(store: ir.Store) -> bool:
    x = store.value
    is_full = store.ref.shape == x.valid == unbounded.sizes(x.shape, x.valid)
    return is_full and set(store.offsets) == {ZERO}


def _joined(items: Sequence[_T], axis: int, item: _T) -> tuple[_T, ...]:
    return (*items[:axis], item, *items[axis + 2 :])


def _merged_box(tile: ir.Tile, axis: int) -> unbounded.Box:
    length = tile.valid[axis] * tile.valid[axis + 1]
    return _joined(tile.shape, axis, UNBOUNDED), _joined(tile.valid, axis, length)


def _merged_place(access: ir.Load | ir.Store, tile: ir.Tile, axis: int) -> dict[str, Any] | None:
    """The layout and the offsets of an access, if it takes all of the second axis."""
    (outer, inner), offsets = access.ref.shape[axis : axis + 2], access.offsets
    if tile.valid[axis + 1] is not inner or {*offsets[axis : axis + 2]} != {ZERO}:
        return None
    ref = ir.Ref(access.ref.buffer, _joined(access.ref.shape, axis, outer * inner))
    return {"ref": ref, "offsets": _joined(offsets, axis, ZERO)}


def _squeezed(tile: ir.Tile, axis: int) -> ir.Tile:
    """`tile` without an axis of length 1."""
    shape = _joined(tile.shape, axis, tile.shape[axis + 1])
    valid = _joined(tile.valid, axis, tile.valid[axis + 1])
    return ir.Reshape(tile.dtype, shape, valid, (tile,), False, position=tile.position)


def _forwarded(function: ir.Function) -> list[ir.Node]:
    """The body, without the locals of run-time size that only hand a tile on within its block."""
    accesses = defaultdict[ir.Buffer, list[ir.Node]](list)
    homes: dict[ir.Node, int] = {}
    for node in ir.walk(function.body):
        homes |= {x: id(block) for block in ir.blocks(node) for x in block}
        if hasattr(node, "ref") and node.ref.buffer.size is None:
            accesses[node.ref.buffer].append(node)
    values: dict[ir.Tile, ir.Tile] = {}
    for uses in accesses.values():
        match uses:
            case [ir.Alloc(), ir.Store(combine=None) as store, *loads] if all(
                isinstance(x, ir.Load) and homes.get(x) == homes.get(store) and _returns(x, store)
                for x in loads
            ):
                values |= {x: store.value for x in loads if isinstance(x, ir.Load)}
    return rewriting.replaced(function.body, values)


def _returns(load: ir.Load, store: ir.Store) -> bool:
    """Whether a load gives just what was stored."""
    x = store.value
    is_same = set(load.offsets) == {ZERO} and load.ref == store.ref
    return is_same and _fills(store) and (load.shape, load.valid) == (x.shape, x.valid)

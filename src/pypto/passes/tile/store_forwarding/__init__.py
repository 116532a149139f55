"""Lets a matmul read pages where they lie, and not from a local that collects them for it.

    declare keys[64, d]
    for i in range(4):                               rows = table[0:4] * 16 + iota(16)
        page = load cache[table[i]*16 : +16, :]  ->  pages = gather(cache, rows, iota(d))
        store keys[16*i, 0] = page                   q @ reshape(pages, [64, d])
    q @ load keys

Copying the pages would cost as much as a product of few rows does. A load of the local becomes an
expression over what was stored: a gather for pages that a loop takes, whether or not Python has
unrolled it, and a concatenation otherwise. Dead code then drops the local.
"""

import collections
import dataclasses
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set

from pypto.analysis.effects import Effects, buffers_written
from pypto.ir import rewriting, scalar
from pypto.ir import tile as ir
from pypto.ir.expr import ONE, Expr
from pypto.passes import compiler_pass
from pypto.passes.tile import rerolling
from pypto.passes.tile.store_forwarding.gathering import Gatherer, NoGather
from pypto.passes.tile.store_forwarding.pieces import Piece, assembled, constants

_VIEWS = ir.Window, ir.Transpose, ir.Reshape

# For each local that holds nothing else, the stores into it and the loops that make such stores.
_Contents = Mapping[ir.Ref, Sequence[ir.Store | ir.For]]


@compiler_pass
def run(function: ir.Function) -> ir.Function:
    if not (candidates := _operands_only(function)):
        return function
    forwarder = _Forwarder(function, candidates)
    body = forwarder.block(function.body, {})
    return dataclasses.replace(function, body=rewriting.replaced(body, forwarder.renewed))


def _operands_only(function: ir.Function) -> set[ir.Buffer]:
    """The locals whose contents reach nothing but matmuls, through views and element-wise work."""
    nodes = list(ir.walk(function.body))
    escapes: set[ir.Node] = set()
    for node in reversed(nodes):
        passes_on = isinstance(node, (*_VIEWS, ir.Map, ir.Concat)) and node not in escapes
        if not (passes_on or isinstance(node, ir.Matmul)):
            escapes.update(ir.inputs(node))
    declared = {x.ref.buffer for x in nodes if isinstance(x, ir.Declare) and x.ref.buffer.size}
    return declared - {x.ref.buffer for x in escapes if isinstance(x, ir.Load)}


class _Forwarder:
    def __init__(self, function: ir.Function, candidates: Set[ir.Buffer]) -> None:
        self.candidates, self.effects = candidates, Effects()
        nodes = list(ir.walk(function.body))
        self.extracts = {x.sym: x for x in nodes if isinstance(x, ir.Extract)}
        blocks = [function.body, *(block for x in nodes for block in ir.blocks(x))]
        self.places = {x: (block, at) for block in blocks for at, x in enumerate(block)}
        self.renewed: dict[ir.Tile, ir.Tile] = {}

    def block(self, nodes: Sequence[ir.Node], contents: _Contents) -> list[ir.Node]:
        out: list[ir.Node] = []
        for node in nodes:
            writes = self.effects.of(node).writes
            # Inside a loop or a branch, nothing is known about the locals that it writes.
            kept = {ref: x for ref, x in contents.items() if ref.buffer not in writes}
            if isinstance(node, ir.Load) and contents.get(node.ref):
                out += self.forwarded(node, contents[node.ref])
            out.append(rewriting.with_blocks(node, functools.partial(self.block, contents=kept)))
            if isinstance(node, ir.Declare) and node.ref.buffer in self.candidates:
                kept[node.ref] = []
            elif isinstance(node, ir.Store | ir.For):
                kept |= {ref: [*x, node] for ref, x in contents.items() if ref not in kept}
            contents = kept
        return out

    def forwarded(self, load: ir.Load, writers: Sequence[ir.Store | ir.For]) -> list[ir.Node]:
        """The nodes that take the place of `load`, or none if it must stay."""
        try:
            pieces = list(self.pieces(load.ref, writers))
        except NoGather:
            return []
        nodes = assembled(load, pieces)
        for node in nodes:
            node.position = load.position
        if nodes and isinstance(result := nodes[-1], ir.Tile):
            self.renewed[load] = result
        return nodes

    def pieces(self, ref: ir.Ref, writers: Sequence[ir.Store | ir.For]) -> Iterator[Piece]:
        alike = collections.defaultdict[object, list[ir.Store]](list)
        for node in writers:
            if isinstance(node, ir.For):
                self.require_unchanged(node, ir.walk(node.body))
                for store, condition in _stores(node.body, ref, ONE, self.effects):
                    yield _gathered(node, store, condition)
            elif node.ref != ref or node.combine or (load := _viewed(node.value)) is None:
                raise NoGather
            else:
                alike[load.ref, node.value.shape].append(node)
        for stores in alike.values():
            try:
                yield self.rerolled(stores)
            except NoGather:
                yield from (Piece(_corner(x.offsets), x.value, []) for x in stores)

    def rerolled(self, stores: Sequence[ir.Store]) -> Piece:
        if (found := rerolling.rerolled(stores, self.extracts)) is None:
            raise NoGather
        loop, originals = found
        self.require_unchanged(stores[0], originals)
        *_, store = (x for x in loop.body if isinstance(x, ir.Store))
        return _gathered(loop, store, ONE)

    def require_unchanged(self, writer: ir.Node, nodes: Iterable[ir.Node]) -> None:
        """A gather reads again, later in the block of `writer`, what these nodes have loaded."""
        block, first = self.places[writer]
        loads, nested = [x for x in nodes if isinstance(x, ir.Load)], set(ir.walk([writer]))
        for home, at in (self.places[x] for x in loads if x not in nested):
            if home is not block:
                raise NoGather
            first = min(first, at)
        if not buffers_written(block[first:]).isdisjoint(x.ref.buffer for x in loads):
            raise NoGather


def _viewed(tile: ir.Tile) -> ir.Load | None:
    while isinstance(tile, _VIEWS):
        (tile,) = tile.operands
    return tile if isinstance(tile, ir.Load) else None


def _stores(
    block: Sequence[ir.Node], ref: ir.Ref, condition: Expr, effects: Effects
) -> Iterator[tuple[ir.Store, Expr]]:
    """The plain stores of views that are all that `block` writes to `ref`, and when they run."""
    for node in block:
        if ref.buffer not in effects.of(node).writes:
            continue
        if isinstance(node, ir.If):
            for side, test in (node.then, node.condition), (node.otherwise, 1 - node.condition):
                yield from _stores(side, ref, scalar.logical_and(condition, test), effects)
        elif isinstance(node, ir.Store) and node.ref == ref and not node.combine:
            if _viewed(node.value) is None:
                raise NoGather
            yield node, condition
        else:
            raise NoGather


def _gathered(loop: ir.For, store: ir.Store, condition: Expr) -> Piece:
    """What `loop` stores, if each page goes right after the one before."""
    steps, starts = zip(*(offset.split(loop.index) for offset in store.offsets))
    corner, moves = _corner(starts), _corner(steps)
    axis = max(range(len(moves)), key=moves.__getitem__)
    length = store.value.shape[axis]
    if not 0 < length == moves[axis] == sum(map(abs, moves)) or ir.UNBOUNDED in store.value.shape:
        raise NoGather
    room = store.ref.shape[axis].hi - corner[axis]
    if (pages := min(-(-room // length), loop.count.interval[1])) <= 0:
        raise NoGather
    nodes = Gatherer(loop, store.value, axis, pages).nodes(condition)
    *_, tile = (x for x in nodes if isinstance(x, ir.Tile))
    return Piece(corner, tile, nodes)


def _corner(offsets: Sequence[Expr]) -> tuple[int, ...]:
    if (corner := constants(offsets)) is None:
        raise NoGather
    return corner

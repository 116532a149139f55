"""Cuts whole tensors with dynamic axes into tiles, as the user would have.

    x = load a[0 : n, 0 : 256]                 total = 0
    y = exp(x)                          ->     for i in range(ceil(n / 128)):
    store out[0, 0] = y                            x = load a[128*i : +128, 0 : 256]
    s = reduce(add, y, axis=0)                     y = exp(x)
                                                   store out[128*i, 0] = y
                                                   total += reduce(add, y, axis=0)

The *roots* are stores, and sums along a dynamic axis. Each asks for the parts of its operands, and
those that can go in step share a loop. The body of that loop is then cut along the next axis.

A tile that several loops need is computed again in each, unless that costs more than to keep it in
memory of run-time size. What cannot be cut, such as a scan along a dynamic axis, stays whole.
"""

import dataclasses
import functools
from collections import Counter
from collections.abc import Iterable, Sequence, Set

from pypto.analysis import cost, dependence, effects
from pypto.ir import remarks, rewriting, unbounded
from pypto.ir import tile as ir
from pypto.ir.tile import UNBOUNDED
from pypto.passes import compiler_pass
from pypto.passes.bufferize.fusion import VIEWS
from pypto.passes.tile.tiling import lengths
from pypto.passes.tile.tiling.loops import Loop, Root
from pypto.passes.tile.tiling.parts import MOVES, Cone, Cut
from pypto.passes.tile.tiling.stages import in_stages

_COSTLY = (ir.Matmul, ir.Sort, ir.Scan)
_WORTH_KEEPING = 12  # instructions for each element, where the memory is that of a few rows


@compiler_pass
def run(function: ir.Function) -> ir.Function:
    if not unbounded.occurs(function):
        return function
    return dataclasses.replace(function, body=_tiled(function.body, is_part=False))


def _tiled(block: Sequence[ir.Node], *, is_part: bool) -> list[ir.Node]:
    """`is_part` says that the block is in a loop of ours, whose memory the cache may hold."""
    block = in_stages(block, lambda node: _sum(node) is not None)
    while tile := (plan := _Plan(block)).to_keep(is_part):
        block = _kept(block, tile)
    ours = {loop.node for loop in plan.loops}
    for loop in plan.loops:
        remarks.note("cut", loop.node.position, loop.length)
    nodes = [
        rewriting.with_blocks(x, functools.partial(_tiled, is_part=is_part or x in ours))
        for x in plan.nodes
    ]
    totals = {old: new for loop in plan.loops for old, new in loop.totals.items()}
    return rewriting.replaced(nodes, totals)


def _kept(block: Sequence[ir.Node], tile: ir.Tile) -> list[ir.Node]:
    """`block`, in which `tile` is stored at once, and its users read that."""
    own, at = dataclasses.replace(tile), block.index(tile)
    *_, load = nodes = unbounded.through_memory(own, (tile.shape, tile.valid))
    return rewriting.replaced([*block[:at], own, *nodes, *block[at:]], {tile: load})


class _Plan:
    """The block with loops in the place of its roots. It is made from the end, by demand."""

    def __init__(self, block: Sequence[ir.Node]) -> None:
        self._block, self._effects = block, effects.Effects()
        self._order = {node: at for at, node in enumerate(block)}
        self._tiles = [x for x in block if isinstance(x, ir.Tile)]
        self._movable = _downstream(self._tiles, {x for x in self._tiles if UNBOUNDED in x.shape})
        self._movable |= {x for x in self._tiles if isinstance(x, ir.Load | ir.Splat)}
        self._needed: set[object] = set()  # whole
        self._taken: set[ir.Node] = set()  # the roots of the loops
        self.loops: list[Loop] = []
        backwards: list[ir.Node] = []
        for node in reversed(block):
            if node in self._taken or not self._stays(node, self._needed):
                continue
            if root := self._root(node):
                self.loops.append(loop := self._loop(root))
                self._taken.update(x.node for x in loop.roots)
                self._needed.update(loop.cone.whole())
                backwards += reversed([*loop.before, loop.node, *loop.after, *loop.totals])
            else:
                self._needed |= effects.uses([node])
                backwards.append(node)
        self.nodes = backwards[::-1]

    @staticmethod
    def _stays(node: ir.Node, needed: Set[object]) -> bool:
        return node in needed or not isinstance(node, ir.Tile)

    # Roots

    def _root(self, node: ir.Node) -> Root | None:
        """The best way to cut a node that is needed whole."""
        if isinstance(node, ir.Store) and node.value in self._movable:
            cuts = (Cut(node.value, axis) for axis in range(len(node.value.shape)))
            return next((Root(node, [cut]) for cut in cuts if self._is_worthwhile(cut)), None)
        return _sum(node)

    def _is_worthwhile(self, root: Cut) -> bool:
        """A static axis is cut too, if that shrinks what lies along a later, dynamic one."""
        if root.tile.shape[root.axis] <= 1:
            return False
        cone = Cone(self._movable, [root])
        computed = [cut for cut in cone.sources if not isinstance(cut.tile, MOVES)]
        if root.tile.shape[root.axis] == UNBOUNDED:
            return bool(computed)
        return (
            any(UNBOUNDED in tile.shape[axis + 1 :] for tile, axis, _ in computed)
            and all(isinstance(x, ir.Iota) or UNBOUNDED not in x.shape for x, *_ in cone.windows)
            and root.tile.shape[root.axis] > lengths.length(cone)
        )

    # Loops

    def _loop(self, last: Root) -> Loop:
        """The loop that takes the place of `last`, with as many earlier roots as may wait."""
        roots = self._companions(last)
        for count in range(len(roots), 0, -1):
            if self._keeps_order(loop := Loop(roots[:count], self._movable, self._order)):
                return loop
        # A load that stays whole is a snapshot, whatever is written after it.
        written = effects.buffers_written(self._block)
        loads = {x for x in self._tiles if isinstance(x, ir.Load) and x.ref.buffer in written}
        return Loop([last], self._movable - loads, self._order)

    def _companions(self, last: Root) -> list[Root]:
        """`last`, and the earlier roots of its extent whose results are not needed before it."""
        roots, early = [last], set[object](Cone(self._movable, last.cuts).whole())
        for node in reversed(self._block[: self._order[last.node]]):
            if node in self._taken or not (node in early or self._stays(node, self._needed)):
                continue
            root = self._root(node)
            if root and root.extent is last.extent and node not in early:
                roots.append(root)
                early.update(Cone(self._movable, root.cuts).whole())
            elif root:
                early |= _upstream(ir.inputs(node))
            else:
                early |= effects.uses([node])
        return roots

    def _keeps_order(self, loop: Loop) -> bool:
        """Whether the loads and stores of a loop may wait for it, and then go part by part."""
        roots = {root.node for root in loop.roots}
        earlier = self._block[: self._order[loop.roots[0].node]]
        statements = [x for x in earlier if not isinstance(x, ir.Tile) and x not in roots]
        used = {*self._needed, *loop.cone.whole(), *effects.uses(statements)} - roots
        staying = {*statements, *_upstream(x for x in used if isinstance(x, ir.Tile))}
        moved = roots | {cut.tile for cut in loop.cone.sources}
        read, written = set[effects.Storage](), set[effects.Storage]()
        for node in earlier:
            reads, writes, _ = self._effects.of(node)
            if node in staying and (written & (reads | writes) or read & writes):
                return False
            if node in moved:
                read |= reads
                written |= writes
        stores = [root.node for root in loop.roots if isinstance(root.node, ir.Store)]
        return not dependence.obstacle(loop.node, effects.buffers_written(stores))

    # Memory

    def to_keep(self, is_part: bool) -> ir.Tile | None:
        """The last tile that had better be computed by a loop of its own, into memory."""
        counts = Counter(cut.tile for loop in self.loops for cut in loop.cone.sources)
        counts.update(
            whole := [x for x in self._tiles if x in self._needed and x not in self._taken]
        )
        repeated = [x for x in self._tiles if counts[x] > 1]
        costly = {
            x
            for x in repeated
            if isinstance(x, _COSTLY) or (is_part and cost.tile_instructions(x) >= _WORTH_KEEPING)
        }
        # The back ends fuse the rest into its users, but these take memory anyway.
        stored = {x for x in whole if isinstance(x, (*_COSTLY, ir.Reduce)) and UNBOUNDED in x.shape}
        wanted = _downstream(repeated, costly) | _downstream(whole, stored)
        for tile in reversed(self._tiles):
            if tile in wanted and UNBOUNDED in tile.shape and not isinstance(tile, VIEWS):
                axes = (k for k, n in enumerate(tile.shape) if n == UNBOUNDED)
                if any(self._is_worthwhile(Cut(tile, axis)) for axis in axes):
                    return tile
        return None


def _sum(node: ir.Node) -> Root | None:
    """The root for a tile that combines along its outermost dynamic axis."""
    match node:
        case ir.Reduce(operands=(x,)) if x.shape[node.axis] == UNBOUNDED:
            if UNBOUNDED not in x.shape[: node.axis]:
                return Root(node, [Cut(x, node.axis)])
        case ir.Matmul(operands=(a, b)) if a.shape[-1] == UNBOUNDED and UNBOUNDED not in node.shape:
            return Root(node, [Cut(a, len(a.shape) - 1), Cut(b, len(b.shape) - 2)])
    return None


def _downstream(tiles: Sequence[ir.Tile], sources: Set[ir.Tile]) -> set[ir.Tile]:
    """`sources`, and those of `tiles` that are computed from them by way of `tiles`."""
    found = set(sources)
    for tile in tiles:
        if not found.isdisjoint(tile.operands):
            found.add(tile)
    return found


def _upstream(tiles: Iterable[ir.Tile]) -> set[ir.Tile]:
    found, pending = set(), list(tiles)
    while pending:
        if (tile := pending.pop()) not in found:
            found.add(tile)
            pending += tile.operands
    return found

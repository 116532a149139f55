"""Decides which tiles are kept in memory. The rest dissolve into the nests that use them."""

import math
from collections.abc import Collection, Hashable, Sequence, Set
from typing import NamedTuple

from pypto.analysis import cost
from pypto.ir import reshapes
from pypto.ir import tile as ir
from pypto.passes.bufferize.elements import AFFINE, DIVISIONS
from pypto.passes.bufferize.fields import MAX_CODES

_CHEAP = 2  # recomputing costs no more than a store and a load would
_MAX_HEIGHT = 48  # of a fused expression, which bounds recursion and register pressure
_REPEATS = 4  # A gather that takes each element so many times decodes its indices.

# How a tile is used, if not just once for each element by a single nest.
_REPEATEDLY, _IN_MEMORY = "repeatedly", "in memory"

VIEWS = (ir.Window, ir.Transpose, ir.Reshape)
_WHOLE = (ir.Reduce, ir.Scan, ir.Sort, ir.Matmul, ir.Reinterpret)


def merges_axes(node: ir.Reshape) -> bool:
    """Whether its indices would need a division, so that it takes its source from memory."""
    source = node.operands[0]
    return 0 not in node.shape and any(
        len(axes) > 1 for axes, _ in reshapes.groups(source.shape, node.shape)
    )


def _addressed(node: ir.Node) -> Sequence[ir.Tile]:
    """The inputs that `node` needs strides of."""
    if isinstance(node, ir.Sort | ir.Reinterpret):
        return node.operands
    if isinstance(node, ir.Gather) or (isinstance(node, ir.Reshape) and merges_axes(node)):
        return node.operands[:1]
    return ()


class Plan(NamedTuple):
    stored: Set[ir.Tile]
    decoded: Set[ir.Tile]  # Their elements stem from as many integers in memory.
    factors: Set[ir.Tile]  # Only contractions compute them, as they read their operands.


def plan(function: ir.Function, *, for_cpu: bool) -> Plan:
    tiles = [node for node in ir.walk(function.body) if isinstance(node, ir.Tile)]
    decoded = _decoded(tiles)
    factors = _factors(
        function, decoded | _broadcasts(tiles), _of_indices(tiles, {*AFFINE, *DIVISIONS})
    )
    return Plan(_stored(function, tiles, factors, for_cpu), decoded, factors)


def _is_stretched(x: ir.Tile, user: ir.Node) -> bool:
    return isinstance(user, ir.Map | ir.Gather | ir.Scatter) and x.shape != user.shape


def _is_shared(x: ir.Tile, user: ir.Node) -> bool:
    """Whether `x` is stretched like a scale, and not like words that each hold a few codes.

    Such words meet only their shifts, which are fewer still.
    """
    if not _is_stretched(x, user):
        return False
    assert isinstance(user, ir.Tile | ir.Scatter)
    count = math.prod(x.shape)
    is_largest = all(math.prod(y.shape) <= count for y in ir.inputs(user))
    return not (is_largest and math.prod(user.shape) <= count * MAX_CODES)


def _decoded(tiles: Sequence[ir.Tile]) -> set[ir.Tile]:
    found: set[ir.Tile] = set()
    for node in tiles:
        sources = [x for x in node.operands if not _is_shared(x, node)]
        if isinstance(node, ir.Gather):
            table = node.operands[0]
            is_small = math.prod(table.shape) * _REPEATS <= math.prod(node.shape)
            sources = [table, *sources] if is_small else [table]
        if isinstance(node, ir.Load | ir.Reinterpret):
            if node.dtype.is_integer:
                found.add(node)
        elif not isinstance(node, _WHOLE) and any(x in found for x in sources):
            found.add(node)
    return found


def _broadcasts(tiles: Sequence[ir.Tile]) -> set[ir.Tile]:
    """The tiles that only repeat a smaller one, such as the scales of groups."""
    found: set[ir.Tile] = set()
    for node in tiles:
        is_cast = isinstance(node, ir.Map) and node.op == "convert"
        if is_cast or isinstance(node, VIEWS):
            (x,) = node.operands
            if x in found or _is_stretched(x, node):
                found.add(node)
    return found


def _of_indices(tiles: Sequence[ir.Tile], ops: Collection[str]) -> set[ir.Tile]:
    """The tiles that are computed from positions and constants alone, by these operations."""
    found: set[ir.Tile] = set()
    for node in tiles:
        is_step = isinstance(node, VIEWS) or (isinstance(node, ir.Map) and node.op in ops)
        if node.dtype.is_integer and (
            isinstance(node, ir.Iota | ir.Splat) or (is_step and found.issuperset(node.operands))
        ):
            found.add(node)
    return found


def _factors(function: ir.Function, widened: Set[ir.Tile], indices: Set[ir.Tile]) -> set[ir.Tile]:
    """The tiles that only decode or rearrange operands of matmuls.

    They take more memory than their sources, so they are never stored, however often they are used.
    """
    found: set[ir.Tile] = set()
    needed_elsewhere: set[ir.Tile] = set()
    for node in reversed(list(ir.walk(function.body))):
        moves = isinstance(node, (*VIEWS, ir.Gather, ir.Concat))
        is_fit = moves or (isinstance(node, ir.Map) and (node in widened or node in indices))
        if isinstance(node, ir.Tile) and is_fit and node not in needed_elsewhere:
            found.add(node)
            tables = node.operands[:1] if isinstance(node, ir.Gather) else ()
            repeated = (x for x in node.operands if _is_shared(x, node) and x not in indices)
            needed_elsewhere.update(tables, () if tables else repeated)
        elif not isinstance(node, ir.Matmul):
            needed_elsewhere.update(ir.inputs(node))
    return found


def _stored(
    function: ir.Function, tiles: Sequence[ir.Tile], factors: Set[ir.Tile], for_cpu: bool
) -> set[ir.Tile]:
    stored, costs = _costs(tiles)
    uses: dict[ir.Tile, Hashable] = {}

    def visit(block: Sequence[ir.Node], repeats: bool, outer: set[ir.Node]) -> None:
        """`outer` holds the tiles of enclosing blocks within the same loop body."""
        own = set(block)
        near = own if repeats else own | outer
        for node in reversed(block):
            for inner in ir.blocks(node):
                visit(inner, isinstance(node, ir.For), near)
            use: Hashable = node
            if isinstance(node, ir.Assign) and node.value in own:
                uses.pop(node.value, None)  # later users will read the variable
            elif isinstance(node, ir.Tile) and node not in stored:
                use = uses.get(node, node)
                if isinstance(node, VIEWS):
                    # Two views read their source at different indices, which is as two nests.
                    use = use if isinstance(use, str) else (use, node)
                elif node in factors:
                    use = node if use is _IN_MEMORY else use
                elif not isinstance(node, ir.Load) and (
                    use is _IN_MEMORY or (use is _REPEATEDLY and costs[node] > _CHEAP)
                ):
                    stored.add(node)
                    use = node
            # The GPU packs no operand, so it would compute one again for each block of the other.
            is_reread = isinstance(node, ir.Matmul) and not for_cpu
            for x in ir.inputs(node):
                before, stretched = uses.get(x, use), _is_stretched(x, node)
                if is_reread or x in _addressed(node) or _IN_MEMORY in (use, before):
                    uses[x] = _IN_MEMORY
                else:
                    uses[x] = use if before == use and x in near and not stretched else _REPEATEDLY

    visit(function.body, True, set())
    return stored


def _costs(tiles: Sequence[ir.Tile]) -> tuple[set[ir.Tile], dict[ir.Tile, int]]:
    """The tiles that can never be fused, and what an element of each other one costs."""
    stored: set[ir.Tile] = set()
    costs: dict[ir.Tile, int] = {}
    heights: dict[ir.Tile, int] = {}
    addresses = _of_indices(tiles, AFFINE)  # They fold into the offset of a gather.
    for node in tiles:
        fused = [x for x in node.operands if x not in stored and x not in _addressed(node)]
        own = cost.tile_instructions(node) + sum(costs[x] for x in fused)
        costs[node] = 0 if node in addresses else min(own, _CHEAP + 1)
        heights[node] = 1 + max((heights[x] for x in fused), default=0)
        if (
            isinstance(node, _WHOLE)
            or heights[node] > _MAX_HEIGHT
            or (isinstance(node, ir.Reshape) and node.packs)
        ):
            stored.add(node)
    return stored, costs

"""Decides which tiles are kept in memory. The rest dissolve into the nests that use them."""

from collections.abc import Hashable, Sequence

from pypto.analysis import cost
from pypto.ir import reshapes
from pypto.ir import tile as ir

_CHEAP = 2  # recomputing costs no more than a store and a load would
_MAX_HEIGHT = 48  # of a fused expression, which bounds recursion and register pressure

# How a tile is used, if not just once for each element by a single nest.
_REPEATEDLY, _IN_MEMORY = "repeatedly", "in memory"

_VIEWS = (ir.Window, ir.Transpose, ir.Reshape)
_WHOLE = (ir.Reduce, ir.Scan, ir.Sort, ir.Matmul, ir.Reinterpret)


def merges_axes(node: ir.Reshape) -> bool:
    """Whether its indices would need a division, so that it takes its source from memory."""
    source = node.operands[0]
    return 0 not in node.shape and any(
        len(axes) > 1 for axes, _ in reshapes.groups(source.shape, node.shape)
    )


def _addressed(node: ir.Node) -> Sequence[ir.Tile]:
    """The inputs that `node` needs strides of."""
    if isinstance(node, ir.Matmul | ir.Sort | ir.Reinterpret):
        return node.operands
    if isinstance(node, ir.Gather) or (isinstance(node, ir.Reshape) and merges_axes(node)):
        return node.operands[:1]
    return ()


def stored_tiles(function: ir.Function) -> set[ir.Tile]:
    stored, costs = _costs(function)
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
                if isinstance(node, _VIEWS):
                    # Two views read their source at different indices, which is as two nests.
                    use = use if isinstance(use, str) else (use, node)
                elif not isinstance(node, ir.Load) and (
                    use is _IN_MEMORY or (use is _REPEATEDLY and costs[node] > _CHEAP)
                ):
                    stored.add(node)
                    use = node
            for x in ir.inputs(node):
                stretched = (
                    isinstance(node, ir.Map | ir.Gather | ir.Scatter) and x.shape != node.shape
                )
                before = uses.get(x, use)
                if x in _addressed(node) or _IN_MEMORY in (use, before):
                    uses[x] = _IN_MEMORY
                else:
                    uses[x] = use if before == use and x in near and not stretched else _REPEATEDLY

    visit(function.body, True, set())
    return stored


def _costs(function: ir.Function) -> tuple[set[ir.Tile], dict[ir.Tile, int]]:
    """The tiles that can never be fused, and what an element of each other one costs."""
    stored: set[ir.Tile] = set()
    costs: dict[ir.Tile, int] = {}
    heights: dict[ir.Tile, int] = {}
    for node in ir.walk(function.body):
        if not isinstance(node, ir.Tile):
            continue
        fused = [x for x in node.operands if x not in stored and x not in _addressed(node)]
        own = cost.tile_instructions(node)
        costs[node] = min(own + sum(costs[x] for x in fused), _CHEAP + 1)
        heights[node] = 1 + max((heights[x] for x in fused), default=0)
        if (
            isinstance(node, _WHOLE)
            or heights[node] > _MAX_HEIGHT
            or (isinstance(node, ir.Reshape) and node.packs)
        ):
            stored.add(node)
    return stored, costs

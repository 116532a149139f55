"""Takes sums of tiles apart."""

from collections.abc import Sequence
from typing import NamedTuple

from pypto.ir import rewriting
from pypto.ir import tile as ir
from pypto.ir.expr import ZERO

_MAX_TERMS = 1024  # Sums that share their parts could have exponentially many.


class Accumulation(NamedTuple):
    before: ir.Load
    parts: list[ir.Tile]


def continues(node: ir.Node, tile: ir.Tile) -> bool:
    """Whether `node` is an addition over the same box as `tile`."""
    box = tile.shape, tile.valid
    return isinstance(node, ir.Map) and node.op == "add" and (node.shape, node.valid) == box


def terms(total: ir.Tile) -> list[ir.Tile]:
    """The tiles that `total` adds up, from left to right."""
    found: list[ir.Tile] = []
    stack = [total]
    while stack:
        if continues(tile := stack.pop(), total) and len(found) < _MAX_TERMS:
            stack += reversed(tile.operands)
        else:
            found.append(tile)
    return found


def accumulation(write: ir.Node) -> Accumulation | None:
    """The pieces of a write that adds to what it has loaded from the same place."""
    if isinstance(write, ir.Assign):
        offsets = (ZERO,) * len(write.ref.shape)
    elif isinstance(write, ir.Store) and not write.combine:
        offsets = write.offsets
    else:
        return None
    parts, place = terms(write.value), (write.ref, offsets, write.value.shape)
    for at, x in enumerate(parts):
        if isinstance(x, ir.Load) and (x.ref, x.offsets, x.shape) == place:
            return Accumulation(x, parts[:at] + parts[at + 1 :])
    return None


def without_zeros(block: Sequence[ir.Node]) -> list[ir.Node]:
    """Turns `0 + a @ b` into a view of the product. Only a sum that underflows to -0 can tell."""
    renewed: dict[ir.Tile, ir.Tile] = {}

    def expand(node: ir.Node) -> list[ir.Node]:
        if not (isinstance(node, ir.Tile) and isinstance(x := added_to_zero(node), ir.Matmul)):
            return [node]
        box, origin = (x.dtype, x.shape, node.valid), (ZERO,) * len(x.shape)
        view = ir.Window(*box, (x,), origin, position=node.position)
        renewed[node] = x if x.valid == node.valid else view
        return [view, node]

    return rewriting.replaced(rewriting.expanded(block, expand), renewed)


def added_to_zero(tile: ir.Tile) -> ir.Tile | None:
    """The `x` in `0 + x` or `x + 0`, unless it is stretched."""
    if isinstance(tile, ir.Map) and tile.op == "add":
        for zero, x in tile.operands, tile.operands[::-1]:
            if _is_zero(zero) and x.shape == tile.shape:
                return x
    return None


def _is_zero(tile: ir.Tile) -> bool:
    while isinstance(tile, ir.Window) or (isinstance(tile, ir.Map) and tile.op == "convert"):
        (tile,) = tile.operands
    return isinstance(tile, ir.Splat) and tile.value in (0, ZERO)

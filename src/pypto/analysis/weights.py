"""Finds the loads that matmuls take their B operands from, and which of their axes are n and k."""

import enum
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pypto.ir import reshapes
from pypto.ir import tile as ir


class Role(enum.Enum):
    """What an axis of a tile becomes in a product."""

    BATCH = enum.auto()
    K = enum.auto()
    N = enum.auto()


Roles = tuple[Role | None, ...]  # An axis of length 1 has no role.


class Use(NamedTuple):
    """One way in which a tile reaches B, through views and element-wise operations."""

    roles: Roles
    is_float: bool  # whether the product is one of floats
    repeats: int = 1  # how many elements of one matrix each element is stretched to
    is_scaled: bool = False  # whether it is multiplied by other data on the way


def uses(function: ir.Function) -> dict[ir.Load, set[Use]]:
    """The loads that reach no B operand are left out."""
    found: dict[ir.Tile, set[Use]] = defaultdict(set)
    nodes, data = list(ir.walk(function.body)), _data(function)

    def add(tile: ir.Tile, use: Use) -> None:
        roles = tuple(None if size == 1 else role for size, role in zip(tile.shape, use.roles))
        found[tile].add(use._replace(roles=roles))

    for node in reversed(nodes):
        if isinstance(node, ir.Matmul):
            roles = (*[Role.BATCH] * (len(node.shape) - 2), Role.K, Role.N)
            add(node.operands[1], Use(roles, node.dtype.is_float))
        elif isinstance(node, ir.Tile):
            for use in found.get(node, ()):
                for operand, passed in _operands(node, use, data):
                    add(operand, passed)
    return {tile: ways for tile, ways in found.items() if isinstance(tile, ir.Load)}


def _data(function: ir.Function) -> dict[ir.Tile, frozenset[ir.Buffer]]:
    """The buffers that each tile is computed from."""
    data: dict[ir.Tile, frozenset[ir.Buffer]] = {}
    for node in ir.walk(function.body):
        if isinstance(node, ir.Tile):
            own = frozenset([node.ref.buffer] if isinstance(node, ir.Load) else [])
            data[node] = own.union(*(data[x] for x in node.operands))
    return data


def _operands(
    node: ir.Tile, use: Use, data: dict[ir.Tile, frozenset[ir.Buffer]]
) -> Iterator[tuple[ir.Tile, Use]]:
    """The operands that reach B by way of `node`, and how."""
    match node:
        case ir.Window() | ir.Concat():
            yield from ((x, use) for x in node.operands)
        case ir.Transpose():
            roles = tuple(use.roles[node.axes.index(axis)] for axis in range(len(node.axes)))
            yield node.operands[0], use._replace(roles=roles)
        case ir.Reshape() if not node.packs and 0 not in node.shape:
            if before := _before_reshape(node.operands[0].shape, node.shape, use.roles):
                yield node.operands[0], use._replace(roles=before)
        case ir.Map() | ir.Gather():
            is_product = isinstance(node, ir.Map) and node.op in ("mul", "div")
            # Codes that index a table of values are decoded element by element too.
            for x in node.operands[isinstance(node, ir.Gather) :]:
                axes = zip(x.shape, node.shape, use.roles)
                stretch = math.prod(n for own, n, role in axes if own == 1 and role != Role.BATCH)
                is_scaled = use.is_scaled or (is_product and data[node] != data[x])
                yield x, use._replace(repeats=use.repeats * stretch, is_scaled=is_scaled)


def _before_reshape(source: Sequence[int], result: Sequence[int], roles: Roles) -> Roles | None:
    """The roles of the source's axes, or None if one of them would have several."""
    before: list[Role | None] = [None] * len(source)
    for old, new in reshapes.groups(source, result):
        role, *others = {roles[axis] for axis in new}
        if others:
            return None
        for axis in old:
            before[axis] = role
    return tuple(before)

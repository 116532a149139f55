"""A rough measure of the work in the tile IR, for passes that pay only where there is much."""

import math
from collections.abc import Sequence

from pypto.ir import tile as ir

_USUAL_TRIPS, _USUAL_LENGTH = 8, 1024  # where there is no small bound
_PRODUCTS = 16  # of a matmul, that take as long as one element of anything else


def elements(block: Sequence[ir.Node]) -> int:
    """How many a block goes through."""
    total = 0
    for node in block:
        match node:
            case ir.For():
                total += (node.count.value or _USUAL_TRIPS) * elements(node.body)
            case ir.If():
                total += max(map(elements, ir.blocks(node)))
            case ir.Matmul():
                total += _size([*node.shape, node.operands[0].shape[-1]]) // _PRODUCTS
            case ir.Map() | ir.Scatter():
                total += _size(node.shape)
            case ir.Store() | ir.Reduce() | ir.Scan() | ir.Sort():
                total += _size(ir.inputs(node)[0].shape)
    return total


def _size(shape: Sequence[int]) -> int:
    return math.prod(_USUAL_LENGTH if n >= ir.UNBOUNDED else n for n in shape)

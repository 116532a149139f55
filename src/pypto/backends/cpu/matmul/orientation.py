"""Turns a product of many rows and a few columns into one of a few rows.

    c = matmul(a[4096, 1024], b[1024, 1])

    c = transpose(matmul(transpose(b), transpose(a)))

So few columns would leave vectors empty, and the large operand is better streamed as B. Each sum
has the same terms in the same order, so the bits do not change.
"""

import dataclasses
from collections.abc import Sequence
from typing import TypeVar

from pypto.ir import rewriting
from pypto.ir import tile as ir
from pypto.passes import compiler_pass

_FEW_COLUMNS, _MANY_ROWS = 4, 16
_LONG_SUM = 32  # Shorter rows of A would leave the vectors along K empty instead.

_T = TypeVar("_T")


@compiler_pass
def run(function: ir.Function) -> ir.Function:
    renewed: dict[ir.Tile, ir.Tile] = {}

    def expand(node: ir.Node) -> list[ir.Node]:
        if not (isinstance(node, ir.Matmul) and _is_tall(node)):
            return [node]
        a, b = map(_transposed, node.operands)
        product = ir.Matmul(node.dtype, _swapped(node.shape), _swapped(node.valid), (b, a))
        product.position = node.position
        renewed[node] = _transposed(product)
        return [a, b, product, renewed[node], node]

    body = rewriting.expanded(function.body, expand)
    return dataclasses.replace(function, body=rewriting.replaced(body, renewed))


def _is_tall(node: ir.Matmul) -> bool:
    *_, rows, columns = node.shape
    return (
        columns <= _FEW_COLUMNS and rows >= _MANY_ROWS and node.operands[0].shape[-1] >= _LONG_SUM
    )


def _swapped(items: Sequence[_T]) -> tuple[_T, ...]:
    return (*items[:-2], items[-1], items[-2])


def _transposed(x: ir.Tile) -> ir.Tile:
    box, axes = (_swapped(x.shape), _swapped(x.valid)), _swapped(range(len(x.shape)))
    return ir.Transpose(x.dtype, *box, (x,), axes, position=x.position)

"""Lets a matmul read B as it is stored, where casts would only widen it on the way."""

import dataclasses

from pypto.ir import rewriting
from pypto.ir import tile as ir
from pypto.passes import compiler_pass


@compiler_pass
def run(function: ir.Function) -> ir.Function:
    renewed: dict[object, ir.Tile] = {}

    def expand(node: ir.Node) -> list[ir.Node]:
        old, views = node, []
        if any(x in renewed for x in ir.inputs(node)):
            node = ir.remapped(node, lambda x: renewed.get(x, x))
        if isinstance(node, ir.Matmul) and (views := _uncast(node)):
            node = dataclasses.replace(node, operands=(node.operands[0], views[-1]))
        if node is not old and isinstance(node, ir.Tile):
            renewed[old] = node
        return [*views[1:], node]

    return dataclasses.replace(function, body=rewriting.expanded(function.body, expand))


def _uncast(matmul: ir.Matmul) -> list[ir.Tile]:
    """The load that B comes from, then new views that lead to B without its casts."""
    a, source = matmul.operands
    path = []
    while isinstance(source, ir.Window | ir.Transpose | ir.Reshape) or _is_cast(source):
        path.append(source)
        (source,) = source.operands
    exact = all(source.dtype in ir.FACTORS.get(x.dtype, ()) for x in path)
    if not (isinstance(source, ir.Load) and exact and source.dtype is not a.dtype):
        return []
    views: list[ir.Tile] = [source]
    for node in reversed(path):
        if not _is_cast(node):
            views.append(dataclasses.replace(node, dtype=source.dtype, operands=(views[-1],)))
    return views


def _is_cast(node: ir.Tile) -> bool:
    if not (isinstance(node, ir.Map) and node.op == "convert"):
        return False
    return (node.shape, node.valid) == (node.operands[0].shape, node.operands[0].valid)

"""Rebuilding blocks, for passes that replace single statements."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence

from pypto.ir import tile as ir


def with_blocks(node: ir.Node, rebuild: Callable[[list[ir.Node]], list[ir.Node]]) -> ir.Node:
    """`node` with `rebuild` applied to each block directly inside it."""
    if isinstance(node, ir.For):
        return dataclasses.replace(node, body=rebuild(node.body))
    if isinstance(node, ir.If):
        then, otherwise = rebuild(node.then), rebuild(node.otherwise)
        return dataclasses.replace(node, then=then, otherwise=otherwise)
    return node


def expanded(
    block: Sequence[ir.Node], expand: Callable[[ir.Node], Iterable[ir.Node]]
) -> list[ir.Node]:
    """`block` with each node, innermost first, replaced by the nodes that `expand` gives."""
    nodes = (with_blocks(node, lambda inner: expanded(inner, expand)) for node in block)
    return [new for node in nodes for new in expand(node)]

"""Drops whatever cannot reach a parameter, a check or the host."""

import dataclasses
from collections.abc import Sequence

from pypto.analysis.effects import Effects, Storage
from pypto.ir import tile as ir
from pypto.passes import compiler_pass


@compiler_pass
def run(function: ir.Function) -> ir.Function:
    body, size = function.body, -1
    # A dead read in a loop keeps its variable alive for one more round.
    while size != (size := sum(1 for _ in ir.walk(body))):
        body = _Sweep().block(body, {ref.buffer for ref in function.params})
    return dataclasses.replace(function, body=body)


class _Sweep:
    def __init__(self) -> None:
        self.effects = Effects()
        self.used: set[object] = set()  # tiles, symbols and buffers of later statements

    def block(self, nodes: Sequence[ir.Node], live: set[Storage]) -> list[ir.Node]:
        """Takes what is live after the block, and leaves in `live` what is so before it."""
        kept = []
        for node in reversed(nodes):
            if new := self.compound(node, live) if ir.blocks(node) else self.simple(node, live):
                kept.append(new)
                self.used.update(ir.inputs(new), *(e.syms for e in ir.scalars(new)))
        return kept[::-1]

    def compound(self, node: ir.Node, live: set[Storage]) -> ir.Node | None:
        if isinstance(node, ir.For):
            inside = live | self.effects.of(node).exposed
            node = dataclasses.replace(node, body=self.block(node.body, inside))
            live |= inside
        elif isinstance(node, ir.If):
            other = set(live)
            then, otherwise = self.block(node.then, live), self.block(node.otherwise, other)
            node = dataclasses.replace(node, then=then, otherwise=otherwise)
            live |= other
        return node if any(ir.blocks(node)) else None

    def simple(self, node: ir.Node, live: set[Storage]) -> ir.Node | None:
        summary = self.effects.of(node)
        if isinstance(node, ir.HostCall):
            needed = True
        elif isinstance(node, ir.Check):
            needed = node.can_fail
        elif isinstance(node, ir.Declare) and node.ref.buffer.size is None:
            needed = node.ref.buffer in self.used
        elif summary.writes:
            needed = not live.isdisjoint(summary.writes)
        else:
            needed = (ir.defined(node) or node) in self.used
        if not needed:
            return None
        live -= summary.replaces
        live |= summary.exposed
        self.used.update(summary.exposed, summary.writes)
        return node

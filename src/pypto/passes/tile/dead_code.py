"""Drops whatever cannot reach a parameter, a check or the host.

    x = load a
    y = exp x              x = load a
    assign t = y     =>    store out = x
    store out = x

Checks that cannot fail go too, as do loops and branches that are left empty.
"""

import dataclasses
from collections.abc import Container, Sequence, Set

from pypto.analysis import effects, liveness
from pypto.ir import rewriting
from pypto.ir import tile as ir
from pypto.passes import compiler_pass


@compiler_pass
def run(function: ir.Function) -> ir.Function:
    body, size = function.body, -1
    # A dead read in a loop keeps its variable alive for one more round.
    while size != (size := sum(1 for _ in ir.walk(body))):
        sweep = _Sweep()
        needed = liveness.analyse(body, liveness.results(function), sweep.effects, sweep.is_needed)
        body = _only(needed, body)
    return dataclasses.replace(function, body=body)


def _only(needed: Container[ir.Node], block: Sequence[ir.Node]) -> list[ir.Node]:
    kept = (node for node in block if node in needed)
    return [rewriting.with_blocks(node, lambda inner: _only(needed, inner)) for node in kept]


class _Sweep:
    """Judges the statements of a function from its end."""

    def __init__(self) -> None:
        self.effects = effects.Effects()
        self.used: set[object] = set()  # the needed statements so far, and all that they mention

    def is_needed(self, node: ir.Node, live: Set[effects.Storage]) -> bool:
        exposed, writes, _ = self.effects.of(node)
        if blocks := ir.blocks(node):
            needed = not all(map(self.used.isdisjoint, blocks))
        elif isinstance(node, ir.HostCall):
            needed = True
        elif isinstance(node, ir.Check):
            needed = node.can_fail
        elif isinstance(node, ir.Alloc) and node.ref.buffer.size is None:
            needed = node.ref.buffer in self.used
        elif writes:
            needed = not live.isdisjoint(writes)
        else:
            needed = (ir.defined(node) or node) in self.used
        if needed:
            self.used.update([node], ir.inputs(node), effects.syms_used(node))
            self.used.update(() if blocks else (*exposed, *writes))
        return needed

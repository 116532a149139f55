"""Splits a loop that accumulates, so that threads can share the work that does not.

For a few iterations at a time, one loop computes each one's contribution, and a second takes them
in, in order. The bits are those of the sequential loop.
"""

import dataclasses
import math
from collections.abc import Sequence, Set

from pypto._tuning import options
from pypto.analysis import cost, dependence, effects
from pypto.ir import remarks, rewriting, scalar
from pypto.ir import tile as ir
from pypto.ir.expr import ZERO, Expr, exprs
from pypto.passes import compiler_pass

_MAX_BYTES = 4 * 2**20  # of the contributions


@compiler_pass
def run(function: ir.Function) -> ir.Function:
    summaries, params = effects.Effects(), {ref.buffer for ref in function.params}

    def visit(node: ir.Node) -> ir.Node:
        if isinstance(node, ir.For):
            summary = summaries.of(node)
            writes = (x for x in ir.walk([node]) if isinstance(x, ir.Store | ir.Scatter))
            adds = {x.ref.buffer for x in writes if x.combine}
            doubtful = (summary.writes & summary.exposed) - params | adds
            serial = {name for name in doubtful if dependence.obstacle(node, {name})}
            if not serial:
                return node  # threads are likely to have this loop already
            if split := _split(node, _serial_part(node, serial, summaries)):
                return split
        return rewriting.with_blocks(node, block)

    def block(nodes: Sequence[ir.Node]) -> list[ir.Node]:
        return list(map(visit, nodes))

    return dataclasses.replace(function, body=block(function.body))


def _serial_part(
    loop: ir.For, names: Set[effects.Storage], summaries: effects.Effects
) -> list[ir.Node]:
    """The statements that touch `names`, and all that must keep their order with those."""
    tied: set[object] = set(names)
    written = summaries.of(loop).writes
    uses = {node: set[object](effects.uses([node])) for node in loop.body}
    for node in loop.body:
        uses[node].update(summaries.of(node).writes, summaries.of(node).exposed & written)
    while True:
        before = len(tied)
        for node in loop.body:
            if node not in tied and not tied.isdisjoint(uses[node]):
                tied |= {node, ir.defined(node) or node, *(uses[node] & written)}
        if len(tied) == before:
            return [node for node in loop.body if node in tied]


def _split(loop: ir.For, late: Sequence[ir.Node]) -> ir.For | None:
    needed, serial = effects.uses(late), set(late)
    early = [node for node in loop.body if node not in serial]
    wanted = [x for x in early if isinstance(x, ir.Tile) and x in needed]
    changing = {*effects.buffers_written(loop.body), *effects.syms_defined(loop.body)}
    repeated = [x for x in wanted if _is_repeatable(x, changing)]
    passed = [x for x in wanted if x not in repeated]
    needed.update(*(e.syms for x in passed for e in x.valid))
    elements = sum(math.prod(x.shape) for x in passed)
    ordered = (
        isinstance(x, ir.HostCall) or (hasattr(x, "ref") and x.ref.buffer.volatile)
        for x in ir.walk(loop.body)
    )
    costs = cost.Costs()
    in_order = cost.copying(elements) + costs.of_block(late)
    if (
        costs.of_block(early) < max(options().split_cycles, options().split_ratio * in_order)
        or not 0 < 4 * elements * options().split_iterations <= _MAX_BYTES
        or any(ir.defined(node) in needed for node in early)
        or any(ordered)
    ):
        return None
    if any(isinstance(x, ir.Load) for x in repeated):
        remarks.note("technique", loop.position, "repeated loads")
    if any(isinstance(x, ir.Scatter) and x.combine for x in late):
        remarks.note("technique", loop.position, "split scatter")
    count = scalar.ceil_divide(scalar.maximum(loop.count, 0), options().split_iterations)
    outer = scalar.counter(loop.index.name, count)
    first = outer.expr * options().split_iterations
    length = scalar.minimum(loop.count - first, options().split_iterations)
    slots = {tile: _slots(tile) for tile in passed}

    step = scalar.counter(loop.index.name, length)
    copier = rewriting.Copier({loop.index: first + step.expr})
    body = copier.block(early)
    body += (
        ir.Store(ref, _slot(x, step.expr), copier.new(x), position=x.position)
        for x, ref in slots.items()
    )
    producer = ir.For(step, length, body, position=loop.position)

    step = scalar.counter(loop.index.name, length)
    copier = rewriting.Copier({loop.index: first + step.expr})
    for x, ref in slots.items():
        valid = tuple(map(copier.new, x.valid))
        copier.tiles[x] = ir.Load(x.dtype, x.shape, valid, (), ref, _slot(x, step.expr))
    body = [*map(copier.new, passed), *copier.block([*repeated, *late])]
    consumer = ir.For(step, length, body)
    declared = map(ir.Alloc, slots.values())
    return ir.For(outer, count, [*declared, producer, consumer])


def _is_repeatable(tile: ir.Tile, changing: Set[object]) -> bool:
    """Constants, and loads of what the loop leaves alone, are cheaper to repeat than to pass on."""
    is_steady = isinstance(tile, ir.Load) and tile.ref.buffer not in changing
    return (is_steady or isinstance(tile, ir.Splat)) and changing.isdisjoint(effects.uses([tile]))


def _slots(tile: ir.Tile) -> ir.Ref:
    shape = options().split_iterations * tile.shape[0], *tile.shape[1:]
    return ir.Ref(ir.Buffer("contributions", tile.dtype, math.prod(shape)), exprs(shape))


def _slot(tile: ir.Tile, number: Expr) -> tuple[Expr, ...]:
    return number * tile.shape[0], *[ZERO] * (len(tile.shape) - 1)

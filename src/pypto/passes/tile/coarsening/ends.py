"""Makes all the iterations of a loop alike, where its first or its last one does something else."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence, Set
from typing import Any

from pypto.analysis.effects import buffers_written, syms_defined, uses
from pypto.ir import rewriting, scalar
from pypto.ir import tile as ir
from pypto.ir.expr import ONE, ZERO, Expr
from pypto.ir.prover import at_most
from pypto.passes.tile.coarsening import sums


def peeled(loop: ir.For) -> tuple[list[ir.Node], ir.For]:
    """Takes out the first iteration, if a branch tells it from the others.

    Forwarding has done so where that branch assigns a variable, but not where it stores.
    """
    first = scalar.equal(loop.index.expr, 0)
    branches = (x for x in ir.walk([loop]) if isinstance(x, ir.If))
    if not any(
        x.condition in (first, 1 - first) and all(map(_stores, ir.blocks(x))) for x in branches
    ):
        return [], loop

    def body(index: Expr) -> list[ir.Node]:
        return rewriting.expanded(rewriting.Copier({loop.index: index}).block(loop.body), _decided)

    index = scalar.counter(loop.index.name, loop.count - 1)
    rest = dataclasses.replace(loop, index=index, count=loop.count - 1, body=body(index.expr + 1))
    return [ir.If(scalar.less(0, loop.count), body(ZERO), [], position=loop.position)], rest


def _stores(block: Sequence[ir.Node]) -> bool:
    return any(isinstance(node, ir.Store) for node in block)


def _decided(node: ir.Node) -> list[ir.Node]:
    if isinstance(node, ir.If) and (taken := node.condition.value) is not None:
        return node.then if taken else node.otherwise
    return [node]


def unpeeled(
    before: list[ir.Node], loop: ir.For, conditions: Set[Expr]
) -> tuple[list[ir.Node], ir.For]:
    """Takes a first iteration that only sets the accumulators back into the loop.

    `before` is the start of the loop's block, and `conditions` hold there.
    """
    found = {x: y for x in loop.body if isinstance(x, ir.Assign) and (y := sums.accumulation(x))}
    count, inner = loop.count + 1, syms_defined([loop])
    if not found or not (at_most(1, count) or scalar.less(0, count) in conditions):
        return before, loop
    if any(
        len(y.parts) != 1 or any(e.syms & inner for e in y.before.valid) for y in found.values()
    ):
        return before, loop
    matcher = _Matcher(loop, {x.value: y.parts[0] for x, y in found.items()})
    wanted = list(matcher.statements(loop.body))
    first = [x for x in before if not isinstance(x, ir.Tile)][-len(wanted) :]
    if not matcher.match(first, wanted) or not matcher.loads <= set(ir.walk(before)):
        return before, loop
    # Loads move into the loop, and the writes that they pass must not affect any of them.
    span = before[min(at for at, x in enumerate(before) if x in matcher.loads or x is first[0]) :]
    writes = buffers_written([*span, loop])
    if any(isinstance(x, ir.Load) and x.ref.buffer in writes for x in ir.walk(span)):
        return before, loop
    kept = [x for x in before if x not in first]
    for write, (load, _) in found.items():
        zeros = ir.Splat(load.dtype, load.shape, load.valid, (), load.dtype.fit(0))
        zeros.position = write.position
        kept += [zeros, dataclasses.replace(write, value=zeros)]
    index = scalar.counter(loop.index.name, count)
    body = rewriting.Copier({loop.index: index.expr - 1}).block(loop.body)
    return kept, dataclasses.replace(loop, index=index, count=count, body=body)


class _Matcher:
    """Compares code with what a loop would do one iteration early, from accumulators of zero."""

    def __init__(self, loop: ir.For, parts: Mapping[ir.Tile, ir.Tile]) -> None:
        self.early, self.inside, self.parts = {loop.index: -ONE}, set(ir.walk(loop.body)), parts
        self.loads: set[ir.Node] = set()

    def new(self, thing: Any) -> Any:
        return scalar.substitute(thing, self.early) if isinstance(thing, Expr) else thing

    def statements(self, block: Sequence[ir.Node]) -> Iterator[ir.Node]:
        """Those that would have an effect."""
        for node in block:
            if isinstance(node, ir.If) and (taken := self.new(node.condition).value) is not None:
                yield from self.statements(node.then if taken else node.otherwise)
            elif isinstance(node, ir.Check):
                yield from [node] * ir.remapped(node, self.new).can_fail
            elif not isinstance(node, ir.Tile):
                yield node

    def match(self, a: Any, b: Any) -> bool:
        """Pairs are compared from a stack, since expressions may be very deep."""
        stack, seen = [(a, b)], set()
        while stack:
            a, b = stack.pop()
            if isinstance(b, ir.Tile) and b in self.parts:
                stack.append(((a.shape, a.valid), (b.shape, b.valid)))
                a, b = sums.added_to_zero(a) or a, self.parts[b]
            if type(a) is not type(b):
                return False
            if isinstance(b, ir.Node) and b in self.inside:
                if (a, b) not in seen:
                    seen.add((a, b))
                    self.loads.update([a] * isinstance(a, ir.Load))
                    stack += ((getattr(a, x), getattr(b, x)) for x in ir.field_names(b))
            elif isinstance(b, ir.Ref):
                stack += (a.buffer, b.buffer), (a.shape, b.shape)
            elif isinstance(b, tuple | list):
                if isinstance(b, list):
                    a, b = [x for x in a if not isinstance(x, ir.Tile)], list(self.statements(b))
                if len(a) != len(b):
                    return False
                stack += zip(a, b)
            elif repr(a) != repr(b) if isinstance(b, float) else a != self.new(b):
                return False
        return True


def without_epilogue(loop: ir.For) -> tuple[ir.For, list[ir.Node]]:
    """Moves a closing branch for the last iteration to after the loop."""
    body, last = loop.body[:-1], next(reversed(loop.body), None)
    if not isinstance(last, ir.If) or last.otherwise or not _is_last(last.condition, loop):
        return loop, []
    copier = rewriting.Copier({loop.index: loop.count - 1})
    # The branch finds the tiles of the last iteration in the variables that they were assigned to.
    assigned: dict[object, ir.Assign] = {}
    for node in body:
        writes = buffers_written([node])
        assigned = {x: write for x, write in assigned.items() if write.ref.buffer not in writes}
        if isinstance(node, ir.Assign):
            assigned[node.value] = node
    used = uses([last])
    loads: list[ir.Node] = []
    for tile in (x for x in body if isinstance(x, ir.Tile) and x in used):
        if tile not in assigned:
            return loop, []
        box, origin = (tile.shape, tuple(map(copier.new, tile.valid))), (ZERO,) * len(tile.shape)
        load = ir.Load(tile.dtype, *box, (), assigned[tile].ref, origin, True)
        load.position, copier.tiles[tile] = tile.position, load
        loads.append(load)
    epilogue = loads + copier.block(last.then)
    if not syms_defined(body).isdisjoint(uses(epilogue)):
        return loop, []
    if any(isinstance(x, ir.Declare) and x.ref.buffer.size is None for x in body):
        return loop, []
    branch = ir.If(scalar.less(0, loop.count), epilogue, [], position=last.position)
    return dataclasses.replace(loop, body=body), [branch]


def _is_last(condition: Expr, loop: ir.For) -> bool:
    earlier = scalar.counter("earlier", loop.count - 1).expr
    cases = [scalar.substitute(condition, {loop.index: at}) for at in (loop.count - 1, earlier)]
    return cases == [ONE, ZERO]

"""Brings the many spellings of a sum of products to one: zeros, and a loop that only adds."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence, Set
from typing import Any, NamedTuple

from pypto.analysis.effects import buffers_written, syms_defined, uses
from pypto.ir import rewriting, scalar
from pypto.ir import tile as ir
from pypto.ir.expr import ONE, ZERO, Expr
from pypto.ir.prover import at_most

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


def unpeeled(
    before: list[ir.Node], loop: ir.For, conditions: Set[Expr]
) -> tuple[list[ir.Node], ir.For]:
    """Takes a first iteration that only sets the accumulators back into the loop.

    `before` is the start of the loop's block, and `conditions` hold there.
    """
    found = {x: y for x in loop.body if isinstance(x, ir.Assign) and (y := accumulation(x))}
    count, inner = loop.count + 1, syms_defined([loop])
    if not found or not (at_most(1, count) or scalar.less(0, count) in conditions):
        return before, loop
    if any(
        len(y.parts) != 1 or any(e.syms & inner for e in y.before.valid) for y in found.values()
    ):
        return before, loop
    matcher = _Matcher(loop, {x.value: y.parts[0] for x, y in found.items()})
    wanted = list(matcher.statements(loop.body))
    peeled = [x for x in before if not isinstance(x, ir.Tile)][-len(wanted) :]
    if not matcher.match(peeled, wanted) or not matcher.loads <= set(ir.walk(before)):
        return before, loop
    # Loads move into the loop, and the writes that they pass must not affect any of them.
    span = before[min(at for at, x in enumerate(before) if x in matcher.loads or x is peeled[0]) :]
    writes = buffers_written([*span, loop])
    if any(isinstance(x, ir.Load) and x.ref.buffer in writes for x in ir.walk(span)):
        return before, loop
    kept = [x for x in before if x not in peeled]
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
                b = self.parts[b]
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


def without_zeros(block: Sequence[ir.Node]) -> list[ir.Node]:
    """Turns `0 + a @ b` into a view of the product. That is exact, since no product is -0."""
    renewed: dict[ir.Tile, ir.Tile] = {}

    def expand(node: ir.Node) -> list[ir.Node]:
        if not (isinstance(node, ir.Map) and node.op == "add"):
            return [node]
        for x, y in node.operands, node.operands[::-1]:
            if _is_zero(x) and isinstance(y, ir.Matmul) and y.shape == node.shape:
                box, origin = (y.dtype, y.shape, node.valid), (ZERO,) * len(y.shape)
                view = ir.Window(*box, (y,), origin, position=node.position)
                renewed[node] = y if y.valid == node.valid else view
                return [view, node]
        return [node]

    return rewriting.replaced(rewriting.expanded(block, expand), renewed)


def _is_zero(tile: ir.Tile) -> bool:
    while isinstance(tile, ir.Window) or (isinstance(tile, ir.Map) and tile.op == "convert"):
        (tile,) = tile.operands
    return isinstance(tile, ir.Splat) and tile.value in (0, ZERO)

"""Lets a launch find out whether iterations are independent, where data says what they touch.

A copy of the loop, cut down to the code that computes offsets, notes the first and the last
iteration that touches each row of a buffer. The iterations are independent if no row has two.
They may share a row as the tokens of a page do, so where it pays the next axes are watched too.
"""

import dataclasses
import math
from collections.abc import Iterable, Sequence, Set
from typing import Any, NamedTuple, TypeAlias

from pypto._tuning import options
from pypto.analysis import cost, dependence, effects, liveness
from pypto.ir import rewriting, scalar
from pypto.ir import tile as ir
from pypto.ir.expr import ONE, ZERO, Expr, Sym
from pypto.ir.types import Type
from pypto.passes import compiler_pass

_MAX_COUNT = 2**30  # iterations are noted as I32

_Access: TypeAlias = ir.Load | ir.Store | ir.Scatter
_Needs: TypeAlias = Set[ir.Node]


class _Watch(NamedTuple):
    """For each position along some axes, its last iteration counting up, and its first down."""

    axes: Sequence[int]
    last: ir.Ref
    first: ir.Ref


@compiler_pass
def run(function: ir.Function) -> ir.Function:
    if not _has_computed_writes(function.body):
        return function
    summaries = effects.Effects()
    private = liveness.private(function, summaries)
    declarations = {x for x in ir.walk(function.body) if isinstance(x, ir.Alloc)}

    def visit(node: ir.Node) -> list[ir.Node]:
        if isinstance(node, ir.For) and _has_computed_writes(node.body):
            outside = (x.ref.buffer for x in declarations.difference(ir.walk(node.body)))
            own = private[node] - {buffer for buffer in outside if buffer.size is None}
            writes = summaries.of(node).writes
            buffers = [x.buffer for x in dependence.conflicts(node, writes - own)]
            if not buffers:
                return [node]
            if None not in buffers and (found := _inspected(node, writes, buffers)):
                return found
        return [rewriting.with_blocks(node, block)]

    def block(nodes: Sequence[ir.Node]) -> list[ir.Node]:
        return [new for node in nodes for new in visit(node)]

    return dataclasses.replace(function, body=block(function.body))


def _inspected(loop: ir.For, writes: Set[effects.Storage], buffers: list[Any]) -> list[ir.Node]:
    """The checks and then the loop, or nothing if one of the buffers cannot be watched."""
    coarse, fine = _Inspector(loop, writes), _Inspector(loop, writes)
    buffers = list(dict.fromkeys(buffers))
    if not all(coarse.watch(x, most_axes=1) and fine.watch(x) for x in buffers):
        return []
    verdict, apart = ir.Var("apart", 0, 1), Sym("apart", 0, 1)
    if not (checks := coarse.check(verdict, [])):
        return []
    if any(len(x.axes) > 1 for x in fine.watches.values()):
        checks = fine.check(verdict, checks)
    loop = dataclasses.replace(loop, apart=apart.expr)
    return [ir.SetVar(verdict, ZERO), *checks, ir.GetVar(apart, verdict), loop]


def _has_computed_writes(block: Sequence[ir.Node]) -> bool:
    read = {x.sym for x in ir.walk(block) if isinstance(x, ir.Extract)}
    return any(
        isinstance(x, ir.Scatter)
        or (isinstance(x, ir.Store) and any(read & e.syms for e in x.offsets))
        for x in ir.walk(block)
    )


def _place(access: _Access, axis: int) -> list[ir.Tile | Expr]:
    """What says where an access lies along an axis."""
    if isinstance(access, ir.Scatter):
        return [access.indices[axis], *access.valid]
    return [access.offsets[axis], _moved(access).valid[axis]]


def _moved(access: ir.Load | ir.Store) -> ir.Tile:
    return access if isinstance(access, ir.Load) else access.value


def _are_points(accesses: Iterable[_Access], axes: Sequence[int]) -> bool:
    return all(
        not isinstance(x, ir.Scatter) and all(_moved(x).shape[axis] == 1 for axis in axes)
        for x in accesses
    )


class _Inspector(rewriting.Copier):
    def __init__(self, loop: ir.For, writes: Set[effects.Storage]) -> None:
        super().__init__({})
        self.loop, self.writes = loop, writes
        self.nodes = list(ir.walk([loop]))
        self.parents: dict[ir.Node, ir.Node | None] = {loop: None}
        self.parents |= {x: up for up in self.nodes for inner in ir.blocks(up) for x in inner}
        self.definitions = {sym: x for x in self.nodes if (sym := ir.defined(x))}
        self.watches: dict[ir.Buffer, _Watch] = {}
        self.patterns: set[object] = set()
        self.kept: set[ir.Node] = set()

    def check(self, verdict: ir.Var, otherwise: list[ir.Node]) -> list[ir.Node]:
        """Sets the verdict, if the loop has enough work to pay for that."""
        count, watches = self.loop.count, self.watches.values()
        check: list[ir.Node] = [ir.Declare(ref) for x in watches for ref in (x.last, x.first)]
        check += self.copy(self.loop)
        spans = [_widest_span(watch, check) for watch in watches]
        alone = (scalar.less_equal(span, count + 1) for span in spans)
        check.append(ir.SetVar(verdict, scalar.logical_and(*alone)))
        rows = sum((x.last.shape[0] for x in watches), start=ZERO)
        work = options().inspection_cycles + options().inspection_cycles_per_row * rows
        least = scalar.maximum(
            scalar.divide(work, max(cost.Costs().of_block(self.loop.body), 1)), 2
        )
        worth = scalar.logical_and(scalar.less_equal(least, count), scalar.less(count, _MAX_COUNT))
        return otherwise if worth is ZERO else [ir.If(worth, check, otherwise)]

    def watch(self, buffer: ir.Buffer, most_axes: int | None = None) -> bool:
        """Picks the first axis along which each access moves with the loop, and further such axes
        while each access is one element long in all of them."""
        accesses = [x for x in self.nodes if isinstance(x, _Access) and x.ref.buffer is buffer]
        ref = accesses[0].ref
        if any(x.ref != ref for x in accesses):
            return False
        axes: list[int] = []
        for axis, size in enumerate(ref.shape):
            if axes and (len(axes) == most_axes or not _are_points(accesses, [*axes, axis])):
                continue
            moves = all(self.loop in self.sources(_place(x, axis)[:1]) for x in accesses)
            if not moves or self.sources([size]) or any(_is_fine(x, axis) for x in accesses):
                continue
            needs = self.sources([y for x in accesses for y in _place(x, axis)], accesses)
            if all(map(self.is_repeatable, needs)):
                axes.append(axis)
                self.kept |= needs
        # Buffers that are touched at the same places, as keys and values are, need one watch.
        sizes = tuple(ref.shape[axis] for axis in axes)
        places = (tuple(y for axis in axes for y in _place(x, axis)) for x in accesses)
        pattern = sizes, frozenset(zip(map(self.parents.get, accesses), places))
        if pattern not in self.patterns:
            self.patterns.add(pattern)
            size = scalar.product(sizes)
            notes = (ir.Ref(ir.Buffer("notes", Type.I32, None), (size,)) for _ in range(2))
            self.watches[buffer] = _Watch(axes, *notes)
        return bool(axes)

    def sources(self, roots: Iterable[object], places: Iterable[ir.Node] = ()) -> _Needs:
        """The loop's nodes that the roots come from, and those that lead control to `places`."""
        found: set[ir.Node] = set()
        stack = [*roots, *map(self.parents.get, places)]
        while stack:
            thing = stack.pop()
            if isinstance(thing, Expr):
                stack += map(self.definitions.get, thing.syms)
            elif isinstance(thing, ir.Node) and thing in self.parents and thing not in found:
                found.add(thing)
                stack += (*ir.inputs(thing), *ir.scalars(thing))
                stack += [self.parents[thing]] * bool(places)
        return found

    def is_repeatable(self, node: ir.Node) -> bool:
        """Whether it is cheap, and gives the same before the loop as inside."""
        return not isinstance(node, ir.Matmul | ir.Sort | ir.Reduce | ir.Scan) and (
            isinstance(node, ir.For | ir.If)
            or self.writes.isdisjoint(effects.Effects().of(node).exposed)
        )

    def copy(self, old: ir.Node) -> list[ir.Node]:
        if isinstance(old, _Access) and old.ref.buffer in self.watches:
            return self.notes(old, self.watches[old.ref.buffer])
        if old not in self.kept:
            return []
        copies = super().copy(old)
        for node in copies:
            if isinstance(node, ir.For):  # a promise about the user's loop is none about this one
                node.parallel, node.position = False, None
        return copies

    def notes(self, access: _Access, watch: _Watch) -> list[ir.Node]:
        where, *valid = map(self.new, _place(access, watch.axes[0]))
        for axis in watch.axes[1:]:
            offset, extent = map(self.new, _place(access, axis))
            where, valid = where * self.new(access.ref.shape[axis]) + offset, [valid[0] * extent]
        if isinstance(access, ir.Scatter):
            shape = where.shape
            valid = [v if n == m else ONE for v, n, m in zip(valid, shape, access.shape)]
        else:
            shape = (_moved(access).shape[watch.axes[0]],)
        out: list[ir.Node] = []
        index, box = self.syms[self.loop.index], (shape, tuple(valid))
        for ref, number in (watch.last, index + 1), (watch.first, self.loop.count - index):
            wide = ir.Splat(Type.I64, *box, (), number)
            value = ir.Map(Type.I32, *box, (wide,), "convert")
            out += wide, value
            if isinstance(access, ir.Scatter):
                out.append(ir.Scatter(ref, (where,), value, *box, "max"))
            else:
                out.append(ir.Store(ref, (where,), value, "max"))
        return out


def _is_fine(access: _Access, axis: int) -> bool:
    """Whether there are so many indices that watching them would cost as much as the writes."""
    if not isinstance(access, ir.Scatter):
        return False
    return math.prod(access.shape) < options().inspection_run * math.prod(
        access.indices[axis].shape
    )


def _widest_span(watch: _Watch, out: list[ir.Node]) -> Expr:
    """`count + 1` plus the greatest distance between iterations that touch one row."""
    size = watch.last.shape[0]
    box = Type.I32, (size.value or ir.UNBOUNDED,), (size,)
    last, first = (ir.Load(*box, (), ref, (ZERO,)) for ref in (watch.last, watch.first))
    total = ir.Map(*box, (last, first), "add")
    widest = ir.Reduce(Type.I32, (1,), (ONE,), (total,), "max", 0)
    span = Sym("span", -(2**31), 2**31 - 1)
    out += last, first, total, widest, ir.Extract(span, widest)
    return span.expr

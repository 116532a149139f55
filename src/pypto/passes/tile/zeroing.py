"""Keeps the zeros of unwritten locals and of padding only where a read may see them.

    declare a                   alloc a
    store a[0:8] = x            store a[0:8] = x
    declare b             =>    alloc b
                                store b[0:4] = 0
    load a[0:8], b[0:4]         load a[0:8], b[0:4]

A `Declare` or an `Assign` whose zeros are never read becomes an `Alloc`, or stops padding. A large
local is zeroed only inside the box that is read, or as far as it is used. Locals and variables that
are read before any write get their first zeros from a statement, which lowering counts on.
"""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pypto._tuning import options
from pypto.analysis.effects import Effects, syms_defined
from pypto.ir import reshapes, rewriting, scalar
from pypto.ir import tile as ir
from pypto.ir.expr import ONE, ZERO, Expr, Sym, exprs
from pypto.ir.prover import at_most
from pypto.passes import compiler_pass

_MAX_BOXES = 8


class _Box(NamedTuple):
    ref: ir.Ref
    starts: tuple[Expr, ...]
    stops: tuple[Expr, ...]


class _Unwritten(NamedTuple):
    """A buffer holds what one of `origins` left in it, apart from the boxes written since."""

    origins: frozenset[ir.Node]
    written: tuple[_Box, ...] = ()

    def after(self, box: _Box) -> "_Unwritten":
        for earlier in self.written:
            box = _extended(earlier, box) or box
        return self._replace(written=(*self.written, box)[-_MAX_BOXES:])


class _Reach(NamedTuple):
    """A box around all that is read of a declaration's zeros, known before `first_use`."""

    first_use: ir.Node
    box: _Box
    unknown: set[int]  # axes along which it had to take everything


_State = dict[ir.Buffer, _Unwritten]
# The declarations and assignments whose zeros may be read, with the accesses that show it.
_Needed = dict[ir.Node, list[ir.Load | ir.Store]]


@compiler_pass
def run(function: ir.Function) -> ir.Function:
    exposed = Effects().of_block(function.body).exposed - {ref.buffer for ref in function.params}
    starts: dict[object, ir.Node] = {}
    for node in ir.walk(function.body):
        if isinstance(node, ir.GetVar) and node.var in exposed:
            starts[node.var] = ir.SetVar(node.var, ZERO)
        elif isinstance(node, ir.Load) and (buffer := node.ref.buffer) in exposed:
            starts[buffer] = ir.Declare(ir.Ref(buffer, exprs([buffer.size or 0])))
    body = [*starts.values(), *function.body]
    readers: _Needed = {}
    _flow(body, {}, readers, {})
    needed = set(readers)
    reaches = dict(_reaches(body, readers))
    marks = _lazy_marks(body, needed, reaches)
    early: dict[ir.Node, list[ir.Node]] = {}
    for declaration, (first_use, (ref, lows, highs), _) in reaches.items():
        if ref.buffer not in marks:
            needed.remove(declaration)
            extents = [scalar.maximum(stop - start, 0) for start, stop in zip(lows, highs)]
            early.setdefault(first_use, []).extend(zero(ref, lows, extents))

    def expand(node: ir.Node) -> list[ir.Node]:
        ref: ir.Ref | None = getattr(node, "ref", None)
        if ref and ref.buffer in marks:
            start = _zero_lazily(node, ref, marks[ref.buffer])
            return [*start, _without_zeros(node)]
        return [node if node in needed else _without_zeros(node)]

    def rebuilt(block: Sequence[ir.Node]) -> list[ir.Node]:
        parts = ((*early.get(x, ()), *expand(rewriting.with_blocks(x, rebuilt))) for x in block)
        return [node for part in parts for node in part]

    return dataclasses.replace(function, body=rebuilt(body))


def is_overwritten(body: Sequence[ir.Node], ref: ir.Ref) -> bool:
    """Whether all of a buffer is written by the end of `body`, and nothing of it is read before."""
    needed: _Needed = {}
    start = ir.Declare(ref)
    written = _flow([start, *body], {}, needed, {})[ref.buffer].written
    count = scalar.product(ref.shape)
    layouts = (box.ref for box in written if at_most(count, scalar.product(box.ref.shape)))
    wholes = [_Box(layout, (ZERO,) * len(layout.shape), layout.shape) for layout in layouts]
    return start not in needed and any(_contains(box, x) for box in written for x in wholes)


def _without_zeros(node: ir.Node) -> ir.Node:
    if isinstance(node, ir.Declare):
        return ir.Alloc(node.ref, position=node.position)
    return dataclasses.replace(node, pads=False) if isinstance(node, ir.Assign) else node


def _flow(
    block: Sequence[ir.Node], state: _State, needed: _Needed, carried: dict[ir.For, _State]
) -> _State:
    """Adds to `needed` each declaration or assignment whose zeros may be read.

    What a loop's first trip leaves is kept in `carried`, or nested loops would double the time.
    """
    for node in block:
        match node:
            case ir.Assign() if reshapes.is_full(node.value, range(len(node.ref.shape))):
                state.pop(node.ref.buffer, None)
            case ir.Declare() | ir.Assign():
                state[node.ref.buffer] = _Unwritten(frozenset([node]))
            case ir.Load() | ir.Store() | ir.Scatter() if node.ref.buffer in state:
                state[node.ref.buffer] = _access(node, state[node.ref.buffer], needed)
            case ir.If():
                sides = [_flow(side, dict(state), needed, carried) for side in ir.blocks(node)]
                state = _joined(node, *sides)
            case ir.For():
                if node not in carried:
                    carried[node] = _flow(node.body, dict(state), needed, carried)
                again = _joined(node, state, carried[node])
                after = _flow(node.body, dict(again), needed, carried)
                state = _joined(node, again, after)
                for buffer, before in state.items():
                    if buffer in after and before.origins.isdisjoint(ir.walk(node.body)):
                        swept = filter(None, (_swept(box, node) for box in after[buffer].written))
                        state[buffer] = functools.reduce(_Unwritten.after, swept, before)
    return state


def _access(
    node: ir.Load | ir.Store | ir.Scatter, state: _Unwritten, needed: _Needed
) -> _Unwritten:
    declarations = {origin for origin in state.origins if isinstance(origin, ir.Declare)}
    if isinstance(node, ir.Scatter):
        return state  # it leaves the valid box as it is, and a later load decides
    box = _touched(node)
    if isinstance(node, ir.Load):
        if not any(_contains(written, box) for written in state.written):
            for origin in declarations if node.assigned else state.origins:
                needed.setdefault(origin, []).append(node)
        return state
    for origin in state.origins - declarations:  # the valid box may grow over the padding
        needed.setdefault(origin, []).append(node)
    return state if node.combine else state.after(box)


def _touched(node: ir.Load | ir.Store) -> _Box:
    valid = node.valid if isinstance(node, ir.Load) else node.value.valid
    return _Box(node.ref, node.offsets, tuple(a + b for a, b in zip(node.offsets, valid)))


def _contains(outer: _Box, inner: _Box) -> bool:
    """Only the parts inside the buffer count."""
    return outer.ref == inner.ref and all(
        (at_most(a, start) or at_most(a, 0)) and (at_most(stop, b) or at_most(size, b))
        for a, b, start, stop, size in zip(*outer[1:], *inner[1:], outer.ref.shape)
    )


def _extended(first: _Box, second: _Box) -> _Box | None:
    """The union, where `second` continues `first` along one axis."""
    spans = zip(zip(first.starts, first.stops), zip(second.starts, second.stops))
    differing = [(a, b) for a, b in spans if a != b]
    if first.ref == second.ref and len(differing) == 1 and differing[0][0][1] is differing[0][1][0]:
        return _Box(first.ref, first.starts, second.stops)
    return None


def _outlives(box: _Box, inner: set[Sym]) -> bool:
    return all(inner.isdisjoint(e.syms) for e in (*box.starts, *box.stops, *box.ref.shape))


def _swept(box: _Box, loop: ir.For) -> _Box | None:
    """The union over all iterations, where each continues the one before."""

    def at(index: Expr) -> _Box:
        moved = (tuple(scalar.substitute(e, {loop.index: index}) for e in part) for part in box[1:])
        return _Box(box.ref, *moved)

    moving = [k for k, ends in enumerate(zip(*box[1:])) if any(loop.index in e.syms for e in ends)]
    if len(moving) != 1:
        return None
    (axis,) = moving
    start, following = box.starts[axis], at(loop.index.expr + 1).starts[axis]
    # The last tile is often cut off where the buffer ends.
    reached = scalar.minimum(following, box.ref.shape[axis])
    if ((following - start).value or 0) <= 0 or not at_most(reached, box.stops[axis]):
        return None
    stops = (*box.stops[:axis], at(loop.count).starts[axis], *box.stops[axis + 1 :])
    union = _Box(box.ref, at(ZERO).starts, stops)
    return union if _outlives(union, syms_defined([loop])) else None


def _joined(node: ir.Node, a: _State, b: _State) -> _State:
    inner, joined = syms_defined([node]), {}
    for buffer in a | b:
        sides = [side[buffer] for side in (a, b) if buffer in side]
        both = (box for box in sides[0].written if box in sides[-1].written)
        written = tuple(box for box in both if _outlives(box, inner))
        joined[buffer] = _Unwritten(sides[0].origins | sides[-1].origins, written)
    return joined


def zero(
    ref: ir.Ref, offsets: Sequence[Expr], valid: Sequence[Expr], at: ir.Position | None = None
) -> list[ir.Node]:
    zeros = ir.zeros(ref, valid)
    return [zeros, ir.Store(ref, tuple(offsets), zeros, position=at)]


def _has_bytes(buffer: ir.Buffer, least: int) -> bool:
    """A buffer of run-time size never counts, since the heap gives it zeros at no cost."""
    return buffer.size is not None and buffer.size * buffer.dtype.size >= least


def _reaches(block: Sequence[ir.Node], needed: _Needed) -> Iterator[tuple[ir.Node, _Reach]]:
    for number, node in enumerate(block):
        for inner in ir.blocks(node):
            yield from _reaches(inner, needed)
        if isinstance(node, ir.Declare) and node in needed:
            large = _has_bytes(node.ref.buffer, options().partial_zeroing_bytes)
            if large and (reach := _reach(node.ref, needed[node], block[number + 1 :])):
                yield node, reach


def _reach(
    ref: ir.Ref, readers: Sequence[ir.Load | ir.Store], rest: Sequence[ir.Node]
) -> _Reach | None:
    """`rest` is what follows the declaration in its block."""

    def uses(statement: ir.Node) -> bool:
        return bool(ir.accesses([statement], ref.buffer))

    rest = list(itertools.dropwhile(lambda statement: not uses(statement), rest))
    later = set(ir.walk(rest))
    if not all(reader in later and reader.ref == ref for reader in readers):
        return None
    boxes, too_late = list(map(_touched, readers)), set(map(ir.defined, later))
    starts, stops, unknown = [ZERO] * len(ref.shape), list(ref.shape), set()
    for axis, size in enumerate(ref.shape):
        lows, highs = zip(*dict.fromkeys((box.starts[axis], box.stops[axis]) for box in boxes))
        if len(lows) > _MAX_BOXES or any(e.wraps or e.syms & too_late for e in lows + highs):
            unknown.add(axis)
        else:
            starts[axis] = scalar.clamp(functools.reduce(scalar.minimum, lows), 0, size)
            stops[axis] = scalar.clamp(functools.reduce(scalar.maximum, highs), 0, size)
    return _Reach(rest[0], _Box(ref, tuple(starts), tuple(stops)), unknown)


def _longest_axis(ref: ir.Ref) -> int:
    return max(range(len(ref.shape)), key=lambda axis: ref.shape[axis].const)


def _fills(node: ir.Load | ir.Store) -> bool:
    """Whether it initialises a whole slab across the longest axis."""
    return (
        isinstance(node, ir.Store)
        and not node.combine
        and all(
            node.offsets[axis] is ZERO and at_most(size, node.value.valid[axis])
            for axis, size in enumerate(node.ref.shape)
            if axis != _longest_axis(node.ref)
        )
    )


def _lazy_marks(
    body: Sequence[ir.Node], needed: set[ir.Node], reaches: dict[ir.Node, _Reach]
) -> dict[ir.Buffer, ir.Var]:
    """For each lazily zeroed buffer, how far along its longest axis it is initialised."""
    loops = (node for node in ir.walk(body) if isinstance(node, ir.For))
    # A mark orders the loops that move it, so it must save something: zeros that a store
    # replaces, or those beyond a reach that is not known in time.
    stores = (node for node in ir.walk(body) if isinstance(node, ir.Store))
    piecemeal = {store.ref.buffer for store in stores if not _fills(store)}
    known = {x for x, reach in reaches.items() if _longest_axis(reach.box.ref) not in reach.unknown}
    layouts = {
        node.ref.buffer: node.ref
        for loop in loops
        for node in ir.walk(loop.body)
        if isinstance(node, ir.Declare)
        and node in needed
        and not (node in known and node.ref.buffer in piecemeal)
        and _has_bytes(node.ref.buffer, options().lazy_zeroing_bytes)
    }
    for node in ir.walk(body):
        ref: ir.Ref | None = getattr(node, "ref", None)
        if ref and (layouts.get(ref.buffer) != ref or isinstance(node, ir.Assign | ir.Scatter)):
            layouts.pop(ref.buffer, None)
    return {buffer: ir.Var(f"{buffer.name}_ready", 0, buffer.size or 0) for buffer in layouts}


def _zero_lazily(node: ir.Node, ref: ir.Ref, mark: ir.Var) -> list[ir.Node]:
    if not isinstance(node, ir.Load | ir.Store):
        return [ir.SetVar(mark, ZERO)]
    valid = node.valid if isinstance(node, ir.Load) else node.value.valid
    axes, axis = range(len(valid)), _longest_axis(ref)
    size, start = ref.shape[axis], node.offsets[axis]
    stop = scalar.clamp(start + valid[axis], 0, size)
    ready = Sym(mark.name, 0, size.const)
    missing = scalar.clamp((start if _fills(node) else stop) - ready.expr, 0, size)
    offsets = [ready.expr * (ONE if k == axis else ZERO) for k in axes]
    zeros = zero(ref, offsets, [missing if k == axis else ref.shape[k] for k in axes])
    return [ir.GetVar(ready, mark), *zeros, ir.SetVar(mark, scalar.maximum(ready.expr, stop))]

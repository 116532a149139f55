"""Removes copies of a buffer onto itself, and moves repeated whole copies out of loops.

Both come from `out.move(scatter_update(cache, ...))`, with a large cache and a small update.
"""

import dataclasses
from collections.abc import Hashable, Iterator, Sequence, Set

from pypto.analysis.effects import Effects
from pypto.ir import rewriting, scalar
from pypto.ir import tile as ir
from pypto.ir.expr import ONE, ZERO, Expr, Sym, exprs
from pypto.passes import compiler_pass
from pypto.passes.tile import dead_code


@compiler_pass
def run(function: ir.Function) -> ir.Function:
    effects, dims, outermost = Effects(), set(function.dims), set(function.body)
    params = {ref.buffer for ref in function.params}
    guards, repeated = dict[ir.Node, Expr](), dict[Hashable, set[ir.Node]]()
    for store, load in _copies(function.body, effects).items():
        if (matters := _changes_anything(store, load)) is not ONE:
            guards[store] = matters
        elif len({store.ref.buffer, load.ref.buffer} & params) == 2:
            fixed = (*ir.scalars(store), *ir.scalars(load))
            if all(e.syms <= dims for e in fixed):
                repeated.setdefault((store.ref.buffer, load.ref.buffer, fixed), set()).add(store)
    body = function.body
    for stores in repeated.values():
        if not stores <= outermost:
            body = _sunk(body, stores, effects)
    guards.update(_last_trips(body, set().union(*repeated.values()), dims, effects))
    if not guards and body is function.body:
        return function

    def guarded(node: ir.Node) -> list[ir.Node]:
        if node not in guards:
            return [node]
        assert isinstance(node, ir.Store)
        return [] if guards[node] is ZERO else [_copy_if(guards[node], node)]

    body = rewriting.expanded(body, guarded)
    return dead_code.run(dataclasses.replace(function, body=body))


def _changes_anything(store: ir.Store, load: ir.Load) -> Expr:
    """One tensor passed twice has two names for a dynamic first axis, which strides ignore."""
    if store.value is not load:
        return ZERO  # `_copies` takes a reshape only if it changes nothing.
    (rows, *inner), (load_rows, *load_inner) = store.ref.shape, load.ref.shape
    same = (store.ref.buffer, store.offsets, inner) == (load.ref.buffer, load.offsets, load_inner)
    # Rows past the end of the load's layout would be written as zeros.
    reach = scalar.minimum(rows, load.offsets[0] + scalar.if_positive(load.valid[0]))
    return scalar.less(load_rows, reach) if same else ONE


def _copy_if(condition: Expr, store: ir.Store) -> ir.If:
    load = dataclasses.replace(store.value)
    return ir.If(condition, [load, dataclasses.replace(store, value=load)], [])


def _copies(block: Sequence[ir.Node], effects: Effects) -> dict[ir.Store, ir.Load]:
    """The stores of a load whose buffer is still as it was."""
    found: dict[ir.Store, ir.Load] = {}
    fresh: dict[object, set[ir.Load]] = {}
    for node in block:
        match node:
            case ir.Load():
                fresh.setdefault(node.ref.buffer, set()).add(node)
            case ir.Store(value=ir.Load() as load, combine=None):
                if load in fresh.get(load.ref.buffer, ()):
                    found[node] = load
            case ir.Store(value=ir.Reshape(operands=(ir.Load() as load,)), combine=None):
                if load in fresh.get(node.ref.buffer, ()) and _only_changes_layout(node, load):
                    found[node] = load
        for inner in ir.blocks(node):
            found |= _copies(inner, effects)
        for storage in effects.of(node).writes:
            fresh.pop(storage, None)
    return found


def _only_changes_layout(store: ir.Store, load: ir.Load) -> bool:
    """Whether both take the whole of their layouts, so that a reshape moves no element."""
    return {*store.offsets, *load.offsets} == {ZERO} and all(
        tile.valid == exprs(tile.shape) == ref.shape
        for tile, ref in ((load, load.ref), (store.value, store.ref))
    )


def _sunk(body: list[ir.Node], stores: set[ir.Node], effects: Effects) -> list[ir.Node]:
    """Replaces equal copies by one after the last, if nothing in between can tell."""
    places = [at for at, node in enumerate(body) if not stores.isdisjoint(ir.walk([node]))]
    span = body[places[0] : places[-1] + 1]
    store = next(node for node in ir.walk(span) if node in stores)
    assert isinstance(store, ir.Store)
    load = store.value
    assert isinstance(load, ir.Load)
    source = load.ref.buffer
    others = (getattr(node, "ref", None) for node in ir.walk(span) if node not in stores)
    if store.ref.buffer.volatile or any(ref and ref.buffer is store.ref.buffer for ref in others):
        return body

    def ends_in_step(block: Sequence[ir.Node]) -> bool:
        """Whether a copy follows every write to the source."""
        for node in reversed(block):
            if node in stores:
                return True
            if source in effects.of(node).writes and not (
                ir.blocks(node) and all(map(ends_in_step, ir.blocks(node)))
            ):
                return False
        return True

    if not ends_in_step(span):
        return body
    due, flag = ir.Var("copy_due", 0, 1), Sym("copy_due", 0, 1)
    span = rewriting.expanded(span, lambda node: [ir.SetVar(due, ONE) if node in stores else node])
    copy = _copy_if(flag.expr, store)
    return [*body[: places[0]], *span, ir.GetVar(flag, due), copy, *body[places[-1] + 1 :]]


def _last_trips(
    block: Sequence[ir.Node],
    stores: Set[ir.Node],
    dims: Set[Sym],
    effects: Effects,
    loops: Sequence[ir.For] = (),
) -> Iterator[tuple[ir.Store, Expr]]:
    """The copies that every trip of a loop makes and none reads, with a test for the last trip.

    These could not be sunk, as when a write through another view of the source follows them.
    `loops` are those round the block with no branch in between, innermost first.
    """
    for node in block:
        if isinstance(node, ir.Store) and node in stores:
            target, tests = node.ref.buffer, []
            for loop in loops:
                if not effects.of(loop).exposed.isdisjoint([target, *target.overlaps]):
                    break
                tests.append(scalar.equal(loop.index.expr, loop.count - 1))
                if not loop.count.syms <= dims:  # It may be empty in the outer loop's last trip.
                    break
            if tests:
                yield node, scalar.logical_and(*tests)
        for inner in ir.blocks(node):
            enclosing = (node, *loops) if isinstance(node, ir.For) else ()
            yield from _last_trips(inner, stores, dims, effects, enclosing)

"""Removes copies of a buffer onto itself, and moves repeated whole copies out of loops.

Both come from `out.move(scatter_update(cache, ...))`, with a large cache and a small update.
"""

import dataclasses
from collections.abc import Hashable, Sequence

from pypto.ir import scalar
from pypto.ir import tile as ir
from pypto.ir.expr import ONE, ZERO, Expr, Sym
from pypto.passes import dead_code, rewriting
from pypto.passes.effects import Effects


def run(function: ir.Function) -> ir.Function:
    effects = Effects()
    params = {ref.buffer for ref in function.params}
    copies = _copies(function.body, effects)
    onto_itself, repeated = dict[ir.Node, Expr](), dict[Hashable, set[ir.Node]]()
    for store, load in copies.items():
        if (matters := _changes_anything(store, load)) is not ONE:
            onto_itself[store] = matters
        elif len({store.ref.buffer, load.ref.buffer} & params) == 2:
            fixed = (*ir.scalars(store), *ir.scalars(load))
            if all(e.syms <= set(function.dims) for e in fixed):
                repeated.setdefault((store.ref.buffer, load.ref.buffer, fixed), set()).add(store)
    body = function.body
    for stores in repeated.values():
        body = _sunk(body, stores, effects)
    if not onto_itself and body is function.body:
        return function

    def guarded(node: ir.Node) -> list[ir.Node]:
        if node not in onto_itself:
            return [node]
        assert isinstance(node, ir.Store)
        return [] if onto_itself[node] is ZERO else [_copy_if(onto_itself[node], node)]

    body = rewriting.expanded(body, guarded)
    return dead_code.run(dataclasses.replace(function, body=body))


def _changes_anything(store: ir.Store, load: ir.Load) -> Expr:
    """One tensor passed twice has two names for a dynamic first axis, which strides ignore."""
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
        if isinstance(node, ir.Load) and not node.ref.buffer.volatile:
            fresh.setdefault(node.ref.buffer, set()).add(node)
        elif isinstance(node, ir.Store) and isinstance(load := node.value, ir.Load):
            plain = node.combine is None and not node.ref.buffer.volatile
            if plain and load in fresh.get(load.ref.buffer, ()):
                found[node] = load
        for inner in ir.blocks(node):
            found |= _copies(inner, effects)
        for storage in effects.of(node).writes:
            fresh.pop(storage, None)
    return found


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
    if stores.issubset(span) or any(ref and ref.buffer is store.ref.buffer for ref in others):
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

"""Rebuilding blocks and values, for passes that replace single ones."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from pypto.ir import nests, scalar
from pypto.ir import tile as ir
from pypto.ir.expr import Expr, Sym

_Nest = TypeVar("_Nest", bound=nests.Nest)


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


def replaced(block: Sequence[ir.Node], tiles: Mapping[ir.Tile, ir.Tile]) -> list[ir.Node]:
    """`block` with other tiles, which it must define earlier, in the place of some."""
    new: dict[Any, Any] = {}

    def renew(old: ir.Node) -> list[ir.Node]:
        if isinstance(old, ir.Tile) and old in tiles:
            new[old] = new.get(tiles[old], tiles[old])
            return []
        if any(x in new for x in ir.inputs(old)):
            new[old] = ir.remapped(old, lambda thing: new.get(thing, thing))
        return [new.get(old, old)]

    return expanded(block, renew)


def renamed(
    function: ir.Function,
    buffers: Mapping[ir.Buffer, ir.Buffer],
    refs: Mapping[ir.Ref, ir.Ref] = {},
) -> ir.Function:
    """`function` with other buffers in the place of some, and then other `refs` in its body."""
    new: dict[Any, Any] = dict(buffers)

    def rename(node: ir.Node) -> list[ir.Node]:
        new[node] = copy = ir.remapped(node, lambda thing: new.get(thing, thing))
        if isinstance(copy, ir.Load | ir.Store | ir.Scatter):
            copy.ref = refs.get(copy.ref, copy.ref)
        return [copy]

    params = tuple(ir.Ref(new.get(ref.buffer, ref.buffer), ref.shape) for ref in function.params)
    return dataclasses.replace(function, params=params, body=expanded(function.body, rename))


def substitute(function: ir.Function, values: Mapping[Sym, Expr]) -> None:
    """Replaces symbols in place, so that each node keeps its identity."""

    def new(thing: Any) -> Any:
        return scalar.substitute(thing, values) if isinstance(thing, Expr) else thing

    for node in ir.walk(function.body) if values else ():
        changed = ir.remapped(node, new)
        for name in ir.field_names(node):
            setattr(node, name, getattr(changed, name))
    function.params = tuple(
        dataclasses.replace(ref, shape=tuple(map(new, ref.shape))) for ref in function.params
    )


class Rewriter:
    """Rebuilds values from the leaves up, with `change` applied to each. Sharing is kept."""

    def __init__(self, change: Callable[[nests.Value], nests.Value]) -> None:
        self._change = change
        self._done: dict[nests.Value, nests.Value] = {}

    def __call__(self, value: nests.Value) -> Any:
        if value not in self._done:
            new = value
            if isinstance(value, nests.Apply):
                new = nests.Apply(value.dtype, value.op, tuple(map(self, value.operands)))
            elif isinstance(value, nests.Access) and value.lookups:
                lookups = tuple(x._replace(place=self(x.place)) for x in value.lookups)
                new = dataclasses.replace(value, lookups=lookups)
            self._done[value] = self._change(new)
        return self._done[value]

    def nest(self, nest: _Nest) -> _Nest:
        outputs = (x._replace(target=self(x.target), value=self(x.value)) for x in nest.outputs)
        new = dataclasses.replace(nest, outputs=tuple(outputs))
        if isinstance(new, nests.Contraction):
            new.initial = new.initial and self(new.initial)
            new.epilogue = new.epilogue and self.nest(new.epilogue)
        return new


def numbering() -> Rewriter:
    """Gives one and the same object for all values of equal structure."""
    known: dict[object, nests.Value] = {}

    def first(value: nests.Value) -> nests.Value:
        parts = (getattr(value, field.name) for field in dataclasses.fields(value))
        # The two zeros are equal, but not the same.
        key = type(value), *(repr(x) if isinstance(x, float) else x for x in parts)
        return known.setdefault(key, value)

    return Rewriter(first)


def substituted(value: nests.Value, values: Mapping[Sym, Expr]) -> nests.Value:
    """A step for a `Rewriter`: `value` with symbols replaced in its own expressions."""

    def limit(old: nests.Limit) -> nests.Limit:
        return nests.Limit(*(scalar.substitute(e, values) for e in old))

    match value:
        case nests.Index():
            return nests.Index(value.dtype, scalar.substitute(value.expr, values))
        case nests.Within():
            return nests.Within(value.dtype, limit(value.limit))
        case nests.Access():
            offset, limits = scalar.substitute(value.offset, values), map(limit, value.limits)
            return dataclasses.replace(value, offset=offset, limits=tuple(limits))
    return value


class Copier:
    """Copies statements of the tile IR, with new tiles and symbols for those that they define."""

    def __init__(self, syms: Mapping[Sym, Expr]) -> None:
        self.syms = dict(syms)
        self.tiles: dict[object, ir.Tile] = {}

    def new(self, thing: Any) -> Any:
        if isinstance(thing, Expr):
            return scalar.substitute(thing, self.syms)
        return self.tiles.get(thing, thing)

    def block(self, nodes: Sequence[ir.Node]) -> list[ir.Node]:
        return [new for node in nodes for new in self.copy(node)]

    def copy(self, old: ir.Node) -> list[ir.Node]:
        node = ir.remapped(old, self.new)
        if isinstance(node, ir.Tile):
            self.tiles[old] = node
        elif isinstance(node, ir.For):
            index = scalar.counter(node.index.name, node.count)
            self.syms[node.index], node.index = index.expr, index
        elif isinstance(node, ir.Binding):
            sym = node.sym
            node.sym = Sym(sym.name, sym.lo, sym.hi, wild=sym.wild)
            self.syms[sym] = node.sym.expr
        return [with_blocks(node, self.block)]

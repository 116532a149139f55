"""Replaces reads of variables by the values last assigned, and folds what that decides.

    assign acc = x
    y = load acc       =>    assign acc = x
    store out = y            store out = x

It also peels the first iteration off loops that set their state there. Otherwise
`if is_loop_begin(j): acc[:] = ...` would make `acc` look carried round every enclosing loop.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

from pypto.analysis.effects import Effects, Storage
from pypto.ir import reshapes, scalar
from pypto.ir import tile as ir
from pypto.ir.expr import ONE, ZERO, Atom, Expr, Sym
from pypto.ir.prover import at_most
from pypto.passes import compiler_pass

_MAX_NESTED_PEELS = 3  # each doubles the code inside it


@compiler_pass
def run(
    function: ir.Function, peels_last: Callable[[ir.For], bool] = lambda loop: False
) -> ir.Function:
    """A back end may name the loops whose last iteration it wants peeled too."""
    return dataclasses.replace(function, body=_Forwarder(peels_last).block(function.body))


class _Forwarder:
    def __init__(self, peels_last: Callable[[ir.For], bool]) -> None:
        self.peels_last = peels_last
        self.effects = Effects()
        self.syms: dict[Sym, Expr] = {}
        self.memo: dict[Atom, Expr] = {}
        self.tiles: dict[ir.Tile, ir.Tile] = {}
        self.known: dict[Storage, Any] = {}  # the tile or expression that each holds here
        self.unpadded: set[ir.Buffer] = set()  # those that may lack zeros round that tile
        self.decided: dict[Expr, bool] = {}  # by the enclosing branches
        self.varying: dict[ir.For, set[ir.Var]] = {}
        self.out: list[ir.Node] = []
        self.peels = 0

    def new(self, thing: Any) -> Any:
        if isinstance(thing, Expr):
            return scalar.substitute(thing, self.syms, self.memo)
        return self.tiles[thing] if isinstance(thing, ir.Tile) else thing

    def bind(self, sym: Sym, value: Expr) -> None:
        if sym in self.syms:
            self.memo.clear()
        self.syms[sym] = value

    def block(self, nodes: Sequence[ir.Node]) -> list[ir.Node]:
        outer, self.out = self.out, []
        self.inline(nodes)
        inner, self.out = self.out, outer
        return inner

    def inline(self, nodes: Sequence[ir.Node]) -> None:
        for node in nodes:
            if isinstance(node, ir.For):
                self.loop(node)
            elif isinstance(node, ir.If):
                self.branch(node, self.new(node.condition), node.then, node.otherwise)
            elif isinstance(node, ir.Tile):
                self.tiles[node] = self.tile(ir.remapped(node, self.new))
            else:
                self.statement(ir.remapped(node, self.new))

    def emit(self, tile: ir.Tile) -> ir.Tile:
        self.out.append(tile)
        return tile

    def tile(self, node: ir.Tile) -> ir.Tile:
        if isinstance(node, ir.Load) and (held := self.held(node)):
            box = node.dtype, node.shape, node.valid
            node = ir.Window(*box, (held,), node.offsets, position=node.position)
        if isinstance(node, ir.Reshape) and node.packs:
            node.packs = reshapes.may_pack(node)
        if isinstance(node, ir.Reshape) or (
            isinstance(node, ir.Window) and set(node.offsets) == {ZERO}
        ):
            source = node.operands[0]
            if (source.shape, source.valid) == (node.shape, node.valid):
                return source
        return self.emit(node)

    def held(self, load: ir.Load) -> ir.Tile | None:
        """The known contents of the buffer, in the layout of the load."""
        value: ir.Tile | None = self.known.get(load.ref.buffer)
        shape = tuple(size.value or 0 for size in load.ref.shape)
        if value is None or value.shape == shape:
            return value
        if math.prod(shape) != math.prod(value.shape):
            return None
        box = value.dtype, shape, load.ref.shape
        return self.emit(ir.Reshape(*box, (value,), False, position=load.position))

    def statement(self, node: ir.Node) -> None:
        if isinstance(node, ir.GetVar) and node.var in self.known:
            self.bind(node.sym, self.known[node.var])
            return
        if isinstance(node, ir.Binding):
            old = node.sym
            node.sym = Sym(old.name, old.lo, old.hi, wild=old.wild)
            self.bind(old, node.sym.expr)
        elif isinstance(node, ir.SetVar):
            self.known[node.var] = node.value
        elif isinstance(node, ir.Assign):
            is_repeated = self.known.get(node.ref.buffer) is node.value
            if is_repeated and not (node.pads and node.ref.buffer in self.unpadded):
                return
            if not node.pads:
                self.unpadded.add(node.ref.buffer)
            self.known[node.ref.buffer] = node.value
        elif isinstance(node, ir.Alloc | ir.Store | ir.Scatter):
            self.known.pop(node.ref.buffer, None)
        self.out.append(node)

    def branch(
        self, node: ir.Node, condition: Expr, then: Sequence[ir.Node], otherwise: Sequence[ir.Node]
    ) -> None:
        taken = self.decided.get(condition, condition.value)
        if taken is not None:
            self.inline(then if taken else otherwise)
            return
        before, decided, sides, states = self.known, self.decided, [], []
        for outcome, side in (True, then), (False, otherwise):
            self.known = dict(before)
            self.decided = decided | {condition: outcome, 1 - condition: not outcome}
            sides.append(self.block(side))
            states.append(self.known)
        self.decided = decided
        self.known = {key: value for key, value in states[0].items() if states[1].get(key) is value}
        self.out.append(ir.If(condition, sides[0], sides[1], position=node.position))

    def loop(self, node: ir.For) -> None:
        count = self.new(node.count)
        single = at_most(count, 1)
        first = single or (self.peels < _MAX_NESTED_PEELS and _starts_specially(node))
        if not first and not self.peels_last(node):
            self.iterations(node, count, 0)
            return
        runs = scalar.less(0, count)
        if runs is ZERO:
            return
        outer, before = self.out, dict(self.known)
        self.out = outer if runs is ONE else []
        self.peels += not single
        if not first:
            self.iterations(node, count - 1, 0)
        self.bind(node.index, ZERO if first else count - 1)
        self.inline(node.body)
        if first and not single:
            self.iterations(node, count - 1, 1)
        self.peels -= not single
        if runs is not ONE:
            outer.append(ir.If(runs, self.out, [], position=node.position))
            self.known = {
                key: value for key, value in before.items() if self.known.get(key) is value
            }
        self.out = outer

    def iterations(self, node: ir.For, count: Expr, first: int) -> None:
        """Hopes that the body leaves each integer as it finds it, and tries again where not."""
        index = scalar.counter(node.index.name, count)
        writes, before = self.effects.of(node).writes, self.known
        varying = self.varying.setdefault(node, set())
        while True:
            hoped = {v for v in writes if isinstance(v, ir.Var) and v in before} - varying
            kept = {
                key: value for key, value in before.items() if key in hoped or key not in writes
            }
            self.known = dict(kept)
            self.bind(node.index, index.expr + first)
            body = self.block(node.body)
            if not (changed := {var for var in hoped if self.known.get(var) is not before[var]}):
                break
            varying |= changed
        self.known = kept
        apart = self.new(node.apart)
        self.out.append(dataclasses.replace(node, index=index, count=count, body=body, apart=apart))


def _starts_specially(loop: ir.For) -> bool:
    """Whether a branch that replaces a variable is decided by being in the first iteration."""
    later = scalar.extent("later").expr + 1
    for node in ir.walk(loop.body):
        if isinstance(node, ir.If) and loop.index in node.condition.syms:
            cases = [scalar.substitute(node.condition, {loop.index: at}) for at in (ZERO, later)]
            replaces = any(isinstance(inner, ir.Assign | ir.SetVar) for inner in ir.walk([node]))
            if replaces and all(case.value is not None for case in cases):
                return True
    return False

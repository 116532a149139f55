"""Finds the loop that Python has unrolled into several copies of a computation."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from pypto.ir import scalar
from pypto.ir import tile as ir
from pypto.ir.expr import ZERO, Atom, Call, Expr, Sym, call, expr

_MAX_HEIGHT = 150  # which bounds the recursion

_Thing = TypeVar("_Thing")


class _Unlike(Exception):
    pass


def rerolled(
    copies: Sequence[ir.Node], extracts: Mapping[Sym, ir.Extract]
) -> tuple[ir.For, set[ir.Node]] | None:
    """A loop whose last node is each of `copies` in turn, and all the nodes that it stands for.

    The loop also holds what the copies need and do not share. `extracts` define their symbols.
    It reads memory where it is placed, so the caller must see that the loads allow that.
    """
    roller = _Roller(len(copies), extracts)
    try:
        roller.common(tuple(copies))
    except _Unlike:
        return None
    loop = ir.For(roller.index, expr(len(copies)), roller.body, position=copies[0].position)
    return (loop, roller.originals) if loop.body else None


class _Roller:
    def __init__(self, count: int, extracts: Mapping[Sym, ir.Extract]) -> None:
        self.index, self.extracts = scalar.counter("copy", expr(count)), extracts
        self.body: list[ir.Node] = []
        self.originals: set[ir.Node] = set()
        self._known: dict[tuple[Any, ...], Any] = {}
        self._height = 0

    def common(self, things: tuple[Any, ...]) -> Any:
        """One thing that equals each of `things`, as the index counts through them."""
        first = things[0]
        if isinstance(first, float | int):
            _same([repr(x) for x in things])  # Unlike `==`, this tells -0 from 0 and accepts NaN.
            return first
        if all(x == first for x in things):
            return first
        if things not in self._known:
            _same([type(x) for x in things])
            self._height += 1
            if self._height > _MAX_HEIGHT:
                raise _Unlike
            self._known[things] = self._common(things)
            self._height -= 1
        return self._known[things]

    def _common(self, things: tuple[Any, ...]) -> Any:
        match first := things[0]:
            case tuple():
                _same([len(x) for x in things])
                return tuple(map(self.common, zip(*things)))
            case Expr():
                return self._polynomial(things)
            case Call():
                op, args = _same([x.op for x in things]), self.common(tuple(x.args for x in things))
                return call(op, args, min(x.lo for x in things), max(x.hi for x in things)).atom
            case Sym() if all(x in self.extracts for x in things):
                return self.common(tuple(self.extracts[x] for x in things)).sym
            case ir.Extract():
                lo, hi = _same([(x.sym.lo, x.sym.hi) for x in things])
                sym = Sym(first.sym.name, lo, hi, wild=True)
                node: ir.Node = ir.Extract(sym, self.common(tuple(x.value for x in things)))
            case ir.Tile() | ir.Store():
                fields = ([getattr(x, name) for x in things] for name in ir.field_names(first))
                node = type(first)(*(self.common(tuple(values)) for values in fields))
            case _:
                raise _Unlike
        node.position = first.position
        self.originals.update(things)
        self.body.append(node)
        return node

    def _polynomial(self, exprs: Sequence[Expr]) -> Expr:
        _same([[(len(monomial), scale) for monomial, scale in e.terms] for e in exprs])
        total = ZERO
        for terms in zip(*(e.terms for e in exprs)):
            atoms: Sequence[Atom] = self.common(tuple(monomial for monomial, _ in terms))
            total += scalar.product(atom.expr for atom in atoms) * terms[0][1]
        return total + self._series([e.const for e in exprs])

    def _series(self, numbers: Sequence[int]) -> Expr:
        """The numbers must take equal steps, or be the lengths of tiles of which one is ragged."""
        *whole, last = numbers
        if len(set(whole)) == 1 and 0 <= last < whole[0]:
            return scalar.minimum(sum(numbers) - self.index.expr * whole[0], whole[0])
        return self.index.expr * _same([b - a for a, b in itertools.pairwise(numbers)]) + numbers[0]


def _same(things: Sequence[_Thing]) -> _Thing:
    if any(x != things[0] for x in things):
        raise _Unlike
    return things[0]

"""Estimates how long a statement of either IR takes, in cycles of one CPU core.

The core is a modest one, which issues one vector instruction in a cycle, and has its data at hand.
The estimates decide speed, never meaning. While compiling, a length that is not a constant counts
as its capacity. `Costs.at_launch` gives an expression instead, which uses the real lengths.
"""

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from typing import NamedTuple

from pypto.ir import nests, primitives, scalar
from pypto.ir import tile as ir
from pypto.ir.expr import EVALUATE, ZERO, Atom, Call, Expr, Int, Sym, call, expr
from pypto.ir.prover import at_most
from pypto.ir.types import power_of_two

# These stand for a loop and for an axis that have no small bound.
USUAL_TRIPS, USUAL_LENGTH = 8, 4096
_SMALL_TRIPS = 2**16

# Rates are in ticks for each point, so that they are integers.
_CYCLE = 64
_INSTRUCTION = 4  # One vector instruction serves 16 points in a cycle.
_PRODUCT = 8  # This is one multiplication and addition in a matmul.
_COMPARISON = 4 * _CYCLE  # This is what a sort spends on each key.
_STEP = 4 * _INSTRUCTION  # A loop nest pays this beside its arithmetic.
_CALL = 20 * _CYCLE  # A loop nest pays this once.


class Extent(NamedTuple):
    """The length of an axis or of a loop. It is at most `most`, and is taken to be `likely`."""

    length: Expr
    most: int
    likely: int


@functools.lru_cache(maxsize=256)
def axis_extent(length: Expr, capacity: int) -> Extent:
    if length.value is not None:
        return Extent(length, max(length.value, 0), max(length.value, 0))
    # A block of an axis has a power of two as its bound, which only the prover can see.
    # The search goes downwards, because a proof that fails costs most.
    bound = power_of_two(min(capacity, USUAL_LENGTH))
    while bound > 1 and at_most(length, bound // 2):
        bound //= 2
    likely = min(bound, capacity)
    return Extent(length, likely if likely < USUAL_LENGTH else capacity, likely)


def loop_extent(loop: ir.For) -> Extent:
    most = max(loop.count.interval[1], 0)
    is_known = loop.count.value is not None or most <= _SMALL_TRIPS
    return Extent(loop.count, most, most if is_known else USUAL_TRIPS)


def trips(loop: ir.For) -> int:
    return loop_extent(loop).likely


def points(axes: Iterable[nests.Axis]) -> int:
    return math.prod(extent.likely for extent in _box(axes))


def likely(e: Expr, guesses: Mapping[Sym, int], otherwise: int) -> int:
    """A likely value of at least 1. `otherwise` stands for one that depends on data."""
    is_known = e.syms <= guesses.keys()
    return max(scalar.evaluate(e, guesses) if is_known else min(e.interval[1], otherwise), 1)


def instructions(values: Sequence[nests.Value]) -> int:
    """Roughly the instructions that it takes to compute one vector of each value."""
    return sum(
        primitives.cost(x.op) if isinstance(x, nests.Apply) else isinstance(x, nests.Access)
        for x in nests.values(values)
    )


def tile_instructions(node: ir.Node) -> int:
    """The same for one node of the tile IR, without its operands. Views and loads are free."""
    match node:
        case ir.Map():
            return primitives.cost(node.op)
        case ir.Gather() | ir.Concat():
            return 3
    return 0


def copying(elements: int) -> int:
    """The cycles that it takes to store so many elements, or to load them again."""
    return elements * (_STEP + _INSTRUCTION) // _CYCLE


class _Work(NamedTuple):
    """A statement takes `fixed` ticks, and `rate` more at each point of a box."""

    rate: int = 0
    box: Sequence[Extent] = ()
    fixed: int = 0


def _box(axes: Iterable[nests.Axis]) -> list[Extent]:
    return [axis_extent(axis.hi - axis.lo, axis.capacity) for axis in axes]


def _tile_box(shape: Iterable[int]) -> list[Extent]:
    return [axis_extent(expr(USUAL_LENGTH if n >= ir.UNBOUNDED else n), n) for n in shape]


def _work(node: ir.Node) -> _Work:
    """What a statement costs, unless it is a loop or a branch."""
    match node:
        case nests.Contraction():
            # Reading B takes about as long as multiplying it by four rows.
            rows = axis_extent(node.m.hi - node.m.lo + 4, node.m.capacity + 4)
            return _Work(_PRODUCT, [rows, *_box(x for x in node.axes if x is not node.m)], _CALL)
        case nests.Nest():
            count = instructions([*nests.operands(node), *nests.targets(node)])
            return _Work(_STEP + count * _INSTRUCTION, _box(node.axes), _CALL)
        case nests.Sort():
            return _Work(_COMPARISON, _box([*node.axes, node.length]), _CALL)
        case ir.Matmul():
            return _Work(_PRODUCT, _tile_box([*node.shape, node.operands[0].shape[-1]]))
        case ir.Sort():
            return _Work(_COMPARISON, _tile_box(node.operands[0].shape))
        case ir.Store() | ir.Reduce() | ir.Scan():
            return _Work(_STEP + _INSTRUCTION, _tile_box(ir.inputs(node)[0].shape))
        case ir.Scatter():
            return _Work(_STEP + _INSTRUCTION, _tile_box(node.shape))
        case ir.Tile():
            return _Work(tile_instructions(node) * _INSTRUCTION, _tile_box(node.shape))
    return _Work(fixed=_CYCLE)


class Costs:
    """Remembers the estimate of each statement."""

    def __init__(self) -> None:
        self._ticks: dict[ir.Node, int] = {}
        self._work: dict[ir.Node, _Work] = {}

    def of(self, node: ir.Node) -> int:
        return self.of_block([node])

    def of_block(self, block: Sequence[ir.Node]) -> int:
        return self._likely_ticks(block) // _CYCLE

    def at_launch(self, block: Sequence[ir.Node], unknown: Set[Sym]) -> Expr:
        """The cost in terms of symbols other than the `unknown`, which count at their worst.

        A branch whose condition is known counts as the side that it takes.
        """

        @functools.cache
        def length(extent: Extent) -> Int:
            bound = _bound(extent.length, unknown, upper=True)
            if bound is None or not bound.terms:
                return extent.likely
            return _call("max", _call("min", bound, expr(extent.most)), ZERO)

        def ticks(nodes: Sequence[ir.Node]) -> Int:
            return sum(map(statement, nodes))

        def statement(node: ir.Node) -> Int:
            if isinstance(node, ir.If) and node.condition.syms.isdisjoint(unknown):
                then, otherwise = (expr(ticks(side)) for side in (node.then, node.otherwise))
                return scalar.select(node.condition, then, otherwise)
            return self._formula(node, length, ticks)

        return _call("div", expr(ticks(block)), expr(_CYCLE))

    def _likely_ticks(self, block: Sequence[ir.Node]) -> int:
        for node in block:
            if node not in self._ticks:
                ticks = self._formula(node, lambda extent: extent.likely, self._likely_ticks)
                assert isinstance(ticks, int)
                self._ticks[node] = ticks
        return sum(self._ticks[node] for node in block)

    def _formula(
        self,
        node: ir.Node,
        length: Callable[[Extent], Int],
        ticks: Callable[[Sequence[ir.Node]], Int],
    ) -> Int:
        if isinstance(node, ir.For):
            return length(loop_extent(node)) * ticks(node.body)
        if isinstance(node, ir.If):
            return ticks(max(ir.blocks(node), key=self._likely_ticks))
        if node not in self._work:
            self._work[node] = _work(node)
        rate, box, fixed = self._work[node]
        total: Int = rate
        for extent in box:
            total *= length(extent)
        return total + fixed


def _call(op: str, a: Expr, b: Expr) -> Expr:
    """For a function that never falls. Unlike those of `scalar`, it spends no time on proofs."""
    low, high = map(EVALUATE[op], a.interval, b.interval)
    return expr(low) if low == high else call(op, (a, b), low, high)


def _bound(e: Expr, unknown: Set[Sym], upper: bool) -> Expr | None:
    """A bound of `e` without the `unknown` symbols, if a useful one is easy to see."""
    if e.syms.isdisjoint(unknown):
        return e
    total = expr(e.const)
    for monomial, coefficient in e.terms:
        if len(monomial) > 1 and any(atom.lo < 0 for atom in monomial):
            return None
        term = expr(coefficient)
        for atom in monomial:
            if (factor := _atom_bound(atom, unknown, upper == (coefficient > 0))) is None:
                return None
            term *= factor
        total += term
    return total


def _never_falls(atom: Call) -> bool:
    """Whether its value never falls when an argument rises."""
    return atom.op in ("min", "max") or (atom.op == "div" and (atom.args[1].value or 0) > 0)


def _atom_bound(atom: Atom, unknown: Set[Sym], upper: bool) -> Expr | None:
    if atom.syms.isdisjoint(unknown):
        return atom.expr
    if isinstance(atom, Sym) and upper:
        for limit in atom.upper:
            if (bound := _bound(limit, unknown, upper)) is not None:
                return bound
    elif isinstance(atom, Call) and _never_falls(atom):
        bounds = [x for arg in atom.args if (x := _bound(arg, unknown, upper)) is not None]
        if len(bounds) == 2:
            return _call(atom.op, *bounds)
        if bounds and atom.op == ("min" if upper else "max"):
            return bounds[0]
    extreme = atom.hi if upper else atom.lo
    return expr(extreme) if abs(extreme) <= _SMALL_TRIPS else None

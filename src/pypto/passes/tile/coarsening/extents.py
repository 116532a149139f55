"""How offsets and valid extents change when several iterations of a loop become one."""

from collections.abc import Callable, Set

from pypto.ir import scalar
from pypto.ir.expr import ZERO, Call, Expr, Sym
from pypto.ir.prover import at_most


class CannotMerge(Exception):
    """The loop does something that one iteration on larger tiles could not do."""


def require(condition: object) -> None:
    if not condition:
        raise CannotMerge


class Group:
    """The `size` iterations from `first` on, of a loop whose `index` runs over `range(count)`.

    `varying` holds the symbols that differ between iterations. For an extent that a variable holds,
    `held` gives the extent of the whole group.
    """

    def __init__(
        self,
        index: Sym,
        count: Expr,
        first: Expr,
        size: int,
        varying: Set[object],
        held: Callable[[Sym, int], Expr],
    ) -> None:
        self.index, self.count, self.first, self.size = index, count, first, size
        self.varying, self.held = varying, held
        self._extents: dict[tuple[Expr, int], Expr] = {}

    def is_invariant(self, *numbers: Expr) -> bool:
        return all(self.varying.isdisjoint(e.syms) for e in numbers)

    def linear(self, e: Expr) -> tuple[Expr, Expr]:
        """The value in the first iteration, and the step from each iteration to the next."""
        step, rest = e.split(self.index)
        require(self.is_invariant(step, rest) and not e.wraps)
        return rest + step * self.first, step

    def start(self, e: Expr, step: int) -> Expr:
        """The first value of an expression that must advance by `step`."""
        start, found = self.linear(e)
        require(found.value == step)
        return start

    def extent(self, valid: Expr, capacity: int) -> Expr:
        """The valid extent of the group's tiles, laid end to end.

        Only the last valid one may be partial. Those past the end of the loop are empty.
        """
        if (valid, capacity) not in self._extents:
            left = self._left(valid, capacity)
            if not self._is_held(valid):
                left = scalar.minimum(left, self._full(capacity))
            self._extents[valid, capacity] = scalar.clamp(left, 0, capacity * self.size)
        return self._extents[valid, capacity]

    def _is_held(self, e: Expr) -> bool:
        """Whether `e` is nothing but what a statement of the loop has read."""
        return isinstance(e.atom, Sym) and e.atom is not self.index and e.atom in self.varying

    def _full(self, capacity: int) -> Expr:
        return (self.count - self.first) * capacity

    def _left(self, e: Expr, capacity: int) -> Expr:
        """An `n` such that `e` is `n - capacity * j` in iteration `j`, once both are clamped."""
        if self.is_invariant(e):
            if at_most(capacity, e):
                return self._full(capacity)
            if at_most(e, 0):
                return ZERO
            require(capacity == 1)
            return scalar.clamp(e, 0, 1) * self._full(1)
        require(not e.wraps)
        if isinstance(whole := e.atom, Sym) and self._is_held(e):
            return self.held(whole, capacity)
        if isinstance(whole, Call) and whole.op == "div" and (d := whole.args[1].value or 0) > 0:
            return scalar.divide(self._left(whole.args[0], capacity * d), d)
        for (atom, *others), scale in e.terms:
            is_limit = isinstance(atom, Call) and atom.op in ("min", "max") and not others
            if is_limit and isinstance(atom, Call) and not self.is_invariant(atom.expr):
                rest = e - atom.expr * scale
                require(not any(x.wraps for x in atom.args))
                a, b = (self._left(x * scale + rest, capacity) for x in atom.args)
                is_minimum = (atom.op == "min") == (scale > 0)
                return scalar.minimum(a, b) if is_minimum else scalar.maximum(a, b)
        return self.start(e, -capacity)

"""Proves inequalities between expressions, by replacing atoms with their symbolic bounds.

The prover is incomplete: False means "not shown". It is sound for the sizes that `overflow` admits.
"""

from pypto.ir import samples
from pypto.ir.expr import Atom, Call, Expr, Int, Sym, call, expr, truncating

_STEPS = 120  # per question, which keeps compile time linear in the size of a program


def at_most(a: Int, b: Int) -> bool:
    """Whether `a <= b` always holds."""
    a, b = expr(a), expr(b)
    if a is b or a.interval[1] <= b.interval[0]:
        return True
    if a.wraps or b.wraps or a.lo > b.hi:
        return False
    gap = b - a
    if gap.proved is None:
        gap.proved = _Search().non_negative(gap)
    return gap.proved


class _Search:
    def __init__(self) -> None:
        self.seen: dict[Expr, bool] = {}

    def non_negative(self, e: Expr) -> bool:
        if e.lo >= 0 or e.hi < 0:
            return e.lo >= 0
        if e not in self.seen:
            if len(self.seen) > _STEPS:
                return False
            self.seen[e] = False
            self.seen[e] = not samples.is_ever_negative(e) and any(
                self._without(e, atom) for atom in _pivots(e)
            )
        return self.seen[e]

    def _without(self, e: Expr, atom: Atom) -> bool:
        """Shows `e >= 0` with the least favourable values of `atom` in its place."""
        factor, rest = e.split(atom)
        rising = self.non_negative(factor)
        if not rising and not self.non_negative(-factor):
            return False

        def holds(bound: Int) -> bool:
            return not expr(bound).wraps and self.non_negative(factor * bound + rest)

        extreme = atom.lo if rising else atom.hi
        if self.non_negative(factor * extreme + rest) if abs(extreme) < 2**32 else False:
            return True
        if isinstance(atom, Sym):
            return not rising and any(map(holds, atom.upper))
        assert isinstance(atom, Call)
        a, b = atom.args[-2:]
        if atom.op in ("min", "max"):
            either = rising == (atom.op == "max")
            return holds(a) or holds(b) if either else holds(a) and holds(b)
        if atom.op == "select":
            return holds(a) and holds(b)
        if atom.op == "div" and not a.wraps and (d := b.value or 0) > 0:
            # d * (a / d) is within d - 1 of a, and on the side of zero.
            slack = 0 if self.non_negative(-a if rising else a) else d - 1
            scaled = a - slack if rising else a + slack
            return self.non_negative(factor * scaled + rest * d + (d - 1))
        if atom.op == "mod" and not b.wraps and self.non_negative(b - 1):
            if not rising and holds(b - 1):
                return True
            if (d := b.value or 0) and not a.wraps:
                return holds(a - call("div", (a, b), truncating(a.lo, d), truncating(a.hi, d)) * d)
        return False


def _pivots(e: Expr) -> list[Atom]:
    """The atom that depends on most, and then one that calls for a case split."""
    newest = max((atom for monomial, _ in e.terms for atom in monomial), key=lambda a: a.key)
    for (atom, *_), coefficient in e.terms:
        splits = "min" if coefficient > 0 else "max"
        if atom is not newest and isinstance(atom, Call) and atom.op == splits:
            return [newest, atom]
    return [newest]

"""The condition on a launch's sizes under which the prover's results hold.

`expr` takes a term not to overflow if it is small when every dynamic axis has a usual length. Here
each such term of a function is bounded by a product of the axes themselves, for the launch to test.
"""

import itertools
import math
from collections.abc import Iterable, Sequence

from pypto.error import PyptoRtError
from pypto.ir import tile as ir
from pypto.ir.expr import MAX_EXTENT, Atom, Call, Expr, Sym, deciding_arguments

# An expression stays below this, which leaves room for the sums that passes form.
_LARGEST = 2**60

# The positions of some dynamic axes, which stand for the product of their lengths.
Axes = tuple[int, ...]
# A magnitude is at most the sum of these products, each multiplied by its factor.
_Bound = dict[Axes, float]


class Limits:
    """For some products of dynamic axes, the most that each may be. An empty axis counts as 1."""

    def __init__(self, function: ir.Function) -> None:
        self._dims = function.dims
        self._bounds: dict[Atom, _Bound] = {sym: {(k,): 1} for k, sym in enumerate(self._dims)}
        self.most: dict[Axes, int] = {(k,): MAX_EXTENT for k in range(len(self._dims))}
        nodes = ir.walk(function.body) if self._dims else ()
        pending = list({e: None for node in nodes for e in ir.scalars(node)})
        seen = set(pending)
        while pending:
            self._limit(e := pending.pop())
            calls = (x for atoms, _ in e.terms for x in atoms if isinstance(x, Call))
            new = [arg for call in calls for arg in call.args if arg not in seen]
            seen.update(new)
            pending += new

    def _limit(self, e: Expr) -> None:
        # What is known to wrap is never reasoned about.
        if e.wraps or max(-e.lo, e.hi) <= _LARGEST:
            return
        bound = self._of(e)
        for axes, factor in bound.items():
            if axes and factor:
                most = int(_LARGEST / (factor * len(bound)))
                self.most[axes] = min(self.most.get(axes, most), most)

    def _of(self, e: Expr) -> _Bound:
        total: _Bound = {(): abs(e.const)} if e.const else {}
        for atoms, coefficient in e.terms:
            for parts in itertools.product(*(self._of_atom(atom).items() for atom in atoms)):
                axes = tuple(sorted(k for part, _ in parts for k in part))
                factor = abs(coefficient) * math.prod(factor for _, factor in parts)
                total[axes] = total.get(axes, 0) + factor
        return total

    def _of_atom(self, atom: Atom) -> _Bound:
        if atom not in self._bounds:
            self._bounds[atom] = self._derived(atom)
        return self._bounds[atom]

    def _derived(self, atom: Atom) -> _Bound:
        """This follows `Atom.scale`, with the axes in the place of their usual length."""
        if atom.scale < max(-atom.lo, atom.hi):
            if isinstance(atom, Sym) and atom.upper:
                return self._of(min(atom.upper, key=lambda bound: bound.scale))
            if isinstance(atom, Call):
                arguments, divisor = deciding_arguments(atom.op, atom.args)
                return _largest(map(self._of, arguments), divisor)
        return {(): atom.scale}

    def check(self, sizes: Sequence[int]) -> None:
        for axes, most in self.most.items():
            if math.prod(max(sizes[k], 1) for k in axes) > most:
                names = " * ".join(self._dims[k].name for k in axes)
                given = " * ".join(str(sizes[k]) for k in axes)
                text = f"{names} is {given}, but this kernel's index arithmetic allows only {most}"
                raise PyptoRtError(ValueError(f"{text}\nhelp: call it on smaller parts"))


def _largest(bounds: Iterable[_Bound], divisor: int) -> _Bound:
    found: _Bound = {}
    for bound in bounds:
        for axes, factor in bound.items():
            found[axes] = max(found.get(axes, 0), factor / divisor)
    return found

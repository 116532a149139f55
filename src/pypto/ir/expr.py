"""64-bit integer expressions: interned polynomials over opaque atoms.

Equal polynomials are the same object, so `is` compares them. `scalar` builds the atoms, and
`prover` answers questions about order.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

from pypto.ir.interning import Table

INT_MIN, INT_MAX = -(2**63), 2**63 - 1
# No axis is longer, and no loop has more trips.
MAX_EXTENT = 2**40

# Terms up to this scale are taken not to overflow, which `overflow` has each launch check.
_USUAL_SIZE, _TAME_SCALE = 2**16, 2**47

_serial = itertools.count()


def wrap(value: int) -> int:
    return (value - INT_MIN) % 2**64 + INT_MIN


def truncating(a: int, b: int) -> int:
    return 0 if b == 0 else abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


EVALUATE: dict[str, Callable[..., int]] = {
    "min": min,
    "max": max,
    "div": truncating,
    "mod": lambda a, b: b and a - b * truncating(a, b),
    "le": lambda a, b: int(a <= b),
    "eq": lambda a, b: int(a == b),
    "select": lambda condition, a, b: a if condition else b,
}


class Atom:
    """A factor of a polynomial, with a value in `[lo, hi]`.

    A `wild` atom comes from the user's data, so sums and products of it may really overflow.
    So may terms of a large `scale`, which is the magnitude with every dynamic size at 2**16.
    `key` orders atoms after everything that they depend on, the same way in every process.
    """

    __slots__ = ("__weakref__", "hi", "key", "lo", "samples", "scale", "syms", "wild")
    lo: int
    hi: int
    scale: int
    wild: bool
    key: tuple[Any, ...]
    syms: frozenset[Sym]
    samples: Any  # the memo of `samples`

    @property
    def expr(self) -> Expr:
        return _intern((((self,), 1),), 0)


class Sym(Atom):
    """A run-time integer that a parameter or a statement defines.

    It is at most each of `upper`.
    """

    __slots__ = ("name", "upper")

    def __init__(
        self,
        name: str,
        lo: int = INT_MIN,
        hi: int = INT_MAX,
        *,
        wild: bool = False,
        upper: Iterable[Expr] = (),
    ) -> None:
        self.name, self.lo, self.wild = name, lo, wild
        self.upper = tuple(bound for bound in upper if not bound.wraps)
        self.hi = max(lo, min([hi, *(bound.hi for bound in self.upper)]))
        self.scale = max(1, min((bound.scale for bound in self.upper), default=_USUAL_SIZE))
        self.key = (next(_serial), 0)
        self.syms, self.samples = frozenset([self]), None

    def __repr__(self) -> str:
        return self.name


class Call(Atom):
    """One of the functions in `scalar`, applied to expressions."""

    __slots__ = ("args", "op")
    op: str
    args: tuple[Expr, ...]

    def __repr__(self) -> str:
        return f"{self.op}({', '.join(map(repr, self.args))})"


Monomial: TypeAlias = tuple[Atom, ...]
Terms: TypeAlias = tuple[tuple[Monomial, int], ...]


class Expr:
    """`const + sum(coefficient * product(atoms))`, evaluated modulo 2**64.

    `[lo, hi]` bounds the exact value. Where that may not be the 64-bit value, `wraps` is set.
    """

    __slots__ = ("__weakref__", "const", "hi", "lo", "proved", "syms", "terms", "wild", "wraps")
    terms: Terms
    const: int
    lo: int
    hi: int
    wild: bool
    wraps: bool
    syms: frozenset[Sym]
    proved: bool | None  # the prover's memo

    @property
    def value(self) -> int | None:
        """The value of a constant."""
        return None if self.terms else wrap(self.const)

    @property
    def atom(self) -> Atom | None:
        """The atom, if the expression is nothing more."""
        if len(self.terms) == 1 and not self.const:
            monomial, coefficient = self.terms[0]
            if coefficient == 1 and len(monomial) == 1:
                return monomial[0]
        return None

    @property
    def interval(self) -> tuple[int, int]:
        """Bounds of the 64-bit value."""
        return (INT_MIN, INT_MAX) if self.wraps else (self.lo, self.hi)

    @property
    def scale(self) -> int:
        terms = (abs(c) * math.prod(atom.scale for atom in m) for m, c in self.terms)
        return sum(terms, abs(self.const))

    @property
    def key(self) -> tuple[Any, ...]:
        return (self.const, *((c, *(atom.key for atom in m)) for m, c in self.terms))

    def split(self, atom: Atom) -> tuple[Expr, Expr]:
        """`(a, b)` such that this is `a * atom + b`."""
        if not atom.syms <= self.syms:
            return ZERO, self
        factor: dict[Monomial, int] = {}
        rest = []
        for monomial, coefficient in self.terms:
            if atom in monomial:
                at = monomial.index(atom)
                factor[monomial[:at] + monomial[at + 1 :]] = coefficient
            else:
                rest.append((monomial, coefficient))
        return polynomial(factor), _intern(tuple(rest), self.const)

    def __add__(self, other: Int) -> Expr:
        return self._plus(other, 1)

    def _plus(self, other: Int, sign: int) -> Expr:
        if isinstance(other, int) or not other.terms:
            step = other if isinstance(other, int) else other.const
            return _intern(self.terms, self.const + sign * step) if step else self
        if not self.terms:
            terms = other.terms if sign == 1 else tuple((m, -c) for m, c in other.terms)
            return _intern(terms, self.const + sign * other.const)
        sums = dict(self.terms)
        for monomial, coefficient in other.terms:
            sums[monomial] = sums.get(monomial, 0) + sign * coefficient
        sums[()] = self.const + sign * other.const
        return polynomial(sums)

    def __mul__(self, other: Int) -> Expr:
        if isinstance(other, int):
            if other == 1:
                return self
            terms = tuple((m, c * other) for m, c in self.terms) if other else ()
            return _intern(terms, self.const * other)
        if not other.terms:
            return self * other.const
        if not self.terms:
            return other * self.const
        product: dict[Monomial, int] = {}
        for left, a in (*self.terms, ((), self.const)):
            for right, b in (*other.terms, ((), other.const)):
                monomial = tuple(sorted(left + right, key=lambda atom: atom.key))
                product[monomial] = product.get(monomial, 0) + a * b
        return polynomial(product)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Expr:
        return self * -1

    def __sub__(self, other: Int) -> Expr:
        return self._plus(other, -1)

    def __rsub__(self, other: int) -> Expr:
        return -self + other

    def __bool__(self) -> bool:
        raise TypeError("an expression has no truth value while compiling")

    def __repr__(self) -> str:
        parts = ["*".join([*map(repr, m), *([str(c)] if c != 1 else [])]) for m, c in self.terms]
        return " + ".join(parts + [str(self.const)] * (self.const != 0 or not parts))


Int: TypeAlias = Expr | int

_exprs, _calls = Table[Expr](), Table[Call]()


def _intern(terms: Terms, const: int) -> Expr:
    if (found := _exprs.get((terms, const))) is not None:
        return found
    new = Expr()
    lo = hi = const
    wild = not -(2**62) <= const <= 2**62
    syms: frozenset[Sym] = frozenset()
    for monomial, coefficient in terms:
        low = high = coefficient
        scale = abs(coefficient)
        for atom in monomial:
            if low >= 0 and atom.lo >= 0:
                low, high = low * atom.lo, high * atom.hi
            else:
                corners = (low * atom.lo, low * atom.hi, high * atom.lo, high * atom.hi)
                low, high = min(corners), max(corners)
            scale *= atom.scale
            wild = wild or atom.wild
            syms = syms | atom.syms if syms else atom.syms
        lo, hi, wild = lo + low, hi + high, wild or scale > _TAME_SCALE
    new.terms, new.const, new.lo, new.hi, new.syms, new.wild = terms, const, lo, hi, syms, wild
    new.wraps = wild and (lo < INT_MIN or hi > INT_MAX)
    new.proved = None
    return _exprs.setdefault((terms, const), new)


def polynomial(terms: dict[Monomial, int]) -> Expr:
    """The expression with these coefficients; the empty monomial is the constant."""
    kept = [term for term in terms.items() if term[0] and term[1]]
    if len(kept) > 1:
        kept.sort(key=lambda term: [atom.key for atom in term[0]])
    return _intern(tuple(kept), terms.get((), 0))


def call(op: str, args: tuple[Expr, ...], lo: int, hi: int) -> Expr:
    """The atom `op(*args)`, unsimplified."""
    if (found := _calls.get((op, args))) is None:
        new = Call()
        new.op, new.args, new.lo, new.hi = op, args, lo, hi
        new.wild, new.samples = any(arg.wild for arg in args), None
        deciding, divisor = deciding_arguments(op, args)
        new.scale = max(1, min(max(arg.scale for arg in deciding) // divisor, max(-lo, hi)))
        new.syms = frozenset().union(*(arg.syms for arg in args))
        keys = (atom.key[:2] for arg in args for monomial, _ in arg.terms for atom in monomial)
        newest, height = max(keys, default=(-1, 0))
        new.key = (newest, height + 1, op, *(arg.key for arg in args))
        found = _calls.setdefault((op, args), new)
    return found.expr


def deciding_arguments(op: str, args: tuple[Expr, ...]) -> tuple[tuple[Expr, ...], int]:
    """A call's magnitude is at most the largest of these arguments', divided by the number."""
    a, b = args[-2:]
    if op == "div":
        return (a,), abs(b.value or 1)
    if op == "mod" or (op == "min" and b.lo >= 0) or (op == "max" and b.hi <= 0):
        return (a,), 1
    return (a, b), 1


def expr(value: Int) -> Expr:
    """`value` as an expression. A constant is reduced to 64 bits."""
    if not isinstance(value, Expr):
        return _intern((), wrap(int(value)))
    return expr(value.const) if value.wraps and not value.terms else value


def exprs(values: Iterable[Int]) -> tuple[Expr, ...]:
    return tuple(map(expr, values))


ZERO, ONE = expr(0), expr(1)

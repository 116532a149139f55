"""The functions of integer expressions. Each folds whatever the prover can decide."""

import functools
import math
import operator
from collections.abc import Callable, Iterable, Mapping

from pypto.ir.expr import (
    EVALUATE,
    INT_MAX,
    INT_MIN,
    MAX_EXTENT,
    ONE,
    ZERO,
    Atom,
    Call,
    Expr,
    Int,
    Monomial,
    Sym,
    call,
    expr,
    polynomial,
    truncating,
    wrap,
)
from pypto.ir.prover import at_most


def _ordered(a: Expr, b: Expr) -> tuple[Expr, Expr]:
    """Operands of a commutative function in one order, with a constant last."""
    return (a, b) if (not a.terms, a.key) <= (not b.terms, b.key) else (b, a)


def minimum(a: Int, b: Int) -> Expr:
    a, b = _ordered(expr(a), expr(b))
    if at_most(a, b):
        return a
    if at_most(b, a):
        return b
    return call("min", (a, b), *map(min, a.interval, b.interval))


def maximum(a: Int, b: Int) -> Expr:
    a, b = _ordered(expr(a), expr(b))
    if at_most(b, a):
        return a
    if at_most(a, b):
        return b
    return call("max", (a, b), *map(max, a.interval, b.interval))


def clamp(value: Int, low: Int, high: Int) -> Expr:
    """`value` limited to `[low, high]`; `low` wins if they cross."""
    return maximum(minimum(value, high), low)


def if_positive(e: Expr) -> Expr:
    """A simpler expression that equals `e` wherever either of them is positive."""
    if isinstance(atom := e.atom, Call) and atom.op in ("min", "max"):
        if atom.op == "min":
            return minimum(*map(if_positive, atom.args))
        if atom.args[1] is ZERO:
            return if_positive(atom.args[0])
    return e


def tame(offset: Int) -> Expr:
    """The same position in any buffer, or one as far outside it, that is safe to compute with."""
    e = expr(offset)
    if (e.wild or abs(e.const) > 2**56) and max(-e.lo, e.hi) > 2**56:
        return clamp(e, -(2**48), 2**48)
    return e


def exact_quotient(a: Expr, b: Expr) -> Expr | None:
    """`q` with `a == q * b` as polynomials, where `b` is a single term."""
    if a.wraps or b.wraps or len(b.terms) + bool(b.const) != 1:
        return None
    divisor, scale = b.terms[0] if b.terms else ((), b.const)
    terms: dict[Monomial, int] = {}
    for monomial, coefficient in (*a.terms, *([((), a.const)] if a.const else [])):
        left = list(monomial)
        for atom in divisor:
            if atom not in left:
                return None
            left.remove(atom)
        if coefficient % scale:
            return None
        terms[tuple(left)] = coefficient // scale
    return polynomial(terms)


def exact_divide(a: Expr, n: int) -> Expr | None:
    """`a / n` if `a` is provably a multiple of the positive `n`, as `min(4 * i, 6)` is of 2."""
    if n == 1:
        return a
    if a.wraps or a.const % n:
        return None
    quotient = expr(a.const // n)
    for monomial, coefficient in a.terms:
        if coefficient % n == 0:
            quotient += polynomial({monomial: coefficient // n})
            continue
        atom, *others = monomial
        if others or not isinstance(atom, Call) or atom.op not in ("min", "max"):
            return None
        left, right = (exact_divide(arg, n) for arg in atom.args)
        if left is None or right is None:
            return None
        quotient += _BUILD[atom.op](left, right) * coefficient
    return quotient


def divide(a: Int, b: Int) -> Expr:
    """Rounds toward zero. Dividing by zero gives zero."""
    a, b = expr(a), expr(b)
    if a.value is not None and b.value is not None:
        return expr(truncating(a.value, b.value))
    if b is ZERO or b is ONE:
        return a * b
    if (exact := exact_quotient(a, b)) is not None:
        return exact * not_equal(b, 0)
    lo, hi = a.interval
    if (d := b.value or 0) > 0:
        if (exact := exact_quotient(a - a.const, b)) is not None and lo >= 0:
            return exact + a.const // d
        lo, hi = truncating(lo, d), truncating(hi, d)
        return expr(lo) if lo == hi else call("div", (a, b), lo, hi)
    if b.interval[0] >= 0:
        return call("div", (a, b), min(lo, 0), max(hi, 0))
    size = max(-lo, hi)
    return call("div", (a, b), max(-size, INT_MIN), min(size, INT_MAX))


def remainder(a: Int, b: Int) -> Expr:
    """Has the sign of `a`. The remainder by zero is zero."""
    a, b = expr(a), expr(b)
    if a.value is not None and b.value:
        return expr(a.value - b.value * truncating(a.value, b.value))
    if b is ZERO or exact_quotient(a, b) is not None:
        return ZERO
    lo, hi = a.interval
    size = max(-b.interval[0], b.interval[1], 1) - 1
    return call("mod", (a, b), max(min(lo, 0), -size), min(max(hi, 0), size))


def ceil_divide(a: Int, b: Int) -> Expr:
    """For positive `b`, and exact for `a >= 0`; otherwise the result is at most 0."""
    return divide(expr(a) + b - 1, b)


def _compare(op: str, a: Expr, b: Expr) -> Expr:
    gap = b - a
    if a.wraps or b.wraps or gap.wraps:
        return call(op, (a, b), 0, 1)
    if op == "eq" and gap.terms[0][1] < 0:
        gap = -gap
    return call(op, (ZERO, gap), 0, 1)


def less_equal(a: Int, b: Int) -> Expr:
    a, b = expr(a), expr(b)
    if at_most(a, b):
        return ONE
    return ZERO if _below(b, a) else _compare("le", a, b)


def _below(a: Expr, b: Expr) -> bool:
    if a.interval[1] < b.interval[0]:
        return True
    return not (a.wraps or (a + 1).wraps) and at_most(a + 1, b)


def less(a: Int, b: Int) -> Expr:
    return logical_not(less_equal(b, a))


def equal(a: Int, b: Int) -> Expr:
    a, b = expr(a), expr(b)
    if (gap := (b - a).value) is not None:
        return expr(gap == 0)
    if _below(a, b) or _below(b, a):
        return ZERO
    return ONE if at_most(a, b) and at_most(b, a) else _compare("eq", a, b)


def not_equal(a: Int, b: Int) -> Expr:
    return 1 - equal(a, b)


def truth(e: Int) -> Expr:
    """1 if `e` is not zero, else 0."""
    e = expr(e)
    return e if e.lo >= 0 and e.hi <= 1 else not_equal(e, 0)


def logical_not(e: Int) -> Expr:
    return 1 - truth(e)


def logical_and(*conditions: Int) -> Expr:
    return functools.reduce(minimum, map(truth, conditions), ONE)


def logical_or(*conditions: Int) -> Expr:
    return functools.reduce(maximum, map(truth, conditions), ZERO)


def select(condition: Int, a: Int, b: Int) -> Expr:
    condition, a, b = truth(condition), expr(a), expr(b)
    if condition.value is not None or a is b:
        return a if condition.value else b
    (a_lo, a_hi), (b_lo, b_hi) = a.interval, b.interval
    return call("select", (condition, a, b), min(a_lo, b_lo), max(a_hi, b_hi))


def product(factors: Iterable[Int]) -> Expr:
    return math.prod(map(expr, factors), start=ONE)


def trip_count(start: Int, stop: Int, step: Int) -> Expr:
    """The length of `range(start, stop, step)`, or at most 0 if that is empty."""
    start, stop, step = expr(start), expr(stop), expr(step)
    rising = less(0, step)
    return ceil_divide(select(rising, stop - start, start - stop), select(rising, step, -step))


def counter(name: str, count: Expr) -> Sym:
    """A symbol that runs over `range(count)`."""
    limits = dict.fromkeys([count - 1, if_positive(count) - 1])
    return Sym(name, 0, MAX_EXTENT, upper=limits)


def extent(name: str) -> Sym:
    """A symbol for the length of an axis."""
    return Sym(name, 0, MAX_EXTENT)


_BUILD: dict[str, Callable[..., Expr]] = {
    "min": minimum,
    "max": maximum,
    "div": divide,
    "mod": remainder,
    "le": less_equal,
    "eq": equal,
    "select": select,
}


def substitute(e: Expr, values: Mapping[Sym, Expr], memo: dict[Atom, Expr] | None = None) -> Expr:
    """`e` with symbols replaced, simplified again. `memo` may serve calls with equal `values`."""
    if values.keys().isdisjoint(e.syms):
        return e
    known = {} if memo is None else memo

    def replace(atom: Atom) -> Expr:
        if isinstance(atom, Sym):
            return values.get(atom, atom.expr)
        assert isinstance(atom, Call)
        if atom not in known:
            args = tuple(substitute(arg, values, known) for arg in atom.args)
            known[atom] = atom.expr if args == atom.args else _BUILD[atom.op](*args)
        return known[atom]

    sums: dict[Monomial, int] = {(): e.const}
    for monomial, coefficient in e.terms:
        term = functools.reduce(operator.mul, (expr(replace(atom)) for atom in monomial))
        for part, factor in (*term.terms, ((), term.const)):
            sums[part] = sums.get(part, 0) + factor * coefficient
    return polynomial(sums)


def evaluate(e: Expr, values: Mapping[Sym, int], memo: dict[Atom, int] | None = None) -> int:
    known = {} if memo is None else memo
    total = e.const
    for monomial, term in e.terms:
        for atom in monomial:
            if isinstance(atom, Call):
                if atom not in known:
                    args = (evaluate(arg, values, known) for arg in atom.args)
                    known[atom] = wrap(EVALUATE[atom.op](*args))
                term *= known[atom]
            else:
                assert isinstance(atom, Sym)
                term *= values[atom]
        total += term
    return wrap(total)

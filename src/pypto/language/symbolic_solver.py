"""Decides whether conditions on scalars can hold together.

The language fixes how weak this solver is, so it does not use the IR's prover: it knows linear
equalities and the bounds of each linear form, and everything else is opaque.
"""

import math
from collections.abc import Hashable, Iterable, Iterator, Sequence

from pypto.ir.expr import Sym
from pypto.language.enums import SatStatus
from pypto.language.symbolic_terms import (
    UNIT,
    Leaf,
    Linear,
    Term,
    add,
    constant,
    fold,
    linear,
    number,
    operands,
    spell_sum,
    variable_part,
)

_NEGATED = {"<": ">=", "<=": ">", ">": "<=", ">=": "<", "==": "!=", "!=": "=="}

# A form compared with zero, by `>=`, `==` or `!=`.
Relation = tuple[str, Linear]


def check(conditions: Iterable[Term]) -> SatStatus:
    solver = _Solver()
    parts = list(_conjuncts(conditions))
    usable = [part for part in parts if not solver.holds_product(part)]
    while True:
        relations = [solver.relation(part) for part in usable]
        if False in relations:
            return SatStatus.UNSAT
        undecided = [relation for relation in relations if not isinstance(relation, bool)]
        if not solver.eliminate([form for op, form in undecided if op == "=="]):
            break
    if _bounds_cross(undecided):
        return SatStatus.UNSAT
    fixed = all(constant(solver.form(term)) is not None for term in solver.solved.values())
    decided = not undecided and len(usable) == len(parts)
    return SatStatus.SAT if decided and fixed else SatStatus.UNKNOWN


def _conjuncts(conditions: Iterable[Term]) -> Iterator[Term]:
    pending, seen = list(conditions), set()
    while pending:
        if (term := pending.pop()) not in seen:
            seen.add(term)
            if term.op == "&&":
                pending += term.args
            else:
                yield term


class _Solver:
    def __init__(self) -> None:
        self.unique: dict[Hashable, Term] = {}
        self.solved: dict[Term, Term] = {}  # what stands for each eliminated symbol
        self.forms: dict[Term, Linear] = {}

    def children(self, term: Term) -> Sequence[Term]:
        if isinstance(term, Leaf) and self.unique.get(term.expr) in self.solved:
            return [self.solved[self.unique[term.expr]]]
        return operands(term)

    def form(self, term: Term) -> Linear:
        """`term` as a sum of opaque terms and of the symbols that are left."""
        return fold(term, self.children, self.combine, self.forms)

    def combine(self, term: Term, args: list[Linear]) -> Linear:
        if isinstance(term, Leaf) and not args:
            if term.value is not None:
                return number(term.value)
            return {self.unique.setdefault(term.expr, term): 1}
        if term.op in _NEGATED:
            args = [add(args[0], args[1], -1), {}]
        if term.op in ("&&", "||"):
            decisive = term.op == "||"
            if any(constant(arg) is not None and bool(arg) == decisive for arg in args):
                return number(decisive)
        if (result := linear(term.op, args)) is not None:
            return result
        keys = [frozenset(arg.items()) for arg in args]
        key = (term.op, frozenset(keys) if term.op in ("min", "max") else tuple(keys))
        return {self.unique.setdefault(key, Term(term.op, *map(spell_sum, args))): 1}

    def holds_product(self, condition: Term) -> bool:
        def combine(term: Term, parts: list[bool]) -> bool:
            variable = (constant(self.form(arg)) is None for arg in term.args)
            return any(parts) or (term.op == "*" and all(variable))

        return fold(condition, operands, combine)

    def relation(self, condition: Term) -> Relation | bool:
        """The condition with coprime coefficients, or its truth if that is plain."""
        negated = False
        while condition.op == "!":
            negated, condition = not negated, condition.args[0]
        if (op := condition.op) in _NEGATED:
            form = add(self.form(condition.args[0]), self.form(condition.args[1]), -1)
        else:
            op, form = "!=", self.form(condition)
        op = _NEGATED[op] if negated else op
        offset, form = form.get(UNIT, 0), variable_part(form)
        if op in ("<", "<="):
            offset, form = -offset, {term: -c for term, c in form.items()}
        if op not in ("==", "!="):
            op, offset = ">=", offset - (op in ("<", ">"))
        if not form:
            return offset >= 0 if op == ">=" else (offset == 0) == (op == "==")
        divisor = math.gcd(*form.values())
        if op != ">=" and offset % divisor:
            return op == "!="
        return op, {term: c // divisor for term, c in form.items()} | number(offset // divisor)

    def eliminate(self, equalities: list[Linear]) -> bool:
        """Replaces one symbol, if an equality allows it."""
        for form in equalities:
            hidden = _symbols_within([term for term in form if term.args])
            for symbol, c in variable_part(form).items():
                if abs(c) == 1 and not symbol.args and symbol not in hidden:
                    return self.replace(symbol, add({symbol: 1}, form, -c))
        for form in equalities:
            if not any(term.args for term in form):
                # A step of Euclid's algorithm, which in the end leaves a coefficient of 1.
                symbol, least = min(variable_part(form).items(), key=lambda item: abs(item[1]))
                quotients = {term: c // least for term, c in form.items() if term is not symbol}
                return self.replace(symbol, add({Leaf(Sym("t").expr, "t"): 1}, quotients, -1))
        return False

    def replace(self, symbol: Term, form: Linear) -> bool:
        self.solved[symbol] = spell_sum(form)
        self.forms.clear()
        return True


def _symbols_within(terms: list[Term]) -> set[Term]:
    seen: dict[Term, None] = {}
    for term in terms:
        fold(term, operands, lambda *_: None, seen)
    return set(seen)


def _bounds_cross(relations: list[Relation]) -> bool:
    """Whether some form is at least `a`, and its negation at least `b`, with `a + b > 0`."""
    least: dict[frozenset[tuple[Term, int]], int] = {}
    for op, form in relations:
        for sign in {">=": (1,), "==": (1, -1), "!=": ()}[op]:
            terms = frozenset((term, c * sign) for term, c in variable_part(form).items())
            bound = -form.get(UNIT, 0) * sign
            least[terms] = max(bound, least.get(terms, bound))
    return any(
        bound + least.get(frozenset((term, -c) for term, c in terms), -bound) > 0
        for terms, bound in least.items()
    )

"""Rewrites the spelling of a scalar into a simpler one.

The rules ignore overflow. They also take a free symbol to be a size where it is divided, and a
flag where it is an operand of logic; unbound, it is 0, which is both.
"""

from collections import Counter
from collections.abc import Callable, Hashable

from pypto.ir.expr import INT_MAX, Atom
from pypto.language.symbolic_terms import (
    UNIT,
    Leaf,
    Linear,
    Term,
    add,
    chain,
    constant,
    fold,
    linear,
    number,
    operands,
    spell_sum,
    variable_part,
)

_DUAL = {"min": "max", "max": "min", "&&": "||", "||": "&&"}
_OPPOSITE = {"<": "<=", "<=": "<", "==": "!=", "!=": "=="}
_COMMUTATIVE = {"==", "!=", *_DUAL}
_PASSES = 4  # terms that a pass drops can still have decided how it spells the others


def simplify(term: Term, is_free: Callable[[Atom], bool]) -> Term:
    text = None
    for _ in range(_PASSES):
        rules = _Rules(is_free)
        term = rules.term(rules.factored(fold(term, operands, rules.apply)))
        if text == (text := str(term)):
            break
    return term


class _Rules:
    """Builds simplified terms. Equal ones are one object, spelt the way that came first."""

    def __init__(self, is_free: Callable[[Atom], bool]) -> None:
        self.is_free = is_free
        self.unique: dict[Hashable, Term] = {}
        self.sums: dict[Term, Linear] = {}
        self.factors: dict[Term, list[Term]] = {}
        self.negations: dict[Term, Term] = {}

    def apply(self, node: Term, args: list[Linear]) -> Linear:
        if isinstance(node, Leaf) and not args:
            if node.value is not None:
                return number(node.value)
            return {self.unique.setdefault(node.expr, node): 1}
        if node.op not in ("+", "-"):
            args = [self.factored(arg) for arg in args]
        if (result := linear(node.op, args)) is not None:
            return result
        match node.op:
            case "*":
                return self.multiply(*args)
            case "/":
                return self.divide(*args)
            case "%":
                return self.remainder(*args)
            case "min" | "max":
                return self.extreme(node.op, *args)
            case "<" | "<=" | "==" | "!=":
                return self.compare(node.op, add(args[0], args[1], -1))
            case ">" | ">=":
                return self.compare(node.op.replace(">", "<"), add(args[1], args[0], -1))
            case "&&" | "||":
                return self.connect(node.op, *args)
            case "!":
                return self.truth(self.negation(self.term(args[0])))
        return args[1] if args[1] == args[2] else {self.node("select", *map(self.term, args)): 1}

    # Sums and the terms that spell them

    def term(self, form: Linear) -> Term:
        if (only := _single(form)) is not None:
            return only
        if (key := frozenset(form.items())) not in self.unique:
            self.unique[key] = spell_sum(form)
            self.sums[self.unique[key]] = form
        return self.unique[key]

    def form(self, term: Term) -> Linear:
        return self.sums.get(term, {term: 1})

    def node(self, op: str, *args: Term) -> Term:
        key = (op, frozenset(args) if op in _COMMUTATIVE else args)
        return self.unique.setdefault(key, Term(op, *args))

    def operands(self, form: Linear, op: str) -> list[Linear]:
        """The operands of `form` if it is just one `op`, and otherwise none."""
        only = _single(form)
        return [self.form(arg) for arg in only.args] if only and only.op == op else []

    def bounded(self, form: Linear, op: str) -> tuple[Linear, int] | None:
        """`(x, c)` if `form` is `op(x, c)` with a constant `c`."""
        args = self.operands(form, op)
        return (args[0], c) if args and (c := constant(args[1])) is not None else None

    # Arithmetic

    def multiply(self, a: Linear, b: Linear) -> Linear:
        if (result := linear("*", [a, b])) is not None:
            return result
        scale, factors = 1, []
        for form in (a, b):
            term, coefficient = next(iter(form.items())) if len(form) == 1 else (self.term(form), 1)
            scale *= coefficient
            factors += self.factors.get(term, [term])
        for low in (factor for factor in factors if factor.op == "min"):
            if (high := self.unique.get(("max", frozenset(low.args)))) in factors:
                factors.remove(low)
                factors.remove(high)
                both = self.multiply(*map(self.form, low.args))
                return add({}, self.multiply(both, self.product(factors)), scale)
        return add({}, self.product(factors), scale)

    def product(self, factors: list[Term]) -> Linear:
        if len(factors) < 2:
            return self.form(factors[0]) if factors else number(1)
        product = self.unique.setdefault(("*", *sorted(map(id, factors))), chain("*", factors))
        self.factors.setdefault(product, factors)
        return {product: 1}

    def factored(self, form: Linear) -> Linear:
        """Takes out the factors that several products of a sum share."""
        while True:
            counts = Counter(f for term in form for f in dict.fromkeys(self.factors.get(term, ())))
            if (shared := next((f for f, count in counts.items() if count > 1), None)) is None:
                return form
            others: Linear = {}
            cofactor: Linear = {}
            for term, coefficient in form.items():
                if shared in (factors := list(self.factors.get(term, ()))):
                    factors.remove(shared)
                    cofactor = add(cofactor, self.product(factors), coefficient)
                else:
                    others[term] = coefficient
            form = add(self.multiply(self.factored(cofactor), self.form(shared)), others)

    def divide(self, a: Linear, b: Linear) -> Linear:
        if divisor := constant(b):
            if all(c % divisor == 0 for c in a.values()):
                return {term: c // divisor for term, c in a.items()}
            if (inner := self.bounded(a, "/")) and 0 < abs(inner[1] * divisor) <= INT_MAX:
                return self.divide(inner[0], number(inner[1] * divisor))
        return {self.node("/", self.term(a), self.term(b)): 1}

    def remainder(self, a: Linear, b: Linear) -> Linear:
        if divisor := constant(b):
            rest = {term: c for term, c in a.items() if c % divisor}
            # Dropping multiples of the divisor must not change the sign of the dividend.
            if not rest or all(c > 0 and self.within(term, INT_MAX) for term, c in a.items()):
                a = rest
        return linear("%", [a, b]) or ({self.node("%", self.term(a), self.term(b)): 1} if a else {})

    def within(self, term: Term, limit: int) -> bool:
        """Whether `term` is a leaf that lies in `[0, limit]`."""
        if not isinstance(term, Leaf):
            return False
        e = term.expr
        return 0 <= e.lo <= e.hi <= limit or (e.atom is not None and self.is_free(e.atom))

    def extreme(self, op: str, a: Linear, b: Linear) -> Linear:
        if (gap := constant(add(a, b, -1))) is not None:
            return a if (gap <= 0) == (op == "min") else b
        if common := {term: c for term, c in a.items() if b.get(term) == c}:
            return add(common, self.extreme(op, add(a, common, -1), add(b, common, -1)))
        if constant(a) is not None:
            a, b = b, a
        if (kept := self.absorbed(op, a, b)) is not None:
            return kept
        if (limit := constant(b)) is not None:
            if inner := self.bounded(a, op):
                return self.extreme(op, inner[0], self.extreme(op, number(inner[1]), b))
            if op == "min" and (unclamped := self.without_inner_clamp(a, limit)) is not None:
                return self.extreme("min", self.extreme("max", unclamped, {}), b)
        return {self.node(op, self.term(a), self.term(b)): 1}

    def absorbed(self, op: str, a: Linear, b: Linear) -> Linear | None:
        """The laws of a lattice: `op(x, dual(x, y))` is `x`, and `op(x, op(x, y))` the latter."""
        for x, other in ((a, b), (b, a)):
            if x in self.operands(other, _DUAL[op]):
                return x
            if x in self.operands(other, op):
                return other
        return None

    def without_inner_clamp(self, form: Linear, limit: int) -> Linear | None:
        """`e - c`, if `form` is `max(clamp(e, a) - c, 0)` and that clamp is lost below `limit`."""
        if not (outer := self.bounded(form, "max")) or outer[1] != 0:
            return None
        shift = -outer[0].get(UNIT, 0)
        upper = self.bounded(variable_part(outer[0]), "min")
        if upper and shift >= 0 and upper[1] >= limit + shift:
            lower = self.bounded(upper[0], "max")
            if lower and lower[1] == 0:
                return add(lower[0], number(shift), -1)
        return None

    # Logic

    def compare(self, op: str, gap: Linear) -> Linear:
        """`gap op 0`, with each term on the side where it is added."""
        gap = self.factored(gap)
        if (result := linear(op, [gap, {}])) is not None:
            return result
        left = {term: c for term, c in variable_part(gap).items() if c > 0}
        right = {term: -c for term, c in variable_part(gap).items() if c < 0}
        offset = gap.get(UNIT, 0)
        if not left or (right and offset > 0):
            left |= number(offset)
        else:
            right |= number(-offset)
        a, b = self.term(left), self.term(right)
        opposite = self.node(_OPPOSITE[op], *((b, a) if "<" in op else (a, b)))
        return {self.paired(self.node(op, a, b), opposite): 1}

    def paired(self, condition: Term, opposite: Term) -> Term:
        self.negations[condition], self.negations[opposite] = opposite, condition
        return condition

    def negation(self, term: Term) -> Term:
        """A term that is zero just where `term` is not."""
        return self.negations.get(term) or self.node("!", term) if term.op != "!" else term.args[0]

    def truth(self, term: Term) -> Linear:
        if term.op == "!" or term in self.negations or self.within(term, 1):
            return {term: 1}
        return self.compare("!=", self.form(term))

    def connect(self, op: str, a: Linear, b: Linear) -> Linear:
        decided = number(op == "||")
        for x, other in ((a, b), (b, a)):
            if (value := constant(x)) is not None:
                return decided if bool(value) == (op == "||") else self.truth(self.term(other))
        if (kept := a if a == b else self.absorbed(op, a, b)) is not None:
            return self.truth(self.term(kept))
        p, q = self.term(a), self.term(b)
        if self.negation(p) is q:
            return decided
        opposite = self.node(_DUAL[op], self.negation(p), self.negation(q))
        return {self.paired(self.node(op, p, q), opposite): 1}


def _single(form: Linear) -> Term | None:
    """The one variable term of a sum that is nothing more."""
    if len(form) != 1 or UNIT in form:
        return None
    [(term, coefficient)] = form.items()
    return term if coefficient == 1 else None

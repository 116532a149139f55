"""Scalar expressions as the user wrote them, for printing, simplifying and solving.

The IR's polynomials forget that spelling. Programs chain thousands of operations and share
subterms, so nothing here recurses or visits a term twice.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeAlias, TypeVar
from weakref import WeakKeyDictionary

from pypto.ir import scalar
from pypto.ir.expr import Atom, Call, Expr, Sym, expr, wrap

N = TypeVar("N", bound=Hashable)
T = TypeVar("T")

MEANING: dict[str, Callable[..., Expr]] = {
    "+": Expr.__add__,
    "-": Expr.__sub__,
    "*": Expr.__mul__,
    "/": scalar.divide,
    "%": scalar.remainder,
    "<": scalar.less,
    "<=": scalar.less_equal,
    ">": lambda a, b: scalar.less(b, a),
    ">=": lambda a, b: scalar.less_equal(b, a),
    "==": scalar.equal,
    "!=": scalar.not_equal,
    "&&": scalar.logical_and,
    "||": scalar.logical_or,
    "!": scalar.logical_not,
    "neg": Expr.__neg__,
    "min": scalar.minimum,
    "max": scalar.maximum,
    "select": scalar.select,
}
_OPENINGS = {
    "!": "(!",
    "neg": "(-",
    "min": "RUNTIME_Min(",
    "max": "RUNTIME_Max(",
    "select": "RUNTIME_TernaryOP(",
}
_MAX_TEXT = 2**20  # pieces; sharing can make the whole text exponentially long

# How symbols print when they turn up in expressions that the compiler derived.
spellings: WeakKeyDictionary[Atom, str] = WeakKeyDictionary()


class Term:
    """One of the operations in `MEANING`, applied to `args`."""

    __slots__ = ("args", "depth", "op", "size")

    def __init__(self, op: str, *args: Term) -> None:
        self.op, self.args = op, args
        self.size: int = min(1 + sum(arg.size for arg in args), _MAX_TEXT)
        # How deeply the IR nests it, where sums and products are flat.
        self.depth: int = max(arg.depth for arg in args) + (op not in ("+", "-", "*", "neg"))

    @property
    def value(self) -> int | None:
        """The value of a literal or of a named constant."""
        return None

    def __str__(self) -> str:
        pieces: list[str] = []
        pending: list[Term | str] = [self]
        while pending and len(pieces) < _MAX_TEXT:
            if isinstance(item := pending.pop(), str):
                pieces.append(item)
            elif isinstance(item, Leaf):
                pending.append(item.name or item.spelt())
            else:
                separator = ", " if item.op in _OPENINGS else item.op
                operands = [part for arg in reversed(item.args) for part in (separator, arg)]
                pending += [")", *operands[1:], _OPENINGS.get(item.op, "(")]
        return "".join(pieces) + "..." * bool(pending)


class Leaf(Term):
    """An IR expression: a literal, something with a name, or one that the compiler derived."""

    __slots__ = ("expr", "name")

    def __init__(self, e: Expr, name: str | None = None) -> None:
        self.op, self.args, self.expr, self.name = "leaf", (), e, name
        self.size, self.depth = 1, 0

    @property
    def value(self) -> int | None:
        return self.expr.value

    @property
    def is_derived(self) -> bool:
        return self.name is None and self.value is None

    def spelt(self) -> Term | str:
        return _spell(self.expr) if self.is_derived else str(self.value)


class Written(Leaf):
    """A constant that the program spelt as `SymbolicScalar(k)`, unlike one that has folded."""

    __slots__ = ()


def literal(value: int) -> Leaf:
    return Leaf(expr(value))


def operands(term: Term) -> Sequence[Term]:
    """The children of a term. A derived leaf has one: itself, spelt out."""
    return (_spell(term.expr),) if isinstance(term, Leaf) and term.is_derived else term.args


def fold(
    root: N,
    children: Callable[[N], Sequence[N]],
    combine: Callable[[N, list[T]], T],
    known: dict[N, T] | None = None,
) -> T:
    """Combines each node with the results for its children, bottom up."""
    known = {} if known is None else known
    pending: list[tuple[N, Sequence[N] | None]] = [(root, None)]
    while pending:
        node, parts = pending.pop()
        if parts is not None:
            known[node] = combine(node, [known[part] for part in parts])
        elif node not in known:
            parts = children(node)
            pending += [(node, parts), *((part, None) for part in reversed(parts))]
    return known[root]


def chain(op: str, terms: Iterable[Term]) -> Term:
    return functools.reduce(functools.partial(Term, op), terms)


def _spell(root: Expr | Atom) -> Term:
    def children(node: Expr | Atom) -> Sequence[Expr | Atom]:
        if isinstance(node, Expr):
            return [atom for monomial, _ in node.terms for atom in monomial]
        return node.args if isinstance(node, Call) else ()

    def combine(node: Expr | Atom, parts: list[Term]) -> Term:
        if isinstance(node, Sym):
            return Leaf(node.expr, spellings.get(node, node.name))
        if isinstance(node, Expr):
            atoms = iter(parts)
            terms = {chain("*", [next(atoms) for _ in m]): c for m, c in node.terms}
            return spell_sum(terms | number(node.const))
        assert isinstance(node, Call)
        if node.op == "max" and parts[0].op == "min" and parts[1].value == 0:
            inner, limit = parts[0].args
            if (limit.value or 0) > 0:  # the language clamps in the other order
                return Term("min", Term("max", inner, parts[1]), limit)
        return Term({"div": "/", "mod": "%", "le": "<=", "eq": "=="}.get(node.op, node.op), *parts)

    return fold(root, children, combine)


# The coefficient of each term of a sum; none is zero. The constant is the coefficient of `UNIT`.
Linear: TypeAlias = dict[Term, int]
UNIT = literal(1)


def number(value: int) -> Linear:
    return {UNIT: value} if value else {}


def constant(form: Linear) -> int | None:
    """The value of a sum that has nothing but its constant."""
    return form.get(UNIT, 0) if len(form) == (UNIT in form) else None


def variable_part(form: Linear) -> Linear:
    return {term: c for term, c in form.items() if term is not UNIT}


def add(a: Linear, b: Linear, scale: int = 1) -> Linear:
    """`a + b * scale`."""
    total = a.copy()
    for term, coefficient in b.items():
        total[term] = wrap(total.get(term, 0) + coefficient * scale)
        if not total[term]:
            del total[term]
    return total


def linear(op: str, args: Sequence[Linear]) -> Linear | None:
    """The result of an operation, if it is a sum of its operands or they are all constants."""
    values = [constant(arg) for arg in args]
    match op, values:
        case "leaf", [_]:
            return args[0]
        case "+" | "-", _:
            return add(args[0], args[1], 1 if op == "+" else -1)
        case "neg", _:
            return add({}, args[0], -1)
        case "*", [int(scale), _]:
            return add({}, args[1], scale)
        case "*", [_, int(scale)]:
            return add({}, args[0], scale)
        case "/" | "%", [_, 0]:
            return None
        case "select", [int(condition), _, _]:
            return args[1 if condition else 2]
    known = [expr(value) for value in values if value is not None]
    return number(MEANING[op](*known).value or 0) if len(known) == len(args) else None


def spell_sum(form: Linear) -> Term:
    """The added terms, then the subtracted ones, then the constant; but `5-x`, not `-x+5`."""
    parts = sorted(form.items(), key=lambda item: (item[0] is UNIT, item[1] < 0))
    if parts and parts[0][1] < 0 < parts[-1][1]:
        parts.insert(0, parts.pop())
    total: Term | None = None
    for term, c in parts:
        size = c if total is None else abs(c)
        if term is UNIT:
            part: Term = literal(size)
        elif abs(size) == 1:
            part = term if size == 1 else Term("neg", term)
        else:
            part = Term("*", term, literal(size))
        total = part if total is None else Term("+" if c > 0 else "-", total, part)
    return total or literal(0)

"""Integers whose value may be known only at run time."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import Any, TypeAlias, TypeVar

import numpy as np

from pypto.ir.expr import INT_MIN, Atom, Expr, Sym, expr
from pypto.language import symbolic_simplify, symbolic_solver
from pypto.language.enums import SatStatus
from pypto.language.symbolic_terms import MEANING, Leaf, Term, Written, spellings
from pypto.language.unknown import Unknown

__all__ = ["SymInt", "SymbolicScalar", "symbolic_scalar"]

S = TypeVar("S", bound="SymbolicScalar")

_INTEGERS = (int, np.integer, np.bool_)

# Asked for the value of an expression that is no constant; a trace knows the path that it is on.
assume: ContextVar[Callable[[Expr], int | None]] = ContextVar("assume", default=lambda _: None)
# Gives a symbol for an expression. Nesting without end would overflow the compiler's stack.
abbreviate: ContextVar[Callable[[Expr], Expr] | None] = ContextVar("abbreviate", default=None)

_MAX_DEPTH = 32
_SMALL = 64  # terms up to this size are worth simplifying, to see whether they are constants

# The same, for printing. It has an answer only while a kernel runs as it is traced.
reveal: ContextVar[Callable[[Expr], int | None]] = ContextVar("reveal", default=lambda _: None)
# Gives the text for a run-time scalar in a format, while the message of an assertion is made.
quote: ContextVar[Callable[[SymbolicScalar, str], str] | None] = ContextVar("quote", default=None)

_free: dict[str, Sym] = {}
_named_axes: dict[str, Sym] = {}


class Quotient(float):
    """What `/` makes of a scalar that has become a Python int: as an integer it is `whole`."""

    __slots__ = ("whole",)
    whole: int


class NotConcrete(ValueError):
    """Python needs the value of a scalar while compiling."""


def free_symbol(name: str) -> Sym:
    """The one symbol of this name that no parameter or statement defines."""
    return _free.get(name) or _free.setdefault(name, Sym(name, wild=True))


def named_axis(name: str) -> Sym:
    """A free symbol that only an annotation can give a value. A plain one is 0 without that."""
    return _named_axes.get(name) or _named_axes.setdefault(name, Sym(name, wild=True))


def is_named_axis(atom: Atom) -> bool:
    return isinstance(atom, Sym) and _named_axes.get(atom.name) is atom


def is_free(atom: Atom) -> bool:
    return (isinstance(atom, Sym) and _free.get(atom.name) is atom) or is_named_axis(atom)


def to_expr(value: object) -> Expr:
    """The IR expression of a scalar, or of a Python or NumPy integer."""
    if isinstance(value, SymbolicScalar):
        return value._expr
    if isinstance(value, Quotient):
        return expr(value.whole)
    if isinstance(value, Unknown):
        value.on_use()
    if not isinstance(value, _INTEGERS):
        kind = type(value).__name__
        raise TypeError(f"expected an int or a SymbolicScalar, got the {kind} {value!r}")
    if not INT_MIN <= int(value) < 2**64:
        raise ValueError(f"{value} does not fit into 64 bits")
    return expr(int(value))


def to_scalar(value: object) -> SymbolicScalar:
    return value if isinstance(value, SymbolicScalar) else SymbolicScalar._of(to_expr(value))


def _apply(op: str, *operands: object) -> SymbolicScalar:
    scalars = [to_scalar(operand) for operand in operands]
    terms = [scalar._term for scalar in scalars]
    values = [term.value for term in terms]
    if op in ("/", "%") and values[1] == 0:
        raise ValueError(f"division by zero in {Term(op, *terms)}")
    if op == "select" and values[0] is not None:
        return scalars[1 if values[0] else 2]
    result = expr(MEANING[op](*(scalar._expr for scalar in scalars)))
    folds = None not in values or (op in ("&&", "||") and values != [None, None])
    if folds and result.value is not None:
        return SymbolicScalar._of(result)
    term = Term(op, *terms)
    if term.depth > _MAX_DEPTH and result.terms and (name := abbreviate.get()):
        return SymbolicScalar._of(name(result))
    return SymbolicScalar._spelt(result, term)


def _operator(op: str, *, reflected: bool = False) -> Callable[[S, SymInt], SymbolicScalar]:
    def method(self: S, other: SymInt) -> Any:
        # A float goes on to be refused: `==` would otherwise just be false.
        if not isinstance(other, (SymbolicScalar, *_INTEGERS, float, np.floating)):
            return NotImplemented
        return _apply(op, other, self) if reflected else _apply(op, self, other)

    return method


class SymbolicScalar:
    """A 64-bit integer expression: a constant, a free symbol, a named constant or a copy.

    Loop indices, dynamic axes, valid extents and element reads are scalars too. `/` and `//` both
    round toward zero, `%` has the sign of the dividend, and `&`, `|` and `~` are logical.
    """

    __slots__ = ("_expr", "_term")
    __array_ufunc__ = None  # makes a NumPy integer on the left defer to our operators

    _expr: Expr  # the value
    _term: Term  # the spelling

    def __init__(self, arg0: SymInt | str = 0, arg1: SymInt | None = None) -> None:
        if isinstance(arg0, str):
            self._expr = free_symbol(arg0).expr if arg1 is None else to_expr(arg1)
            self._term = Leaf(self._expr, arg0)
        elif arg1 is None and type(arg0) is int:
            self._expr = to_expr(arg0)
            self._term = Written(self._expr)
        elif arg1 is None:
            source = to_scalar(arg0)
            self._expr, self._term = source._expr, source._term
        else:
            raise TypeError(f"a scalar with the value {arg1!r} needs a name, got {arg0!r}")

    @classmethod
    def _of(cls, e: Expr, text: str | None = None) -> SymbolicScalar:
        """Wraps an IR expression. Unless it is a constant, it prints as `text` if that is given."""
        if e.value is not None:
            e, text = expr(e), None
        elif text and isinstance(e.atom, Sym):
            spellings.setdefault(e.atom, text)
        return cls._spelt(e, Leaf(e, text))

    @classmethod
    def _spelt(cls, e: Expr, term: Term) -> SymbolicScalar:
        scalar = object.__new__(cls)
        scalar._expr, scalar._term = e, term
        return scalar

    def _become(self, e: Expr) -> None:
        """Changes this object, for whoever holds it."""
        self._expr, self._term = e, Leaf(e)

    __add__, __radd__ = _operator("+"), _operator("+", reflected=True)
    __sub__, __rsub__ = _operator("-"), _operator("-", reflected=True)
    __mul__, __rmul__ = _operator("*"), _operator("*", reflected=True)
    __floordiv__, __rfloordiv__ = _operator("/"), _operator("/", reflected=True)
    __mod__, __rmod__ = _operator("%"), _operator("%", reflected=True)
    __and__, __rand__ = _operator("&&"), _operator("&&", reflected=True)
    __or__, __ror__ = _operator("||"), _operator("||", reflected=True)
    __lt__, __le__ = _operator("<"), _operator("<=")
    __gt__, __ge__ = _operator(">"), _operator(">=")
    __eq__, __ne__ = _operator("=="), _operator("!=")  # type: ignore[assignment]

    def __truediv__(self, other: SymInt) -> SymbolicScalar:
        return _marked(self.__floordiv__(other), self, other)

    def __rtruediv__(self, other: SymInt) -> SymbolicScalar:
        return _marked(self.__rfloordiv__(other), other, self)

    def __pos__(self) -> SymbolicScalar:
        return self

    def __neg__(self) -> SymbolicScalar:
        return _apply("neg", self)

    def __invert__(self) -> SymbolicScalar:
        return _apply("!", self)

    def min(self, other: SymInt) -> SymbolicScalar:
        """The smaller of the two scalars."""
        return _apply("min", self, other)

    def max(self, other: SymInt) -> SymbolicScalar:
        """The larger of the two scalars."""
        return _apply("max", self, other)

    @staticmethod
    def tenary(cond: SymInt, true_value: SymInt, false_value: SymInt) -> SymbolicScalar:
        """`true_value` where `cond` is not zero, and `false_value` otherwise."""
        return _apply("select", cond, true_value, false_value)

    def is_concrete(self) -> bool:
        """Whether the value is known while compiling."""
        return not self._expr.terms

    def is_immediate(self) -> bool:
        """Whether this is a literal."""
        return self._term.value is not None and not self.is_symbol()

    def is_symbol(self) -> bool:
        """Whether this is a bare name."""
        if not isinstance(term := self._term, Leaf):
            return False
        if isinstance(atom := term.expr.atom, Sym):  # not a dynamic axis, nor an element
            return is_free(atom) or str(term).isidentifier()
        return bool(term.name)

    def is_expression(self) -> bool:
        """Whether this is neither a literal nor a bare name."""
        return not (self.is_immediate() or self.is_symbol())

    def concrete(self) -> int:
        """The value, which must be known while compiling."""
        value = assume.get()(self._expr) if self._expr.terms else self._expr.value
        if value is None:
            raise NotConcrete(f"{self} is not concrete: its value is known only at run time")
        return value

    __int__ = __index__ = concrete

    def _literal(self) -> int | None:
        """The value, if it simplifies to a constant without knowing the ranges of its symbols.

        Only this may pick a branch while compiling: programs count on `n == -1` being an error
        for a dynamic axis, and on both sides of `i == 0` being traced in a loop of one trip.
        """
        term = self._term
        if isinstance(term, Leaf) or not (self.is_concrete() or term.size <= _SMALL):
            return term.value
        return symbolic_simplify.simplify(term, lambda _: False).value

    def __bool__(self) -> bool:
        value = self._literal()
        if value is None and self._expr.terms:
            value = assume.get()(self._expr)
        if value is None:
            text = f"{self} is not concrete: its value is known only at run time"
            advice = "branch with `if pypto.cond(...)`, and combine conditions with &, | and ~"
            raise NotConcrete(f"{text}\nhelp: {advice}")
        return value != 0

    def as_variable(self) -> None:
        """A hint for Ascend's code generator, which has no effect."""

    def simplify(self) -> SymbolicScalar:
        """A scalar with the same value and a simpler spelling."""
        if self.is_concrete():
            return self if self.is_symbol() else self._of(self._expr)
        term = symbolic_simplify.simplify(self._term, is_free)
        return self._spelt(self._expr if term.value is None else expr(term.value), term)

    @staticmethod
    def check(conds: Iterable[SymInt]) -> SatStatus:
        """Whether the conditions can all hold, as far as linear equalities and bounds show."""
        return symbolic_solver.check([to_scalar(cond)._term for cond in conds])

    def __hash__(self) -> int:
        """A kernel's run-time value has none, or it would silently miss in every set and dict."""
        if self._expr.terms and all(map(is_free, self._expr.syms)):
            return hash(self._expr)
        return hash(self.concrete())

    def __deepcopy__(self, memo: object) -> SymbolicScalar:
        return self  # immutable, and a copy of a symbol would be another symbol

    def __repr__(self) -> str:
        if quoted := quote.get():
            return quoted(self, "")
        value = reveal.get()(self._expr)
        return str(self._term if value is None else value)

    def __format__(self, spec: str) -> str:
        if quoted := quote.get():
            return quoted(self, spec)
        value = reveal.get()(self._expr) if self._expr.terms else self._expr.value
        return format(value if spec and value is not None else str(self), spec)


class Truncated(SymbolicScalar):
    """What `a / b` gives where it may drop a fraction, which a float operand must not do."""

    __slots__ = ()


def _marked(quotient: SymbolicScalar, a: SymInt, b: SymInt) -> SymbolicScalar:
    if quotient is NotImplemented or quotient._expr * to_expr(b) is to_expr(a):
        return quotient
    return Truncated._spelt(quotient._expr, quotient._term)


symbolic_scalar = SymbolicScalar
SymInt: TypeAlias = int | SymbolicScalar

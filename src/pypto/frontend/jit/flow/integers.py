"""Integers that are Python's own on every path, but have become scalars where the paths meet.

A scalar's `//` and `%` truncate, and its `&`, `|` and `~` are logical. A program that has made no
scalar expects Python's meaning, so the launch fails where the two differ. Whether a carried integer
is Python's own is known only when its loop has ended, so the tests are inserted last.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from pypto.ir import scalar
from pypto.ir.builder import user_position
from pypto.ir.expr import Expr, Sym
from pypto.ir.tile import Position
from pypto.language.symbolic import SymbolicScalar, to_expr
from pypto.language.trace import Point, Trace


def _rounds_alike(a: Expr, b: Expr) -> Expr:
    has_one_sign = scalar.equal(scalar.less(a, 0), scalar.less(b, 0))
    return scalar.logical_or(has_one_sign, scalar.equal(scalar.remainder(a, b), 0))


def _are_flags(*operands: Expr) -> Expr:
    bounds = (test for x in operands for test in (scalar.less_equal(0, x), scalar.less_equal(x, 1)))
    return scalar.logical_and(*bounds)


class _Rule(NamedTuple):
    agrees: Callable[..., Expr]
    advice: str


_DIVISION = _Rule(_rounds_alike, "`//` and `%` truncate there: keep both operands positive")
_LOGIC = _Rule(_are_flags, "`&`, `|` and `~` are logical there: take bits with `//` and `%`")
RULES = {
    **dict.fromkeys(["floordiv", "ifloordiv", "mod", "imod"], _DIVISION),
    **dict.fromkeys(["and", "iand", "or", "ior", "invert"], _LOGIC),
}


class PythonIntegers:
    def __init__(self, now: Trace) -> None:
        self._trace = now
        self._uses: list[tuple[Point, _Rule, list[Expr], Position | None]] = []

    def note(self, operator: str, operands: Sequence[object]) -> None:
        """Notes an operator that `RULES` lists."""
        now = self._trace
        if all(isinstance(x, int | SymbolicScalar) for x in operands):
            values = [to_expr(x) for x in operands]
            if (syms := _syms(values)) and syms <= now.phi_inputs.keys():
                self._uses.append((now.here(), RULES[operator], values, user_position()))

    def finish(self) -> None:
        """Inserts the tests."""
        now, text = self._trace, "this integer depends on the path taken, and so is a scalar"
        scalars = self._scalars() if self._uses else set()
        for point, rule, values, position in self._uses:
            if scalars.isdisjoint(_syms(values)):
                with now.at(point):
                    now.require(rule.agrees(*values), f"{text}\nhelp: {rule.advice}", position)

    def _scalars(self) -> set[Sym]:
        """The symbols that the program has as scalars, and the phis that they reach."""
        inputs, users = self._trace.phi_inputs, dict[Sym, list[Sym]]()
        for phi, values in inputs.items():
            for sym in _syms(values):
                users.setdefault(sym, []).append(phi)
        pending = [sym for sym in users if sym not in inputs]
        for sym in pending:
            pending += users.pop(sym, ())
        return set(pending)


def _syms(values: Sequence[Expr]) -> set[Sym]:
    return {sym for value in values for sym in value.syms}

"""Lets a variable that is read in a loop serve as a constant, if the loop leaves it alone.

Whether it does is known only at the loop's end. So we guess that it keeps its value, and check
the guesses that the program has relied on when the trace is complete.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from pypto.error import FeError, Span
from pypto.ir import scalar
from pypto.ir.builder import Block, user_position
from pypto.ir.expr import Expr, Sym
from pypto.ir.tile import Position


@dataclass(frozen=True, slots=True)
class Guess:
    """A read gives `value`, provided that every write which can reach it writes `value`."""

    value: Expr
    writes: list[tuple[Block, Expr]]  # all that the variable ever gets; the list keeps growing
    earlier: range  # those before the read that can reach it
    loop: Block | None  # later ones reach it if they are in this block

    def reaching(self) -> list[Expr]:
        later = self.writes[self.earlier.stop :]
        carried = [value for block, value in later if self.loop and self.loop.encloses(block)]
        return [self.writes[k][1] for k in self.earlier] + carried


class Guesses(dict[Sym, Guess]):
    def __init__(self) -> None:
        self._relied: dict[Sym, Position | None] = {}

    def value(self, e: Expr) -> int | None:
        """The constant that `e` is guessed to be. Giving one commits the trace to it."""
        used: list[Sym] = []
        value = self._guessed(e, used).value
        if value is not None:
            self._relied = dict.fromkeys(used, user_position()) | self._relied
        return value

    def _guessed(self, e: Expr, used: list[Sym]) -> Expr:
        while syms := [sym for sym in e.syms if sym in self]:
            used += syms
            e = scalar.substitute(e, {sym: self[sym].value for sym in syms})
        return e

    def _is_refuted(self, sym: Sym) -> bool:
        """Whether the writes so far contradict its guess, or one that this rests on."""
        pending, seen = [sym], set()
        while pending:
            if (sym := pending.pop()) not in seen:
                seen.add(sym)
                guess = self[sym]
                if len({self._guessed(e, pending) for e in (guess.value, *guess.reaching())}) > 1:
                    return True
        return False

    def check(self, refuse: Callable[[FeError], None]) -> None:
        for sym, position in self._relied.items():
            if self._is_refuted(sym):
                text = f"{sym.name} is needed as a constant here, but changes at run time"
                error = FeError(ValueError(text))
                refuse(error.at(Span(*position)) if position else error)

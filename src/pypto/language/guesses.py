"""Lets a variable that is read in a loop serve as a constant, if the loop leaves it alone.

Whether it does is known only at the loop's end. So we guess that it keeps its value, and check
the guesses that the program has relied on when the trace is complete.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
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

    def is_unsettled(self, block: Block) -> bool:
        """Whether a loop round `block` assigns the variable, and so may yet refute this."""
        loop = self.loop
        return bool(
            loop and loop.encloses(block) and any(loop.encloses(at) for at, _ in self.writes)
        )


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

    def assume_zero(self, e: Expr, settled_in: Block | None) -> bool:
        """Whether `e` is 0, by guesses that have held so far. Yes commits the trace to them."""
        used: list[Sym] = []
        is_zero = self._guessed(e, used).value == 0 and self._hold(used, settled_in)
        return is_zero and self.value(e) == 0

    def _guessed(self, e: Expr, used: list[Sym]) -> Expr:
        while syms := [sym for sym in e.syms if sym in self]:
            used += syms
            e = scalar.substitute(e, {sym: self[sym].value for sym in syms})
        return e

    def _hold(self, syms: Iterable[Sym], settled_in: Block | None = None) -> bool:
        """Whether the writes so far bear out their guesses, and all that those rest on."""
        pending, seen = list(syms), set()
        while pending:
            if (sym := pending.pop()) not in seen:
                seen.add(sym)
                guess = self[sym]
                values = {self._guessed(e, pending) for e in (guess.value, *guess.reaching())}
                if len(values) > 1 or (settled_in and guess.is_unsettled(settled_in)):
                    return False
        return True

    def check(self, refuse: Callable[[FeError], None]) -> None:
        for sym, position in self._relied.items():
            if not self._hold([sym]):
                text = f"{sym.name} is needed as a constant here, but changes at run time"
                error = FeError(ValueError(text))
                refuse(error.at(Span(*position)) if position else error)

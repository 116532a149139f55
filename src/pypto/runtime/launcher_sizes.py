"""Spells expressions of a kernel's dynamic axes as a launcher's Python."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from pypto.ir.expr import EVALUATE, Atom, Call, Expr, Sym, wrap

NAMES = {"wrap": wrap, "divide": EVALUATE["div"], "remainder": EVALUATE["mod"]}

_TEMPLATES = {
    "min": "{0} if {0} < {1} else {1}",
    "max": "{0} if {0} > {1} else {1}",
    "div": "divide({}, {})",
    "mod": "remainder({}, {})",
    "le": "1 if {} <= {} else 0",
    "eq": "1 if {} == {} else 0",
    "select": "{1} if {0} else {2}",
}
# Python rounds down, which is toward zero for these operands.
_OF_NATURALS = {"div": "{} // {}", "mod": "{} % {}"}


class Axis(NamedTuple):
    """A dynamic axis of a tensor, which the kernel sees `factor` times as long as torch does."""

    tensor: str
    rank: int
    number: int
    factor: int


class Sizes:
    """Adds statements to `lines`, so that each shape is read once, and each value computed once."""

    def __init__(self, lines: list[str], axes: Mapping[Sym, Axis]) -> None:
        self._lines, self.axes = lines, axes
        self._variables: dict[str, str] = {}  # by the expression that each holds
        self._shapes: dict[str, list[str]] = {}

    def shape(self, tensor: str, rank: int) -> list[str]:
        """The variables that hold torch's sizes."""
        if tensor not in self._shapes:
            own = self._shapes[tensor] = [f"n{len(self._shapes)}_{k}" for k in range(rank)]
            self._lines.append(f"[{', '.join(own)}] = {tensor}.shape")
        return self._shapes[tensor]

    def static_checks(self, declared: Mapping[str, Sequence[int]]) -> list[str]:
        """For the shapes that are read anyway. A negative size stands for a dynamic axis."""
        pairs = (zip(own, declared[tensor]) for tensor, own in self._shapes.items())
        return [f"{name} == {size}" for pair in pairs for name, size in pair if size >= 0]

    def of(self, e: Expr) -> str:
        """A variable or a literal."""
        if not e.terms:
            return str(e.value)
        terms = [
            " * ".join([*map(self._factor, atoms), *[str(c)][c == 1 :]]) for atoms, c in e.terms
        ]
        text = " + ".join([*terms, str(e.const)] if e.const else terms)
        return self._variable(f"wrap({text})" if e.wraps else text)

    def strides(self, shape: Sequence[Expr]) -> list[str]:
        """Those of a contiguous tensor, as torch has them also for an empty one."""
        found, constant, factors = [], 1, list[str]()
        for size in reversed(shape):
            found.append(" * ".join([*factors, str(constant)] if constant > 1 else factors) or "1")
            if size.terms:
                factors.append(f"({self.of(size)} or 1)")
            constant *= size.value or 1
        return found[::-1]

    def _factor(self, atom: Atom) -> str:
        if isinstance(atom, Sym):
            tensor, rank, number, factor = self.axes[atom]
            length = self.shape(tensor, rank)[number]
            return length if factor == 1 else self._variable(f"{factor} * {length}")
        assert isinstance(atom, Call)
        is_natural = atom.args[0].interval[0] >= 0 < atom.args[1].interval[0]
        template = (is_natural and _OF_NATURALS.get(atom.op)) or _TEMPLATES[atom.op]
        return self._variable(template.format(*map(self.of, atom.args)))

    def _variable(self, text: str) -> str:
        if text.isidentifier():
            return text
        if text not in self._variables:
            self._variables[text] = f"e{len(self._variables)}"
            self._lines.append(f"{self._variables[text]} = {text}")
        return self._variables[text]

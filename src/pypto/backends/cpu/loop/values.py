"""Values of the loop IR, with operators, so that vector code reads like maths.

A Python number takes the type of the other operand, and a scalar is stretched to its lanes.
Addresses are I64.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from pypto.ir.types import Type

if TYPE_CHECKING:
    from pypto.backends.cpu.loop.builder import Routine

_FOLD: dict[str, Callable[[int, int], int]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
}
_NEUTRAL = {"add": 0, "sub": 0, "mul": 1, "or": 0, "xor": 0, "shl": 0, "shr": 0, "div": 1}
_COMPARE: dict[str, Callable[[float, float], bool]] = {
    "eq": operator.eq,
    "ne": operator.ne,
    "lt": operator.lt,
    "le": operator.le,
    "unordered": lambda a, b: a != a or b != b,
}


@dataclass(eq=False, slots=True)
class Block:
    """A "guard" only skips a loop that has no trips."""

    kind: Literal["routine", "loop", "guard", "branch"]
    depth: int
    items: list[Value | Repeat | Branch] = field(default_factory=list)


@dataclass(eq=False, slots=True)
class Repeat:
    """Runs `body` until `again` is false at its end. Carries `(phi, first, next)`."""

    body: Block
    carried: list[tuple[Value, Value, Value]]
    again: Value


@dataclass(eq=False, slots=True)
class Branch:
    """Merges `(phi, then, otherwise)`."""

    condition: Value
    then: Block
    otherwise: Block
    merged: list[tuple[Value, Value, Value]]
    rare: bool = False  # whether `then` is best kept out of the way


@dataclass(eq=False, slots=True)
class Value:
    """An instruction and its result. One that has no result has no lanes."""

    routine: Routine
    op: str
    dtype: Type
    lanes: int
    args: tuple[Value, ...]
    attr: Any
    block: Block

    @property
    def constant(self) -> Any:
        """The number in every lane of a constant, else None."""
        return self.attr if self.op == "const" else None

    def like(self, other: Operand) -> Value:
        """`other` with at least these lanes and, if it is a number, this type."""
        if isinstance(other, Value):
            return other.splat(self.lanes)
        return self.routine.const(other, self.dtype, self.lanes)

    def splat(self, lanes: int) -> Value:
        if self.lanes >= lanes:
            return self
        if self.op == "const":
            return self.routine.const(self.attr, self.dtype, lanes)
        return self.routine.pure("splat", self.dtype, lanes, (self,))

    def binary(self, op: str, other: Operand) -> Value:
        b = self.like(other)
        a = self.splat(b.lanes)
        if op in _COMPARE:
            if a.op == b.op == "const":
                return self.routine.const(_COMPARE[op](a.attr, b.attr), Type.BOOL, a.lanes)
            return self.routine.pure(op, Type.BOOL, a.lanes, (a, b))
        if not a.dtype.is_float:
            if a.op == "const" and op in _FOLD and op != "sub":
                a, b = b, a
            if a.op == b.op == "const" and op in _FOLD:
                return a.like(_FOLD[op](a.attr, b.attr))
            if b.op == "const":
                if b.attr == _NEUTRAL.get(op) or (op == "and" and b.attr is True):
                    return a
                if b.attr == 0 and op in ("mul", "and"):
                    return b
        return self.routine.pure(op, a.dtype, a.lanes, (a, b))

    def __add__(self, other: Operand) -> Value:
        return self.binary("add", other)

    def __sub__(self, other: Operand) -> Value:
        return self.binary("sub", other)

    def __mul__(self, other: Operand) -> Value:
        return self.binary("mul", other)

    def __truediv__(self, other: Operand) -> Value:
        """Integers round toward zero, and trap where the hardware does."""
        return self.binary("div", other)

    def __mod__(self, other: Operand) -> Value:
        return self.binary("rem", other)

    def __and__(self, other: Operand) -> Value:
        return self.binary("and", other)

    def __or__(self, other: Operand) -> Value:
        return self.binary("or", other)

    def __xor__(self, other: Operand) -> Value:
        return self.binary("xor", other)

    def __lshift__(self, other: Operand) -> Value:
        return self.binary("shl", other)

    def __rshift__(self, other: Operand) -> Value:
        """Arithmetic for signed types."""
        return self.binary("shr", other)

    __radd__, __rmul__ = __add__, __mul__

    def __rsub__(self, other: float) -> Value:
        return self.like(other) - self

    def __rtruediv__(self, other: float) -> Value:
        return self.like(other) / self

    def __neg__(self) -> Value:
        if self.dtype.is_float:
            return self.routine.pure("neg", self.dtype, self.lanes, (self,))
        return 0 - self

    def __invert__(self) -> Value:
        return self ^ -1

    def __lt__(self, other: Operand) -> Value:
        return self.binary("lt", other)

    def __le__(self, other: Operand) -> Value:
        return self.binary("le", other)

    def __gt__(self, other: Operand) -> Value:
        return self.like(other) < self

    def __ge__(self, other: Operand) -> Value:
        return self.like(other) <= self

    def eq(self, other: Operand) -> Value:
        return self.binary("eq", other)

    def ne(self, other: Operand) -> Value:
        """True for NaN."""
        return self.binary("ne", other)

    def __bool__(self) -> bool:
        raise TypeError("a run-time value has no truth value while compiling")

    def min(self, other: Operand) -> Value:
        """One instruction, which gives `other` if either is NaN."""
        return select(self < other, self, other)

    def max(self, other: Operand) -> Value:
        """One instruction, which gives `other` if either is NaN."""
        return select(self > other, self, other)

    def to(self, dtype: Type) -> Value:
        """Converts as C does: a float must fit the integer type. True becomes 1."""
        if dtype is self.dtype:
            return self
        if self.op == "const" and not self.dtype.is_float and not dtype.is_float:
            return self.routine.const(self.attr, dtype, self.lanes)
        return self.routine.pure("convert", dtype, self.lanes, (self,))

    def bitcast(self, dtype: Type) -> Value:
        """The same bits, in as many lanes as they fill. BOOL lanes count as single bits."""
        if dtype is self.dtype:
            return self
        bits = self.lanes * (1 if self.dtype is Type.BOOL else 8 * self.dtype.size)
        return self.routine.pure("bitcast", dtype, bits // (8 * dtype.size), (self,))

    def intrinsic(self, name: str, *others: Operand) -> Value:
        """A lane-wise LLVM intrinsic on this type, such as `sqrt`."""
        lanes = max([self.lanes, *(x.lanes for x in others if isinstance(x, Value))])
        first = self.splat(lanes)
        args = (first, *map(first.like, others))
        return self.routine.pure("intrinsic", self.dtype, lanes, args, name)

    def shuffle(self, picks: Sequence[int], other: Operand = 0) -> Value:
        """The chosen lanes of this vector followed by `other`."""
        args = (self, self.like(other))
        return self.routine.pure("shuffle", self.dtype, len(picks), args, tuple(picks))

    def resize(self, lanes: int, padding: Operand = 0) -> Value:
        """The first lanes, or all of them and then padding."""
        if lanes == self.lanes:
            return self
        return self.shuffle([min(lane, self.lanes) for lane in range(lanes)], padding)

    def fold(self, combine: Callable[[Value, Value], Value], lanes: int = 1) -> Value:
        """Combines the two halves until `lanes` are left."""
        if self.lanes <= lanes:
            return self
        half = self.lanes // 2
        halves = self.shuffle(range(half)), self.shuffle(range(half, 2 * half))
        return combine(*halves).fold(combine, lanes)

    def mask_bits(self) -> Value:
        """The lanes of a BOOL vector, of which there are at most 64, as the bits of an I64."""
        return self.routine.pure("mask_bits", Type.I64, 1, (self,))

    def any(self) -> Value:
        """Whether any lane of a BOOL vector holds."""
        return self.fold(Value.__or__, 64).mask_bits().ne(0)


Operand: TypeAlias = Value | float


def select(condition: Value, a: Operand, b: Operand) -> Value:
    """Lane by lane. At least one of `a` and `b` is a value."""
    values = [x for x in (a, b) if isinstance(x, Value)]
    model = values[0].splat(max(x.lanes for x in (condition, *values)))
    a, b = model.like(a), model.like(b)
    if condition.op == "const":
        return a if condition.attr else b
    return model.routine.pure("select", model.dtype, model.lanes, (condition, a, b))


def fma(a: Value, b: Operand, c: Operand) -> Value:
    """`a * b + c`, rounded once where the target has the instruction and twice elsewhere."""
    return a.intrinsic("fmuladd", b, c)

"""The buffer IR: where data lives, what is fused, and which loops are independent.

Tiles are gone. Work is done by loop nests, each a box of indices with expressions over it that
read and write buffers. Offsets and strides are in bytes, and affine in the nest's indices.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

from pypto.ir import scalar, tile
from pypto.ir.expr import ZERO, Expr, Sym
from pypto.ir.tile import Buffer, Combine, Node, Ref
from pypto.ir.types import Type


class Axis(NamedTuple):
    """`index` runs over `range(lo, hi)`."""

    index: Sym  # type: ignore[assignment]
    lo: Expr
    hi: Expr

    @property
    def capacity(self) -> int:
        return self.index.hi - self.index.lo + 1


Axes: TypeAlias = tuple[Axis, ...]


def counting(name: str, capacity: int, count: Expr) -> Axis:
    """An axis over `range(count)` with an index of its own."""
    upper = dict.fromkeys([count - 1, scalar.if_positive(count) - 1])
    return Axis(Sym(name, 0, capacity - 1, upper=upper), ZERO, count)


def capacity(axes: Iterable[Axis]) -> int:
    return math.prod(axis.capacity for axis in axes)


def position(digits: Iterable[Axis]) -> Expr:
    """The number whose digits are these indices. All but the first have a constant range."""
    return functools.reduce(lambda e, axis: e * axis.capacity + axis.index.expr, digits, ZERO)


def weight(digits: Axes, axis: Axis) -> int:
    """How far the position moves with each step of one of its digits."""
    return capacity(digits[digits.index(axis) + 1 :])


def length(digits: Sequence[Axis]) -> Expr:
    """How many positions the digits run over."""
    return digits[0].hi * capacity(digits[1:])


class Limit(NamedTuple):
    """The condition `0 <= place < size`."""

    place: Expr
    size: Expr


class Lookup(NamedTuple):
    """Adds `place * stride` to an address, on condition that `0 <= place < size`."""

    place: Value
    size: Expr
    stride: Expr


@dataclass(eq=False, slots=True)
class Value:
    """One element, as a function of the indices."""

    dtype: Type


@dataclass(eq=False, slots=True)
class Const(Value):
    number: float


@dataclass(eq=False, slots=True)
class Index(Value):
    """An integer. With a float type it is a float that the launch passes, as in a `Splat`."""

    expr: Expr


@dataclass(eq=False, slots=True)
class Within(Value):
    limit: Limit


@dataclass(eq=False, slots=True)
class Apply(Value):
    op: str
    operands: tuple[Value, ...]


@dataclass(eq=False, slots=True)
class Access(Value):
    """An element in memory. Unless its conditions hold, it reads as zero and is not written.

    Where they hold it lies inside the buffer: whatever could not be proved has become a limit.
    """

    buffer: Buffer
    offset: Expr
    limits: tuple[Limit, ...] = ()
    lookups: tuple[Lookup, ...] = ()

    def stride(self, axis: Axis) -> Expr:
        return self.offset.split(axis.index)[0]


class Output(NamedTuple):
    """What a nest writes.

    A "store" sets the target, or combines with it. A "reduce" stores the combination of all values
    along the nest's axis `along`, and a "scan" that of the values so far.
    """

    target: Access
    value: Value
    combine: Combine | None = None
    mode: Literal["store", "reduce", "scan"] = "store"


# How many terms one F32 accumulator may take in turn. Each addition can be off by 2^-24 of the sum
# so far, which keeps the whole within 4e-6 for terms of like size.
MAX_F32_TERMS = 128


def drifts(out: Output, terms: int) -> bool:
    """Whether an accumulator that takes this many terms in turn needs the help of an F64."""
    is_sum = out.mode != "store" and out.combine == "add"
    match out.value:
        case Apply(op="convert", operands=(Value(dtype=Type.BOOL),)) if terms <= 2**24:
            return False  # A count is exact.
    return is_sum and out.value.dtype is Type.F32 and terms > MAX_F32_TERMS


@dataclass(eq=False, slots=True)
class Nest(Node):
    """Computes its outputs in turn at each point of a box.

    Points are independent, unless a target has lookups: then they take effect in row-major order.
    """

    axes: tuple[Axis, ...]
    outputs: tuple[Output, ...]
    along: int | None = None

    @property
    def updated(self) -> list[Access]:
        """The targets whose old contents are combined with the new."""
        return [out.target for out in self.outputs if out.mode == "store" and out.combine]


@dataclass(eq=False, slots=True)
class Sort(Node):
    """For each point of `axes`, sorts the contiguous keys along `length` as `tile.Sort` does."""

    axes: tuple[Axis, ...]
    keys: Access
    length: Axis
    result: Access
    count: Axis


@dataclass(eq=False, slots=True)
class Contraction(Nest):
    """A matmul: the nest that sums the "dot" of two operands, which may be any expressions.

    Its axes are those of the batch, then M, then the digits of K from `along` on, then the digits
    of N. All count from 0. The target is a row-major temporary that has nothing else in it.
    """

    k_digits: int = 1
    is_ordered: bool = True  # If so, each sum must be one chain in the order of K.
    initial: Value | None = None  # The sums start from it, or else from zero.
    # It takes the place of the target, of which it reads each element at one point of its own.
    epilogue: Nest | None = None
    rows_at_once: int = 1  # If its rows are cut into blocks, those should be a multiple of this.

    @property
    def _first_k(self) -> int:
        assert self.along is not None
        return self.along

    @property
    def batch(self) -> Axes:
        return self.axes[: self._first_k - 1]

    @property
    def m(self) -> Axis:
        return self.axes[self._first_k - 1]

    @property
    def k(self) -> Axes:
        return self.axes[self._first_k : self._first_k + self.k_digits]

    @property
    def n(self) -> Axes:
        return self.axes[self._first_k + self.k_digits :]

    @property
    def total(self) -> Access:
        return self.outputs[0].target

    @property
    def factors(self) -> tuple[Value, ...]:
        term = self.outputs[0].value
        assert isinstance(term, Apply)
        return term.operands


@dataclass(eq=False, slots=True)
class Let(tile.Binding):
    value: Value


@dataclass(eq=False, slots=True)
class Allocate(Node):
    """Gives a buffer of run-time size memory until the end of this block."""

    ref: Ref
    is_zeroed: bool = False


@dataclass(eq=False, slots=True)
class HostCall(Node):
    """Passes the leading box `valid[i]` of each `tiles[i]` to a callback, which may write it."""

    callback: int
    tiles: tuple[Ref, ...]
    valid: tuple[tuple[Expr, ...], ...]
    scalars: tuple[Expr, ...]


@dataclass(eq=False, slots=True)
class For(tile.For):
    """Each iteration has `locals` of its own. A loop is `parallel` only if nothing orders it."""

    locals: tuple[Buffer, ...] = ()


@dataclass(eq=False, slots=True)
class Program:
    """Locals start with any contents."""

    name: str
    params: tuple[Ref, ...]
    dims: tuple[Sym, ...]
    locals: tuple[Buffer, ...]
    body: list[Node]


def sources(value: Value) -> Sequence[Value]:
    """Those that it is computed from directly."""
    if isinstance(value, Access):
        return [lookup.place for lookup in value.lookups]
    return value.operands if isinstance(value, Apply) else ()


def values(roots: Iterable[Value]) -> Iterator[Value]:
    """The roots and all that they are computed from, each once."""
    stack, seen = list(roots), set()
    while stack:
        if (value := stack.pop()) not in seen:
            seen.add(value)
            yield value
            stack += sources(value)


def operands(node: Node) -> list[Value]:
    """The values that `node` evaluates."""
    if isinstance(node, Nest):
        places = (lookup.place for out in node.outputs for lookup in out.target.lookups)
        found = [*(out.value for out in node.outputs), *places]
        if isinstance(node, Contraction):
            found += [node.initial] if node.initial else []
            found += operands(node.epilogue) if node.epilogue else []
        return found
    return [node.keys] if isinstance(node, Sort) else [node.value] if isinstance(node, Let) else []


def fetches(node: Node) -> list[Access]:
    return [value for value in values(operands(node)) if isinstance(value, Access)]


def targets(node: Node) -> list[Access]:
    if isinstance(node, Contraction) and node.epilogue:
        return [node.total, *targets(node.epilogue)]
    if isinstance(node, Nest):
        return [out.target for out in node.outputs]
    return [node.result] if isinstance(node, Sort) else []


def buffers(node: Node) -> list[Buffer]:
    """The buffers that `node` itself reads or writes."""
    if isinstance(node, HostCall):
        return [ref.buffer for ref in node.tiles]
    return [access.buffer for access in (*fetches(node), *targets(node))]


def plain_access(value: Value) -> Access | None:
    """The value as a single access, if it is that where some limits hold and zero elsewhere."""
    if isinstance(value, Access):
        return value
    if not (isinstance(value, Apply) and value.op == "select"):
        return None
    test, inside, outside = value.operands
    is_zero = isinstance(outside, Const) and str(outside.number) in ("0", "0.0")
    if not (is_zero and (limits := _limits(test)) and (access := plain_access(inside))):
        return None
    limits += access.limits
    return Access(access.dtype, access.buffer, access.offset, limits, access.lookups)


def _limits(test: Value) -> tuple[Limit, ...]:
    """What the test consists of, or nothing if it has other parts."""
    if isinstance(test, Apply) and test.op == "and":
        a, b = map(_limits, test.operands)
        return a and b and a + b
    return (test.limit,) if isinstance(test, Within) else ()


def affine(e: Expr, indices: Sequence[Sym]) -> tuple[Expr, list[Expr]]:
    """The constant part of `e`, and the coefficient of each index."""
    coefficients = []
    for index in indices:
        coefficient, e = e.split(index)
        coefficients.append(coefficient)
    return e, coefficients

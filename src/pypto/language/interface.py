"""The description of a kernel's call, from which every check of its tensors derives.

A trace builds the `Interface`. The general launch, the generated launchers and exported code all
read it, so they accept the same calls.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pypto.error import FeError, FeValueError, PyptoRtError, Span
from pypto.ir import faults, messages, scalar
from pypto.ir.expr import ONE, ZERO, Call, Expr, Sym
from pypto.ir.tile import Position, Site
from pypto.language import symbolic
from pypto.language.dtypes import DataType
from pypto.language.enums import TileOpFormat


@dataclass(frozen=True)
class Parameter:
    """What a kernel sees of an argument. None in `shape` is a dynamic axis."""

    dtype: DataType
    shape: tuple[int | None, ...]
    format: TileOpFormat
    # The sizes of the argument at hand, where known. They decide only which axes are broadcast.
    example: tuple[int | None, ...] = field(default=(), compare=False, repr=False)

    def fits(self, shape: Sequence[int]) -> bool:
        return len(self.shape) == len(shape) and all(
            declared in (None, size) for declared, size in zip(self.shape, shape)
        )

    def sizes(self, given: Sequence[int], what: str) -> list[int]:
        """The declared shape, with each dynamic axis as long as in an argument of shape `given`.

        A recorded function takes raw memory, so the ranks may differ.
        """
        declared = self.shape
        if len(given) != len(declared):
            if declared.count(None) > 1:
                text = f"{what} has the shape {list(given)}, which does not give the sizes"
                raise PyptoRtError(
                    ValueError(f"{text} of the dynamic axes of a {len(declared)}-D tensor")
                )
            row = math.prod(n for n in declared if n is not None)
            given = [math.prod(given) // max(row, 1)] * len(declared)
        return [size if n is None else n for n, size in zip(declared, given)]


class Equality(NamedTuple):
    """Two sizes that must be equal in every call. Their symbols are the kernel's dynamic axes."""

    left: Expr
    right: Expr
    reason: str | Site  # A site is that of the program's own assertion.
    shown: Sequence[Expr] = ()  # by the message of that
    position: Position | None = None  # of the operation that needs them equal

    def check(self, dims: Mapping[Sym, int]) -> None:
        sizes = {side: scalar.evaluate(side, dims) for side in (self.left, self.right)}
        if sizes[self.left] == sizes[self.right]:
            return
        if isinstance(site := self.reason, Site):
            values = [scalar.evaluate(e, dims) for e in self.shown]
            raise faults.failed_assertion(messages.filled(site.subject, values), site.position)
        left, right = (f"{side} = {n}" if side.terms else str(n) for side, n in sizes.items())
        error = FeValueError(ValueError(f"the sizes {left} and {right} differ, but {self.reason}"))
        raise error.at(Span(*self.position)) if self.position else error


class Broadcast(NamedTuple):
    """A dynamic size that meets `others` in an operation. A trace either stretches it, or not."""

    size: Expr
    others: Sequence[Expr]
    is_stretched: bool = False
    is_compared: bool = False  # whether the equalities fail for every call that needs otherwise

    def condition(self, known: Set[Sym]) -> Expr:
        """For another call to get the same choice. An unknown size is taken not to be 1."""
        sizes = self.size, *self.others
        own, *others = (scalar.equal(e, 1) if e.syms <= known else ZERO for e in sizes)
        if self.is_stretched:
            return own
        return scalar.logical_or(1 - own, scalar.logical_and(*others))

    def holds(self, dims: Mapping[Sym, int]) -> bool:
        return bool(scalar.evaluate(self.condition(dims.keys()), dims))


@dataclass(frozen=True)
class Interface:
    """A launch passes the address of each parameter, and then the value of each of `dims`.

    The last parameters are the `results`, which it allocates with these shapes and then returns.
    """

    parameters: Sequence[Parameter]
    dims: Sequence[Sym]
    equalities: Sequence[Equality]
    results: Sequence[Sequence[Expr]] = ()
    gaps: Sequence[int] = ()  # where the returned tuple has None
    broadcasts: Sequence[Broadcast] = ()

    def returned(self, results: Sequence[Any], gap: Any = None) -> Any:
        """The value of a call that has these results: None, one of them, or a tuple."""
        items = list(results)
        for position in self.gaps:
            items.insert(position, gap)
        return tuple(items) if len(items) > 1 else next(iter(items), gap)

    @property
    def dynamic_axes(self) -> list[tuple[int, int]]:
        """The parameter and axis of each of `dims`."""
        return [
            (position, axis)
            for position, parameter in enumerate(self.parameters)
            for axis, size in enumerate(parameter.shape)
            if size is None
        ]

    def suits(self, parameters: Iterable[Parameter]) -> bool:
        """Whether a trace for their examples would broadcast the same axes."""
        shapes = [parameter.example for parameter in parameters]
        axes = zip(self.dims, self.dynamic_axes)
        sizes = ((dim, shapes[k][axis]) for dim, (k, axis) in axes if k < len(shapes) and shapes[k])
        known = {dim: size for dim, size in sizes if size is not None}
        return all(broadcast.holds(known) for broadcast in self.broadcasts)

    def check(self, dims: Sequence[int]) -> None:
        """Raises unless these values of the dynamic axes go together."""
        for equality in self.equalities:
            equality.check(dict(zip(self.dims, dims)))


class NamedAxes:
    """The sizes that annotations have given to names in one trace, and what a launch must check."""

    def __init__(self, dims: Sequence[Sym]) -> None:
        self._dims = dims
        # The kernel's own size comes first, and then that of each inlined call in progress.
        self._sizes: dict[str, list[Expr]] = {}
        self._named: set[Sym] = set()  # the dynamic axes that a name stands for
        self.equalities: list[Equality] = []
        self.identified: dict[Sym, Expr] = {}  # axes that the code may take for earlier ones
        self.examples: dict[Sym, int] = {}  # the sizes in the call that is traced
        self.broadcasts: list[Broadcast] = []

    def bind(self, sym: Sym, size: Expr) -> None:
        """Notes that an axis of one of the kernel's parameters has this name."""
        first = self._sizes.setdefault(sym.name, [size])[0]
        if symbolic.is_named_axis(sym):
            self._named |= size.syms
            self._require_one_size(sym.name, first, size)

    @contextmanager
    def inlining(self, axes: Sequence[tuple[Sym, Expr]]) -> Iterator[None]:
        """Binds the names of a called function's annotations while its body runs."""
        own: dict[str, Expr] = {}
        for sym, size in axes:
            size = self.resolved(size)
            first = own.setdefault(sym.name, size)
            if symbolic.is_named_axis(sym):
                self._require_one_size(sym.name, first, size)
        for name, size in own.items():
            self._sizes.setdefault(name, []).append(size)
        try:
            yield
        finally:
            for name in own:
                self._sizes[name].pop()

    def size(self, sym: Sym) -> Expr | None:
        """The value of a free symbol. A plain one may have none, but a named axis must."""
        if not (sizes := self._sizes.get(sym.name) if symbolic.is_free(sym) else None):
            if symbolic.is_named_axis(sym):
                text = f"the dynamic axis '{sym.name}' has no size: no annotation has it as an axis"
                advice = "put it in the shape of a tensor parameter, or use that tensor's .shape"
                raise FeError(ValueError(f"{text}\nhelp: {advice}"))
            return None
        # A callee may reuse its caller's name for another size, until someone asks for the value.
        for size in sizes[1:]:
            self._require_one_size(sym.name, sizes[0], size)
        return sizes[0]

    def resolved(self, e: Expr) -> Expr:
        """`e` with the size in place of each name that has one."""
        sizes = {sym: size for sym in e.syms if (size := self.size(sym)) is not None}
        return scalar.substitute(e, sizes) if sizes else e

    def canonical(self, e: Expr) -> Expr:
        """`e` with one symbol for all the axes that have been identified."""
        return scalar.substitute(e, self.identified)

    def known(self) -> dict[Sym, Expr]:
        """What the finished code may put in the place of axes. One that is broadcast is 1."""
        atoms = [self.canonical(x.size).atom for x in self.broadcasts if x.is_stretched]
        units = {dim: ONE for dim in self._dims if dim in atoms}
        return {dim: scalar.substitute(e, units) for dim, e in self.identified.items()} | units

    def identify(self, left: Expr, right: Expr, reason: str, position: Position | None) -> None:
        """Requires two sizes to be equal, and lets the code rely on that."""
        if self.canonical(left) is not self.canonical(right):
            self.require_equal(left, right, reason, position)
        self._merge(left, right)

    def _merge(self, left: Expr, right: Expr) -> None:
        atoms = [self.canonical(size).atom for size in (left, right)]
        if len(axes := [dim for dim in self._dims if dim in atoms]) == 2:
            merged = {axes[1]: axes[0].expr}
            self.identified = {k: scalar.substitute(x, merged) for k, x in self.identified.items()}
            self.identified |= merged

    def require_equal(
        self, left: Expr, right: Expr, reason: str, position: Position | None = None
    ) -> None:
        """Constants are compared now, and dynamic axes at each launch. Data is not compared."""
        equality, symbols = Equality(left, right, reason, (), position), left.syms | right.syms
        if not symbols:
            equality.check({})
        elif left != right and symbols <= set(self._dims) and equality not in self.equalities:
            self.equalities.append(equality)

    def stretched(self, sizes: Sequence[Expr], fixed: Sequence[Expr], compares: bool) -> list[bool]:
        """Which of these sizes are to be broadcast, where they meet each other and the `fixed`.

        The others must be equal. `compares` says that a launch sees to that where it can.
        """
        plain = set(self._dims) - self._named

        def meeting(size: Expr, others: Iterable[Expr]) -> Broadcast | None:
            others = [x for x in others if self.canonical(x) is not self.canonical(size)]
            if not (others and size.terms and size.syms <= plain):
                return None
            is_compared = compares and all(x.syms <= {*self._dims} for x in others)
            return Broadcast(size, others, is_compared=is_compared)

        tried = (meeting(size, [*sizes, *fixed]) for size in sizes)
        found = [bool(x and not x.holds(self.examples)) for x in tried]
        kept = [*(size for size, is_unit in zip(sizes, found) if not is_unit), *fixed]
        for size, is_unit in zip(sizes, found):
            made = Broadcast(size, (), True, True) if is_unit else meeting(size, kept)
            if made and made not in self.broadcasts:
                self.broadcasts.append(made)
            if is_unit:
                self.require_equal(size, ONE, "the kernel was compiled to broadcast that axis")
        return found

    def require(self, condition: Expr, site: Site, shown: Sequence[Expr]) -> None:
        """Has each launch test an assertion about the dynamic axes, before the kernel runs."""
        test = condition.atom
        left, right = test.args if isinstance(test, Call) and test.op == "eq" else (condition, ONE)
        self.equalities.append(Equality(left, right, site, shown))
        axes = [dim.expr for dim in self._dims if dim in condition.syms]
        if len(axes) == 2 and axes[0] - axes[1] in (left - right, right - left):
            self._merge(*axes)

    def _require_one_size(self, name: str, left: Expr, right: Expr) -> None:
        advice = "pass equal sizes, or give the axes different names"
        self.require_equal(left, right, f"both are the dynamic axis '{name}'\nhelp: {advice}")

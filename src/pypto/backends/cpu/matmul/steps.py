"""The innermost step of a stream in each layout: what it reads of B, and how that becomes units.

A step evaluates B at a few *lines* of one digit, each of them a vector along another digit. It does
so once for each *term*, which is a value of the unrolled digits.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from pypto.backends.cpu import shuffles
from pypto.backends.cpu.loop import Value
from pypto.backends.cpu.matmul import layouts
from pypto.backends.cpu.matmul.dots import UNIT
from pypto.backends.cpu.matmul.nodes import STRIP, Layout, Stream
from pypto.backends.cpu.target import Target
from pypto.ir import nests
from pypto.ir.types import LINE, Type, power_of_two


class Term(NamedTuple):
    k: int  # This is its offset along K, in elements,
    n: int  # and this along N.
    checked: nests.Value
    unchecked: nests.Value


class Totals(NamedTuple):
    """Names the register, or the few registers, in which one row sums some of its columns."""

    n: int  # They belong to the terms with this offset,
    part: int  # and to this part of the step's columns.


class Product(NamedTuple):
    """Vectors of units to multiply, by the units of A that start `k` elements into the step."""

    totals: Totals
    k: int
    units: Sequence[Value]


Read = Callable[[Term, int], Value]  # It gives the elements of B in a line.


class Step:
    """The subclasses set the first four attributes, and override the defaults that do not fit."""

    line: nests.Axis
    lines: int
    vector: nests.Axis
    width: int

    runs_along_n = False  # If so, vectors are columns and lines are depths, not the reverse.
    strip: nests.Axis | None = None  # Each line has a vector for every value of this digit.
    turns = 1  # A loop takes the lines in so many parts, so that they fit the registers.

    def __init__(
        self, node: Stream, k: nests.Axes, n: nests.Axes, terms: Sequence[Term], target: Target
    ) -> None:
        """`k` and `n` are the digits that are not unrolled."""
        self.node, self.terms, self.lanes = node, terms, target.lanes
        self.dtype = node.factors[1].dtype
        self.offsets = sorted({term.n for term in terms})
        # Totals may fill half of the registers, and eight of those hide the latency of any dot.
        room = max(target.registers // 2 // (node.rows * len(self.offsets)), 1)
        self.arrange(k, n, 1 << room.bit_length() - 1, UNIT * target.lanes // self.dtype.size)

    def arrange(self, k: nests.Axes, n: nests.Axes, registers: int, members: int) -> None:
        """A row has so many `registers` for a term's totals, and a register so many `members`."""
        raise NotImplementedError

    def products(self, read: Read) -> Iterator[Product]:
        raise NotImplementedError

    @property
    def columns(self) -> tuple[nests.Axis, int]:
        """The digit of N that steps take, and how much of it."""
        return (self.vector, self.width) if self.runs_along_n else (self.line, self.lines)

    @property
    def depths(self) -> tuple[nests.Axis, int]:
        """The same for K."""
        return (self.line, self.lines) if self.runs_along_n else (self.vector, self.width)

    @property
    def members(self) -> int:
        """The elements in a line."""
        return self.width * (STRIP if self.strip else 1)

    @property
    def parts(self) -> int:
        return self.lines

    @property
    def totals(self) -> list[Totals]:
        return [Totals(n, part) for n in self.offsets for part in range(self.parts)]

    @property
    def total_lanes(self) -> int:
        return self.members * self.dtype.size // UNIT

    @property
    def partial_sums(self) -> int:
        """A column has so many lanes of the totals, and takes as many units of A at a time."""
        return 1

    def units(self, members: Value) -> list[Value]:
        """The units in a vector, in the order of K. For FMA a word of BF16 holds two."""
        dot = self.node.dot
        if self.dtype is dot.member:
            return [members.bitcast(dot.total)]
        words = members.bitcast(Type.U32)
        return [half.bitcast(Type.F32) for half in (words << 16, words & 0xFFFF0000)]


class AlongN(Step):
    runs_along_n = True

    def arrange(self, k: nests.Axes, n: nests.Axes, registers: int, members: int) -> None:
        self.taps = len(self.terms) // len(self.offsets)
        self.line, self.lines = k[-1], layouts.lines_along_n(k[-1], self.taps, self.node.dot)
        vectors = min(registers, 8 if len(self.terms) * self.lines <= 2 else 4)
        self.vector, self.width = n[-1], min(vectors * self.lanes, power_of_two(n[-1].capacity))

    @property
    def parts(self) -> int:
        return 1

    @property
    def total_lanes(self) -> int:
        return self.width

    def products(self, read: Read) -> Iterator[Product]:
        dot, taps = self.node.dot, self.taps
        for k, n in itertools.product(range(0, self.lines * taps, dot.group), self.offsets):
            terms = [term for term in self.terms if term.n == n]
            rows = [read(terms[at % taps], at // taps) for at in range(k, k + dot.group)]
            yield Product(Totals(n, 0), k, self.units(shuffles.woven(rows)))


class AlongK(Step):
    def arrange(self, k: nests.Axes, n: nests.Axes, registers: int, members: int) -> None:
        self.line, self.lines = n[-1], min(registers, 4, power_of_two(n[-1].capacity))
        # Two registers of totals for each line give more dots that need not wait for each other.
        if registers >= 8 and len(self.terms) <= 2 and k[-1].capacity % (2 * members) == 0:
            members *= 2
        self.vector, self.width = k[-1], min(members, power_of_two(k[-1].capacity))

    @property
    def partial_sums(self) -> int:
        return self.total_lanes

    def products(self, read: Read) -> Iterator[Product]:
        for line, term in itertools.product(range(self.lines), self.terms):
            units = self.units(read(term, line))
            yield Product(Totals(term.n, line), term.k, units)


class Transposed(Step):
    def arrange(self, k: nests.Axes, n: nests.Axes, registers: int, members: int) -> None:
        # Each square is one chain of dots for a row, so few rows need several squares under way.
        # A wide square of FP32 waits for memory instead, which serves fewer lines faster.
        is_plain = isinstance(self.node.factors[1], nests.Access) and self.dtype is Type.F32
        chains = 4 if self.lanes < 16 else 1 if is_plain else 2
        self.turns = max(chains // self.node.rows, 1)
        while n[-1].hi.value is not None and n[-1].hi.value % (self.turns * self.lanes):
            if self.turns == 1:
                break
            self.turns //= 2
        self.line, self.lines = n[-1], self.turns * self.lanes
        self.vector, self.width = k[-1], LINE // self.dtype.size

    @property
    def parts(self) -> int:
        return self.turns

    @property
    def total_lanes(self) -> int:
        return self.lanes

    def products(self, read: Read) -> Iterator[Product]:
        dot, (term,) = self.node.dot, self.terms
        rows = [read(term, line) for line in range(self.lanes)]
        squares = zip(*(shuffles.split(row.bitcast(Type.I32), self.lanes) for row in rows))
        words = (word for square in squares for word in shuffles.square(square))
        units = (x for word in words for x in self.units(word.bitcast(rows[0].dtype)))
        for number, unit in enumerate(units):
            yield Product(Totals(0, 0), number * dot.group, [unit])


class Strips(Step):
    def arrange(self, k: nests.Axes, n: nests.Axes, registers: int, members: int) -> None:
        self.strip, self.vector, self.width = n[-1], k[-1], k[-1].capacity
        lines = max(registers // max(self.members // members, 1), 1)
        most = 8 if self.node.rows == 1 else 4
        self.line, self.lines = n[-2], min(lines, most, power_of_two(n[-2].capacity))

    @property
    def partial_sums(self) -> int:
        return self.total_lanes // STRIP

    def products(self, read: Read) -> Iterator[Product]:
        for line, term in itertools.product(range(self.lines), self.terms):
            for k, units in enumerate(self.units(read(term, line))):
                yield Product(Totals(term.n, line), term.k + k, [units])


STEPS: dict[Layout, type[Step]] = {
    Layout.ALONG_N: AlongN,
    Layout.ALONG_K: AlongK,
    Layout.TRANSPOSED: Transposed,
    Layout.STRIPS: Strips,
}

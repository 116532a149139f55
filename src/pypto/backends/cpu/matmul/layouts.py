"""Decides whether a contraction can be streamed, and arranges its digits for that."""

import math
from typing import NamedTuple

from pypto.analysis import ranges
from pypto.backends.cpu import tables
from pypto.backends.cpu.matmul import blocks, dots, operands
from pypto.backends.cpu.matmul.dots import Dot
from pypto.backends.cpu.matmul.nodes import Layout, Stream
from pypto.backends.cpu.target import Target
from pypto.ir import nests
from pypto.ir.expr import ONE
from pypto.ir.types import LINE, Type
from pypto.passes.bufferize import simplifying

_MAX_TAPS = 9  # Inner digits of K with so few values in all are unrolled, like a small window.
_SHORTEST_RUN = 16  # Vectors along K need so many elements to be worth their final sum.
_TABLE_USES = 128  # So many weights pay for making a table of BF16 on a narrow target.


class Plan(NamedTuple):
    node: nests.Contraction  # B has the type in which it is moved, and K has the order of A.
    layout: Layout
    dot: Dot
    unrolled: nests.Axes
    member: Type  # A is read in this type,
    multiple: int = 1  # and up to a multiple of so many elements.
    may_flush: bool = False  # It is a product of BF16, whose subnormals need not be exact.

    @property
    def least_columns(self) -> int:
        """A block with fewer might lose the digit of N that steps walk along."""
        rolled = [axis for axis in self.node.n if axis not in self.unrolled]
        walked = rolled[-2 if self.layout is Layout.STRIPS else -1]
        return 2 * nests.weight(self.node.n, walked)

    def stream(self, block: nests.Contraction, target: Target) -> Stream:
        """The node for a block of the contraction, whose A has been packed."""
        unrolled = tuple(axis.index for axis in self.unrolled)
        terms = nests.capacity(axis for axis in block.n if axis.index in unrolled)
        # More rows share the work of decoding. Along K each would need several partial sums.
        is_roomy = target.registers == 32 and self.layout is not Layout.ALONG_K
        is_tall = is_roomy or self.layout is Layout.TRANSPOSED
        rows = min(block.m.capacity, 8 if is_tall else 4, max(target.registers // terms, 4))
        return Stream(
            block.axes,
            block.outputs,
            block.along,
            block.k_digits,
            block.is_ordered,
            block.initial,
            rows_at_once=block.m.capacity,
            dot=self.dot,
            layout=self.layout,
            unrolled=unrolled,
            rows=rows,
            may_flush=self.may_flush,
        )


def plan(node: nests.Contraction, target: Target) -> Plan | None:
    b = node.factors[1]
    main = operands.main_access(b, (*node.k, *node.n))
    if main is None or b.dtype is Type.F64:
        return None
    if node.is_ordered and dots.choose(b.dtype, target).is_tiled:
        return None
    bounds = ranges.interval(b) if b.dtype is Type.I8 else ()
    dot = dots.in_registers(b.dtype, target, *bounds)
    k_selectors = () if node.is_ordered else operands.selectors(b, node.k, main)
    n_selectors = operands.selectors(b, node.n[1:], main) or (
        tuple(x for x in operands.selectors(b, node.n, main) if x is not node.n[0])
    )
    k = tuple(axis for axis in node.k if axis not in k_selectors)
    n = tuple(axis for axis in node.n if axis not in n_selectors)
    if operands.lies_in_strips(main, k, n) and not _has_conditions(b):
        found = _in_strips(node, dot, k, k_selectors, n_selectors)
    elif operands.lies_along_n(main, k[-1], n[-1]):
        found = _along_n(node, dot, k, k_selectors, n_selectors)
    elif node.is_ordered:
        found = None if n_selectors else _transposed(node, dot)
    else:
        dot = dots.FMA if dot.total is Type.F32 and main.dtype.size == 4 else dot
        found = _along_k(node, dot, k, k_selectors, n_selectors, target)
    # Sums can go on only from totals that have a lane each, in their own order.
    can_resume = found and found.layout in (Layout.ALONG_N, Layout.TRANSPOSED) and not n_selectors
    if not found or (node.initial and not can_resume):
        return None
    return found._replace(may_flush=b.dtype is Type.BF16)


def _has_conditions(b: nests.Value) -> bool:
    return any(
        (isinstance(x, nests.Access) and bool(x.limits or x.lookups))
        or (isinstance(x, nests.Within) and x.limit.size is not ONE)
        for x in nests.values([b])
    )


def _arranged(node: nests.Contraction, k: nests.Axes, b: nests.Value) -> nests.Contraction:
    return blocks.with_factors(blocks.with_axes(node, k=k), node.factors[0], b)


def _in_words(b: nests.Value, dot: Dot) -> nests.Value:
    """B in the dot's type, or in BF16 for FMA: a pair of those moves as one word."""
    narrow = simplifying.operand_of(b, "convert") or b
    if dot is dots.FMA and Type.BF16 in (b.dtype, narrow.dtype):
        return b if b.dtype is Type.BF16 else narrow
    return operands.converted(b, dot.member)


def lines_along_n(k: nests.Axis, taps: int, dot: Dot) -> int:
    """How many values of the innermost rolled digit of K make whole units."""
    least = dot.group // math.gcd(taps, dot.group)
    is_short = k.hi.value is not None and k.capacity * taps <= _MAX_TAPS
    return -(-k.capacity // least) * least if is_short else least


def _along_n(
    node: nests.Contraction, dot: Dot, k: nests.Axes, unrolled: nests.Axes, n_selectors: nests.Axes
) -> Plan | None:
    while len(k) > 1 and nests.capacity([k[-1], *unrolled]) <= _MAX_TAPS:
        k, unrolled = k[:-1], (k[-1], *unrolled)
    taps = nests.capacity(unrolled)
    lines = lines_along_n(k[-1], taps, dot)
    if any(axis.hi.terms for axis in k[1:]) or (len(k) > 1 and k[-1].capacity % lines):
        return None
    node = _arranged(node, (*k, *unrolled), operands.converted(node.factors[1], dot.member))
    return Plan(node, Layout.ALONG_N, dot, (*unrolled, *n_selectors), dot.member, lines * taps)


def _transposed(node: nests.Contraction, dot: Dot) -> Plan | None:
    b = _in_words(node.factors[1], dot)
    step = LINE // b.dtype.size
    if len(node.k) > 1 and node.k[-1].capacity % step:
        return None
    return Plan(_arranged(node, node.k, b), Layout.TRANSPOSED, dot, (), dot.member, step)


def _along_k(
    node: nests.Contraction,
    dot: Dot,
    k: nests.Axes,
    k_selectors: nests.Axes,
    n_selectors: nests.Axes,
    target: Target,
) -> Plan | None:
    # If the last digit is also the first, it may be ragged, which leaves gaps in the rows of A.
    order = (*k[:-1], *k_selectors, k[-1])
    if k[-1].capacity < _SHORTEST_RUN:
        return None
    b = operands.converted(node.factors[1], dot.member)
    if dot is dots.FMA and node.factors[1].dtype is Type.BF16 and target.lanes < 16:
        # Pairs of BF16 are cheaper to part than to widen in order, unless they were F32 just now.
        first = operands.specialiser(next(operands.unrollings((*k_selectors, *n_selectors))))
        term = first(node.factors[1])
        finder = tables.Finder(target, tables.ENTRIES, lambda e: k[-1].index in e.syms)
        is_table = nests.capacity([k[-1], *k_selectors]) >= _TABLE_USES and finder.table(term)
        b = node.factors[1] if is_table or not simplifying.operand_of(term, "convert") else b
    unrolled = (*k_selectors, *n_selectors)
    return Plan(_arranged(node, order, b), Layout.ALONG_K, dot, unrolled, b.dtype)


def _in_strips(
    node: nests.Contraction,
    dot: Dot,
    k: nests.Axes,
    k_selectors: nests.Axes,
    n_selectors: nests.Axes,
) -> Plan | None:
    b = _in_words(node.factors[1], dot)
    main = operands.main_access(b, (*node.k, *node.n))
    if main and main.dtype.size == 4:
        k = (*k, nests.counting("member", 1, ONE))
        if dot.total is Type.F32 and not node.is_ordered:
            b, dot = operands.converted(node.factors[1], Type.F32), dots.FMA
    word = k[-1].capacity * b.dtype.size
    if word < 4 or (word > 4 and node.is_ordered):
        return None
    if word > 4 and dot is dots.FMA:
        b = operands.converted(b, Type.F32)
    order = (*k[:-1], *k_selectors, k[-1])
    unrolled = (*k_selectors, *n_selectors)
    return Plan(_arranged(node, order, b), Layout.STRIPS, dot, unrolled, dot.member)

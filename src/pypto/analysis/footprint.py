"""Says which memory an access touches, and whether two accesses may touch the same.

This is the compiler's only overlap test. Loops run in parallel, nests merge, rows form blocks and
updates happen in place on its word. Two spans meet only if the difference of two of their addresses
can be zero, and `may_overlap` knows three reasons why it cannot:

1. The difference is a multiple of some period plus a rest, and the range of that rest holds no
   multiple of the period. This is the GCD test with bounds. It separates the halves of a row, and
   alternate elements.
2. The prover shows that one span ends before the other starts. This copes with run-time sizes.
3. Both walk the same box in the same way, and a nest writes each element of its box only once.

Symbols that are `varying` take independent values in the two accesses, and all others are equal.
Conditions on an access are ignored, since they can only make it touch less.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence, Set
from typing import NamedTuple

from pypto.ir import nests, scalar
from pypto.ir import tile as ir
from pypto.ir.expr import ZERO, Expr, Monomial, Sym, expr, polynomial
from pypto.ir.prover import at_most

_MAX_PROOFS = 400  # The prover is not asked about more pairs of spans than this.


class Span(NamedTuple):
    """The positions `range(start, start + extent)`, for all values of the `varying` symbols.

    If two spans both have an index `across`, they count as meeting only where its values differ.
    """

    start: Expr
    extent: Expr
    varying: frozenset[Sym]
    across: Sym | None = None
    walk: Hashable = None  # It is equal for spans that reason 3 applies to.


class Footprint(NamedTuple):
    """A span for each axis of `layout`, or a single span of bytes if there is no layout."""

    spans: tuple[Span, ...]
    layout: tuple[Expr, ...] | None = None


def of_tile(node: ir.Load | ir.Store, varying: frozenset[Sym], across: Sym) -> Footprint:
    """The footprint of an access of the tile IR, in a loop that defines `varying`."""
    valid = node.valid if isinstance(node, ir.Load) else node.value.valid
    # An empty span meets nothing, so each extent may be taken as positive.
    extents = map(scalar.if_positive, valid)
    spans = (Span(start, extent, varying, across) for start, extent in zip(node.offsets, extents))
    return Footprint(tuple(spans), node.ref.shape)


def of_access(
    access: nests.Access,
    axes: Sequence[nests.Axis],
    across: Sym | None = None,
    changing: Set[Sym] = frozenset(),
    is_permutation: bool = False,
) -> Footprint:
    """The footprint of an access of the buffer IR, over the box `axes`.

    `changing` holds any other symbols that may differ between two accesses, such as the indices of
    loops. `is_permutation` promises that the lookups never lead two points to one element.
    """
    start, varying = access.offset, {*changing, *(axis.index for axis in axes)}
    for _, size, stride in access.lookups:
        place = scalar.counter("place", size)
        start += place.expr * stride
        varying.add(place)
    # No two elements of an output share an address, so they meet as if it were contiguous.
    start, walk = ir.without_gaps(start), None
    if across and (is_permutation or not access.lookups):
        walk = _walk(access, axes, across, changing)
    return Footprint((Span(start, expr(access.dtype.size), frozenset(varying), across, walk),))


def _walk(
    access: nests.Access, axes: Sequence[nests.Axis], across: Sym, changing: Set[Sym]
) -> Hashable:
    """Describes a fixed box of addresses, without its constant offset or the indices' names."""
    base, strides = nests.affine(access.offset, [axis.index for axis in axes])
    moves = [
        (stride, axis.lo, axis.hi, axis.index is across)
        for stride, axis in zip(strides, axes)
        if stride is not ZERO and axis.index.hi > 0
    ]
    used = base.syms.union(*(e.syms for move in moves for e in move[:3]))
    if not any(move[3] for move in moves) or not used.isdisjoint(changing):
        return None
    return base.terms, frozenset(moves), len(moves), access.dtype, access.lookups


def coincide(a: nests.Access, b: nests.Access) -> bool:
    """Whether two accesses of one nest are to the very same element at each point."""
    is_same = a.buffer is b.buffer and a.offset is b.offset and a.dtype is b.dtype
    return is_same and not a.lookups and not b.lookups


def may_overlap(writes: Sequence[Footprint], accesses: Sequence[Footprint]) -> bool:
    """Whether any of `writes` may meet any of `accesses`. All are to one buffer."""
    if not writes or not accesses:
        return False
    layout = writes[0].layout
    if any(x.layout != layout for x in (*writes, *accesses)):
        return True
    if any(size.syms & span.varying for size in layout or () for span in writes[0].spans):
        return True
    return not any(
        _all_apart([x.spans[axis] for x in writes], [x.spans[axis] for x in accesses])
        for axis in range(len(writes[0].spans))
        # Offsets of tiles are computed modulo 2**64. Those in bytes lie inside their buffer.
        if layout is None or not any(x.spans[axis].start.wraps for x in (*writes, *accesses))
    )


def _all_apart(writes: Iterable[Span], accesses: Iterable[Span]) -> bool:
    ours, theirs = _families(writes), _families(accesses)
    may_prove = len(ours) * len(theirs) <= _MAX_PROOFS
    for a, b in itertools.product(ours, theirs):
        gaps = {y - x for x in ours[a] for y in theirs[b]}
        if a.walk is not None and a.walk == b.walk:
            gaps.discard(0)
        gaps = gaps and _open_gaps(a, b, gaps)
        if gaps and not (may_prove and _are_ordered(a, b, min(gaps), max(gaps))):
            return False
    return True


def _families(spans: Iterable[Span]) -> dict[Span, set[int]]:
    """Groups the spans that differ only by a constant, of which unrolled code has many."""
    found: dict[Span, set[int]] = defaultdict(set)
    for span in spans:
        found[Span(span.start - span.start.const, *span[1:])].add(span.start.const)
    return found


def _strides(a: Span, b: Span) -> list[Expr]:
    """The distinct amounts by which the spans advance with `across`, as far as those are fixed."""
    if not (a.across and b.across):
        return []
    strides = dict.fromkeys([a.start.split(a.across)[0], b.start.split(b.across)[0]])
    return [x for x in strides if x.syms.isdisjoint(a.varying) and x.syms.isdisjoint(b.varying)]


def _rest(span: Span, stride: Expr) -> Expr:
    """The start, less an advance of `stride` for each step along `across`."""
    return span.start - span.across.expr * stride if span.across else span.start


def _open_gaps(a: Span, b: Span, gaps: Set[int]) -> set[int]:
    """Reason 1. Returns those of `gaps` by which `b` may be shifted to meet `a`."""
    start_a, start_b, advances = a.start, b.start, [ZERO]
    if a.across and b.across and len(strides := _strides(a, b)) == 1:
        (stride,) = strides
        start_a, start_b = _rest(a, stride), _rest(b, stride)
        farthest = max(a.across.hi - b.across.lo, b.across.hi - a.across.lo)
        advance = stride * Sym("distance", 1, farthest).expr
        advances = [advance, -advance]
    # A term that both have cancels, unless it varies.
    common = {
        term
        for term in set(start_a.terms).intersection(start_b.terms)
        if all(x.syms.isdisjoint(a.varying) and x.syms.isdisjoint(b.varying) for x in term[0])
    }
    terms = [(m, -c) for m, c in start_a.terms if (m, c) not in common]
    terms += [term for term in start_b.terms if term not in common]
    within = 1 - a.extent.interval[1], b.extent.interval[1] - 1
    found = set()
    for advance in advances:
        splits = _splits([*terms, *advance.terms], *within)
        found |= {
            gap
            for gap in gaps
            if all(_has_multiple(period, low + gap, high + gap) for period, low, high in splits)
        }
    return found


def _splits(terms: list[tuple[Monomial, int]], low: int, high: int) -> list[tuple[int, int, int]]:
    """Writes a sum in several ways as a multiple of a period plus a rest between two bounds."""
    terms.sort(key=lambda term: abs(term[1]))
    found = []
    for k, (monomial, coefficient) in enumerate(terms):
        found.append((math.gcd(*(c for _, c in terms[k:])), low, high))
        term = polynomial({monomial: coefficient})
        low, high = low + term.lo, high + term.hi
    return [(0, low, high), *found]


def _has_multiple(period: int, low: int, high: int) -> bool:
    return (low - 1) // period < high // period if period else low <= 0 <= high


def _are_ordered(a: Span, b: Span, least: int, most: int) -> bool:
    """Reason 2, for `b` shifted by anything from `least` to `most`."""
    varying, copies = a.varying | b.varying, dict[Sym, Expr]()

    def renamed(e: Expr) -> Expr:
        for sym in sorted(e.syms & varying, key=lambda sym: sym.key):
            if sym not in copies:
                upper = list(map(renamed, sym.upper))
                copies[sym] = Sym(sym.name, sym.lo, sym.hi, wild=sym.wild, upper=upper).expr
        return scalar.substitute(e, copies)

    def is_first(stride: Expr, lead: Expr) -> bool:
        return at_most(_rest(a, stride) + a.extent, renamed(_rest(b, stride)) + least + lead)

    def is_last(stride: Expr, lead: Expr) -> bool:
        return at_most(_rest(b, stride) + most + b.extent, renamed(_rest(a, stride)) + lead)

    is_symmetric = a == b and least == -most  # Then `is_last` would ask what `is_first` did.
    for stride in _strides(a, b):
        # The span with the other index is at least one stride ahead, and it may be either span.
        lead = stride if at_most(0, stride) else -stride
        advances = lead is not ZERO and at_most(0, lead)
        if advances and is_first(stride, lead) and (is_symmetric or is_last(stride, lead)):
            return True
    start_together = a.start is b.start and least <= 0 <= most
    return not start_together and (is_first(ZERO, ZERO) or is_last(ZERO, ZERO))

"""Which parameters share memory. A kernel is compiled for one such pattern at a time."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from pypto.ir import tile as ir
from pypto.passes import rewriting
from pypto.passes.effects import Effects


@dataclass(frozen=True)
class Pattern:
    """Parameter `i` overlaps only those with its `leaders[i]`, or where neither is written.

    The members of a group start at one address and have one type, unless it is `ragged`.
    """

    leaders: tuple[int, ...]
    ragged: tuple[int, ...] = ()


def written(function: ir.Function) -> tuple[bool, ...]:
    writes = Effects().of_block(function.body).writes
    return tuple(ref.buffer in writes for ref in function.params)


def risky_pairs(is_written: Sequence[bool]) -> Iterator[tuple[int, int]]:
    """The parameters whose overlap would matter."""
    pairs = itertools.combinations(range(len(is_written)), 2)
    return ((a, b) for a, b in pairs if is_written[a] or is_written[b])


def overlap(a: tuple[int, int], b: tuple[int, int]) -> bool:
    return a[0] < b[1] and b[0] < a[1]


def find(
    params: Sequence[ir.Ref], is_written: Sequence[bool], spans: Sequence[tuple[int, int]]
) -> Pattern:
    """The pattern of a launch whose parameters lie at these (start, stop) addresses."""
    leaders = list(range(len(params)))
    for a, b in risky_pairs(is_written):
        if overlap(spans[a], spans[b]):
            joined = leaders[a], leaders[b]
            leaders = [min(joined) if leader in joined else leader for leader in leaders]
    kinds = [(span[0], ref.buffer.dtype) for span, ref in zip(spans, params)]
    ragged = {leader for kind, leader in zip(kinds, leaders) if kind != kinds[leader]}
    return Pattern(tuple(leaders), tuple(sorted(ragged)))


def apply(function: ir.Function, pattern: Pattern) -> ir.Function:
    """Makes each group one buffer, or marks its members volatile."""
    buffers = [ref.buffer for ref in function.params]
    new: dict[ir.Buffer, ir.Buffer] = {}
    for buffer, leader in zip(buffers, pattern.leaders):
        if leader in pattern.ragged:
            new[buffer] = dataclasses.replace(buffer, volatile=True)
        elif buffers[leader] is not buffer:
            new[buffer] = buffers[leader]
    return rewriting.renamed(function, new) if new else function

"""Which parameters share memory. A kernel is compiled for one such pattern at a time."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from pypto.analysis.effects import Effects
from pypto.ir import rewriting
from pypto.ir import tile as ir
from pypto.passes import compiler_pass
from pypto.passes.tile.strides import Spacings

Span = tuple[int, int]  # The address of the first byte, and the address after the last.


@dataclass(frozen=True)
class Pattern:
    """Each parameter's group and leader, both given as the number of their first member.

    Parameters in different groups do not overlap, unless neither is written. Within a group, those
    that start at one address and have one type share a leader, and are compiled as one buffer.
    The `constants` are the parameters whose memory the caller cannot reach, so any layout will do.
    Those with one of the `spacings` overlap only such as are the same view.
    """

    groups: tuple[int, ...]
    leaders: tuple[int, ...]
    constants: tuple[int, ...] = ()
    spacings: Spacings = ()


def written(function: ir.Function) -> tuple[bool, ...]:
    writes = Effects().of_block(function.body).writes
    return tuple(ref.buffer in writes for ref in function.params)


def overlapping(spans: Sequence[Span]) -> Iterator[tuple[int, int]]:
    """The pairs of spans that overlap. A sweep in address order does not try the other pairs."""
    unfinished: list[int] = []
    for b in sorted(range(len(spans)), key=spans.__getitem__):
        start = spans[b][0]
        unfinished = [a for a in unfinished if spans[a][1] > start]
        for a in unfinished:
            yield (a, b) if a < b else (b, a)
        unfinished.append(b)


def find(
    params: Sequence[ir.Ref],
    is_written: Sequence[bool],
    spans: Sequence[Span],
    spacings: Spacings = (),
) -> Pattern:
    """The pattern of a launch whose parameters lie at these addresses."""
    strided = {k: spacing.leader for k, spacing in enumerate(spacings) if spacing}
    pairs = [pair for pair in overlapping(spans) if strided.keys().isdisjoint(pair)]
    leaders = [strided.get(k, k) for k in range(len(params))]
    groups = list(leaders)
    for a, b in pairs:
        if (is_written[a] or is_written[b]) and groups[a] != groups[b]:
            kept, joined = sorted((groups[a], groups[b]))
            groups = [kept if group == joined else group for group in groups]
    kinds = [(group, span[0], ref.buffer.dtype) for group, span, ref in zip(groups, spans, params)]
    for a, b in pairs:
        if kinds[a] == kinds[b]:
            leaders[b] = min(leaders[b], a)
    return Pattern(tuple(groups), tuple(leaders), spacings=spacings)


@compiler_pass
def apply(function: ir.Function, pattern: Pattern) -> ir.Function:
    """Gives the parameters of each leader one buffer, which knows the others in its group."""
    if len(set(pattern.groups)) == len(pattern.groups):
        return function
    buffers = {
        k: dataclasses.replace(function.params[k].buffer) for k in sorted({*pattern.leaders})
    }
    members = defaultdict(list)
    for leader, buffer in buffers.items():
        members[pattern.groups[leader]].append(buffer)
    for leader, buffer in buffers.items():
        buffer.overlaps = tuple(x for x in members[pattern.groups[leader]] if x is not buffer)
    new = {ref.buffer: buffers[leader] for ref, leader in zip(function.params, pattern.leaders)}
    return rewriting.renamed(function, new)

"""Merges neighbouring nests over one box, so that values are used again from registers."""

import dataclasses
from collections import Counter
from collections.abc import Sequence

from pypto.analysis import effects, footprint
from pypto.ir import nests, rewriting, scalar
from pypto.ir import tile as ir
from pypto.ir.prover import at_most
from pypto.passes import compiler_pass
from pypto.passes.bufferize import elements

_MAX_OUTPUTS = 4  # more would run out of registers, and make equal nests rarer
_REACH = 12  # A reduction moves up past at most so many statements.
_LONG_GATHER = 2**14  # elements
_MAX_HEIGHT = 96  # of a value that is forwarded


@compiler_pass
def run(program: nests.Program) -> nests.Program:
    body = _merged(program.body)
    users = Counter(buffer for node in ir.walk(body) for buffer in set(nests.buffers(node)))
    users.update(ref.buffer for ref in program.params)
    body = rewriting.expanded(body, lambda node: [_without_temporaries(node, users)])
    return dataclasses.replace(program, body=body)


def _merged(block: Sequence[ir.Node]) -> list[ir.Node]:
    out: list[ir.Node] = []
    for node in block:
        first = out[-1] if out else None
        if (
            isinstance(first, nests.Nest)
            and isinstance(node, nests.Nest)
            and (both := _joined(first, node))
        ):
            out[-1] = both
        elif not (isinstance(node, nests.Nest) and _join_earlier(out, node)):
            out.append(rewriting.with_blocks(node, _merged))
    return out


def _join_earlier(block: list[ir.Node], nest: nests.Nest) -> bool:
    """Tries to move a reduction up into one along the same axis, which has its input at hand."""
    if nest.along is None:
        return False
    used, written = set(nests.buffers(nest)), {access.buffer for access in nests.targets(nest)}
    for k in reversed(range(len(block))[-_REACH:]):
        other = block[k]
        if not isinstance(other, nests.Nest | nests.Let | ir.Check):
            return False
        if isinstance(other, nests.Let) and other.sym in effects.syms_used(nest):
            return False
        theirs = nests.buffers(other)
        if any(buffer.volatile for buffer in (*theirs, *used)):
            return False
        if written.isdisjoint(theirs) and all(x.buffer not in used for x in nests.targets(other)):
            continue
        if isinstance(other, nests.Nest) and other.along == nest.along:
            if both := _joined(other, nest):
                block[k] = both
            return both is not None
        return False
    return False


def _joined(first: nests.Nest, second: nests.Nest) -> nests.Nest | None:
    if isinstance(first, nests.Contraction) or isinstance(second, nests.Contraction):
        return None
    outputs = first.outputs + second.outputs
    alongs = {first.along, second.along} - {None}
    if len(first.axes) != len(second.axes) or len(outputs) > _MAX_OUTPUTS or len(alongs) > 1:
        return None
    if any(out.target.lookups for out in outputs):
        return None
    # A scan along the rows has its own way of using vectors, which would slow the rest down.
    if len(first.axes) - 1 in alongs and any(out.mode == "scan" for out in outputs):
        return None
    if first.axes != second.axes:
        if wider := _widened(second, first.axes):
            second = wider
        elif wider := _widened(first, second.axes):
            first = wider
        else:
            return None
    both = dataclasses.replace(
        first, outputs=first.outputs + second.outputs, along=next(iter(alongs), None)
    )
    fetches, targets = nests.fetches(both), nests.targets(both)
    # Threads can share a long gather only while it is no part of a reduction along its one axis.
    is_long = len(both.axes) == 1 and both.axes[0].capacity > _LONG_GATHER
    if is_long and first.along != second.along and any(access.lookups for access in fetches):
        return None
    fit = not any(access.buffer.volatile for access in (*fetches, *targets)) and all(
        out.mode != "reduce" and _keeps_order(out.target, access, both.axes)
        for out in both.outputs
        for access in (*fetches, *targets)
        if access.buffer is out.target.buffer and access is not out.target
    )
    return both if fit else None


def _widened(nest: nests.Nest, axes: tuple[nests.Axis, ...]) -> nests.Nest | None:
    """`nest` over a box with more rows, in which it does nothing.

    Each tensor has a dynamic length of its own, so a store seldom has the very rows of its value.
    """
    limits = []
    for k, (own, axis) in enumerate(zip(nest.axes, axes)):
        if own.lo is not axis.lo or not at_most(own.hi, axis.hi):
            return None
        if own.hi is not axis.hi:
            if own.capacity != axis.capacity or k in (nest.along, len(axes) - 1):
                return None
            if own.hi.value is not None:
                return None
            limits.append(nests.Limit(axis.index.expr, scalar.maximum(own.hi, 0)))
    indices = {own.index: axis.index.expr for own, axis in zip(nest.axes, axes)}

    def guarded(value: nests.Value) -> nests.Value:
        value = rewriting.substituted(value, indices)
        if isinstance(value, nests.Access):
            return dataclasses.replace(value, limits=(*value.limits, *limits))
        return value

    return dataclasses.replace(rewriting.Rewriter(guarded).nest(nest), axes=axes)


def _keeps_order(target: nests.Access, other: nests.Access, axes: Sequence[nests.Axis]) -> bool:
    """Whether `other` meets `target` only at the point that writes it, or not at all."""
    return footprint.coincide(target, other) or not footprint.may_overlap(
        [footprint.of_access(target, axes)], [footprint.of_access(other, axes)]
    )


def _without_temporaries(node: ir.Node, users: Counter[ir.Buffer]) -> ir.Node:
    """Drops each store that only later outputs of the same nest read."""
    if not isinstance(node, nests.Nest):
        return node
    written = Counter(out.target.buffer for out in node.outputs)
    for k in range(len(node.outputs) - 1):
        target, value, combine, mode = node.outputs[k]
        if (
            (combine and mode != "scan")
            or target.limits
            or users[target.buffer] > 1
            or written[target.buffer] > 1
        ):
            continue
        earlier = nests.fetches(nests.Nest((), node.outputs[: k + 1]))
        if any(x.buffer is target.buffer for x in earlier):
            continue
        reads = [x for x in nests.fetches(node) if x.buffer is target.buffer]
        if not all(footprint.coincide(target, x) for x in reads):
            continue
        sources = (x.buffer for x in nests.values([value]) if isinstance(x, nests.Access))
        if mode == "store" and written.keys().isdisjoint(sources) and _is_shallow(value):
            return _without_temporaries(_forwarded(node, k), users)
        if mode == "scan":
            node = _in_one_row(node, target.buffer)
    return node


def _is_shallow(value: nests.Value) -> bool:
    """Whether it may become part of another value, and the passes still recurse through that."""
    level = {value}
    for _ in range(_MAX_HEIGHT):
        level = {x for parent in level for x in nests.sources(parent)}
    return not level


def _in_one_row(nest: nests.Nest, buffer: ir.Buffer) -> nests.Nest:
    """A scan must store its totals, but each step may overwrite the last to spare the cache."""
    assert nest.along is not None
    step = nest.axes[nest.along].index

    def overwritten(value: nests.Value) -> nests.Value:
        if isinstance(value, nests.Access) and value.buffer is buffer:
            return dataclasses.replace(value, offset=value.offset.split(step)[1])
        return value

    return rewriting.Rewriter(overwritten).nest(nest)


def _forwarded(nest: nests.Nest, k: int) -> nests.Nest:
    """`nest` with the value of output `k` in place of each read of its target."""
    out = nest.outputs[k]

    def forward(value: nests.Value) -> nests.Value:
        if isinstance(value, nests.Access) and value.buffer is out.target.buffer:
            return elements.limited(rewriter(out.value), value.limits)
        return value

    rewriter = rewriting.Rewriter(forward)
    return rewriter.nest(
        dataclasses.replace(nest, outputs=nest.outputs[:k] + nest.outputs[k + 1 :])
    )

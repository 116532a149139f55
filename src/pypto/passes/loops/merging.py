"""Merges neighbouring nests over one box, so that values are used again from registers."""

import dataclasses
import math
from collections import Counter
from collections.abc import Sequence

from pypto.ir import nests, rewriting, scalar
from pypto.ir import tile as ir
from pypto.ir.expr import Expr
from pypto.ir.prover import at_most
from pypto.passes import compiler_pass
from pypto.passes.bufferize import elements

_MAX_OUTPUTS = 4  # more would run out of registers, and make equal nests rarer
_LONG_GATHER = 2**14  # elements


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
        else:
            out.append(rewriting.with_blocks(node, _merged))
    return out


def _joined(first: nests.Nest, second: nests.Nest) -> nests.Nest | None:
    outputs = first.outputs + second.outputs
    alongs = {first.along, second.along} - {None}
    if len(first.axes) != len(second.axes) or len(outputs) > _MAX_OUTPUTS or len(alongs) > 1:
        return None
    if any(out.target.lookups or out.mode == "scan" for out in outputs):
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
        _in_step(out, access) or (out.mode == "store" and _apart(out.target, access, both.axes))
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


def _in_step(out: nests.Output, access: nests.Access) -> bool:
    """Whether each point touches only the element that it has written or will write itself."""
    same = access.offset is out.target.offset and access.dtype is out.target.dtype
    return same and out.mode == "store" and not access.lookups


def _apart(a: nests.Access, b: nests.Access, axes: Sequence[nests.Axis]) -> bool:
    """Whether two accesses keep to different columns, such as halves or alternate elements."""
    gap = (a.offset - b.offset).value
    if gap is None or b.lookups:
        return False
    steps = nests.affine(a.offset, [axis.index for axis in axes])[1]
    span = max(a.dtype.size, b.dtype.size)
    for k in range(len(axes), -1, -1):
        # The axes from `k` on stay within `span` bytes, and the others move by whole periods.
        period = math.gcd(*map(_common_factor, steps[:k]))
        if min(gap % period, -gap % period) >= span if period else abs(gap) >= span:
            return True
        if not k or steps[k - 1].value is None:
            break
        span += abs(steps[k - 1].const) * max(axes[k - 1].hi.hi - axes[k - 1].lo.lo - 1, 0)
    return False


def _common_factor(e: Expr) -> int:
    return math.gcd(e.const, *(coefficient for _, coefficient in e.terms))


def _without_temporaries(node: ir.Node, users: Counter[ir.Buffer]) -> ir.Node:
    """Drops each store that only later outputs of the same nest read."""
    if not isinstance(node, nests.Nest):
        return node
    written = Counter(out.target.buffer for out in node.outputs)
    for k, (target, value, combine, _) in enumerate(node.outputs[:-1]):
        if combine or target.limits or users[target.buffer] > 1 or written[target.buffer] > 1:
            continue
        earlier = nests.fetches(nests.Nest((), node.outputs[: k + 1]))
        sources = (x.buffer for x in nests.values([value]) if isinstance(x, nests.Access))
        if any(x.buffer is target.buffer for x in earlier) or not written.keys().isdisjoint(
            sources
        ):
            continue
        if all(
            _in_step(node.outputs[k], x) for x in nests.fetches(node) if x.buffer is target.buffer
        ):
            return _without_temporaries(_forwarded(node, k), users)
    return node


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

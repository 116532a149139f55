"""Gives the parameters that are not contiguous their strides, which become further `dims`.

It is the last tile pass: the others reason about elements, wherever those lie. A parameter is
copied to a local, and back if it is written, if its last axis is not dense or the kernel reshapes
it in a way that no strides express.
"""

import dataclasses
import enum
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from pypto.ir import remarks, rewriting
from pypto.ir import tile as ir
from pypto.ir.expr import ONE, ZERO, Expr, Sym
from pypto.ir.scalar import product
from pypto.passes import compiler_pass


class Step(enum.IntEnum):
    """Where the stride of an axis comes from."""

    DENSE = 0  # It steps over the whole of the next axis, or over one element if it is the last.
    GIVEN = 1  # The launch gives it.
    UNIT = 2  # It is 1, as in a transposed tensor.


class Spacing(NamedTuple):
    """How an argument lies in memory, without the numbers, which may change between calls."""

    steps: tuple[Step, ...]
    leader: int  # the first parameter that is the same view. Only its strides are given.


Spacings = tuple[Spacing | None, ...]  # for each parameter, or empty if all are contiguous


class _Run(NamedTuple):
    """Axes that together hold `count` evenly spaced elements."""

    count: Expr  # type: ignore[assignment]
    stride: Expr


def signature(
    function: ir.Function, spacings: Spacings
) -> tuple[tuple[ir.Ref, ...], tuple[Sym, ...]]:
    """The parameters with their strides, and the `dims` with a symbol for each that is given."""
    params, dims = list(function.params), list(function.dims)
    for k, (ref, spacing) in enumerate(zip(function.params, spacings)):
        if spacing:
            steps = params[spacing.leader].steps or _strides(ref, spacing, dims)
            params[k] = ir.Ref(ref.buffer, ref.shape, steps)
    return tuple(params), tuple(dims)


@compiler_pass
def run(function: ir.Function, spacings: Spacings) -> ir.Function:
    if not spacings:
        return function
    params, dims = signature(function, spacings)
    layouts: dict[ir.Buffer, list[list[_Run]]] = defaultdict(list)
    for ref, spacing in zip(params, spacings):
        if spacing:
            layouts[ref.buffer].append(_runs(ref.shape, params[spacing.leader]))
    views: dict[ir.Ref, ir.Ref] = {}
    copied = {ref.buffer: _local(ref) for ref in params if ref.steps and ref.steps[-1] is not ONE}
    for node in ir.walk(function.body):
        if isinstance(node, ir.Load | ir.Store | ir.Scatter) and node.ref.buffer in layouts:
            buffer, shape = node.ref.buffer, node.ref.shape
            if found := next(filter(None, (_viewed(x, shape) for x in layouts[buffer])), None):
                views[node.ref] = ir.Ref(buffer, shape, found)
            elif buffer not in copied:
                copied[buffer] = _local(node.ref)
                remarks.note("copied", node.position, buffer)
    body = rewriting.renamed(function, copied, views).body
    for buffer, local in copied.items():
        there = next(ref for ref in params if ref.buffer is buffer)
        here, uses = ir.Ref(local, there.shape), ir.accesses(function.body, buffer)
        writes = [node for node in uses if not isinstance(node, ir.Load)]
        # The copies count as the work of the first line that needs them, and of the last.
        back = _copy(here, there, writes[-1].position) if writes else []
        copy = _copy(there, here, uses[0].position) if uses else []
        body = [ir.Alloc(here), *copy, *body, *back]
    return dataclasses.replace(function, params=params, dims=dims, body=body)


def _strides(ref: ir.Ref, spacing: Spacing, dims: list[Sym]) -> tuple[Expr, ...]:
    """Adds a symbol to `dims` for each that is given, innermost first."""
    strides, end = list(ref.strides), ONE
    for axis, step in reversed(list(enumerate(spacing.steps))):
        if step is Step.GIVEN:
            dense = None if Step.UNIT in spacing.steps else strides[axis]
            dims.append(ir.Stride(f"{ref.buffer.name}.stride({axis})", dense))
            end = dims[-1].expr
        strides[axis] = ONE if step is Step.UNIT else end
        end = strides[axis] * ref.shape[axis]
    return tuple(strides)


def _runs(shape: Sequence[Expr], leader: ir.Ref) -> list[_Run]:
    """Innermost first. `shape` is that of `leader`, perhaps under other names."""
    runs, end = list[_Run](), None
    for size, same, stride in reversed(list(zip(shape, leader.shape, leader.strides))):
        if size is ONE:
            continue
        if stride is end:
            runs[-1] = _Run(runs[-1].count * size, runs[-1].stride)
        else:
            runs.append(_Run(size, stride))
        end = stride * same
    return runs or [_Run(ONE, ONE)]


def _viewed(runs: Sequence[_Run], shape: Sequence[Expr]) -> tuple[Expr, ...] | None:
    """The strides of the same elements in another shape, if none of its axes crosses a gap.

    The outermost run takes all the axes that are left, since no layout reaches past its buffer.
    """
    strides, (current, *outer), inner = list[Expr](), runs, list[Expr]()
    for size in reversed(shape):
        if outer and size is not ONE and product(inner) is current.count:
            (current, *outer), inner = outer, []
        strides.append(current.stride * product(inner))
        inner.append(size)
    return None if outer else tuple(reversed(strides))


def _local(ref: ir.Ref) -> ir.Buffer:
    return ir.Buffer(ref.buffer.name, ref.buffer.dtype, ref.buffer.size)


def _copy(source: ir.Ref, target: ir.Ref, at: ir.Position | None) -> list[ir.Node]:
    origin = (ZERO,) * len(source.shape)
    load = ir.Load(
        source.buffer.dtype, source.capacity, source.shape, (), source, origin, position=at
    )
    return [load, ir.Store(target, origin, load, position=at)]

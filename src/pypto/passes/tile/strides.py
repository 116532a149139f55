"""Gives the parameters that are not contiguous their strides, which become further `dims`.

It is the last tile pass: the others reason about elements, wherever those lie. A parameter that the
kernel reshapes in a way that no strides express is copied to a local, and back if it is written.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from pypto.analysis.effects import Effects
from pypto.ir import remarks, rewriting
from pypto.ir import tile as ir
from pypto.ir.expr import ONE, ZERO, Expr, Sym
from pypto.ir.scalar import product
from pypto.passes import compiler_pass

MAX_STRIDE = 2**48  # No process has so many addresses.


class Spacing(NamedTuple):
    """How an argument lies in memory, without the numbers, so that they may change between calls.

    `axes` go outwards from the last one, and leave out those that are always of length 1. Each
    starts where the one before it ends, unless it has a gap: then the launch gives a number for it.
    That is the stride, or the length of the gap if the axes are `nested`, which lets the prover see
    that the rows of an output lie apart.
    """

    axes: tuple[int, ...]
    gaps: tuple[bool, ...]
    nested: bool
    leader: int  # the first parameter that is the same view. Only that one gets numbers.


Spacings = tuple[Spacing | None, ...]  # for each parameter, or empty if all are contiguous


class _Run(NamedTuple):
    """Axes that together hold `count` evenly spaced elements."""

    count: Expr  # type: ignore[assignment]
    stride: Expr


def signature(
    function: ir.Function, spacings: Spacings
) -> tuple[tuple[ir.Ref, ...], tuple[Sym, ...]]:
    """The parameters with their strides, and the `dims` with a symbol for each gap."""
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
    copied: dict[ir.Buffer, ir.Buffer] = {}
    for node in ir.walk(function.body):
        if isinstance(node, ir.Load | ir.Store | ir.Scatter) and node.ref.buffer in layouts:
            buffer, shape = node.ref.buffer, node.ref.shape
            if found := next(filter(None, (_viewed(x, shape) for x in layouts[buffer])), None):
                views[node.ref] = ir.Ref(buffer, shape, found)
            elif buffer not in copied:
                copied[buffer] = ir.Buffer(buffer.name, buffer.dtype, buffer.size)
                remarks.note("copied", node.position, buffer)
    body = rewriting.renamed(function, copied, views).body
    written = Effects().of_block(function.body).writes
    for buffer, local in copied.items():
        there = next(ref for ref in params if ref.buffer is buffer)
        here = ir.Ref(local, there.shape)
        back = _copy(here, there) if buffer in written else []
        body = [ir.Alloc(here), *_copy(there, here), *body, *back]
    return dataclasses.replace(function, params=params, dims=dims, body=body)


def _strides(ref: ir.Ref, spacing: Spacing, dims: list[Sym]) -> tuple[Expr, ...]:
    """Adds a symbol to `dims` for each gap."""
    strides, end = [ZERO] * len(ref.shape), ONE
    for axis, has_gap in zip(spacing.axes, spacing.gaps):
        strides[axis] = end
        if has_gap:
            dims.append(number := Sym(f"{ref.buffer.name}.step{axis}", 0, MAX_STRIDE))
            number.scale = 1  # It appears only in addresses, which cannot overflow.
            strides[axis] = number.expr + (end if spacing.nested else ZERO)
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


def _copy(source: ir.Ref, target: ir.Ref) -> list[ir.Node]:
    origin = (ZERO,) * len(source.shape)
    load = ir.Load(source.buffer.dtype, source.capacity, source.shape, (), source, origin)
    return [load, ir.Store(target, origin, load)]

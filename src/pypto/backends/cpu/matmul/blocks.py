"""Strip-mining: cuts an axis of a contraction into blocks, with a loop over them."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from pypto.backends.cpu.matmul import operands
from pypto.backends.cpu.matmul.scopes import Scopes
from pypto.ir import nests, scalar
from pypto.ir.expr import ZERO, Expr, Sym


class Block(NamedTuple):
    """The part of a contraction that one iteration of `loops` computes."""

    node: nests.Contraction
    loops: nests.Axes = ()


def with_axes(
    node: nests.Contraction,
    batch: nests.Axes | None = None,
    m: nests.Axis | None = None,
    k: nests.Axes | None = None,
    n: nests.Axes | None = None,
) -> nests.Contraction:
    outer, k = (*(node.batch if batch is None else batch), m or node.m), k or node.k
    axes = (*outer, *k, *(n or node.n))
    return dataclasses.replace(node, axes=axes, along=len(outer), k_digits=len(k))


def with_factors(node: nests.Contraction, a: nests.Value, b: nests.Value) -> nests.Contraction:
    term = nests.Apply(node.total.dtype, "dot", (a, b))
    return dataclasses.replace(node, outputs=(node.outputs[0]._replace(value=term),))


@contextmanager
def batches(scopes: Scopes, node: nests.Contraction) -> Iterator[nests.Contraction]:
    with ExitStack() as loops:
        while node.batch:
            node, _, _ = loops.enter_context(_strip_mined(scopes, node, node.batch[0], 1))
            node = with_axes(node, batch=node.batch[1:])
        yield node


@contextmanager
def rows(scopes: Scopes, node: nests.Contraction, most: int) -> Iterator[nests.Contraction]:
    if node.m.capacity <= most:
        yield node
        return
    with _strip_mined(scopes, node, node.m, _even(node.m.capacity, most, 1)) as (part, _, _):
        yield part


@contextmanager
def columns(scopes: Scopes, node: nests.Contraction, most: int, multiple: int) -> Iterator[Block]:
    """Blocks have about `most` columns, and a `multiple` of them if that costs little."""
    with _cut(scopes, node, lambda x: x.n, most, multiple) as block:
        yield block


@contextmanager
def depths(scopes: Scopes, node: nests.Contraction, most: int, multiple: int) -> Iterator[Block]:
    """Blocks start at a `multiple` along K, and run in order. An empty sum has one block."""
    with _cut(scopes, node, lambda x: x.k, most, multiple) as block:
        yield block


def is_cut(digits: nests.Axes, most: int) -> bool:
    """A block may be a little too large, rather than leave a small one over."""
    return nests.capacity(digits) > most + most // 4


@contextmanager
def _cut(
    scopes: Scopes,
    node: nests.Contraction,
    side: Callable[[nests.Contraction], nests.Axes],
    most: int,
    multiple: int,
) -> Iterator[Block]:
    counters: list[nests.Axis] = []
    with ExitStack() as loops:
        while is_cut(side(node), most):
            outer, *inner = side(node)
            weight, is_sum = nests.capacity(inner), outer in node.k
            unit = multiple // math.gcd(weight, multiple)
            # Columns need not be a multiple, which only saves work.
            unit = unit if is_sum or unit * weight <= 2 * most else 1
            step = _even(outer.capacity, max(most // weight, 1), unit)
            if step >= outer.capacity > 1:
                break
            node, outer, counter = loops.enter_context(_strip_mined(scopes, node, outer, step))
            counters.append(counter)
            if step > 1 or not inner:
                break
            # The next digit takes the place of this one, which is 0 if it has a value at all.
            first = inner[0]._replace(hi=inner[0].hi * outer.hi)
            digits = (first, *inner[1:])
            node = with_axes(node, k=digits) if is_sum else with_axes(node, n=digits)
        yield Block(node, tuple(counters))


def _even(length: int, most: int, unit: int) -> int:
    """A multiple of `unit` that cuts `length` into nearly equal parts of about `most`."""
    size = -(-length // -(-length // most))
    return -(-size // unit) * unit


@contextmanager
def _strip_mined(
    scopes: Scopes, node: nests.Contraction, axis: nests.Axis, step: int
) -> Iterator[tuple[nests.Contraction, nests.Axis, nests.Axis]]:
    """Opens the loop, and gives the contraction in it, the part of `axis`, and the counter."""
    is_sum, count = axis in node.k, scalar.ceil_divide(axis.hi, step)
    count = scalar.maximum(count, 1) if is_sum else count
    counter = nests.counting("block", -(-axis.capacity // step), count)
    first = counter.index.expr * step
    part, values = _part(axis, first, step)
    inner = dataclasses.replace(node, axes=tuple(part if x is axis else x for x in node.axes))
    if node.epilogue and not is_sum:
        inner.epilogue = _part_of_epilogue(node, axis, first, step)
    inner = operands.specialiser(values).nest(inner)
    with scopes.repeating(nests.For(counter.index, count, [], not is_sum)):
        yield inner, part, counter


def _part(axis: nests.Axis, first: Expr, step: int) -> tuple[nests.Axis, dict[Sym, Expr]]:
    part = nests.counting(axis.index.name, step, scalar.minimum(axis.hi - first, step))
    return part, {axis.index: first + (part.index.expr if step > 1 else ZERO)}


def _part_of_epilogue(
    node: nests.Contraction, axis: nests.Axis, first: Expr, step: int
) -> nests.Nest | None:
    """The epilogue has an axis with the stride of `axis`, or else one for all digits of N."""
    nest, stride = node.epilogue, node.total.stride(axis).const
    assert nest
    read = next(x for x in nests.fetches(nest) if x.buffer is node.total.buffer)
    finer = [x for x in nest.axes if x.capacity > 1 and 0 < read.stride(x).const <= stride]
    if axis.capacity == 1 or not finer:
        return nest
    own = max(finer, key=lambda x: read.stride(x).const)
    scale = stride // read.stride(own).const
    part, values = _part(own, first * scale, step * scale)
    axes = tuple(part if x is own else x for x in nest.axes)
    return operands.specialiser(values).nest(dataclasses.replace(nest, axes=axes))

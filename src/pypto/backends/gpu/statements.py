"""The kinds of nest that only this back end knows, and questions about any statement."""

from collections.abc import Sequence
from dataclasses import dataclass

from pypto.ir import nests
from pypto.ir import tile as ir
from pypto.ir.expr import Expr
from pypto.ir.prover import at_most
from pypto.ir.types import power_of_two


@dataclass(eq=False, slots=True)
class Permutation(nests.Nest):
    """A scatter whose points never collide."""


def top(axis: nests.Axis) -> int:
    """A bound above the index."""
    return max(min(axis.index.hi + 1, axis.hi.interval[1]), 1)


def span(axis: nests.Axis) -> int:
    """A power of two that the number of points never exceeds."""
    length = power_of_two(top(axis) - max(axis.lo.interval[0], 0))
    while axis.lo.value is None and length > 1 and at_most(axis.hi, axis.lo + length // 2):
        length //= 2
    return length


def strides(nest: ir.Node, access: nests.Access) -> dict[int, Expr]:
    """By position, for the axes that move the address."""
    axes = nest.axes if isinstance(nest, nests.Nest) else ()
    found = ((k, access.offset.split(x.index)[0]) for k, x in enumerate(axes) if top(x) > 1)
    return {k: stride for k, stride in found if stride.value != 0}


def locals_of(block: Sequence[ir.Node]) -> set[ir.Buffer]:
    return {b for node in ir.walk(block) if isinstance(node, nests.For) for b in node.locals}

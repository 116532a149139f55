"""The kinds of nest that only this back end knows, and questions about any statement."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from pypto.ir import nests
from pypto.ir import tile as ir
from pypto.ir.expr import Expr, Sym
from pypto.ir.prover import at_most


@dataclass(eq=False, slots=True)
class Product(nests.Nest):
    """A matmul: its last axes are M, K and N, and it sums an `Apply` of "dot" along K."""

    accumulates: bool = False  # adds the sum to the target

    @property
    def factors(self) -> tuple[nests.Value, ...]:
        value = self.outputs[0].value
        assert isinstance(value, nests.Apply)
        return value.operands


@dataclass(eq=False, slots=True)
class Permutation(nests.Nest):
    """A scatter whose points never collide."""


def power_of_two(n: int) -> int:
    """The least that is at least `n`."""
    return 1 << max(n - 1, 0).bit_length()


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


def reads(node: ir.Node) -> list[nests.Access]:
    """The fetches, and a target that is combined with."""
    found = nests.fetches(node)
    if isinstance(node, nests.Nest):
        (out,) = node.outputs
        if node.accumulates if isinstance(node, Product) else out.mode == "store" and out.combine:
            found.append(out.target)
    return found


def buffers_read(block: Sequence[ir.Node]) -> set[ir.Buffer]:
    return {access.buffer for node in ir.walk(block) for access in reads(node)}


def buffers_written(block: Sequence[ir.Node]) -> set[ir.Buffer]:
    return {access.buffer for node in ir.walk(block) for access in nests.targets(node)}


def value_syms(roots: Sequence[nests.Value]) -> set[Sym]:
    return {sym for e in _value_expressions(roots) for sym in e.syms}


def _value_expressions(roots: Sequence[nests.Value]) -> Iterator[Expr]:
    for value in nests.values(roots):
        if isinstance(value, nests.Index):
            yield value.expr
        elif isinstance(value, nests.Within):
            yield from value.limit
        elif isinstance(value, nests.Access):
            yield value.offset
            yield from (e for limit in value.limits for e in limit)
            yield from (e for lookup in value.lookups for e in lookup[1:])


def syms_used(node: ir.Node) -> set[Sym]:
    """By the node itself, not by those nested in it."""
    found = list(ir.scalars(node))
    if isinstance(node, nests.Nest):
        found += (e for axis in node.axes for e in axis[1:])
    elif isinstance(node, nests.HostCall):
        found += (e for ref, box in zip(node.tiles, node.valid) for e in (*ref.shape, *box))
    own = value_syms([*nests.operands(node), *nests.targets(node)])
    return own.union(*(e.syms for e in found))


def syms_defined(block: Sequence[ir.Node]) -> set[Sym]:
    nodes = ir.walk(block)
    found = (node.sym if isinstance(node, nests.Let) else ir.defined(node) for node in nodes)
    return {sym for sym in found if sym}


def locals_of(block: Sequence[ir.Node]) -> set[ir.Buffer]:
    return {b for node in ir.walk(block) if isinstance(node, nests.For) for b in node.locals}

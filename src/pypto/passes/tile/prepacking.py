"""Lays out constant weights in the strips that a matmul reads fastest.

    w: F16[64, 256]                          w: F16[4, 128, 16, 2]
    b = load w[32 * i, 0], [32, 256]    ->   s = load w[2 * i, 0, 0, 0], [2, 128, 16, 2]
    c = matmul a, transpose b                b = reshape (transpose s, [0, 2, 1, 3]), [32, 256]
                                             c = matmul a, transpose b

Only the parameters that a launch gets from `pypto.prepack` are constant, and it converts them to
the layout that their buffers name. Any other use of one leaves it in the plain layout.
"""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

from pypto.analysis import weights
from pypto.analysis.weights import Role, Use
from pypto.ir import rewriting, scalar
from pypto.ir import tile as ir
from pypto.ir.builder import Builder
from pypto.ir.expr import ZERO, Expr, expr
from pypto.ir.tile import STRIP_COLUMNS, STRIP_WORD_BYTES, Strips
from pypto.ir.types import Type
from pypto.passes import compiler_pass


def is_worthwhile(strips: Strips, dtype: Type, use: Use) -> bool:
    """Whether strips are faster than the plain layout, for weights that are used in this way."""
    # An integer may hold several codes, but what is shared more widely is a scale or an offset.
    if use.repeats > (4 * dtype.size if dtype.is_integer else 1):
        return False
    # So narrow a matrix would be mostly padding.
    if strips.columns is not None and strips.columns < STRIP_COLUMNS:
        return False
    # Codes with scales are decoded best along K, where a whole vector has one scale.
    is_decoded = dtype.is_integer and use.is_float and use.is_scaled
    return not (strips.is_along_k and is_decoded)


@compiler_pass
def run(function: ir.Function, constants: Collection[int]) -> ir.Function:
    """`constants` are the positions of the parameters whose layout is free."""
    if not constants:
        return function
    uses, loads = weights.uses(function), defaultdict(list)
    for node in ir.walk(function.body):
        if isinstance(node, ir.Load):
            loads[node.ref.buffer].append(node)
    params, plans = list(function.params), dict[ir.Node, tuple[_Plan, ir.Buffer]]()
    for position in constants:
        ref = params[position]
        own = loads[ref.buffer]
        found = {load: plan for load in own if (plan := _plan(load, ref, uses.get(load, ())))}
        if len(found) == len(own) and len({plan.strips for plan in found.values()}) == 1:
            plan = found[own[0]]
            shape = plan.counts(own[0].ref.shape)
            size = scalar.product(shape).value
            buffer = dataclasses.replace(ref.buffer, size=size, strips=plan.strips)
            params[position] = ir.Ref(buffer, shape)
            plans |= {load: (plan, buffer) for load, plan in found.items()}
    renewed: dict[object, ir.Tile] = {}

    def expand(node: ir.Node) -> list[ir.Node]:
        if isinstance(node, ir.Load) and node in plans:
            nodes = _from_strips(node, *plans[node])
        else:
            nodes = [ir.remapped(node, lambda x: renewed.get(x, x))]
        if isinstance(nodes[-1], ir.Tile):
            renewed[node] = nodes[-1]
        return nodes

    body = rewriting.expanded(function.body, expand)
    return dataclasses.replace(function, params=tuple(params), body=body)


class _Plan(NamedTuple):
    """How the axes of a load map onto strips."""

    strips: Strips
    order: Sequence[int]  # the axes, outermost first: those of the batch, then N's, then K's
    runs: dict[int, int]  # the innermost axes of N and of K, each with the length of its run

    def counts(self, sizes: Sequence[Expr]) -> tuple[Expr, ...]:
        """A box of these sizes, as whole runs in the order of the strips."""
        outer = (_runs(sizes[axis], self.runs.get(axis, 1)) for axis in self.order)
        return (*outer, *map(expr, self.runs.values()))


def _runs(size: Expr, run: int) -> Expr:
    exact = scalar.exact_divide(size, run)
    return scalar.ceil_divide(size, run) if exact is None else exact


def _plan(load: ir.Load, parameter: ir.Ref, uses: Collection[Use]) -> _Plan | None:
    """None unless the load is better off with strips, and begins at a whole run."""
    shape, size = load.ref.shape, load.dtype.size
    is_whole = scalar.product(shape) is scalar.product(parameter.shape)
    has_strides = all(length.value for length in shape[1:])
    if (
        not (uses and is_whole and has_strides)
        or size > STRIP_WORD_BYTES
        or ir.UNBOUNDED in load.shape
    ):
        return None
    if not (sides := _sides(load.ref, uses)):
        return None
    n, k = sides
    columns, depth = (scalar.product(shape[axis] for axis in side).value for side in sides)
    if not depth:
        return None
    runs = {n[-1]: STRIP_COLUMNS, k[-1]: STRIP_WORD_BYTES // size}
    for side, run in zip(sides, runs.values()):
        # Only the end of the whole side is padded, so an inner axis must hold whole runs.
        is_ragged = len(side) > 1 and scalar.exact_divide(shape[side[-1]], run) is None
        if is_ragged or scalar.exact_divide(load.offsets[side[-1]], run) is None:
            return None
    strips = Strips(size, columns, depth, is_along_k=n < k)
    batch = [axis for axis in range(len(shape)) if axis not in (*n, *k)]
    is_faster = all(is_worthwhile(strips, load.dtype, use) for use in uses)
    return _Plan(strips, [*batch, *n, *k], runs) if is_faster else None


def _sides(ref: ir.Ref, uses: Collection[Use]) -> tuple[list[int], list[int]] | None:
    """The axes of N and those of K, if the layout is a batch of [N, K] or of [K, N] matrices.

    An axis that the load takes one element of has no role. It is a batch axis if it comes before
    both sides, and belongs to the second side if it comes after the first.
    """
    roles = [{use.roles[axis] for use in uses} - {None} for axis in range(len(ref.shape))]
    n, k = ([axis for axis, own in enumerate(roles) if role in own] for role in (Role.N, Role.K))
    if not (n and k):
        return None
    first, second = sorted([n, k])
    start, middle = first[0], first[-1] + 1
    if second[0] < middle or any(Role.BATCH in own for own in roles[start:]):
        return None
    axes = [axis for axis, size in enumerate(ref.shape) if axis >= start and size.value != 1]
    outer, inner = [a for a in axes if a < middle], [a for a in axes if a >= middle]
    if not (outer and inner):
        return None
    return (outer, inner) if first is n else (inner, outer)


def _from_strips(load: ir.Load, plan: _Plan, buffer: ir.Buffer) -> list[ir.Node]:
    """The nodes that give the same tile from the strips. It is the last of them."""
    build, rank = Builder(), len(load.shape)
    offsets = [*plan.counts(load.offsets)[:rank], ZERO, ZERO]
    shape = [count.const for count in plan.counts(list(map(expr, load.shape)))]
    tile = build.load(
        ir.Ref(buffer, plan.counts(load.ref.shape)), offsets, shape, plan.counts(load.valid)
    )
    # Each run goes back behind the axis that counts such runs.
    places = [[plan.order.index(axis)] for axis in range(rank)]
    for place, axis in enumerate(plan.runs, rank):
        places[axis].append(place)
    tile = build.transpose(tile, [place for group in places for place in group])
    padded = [math.prod(shape[place] for place in group) for group in places]
    tile = build.reshape(tile, padded, load.valid)
    if tile.shape != load.shape:
        build.window(tile, [0] * rank, load.shape, load.valid)
    for node in build.root.nodes:
        node.position = load.position
    return build.root.nodes

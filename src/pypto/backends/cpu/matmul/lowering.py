"""Replaces each contraction by loops over its blocks, nests that pack, and calls of a kernel.

    contraction m, k, n: t = sum(a * b); epilogue: out = f(t)

    if m > 16: the blocks of `blocked`
    if m <= 16:
        parallel for each block of N:
            stream: totals = sum(a * b)
            nest: out = f(totals)

A route is left out if it cannot be wanted. If B is the same in each iteration of an enclosing loop,
all of it is packed once, before that loop.
"""

import dataclasses
import math
from collections.abc import Sequence

from pypto._tuning import options
from pypto.backends.cpu.matmul import blocks, depthwise, layouts, operands, packing, totals, words
from pypto.backends.cpu.matmul.blocked import TASKS, Blocked
from pypto.backends.cpu.matmul.dots import FMA, Dot
from pypto.backends.cpu.matmul.layouts import Plan
from pypto.backends.cpu.matmul.nodes import Layout
from pypto.backends.cpu.matmul.scopes import Level, Scopes, Site
from pypto.backends.cpu.target import Target
from pypto.ir import nests, scalar
from pypto.ir import tile as ir
from pypto.ir.expr import ONE, ZERO, Expr
from pypto.ir.types import power_of_two
from pypto.passes import compiler_pass

_ALWAYS_STREAMED = 4  # So few rows can never pay for packing B anew.
_REUSES = 4  # A B that is used so often pays for being packed beforehand, however few the rows.
_AMORTISED = 128  # So many rows pay for their own packing.

# Each of these is multiplied by `block_columns`, so that tests can lower them together.
_STREAMED_BYTES = 512  # A thread streams about so much of B at a time,
_STREAMED_RUN, _SHORTEST_RUN = 8, 2  # or rows of so many bytes, where B lies along N.
_STREAMED_TOTALS = 64  # So many totals stay close between passes.

_GROUP = 64  # Every step's columns divide it.


@compiler_pass
def run(program: nests.Program, target: Target) -> nests.Program:
    lowering = _Lowering(Scopes(program), target)
    lowering.block(program.body)
    (top,) = lowering.scopes.levels
    return dataclasses.replace(program, body=top.out, locals=tuple(top.locals or ()))


@dataclasses.dataclass
class _Lowering:
    scopes: Scopes
    target: Target

    def block(self, nodes: Sequence[ir.Node]) -> None:
        scopes = self.scopes
        for node in nodes:
            scopes.position = node.position
            if not any(isinstance(x, nests.Contraction) for x in ir.walk([node])):
                scopes.emit(node)
            elif isinstance(node, nests.For):
                with scopes.repeating(node):
                    self.block(node.body)
            elif isinstance(node, ir.If):
                taken, sides = scalar.truth(node.condition), []
                for holds, side in (taken, node.then), (1 - taken, node.otherwise):
                    with scopes.inside(Level(holds, side)) as level:
                        self.block(side)
                    sides.append(level.out)
                scopes.emit(dataclasses.replace(node, then=sides[0], otherwise=sides[1]))
            elif isinstance(node, nests.Contraction) and depthwise.fits(node):
                depthwise.emit(scopes, node)
            elif isinstance(node, nests.Contraction):
                with blocks.batches(scopes, words.as_bytes(node)) as matrix:
                    self.product(matrix)

    def product(self, node: nests.Contraction) -> None:
        """Chooses the route. Where the launch decides, it emits each one that may serve."""
        scopes, plan = self.scopes, layouts.plan(node, self.target)
        blocked = Blocked(scopes, node, self.target)
        site = self.reuse(node, plan, blocked.dot)
        streams = self.streams(node, site, plan) if plan else ZERO
        if plan and streams is not ZERO and node.m.capacity > _ALWAYS_STREAMED:
            node, plan = self.with_packed_a(node, plan, blocked)
        if streams is not ONE:
            with scopes.when(1 - streams):
                # The route's condition may let less be hoisted than before.
                blocked.emit(node, site and self.reuse(node, plan, blocked.dot))
        if plan and streams is not ZERO:
            single = scalar.less_equal(node.m.hi, 1)
            if node.m.capacity <= _ALWAYS_STREAMED and single is not ONE:
                single = ZERO
            with scopes.when(streams):
                for rows, condition in (1, single), (self.most_rows(plan), 1 - single):
                    if condition is not ZERO:
                        with scopes.when(condition):
                            self.streamed(plan, rows)

    def reuse(self, node: nests.Contraction, plan: Plan | None, dot: Dot) -> Site | None:
        """Where to pack all of B, if that saves packing it again and again."""
        b, weights = node.factors[1], (*node.k, *node.n)
        site = self.scopes.outermost(b, weights)
        if site.trips.hi < 2 or nests.capacity(weights) * dot.member.size > options().hoisted_bytes:
            return None
        if plan and node.m.capacity <= _ALWAYS_STREAMED and plan.layout is not Layout.TRANSPOSED:
            return None
        walks_rows = self.scopes.outermost(b, node.axes).depth == len(self.scopes.levels)
        if walks_rows and node.m.capacity >= _AMORTISED:
            return None
        return None if packing.b_in_place(node, dot) else site

    def streams(self, node: nests.Contraction, site: Site | None, plan: Plan) -> Expr:
        """The condition under which streaming is best."""
        is_few = scalar.less_equal(node.m.hi, self.most_rows(plan))
        is_small = nests.capacity([*node.k, *node.n]) <= options().small_weights
        # Where the rows are known to be few, a stream takes the place of the packing.
        if is_few is ONE and nests.capacity(node.k) >= plan.multiple:
            is_small &= bool(packing.b_in_place(node, plan.dot))
        if node.m.capacity > _ALWAYS_STREAMED and is_small and node.is_ordered:
            return ZERO  # Packing so little, with nothing to decode, is not worth another route.
        if site is None:
            return is_few
        is_invariant = self.scopes.outermost(node.factors[1], node.axes).depth == site.depth
        return scalar.logical_and(scalar.less(site.trips, _REUSES), is_few if is_invariant else ONE)

    def most_rows(self, plan: Plan) -> int:
        """With few registers, a stream decodes its floats so often that packing pays sooner."""
        is_cramped = self.target.registers < 32 and plan.dot is FMA
        rows = options().streamed_rows
        return max(rows // 2, 1) if is_cramped and plan.layout is not Layout.STRIPS else rows

    def with_packed_a(
        self, node: nests.Contraction, plan: Plan, blocked: Blocked
    ) -> tuple[nests.Contraction, Plan]:
        """Packs A before the routes part, if all of them want it alike. That saves code."""
        dot = blocked.dot
        is_alike = not dot.is_tiled and (plan.member, plan.node.k) == (dot.member, node.k)
        if not (is_alike and blocked.packs_all_of_a):
            return node, plan
        a = packing.rows_of_a(self.scopes, node, dot.member, math.lcm(dot.group, plan.multiple))
        streamed = blocks.with_factors(plan.node, a, plan.node.factors[1])
        return blocks.with_factors(node, a, node.factors[1]), plan._replace(node=streamed)

    def runs(self, length: int) -> int:
        """Into how many blocks to cut rows of B. A power of two is shared out evenly."""
        count = length // _STREAMED_RUN
        if not any(level.is_shared for level in self.scopes.levels):
            # Only these blocks can go to threads, so they may be shorter than is best.
            count = max(count, min(length // _SHORTEST_RUN, TASKS))
        return power_of_two(count)

    def streamed(self, plan: Plan, rows: int) -> None:
        scopes, node, scale = self.scopes, plan.node, options().block_columns
        b, columns = node.factors[1], nests.capacity(node.n)
        most = _STREAMED_BYTES * scale * columns // operands.bytes_read(b, (*node.k, *node.n))
        if plan.layout is Layout.ALONG_N:
            most = max(most, -(-columns // self.runs(operands.bytes_read(b, node.n) // scale)))
        most = min(most, _STREAMED_TOTALS * scale // min(rows, node.m.capacity))
        most = max(most, min(_GROUP, scale), plan.least_columns)
        with blocks.rows(scopes, node, rows) as band:
            a = packing.rows_of_a(scopes, band, plan.member, plan.multiple)
            with (
                blocks.columns(
                    scopes, blocks.with_factors(band, a, band.factors[1]), most, _GROUP
                ) as strip,
                totals.finished(scopes, strip.node, in_strips=False) as block,
            ):
                scopes.emit(plan.stream(block, self.target))

"""Lowers each contraction to loops over blocks, nests that pack, and calls of a kernel.

    contraction m, k, n: t = sum(a * b); epilogue: out = f(t)

    nest: packed_a = a
    parallel for each block of N:
        for each block of K:
            nest: packed_b = b
            micro-kernel: totals += packed_a * packed_b
        nest: out = f(totals)

If B is the same in each iteration of an enclosing loop, all of it is packed once, before that loop.
A product of few rows packs no B: each block of N is one `Stream`.
"""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from pypto._tuning import options
from pypto.backends.cpu.matmul import (
    amx,
    blocks,
    dots,
    layouts,
    micro_kernel,
    operands,
    packing,
    prefetch,
)
from pypto.backends.cpu.matmul.blocks import Block
from pypto.backends.cpu.matmul.dots import UNIT
from pypto.backends.cpu.matmul.nodes import Layout
from pypto.backends.cpu.matmul.packing import Units
from pypto.backends.cpu.matmul.scopes import Level, Scopes, Site
from pypto.backends.cpu.target import Target
from pypto.ir import nests, rewriting, scalar
from pypto.ir import tile as ir
from pypto.ir.expr import ONE, ZERO, Expr, expr
from pypto.ir.types import LINE, Type
from pypto.passes import compiler_pass
from pypto.passes.bufferize import elements
from pypto.passes.bufferize.contractions import padded_row

_ALWAYS_STREAMED = 4  # So few rows can never pay for packing B anew.
_REUSES = 4  # A B that is used so often pays for being packed beforehand, however few the rows.
_AMORTISED = 128  # So many rows pay for their own packing.
_MAX_DEPTH = 512  # With so many units, the rows of A that a micro-kernel reads fit the first cache.
_STREAMED_BYTES = 128 * 1024  # A thread takes about so much of B at a time,
_STREAMED_RUN = 2048  # or rows of so many bytes where B lies along N.
_STREAMED_TOTALS = 2**14  # So many stay close between passes.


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
                sides = []
                taken = scalar.truth(node.condition)
                for holds, side in (taken, node.then), (1 - taken, node.otherwise):
                    with scopes.inside(Level(holds, side)) as level:
                        self.block(side)
                    sides.append(level.out)
                scopes.emit(dataclasses.replace(node, then=sides[0], otherwise=sides[1]))
            elif isinstance(node, nests.Contraction):
                with blocks.batches(scopes, node) as matrix:
                    self.product(matrix)

    def product(self, node: nests.Contraction) -> None:
        """Chooses the route. Where the launch decides, it emits each one that may serve."""
        scopes, plan = self.scopes, layouts.plan(node, self.target)
        site = self.reuse(node, plan)
        streams = self.streams(node, site) if plan else ZERO
        if plan and streams is not ZERO and node.m.capacity > _ALWAYS_STREAMED:
            node, plan = self.with_shared_a(node, plan)
        if streams is not ONE:
            with scopes.when(1 - streams):
                # The route's condition may let less be hoisted than before.
                self.blocked(node, site and self.reuse(node, plan))
        if plan and streams is not ZERO:
            single = scalar.less_equal(node.m.hi, 1)
            if node.m.capacity <= _ALWAYS_STREAMED and single is not ONE:
                single = ZERO
            with scopes.when(streams):
                for rows, condition in (1, single), (options().streamed_rows, 1 - single):
                    if condition is not ZERO:
                        with scopes.when(condition):
                            self.streamed(plan, rows)

    def with_shared_a(
        self, node: nests.Contraction, plan: layouts.Plan
    ) -> tuple[nests.Contraction, layouts.Plan]:
        """Packs A before the routes part, if all of them want it alike. That saves code."""
        dot = dots.choose(node.factors[1].dtype, self.target)
        size = nests.capacity([node.m, *node.k]) * dot.member.size
        if (
            dot.is_tiled
            or size > _PACKED_A_BYTES
            or (plan.member, plan.node.k) != (dot.member, node.k)
        ):
            return node, plan
        a = packing.rows_of_a(self.scopes, node, dot.member, math.lcm(dot.group, plan.multiple))
        streamed = blocks.with_factors(plan.node, a, plan.node.factors[1])
        return blocks.with_factors(node, a, node.factors[1]), plan._replace(node=streamed)

    def reuse(self, node: nests.Contraction, plan: layouts.Plan | None) -> Site | None:
        """Where to pack all of B, if that saves packing it again and again."""
        b, dot = node.factors[1], dots.choose(node.factors[1].dtype, self.target)
        site = self.scopes.outermost(b, (*node.k, *node.n))
        size = nests.capacity([*node.k, *node.n]) * dot.member.size
        if site.trips.hi < 2 or size > options().hoisted_bytes:
            return None
        if plan and node.m.capacity <= _ALWAYS_STREAMED and plan.layout is not Layout.TRANSPOSED:
            return None
        walks_rows = self.scopes.outermost(b, node.axes).depth == len(self.scopes.levels)
        if walks_rows and node.m.capacity >= _AMORTISED:
            return None
        return None if packing.b_in_place(node, dot) else site

    def streams(self, node: nests.Contraction, site: Site | None) -> Expr:
        """The condition under which streaming is best."""
        is_few = scalar.less_equal(node.m.hi, options().streamed_rows)
        is_small = nests.capacity([*node.k, *node.n]) <= options().small_weights
        if node.m.capacity > _ALWAYS_STREAMED and is_small:
            return ZERO  # Packing so little costs less than compiling another route.
        if site is None:
            return is_few
        is_invariant = self.scopes.outermost(node.factors[1], node.axes).depth == site.depth
        return scalar.logical_and(scalar.less(site.trips, _REUSES), is_few if is_invariant else ONE)

    # Many rows

    def blocked(self, node: nests.Contraction, site: Site | None) -> None:
        scopes, dot = self.scopes, dots.choose(node.factors[1].dtype, self.target)
        multiple = dot.group * (amx.SIDE if dot.is_tiled else 1)
        width = min(options().block_columns, nests.capacity(node.n))
        depth = dot.group * min(max(options().packed_b_bytes // (UNIT * width), 1), _MAX_DEPTH)
        panel = micro_kernel.panel(dot, self.target)

        @contextmanager
        def columns(whole: nests.Contraction) -> Iterator[Block]:
            with blocks.columns(scopes, whole, options().block_columns, panel) as block:
                yield block

        packed = None
        if site:
            with scopes.at(site):
                # The size of a block is not known until it has been cut.
                packed = scopes.local("packed_b", Type.I32, 0)
                with (
                    columns(dataclasses.replace(node, epilogue=None)) as strip,
                    blocks.depths(scopes, strip.node, depth, multiple) as block,
                ):
                    into = self.slot(packed, block.node, (*strip.loops, *block.loops), multiple)
                    packing.pack_b(scopes, block.node, dot, multiple, into)
        is_flat = nests.capacity(node.n) <= width * 5 // 4 and nests.capacity(node.k) <= depth
        height = node.m.capacity if is_flat else options().block_rows
        with blocks.rows(scopes, node, height) as band:
            size = nests.capacity([band.m, *band.k]) * dot.member.size
            shares_a = not is_flat and size <= options().packed_a_bytes
            a = self.rows_of_a(band, multiple) if shares_a else band.factors[0]
            with (
                columns(blocks.with_factors(band, a, band.factors[1])) as strip,
                self.finished(strip.node, in_lines=True) as part,
                blocks.depths(scopes, part, depth, multiple) as block,
            ):
                loops, node = (*strip.loops, *block.loops), block.node
                b = in_place = packing.b_in_place(node, dot)
                if packed:
                    b, in_place = self.slot(packed, node, loops, multiple), None
                elif not b:
                    b = self.slot(scopes.local("packed_b", Type.I32, 0), node, (), multiple)
                    with scopes.early():
                        packing.pack_b(scopes, node, dot, multiple, b)
                left = node.factors[0] if shares_a else self.rows_of_a(node, multiple)
                assert isinstance(left, nests.Access)
                resumes = ONE if node.initial else nests.position(block.loops)
                call = micro_kernel.call_on(node, dot, left, b, multiple, resumes)
                call.adds_bias = bool(in_place and dot.bias)
                if not packed:
                    prefetch.plan(call, node, loops, scopes)
                scopes.emit(call)

    def rows_of_a(self, node: nests.Contraction, multiple: int) -> nests.Access:
        dot = dots.choose(node.factors[1].dtype, self.target)
        return packing.rows_of_a(self.scopes, node, dot.member, multiple, amx.ROWS * dot.is_tiled)

    def slot(
        self, buffer: ir.Buffer, block: nests.Contraction, loops: nests.Axes, multiple: int
    ) -> Units:
        """Makes room in `buffer` for a packed block in each iteration of `loops`."""
        dot = dots.choose(block.factors[1].dtype, self.target)
        rows, pitch = packing.size_of_b(block, dot, multiple)
        buffer.size = nests.capacity(loops) * rows * pitch
        offset = nests.position(loops) * (rows * pitch * UNIT)
        return Units(buffer, offset, expr(pitch * UNIT), expr(LINE))

    # Few rows

    def streamed(self, plan: layouts.Plan, rows: int) -> None:
        scopes, node = self.scopes, plan.node
        columns = nests.capacity(node.n)
        size = operands.bytes_read(node.factors[1], (*node.k, *node.n))
        most = _STREAMED_BYTES * columns // size
        if plan.layout is Layout.ALONG_N:
            most = max(
                most, _STREAMED_RUN * columns // operands.bytes_read(node.factors[1], node.n)
            )
        most = max(min(most, _STREAMED_TOTALS // min(rows, node.m.capacity)), 64)
        most = max(most * options().block_columns // 256, plan.least_columns)
        with blocks.rows(scopes, node, rows) as band:
            a = packing.rows_of_a(scopes, band, plan.member, plan.multiple)
            band = blocks.with_factors(band, a, band.factors[1])
            with (
                blocks.columns(scopes, band, most, 64) as strip,
                self.finished(strip.node, in_lines=False) as part,
            ):
                scopes.emit(plan.stream(part, self.target))

    # Totals

    @contextmanager
    def finished(self, node: nests.Contraction, *, in_lines: bool) -> Iterator[nests.Contraction]:
        """Gives the totals of a block memory of their own if need be, and emits their epilogue.

        The micro-kernel writes totals `in_lines`: whole cache lines, so a block must have its own.
        """
        total, epilogue = node.total, node.epilogue
        start = nests.affine(total.offset, [axis.index for axis in node.n])[0]
        if not epilogue and (not in_lines or elements.separated(start, LINE)[1] is ZERO):
            yield node
            return
        axes = (node.m, *node.n)
        epilogue = epilogue or nests.Nest(axes, (nests.Output(total, total),))
        pitch = UNIT * padded_row(nests.capacity(node.n))
        buffer = self.scopes.local("totals", total.dtype, node.m.capacity * pitch // UNIT)

        def moved(access: nests.Access, box: nests.Axes) -> nests.Access:
            strides = (
                expr(pitch) if x is total.stride(node.m) else x for x in map(access.stride, box)
            )
            terms = (x.index.expr * step for x, step in zip(box, strides) if x.capacity > 1)
            return nests.Access(total.dtype, buffer, sum(terms, ZERO))

        def read(value: nests.Value) -> nests.Value:
            is_total = isinstance(value, nests.Access) and value.buffer is total.buffer
            return (
                moved(value, epilogue.axes)
                if isinstance(value, nests.Access) and is_total
                else value
            )

        own = nests.Access(
            total.dtype, buffer, node.m.index.expr * pitch + nests.position(node.n) * UNIT
        )
        if node.initial:
            self.scopes.emit(nests.Nest(axes, (nests.Output(own, node.initial),)))
        yield dataclasses.replace(
            node,
            outputs=(node.outputs[0]._replace(target=own),),
            initial=node.initial and own,
            epilogue=None,
        )
        reading = rewriting.Rewriter(read)
        outputs = tuple(out._replace(value=reading(out.value)) for out in epilogue.outputs)
        self.scopes.emit(dataclasses.replace(epilogue, outputs=outputs))

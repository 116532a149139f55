"""The route for many rows: blocks that fit the caches, packed for the micro-kernel.

    nest: packed_a = a
    parallel for each band of M, and each block of N:
        for each block of K:
            nest: packed_b = b
            micro-kernel: totals += packed_a * packed_b
        nest: out = epilogue(totals)

A small product has none of these loops. `blocking` then runs it a few rows at a time, together
with the nests round it.
"""

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager

from pypto._tuning import options
from pypto.backends.cpu.matmul import amx, blocks, dots, micro_kernel, packing, prefetch, totals
from pypto.backends.cpu.matmul.blocks import Block
from pypto.backends.cpu.matmul.nodes import STRIP
from pypto.backends.cpu.matmul.packing import Units
from pypto.backends.cpu.matmul.scopes import Scopes, Site
from pypto.backends.cpu.target import Target
from pypto.ir import nests, remarks
from pypto.ir import tile as ir
from pypto.ir.expr import ONE, expr

_MAX_DEPTH = 512  # With so many units, the rows of A that a micro-kernel reads fit the first cache.
TASKS = 4  # Blocks become narrower, and then lower, until threads have so many to share.


class Blocked:
    def __init__(self, scopes: Scopes, node: nests.Contraction, target: Target) -> None:
        self.scopes, self.dot = scopes, dots.choose(node.factors[1].dtype, target)
        self.panel = micro_kernel.panel(self.dot, target)
        self.multiple = self.dot.group * (amx.SIDE if self.dot.is_tiled else 1)  # K is padded so.
        columns, self.width = nests.capacity(node.n), options().block_columns
        is_deep = blocks.is_cut(node.k, self.depth_for(min(columns, self.width)))
        is_single = not (is_deep or blocks.is_cut(node.n, self.width))
        if not is_single:
            # Threads share narrow blocks at no cost, whereas each band of rows packs B again.
            self.width = min(self.width, max(columns // TASKS // self.panel, 1) * self.panel)
        self.depth = self.depth_for(min(columns, self.width))
        across = -(-columns // self.width) if blocks.is_cut(node.n, self.width) else 1
        height = options().block_rows // -(-TASKS // across)
        self.height = node.m.capacity if is_single else max(height, 1)
        # If only one block uses it, each part of A is better packed just before it is wanted.
        fits = nests.capacity([node.m, *node.k]) * self.dot.member.size <= options().packed_a_bytes
        self.packs_all_of_a = is_single or (across > 1 and fits)
        self.shares_a = self.packs_all_of_a and not is_single

    def depth_for(self, columns: int) -> int:
        """How much of K a packed block of so many columns can hold."""
        units = options().packed_b_bytes // (self.dot.unit * columns)
        return self.dot.group * min(max(units, 1), _MAX_DEPTH)

    def emit(self, node: nests.Contraction, site: Site | None) -> None:
        """If there is a `site`, all of B is packed there."""
        scopes, dot = self.scopes, self.dot
        hoisted = site and self.pack_all(node, site)
        if self.shares_a:
            node = blocks.with_factors(node, self.rows_of_a(node), node.factors[1])
        with (
            blocks.rows(scopes, node, self.height) as band,
            self.columns(band) as strip,
            totals.finished(scopes, strip.node, in_strips=True) as part,
            self.depths(part) as (block, steps),
        ):
            loops = (*strip.loops, *steps)
            in_place = None if hoisted else packing.b_in_place(block, dot)
            b = self.slot(hoisted, block, loops) if hoisted else in_place or self.pack(block)
            a = block.factors[0] if self.shares_a else self.rows_of_a(block)
            assert isinstance(a, nests.Access)
            resumes = ONE if block.initial else nests.position(steps)
            call = micro_kernel.call_on(block, dot, a, b, self.multiple, resumes)
            call.adds_bias = bool(in_place and dot.bias)
            if not hoisted:
                prefetch.plan(call, block, loops, scopes)
            scopes.emit(call)

    @contextmanager
    def columns(self, node: nests.Contraction) -> Iterator[Block]:
        with blocks.columns(self.scopes, node, self.width, self.panel) as block:
            yield block

    @contextmanager
    def depths(self, node: nests.Contraction) -> Iterator[Block]:
        with blocks.depths(self.scopes, node, self.depth, self.multiple) as block:
            yield block

    def rows_of_a(self, node: nests.Contraction) -> nests.Access:
        spare = amx.ROWS if self.dot.is_tiled else 0
        return packing.rows_of_a(self.scopes, node, self.dot.member, self.multiple, spare)

    def pack(self, block: nests.Contraction) -> Units:
        into = self.slot(self.scopes.local("packed_b", self.dot.word, 0), block, ())
        with self.scopes.early():
            packing.pack_b(self.scopes, block, self.dot, self.multiple, into)
        return into

    def pack_all(self, node: nests.Contraction, site: Site) -> ir.Buffer:
        remarks.note("technique", node.position, "hoisted pack")
        with self.scopes.at(site):
            buffer = self.scopes.local("packed_b", self.dot.word, 0)
            with (
                self.columns(dataclasses.replace(node, epilogue=None)) as strip,
                self.depths(strip.node) as (block, steps),
            ):
                into = self.slot(buffer, block, (*strip.loops, *steps))
                packing.pack_b(self.scopes, block, self.dot, self.multiple, into)
        return buffer

    def slot(self, buffer: ir.Buffer, block: nests.Contraction, loops: nests.Axes) -> Units:
        """Gives `buffer` its size, with room for a packed block in each iteration of `loops`."""
        rows, pitch = packing.size_of_b(block, self.dot, self.multiple)
        buffer.size = nests.capacity(loops) * rows * pitch
        stride = pitch * self.dot.unit
        offset = nests.position(loops) * (rows * stride)
        return Units(buffer, offset, expr(stride), expr(STRIP * self.dot.unit))

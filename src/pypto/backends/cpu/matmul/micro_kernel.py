"""The shared routine that multiplies packed operands, with a tile of totals in registers.

It is compiled once for each type and width of tile, whatever kernels call it. Rows of A are
contiguous. B is a matrix of units in strips of 16 columns, with any strides between them.
"""

import functools
import itertools
from collections.abc import Callable
from contextlib import nullcontext
from typing import NamedTuple

from pypto.backends.cpu.frames import Frame
from pypto.backends.cpu.loop import Routine, Value, select
from pypto.backends.cpu.loop.printer import Module
from pypto.backends.cpu.matmul import amx, dots, prefetch
from pypto.backends.cpu.matmul.dots import Dot
from pypto.backends.cpu.matmul.nodes import STRIP, MicroKernel
from pypto.backends.cpu.matmul.packing import Units, rounded_up
from pypto.backends.cpu.matmul.tiles import Arguments
from pypto.backends.cpu.target import Target
from pypto.ir import nests, scalar
from pypto.ir.expr import ZERO, Expr, expr
from pypto.ir.types import LINE, Type, power_of_two

_ROWS_AT_ONCE = 24  # Every tile's height divides it.


class Kind(NamedTuple):
    dtype: Type
    vectors: int  # A tile is so wide.
    adds_bias: bool

    @property
    def name(self) -> str:
        return f"multiply_{self.dtype}_{self.vectors}" + "_biasing" * self.adds_bias


def routines() -> dict[str, Callable[[Target], Module]]:
    kinds = itertools.product((Type.F64, Type.F32, Type.BF16, Type.I8), (1, 2, 4), (False, True))
    return {kind.name: functools.partial(_build, kind) for kind in itertools.starmap(Kind, kinds)}


def panel(dot: Dot, target: Target) -> int:
    """Six rows of this many columns leave just enough registers for the operands."""
    return amx.COLUMNS if dot.is_tiled else dot.lanes(target) * (4 if target.registers == 32 else 2)


def call_on(
    node: nests.Contraction, dot: Dot, a: nests.Access, b: Units, multiple: int, resumes: Expr
) -> MicroKernel:
    """The node that multiplies a block whose operands are packed, or as good as that."""
    depth = -(-nests.capacity(node.k) // multiple) * multiple
    units = scalar.divide(rounded_up(nests.length(node.k), multiple), dot.group)
    unit = nests.counting("unit", depth // dot.group, units)
    strips = scalar.ceil_divide(nests.length(node.n), STRIP)
    strip = nests.counting("strip", -(-nests.capacity(node.n) // STRIP), strips)
    column = nests.counting("column", STRIP, expr(STRIP))

    def row(access: nests.Access) -> Expr:
        return nests.affine(access.offset, [axis.index for axis in (*node.k, *node.n)])[0]

    left = nests.Access(dot.total, a.buffer, row(a) + unit.index.expr * dot.unit)
    within = strip.index.expr * b.strip_stride + column.index.expr * dot.unit
    right = nests.Access(dot.total, b.buffer, b.offset + unit.index.expr * b.unit_stride + within)
    offset = row(node.total) + nests.position([strip, column]) * dot.unit
    total = nests.Access(dot.total, node.total.buffer, offset)
    return MicroKernel(
        (node.m, unit, strip, column),
        (nests.Output(total, nests.Apply(dot.total, "dot", (left, right)), "add", "reduce"),),
        along=1,
        initial=None if resumes is ZERO else total,
        rows_at_once=amx.ROWS if dot.is_tiled else _ROWS_AT_ONCE,
        dot=dot,
        resumes=resumes,
        all_rows=node.m.hi,
    )


def call(frame: Frame, node: MicroKernel) -> None:
    (m, unit, strip, _), (a, b), target = node.axes, node.factors, frame.routine.target
    assert isinstance(a, nests.Access) and isinstance(b, nests.Access)

    def corner(access: nests.Access) -> Value:
        first = {axis.index: axis.lo for axis in node.axes}
        return frame.address(access.buffer, scalar.substitute(access.offset, first))

    integers = [node.total.stride(m), a.stride(m), b.stride(unit), b.stride(strip)]
    integers += [m.hi - m.lo, strip.hi * STRIP, unit.hi, node.resumes]
    lanes = node.dot.lanes(target)
    vectors = power_of_two(-(-strip.capacity * STRIP // lanes))
    vectors = min(vectors, panel(node.dot, target) // lanes)
    dtype = Type.I8 if node.dot.total is Type.I32 else node.dot.member
    frame.routine.call(
        Kind(dtype, vectors, node.adds_bias).name,
        *map(corner, (node.total, a, b)),
        *map(frame.integer, integers),
        *prefetch.share(frame, node),
    )


def _build(kind: Kind, target: Target) -> Module:
    """`multiply(*Arguments, start, stride, rows, length)`. The last four say what to prefetch."""
    module, dot = Module(), dots.choose(kind.dtype, target)
    if dot.is_tiled:
        width, tiles = amx.COLUMNS, {x: amx.tile(dot, x, target) for x in (amx.SIDE, amx.ROWS)}
    else:
        width, heights = kind.vectors * dot.lanes(target), (2, 4, 6)
        heights = heights if width == panel(dot, target) else (2, 4, 8)
        tiles = {x: _tile(dot, kind, x, x == heights[-1], target) for x in heights}
    names = {height: module.add(tile) for height, tile in tiles.items()}
    r, tallest = Routine(kind.name, target), max(names)
    whole = Arguments(*r.parameters(len(Arguments._fields)))
    start, stride, lines, length = r.parameters(4)
    cursor = prefetch.over(start, stride, lines, length).saved(r.stack(LINE))
    share = lines * length / ((whole.m + tallest - 1) / tallest * ((whole.n + width - 1) / width))
    row = r.cell(0)
    with amx.configured(r) if dot.is_tiled else nullcontext(), r.repeat() as again:
        left = whole.m - row.value
        height = r.const(min(names))
        for lower, taller in itertools.pairwise(names):
            # A tile may lack its last row. A matrix unit's may lack any number.
            height = select(left >= (lower + 1 if dot.is_tiled else taller - 1), taller, height)
        if (
            tallest == 6
        ):  # Two rows wait for each dot's result, so the last two tiles are made even.
            height = select((left > 6) & (left <= 8), 4, height)
        tile = r.address_of(names[tallest])
        for size, name in names.items():
            tile = select(height.eq(size), r.address_of(name), tile)
        band = whole._replace(
            c=whole.c + row.value * whole.c_stride,
            a=whole.a + row.value * whole.a_stride,
            m=left.min(height),
        )
        r.call(tile, *band, cursor, share)
        row.value += height
        again(row.value < whole.m)
    module.add(r, export=True)
    return module


def _tile(dot: Dot, kind: Kind, height: int, has_half: bool, target: Target) -> Routine:
    """The product in `height` rows of C or one fewer, a tile at a time."""
    r, lanes = Routine("tile", target), dot.lanes(target)
    x = Arguments(*r.parameters(len(Arguments._fields)))
    cursor, share = r.parameters(2)
    # A missing last row repeats the one before, and so does a missing vector.
    numbers = [*map(r.const, range(height - 1)), x.m - 1]
    lefts = [x.a + row * x.a_stride for row in numbers]
    corrections = r.stack(dot.unit * height)
    if dot.bias:
        with r.loop(0, height) as row:
            left = x.a + row.min(x.m - 1) * x.a_stride
            r.store(dot.correction(left, x.units * dot.unit), corrections, row * dot.unit)

    def multiply(first: Value, vectors: int) -> None:
        columns = [(first + lanes * k).min(x.n - lanes) for k in range(vectors)]
        rights = [x.column_of_b(column, dot.unit) for column in columns]
        places = [[(x.c + row * x.c_stride, dot.unit * at) for at in columns] for row in numbers]
        totals = [[r.cell(r.const(0, dot.total, lanes)) for _ in columns] for _ in numbers]
        with r.when(x.resumes.ne(0)):
            for place, total in zip(itertools.chain(*places), itertools.chain(*totals)):
                total.value = r.load(dot.total, lanes, *place)
                r.prefetch(place[0], place[1] + dot.unit * lanes * vectors)
        down = r.cell(0)
        with r.loop(0, x.units * dot.unit, dot.unit) as at:
            units = [r.load(dot.total, lanes, right, down.value) for right in rights]
            units = [unit ^ dot.bias * 0x01010101 if kind.adds_bias else unit for unit in units]
            down.value += x.unit_stride
            # The rows of the next tile take turns, which reaches each line of theirs in time.
            r.prefetch(x.a + (height + (at >> 2 & 7)) * x.a_stride, at)
            for left, cells in zip(lefts, totals):
                factor = r.load(dot.total, 1, left, at)
                for total, unit in zip(cells, units):
                    total.value = dot.step(total.value, factor, unit)
        for row, (line, cells) in enumerate(zip(places, totals)):
            for place, total in zip(line, cells):
                if dot.bias:
                    total.value += r.load(Type.I32, 1, corrections, row * dot.unit)
                r.store(total.value, *place)

    # A last tile that is at least half empty takes half the work.
    width = kind.vectors * lanes
    has_half = has_half and width > STRIP
    wide = (x.n + width // 2 - 1) & -width if has_half else x.n
    with prefetch.resumed(cursor) as ahead, r.loop(0, wide, width) as column:
        ahead.ask_bytes(share)
        multiply(column, kind.vectors)
    if has_half:
        with r.when(wide < x.n):
            multiply(wide, kind.vectors // 2)
    return r

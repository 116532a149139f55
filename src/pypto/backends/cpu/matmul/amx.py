"""The micro-kernel for Intel's matrix unit, whose eight registers are tiles of 16 by 16 words.

A step multiplies 16 units of K at once. Steps start at multiples of that, so bits still depend on
K alone.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from pypto.backends.cpu.loop import Routine, Value, select
from pypto.backends.cpu.matmul import prefetch
from pypto.backends.cpu.matmul.dots import Dot
from pypto.backends.cpu.target import Target
from pypto.ir.types import Type

SIDE = 16
ROWS = COLUMNS = 2 * SIDE  # of the micro-kernel
_ROW_BYTES = 4 * SIDE
_A, _B = 4, 6  # the first tile of each; those below hold the totals


def instruction(r: Routine, name: str, tiles: tuple[int, ...], *memory: Value) -> None:
    """`memory` is an address and, for a tile, its stride."""
    operands = [r.const(tile, Type.I8) for tile in tiles]
    if memory:
        operands += [r.pointer(memory[0]), *memory[1:]]
    r.effect("instruction", Type.I64, 0, operands, f"llvm.x86.{name}")


def multiplication(dot: Dot) -> str:
    return "tdpbf16ps" if dot.dtype is Type.BF16 else "tdpbssd"


@contextmanager
def configured(r: Routine) -> Iterator[None]:
    """Torch shares our threads, so tiles are set up on each call and released after it."""
    layout = r.stack(64)
    r.store(r.const(0, Type.I64, 8), layout)
    r.store(r.const(1, Type.U8), layout)  # the palette
    r.store(r.const(_ROW_BYTES, Type.U16, 8), layout, 16)
    r.store(r.const(SIDE, Type.U8, 8), layout, 48)
    instruction(r, "ldtilecfg", (), layout)
    yield
    instruction(r, "tilerelease", ())


def micro_kernel(dot: Dot, height: int, pitch: int, depth: int, target: Target) -> Routine:
    """Up to `height` rows of C, from rows of A `pitch` bytes apart and panels of `depth` units."""
    r = Routine("micro_kernel", target)
    c, c_stride, a, b, rows, n, units, resumes, cursor, share = r.parameters(10)
    # Tiles are always whole, so a short block of C passes through the stack.
    staged, whole = r.stack(height * 2 * _ROW_BYTES), rows.eq(height)
    stride = select(whole, c_stride, 2 * _ROW_BYTES)
    totals = [(i, j) for i in range(height // SIDE) for j in range(2)]

    def copy(source: Value, source_stride: Value, into: Value, into_stride: Value) -> None:
        with r.when(~whole), r.loop(0, rows) as row:
            line = r.load(dot.total, COLUMNS, source, row * source_stride)
            r.store(line, into, row * into_stride)

    with prefetch.resumed(cursor) as ahead, r.loop(0, n, COLUMNS) as column:
        corner, panel = c + 4 * column, b + column * (4 * depth)
        first = select(whole, corner, staged)
        places = [first + stride * (i * SIDE) + j * _ROW_BYTES for i, j in totals]
        with r.when(resumes.ne(0)):
            copy(corner, c_stride, staged, stride)
            for tile, place in enumerate(places):
                instruction(r, "tileloadd64", (tile,), place, stride)
        with r.otherwise():
            for tile in range(len(totals)):
                instruction(r, "tilezero", (tile,))
        with r.loop(0, units, SIDE) as unit:
            for tile, (i, j) in enumerate(totals):
                if j == 0:
                    left = a + i * SIDE * pitch + 4 * unit
                    instruction(r, "tileloadd64", (_A + i,), left, r.const(pitch))
                if i == 0:
                    # B is read once, and the hint keeps it from pushing A out of the first cache.
                    right = panel + j * _ROW_BYTES + unit * (4 * COLUMNS)
                    instruction(r, "tileloaddt164", (_B + j,), right, r.const(4 * COLUMNS))
                instruction(r, multiplication(dot), (tile, _A + i, _B + j))
            ahead.ask_bytes(share * SIDE / units.max(1))
        for tile, place in enumerate(places):
            instruction(r, "tilestored64", (tile,), place, stride)
        copy(staged, stride, corner, c_stride)
    return r

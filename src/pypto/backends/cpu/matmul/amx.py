"""The micro-kernel for Intel's matrix unit, whose eight registers are tiles of 16 by 16 words.

A step multiplies 16 units of K at once. Steps start at multiples of that, so bits still depend on
K alone.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from pypto.backends.cpu.loop import Routine, Value, select
from pypto.backends.cpu.matmul import prefetch
from pypto.backends.cpu.matmul.dots import UNIT, Dot
from pypto.backends.cpu.matmul.tiles import Arguments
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
    return "tdpbf16ps" if dot.member is Type.BF16 else "tdpbssd"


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


def tile(dot: Dot, height: int, target: Target) -> Routine:
    """The product in up to `height` rows of C. A must have that many rows, whatever is in them."""
    r = Routine("tile", target)
    x = Arguments(*r.parameters(len(Arguments._fields)))
    cursor, share = r.parameters(2)
    # Tiles are always whole, so a short block of C passes through the stack.
    staged, whole = r.stack(height * 2 * _ROW_BYTES), x.m.eq(height)
    stride = select(whole, x.c_stride, 2 * _ROW_BYTES)
    totals = [(i, j) for i in range(height // SIDE) for j in range(2)]

    with prefetch.resumed(cursor) as ahead, r.loop(0, x.n, COLUMNS) as first:
        # A missing second strip repeats the first.
        columns = first, (first + SIDE).min(x.n - SIDE)
        corners = [x.c + UNIT * column for column in columns]
        halves = [select(whole, corners[j], staged + j * _ROW_BYTES) for j in range(2)]
        places = [halves[j] + stride * (i * SIDE) for i, j in totals]
        with r.when(x.resumes.ne(0)):
            with r.when(~whole), r.loop(0, x.m) as row:
                for corner, half in zip(corners, halves):
                    r.store(r.load(dot.total, SIDE, corner, row * x.c_stride), half, row * stride)
            for number, place in enumerate(places):
                instruction(r, "tileloadd64", (number,), place, stride)
        with r.otherwise():
            for number in range(len(totals)):
                instruction(r, "tilezero", (number,))
        with r.loop(0, x.units, SIDE) as unit:
            for number, (i, j) in enumerate(totals):
                if j == 0:
                    left = x.a + x.a_stride * (i * SIDE) + UNIT * unit
                    instruction(r, "tileloadd64", (_A + i,), left, x.a_stride)
                if i == 0:
                    # B is read once, and the hint keeps it from pushing A out of the first cache.
                    right = x.column_of_b(columns[j]) + unit * x.unit_stride
                    instruction(r, "tileloaddt164", (_B + j,), right, x.unit_stride)
                instruction(r, multiplication(dot), (number, _A + i, _B + j))
            ahead.ask_bytes(share * SIDE / x.units.max(1))
        for number, place in enumerate(places):
            instruction(r, "tilestored64", (number,), place, stride)
        with r.when(~whole), r.loop(0, x.m) as row:
            for corner, half in zip(corners, halves):
                r.store(r.load(dot.total, SIDE, half, row * stride), corner, row * x.c_stride)
    return r

"""The shared routines that transpose a rectangle in memory, one for each size of element.

`transpose(target, pitch, source, stride, rows, columns)` writes `rows` rows of `columns` elements,
`pitch` bytes apart. The source has each column as a run, and the runs are `stride` bytes apart.
Nothing outside either rectangle is touched, and the two must not overlap.
"""

from contextlib import ExitStack

from pypto.backends.cpu import shuffles
from pypto.backends.cpu.loop import Routine, Value
from pypto.backends.cpu.loop.printer import Module
from pypto.backends.cpu.target import Target
from pypto.ir.types import Type

ELEMENTS = {1: Type.U8, 2: Type.U16, 4: Type.U32, 8: Type.U64}


def name(size: int) -> str:
    return f"transpose_{8 * size}"


def build(size: int, machine: Target) -> Module:
    r = Routine(name(size), machine)
    target, pitch, source, stride, rows, columns = r.parameters(6)

    def cover(register: int) -> None:
        """The last tile of each direction steps back to fit, and repeats some of the work."""
        height, width = _tile(register, size)
        with r.loop(0, columns, width) as left, r.loop(0, rows, height) as top:
            row, column = top.min(rows - height), left.min(columns - width)
            into = target + column * size + row * pitch
            _turn(into, pitch, source + column * stride + row * size, stride, register, size)

    with ExitStack() as smaller:
        for register in dict.fromkeys([4 * machine.lanes, 16]):
            height, width = _tile(register, size)
            with r.when((rows >= height) & (columns >= width)):
                cover(register)
            smaller.enter_context(r.otherwise())
        with r.loop(0, rows) as row, r.loop(0, columns) as column:
            element = r.load(ELEMENTS[size], 1, source + row * size, column * stride)
            r.store(element, target + row * pitch, column * size)
    module = Module()
    module.add(r, export=True)
    return module


def _tile(register: int, size: int) -> tuple[int, int]:
    """The rows and columns that are turned at once, in registers of so many bytes."""
    return register // size, register // max(size, 4)


def _turn(
    target: Value, pitch: Value, source: Value, stride: Value, register: int, size: int
) -> None:
    """Narrow elements travel in words of 32 bits, each of which has a part of several rows."""
    r, word = target.routine, ELEMENTS[max(size, 4)]
    lanes, group = register // word.size, word.size // size
    columns = []
    for _ in range(lanes):
        columns.append(r.load(word, lanes, source))
        source += stride
    for words in shuffles.square(columns):
        picks = [lane * group + member for member in range(group) for lane in range(lanes)]
        rows = words.bitcast(ELEMENTS[size]).shuffle(picks) if group > 1 else words
        for row in shuffles.split(rows, lanes):
            r.store(row, target)
            target += pitch

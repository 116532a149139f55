"""Asks for the part of B that will be wanted next, a few lines at a time."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from pypto.backends.cpu.loop import Value, select
from pypto.ir.types import LINE, Type


class Ahead:
    """A cursor that goes through rows in address order, which memory serves fastest."""

    def __init__(self, words: Sequence[Value]) -> None:
        row, at, self.stride, self.length, self.last = words
        self.row, self.at = row.routine.cell(row), row.routine.cell(at)

    def ask(self, lines: int) -> None:
        row, at = self.row, self.at
        for _ in range(-(-lines // 2)):
            for line in 0, LINE:
                row.value.routine.prefetch(row.value + at.value, line)
            more = at.value + 2 * LINE < self.length
            row.value = select(more, row.value, (row.value + self.stride).min(self.last))
            at.value = select(more, at.value + 2 * LINE, 0)

    def ask_bytes(self, count: Value) -> None:
        with count.routine.loop(0, count, 2 * LINE):
            self.ask(2)

    def saved(self, memory: Value) -> Value:
        """Puts the cursor where `resumed` finds it."""
        words = self.row.value, self.at.value, self.stride, self.length, self.last
        for slot, word in enumerate(words):
            memory.routine.store(word, memory, 8 * slot)
        return memory


def over(start: Value, stride: Value, rows: Value, length: Value) -> Ahead:
    """`length` is in bytes. Rows without gaps are one row, and what follows is likely wanted."""
    length = select(stride.eq(length), 2**62, length)
    return Ahead([start, start.routine.const(0), stride, length, start + (rows - 1) * stride])


@contextmanager
def resumed(memory: Value) -> Iterator[Ahead]:
    ahead = Ahead([memory.routine.load(Type.I64, 1, memory, 8 * slot) for slot in range(5)])
    yield ahead
    ahead.saved(memory)

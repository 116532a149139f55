"""Where a kernel's buffers are, and the barriers that order its threads' accesses to them.

Triton gives the elements of a block to any threads that it likes, and anew for each operation. So
two accesses to a buffer, of which one is a store, need a barrier between them.
"""

import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from pypto.analysis import effects
from pypto.backends.gpu.source import Source, spelt
from pypto.ir import tile as ir
from pypto.ir.expr import Expr
from pypto.ir.types import Type


class Address(NamedTuple):
    """`offset` bytes past an argument, both being multiples of `alignment`."""

    argument: str
    offset: Expr
    alignment: int


@dataclass(frozen=True)
class Register:
    name: str
    shape: list[int]  # without the axes of length 1
    is_replaced_whole: bool


def _key(buffer: ir.Buffer) -> Hashable:
    """Buffers that may overlap count as one."""
    return "volatile" if buffer.volatile else buffer


class Memory:
    def __init__(self, source: Source) -> None:
        self.source = source
        self.addresses: dict[ir.Buffer, Address] = {}
        self.registers: dict[ir.Buffer, Register] = {}
        self._versions: dict[Hashable, int] = defaultdict(int)
        self._clock = itertools.count(1)
        self._read: set[Hashable] = set()  # since the last barrier
        self._written: set[Hashable] = set()

    def pointer(self, buffer: ir.Buffer, dtype: Type) -> str:
        argument, offset, alignment = self.addresses[buffer]
        at = argument if offset.value == 0 else f"({argument} + {self.source.operand(offset)})"
        pointer = f"{at}.to(tl.pointer_type({spelt(dtype)}))"
        return self.source.let(f"tl.multiple_of({pointer}, {alignment})")

    def version(self, buffer: ir.Buffer) -> int:
        return self._versions[_key(buffer)]

    def changed(self, buffers: Iterable[ir.Buffer]) -> None:
        """From here on, what was read of these must be read again."""
        self._versions |= dict.fromkeys(map(_key, buffers), next(self._clock))

    def barrier(self) -> None:
        self.source.line("tl.debug_barrier()")
        self._read, self._written = set(), set()

    def _keys(self, buffers: Iterable[ir.Buffer]) -> set[Hashable]:
        return {_key(buffer) for buffer in buffers if buffer not in self.registers}

    def prepare(self, read: Iterable[ir.Buffer], written: Iterable[ir.Buffer]) -> None:
        """Waits for whatever these accesses must come after."""
        reads, writes = self._keys(read), self._keys(written)
        if self._written & (reads | writes) or self._read & writes:
            self.barrier()

    def note_load(self, buffer: ir.Buffer) -> None:
        self._read.add(_key(buffer))

    def before_store(self, buffer: ir.Buffer) -> None:
        self.prepare([], [buffer])
        self._written.add(_key(buffer))
        self.changed([buffer])

    def feeds_itself(self, body: Sequence[ir.Node]) -> bool:
        """Whether an iteration may load what another stored, so that no load may run ahead."""
        reads, writes = effects.buffers_read(body), effects.buffers_written(body)
        return not self._keys(reads).isdisjoint(self._keys(writes))

    @contextmanager
    def optional(self) -> Iterator[None]:
        """Code that may not run. Its barriers do nothing for what comes after it."""
        read, written = set(self._read), set(self._written)
        yield
        self._read |= read
        self._written |= written

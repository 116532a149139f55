"""Names that a loop of the recording form rebinds from their own old values.

    for i in pypto.loop(n):
        acc = acc + x[i : i + 1]
    out[:] = acc

Python runs the body once, so every iteration starts from the first `acc`. Whoever reads such a name
after the loop has expected a total. The launch then fails, unless the loop had at most one trip.
"""

from __future__ import annotations

import ctypes
import dis
import functools
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

from pypto.ir import scalar
from pypto.ir import tile as ir
from pypto.ir.expr import Expr, Sym
from pypto.language import trace
from pypto.language.cells import Value
from pypto.language.control import Index, Loop
from pypto.language.symbolic import SymbolicScalar
from pypto.language.tensor import Tensor
from pypto.language.unknown import Unknown


class Uncarried:
    def __init__(self, frame: FrameType, loop: Loop) -> None:
        self._trace, self._frame, self._loop = trace.current(), frame, loop
        self._statement = frame.f_lasti
        values = frame.f_locals.items() if loop.body.repeats else ()
        kinds = Tensor | SymbolicScalar | int | float
        self._olds = {name: value for name, value in values if isinstance(value, kinds)}
        self._found: dict[str, ir.Position | None] = {}  # with the line that assigns each

    def end_path(self) -> None:
        values = self._frame.f_locals if self._olds else {}
        for name, old in self._olds.items():
            new = values.get(name, old)
            if new is old or name in self._found or isinstance(new, Index):
                continue
            if isinstance(old, Tensor):
                if isinstance(new, Tensor) and (tile := _computed_from(new, old)):
                    self._found[name] = tile.position
            elif line := _updating_line(self._frame, self._statement, name):
                self._found[name] = ir.Position(self._frame.f_code.co_filename, line)

    def end_loop(self) -> None:
        for name, position in self._found.items():
            value = self._frame.f_locals.get(name)
            on_use = functools.partial(self._require_one_trip, name, position)
            if isinstance(value, Tensor):
                value._handle.cell.on_read = on_use
            elif isinstance(value, SymbolicScalar):
                self._watch_scalar(name, value, on_use)
            elif isinstance(value, int | float):
                _rebind(self._frame, name, Unknown.of(value, on_use))

    def _watch_scalar(self, name: str, value: SymbolicScalar, on_use: Any) -> None:
        sym, e = Sym(name, wild=True), value._expr
        self._trace.promised[sym] = lambda: on_use() or e
        _rebind(self._frame, name, SymbolicScalar._of(sym.expr))

    def _require_one_trip(self, name: str, position: ir.Position | None) -> None:
        if trace.active() is self._trace:
            text = f"'{name}' is read after this loop, but assignment carries nothing round it"
            advice = f"write `{name}[:] = ...` on a tensor, or use @pypto.jit with new_ir=True"
            once: Expr = scalar.less_equal(self._loop.count, 1)
            self._trace.require(once, f"{text}\nhelp: {advice}", position)


def _computed_from(new: Tensor, old: Tensor) -> ir.Tile | None:
    """The tile of `new`, if arithmetic on `old` has gone into it.

    A reshape or a cast gives the same when it is repeated, so it needs no carrying.
    """
    cell = new._handle.cell
    if not isinstance(cell, Value):
        return None
    buffers = {slot.storage.ref.buffer for slot in old._handle.cell.slots.values()}
    pending, seen = [(cell.initial, False)], set[tuple[ir.Tile, bool]]()
    while pending:
        tile, is_computed = step = pending.pop()
        if isinstance(tile, ir.Load) and is_computed and tile.ref.buffer in buffers:
            return cell.initial
        if step not in seen:
            seen.add(step)
            is_same = (
                isinstance(tile, ir.Reshape | ir.Window) or getattr(tile, "op", "") == "convert"
            )
            pending += ((operand, is_computed or not is_same) for operand in tile.operands)
    return None


def _updating_line(frame: FrameType, statement: int, name: str) -> int | None:
    """The line that both reads and assigns a name, unless the body has assigned it before."""
    read_at = None
    for instruction in _body(frame, statement):
        names = (
            instruction.argval if isinstance(instruction.argval, tuple) else [instruction.argval]
        )
        if name in names and "ATTR" not in instruction.opname and "CONST" not in instruction.opname:
            line = instruction.positions.lineno if instruction.positions else None
            if instruction.opname.startswith("STORE"):
                return line if line == read_at else None
            read_at = line
    return None


def _body(frame: FrameType, statement: int) -> Iterator[dis.Instruction]:
    """The instructions of the `for` statement that begins at an offset."""
    later = (x for x in dis.get_instructions(frame.f_code) if x.offset >= statement)
    first = next(later)
    for instruction in later if first.opname == "FOR_ITER" else ():
        if instruction.offset >= first.argval:
            return
        yield instruction


def _rebind(frame: FrameType, name: str, value: object) -> None:
    frame.f_locals[name] = value
    if sys.version_info < (3, 13):  # Until then, `f_locals` is only a copy.
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), 0)

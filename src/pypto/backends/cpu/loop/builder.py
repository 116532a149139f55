"""Builds a routine of the loop IR.

LLVM runs no passes for us, so the builder does their work as it goes: it shares equal pure
instructions, places each outside every loop that it does not depend on, and turns cells into phis.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal

from pypto.backends.cpu.loop.values import Block, Branch, Operand, Repeat, Value
from pypto.backends.cpu.target import Target
from pypto.ir.types import Type


@dataclass(eq=False)
class Cell:
    """A mutable register."""

    value: Value


class Routine:
    """A function of I64 parameters that returns an I64.

    Unless it `is_hot`, LLVM translates it instruction by instruction, in a third of the time.
    """

    def __init__(self, name: str, target: Target, *, is_hot: bool = True) -> None:
        self.name, self.target, self.is_hot = name, target, is_hot
        self.params: list[Value] = []
        self.body = Block("routine", 0)
        self._open = [self.body]
        self._known: dict[tuple[Any, ...], Value] = {}
        self._cells: list[Cell] = []
        self._last_branch: tuple[Branch, list[Value], list[Value]] | None = None
        self.result = self.const(0)

    def param(self) -> Value:
        self.params.append(Value(self, "param", Type.I64, 1, (), len(self.params), self.body))
        return self.params[-1]

    def parameters(self, count: int) -> list[Value]:
        return [self.param() for _ in range(count)]

    # Instructions

    def const(self, number: float, dtype: Type = Type.I64, lanes: int = 1) -> Value:
        key = (number or repr(number), dtype, lanes)  # the two zeros are equal, but not the same
        if (value := self._known.get(key)) is None:
            value = Value(self, "const", dtype, lanes, (), dtype.fit(number), self.body)
            self._known[key] = value
        return value

    def lift(self, x: Operand) -> Value:
        return x if isinstance(x, Value) else self.const(x)

    def iota(self, lanes: int, dtype: Type = Type.I64) -> Value:
        if lanes == 1:
            return self.const(0, dtype)
        if (key := ("iota", dtype, lanes)) not in self._known:
            self._known[key] = Value(self, "iota", dtype, lanes, (), None, self.body)
        return self._known[key]

    def pure(
        self, op: str, dtype: Type, lanes: int, args: tuple[Value, ...], attr: Any = None
    ) -> Value:
        key = (op, dtype, lanes, args, attr)
        found = self._known.get(key)
        if found is not None and self.sees(found):
            return found
        floor = 0
        for arg in args:
            if arg.block.depth > floor:
                floor = arg.block.depth
        home = self._open[-1]
        for block in self._open[:floor:-1]:
            # A branch may be all that keeps a load in range, or a division from trapping.
            if block.kind == "branch" and op in ("load", "div", "rem"):
                break
            if block.kind == "loop":
                home = self._open[block.depth - 1]
        self._known[key] = value = Value(self, op, dtype, lanes, args, attr, home)
        home.items.append(value)
        return value

    def effect(
        self, op: str, dtype: Type, lanes: int, args: Sequence[Operand], attr: Any = None
    ) -> Value:
        value = Value(self, op, dtype, lanes, tuple(map(self.lift, args)), attr, self._open[-1])
        value.block.items.append(value)
        return value

    def sees(self, value: Value) -> bool:
        """Whether `value` is available here."""
        block = value.block
        return block.depth < len(self._open) and self._open[block.depth] is block

    # Memory. An address is a base and an offset in bytes: LLVM makes better loops of the two apart.

    def pointer(self, base: Value, offset: Operand = 0) -> Value:
        pointer = self.pure("pointer", Type.I64, base.lanes, (base,))
        offset = self.lift(offset)
        if offset.constant == 0:
            return pointer
        return self.pure("advance", Type.I64, max(base.lanes, offset.lanes), (pointer, offset))

    def load(
        self,
        dtype: Type,
        lanes: int,
        base: Value,
        offset: Operand = 0,
        *,
        mask: Value | None = None,
        invariant: bool = False,
    ) -> Value:
        """Consecutive elements, or one for each lane of a vector offset. Masked lanes give 0.

        An `invariant` load reads memory that this routine never writes, so it can be hoisted.
        """
        args = (self.pointer(base, offset), *([] if mask is None else [mask.splat(lanes)]))
        return (self.pure if invariant else self.effect)("load", dtype, lanes, args)

    def store(
        self, value: Operand, base: Value, offset: Operand = 0, *, mask: Value | None = None
    ) -> None:
        value = self.lift(value)
        masks = [] if mask is None else [mask.splat(value.lanes)]
        self.effect("store", value.dtype, 0, (self.pointer(base, offset), value, *masks))

    def stream(self, value: Value, base: Value, offset: Operand = 0) -> None:
        """Stores past the caches, at an address aligned to a register. See `fence`."""
        self.effect("stream", value.dtype, 0, (self.pointer(base, offset), value))

    def fence(self) -> None:
        """Makes streamed stores visible to other threads. So does any atomic operation."""
        self.effect("fence", Type.I64, 0, ())

    def prefetch(self, base: Value, offset: Operand = 0) -> None:
        """Any address will do: a prefetch never faults."""
        self.effect("prefetch", Type.I64, 0, (self.pointer(base, offset),))

    def atomic(
        self,
        op: Literal["load", "store", "xchg", "add", "cmpxchg"],
        address: Value,
        *operands: Operand,
    ) -> Value:
        """On an I64; gives the old value. All but a store are sequentially consistent."""
        lanes = int(op != "store")
        return self.effect("atomic", Type.I64, lanes, (self.pointer(address), *operands), op)

    def stack(self, size: int) -> Value:
        """The address of uninitialised bytes in this routine's frame."""
        value = Value(self, "stack", Type.I64, 1, (), size, self.body)
        self.body.items.append(value)
        return value

    def zeros(self) -> Value:
        """The address of constant zeros, enough for the widest vector."""
        return self.pure("zeros", Type.I64, 1, ())

    def address_of(self, name: str) -> Value:
        return self.pure("symbol", Type.I64, 1, (), name)

    def call(self, callee: str | Value, *args: Operand) -> Value:
        """Calls a routine or a C function, by name or by address."""
        if isinstance(callee, str):
            return self.effect("call", Type.I64, 1, args, callee)
        return self.effect("call", Type.I64, 1, (self.pointer(callee), *args))

    def instruction(self, name: str, dtype: Type, lanes: int, *args: Value) -> Value:
        """A pure intrinsic of the target, by its full name."""
        return self.pure("instruction", dtype, lanes, args, name)

    def pause(self) -> None:
        """Tells the processor that this is a spin loop."""
        if self.target.has("sse2"):
            self.effect("instruction", Type.I64, 0, (), "llvm.x86.sse2.pause")

    def save_float_mode(self, address: Value) -> None:
        """Stores this thread's rounding direction and treatment of subnormals in a word."""
        if self.target.is_x86:
            self.effect("instruction", Type.I64, 0, [self.pointer(address)], "llvm.x86.sse.stmxcsr")
        elif self.target.is_arm:
            self.store(
                self.effect("instruction", Type.I64, 1, (), "llvm.aarch64.get.fpcr"), address
            )

    def adopt_float_mode(self, address: Value) -> None:
        """Gives this thread the mode that `save_float_mode` has stored."""
        if self.target.is_x86:
            self.effect("instruction", Type.I64, 0, [self.pointer(address)], "llvm.x86.sse.ldmxcsr")
        elif self.target.is_arm:
            mode = self.load(Type.I64, 1, address)
            self.effect("instruction", Type.I64, 0, [mode], "llvm.aarch64.set.fpcr")

    # Control

    def cell(self, first: Operand) -> Cell:
        """Lives until the end of the current block."""
        self._cells.append(Cell(self.lift(first)))
        return self._cells[-1]

    @contextmanager
    def _inside(self, block: Block) -> Iterator[None]:
        cells = len(self._cells)
        self._open.append(block)
        yield
        self._open.pop()
        del self._cells[cells:]

    def _phi(self, model: Value, block: Block) -> Value:
        return Value(self, "phi", model.dtype, model.lanes, (), None, block)

    @contextmanager
    def repeat(self) -> Iterator[Callable[[Value], None]]:
        """A do-while loop. The body ends by calling what this gives with the condition."""
        outer, body = self._open[-1], Block("loop", len(self._open))
        firsts = [cell.value for cell in self._cells]
        phis = [self._phi(first, body) for first in firsts]
        for cell, phi in zip(self._cells, phis):
            cell.value = phi
        again: list[Value] = []
        with self._inside(body):
            yield again.append
        carried = []
        for cell, phi, first in zip(self._cells, phis, firsts):
            if cell.value is phi:
                phi.op, phi.args, cell.value = "same", (first,), first
            else:
                carried.append((phi, first, cell.value))
                cell.value = Value(self, "same", phi.dtype, phi.lanes, (cell.value,), None, outer)
        outer.items.append(Repeat(body, carried, *again))

    @contextmanager
    def loop(
        self,
        start: Operand,
        stop: Operand,
        step: Operand = 1,
        *,
        goes_on: Callable[[], Value] | None = None,
    ) -> Iterator[Value]:
        """Like `range`, for a positive step. `goes_on` is asked after each iteration."""
        start, stop, step = map(self.lift, (start, stop, step))
        if start.op == stop.op == step.op == "const" and 0 < stop.attr - start.attr <= step.attr:
            yield start
            return
        with self._branch(start < stop, "guard"):
            counter = self.cell(start)
            with self.repeat() as again:
                index = counter.value
                yield index
                counter.value = index + step
                again((counter.value < stop) & (goes_on() if goes_on else True))

    @contextmanager
    def when(self, condition: Value, *, rare: bool = False) -> Iterator[None]:
        with self._branch(condition, "branch", rare):
            yield

    @contextmanager
    def _branch(
        self, condition: Value, kind: Literal["guard", "branch"], rare: bool = False
    ) -> Iterator[None]:
        depth = len(self._open)
        branch = Branch(condition, Block(kind, depth), Block("branch", depth), [], rare)
        before = [cell.value for cell in self._cells]
        with self._inside(branch.then):
            yield
        taken = [cell.value for cell in self._cells]
        self._merge(branch, taken, before)
        self._last_branch = branch, before, taken

    @contextmanager
    def otherwise(self) -> Iterator[None]:
        """The other side of the `when` that has just ended."""
        assert self._last_branch is not None
        branch, before, taken = self._last_branch
        last = self._open[-1].items.pop()
        assert last is branch
        for cell, value in zip(self._cells, before, strict=True):
            cell.value = value
        with self._inside(branch.otherwise):
            yield
        self._merge(branch, taken, [cell.value for cell in self._cells])

    def _merge(self, branch: Branch, taken: list[Value], skipped: list[Value]) -> None:
        branch.merged = []
        for cell, a, b in zip(self._cells, taken, skipped, strict=True):
            cell.value = a if a is b else self._phi(a, self._open[-1])
            if a is not b:
                branch.merged.append((cell.value, a, b))
        self._open[-1].items.append(branch)

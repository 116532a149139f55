"""What a launch leaves in its parameters: faults that have reached them, and holes."""

from __future__ import annotations

import ast
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from pypto.backends.interpreter.machine import Machine
from pypto.ir import tile as ir
from pypto.ir.expr import Call, Expr
from pypto.ir.types import Array
from pypto.tools.checker import marks
from pypto.tools.checker.faults import Faults
from pypto.tools.checker.findings import Note, Severity
from pypto.tools.checker.marks import FIRST_FAULT, NOTHING
from pypto.tools.checker.program import Pending, Program, writes_in
from pypto.tools.checker.sites import site_of

_NEVER, _IN_PART = "output-not-written", "output-partly-written"
_EMPTY_ADVICE = "store a value for the empty case too, or initialise the output first"


def unused(program: Program, source: ast.FunctionDef | ast.With | None) -> dict[ir.Buffer, Pending]:
    """The parameters that look like outputs, although no statement writes them."""
    found, at = {}, program.position
    is_idle = not (program.function.callbacks or any(map(program.writes.get, program.parameters)))
    nodes = list(ast.walk(source)) if source else []
    for buffer in program.parameters:
        name, is_read = program.name(buffer), bool(program.loads[buffer])
        if program.writes[buffer] or (is_read and not is_idle):
            continue
        names = (n for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store))
        if rebound := next((n for n in names if n.id == name), None):
            text = f"this only rebinds the name {name}: the parameter is never written"
            advice = f"write `{name}[:] = ...`"
            found[buffer] = Pending(_NEVER, "error", site_of(at.file, rebound), text, advice)
        elif not is_read:
            declared = next((n for n in nodes if isinstance(n, ast.arg) and n.arg == name), None)
            site = site_of(at.file, declared) if declared else at
            text = f"the parameter {name} is never written, nor read"
            advice = f"if it is an output, write `{name}[:] = ...` or assemble into it"
            found[buffer] = Pending(_NEVER, "error" if is_idle else "warning", site, text, advice)
    return found


class _Skipped(NamedTuple):
    """A store that did not happen, because a loop had no iterations."""

    store: ir.Store
    loop: Note
    first: int | None  # the flat position at which it would have begun, if the loop has no say


class Outputs:
    def __init__(self, program: Program, machine: Machine, faults: Faults) -> None:
        self._program, self._machine, self._faults = program, machine, faults
        self._skipped: dict[ir.Buffer, list[_Skipped]] = defaultdict(list)
        self._stored_by: dict[ir.Buffer, list[tuple[int, int, ir.Node]]] = defaultdict(list)

    def is_whole_result(self, buffers: Sequence[ir.Buffer]) -> bool:
        """Whether the parameters' old contents play no part, so that holes are of interest."""
        program = self._program
        writes = [write for buffer in buffers for write in program.writes[buffer]]
        return not any(program.loads[buffer] for buffer in buffers) and all(
            isinstance(write, ir.Store) and not write.combine for write in writes
        )

    def stored(self, node: ir.Store | ir.Scatter, buffer: ir.Buffer, written: Array) -> None:
        if (high := int(written.max(initial=0))) >= FIRST_FAULT:
            low = int(written[written >= FIRST_FAULT].min())
            self._stored_by[buffer].append((low, high, node))

    def was_empty(self, loops: Sequence[ir.For]) -> None:
        note = loops[0].position, f"this loop has no iterations{self._faults.where()}"
        inner = {ir.defined(node) for node in ir.walk(loops)}
        for store in writes_in(loops):
            if isinstance(store, ir.Store) and store.ref.buffer in self._program.parameters:
                first = None
                if all(inner.isdisjoint(e.syms) for e in (*store.offsets, *store.ref.shape)):
                    at, shape = map(self._machine.ints, (store.offsets, store.ref.shape))
                    if not marks.sticks_out(shape, at, [1] * len(at)):
                        first = int(np.ravel_multi_index(at, shape))
                self._skipped[store.ref.buffer].append(_Skipped(store, note, first))

    def report_faults(self, buffer: ir.Buffer, shadow: Array) -> None:
        if not (stores := self._stored_by[buffer]):
            return
        shadow, name = self._laid_out(buffer, shadow), self._program.subscripted(buffer)
        for mark in np.unique(shadow[shadow >= FIRST_FAULT]):
            fault = self._faults[mark]
            if not self._faults.report._has(fault.name, "error", fault.at):
                store = next(node for low, high, node in reversed(stores) if low <= mark <= high)
                text = f"it reaches the output {name}{marks.box(shadow == mark)} here"
                self._faults.tell(mark, "error", (store.position, text))

    def _laid_out(self, buffer: ir.Buffer, flat: Array) -> Array:
        return flat.reshape(self._machine.ints(self._program.parameters[buffer].shape))

    def report_holes(self, buffer: ir.Buffer, shadow: Array) -> None:
        stores, holes = self._program.writes[buffer], shadow == NOTHING
        if not stores or not (count := int(holes.sum())):
            return
        name, whole = self._program.subscripted(buffer), count == holes.size
        text = f"{name} is never written"
        if not whole:
            within = marks.box(self._laid_out(buffer, holes))
            text = (
                f"{count} of the {holes.size} elements of {name} are not written, in {name}{within}"
            )
        severity: Severity = "error"
        store: ir.Node
        skipped = (
            s for s in self._skipped[buffer] if whole or (s.first is not None and holes[s.first])
        )
        if cause := next(skipped, None):
            store, advice, notes = cause.store, _EMPTY_ADVICE, [cause.loop]
        elif short := self._short_loop(buffer, holes):
            store, notes = short[0], [(short[1].position, "this loop stops before the last tile")]
            advice = "round the number of iterations up, with pypto.ceildiv"
        else:
            store, severity, notes = stores[0], "warning", []
            advice = "they keep their old contents; if that is not meant, check offsets and bounds"
        finding = _NEVER if whole else _IN_PART
        self._faults.report._add(finding, severity, store.position, text, advice, notes)

    def _short_loop(self, buffer: ir.Buffer, holes: Array) -> tuple[ir.Store, ir.For] | None:
        """A loop over tiles whose count was rounded down: all that it misses is a partial tile."""
        loops = {node.index: node for node in self._program.chunks}
        for store in self._program.writes[buffer]:
            assert isinstance(store, ir.Store)
            if any(e.syms - set(self._program.function.dims) for e in store.ref.shape):
                continue
            shape = self._machine.ints(store.ref.shape)
            laid_out = holes[: math.prod(shape)].reshape(shape)
            for axis, (offset, tile) in enumerate(zip(store.offsets, store.value.shape)):
                rest = shape[axis] % max(tile, 1)
                tail = np.moveaxis(laid_out, axis, 0)[shape[axis] - rest :]
                if rest and tail.size == holes.sum() and tail.all():
                    for loop in (loops[sym] for sym in offset.syms if sym in loops):
                        lengths = self._lengths(loop)
                        if any(
                            n % by and n // by == shape[axis] // tile for n, by in lengths if by
                        ):
                            return store, loop
        return None

    def _lengths(self, loop: ir.For) -> Iterator[tuple[int, ...]]:
        """The lengths, each with its tile, whose quotient rounded down may be the loop's count."""
        ints, dims = self._machine.ints, set(self._program.function.dims)
        if loop.count.terms:
            # A length from data may well be shorter, and rounding up adds a constant.
            for length, tile in _quotients(loop.count):
                if length.syms | tile.syms <= dims and not length.const:
                    yield ints([length, tile])
            return
        # Python has worked the count out, so only what the loop reads can tell.
        for load in ir.walk(loop.body):
            if isinstance(load, ir.Load):
                for size, offset, extent in zip(load.ref.shape, load.offsets, load.shape):
                    if loop.index in offset.syms and size.syms <= dims:
                        yield *ints([size]), extent


def _quotients(e: Expr) -> Iterator[tuple[Expr, ...]]:
    """The operands of each division in an expression."""
    for call in (atom for atoms, _ in e.terms for atom in atoms if isinstance(atom, Call)):
        if call.op == "div":
            yield call.args
        for argument in call.args:
            yield from _quotients(argument)

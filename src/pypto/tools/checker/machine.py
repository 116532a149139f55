"""The interpreter, with marks beside its tiles and integers. `memory` has those of buffers."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from pypto.backends.interpreter import values
from pypto.backends.interpreter.machine import Machine
from pypto.ir import scalar
from pypto.ir import tile as ir
from pypto.ir.expr import Expr, Sym
from pypto.ir.faults import Fault
from pypto.ir.types import Array, Type
from pypto.tools.checker import marks, nans
from pypto.tools.checker.faults import Faults, Trip
from pypto.tools.checker.findings import Report
from pypto.tools.checker.marks import CLEAN, FIRST_FAULT, NOTHING, Marks
from pypto.tools.checker.memory import Memory, Source
from pypto.tools.checker.program import Program, writes_in
from pypto.tools.checker.sites import LoopIndex, Site, op_of
from pypto.tools.checker.subscripts import Subscripts

# These define what stands for padding, and so do the nodes that no call of the user's made.
_FILLING = frozenset(["", "pad", "fillpad", "topk", "sort32", "quant_mx"]).union(
    ["conv", "conv_backward_input", "conv_backward_filter"]
)
_INDEXING = frozenset(["gather", "index_select", "gather_in_ub", "gather_in_l1"])
_PADDING_ADVICE = {
    "reshape": "give the reshape a valid_shape, or call pypto.fillpad first",
    "view": "keep the view's valid_shape within that of its source",
    "concat": "narrow the result with a view, or call pypto.fillpad on the pieces",
    "expand_clone": "give expand_clone a valid_shape",
    "matmul": "give the left operand the same valid K as the right one",
}
_ELEMENTWISE_ADVICE = "the first operand gives the valid shape: narrow it, or put the other first"
# An integer matters if putting one of these in its place changes the expression.
_TRIALS = (1, -1, 2**31 - 1, -(2**31))

# The finding for each kind of failed check.
_FINDINGS = {
    "index": "index-out-of-bounds",
    "argument": "index-out-of-bounds",
    "view": "view-out-of-bounds",
    "store": "store-out-of-bounds",
    "number": "number-out-of-bounds",
    "value": "invalid-value",
    "assertion": "invalid-value",
}


def run(program: Program, memory: Sequence[Array], dims: Sequence[int], report: Report) -> None:
    machine = Checked(program, memory, dims, report)
    with np.errstate(all="ignore"):
        machine.block(program.function.body)
    machine.memory.finish()
    machine.report_failed_checks()


class Checked(Machine):
    def __init__(
        self, program: Program, memory: Sequence[Array], dims: Sequence[int], report: Report
    ) -> None:
        super().__init__(program.function, memory, dims)
        self.program, self.faults = program, Faults(report, program.excuses)
        self.memory = Memory(program, self, self.faults, memory)
        self.subscripts = Subscripts(self.faults)
        self.marks: dict[ir.Tile, Marks] = {}
        self.sources: dict[ir.Tile, Source] = {}
        self.bad: dict[Sym | ir.Var, np.int32] = {}  # the integers that stem from a fault
        self._control: np.int32 | None = None  # the fault that decided on this block
        self._failed: dict[int, tuple[ir.Site, str, str]] = {}
        self._trips = 0  # of the chunks of one loop so far

    def execute(self, node: ir.Node) -> None:
        match node:
            case ir.Tile():
                super().execute(node)
                self._tile(node)
            case ir.For():
                self._loop(node)
            case ir.If():
                outer = self._decide(node, scalar.truth(node.condition))
                super().execute(node)
                self._control = outer
            case ir.Store() | ir.Scatter() | ir.Assign() | ir.Declare():
                self._write(node)
                super().execute(node)
            case ir.Check():
                super().execute(node)
            case ir.HostCall():
                super().execute(node)
                self._host_call(node)
            case _:
                self._integer(node)

    def note(self, fault: Fault) -> None:
        """What would make the call raise is an error here, and the program goes on."""
        site, (text, advice) = self.sites[fault.site], fault.describe(self.sites)
        self._failed.setdefault(fault.site, (site, text + self.faults.where(), advice))

    def report_failed_checks(self) -> None:
        """They come last, since a finding that the marks give for the same line says more."""
        for site, text, advice in self._failed.values():
            places = {(finding.file, finding.line) for finding in self.faults.report.errors}
            if site.kind != "value" or site.position not in places:
                self.faults.report._add(_FINDINGS[site.kind], "error", site.position, text, advice)

    # Tiles

    def _tile(self, node: ir.Tile) -> None:
        result, inputs = self.tiles[node], [self.tiles[x] for x in node.operands]
        found: Marks = None
        if isinstance(node, ir.Load):
            found, self.sources[node] = self.memory.load(node, result.shape)
        else:
            self.sources[node] = self._source(node)
        if result.size and inputs:
            operands = [self.marks[x] for x in node.operands]
            if isinstance(node, ir.Gather):
                found = self._gather(node, inputs, operands, result.shape)
            else:
                settle = functools.partial(self._settle, node)
                found = marks.propagate(node, inputs, operands, result.shape, self.ints, settle)
            found = self._nans(node, inputs, result, found)
        if self.program.is_for_ascend and (fault := self.subscripts.see(node, result.shape)):
            found = np.maximum(marks.dense(found, result.shape), fault)
        has_scalars = self.bad and isinstance(node, ir.Load | ir.Window | ir.Splat)
        if has_scalars and (fault := self._fault_in(ir.scalars(node))):
            found = np.broadcast_to(fault, result.shape)
        if found is not None and found.max(initial=CLEAN) == CLEAN:
            found = None
        self.marks[node] = found

    def _source(self, node: ir.Tile) -> Source:
        found = Source.CONSTANT
        for operand in node.operands:
            source = self.sources[operand]
            is_stretched = isinstance(node, ir.Map) and operand.shape != node.shape
            if source > found and not (is_stretched and source is Source.DATA):
                found = source
        return found

    def _settle(self, node: ir.Tile, found: Array, operand: Array) -> Array:
        """Makes a fault of the elements that come from outside an operand's valid box."""
        if found.min() > NOTHING:
            return found
        op, outside = op_of(node), found == NOTHING
        self.sources[node] = Source.FILLED if op and op in _FILLING else Source.PADDED
        if op in _FILLING:
            return np.maximum(found, CLEAN)
        assert isinstance(node.position, Site)
        if isinstance(node, ir.Window) and op in ("view", "read"):
            whole, offsets = marks.sizes(node.operands[0], operand.shape), self.ints(node.offsets)
            if marks.sticks_out(whole, offsets, found.shape):
                name = node.position.subject or "the tensor"
                fault = self.memory.outside(node, name, whole, offsets, found.shape)
                return np.where(outside, fault, found)
        what = {"read": "view"}.get(op, op)
        text = (
            f"{what} makes padding valid: {marks.box(outside)} of its result comes from outside "
            f"the valid {list(operand.shape)} of an operand"
        )
        advice = _PADDING_ADVICE.get(what, _ELEMENTWISE_ADVICE)
        return np.where(outside, self.faults.new("padding-read", node, text, advice), found)

    def _gather(
        self, node: ir.Gather, inputs: Sequence[Array], found: list[Marks], valid: tuple[int, ...]
    ) -> Marks:
        table, tiles = inputs[0], node.operands[1:]
        indices = values.stretched(tiles, inputs[1:], node.shape, valid)
        inside, places = values.addresses(table.shape, indices)
        result = np.zeros(valid, np.int32)
        result[inside] = CLEAN if found[0] is None else found[0].reshape(-1)[places]
        shadows = [marks.dense(m, x.shape) for m, x in zip(found[1:], inputs[1:])]
        worst = functools.reduce(np.maximum, values.stretched(tiles, shadows, node.shape, valid))
        result = np.where(worst > CLEAN, worst, result)
        if result.min() == NOTHING and op_of(node) in _INDEXING:
            assert isinstance(node.position, Site)
            whole = marks.sizes(node.operands[0], table.shape)
            stray = ~values.addresses(whole, indices)[0] & (result == NOTHING)
            if stray.any():
                name, load = node.position.subject or "the tensor", node.operands[0]
                if isinstance(load, ir.Load) and load.ref.buffer in self.program.packed:
                    name = f"bytes({name})"
                fault = self.memory.stray_index(node, name, whole, indices, stray)
                self.faults.tell(fault, "warning")
                result = np.where(stray, fault, result)
        return self._settle(node, result, table)

    def _nans(self, node: ir.Tile, inputs: Sequence[Array], result: Array, found: Marks) -> Marks:
        if found is not None and self.faults.has_nan and node.dtype is Type.BOOL:
            # A test has a definite outcome for a NaN, and is how a kernel gets rid of one.
            tested = [
                m for m in np.unique(found) if m >= FIRST_FAULT and self.faults[m].name == "nan"
            ]
            return np.where(np.isin(found, tested), np.int32(CLEAN), found)
        if not nans.can_make(node) or not (is_nan := np.isnan(result)).any():
            return found
        found = marks.dense(found, result.shape)
        if not (fresh := nans.made(node, inputs, is_nan) & (found == CLEAN)).any():
            return found
        formula, advice = nans.explain(node, inputs, fresh)
        text = f"{op_of(node)} makes NaN in {marks.box(fresh)} of its result: {formula}"
        self.faults.has_nan = True
        return np.where(fresh, self.faults.new("nan", node, text, advice), found)

    def _write(self, node: ir.Store | ir.Scatter | ir.Assign | ir.Declare) -> None:
        if isinstance(node, ir.Declare):
            self.memory.declare(node)
            return
        found, source = self.marks[node.value], self.sources[node.value]
        offsets = node.offsets if isinstance(node, ir.Store) else ()
        if fault := self._control or self._fault_in(offsets):
            found = np.broadcast_to(fault, self.tiles[node.value].shape)
        if isinstance(node, ir.Assign):
            self.memory.assign(node, found, source)
            self.subscripts.assign(node)
        elif isinstance(node, ir.Store):
            self.memory.store(node, found, source)
            if longer := self.subscripts.longer(node.value):
                self.memory.store_padding(node, longer)
        else:
            for fault in (f for x in node.indices for f in self.subscripts.longer(x).values()):
                self.faults.tell(fault, "error", (node.position, "it serves as an index here"))
            self.memory.scatter(node, [found, *(self.marks[index] for index in node.indices)])

    def _host_call(self, node: ir.HostCall) -> None:
        if node.result:
            self.memory.receive(node.result.buffer)
        for found in (self.marks[x] for x in node.tiles if op_of(node).startswith("shmem_")):
            if found is not None and (fault := found.max()) >= FIRST_FAULT:
                self.faults.tell(fault, "error", (node.position, "it is sent to a rank here"))

    # Integers

    def _fault_in(self, exprs: Sequence[Expr]) -> np.int32 | None:
        for e in exprs if self.bad else ():
            if suspects := [sym for sym in e.syms if sym in self.bad]:
                known = {sym: self.syms[sym] for sym in e.syms}
                value = scalar.evaluate(e, known)
                for trial in _TRIALS:
                    if scalar.evaluate(e, known | dict.fromkeys(suspects, trial)) != value:
                        return min(self.bad[sym] for sym in suspects)
        return None

    def _integer(self, node: ir.Node) -> None:
        races = self.memory.races
        if isinstance(node, ir.SetVar) and races.loops:
            races.set_variable(node, self.vars.get(node.var, 0))
        super().execute(node)
        match node:
            case ir.SetVar(var=LoopIndex() as var):
                if self.faults.trips:
                    self.faults.trips[-1].label = f"{var.name}={self.vars[var]}"
            case ir.SetVar():
                self._mark(node.var, self._fault_in([node.value]))
            case ir.GetVar():
                raced = races.get_variable(node, self.syms[node.sym]) if races.loops else None
                self._mark(node.sym, self.bad.get(node.var) or raced)
            case ir.Extract():
                found = self.marks[node.value]
                self._mark(node.sym, None if found is None else found.flat[0])

    def _mark(self, integer: Sym | ir.Var, fault: np.int32 | None) -> None:
        if fault and fault >= FIRST_FAULT:
            self.bad[integer] = fault
        else:
            self.bad.pop(integer, None)

    # Control

    def _decide(self, node: ir.For | ir.If, test: Expr) -> np.int32 | None:
        """Follows a fault in the test of a construct, and gives the control to go back to."""
        outer = self._control
        if fault := self._fault_in([test]):
            # Filling part of a local is the one effect that a later mask may undo.
            writes, parameters = list(writes_in([node])), self.program.parameters
            if writes and all(
                type(w) is ir.Store and w.ref.buffer not in parameters for w in writes
            ):
                self._control = fault
            else:
                what = "how often this loop runs" if isinstance(node, ir.For) else "this branch"
                self.faults.tell(fault, "error", (node.position, f"it decides {what}"))
        return outer

    def _loop(self, node: ir.For) -> None:
        (count,), chunks = self.ints([node.count]), self.program.chunks[node]
        trips = max(count, 0) + (0 if node is chunks[0] else self._trips)
        outer, races = self._decide(node, node.count), self.memory.races
        if trips > 1 and node.position:
            for pending in self.program.if_repeated.get(node.position, ()):
                self.faults.report._add(*pending)
        if not trips and node is chunks[-1] and any(c.count.interval[1] > 1 for c in chunks):
            self.memory.outputs.was_empty(chunks)
        self.faults.trips.append(Trip(node))
        if node.parallel:
            races.open(node)
        for index in range(count):
            self.syms[node.index] = index
            if node.parallel:
                races.begin_trip()
            self.block(node.body)
        if node.parallel:
            races.close()
        self.faults.trips.pop()
        self._control, self._trips = outer, trips

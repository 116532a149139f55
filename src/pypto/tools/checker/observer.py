"""Watches kernels being traced: marks what each call makes, and applies the static rules."""

from __future__ import annotations

import ast
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any
from weakref import WeakKeyDictionary

from pypto import error
from pypto.backends import interpreter
from pypto.compat import dialect
from pypto.compat.releases import TO_0_2_0, Release
from pypto.frontend.jit.flow.phis import Phi
from pypto.frontend.recording.paths import user_frame
from pypto.frontend.traced import Traced
from pypto.ir import tile as ir
from pypto.ir.types import Array
from pypto.language import trace
from pypto.language.control import KEYWORDS
from pypto.language.enums import TileOpFormat
from pypto.language.extensions import Extension
from pypto.language.tensor import Tensor
from pypto.tools.checker import machine, outputs
from pypto.tools.checker.ascend import Ascend, extensions
from pypto.tools.checker.ascend.chips import Chip
from pypto.tools.checker.calls import Call, tensors_in
from pypto.tools.checker.carrying import Carrying
from pypto.tools.checker.findings import Report
from pypto.tools.checker.program import Program
from pypto.tools.checker.sites import LoopIndex, Site, statement
from pypto.tools.checker.verdicts import Verdicts
from pypto.tools.checker.view_stores import ViewStores

_SUBSCRIPTS = ("read", "write")  # the calls that these make count as the user's own


class Observer:
    interprets = True

    def __init__(self, report: Report, chip: Chip | None, release: Release | None) -> None:
        self.report, self.chip, self.release, self.is_active = report, chip, release, True
        self._watch: _Watch | None = None  # one kernel is traced at a time

    def _watching(self, now: trace.Trace) -> _Watch:
        if self._watch is None or self._watch.trace is not now:
            self._watch = _Watch(now, self.report, self.chip)
        return self._watch

    def call(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        now = trace.active()
        if now is None or (watch := self._watching(now)).is_inside_call:
            return function(*args, **kwargs)
        return watch.call(function, args, kwargs)

    def finish(self, traced: Traced) -> None:
        program, self._watch = self._watching(trace.current()).finish(traced, self.release), None

        def run(function: ir.Function, memory: Sequence[Array], dims: Sequence[int]) -> None:
            if self.is_active:
                self.report.launches += 1
                if self.chip:  # A launch may have added to them.
                    extensions.tell(traced.extensions, program.position, self.report)
                # A launch may ask for another version, such as one for short arguments.
                is_same = function is program.function
                version = program if is_same else dataclasses.replace(program, function=function)
                machine.run(version, memory, dims, self.report)
            else:  # a recording has outlived the check
                interpreter.run(function, memory, dims)

        traced.runner = run


class _Watch:
    """What is known of the kernel that is being traced."""

    def __init__(self, now: trace.Trace, report: Report, chip: Chip | None) -> None:
        self.trace, self.is_inside_call, self._report = now, False, report
        self._names: WeakKeyDictionary[ir.Buffer, str] = WeakKeyDictionary()
        self._carrying, self._view_stores = Carrying(now), ViewStores()
        self._ascend = Ascend(chip) if chip else None
        self._code = user_frame().f_code  # that makes the first call
        for name, value in user_frame().f_locals.items():
            if isinstance(value, Tensor):
                self._name_memory(value, name)

    def call(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        frame, op = user_frame(), function.__name__
        operands = list(tensors_in([args, kwargs]))
        names = _names_of(operands, frame)
        span = error._span(frame, frame.f_lasti, frame.f_lineno)
        site = Site.of(span, op, names[0] if names else "")
        site.states_valid_shape = kwargs.get("valid_shape") is not None
        nodes = self.trace.builder.block.nodes
        count, self.is_inside_call = len(nodes), op not in _SUBSCRIPTS
        uses = len(self.trace.extensions)
        try:
            result = function(*args, **kwargs)
        finally:
            self.is_inside_call = False
        for node in ir.walk(nodes[count:]):
            if not isinstance(node.position, Site):
                node.position = site
        for tensor, name in zip(operands, names):
            self._name_memory(tensor, name)
        call = Call.of(function, args, kwargs, result, site)
        if op in ("loop", "loop_unroll"):
            self._check_keywords(call)
            return call.result.through(functools.partial(self._loop, call))
        self._carrying.see(call)
        self._view_stores.see(call)
        if self._ascend and extensions.computes_in_fp64(call):
            self.trace.uses(Extension.FP64, op)
        if self._ascend and len(self.trace.extensions) == uses:  # The rules know only PyPTO.
            self._ascend.see(call)
        return result

    def _name_memory(self, tensor: Tensor, name: str) -> None:
        cell = tensor._handle._cell
        for slot in cell.slots.values() if name and cell and cell.trace is self.trace else ():
            self._names.setdefault(slot.storage.ref.buffer, name)

    def _check_keywords(self, call: Call) -> None:
        for keyword in call.arguments.get("hints", ()):
            if keyword not in KEYWORDS:
                advice = error.suggestion(keyword, KEYWORDS).removeprefix("\nhelp: ")
                text = f"{call.op} has no keyword {keyword!r}, and ignores it"
                note = None, f"its keywords are {', '.join(KEYWORDS)}"
                self._report._add(
                    "unknown-loop-keyword", "warning", call.site, text, advice, [note]
                )

    def _loop(self, call: Call, items: Iterator[Any]) -> Iterator[Any]:
        """The loop's own items. Like the loop itself, this cleans nothing up if it is abandoned."""
        frame, nodes = user_frame(), self.trace.builder.block.nodes
        count = len(nodes)
        source = statement(ir.Position(frame.f_code.co_filename, frame.f_lineno), ast.For)
        targets = (
            [n.id for n in ast.walk(source.target) if isinstance(n, ast.Name)] if source else []
        )
        label = targets[0] if targets else str(call.arguments.get("idx_name") or "i")
        if self._ascend:
            self._ascend.open_loop(call)
        for item in items:
            index = trace.integer(item[0] if isinstance(item, tuple) else item)
            if index.terms:
                self.trace.builder.set(LoopIndex(label), index)
            top = self._carrying.begin_pass(frame)
            yield item
            self._carrying.end_pass(top, frame, source, call.site)
        loops = [node for node in nodes[count:] if isinstance(node, ir.For)]
        for node in loops:
            if not isinstance(node.position, Site):
                node.position = call.site
        if self._ascend:
            self._ascend.close_loop(loops)

    def finish(self, traced: Traced, release: Release | None) -> Program:
        function = traced.function
        code = getattr(self.trace, "kernel", None)
        if code:
            self._names |= {ref.buffer: ref.buffer.name for ref in function.params}
        elif self._code is not user_frame().f_code:  # a `with` block has called a function
            code = self._code
        source: ast.FunctionDef | ast.With | None
        if code:
            at = ir.Position(code.co_filename, code.co_firstlineno)
            source = statement(at, ast.FunctionDef)
        else:
            at = ir.Position(user_frame().f_code.co_filename, user_frame().f_lineno)
            source = statement(at, ast.With)
        program = Program(function, at, dict(self._names), self._carrying.suspects)
        program.packed = self.trace.packed
        program.is_for_ascend = self._ascend is not None
        verdicts = Verdicts(release, dialect.current())
        # A line that uses an extension has to be written anew, whatever else Ascend says of it.
        extended = {use.position for use in traced.extensions}
        found = self._ascend.found if self._ascend else ()
        verdicts.tell([x for x in found if x[0] not in extended], at, self._report)
        if self._ascend:
            extensions.tell(traced.extensions, at, self._report)
        if TO_0_2_0.has(verdicts.release):
            excuse = f"release {verdicts.release} ignores parallel=True; from 9.1.0 on it counts"
            program.excuses["race"] = excuse
        for ref, parameter in zip(function.params, traced.interface.parameters):
            if parameter.format is TileOpFormat.TILEOP_NZ:
                program.padded.add(ref.buffer)
        if not self._view_stores.report(program, self._report):
            program.unused = outputs.unused(program, source)
        return program


def _names_of(tensors: Sequence[Tensor], frame: FrameType) -> list[str]:
    """What the user's function calls each, or else the name that it was given, if any."""
    variables = {}
    for name, value in reversed(frame.f_locals.items() if tensors else ()):
        variables[id(value.result if isinstance(value, Phi) else value)] = name
    return [variables.get(id(tensor)) or str(tensor.name) for tensor in tensors]

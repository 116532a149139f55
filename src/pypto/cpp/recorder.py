"""FUNCTION, LOOP and IF, on top of the recording form."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import pypto
from pypto.cpp.recorded import Recorded
from pypto.frontend.recording.function import Function
from pypto.language import control, trace
from pypto.language.cells import Alias
from pypto.language.symbolic import SymbolicScalar, SymInt, to_expr
from pypto.language.tensor import Tensor
from pypto.passes.tile import aliasing

Pairs = Sequence[tuple[Tensor, Tensor]]


@dataclass
class _Open:
    """A FUNCTION whose block is running."""

    name: str
    parameters: list[Tensor]
    pairs: Pairs
    function: Function | None = None
    # Only a loop can trace both sides of an IF. One outside any has the block run again inside one.
    needs_loop: bool = False
    passes: Iterator[SymbolicScalar] | None = None
    # Copies of a dynamic parameter share its memory. If that turns out to be written, the block
    # runs again and they get their own. Both hold positions.
    lent: set[int] = field(default_factory=set)
    copied: set[int] = field(default_factory=set)


@dataclass
class _Loop:
    range: control.LoopRange
    passes: Iterator[SymbolicScalar]
    index: SymbolicScalar | None = None


class Recorder:
    def __init__(self) -> None:
        self._open: _Open | None = None
        self._loops: list[_Loop] = []
        self._last: Recorded | None = None

    def begin(self, name: str, inputs: list[Tensor], outputs: list[Tensor], pairs: Pairs) -> None:
        if self._open:
            raise RuntimeError(f"FUNCTION {name} is inside FUNCTION {self._open.name}")
        if stranger := next((x for _, x in pairs if x.id not in [y.id for y in inputs]), None):
            raise ValueError(f"each pair is {{output, input}}, but {stranger!r} is no input")
        self._last = None
        self._enter(_Open(name, [*inputs, *outputs], pairs))

    def _enter(self, now: _Open) -> None:
        # A tensor that is listed twice is one parameter, and its other place takes the same buffer.
        ids = [x.id for x in now.parameters]
        own = [x if ids.index(x.id) == k else x.copy(x.name) for k, x in enumerate(now.parameters)]
        now.function = pypto.function(now.name, *own).__enter__()
        self._open, self._loops = now, []
        try:
            for output, source in now.pairs:
                if output.id not in ids:
                    output._handle = _laid_over(output, source)._handle
            if now.needs_loop:
                next(passes := iter(control.loop(1)))
                now.passes = passes
        except BaseException:
            self.abandon()
            raise

    def end(self, may_repeat: bool) -> bool:
        """Whether the block must run again."""
        now = self._open
        if now is None or now.function is None:
            raise RuntimeError("this FUNCTION was begun by a compiler that has died")
        try:
            if now.needs_loop and not may_repeat:
                raise RuntimeError("a FUNCTION that has an IF cannot be left by `return`")
            if now.needs_loop and now.passes is None:
                self.abandon()
                self._enter(now)
                return True
            if now.passes and next(now.passes, None) is not None:
                return True
            now.function.__exit__(None, None, None)
        except BaseException:
            self.abandon()
            raise
        self._open = None
        traced = now.function._traced
        assert traced
        written = aliasing.written(traced.function)
        if changed := {k for k in now.lent - now.copied if written[k]}:
            if not may_repeat:
                text = "a FUNCTION that copies and writes a dynamic tensor"
                raise RuntimeError(f"{text} cannot be left by `return`")
            now.copied |= changed
            self._enter(now)
            return True
        self._last = Recorded(traced, now.parameters, now.pairs)
        return False

    def copy(self, source: Tensor) -> Tensor:
        """A new variable with the same value."""
        if trace.active() is None:
            return Tensor._holding(source._handle.twin(), source.name)
        result = Tensor(name=source.name)
        if self._lends(source):
            result._handle = pypto.view(source, source.shape, [0] * source.dim)._handle
        elif not source.is_empty():
            result.move(source)
        return result

    def _lends(self, source: Tensor) -> bool:
        """C++ passes tensors by value freely, and that must not copy a whole cache."""
        cell, now = source._handle.cell, self._open
        if not (now and isinstance(cell, Alias) and cell.in_parameter):
            return False
        if source._handle.type.is_static:  # a view of it is a value
            return True
        buffers = [ref.buffer for ref in trace.current().builder.params]
        now.lent.add(position := buffers.index(cell.memory.storage.ref.buffer))
        return position not in now.copied

    def abandon(self) -> None:
        self._open = None
        pypto._controller.reset()

    def reset(self) -> None:
        if self._open:
            raise RuntimeError("config::Reset cannot be called inside a FUNCTION")
        self._last = None
        pypto.reset_options()

    def last(self) -> list[object]:
        if self._last is None:
            raise RuntimeError("no FUNCTION has been recorded")
        return [self._last, *self._last.describe()]

    def loop(self, name: str, begin: SymInt, end: SymInt, step: SymInt, parallel: bool) -> _Loop:
        if self._open is None:
            raise RuntimeError("a LOOP must be inside a FUNCTION")
        passes = iter(control.loop(begin, end, step, idx_name=name, parallel=parallel))
        self._loops.append(_Loop(control.LoopRange(begin, end, step), passes))
        return self._loops[-1]

    def repeats(self, loop: _Loop) -> bool:
        """Whether the loop may have several trips."""
        span, step = (
            to_expr(x).value for x in (loop.range.end() - loop.range.begin(), loop.range.step())
        )
        return span is None or step is None or len(range(0, span, step)) > 1

    def advance(self, loop: _Loop) -> SymbolicScalar | None:
        index = loop.index = next(loop.passes, None)
        if index is None:
            self._loops = [other for other in self._loops if other is not loop]
        return index

    def decide(self, condition: SymInt) -> bool:
        test, now = control.cond(condition), self._open
        if now and not trace.current().depth and not SymbolicScalar(condition).is_concrete():
            now.needs_loop = True
            return False
        return bool(test)

    def is_begin(self, index: SymInt, begin: SymInt) -> SymbolicScalar:
        loop = self._loop_of(index)
        if loop and to_expr(begin) is to_expr(loop.range.begin()):
            return control.is_loop_begin(index)
        return SymbolicScalar(SymbolicScalar(index) == begin)

    def is_end(self, index: SymInt, end: SymInt) -> SymbolicScalar:
        loop = self._loop_of(index)
        if loop is None:
            raise ValueError(f"IsLoopEnd needs the index of a LOOP itself, not {index}")
        if to_expr(end) is to_expr(loop.range.end()):
            return control.is_loop_end(index)
        step = loop.range.step()
        return SymbolicScalar.tenary(step > 0, step + index >= end, step + index <= end)

    def _loop_of(self, index: SymInt) -> _Loop | None:
        return next((loop for loop in self._loops if loop.index is index), None)


def _laid_over(output: Tensor, source: Tensor) -> Tensor:
    if output.is_empty():
        return pypto.reshape(source, source.shape, inplace=True)
    if output.dtype is not source.dtype:
        raise ValueError(f"{output!r} cannot share memory with {source!r}, of another dtype")
    is_static = all(isinstance(size, int) for size in output.shape)
    return pypto.reshape(source, output.shape if is_static else source.shape, inplace=True)

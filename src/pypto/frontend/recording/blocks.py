"""Traces the block of `with pypto.function(...)`.

Most blocks run once. But only a loop can take both sides of a condition, so the first one outside
every loop makes the present pass a rehearsal. When that ends, its trace is dropped, and the block
runs again as the body of a one-trip loop: once for each path.
"""

from __future__ import annotations

import contextlib
import sys
import traceback
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import NoReturn

from pypto.error import FeError, user_span
from pypto.frontend.recording import frames
from pypto.frontend.recording.paths import Explorer, Path, needs_loop
from pypto.frontend.traced import Traced
from pypto.language import control, options
from pypto.language.cells import Cell, Kind
from pypto.language.handle import Handle
from pypto.language.parameters import Parameters
from pypto.language.symbolic import is_free
from pypto.language.tensor import Tensor

_UNREPEATABLE = "outside loops, the block of `with pypto.function` runs again, but this one cannot"


class Recording(Explorer):
    """One trace of a block. `rehearsal` is the one that it replaces."""

    def __init__(self, run: BlockRun, rehearsal: Recording | None) -> None:
        super().__init__()
        self._run: BlockRun | None = run
        self._rehearsal = rehearsal
        self._borrowed: dict[Handle, tuple[Kind, Cell | None]] = {}  # as they were outside
        if rehearsal:
            data = (sym for sym in rehearsal.builder.home if sym.wild and not is_free(sym))
            self.promised |= dict.fromkeys(data, _refuse_kept_scalar)

    def refuse(self, error: FeError) -> None:
        self.refuse_launch(error)  # Many programs record what they never run.

    def borrow(self, handle: Handle) -> None:
        self._borrowed.setdefault(handle, (handle.type, handle._cell))

    def adopt(self, handle: Handle) -> bool:
        self.borrow(handle)
        self.note_effect()
        return handle._cell is not None and handle._cell.trace is self._rehearsal

    def note_effect(self) -> None:
        if self._run:
            self._run.note_effect()

    def give_back(self) -> None:
        """Leaves the tensors from outside as this trace has found them."""
        for handle, state in self._borrowed.items():
            handle.type, handle._cell = state

    def begin_path_outside_loops(self) -> None:
        if not self._run or self._open_paths or self.block is not self.start.block:
            raise needs_loop()
        self._run.rehearse()
        self._open_paths.append(Path(self.block, []))

    def release(self) -> None:
        """The parameters keep their trace alive, and it must not do that to the user's frame."""
        self._run = self._rehearsal = None
        self._borrowed.clear()


def _refuse_kept_scalar() -> NoReturn:
    raise needs_loop("the block has run again for it, and has kept this scalar from an earlier run")


class BlockRun:
    """The block that `frame` is entering, with `tensors` for its parameters."""

    def __init__(self, frame: FrameType, tensors: Sequence[Tensor]) -> None:
        self._frame, self._offset, self._tensors = frame, frame.f_lasti, tensors
        self._values = dict(frames.variables(frame))
        self._settings, self._depth = options.settings(), len(options.scopes.stack)
        self._first_effect: int | None = (
            None  # the frame's offset, when a tensor could first change
        )
        self._repeater: frames.Repeater | None = None
        self._passes: Iterator[bool] = iter(())
        self._unfinished: FeError | None = None  # what to raise unless all paths get their turn
        self._scope: options.Scope | None = None
        self._exits = contextlib.ExitStack()
        self._begin(None)

    def _begin(self, rehearsal: Recording | None) -> None:
        now = self._trace = Recording(self, rehearsal)
        with contextlib.ExitStack() as exits:
            exits.callback(now.release)
            exits.callback(now.enter())
            self._parameters = Parameters(now)
            for tensor in self._tensors:
                now.borrow(tensor._handle)
                self._parameters.add(tensor)
            self._exits = exits.pop_all()
        now.shared_writes.watch(now.note_effect)

    def note_effect(self) -> None:
        self._first_effect = self._first_effect or self._frame.f_lasti

    def rehearse(self) -> None:
        """Has the block run again when this pass ends, if that is possible."""
        self.note_effect()
        error, block = needs_loop(_UNREPEATABLE), frames.with_block(self._frame, self._offset)
        is_running = any(frame is self._frame for frame, _ in traceback.walk_stack(sys._getframe()))
        # A further item of the `with` statement may be entered only once, and so must do nothing.
        if not (block and is_running and block.start <= (self._first_effect or 0)):
            raise error
        self._unfinished = error.at(span) if (span := user_span(error)) else error
        passes = self._repeated()
        self._repeater = frames.Repeater(self._frame, block, self._values, lambda: next(passes))

    def _repeated(self) -> Iterator[bool]:
        """Is resumed as each pass ends, and says whether there is another."""
        rehearsal = self._trace
        rehearsal.finish("rehearsal")  # which refuses a loop that it has left early
        rehearsal.give_back()
        self._exits.close()
        self._begin(rehearsal)
        # The options go back to those at the start, under the scopes of any further items.
        further = [level.owner for level in options.scopes.stack[self._depth :] if level.owner]
        with contextlib.ExitStack() as scopes:
            for scope in options.Scope(options.defaults | self._settings), *further:
                scopes.enter_context(scope)
            self._exits.push(outer := scopes.pop_all())
        for _ in control.loop(1):
            yield True
        outer.close()
        self._unfinished = None
        yield False

    def finish(self, name: str) -> Traced:
        if error := (self._repeater and self._repeater.error) or self._unfinished:
            raise error
        return Traced.finish(self._trace, name, self._parameters)

    def close(self) -> None:
        if self._repeater:
            self._repeater.stop()
        for tensor in self._tensors:
            if tensor.id in self._parameters.memories:  # It may serve another recording.
                tensor._handle.type = tensor._handle.owner.kind
        self._exits.close()

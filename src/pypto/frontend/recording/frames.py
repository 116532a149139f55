"""What only a debugger can do to a running frame: rebind its variables, and repeat a `with` block.

Python cannot loop over the block of a `with` statement. But a trace function is told of each new
line, and may move the frame to another. The code that leaves the block belongs to the line of the
`with`, so when that line comes up again, the frame is sent back to the block's first line.

This needs no source, and nothing but the standard library.
"""

from __future__ import annotations

import contextlib
import ctypes
import dis
import inspect
import sys
import warnings
from collections.abc import Callable, Mapping
from types import FrameType
from typing import Any, NamedTuple

_HANDLERS = "PUSH_EXC_INFO", "WITH_EXCEPT_START"
_STORES = "STORE_FAST", "STORE_DEREF", "STORE_NAME"


def _is_function(frame: FrameType) -> bool:
    return bool(frame.f_code.co_flags & inspect.CO_OPTIMIZED)


def variables(frame: FrameType) -> dict[str, Any]:
    """The frame's own variables."""
    # From Python 3.12, a jump binds the variables of a module's comprehensions for good. Its
    # `f_locals` is then a new mapping each time, in which those hide the module's own.
    found = frame.f_locals
    return found if _is_function(frame) or found is frame.f_locals else frame.f_globals


def rebind(frame: FrameType, values: Mapping[str, object]) -> None:
    """Assigns to the frame's own variables."""
    own = variables(frame)
    for name, value in values.items():
        own[name] = value
    if sys.version_info < (3, 13) and _is_function(frame):  # Until then, it has only a copy.
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), 0)


class WithBlock(NamedTuple):
    """The block of a `with` statement. It may lie inside further items of that statement."""

    start: int  # the offset of its first instruction
    first_line: int
    exit_line: int  # that the code which leaves it belongs to
    targets: frozenset[str]  # the variables that `as` has assigned before it
    handlers: frozenset[int]  # the offsets at which an exception may begin to leave it


def with_block(frame: FrameType, offset: int) -> WithBlock | None:
    """The block whose `__enter__` the frame has called at an offset, if it can be repeated."""
    code = frame.f_code
    if code.co_varnames and not _is_function(frame) and variables(frame) is not frame.f_globals:
        return None  # After a jump, nothing would lead to its variables.
    bytecode = dis.Bytecode(code)
    steps = [x for x in bytecode if x.opname != "EXTENDED_ARG" or x.is_jump_target]
    lines = [x.positions.lineno if x.positions else None for x in steps]
    entries = [k for k in range(1, len(steps)) if _enters(steps[k - 1], steps[k])]

    def handler(k: int) -> int | None:
        table = bytecode.exception_entries  # type: ignore[attr-defined]
        return next((x.target for x in table if x.start <= steps[k].offset < x.end), None)

    first = entry = next((k for k in entries if steps[k].offset == offset), None)
    while first is not None and entry is not None:
        start, line = _after_target(steps, entry), lines[entry]
        inner = next((k for k in entries if k > entry), None)
        inner = inner if inner and handler(inner) == handler(entry + 1) else None
        # An item on the same line would leave no line for this one's exit to begin.
        has_exit = inner is None or lines[inner] != line
        if line and (top := lines[start]) and lines.index(top) == start and has_exit:
            targets = (_stored(x) for x in steps[first:start] if x.opname.startswith(_STORES))
            handlers = (x.offset for x in steps if x.opname in _HANDLERS)
            begin = next(at for at, _, found in code.co_lines() if found == top)
            return WithBlock(begin, top, line, frozenset().union(*targets), frozenset(handlers))
        entry = inner
    return None


def _enters(previous: dis.Instruction, x: dis.Instruction) -> bool:
    is_special = previous.opname == "LOAD_SPECIAL" and previous.argrepr == "__enter__"
    return is_special or x.opname == "BEFORE_WITH"


def _after_target(steps: list[dis.Instruction], k: int) -> int:
    """The position that follows the use of what the `__enter__` at `k` gives."""
    depth = 1
    while depth > 0:
        k += 1
        depth += dis.stack_effect(steps[k].opcode, steps[k].arg, jump=False)
    return k + 1


def _stored(x: dis.Instruction) -> tuple[str, ...]:
    return x.argval[: x.opname.count("STORE")] if isinstance(x.argval, tuple) else (x.argval,)


class Repeater:
    """Has a frame run the block that it is in again, for as long as `again` says so at its end.

    Each pass begins with `values`. An exception, a `yield` or a jump that fails ends it early.
    Meanwhile, an earlier trace function goes on seeing the frames that it knows, but no new ones.
    """

    def __init__(
        self,
        frame: FrameType,
        block: WithBlock,
        values: Mapping[str, object],
        again: Callable[[], bool],
    ) -> None:
        self.error: BaseException | None = None  # Raising it in the frame would skip `__exit__`.
        self._frame, self._block, self._again = frame, block, again
        self._values = {k: x for k, x in values.items() if k not in block.targets}
        self._exit: int | None = None  # where the first pass has left the block
        self._earlier, self._earlier_local = sys.gettrace(), frame.f_trace
        self._traced_lines = frame.f_trace_lines
        frame.f_trace, frame.f_trace_lines = self._see, True
        sys.settrace(self._ignore)

    def stop(self) -> None:
        """Gives tracing back, unless a debugger has taken it over."""
        frame = self._frame
        if frame.f_trace == self._see:
            frame.f_trace, frame.f_trace_lines = self._earlier_local, self._traced_lines
        if sys.gettrace() == self._ignore:
            sys.settrace(self._earlier)

    def _ignore(self, frame: FrameType, event: str, argument: Any) -> None:
        pass

    def _see(self, frame: FrameType, event: str, argument: Any) -> None:
        if self._earlier and self._earlier_local and (self._traced_lines or event != "line"):
            self._earlier_local = self._earlier_local(frame, event, argument) or self._earlier_local
        block, offset = self._block, frame.f_lasti
        is_leaving = event == "line" and frame.f_lineno == block.exit_line and offset > block.start
        try:
            if is_leaving and offset not in block.handlers and self._repeat():
                return
        except BaseException as error:
            self.error = error
        if is_leaving or event == "return":
            self.stop()

    def _repeat(self) -> bool:
        frame = self._frame
        if frame.f_lasti != (self._exit or frame.f_lasti):
            text = "the block of this `with` is run once for each path, and only some leave it"
            raise RuntimeError(f"{text} by this `return`, `break` or `continue`")
        self._exit = frame.f_lasti
        if not self._again():
            return False
        # Python warns as it gives None to unbound variables. It refuses the jump if the stack has
        # been deeper than it can analyse, at about twenty values.
        with warnings.catch_warnings(action="ignore"), contextlib.suppress(ValueError):
            frame.f_lineno = self._block.first_line  # type: ignore[misc]
        if frame.f_lasti != self._block.start:
            return False
        rebind(frame, self._values)
        return True

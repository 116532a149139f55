"""Attaches tools to the runtime. Their blocks may nest, or overlap in several threads.

Each set of open blocks has a session of its own. A kernel's code is loaded once for each session,
so the tools meet every kernel that is launched, however long ago it was compiled.
"""

import sys
from typing import ClassVar, Self, TextIO

from pypto import _locks
from pypto.backends.cpu.target import Target
from pypto.backends.gpu.compiler import Schedule, Traits
from pypto.ir import tile as ir
from pypto.passes.tile.aliasing import Pattern
from pypto.runtime import executable, hooks, linker
from pypto.tools.performance.probed import Probed
from pypto.tools.performance.timeline import Timeline


class Tool:
    """A context manager that is its own report. A second block adds to the first."""

    _wants_probes: ClassVar[bool] = False
    _wants_timeline = False

    def __init__(self, quiet: bool) -> None:
        self._is_quiet = quiet

    def __enter__(self) -> Self:
        executable.warm_up()  # Its kernel is none of the program's.
        with _lock:
            _open.append(self)
            _switch()
        return self

    def __exit__(self, *error: object) -> None:
        with _lock:
            _open.remove(self)
            _switch()
        if not self._is_quiet:
            print(self._text(sys.stdout))

    def __repr__(self) -> str:
        return self._text(None)

    def _text(self, stream: TextIO | None) -> str:
        """The report, in colour if `stream` is a terminal."""
        raise NotImplementedError

    def _traced(self, tracing: hooks.Tracing) -> None:
        pass

    def _loading(self, function: ir.Function, pattern: Pattern, target: Target) -> None:
        pass

    def _probed(self, kernel: Probed) -> None:
        pass

    def _scheduled(
        self, function: ir.Function, pattern: Pattern, traits: Traits, schedule: Schedule
    ) -> None:
        pass


_lock = _locks.lock()
_open: list[Tool] = []
_sessions: dict[frozenset[Tool], hooks.Session] = {}  # An outer block gets its own back.


def _switch() -> None:
    tools = frozenset(_open)
    for ended in [key for key in _sessions if not key <= tools]:
        del _sessions[ended]
    if tools and tools not in _sessions:
        _sessions[tools] = _session(tools)
    hooks.session = _sessions.get(tools)


def _session(tools: frozenset[Tool]) -> hooks.Session:
    timeline = Timeline() if any(tool._wants_timeline for tool in tools) else None

    def on_trace(tracing: hooks.Tracing) -> None:
        for tool in tools:
            tool._traced(tracing)

    def load_kernel(function: ir.Function, pattern: Pattern, target: Target) -> linker.Loaded:
        for tool in tools:
            tool._loading(function, pattern, target)
        if not any(tool._wants_probes for tool in tools):
            return linker.kernel(function, pattern, target)
        kernel = Probed(function, pattern, target, timeline)
        for tool in tools:
            tool._probed(kernel)
        return kernel.loaded

    def on_schedule(
        function: ir.Function, pattern: Pattern, traits: Traits, schedule: Schedule
    ) -> None:
        for tool in tools:
            tool._scheduled(function, pattern, traits, schedule)

    return hooks.Session(on_trace, load_kernel, on_schedule)

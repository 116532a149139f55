"""Spans of time on each thread: recorded by native code, and written as a Chrome trace."""

import json
import os
from collections.abc import Iterable
from typing import Any

import numpy as np

from pypto.backends.cpu import compiler, context
from pypto.backends.cpu.loop import Routine, Value
from pypto.backends.cpu.loop.printer import Module
from pypto.backends.cpu.routines.checkpoint import nanoseconds
from pypto.backends.cpu.target import Target
from pypto.ir.types import Type
from pypto.runtime import linker


class Timeline:
    CAPACITY = 500_000
    SHORTEST = 2000  # nanoseconds; a statement that takes less is left to the span around it

    def __init__(self) -> None:
        self.names: list[dict[str, Any]] = []  # the fields of an event, for each span's number
        self._count = np.zeros(1, np.int64)
        self._spans = np.zeros((self.CAPACITY, 4), np.int64)
        self._routines: dict[tuple[str, Target], linker.Loaded] = {}

    @property
    def is_full(self) -> bool:
        return int(self._count[0]) > len(self._spans)

    def record(self, name: Value, start: Value, stop: Value) -> None:
        """Generates the code that adds a span to the current thread."""
        r = name.routine
        number = r.atomic("add", r.const(self._count.ctypes.data), 1)
        with r.when(number < len(self._spans)):
            for k, word in enumerate((name, r.call("pthread_self"), start, stop)):
                r.store(word, number * 32 + self._spans.ctypes.data, 8 * k)

    def routine(self, name: str, target: Target) -> linker.Loaded:
        """A copy of a shared routine, in which each chunk that a thread takes is a span."""
        if (name, target) not in self._routines:
            if name == "fork_join":
                binary = compiler.Compilation(target).of_module(self._fork_join(target))
            else:
                binary = linker.binary(name, target, lambda: compiler.compile_routine(name, target))
            self._routines[name, target] = linker.link(binary, lambda x: self.routine(x, target))
        return self._routines[name, target]

    def _fork_join(self, target: Target) -> Module:
        module, r = Module(), Routine("chunk", target)
        job, own, first, last = r.parameters(4)
        task, environment, name = (r.load(Type.I64, 1, job, 8 * k) for k in range(3))
        start = nanoseconds(r)
        r.call(task, environment, own, first, last)
        self.record(name, start, nanoseconds(r))
        chunk = module.add(r)

        r = Routine("fork_join", target)
        own, task, environment, *sizes = r.parameters(6)
        job, name = r.stack(24), r.load(Type.I64, 1, r.load(Type.I64, 1, own, context.PROFILE))
        for k, word in enumerate((task, environment, name)):
            r.store(word, job, 8 * k)
        real = r.const(linker.routine("fork_join", target).library["fork_join"])
        r.call(real, own, r.address_of(chunk), job, *sizes)
        module.add(r, export=True)
        return module

    def spans(self) -> list[tuple[dict[str, Any], int, int, int]]:
        """Each has the fields of its event, its thread, its start and its end."""
        recorded = self._spans[: int(self._count[0])].tolist()
        return [(self.names[name], thread, a, b) for name, thread, a, b in recorded if b]


def chrome_trace(timelines: Iterable[Timeline]) -> str:
    spans = sorted((x for one in timelines for x in one.spans()), key=lambda x: (x[2], -x[3]))
    origin, pid = spans[0][2] if spans else 0, os.getpid()
    threads = {thread: k for k, thread in enumerate(dict.fromkeys(x[1] for x in spans), 1)}
    events = [
        {"ph": "M", "name": "thread_name", "pid": pid, "tid": k, "args": {"name": f"thread {k}"}}
        for k in threads.values()
    ]
    for fields, thread, start, stop in spans:
        times = {"ts": (start - origin) / 1e3, "dur": (stop - start) / 1e3}
        events.append({"ph": "X", "pid": pid, "tid": threads[thread], **times, **fields})
    return json.dumps({"traceEvents": events, "displayTimeUnit": "ns"})

"""Kernels that serve a library, such as those behind torch's operators on the npu."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from pypto.backends import interpreter
from pypto.compat.definition import Decorator
from pypto.frontend.jit.guards.builder import Guards
from pypto.frontend.jit.tracing import Call
from pypto.frontend.traced import Traced
from pypto.language import observing, options, trace
from pypto.language.enums import CompStage, RunMode
from pypto.runtime.jit import JitCallableWrapper
from pypto.runtime.preview import unobserved

_GROUPS: dict[str, Any] = {
    "host_options": {"compile_stage": CompStage.ALL_COMPLETE},
    # A library's `parallel=True` is to be trusted.
    "runtime_options": {"run_mode": RunMode.NPU, "device_sched_parallelism": 8},
    "verify_options": {"enable_pass_verify": False},
}


class LibraryKernel(JitCallableWrapper):
    """A decorator like `jit`. The kernel is no part of the program that happens to call it: it may
    run while another is traced, and the program's options, checker and debugger pass it by."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function, Decorator(_GROUPS))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        with trace.suspended(), options.Scope():
            options.replace({})
            return super().__call__(*args, **kwargs)

    def _trace(self, call: Call, debugs: bool) -> tuple[Traced, Guards]:
        with unobserved():
            traced, guards = call.trace()
        traced.simulates = False
        # It must have the bits of the program's kernels.
        if debugs or (observing.observer and observing.observer.interprets):
            traced.runner = interpreter.run
        return traced, guards

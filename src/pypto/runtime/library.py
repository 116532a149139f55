"""Kernels that serve a library, such as those behind torch's operators on the npu."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from pypto.backends import interpreter
from pypto.compat.definition import Decorator
from pypto.frontend.jit.guards.builder import Guards
from pypto.frontend.jit.tracing import Call
from pypto.frontend.traced import Traced
from pypto.language import observing, options, trace
from pypto.language.enums import CompStage, RunMode
from pypto.language.tensor import Tensor
from pypto.runtime import captured, graphs
from pypto.runtime.arguments import ND
from pypto.runtime.jit import JitCallableWrapper
from pypto.runtime.launcher import LauncherBuilder
from pypto.runtime.preview import unobserved

_GROUPS: dict[str, Any] = {
    "host_options": {"compile_stage": CompStage.ALL_COMPLETE},
    # A library's `parallel=True` is to be trusted.
    "runtime_options": {"run_mode": RunMode.NPU, "device_sched_parallelism": 8},
    "verify_options": {"enable_pass_verify": False},
}


class LibraryKernel(JitCallableWrapper):
    """A decorator like `jit`. The kernel is no part of the program that happens to call it: it may
    run while another is traced, and the program's options, checker and debugger pass it by.

    It sees no format tags. If it is annotated `-> None`, fake tensors do not even trace it.
    Its globals and its closure must never change: a launch checks only its arguments.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function, Decorator(_GROUPS))
        signature = self._definition.signature
        signature.tensors = {k: replace(x, format=ND) for k, x in signature.tensors.items()}

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        values = *args, *kwargs.values()
        if trace.active() and any(isinstance(x, Tensor) for x in values):
            return super()._call(args, kwargs)  # Another kernel inlines this one.
        with trace.suspended(), options.Scope():
            options.replace({})
            if not graphs.is_only_imitated(values):
                return super()._call(args, kwargs)
            if self._definition.signature.returns is None:
                return None
            return captured.imitated(self, args, kwargs)[0]

    def _require_options(self, builder: LauncherBuilder) -> None:
        """None of them counts."""

    def _trace(self, call: Call, debugs: bool) -> tuple[Traced, Guards]:
        call.is_settled = True
        with unobserved():
            traced, guards = call.trace()
        traced.simulates = False
        # It must have the bits of the program's kernels.
        if debugs or (observing.observer and observing.observer.interprets):
            traced.runner = interpreter.run
        return traced, guards

"""Traces a kernel of the jit form."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from types import FunctionType
from typing import Any

from pypto.frontend import hooks, legacy, source
from pypto.frontend.callees import Callees
from pypto.frontend.captures import Capture
from pypto.frontend.structured import Structured
from pypto.frontend.traced import Traced
from pypto.language.parameters import Parameters
from pypto.language.tensor import Tensor


def trace_kernel(
    kernel: Callable[..., Any],
    arguments: inspect.BoundArguments,
    tensors: Mapping[str, Tensor],
    *,
    new_ir: bool,
) -> tuple[Traced, list[Capture]]:
    """Runs the kernel's Python code, with `tensors` in place of the arguments of their names."""
    body = inspect.unwrap(kernel)
    found = source.find(body) if isinstance(body, FunctionType) else None
    if found and not new_ir:
        legacy.check(found, tensors)
    callees = Callees(hooks)
    form = Structured(callees, new_ir=new_ir)
    form.kernel = found.rewritten if found else None
    call = inspect.BoundArguments(arguments.signature, {**arguments.arguments, **tensors})  # type: ignore[arg-type]
    leave = form.enter()
    try:
        parameters = Parameters(form)
        for tensor in tensors.values():
            parameters.add(tensor)
        callees.adapt(kernel)(*call.args, **call.kwargs)
        traced = Traced.finish(form, getattr(kernel, "__name__", "kernel"), parameters)
    except Exception as error:
        if found and not new_ir:
            raise legacy.blame(found, error) from None
        if names := [name for name in callees.sourceless if not name.startswith("__")]:
            note = f"the source of {names[-1]} is not available, so a branch on a run-time value"
            error.args = (f"{error}\nnote: {note} there needs pypto.cond, inside a pypto.loop",)
        raise
    finally:
        leave()
    return traced, callees.captures()

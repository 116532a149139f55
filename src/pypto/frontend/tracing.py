"""Traces a kernel of the jit form."""

from __future__ import annotations

import inspect
import traceback
from collections.abc import Callable, Iterable, Mapping
from types import FunctionType
from typing import Any

from pypto.error import FeError
from pypto.frontend import hooks, legacy, source
from pypto.frontend.callees import Callees
from pypto.frontend.captures import Capture
from pypto.frontend.structured import Replay, Structured
from pypto.frontend.traced import Traced
from pypto.language.handle import CONFLICT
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
    call = inspect.BoundArguments(arguments.signature, {**arguments.arguments, **tensors})

    def attempt(replays: bool) -> tuple[Traced, list[Capture]]:
        form = Structured(Callees(hooks), new_ir=new_ir, replays=replays)
        form.kernel = found.rewritten if found else None
        return _run(form, kernel, call, tensors.values()), form.callees.captures()

    try:
        try:
            return attempt(replays=False)
        except FeError as error:
            if new_ir or not (isinstance(error, Replay) or CONFLICT in str(error)):
                raise
        # The older dialect traces each path by itself, so a name's type may depend on it, and
        # assignment carries nothing round a loop.
        return attempt(replays=True)
    except Exception as error:
        if found and not new_ir:
            raise legacy.blame(found, error) from None
        raise


def _run(
    form: Structured,
    kernel: Callable[..., Any],
    call: inspect.BoundArguments,
    tensors: Iterable[Tensor],
) -> Traced:
    leave = form.enter()
    try:
        parameters = Parameters(form)
        for tensor in tensors:
            parameters.add(tensor)
        form.callees.adapt(kernel)(*call.args, **call.kwargs)
        return Traced.finish(form, getattr(kernel, "__name__", "kernel"), parameters)
    except ValueError as error:
        codes = (frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__))
        plain = [code.co_name for code in codes if code in form.callees.sourceless]
        if plain and "is not concrete" in str(error):
            note = f"the source of {plain[-1]} is not available, so a branch on a run-time value"
            error.args = (f"{error}\nnote: {note} there needs pypto.cond, inside a pypto.loop",)
        raise
    finally:
        leave()

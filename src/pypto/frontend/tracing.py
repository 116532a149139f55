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
from pypto.frontend.indirect import Changes
from pypto.frontend.structured import Replay, Structured
from pypto.frontend.traced import Traced
from pypto.language.handle import CONFLICT
from pypto.language.parameters import Parameters
from pypto.language.tensor import Tensor

_MAX_TRACES = 8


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
        changes = Changes()
        for _ in range(_MAX_TRACES):
            form = Structured(Callees(hooks), new_ir=new_ir, replays=replays)
            form.kernel, form.changes = found.rewritten if found else None, changes
            if result := _run(form, kernel, call, tensors.values()):
                return result
        text = "each trace of this kernel changes other items under run-time control flow"
        raise FeError(RuntimeError(f"{text}\nhelp: keep them in containers that the kernel makes"))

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
) -> tuple[Traced, list[Capture]] | None:
    """None if the kernel has to be traced again."""
    leave = form.enter()
    try:
        parameters = Parameters(form)
        for tensor in tensors:
            parameters.add(tensor)
        form.callees.adapt(kernel)(*call.args, **call.kwargs)
        read = form.callees.captures()
        if form.changes.learn([*call.arguments.values(), *(x.value for x in read)]):
            return None
        return Traced.finish(form, getattr(kernel, "__name__", "kernel"), parameters), read
    except ValueError as error:
        codes = (frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__))
        plain = [code.co_name for code in codes if code in form.callees.sourceless]
        if plain and "is not concrete" in str(error):
            note = f"the source of {plain[-1]} is not available, so a branch on a run-time value"
            error.args = (f"{error}\nnote: {note} there needs pypto.cond, inside a pypto.loop",)
        raise
    finally:
        leave()

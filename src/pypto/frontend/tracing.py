"""Traces a kernel of the jit form."""

from __future__ import annotations

import inspect
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import FunctionType
from typing import Any

from pypto.error import FeError
from pypto.frontend import hooks, legacy, source
from pypto.frontend.callees import Callees
from pypto.frontend.captures import Capture
from pypto.frontend.indirect import Changes, NotCarried
from pypto.frontend.reach import Snapshot
from pypto.frontend.structured import Replay, Structured
from pypto.frontend.traced import Traced
from pypto.language import observing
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

    start = Snapshot(kernel, arguments.arguments.items())

    def attempt(replays: bool) -> tuple[Traced, list[Capture]]:
        def run(callees: Callees) -> Traced | None:
            form = Structured(callees, new_ir=new_ir, replays=replays)
            form.kernel, form.changes = found.rewritten if found else None, changes
            return _run(form, kernel, call, tensors.values())

        changes = Changes()
        for _ in range(_MAX_TRACES):
            if traced := run(callees := Callees(hooks)):
                if changes.doubted:
                    end = Snapshot(kernel, arguments.arguments.items())
                    start.restore()
                    _probe(changes, lambda: run(Callees(hooks)))
                    end.restore()
                return traced, callees.captures(start.counted())
            start.restore()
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
        start.restore()
        return attempt(replays=True)
    except Exception as error:
        if found and not new_ir:
            raise legacy.blame(found, error) from None
        raise


def _probe(changes: Changes, run: Callable[[], object]) -> None:
    """The trace is thrown away. One that does not get to the end has ruled nothing out."""
    changes.is_probing = True
    observer, observing.observer = observing.observer, None  # the trace lock is held
    try:
        run()
    except NotCarried:
        raise
    except Exception as error:
        text = (
            f"a loop leaves a tensor in {changes.doubted}. Its Python was run again, to see whether"
            f" the next iteration reads that, and raised {error!r}\n"
            "help: give each tensor an item of its own and a first value before the loop,"
            " or make the code safe to repeat"
        )
        raise NotCarried(TypeError(text)).with_traceback(error.__traceback__) from None
    finally:
        observing.observer = observer


def _outside(form: Structured, call: inspect.BoundArguments) -> Iterator[object]:
    yield from call.arguments.values()
    yield from (capture.value for capture in form.callees.captures())


def _run(
    form: Structured,
    kernel: Callable[..., Any],
    call: inspect.BoundArguments,
    tensors: Iterable[Tensor],
) -> Traced | None:
    """None if the kernel has to be traced again."""
    leave = form.enter()
    try:
        parameters = Parameters(form)
        for tensor in tensors:
            parameters.add(tensor)
        form.callees.adapt(kernel)(*call.args, **call.kwargs)
        if form.changes.is_probing or form.changes.learn(_outside(form, call)):
            return None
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

"""What a kernel returns. Each tensor is written to a parameter that the launch allocates."""

from __future__ import annotations

import ast
import dis
import functools
from collections.abc import Callable
from types import CodeType
from typing import Any

from pypto.error import FeError
from pypto.frontend.jit.hooks import control
from pypto.ir import scalar
from pypto.language import trace
from pypto.language.extensions import Extension
from pypto.language.parameters import Parameters
from pypto.language.tensor import Tensor


def deliver(parameters: Parameters, returned: Any, kernel: object, line: int) -> None:
    """Moves the returned tensors into the results. Unless there are any yet, it adds them."""
    work = functools.partial(_deliver, parameters, returned)
    if returned is not None and isinstance(code := getattr(kernel, "__code__", None), CodeType):
        _call_from_return(code, line, work)
    else:
        work()


def _call_from_return(kernel: CodeType, line: int, work: Callable[[], None]) -> None:
    """Calls `work` from a frame that stands at the kernel's `return` on that line.

    Nodes, errors and tools all take their line from the stack, and the kernel's own frame has gone.
    """
    returns = (x.positions for x in dis.get_instructions(kernel) if x.opname.startswith("RETURN_"))
    places = ([n or 0 for n in positions] for positions in returns if positions)
    places = (place for place in places if place[0] == line or not line)
    fields = "lineno", "end_lineno", "col_offset", "end_col_offset"
    at: dict[str, Any] = dict(
        zip(fields, max(places, default=[kernel.co_firstlineno] * 2 + [0, 0]))
    )
    call = ast.Expression(ast.Call(ast.Name("work", ast.Load(), **at), [], [], **at))
    code = compile(call, kernel.co_filename, "eval").replace(co_name=kernel.co_name)
    eval(code, {"work": work})


def _deliver(parameters: Parameters, returned: Any) -> None:
    is_sequence = isinstance(returned, tuple | list)
    values = [control.read(x) for x in (control.contents(returned) if is_sequence else [returned])]
    if all(value is None for value in values):
        return
    parameters.gaps = [position for position, value in enumerate(values) if value is None]
    values = [value for value in values if value is not None]
    for value in values:
        if not isinstance(value, Tensor):
            text = f"a kernel returns a tensor or a tuple of tensors, and not {value!r}"
            raise FeError(TypeError(text))
    if not parameters.results:  # Those that an annotation declares are PyPTO's own.
        trace.current().uses(Extension.RETURN)
        for position, value in enumerate(values):
            name = "result" if len(values) == 1 else f"result{position}"
            parameters.add_result(name, value.dtype, value._handle.kind.shape)
    if len(values) != (count := len(parameters.results)):
        raise FeError(TypeError(f"the kernel has {count} results, but returns {len(values)}"))
    for result, value in zip(parameters.results, values):
        _check_fit(result, value)
        result.move(value)


def _check_fit(result: Tensor, value: Tensor) -> None:
    kind, given, now = result._handle.kind, value._handle.kind, trace.current()
    text = f"a {given} does not fit the result '{result.name}', a {kind}"
    if given.dtype is not kind.dtype:
        raise FeError(TypeError(f"{text}\nhelp: convert it with pypto.cast"))
    if kind.is_static and given.is_static and kind.count is not given.count:
        is_partial = scalar.logical_or(*map(scalar.less, value._handle.valid(), given.shape))
        if is_partial.value == 0 or len(kind.shape) != len(given.shape):
            raise FeError(ValueError(text))
        now.require(is_partial, text)

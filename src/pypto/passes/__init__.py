"""Transformations that any back end may run. Each back end's `pipeline` puts them in order."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from pypto import _switches
from pypto.ir import nest_verifier, nests, remarks, verifier
from pypto.ir import tile as ir

_Arguments = ParamSpec("_Arguments")
_Level = TypeVar("_Level", bound=ir.Function | nests.Program)


def compiler_pass(run: Callable[_Arguments, _Level]) -> Callable[_Arguments, _Level]:
    """Shows each result of `run` to the verifier and to `explain`."""

    @functools.wraps(run)
    def observed(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Level:
        result = run(*args, **kwargs)
        if _switches.verify_ir():
            if isinstance(result, ir.Function):
                verifier.verify(result)
            else:
                nest_verifier.verify(result)
        remarks.note("pass", None, (run.__module__, result))
        return result

    return observed

"""Keeps `torch.compile` out of code that it must run and not trace."""

from collections.abc import Callable
from typing import Any

from torch._C._dynamo import eval_frame


def hide_from_dynamo(*functions: Callable[..., Any]) -> None:
    """A call of one of these breaks the graph, and nothing that it calls is traced either.

    `torch.compiler.disable` does the same, but it imports Dynamo and slows every call.
    """
    for function in functions:
        vars(function)["_torchdynamo_disable"] = True
        _skip_frames(function)


def replace_for_dynamo(method: Callable[..., Any], twin: Callable[..., Any]) -> None:
    """Dynamo traces `twin` for a call of `method`. If the graph breaks, `method` runs untraced."""
    vars(method)["_torchdynamo_inline"] = twin
    _skip_frames(method)


def constant_for_dynamo(*functions: Callable[..., Any]) -> None:
    """Dynamo calls these while it traces, as it does their twins in `torch.cuda`."""
    for function in functions:
        vars(function)["_dynamo_marked_constant"] = True


def _skip_frames(function: Callable[..., Any]) -> None:
    frames: Any = eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))

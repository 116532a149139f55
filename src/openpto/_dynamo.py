"""Keeps `torch.compile` out of code that it must run and not trace."""

from collections.abc import Callable
from typing import Any

from torch._C._dynamo import eval_frame


def hide_from_dynamo(*functions: Callable[..., Any]) -> None:
    """A call of one of these breaks the graph, and nothing that it calls is traced either.

    `torch.compiler.disable` does the same, but it imports Dynamo and slows every call.
    """
    frames: Any = eval_frame
    skip = frames._FrameAction.SKIP
    for function in functions:
        vars(function)["_torchdynamo_disable"] = True
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))

"""Operators that have a Python function on the device. It gets CPU aliases of the arguments."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch._ops import OpOverload

from torch_npu._device import memory, state

Function = Callable[..., Any]

# No tensor has this key. It holds the functions, and runs any other operator on aliases.
HOST_KEY = "PrivateUse2"

_C: Any = torch._C
_CPU_KEYS, _HOST_KEYS = (_C.DispatchKeySet(_C._parse_dispatch_key(x)) for x in ("CPU", HOST_KEY))


def on_host(op: OpOverload[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Runs the CPU kernel of an operator that has none for the device."""
    if not _C._dispatch_has_computed_kernel_for_dispatch_key(op._name, "CPU"):
        raise NotImplementedError(f"the operator {op._name} has no kernel for the npu or the CPU")
    return op._handle.redispatch_boxed(_HOST_KEYS, *args, **kwargs)


def kernel(op: OpOverload[..., Any], function: Function | None) -> Function:
    """A `function` that returns NotImplemented leaves the call to torch's kernel.

    A random operator draws from its device's generator, unless it is given another.
    """
    redispatch = op._handle.redispatch_boxed
    names = [argument.name for argument in op._schema.arguments]

    def compute(*args: Any, **kwargs: Any) -> Any:
        if function and (result := function(*args, **kwargs)) is not NotImplemented:
            return result
        return redispatch(_CPU_KEYS, *args, **kwargs)

    def draw(*args: Any, **kwargs: Any) -> Any:
        given = dict(zip(names, args), **kwargs)
        own = given.get("generator") or state.generator(memory.selected_index())
        if (position := names.index("generator")) < len(args):
            return compute(*args[:position], own, *args[position + 1 :], **kwargs)
        return compute(*args, **kwargs | {"generator": own})

    return draw if "generator" in names else compute


def with_out(function: Function) -> Function:
    """The `out=` form of a function. An `out` that does not suit is for torch to complain about."""

    def into(*args: Any, out: torch.Tensor, **kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        if result is NotImplemented or result.dtype != out.dtype:
            return NotImplemented
        if result.shape != out.shape:
            return NotImplemented if out.numel() else out.resize_(result.shape).copy_(result)
        return out.copy_(result)

    return into

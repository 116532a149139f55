"""Gives `torch.cuda` the contents of `torch.npu`, and says that npu tensors are CUDA's."""

from __future__ import annotations

import inspect
import sys
import threading
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch._dynamo import trace_rules
from torch._dynamo.variables import ConstantVariable, TensorVariable
from torch._subclasses.functional_tensor import FunctionalTensor

from openpto._dynamo import replace_for_dynamo
from torch_npu import npu

# These would go on to call the driver, so they still get the truth about the hardware.
_DRIVER_USERS = {"torch", "triton", "pypto"}


def redirect() -> None:
    ours = {name: x for name, x in vars(npu).items() if name in torch.cuda.__all__}
    ours |= {"CUDAGraph": npu.NPUGraph, "is_available": lambda: True}
    for name, x in list(ours.items()):
        if inspect.ismodule(x):  # `torch.cuda.amp` only passes a name to `torch.amp`.
            del ours[name]
        elif inspect.isfunction(x):
            ours[name] = _by_caller(getattr(torch.cuda, name), x)
    for part in "", ".graphs", ".memory", ".random", ".streams":
        _replace(f"torch.cuda{part}", ours)
    ranges = _Ranges()
    _replace("torch.cuda.nvtx", {"range_push": ranges.push, "range_pop": ranges.pop, "mark": _mark})
    _replace("torch.cuda.profiler", dict.fromkeys(("start", "stop"), lambda: None))
    trace_rules.clear_lru_cache()

    owners: list[Any] = [torch.Tensor, torch.UntypedStorage, torch.TypedStorage]
    for owner in owners:
        owner.is_cuda = property(_by_caller(owner.is_cuda.__get__, _is_on_npu))
    owners[0].cuda = FunctionalTensor.cuda = owners[0].npu  # type: ignore[method-assign]
    TensorVariable.method_attr_is_cuda = _traced_is_cuda  # type: ignore[method-assign,assignment]


def _replace(module: str, functions: Mapping[str, object]) -> None:
    names = vars(sys.modules[module])
    tables: list[Any] = trace_rules.torch_name_rule_map
    for name in names.keys() & functions.keys():
        names[name] = functions[name]
        # Dynamo then traces the new function, as it would any other.
        for rules in tables:
            rules.pop(f"{module}.{name}", None)


def _uses_driver(module_globals: Mapping[str, Any]) -> bool:
    return module_globals.get("__name__", "").partition(".")[0] in _DRIVER_USERS


def _by_caller(truth: Callable[..., Any], ours: Callable[..., Any]) -> Callable[..., Any]:
    def answer(*args: Any, **kwargs: Any) -> Any:
        return (truth if _uses_driver(sys._getframe(1).f_globals) else ours)(*args, **kwargs)

    replace_for_dynamo(answer, ours)
    return answer


def _is_on_npu(x: Any) -> bool:
    return bool(x.device.type == "npu")


def _traced_is_cuda(self: Any, tracer: Any) -> Any:
    kind = "cuda" if _uses_driver(tracer.f_globals) else "npu"
    return self.device and ConstantVariable.create(self.device.type == kind)


class _Ranges(threading.local):
    """NVTX's ranges, which show in torch's profiler."""

    def __init__(self) -> None:
        self._open: list[Any] = []

    def push(self, msg: str) -> int:
        self._open.append(torch.profiler.record_function(msg).__enter__())  # type: ignore[no-untyped-call]
        return len(self._open) - 1

    def pop(self) -> int:
        if not self._open:
            return -1
        self._open.pop().__exit__(None, None, None)
        return len(self._open)


def _mark(msg: str) -> None:
    with torch.profiler.record_function(msg):
        pass

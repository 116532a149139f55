"""Fills the gaps that torch leaves for a device without a C++ extension."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch.utils._pytree import tree_leaves

from torch_npu._device import memory, registration

Function = Callable[..., Any]

_C: Any = torch._C
_LOAD_PRIORITY = 19  # torch asks about external devices later


def fill_gaps() -> None:
    """These change only calls that name the device, and calls that would raise without it."""
    torch.Generator = _Generator  # type: ignore[misc]
    torch.serialization.register_package(_LOAD_PRIORITY, lambda storage: None, _want_to_load)
    _pin_by_copying()


def hide_until_wanted(npu: Any) -> None:
    """Naming the device makes it the accelerator, even of a program that has not asked for it.

    So until the program does, torch's Python gets the answers that it would get without the name.
    """

    def choose(owner: Any, name: str, hidden: Function, shown: Function | None = None) -> None:
        shown = shown or getattr(owner, name)

        def chosen(*args: Any, **kwargs: Any) -> Any:
            return (shown if memory.shared.is_wanted else hidden)(*args, **kwargs)

        setattr(owner, name, chosen)

    def constant(value: object) -> Function:
        return lambda *args, **kwargs: value

    def refuse(*args: Any) -> NoReturn:
        raise RuntimeError("Cannot access accelerator device when none is available.")

    for name in "_get_accelerator", "_accelerator_getAccelerator":
        choose(_C, name, constant(getattr(_C, name)()))
    served: dict[str, Function | None] = {
        "synchronizeDevice": constant(None),
        "isAllocatorInitialized": constant(True),
        "emptyCache": constant(None),
        "getDeviceStats": npu.memory_stats_as_nested_dict,
        "resetAccumulatedStats": npu.reset_accumulated_memory_stats,
        "resetPeakStats": npu.reset_peak_memory_stats,
        "getDeviceIndex": npu.current_device,
        "setDeviceIndex": npu.set_device,
        "getMemoryInfo": npu.mem_get_info,
        "getStream": None,
    }
    for name, function in served.items():
        choose(_C, f"_accelerator_{name}", refuse, function)
    activities, own = (
        _C._autograd._supported_activities,
        _C._profiler.ProfilerActivity.PrivateUse1,
    )
    choose(torch.autograd, "_supported_activities", lambda: activities() - {own})


def _want_to_load(storage: object, location: str) -> None:
    """Torch loads a tensor only onto a device that is available. It does the rest itself."""
    if location.partition(":")[0] == "npu":
        registration.want()


def step_parameters_in_turn() -> None:
    """As on the CPU. By default an optimiser would make each of its passes over all parameters."""
    module: Any = importlib.import_module("torch.optim.optimizer")
    devices = [x for x in module._get_foreach_kernels_supported_devices() if x != "npu"]
    module._get_foreach_kernels_supported_devices = lambda: devices


def bypass_inductor() -> None:
    """Inductor has no code generator for the device, so such graphs run as they were traced."""
    wrapper: Any = torch._TorchCompileInductorWrapper
    inductor = wrapper.__call__

    def compile(self: object, graph: Any, *args: Any, **kwargs: Any) -> Any:
        values = tree_leaves([node.meta.get("example_value") for node in graph.graph.nodes])
        if any(isinstance(x, torch.Tensor) and memory.is_npu(x) for x in values):
            return graph.forward
        return inductor(self, graph, *args, **kwargs)

    wrapper.__call__ = compile


def _names_npu(device: object) -> bool:
    if isinstance(device, (str, int, torch.device)):
        return torch.device(device).type == "npu"
    return False


class _GeneratorType(type(_C.Generator)):  # type: ignore[misc]
    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        if cls is not _Generator:
            return super().__call__(*args, **kwargs)
        if _names_npu(args[0] if args else kwargs.get("device")):
            registration.want()
            return _C.Generator()
        return _C.Generator(*args, **kwargs)

    def __subclasscheck__(cls, other: type) -> bool:
        return type.__subclasscheck__(_C.Generator if cls is _Generator else cls, other)

    def __instancecheck__(cls, value: object) -> bool:
        return type.__instancecheck__(_C.Generator if cls is _Generator else cls, value)


class _Generator(torch._C.Generator, metaclass=_GeneratorType):
    """`torch.Generator`, which gives a CPU generator for the npu."""


# The pickle of any generator names this class, and must load where OpenPTO is not installed.
_Generator.__module__, _Generator.__name__, _Generator.__qualname__ = (
    "torch",
    "Generator",
    "Generator",
)


def _pin_by_copying() -> None:
    """Host memory is all the same to the device, but data loaders pin it for any accelerator."""
    if not torch.backends.cuda.is_built() or not torch.cuda.device_count():  # type: ignore[no-untyped-call]
        library = registration.library("aten")
        library.impl("_pin_memory", _pin, "CPU")
        library.impl("is_pinned", _is_pinned, "CPU")


def _pin(tensor: torch.Tensor, device: object = None) -> torch.Tensor:
    return torch.empty_like(tensor, pin_memory=registration.is_initialized).copy_(tensor)


def _is_pinned(tensor: torch.Tensor, device: object = None) -> bool:
    if not registration.is_initialized:
        return False
    from torch_npu._device.native import abi

    storages = (
        tensor.untyped_storage(),
        torch.empty(0, device="cpu", pin_memory=True).untyped_storage(),
    )
    own, pinned = (abi.word(x._cdata + abi.ALLOCATOR) for x in storages)
    return own == pinned

"""Fills the gaps that torch leaves for a device written in Python: it has no allocator, no
generators and no streams. Several of them would crash the process."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from torch_npu._device import memory, registration, state

_C: Any = torch._C


def apply() -> None:
    _patch_storage(torch.UntypedStorage)
    torch.Generator = _Generator  # type: ignore[misc]
    npu = torch.get_device_module("npu")
    _C._accelerator_synchronizeDevice = lambda index: None
    _C._accelerator_isAllocatorInitialized = lambda: False
    _C._accelerator_getDeviceIndex = npu.current_device
    _C._accelerator_setDeviceIndex = npu.set_device
    _C._accelerator_getMemoryInfo = npu.mem_get_info
    torch.random._fork_rng_warned_already = True  # that saving 16 devices' states is slow
    _pin_by_copying()
    _bypass_inductor()


def keep_accelerator(unless: Callable[[], bool]) -> None:
    """Naming the device makes it the accelerator, even of a program that has not asked for it."""

    def answering(ask: Callable[..., Any]) -> Callable[..., Any]:
        before = ask()
        return lambda *args, **kwargs: ask(*args, **kwargs) if unless() else before

    for name in "_get_accelerator", "_accelerator_getAccelerator":
        setattr(_C, name, answering(getattr(_C, name)))


def _bypass_inductor() -> None:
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


def _patch_storage(cls: Any) -> None:
    base = _C.StorageBase

    def new(kind: type, *args: Any, **kwargs: Any) -> Any:
        if not _names_npu(kwargs.get("device")):
            return base.__new__(kind, *args, **kwargs)
        registration.initialize()
        index = state.index_of(kwargs.pop("device"))
        return memory.device_storage(base.__new__(kind, *args, **kwargs), index)

    def empty(self: Any) -> Any:
        return cls(device=self.device) if self.device.type == "npu" else base.new(self)

    def resize(self: Any, size: int) -> Any:
        if self.device.type != "npu":
            return base.resize_(self, size)
        memory.host_storage(self).resize_(size)
        memory.follow(self)
        return self

    cls.__new__, cls.new, cls.resize_ = staticmethod(new), empty, resize


class _GeneratorType(type(_C.Generator)):  # type: ignore[misc]
    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        if cls is not _Generator:
            return super().__call__(*args, **kwargs)
        on_npu = _names_npu(args[0] if args else kwargs.get("device"))
        return _C.Generator() if on_npu else _C.Generator(*args, **kwargs)

    def __instancecheck__(cls, value: object) -> bool:
        return type.__instancecheck__(_C.Generator if cls is _Generator else cls, value)


class _Generator(torch._C.Generator, metaclass=_GeneratorType):
    """`torch.Generator`, which gives a CPU generator for the npu."""


def _pin_by_copying() -> None:
    """Host memory is all the same to the device, but data loaders pin it for any accelerator."""
    if not torch.backends.cuda.is_built() or not torch.cuda.device_count():  # type: ignore[no-untyped-call]
        pin: Callable[..., torch.Tensor] = lambda tensor, device=None: tensor.clone()  # noqa: E731
        registration.library("aten").impl("_pin_memory", pin, "CPU")

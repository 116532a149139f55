"""Makes torch know the device in steps, so that a program that never uses it notices nothing.

Importing gives it its name. Once the program wants it, it becomes torch's accelerator. Its
operators come with its first use.
"""

from __future__ import annotations

import contextlib
import functools
import signal
import threading
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import torch
from torch.utils import backend_registration

from openpto._dynamo import hide_from_dynamo
from torch_npu._device import autograd, dispatch, memory, patches, state

is_named = False
is_initialized = False

_NPU_KEYS = torch._C.DispatchKeySet(torch._C._dispatch_key_parse("PrivateUse1"))
_libraries: list[torch.library.Library] = []  # their kernels go when they do


def library(namespace: str, kind: str = "IMPL") -> Any:
    _libraries.append(torch.library.Library(namespace, kind))  # type: ignore[no-untyped-call]
    return _libraries[-1]


def announce(module: ModuleType) -> None:
    """Makes `module` `torch.npu`. In torch's C++ a named device displaces a real accelerator, so
    where there is one, the name waits until `torch.npu` or `Tensor.npu` is used."""
    torch.npu = module  # type: ignore[attr-defined]
    torch.Tensor.npu = _tensor_npu  # type: ignore[attr-defined]
    torch.Tensor.is_npu = property(memory.is_npu)  # type: ignore[attr-defined]
    torch.nn.Module.npu = _module_npu  # type: ignore[attr-defined]
    # Counting comes first because, unlike asking, it does not spoil a later fork.
    others = torch.cuda, torch.xpu, torch.mps
    if not any(other.device_count() or other.is_available() for other in others):
        _name()


def _name() -> None:
    global is_named
    if (taken := torch._C._get_privateuse1_backend_name()) != "privateuseone":
        raise RuntimeError(f"torch has room for one external device, and '{taken}' has taken it")
    module = vars(torch).pop("npu")
    for owner, name in (torch.Tensor, "npu"), (torch.Tensor, "is_npu"), (torch.nn.Module, "npu"):
        delattr(owner, name)  # torch insists on adding these itself
    patches.hide_until_wanted(module)
    backend_registration.rename_privateuse1_backend("npu")
    backend_registration.generate_methods_for_privateuse1_backend(for_storage=True)
    torch._register_device_module("npu", module)  # type: ignore[no-untyped-call]
    torch._C._acc.register_python_privateuseone_hook(backend_registration._DummyPrivateUse1Hook())
    torch.Tensor.npu = _tensor_npu  # type: ignore[attr-defined]
    library("_").fallback(_fallback, "PrivateUse1")
    library("_").fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    hide_from_dynamo(_fallback, autograd.Guard.type_, initialize)
    patches.fill_gaps()
    is_named = True


def want() -> None:
    """Notes that the program is written for the device."""
    memory.shared.is_wanted = True
    if is_named:
        _register_guard()


@functools.cache
def _register_guard() -> None:
    """This waits, since with a guard autograd starts threads and then refuses to run in a fork."""
    torch._C._acc.register_python_privateuseone_device_guard(autograd.Guard())


def initialize() -> None:
    global is_initialized
    if is_initialized:
        return
    with state.lock:
        if is_initialized:
            return
        from torch_npu import _hccl
        from torch_npu._device import operators

        with _interrupts_deferred():
            if not is_named:
                _name()
            _register_guard()
            operators.install()
            _hccl.install_collectives()
            patches.bypass_inductor()
            patches.step_parameters_in_turn()
            torch.autograd.Variable._execution_engine = autograd.Engine()
            torch.random._fork_rng_warned_already = True  # that saving 16 devices' states is slow
            # Checkpointing restores the random state only of a device that says this.
            vars(torch.get_device_module("npu"))["_initialized"] = is_initialized = True


@contextlib.contextmanager
def _interrupts_deferred() -> Iterator[None]:
    """What is registered with torch can be neither undone nor registered again."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    caught: list[Any] = []
    signal.signal(signal.SIGINT, lambda *arguments: caught.append(arguments))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if caught:
            handler(*caught[0])


def _fallback(op: Any, /, *args: Any, **kwargs: Any) -> Any:
    if is_initialized:
        return dispatch.on_host(op, *args, **kwargs)
    initialize()
    return op._handle.redispatch_boxed(_NPU_KEYS, *args, **kwargs)


def _tensor_npu(
    self: torch.Tensor, device: torch.types.Device = None, non_blocking: bool = False, **kwargs: Any
) -> torch.Tensor:
    """A copy on the device, or the tensor itself if it is there already."""
    if not is_named:
        initialize()
    if memory.is_npu(self) and device in (None, "npu", torch.device("npu")):
        return self.to(self.device, non_blocking=non_blocking, **kwargs)
    return self.to(torch.device("npu", state.index_of(device)), non_blocking=non_blocking, **kwargs)


def _module_npu(self: torch.nn.Module, device: torch.types.Device = None) -> torch.nn.Module:
    return self._apply(lambda tensor: _tensor_npu(tensor, device))  # type: ignore[no-untyped-call,no-any-return]

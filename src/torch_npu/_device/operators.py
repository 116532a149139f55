"""Which kernel serves each aten operator on the device. All others reach the fallback."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from openpto._dynamo import hide_from_dynamo
from torch_npu import _formats
from torch_npu._device import (
    autocast,
    composites,
    dispatch,
    memory,
    products,
    quirks,
    registration,
    scatters,
    state,
)

_C: Any = torch._C
aten = torch.ops.aten

# They only compute sizes and strides, which torch's CPU kernels do for any device.
_VIEWS = (
    "as_strided",
    "view",
    "_reshape_alias",
    "unfold",
    "view_as_real",
    "view_as_complex",
    "is_set_to",
)
# Their generic kernels would ask the device for operators that only it could have.
_WHOLE = (
    *("convolution", "_convolution", "convolution_backward"),
    *("native_group_norm", "mode.values"),
)


def install() -> None:
    library = registration.library("aten")
    kernels: dict[str, Callable[..., Any]] = {
        name: _lazily(name) for name in (*_with_cpu_kernels(), *_WHOLE)
    }
    for name, function in (products.KERNELS | quirks.KERNELS | scatters.KERNELS).items():
        kernels[name] = _lazily(name, function)
    for name in _VIEWS:
        kernels[name] = functools.partial(overload(name)._handle.redispatch_boxed, memory.CPU_KEYS)
    kernels |= {
        "set_.source_Storage": _set_whole,
        "set_.source_Storage_storage_offset": _set,
        "set_.source_Tensor": _set_like,
        "_local_scalar_dense": _item,
        "record_stream": lambda tensor, stream: None,
        "_copy_from": _copy_from,
        "_to_copy": _to_copy,
        "native_dropout": _dropout,
    }
    for name, kernel in kernels.items():
        library.impl(name, kernel, "PrivateUse1")
    for key in "Conjugate", "Negative":
        library.impl("_copy_from", torch.library.fallthrough_kernel, key)
    for name, kernel in composites.KERNELS.items():
        library.impl(name, kernel, "PrivateUse1")
        library.impl(name, kernel, "AutogradPrivateUse1")
    autocast.install(library)
    hide_from_dynamo(
        *(_copy, _to_copy, _set, _set_whole, _set_like, _item, _copy_from, _dropout),
        *composites.KERNELS.values(),
    )


def overload(name: str) -> Any:
    packet, _, variant = name.partition(".")
    return getattr(getattr(aten, packet), variant or "default")


def _with_cpu_kernels() -> list[str]:
    """Operators that torch would otherwise take apart into several trips to the fallback."""
    registered = _C._dispatch_get_registrations_for_dispatch_key
    generic = {
        *registered("CompositeExplicitAutograd"),
        *registered("CompositeExplicitAutogradNonFunctional"),
    }
    names = generic.intersection(registered("CPU")).difference(registered("PrivateUse1"))
    return [name.removeprefix("aten::") for name in names if name.startswith("aten::")]


def _lazily(name: str, function: dispatch.Function | None = None) -> Callable[..., Any]:
    operator = functools.cache(lambda: dispatch.Operator(overload(name), function))

    def kernel(*args: Any, **kwargs: Any) -> Any:
        return operator()(*args, **kwargs)

    return kernel


_copy = _lazily("copy_", lambda target, source: target.copy_(source))
_converted = _lazily("_to_copy")


def _to_copy(tensor: torch.Tensor, **options: Any) -> Any:
    """A tensor that moves to an npu keeps its format."""
    copy = _converted(tensor, **options)
    if copy.device != tensor.device and memory.is_npu(copy):
        _formats.pass_on(tensor, copy)
    return copy


def _copy_from(source: Any, target: torch.Tensor, non_blocking: bool = False) -> torch.Tensor:
    _copy(target, source)
    return target


def _dropout(x: torch.Tensor, p: float, train: bool | None) -> tuple[torch.Tensor, torch.Tensor]:
    """Torch's kernel takes no generator, and so would draw from the CPU's."""
    if train is False:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    mask = torch.empty_like(x, dtype=torch.bool).bernoulli_(1 - p)
    return (x * mask).mul_(0 if p == 1 else 1 / (1 - p)), mask


def _item(tensor: torch.Tensor) -> Any:
    if (recording := state.selected.recording) and not recording.is_inside:
        raise RuntimeError("the value of an npu tensor cannot be read while a graph is captured")
    return memory.to_host(tensor).item()


def _set(tensor: torch.Tensor, storage: Any, offset: int, size: Any, stride: Any = ()) -> Any:
    if storage.device.type != "npu":
        raise RuntimeError(f"an npu tensor cannot be set to a storage on {storage.device}")
    alias = torch.empty(0, dtype=tensor.dtype, device=memory.HOST)
    alias.set_(memory.host_storage(storage), offset, size, stride)  # which may grow it
    memory.set_like(tensor, storage, alias)
    return tensor


def _set_whole(tensor: torch.Tensor, storage: Any) -> Any:
    return _set(tensor, storage, 0, [storage.nbytes() // tensor.element_size()])


def _set_like(tensor: torch.Tensor, model: torch.Tensor) -> Any:
    storage = model.untyped_storage()
    return _set(tensor, storage, int(model.storage_offset()), model.shape, model.stride())

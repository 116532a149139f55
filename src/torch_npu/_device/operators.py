"""Which kernel serves each aten operator on the device. Most run the CPU's, on aliases."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from openpto._dynamo import hide_from_dynamo
from torch_npu._device import (
    autocast,
    capture,
    composites,
    dispatch,
    products,
    quirks,
    registration,
    scatters,
)
from torch_npu._device.native.backend import Backend

_C: Any = torch._C
aten = torch.ops.aten

# They only compute sizes and strides, or use the storage's allocator, as they may on any device.
_SHARED = (
    *("as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex"),
    *("is_set_to", "set_.source_Storage", "set_.source_Storage_storage_offset"),
    "set_.source_Tensor",
)
# Their generic kernels would ask the device for operators that only it could have.
_WHOLE = (
    *("convolution", "_convolution", "convolution_backward", "native_group_norm", "mode.values"),
    *("copy_", "_to_copy"),
)


def install() -> None:
    backend = Backend()
    library = registration.library("aten")
    direct: dict[str, Callable[..., Any]] = {
        "record_stream": lambda tensor, stream: None,
        "native_dropout": _dropout,
        "_lazy_clone": torch.clone,
    }
    functions = capture.KERNELS | products.KERNELS | quirks.KERNELS | scatters.KERNELS
    taken = {*_registered("PrivateUse1"), *_SHARED, *direct, *composites.KERNELS}
    for name in {*_registered("CPU"), *_WHOLE, *functions} - taken:
        packet, _, variant = name.partition(".")
        schema = _C._dispatch_find_schema_or_throw(f"aten::{packet}", variant).schema()
        parameters, key = [x.name for x in schema.arguments], "CPU"
        if name in functions or "generator" in parameters:
            kernel = dispatch.kernel(overload(name), functions.get(name))
            hide_from_dynamo(kernel)
            library.impl(name, kernel, key := dispatch.HOST_KEY)
        backend.run_on_host(name, len(parameters), key)
    backend.run_on_host_at(dispatch.HOST_KEY)
    for name in _SHARED:
        backend.share(name)
    for name, kernel in direct.items():
        library.impl(name, kernel, "PrivateUse1")
    for name, kernel in composites.KERNELS.items():
        library.impl(name, kernel, "PrivateUse1")
        library.impl(name, kernel, "AutogradPrivateUse1")
    autocast.install(library)
    hide_from_dynamo(_dropout, *composites.KERNELS.values())


def overload(name: str) -> Any:
    packet, _, variant = name.partition(".")
    return getattr(getattr(aten, packet), variant or "default")


def _registered(key: str) -> list[str]:
    names = _C._dispatch_get_registrations_for_dispatch_key(key)
    return [name.removeprefix("aten::") for name in names if name.startswith("aten::")]


def _dropout(x: torch.Tensor, p: float, train: bool | None) -> tuple[torch.Tensor, torch.Tensor]:
    """Torch's kernel takes no generator, and so would draw from the CPU's."""
    if train is False:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    mask = torch.empty_like(x, dtype=torch.bool).bernoulli_(1 - p)
    return (x * mask).mul_(0 if p == 1 else 1 / (1 - p)), mask

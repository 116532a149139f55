"""The places where torch's Python compares a name with "cuda" or "nccl", and does not parse it."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.utils import _to_kwargs
from torch.profiler import ProfilerActivity

from torch_npu.npu import amp

Function = Callable[..., Any]

_NAMES = {"cuda": "npu", "nccl": "hccl"}
_LOAD_PRIORITY = 18  # before torch's own for CUDA


def install() -> None:
    _wrap(torch.autocast, "__init__", _with_our_names)
    _wrap(torch.amp.GradScaler, "__init__", _grad_scaler)
    _wrap(torch.amp.autocast_mode, "_cast", lambda cast, x, kind, to: cast(x, _renamed(kind), to))
    # Without an argument, these two ask about CUDA.
    _wrap(torch, "is_autocast_enabled", lambda ask, device_type="npu": ask(device_type))
    torch.get_autocast_gpu_dtype = amp.get_autocast_dtype

    _wrap(torch.Tensor, "type", _with_our_names)
    _wrap(torch, "set_default_tensor_type", _set_default_tensor_type)
    _wrap(torch.profiler.profile, "__init__", _profile)

    _wrap(torch.serialization, "_get_restore_location", _get_restore_location)
    torch.serialization.register_package(_LOAD_PRIORITY, lambda storage: None, _restore)

    _wrap(dist.Backend, "__new__", _with_our_names)
    _wrap(DeviceMesh, "__init__", _with_our_names)
    dist.is_nccl_available = lambda: True
    _wrap(torch.nn.DataParallel, "__init__", _on_one_device)
    _wrap(torch.nn.DataParallel, "scatter", _move_inputs)


def _wrap(owner: Any, name: str, wrapper: Function) -> None:
    """`wrapper` gets the original function, and then its arguments."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, wrapped)


def _renamed(value: Any) -> Any:
    if isinstance(value, str):
        return re.sub(r"\b(cuda|nccl)\b", lambda x: _NAMES[x[0].lower()], value, flags=re.I)
    return value


def _with_our_names(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    return function(*map(_renamed, args), **{k: _renamed(x) for k, x in kwargs.items()})


def _grad_scaler(init: Function, /, self: Any, device: str = "cuda", *args: Any, **kw: Any) -> None:
    init(self, _renamed(device), *args, **kw)


def _set_default_tensor_type(set_type: Function, /, t: Any) -> None:
    name = t if isinstance(t, str) else f"{t.__module__}.{t.__name__}"
    is_npu = ".npu." in _renamed(name)
    set_type(f"torch.{name.rpartition('.')[2]}" if is_npu else t)
    torch.set_default_device("npu" if is_npu else None)


def _profile(init: Function, /, self: Any, *, activities: Any = None, **options: Any) -> None:
    """The device's work shows as CPU time."""
    init(self, activities=[ProfilerActivity.CPU], **options)


def _get_restore_location(get: Function, map_location: Any) -> Any:
    if isinstance(map_location, dict):  # It may be applied to what this program has saved.
        map_location = {_renamed(key): x for key, x in map_location.items()} | map_location
    return get(map_location)


def _restore(storage: Any, location: str) -> Any:
    if location.startswith("cuda"):
        return torch.serialization.default_restore_location(storage, _renamed(location))  # type: ignore[no-untyped-call]
    return None


def _on_one_device(
    init: Function, /, self: Any, module: Any, device_ids: Any = None, *args: Any, **kwargs: Any
) -> None:
    """The devices share the machine, so replicas would gain nothing."""
    init(self, module, list(device_ids or [0])[:1], *args, **kwargs)


def _move_inputs(scatter: Function, self: Any, inputs: Any, kwargs: Any, device_ids: Any) -> Any:
    return _to_kwargs(inputs, kwargs, self.src_device_obj, False)

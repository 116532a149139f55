"""`torch.autocast("npu")` casts the operators that CUDA's casts, and in the same way."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from openpto._dynamo import hide_from_dynamo
from torch_npu._device.composites import RECURRENT

# The others that CUDA casts run in FP32.
_LOWERED = {
    *("mm", "bmm", "mv", "matmul", "linear", "addmm", "addmv", "addr", "addbmm", "baddbmm"),
    *("einsum", "chain_matmul", "linalg_multi_dot", "linalg_vecdot", "prelu"),
    *("conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d"),
    *("conv_tbc", "convolution", "_convolution", "scaled_dot_product_attention"),
    *("lstm_cell", "gru_cell", "rnn_tanh_cell", "rnn_relu_cell"),
    *("_thnn_fused_lstm_cell", "_thnn_fused_gru_cell"),
}
_PROMOTED = {
    *("addcdiv", "addcmul", "atan2", "bilinear", "cross", "dot", "vdot", "tensordot"),
    *("grid_sampler", "index_put", "scatter_add"),
}
_ONLY_CUDAS = ("cudnn", "miopen", "flash_attention")

_C: Any = torch._C
_KEY = _C.DispatchKeySet(_C._dispatch_key_parse("AutocastPrivateUse1"))
_clear_torchs_cache = torch.clear_autocast_cache

Kernel = Callable[..., Any]


class _Cache(threading.local):
    """The weights that have been lowered in the outermost region of autocast."""

    def __init__(self) -> None:
        self.weights: dict[tuple[Tensor, int, torch.dtype], Tensor] = {}


_cache = _Cache()


def install(library: torch.library.Library) -> None:
    cudas = _C._dispatch_get_registrations_for_dispatch_key("AutocastCUDA")
    names = [name.removeprefix("aten::") for name in cudas if name.startswith("aten::")]
    for name in *names, *RECURRENT:
        if not any(word in name for word in _ONLY_CUDAS):
            library.impl(name, _kernel(name), "AutocastPrivateUse1")  # type: ignore[no-untyped-call]
    torch.clear_autocast_cache = clear_autocast_cache


def clear_autocast_cache() -> None:
    _cache.weights.clear()
    _clear_torchs_cache()


def _kernel(name: str) -> Kernel:
    policy = functools.cache(lambda: _policy(name))

    def kernel(*args: Any, **kwargs: Any) -> Any:
        with _C._ExcludeDispatchKeyGuard(_KEY):
            return policy()(*args, **kwargs)

    hide_from_dynamo(kernel)
    return kernel


def _policy(name: str) -> Kernel:
    base, _, variant = name.partition(".")
    packet = getattr(torch.ops.aten, base)
    op = getattr(packet, variant or "default")
    parameters = [argument.name for argument in op._schema.arguments]
    if base in _LOWERED or name in RECURRENT:  # CUDA lowers the latter in cuDNN's operator.
        return lambda *args, **kwargs: _call(op, torch.get_autocast_dtype("npu"), args, kwargs)
    if base in _PROMOTED:
        return lambda *args, **kwargs: _call(op, _widest(*args, *kwargs.values()), args, kwargs)
    if base == "binary_cross_entropy":
        return _refuse_binary_cross_entropy
    if "dtype" in parameters:
        return functools.partial(_accumulate, op, parameters.index("dtype"))
    return lambda *args, **kwargs: _call(op, torch.float32, args, kwargs)


def _is_eligible(x: object) -> bool:
    is_float = isinstance(x, Tensor) and x.is_floating_point() and x.dtype != torch.float64
    return is_float and x.device.type == "npu"  # type: ignore[attr-defined]


def _call(op: Kernel, dtype: torch.dtype, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return op(*[_cast(x, dtype) for x in args], **{k: _cast(x, dtype) for k, x in kwargs.items()})


def _cast(x: Any, dtype: torch.dtype) -> Any:
    if isinstance(x, list):
        return [_cast(item, dtype) for item in x]
    if not _is_eligible(x) or x.dtype == dtype:
        return x
    is_weight = type(x) is torch.nn.Parameter and x.requires_grad and x.dtype == torch.float32
    if not (is_weight and torch.is_autocast_cache_enabled()) or x.is_inference():
        return x.to(dtype)
    if (key := (x, x._version, dtype)) not in _cache.weights:
        with torch.inference_mode(False):  # Its next use may need a gradient.
            _cache.weights[key] = x.to(dtype)
    return _cache.weights[key]


def _widest(*args: Any) -> torch.dtype:
    lower = torch.get_autocast_dtype("npu")
    return lower if all(x.dtype == lower for x in args if _is_eligible(x)) else torch.float32


def _accumulate(op: Kernel, position: int, *args: Any, **kwargs: Any) -> Any:
    """An operator that takes a `dtype` gets FP32 there, unless its caller has chosen one."""
    if len(args) <= position and kwargs.get("dtype") is None and _is_eligible(args[0]):
        kwargs["dtype"] = torch.float32
    return op(*args, **kwargs)


def _refuse_binary_cross_entropy(*args: Any, **kwargs: Any) -> None:
    raise RuntimeError(
        "binary_cross_entropy and BCELoss are unsafe to autocast, since their gradients overflow "
        "FP16; use binary_cross_entropy_with_logits or BCEWithLogitsLoss, without the sigmoid"
    )

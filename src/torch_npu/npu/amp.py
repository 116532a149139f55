"""The older spellings of `torch.amp`, with the parameters of `torch.cuda.amp`."""

import functools

import torch

GradScaler = functools.partial(torch.amp.GradScaler, "npu")
custom_fwd = functools.partial(torch.amp.custom_fwd, device_type="npu")
custom_bwd = functools.partial(torch.amp.custom_bwd, device_type="npu")
is_autocast_enabled = functools.partial(torch.is_autocast_enabled, "npu")
get_autocast_dtype = functools.partial(torch.get_autocast_dtype, "npu")


def autocast(
    enabled: bool = True, dtype: torch.dtype = torch.float16, cache_enabled: bool = True
) -> torch.autocast:
    return torch.autocast("npu", dtype, enabled, cache_enabled)

"""`torch.npu.FloatTensor` and its kin."""

from typing import Any

import torch


class TensorType(type):
    """It makes tensors as its namesake for the CPU does. `Tensor.type` goes by its name."""

    on_cpu: Any
    dtype: torch.dtype

    def __call__(cls, *args: Any, device: torch.types.Device = None) -> Any:
        given = [x.cpu() if isinstance(x, torch.Tensor) else x for x in args]
        return cls.on_cpu(*given).npu(device)

    def __instancecheck__(cls, x: object) -> bool:
        return isinstance(x, torch.Tensor) and (x.device.type, x.dtype) == ("npu", cls.dtype)


def _like(on_cpu: Any) -> TensorType:
    return TensorType(f"torch.npu.{on_cpu.__name__}", (), {"on_cpu": on_cpu, "dtype": on_cpu.dtype})


_KINDS = "BFloat16", "Bool", "Byte", "Char", "Double", "Float", "Half", "Int", "Long", "Short"
__all__ = [f"{kind}Tensor" for kind in _KINDS]
globals().update({name: _like(getattr(torch, name)) for name in __all__})

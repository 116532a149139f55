"""The device's own PyPTO kernels. They take tensors of any length without recompiling."""

import pypto
from pypto.runtime.library import LibraryKernel

kernel = LibraryKernel
Flat = pypto.Tensor([pypto.DYNAMIC])
Rows = pypto.Tensor([..., pypto.STATIC])
Whole = pypto.Tensor([..., pypto.DYNAMIC])
Box = pypto.Tensor([pypto.DYNAMIC] * 3)


def widened(x):
    """An argument that must hold floats, in FP32."""
    assert x.is_floating_point(), f"it takes floats, not {x.dtype}"
    return x.float()

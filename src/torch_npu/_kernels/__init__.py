"""The device's own PyPTO kernels. They take tensors of any length without recompiling."""

import pypto
from pypto.runtime.library import LibraryKernel

kernel = LibraryKernel
Flat = pypto.Tensor([pypto.DYNAMIC])
Rows = pypto.Tensor([..., pypto.STATIC])
Box = pypto.Tensor([pypto.DYNAMIC] * 3)

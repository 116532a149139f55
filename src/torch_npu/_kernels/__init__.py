"""The device's own PyPTO kernels. They take contiguous tensors of any size without recompiling."""

import pypto
from pypto.runtime.library import LibraryKernel

kernel = LibraryKernel
Flat = pypto.Tensor([pypto.DYNAMIC])
Box = pypto.Tensor([pypto.DYNAMIC] * 3)

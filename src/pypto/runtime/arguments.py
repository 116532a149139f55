"""Torch tensors as the arguments of kernels."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Sequence
from typing import Any

import torch

from pypto.error import FeError
from pypto.frontend.signature import Annotation
from pypto.language import dtypes
from pypto.language.dtypes import DataType
from pypto.language.enums import TileOpFormat
from pypto.language.parameters import Parameter
from pypto.language.symbolic import SymbolicScalar
from pypto.language.tensor import Tensor
from pypto.runtime import dlpack, hooks

ND, NZ = TileOpFormat.TILEOP_ND, TileOpFormat.TILEOP_NZ

_DOUBLED = (DataType.DT_FP4_E2M1, DataType.DT_FP4_E1M2)
# What an annotation may declare data of each type to be.
_RELABELLINGS = {
    DataType.DT_UINT8: {*dtypes.CARRIED_IN_UINT8, DataType.DT_INT4, DataType.DT_FP8},
    DataType.DT_INT8: {DataType.DT_INT4},
    DataType.DT_FP8E4M3: {DataType.DT_FP8},
    DataType.DT_FP4_E2M1X2: {DataType.DT_FP4_E2M1},
}
_numbers = itertools.count()


def checked(tensor: object, what: str) -> torch.Tensor:
    """`tensor` or, for another kind of array, a torch tensor on its memory, if it is usable."""
    if dlpack.is_foreign(tensor):
        tensor = dlpack.adopt(tensor, what)
    if not isinstance(tensor, torch.Tensor):
        raise FeError(TypeError(f"{what} must be a torch tensor, but is a {type(tensor).__name__}"))
    if tensor.layout is not torch.strided or tensor.is_nested or not tensor.is_contiguous():
        raise dlpack.not_contiguous(what, ".contiguous()")
    if tensor.is_neg():
        raise FeError(ValueError(f"{what} is a lazily negated view\nhelp: use .resolve_neg()"))
    return tensor


def check_memory(tensor: torch.Tensor, what: str) -> None:
    if not tensor.is_cpu and tensor.device.type not in ("npu", "cuda"):
        text = f"{what} is on the device '{tensor.device}', but kernels run only on CPU tensors,"
        raise FeError(ValueError(f"{text} npu tensors and CUDA tensors"))
    if tensor.numel() and not tensor.data_ptr():
        raise FeError(ValueError(f"{what} has no memory"))


def gpu_of(tensors: Sequence[torch.Tensor]) -> int:
    """The GPU that holds all of them, or -1 for host memory, which npu tensors have too."""
    devices = [tensor.get_device() if tensor.is_cuda else -1 for tensor in tensors] or [-1]
    for position, device in enumerate(devices):
        if device != devices[0]:
            text = f"argument {position} is on '{tensors[position].device}', but argument 0 is on"
            raise FeError(ValueError(f"{text} '{tensors[0].device}': a kernel runs on one device"))
    return devices[0]


def tagged_format(tensor: torch.Tensor) -> TileOpFormat:
    return NZ if hooks.is_nz and hooks.is_nz(tensor) else ND


def stored_shape(tensor: torch.Tensor, format: TileOpFormat) -> list[int]:
    """The torch shape, which NZ rounds up to blocks of 16 rows of 32 bytes."""
    shape = list(tensor.shape) or [1]
    if format is NZ:
        for axis, block in zip(reversed(range(len(shape))), (32 // tensor.element_size(), 16)):
            shape[axis] += -shape[axis] % block
    return shape


def seen_shape(tensor: torch.Tensor, dtype: DataType, format: TileOpFormat) -> list[int]:
    """The shape that a kernel sees."""
    *outer, last = stored_shape(tensor, format)
    return [*outer, last * 2 if dtype in _DOUBLED else last]


def from_torch(
    t: torch.Tensor,
    name: str = "",
    *,
    dynamic_axis: Sequence[int] | None = None,
    tensor_format: TileOpFormat | None = None,
    dtype: DataType | None = None,
) -> Tensor:
    """Wraps a contiguous torch tensor, without copying it.

    The axes in `dynamic_axis` become dynamic, and `dtype` relabels the bytes.
    """
    t = checked(t, "the argument of from_torch")
    dtype, format = dtype or dtypes.from_torch_dtype(t.dtype), tensor_format or tagged_format(t)
    shape = seen_shape(t, dtype, format)
    for axis in map(operator.index, () if dynamic_axis is None else dynamic_axis):
        if not -len(shape) <= axis < len(shape):
            raise FeError(IndexError(f"a tensor of shape {list(t.shape)} has no axis {axis}"))
        shape[axis] = -1
    name = name or f"TENSOR_{next(_numbers)}"
    wrapped = Tensor(shape, dtype, name, format, t.data_ptr(), t.device, list(t.shape))
    wrapped._torch = t
    return wrapped


def bind(annotation: Annotation, argument: Any) -> tuple[torch.Tensor, Parameter]:
    """The memory of a jit kernel's argument, and the parameter that it makes."""
    what = f"argument '{annotation.name}'"
    is_wrapped = isinstance(argument, Tensor) and argument._torch is not None
    tensor = checked(argument._torch if is_wrapped else argument, what)
    check_memory(tensor, what)
    _, dtype, format = argument._declared if is_wrapped else (None, None, tagged_format(tensor))
    dtype = dtype or dtypes.from_torch_dtype(tensor.dtype)
    if annotation.dtype and annotation.dtype in _RELABELLINGS.get(dtype, ()):
        dtype = annotation.dtype
    if not annotation.fits(seen_shape(tensor, dtype, ND)):
        annotation.check_shape(stored_shape(tensor, ND))
    annotation.check_dtype(dtype)
    format = annotation.format or format
    sizes = enumerate(seen_shape(tensor, dtype, format))
    return tensor, Parameter(
        dtype, tuple(None if annotation.is_dynamic(k) else n for k, n in sizes), format
    )


def declare(annotation: Annotation, parameter: Parameter) -> Tensor:
    """The tensor that a jit kernel's body gets."""
    named = {k: x for k, x in enumerate(annotation.axes) if isinstance(x, SymbolicScalar)}
    shape = [named.get(k, -1) if n is None else n for k, n in enumerate(parameter.shape)]
    return Tensor(shape, parameter.dtype, annotation.name, parameter.format)

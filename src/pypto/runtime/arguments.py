"""Torch tensors as the arguments of kernels."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Mapping, Sequence
from typing import cast

import numpy as np
import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor

from pypto.compat import staging
from pypto.compat.staging import StandIn
from pypto.compat.wrappers import is_wrapper
from pypto.error import FeError, boundary
from pypto.frontend.signature import Annotation, Signature
from pypto.language import dtypes
from pypto.language.calls import public
from pypto.language.dtypes import DataType
from pypto.language.enums import TileOpFormat
from pypto.language.interface import Parameter
from pypto.language.tensor import Tensor
from pypto.runtime import dlpack, hooks, placement
from pypto.runtime.prepacked import Argument, Prepacked, outline

ND, NZ = TileOpFormat.TILEOP_ND, TileOpFormat.TILEOP_NZ

_DOUBLED = (DataType.DT_FP4_E2M1, DataType.DT_FP4_E1M2)
# What an annotation may declare data of each type to be.
_RELABELLINGS = {
    DataType.DT_UINT8: {
        *dtypes.CARRIED_IN_UINT8,
        DataType.DT_INT4,
        DataType.DT_FP8,
        DataType.DT_BOOL,
    },
    DataType.DT_INT8: {DataType.DT_INT4},
    DataType.DT_FP8E4M3: {DataType.DT_FP8},
    DataType.DT_FP4_E2M1X2: {DataType.DT_FP4_E2M1},
}
_numbers = itertools.count()


def _adopted(tensor: object, what: str) -> torch.Tensor:
    """`tensor` or, for another kind of array, a torch tensor on its memory."""
    if dlpack.is_foreign(tensor):
        tensor = dlpack.adopt(tensor, what)
    if not isinstance(tensor, torch.Tensor):
        raise FeError(TypeError(f"{what} must be a torch tensor, but is a {type(tensor).__name__}"))
    if _is_stand_in(tensor):
        text = f"{what} only stands for data, as tensors do under torch.export and torch.func"
        raise FeError(ValueError(f"{text}\nhelp: wrap the kernel in pypto.custom_op"))
    if tensor.layout is not torch.strided or tensor.is_nested:
        text = f"not all tensors are contiguous or strided: {what} is sparse or nested"
        raise FeError(ValueError(f"{text}\nhelp: pass a dense copy"))
    if tensor.is_neg():
        raise FeError(ValueError(f"{what} is a lazily negated view\nhelp: use .resolve_neg()"))
    return tensor


def contiguous(argument: Argument, what: str) -> Argument:
    """An argument that is taken as raw memory."""
    if placement.is_strided(outline(argument)):
        text = f"not all tensors are contiguous: {what} is not"
        advice = "pass a copy made with .contiguous() or numpy.ascontiguousarray"
        raise FeError(ValueError(f"{text}\nhelp: {advice}"))
    return argument


def usable(argument: object, what: str) -> Argument:
    """The torch tensor of an argument, if a kernel can run on its memory."""
    return (
        argument if isinstance(argument, Prepacked) else _in_memory(_adopted(argument, what), what)
    )


def _in_memory(tensor: torch.Tensor, what: str) -> torch.Tensor:
    if not tensor.is_cpu and tensor.device.type not in ("npu", "cuda"):
        text = f"{what} is on the device '{tensor.device}', but kernels run only on CPU tensors,"
        raise FeError(ValueError(f"{text} npu tensors and CUDA tensors"))
    if tensor.numel() and not tensor.data_ptr():
        raise FeError(ValueError(f"{what} has no memory"))
    return tensor


def _is_stand_in(tensor: torch.Tensor) -> bool:
    is_transformed = torch._C._functorch.is_functorch_wrapped_tensor(tensor)
    return is_transformed or isinstance(tensor, (FakeTensor, FunctionalTensor))


def gpu_of(tensors: Sequence[torch.Tensor]) -> int:
    """The GPU that holds all of them, or -1 for host memory, which npu tensors have too."""
    devices = [tensor.get_device() if tensor.is_cuda else -1 for tensor in tensors] or [-1]
    for position, device in enumerate(devices):
        if device != devices[0]:
            text = f"argument {position} is on '{tensors[position].device}', but argument 0 is on"
            raise FeError(ValueError(f"{text} '{tensors[0].device}': a kernel runs on one device"))
    return devices[0]


def tagged_format(tensor: Argument) -> TileOpFormat:
    if isinstance(tensor, Prepacked):
        return tensor._format
    return NZ if hooks.is_nz and hooks.is_nz(tensor) else ND


def stored_shape(tensor: torch.Tensor, format: TileOpFormat) -> list[int]:
    """The torch shape, which NZ rounds up to blocks of 16 rows of 32 bytes."""
    shape = [*tensor.shape] or [1]
    if format is NZ:
        for axis, block in zip(reversed(range(len(shape))), (32 // tensor.element_size(), 16)):
            shape[axis] += -shape[axis] % block
    return shape


def seen_shape(tensor: torch.Tensor, dtype: DataType, format: TileOpFormat) -> list[int]:
    """The shape that a kernel sees."""
    shape = stored_shape(tensor, format)
    shape[-1] *= last_axis_factor(dtype)
    return shape


def last_axis_factor(dtype: DataType) -> int:
    """How many times as long a kernel sees the last axis as torch does."""
    return 2 if dtype in _DOUBLED else 1


@public
def from_torch(
    t: Argument,
    name: str = "",
    *,
    dynamic_axis: Sequence[int] | None = None,
    tensor_format: TileOpFormat | None = None,
    dtype: DataType | None = None,
) -> Tensor:
    """Wraps a contiguous torch tensor or a prepacked operand, without copying it.

    The axes in `dynamic_axis` become dynamic, and `dtype` relabels the bytes.
    """
    what = "the argument of from_torch"
    t = t if isinstance(t, Prepacked) else contiguous(_adopted(t, what), what)
    dtype, format = dtype or dtypes.from_torch_dtype(t.dtype), tensor_format or tagged_format(t)
    shape = seen_shape(outline(t), dtype, format)
    wrapped = object.__new__(Tensor)
    if dynamic_axis is not None:
        for axis in map(operator.index, dynamic_axis):
            if not -len(shape) <= axis < len(shape):
                raise FeError(IndexError(f"a tensor of shape {list(t.shape)} has no axis {axis}"))
            shape[axis] = -1
        wrapped._dynamic_axes = tuple([k for k, n in enumerate(shape) if n == -1])
    wrapped._declare(shape, dtype, name or f"TENSOR_{next(_numbers)}", format)
    wrapped._torch, wrapped.device, wrapped.ori_shape = t, t.device, [*t.shape]
    wrapped.data_ptr = None if isinstance(t, Prepacked) else t.data_ptr()
    return wrapped


@boundary(FeError)
def prepack(tensor: torch.Tensor | Prepacked) -> Prepacked:
    """A read-only snapshot of constant weights, which any kernel takes in place of the tensor.

    The first launch on the CPU converts it to the layout that the kernel's matmuls read fastest.
    """
    what = "the argument of prepack"
    if isinstance(tensor, Prepacked):
        return tensor
    if isinstance(array := cast(object, tensor), np.ndarray):
        array = np.asarray(array, order="C")
    source = dlpack.adopt(array, what) if dlpack.is_foreign(array) else array
    if not isinstance(source, torch.Tensor):
        text = f"{what} must be a torch tensor, but is a {type(source).__name__}"
        advice = "prepack the torch tensor itself, before any kernel or from_torch gets it"
        raise FeError(TypeError(f"{text}\nhelp: {advice}"))
    is_dense = source.layout is torch.strided and not (source.is_nested or source.is_quantized)
    if not is_dense or _is_stand_in(source):
        text = f"{what} must be a dense tensor with data, not a sparse, nested or quantized one"
        advice = "convert it first, and prepack outside torch.export and torch.func"
        raise FeError(ValueError(f"{text}, nor a tracer's stand-in\nhelp: {advice}"))
    if axes := dlpack.flipped(source):
        source = source.flip(axes)
    return Prepacked(_in_memory(source, what), tagged_format(source))


def bind(
    signature: Signature, arguments: Mapping[str, object]
) -> tuple[list[Argument], dict[str, Parameter], dict[int, StandIn]]:
    """The memory of each tensor argument of a jit kernel, and the parameter that it makes.

    Where that memory is a converted copy, there is also its stand-in, by its position.
    """
    wrappers = {k: x for k in signature.tensors if is_wrapper(x := arguments[k])}
    given = {
        name: usable(
            wrappers[name]._torch if name in wrappers else arguments[name], f"argument '{name}'"
        )
        for name in signature.tensors
    }
    moved = staging.host_copies(given)
    tensors, parameters, stand_ins = list[Argument](), {}, {}
    for position, (name, annotation) in enumerate(signature.tensors.items()):
        declared = [] if annotation.is_open or annotation.is_batched else annotation.sizes
        if stand_in := moved.get(name) or unblocked(given[name], declared, annotation.format):
            contiguous(given[name], f"argument '{name}'")
            stand_ins[position] = stand_in
        tensors.append(stand_in.tensor if stand_in else given[name])
        parameters[name] = describe(annotation, tensors[-1], wrappers.get(name))
    return tensors, parameters, stand_ins


def unblocked(
    argument: Argument, declared: Sequence[int | None], format: TileOpFormat | None
) -> StandIn | None:
    """The stand-in for an untagged tensor that holds the bytes of an NZ parameter."""
    if format is NZ and isinstance(argument, torch.Tensor) and tagged_format(argument) is ND:
        return staging.unblocked(argument, declared)
    return None


def is_tensor(value: object) -> bool:
    """Whether `value` can only be meant as a tensor. A NumPy array may also be a constant."""
    return isinstance(value, Argument) or is_wrapper(value)


def describe(
    annotation: Annotation, argument: Argument, wrapper: Tensor | None = None
) -> Parameter:
    """The parameter that an argument makes. A result of `from_torch` may relabel it."""
    tensor, own = outline(argument), (None, None, tagged_format(argument))
    _, dtype, format = own if wrapper is None else wrapper._declared
    dtype = dtype or dtypes.from_torch_dtype(tensor.dtype)
    if annotation.dtype and annotation.dtype in _RELABELLINGS.get(dtype, ()):
        dtype = annotation.dtype
    # An annotation may count the values of a 4-bit tensor, or its bytes.
    values = seen_shape(tensor, dtype, ND)
    annotation.accept(dtype, values if annotation.fits(values) else stored_shape(tensor, ND))
    format = annotation.format or format or ND
    return annotation.parameter(dtype, seen_shape(tensor, dtype, format), format)

"""Convolution and its gradients. `sliding` has their formulas."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from pypto.language.dtypes import DataType, storage
from pypto.language.ops import epilogue, sliding
from pypto.language.ops import operands as check
from pypto.language.ops.operands import FLOATS
from pypto.language.ops.registry import operation
from pypto.language.ops.sliding import Geometry, Slide
from pypto.language.ops.value import Value

if TYPE_CHECKING:
    from pypto.language.tensor import Tensor

_RANKS = 3, 4, 5


@operation
def conv(
    input_conv: Tensor,
    weight: Tensor,
    out_dtype: DataType,
    strides: Sequence[int],
    paddings: Sequence[int],
    dilations: Sequence[int],
    *,
    groups: int = 1,
    transposed: bool = False,
    output_paddings: Sequence[int] | None = None,
    extend_params: epilogue.Extras | None = None,
) -> Tensor:
    """Convolves `[N, Cin, *spatial]` with `[Cout, Cin / groups, *kernel]`, in 1 to 3 dimensions.

    `paddings` has a pair of widths for each spatial axis, outermost first. `extend_params` may hold
    a `bias_tensor` of shape `[Cout]` and a `relu_type`. The FP32 result is rounded once.
    """
    extras = epilogue.given("conv", extend_params)
    bias = extras.get("bias_tensor")
    _check_types("conv", out_dtype, input_conv, weight, *([] if bias is None else [bias]))
    _check_ranks("conv", _RANKS, input_conv.shape, weight.shape)
    if transposed:
        raise check.runtime_error("conv does not support transposed=True")
    x, w = (check.static("conv", check.read("conv", t)) for t in (input_conv, weight))
    geometry = _geometry("conv", x.shape, w.shape, groups, strides, paddings, dilations)
    out = sliding.convolved(x, w, geometry)
    if bias is not None:
        offsets = check.read("conv", bias).widened()
        if offsets.shape != w.shape[:1]:
            raise RuntimeError(f"conv needs a bias of shape [{w.shape[0]}], but got {bias.shape}")
        out += offsets.unsqueeze(1, x.rank - 2)
    return check.result(epilogue.rectified("conv", out, extras).to(storage(out_dtype)), out_dtype)


@operation
def conv_backward_input(
    grad_output: Tensor,
    input_size: Sequence[int],
    weight: Tensor,
    out_dtype: DataType,
    strides: Sequence[int],
    paddings: Sequence[int],
    dilations: Sequence[int],
    *,
    groups: int = 1,
) -> Tensor:
    """The gradient of `conv` for an input of shape `input_size`, in 1 to 3 dimensions.

    Places that no window covers get 0. The FP32 result is rounded once. Its batch is as valid as
    that of `grad_output`, and its channels as those of `weight`.
    """
    op = "conv_backward_input"
    _check_types(op, out_dtype, grad_output, weight)
    shape = check.static_shape(op, input_size)
    _check_ranks(op, _RANKS, grad_output.shape, shape, weight.shape)
    w = check.static(op, check.read(op, weight))
    geometry = _geometry(op, shape, w.shape, groups, strides, paddings, dilations)
    out = sliding.input_gradient(_gradient(op, grad_output, geometry), w, geometry)
    return check.result(out.to(storage(out_dtype)), out_dtype)


@operation
def conv_backward_filter(
    grad_output: Tensor,
    input: Tensor,
    filter_size: Sequence[int],
    out_dtype: DataType,
    strides: Sequence[int],
    paddings: Sequence[int],
    dilations: Sequence[int],
    *,
    groups: int = 1,
) -> Tensor:
    """The gradient of a 2-D `conv` for a weight of shape `filter_size`, summed over the batch.

    The FP32 result is rounded once. Its first two axes are as valid as the channels of
    `grad_output` and of `input`.
    """
    op = "conv_backward_filter"
    _check_types(op, out_dtype, grad_output, input)
    shape = check.static_shape(op, filter_size)
    _check_ranks(op, [4], grad_output.shape, input.shape, shape)
    x = check.static(op, check.read(op, input))
    geometry = _geometry(op, x.shape, shape, groups, strides, paddings, dilations)
    out = sliding.filter_gradient(_gradient(op, grad_output, geometry), x, geometry)
    return check.result(out.to(storage(out_dtype)), out_dtype)


def _check_types(op: str, dtype: DataType, *tensors: Tensor) -> None:
    """Of the two factors, and of a bias if one follows."""
    found = [check.tensor(op, x).dtype for x in tensors]
    if not isinstance(dtype, DataType):
        raise check.type_error(f"{op}: out_dtype must be a DataType, but got {dtype!r}")
    biases = {dtype, DataType.DT_FP32} if dtype == DataType.DT_BF16 else {dtype}
    if dtype not in FLOATS or found[:2] != [dtype, dtype] or not biases.issuperset(found):
        names = ", ".join(other.name for other in found)
        raise check.value_error(f"{op} needs one float dtype, but got {names} for {dtype.name}")


def _check_ranks(op: str, ranks: Sequence[int], *shapes: Sequence[object]) -> None:
    if not any(all(len(shape) == rank for shape in shapes) for rank in ranks):
        wanted = f"one rank from {ranks[0]} to {ranks[-1]}" if ranks[1:] else f"rank {ranks[0]}"
        raise check.runtime_error(f"{op} needs {wanted}, but got {' and '.join(map(str, shapes))}")


def _geometry(
    op: str, input: Sequence[int], weight: Sequence[int], groups: int, *settings: Sequence[int]
) -> Geometry:
    input, weight, groups = list(input), list(weight), check.integer(op, groups)
    if groups < 1 or weight[0] % groups or input[1] != weight[1] * groups:
        shapes = f"an input of shape {input} and a weight of shape {weight}"
        raise RuntimeError(f"{op}: the channels of {shapes} do not fit {groups} groups")
    geometry = Geometry(input, weight, groups, _slides(op, weight[2:], *settings))
    if not all(geometry.output[2:]):
        raise RuntimeError(f"{op}: the kernel {weight} overhangs {input}")
    return geometry


def _slides(op: str, kernel: Sequence[int], *settings: Sequence[int]) -> list[Slide]:
    strides, paddings, dilations = (check.integers(op, items) for items in settings)
    described = f"strides {strides}, paddings {paddings} and dilations {dilations}"
    if not len(strides) == len(dilations) == len(paddings) / 2 == len(kernel):
        raise RuntimeError(f"{op}: {described} do not fit {len(kernel)} spatial axes")
    slides = list(map(Slide, kernel, strides, dilations, paddings[::2], paddings[1::2]))
    for size, stride, dilation, *widths in slides:
        steps = all(1 <= step <= 63 for step in (stride, dilation))
        if not (steps and all(0 <= width < min(size, 256) for width in widths)):
            raise RuntimeError(
                f"{op} needs strides and dilations from 1 to 63, and paddings below both 256 and "
                f"the kernel's size {kernel}, but got {described}"
            )
    return slides


def _gradient(op: str, grad_output: Tensor, geometry: Geometry) -> Value:
    grad = check.static(op, check.read(op, grad_output))
    if list(grad.shape) != geometry.output:
        shapes = f"{geometry.output}, as conv would give, but got {grad_output.shape}"
        raise RuntimeError(f"{op} needs a grad_output of shape {shapes}")
    return grad

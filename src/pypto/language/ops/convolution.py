"""Convolution, as a matrix product with the gathered patches."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from pypto.ir import scalar
from pypto.ir.expr import Expr, Int
from pypto.language.dtypes import DataType, storage
from pypto.language.ops import epilogue
from pypto.language.ops import operands as check
from pypto.language.ops.operands import FLOATS
from pypto.language.ops.registry import operation
from pypto.language.ops.value import Value, iota

if TYPE_CHECKING:
    from pypto.language.tensor import Tensor


class _Slide(NamedTuple):
    """How the kernel moves along one spatial axis."""

    kernel: int
    stride: int
    dilation: int
    before: int
    after: int

    def steps(self, length: Int) -> Expr:
        room = length + self.before + self.after - self.dilation * (self.kernel - 1)
        return scalar.maximum(scalar.ceil_divide(room, self.stride), 0)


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
    _check_types("conv", out_dtype, input_conv, weight, bias)
    _check_ranks("conv", range(3, 6), input_conv.shape, weight.shape)
    if transposed:
        raise check.runtime_error("conv does not support transposed=True")
    x, w = check.read("conv", input_conv), check.read("conv", weight)
    groups = _groups("conv", groups, x.shape, w.shape)
    slides = _slides("conv", w.shape[2:], strides, paddings, dilations)
    shape = _output_shape("conv", x.shape, w.shape, slides)
    sizes = shape[2:]

    filters = w.reshape([1, groups, w.shape[0] // groups, math.prod(w.shape[1:])])
    valid = [x.valid[0], w.valid[0], *(slide.steps(n) for slide, n in zip(slides, x.valid[2:]))]
    patches = _patches(x, groups, slides, sizes, valid[2:])
    out = (filters @ patches).reshape(shape, valid)
    if bias is not None:
        offsets = check.read("conv", bias).widened()
        if offsets.shape != w.shape[:1]:
            raise RuntimeError(f"conv needs a bias of shape [{w.shape[0]}], but got {bias.shape}")
        out += offsets.unsqueeze(1, len(sizes))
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
    """The gradient of `conv` for an input of shape `input_size`."""
    op = "conv_backward_input"
    _check_types(op, out_dtype, grad_output, weight)
    shape = check.static_shape(op, input_size)
    _check_ranks(op, range(3, 6), grad_output.shape, shape, weight.shape)
    grad, w = check.read(op, grad_output), check.read(op, weight)
    groups = _groups(op, groups, shape, w.shape)
    slides = _slides(op, w.shape[2:], strides, paddings, dilations)
    _check_gradient(op, grad, _output_shape(op, shape, w.shape, slides))
    out = _input_gradient(grad, w, groups, slides, shape)
    return check.result(out.to(storage(out_dtype)), out_dtype)


def _input_gradient(
    grad: Value, w: Value, groups: int, slides: Sequence[_Slide], shape: Sequence[int]
) -> Value:
    n, sizes = grad.shape[0], grad.shape[2:]
    filters = w.reshape([1, groups, w.shape[0] // groups, math.prod(w.shape[1:])])
    rows = grad.reshape([n, groups, filters.shape[2], math.prod(sizes)])
    cols = (filters.swap(2, 3) @ rows).reshape([n, shape[1], *w.shape[2:], *sizes])
    box = [*w.shape[2:], *shape]
    axes = [iota(len(box), k, size) for k, size in enumerate(box)]
    taps, (batch, channel, *places) = axes[: len(slides)], axes[len(slides) :]
    steps = []
    for slide, tap, place in zip(slides, taps, places):
        reach = place + slide.before - tap * slide.dilation
        steps.append((reach % slide.stride).eq(0).select(reach // slide.stride, -1))
    out = cols.gather([batch, channel, *taps, *steps], box)
    for axis in range(len(slides)):
        out = out.reduce("add", axis)
    return out.reshape(shape, [grad.valid[0], *shape[1:]])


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
    """The gradient of a 2-D `conv` for a weight of shape `filter_size`, summed over the batch."""
    op = "conv_backward_filter"
    _check_types(op, out_dtype, grad_output, input)
    shape = check.static_shape(op, filter_size)
    _check_ranks(op, range(4, 5), grad_output.shape, input.shape, shape)
    grad, x = check.read(op, grad_output), check.read(op, input)
    groups = _groups(op, groups, x.shape, shape)
    slides = _slides(op, shape[2:], strides, paddings, dilations)
    _check_gradient(op, grad, _output_shape(op, x.shape, shape, slides))
    out = _filter_gradient(grad, x, groups, slides, shape)
    return check.result(out.to(storage(out_dtype)), out_dtype)


def _filter_gradient(
    grad: Value, x: Value, groups: int, slides: Sequence[_Slide], shape: Sequence[int]
) -> Value:
    patches = _patches(x, groups, slides, grad.shape[2:], grad.valid[2:])
    rows = grad.reshape([grad.shape[0], groups, shape[0] // groups, patches.shape[-1]])
    return (rows @ patches.swap(2, 3)).reduce("add", 0).reshape(shape)


def _check_types(
    op: str, dtype: DataType, a: Tensor, b: Tensor, bias: Tensor | None = None
) -> None:
    found = [check.tensor(op, t).dtype for t in ((a, b) if bias is None else (a, b, bias))]
    if not isinstance(dtype, DataType):
        raise check.type_error(f"{op}: out_dtype must be a DataType, but got {dtype!r}")
    biases = {dtype, DataType.DT_FP32} if dtype == DataType.DT_BF16 else {dtype}
    if dtype not in FLOATS or found[:2] != [dtype, dtype] or not biases.issuperset(found):
        names = ", ".join(other.name for other in found)
        raise check.value_error(f"{op} needs one float dtype, but got {names} for {dtype.name}")


def _check_ranks(op: str, ranks: range, *shapes: Sequence[object]) -> None:
    if len({len(shape) for shape in shapes}) > 1 or len(shapes[0]) not in ranks:
        wanted = f"one rank from {ranks[0]} to {ranks[-1]}" if ranks[1:] else f"rank {ranks[0]}"
        raise check.runtime_error(f"{op} needs {wanted}, but got {' and '.join(map(str, shapes))}")


def _groups(op: str, groups: int, image: Sequence[int], weight: Sequence[int]) -> int:
    groups = check.integer(op, groups)
    if groups < 1 or weight[0] % groups or image[1] != weight[1] * groups:
        shapes = f"an input of shape {list(image)} and a weight of shape {list(weight)}"
        raise RuntimeError(f"{op}: the channels of {shapes} do not fit {groups} groups")
    return groups


def _output_shape(
    op: str, image: Sequence[int], weight: Sequence[int], slides: Sequence[_Slide]
) -> list[int]:
    sizes = [slide.steps(length).const for slide, length in zip(slides, image[2:])]
    if not all(sizes):
        raise RuntimeError(f"{op}: the kernel {list(weight)} overhangs {list(image)}")
    return [image[0], weight[0], *sizes]


def _check_gradient(op: str, grad: Value, shape: list[int]) -> None:
    if list(grad.shape) != shape:
        raise RuntimeError(f"{op} needs a grad_output of shape {shape}, not {list(grad.shape)}")


def _slides(op: str, kernel: Sequence[int], *settings: Sequence[int]) -> list[_Slide]:
    strides, paddings, dilations = (check.integers(op, items) for items in settings)
    described = f"strides {strides}, paddings {paddings} and dilations {dilations}"
    if not len(strides) == len(dilations) == len(paddings) / 2 == len(kernel):
        raise RuntimeError(f"{op}: {described} do not fit {len(kernel)} spatial axes")
    slides = list(map(_Slide, kernel, strides, dilations, paddings[::2], paddings[1::2]))
    for size, stride, dilation, *widths in slides:
        steps = all(1 <= step <= 63 for step in (stride, dilation))
        if not (steps and all(0 <= width < min(size, 256) for width in widths)):
            raise RuntimeError(
                f"{op} needs strides and dilations from 1 to 63, and paddings below both 256 and "
                f"the kernel's size {list(kernel)}, but got {described}"
            )
    return slides


def _patches(
    x: Value, groups: int, slides: Sequence[_Slide], sizes: Sequence[int], valid: Sequence[Expr]
) -> Value:
    """`[N, groups, channels * kernel, positions]`. Reading outside `x` gives the padding."""
    taps = [x.shape[1] // groups, *(slide.kernel for slide in slides)]
    shape = [x.shape[0], groups, *taps, *sizes]
    batch, group, channel, *rest = (iota(len(shape), k, n) for k, n in enumerate(shape))
    places = [
        step * slide.stride + (tap * slide.dilation - slide.before)
        for slide, tap, step in zip(slides, rest, rest[len(slides) :])
    ]
    indices = [batch, group * taps[0] + channel, *places]
    patches = x.gather(indices, [x.valid[0], groups, *taps, *valid])
    inner = [groups, math.prod(taps)]
    return patches.reshape(
        [x.shape[0], *inner, math.prod(sizes)],
        [x.valid[0], *inner, valid[0] * math.prod(sizes[1:])],
    )

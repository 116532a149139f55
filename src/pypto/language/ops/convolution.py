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
    _check_types(input_conv, weight, bias, out_dtype)
    if input_conv.dim != weight.dim or not 3 <= weight.dim <= 5:
        shapes = f"{input_conv.shape} and {weight.shape}"
        raise check.runtime_error(f"conv needs one rank from 3 to 5, but got {shapes}")
    if transposed:
        raise check.runtime_error("conv does not support transposed=True")
    x, w = check.read("conv", input_conv), check.read("conv", weight)
    groups = check.integer("conv", groups)
    if groups < 1 or w.shape[0] % groups or x.shape[1] != w.shape[1] * groups:
        shapes = f"an input of shape {input_conv.shape} and a weight of shape {weight.shape}"
        raise RuntimeError(f"conv: the channels of {shapes} do not fit {groups} groups")
    slides = _slides(w.shape[2:], strides, paddings, dilations)
    sizes = [slide.steps(length).const for slide, length in zip(slides, x.shape[2:])]
    if not all(sizes):
        raise RuntimeError(f"conv: the kernel {weight.shape} overhangs {input_conv.shape}")

    filters = w.reshape([1, groups, w.shape[0] // groups, math.prod(w.shape[1:])])
    valid = [x.valid[0], w.valid[0], *(slide.steps(n) for slide, n in zip(slides, x.valid[2:]))]
    patches = _patches(x, groups, slides, sizes, valid[2:])
    out = (filters @ patches).reshape([x.shape[0], w.shape[0], *sizes], valid)
    if bias is not None:
        offsets = check.read("conv", bias).widened()
        if offsets.shape != w.shape[:1]:
            raise RuntimeError(f"conv needs a bias of shape [{w.shape[0]}], but got {bias.shape}")
        out += offsets.unsqueeze(1, len(sizes))
    return check.result(epilogue.rectified("conv", out, extras).to(storage(out_dtype)), out_dtype)


def _check_types(x: Tensor, weight: Tensor, bias: Tensor | None, dtype: DataType) -> None:
    found = [check.tensor("conv", t).dtype for t in (x, weight, bias) if t is not None]
    if not isinstance(dtype, DataType):
        raise check.type_error(f"conv: out_dtype must be a DataType, but got {dtype!r}")
    biases = {dtype, DataType.DT_FP32} if dtype == DataType.DT_BF16 else {dtype}
    if dtype not in FLOATS or found[:2] != [dtype, dtype] or not biases.issuperset(found):
        names = ", ".join(other.name for other in found)
        raise check.value_error(f"conv needs one float dtype, but got {names} for {dtype.name}")


def _slides(kernel: Sequence[int], *settings: Sequence[int]) -> list[_Slide]:
    strides, paddings, dilations = (check.integers("conv", items) for items in settings)
    described = f"strides {strides}, paddings {paddings} and dilations {dilations}"
    if not len(strides) == len(dilations) == len(paddings) / 2 == len(kernel):
        raise RuntimeError(f"conv: {described} do not fit {len(kernel)} spatial axes")
    slides = list(map(_Slide, kernel, strides, dilations, paddings[::2], paddings[1::2]))
    for size, stride, dilation, *widths in slides:
        steps = all(1 <= step <= 63 for step in (stride, dilation))
        if not (steps and all(0 <= width < min(size, 256) for width in widths)):
            raise RuntimeError(
                "conv needs strides and dilations from 1 to 63, and paddings below both 256 and "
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

"""Linear layers with narrow operands, alone or one for each group of rows."""

from typing import Any

import pypto
from pypto import DYNAMIC, STATIC, CastMode, DataType, SaturationMode
from torch_npu._kernels import Flat, Rows, kernel

Tensor = Any

# The types of the elements of x, w and the result, and whether w is stored transposed.
Form = tuple[DataType, DataType, DataType, bool]

RUN = 32  # So many elements along K share an MX scale.
FLOATS = pypto.DT_FP32, pypto.DT_FP16, pypto.DT_BF16
_DEPTH = 2048  # A run of K up to this length is one tile, whose sums never wait in memory.
_SCALE_BITS, _OFFSET_SHIFT, _IS_PACKED = 0xFFFFE000, 37, 1 << 46

Fixed = pypto.Tensor()
Matrix = pypto.Tensor([DYNAMIC, STATIC])
Stack = pypto.Tensor([DYNAMIC, ...])  # It has something for each row, or for each group.


@kernel
def pack(scale: Flat, offset: Flat | None, rounds: bool) -> Tensor:
    """The word in which the matrix unit takes a scale and an offset."""
    bits = scale.float().view(pypto.DT_INT32).long()
    if rounds:
        bits = bits + 0xFFF + (bits >> 13 & 1)
    word = bits & _SCALE_BITS | _IS_PACKED
    if offset is None:
        return word
    return word | (offset.float().round().clamp(-256, 255).long() & 0x1FF) << _OFFSET_SHIFT


@kernel
def unpack(x: Matrix, dtype: DataType) -> Tensor:
    """4-bit elements, in a type of 8 bits that holds them all."""
    return x.view(dtype).cast(pypto.DT_INT8 if dtype == pypto.DT_INT4 else pypto.DT_FP8E4M3)


@kernel
def linear(
    x: Matrix,
    w: Fixed,
    x_scale: Stack | None,
    scale: Fixed | None,
    offset: Fixed | None,
    bias: Fixed | None,
    out: Matrix,
    form: Form,
) -> None:
    out[:] = _layer(x, w, x_scale, scale, offset, bias, form)


@kernel
def grouped(
    x: Matrix,
    w: Stack,
    x_scale: Stack | None,
    scale: Stack | None,
    offset: Stack | None,
    bias: Stack | None,
    groups: Flat | None,
    out: Matrix,
    are_sizes: bool,
    form: Form,
) -> None:
    """A layer for each run of rows, and zeros after them. Without `groups` the runs are equal."""
    count, rows = w.shape[0], x.shape[0]
    if groups is None:
        bounds = pypto.arange(count + 1) * (rows // count)
    else:
        bounds = _bounds(groups, are_sizes, rows)
    for g in pypto.loop(count, parallel=True):
        start, stop = bounds[g], bounds[g + 1]
        own = [None if t is None else t[g] for t in (scale, offset, bias)]
        part = None if x_scale is None else x_scale[start:stop]
        out[start:] = _layer(x[start:stop], w[g], part, *own, form)
    out[bounds[count] :] = pypto.zeros([rows - bounds[count], out.shape[1]], dtype=out.dtype)


@kernel
def grouped_along_k(
    x: Matrix,
    w: Matrix,
    bias: Stack | None,
    groups: Flat,
    out: Stack,
    are_sizes: bool,
) -> None:
    """`x` is stored transposed, so both operands have a row for each step along K."""
    bounds = _bounds(groups, are_sizes, w.shape[0])

    def multiply(g: pypto.SymInt, a: Tensor, b: Tensor) -> None:
        total = pypto.matmul(a, b, pypto.DT_FP32, a_trans=True)
        out[g] = (total if bias is None else total + bias[g].float()).to(out.dtype)

    def run(t: Tensor, start: pypto.SymInt, stop: pypto.SymInt) -> Tensor:
        return pypto.view(
            t, [_DEPTH, t.shape[1]], [start, 0], valid_shape=[stop - start, t.shape[1]]
        )

    for g in pypto.loop(out.shape[0]):
        start, stop = bounds[g], bounds[g + 1]
        if stop - start <= _DEPTH:
            multiply(g, run(x, start, stop), run(w, start, stop))
        else:
            multiply(g, x[start:stop], w[start:stop])


@kernel
def by_heads(x: Rows, w: Stack, x_trans: bool, w_trans: bool) -> Tensor:
    """`[M, B, N]`, from `[B, M, K]` and `[B, K, N]`. The flags swap M with B, and K with N."""
    x = x.transpose(0, 1) if x_trans else x
    return pypto.matmul(x, w, x.dtype, b_trans=w_trans).transpose(0, 1)


def _bounds(groups: Tensor, are_sizes: bool, length: pypto.SymInt) -> Tensor:
    """Where each group starts, and the last one ends. Wrong ones are at least in range."""
    bounds = pypto.tensor([groups.shape[0] + 1], pypto.DT_INT64)
    for g in pypto.loop(groups.shape[0]):
        start = bounds[g]
        stop = start + groups[g] if are_sizes else groups[g]
        assert start <= stop <= length, f"group {g} runs from {start} to {stop}, of {length}"
        bounds[g + 1 :] = pypto.full([1], stop.max(start).min(length), pypto.DT_INT64)
    return bounds


def _layer(
    x: Tensor,
    w: Tensor,
    x_scale: Tensor | None,
    scale: Tensor | None,
    offset: Tensor | None,
    bias: Tensor | None,
    form: Form,
) -> Tensor:
    x_type, w_type, dtype, w_trans = form
    x, w = _elements(x, x_type), _elements(w, w_type)
    if x_scale is not None and x_scale.dim == 3:
        x, w = _with_mx_scales(x, x_scale.flatten(1), w, scale, w_trans)
        x_scale = scale = None
    elif x_type in FLOATS and w_type == pypto.DT_INT8:
        shape = [-1, 1] if w_trans else [1, -1]
        w = w.float() if offset is None else w.float() + offset.reshape(shape).float()
        w = (w if scale is None else w * scale.reshape(shape).float()).to(x_type)
        scale = offset = None
    is_exact = x.dtype == pypto.DT_INT8
    y = pypto.matmul(x, w, pypto.DT_INT32 if is_exact else pypto.DT_FP32, b_trans=w_trans)
    if bias is not None and not bias.is_floating_point():
        y, bias = y + bias.flatten().to(y.dtype), None
    if dtype == pypto.DT_INT32:
        return y
    y = y.float()
    if scale is not None:
        y = (
            y
            * (
                scale.float() if scale.is_floating_point() else scale.int().view(pypto.DT_FP32)
            ).flatten()
        )
    if x_scale is not None:
        y = y * x_scale.float()[:, None]
    for term in offset, bias:
        y = y if term is None else y + _term(term).flatten()
    if dtype in FLOATS:
        return y.to(dtype)
    codes = y.cast(dtype, CastMode.CAST_RINT, SaturationMode.ON)
    return codes.view(pypto.DT_UINT8) if dtype == pypto.DT_HF8 else codes


def _term(x: Tensor) -> Tensor:
    """A float, or the offset in a word. FP32 bits that were widened with their sign have none."""
    if x.is_floating_point():
        return x.float()
    return ((x.long().maximum(0) >> _OFFSET_SHIFT & 0x1FF ^ 0x100) - 0x100).float()


def _elements(x: Tensor, dtype: DataType) -> Tensor:
    x = x if x.dtype == dtype else x.view(dtype)
    return x.cast(pypto.DT_INT8) if dtype == pypto.DT_INT4 else x


def _with_mx_scales(
    x: Tensor, x_scale: Tensor, w: Tensor, scale: Tensor, w_trans: bool
) -> tuple[Tensor, Tensor]:
    """The scales are powers of two, so BF16 holds the products."""

    def scaled(values: Tensor, powers: Tensor, axis: int) -> Tensor:
        factors = powers.view(pypto.DT_FP8E8M0).float().repeat_interleave(RUN, axis)
        return (values.float() * factors.narrow(axis, 0, values.shape[axis])).bfloat16()

    powers = scale.transpose(0, 1).flatten(1) if w_trans else scale.mT.flatten(0, 1)
    return scaled(x, x_scale, 1), scaled(w, powers, int(w_trans))

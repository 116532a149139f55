"""Matrix products with torch's broadcasting, and the layers that are made of them."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from pypto.error import FeError
from pypto.ir.types import Type
from pypto.language import ops
from pypto.language.dtypes import DT_BOOL, DT_FP32, DT_INT8, DT_INT32, DataType, storage
from pypto.language.ops import epilogue
from pypto.language.ops import operands as check
from pypto.language.ops.conversion import limits
from pypto.language.ops.elementwise import computed
from pypto.language.ops.matrix import oriented
from pypto.language.ops.operands import FLOATS, NUMBERS, Scalar
from pypto.language.ops.value import primitive, splat
from pypto.language.pytorch import parts, pointwise, shapes
from pypto.language.pytorch.registry import operation

if TYPE_CHECKING:
    from pypto.language.tensor import Tensor

_MAX_RANK = 4  # that `matmul` takes


def implied_dtype(op: str, factor: Tensor) -> DataType:
    """That of a product for which the program names none."""
    dtype = check.tensor(op, factor).dtype
    if dtype not in {*FLOATS, DT_INT8}:
        advice = "give pypto.matmul an out_dtype" if dtype in check.FACTORS else "cast the operands"
        raise FeError(TypeError(f"{op} has no result dtype for {dtype.name}; {advice}"))
    return DT_INT32 if dtype is DT_INT8 else dtype


def is_native(a: Tensor, b: Tensor) -> bool:
    """Whether PyPTO's own `matmul` takes these ranks."""
    return a.dim == b.dim and 2 <= a.dim <= _MAX_RANK


def product(op: str, a: Tensor, b: Tensor, dtype: DataType) -> Tensor:
    """`torch.matmul`, rounded to `dtype`."""
    if is_native(check.tensor(op, a), check.tensor(op, b)):
        return ops.matmul(a, b, dtype)
    if a.dim == 1:
        rows = product(op, a.unsqueeze(0), b, dtype)
        return _without(rows, max(rows.dim - 2, 0))
    if b.dim == 1:
        return _without(product(op, a, b.unsqueeze(1), dtype), a.dim - 1)
    x, y = check.read(op, a), check.read(op, b)
    if y.rank == 2 and all(v.value == n for n, v in zip(x.shape[:-1], x.valid)):
        # One tall product reads `b` once, and not once for each matrix of the batch.
        rows = ops.matmul(shapes.flatten(a, 0, -2), b, dtype)
        return shapes.unflatten(rows, 0, x.shape[:-1]).clone()
    rank = max(x.rank, y.rank)
    factors = check.result(x.ranked(rank), a.dtype), check.result(y.ranked(rank), b.dtype)
    if rank <= _MAX_RANK:
        return ops.matmul(*factors, dtype)
    operands = check.same_dtype(op, a, b)
    x, y = oriented(op, *factors, a_trans=False, b_trans=False)
    return epilogue.finish(op, x @ y, operands, dtype, {}, rank)


def _without(x: Tensor, axis: int) -> Tensor:
    return shapes.squeeze(x, axis).clone()


def _summed_in(dtype: DataType) -> DataType:
    return DT_FP32 if storage(dtype).is_half else dtype


def _widened(op: str, x: Tensor, dtype: DataType) -> Tensor:
    """A term of a sum in `dtype`."""
    return check.result(computed(op, x, [t for t in NUMBERS if _summed_in(t) is dtype]), dtype)


@operation
def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`input @ weight.T + bias`, rounded once. `input` may have any leading axes."""
    dtype = implied_dtype("linear", input)
    if check.tensor("linear", weight).dim > 2:
        raise RuntimeError(f"linear needs a weight of [out, in], but got {weight.shape}")
    turned = ops.transpose(weight, 0, -1)
    if bias is None:
        return product("linear", input, turned, dtype)
    total = product("linear", input, turned, _summed_in(dtype))
    return ops.cast(total + _widened("linear", bias, total.dtype), dtype)


def _of_rank(op: str, rank: int, a: Tensor, b: Tensor) -> Tensor:
    if {check.tensor(op, a).dim, check.tensor(op, b).dim} != {rank}:
        raise RuntimeError(f"{op} needs operands of rank {rank}, not {a.shape} and {b.shape}")
    return product(op, a, b, implied_dtype(op, a))


@operation
def dot(input: Tensor, tensor: Tensor) -> Tensor:
    """`@` of two vectors."""
    return _of_rank("dot", 1, input, tensor)


@operation
def mm(input: Tensor, mat2: Tensor) -> Tensor:
    """`@` of two matrices."""
    return _of_rank("mm", 2, input, mat2)


@operation
def bmm(input: Tensor, mat2: Tensor) -> Tensor:
    """`@` of two batches of matrices."""
    return _of_rank("bmm", 3, input, mat2)


@operation
def outer(input: Tensor, vec2: Tensor) -> Tensor:
    """The product of each element of one vector with each of another."""
    if {check.tensor("outer", input).dim, check.tensor("outer", vec2).dim} != {1}:
        raise RuntimeError(f"outer needs two vectors, not {input.shape} and {vec2.shape}")
    return input.unsqueeze(1) * vec2


@operation
def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: Scalar | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`softmax(query @ key.mT * scale + attn_mask) @ value`, without dropout.

    A BOOL mask holds where a key takes part. A query that sees no key gives zeros.
    """
    op = "scaled_dot_product_attention"
    tensors = [check.tensor(op, x, FLOATS) for x in (query, key, value)]
    dtype, wide = check.same_dtype(op, *tensors), _summed_in(query.dtype)
    if dropout_p:
        raise check.value_error(f"{op} has no dropout, but got dropout_p={dropout_p}")
    if enable_gqa:
        heads = parts.static_length(op, query, -3)
        key, value = (
            shapes.repeat_interleave(x, heads // parts.static_length(op, x, -3), -3)
            for x in (key, value)
        )
    scores = product(op, query, ops.transpose(key, -2, -1), wide)
    if scale is None:
        depth = splat(check.read(op, query).valid[-1], storage(wide), 1)
        scores *= check.result(1 / depth.map("sqrt"), wide)
    else:
        scores *= scale
    if is_causal:
        x = check.read(op, scores)
        is_later = x.iota(x.rank - 1).to(Type.I64) > x.iota(x.rank - 2).to(Type.I64)
        scores = check.result(primitive("select", is_later, -math.inf, x, valid=x.valid), wide)
    if attn_mask is not None and check.tensor(op, attn_mask).dtype is DT_BOOL:
        scores = pointwise.masked_fill(scores, ops.logical_not(attn_mask), -math.inf)
    elif attn_mask is not None:
        scores += _widened(op, attn_mask, wide)
    # With a finite peak, a row of -inf has no weights. Any other row has one that is 1.
    weights = ops.exp(scores - ops.maximum(ops.amax(scores, -1, True), limits(wide)[0]))
    mixed = product(op, ops.cast(weights, dtype), value, wide)
    return ops.cast(mixed / ops.maximum(ops.sum(weights, -1, True), 1), dtype)

"""Operations that are tied to one use: paged gathers and the steps of attention."""

from __future__ import annotations

from collections.abc import Sequence

from pypto.compat.extras import assume_divisible, load
from pypto.compat.options import (
    auto_mix_partition,
    get_operation_options,
    set_operation_config,
    set_operation_options,
)
from pypto.compat.options import get_newer_runtime_options as get_runtime_options
from pypto.compat.options import set_newer_runtime_options as set_runtime_options
from pypto.distributed.operations import shmem_load, shmem_store
from pypto.error import unknown_names
from pypto.ir import scalar
from pypto.ir.expr import MAX_EXTENT
from pypto.ir.types import Type
from pypto.language import bounds, ops
from pypto.language.choices import per_option
from pypto.language.dtypes import DataType
from pypto.language.observing import observed
from pypto.language.ops import epilogue
from pypto.language.ops import operands as check
from pypto.language.ops.conversion import factor
from pypto.language.ops.gathering import looked_up
from pypto.language.ops.operands import FACTORS
from pypto.language.ops.value import Value, iota, splat
from pypto.language.tensor import Tensor

__all__ = [
    "assume_divisible",
    "auto_mix_partition",
    "gather_in_l1",
    "gather_in_ub",
    "get_operation_options",
    "get_runtime_options",
    "load",
    "nop",
    "online_softmax",
    "online_softmax_update",
    "set_operation_config",
    "set_operation_options",
    "set_runtime_options",
    "shmem_load",
    "shmem_store",
    "transposed_batchmatmul",
]
__getattr__ = unknown_names(__name__)

_INDICES = (DataType.DT_INT32, DataType.DT_INT64)
_FP32 = (DataType.DT_FP32,)


@per_option("src")
def _paged_rows(
    op: str, src: Tensor, indices: Tensor, block_table: Tensor, block_size: int, size: int | None
) -> Tensor:
    view = check.read(op, src, dynamic=True)
    tokens, table = (
        check.read(op, indices, _INDICES),
        check.read(op, block_table, _INDICES, dynamic=True),
    )
    if view.rank != 2 or tokens.shape[:-1] != (1,) or table.rank != 2:
        shapes = f"{src.shape}, {indices.shape} and {block_table.shape}"
        raise RuntimeError(f"{op} needs shapes [rows, d], [1, n] and [1, pages], not {shapes}")
    page = check.integer(op, block_size)
    width = check.integer(op, src.shape[1] if size is None else size)
    if page < 1 or not 0 <= width <= view.shape[1]:
        raise RuntimeError(f"{op} cannot read {width} columns of {src.shape} in blocks of {page}")
    # A view gives only an origin: the rows come from the whole tensor beneath it.
    base, origin = src._base()
    top, left = (splat(offset, Type.I64, 2) for offset in origin)
    token = tokens.swap(0, 1).to(Type.I64)
    entry, column = token // page, iota(2, 1, width)
    table = looked_up(op, block_table, table, 1, entry)
    block = table.gather([splat(0, Type.I32, 2), entry], token.valid).to(Type.I64)
    block = block.min(2 * MAX_EXTENT // page + 1)  # Its rows must not wrap round into the tensor.
    listed = (entry >= 0) & (entry < splat(table.valid[1], Type.I64, 2)) & (block >= 0)
    row = listed.select(block * page + token % page + top, -1)
    rows = bounds.stored_shape(src)[0]
    bounds.check_indices(op, src, 0, row.tile, rows)
    if origin[1].value != 0:
        column = column.to(Type.I64) + left
    valid = [token.valid[0], scalar.minimum(view.valid[1], width)]
    return check.result(Value(base).gather([row, column], valid), src.dtype)


@observed
def gather_in_ub(
    param: Tensor, indices: Tensor, block_table: Tensor, block_size: int, axis: int
) -> Tensor:
    """The rows of a paged table for the tokens in `indices`, which is `[1, n]`. `axis` is -2.

    Token `i` lies in row `block_table[0, i // block_size] * block_size + i % block_size`.
    """
    if check.axis("gather_in_ub", axis, 2) != 0:
        raise RuntimeError(f"gather_in_ub gathers rows, so axis must be -2, but got {axis}")
    return _paged_rows("gather_in_ub", param, indices, block_table, block_size, None)


@observed
def gather_in_l1(
    src: Tensor,
    indices: Tensor,
    block_table: Tensor,
    block_size: int,
    size: int,
    is_b_matrix: bool,
    is_trans: bool,
) -> Tensor:
    """`gather_in_ub` for the first `size` columns. The two flags are hints without effect."""
    return _paged_rows("gather_in_l1", src, indices, block_table, block_size, size)


@observed
def transposed_batchmatmul(tensor_a: Tensor, tensor_b: Tensor, out_dtype: DataType) -> Tensor:
    """`einsum("mbk,bkn->mbn")`, accumulated as in `matmul`. The result is fully valid."""
    op = "transposed_batchmatmul"
    a, b = check.read(op, tensor_a, FACTORS), check.read(op, tensor_b, FACTORS)
    dtype = check.same_dtype(op, tensor_a, tensor_b)
    if not a.rank == b.rank == 3 or a.shape[1:] != b.shape[:2]:
        shapes = f"{tensor_a.shape} and {tensor_b.shape}"
        raise RuntimeError(f"{op} needs shapes [m, b, k] and [b, k, n], but got {shapes}")
    product = (factor(a.swap(0, 1), dtype) @ factor(b, dtype)).swap(0, 1)
    return epilogue.finish(op, product.window(product.shape), dtype, out_dtype, {}, 2)


@observed
def online_softmax(scores: Tensor, scale: float) -> list[Tensor]:
    """One block of a softmax along axis 0 of the FP32 `scores * scale`.

    Returns the unnormalised weights as BF16, their maximum, and their sum before rounding.
    """
    scaled = ops.mul(check.tensor("online_softmax", scores, _FP32), scale)
    peak = ops.amax(scaled, 0, keepdim=True)
    weights = ops.expand_exp_dif(scaled, peak)
    return [ops.cast(weights, DataType.DT_BF16), peak, ops.sum(weights, 0, keepdim=True)]


@observed
def online_softmax_update(
    previous_max: Tensor,
    previous_sum: Tensor,
    previous_output: Tensor,
    current_max: Tensor,
    current_sum: Tensor,
    current_output: Tensor,
) -> list[Tensor]:
    """Merges the maximum, the sum and the output of two blocks of a softmax."""
    peak = ops.maximum(check.tensor("online_softmax_update", previous_max, _FP32), current_max)
    old, new = ops.expand_exp_dif(previous_max, peak), ops.expand_exp_dif(current_max, peak)
    total = ops.add(ops.mul(previous_sum, old), ops.mul(current_sum, new))
    return [peak, total, ops.add(ops.mul(previous_output, old), ops.mul(current_output, new))]


@observed
def nop(in_tensors: Sequence[Tensor]) -> Tensor:
    """An INT32 `[1, 1]` token. It comes after `in_tensors` as all else does: in program order."""
    for x in check.sequence("nop", in_tensors):
        check.tensor("nop", x)
    return ops.zeros(1, 1, dtype=DataType.DT_INT32)

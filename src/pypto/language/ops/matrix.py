"""Matrix products."""

from __future__ import annotations

from typing import TYPE_CHECKING

from pypto.ir.expr import ONE
from pypto.ir.types import Type
from pypto.language.dtypes import DataType
from pypto.language.enums import TileOpFormat, TransMode
from pypto.language.ops import epilogue
from pypto.language.ops import operands as check
from pypto.language.ops.conversion import decoded, factor
from pypto.language.ops.epilogue import SHORT_MANTISSA, Extras
from pypto.language.ops.operands import FACTORS, FP4, FP8
from pypto.language.ops.registry import operation
from pypto.language.ops.value import Value

if TYPE_CHECKING:
    from pypto.language.tensor import Tensor

_SCALES = (DataType.DT_FP8E8M0,)
_NEVER_NZ = (DataType.DT_FP32, DataType.DT_FP8E5M2)


@operation
def matmul(
    input: Tensor,
    mat2: Tensor,
    out_dtype: DataType,
    *,
    a_trans: bool = False,
    b_trans: bool = False,
    c_matrix_nz: bool = False,
    extend_params: Extras | None = None,
) -> Tensor:
    """The matrix product over the valid part of K, accumulated in FP32, INT32 or DOUBLE.

    `extend_params` may hold a `bias_tensor`, a `relu_type`, and a `scale` or `scale_tensor`, which
    apply in that order before the one rounding, and a `trans_mode` that shortens FP32 operands.
    """
    flags = {"a_trans": a_trans, "b_trans": b_trans, "c_matrix_nz": c_matrix_nz}
    extras = _check_call("matmul", input, mat2, out_dtype, flags, extend_params)
    a, b = oriented("matmul", input, mat2, a_trans, b_trans)
    a, b = factor(a, input.dtype), factor(b, mat2.dtype)
    if mode := epilogue.choice("matmul", extras, "trans_mode", len(TransMode)):
        a, b = (_shortened(x, TransMode(mode)) for x in (a, b))
    return epilogue.finish("matmul", a @ b, input.dtype, out_dtype, extras, a.rank)


@operation
def scaled_mm(
    mat_a: Tensor,
    mat_b: Tensor,
    out_dtype: DataType,
    scale_a: Tensor,
    scale_b: Tensor,
    *,
    a_trans: bool = False,
    b_trans: bool = False,
    scale_a_trans: bool = False,
    scale_b_trans: bool = False,
    c_matrix_nz: bool = False,
    extend_params: Extras | None = None,
) -> Tensor:
    """`matmul` of FP8 or FP4 operands, in which each run of 32 along K has an FP8E8M0 factor.

    With `G = ceil(K / 64)`, `scale_a` is `[M, G, 2]` and `scale_b` is `[G, N, 2]`.
    """
    op = "scaled_mm"
    flags = {"a_trans": a_trans, "b_trans": b_trans, "c_matrix_nz": c_matrix_nz}
    flags |= {"scale_a_trans": scale_a_trans, "scale_b_trans": scale_b_trans}
    extras = _check_call(op, mat_a, mat_b, out_dtype, flags, extend_params)
    if mat_a.dtype in FP4 - {DataType.DT_FP4_E2M1}:
        raise check.runtime_error(f"{op} takes FP4 only as DT_FP4_E2M1, not {mat_a.dtype.name}")
    check.supported(op, mat_a.dtype, FP8 | {DataType.DT_FP4_E2M1})
    a, b = oriented(op, mat_a, mat_b, a_trans, b_trans)
    rows, columns = a.rank - 2, a.rank - 1
    a = _scaled(decoded(a, mat_a.dtype), columns, rows, scale_a, groups_first=scale_a_trans)
    b = _scaled(decoded(b, mat_b.dtype), rows, columns, scale_b, groups_first=not scale_b_trans)
    return epilogue.finish(op, a @ b, mat_a.dtype, out_dtype, extras, 2)


def _check_call(
    op: str, a: Tensor, b: Tensor, dtype: object, flags: dict[str, bool], extend_params: object
) -> Extras:
    tensors = check.tensor(op, a), check.tensor(op, b)
    if not isinstance(dtype, DataType):
        raise check.type_error(f"{op}: out_dtype must be a DataType, but got {dtype!r}")
    for name, flag in flags.items():
        check.flag(op, name, flag)
    extras = epilogue.given(op, extend_params)
    if flags["c_matrix_nz"]:
        raise check.value_error(f"{op} cannot give its result in NZ format")
    for x in tensors:
        if x.dtype in _NEVER_NZ and x.format == TileOpFormat.TILEOP_NZ:
            raise check.value_error(f"{op} cannot take a {x.dtype.name} operand in NZ format")
    if a.dtype != b.dtype and not {a.dtype, b.dtype} <= FP8:
        raise check.value_error(f"{op} cannot multiply {a.dtype.name} by {b.dtype.name}")
    if a.dim != b.dim or not 2 <= a.dim <= 4:
        text = f"{op} needs one rank from 2 to 4, not {a.shape} and {b.shape}"
        raise check.runtime_error(text + "\nhelp: `a @ b` takes any ranks" * (op == "matmul"))
    if epilogue.choice(op, extras, "trans_mode", len(TransMode)) and a.dtype != DataType.DT_FP32:
        raise check.runtime_error(f"{op}: trans_mode is for DT_FP32, but got {a.dtype.name}")
    return extras


def oriented(op: str, x: Tensor, y: Tensor, a_trans: bool, b_trans: bool) -> tuple[Value, Value]:
    """The stored operands as `[..., M, K]` and `[..., K, N]`."""
    a, b = check.read(op, x, FACTORS), check.read(op, y, FACTORS)
    check.whole_bytes(op, a.shape, x.dtype)
    check.whole_bytes(op, b.shape, y.dtype)
    a, b = a.swap(-2, -1) if a_trans else a, b.swap(-2, -1) if b_trans else b
    a, b = check.matched(op, (a, a.rank - 1), (b, b.rank - 2))
    a, b = check.broadcastable(op, [a, b], skipped=2)
    batches = all(m == n or 1 in (m, n) for m, n in zip(a.shape[:-2], b.shape[:-2]))
    if a.shape[-1] != b.shape[-2] or not batches:
        problem = "K" if batches else "a batch axis"
        raise RuntimeError(f"{op}: {list(a.sizes)} and {list(b.sizes)} disagree on {problem}")
    return a, b


def _shortened(x: Value, mode: TransMode) -> Value:
    """Rounds to 10 bits of mantissa."""
    bits = x.bitcast(Type.U32)
    carried = bits + 0x1000 if mode == TransMode.CAST_ROUND else bits + 0xFFF + (bits >> 13 & 1)
    return x.eq(x).select((carried & SHORT_MANTISSA).bitcast(Type.F32), x)


def _scaled(x: Value, inner: int, outer: int, scale: Tensor, groups_first: bool) -> Value:
    """Applies the factors for the runs along the axis `inner`."""
    order = slice(None, None, -1 if groups_first else 1)
    check.static("scaled_mm", x, inner)
    codes = check.read("scaled_mm's scale", scale)
    x, codes = check.matched("scaled_mm", (x, outer), (codes, min(groups_first, codes.rank - 1)))
    shape = [*[x.shape[outer], -(-x.shape[inner] // 64)][order], 2]
    if list(codes.shape) != shape:
        raise check.runtime_error(f"scaled_mm needs a scale of shape {shape}, not {scale.shape}")
    factors = decoded(codes, check.supported("scaled_mm's scale", scale.dtype, _SCALES))
    k = x.iota(inner)
    valid = [*[ONE] * (x.rank - 2), *x.valid[-2:]]
    return x * factors.gather([*[x.iota(outer), k >> 6][order], k >> 5 & 1], valid)

"""Operations that change the dtype: by value, or by relabelling bytes."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from pypto.ir.types import Type
from pypto.language.dtypes import DataType, storage
from pypto.language.enums import CastMode, SaturationMode
from pypto.language.ops import operands as check
from pypto.language.ops.conversion import decoded, encoded, factor, limits
from pypto.language.ops.minifloats import FORMATS
from pypto.language.ops.operands import ANY, FP4, NUMBERS
from pypto.language.ops.registry import operation
from pypto.language.ops.rounding import whole

if TYPE_CHECKING:
    from pypto.language.tensor import Tensor

_TO_WHOLE = (CastMode.CAST_ROUND, CastMode.CAST_FLOOR, CastMode.CAST_CEIL, CastMode.CAST_TRUNC)
_BYTES = ANY - FP4 - {DataType.DT_INT4, DataType.DT_BOOL}


@operation
def cast(
    input: Tensor,
    dtype: DataType,
    mode: CastMode = CastMode.CAST_NONE,
    satmode: SaturationMode = SaturationMode.OFF,
) -> Tensor:
    """Converts each element to `dtype`, rounding once in the direction that `mode` names.

    By default floats truncate to integers, and round to the nearest float, ties to even. With
    `SaturationMode.ON`, what is out of range clamps; otherwise integers wrap and floats overflow.
    """
    x, source = check.read("cast", input), input.dtype
    check.supported("cast", dtype)
    if not (isinstance(mode, CastMode) and isinstance(satmode, SaturationMode)):
        raise check.type_error(f"cast needs a CastMode and a SaturationMode, not {mode}, {satmode}")
    if source == dtype:
        rounds = dtype == DataType.DT_FP32 and mode in _TO_WHOLE
        return check.result(whole(x, mode) if rounds else x, dtype, input.format)
    check.whole_bytes("cast", x.shape, dtype)
    if dtype == DataType.DT_BF16 and source in FORMATS:
        return check.result(factor(x, source), dtype)
    if mode == CastMode.CAST_ODD and source != DataType.DT_FP32:
        mode = CastMode.CAST_NONE
    # Widening a float keeps its infinities.
    widens = dtype in NUMBERS and storage(dtype).is_float and limits(source)[1] <= limits(dtype)[1]
    saturate = satmode == SaturationMode.ON and not widens
    return check.result(encoded(decoded(x, source), dtype, mode, saturate), dtype)


@operation
def pack(input: Tensor) -> Tensor:
    """The little-endian bytes of all elements, as a fully valid 1-D UINT8 tensor."""
    x = check.read("pack", input, _BYTES)
    return check.result(x.reshape([math.prod(x.shape)]).bitcast(Type.U8), DataType.DT_UINT8)


@operation
def unpack(input: Tensor, dtype: DataType) -> Tensor:
    """The elements of `dtype` whose little-endian bytes a 1-D UINT8 tensor holds."""
    x = check.read("unpack", input, [DataType.DT_UINT8])
    type = storage(check.supported("unpack", dtype, _BYTES))
    if x.rank != 1 or x.shape[0] % type.size:
        raise RuntimeError(f"unpack: {input.shape} is not a row of whole {dtype.name} elements")
    return check.result(x.bitcast(type), dtype)

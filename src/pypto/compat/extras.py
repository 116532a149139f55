"""Names of other releases that the language has no use for."""

from __future__ import annotations

from typing import NoReturn

from pypto.error import FeError, FeValueError
from pypto.ir import scalar
from pypto.ir.types import Type
from pypto.language import bounds, trace
from pypto.language.calls import public
from pypto.language.dtypes import DataType
from pypto.language.observing import observed
from pypto.language.ops import operands as check
from pypto.language.ops.value import Value, splat
from pypto.language.symbolic import SymbolicScalar, SymInt, to_scalar
from pypto.language.tensor import Tensor


class TensorAnnotation(Tensor):
    """Takes the arguments of `Tensor`, and annotates a parameter as that does."""

    @public
    def to_tensor(self, name: str = "") -> Tensor:
        """The tensor that this describes."""
        shape, dtype, format = self._declared
        described = self.data_ptr, self.device, self.ori_shape
        return Tensor(shape, dtype, name or self.name, format, *described)


@observed
def load(a: Tensor, offsets: Tensor) -> Tensor:
    """`a.flatten()[offsets]`, with the shape and the valid shape of the INT32 or INT64 offsets."""
    places = check.read("load", offsets, (DataType.DT_INT32, DataType.DT_INT64))
    source = check.read("load", a, dynamic=True)
    sizes = [trace.current().visible(size) for size in a._handle.kind.shape]
    bounds.check_indices("load", a, 0, places.tile, scalar.product(sizes))
    rest, indices = places.to(Type.I64), list[Value]()
    for size in sizes[:0:-1]:
        length = splat(size, Type.I64, places.rank)
        rest, indices = rest // length, [rest % length, *indices]
    return check.result(source.gather([rest, *indices], places.valid), a.dtype)


@public
def assume_divisible(expr: SymInt, divisor: int) -> SymbolicScalar:
    """Gives `expr` as a scalar. Ascend optimises on the promise; no result here relies on it."""
    value, unit = to_scalar(expr), check.integer("assume_divisible", divisor)
    if unit <= 0:
        raise FeValueError(ValueError(f"assume_divisible needs a positive divisor, got {unit}"))
    if value.is_concrete() and value.concrete() % unit:
        raise FeValueError(ValueError(f"assume_divisible: {value} is not divisible by {unit}"))
    return value


@public
def quant_hif4(
    input: Tensor, quant_dtype: DataType = DataType.DT_HF4, scale_alg: int = 0, axis: int = -1
) -> NoReturn:
    """Raises, since this operation of a later chip has no published meaning."""
    text = "quant_hif4 of PyPTO 0.3.0 is not supported: the HiF4 format is not specified"
    raise FeError(NotImplementedError(f"{text}\nhelp: quant_mx gives FP4 with block scales"))

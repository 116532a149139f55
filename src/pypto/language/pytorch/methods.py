"""The methods, properties and operators that `Tensor` has from torch."""

from __future__ import annotations

import builtins
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, Optional

from pypto.language import dtypes, ops, pytorch
from pypto.language.ops import integers
from pypto.language.ops import operands as check
from pypto.language.ops.operands import Operand, Scalar
from pypto.language.pytorch import shapes
from pypto.language.pytorch.arguments import AnyType, as_view, data_type, listed, refuse_write
from pypto.language.pytorch.registry import method, spelling, spelt

if TYPE_CHECKING:
    from pypto.language.tensor import Tensor

Function = Callable[..., Any]

_IN_PLACE = """abs add addcdiv addcmul ceil clamp clamp_max clamp_min clip div exp floor lerp log
    masked_fill mul nan_to_num neg pow reciprocal relu round rsqrt sigmoid sqrt square sub tanh"""


class Ranked(NamedTuple):
    """Elements, and their INT64 positions along an axis."""

    values: Tensor
    indices: Tensor


def _converter(name: str, dtype: dtypes.DataType) -> Callable[[Any], Tensor]:
    def convert(self: Any) -> Tensor:
        converted: Tensor = self.to(dtype)
        return converted

    convert.__name__, convert.__doc__ = name, f"`to({dtype.name})`."
    return method(convert)


def _operator(symbol: str, function: Function, reflected: bool = False) -> Function:
    @spelt(f"the operator {symbol}")
    def apply(*operands: Any) -> Any:
        return function(*(operands[::-1] if reflected else operands))

    return apply


def _of_number(op: str, function: Function) -> Function:
    """An operator with a number on its left."""

    def apply(number: Scalar, x: Tensor) -> Any:
        if x.dtype not in check.FRACTIONAL and isinstance(check.number(op, number), float):
            x = x.float()
        integers.require_fit(op, number, x)
        # As in all arithmetic, the number is not rounded to a 16-bit float.
        wide = dtypes.DT_FP32 if dtypes.storage(x.dtype).is_half else x.dtype
        numbers = check.read(op, pytorch.full_like(x, number, dtype=wide))
        return function(check.result(numbers, x.dtype), x)

    return _operator(f"{op} after a number", apply, reflected=True)


def _extreme(x: Tensor, which: str, dim: Any, keepdim: bool) -> Tensor | Ranked:
    if check.is_tensor(dim):
        return ops.maximum(x, dim) if which == "max" else ops.minimum(x, dim)
    reduce, locate = (ops.amax, ops.argmax) if which == "max" else (ops.amin, ops.argmin)
    values = reduce(x, dim, keepdim)
    if dim is None:
        return values
    return Ranked(values, ops.cast(locate(x, dim, keepdim), dtypes.DT_INT64))


class TorchMethods:
    """Those that are no function of `pypto`. `add_operations` gives the others."""

    __slots__ = ()

    _view_by = ""  # the operation that made this tensor, if in torch it would give a view

    @property
    @spelt("Tensor.T")
    def T(self: Any) -> Tensor:
        """The tensor with its axes in reverse order."""
        return as_view(".T", ops.permute(self, range(self.dim)[::-1]))

    @property
    @spelt("Tensor.mT")
    def mT(self: Any) -> Tensor:
        """The tensor with its last two axes swapped."""
        return as_view(".mT", ops.transpose(self, -2, -1))

    @property
    @spelt("Tensor.ndim")
    def ndim(self: Any) -> builtins.int:
        """The number of axes."""
        return len(self.shape)

    @method
    def t(self: Any) -> Tensor:
        """`T` of a vector or a matrix."""
        if self.dim > 2:
            raise RuntimeError(f"t needs at most two axes, but got the shape {self.shape}")
        turned: Tensor = self.T
        return turned

    @method
    def size(self: Any, dim: builtins.int | None = None) -> Any:
        """The shape as a tuple, or its entry for `dim`."""
        return tuple(self.shape) if dim is None else self.shape[check.axis("size", dim, self.dim)]

    @method
    def numel(self: Any) -> Any:
        """The product of the shape."""
        return math.prod(self.shape)

    @method
    def is_floating_point(self: Any) -> builtins.bool:
        """Whether the dtype is a float of any width."""
        return dtypes.is_float(self.dtype)

    @method
    def contiguous(self: Any) -> Any:
        """This tensor, since the compiler chooses layouts."""
        return self

    @method
    def detach(self: Any) -> Any:
        """This tensor, since a kernel records no gradients."""
        return self

    @method
    def new_full(
        self: Any, size: Any, fill_value: Scalar, *, dtype: AnyType | None = None
    ) -> Tensor:
        """`full`, by default in the dtype of this tensor."""
        return ops.full(size, fill_value, data_type("new_full", dtype or self.dtype))

    @method
    def new_zeros(self: Any, *size: Any, dtype: AnyType | None = None) -> Any:
        """`new_full` with 0, and with the sizes one by one or as a list."""
        return self.new_full(listed(size), 0, dtype=dtype)

    @method
    def new_ones(self: Any, *size: Any, dtype: AnyType | None = None) -> Any:
        """The same with 1."""
        return self.new_full(listed(size), 1, dtype=dtype)

    @method
    def scatter_add(self: Any, dim: builtins.int, index: Tensor, src: Tensor) -> Tensor:
        """`scatter` with `reduce="add"`."""
        return ops.scatter(self, dim, index, src, reduce="add")

    @method
    def scatter_add_(self: Any, dim: builtins.int, index: Tensor, src: Tensor) -> Tensor:
        """Moves the result of `scatter_add` into this tensor, and returns it."""
        return _updated("scatter_add_", self, self.scatter_add(dim, index, src))

    @method
    def to(self: Any, dtype: AnyType | Tensor) -> Any:
        """`cast` to a dtype of pypto or torch, or to a tensor's. It is this tensor if it has it."""
        target = data_type("to", dtype.dtype if check.is_tensor(dtype) else dtype)
        return self if target is self.dtype else ops.cast(self, target)

    @method
    def type_as(self: Any, other: Tensor) -> Any:
        """`to(other.dtype)`."""
        return self.to(check.tensor("type_as", other))

    double = _converter("double", dtypes.DT_DOUBLE)
    float = _converter("float", dtypes.DT_FP32)
    half = _converter("half", dtypes.DT_FP16)
    bfloat16 = _converter("bfloat16", dtypes.DT_BF16)
    long = _converter("long", dtypes.DT_INT64)
    int = _converter("int", dtypes.DT_INT32)
    bool = _converter("bool", dtypes.DT_BOOL)

    @method
    def expand(self: Any, *sizes: Any) -> Tensor:
        """`broadcast_to`, with the sizes one by one or as a list."""
        return shapes.expanded("expand", self, listed(sizes))

    @method
    def expand_as(self: Any, other: Tensor) -> Tensor:
        """`broadcast_to` the shape of `other`. A stretched axis is as valid as it is there."""
        model = check.tensor("expand_as", other)
        return shapes.expanded("expand_as", self, model.shape, model.valid_shape)

    @method
    def view_as(self: Any, other: Tensor) -> Tensor:
        """The elements under the shape of `other`."""
        return shapes.reshaped("view_as", self, check.tensor("view_as", other).shape)

    @method
    def reshape_as(self: Any, other: Tensor) -> Tensor:
        """The same as `view_as`."""
        return shapes.reshaped("reshape_as", self, check.tensor("reshape_as", other).shape)

    @method
    def repeat(self: Any, *repeats: Any) -> Tensor:
        """`tile`, with a count for every axis, one by one or as a list."""
        if len(counts := listed(repeats)) < self.dim:
            raise RuntimeError(f"repeat needs a count for each axis of {self.shape}, not {counts}")
        return pytorch.tile(self, counts)

    @method
    def max(self: Any, dim: Any = None, keepdim: builtins.bool = False) -> Any:
        """The largest element; or those along `dim` with their positions; or `maximum`."""
        return _extreme(self, "max", dim, keepdim)

    @method
    def min(self: Any, dim: Any = None, keepdim: builtins.bool = False) -> Any:
        """The smallest element; or those along `dim` with their positions; or `minimum`."""
        return _extreme(self, "min", dim, keepdim)

    @method
    def sort(
        self: Any,
        dim: builtins.int = -1,
        descending: builtins.bool = False,
        stable: builtins.bool = False,
    ) -> Ranked:
        """The elements in order along `dim`, and their positions. It is always stable."""
        order = ops.argsort(self, dim, descending)
        return Ranked(ops.gather(self, dim, order), ops.cast(order, dtypes.DT_INT64))

    @method
    def copy_(self: Any, src: Tensor) -> Tensor:
        """Moves `src`, converted and broadcast, into this tensor, and returns it."""
        return _updated("copy_", self, check.tensor("copy_", src).to(self).expand_as(self).clone())

    @method
    def zero_(self: Any) -> Tensor:
        """Sets every element to 0, and returns this tensor."""
        return _updated("zero_", self, pytorch.zeros_like(self))

    def __or__(self: Any, other: Operand | None) -> Any:
        """`Tensor(...) | None` annotates an optional parameter."""
        if other is None:
            return Optional[self]  # noqa: UP045
        with spelling("the operator |"):
            return ops.bitwise_or(self, other)

    __ror__ = __or__
    __abs__ = _operator("abs()", ops.abs)
    __invert__ = _operator("~", ops.bitwise_not)
    __and__ = __rand__ = _operator("&", ops.bitwise_and)
    __xor__ = __rxor__ = _operator("^", ops.bitwise_xor)
    __lshift__ = _operator("<<", ops.bitwise_left_shift)
    __rshift__ = _operator(">>", ops.bitwise_right_shift)
    __rlshift__ = _of_number("<<", ops.bitwise_left_shift)
    __rrshift__ = _of_number(">>", ops.bitwise_right_shift)
    __rfloordiv__ = _of_number("//", ops.floor_div)
    __rmod__ = _of_number("%", ops.remainder)
    __rpow__ = _of_number("**", ops.pow)


def _updated(op: str, target: Tensor, value: Tensor) -> Tensor:
    if target._view_by:
        refuse_write(target._view_by)
    if value.dtype is not target.dtype or not check.stretches(
        value._handle.kind.capacity, target._handle.kind.capacity
    ):
        kinds = f"a {value._handle.kind} in a {target._handle.kind}"
        raise RuntimeError(f"{op} cannot store its result, {kinds}")
    return check.moved(value, target)


def _in_place(function: Function) -> Function:
    name = f"{function.__name__}_"

    def update(self: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return _updated(name, self, function(self, *args, **kwargs))

    update.__name__ = name
    update.__doc__ = f"Moves the result of `{function.__name__}` into this tensor, and returns it."
    return method(update)


def add_operations(cls: type) -> None:
    """Makes a method of each operation that takes a tensor first, unless `cls` has one."""
    for module in ops, pytorch:
        for name in module.NAMES:
            function = getattr(module, name)
            if takes_tensor_first(function) and not hasattr(cls, name):
                is_torchs = module is pytorch  # and so records its use itself
                setattr(cls, name, function if is_torchs else spelt(f"Tensor.{name}")(function))
            if name in _IN_PLACE.split():
                setattr(cls, f"{name}_", _in_place(function))


def takes_tensor_first(function: Function) -> bool:
    """It reads the annotations, since a signature would take much longer to import."""
    return next(iter(function.__annotations__.values())) in ("Tensor", "Operand")

"""The operations that are also methods and operators of `Tensor`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

from pypto.error import FeError, suggestion
from pypto.language import ops, pytorch
from pypto.language.calls import F, public
from pypto.language.dtypes import DT_BOOL
from pypto.language.ops import operands as check
from pypto.language.ops.operands import Operand, Scalar
from pypto.language.pytorch import products
from pypto.language.pytorch.methods import TorchMethods, add_operations
from pypto.language.pytorch.registry import spelling
from pypto.language.symbolic import SymbolicScalar

if TYPE_CHECKING:
    from pypto.language.symbolic import SymInt
    from pypto.language.tensor import Tensor


def _equality(compare: Callable[[Tensor, Operand], Tensor]) -> Callable[[Any, Any], Any]:
    """Leaves `t == None` and the like to Python."""

    def method(self: Tensor, other: Any) -> Any:
        comparable = check.is_tensor(other) or check.is_scalar(other)
        return compare(self, other) if comparable else NotImplemented

    return method


def _method(function: F) -> F:
    """Makes it public under the name by which programs know it."""
    function.__qualname__ = f"Tensor.{function.__name__}"
    return public(function)


def _unless_default(propagate_nan: bool) -> list[bool]:
    """An argument that the program did not give must not count as a sign of its release."""
    return [] if propagate_nan is True else [propagate_nan]


class TensorMethods(TorchMethods):
    """The base of `Tensor`, and of nothing else. Those named here are PyPTO's own."""

    __slots__ = ()

    acosh = ops.acosh
    add = ops.add
    amax = ops.amax
    amin = ops.amin
    asinh = ops.asinh
    axpy_ = ops.axpy_
    ceil = ops.ceil
    cos = ops.cos
    cosh = ops.cosh
    cumprod = ops.cumprod
    cumsum = ops.cumsum
    div = ops.div
    erfc = ops.erfc
    exp = ops.exp
    exp2 = ops.exp2
    expand_clone = ops.expand_clone
    expm1 = ops.expm1
    fillpad = ops.fillpad
    floor = ops.floor
    fmod = ops.fmod
    gather = ops.gather
    gathermask = ops.gathermask
    gcd = ops.gcd
    greater = ops.greater
    hypot = ops.hypot
    index_add = ops.index_add
    index_add_ = ops.index_add_
    log = ops.log
    log10 = ops.log10
    log1p = ops.log1p
    log2 = ops.log2
    logical_not = ops.logical_not
    lrelu = ops.lrelu
    matmul = ops.matmul
    maximum = ops.maximum
    mrgsort = ops.mrgsort
    mul = ops.mul
    prelu = ops.prelu
    quant_mx = ops.quant_mx
    reciprocal = ops.reciprocal
    relu = ops.relu
    remainder = ops.remainder
    round = ops.round
    rsqrt = ops.rsqrt
    scatter = ops.scatter
    scatter_ = ops.scatter_
    scatter_update = ops.scatter_update
    sigmoid = ops.sigmoid
    sign = ops.sign
    signbit = ops.signbit
    sin = ops.sin
    sinh = ops.sinh
    softmax = ops.softmax
    sort32 = ops.sort32
    sqrt = ops.sqrt
    sub = ops.sub
    sum = ops.sum
    tanh = ops.tanh
    transpose = ops.transpose
    tril = ops.tril
    triu = ops.triu
    trunc = ops.trunc
    concat = staticmethod(ops.concat)

    @_method
    def argmax(self: Any, dim: int, keepdim: bool = False, propagate_nan: bool = True) -> Tensor:
        """The INT32 position of the first largest element along `dim`."""
        return ops.argmax(self, dim, keepdim, *_unless_default(propagate_nan))

    @_method
    def argmin(self: Any, dim: int, keepdim: bool = False, propagate_nan: bool = True) -> Tensor:
        """The INT32 position of the first smallest element along `dim`."""
        return ops.argmin(self, dim, keepdim, *_unless_default(propagate_nan))

    @_method
    def topk(self: Any, k: int, dim: int | None = None, largest: bool = True) -> list[Tensor]:
        """The `k` best valid elements of the last axis, best first, and their INT32 positions."""
        return ops.topk(self, k, dim, largest)

    @_method
    def var(
        self: Any,
        dim: int | Sequence[int] | None = None,
        *,
        correction: float = 1,
        keepdim: bool = False,
    ) -> Tensor:
        """The variance along `dim`, or over all axes."""
        return ops.var(self, dim, correction, keepdim)

    @_method
    def permute(self: Any, perm: Sequence[int]) -> Tensor:
        """Reorders the axes: axis `k` of the result is axis `perm[k]` of this tensor."""
        return ops.permute(self, perm)

    @_method
    def pad(self: Any, pad: Sequence[int], mode: str = "constant", value: Scalar = 0) -> Tensor:
        """Grows the last axes by `pad`, which is `(0, right)` or `(0, right, 0, bottom)`."""
        return ops.pad(self, pad, mode, value)

    @_method
    def where(self: Any, condition: Tensor, y: Operand) -> Tensor:
        """This tensor where `condition` holds, and `y` elsewhere."""
        return ops.where(condition, self, y)

    @_method
    def triu_(self: Any, diagonal: SymInt = 0) -> Tensor:
        """Moves the result of `triu` into this tensor, and returns it."""
        return check.moved(ops.triu(self, diagonal), self)

    @_method
    def tril_(self: Any, diagonal: SymInt = 0) -> Tensor:
        """Moves the result of `tril` into this tensor, and returns it."""
        return check.moved(ops.tril(self, diagonal), self)

    @_method
    def fill_(self: Any, other: Scalar) -> Tensor:
        """Sets every element to `other`, and returns this tensor."""
        sizes = [*map(SymbolicScalar._of, check.read("fill_", self).sizes)]
        return check.moved(ops.full(sizes, other, self.dtype), self)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        """Its type stands in for the methods that `add_operations` makes."""
        if name in (*ops.NAMES, *pytorch.NAMES):
            advice = f"\nhelp: did you mean the function 'pypto.{name}'?"
        else:
            advice = "" if name.startswith("_") else suggestion(name, dir(self))
        raise AttributeError(f"'Tensor' object has no attribute {name!r}{advice}")

    def __bool__(self: Any) -> bool:
        """True, as for an optional argument that is given, unless its data could be meant."""
        if self.dtype is DT_BOOL:
            advice = "select with pypto.where, pypto.maximum or pypto.minimum"
        elif self._handle.kind.shape and self._handle.kind.count.value == 1:
            advice = "test an integer element, as in `if t[0]:`, or write `if t is not None:`"
        else:
            return True
        raise FeError(TypeError(f"a tensor cannot be a condition; {advice}"))

    @classmethod
    def __torch_function__(cls, function: Any, *args: Any, **kwargs: Any) -> NoReturn:
        name = getattr(function, "__name__", function)
        ours = f"pypto.{name}" if name in (*ops.NAMES, *pytorch.NAMES) else "an operation of pypto"
        raise TypeError(f"torch's {name} cannot take a pypto.Tensor; use {ours}")

    __add__ = __radd__ = ops.add
    __mul__ = __rmul__ = ops.mul
    __sub__ = ops.sub
    __truediv__ = ops.div
    __mod__ = ops.remainder
    __pow__ = ops.pow
    __neg__ = ops.neg
    __lt__ = ops.lt
    __le__ = ops.le
    __gt__ = ops.gt
    __ge__ = ops.ge
    __eq__ = _equality(ops.eq)
    __ne__ = _equality(ops.ne)
    __hash__ = object.__hash__
    # Makes a NumPy scalar on the left defer to the reflected operators.
    __array_ufunc__ = None

    def __pos__(self: Any) -> Tensor:
        return check.tensor("+", self)

    def __rsub__(self: Any, other: Scalar) -> Tensor:
        return ops.neg(ops.sub(self, other))

    def __rtruediv__(self: Any, other: Scalar) -> Tensor:
        return ops.mul(ops.reciprocal(self), other)

    def __floordiv__(self: Any, other: Operand) -> Tensor:
        return ops.floor(ops.div(self, other))

    def __matmul__(self: Any, other: Tensor) -> Tensor:
        dtype = products.implied_dtype("@", other)
        if products.is_native(self, other):
            return ops.matmul(self, other, dtype)
        with spelling("@ of other ranks"):
            return products.product("@", self, other, dtype)


add_operations(TensorMethods)

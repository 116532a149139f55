"""Where C++ spells something that Python has no single function for."""

import operator
from collections.abc import Sequence
from typing import Any

import pypto
from pypto.language import dtypes, trace
from pypto.language.dtypes import DataType
from pypto.language.element import Element
from pypto.language.enums import OpType, OutType, ScatterMode
from pypto.language.ops import operands as check
from pypto.language.symbolic import SymbolicScalar, SymInt
from pypto.language.tensor import Tensor

_REDUCTIONS = {ScatterMode.NONE: None, ScatterMode.ADD: "add", ScatterMode.MULTIPLY: "multiply"}


def assign(target: Tensor, source: Tensor) -> None:
    if trace.active() is None or (source.is_empty() and not target._handle.is_parameter):
        target._handle, target.name = source._handle.twin(), source.name
    else:
        target.move(source)
        target.name = target.name or source.name


def size(tensor: Tensor, axis: int) -> Any:
    return tensor.shape[check.axis("a tensor's shape", axis, tensor.dim)]


def shape(tensor: Tensor, axis: int | None = None) -> int | list[int]:
    """With -1 for a dynamic size."""
    sizes = tensor.shape if axis is None else [size(tensor, axis)]
    known = [n if isinstance(n, int) else -1 for n in sizes]
    return known if axis is None else known[0]


def read(tensor: Tensor, offsets: Sequence[SymInt]) -> Any:
    return tensor[_element(tensor, offsets)]


def write(tensor: Tensor, offsets: Sequence[SymInt], value: SymInt) -> None:
    tensor[_element(tensor, offsets)] = value


def _element(tensor: Tensor, offsets: Sequence[SymInt]) -> tuple[SymbolicScalar, ...]:
    if len(offsets) != tensor.dim:
        raise ValueError(f"{list(offsets)} is no element of a tensor of shape {tensor.shape}")
    return tuple(map(SymbolicScalar, offsets))


def arithmetic(name: str, first: SymInt, *others: SymInt) -> Any:
    function = getattr(SymbolicScalar, name, None) or getattr(operator, name)
    return function(SymbolicScalar(first), *others)


def arange(*bounds: Any) -> Tensor:
    """The dtype of the first `Element` is that of the result."""
    dtype = next((x.dtype for x in bounds if isinstance(x, Element)), None)
    numbers = [x.value if isinstance(x, Element) else x for x in bounds]
    if dtype is None:
        return pypto.arange(*numbers)
    kind = int if dtypes.storage(dtype).is_integer else float
    return pypto.cast(pypto.arange(*map(kind, numbers)), dtype)


def compare(a: Tensor, b: Any, op: OpType, out: OutType) -> Tensor:
    """`BIT` packs eight results into a UINT8 along the last axis, the first in the lowest bit."""
    mask: Tensor = getattr(pypto, op.name.lower())(a, b)
    if out is OutType.BOOL:
        return mask
    (*outer, last), (*valid, live) = mask.shape, mask.valid_shape
    if last % 8:
        raise ValueError(f"OutType::BIT needs a last axis that is a multiple of 8, not {last}")
    bits = pypto.reshape(
        pypto.cast(mask, DataType.DT_INT32),
        [*outer, last // 8, 8],
        valid_shape=[*valid, (live + 7) // 8, 8],
    )
    shifted = pypto.bitwise_left_shift(bits, pypto.arange(8))
    return pypto.cast(pypto.sum(shifted, -1), DataType.DT_UINT8)


def scatter(name: str, x: Tensor, axis: int, index: Tensor, src: Any, mode: ScatterMode) -> Any:
    return getattr(pypto, name)(x, axis, index, src, reduce=_REDUCTIONS[mode])


def set_option(group: str, key: str, value: object) -> None:
    groups: dict[str, Any] = {group: {key: value}}
    pypto.set_options(**groups)

"""Torch's conventions for axes, sizes, dtypes and views."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NoReturn, TypeAlias

import torch

from pypto.language import pitfalls, trace
from pypto.language.dtypes import DataType, from_torch_dtype
from pypto.language.ops import operands as check

if TYPE_CHECKING:
    from pypto.language.symbolic import SymInt
    from pypto.language.tensor import Tensor

Dims: TypeAlias = int | Sequence[int] | None
AnyType: TypeAlias = DataType | torch.dtype


def axes(op: str, dim: Dims, rank: int) -> list[int]:
    """The axes that `dim` names, the last one first. None names them all."""
    named = [] if dim is None else check.sequence(op, dim) if check.is_sequence(dim) else [dim]
    found = [check.axis(op, k, rank) for k in named] or range(rank)
    if len(set(found)) < len(found):
        raise RuntimeError(f"{op}: dim {dim} names an axis twice")
    return sorted(found, reverse=True)


def same_size(op: str, given: SymInt, size: SymInt) -> None:
    """Sizes that only a launch knows are compared there."""
    left, right = trace.integer(given), trace.integer(size)
    if (left - right).value:
        raise RuntimeError(f"{op} needs the size {size}, but got {given}")
    trace.current().require_equal(left, right, f"{op} needs them equal")


def listed(items: Sequence[Any]) -> list[Any]:
    """Sizes or axes that come one by one, or as one list."""
    return list(items[0] if len(items) == 1 and check.is_sequence(items[0]) else items)


def data_type(op: str, dtype: Any) -> DataType:
    return check.supported(op, from_torch_dtype(dtype) if isinstance(dtype, torch.dtype) else dtype)


def refuse_write(op: str) -> NoReturn:
    raise pitfalls.lost_write(op)


def as_view(op: str, result: Tensor) -> Tensor:
    """Marks a new tensor that in torch would share the memory of its source."""
    result._handle.writes[0].watch(lambda: refuse_write(op))
    return result

"""Checks and views of arguments that several families share."""

import math

import torch
from torch import Tensor

from torch_npu._operators.definition import Invalid

FLOATS = torch.float32, torch.float16, torch.bfloat16
INTEGERS = torch.int32, torch.int64


def as_rows(x: Tensor) -> Tensor:
    """A matrix with the last axis of `x`."""
    return x if x.dim() == 2 else x.reshape(math.prod(x.shape[:-1]), math.prod(x.shape[-1:]))


def expect_indices(name: str, x: Tensor) -> Tensor:
    if x.dtype not in INTEGERS:
        raise Invalid(f"{name} must be int32 or int64, not {x.dtype}")
    return x


def expect_shape(name: str, x: Tensor | None, *shape: int | None) -> None:
    """None stands for any size."""
    if x is None:
        return
    fits = len(sizes := x.shape) == len(shape)
    for wanted, size in zip(shape, sizes):
        fits = fits and (wanted is None or wanted == size)
    if not fits:
        text = ", ".join("any" if n is None else str(n) for n in shape)
        raise Invalid(f"{name} must have the shape [{text}], not {list(sizes)}")


def axis_of(axis: int, x: Tensor) -> int:
    if not -x.dim() <= axis < x.dim():
        raise Invalid(f"the shape {list(x.shape)} has no axis {axis}")
    return axis % x.dim()

"""Memory formats. Data stays row-major here, so a format is a tag on a tensor's storage."""

from __future__ import annotations

import enum
import functools
from typing import Any

import torch

from openpto._dynamo import hide_from_dynamo
from torch_npu._device import registration

__all__ = ["Format", "get_npu_format", "npu_format_cast", "npu_format_cast_"]


class Format(enum.IntEnum):
    UNDEFINED = -1
    NCHW = 0
    NHWC = 1
    ND = 2
    NC1HWC0 = 3
    FRACTAL_Z = 4
    NDHWC = 27
    FRACTAL_NZ = 29
    NCDHW = 30
    NDC1HWC0 = 32
    FRACTAL_Z_3D = 33
    NC = 35
    NCL = 47

    def __str__(self) -> str:
        return self.name


def get_npu_format(tensor: torch.Tensor) -> Format:
    default = {4: Format.NCHW, 5: Format.NCDHW}.get(tensor.dim(), Format.ND)
    return getattr(tensor.untyped_storage(), "_npu_format", default)


def npu_format_cast(
    tensor: torch.Tensor, acl_format: int | torch.Tensor, **ignored_dtypes: object
) -> torch.Tensor:
    """`tensor` if it has the format already, else a copy that has it."""
    if not torch.compiler.is_compiling() and _wanted(tensor, acl_format) == get_npu_format(tensor):
        return tensor
    return torch.ops.npu.npu_format_cast(tensor, int(_wanted(tensor, acl_format)))  # type: ignore[no-any-return]


def npu_format_cast_(tensor: torch.Tensor, acl_format: int | torch.Tensor) -> torch.Tensor:
    """Changes the format of `tensor`, and of all that shares its memory."""
    storage: Any = tensor.untyped_storage()
    storage._npu_format = Format(_wanted(tensor, acl_format))
    if storage._npu_format is Format.FRACTAL_NZ:
        _tell_kernels()
    return tensor


def pass_on(tensor: torch.Tensor, copy: torch.Tensor) -> None:
    """Gives `copy` the format that `tensor` was cast to, if it was."""
    if (format := getattr(tensor.untyped_storage(), "_npu_format", None)) is not None:
        npu_format_cast_(copy, format)


def _wanted(tensor: torch.Tensor, acl_format: int | torch.Tensor) -> int:
    if isinstance(acl_format, torch.Tensor):
        acl_format = get_npu_format(acl_format)
    return Format.ND if acl_format == Format.FRACTAL_NZ and tensor.dim() < 2 else acl_format


@functools.cache
def _tell_kernels() -> None:
    from pypto.runtime import hooks

    hooks.set_format_reader(lambda x: x.dim() > 1 and get_npu_format(x) is Format.FRACTAL_NZ)


def _copy(tensor: torch.Tensor, acl_format: int) -> torch.Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


def _cast(tensor: torch.Tensor, acl_format: int) -> torch.Tensor:
    return npu_format_cast_(_copy(tensor, acl_format), acl_format)


# An operator, so that compiled graphs keep the cast.
_library = registration.library("npu", "FRAGMENT")
_library.define("npu_format_cast(Tensor self, int acl_format) -> Tensor")
_library.impl("npu_format_cast", _cast, "CompositeImplicitAutograd")
hide_from_dynamo(_cast)

"""Memory formats. Data stays row-major here, so a format is a tag on a tensor's storage."""

from __future__ import annotations

import enum
import functools
import warnings
from typing import Any

import torch

from openpto._dynamo import hide_from_dynamo
from torch_npu._device import memory, registration

__all__ = ["Format", "get_npu_format"]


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
    """The operator of this name can give only a number."""
    if torch.compiler.is_compiling():
        return torch.ops.npu.get_npu_format(tensor)  # type: ignore[no-any-return]
    return format_of(tensor)


def format_of(tensor: torch.Tensor) -> Format:
    tag = tag_of(tensor)
    return {4: Format.NCHW, 5: Format.NCDHW}.get(tensor.dim(), Format.ND) if tag is None else tag


def tag_of(tensor: torch.Tensor) -> Format | None:
    """The format that `tensor` was cast to, if it was."""
    return getattr(tensor.untyped_storage(), "_npu_format", None)


def set_tag(tensor: torch.Tensor, format: Format) -> None:
    """Changes the format of `tensor`, and of all that shares its memory."""
    storage: Any = tensor.untyped_storage()
    storage._npu_format = format
    _follow_copies()
    if format is Format.FRACTAL_NZ:
        _tell_kernels()


@functools.cache
def _follow_copies() -> None:
    """A tensor that moves to an npu keeps its format. Until one has any, copies need not look."""
    registration.initialize()
    native = torch.library.get_kernel("aten::_to_copy", "PrivateUse1")

    def to_copy(keys: torch.DispatchKeySet, tensor: torch.Tensor, **options: Any) -> Any:
        copy = native.call_boxed(keys, tensor, **options)
        has_moved = copy.device != tensor.device and memory.is_npu(copy)
        if has_moved and (format := tag_of(tensor)) is not None:
            set_tag(copy, format)
        return copy

    hide_from_dynamo(to_copy)
    with warnings.catch_warnings(action="ignore"):  # that a kernel is being replaced
        registration.library("aten").impl("_to_copy", to_copy, "PrivateUse1", with_keyset=True)


@functools.cache
def _tell_kernels() -> None:
    from pypto.runtime import hooks

    hooks.set_format_reader(lambda x: x.dim() > 1 and tag_of(x) is Format.FRACTAL_NZ)

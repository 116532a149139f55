"""Casts between memory formats. A fake tensor knows only of those that were traced."""

from __future__ import annotations

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake

from torch_npu import _formats
from torch_npu._codes import Code
from torch_npu._formats import Format
from torch_npu._operators.definition import Invalid, composite, operator
from torch_npu._operators.derivatives import Gradients
from torch_npu._operators.schemas import Length

_FORMATS: dict[int, Format] = {x.value: x for x in Format}


def _wanted(tensor: Tensor, acl_format: int) -> Format:
    if (format := _FORMATS.get(acl_format)) is None:
        raise Invalid(f"there is no format {acl_format}")
    return Format.ND if format is Format.FRACTAL_NZ and tensor.dim() < 2 else format


@operator()
def get_npu_format(tensor: Tensor) -> Length:
    return _formats.format_of(tensor).value


@get_npu_format.fake
def _(tensor: Tensor) -> Length:
    """A graph serves tensors of any format, so only its run tells the number."""
    context = torch.library.get_ctx()
    if context._shape_env is None or not context._shape_env.allow_dynamic_output_shape_ops:
        return _formats.format_of(tensor).value
    return context.new_dynamic_size()  # type: ignore[return-value]


@operator()
def _npu_format_cast(tensor: Tensor, acl_format: Length) -> Tensor:
    copy = tensor.clone(memory_format=torch.contiguous_format)
    _formats.set_tag(copy, _wanted(tensor, acl_format))
    return copy


@_npu_format_cast.backward
def _(grad0: Tensor) -> Gradients:
    return {"tensor": grad0}


@composite()
def npu_format_cast(
    tensor: Tensor,
    acl_format: int,
    customize_dtype: Code | None = None,
    input_dtype: Code | None = None,
) -> Tensor:
    if _wanted(tensor, acl_format) is _formats.format_of(tensor) and not is_fake(tensor):
        return tensor
    return _npu_format_cast(tensor, acl_format)


@composite(name="npu_format_cast.Tensor")
def _(
    tensor: Tensor,
    acl_format: Tensor,
    customize_dtype: Code | None = None,
    input_dtype: Code | None = None,
) -> Tensor:
    return npu_format_cast(tensor, _formats.format_of(acl_format).value)


# It changes no element. Were it to say so, a compiler would give it a copy.
@operator()
def _npu_format_cast_(tensor: Tensor, acl_format: int) -> None:
    _formats.set_tag(tensor, _wanted(tensor, acl_format))


torch.fx.has_side_effect(_npu_format_cast_.overload)


@composite(mutates=["tensor"], returns=["tensor"])
def npu_format_cast_(
    tensor: Tensor,
    acl_format: int,
    customize_dtype: Code | None = None,
    input_dtype: Code | None = None,
) -> Tensor:
    _npu_format_cast_(tensor, acl_format)
    return tensor


@composite(name="npu_format_cast_.Tensor", mutates=["tensor"], returns=["tensor"])
def _(
    tensor: Tensor,
    acl_format: Tensor,
    customize_dtype: Code | None = None,
    input_dtype: Code | None = None,
) -> Tensor:
    return npu_format_cast_(tensor, _formats.format_of(acl_format).value)

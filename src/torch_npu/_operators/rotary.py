"""Rotary embedding."""

from __future__ import annotations

from torch import Tensor

from torch_npu._kernels import rotary as kernels
from torch_npu._operators.definition import Invalid, LeftOut, composite, operator
from torch_npu._operators.derivatives import Gradients

_LAYOUTS = "BSND", "SBND", "BNSD", "TND", "BSH"


def _is_interleaved(mode: str) -> bool:
    if mode == "quarter":
        raise LeftOut("the rotary_mode 'quarter'")
    if mode not in ("half", "interleave"):
        raise Invalid(f"rotary_mode is 'half' or 'interleave', not {mode!r}")
    return mode == "interleave"


@operator(left_out=["rotate"])
def npu_rotary_mul(
    input: Tensor, r1: Tensor, r2: Tensor, rotary_mode: str = "half", rotate: Tensor | None = None
) -> Tensor:
    return kernels.rotary(input, r1, r2, _is_interleaved(rotary_mode))


@operator()
def _npu_rotary_mul_backward(
    dy: Tensor, input: Tensor | None, r1: Tensor, r2: Tensor, rotary_mode: str
) -> list[Tensor]:
    """With `input` it also gives the gradients of the tables, with the rank of `dy`."""
    interleaved = _is_interleaved(rotary_mode)
    if input is None:
        return [kernels.rotary_backward(dy, None, r1, r2, interleaved, (), ())]
    axes = (_broadcast_axes(table, dy.ndim) for table in (r1, r2))
    return list(kernels.rotary_backward(dy, input, r1, r2, interleaved, *axes))


def _broadcast_axes(table: Tensor, rank: int) -> tuple[int, ...]:
    return tuple(k for k in range(-rank, 0) if k < -table.ndim or table.shape[k] == 1)


@npu_rotary_mul.backward
def _(
    grad0: Tensor, input: Tensor, r1: Tensor, r2: Tensor, rotary_mode: str, needed: set[str]
) -> Gradients:
    if needed == {"input"}:
        return {"input": _npu_rotary_mul_backward(grad0, None, r1, r2, rotary_mode)[0]}
    dx, dr1, dr2 = _npu_rotary_mul_backward(grad0, input, r1, r2, rotary_mode)
    return {"input": dx, "r1": dr1.view(r1.shape), "r2": dr2.view(r2.shape)}


@operator()
def npu_interleave_rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return kernels.unzipped_rotary(x, cos, sin)


@operator(mutates=["query", "key"])
def _npu_apply_rotary_pos_emb(
    query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, interleaved: bool
) -> None:
    kernels.rotary_in_place(query, key, cos, sin, interleaved)


@composite(mutates=["query", "key"], returns=["query", "key"])
def npu_apply_rotary_pos_emb(
    query: Tensor,
    key: Tensor,
    cos: Tensor,
    sin: Tensor,
    layout: str = "BSND",
    rotary_mode: str = "half",
) -> tuple[Tensor, Tensor]:
    if layout not in _LAYOUTS:
        raise Invalid(f"the layout is one of {', '.join(_LAYOUTS)}, not {layout!r}")
    _npu_apply_rotary_pos_emb(query, key, cos, sin, _is_interleaved(rotary_mode))
    return query, key

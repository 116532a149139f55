"""The choice of experts for each token."""

from __future__ import annotations

import torch
from torch import Tensor

from torch_npu._kernels import experts as kernels
from torch_npu._operators.arguments import as_rows, expect_shape
from torch_npu._operators.definition import Invalid, operator
from torch_npu._operators.derivatives import Gradients


def _check_choice(x: Tensor, k: int, candidates: int) -> None:
    if not x.is_floating_point():
        raise Invalid(f"x must be a float, not {x.dtype}")
    if not 0 < k <= candidates:
        raise Invalid(f"cannot choose k={k} of {candidates} experts")


@operator()
def npu_moe_gating_top_k_softmax(
    x: Tensor, finished: Tensor | None = None, k: int = 1
) -> tuple[Tensor, Tensor, Tensor]:
    rows = as_rows(x)
    _check_choice(x, k, rows.shape[1])
    if finished is not None:
        finished = finished.flatten().bool()
        expect_shape("finished", finished, rows.shape[0])
    results = kernels.softmax_top_k(rows, finished, k)
    y, experts, places = results if rows is x else (t.view(*x.shape[:-1], k) for t in results)
    return y, experts, places


@operator(left_out=["renorm", "input_ids", "tid2eid"])
def npu_moe_gating_top_k(
    x: Tensor,
    k: int,
    *,
    bias: Tensor | None = None,
    input_ids: Tensor | None = None,
    tid2eid: Tensor | None = None,
    k_group: int = 1,
    group_count: int = 1,
    group_select_mode: int = 0,
    renorm: int = 0,
    norm_type: int = 0,
    out_flag: bool = False,
    routed_scaling_factor: float = 1.0,
    eps: float = 1e-20,
) -> tuple[Tensor, Tensor, Tensor]:
    expect_shape("x", x, None, None)
    expect_shape("bias", bias, experts := x.shape[1])
    if not 0 < k_group <= group_count or experts % group_count:
        raise Invalid(f"cannot keep {k_group} of {group_count} equal groups of {experts} experts")
    if group_select_mode not in (0, 1) or norm_type not in (0, 1):
        raise Invalid("group_select_mode and norm_type must be 0 or 1")
    _check_choice(x, k, experts // group_count * k_group)
    groups = group_count, k_group, group_select_mode + 1
    return kernels.grouped_top_k(x, bias, k, *groups, norm_type == 1, routed_scaling_factor, eps)


@npu_moe_gating_top_k.backward
def _(
    grad0: Tensor,
    x: Tensor,
    result1: Tensor,
    norm_type: int,
    routed_scaling_factor: float,
    eps: float,
) -> Gradients:
    chosen, grad = result1.long(), grad0.float() * routed_scaling_factor
    if norm_type == 1:
        p = x.gather(1, chosen).float().sigmoid()
        total = p.sum(1, keepdim=True) + eps
        grad = (grad - (grad * p).sum(1, keepdim=True) / total) / total * p * (1 - p)
        return {"x": x.new_zeros(x.shape).scatter(1, chosen, grad.to(x.dtype))}
    p = x.float().softmax(1)
    grad = grad * p.gather(1, chosen)
    return {"x": torch.scatter_add(p * -grad.sum(1, keepdim=True), 1, chosen, grad).to(x.dtype)}

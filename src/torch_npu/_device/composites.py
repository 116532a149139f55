"""Operators that are replaced above autograd, by others on the device."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

aten = torch.ops.aten


def _biased(gates: Tensor, bias: Tensor | None) -> Tensor:
    return gates if bias is None else gates + bias


def _lstm_cell(
    x: Tensor, h: Tensor, cell: Tensor, x_bias: Tensor | None = None, h_bias: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    gates = _biased(x, x_bias) + _biased(h, h_bias)
    enter, forget, candidate, leave = gates.chunk(4, 1)
    cell = forget.sigmoid() * cell + enter.sigmoid() * candidate.tanh()
    return leave.sigmoid() * cell.tanh(), cell, gates


def _gru_cell(
    x: Tensor, h: Tensor, state: Tensor, x_bias: Tensor | None = None, h_bias: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    (x_reset, x_keep, x_new), (h_reset, h_keep, h_new) = (
        _biased(x, x_bias).chunk(3, 1),
        _biased(h, h_bias).chunk(3, 1),
    )
    new = (x_new + (x_reset + h_reset).sigmoid() * h_new).tanh()
    return (state - new) * (x_keep + h_keep).sigmoid() + new, new


def _are_interchangeable(a: Tensor, b: Tensor) -> bool:
    """Lets `p.data = p.data.npu()` work, so that `Module.to` keeps its parameter objects."""
    return all(x.layout is torch.strided and x.device.type in ("cpu", "npu") for x in (a, b))


def _staying(op: Any) -> Callable[..., Tensor]:
    """Torch reads a bare "npu" as npu:0, and would copy a tensor that is on the device already."""

    def to(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        bare = torch.device("npu")
        if args and isinstance(args[0], torch.device) and args[0] == bare:
            args = (x.device, *args[1:])
        if kwargs.get("device") == bare:
            kwargs["device"] = x.device
        return op.decompose(x, *args, **kwargs)  # type: ignore[no-any-return]

    return to


KERNELS: dict[str, Callable[..., Any]] = {
    "_thnn_fused_lstm_cell": _lstm_cell,
    "_thnn_fused_gru_cell": _gru_cell,
    "_has_compatible_shallow_copy_type": _are_interchangeable,
    "to.device": _staying(aten.to.device),
    "to.dtype_layout": _staying(aten.to.dtype_layout),
}

# What `torch.autocast("npu")` does to each operator's floating-point arguments.
LOWERED = (
    *("mm", "bmm", "mv", "matmul", "linear", "addmm", "addmv", "addbmm", "baddbmm", "einsum"),
    *("conv1d", "conv2d", "conv3d", "convolution", "prelu", "scaled_dot_product_attention"),
    *("conv_transpose1d", "conv_transpose2d.input", "conv_transpose3d.input"),
)
WIDENED = (
    *("exp", "expm1", "log", "log1p", "log2", "log10", "reciprocal", "rsqrt", "softplus"),
    *("pow.Tensor_Scalar", "pow.Tensor_Tensor", "sum", "sum.dim_IntList", "prod", "cumsum"),
    *("softmax.int", "log_softmax.int", "logsumexp", "layer_norm", "group_norm", "cdist"),
    *("cross_entropy_loss", "nll_loss", "mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss"),
    *("kl_div", "binary_cross_entropy_with_logits", "nll_loss2d", "poisson_nll_loss"),
    *("cosine_embedding_loss", "hinge_embedding_loss", "margin_ranking_loss", "soft_margin_loss"),
    *("multi_margin_loss", "multilabel_margin_loss", "triplet_margin_loss"),
    *("cosine_similarity", "dist", "pdist", "renorm", "linalg_vector_norm", "linalg_matrix_norm"),
    *("linalg_matrix_norm.str_ord", "norm.Scalar", "norm.ScalarOpt_dim", "frobenius_norm.dim"),
    *("acos", "asin", "cosh", "sinh", "tan", "erfinv", "pow.Scalar", "prod.dim_int", "cumprod"),
)
_AUTOCAST = torch._C.DispatchKeySet(torch._C._dispatch_key_parse("AutocastPrivateUse1"))


def autocasting(op: Callable[..., Any], is_lowered: bool) -> Callable[..., Any]:
    def kernel(*args: Any, **kwargs: Any) -> Any:
        dtype = torch.get_autocast_dtype("npu") if is_lowered else torch.float32

        def cast(x: Tensor) -> Tensor:
            return x.to(dtype) if x.is_floating_point() and x.dtype != torch.float64 else x

        with torch._C._ExcludeDispatchKeyGuard(_AUTOCAST):
            return op(*tree_map_only(Tensor, cast, args), **kwargs)

    return kernel

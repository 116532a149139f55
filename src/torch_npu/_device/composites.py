"""Operators that are replaced above autograd, by others on the device."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from torch_npu._device import memory

aten = torch.ops.aten
_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_FUSED = torch._C._SDPBackend.FLASH_ATTENTION.value
_ROWS_WORTH_A_COPY = 32  # of a recurrent layer's weights


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Any:
    """Makes the CPU's choice. For a device that it does not know, torch writes out all scores."""
    args = query, key, value, attn_mask, dropout_p, is_causal
    is_allowed = torch._C._get_flash_sdp_enabled() and not dropout_p
    if (
        not is_allowed
        or aten._fused_sdp_choice.default.redispatch(_CPU, *args, **options) != _FUSED
    ):
        return aten.scaled_dot_product_attention.default.decompose(*args, **options)
    if query.dim() == 3:  # Newer releases choose the kernel for these too, but it needs a batch.
        mask = attn_mask[None] if attn_mask is not None and attn_mask.dim() == 3 else attn_mask
        return _attention(query[None], key[None], value[None], mask, 0.0, is_causal, **options)[0]
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, query.new_zeros(()), -torch.inf)
    return torch._scaled_dot_product_flash_attention_for_cpu(
        query, key, value, 0.0, is_causal, attn_mask=attn_mask, scale=options.get("scale")
    )[0]


def _as_on_the_cpu(op: Any, x: Tensor, *args: Any) -> Any:
    """For an operator that torch takes apart into slower steps on any device but the CPU."""
    if type(x) is not Tensor or not memory.is_npu(x) or torch._C._len_torch_dispatch_stack():
        return op.decompose(x, *args)  # A tracer or a capture must see steps on the device.
    with torch._C._DisableAutocast():
        results = op(*tree_map_only(Tensor, Tensor.cpu, (x, *args)))
    return tree_map_only(Tensor, lambda y: y.to(x.device), results)


def _recurrent(op: Any, x: Tensor, *args: Any) -> Any:
    """Runs a layer at a time, so that the dropout between them is the device's."""
    if type(x) is not Tensor or x.shape[:-1].numel() < _ROWS_WORTH_A_COPY:
        return op.decompose(x, *args)
    first = op._overloadname == "data"  # A packed sequence has its sizes first.
    state, weights, has_biases, layers, dropout, is_training, *options = args[first:]
    if not (dropout and is_training):
        return _as_on_the_cpu(op, x, *args)
    is_pair, count, finals = not isinstance(state, Tensor), len(weights) // layers, []
    for k, own in enumerate(zip(*(y.chunk(layers) for y in (state if is_pair else [state])))):
        layer = own if is_pair else own[0], weights[k * count : (k + 1) * count], has_biases
        x = torch.dropout(x, dropout, k > 0)
        x, *final = _as_on_the_cpu(op, x, *args[:first], *layer, 1, 0.0, True, *options)
        finals.append(final)
    return x, *map(torch.cat, zip(*finals))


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


def _for(function: Callable[..., Any], op: Any) -> Callable[..., Any]:
    return lambda *args: function(op, *args)


RECURRENT = {
    f"{name}.{form}": _for(_recurrent, getattr(getattr(aten, name), form))
    for name in ("lstm", "gru", "rnn_tanh", "rnn_relu")
    for form in ("input", "data")
}
KERNELS: dict[str, Callable[..., Any]] = {
    **RECURRENT,
    "max_pool1d": _for(_as_on_the_cpu, aten.max_pool1d.default),
    "scaled_dot_product_attention": _attention,
    # Otherwise `nn.TransformerEncoder` turns a padded batch into a nested tensor.
    "_nested_tensor_from_mask_left_aligned": lambda tensor, mask: False,
    "_thnn_fused_lstm_cell": _lstm_cell,
    "_thnn_fused_gru_cell": _gru_cell,
    "_has_compatible_shallow_copy_type": _are_interchangeable,
}

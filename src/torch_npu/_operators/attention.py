"""Attention."""

from __future__ import annotations

from torch import Tensor

from torch_npu._operators.definition import LeftOut, composite


@composite()
def npu_fusion_attention(
    query: Tensor, key: Tensor, value: Tensor, head_num: int, input_layout: str
) -> Tensor:
    raise LeftOut("any mode")

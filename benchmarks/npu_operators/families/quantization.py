"""The quantisers, at the widths of DeepSeek-V3."""

import functools

import torch
import torch.nn.functional as F

import torch_npu
from benchmarks.npu_operators.case import Case

ROWS = {"decode": 4, "prefill": 2048}
WIDTH, EXPERT_WIDTH, EXPERTS, CHOICES = 7168, 2048, 32, 8


def _case(arguments, ours, formula):
    return Case(arguments, ours, {"formula": formula}, formula)


def _int8(x):
    return x.round().clamp(-128, 127).to(torch.int8)


def _dynamic_quant(x):
    scale = x.abs().amax(-1).float() / 127
    return _int8(x / scale.masked_fill(scale == 0, 1)[:, None]), scale


def quantize(size, dtype):
    def ours(*arguments):
        return torch_npu.npu_quantize(*arguments, torch.qint8, -1, False)

    x, (scales, zero) = torch.randn(ROWS[size], WIDTH, dtype=dtype), torch.randn(2, WIDTH) * 20
    return _case((x, scales, zero), ours, lambda x, scales, zero: _int8(x * scales + zero))


def dynamic_quant(size, dtype):
    x = torch.randn(ROWS[size], WIDTH, dtype=dtype)
    return _case([x], torch_npu.npu_dynamic_quant, _dynamic_quant)


def dequant_swiglu_quant(size, dtype):
    def ours(x, weight, token, sizes):
        scales = {"weight_scale": weight, "activation_scale": token, "group_index": sizes}
        return torch_npu.npu_dequant_swiglu_quant(x, **scales, activate_left=True, quant_mode=1)

    def formula(x, weight, token, sizes):
        groups = torch.repeat_interleave(sizes, output_size=len(x))
        gate, up = (x * weight[groups] * token[:, None]).chunk(2, -1)
        return _dynamic_quant(F.silu(gate) * up)

    rows = min(ROWS[size] * CHOICES, 4096)
    x = torch.randint(-999, 999, (rows, 2 * EXPERT_WIDTH), dtype=torch.int32)
    sizes = torch.randint(EXPERTS, (rows,)).bincount(minlength=EXPERTS)
    scales = torch.rand(EXPERTS, 2 * EXPERT_WIDTH) / 10, torch.rand(rows) / 10
    return _case((x, *scales, sizes), ours, formula)


def dynamic_mx_quant(size, dtype):
    def formula(x):
        runs = x.unflatten(-1, (-1, 2, 32))
        byte = ((runs.abs().amax(-1).float().view(torch.int32) >> 23) - 8).clamp(min=0)
        quotients = runs * (254 - byte << 23).view(torch.float32)[..., None]
        return quotients.clamp(-448, 448).to(e4m3).flatten(1), byte.to(torch.uint8)

    x, e4m3 = torch.randn(ROWS[size], WIDTH, dtype=dtype), torch.float8_e4m3fn
    return _case([x], functools.partial(torch_npu.npu_dynamic_mx_quant, dst_type=e4m3), formula)


CASES = [quantize, dynamic_quant, dequant_swiglu_quant, dynamic_mx_quant]

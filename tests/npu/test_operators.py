"""The `npu_*` operators, against their formulas in NumPy."""

import numpy as np
import torch
from torch.testing import assert_close

import torch_npu


def draw(*shape, dtype=torch.float32):
    """A tensor on the device, and its values."""
    x = torch.randn(shape).to(dtype)
    return x.npu(), x.double().numpy()


def check(actual, expected, dtype=torch.float32, **tolerances):
    assert actual.is_npu
    assert_close(actual.cpu(), torch.tensor(expected).to(dtype), **tolerances)


def test_quant_matmul_with_plain_and_packed_scales():
    a, b = (torch.randint(-128, 128, n, dtype=torch.int8) for n in [(3, 64), (64, 5)])
    (tokens, t), bias = draw(3), torch.randint(-99, 99, (5,), dtype=torch.int32)
    exact, scale = a.long().numpy() @ b.long().numpy(), torch.tensor([1, 2, 3, 4, 5]) / 4096
    a, b, s = a.npu(), b.npu(), scale.numpy()
    result = torch_npu.npu_quant_matmul(
        a, b, scale.npu(), pertoken_scale=tokens, bias=bias.npu(), output_dtype=torch.bfloat16
    )
    check(result, (exact + bias.numpy()) * s * t[:, None], torch.bfloat16)
    packed = torch_npu.npu_trans_quant_param(scale.npu(), torch.full((5,), -3.2).npu())
    assert packed[0] == 0x39800000 | 1 << 46 | (512 - 3) << 37
    check(
        torch_npu.npu_quant_matmul(a, b, packed), np.rint(exact * s - 3).clip(-128, 127), torch.int8
    )


def test_quant_matmul_with_a_scale_for_every_32_elements():
    (x, a), (y, b) = (draw(*n, dtype=torch.float8_e4m3fn) for n in [(3, 128), (128, 5)])
    rows, columns = (torch.randint(124, 130, n, dtype=torch.uint8) for n in [(3, 2, 2), (2, 5, 2)])
    for k in range(128):
        a[:, k] *= 2.0 ** (rows[:, k // 64, k // 32 % 2].numpy() - 127.0)
        b[k] *= 2.0 ** (columns[k // 64, :, k // 32 % 2].numpy() - 127.0)
    result = torch_npu.npu_quant_matmul(
        x,
        y,
        columns.npu(),
        pertoken_scale=rows.npu(),
        group_sizes=[1, 1, 32],
        output_dtype=torch.float32,
    )
    check(result, a @ b, rtol=1e-5, atol=1e-4)

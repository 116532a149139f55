"""The `npu_*` operators, against their formulas in NumPy."""

import numpy as np
import pytest
import torch
from ops import formats
from torch.testing import assert_close

import torch_npu
from torch_npu import hifloat8


def draw(*shape, dtype=torch.float32):
    """A tensor on the device, and its values."""
    x = torch.randn(shape).to(dtype)
    return x.npu(), x.double().numpy()


def check(actual, expected, dtype=torch.float32, **tolerances):
    assert actual.is_npu
    assert_close(actual.cpu(), torch.tensor(expected).to(dtype), **tolerances)


def test_hifloat8_decodes_every_code_and_rounds_ties_away_from_zero():
    codes = torch.arange(256, dtype=torch.uint8).npu()
    values = torch_npu.npu_dtype_cast(codes, torch.float32, input_dtype=hifloat8)
    check(values, formats.TABLES["HF8"], equal_nan=True, rtol=0, atol=0)
    assert torch.equal(torch_npu.npu_dtype_cast(values, hifloat8), codes)
    edges = torch.tensor([1.0625, -1.0625, 1.06, 40959, 40960, -1e-9]).npu()
    assert torch_npu.npu_dtype_cast(edges, hifloat8).tolist() == [9, 0x89, 8, 0x6E, 0x6F, 0]


def test_dynamic_quant():
    (x, a), (smooth, s) = draw(5, 16), draw(16)
    codes, scale = torch_npu.npu_dynamic_quant(x, smooth_scales=smooth)
    check(scale, expected := abs(a * s).max(-1) / 127)
    check(codes, np.rint(a * s / expected[:, None]), torch.int8)
    codes, scale = torch_npu.npu_dynamic_quant(x, dst_type=torch.float8_e4m3fn)
    check(scale, abs(a).max(-1) / 448)
    check(codes.float() * scale[:, None], a, rtol=2**-4, atol=1e-4)


def test_quantize_saturates_along_an_axis():
    (x, a), (scales, s), (zero, z) = draw(2, 3, 4), draw(3), draw(3)
    codes = torch_npu.npu_quantize(x * 200, scales, zero, torch.qint8)
    check(codes, np.rint(a * 200 / s[:, None] + z[:, None]).clip(-128, 127), torch.int8)
    codes = torch_npu.npu_quantize(x * 20, scales[:2], None, torch.qint8, 0, div_mode=False)
    check(codes, np.rint(a * 20 * s[:2, None, None]), torch.int8)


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


def test_the_scatter_like_operators():
    (data, d), (updates, u), starts = draw(2, 3, 8, 4), draw(2, 3, 2, 4), torch.tensor([6, 1]).npu()
    expected, codes = d.copy(), np.zeros(d.shape)
    for batch, start in enumerate([6, 1]):
        expected[batch, :, start : start + 2] = u[batch]
        codes[batch, :, start : start + 2] = np.rint(u[batch] * 8)
    check(torch_npu.scatter_update(data, starts, updates, -2), expected)
    check(data, d)
    cache, scales = torch.zeros_like(data, dtype=torch.int8), torch.full((4,), 0.125).npu()
    torch_npu.npu_quant_scatter_(cache, starts, updates, scales)
    check(cache, codes, torch.int8)
    places = torch.tensor([[1, 2, 7], [0, 0, 3]], dtype=torch.int32).npu()
    d[1, 2, 7], d[0, 0, 3] = u[0, 0]
    check(torch_npu.npu_scatter_nd_update_(data, places, updates[0, 0]), d)
    with pytest.raises(RuntimeError):
        torch_npu.scatter_update_(data, starts + 1, updates, 2)

"""Pieces that the model examples share: PyPTO helpers, their PyTorch twins, and test data."""

import torch

import pypto


def quantise(x: pypto.Tensor) -> tuple[pypto.Tensor, pypto.Tensor]:
    """FP32 rows as INT8, and the scale per row that restores them."""
    peak = pypto.maximum(pypto.amax(pypto.abs(x), -1, keepdim=True), 1e-12)
    top = pypto.full(peak.shape, 127.0, pypto.DT_FP32, valid_shape=peak.valid_shape)
    rounded = pypto.cast(x * (top / peak), pypto.DT_INT32, pypto.CastMode.CAST_RINT)
    half = pypto.cast(rounded, pypto.DT_FP16, pypto.CastMode.CAST_ROUND)
    codes = pypto.cast(half, pypto.DT_INT8, pypto.CastMode.CAST_TRUNC, pypto.SaturationMode.ON)
    return codes, peak / top


def dequantise(acc: pypto.Tensor, row_scale: pypto.Tensor, col_scale: pypto.Tensor) -> pypto.Tensor:
    """The INT32 result of an INT8 matmul as FP32."""
    return pypto.cast(acc, pypto.DT_FP32) * row_scale * col_scale


def torch_quantise(x):
    peak = x.abs().amax(-1, keepdim=True).clamp(min=1e-12)
    top = torch.full_like(peak, 127)  # `127 / peak` would round twice and break ties differently
    return (x * (top / peak)).round_().to(torch.int8), peak / top


def torch_matmul(a, b):
    """`a @ b` as FP32, multiplied in the dtype of `b`."""
    return (torch._int_mm(a, b) if b.dtype == torch.int8 else a.to(b.dtype) @ b).float()


def random_bf16(*shape, std=1.0):
    return torch.randn(shape).mul_(std).bfloat16()


def random_int8(*shape):
    return torch.randint(-127, 128, shape, dtype=torch.int8)


def random_scale(*shape, std=1.0):
    """Scales under which `random_int8` has about this standard deviation."""
    return (torch.rand(shape) + 0.5) * (std / 73)


def random_block_table(lengths, block_size):
    """Shuffled blocks for each sequence, padded with -1, and the number of blocks in all."""
    counts = [pypto.ceildiv(length, block_size) for length in lengths]
    blocks = torch.randperm(sum(counts), dtype=torch.int32).split(counts)
    return torch.nn.utils.rnn.pad_sequence(blocks, batch_first=True, padding_value=-1), sum(counts)

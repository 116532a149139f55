"""Our layers, written as a user would. All take FP32 activations and give FP32 results."""

import torch

import pypto
from benchmarks.linear.weights import GROUP, Kind, Weights

TILE_M, TILE_N = 128, 256
Rows = pypto.Tensor([pypto.DYNAMIC, pypto.STATIC], pypto.DT_FP32)
Floats = pypto.Tensor([pypto.STATIC, pypto.STATIC], pypto.DT_FP32)
Codes = pypto.Tensor([pypto.STATIC, pypto.STATIC], pypto.DT_INT8)
Pairs = pypto.Tensor([pypto.STATIC, pypto.STATIC], pypto.DT_UINT8)


def quantised(x: pypto.Tensor) -> tuple[pypto.Tensor, pypto.Tensor]:
    """INT8 codes, and a scale for each row."""
    scale = pypto.maximum(pypto.amax(pypto.abs(x), -1, True), 1e-30) * (1 / 127)
    return pypto.cast(x / scale, pypto.DT_INT8, pypto.CastMode.CAST_RINT), scale


@pypto.jit
def linear_fp32(x: Rows, w: Floats, out: Rows):
    for i in pypto.loop(0, x.shape[0], TILE_M):
        rows = x[i : i + TILE_M, :]
        for j in pypto.loop(0, w.shape[0], TILE_N):
            out[i:, j:] = pypto.matmul(rows, w[j : j + TILE_N, :], pypto.DT_FP32, b_trans=True)


@pypto.jit
def linear_int8(x: Rows, w: Codes, scales: Floats, out: Rows):
    for i in pypto.loop(0, x.shape[0], TILE_M):
        rows, row_scales = quantised(x[i : i + TILE_M, :])
        for j in pypto.loop(0, w.shape[0], TILE_N):
            sums = pypto.matmul(rows, w[j : j + TILE_N, :], pypto.DT_INT32, b_trans=True)
            out[i:, j:] = pypto.cast(sums, pypto.DT_FP32) * row_scales * scales[:, j : j + TILE_N]


@pypto.jit
def linear_int4_fp32(x: Rows, w: Pairs, scales: Floats, out: Rows):
    m, k = x.shape
    for j in pypto.loop(0, w.shape[0], TILE_N):
        codes = pypto.cast(pypto.view(w[j : j + TILE_N, :], dtype=pypto.DT_INT4), pypto.DT_FP32)
        groups = pypto.reshape(codes, [TILE_N, k // GROUP, GROUP])
        weights = pypto.reshape(groups * pypto.unsqueeze(scales[j : j + TILE_N, :], 2), [TILE_N, k])
        for i in pypto.loop(0, m, TILE_M):
            out[i:, j:] = pypto.matmul(x[i : i + TILE_M, :], weights, pypto.DT_FP32, b_trans=True)


@pypto.jit
def linear_int4_int8(x: Rows, w: Pairs, scales: Floats, out: Rows):
    """Each group's products are summed in integers, and its two scales are applied once."""
    m, k = x.shape
    for i in pypto.loop(0, m, TILE_M):
        live = (m - i).min(TILE_M)
        rows = pypto.tensor([TILE_M, k], pypto.DT_INT8)
        row_scales = pypto.tensor([TILE_M, k // GROUP], pypto.DT_FP32)
        for g in pypto.loop(k // GROUP):
            part = pypto.view(x, [TILE_M, GROUP], [i, g * GROUP], valid_shape=[live, GROUP])
            rows[0:, g * GROUP :], row_scales[0:, g:] = quantised(part)
        for j in pypto.loop(0, w.shape[0], TILE_N):
            acc = pypto.full([TILE_M, TILE_N], 0.0, pypto.DT_FP32, valid_shape=[live, TILE_N])
            for g in pypto.loop(k // GROUP):
                a = pypto.view(rows, [TILE_M, GROUP], [0, g * GROUP], valid_shape=[live, GROUP])
                a_scale = pypto.view(row_scales, [TILE_M, 1], [0, g], valid_shape=[live, 1])
                pairs = pypto.view(w, [TILE_N, GROUP // 2], [j, g * (GROUP // 2)])
                b = pypto.cast(pypto.view(pairs, dtype=pypto.DT_INT4), pypto.DT_INT8)
                sums = pypto.cast(pypto.matmul(a, b, pypto.DT_INT32, b_trans=True), pypto.DT_FP32)
                acc[:] = acc + sums * a_scale * pypto.view(scales, [1, TILE_N], [g, j])
            out[i:, j:] = acc


def layers(kind: Kind, weights: Weights, x: torch.Tensor, out: torch.Tensor) -> dict:
    w = pypto.prepack(weights.nibbles(0) if kind.bits == 4 else weights.codes)
    if kind.bits == 32:
        return {"ours": lambda: linear_fp32(x, w, out)}
    if not kind.integer_products:
        return {"ours": lambda: linear_int4_fp32(x, w, weights.scales, out)}
    kernel = linear_int8 if kind.bits == 8 else linear_int4_int8
    scales = weights.scales.T.contiguous()
    return {"ours": lambda: kernel(x, w, scales, out)}

"""Matrix products, convolution, quantization and the steps of attention."""

import ml_dtypes
import numpy as np
import torch
from ops.catalogue.entries import (
    CUBE,
    FLOAT,
    FP8,
    NARROW,
    Entry,
    K,
    M,
    N,
    Operand,
    X,
    given,
    padded,
)
from ops.harness import dt
from torch.nn import functional

import pypto
from pypto import experimental


def product(dtypes, a, b, gives, **flags):
    def oracle(x, y):
        return (x.mT if flags.get("a_trans") else x) @ (y.mT if flags.get("b_trans") else y)

    def call(x, y):
        return pypto.matmul(x, y, dt(gives) if gives else x.dtype, **flags)

    return Entry("matmul", dtypes, [Operand(a), Operand(b)], oracle, call, gives, 1e-3)


def with_epilogue(dtype, bias, gives, scale=0.0):
    def call(a, b, row):
        extras = {"bias_tensor": row, "relu_type": pypto.ReLuType.RELU, "scale": scale}
        return pypto.matmul(a, b, dt(gives), extend_params=extras)

    def oracle(a, b, row):
        result = (a @ b + row).relu().double() * (scale or 1)
        return result.round().clamp(-128, 127) if gives == "INT8" else result

    operands = [Operand("bmk"), Operand("1kn"), Operand("b1n", dtype=bias)]
    return Entry("matmul", (dtype,), operands, oracle, call, gives, 1e-3)


def scaled_mm(a, b, scale_a, scale_b):
    k = torch.arange(a.shape[-1])
    return (a * scale_a[:, k // 64, k // 32 % 2]) @ (b * scale_b[k // 64, :, k // 32 % 2])


def convolved(image, filters, bias, strides, paddings, dilations, groups):
    widths = [width for pair in zip(paddings[-2::-2], paddings[::-2]) for width in pair]
    conv = getattr(functional, f"conv{len(strides)}d")
    return conv(functional.pad(image, widths), filters, bias, strides, 0, dilations, groups)


def convolution(x, weight, strides, paddings, dilations, groups):
    def oracle(image, filters, bias):
        return convolved(image, filters, bias, strides, paddings, dilations, groups).relu()

    def call(image, filters, bias):
        extras = {"bias_tensor": bias, "relu_type": pypto.ConvReLuType.RELU}
        settings = strides, paddings, dilations
        return pypto.conv(
            image, filters, image.dtype, *settings, groups=groups, extend_params=extras
        )

    operands = [Operand(axes, -1, 1) for axes in (x, weight, weight[0])]
    return Entry("conv", FLOAT, operands, oracle, call, error=1e-4)


def input_gradient(grad, weight, spatial, *settings, groups=1):
    def oracle(g, w):
        x = g.new_zeros(len(g), w.shape[1] * groups, *spatial, requires_grad=True)
        y = convolved(x, w, None, *settings, groups)
        return torch.autograd.grad(y, x, padded(g, y.shape))[0]

    def call(g, w):
        size = g.shape[0], w.shape[1] * groups, *spatial
        return pypto.conv_backward_input(g, size, w, g.dtype, *settings, groups=groups)

    operands = [Operand(axes, -1, 1) for axes in (grad, weight)]
    return Entry("conv_backward_input", FLOAT, operands, oracle, call, error=1e-4)


def filter_gradient(grad, image, kernel, *settings, groups=1):
    def oracle(g, x):
        w = g.new_zeros(g.shape[1], x.shape[1] // groups, *kernel, requires_grad=True)
        y = convolved(padded(x, [*x.shape[:2], K, N]), w, None, *settings, groups)
        return torch.autograd.grad(y, w, padded(g, y.shape))[0]

    def call(g, x):
        size = [g.shape[1], x.shape[1] // groups, *kernel]
        return pypto.conv_backward_filter(g, x, size, g.dtype, *settings, groups=groups)

    operands = [Operand(axes, -1, 1) for axes in (grad, f"{image}kn")]
    return Entry("conv_backward_filter", FLOAT, operands, oracle, call, error=1e-4)


def quant_mx(x, dtype, mode, axis):
    top, emax, element = (
        (448, 8, "float8_e4m3fn") if dtype == pypto.DT_FP8E4M3 else (6, 2, "float4_e2m1fn")
    )
    rows = x.transpose(axis, -1)
    runs = functional.pad(rows, (0, -rows.shape[-1] % 64)).unflatten(-1, (-1, 32))
    peak = runs.abs().amax(-1, keepdim=True)
    power = (peak / top).log2().ceil() if mode == pypto.ROUND_UP else peak.log2().floor() - emax
    scale = power.clamp(-127, 127).exp2()
    quotients = (runs / scale).clamp(-top, top).flatten(-2)[..., : rows.shape[-1]].numpy()
    rounded = torch.from_numpy(quotients.astype(getattr(ml_dtypes, element)).astype(np.float64))
    return rounded.transpose(axis, -1), scale.flatten(-2).unflatten(-1, (-1, 2)).transpose(
        axis - 1, -2
    )


def online_softmax(scores, scale):
    peak = (scores * scale).amax(0, True)
    weights = (scores * scale - peak).exp()
    return weights, peak, weights.sum(0, True)


def online_softmax_update(old_max, old_sum, old_out, new_max, new_sum, new_out):
    peak = old_max.maximum(new_max)
    u, v = (old_max - peak).exp(), (new_max - peak).exp()
    return peak, u * old_sum + v * new_sum, u * old_out + v * new_out


SCALE_A, SCALE_B = (Operand(axes, 0.2, 4, "FP8E8M0") for axes in ("m22", "2n2"))
MATRIX = [
    *(
        product(dtypes, *form, gives, **flags)
        for dtypes, gives in [
            (FLOAT, None),
            (("FP16", "BF16", *FP8, "FP4_E2M1", "FP4_E1M2"), "FP32"),
            (("INT8",), "INT32"),
        ]
        for form, flags in [
            (("mk", "kn"), {}),
            (("km", "nk"), {"a_trans": True, "b_trans": True}),
            (("b1mk", "1bkn"), {}),
        ]
    ),
    with_epilogue("FP16", "FP32", "FP16"),
    with_epilogue("DOUBLE", "DOUBLE", "DOUBLE"),
    with_epilogue("BF16", "BF16", "FP32"),
    with_epilogue("FP8E4M3", "FP16", "BF16"),
    with_epilogue("INT8", "INT32", "FP16", 0.375),
    with_epilogue("INT8", "INT32", "INT8", 0.75),
    Entry(
        "scaled_mm",
        ("FP8E4M3", "FP8E5M2", "FP4_E2M1"),
        [Operand("bmw"), Operand("1wn"), SCALE_A, SCALE_B],
        scaled_mm,
        lambda a, b, *scales: pypto.scaled_mm(a, b, pypto.DT_FP32, *scales),
        "FP32",
        1e-2,
    ),
    Entry(
        "scaled_mm",
        ("FP8E4M3", "FP4_E2M1"),
        [Operand("wm"), Operand("nw"), SCALE_A._replace(axes="2m2"), SCALE_B._replace(axes="n22")],
        lambda *operands: scaled_mm(*(x.transpose(0, 1) for x in operands)),
        lambda a, b, *scales: pypto.scaled_mm(
            a,
            b,
            pypto.DT_BF16,
            *scales,
            **dict.fromkeys(["a_trans", "b_trans", "scale_a_trans", "scale_b_trans"], True),
        ),
        "BF16",
        1e-2,
    ),
    convolution("b3n", "m33", [2], [1, 2], [3], 1),
    convolution("bMkn", "M323", [1, 2], [1, 0, 2, 1], [2, 1], 2),
    convolution("b2mmk", "m2232", [1, 2, 3], [0, 1, 1, 1, 1, 0], [1, 1, 2], 1),
    input_gradient("bmk", "mb3", [43], [2], [1, 2], [3]),
    input_gradient("bMkm", "M323", [21, 12], [1, 2], [1, 0, 1, 1], [2, 1], groups=2),
    input_gradient("bm2mk", "mb232", [2, 11, 60], [1, 2, 3], [0, 1, 1, 1, 1, 0], [1, 1, 2]),
    filter_gradient("bmmn", "bb", [3, 2], [3, 1], [0, 0, 0, 1], [2, 1]),
    filter_gradient("bMkm", "b2", [3, 2], [1, 6], [1, 1, 1, 0], [1, 2], groups=2),
    filter_gradient("b3kn", "b3", [3, 3], [1, 1], [1, 1, 2, 0], [1, 1], groups=3),
    Entry(
        "quantize",
        ("FP32",),
        [X, Operand("m", 1, 30)],
        lambda x, s: (x.float() * s[:, None].float()).round().clamp(-128, 127),
        lambda x, s: pypto.quantize(x, s, pypto.DT_INT8, -1),
        "INT8",
    ),
    Entry(
        "quantize",
        ("FP32",),
        [X, Operand("n", 1, 30), Operand("1n", 0, 200)],
        lambda x, s, z: (x.float() * s.float() + z.float()).round().clamp(0, 255),
        lambda x, s, z: pypto.quantize(x, s, pypto.DT_UINT8, 0, z),
        "UINT8",
    ),
    Entry(
        "dequantize",
        ("INT8", "INT16"),
        [CUBE, *[Operand("bn", dtype="FP32")] * 2],
        lambda x, s, z: (x - z[:, None]) * s[:, None],
        lambda x, s, z: pypto.dequantize(x, s, pypto.DT_FP32, -2, z),
        "FP32",
    ),
    *(
        given(
            "quant_mx",
            dtypes,
            [Operand(axes)],
            dt(target),
            mode,
            axis,
            oracle=quant_mx,
            gives=(target, "FP8E8M0"),
            exact=True,
        )
        for dtypes, target in [
            (NARROW, "FP8E4M3"),
            (("FP16", "BF16"), "FP4_E2M1X2"),
            (NARROW, "FP4_E2M1"),
        ]
        for mode in (pypto.ROUND_UP, pypto.ROUND_DOWN)
        for axes, axis in [("mn", -1), ("bmw", -1), ("bwn", -2)]
    ),
    Entry(
        "transposed_batchmatmul",
        FLOAT,
        [Operand("mbk"), Operand("bkn")],
        lambda a, b: padded(torch.einsum("mbk,bkn->mbn", a, b), (M, 3, N)),
        lambda a, b: experimental.transposed_batchmatmul(a, b, a.dtype),
        error=1e-3,
    ),
    Entry(
        "online_softmax",
        ("FP32",),
        [X],
        lambda x: online_softmax(x, 0.25),
        lambda x: experimental.online_softmax(x, 0.25),
        ("BF16", None, None),
    ),
    Entry(
        "online_softmax_update",
        ("FP32",),
        [Operand("1n"), Operand("1n"), X] * 2,
        online_softmax_update,
        experimental.online_softmax_update,
        error=1e-5,
    ),
    Entry(
        "nop", ("FP32",), [X], lambda _: torch.zeros(1, 1), lambda x: experimental.nop([x]), "INT32"
    ),
]

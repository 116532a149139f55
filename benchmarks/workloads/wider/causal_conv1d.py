"""The short convolution of a state-space block: depthwise and causal, with bias and SiLU."""

import torch
import torch.nn.functional as F
from common import BF16_RTOL, Case, Output, randn_bf16, size_of

import pypto

TAPS, TILE_CHANNELS = 4, 32
Signals = pypto.Tensor([pypto.DYNAMIC, pypto.STATIC, pypto.STATIC], pypto.DT_BF16)


@pypto.frontend.jit
def causal_conv1d(
    x: Signals,
    w: pypto.Tensor([pypto.STATIC, 1, TAPS], pypto.DT_FP32),
    bias: pypto.Tensor([pypto.STATIC], pypto.DT_FP32),
    out: Signals,
):
    batch, channels, length = x.shape
    pypto.set_vec_tile_shapes(1, 8, 1024)
    for b in pypto.loop(batch, name="LOOP_BATCH", idx_name="b"):
        for c in pypto.loop(0, channels, TILE_CHANNELS, name="LOOP_CHANNELS", idx_name="c"):
            signals = pypto.view(x, [1, TILE_CHANNELS, length], [b, c, 0])
            mixed = pypto.conv(
                pypto.cast(signals, pypto.DT_FP32),
                pypto.view(w, [TILE_CHANNELS, 1, TAPS], [c, 0, 0]),
                pypto.DT_FP32,
                strides=[1],
                paddings=[TAPS - 1, 0],
                dilations=[1],
                groups=TILE_CHANNELS,
                extend_params={"bias_tensor": pypto.view(bias, [TILE_CHANNELS], [c])},
            )
            pypto.assemble(pypto.cast(mixed * pypto.sigmoid(mixed), pypto.DT_BF16), [b, c, 0], out)


def make(small: bool) -> Case:
    batch, channels, length = (3, 45, 77) if small else (2, 2048, 1024)
    x = randn_bf16(batch, channels, length)
    w, bias, out = torch.randn(channels, 1, TAPS) / 2, torch.randn(channels), torch.empty_like(x)

    def library(dtype):
        wide = (t.to(dtype) for t in (x, w, bias))
        return F.silu(F.conv1d(*wide, padding=TAPS - 1, groups=channels)[..., :length])

    def shifted(count):
        for x_, out_ in zip(x, out):
            for signals, taps, offset, y in zip(*(t.split(count) for t in (x_, w, bias, out_))):
                wide = signals.float()
                mixed = (wide * taps[..., -1]).add_(offset[:, None])
                for lag in range(1, TAPS):
                    mixed[:, lag:].addcmul_(wide[:, :-lag], taps[..., -1 - lag])
                y.copy_(F.silu(mixed, inplace=True))
        return [out]

    def fusable():
        padded = F.pad(x.float(), (TAPS - 1, 0))
        mixed = sum(padded[..., t : t + length] * w[..., t] for t in range(TAPS))
        return [F.silu(mixed + bias[:, None]).bfloat16()]

    return Case(
        kind="memory",
        inputs=[x, w, bias],
        outputs=[Output(out, rtol=BF16_RTOL, atol=1e-5)],
        run=lambda: causal_conv1d(x, w, bias, out),
        reference=lambda: [library(torch.float64)],
        eager={
            "conv1d in fp32": lambda: [out.copy_(library(torch.float32))],
            "shifted": lambda: shifted(channels),
            "shifted, blocks of 256": lambda: shifted(256),
        },
        fusable=fusable,
        bytes_moved=size_of(x, out),
    )

"""LayerNorm and GELU in FP16, written in the recording form."""

import torch
import torch.nn.functional as F
from common import Case, Output, size_of

import pypto

TILE_ROWS, EPS = 16, 1e-5


def gelu(x: pypto.Tensor) -> pypto.Tensor:
    return x / (pypto.exp((x + x * x * x * 0.044715) * -1.5957691216) + 1.0)


def record(hidden: int) -> None:
    x, out = (pypto.tensor([-1, hidden], pypto.DT_FP16, name) for name in ("x", "out"))
    gamma, beta = (pypto.tensor([1, hidden], pypto.DT_FP16, name) for name in ("gamma", "beta"))
    with pypto.function("layer_norm_gelu", x, gamma, beta, out):
        pypto.set_vec_tile_shapes(4, hidden)
        for i in pypto.loop(pypto.ceildiv(x.shape[0], TILE_ROWS), name="LOOP_ROWS", idx_name="i"):
            tile = pypto.cast(x[i * TILE_ROWS : (i + 1) * TILE_ROWS, :], pypto.DT_FP32)
            centred = tile - pypto.sum(tile, -1, True) / hidden
            deviation = pypto.sqrt(pypto.sum(centred * centred, -1, True) / hidden + EPS)
            normed = centred / deviation * pypto.cast(gamma, pypto.DT_FP32)
            normed = normed + pypto.cast(beta, pypto.DT_FP32)
            out[i * TILE_ROWS :, :] = pypto.cast(gelu(normed), pypto.DT_FP16)


def make(small: bool, *sizes) -> Case:
    rows, hidden = sizes or ((45, 203) if small else (8192, 768))
    x, gamma, beta = (torch.randn(n, hidden).half() for n in (rows, 1, 1))
    out = torch.empty_like(x)
    record(hidden)
    arguments = [pypto.from_torch(tensor) for tensor in (x, gamma, beta, out)]

    def formula(dtype: torch.dtype):
        normed = F.layer_norm(x.to(dtype), [hidden], gamma[0].to(dtype), beta[0].to(dtype), EPS)
        return [F.gelu(normed, approximate="tanh")]

    return Case(
        kind="memory",
        inputs=[x, gamma, beta],
        outputs=[Output(out, rtol=1e-3, atol=1e-5)],
        run=lambda: pypto.runtime._device_run_once_data_from_host(*arguments),
        reference=lambda: formula(torch.float64),
        eager={"layer_norm": lambda: formula(torch.float16)},
        fusable=lambda: formula(torch.float16),
        bytes_moved=size_of(x, out),
    )

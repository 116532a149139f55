"""Each kernel takes the inputs and then the outputs of the workload of its name."""

import pypto
from pypto import DT_BF16, DT_FP32, DYNAMIC, Tensor

Rows = Tensor([DYNAMIC, ...])


@pypto.jit
def softmax(x: Rows, out: Rows):
    weights = pypto.exp(x - x.amax(-1, keepdim=True))
    out[:] = weights / weights.sum(-1, keepdim=True)


@pypto.jit
def add_rms_norm(x: Rows, residual: Rows, gamma: Tensor(), out: Rows, residual_out: Rows):
    total = x + residual
    residual_out[:] = total
    out[:] = pypto.rms_norm(total, gamma, 1e-6)


@pypto.jit
def swiglu(x: Rows, out: Rows):
    half = out.shape[1]
    gate, up = x[:, :half], x[:, half:]
    out[:] = gate * gate.sigmoid() * up


@pypto.jit
def rope(x: Rows, cos: Rows, sin: Rows, out: Rows):
    half = x.shape[-1] // 2
    rotated = pypto.concat([-x[..., half:], x[..., :half]], -1)
    out[:] = x * cos.unsqueeze(1) + rotated * sin.unsqueeze(1)


@pypto.jit
def quant_per_token(x: Rows, out: Rows, scale: Rows):
    wide = pypto.cast(x, DT_FP32)
    peak = pypto.abs(wide).amax(-1, keepdim=True)
    out[:] = pypto.round(wide * (127.0 / peak))
    scale[:] = peak / 127.0


@pypto.jit
def gated_mlp(x: Rows, w_gate: Tensor(), w_up: Tensor(), w_down: Tensor(), out: Rows):
    gate, up = pypto.matmul(x, w_gate, DT_FP32), pypto.matmul(x, w_up, DT_FP32)
    out[:] = pypto.cast(gate * gate.sigmoid() * up, DT_BF16) @ w_down

"""The experts of an MoE layer in BF16: a gated MLP on each one's run of the sorted tokens."""

from itertools import accumulate

import torch
import torch.nn.functional as F
from common import BF16_RTOL, Case, Output, randn_bf16

import pypto

TILE_ROWS = 32


@pypto.frontend.jit(runtime_options={"device_sched_mode": 1})
def grouped_experts(
    x: pypto.Tensor([pypto.DYNAMIC, pypto.STATIC], pypto.DT_BF16),
    offsets: pypto.Tensor([pypto.STATIC], pypto.DT_INT32),
    w_in: pypto.Tensor([pypto.STATIC, pypto.STATIC, pypto.STATIC], pypto.DT_BF16),
    w_out: pypto.Tensor([pypto.STATIC, pypto.STATIC, pypto.STATIC], pypto.DT_BF16),
    out: pypto.Tensor([pypto.DYNAMIC, pypto.STATIC], pypto.DT_BF16),
):
    experts, hidden, inner = w_out.shape
    w_in_2d = pypto.reshape(w_in, [experts * 2 * inner, hidden], inplace=True)
    w_out_2d = pypto.reshape(w_out, [experts * hidden, inner], inplace=True)
    pypto.set_cube_tile_shapes([32, 32], [128, 256], [256, 256])
    pypto.set_vec_tile_shapes(8, 512)
    for e in pypto.loop(experts, name="LOOP_EXPERTS", idx_name="e"):
        start, end = offsets[e], offsets[e + 1]
        for row in pypto.loop(start, end, TILE_ROWS, name="LOOP_ROWS", idx_name="row"):
            live = (end - row).min(TILE_ROWS)
            tile = pypto.view(x, [TILE_ROWS, hidden], [row, 0], valid_shape=[live, hidden])
            first = pypto.view(w_in_2d, [2 * inner, hidden], [e * 2 * inner, 0])
            second = pypto.view(w_out_2d, [hidden, inner], [e * hidden, 0])
            both = pypto.matmul(tile, first, pypto.DT_FP32, b_trans=True)
            gate, up = both[:, :inner], both[:, inner:]
            active = pypto.cast(gate * pypto.sigmoid(gate) * up, pypto.DT_BF16)
            pypto.assemble(pypto.matmul(active, second, pypto.DT_BF16, b_trans=True), [row, 0], out)


def make(small: bool, *sizes) -> Case:
    experts, hidden, inner, tokens = sizes or ((5, 72, 40, 150) if small else (64, 512, 256, 1024))
    popularity = torch.arange(experts) ** 2.0  # skewed, and the first expert gets nothing
    counts = popularity.multinomial(tokens, True).bincount(minlength=experts).tolist()
    offsets = torch.tensor([0, *accumulate(counts)], dtype=torch.int32)
    x, w_in = randn_bf16(tokens, hidden), randn_bf16(experts, 2 * inner, hidden, std=hidden**-0.5)
    w_out, out = randn_bf16(experts, hidden, inner, std=inner**-0.5), torch.empty_like(x)
    wide = w_in.float(), w_out.float()  # converted beforehand, in the peer's favour

    def grouped(x, weights):
        return torch.cat([F.linear(rows, w) for rows, w in zip(x.split(counts), weights)])

    def layer(w_in, w_out):
        gate, up = grouped(x.to(w_in.dtype), w_in).chunk(2, -1)
        return [grouped(F.silu(gate) * up, w_out)]

    return Case(
        kind="matmul",
        inputs=[x, offsets, w_in, w_out],
        outputs=[Output(out, rtol=BF16_RTOL, atol=2e-2)],  # the activations are rounded to BF16
        run=lambda: grouped_experts(x, offsets, w_in, w_out, out),
        reference=lambda: layer(w_in.double(), w_out.double()),
        eager={"linear": lambda: layer(w_in, w_out), "linear in fp32": lambda: layer(*wide)},
        fusable=lambda: layer(w_in, w_out),
        flops=6 * tokens * hidden * inner,
    )

"""The backward pass of BF16 attention without a mask, which recomputes the weights by blocks."""

import torch
from common import Case, Output, randn_bf16

import pypto

BLOCK = 128
Heads = pypto.Tensor([pypto.STATIC, pypto.DYNAMIC, pypto.STATIC], pypto.DT_BF16)


@pypto.frontend.jit
def attention_backward(
    q: Heads,
    k: Heads,
    v: Heads,
    out: Heads,
    d_out: Heads,
    log_sums: pypto.Tensor([pypto.STATIC, pypto.DYNAMIC, 1], pypto.DT_FP32),
    dq: pypto.Tensor([pypto.STATIC, pypto.DYNAMIC, pypto.STATIC], pypto.DT_FP32),
    dk: Heads,
    dv: Heads,
):
    heads, seq, dim = q.shape
    scale = dim**-0.5

    def block(t, head, first):
        live, width = (seq - first).min(BLOCK), t.shape[2]
        tile = pypto.view(t, [1, BLOCK, width], [head, first, 0], valid_shape=[1, live, width])
        return pypto.reshape(tile, [BLOCK, width], valid_shape=[live, width])

    def store(tile, head, first, t):
        pypto.assemble(pypto.unsqueeze(pypto.cast(tile, t.dtype), 0), [head, first, 0], t)

    pypto.set_cube_tile_shapes([128, 128], [64, 128], [128, 128])
    pypto.set_vec_tile_shapes(64, 128)
    for h in pypto.loop(heads, name="LOOP_HEADS", idx_name="h"):
        for j in pypto.loop(0, seq, BLOCK, name="LOOP_KV", idx_name="j"):
            keys, values = block(k, h, j), block(v, h, j)
            dk_acc = pypto.full([BLOCK, dim], 0.0, pypto.DT_FP32)
            dv_acc = pypto.full([BLOCK, dim], 0.0, pypto.DT_FP32)
            for i in pypto.loop(0, seq, BLOCK, name="LOOP_Q", idx_name="i"):
                queries, grad = block(q, h, i), block(d_out, h, i)
                both = pypto.cast(grad, pypto.DT_FP32) * pypto.cast(block(out, h, i), pypto.DT_FP32)
                scores = pypto.matmul(queries, keys, pypto.DT_FP32, b_trans=True)
                p = pypto.exp(scores * scale - block(log_sums, h, i))
                dp = pypto.matmul(grad, values, pypto.DT_FP32, b_trans=True)
                ds = pypto.cast(p * (dp - pypto.sum(both, -1, True)) * scale, pypto.DT_BF16)
                weights = pypto.cast(p, pypto.DT_BF16)
                dv_acc[:] = dv_acc + pypto.matmul(weights, grad, pypto.DT_FP32, a_trans=True)
                dk_acc[:] = dk_acc + pypto.matmul(ds, queries, pypto.DT_FP32, a_trans=True)
                part = pypto.matmul(ds, keys, pypto.DT_FP32)
                if pypto.is_loop_begin(j):
                    store(part, h, i, dq)
                else:
                    store(block(dq, h, i) + part, h, i, dq)
            store(dk_acc, h, j, dk)
            store(dv_acc, h, j, dv)


def make(small: bool) -> Case:
    heads, seq, dim = (3, 205, 40) if small else (8, 512, 64)
    q, k, v, d_out = (randn_bf16(heads, seq, dim) for _ in range(4))
    scores = q.float() @ k.float().mT * dim**-0.5
    out, log_sums = (scores.softmax(-1) @ v.float()).bfloat16(), scores.logsumexp(-1, True)
    dq, dk, dv = torch.empty(q.shape), torch.empty_like(k), torch.empty_like(v)

    def plain(dtype):
        q_, k_, v_, out_, grad = (t.to(dtype) for t in (q, k, v, out, d_out))
        p = torch.baddbmm(log_sums.to(dtype), q_, k_.mT, beta=-1, alpha=dim**-0.5).exp_()
        ds = (grad @ v_.mT).sub_((grad * out_).sum(-1, True)).mul_(p)
        return [(ds @ k_).mul_(dim**-0.5), (ds.mT @ q_).mul_(dim**-0.5), p.mT @ grad]

    def library(dtype):
        backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
        tensors = (t[None].to(dtype) for t in (d_out, q, k, v, out))
        return [t[0] for t in backward(*tensors, log_sums[None, ..., 0], 0.0, False)]

    inputs = [q, k, v, out, d_out, log_sums]
    return Case(
        kind="attention",
        inputs=inputs,
        # The weights and their gradients are rounded to BF16.
        outputs=[Output(t, rtol=5e-3, atol=5e-3) for t in (dq, dk, dv)],
        run=lambda: attention_backward(*inputs, dq, dk, dv),
        reference=lambda: plain(torch.float64),
        eager={
            "flash in bf16": lambda: library(torch.bfloat16),
            "flash in fp32": lambda: library(torch.float32),
            "products in fp32": lambda: plain(torch.float32),
        },
        fusable=lambda: plain(torch.float32),
        flops=10 * heads * seq * seq * dim,
    )

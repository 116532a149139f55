"""The backward pass of a BF16 linear layer: the gradients of its input, weight and bias."""

import torch
from common import BF16_RTOL, Case, Output, randn_bf16

import pypto

TILE_TOKENS, TILE_OUT, TILE_IN = 128, 128, 256
Rows = pypto.Tensor([pypto.DYNAMIC, pypto.STATIC], pypto.DT_BF16)


@pypto.frontend.jit
def linear_backward(
    dy: Rows,
    x: Rows,
    w: pypto.Tensor([pypto.STATIC, pypto.STATIC], pypto.DT_BF16),
    dx: Rows,
    dw: pypto.Tensor([pypto.STATIC, pypto.STATIC], pypto.DT_FP32),
    db: pypto.Tensor([1, pypto.STATIC], pypto.DT_FP32),
):
    tokens, (outputs, inputs) = x.shape[0], w.shape
    pypto.set_cube_tile_shapes([128, 128], [128, 256], [256, 256])
    pypto.set_vec_tile_shapes(64, 256)
    for t in pypto.loop(0, tokens, TILE_TOKENS, name="LOOP_DX_TOKENS", idx_name="t"):
        grad = pypto.view(dy, [TILE_TOKENS, outputs], [t, 0])
        for i in pypto.loop(0, inputs, TILE_IN, name="LOOP_DX_IN", idx_name="i"):
            columns = pypto.view(w, [outputs, TILE_IN], [0, i])
            pypto.assemble(pypto.matmul(grad, columns, pypto.DT_BF16), [t, i], dx)
    for o in pypto.loop(0, outputs, TILE_OUT, name="LOOP_DW_OUT", idx_name="o"):
        for i in pypto.loop(0, inputs, TILE_IN, name="LOOP_DW_IN", idx_name="i"):
            acc = pypto.full([TILE_OUT, TILE_IN], 0.0, pypto.DT_FP32)
            for t in pypto.loop(0, tokens, TILE_TOKENS, name="LOOP_DW_TOKENS", idx_name="t"):
                grad = pypto.view(dy, [TILE_TOKENS, TILE_OUT], [t, o])
                saved = pypto.view(x, [TILE_TOKENS, TILE_IN], [t, i])
                acc[:] = acc + pypto.matmul(grad, saved, pypto.DT_FP32, a_trans=True)
            pypto.assemble(acc, [o, i], dw)
        total = pypto.full([1, TILE_OUT], 0.0, pypto.DT_FP32)
        for t in pypto.loop(0, tokens, TILE_TOKENS, name="LOOP_DB_TOKENS", idx_name="t"):
            grad = pypto.cast(pypto.view(dy, [TILE_TOKENS, TILE_OUT], [t, o]), pypto.DT_FP32)
            total[:] = total + pypto.sum(grad, 0, True)
        pypto.assemble(total, [0, o], db)


def make(small: bool) -> Case:
    tokens, outputs, inputs = (141, 150, 299) if small else (512, 768, 768)
    dy, x = randn_bf16(tokens, outputs, std=tokens**-0.5), randn_bf16(tokens, inputs)
    w = randn_bf16(outputs, inputs)
    dx, dw, db, wide = torch.empty_like(x), torch.empty(w.shape), torch.empty(1, outputs), w.float()

    def in_bf16():
        """The weight's gradient is rounded to BF16, as autograd's would be."""
        return [dy @ w, dy.T @ x, dy.sum(0, keepdim=True, dtype=torch.float32)]

    def in_fp32():
        grad = dy.float()
        return [dx.copy_(grad @ wide), torch.mm(grad.T, x.float(), out=dw), grad.sum(0, True)]

    def reference():
        grad = dy.double()
        return [grad @ w.double(), grad.T @ x.double(), grad.sum(0, keepdim=True)]

    return Case(
        kind="matmul",
        inputs=[dy, x, w],
        outputs=[Output(dx, BF16_RTOL, 1e-4), Output(dw, 1e-4, 1e-4), Output(db, 1e-4, 1e-4)],
        run=lambda: linear_backward(dy, x, w, dx, dw, db),
        reference=reference,
        eager={"bf16": in_bf16, "fp32, weights converted beforehand": in_fp32},
        fusable=in_bf16,
        flops=4 * tokens * outputs * inputs,
    )

"""An FP32 LSTM layer over time, with the hidden and the cell state of a block of sequences."""

import torch
from common import Case, Output

import pypto

TILE_BATCH = 16
Steps = pypto.Tensor([pypto.DYNAMIC, pypto.DYNAMIC, pypto.STATIC], pypto.DT_FP32)
Matrix = pypto.Tensor([pypto.STATIC, pypto.STATIC], pypto.DT_FP32)


@pypto.frontend.jit
def lstm_layer(x: Steps, w_input: Matrix, w_hidden: Matrix, bias: Matrix, y: Steps):
    (steps, batch, width), hidden = x.shape, y.shape[2]
    x_2d = pypto.reshape(x, [steps * batch, width], inplace=True)
    y_2d = pypto.reshape(y, [steps * batch, hidden], inplace=True)
    pypto.set_cube_tile_shapes([16, 16], [128, 256], [128, 128])
    pypto.set_vec_tile_shapes(TILE_BATCH, hidden)
    for b in pypto.loop(0, batch, TILE_BATCH, name="LOOP_BATCH", idx_name="b"):
        live = (batch - b).min(TILE_BATCH)
        h = pypto.full([TILE_BATCH, hidden], 0.0, pypto.DT_FP32, valid_shape=[live, hidden])
        c = pypto.full([TILE_BATCH, hidden], 0.0, pypto.DT_FP32, valid_shape=[live, hidden])
        for t in pypto.loop(steps, name="LOOP_TIME", idx_name="t"):
            corner = [t * batch + b, 0]
            inputs = pypto.view(x_2d, [TILE_BATCH, width], corner, valid_shape=[live, width])
            gates = pypto.matmul(inputs, w_input, pypto.DT_FP32, b_trans=True) + bias
            gates = gates + pypto.matmul(h, w_hidden, pypto.DT_FP32, b_trans=True)
            enter, keep, new, show = (gates[:, g * hidden : (g + 1) * hidden] for g in range(4))
            c[:] = pypto.sigmoid(keep) * c + pypto.sigmoid(enter) * pypto.tanh(new)
            h[:] = pypto.sigmoid(show) * pypto.tanh(c)
            pypto.assemble(h, corner, y_2d)


def make(small: bool) -> Case:
    steps, batch, width, hidden = (11, 19, 37, 45) if small else (128, 16, 256, 256)
    x, y = torch.randn(steps, batch, width), torch.empty(steps, batch, hidden)
    w_input, w_hidden, *biases = (t.data for t in torch.nn.LSTM(width, hidden).parameters())
    bias = sum(biases)[None]
    turned = w_hidden.T.contiguous()

    def by_steps(dtype):
        h = c = torch.zeros(batch, hidden, dtype=dtype)
        recurrent, results = turned.to(dtype), []
        for gates in torch.nn.functional.linear(*(t.to(dtype) for t in (x, w_input, bias[0]))):
            enter, keep, new, show = torch.addmm(gates, h, recurrent).chunk(4, 1)
            c = torch.addcmul(keep.sigmoid() * c, enter.sigmoid(), new.tanh())
            results.append(h := show.sigmoid() * c.tanh())
        return [torch.stack(results)]

    def library():
        state, weights = [torch.zeros(1, batch, hidden)] * 2, [w_input, w_hidden, *biases]
        return [torch.lstm(x, state, weights, True, 1, 0.0, False, False, False)[0]]

    return Case(
        kind="matmul",
        inputs=[x, w_input, w_hidden, bias],
        outputs=[Output(y, rtol=1e-4, atol=1e-5)],
        run=lambda: lstm_layer(x, w_input, w_hidden, bias, y),
        reference=lambda: by_steps(torch.float64),
        eager={"nn.LSTM": library, "by steps": lambda: by_steps(torch.float32)},
        fusable=library,
        flops=2 * steps * batch * (width + hidden) * 4 * hidden,
    )

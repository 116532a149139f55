"""The forward pass of a Llama model, from token ids to the next tokens, as one PyPTO kernel.

A step takes up to `TOKENS` tokens, of any mixture of sequences, so prefill and decode are the same
code. Work follows the valid shapes: a step of one token computes one row.
"""

from typing import NamedTuple

import pypto
from pypto import DT_FP32, DT_INT32, DYNAMIC, STATIC, Tensor

TOKENS = 512  # in a step
QUERIES = 32  # neighbouring tokens of a sequence that attend together
PAGE = 128  # tokens in a page of the cache
SLAB = 96  # columns of a weight matrix that lie together in memory


class Matrix(NamedTuple):
    """One projection of every layer, cut into slabs of columns."""

    slabs: Tensor  # [layers, slabs, inputs, SLAB]
    scales: Tensor  # [layers, slabs, 1, SLAB], which only INT8 needs

    @property
    def count(self) -> int:
        return self.slabs.shape[1]

    def times(self, x: Tensor, layer, slab) -> Tensor:
        """The FP32 product of `x` with one slab."""
        weights = pypto.cast(self.slabs[layer, slab], x.dtype)
        return self.scaled(pypto.matmul(x, weights, DT_FP32), self.scales[layer, slab])

    def column(self, index) -> Tensor:
        """One column of the first layer, as an FP32 row."""
        slab, at = index // SLAB, index % SLAB
        column = pypto.cast(self.slabs[0, slab, :, at : at + 1], DT_FP32)
        column = self.scaled(column, self.scales[0, slab, :, at : at + 1])
        return pypto.transpose(column, 0, 1)

    def scaled(self, x: Tensor, scales: Tensor) -> Tensor:
        return x * scales if self.slabs.dtype == pypto.DT_INT8 else x


def rows(x: Tensor, count, width=None, start=0) -> Tensor:
    """The first `count` rows of `x`, or only `width` columns of them."""
    width = width or x.shape[1]
    return pypto.view(x, [TOKENS, width], [0, start], valid_shape=[count, width])


def add_product(stream: Tensor, x: Tensor, matrix: Matrix, layer) -> None:
    """`stream += x @ matrix`: how each half of a layer ends."""
    for slab in pypto.loop(matrix.count):
        old = rows(stream, x.valid_shape[0], SLAB, slab * SLAB)
        stream[0:, slab * SLAB :] = old + matrix.times(x, layer, slab)


def rotate(x: Tensor, cos: Tensor, sin: Tensor, out: Tensor, start) -> None:
    """Writes the rotary embedding of one head, which pairs its halves, from column `start` on."""
    count, half = x.valid_shape[0], x.shape[1] // 2
    a, b = rows(x, count, half), rows(x, count, half, half)
    out[0:, start:] = pypto.cast(a * cos - b * sin, out.dtype)
    out[0:, start + half :] = pypto.cast(b * cos + a * sin, out.dtype)


def attend(q: Tensor, positions: Tensor, length, keys: Tensor, values: Tensor, page_row) -> Tensor:
    """Causal attention over the first `length` tokens of a sequence, with an online softmax.

    `page_row(j)` is where the sequence's page `j` starts in `keys` and `values`.
    """
    height, dim = q.shape
    total = pypto.tensor([height, dim], DT_FP32)
    peak, mass = pypto.tensor([height, 1], DT_FP32), pypto.tensor([height, 1], DT_FP32)
    columns = pypto.reshape(pypto.arange(PAGE), [1, PAGE])
    for j in pypto.loop(pypto.ceildiv(length, PAGE)):
        at, live = [page_row(j), 0], [(length - j * PAGE).min(PAGE), dim]
        k = pypto.view(keys, [PAGE, dim], at, valid_shape=live)
        v = pypto.view(values, [PAGE, dim], at, valid_shape=live)
        scores = pypto.matmul(q, k, DT_FP32, b_trans=True) * dim**-0.5
        places = columns + pypto.full([1, PAGE], j * PAGE, DT_INT32)
        visible = pypto.view(places, [1, PAGE], [0, 0], valid_shape=[1, live[0]]) <= positions
        scores = pypto.where(visible, scores, float("-inf"))
        if pypto.is_loop_begin(j):
            peak[:] = pypto.amax(scores, -1, keepdim=True)
            p = pypto.exp(scores - peak)
            mass[:] = pypto.sum(p, -1, keepdim=True)
            total[:] = pypto.matmul(pypto.cast(p, v.dtype), v, DT_FP32)
        else:
            higher = pypto.maximum(peak, pypto.amax(scores, -1, keepdim=True))
            p, decay = pypto.exp(scores - higher), pypto.exp(peak - higher)
            mass[:] = mass * decay + pypto.sum(p, -1, keepdim=True)
            total[:] = total * decay + pypto.matmul(pypto.cast(p, v.dtype), v, DT_FP32)
            peak[:] = higher
    return total / mass


Cache = Tensor([STATIC, STATIC, DYNAMIC, STATIC])  # layers, KV heads, slots, head size
PerToken = Tensor([DYNAMIC, 1], DT_INT32)
Weights = Tensor()


# The option lets `parallel=True` take effect. The runs never share a row, which no proof can show.
@pypto.frontend.jit(runtime_options={"device_sched_parallelism": 8})
def forward(
    tokens: PerToken,
    positions: PerToken,  # in the token's sequence
    slots: PerToken,  # in the cache
    runs: Tensor([DYNAMIC, 3], DT_INT32),  # up to QUERIES tokens: first row, count, sequence
    block_table: Tensor([DYNAMIC, DYNAMIC], DT_INT32),  # the pages of each sequence
    wanted: PerToken,  # the rows that need logits
    key_cache: Cache,
    value_cache: Cache,
    logits: Tensor([DYNAMIC, STATIC], DT_FP32),
    best: PerToken,  # the argmax of the logits
    frequencies: Weights,  # [1, head size / 2]
    gains: Weights,  # [2 * layers + 1, hidden], of each RMSNorm in turn
    embedding: Weights,
    embedding_scales: Weights,
    qkv: Weights,
    qkv_scales: Weights,
    out: Weights,
    out_scales: Weights,
    gate: Weights,
    gate_scales: Weights,
    up: Weights,
    up_scales: Weights,
    down: Weights,
    down_scales: Weights,
    head: Weights,
    head_scales: Weights,
    epsilon: float,
):
    layers, kv_heads, capacity, dim = key_cache.shape
    hidden, inner, heads = gains.shape[1], down.shape[2], out.shape[2] // dim
    group, dtype, count = heads // kv_heads, key_cache.dtype, tokens.shape[0].min(TOKENS)
    embedding, head = Matrix(embedding, embedding_scales), Matrix(head, head_scales)
    qkv, out = Matrix(qkv, qkv_scales), Matrix(out, out_scales)
    gate, up, down = Matrix(gate, gate_scales), Matrix(up, up_scales), Matrix(down, down_scales)
    keys, values = (
        pypto.reshape(cache, [layers * kv_heads * capacity, dim], inplace=True)
        for cache in (key_cache, value_cache)
    )
    pypto.set_cube_tile_shapes([128, 128], [64, 256], [SLAB, SLAB])
    pypto.set_vec_tile_shapes(16, 128)

    def normalised(x, number):
        return pypto.cast(pypto.rms_norm(x, gains[number], epsilon), dtype)

    def self_attention(x, layer):
        projected = pypto.tensor([TOKENS, qkv.count * SLAB], DT_FP32)
        for slab in pypto.loop(qkv.count):
            projected[0:, slab * SLAB :] = qkv.times(x, layer, slab)

        rotated = pypto.tensor([TOKENS, (heads + kv_heads) * dim], dtype)
        for at in pypto.loop(0, rotated.shape[1], dim):
            rotate(rows(projected, count, dim, at), cos, sin, rotated, at)
        for h in pypto.loop(kv_heads):
            k = rows(rotated, count, dim, (heads + h) * dim)
            v = pypto.cast(rows(projected, count, dim, (heads + kv_heads + h) * dim), dtype)
            first = pypto.full([1, 1], (layer * kv_heads + h) * capacity, DT_INT32)
            pypto.scatter_update(keys, -2, rows(slots, count) + first, k)
            pypto.scatter_update(values, -2, rows(slots, count) + first, v)

        queries = rows(rotated, count, heads * dim)
        mixed = pypto.tensor([TOKENS, heads * dim], dtype)
        for task in pypto.loop(runs.shape[0] * kv_heads, parallel=True):
            run, h = task // kv_heads, task % kv_heads
            start, size, sequence = runs[run, 0], runs[run, 1], runs[run, 2]
            # The heads that share a KV head become neighbouring rows: one matmul serves them all.
            width, height, live = group * dim, QUERIES * group, size * group
            q = pypto.view(queries, [QUERIES, width], [start, h * width], valid_shape=[size, width])
            q = pypto.reshape(q, [height, dim], valid_shape=[live, dim])
            own = pypto.view(row_positions, [height, 1], [start * group, 0], valid_shape=[live, 1])

            def page_row(j, h=h, sequence=sequence):
                return (layer * kv_heads + h) * capacity + block_table[sequence, j] * PAGE

            result = attend(q, own, positions[start, 0] + size, keys, values, page_row)
            result = pypto.reshape(result, [QUERIES, width], valid_shape=[size, width])
            mixed[start:, h * width :] = pypto.cast(result, dtype)
        return rows(mixed, count)

    def gated(x, layer):
        activation = pypto.tensor([TOKENS, gate.count * SLAB], dtype)
        for slab in pypto.loop(gate.count):
            g, u = gate.times(x, layer, slab), up.times(x, layer, slab)
            activation[0:, slab * SLAB :] = pypto.cast(g * pypto.sigmoid(g) * u, dtype)
        return rows(activation, count, inner)

    angles = pypto.cast(rows(positions, count), DT_FP32) * frequencies
    cos, sin = pypto.cos(angles), pypto.sin(angles)
    row_positions = pypto.expand_clone(rows(positions, count), [TOKENS, group])
    row_positions = pypto.reshape(row_positions, [TOKENS * group, 1])

    stream = pypto.tensor([TOKENS, hidden], DT_FP32)
    for row in pypto.loop(count):
        stream[row:, :] = embedding.column(tokens[row, 0])
    for layer in pypto.loop(layers):
        x = normalised(rows(stream, count), 2 * layer)
        add_product(stream, self_attention(x, layer), out, layer)
        x = normalised(rows(stream, count), 2 * layer + 1)
        add_product(stream, gated(x, layer), down, layer)

    outputs = wanted.shape[0].min(TOKENS)
    picked = pypto.reshape(rows(wanted, outputs), [TOKENS], valid_shape=[outputs])
    x = normalised(pypto.index_select(stream, 0, picked), 2 * layers)
    for slab in pypto.loop(head.count):
        logits[0:, slab * SLAB :] = head.times(x, 0, slab)
    for row in pypto.loop(outputs):
        best[row:, :] = pypto.argmax(logits[row : row + 1, :], -1, keepdim=True)

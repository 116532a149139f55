"""Grouped, quantised and batched products. A peer gets weights in the layout that it prefers."""

import torch
import torch.nn.functional as F

import torch_npu
from benchmarks.npu_operators.case import Case

ROWS = {"decode": 4, "prefill": 512}
WIDTH = 4096
ROUTED = {"decode": 16, "prefill": 1024}
EXPERTS, HIDDEN, INNER = 16, 2048, 1024
E4M3, E8M0 = torch.float8_e4m3fn, torch.float8_e8m0fnu
FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])


def _codes(*shape):
    return torch.randint(-127, 128, shape, dtype=torch.int8)


def _scales(*shape):
    return (torch.rand(shape) + 0.5) / 1024


def _sizes(size):
    """Some experts are far more popular than others."""
    popularity = torch.arange(1.0, EXPERTS + 1)
    return popularity.multinomial(ROUTED[size], True).bincount(minlength=EXPERTS)


def _grouped(x, w, sizes, group_type=0, **options):
    common = {"group_list_type": 1, "group_type": group_type, "split_item": 3}
    return torch_npu.npu_grouped_matmul([x], [w], group_list=sizes, **common, **options)[0]


def _each(sizes, product, *by_rows):
    """`product(g, *runs)` for the groups that have rows."""
    runs = zip(*(x.split(sizes) for x in by_rows))
    return torch.cat([product(g, *run) for g, run in enumerate(runs) if sizes[g]])


def grouped_matmul(size, dtype, is_transposed=False):
    x, sizes = torch.randn(ROUTED[size], HIDDEN, dtype=dtype), _sizes(size)
    w = torch.randn(EXPERTS, HIDDEN, INNER, dtype=dtype)
    flipped, listed, ends = w.mT.contiguous().mT, sizes.tolist(), sizes.cumsum(0).int()

    def loop(x, w, _):
        return _each(listed, lambda g, rows: rows @ w[g], x)

    peers = {
        "loop": lambda x, *_: loop(x, w, None),
        "linear": lambda x, *_: loop(x, flipped, None),
        "_grouped_mm": lambda x, *_: torch._grouped_mm(x, flipped, ends),
    }
    return Case((x, flipped if is_transposed else w, sizes), _grouped, peers, loop)


def grouped_matmul_transposed(size, dtype):
    return grouped_matmul(size, dtype, is_transposed=True)


def grouped_matmul_along_k(size, dtype):
    x, sizes = torch.randn(ROUTED[size], HIDDEN, dtype=dtype).T, _sizes(size)
    gradient = torch.randn(ROUTED[size], INNER, dtype=dtype)
    listed, ends = sizes.tolist(), sizes.cumsum(0).int()

    def loop(x, y, _):
        out = x.new_empty(EXPERTS, HIDDEN, INNER)
        for a, b, into in zip(x.split(listed, 1), y.split(listed), out):
            torch.mm(a, b, out=into)
        return out

    peers = {"loop": loop, "_grouped_mm": lambda x, y, _: torch._grouped_mm(x, y, ends)}
    return Case((x, gradient, sizes), lambda *given: _grouped(*given, group_type=2), peers, None)


def grouped_matmul_w8a8(size, dtype):
    x, w, sizes = _codes(ROUTED[size], HIDDEN), _codes(EXPERTS, HIDDEN, INNER), _sizes(size)
    flipped, listed = w.mT.contiguous().mT, sizes.tolist()

    def ours(x, w, sizes, scale, tokens):
        return _grouped(x, w, sizes, scale=[scale], per_token_scale=[tokens], output_dtype=dtype)

    def loop(x, w, _, scale, tokens):
        def product(g, rows, own):
            return (torch._int_mm(rows, w[g]) * scale[g] * own[:, None]).to(dtype)

        return _each(listed, product, x, tokens)

    arguments = x, w, sizes, _scales(EXPERTS, INNER), _scales(ROUTED[size])
    peers = {"_int_mm": loop, "_int_mm.T": lambda x, _, *rest: loop(x, flipped, *rest)}
    return Case(arguments, ours, peers, loop)


def grouped_matmul_w8a16(size, dtype):
    x, sizes = torch.randn(ROUTED[size], HIDDEN, dtype=dtype), _sizes(size)
    w, scale = _codes(EXPERTS, HIDDEN, INNER), _scales(EXPERTS, INNER).to(dtype)
    stored, listed = w.mT.contiguous(), sizes.tolist()

    def ours(x, w, sizes, scale):
        return _grouped(x, w, sizes, antiquant_scale=[scale])

    def loop(x, w, _, scale):
        return _each(listed, lambda g, rows: rows @ (w[g] * scale[g]), x)

    def packed(x, *_):
        return _each(
            listed, lambda g, rows: torch._weight_int8pack_mm(rows, stored[g], scale[g]), x
        )

    peers = {"loop": loop} | ({"int8pack": packed} if size == "decode" else {})
    return Case((x, w, sizes, scale), ours, peers, loop)


def _quant_matmul(x, w, scale, tokens, dtype, **options):
    options |= {"pertoken_scale": tokens, "output_dtype": dtype}
    return torch_npu.npu_quant_matmul(x, w, scale, **options)


def _int_mm(x, w, scale, tokens, dtype):
    return (torch._int_mm(x, w) * scale * tokens[:, None]).to(dtype)


def quant_matmul(size, dtype, is_transposed=False):
    x, w = _codes(ROWS[size], WIDTH), _codes(WIDTH, WIDTH)
    flipped = w.T.contiguous().T
    arguments = x, flipped if is_transposed else w, _scales(WIDTH), _scales(ROWS[size]), dtype
    peers = {
        "_int_mm": lambda x, _, *rest: _int_mm(x, w, *rest),
        "_int_mm.T": lambda x, _, *rest: _int_mm(x, flipped, *rest),
    }
    return Case(arguments, _quant_matmul, peers, _int_mm)


def quant_matmul_transposed(size, dtype):
    return quant_matmul(size, dtype, is_transposed=True)


def quant_matmul_int4(size, dtype):
    x, w = (_codes(rows, WIDTH // 2).view(torch.int32) for rows in (ROWS[size], WIDTH))

    def unpacked(words):
        pairs = words.view(torch.int8)
        return torch.stack([pairs << 4 >> 4, pairs >> 4], -1).flatten(1)

    def formula(x, w, *rest):
        return _int_mm(unpacked(x), unpacked(w.T).T, *rest)

    arguments = x, w.T, _scales(WIDTH), _scales(ROWS[size]), dtype
    return Case(arguments, _quant_matmul, {"_int_mm": formula}, formula)


def _mx(size, dtype, draw, decoded, **options):
    x, w = draw(ROWS[size]), draw(WIDTH)
    rows, columns = (
        torch.randint(122, 126, (n, WIDTH // 64, 2), dtype=torch.uint8) for n in (len(x), WIDTH)
    )

    def scaled(codes, powers):
        factors = powers.view(E8M0).bfloat16().view(len(codes), -1, 1)
        return (decoded(codes).view(len(codes), -1, 32) * factors).flatten(1)

    def formula(x, w, scale, tokens, dtype):
        return F.linear(scaled(x, tokens), scaled(w.T, scale.transpose(0, 1))).to(dtype)

    def ours(*arguments):
        return _quant_matmul(*arguments, group_sizes=[1, 1, 32], **options)

    return Case((x, w.T, columns.transpose(0, 1), rows, dtype), ours, {"formula": formula}, formula)


def quant_matmul_mxfp8(size, dtype):
    return _mx(size, dtype, lambda rows: torch.randn(rows, WIDTH).to(E4M3), torch.Tensor.bfloat16)


def quant_matmul_mxfp4(size, dtype):
    def decoded(pairs):
        return FP4.bfloat16()[torch.stack([pairs & 15, pairs >> 4], -1).int()]

    types = dict.fromkeys(["x1_dtype", "x2_dtype"], torch_npu.float4_e2m1fn_x2)
    return _mx(size, dtype, lambda n: _codes(n, WIDTH // 2).view(torch.uint8), decoded, **types)


def transpose_batchmatmul(size, dtype):
    """The values of latent attention, projected for each head."""
    x, w = torch.randn(32, ROWS[size], 512, dtype=dtype), torch.randn(32, 512, 128, dtype=dtype)

    def formula(x, w):
        return torch.bmm(x, w).transpose(0, 1).contiguous()

    return Case((x, w), torch_npu.npu_transpose_batchmatmul, {"bmm": formula}, formula)


CASES = [
    *(grouped_matmul, grouped_matmul_transposed, grouped_matmul_along_k),
    *(grouped_matmul_w8a8, grouped_matmul_w8a16),
    *(quant_matmul, quant_matmul_transposed, quant_matmul_int4),
    *(quant_matmul_mxfp8, quant_matmul_mxfp4, transpose_batchmatmul),
]

"""Rotary embedding, against its formulas in FP64."""

import pytest
import torch
from npu.operators import checks
from npu.operators.checks import draw
from npu.operators.rotations import rotated, unzipped

import torch_npu

BF16 = torch.bfloat16


@pytest.mark.parametrize(
    ("shape", "table", "mode", "strided"),
    checks.sample(
        2,
        [
            ((2, 5, 3, 40), (1, 5, 1, 40), "half", False),
            ((2, 3, 5, 40), (2, 1, 5, 40), "interleave", True),
            ((0, 5, 3, 40), (1, 5, 1, 40), "half", False),
            ((2, 3, 70, 6), (70, 6), "half", True),
            ((7, 3, 8), (7, 3, 8), "interleave", False),
            ((4, 2), (2,), "half", False),
            ((4, 8), (4, 1), "half", False),
        ],
    ),
)
def test_rotary_mul_and_its_gradients(shape, table, mode, strided, dtype):
    given = [draw(*n, dtype=dtype, strided=strided).requires_grad_() for n in (shape, table, table)]
    ours, wide = checks.to("npu", given), checks.wide(given)
    y, exact = torch_npu.npu_rotary_mul(*ours, mode), rotated(*wide, mode)
    assert y.is_contiguous()
    checks.close(y, exact, dtype)
    for got, want in zip(checks.gradients(y, ours), checks.gradients(exact, wide), strict=True):
        checks.close(got, want, dtype)


@checks.slow
def test_a_transposed_slice_with_constant_tables_in_fp32():
    qkv, cos, sin = draw(2, 5, 9, 16, dtype=BF16).requires_grad_(), draw(5, 16), draw(5, 16)
    wide = checks.wide(qkv)
    y = torch_npu.npu_rotary_mul(input=qkv[:, :, 3:6].transpose(1, 2), r1=cos, r2=sin)
    exact = rotated(wide[:, :, 3:6].transpose(1, 2), cos, sin)
    checks.close(y, exact, BF16)
    checks.close(*checks.gradients(y, qkv), *checks.gradients(exact, wide), BF16)


@pytest.mark.parametrize(
    ("batch", "length", "strided"), checks.sample(1, [(2, 5, True), (2, 1, False), (0, 5, True)])
)
def test_interleave_rope(batch, length, strided, dtype):
    x = draw(batch, 3, 5, 64, dtype=dtype, strided=strided)
    cos, sin = (draw(batch, 1, length, 64, dtype=dtype) for _ in range(2))
    y = torch_npu.npu_interleave_rope(*checks.to("npu", (x, cos, sin)))
    checks.close(y, rotated(unzipped(x.double()), cos, sin), dtype)


@pytest.mark.parametrize(
    ("layout", "lengths", "mode"),
    checks.sample(
        1,
        [
            ("BSND", (2, 37), "half"),
            ("TND", (5,), "interleave"),
            ("BNSD", (2, 5), "half"),
            ("BSH", (1, 0), "half"),
        ],
    ),
)
def test_the_query_and_key_of_a_fused_projection_turn_in_place(layout, lengths, mode, dtype):
    qkv = draw(*lengths, 8, 48, dtype=dtype)
    cos, sin = (draw(*lengths, 1, 48, dtype=dtype) for _ in range(2))
    exact = qkv.double()
    exact[..., :6, :] = rotated(exact[..., :6, :], cos, sin, mode)
    qkv, cos, sin = checks.to("npu", (qkv, cos, sin))
    given = qkv[..., :4, :], qkv[..., 4:6, :], cos, sin
    given = [x.transpose(1, 2) for x in given] if layout == "BNSD" else given
    query, key = torch_npu.npu_apply_rotary_pos_emb(*given, layout=layout, rotary_mode=mode)
    assert query is given[0] and key is given[1]
    checks.close(qkv, exact, dtype)


def arguments(batch, length, trains=False):
    shapes = (batch, length, 3, 40), (batch, length, 2, 40), *[(1, length, 1, 40)] * 2
    return [draw(*shape, dtype=BF16).requires_grad_(trains) for shape in shapes]


def layer(query, key, cos, sin):
    query, key = torch_npu.npu_apply_rotary_pos_emb(query, key, cos, sin)
    return torch_npu.npu_rotary_mul(query, cos, sin), torch_npu.npu_interleave_rope(key, cos, sin)


def test_lengths_compile_nothing():
    layer(*arguments(2, 5))
    with checks.no_compilation():
        for lengths in (3, 300), (1, 1), (1, 9), (4, 1), (2, 0):
            layer(*arguments(*lengths))


@checks.slow
def test_opcheck():
    query, key, cos, sin = arguments(2, 5)
    checks.opcheck(torch_npu.npu_interleave_rope, query, cos, sin)
    checks.opcheck(torch_npu.npu_apply_rotary_pos_emb, query, key, cos, sin)
    checks.opcheck(torch_npu.npu_rotary_mul, *arguments(2, 5, trains=True)[1:])


def test_graphs():
    def fused(qkv, cos, sin):
        return layer(qkv[:, :, :3], qkv[:, :, 3:5], cos, sin)

    checks.compiles(layer, *arguments(2, 5), dynamic=True)
    checks.compiles(fused, draw(2, 5, 7, 40, dtype=BF16), *arguments(2, 5)[2:])
    checks.replays(layer, arguments(2, 5), arguments(2, 5))


def test_what_is_left_out_or_wrong():
    query, key, cos, sin = arguments(2, 5)
    with pytest.raises(NotImplementedError, match=r"npu_rotary_mul.*'rotate'"):
        torch_npu.npu_rotary_mul(query, cos, sin, rotate=torch.eye(40))
    with pytest.raises(NotImplementedError, match=r"npu_apply_rotary_pos_emb.*quarter"):
        torch_npu.npu_apply_rotary_pos_emb(query, key, cos, sin, rotary_mode="quarter")
    with pytest.raises(RuntimeError, match=r"^npu_apply_rotary_pos_emb: .*'SD'"):
        torch_npu.npu_apply_rotary_pos_emb(query, key, cos, sin, "SD")
    with pytest.raises(RuntimeError, match=r"^npu_rotary_mul: .*'third'"):
        torch_npu.npu_rotary_mul(query, cos, sin, "third")
    for name in "npu_rotary_mul", "npu_interleave_rope":
        with pytest.raises(RuntimeError, match=f"^{name}: the last axis must be even"):
            getattr(torch_npu, name)(*torch.ones(3, 1, 1, 2, 7))
        with pytest.raises(RuntimeError, match=f"^{name}: "):
            getattr(torch_npu, name)(query, cos[:, :4], sin[:, :4])
    before = query.clone()
    with pytest.raises(RuntimeError, match=r"^npu_apply_rotary_pos_emb: "):
        torch_npu.npu_apply_rotary_pos_emb(query, key[:, :4], cos, sin)
    assert torch.equal(query, before)

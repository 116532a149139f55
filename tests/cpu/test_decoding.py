"""Codes that are taken out of integers, looked up and rounded, however a program spells that."""

import pytest
import torch
from cpu.techniques import is_wide, lanes, techniques
from generator.memory import guarded

import pypto
from pypto import DT_BF16, DT_FP16, DT_FP32, DT_INT8, DT_INT32, CastMode, Tensor, _tuning
from pypto import bitwise_and as masked
from pypto import bitwise_left_shift as left
from pypto import bitwise_right_shift as right

EVERY_BYTE = torch.arange(256)
SPELLINGS = (
    lambda x: pypto.floor_div(x, 16),
    lambda x: x - pypto.floor_div(x, 16) * 16 - 8,
    lambda x: pypto.fmod(x, 4),
    lambda x: pypto.remainder(x, 12),
    lambda x: pypto.cast(x / 8, DT_INT32, CastMode.CAST_FLOOR),
    lambda x: pypto.cast(x / 8, DT_INT32, CastMode.CAST_TRUNC),
)


def whole(*shape):
    return torch.randint(-4, 5, shape).float()


@pytest.mark.parametrize("stored", [torch.uint8, torch.int8], ids=str)
@pytest.mark.parametrize("dtype", [DT_FP32, DT_FP16, DT_INT32], ids=str)
def test_arithmetic_on_every_byte(backend, stored, dtype):
    """Truncation and `fmod` give no bit field of a signed byte, and a divisor of 12 gives none."""

    @pypto.jit
    def kernel(data: Tensor(), out: Tensor()):
        for k, spelling in enumerate(SPELLINGS):
            out[k : k + 1, :] = pypto.cast(spelling(pypto.cast(data[k : k + 1, :], dtype)), DT_FP32)

    data, out = EVERY_BYTE.to(stored)[None], torch.empty(6, 256)
    with techniques() as used:
        kernel(data.repeat(6, 1), out)
    x = data.float()
    wanted = [x // 16, x % 16 - 8, x.fmod(4), x % 12, x // 8, (x / 8).trunc()]
    assert torch.equal(out, torch.cat(wanted))
    assert backend != "cpu" or "bit field" in used


def test_a_bit_field_keeps_the_sign_of_a_zero(backend):
    @pypto.jit
    def kernel(data: Tensor(), out: Tensor()):
        out[:] = pypto.fmod(pypto.cast(data, DT_FP32) * -1.0, 16.0) + pypto.full(
            [256], -0.0, DT_FP32
        )

    kernel(EVERY_BYTE.byte(), out := torch.empty(256))
    assert out.signbit().all()


def by_masks(w, starts, bits, width):
    return pypto.concat(
        [masked(right(w, k), 2**bits - 1) for k in range(0, width - bits + 1, bits)], 2
    )


def with_signs(w, starts, bits, width):
    return pypto.concat(
        [right(left(w, k), width - bits) for k in range(width - bits, -1, -bits)], 2
    )


def by_arange(w, starts, bits, width):
    starts = pypto.cast(pypto.arange(0, width - bits + 1, bits), w.dtype)
    return by_given_shifts(w, starts, bits, width)


def by_given_shifts(w, starts, bits, width):
    return masked(right(w, pypto.reshape(starts, [1, 1, -1])), 2**bits - 1)


@pytest.mark.parametrize(
    ("decode", "stored", "bits", "dtype", "is_in_bytes"),
    [
        (by_masks, torch.int16, 4, DT_FP32, True),
        (by_masks, torch.int32, 2, DT_INT8, True),
        (by_masks, torch.int32, 3, DT_BF16, False),
        (with_signs, torch.int32, 4, DT_INT8, True),
        (with_signs, torch.int32, 8, DT_FP32, True),
        (by_arange, torch.int64, 4, DT_BF16, True),
        (by_arange, torch.int32, 3, DT_FP32, False),
        (by_given_shifts, torch.int32, 4, DT_FP32, False),
    ],
)
def test_codes_in_words(decode, stored, bits, dtype, is_in_bytes):
    width = 8 * stored.itemsize

    @pypto.jit
    def kernel(x: Tensor(), w: Tensor(), starts: Tensor(), out: Tensor()):
        codes = decode(pypto.unsqueeze(w, 2), starts, bits, width)
        b = pypto.cast(pypto.reshape(codes, [w.shape[0], -1]) - 3 * (bits < 8), dtype)
        out[:] = pypto.matmul(pypto.cast(x, dtype), b, out.dtype, b_trans=True)

    w = torch.randint(0, 256, (21, 40 * stored.itemsize), dtype=torch.uint8).view(stored)
    starts = torch.arange(0, width - bits + 1, bits)
    codes = w.long()[..., None] >> starts & 2**bits - 1
    if decode is with_signs:
        codes -= codes >> bits - 1 << bits
    weights = codes.flatten(1) - 3 * (bits < 8)
    x = whole(2, weights.shape[1])
    out = torch.empty(2, 21, dtype=torch.int32 if dtype == DT_INT8 else torch.float32)
    with techniques() as used:
        kernel(x, guarded(w, at_end=True), starts.to(stored), out)
    assert torch.equal(out.long(), x.long() @ weights.T)
    assert "along K" in used and ("words as bytes" in used) == is_in_bytes


def test_a_weight_that_reuses_its_parts_compiles():
    """Each step doubles the paths through the expression, which must not be walked one by one."""

    @pypto.jit
    def kernel(x: Tensor(), w: Tensor(), out: Tensor()):
        b = pypto.cast(by_masks(pypto.unsqueeze(w, 2), None, 4, 32), DT_FP32)
        for _ in range(30):
            b = pypto.maximum(b, b)
        out[:] = pypto.matmul(x, pypto.reshape(b, [4, -1]), DT_FP32, b_trans=True)

    kernel(torch.ones(1, 128), torch.full((4, 16), 0x1234).int(), out := torch.empty(1, 4))
    assert out.eq(160).all()


def rounding_kernel(dtype, transposed):
    @pypto.jit
    def kernel(x: Tensor(), codes: Tensor(), scales: Tensor(), out: Tensor()):
        b = pypto.cast(pypto.cast(pypto.cast(codes, DT_FP32) * scales, DT_BF16), dtype)
        out[:] = pypto.matmul(pypto.cast(x, dtype), b, DT_FP32, b_trans=transposed)

    return kernel


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("rows", [1, 6])
def test_weights_round_to_bf16_whatever_their_size(monkeypatch, transposed, rows):
    """A scale of 3 or 5 makes many ties. Each sum is exact, unless it is not finite."""
    monkeypatch.setenv("PYPTO_CPU", "avx2")
    kernel, near = rounding_kernel(DT_BF16, transposed), 2**20 if rows == 1 else 512
    codes, x = torch.randint(-128, 128, (72, 256), dtype=torch.int8), whole(rows, 256) * 2.0**-20
    codes[71] = 1
    unusual = torch.full((72, 256), 5.0)
    unusual[[1, 33]], unusual[71] = 3 * 2.0**112, torch.finfo(torch.bfloat16).max
    unusual[5, 3], unusual[40, 130], unusual[41, 255] = torch.inf, -torch.inf, torch.nan
    with _tuning.tuned(small_weights=0, near_bytes=near), techniques() as used:
        for scales in torch.full((72, 256), 3.0), unusual:
            b = [y if transposed else y.T.contiguous() for y in (codes, scales)]
            kernel(x, *b, out := torch.empty(rows, 72))
            wanted = x.double() @ (codes * scales).bfloat16().double().T
            torch.testing.assert_close(out, wanted.float(), rtol=0, atol=0, equal_nan=True)
    assert not is_wide() or ("hasty rounding" in used and ("passes" in used) == (rows > 1))


def test_a_product_in_fp32_rounds_subnormal_weights_exactly():
    codes, scales = torch.ones(16, 64, dtype=torch.int8), torch.full((16, 64), 5 * 2.0**-135)
    x, out = torch.full((1, 64), 2.0**100), torch.empty(1, 16)
    rounding_kernel(DT_FP32, transposed=True)(x, codes, scales, out)
    assert torch.equal(out, x @ scales.bfloat16().float().T)


@pytest.mark.parametrize("cpu", ["native", "avx2"])
@pytest.mark.parametrize(
    ("dtype", "index", "entries"),
    [
        (torch.float32, torch.int32, 16),
        (torch.int32, torch.int64, 3),
        (torch.bfloat16, torch.int32, 11),
        (torch.int8, torch.int64, 7),
    ],
)
def test_a_short_table_is_read_no_further_than_its_end(monkeypatch, cpu, dtype, index, entries):
    monkeypatch.setenv("PYPTO_CPU", cpu)

    @pypto.jit
    def kernel(tables: Tensor(), places: Tensor(), out: Tensor()):
        out[:] = pypto.gather(tables, 1, places)

    tables = guarded(torch.randint(-99, 99, (3, entries)).to(dtype), at_end=True)
    places, out = torch.randint(0, entries, (3, 75)), torch.empty(3, 75, dtype=dtype)
    with techniques() as used:
        kernel(tables, places.to(index), out)
    assert torch.equal(out, tables.gather(1, places))
    assert "short lookup" in used or not is_wide() or (dtype.itemsize < 4 and lanes() < 16)


@pytest.mark.parametrize("cpu", ["native", "avx2", "baseline"])
def test_two_lanes_gather_by_masked_indices(monkeypatch, cpu):
    """With codes of 16 bits, LLVM once lost a mask, and read far beyond the table."""
    monkeypatch.setenv("PYPTO_CPU", cpu)

    @pypto.jit
    def kernel(table: Tensor(), codes: Tensor(), out: Tensor()):
        for k in range(2):
            places = pypto.cast(masked(right(codes, 4 * k), 15), DT_INT32)
            out[2 * k : 2 * k + 2] = pypto.gather(table, 0, places)

    table, codes = guarded(torch.arange(16.0), at_end=True), torch.tensor([0x7A, 0x53]).short()
    kernel(table, codes, out := torch.empty(4))
    assert out.tolist() == [10, 3, 7, 5]


def test_a_rare_branch_is_taken_for_any_of_more_than_64_lanes():
    @pypto.jit
    def kernel(x: Tensor(), w: Tensor(), out: Tensor()):
        b = pypto.cast(pypto.fmod(pypto.cast(w, DT_FP32), 100.0), DT_INT8)
        out[:] = pypto.matmul(x, b, DT_INT32, b_trans=True)

    x, w = torch.ones(1, 256, dtype=torch.int8), torch.randint(0, 999, (8, 256), dtype=torch.int32)
    w[3, 255] = 2**30
    kernel(x, w, out := torch.empty(1, 8, dtype=torch.int32))
    assert torch.equal(out[0].long(), w.fmod(100).sum(1))


@pytest.mark.parametrize("starts", [(0, 3), (3, 0), (0, 2), (1, 4)], ids=str)
@pytest.mark.parametrize("live", [None, 4])
def test_windows_give_their_tile_back_only_if_they_cover_it_in_order(backend, starts, live):
    """The back ends share this simplification, so the generator cannot check it."""

    @pypto.jit
    def kernel(x: Tensor(), out: Tensor()):
        tile = pypto.view(x, [2, 6], [0, 0], valid_shape=[2, live or 6]) + 1.0
        out[:] = pypto.concat([pypto.view(tile, [2, 3], [0, k]) for k in starts], 1)

    x, out = whole(2, 6), torch.full((2, 6), torch.nan)
    with techniques() as used:
        kernel(x, out)
    padded = torch.cat([x[:, :live] + 1, torch.zeros(2, 3)], 1)
    assert torch.equal(out, torch.cat([padded[:, k : k + 3] for k in starts], 1))
    assert ("rejoined" in used) == (starts == (0, 3) and not live)


@pytest.mark.parametrize("dtype", [DT_FP32, DT_INT8], ids=str)
def test_codes_along_n_may_end_inside_a_byte(dtype):
    @pypto.jit
    def kernel(x: Tensor(), w: Tensor(), live: Tensor(), out: Tensor()):
        w = pypto.view(w, [64, 48], [0, 0], valid_shape=[64, (live[0] + 1) // 2])
        codes = by_masks(pypto.unsqueeze(w, 2), None, 4, 8)
        codes = pypto.reshape(codes, [64, 96], valid_shape=[64, live[0]])
        b = pypto.cast(pypto.cast(codes, DT_INT32) - 8, dtype)
        out[0:, 0:] = pypto.matmul(pypto.cast(x, dtype), b, out.dtype)

    x, w = whole(2, 64), guarded(torch.randint(0, 256, (64, 48)).byte(), at_end=True)
    wanted = x @ (torch.stack([w & 15, w >> 4], 2).flatten(1) - 8.0)
    with techniques() as used:
        for live in 96, 71, 1, 0:
            out = torch.ones(2, 96, dtype=torch.int32 if dtype == DT_INT8 else torch.float32)
            kernel(x, w, torch.tensor([live]).int(), out)
            assert (
                torch.equal(out[:, :live].float(), wanted[:, :live]) and out[:, live:].eq(1).all()
            )
    assert "woven totals" in used

"""Nests in which a value has fewer lanes, or lanes along other axes, than its neighbours."""

import pytest
import torch
from generator.memory import guarded

import pypto
from pypto import DT_FP32, DT_INT8, DT_INT32, DT_UINT8, DYNAMIC, Tensor, _tuning


@pytest.mark.parametrize("trailing", [1, 2])
@pytest.mark.parametrize("length", [3, 40])
def test_a_scan_whose_later_axes_have_at_most_one_element(backend, length, trailing):
    """Its totals overwrite each other, and the scanned axis is the only loop that is left."""
    shape, origin = [length, *[1] * trailing], [0] * (1 + trailing)

    @pypto.jit
    def kernel(x: Tensor([DYNAMIC] * len(shape)), out: Tensor(shape)):
        pypto.assemble(pypto.cumsum(pypto.view(x, shape, origin), 0) * 2, origin, out)

    x = torch.randint(-9, 10, shape).float()
    kernel(x, out := torch.empty(shape))
    assert torch.equal(out, x.cumsum(0) * 2)


def test_codes_that_were_just_stored_as_one_number(backend):
    """The number is stored since it is used twice, and the same nest looks its low bits up."""

    @pypto.jit
    def kernel(out: Tensor(), codes: Tensor()):
        numbers = pypto.tensor([27, 17], DT_FP32)
        for _ in pypto.loop(1):
            numbers[0:, 0:] = pypto.full([27, 17], 3.0, DT_FP32)
        whole = pypto.cast(pypto.view(numbers, [27, 17], [0, 0]), DT_INT32)
        out[0:, 0:] = whole
        byte = pypto.cast(pypto.cast(whole * 37, DT_UINT8), DT_INT32)
        low = byte - pypto.floor_div(byte, 4) * 4
        codes[0:, 0:] = (low + whole) * pypto.view(low, [27, 1], [3, 0], valid_shape=[27, 1])

    out, codes = (torch.full((27, 17), 9, dtype=torch.int32) for _ in range(2))
    kernel(out, codes)
    low = 3 * 37 % 4
    assert (out == 3).all()
    assert (codes[:24] == (low + 3) * low).all() and not codes[24:].any()


@pytest.mark.parametrize("cpu", ["native", "avx2"])
def test_prepacked_weights_whose_parts_are_chosen_within_a_word(monkeypatch, cpu):
    monkeypatch.setenv("PYPTO_CPU", cpu)

    @pypto.jit
    def kernel(x: Tensor(), plain: Tensor(), words: Tensor(), scales: Tensor(), out: Tensor()):
        lifted = (pypto.bitwise_left_shift(words, k) for k in range(30, -1, -2))
        codes = pypto.concat([pypto.bitwise_right_shift(x, 30) for x in lifted], 1)
        groups = pypto.reshape(pypto.reshape(codes, [32, 80]), [4, 8, 80]) * scales
        decoded = pypto.cast(pypto.reshape(groups, [32, 80]), DT_INT8)
        out[:] = pypto.matmul(x, pypto.concat([plain, decoded], 0), DT_INT32)

    x, plain = (torch.randint(-9, 10, s, dtype=torch.int8) for s in [(1, 64), (32, 80)])
    words = torch.randint(-(2**31), 2**31, (2, 1, 80), dtype=torch.int32)
    scales = torch.randint(-9, 10, (4, 1, 80), dtype=torch.int32)
    out = torch.empty(1, 80, dtype=torch.int32)
    with _tuning.tuned(small_weights=0):
        kernel(x, pypto.prepack(plain), words, scales, out)
    codes = (words >> torch.arange(0, 32, 2)[:, None] & 3 ^ 2) - 2
    decoded = (codes.reshape(4, 8, 80) * scales).reshape(32, 80)
    assert torch.equal(out.long(), x.long() @ torch.cat([plain.long(), decoded]))


def test_the_last_short_rows_prefetch_gathered_ones():
    """Rows are taken four at a time, and those that are left one at a time."""

    @pypto.jit
    def kernel(table: Tensor(), ids: Tensor(), w: Tensor()):
        for i in pypto.loop(2):
            rows = pypto.index_select(table, 0, pypto.view(ids, [4], [i * 4]))
            table[i * 4 :, 0:] = pypto.sigmoid(pypto.matmul(rows, w, DT_FP32))

    table, ids, w = torch.randn(7, 3), torch.randint(7, (8,), dtype=torch.int32), torch.randn(3, 3)
    wanted = table.clone()
    with _tuning.tuned(prefetched_points=2):
        kernel(table, ids, w)
    for i in 0, 4:
        wanted[i : i + 4] = (wanted[ids[i : i + 4]] @ w).sigmoid()[: 7 - i]
    torch.testing.assert_close(table, wanted)


def test_a_sum_of_gathered_rows_prefetches_at_computed_indices():
    @pypto.jit
    def kernel(table: Tensor(), ids: Tensor([DYNAMIC, 3])):
        rows = (pypto.where(x < 9, x * 2 + 1, -1) for x in ids.unbind(1))
        return sum(table.index_select(0, x) for x in rows) * 2

    table, ids = torch.randint(99, (19, 300)).float(), torch.randint(12, (70, 3))
    wanted = (table[ids.clamp(max=8) * 2 + 1] * (ids < 9)[..., None]).sum(1) * 2
    with _tuning.tuned(block_bytes=4096):
        assert torch.equal(kernel(table, ids), wanted)


def test_a_prefetch_reads_no_gathered_index_after_the_last():
    @pypto.jit
    def kernel(x: Tensor(), table: Tensor(), picks: Tensor(), out: Tensor()):
        for t in pypto.loop(16):
            row = x.index_select(0, table[:, t : t + 1].index_select(0, picks[t : t + 1])[0])
            out[t:] = (row - row.amax(1, keepdim=True)).exp()

    x, table = torch.randn(9, 2048), guarded(torch.randint(9, (4, 16)).int(), at_end=True)
    kernel(x, table, torch.full([17], 3).int(), out := torch.empty(16, 2048))
    torch.testing.assert_close(out, (x - x.amax(1, keepdim=True)).exp()[table[3]])

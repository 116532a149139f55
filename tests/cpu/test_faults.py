"""Faults that kernel compilers are known for, at the level of memory and scheduling."""

import mmap
from contextlib import nullcontext

import pytest
import torch
from generator.memory import guarded

import pypto
from pypto import DYNAMIC, Tensor
from pypto.error import PyptoRtError

FP32 = pypto.DT_FP32


def test_offsets_past_2_to_the_31_and_32(backend):
    rows, width = 2**22 + 8, 1024
    # Untouched pages of a private mapping cost nothing.
    memory = mmap.mmap(-1, rows * width, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    big = torch.frombuffer(memory, dtype=torch.int8).view(rows, width)

    @pypto.jit
    def kernel(big: Tensor([DYNAMIC, width]), at: Tensor(), new: Tensor(), out: Tensor()):
        pypto.scatter_update(big, -2, at, new)
        flat = pypto.reshape(big, [big.shape[0] * width], inplace=True)
        for i in pypto.loop(2):
            big[at[i, 0] + 1 :, :] = pypto.view(big, [1, width], [at[i, 0], 0])
            row = pypto.view(flat, [width], [(at[i, 0] + 1) * width])
            out[i:, :] = pypto.reshape(row, [1, width])

    at = torch.tensor([[2**21 + 3], [2**22 + 3]], dtype=torch.int32)
    new = torch.randint(1, 100, (2, width), dtype=torch.int8)
    out = torch.zeros_like(new)
    kernel(big, at, new, out)
    assert torch.equal(out, new)
    assert torch.equal(big[at[:, 0] + 1], new)
    assert not big[:8].any()


@pytest.mark.parametrize("offset", [-(2**63), -(2**62) - 1, -9, 40, 2**32, 2**61, 2**63 - 1])
@pytest.mark.parametrize("scale", [1, 8, 2**31])
def test_wild_offsets_read_zero_and_write_nothing(backend, offset, scale):
    @pypto.jit
    def kernel(x: Tensor(), at: Tensor(), out: Tensor()):
        row = at[0] * scale + 40 * (at[0] * scale == 0)
        tile = pypto.view(x, [1, 8], [row, 0], valid_shape=[1, 8])
        pypto.assemble(tile + 1.0, [row, 0], x)
        out[:] = pypto.matmul(tile, x[0:8, :], FP32) + tile

    x, out = guarded(torch.ones(40, 8), True), torch.ones(1, 8)
    is_negative = offset * scale & 2**63
    with nullcontext() if is_negative else pytest.raises(PyptoRtError, match="out of range"):
        kernel(x, torch.tensor([offset]), out)
    assert (x == 1).all()
    assert (out == 0).all()


def test_a_product_of_sizes_that_overflows_stays_outside(backend):
    @pypto.jit
    def kernel(x: Tensor([DYNAMIC]), out: Tensor()):
        n = x.shape[0]
        out[:] = pypto.view(x, [4], [n * n * n * n * 2 - n * 2**18], valid_shape=[4])
        out[2:] = pypto.view(x, [2], [n * n * n * n], valid_shape=[2])

    # At this size the fourth power wraps to a negative number.
    x, out = guarded(torch.ones(55109), False), torch.ones(4)
    kernel(x, out)
    assert (out == 0).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("shift", [1, 3])
def test_storage_need_not_be_aligned(backend, dtype, shift):
    """The output is large enough for streaming stores, which do need alignment."""

    @pypto.jit
    def kernel(x: Tensor(), out: Tensor()):
        out[:] = x * 2.0

    x, out = (torch.randn(2050 * 2049 + shift).to(dtype)[shift:].view(2050, -1) for _ in range(2))
    kernel(x, out)
    assert torch.equal(out, x * 2)


def test_one_kernel_serves_separate_equal_and_overlapping_arguments(backend):
    @pypto.jit
    def kernel(x: Tensor(), out: Tensor()):
        for row in pypto.loop(0, 512, 8):
            out[row:, :] = pypto.transpose(pypto.reshape(x[row : row + 8, :], [512, 8]), 0, 1) + 1.0

    for shift in 512, 0, 3, 512, 0:
        memory = torch.randn(1024, 512)
        wanted = memory.clone()
        for row in range(0, 512, 8):
            wanted[shift + row :][:8] = wanted[row : row + 8].reshape(512, 8).T + 1
        kernel(memory[:512], memory[shift : shift + 512])
        assert torch.equal(memory, wanted)


def test_a_dependent_loop_runs_in_order(backend):
    @pypto.jit
    def kernel(x: Tensor()):
        for row in pypto.loop(1, x.shape[0]):
            x[row:, :] = x[row : row + 1, :] + x[row - 1 : row, :]

    x = torch.randint(-5, 5, (256, 8192)).float()
    wanted = x.cumsum(0)
    kernel(x)
    assert torch.equal(x, wanted)


def test_overlapping_adds_of_a_parallel_loop_all_land(backend):
    @pypto.jit(runtime_options={"device_sched_parallelism": 2})
    def kernel(x: Tensor(), out: Tensor()):
        for row in pypto.loop(x.shape[0], parallel=True):
            pypto.atomic_add(x[row : row + 1, :], [0, 0], out)

    x, out = torch.randint(-5, 5, (256, 8192)).float(), torch.zeros(1, 8192)
    kernel(x, out)
    assert torch.equal(out, x.sum(0, True))


@pytest.mark.parametrize(
    "formula",
    [
        lambda x: x * 0.0,
        lambda x: x + 0.0,
        lambda x: x - x,
        lambda x: x / x,
        lambda x: x + 1e8 - 1e8,
        lambda x: x * 1e30 * 1e-30,
        lambda x: x / 3.0,
        lambda x: x * x - x * x,
    ],
)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_nothing_is_folded_that_would_change_a_value(backend, formula):
    @pypto.jit
    def kernel(x: Tensor(), out: Tensor()):
        out[:] = formula(x)

    x = torch.tensor([0.0, -0.0, torch.inf, -torch.inf, torch.nan, 1e-42, -1.1, 5.0, 3e20])
    out, wanted = torch.empty(9), torch.from_numpy(formula(x.numpy()))
    kernel(x, out)
    assert torch.equal(out.isnan(), wanted.isnan())
    assert torch.equal(out.nan_to_num().view(torch.int32), wanted.nan_to_num().view(torch.int32))


def test_an_axis_may_be_empty(backend):
    @pypto.jit
    def kernel(x: Tensor([DYNAMIC, 4]), out: Tensor()):
        out[:] = pypto.sum(pypto.view(x, [8, 4], [0, 0]), 0)

    out = torch.ones(4)
    kernel(torch.empty(0, 4), out)
    assert torch.equal(out, torch.zeros(4))


def test_a_local_too_large_for_memory_is_an_error():
    @pypto.jit
    def kernel(size: Tensor(), out: Tensor()):
        scratch = pypto.tensor([size[0], size[0]], FP32)
        scratch[1:, 0:] = out
        out[:] = scratch[0:2, 0:2]

    out = torch.ones(2, 2)
    with pytest.raises(pypto.error.PyptoError, match="not enough memory"):
        kernel(torch.tensor([2**32]), out)
    kernel(torch.tensor([5]), out)
    assert out.tolist() == [[0, 0], [1, 1]]


def test_a_large_output_stored_during_a_column_sum_needs_no_alignment(backend):
    @pypto.jit
    def kernel(x: Tensor(), out: Tensor(), total: Tensor()):
        doubled = x * 2.0
        out[:] = doubled
        total[:] = pypto.sum(doubled, 0)

    x, total = torch.randint(-9, 9, (1100, 2049)).float(), torch.empty(2049)
    kernel(x, out := torch.empty_like(x), total)
    assert torch.equal(out, 2 * x)
    assert torch.equal(total, 2 * x.sum(0))


@pytest.mark.parametrize("half", [pypto.DT_BF16, pypto.DT_FP16])
@pytest.mark.parametrize(("present", "width"), [(1, 16), (17, 33), (33, 64)])
def test_narrowing_a_view_whose_padding_is_known_while_compiling(backend, half, present, width):
    @pypto.jit
    def kernel(x: Tensor(), out: Tensor()):
        narrow = pypto.cast(pypto.view(x, [1, width], [0, 0]), half)
        out[0:, 0:] = pypto.concat([narrow, narrow], 1)

    x = torch.randn(1, present)
    out = torch.ones(1, 2 * width, dtype=torch.bfloat16 if half == pypto.DT_BF16 else torch.float16)
    kernel(x, out)
    assert torch.equal(out[:, :present], x.to(out.dtype))

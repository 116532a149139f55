"""Parameters of 4-bit types are read and written in place. NumPy on the codes is the oracle."""

import numpy as np
import pytest
import torch

import pypto
from pypto import DT_FP4_E2M1, DT_INT4, DT_INT8, DYNAMIC, Tensor, loop
from pypto.runtime.kernel import Kernel
from pypto.tools.checker import check

pytestmark = pytest.mark.usefixtures("backend")


def unpacked(data):
    return np.stack([data.numpy() & 15, data.numpy() >> 4], -1).reshape(*data.shape[:-1], -1)


def packed(codes):
    return torch.from_numpy(codes[..., 0::2] | codes[..., 1::2] << 4)


def random_codes(*shape):
    return torch.randint(16, shape, dtype=torch.uint8).numpy()


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def fp4(*shape):
    return Tensor(list(shape), DT_FP4_E2M1)


def copy_box(source, start, target, place, shape):
    """What a view and a store do: outside is zero, and writing there does nothing."""
    for i, j in np.ndindex(*shape):
        (a, b), (c, d) = np.add(start, (i, j)), np.add(place, (i, j))
        is_valid = a < source.shape[0] and b < source.shape[1]
        if is_valid and 0 <= c < target.shape[0] and 0 <= d < target.shape[1]:
            target[c, d] = source[a, b] if min(a, b) >= 0 else 0


@pytest.mark.parametrize("layout", [(6, 10), (4, 15)], ids=["whole rows", "odd rows"])
@pytest.mark.parametrize("width", [4, 5])
def test_boxes_at_any_offsets_keep_their_neighbours(layout, width):
    @pypto.jit
    def kernel(x: fp4(6, 10), at: Tensor(), y: fp4(6, 10)):
        source, target = (pypto.reshape(t, layout, inplace=True) for t in (x, y))
        pypto.assemble(pypto.view(source, [2, width], [at[0], at[1]]), [at[2], at[3]], target)

    for left, to in [(k % 13, k * 5 % 12) for k in range(39)]:
        x, y = random_codes(*layout), random_codes(*layout)
        at = (left % 4, left - 3, to % 5 - 1, to - 3)
        kernel(packed(x.reshape(6, 10)), ints(*at), result := packed(y.reshape(6, 10)))
        copy_box(x, at[:2], y, at[2:], (2, width))
        assert np.array_equal(unpacked(result).reshape(layout), y), at


@pytest.mark.parametrize("step", [3, 4])
def test_tiles_of_a_parallel_loop_may_share_bytes(step):
    @pypto.jit
    def kernel(x: fp4(64, DYNAMIC), y: fp4(64, DYNAMIC)):
        for i in loop(pypto.ceildiv(x.shape[1], step), parallel=True):
            y[0:, i * step :] = pypto.view(x, [64, step], [0, i * step])

    for length in 2, 10, 1022:
        x = packed(random_codes(64, length))
        kernel(x, y := packed(random_codes(64, length)))
        assert torch.equal(x, y)


def test_a_dynamic_tensor_is_copied_whole():
    @pypto.jit
    def kernel(x: fp4(DYNAMIC, 6), y: fp4(DYNAMIC, 6), z: fp4(DYNAMIC, DYNAMIC)):
        y[:] = x
        z[:] = y

    x, y, z = (packed(random_codes(3, 6)) for _ in range(3))
    kernel(x, y, z)
    assert torch.equal(y, x) and torch.equal(z, x)


def test_an_odd_row_of_int4_ends_with_a_nibble_that_stays():
    @pypto.jit
    def kernel(x: Tensor([2, DYNAMIC], DT_INT4), y: Tensor([2, DYNAMIC], DT_INT4)):
        y[0:, 0:] = pypto.view(x, [2, 8], [0, 0])

    for length in 5, 6, 7:
        # An INT4 tensor counts its codes, and so fills half of its buffer.
        x, y = random_codes(2, 2 * length), random_codes(2, 2 * length)
        kernel(packed(x), result := packed(y))
        row = length + length % 2
        for start in 0, row:
            y.reshape(-1)[start : start + length] = x.reshape(-1)[start : start + length]
        assert np.array_equal(unpacked(result), y)


@pytest.mark.parametrize("rows", [6, DYNAMIC])
def test_gathers_pick_rows_and_single_codes(rows):
    @pypto.jit
    def kernel(
        x: fp4(rows, 8), index: Tensor(), by_row: fp4(4, 8), some: fp4(6, 4), odd: fp4(6, 4)
    ):
        by_row[:] = pypto.index_select(x, 0, index)
        some[:] = pypto.index_select(x[0:6, 0:8], 1, index)
        odd[:] = pypto.index_select(x[0:6, 1:7], 1, index)

    x, index = random_codes(6, 8), [5, -1, 0, 3]
    results = [packed(random_codes(*shape)) for shape in ((4, 8), (6, 4), (6, 4))]
    kernel(packed(x), ints(*index), *results)
    kept = np.array([1, 0, 1, 1])
    wanted = x[index] * kept[:, None], x[:, index] * kept, x[:, 1:7][:, index] * kept
    assert all(np.array_equal(unpacked(a), b) for a, b in zip(results, wanted))


@pytest.mark.parametrize("layout", [(6, 10), (4, 15)], ids=["whole rows", "odd rows"])
def test_the_last_write_of_a_scatter_wins(layout):
    @pypto.jit
    def kernel(x: fp4(6, 10), rows: Tensor(), columns: Tensor(), new: fp4(8, 16), some: fp4(8)):
        table = pypto.reshape(x, layout, inplace=True)
        pypto.index_put_(table, [rows[0:3]], new[0:3, 0 : layout[1]])
        pypto.index_put_(table, [rows, columns], some)

    x, new, some = random_codes(*layout), random_codes(8, 16), random_codes(8)
    rows, columns = [1, 3, 1, 1, 1, -1, 2, 2], [4, 0, 5, 4, 9, 3, -1, 1]
    result = packed(x.reshape(6, 10))
    kernel(result, ints(*rows), ints(*columns), packed(new), packed(some))
    for row, codes in zip(rows[:3], new):
        x[row] = codes[: layout[1]]
    for row, column, code in zip(rows, columns, some):
        if min(row, column) >= 0:
            x[row, column] = code
    assert np.array_equal(unpacked(result).reshape(layout), x)


def test_a_cache_is_updated_in_place_and_its_result_can_be_carried():
    @pypto.jit
    def kernel(cache: fp4(4, 6), slots: Tensor(), new: fp4(1, 6), out: fp4(4, 6)):
        updated = pypto.scatter_update(cache, -2, slots, new)
        for i in loop(3):
            updated[i + 1 :, 1:] = updated[i : i + 1, 0:5]
        out[:] = updated

    cache, new = random_codes(4, 6), random_codes(1, 6)
    kernel(memory := packed(cache), ints([0]), packed(new), out := packed(random_codes(4, 6)))
    cache[0] = new
    assert np.array_equal(unpacked(memory), cache)
    for i in range(3):
        cache[i + 1, 1:] = cache[i, 0:5]
    assert np.array_equal(unpacked(out), cache)


def shifting_kernel():
    @pypto.jit
    def kernel(x: Tensor([2, DYNAMIC], DT_FP4_E2M1), at: Tensor(), y: fp4(2, 8)):
        y[0:, at[0] :] = pypto.view(x, [2, 3], [0, x.shape[1] - 3])
        pypto.index_put_(y, [at[0:1], at[1:2]], x[0, 0:1])

    return kernel


def check_shifts(kernel, length):
    x, y = random_codes(2, length), random_codes(2, 8)
    kernel(packed(x), ints(1, 7), result := packed(y))
    y[:, 1:4], y[1, 7] = x[:, -3:], x[0, 0]
    assert np.array_equal(unpacked(result), y)


def test_a_repeated_call_takes_the_fast_launch(backend, monkeypatch):
    check_shifts(kernel := shifting_kernel(), 6)
    if backend == "cpu":
        monkeypatch.setattr(Kernel, "_measure", None)
    check_shifts(kernel, 12)


def test_debugging_and_the_checker_see_the_same_codes(monkeypatch):
    with check() as report:
        check_shifts(shifting_kernel(), 6)
    assert not report.findings
    monkeypatch.setenv("PYPTO_DEBUG", "1")
    check_shifts(shifting_kernel(), 6)


def test_the_checker_counts_bytes_and_says_so():
    @pypto.jit
    def kernel(x: fp4(2, 8), out: Tensor([2, 4], DT_INT8)):
        out[:] = pypto.view(pypto.view(x, [2, 8], [0, 4], valid_shape=[2, 8]), dtype=DT_INT8)

    with check(raises=False) as report:
        kernel(packed(random_codes(2, 8)), torch.empty(2, 4, dtype=torch.int8))
    assert "bytes(x)[0:2, 2:6] is read, but its shape is [2, 4]" in report.errors[0].message

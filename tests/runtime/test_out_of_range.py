"""Accesses that lose or invent data raise, and the padding idioms of real kernels do not."""

import inspect
from contextlib import nullcontext

import pytest
import torch
from forms import run

import pypto
from pypto import DT_FP32, DT_INT32, DYNAMIC, Tensor, experimental
from pypto.error import PyptoRtError
from pypto.tools.checker import check

Rows, Ints = Tensor([DYNAMIC, 4], DT_FP32), Tensor([DYNAMIC], DT_INT32)
every_back_end = pytest.mark.parametrize("backend", ["interpreter", "cpu", "gpu"], indirect=True)


@pytest.fixture(params=["interpreter", "cpu", "gpu", "debugged"])
def way(request, monkeypatch):
    if request.param == "gpu":
        request.getfixturevalue("gpu")
    elif request.param == "debugged":
        monkeypatch.setenv("PYPTO_DEBUG", "1")
    else:
        monkeypatch.setenv("PYPTO_BACKEND", request.param)


def ints(*values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype)


def table(rows=6):
    return torch.arange(1.0, 4 * rows + 1).view(rows, 4)


def fault(index, size):
    return pytest.raises(PyptoRtError, match=rf"index {index} is out of range .* size is {size}\n")


def launch(*tensors):
    pypto.runtime._device_run_once_data_from_host(*map(pypto.from_torch, tensors))


def column(at):
    return pypto.reshape(at, [2, 1])


def two_rows():
    return pypto.ones(2, 4)


def paged(x, at, pages=(0, 1, 2, 3), op=experimental.gather_in_ub):
    listed = pypto.concat([pypto.full([1, 1], page, DT_INT32) for page in pages], 1)
    return op(x, pypto.reshape(at, [1, 2]), listed, 2, -2)


def element_store(x, at):
    pypto.zeros(6, dtype=DT_INT32)[at[1]] = 1


# Each takes a [6, 4] tensor, and two indices of its rows.
ACCESSES = {
    "gather": lambda x, at: pypto.gather(x, 0, column(at)),
    "gather of a result": lambda x, at: pypto.gather(x * 2.0, 0, column(at)),
    "index_select": lambda x, at: pypto.index_select(x, 0, at),
    "index_select of a wide view": lambda x, at: pypto.index_select(x[0:64, :], 0, at),
    "paged gather": lambda x, at: paged(x, at),
    "scatter": lambda x, at: pypto.scatter(x, 0, column(at), 1.0),
    "scatter_": lambda x, at: x.scatter_(0, column(at), 1.0, reduce="add"),
    "index_add": lambda x, at: pypto.index_add(x, 0, at, two_rows()),
    "index_add_": lambda x, at: pypto.index_add_(x, 0, at, two_rows()),
    "index_put_": lambda x, at: pypto.index_put_(x, [at], two_rows()),
    "scatter_update": lambda x, at: pypto.scatter_update(x, -2, column(at), two_rows()),
    "scatter_update of a result": lambda x, at: pypto.scatter_update(-x, -2, column(at), x[0:2, :]),
    "view": lambda x, at: pypto.view(x, [1, 4], [at[1], 0], valid_shape=[1, 4]),
    "row": lambda x, at: x[at[1], :],
    "assemble": lambda x, at: pypto.assemble(pypto.ones(1, 4), [at[1], 0], x),
    "atomic_add": lambda x, at: pypto.atomic_add(pypto.ones(1, 4), [at[1], 0], x),
    "element store": element_store,
}


def accessing(name, **options):
    def kernel(x: Tensor([6, 4]), at: Tensor([2], DT_INT32), out: Tensor([1, 1])):
        result = ACCESSES[name](x, at)
        if result is not None:
            out[:] = pypto.reshape(result[(slice(0, 1),) * result.dim], [1, 1])

    compiled = pypto.jit(kernel, **options)
    return lambda index: compiled(table(), ints(0, index), torch.zeros(1, 1))


@pytest.mark.parametrize("name", ACCESSES)
def test_an_index_past_the_end_raises_and_a_negative_one_does_not(way, name):
    access = accessing(name)
    for index in 5, 6, -1, 7, 0:
        with fault(index, 6) if index >= 6 else nullcontext():
            access(index)


@pytest.mark.parametrize("name", ACCESSES)
def test_the_bounds_check_of_ascend_refuses_negative_indices_too(name, monkeypatch):
    monkeypatch.setenv("PYPTO_BACKEND", "interpreter")
    access = accessing(name, debug_options={"runtime_debug_mode": 4})
    access(5)
    for index in -1, 6:
        with pytest.raises(PyptoRtError, match=f"index {index} is out of range"):
            access(index)


@pytest.mark.parametrize("name", ACCESSES)
def test_the_checker_reports_as_an_error_what_would_raise(name):
    with check(raises=False) as report:
        accessing(name)(6)
    assert any(finding.name.endswith("-out-of-bounds") for finding in report.errors)


def test_the_error_names_the_line_and_the_tensor(way):
    @pypto.jit
    def kernel(x: Rows, at: Tensor([2], DT_INT32), out: Tensor([2, 4])):
        out[:] = pypto.index_select(x, 0, at)

    line = inspect.currentframe().f_lineno - 2
    for _ in range(2):  # the second call takes the launcher
        kernel(table(), ints(0, 1), torch.zeros(2, 4))
        with pytest.raises(PyptoRtError) as caught:
            kernel(table(), ints(9, 1), torch.zeros(2, 4))
        assert "index_select: index 9 is out of range for axis 0 of 'x'" in str(caught.value)
        assert f"{__file__}:{line}:" in str(caught.value)


@pytest.mark.parametrize(
    ("dtype", "index"),
    [(torch.int64, 2**63 - 1), (torch.uint8, 255), (torch.uint64, 2**64 - 1)],
)
def test_the_largest_indices_raise(backend, dtype, index):
    with fault(min(index, 2**63 - 1), 6):
        at = ints(1, index, dtype=dtype)
        run("jit", lambda x, at: pypto.index_put_(x, [at], two_rows()), table(), at)


def test_only_valid_indices_count(way):
    @pypto.jit
    def kernel(x: Rows, at: Tensor([4], DT_INT32), count: Ints, out: Tensor([4, 4])):
        out[0:, :] = pypto.index_select(x, 0, pypto.view(at, [4], [0], valid_shape=[count[0]]))

    kernel(table(), ints(3, 1, 99, 99), ints(2), out := torch.zeros(4, 4))
    assert torch.equal(out, torch.cat([table()[[3, 1]], torch.zeros(2, 4)]))
    kernel(table(0), ints(3, 1, 99, 99), ints(0), out)
    with fault(99, 6):
        kernel(table(), ints(3, 1, 99, 99), ints(3), out)


def test_a_token_past_its_block_table_raises(backend):
    def body(x, at, out):
        out[:] = paged(x, at, pages=(2, 0))

    with fault(2, 2):
        run("jit", body, table(), ints(0, 4), torch.zeros(2, 4))


@pytest.mark.parametrize("claimed", [2, 50])
def test_an_alias_ends_where_its_storage_does(way, claimed):
    @pypto.jit
    def kernel(x: Tensor([3, 8]), at: Tensor([2], DT_INT32), out: Tensor([3, 4])):
        rows = pypto.reshape(x, [claimed, 4], inplace=True)
        out[0:, :] = pypto.index_select(rows, 0, at)
        out[2:, :] = pypto.view(rows, [1, 4], [at[1], 0], valid_shape=[1, 4])
        pypto.index_put_(rows, [at], two_rows())

    kernel(x := table().view(3, 8), ints(0, 5), out := torch.zeros(3, 4))
    assert torch.equal(out, table()[[0, 5, 5]])
    assert torch.equal(x.view(6, 4), table().index_fill(0, torch.tensor([0, 5]), 1))
    with fault(6, 6):
        kernel(x, ints(0, 6), out)


def copy(x: Rows, out: Rows):
    for row in pypto.loop(0, x.shape[0], 4):
        out[row:, :] = x[row : row + 4, :]


def test_a_store_may_overhang_but_not_miss(way):
    kernel = pypto.jit(copy)
    kernel(table(8), out := torch.zeros(5, 4))
    assert torch.equal(out, table(5))
    with fault(4, 4):
        kernel(table(8), torch.zeros(4, 4))
    with fault(5, 5):
        pypto.jit(copy, debug_options={"runtime_debug_mode": 4})(table(8), out)


def test_an_empty_store_may_lie_anywhere(way):
    def body(x, out):
        for row in pypto.loop(0, 32, 4):
            out[row:, :] = x[row : row + 4, :]

    run("jit", body, table(), out := torch.zeros(6, 4))
    assert torch.equal(out, table())


def test_a_whole_store_into_an_empty_tensor_raises(way):
    def kernel(x: Tensor([6, 4]), out: Rows):
        out[:] = x

    with fault(0, 0):
        pypto.jit(kernel)(table(), torch.zeros(0, 4))
    with fault(5, 5):
        pypto.jit(kernel, debug_options={"runtime_debug_mode": 4})(table(), torch.zeros(5, 4))


def test_an_element_read_outside_its_tensor_is_zero(way):
    def kernel(at: Ints, out: Ints):
        out[0] = at[at[0]] + 1

    pypto.jit(kernel)(ints(7), out := ints(0))
    assert out.item() == 1
    with fault(7, 1):
        pypto.jit(kernel, debug_options={"runtime_debug_mode": 4})(ints(7), out)


@pytest.mark.parametrize("from_data", [False, True])
def test_a_view_past_the_end_raises_only_if_data_has_put_it_there(way, from_data):
    @pypto.jit
    def kernel(x: Rows, steps: Ints, out: Rows):
        start = 0
        for i in pypto.loop(steps.shape[0]):
            out[i:, :] = pypto.view(x, [1, 4], [start, 0], valid_shape=[1, 4])
            start += steps[i] if from_data else 4

    with fault(8, 6) if from_data else nullcontext():
        kernel(table(), ints(4, 4, 4), out := torch.ones(3, 4))
    assert torch.equal(out, torch.cat([table()[[0, 4]], torch.zeros(1, 4)]))


def test_a_fault_on_any_thread_is_reported_once(monkeypatch):
    monkeypatch.setenv("PYPTO_BACKEND", "cpu")
    monkeypatch.setattr(torch, "get_num_threads", lambda: 4)

    @pypto.jit
    def kernel(x: Tensor([6, 256]), at: Ints, out: Tensor([DYNAMIC, 256])):
        for i in pypto.loop(0, at.shape[0], 16):
            out[i:, :] = pypto.index_select(x, 0, at[i : i + 16])

    x, at, out = torch.randn(6, 256), torch.randint(6, [4096]).int(), torch.empty(4096, 256)
    for place in 0, 1500, 3000, 4095:
        with fault(6 + place, 6):
            kernel(x, at.index_fill(0, torch.tensor(place), 6 + place), out)
        kernel(x, at, out)
        assert torch.equal(out, x[at])


# Each takes a parameter that is declared as [6, 4], a row and the same as a list.
PARTIAL_ACCESSES = {
    "view": lambda x, row, at: x[row : row + 1, :],
    "gather": lambda x, row, at: pypto.index_select(x, 0, at),
    "store": lambda x, row, at: pypto.assemble(pypto.ones(1, 4), [row, 0], x),
    "scatter": lambda x, row, at: pypto.index_put_(x, [at], pypto.ones(1, 4)),
}


@every_back_end
@pytest.mark.parametrize("name", PARTIAL_ACCESSES)
def test_a_short_argument_may_be_used_as_far_as_it_goes(backend, name):
    x, at, out = Tensor([6, 4], DT_FP32), Tensor([1], DT_INT32), Tensor([1, 4], DT_FP32)
    with pypto.function("short", x, at, out):
        pypto.abs(x)  # nothing uses this
        result = PARTIAL_ACCESSES[name](x, at[0], at)
        out[:] = pypto.ones(1, 4) if result is None else result
    launch(short := table(3), ints(2), row := torch.zeros(1, 4))
    assert torch.equal(row[0], short[2])
    launch(short, ints(-1), row)
    with fault(15, 12):
        launch(short, ints(3), row)
    launch(table(), ints(3), row)


def test_a_short_argument_of_four_bits_counts_its_codes(backend):
    x, at, out = Tensor([4, 4], pypto.DT_FP4_E2M1X2), Tensor([1], DT_INT32), Tensor([1, 4], DT_FP32)
    with pypto.function("short", x, at, out):
        out[:] = pypto.cast(x[at[0] : at[0] + 1, :], DT_FP32)
    codes = torch.full([4], 0x22, dtype=torch.uint8)
    launch(codes, ints(1), row := torch.zeros(1, 4))
    assert row.tolist() == [[1, 1, 1, 1]]
    with fault(11, 8):
        launch(codes, ints(2), row)


def test_the_checker_reports_the_missing_part_of_an_argument():
    x, out = Tensor([6, 4], DT_FP32), Tensor([6, 4], DT_FP32)
    with check(raises=False) as report:
        with pypto.function("short", x, out):
            out[:] = x + 1.0
        launch(table(3), torch.zeros(6, 4))
    assert [finding.name for finding in report.errors] == ["index-out-of-bounds"]


@every_back_end
def test_sizes_that_would_overflow_are_refused(backend):
    Empty = Tensor([DYNAMIC, DYNAMIC], DT_FP32)

    @pypto.jit
    def kernel(a: Empty, b: Empty, x: Rows, out: Tensor([1, 4])):
        row = (a.shape[0] * b.shape[0]).min(5)  # the prover takes this not to be negative
        out[:] = pypto.view(x, [1, 4], [row, 0], valid_shape=[1, 4])

    def call(n, m):
        kernel(torch.empty(n, 0), torch.empty(m, 0), table(), out := torch.zeros(1, 4))
        return out[0]

    for _ in range(2):
        assert torch.equal(call(2**35, 2**20), table()[5])
        with pytest.raises(PyptoRtError, match=r"a.shape\[0\] \* b.shape\[0\] is 4294967296 \* "):
            call(2**32, 2**31)
        with pytest.raises(PyptoRtError, match=r"a.shape\[0\] is 2199023255552"):
            call(2**41, 1)

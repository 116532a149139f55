"""`assert` on scalars that only a launch knows."""

import linecache

import pytest
import torch

import pypto
from pypto import Tensor
from pypto.error import PyptoError, PyptoRtError

Rows = Tensor([pypto.DYNAMIC, 4])
Numbers = Tensor([pypto.DYNAMIC], pypto.DT_INT64)


def failure(kernel, *args):
    """The message of the assertion that fails, which the error must also point at."""
    with pytest.raises(AssertionError) as caught:
        kernel(*args)
    error = caught.value
    assert isinstance(error, PyptoError)
    assert linecache.getline(__file__, error.span.line).lstrip().startswith("assert")
    return str(error).splitlines()[0].partition("AssertionError: ")[2]


def numbers(*values):
    return torch.tensor(values, dtype=torch.int64)


def test_an_assertion_about_shapes_fails_before_anything_is_written(backend):
    @pypto.jit
    def copy(x: Rows, out: Rows):
        for i in pypto.loop(x.shape[0]):
            out[i:, :] = x[i : i + 1, :]
        assert x.shape == out.shape, f"{x.shape} is not {out.shape}"
        assert (x.shape[0] % 2 == 0 and not x.shape[0] > 8) or x.shape[0] in (1, 3)

    for rows in 2, 3, 8, 1:
        copy(x := torch.randn(rows, 4), out := torch.zeros(rows, 4))
        assert torch.equal(out, x)
    assert failure(copy, torch.ones(2, 4), out := torch.zeros(3, 4)) == "[2, 4] is not [3, 4]"
    assert not out.any()
    for rows in 5, 10:
        assert "% 2 == 0 and" in failure(copy, torch.ones(rows, 4), out := torch.zeros(rows, 4))
        assert not out.any()


def test_the_launcher_tests_an_assertion_about_shapes_itself(backend, monkeypatch):
    @pypto.jit
    def kernel(x: Rows):
        n = x.shape[0]
        assert (n - 6) // 4 == 0 or (min(n, 13) % 3 == 0 if n > 9 else max(n, 1) // 2), "rows"

    kernel(torch.ones(6, 4))
    declined = []
    monkeypatch.setattr(type(kernel), "_call", lambda _, args, __: declined.append(len(args[0])))
    for rows in range(16):
        kernel(torch.ones(rows, 4))
    assert declined == [0, 1, 10, 11, 13, 14, 15]


def test_an_assertion_about_data_holds_only_on_its_path(backend):
    def check(index, place, limit):
        assert index < limit, f"index {index:+d} at {place} is not below {limit}"

    @pypto.jit
    def look_up(table: Rows, indices: Numbers, out: Rows):
        for i in pypto.loop(indices.shape[0]):
            if indices[i] != 100:
                check(indices[i], i, table.shape[0])
                out[i:, :] = pypto.view(table, [1, 4], [indices[i], 0])

    table, out = torch.randn(5, 4), torch.zeros(3, 4)
    look_up(table, numbers(4, 100, 0), out)
    assert torch.equal(out, torch.stack([table[4], torch.zeros(4), table[0]]))
    look_up(table, numbers(), out)
    assert failure(look_up, table, numbers(1, 100, 2**29), out).endswith(" at 2 is not below 5")
    assert failure(look_up, table, numbers(1, 7), out) == "index +7 at 1 is not below 5"


def test_an_assertion_is_reported_rather_than_the_fault_that_it_foresees(monkeypatch):
    monkeypatch.setenv("PYPTO_BACKEND", "cpu")

    @pypto.jit
    def look_up(table: Rows, indices: Numbers, out: Rows):
        index = indices[0]
        assert index < table.shape[0], f"no row {indices[0]}"
        out[0:, :] = pypto.view(table, [1, 4], [index, 0], valid_shape=[1, 4])

    assert failure(look_up, torch.ones(2, 4), numbers(2**62), torch.ones(1, 4)) == f"no row {2**62}"


@pytest.mark.filterwarnings("ignore:without PYPTO_DEBUG")
@pytest.mark.parametrize("debugs", ["0", "1"])
def test_messages(debugs, monkeypatch):
    monkeypatch.setenv("PYPTO_BACKEND", "interpreter")
    monkeypatch.setenv("PYPTO_DEBUG", debugs)

    @pypto.jit
    def kernel(n: Numbers, size):
        a, b = n[1], n[2]
        assert size > 0, f"size {size}"
        assert n[0] != 1
        assert n[0] != 2, ("pair", a, b)
        assert n[0] != 3, "{} and {:03}: ".format(a, b) + str(a + b)  # noqa: UP032
        assert n[0] != 4, f"{a} {b} {a * b} {a - b} {-a}"
        assert n[0] != 5, "%d or %s, 100%%" % (a, b)  # noqa: UP031
        assert n[0] != 6, hex(a)
        assert [a, (b, 2)] != [n[0], (8, 2)], "lists"

    kernel(numbers(0, -7, 8), 1)
    assert failure(kernel, numbers(0, -7, 8), 0) == "size 0"
    assert [failure(kernel, numbers(k, -7, 8), 1) for k in (1, 2, 3, 4, 5, -7)] == [
        "n[0] != 1",
        "('pair', -7, 8)",
        "-7 and 008: 1",
        "-7 8 -56 -15 7",
        "-7 or 8, 100%",
        "lists",
    ]
    assert failure(kernel, numbers(6, -7, 8), 1) in ("hex(a)", "-0x7")


def test_any_and_all_stop_where_python_does(backend):
    @pypto.jit
    def kernel(n: Numbers, looked: Numbers):
        count = 0

        def is_positive(k):
            nonlocal count
            count += 1
            return n[k] > 0

        assert any([n[0] == 9, n[1], False]), "none"
        looked[0:] = pypto.full([1], all(is_positive(k) for k in range(3)) + 10 * count, n.dtype)

    for values, expected in ((1, 2, 3), 31), ((1, -2, 3), 20), ((-1, 2, 3), 10), ((9, 0, 1), 20):
        kernel(numbers(*values), looked := numbers(0))
        assert looked.item() == expected
    assert failure(kernel, numbers(1, 0, 1), looked) == "none"


def test_traces_that_differ_only_in_a_message_keep_their_own(backend):
    @pypto.jit
    def kernel(n: Numbers, name):
        assert n[0], name

    assert [failure(kernel, numbers(0), name) for name in ("one", "two")] == ["one", "two"]
    with pytest.raises(PyptoRtError):
        kernel(numbers(0), "one")

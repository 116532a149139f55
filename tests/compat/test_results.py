"""Kernels that return tensors, as most of those for release 0.1.1 do."""

import random

import pytest
import torch
from torch.testing import assert_close

import pypto
from pypto import DT_BF16, DT_FP32, DT_INT32, Tensor, loop
from pypto.error import PyptoError
from pypto.frontend import dynamic, jit
from pypto.ir import tile as ir

pytestmark = pytest.mark.usefixtures("mode")

n, m = dynamic("n"), dynamic("m")
ROWS, TILE, ROW = Tensor((n, 8), DT_FP32), Tensor((4, 8), DT_FP32), Tensor((1, 8), DT_FP32)


@pytest.fixture(autouse=True)
def dirty_memory(monkeypatch):
    """New memory is full of NaN, so a result that is left unwritten shows."""
    monkeypatch.setattr(torch.utils.deterministic, "fill_uninitialized_memory", True)
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


def test_each_call_gives_a_new_tensor_of_the_size_of_its_named_axes(backend, traces, mode):
    shape = (n, 8)

    @jit
    def twice(x: Tensor(shape, DT_FP32)) -> Tensor(shape, DT_FP32):
        y = pypto.tensor(shape, DT_FP32)
        for i in loop(shape[0]):
            y[i:, :] = x[i : i + 1, :] * 2.0
        return y

    inputs = [torch.randn(count, 8) for count in (3, 3, 7, 0, 3)]
    assert_close([twice(x) for x in inputs], [2 * x for x in inputs])
    assert len(traces) == 1 or mode == "debugged"


@pytest.mark.parametrize("kind", [tuple, list])
def test_several_results_make_a_tuple(kind):
    @jit
    def kernel(x: TILE) -> kind([TILE, Tensor((4, 1), DT_BF16)]):
        a, b = x + 1, pypto.cast(pypto.sum(x, 1, True), DT_BF16)
        return a, b

    x = torch.randn(4, 8)
    for _ in range(2):
        got = kernel(x)
        assert type(got) is tuple
        assert_close(got, (x + 1, x.sum(1, True).bfloat16()))


def test_a_tuple_of_one_gives_a_bare_tensor():
    @jit
    def kernel(x: TILE) -> (TILE,):
        y = x + 1
        return (y,)

    assert_close(kernel(x := torch.randn(4, 8)), x + 1)


@pytest.mark.parametrize("annotation", [None, ()])
def test_these_annotations_declare_nothing(annotation):
    @jit
    def kernel(x: TILE) -> annotation:
        x[:] = x + 1
        return

    x = torch.zeros(4, 8)
    assert kernel(x) is None
    assert_close(x, torch.ones(4, 8))


def test_unwritten_elements_are_zero(backend):
    @jit
    def kernel(x: ROWS) -> (ROWS, TILE, ROWS):
        for i in loop(0, n, 2):
            evens[i:, :] = x[i : i + 1, :]
        for i in loop(n):
            if x.shape[0] > 4:
                some[i:, :] = x[i : i + 1, :]  # noqa: F821
        return evens, never, some  # noqa: F821

    for count in 5, 3, 5:
        x = torch.randn(count, 8)
        evens = x * (torch.arange(count) % 2 == 0)[:, None]
        assert_close(kernel(x), (evens, torch.zeros(4, 8), x * (count > 4)))


def test_without_a_return_the_results_stay_unwritten():
    @jit
    def kernel(x: TILE) -> ROW:
        x[:] = x + 1

    assert_close(kernel(x := torch.zeros(4, 8)), torch.zeros(1, 8))
    assert_close(x, torch.ones(4, 8))


@pytest.mark.parametrize(("run_mode", "device"), [("SIM", "cpu"), ("NPU", "npu")])
def test_a_kernel_without_tensors_takes_its_device_from_the_run_mode(
    run_mode, device, tmp_path, monkeypatch
):
    import torch_npu  # noqa: F401

    monkeypatch.setenv("TILE_FWK_OUTPUT_DIR", str(tmp_path))

    @jit(runtime_options={"run_mode": getattr(pypto.RunMode, run_mode)})
    def kernel() -> Tensor((4,), DT_INT32):
        return pypto.arange(4)

    for _ in range(2):
        assert kernel().device.type == device
        assert kernel().tolist() == [0, 1, 2, 3]


def test_results_are_on_the_device_of_the_arguments():
    import torch_npu  # noqa: F401

    @jit
    def kernel(x: TILE) -> TILE:
        return x + 1

    x = torch.randn(4, 8)
    for device in "cpu", "npu", "npu", "cpu":
        y = kernel(x.to(device))
        assert y.device.type == device
        assert_close(y.cpu(), x + 1)


def test_an_axis_may_be_an_expression(backend):
    @jit
    def kernel(a: ROWS, b: Tensor((m, 8), DT_FP32)) -> Tensor((2 * n + m, 8), DT_FP32):
        y = pypto.tensor((2 * n + m, 8), DT_FP32)
        for i in loop(2 * n):
            y[i:, :] = a[i % n : i % n + 1, :]
        for i in loop(m):
            y[2 * n + i :, :] = b[i : i + 1, :]
        return y

    for a, b in (torch.randn(2, 8), torch.randn(3, 8)), (torch.randn(5, 8), torch.randn(1, 8)):
        assert_close(kernel(a, b), torch.cat([a, a, b]))


def test_axes_of_one_name_must_agree():
    @jit
    def kernel(a: ROWS, b: ROWS) -> ROWS:
        pass

    kernel(torch.ones(2, 8), torch.ones(2, 8))
    with pytest.raises(PyptoError, match="'n'"):
        kernel(torch.ones(2, 8), torch.ones(3, 8))


@pytest.mark.parametrize("axis", [m, pypto.DYNAMIC, -1])
def test_an_axis_needs_an_input_of_its_name(axis):
    @jit
    def kernel(a: ROWS) -> Tensor((axis, 8), DT_FP32):
        pass

    with pytest.raises(PyptoError, match="has no size"):
        kernel(torch.ones(2, 8))


def test_a_value_without_an_annotation_is_returned_too():
    @jit
    def kernel(x: Tensor([pypto.DYNAMIC, 8])):
        y = pypto.tensor(x.shape, DT_FP32)
        total = pypto.zeros(1, 8)
        for i in loop(x.shape[0]):
            total = total + x[i : i + 1, :]
            y[i:, :] = total
        return y, total

    for x in torch.randn(3, 8), torch.randn(6, 8):
        assert_close(kernel(x), (x.cumsum(0), x.sum(0, True)))


def test_a_returned_name_carries_through_loops_and_branches(backend):
    @jit
    def kernel(x: ROWS) -> ROW:
        for i in loop(n):
            if pypto.is_loop_begin(i):
                total = x[i : i + 1, :]
            elif i % 2 == 0:
                total = total + x[i : i + 1, :]
            else:
                total -= x[i : i + 1, :]
        return total

    x = torch.randn(5, 8)
    assert_close(kernel(x), x[::2].sum(0, True) - x[1::2].sum(0, True))


@pytest.mark.parametrize(
    "declared", [([4, 8], DT_FP32), ([-1, 8], DT_FP32), ([6, 4], DT_BF16), ([], DT_FP32)]
)
def test_a_declaration_leaves_the_result_as_it_is(declared):
    @jit
    def kernel(x: ROWS) -> ROWS:
        y = pypto.tensor(*declared)
        for i in loop(n):
            y[i:, :] = x[i : i + 1, :]
        return y

    assert_close(kernel(x := torch.randn(6, 8)), x)


def test_a_returned_name_keeps_the_valid_shape_of_a_view():
    @jit
    def kernel(x: ROWS) -> TILE:
        y = pypto.view(x, [4, 8], [0, 0])
        for _ in loop(2):
            y = y - 5
        y = y - pypto.amax(y, 0, True)
        return y  # noqa: RET504

    x = torch.randn(2, 8)
    assert_close(kernel(x), torch.cat([x - x.amax(0), torch.zeros(2, 8)]))


def fills(x: TILE) -> TILE:
    y = pypto.full((4, 8), 3.0, DT_FP32)
    pypto.assemble(x[1:2, :], [2, 0], y)
    return y


def zeroes(x: TILE) -> TILE:
    y = pypto.zeros((4, 8))
    for i in loop(2):
        pypto.assemble(x[i : i + 1, :], [i, 0], y)
    return y


def reshapes_a_local(x: TILE) -> Tensor((2, 2, 8), DT_FP32):
    flat = pypto.tensor((4, 8), DT_FP32)
    for i in loop(4):
        flat[i:, :] = x[i : i + 1, :] + 1
    y = pypto.reshape(flat, [2, 2, 8], inplace=True)
    return y  # noqa: RET504


def reshapes_a_local_first(x: TILE) -> Tensor((2, 2, 8), DT_FP32):
    flat = pypto.tensor((4, 8), DT_FP32)
    y = pypto.reshape(flat, [2, 2, 8], inplace=True)
    for i in loop(4):
        flat[i:, :] = x[i : i + 1, :] + 1
    return y


def fills_a_reshape(x: TILE) -> Tensor((2, 2, 8), DT_FP32):
    y = pypto.tensor((2, 2, 8), DT_FP32)
    flat = pypto.reshape(y, [4, 8], inplace=True)
    for i in loop(4):
        flat[i:, :] = x[i : i + 1, :] + 1
    return y


def views(x: TILE) -> ROW:
    y = pypto.view(x, [1, 8], [2, 0])
    return y  # noqa: RET504


def succeeds(x: TILE) -> TILE:
    y = x * 2
    y = y + x
    y = pypto.transpose(pypto.transpose(y, 0, 1), 0, 1) * y
    return y  # noqa: RET504


def passes_through_other_types(x: TILE) -> Tensor((4, 1), DT_BF16):
    y = x * x
    y = pypto.sum(y, 1, True)
    y = pypto.cast(y, DT_BF16)
    return y  # noqa: RET504


def keeps_an_earlier_value(x: TILE) -> TILE:
    y = x + 1
    before = y * 1
    y = y * y
    y = y - before
    return y  # noqa: RET504


def swaps(x: TILE) -> (TILE, TILE):
    a, b = x + 1, x * 2
    a, b = b, a
    return a, b


def helper(x, out):
    for i in loop(4):
        out[i:, :] = x[i : i + 1, :] * 3


@pypto.frontend.function
def annotated_helper(x: TILE) -> ROW:
    return x - 1


def fills_in_a_helper(x: TILE) -> TILE:
    y = pypto.tensor((4, 8), DT_FP32)
    helper(annotated_helper(x), y)
    return y


def returns_expressions(x: TILE) -> (TILE, ROW):
    y = x + 1
    y = y + 1
    return y, y[0:1, :] * 2


def returns_a_parameter(x: TILE) -> (TILE, TILE):
    y = x * 2
    return x, y


def returns_a_name_twice(x: TILE) -> (TILE, TILE):
    y = x * 2
    return y, y


def returns_another_shape(x: TILE) -> Tensor((32,), DT_FP32):
    return x + 1


ORACLES = {
    fills: lambda x: torch.full((4, 8), 3.0).index_copy(0, torch.tensor([2]), x[1:2]),
    zeroes: lambda x: torch.cat([x[:2], torch.zeros(2, 8)]),
    reshapes_a_local: lambda x: (x + 1).view(2, 2, 8),
    reshapes_a_local_first: lambda x: (x + 1).view(2, 2, 8),
    fills_a_reshape: lambda x: (x + 1).view(2, 2, 8),
    views: lambda x: x[2:3],
    succeeds: lambda x: 9 * x * x,
    passes_through_other_types: lambda x: (x * x).sum(1, True).bfloat16(),
    keeps_an_earlier_value: lambda x: (x + 1) * x,
    swaps: lambda x: (x * 2, x + 1),
    fills_in_a_helper: lambda x: (x - 1) * 3,
    returns_expressions: lambda x: (x + 2, (x[:1] + 2) * 2),
    returns_a_parameter: lambda x: (x, x * 2),
    returns_a_name_twice: lambda x: (x * 2, x * 2),
    returns_another_shape: lambda x: (x + 1).flatten(),
}


@pytest.mark.parametrize("function", ORACLES, ids=lambda function: function.__name__)
def test_what_is_assigned_to_a_returned_name(function):
    kernel = jit(function)
    for x in torch.randn(2, 4, 8):
        assert_close(kernel(given := x.clone()), ORACLES[function](x))
        assert_close(given, x)


def other_dtype(x: TILE) -> TILE:
    y = pypto.cast(x, DT_BF16)
    return y  # noqa: RET504


def too_large(x: TILE) -> ROW:
    y = x + 1
    return y  # noqa: RET504


def too_few(x: TILE) -> (TILE, TILE):
    return x + 1


def no_tensor(x: TILE) -> TILE:
    return 3


def early(x: TILE) -> TILE:
    for _ in loop(2):
        return x + 1
    return x


@pytest.mark.parametrize(
    ("function", "text"),
    [
        (other_dtype, "pypto.cast"),
        (too_large, "does not fit"),
        (too_few, "2 results, but returns 1"),
        (no_tensor, "not 3"),
        (early, "return"),
    ],
)
@pytest.mark.filterwarnings("ignore:without PYPTO_DEBUG")
def test_a_mismatch_is_an_error_at_a_line_of_the_kernel(function, text, mode):
    if function is early and mode == "debugged":
        pytest.skip("A debugged kernel is plain Python, where it only draws a warning.")
    with pytest.raises(PyptoError, match=text) as caught:
        jit(function)(torch.ones(4, 8))
    assert "return" in str(caught.value).rpartition(__file__)[2]


def test_the_older_parser_still_refuses_to_return():
    with pytest.raises(PyptoError, match="return"):
        jit(views, new_ir=False)(torch.ones(4, 8))


def test_parameters_can_still_be_written():
    @jit
    def kernel(x: TILE, log: ROW) -> TILE:
        log[:] = pypto.sum(x, 0, True)
        return x + 1

    x, log = torch.randn(4, 8), torch.empty(1, 8)
    assert_close((kernel(x, log), log), (x + 1, x.sum(0, True)))


def test_a_kernel_that_another_calls_gives_its_value():
    inner = jit(succeeds)

    @jit
    def outer(x: TILE) -> TILE:
        return inner(x) + 1

    assert_close(outer(x := torch.randn(4, 8)), 9 * x * x + 1)


@pytest.mark.parametrize("is_declared", [True, False])
@pytest.mark.parametrize(
    ("chunks", "stores"),
    [
        (lambda *bounds: map(lambda i: (i, 4), loop(*bounds, 4)), 1),  # noqa: C417
        (lambda *bounds: pypto.loop_unroll(*bounds, unroll_list=[4, 2]), 3),
    ],
)
@pytest.mark.parametrize("mode", ["compiled"], indirect=True)
def test_a_result_that_is_wholly_written_is_neither_zeroed_nor_copied(
    traces, is_declared, chunks, stores
):
    def kernel(x: ROWS):
        y = pypto.tensor((n, 8), DT_FP32)
        for i, k in chunks(0, n):
            y[i:, :] = pypto.view(x, [k, 8], [i, 0], valid_shape=[(n - i).min(k), 8]) + 1
        return y

    kernel.__annotations__["return"] = ROWS if is_declared else None
    assert_close(jit(kernel)(x := torch.randn(6, 8)), x + 1)
    body = traces[0].traced.function.body
    assert sum(isinstance(x, ir.Store) for x in ir.walk(body)) == stores


@pytest.mark.parametrize("mode", ["compiled"], indirect=True)
def test_random_tilings_leave_zeros_in_their_gaps(exhaustive, monkeypatch):
    monkeypatch.setenv("PYPTO_BACKEND", "interpreter")

    def axis(rng):
        """The start, the distance of the stop from the end, the step and the tile's length."""
        step = rng.choice([1, 2, 4])
        exact = 0, 0, step, step
        return [rng.choice([x] * 6 + [x + 1, max(x - 1, k // 2)]) for k, x in enumerate(exact)]

    @jit
    def kernel(x: Tensor((n, m), DT_FP32), a, b, rounds_down) -> Tensor((n, m), DT_FP32):
        y = pypto.tensor((n, m), DT_FP32)
        for i in loop(a[0], n // a[2] * a[2] if rounds_down else n - a[1], a[2]):
            for j in loop(b[0], m - b[1], b[2]):
                y[i:, j:] = x[i : i + a[3], j : j + b[3]]
        return y

    for seed in range(600 if exhaustive else 40):
        rng = random.Random(seed)
        a, b, rounds_down = axis(rng), axis(rng), rng.random() < 0.2
        for rows, columns in (1, 1), (8, 4), (7, 9):
            x, expected = torch.randn(rows, columns), torch.zeros(rows, columns)
            for i in range(a[0], rows // a[2] * a[2] if rounds_down else rows - a[1], a[2]):
                for j in range(b[0], columns - b[1], b[2]):
                    expected[i : i + a[3], j : j + b[3]] = x[i : i + a[3], j : j + b[3]]
            assert torch.equal(kernel(x, a, b, rounds_down), expected), seed

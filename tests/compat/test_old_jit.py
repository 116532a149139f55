"""The `pypto.jit` of releases to 0.1.1, whose caller wraps each tensor with `from_torch`."""

import types

import pytest
import torch
from torch.testing import assert_close

import pypto
from pypto import DT_FP16, DT_FP32, Tensor, cond, from_torch, loop, view
from pypto.error import FeError, PyptoError

pytestmark = pytest.mark.usefixtures("mode")


def rows(tensor):
    return from_torch(tensor, dynamic_axis=[0])


def scaling(**options):
    @pypto.jit(**options)
    def scale(src, factor, dst):
        width = src.shape[1]
        for i in loop(0, src.shape[0], 4):
            valid = [(src.shape[0] - i).min(4), width]
            pypto.assemble(view(src, [4, width], [i, 0], valid_shape=valid) * factor, [i, 0], dst)

    return scale


def test_tensors_may_stand_in_any_position(backend):
    @pypto.jit(runtime_options={"stitch_function_num_initial": 64})
    def kernel(offset, a, name, b, out, *, twice=False):
        out[:] = getattr(pypto, name)(a, b) * (2 if twice else 1) + offset

    a, b, out = torch.randn(3, 3, 5)
    assert kernel(1.0, from_torch(a), "mul", from_torch(b), from_torch(out), twice=True) is None
    assert_close(out, a * b * 2 + 1)


def test_tensors_may_be_gathered_by_a_star():
    @pypto.jit
    def total(out, *terms):
        out[:] = sum(terms[1:], terms[0])

    for count in 3, 2, 3:
        out, *terms = torch.randn(count + 1, 4)
        total(from_torch(out), *map(from_torch, terms))
        assert_close(out, sum(terms))


@pytest.mark.parametrize("annotation", [Tensor, Tensor([7, 7], DT_FP16), int, "nonsense"])
def test_annotations_mean_nothing(annotation):
    def kernel(x, shift, out):
        out[:] = x + shift

    kernel.__annotations__ = {"x": annotation, "out": annotation, "return": annotation}
    x, out = torch.randn(2, 6)
    pypto.jit(kernel)(from_torch(x), 2.0, from_torch(out))
    assert_close(out, x + 2)


def test_a_returned_value_is_ignored():
    @pypto.jit
    def kernel(x, out, early):
        out[:] = x + 1
        if early:
            return out
        out[:] = x + 2
        return "done"

    x, out = torch.randn(2, 6)
    for early, shift in (True, 1), (False, 2):
        assert kernel(from_torch(x), from_torch(out), early) is None
        assert_close(out, x + shift)


def test_a_condition_works_at_the_top_level(backend):
    @pypto.jit
    def kernel(flag, x, out):
        if cond(flag[0] > 0):
            y, shift = x * 2, 1.0
        elif cond(flag[0] == 0):
            y, shift = pypto.sum(x, 0, True), 2.0
        else:
            y, shift = x, 3.0
        out[:] = x + y + shift

    x, out = torch.randn(2, 6)
    for flag, expected in (5, 3 * x + 1), (0, x + x.sum() + 2), (-1, 2 * x + 3):
        kernel(from_torch(torch.tensor([flag], dtype=torch.int32)), from_torch(x), from_torch(out))
        assert_close(out, expected)


def test_the_body_is_plain_python():
    """Closures, decorators and generators of the user's are simply run."""

    def in_scope(function):
        def wrapped(*args):
            with pypto.options(vec_tile_shapes=[1, 8]):
                return function(*args)

        return wrapped

    @pypto.jit
    @in_scope
    def kernel(x, out):
        total = pypto.tensor([1, 8], DT_FP32, "total")
        for i in loop(x.shape[0], name="rows", idx_name="i"):

            def step(i):
                if cond(pypto.is_loop_begin(i)):
                    total[:] = x[i : i + 1, :]
                else:
                    total[:] = total + x[i : i + 1, :]
                if cond(pypto.is_loop_end(i)):
                    out[0:, 0:] = total

            step(i)

    kernel(rows(x := torch.randn(5, 8)), from_torch(out := torch.empty(1, 8)))
    assert_close(out, x.sum(0, True))


@pytest.mark.parametrize("mode", ["compiled"], indirect=True)
def test_new_wrappers_and_dynamic_sizes_do_not_trace_again(traces):
    scale = scaling(use_cache=False)
    for count in 5, 9, 1, 5, 300:
        x, out = torch.randn(2, count, 6)
        scale(rows(x), 2.0, rows(out))
        assert_close(out, x * 2)
    assert len(traces) == 1


@pytest.mark.parametrize(
    ("shape", "dtype", "factor", "wrap"),
    [
        ((5, 7), torch.float32, 2.0, rows),
        ((5, 6), torch.float16, 2.0, rows),
        ((5, 6), torch.float32, 3, rows),
        ((5, 6), torch.float32, 2.0, lambda x: from_torch(x, dynamic_axis=[])),
    ],
)
@pytest.mark.parametrize("mode", ["compiled"], indirect=True)
def test_anything_else_traces_again(traces, shape, dtype, factor, wrap):
    @pypto.jit(use_cache=False)
    def scale(src, factor, dst):
        for i in loop(src.shape[0]):
            dst[i:, 0:] = src[i : i + 1, :] * factor

    for _ in range(2):
        scale(rows(torch.ones(5, 6)), 2.0, rows(torch.ones(5, 6)))
    x, out = torch.randn(2, *shape).to(dtype)
    scale(wrap(x), factor, wrap(out))
    assert_close(out, x * factor)
    assert len(traces) == 2


def test_a_new_rank_traces_again():
    @pypto.jit
    def kernel(x, out):
        out[:] = x + x.dim

    for shape in [6], [6], [2, 3], [6, 1]:
        x, out = torch.randn(2, *shape)
        kernel(from_torch(x), from_torch(out))
        assert_close(out, x + len(shape))


def test_a_wrapper_can_be_passed_again():
    scale, other = scaling(), scaling(pass_options={"pg_upper_bound": 5})
    x, y = torch.randn(2, 5, 6)
    expected, a, b = x * 2 * 3 * 2 * 5, rows(x), rows(y)
    scale(a, 2.0, b)
    other(b, 3.0, a)
    scale(a, 2.0, b)
    scale(b, 5.0, b)
    assert_close(y, expected)
    assert a.shape[1] == 6


def test_a_later_call_that_omits_an_argument_is_an_error():
    scale, x = scaling(), torch.ones(4, 4)
    scale(rows(x), 2.0, rows(x))
    with pytest.raises(FeError, match="dst"):
        scale(rows(x), rows(x))


@pytest.mark.parametrize("mode", ["compiled"], indirect=True)
def test_wrappers_for_annotated_parameters_add_their_dynamic_axes(traces):
    @pypto.jit
    def kernel(x: Tensor([2, 3], DT_FP32), out: Tensor([2, 3], DT_FP32)):
        for i in loop(x.shape[0]):
            out[i:, 0:] = x[i : i + 1, :] + 1

    for count in 2, 7:
        x, out = torch.randn(2, count, 3)
        kernel(rows(x), rows(out))
        assert_close(out, x + 1)
    assert len(traces) == 1


def test_a_torch_tensor_is_a_compile_time_value():
    @pypto.jit
    def kernel(x, lengths):
        x[:] = x + sum(lengths.tolist())

    lengths = torch.tensor([1, 2])
    for total in 3, 5, 7:
        kernel(from_torch(x := torch.zeros(1)), lengths)
        assert x.item() == total
        lengths += 1


@pytest.mark.parametrize(
    ("call", "text"),
    [
        (lambda k, x, out: k(x, out=out), "by keyword"),
        (lambda k, x, out: k(x=x, out=out), "by keyword"),
        (lambda k, x, out: k([x], [out]), "in a container"),
        (lambda k, x, out: k(x, {"out": (out,)}), "in a container"),
        (lambda k, x, out: k(x, types.SimpleNamespace(out=out)), "in its own position"),
        (lambda k, x, out: k(x, Tensor([4], DT_FP32)), "without data"),
        (lambda k, x, out: k(x, [Tensor([4], DT_FP32)]), "without data"),
        (lambda k, x, out: k(x, torch.ones(4)), "cannot take a pypto.Tensor"),
    ],
)
def test_a_call_never_silently_does_nothing(call, text):
    def kernel(x, out):
        out = getattr(out, "out", out)
        (out[0] if isinstance(out, list) else out)[:] = x

    with pytest.raises(FeError, match=text):
        call(pypto.jit(kernel), from_torch(torch.ones(4)), from_torch(torch.zeros(4)))


@pytest.mark.parametrize("writes", [False, True])
def test_a_wrapper_that_is_no_argument_is_an_error(writes):
    outer = from_torch(torch.ones(4))

    @pypto.jit
    def kernel(x):
        if writes:
            outer[:] = x
        else:
            x[:] = outer + 1

    with pytest.raises(PyptoError, match="pass it as an argument"):
        kernel(from_torch(torch.zeros(4)))


def test_the_dynamic_size_of_a_wrapper_is_no_compile_time_value(refused):
    @pypto.jit
    def kernel(x, count):
        for i in loop(count):
            x[i:] = x[i : i + 1] + 1

    x = rows(torch.zeros(4))
    with refused("has no size in a kernel"):
        kernel(x, x.shape[0])


def test_continue_ends_a_path():
    @pypto.jit
    def kernel(x, out):
        for i in loop(x.shape[0]):
            if cond(i % 2 == 1):
                continue
            out[i:] = x[i : i + 1]

    kernel(rows(torch.ones(4)), rows(out := torch.zeros(4)))
    assert out.tolist() == [1, 0, 1, 0]


def test_a_branch_may_choose_an_object():
    large, small = (types.SimpleNamespace(rows=count) for count in (8, 2))

    @pypto.jit
    def kernel(x):
        tile = large if cond(x.shape[0] > 8) else small
        for i in loop(0, x.shape[0], tile.rows):
            x[i:] = x[i : i + tile.rows] + tile.rows

    for count, expected in (5, 2), (9, 8):
        kernel(rows(x := torch.zeros(count)))
        assert x.tolist() == [expected] * count


def test_an_annotated_kernel_may_leave_a_local_in_an_argument():
    @pypto.jit
    def kernel(x: Tensor(), state):
        state["sum"] = x + x
        x[:] = state["sum"]

    x, state = torch.ones(1), {}
    kernel(x, state)
    kernel(x, state)
    assert x.item() == 4


@pytest.mark.filterwarnings("ignore:each iteration")
def test_a_loop_carries_writes_to_a_tensor_that_a_branch_has_chosen():
    @pypto.jit
    def kernel(x, out):
        step, total = x[0:1] * 1.0, x[0:1] * 2.0
        if cond(x.shape[0] > 2):
            total = x[0:1] * 3.0
        for i in loop(x.shape[0]):
            step = step + 1  # This is not carried, so the paths are replayed.
            total[:] = total + step
            out[i:] = total

    for expected in [4, 6], [5, 7, 9]:
        kernel(rows(torch.ones(len(expected))), rows(out := torch.zeros(len(expected))))
        assert out.tolist() == expected


@pytest.mark.filterwarnings("ignore:each iteration")
def test_a_loop_may_move_into_a_name_on_one_path_and_rebind_it_on_another():
    @pypto.jit
    def kernel(flags, x):
        held = x * 1.0
        for i in loop(flags.shape[0]):
            if cond(flags[i] > 0):
                held[:] = held * 2.0
            else:
                held = x + 10.0
        x[:] = held

    for flags, expected in ([1, 1], 4), ([1, 0], 11), ([], 1):
        kernel(rows(torch.tensor(flags, dtype=torch.int32)), from_torch(x := torch.ones(1)))
        assert x.item() == expected

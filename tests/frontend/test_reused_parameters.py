"""After `p[:] = v` with another element count, a parameter's name stands for `v`."""

import warnings

import pytest
import torch
from forms import FORMS, run
from torch.testing import assert_close

import pypto
from pypto import DT_FP32, cond, loop, matmul, reshape, view
from pypto.error import PyptoError
from pypto.tools.checker import check


@pytest.fixture(params=[*FORMS, "debug"])
def form(request, backend, monkeypatch):
    if request.param == "debug":
        monkeypatch.setenv("PYPTO_DEBUG", "1")
        return "jit"
    return request.param


def small(*shape):
    return torch.randint(-3, 4, shape).float()


def flag(value):
    return torch.tensor([value], dtype=torch.int32)


def project(x, w):
    w.move(matmul(x, w, DT_FP32))


def plainly(x, w, n, out):
    w[:] = matmul(x, w, DT_FP32)
    assert w.shape == [2, 4]
    out[:] = w + 1.0


def with_another_rank(x, w, n, out):
    w[:] = reshape(matmul(x, w, DT_FP32), [2, 2, 2])
    assert w.shape == [2, 2, 2]
    out[:] = w + 1.0


def with_another_dtype(x, w, n, out):
    w[:] = pypto.cast(matmul(x, w, DT_FP32), pypto.DT_INT32)
    out[0, :] = pypto.cast(w[0] + (w[1, 2] - w[1, 2] + 1), DT_FP32)
    out[1, :] = pypto.cast(w[1] + 1, DT_FP32)


def several_times(x, w, n, out):
    project(x, w)
    w[:] = pypto.concat([w, w + 1.0], 1)
    w[:] = w[:, 4:8]
    out[:] = w


def then_updated_in_a_loop(x, w, n, out):
    project(x, w)
    for _ in loop(4):
        w[:] = w + 0.5
        w[:] = w - 0.25
    out[:] = w


def then_written_in_place(x, w, n, out):
    project(x, w)
    flat = reshape(w, [8], inplace=True)
    w[0:, :] = w[0:1] + 1.0
    flat[4:] = flat[4:8] + 1.0
    out[:] = w


def through_an_alias(x, w, n, out):
    alias = reshape(w, [32], inplace=True)
    alias[:] = matmul(x, w, DT_FP32)
    out[:] = alias + 1.0


def in_one_trip_loops(x, w, n, out):
    for _ in loop(1):
        h = x * 1.0
    for _ in loop(1):
        project(h, w)
    for _ in loop(1):
        out[:] = w + 1.0


def before_a_condition(x, w, n, out):
    h = x * 1.0
    for _ in loop(1):
        project(h, w)
        if cond(n[0] > 0):
            w[:] = w + 1.0
        else:
            w[:] = (w * 2.0 + 2.0) * 0.5
    out[:] = w


def on_both_sides(x, w, n, out):
    for _ in loop(1):
        if cond(n[0] > 0):
            w[:] = matmul(x, w, DT_FP32) + 1.0
        else:
            project(x * 2.0, w)
            w[:] = w * 0.5 + 1.0
    out[:] = w


def on_one_side_that_reads_it(x, w, n, out):
    for _ in loop(1):
        if cond(n[0] > 0):
            project(x, w)
            out[:] = w + 1.0
        else:
            out[:] = matmul(x, w, DT_FP32) + 1.0


def as_scratch_in_a_loop(x, w, n, out):
    product = matmul(x, w, DT_FP32)
    for i in loop(2):
        w[:] = product[i : i + 1]
        out[i:, :] = w + 1.0


@pytest.mark.parametrize(
    "body",
    [
        plainly,
        with_another_rank,
        with_another_dtype,
        several_times,
        then_updated_in_a_loop,
        then_written_in_place,
        through_an_alias,
        in_one_trip_loops,
        before_a_condition,
        on_both_sides,
        on_one_side_that_reads_it,
        as_scratch_in_a_loop,
    ],
)
def test_a_weight_lends_its_name_to_an_activation_and_survives(form, body):
    x, w = small(2, 8), small(8, 4)
    weight = w.clone()
    for n in 0, 1:
        with warnings.catch_warnings(action="error"):
            run(form, body, x, w, flag(n), out := torch.zeros(2, 4))
        assert_close(out, x @ weight + 1)
        assert torch.equal(w, weight)


@pytest.mark.parametrize("n", [0, 1])
def test_a_later_move_that_fits_writes_the_argument(form, n):
    def body(x, w, n, out):
        for _ in loop(1):
            if cond(n[0] > 0):
                project(x, w)
                w[:] = pypto.concat([w] * 4, 0)
        out[:] = w[6:8]

    x, w = small(2, 8), small(8, 4)
    wanted = (x @ w).repeat(4, 1) if n else w.clone()
    run(form, body, x, w, flag(n), out := torch.zeros(2, 4))
    assert_close((w, out), (wanted, wanted[6:]))


def on_one_side(x, w, n, out):
    for _ in loop(1):
        if cond(n[0] > 0):
            project(x, w)
    out[:] = w[0:2]


def in_a_loop_that_may_not_run(x, w, n, out):
    for _ in loop(n[0] > 0):
        project(x, w)
    out[:] = w[0:2]


def undone_in_a_loop_that_may_not_run(x, w, n, out):
    project(x, w)
    for _ in loop(n[0] > 0):
        w[:] = pypto.concat([w] * 4, 0)
    out[:] = w[0:2]


def for_the_next_trip(x, w, n, out):
    for _ in loop(2):
        project(x, w)
        out[:] = w


def for_the_next_trip_to_copy(x, w, n, out):
    copy = reshape(x, [4, 8], inplace=True)
    for _ in loop(2):
        copy[:] = reshape(w, [32], inplace=True)
        w[:] = out + 1.0
        out[:] = w


def never_read(x, w, n, out):
    project(x, w)


def never_read_on_one_path(x, w, n, out):
    for _ in loop(1):
        out[:] = w[0:2]
        if not cond(n[0] > 0):
            project(x, w)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("body", "text"),
    [
        (on_one_side, "Conflicted var"),
        (in_a_loop_that_may_not_run, "Conflicted var"),
        (undone_in_a_loop_that_may_not_run, "Conflicted var"),
        (for_the_next_trip, "for the next iteration"),
        (for_the_next_trip_to_copy, "for the next iteration"),
        (never_read, "does not fit the parameter"),
        (never_read_on_one_path, "does not fit the parameter"),
    ],
)
def test_what_has_no_one_shape_or_is_lost_is_an_error(form, body, text):
    with pytest.raises(PyptoError, match=text):
        run(form, body, small(2, 8), small(8, 4), flag(0), torch.zeros(2, 4))


@pytest.mark.parametrize("rows", [1, 2])
def test_a_value_that_may_be_partly_valid_is_stored_and_lent(form, rows):
    def body(x, w, n, out):
        w[:] = view(x, [2, 4], [0, 0], valid_shape=[n[0], 4])
        out[:] = pypto.sum(w, 0, True) + w.shape[0]

    x, w = small(2, 8), small(8, 4)
    wanted = torch.cat([x[:rows, :4], w[rows:]])
    run(form, body, x, w, flag(rows), out := torch.zeros(1, 4))
    assert_close((w, out), (wanted, x[:rows, :4].sum(0, True) + 2))


@pytest.mark.parametrize("form", FORMS)
def test_a_later_store_into_such_a_value_is_not_lost_silently(form):
    def body(x, n, out):
        out[:] = view(x, [2, 4], [0, 0], valid_shape=[n[0], 4])
        out[1:, :] = x[1:2, 0:4]

    with pytest.raises(PyptoError, match="does not fit the parameter"):
        run(form, body, small(2, 8), flag(1), torch.zeros(8, 4))


def test_a_tail_that_a_loop_accumulates_is_stored(form):
    def body(x, out):
        total = pypto.tensor([4, 4], DT_FP32)
        for i in loop(3):
            part = view(x, [4, 4], [i * 2, 0], valid_shape=[2, 4])
            if cond(i > 0):
                total[:] = total + part
            else:
                total[:] = part
            if cond(pypto.is_loop_end(i)):
                out[:] = total

    def mirrored(x, out):
        total = pypto.tensor([4, 4], DT_FP32)
        for i in loop(3):
            part = view(x, [4, 4], [i * 2, 0], valid_shape=[2, 4])
            if cond(i == 0):
                total[:] = part
            else:
                total[:] = total + part
                out[:] = total

    for kernel in body, mirrored:
        run(form, kernel, x := small(6, 4), out := torch.zeros(2, 4))
        assert_close(out, x.view(3, 2, 4).sum(0))


@pytest.mark.parametrize("n", [0, 1])
def test_a_chosen_parameter_can_be_reused(backend, n):
    def body(x, a, b, n, out):
        w = a if n[0] > 0 else b
        project(x, w)
        out[:] = w
        w[:] = pypto.concat([w] * 4, 0)

    x, a, b = small(2, 8), small(8, 4), small(8, 4)
    product, other = x @ (a if n else b), (b if n else a).clone()
    run("jit", body, x, a, b, flag(n), out := torch.zeros(2, 4))
    assert_close((out, *((a, b) if n else (b, a))), (product, product.repeat(4, 1), other))


def test_a_declaration_keeps_its_shape_for_the_next_recording(backend):
    x, w, out = small(2, 8), small(8, 4), torch.zeros(2, 4)
    wrapped = [pypto.from_torch(t) for t in (x, w, flag(0), out)]
    for _ in range(2):
        with pypto.function("k", *wrapped):
            plainly(*wrapped)
        assert wrapped[1].shape == [8, 4]
        pypto.runtime._device_run_once_data_from_host(*wrapped)
        assert_close(out, x @ w + 1)


@pytest.mark.parametrize("layout", ["prepacked", "NZ"])
def test_a_weight_in_another_layout_can_be_reused(backend, layout):
    format = pypto.TileOpFormat.TILEOP_NZ if layout == "NZ" else None

    @pypto.jit
    def kernel(x: pypto.Tensor(), w: pypto.Tensor(format=format), out: pypto.Tensor()):
        project(x, w)
        out[:] = w + 1.0

    x, w = small(2, 64).half(), small(64, 32).half()
    given = pypto.prepack(w) if layout == "prepacked" else w.clone()
    for _ in range(2):
        kernel(x, given, out := torch.zeros(2, 32))
        assert_close(out, x.float() @ w.float() + 1)


@pytest.mark.parametrize("form", FORMS)
def test_the_checker_finds_nothing(form):
    x, w, out = small(2, 8), small(8, 4), torch.zeros(2, 4)
    with check(strict=True):
        run(form, before_a_condition, x, w, flag(1), out)
    assert_close(out, x @ w + 1)

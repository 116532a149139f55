"""Tensors, subscripts, views, stores and reshapes."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch
from forms import run
from torch.testing import assert_close

import pypto
from pypto import DT_FP32, DT_INT32, reshape, view
from pypto.error import FeError, PyptoRtError


def evaluate(formula, x, shape, dtype=None):
    """What `formula` stores into a tensor of -1s."""

    def body(x, out):
        out[0:] = formula(x)

    out = torch.full(shape, -1, dtype=dtype or x.dtype)
    run("recording", body, x, out)
    return out


def within(values, *shape, fill=-1):
    result = torch.full(shape, fill, dtype=values.dtype)
    result[tuple(map(slice, values.shape))] = values
    return result


def test_members():
    t = pypto.Tensor(torch.Size([2, np.int64(3)]), name="t")
    t.shape.append(1)
    assert (t.shape, t.dim, t.dtype, t.name) == ([2, 3], 2, DT_FP32, "t")
    assert [extent.concrete() for extent in t.valid_shape] == [2, 3]
    twin = t.copy("u")
    assert (twin.shape, twin.name) == ([2, 3], "u") and twin.id != t.id
    assert pypto.tensor().is_empty() and not t.is_empty() and t[:] is t[:, :] is t
    t.set_cache_policy(pypto.CachePolicy.PREFETCH, True)
    assert [t.get_cache_policy(policy) for policy in pypto.CachePolicy] == [True, False]


def test_a_dynamic_axis_is_a_named_scalar():
    t = pypto.tensor([-1, 32], DT_FP32, "t")
    assert str(t.shape[0]) == "RUNTIME_GetInputShapeDim(ARG_t,0)"
    with pytest.raises(ValueError, match="not concrete"):
        assert t.shape == [-1, 32]


def test_members_stay_readable_after_recording():
    x = pypto.tensor([6, 4])
    with pypto.function("k", x):
        tail = x[4:8] + 1.0
    assert tail.shape == [4, 4] and [extent.concrete() for extent in tail.valid_shape] == [2, 4]


def test_passing_a_wrapper_builds_no_symbolic_shape():
    """Programs wrap every argument of every launch, and that shape costs more than a launch."""

    @pypto.jit
    def copy(x, out):
        out[:] = x

    for _ in range(2):
        wrappers = [pypto.from_torch(x) for x in (torch.ones(2, 3), torch.empty(2, 3))]
        copy(*wrappers)
    assert not any("_handle" in vars(wrapper) for wrapper in wrappers)


def test_a_wrapper_describes_its_tensor_as_it_was_when_wrapped():
    t = pypto.from_torch(data := torch.zeros(2, 3), "first", dynamic_axis=[0])
    t.ori_shape[1] = 7
    data.resize_(6)
    assert list(map(str, t.shape)) == ["RUNTIME_GetInputShapeDim(ARG_first,0)", "3"]


def test_from_torch_describes_its_tensor():
    data = torch.zeros(2, 3, dtype=torch.uint8)
    t = pypto.from_torch(data, dynamic_axis=[0], dtype=pypto.DT_HF8)
    assert (t.data_ptr, t.device, t.ori_shape) == (data.data_ptr(), data.device, [2, 3])
    assert t.dtype == pypto.DT_HF8 and t.name.startswith("TENSOR_")
    assert not t.shape[0].is_concrete() and t.shape[1] == 3


@pytest.mark.parametrize(
    "key",
    [np.s_[1:3], np.s_[-3:-1, :, 2:], np.s_[..., 1], np.s_[2], np.s_[-1, 1:, np.int32(0)], ...],
)
def test_subscripts_read_as_in_torch(backend, key):
    x = torch.randn(4, 3, 5)
    assert torch.equal(evaluate(lambda t: t[key], x, x[key].shape), x[key])


@pytest.mark.parametrize("key", [np.s_[1:3], np.s_[-3:-1, :, 2:], np.s_[..., 1], np.s_[2, 1], ...])
def test_subscripts_write_as_in_torch(backend, key):
    def body(value, out):
        out[key] = value

    out, wanted = torch.zeros(4, 3, 5), torch.zeros(4, 3, 5)
    wanted[key] = value = torch.randn(out[key].shape)
    run("recording", body, value, out)
    assert torch.equal(out, wanted)


@pytest.mark.parametrize("form", ["jit", "recording"])
def test_a_subscript_with_an_index_keeps_the_valid_shape(backend, form):
    def body(new, cache, top):
        top[:] = cache[0, 4:12, :].amax(0)
        cache[1, 2:, :] = new[0:16, :]
        cache[0, 0:, 3] = new[0:16, 0]

    new, cache, top = torch.rand(3, 4), -1 - torch.rand(2, 7, 4), torch.empty(4)
    wanted, largest = cache.clone(), cache[0, 4:].amax(0)
    wanted[1, 2:5], wanted[0, :3, 3] = new, new[:, 0]
    run(form, body, new, cache, top, dynamic=[0])
    assert torch.equal(cache, wanted) and torch.equal(top, largest)


def test_a_tensor_in_a_slice_gathers(backend):
    def body(x, index, out):
        out[:] = x[1:index]

    x, index, out = torch.randn(2, 4), torch.tensor([[3, 0], [1, 1]]), torch.empty(2, 2)
    run("recording", body, x, index, out)
    assert torch.equal(out, x.gather(1, index))


def test_elements_are_read_at_run_time_and_as_zero_outside(backend):
    def body(x, out):
        computed = pypto.cast(x, DT_INT32) + 1
        for k, value in enumerate([x[-1], x[x[0]], x[pypto.SymbolicScalar(-1)], x[9], computed[1]]):
            out[k] = value

    out = torch.zeros(5, dtype=torch.int32)
    run("recording", body, torch.tensor([1, 20, -30], dtype=torch.int16), out)
    assert out.tolist() == [-30, 20, -30, 0, 21]


def test_slice_bounds_cancel_across_separate_reads(backend):
    def body(x, starts, out):
        for b in pypto.loop(2):
            out[b * 2 :] = x[starts[b].max(0) + b : starts[b].max(0) + b + 2]

    x, out = torch.randn(8), torch.empty(4)
    run("recording", body, x, torch.tensor([-5, 4]), out)
    assert torch.equal(out, x[[0, 1, 5, 6]])


X = torch.arange(1.0, 25).view(4, 6)


@pytest.mark.parametrize(
    ("formula", "wanted"),
    [
        (lambda x: x[2:8, 4:8], X[2:, 4:]),
        (lambda x: view(x, [2, 2], [9, 0]), X[:0]),
        (lambda x: view(x, [3, 3], [-1, 0]), torch.cat([torch.zeros(1, 3), X[:2, :3]])),
        (lambda x: view(x, [2, 2], [1, 1], valid_shape=[4, -1]), X[:0]),
        (lambda x: view(x, [2, 2], [1, 1], valid_shape=[4, 1]), X[1:3, 1:2]),
        (lambda x: view(x[3:5], [2, 6], [0, 0], valid_shape=[2, 6]), within(X[3:], 2, 6, fill=0)),
        (lambda x: x[2:6][1:4], X[3:]),
        (lambda x: reshape(x, [-1, 8]), X.view(3, 8)),
        (lambda x: reshape(x[3:5], [3, 4]), within(X[3], 12, fill=0).view(3, 4)),
        (lambda x: reshape(x[2:6, 3:7], [2, 8], valid_shape=[1, 6]), X[2:, 3:].reshape(1, 6)),
        (lambda x: pypto.unsqueeze(view(x[0], [8], [2]), 0), X[:1, 2:]),
        (lambda x: x[3:5].clone(), X[3:]),
        (lambda x: (x + 1.0).reshape([3, 8], valid_shape=[1, 1], inplace=True), X.view(3, 8) + 1),
    ],
)
def test_what_is_valid_is_what_is_stored(backend, formula, wanted):
    assert torch.equal(evaluate(formula, X, (8, 8)), within(wanted, 8, 8))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16, torch.int32, torch.int64])
def test_a_view_reinterprets_bytes(backend, dtype):
    wanted = X.view(dtype)
    ours = pypto.converter._dtype_from(dtype)
    assert torch.equal(evaluate(lambda x: view(x, dtype=ours), X, wanted.shape, dtype), wanted)


def test_a_view_is_a_snapshot_and_writing_it_changes_only_itself(backend):
    def body(x, out):
        before = x[0:2]
        x[0:] = pypto.full([1], 9.0, DT_FP32)
        before[1:] = pypto.full([1], 7.0, DT_FP32)
        out[:] = before

    x, out = torch.tensor([1.0, 2.0]), torch.empty(2)
    run("recording", body, x, out)
    assert (x.tolist(), out.tolist()) == ([9, 2], [1, 7])


def test_aliases_of_a_local_see_each_others_writes(backend):
    def body(x, out):
        local = pypto.tensor([4, 6], DT_FP32)
        flat = reshape(local, [24], inplace=True)
        local[:] = x
        flat[:] = flat * 2.0
        pypto.assemble([(x[0], [0]), (x[1], [3])], flat, parallel=True)
        out[:] = local

    run("recording", body, X, out := torch.empty(4, 6))
    assert torch.equal(out.flatten(), torch.cat([X[0, :3], X[1], 2 * X.flatten()[9:]]))


@pytest.mark.parametrize(
    ("shape", "dtype", "wanted"),
    [
        ((24,), torch.float32, X.flatten()),
        ((6, 4), torch.float32, X.view(6, 4)),
        ((2, 8), torch.float32, within(X[:2], 2, 8)),
        ((4, 6), torch.int32, X.int()),
    ],
)
@pytest.mark.parametrize("dynamic", [(), (0, 1)])
def test_a_move_to_a_parameter_reshapes_clips_or_converts(backend, shape, dtype, wanted, dynamic):
    def body(x, out):
        out[:] = x if dtype is torch.float32 else x[0:4]

    is_misfit = wanted.numel() != X.numel() and not dynamic
    with pytest.raises(PyptoRtError, match="does not fit") if is_misfit else nullcontext():
        run("recording", body, X, out := torch.full(shape, -1, dtype=dtype), dynamic=dynamic)
    assert torch.equal(out, torch.full_like(out, -1) if is_misfit else wanted)


def test_a_moved_dynamic_tensor_shares_no_memory(backend):
    def body(x, out):
        copy = pypto.tensor()
        copy[:] = x
        copy[0:] = pypto.zeros(1)
        out[:] = copy

    x, out = torch.ones(3), torch.empty(3)
    run("recording", body, x, out, dynamic=[0, 1])
    assert (x.tolist(), out.tolist()) == ([1, 1, 1], [0, 1, 1])


def test_a_16_bit_value_is_rounded_by_a_move_and_not_before(backend):
    def body(x, kept, rounded):
        total, holder = x + 2048.0, pypto.tensor()
        holder[:] = total
        kept[:], rounded[:] = total - 2048.0, holder - 2048.0

    x, kept, rounded = (torch.full((1,), 0.5).half() for _ in range(3))
    run("recording", body, x, kept, rounded)
    assert_close((kept.item(), rounded.item()), (0.5, 0.0))


N = pypto.SymbolicScalar("n")


@pytest.mark.parametrize(
    ("misuse", "kind", "text"),
    [
        (lambda t, d: list(t), FeError, "not iterable"),
        (lambda t, d: t[::2], FeError, "step"),
        (lambda t, d: t[..., ...], FeError, "ellipsis"),
        (lambda t, d: t[0, 0, 0], FeError, "too many"),
        (lambda t, d: t["0"], FeError, "index"),
        (lambda t, d: t[0.5:2], FeError, "index"),
        (lambda t, d: t[0, 0], FeError, "integer tensors"),
        (lambda t, d: t[N:], ValueError, "constant"),
        (lambda t, d: d[:, 0:2], ValueError, "constant"),
        (lambda t, d: t.move(1.0), FeError, "only a tensor"),
        (lambda t, d: t.__setitem__(0, t), FeError, "slices"),
        (lambda t, d: view(t, [2], [0, 0]), FeError, "2 entries"),
        (lambda t, d: view(t, [N, 2], [0, 0]), FeError, "constant"),
        (lambda t, d: view(t, [2, 2], [0, 0], valid_shape=[5, 2]), FeError, "exceeds"),
        (lambda t, d: view(t[0:1, 0:1], dtype=pypto.DT_INT64), FeError, "whole number"),
        (lambda t, d: d + 1.0, RuntimeError, "Dynamic shape tensors are not allowed"),
        (lambda t, d: t.assemble(d, [0, 0]), RuntimeError, "src tensor requires integer"),
        (lambda t, d: t.assemble(t[0], [0, 0]), RuntimeError, "rank"),
        (lambda t, d: reshape(t, [N, 2]), FeError, "requires integer shape"),
        (lambda t, d: reshape(t, [5, 5]), RuntimeError, "counts differ"),
        (lambda t, d: reshape(t, [-1, -1]), FeError, "cannot be reshaped"),
        (lambda t, d: reshape(t, [24], valid_shape=[2], inplace=True), FeError, "Inplace=true"),
        (lambda t, d: pypto.tensor([-2]), FeError, "-2"),
        (lambda t, d: pypto.tensor([2.0]), FeError, "integer"),
        (lambda t, d: pypto.tensor([2**30, 2**30]), FeError, "too large"),
        (lambda t, d: pypto.tensor() + 1.0, FeError, "empty"),
        (lambda t, d: pypto.from_torch(X.T), FeError, "not all tensors are contiguous"),
        (lambda t, d: pypto.from_torch(X, dtype=torch.int8), FeError, "expected a data type"),
        (lambda t, d: pypto.from_torch(X, tensor_format="NZ"), FeError, "must be a TileOpFormat"),
        (lambda t, d: pypto.loop(2), FeError, "only in a kernel"),
    ],
)
def test_misuse_is_refused(misuse, kind, text):
    with pytest.raises(kind, match=text):
        misuse(pypto.tensor([4, 6], DT_FP32), pypto.tensor([-1, 6], DT_FP32))

"""Arguments that are not contiguous."""

import itertools
import random

import ml_dtypes
import numpy as np
import pytest
import torch

import pypto
from pypto import DT_FP32, DYNAMIC, Tensor
from pypto.language.extensions import Extension
from pypto.runtime import hooks, linker, placement
from pypto.runtime.jit import JitCallableWrapper
from pypto.runtime.kernel import Kernel

WIDTH = 20
Rows = Tensor([DYNAMIC, WIDTH], DT_FP32)
Heads = Tensor([DYNAMIC, 3, DYNAMIC, WIDTH], DT_FP32)


def doubling():
    @pypto.frontend.jit
    def double(x: Rows, out: Rows):
        for i in pypto.loop((x.shape[0] + 3) // 4):
            out[4 * i : 4 * i + 4, :] = x[4 * i : 4 * i + 4, :] * 2

    return double


def adding():
    @pypto.frontend.jit
    def add(x: Heads, out: Heads):
        for b in pypto.loop(x.shape[0]):
            for s in pypto.loop(x.shape[2]):
                part = (slice(b, b + 1), slice(None), slice(s, s + 1), slice(None))
                out[part] = out[part] + x[part]

    return add


def splitting():
    @pypto.frontend.jit
    def split(x: Rows, low: Rows, high: Rows):
        for i in pypto.loop(x.shape[0]):
            low[i : i + 1, :] = x[i : i + 1, :] - 1
            high[i : i + 1, :] = x[i : i + 1, :] + 1

    return split


@pytest.fixture(autouse=True)
def fresh_kernels():
    JitCallableWrapper._kernel_module_cache.clear()


@pytest.fixture
def routes(monkeypatch):
    """Notes each launch that takes the general way, and each copy."""
    seen = []

    def noting(name, original):
        return lambda *arguments: (seen.append(name), original(*arguments))[1]

    monkeypatch.setattr(Kernel, "_launch", noting("general", Kernel._launch))
    monkeypatch.setattr(placement, "Copy", noting("copy", placement.Copy))
    return seen


def numbers(*shape):
    return torch.randint(-99, 99, shape).float()


ROWS = {
    "contiguous": ((7, WIDTH), lambda t: t),
    "columns": ((7, 50), lambda t: t[:, 3 : 3 + WIDTH]),
    "alternate rows": ((14, WIDTH), lambda t: t[1::2]),
    "transposed": ((WIDTH, 7), lambda t: t.T),
    "alternate columns": ((7, 2 * WIDTH), lambda t: t[:, ::2]),
}


@pytest.mark.parametrize("target", ROWS)
def test_a_kernel_touches_only_the_elements_of_its_views(backend, target):
    double, (shape, view) = doubling(), ROWS[target]
    inputs = [view(numbers(*shape)) for shape, view in ROWS.values()]
    inputs += [numbers(WIDTH).expand(7, WIDTH), numbers(7, 1).expand(7, WIDTH)]
    for x in inputs * 2 if target == "columns" else inputs[:2] * 2:
        memory = numbers(*shape)
        wanted, version = memory.clone(), memory._version
        view(wanted).copy_(2 * x)
        double(x, view(memory))
        assert torch.equal(memory, wanted)
        assert memory._version > version


def test_a_copied_output_keeps_what_the_kernel_does_not_write(backend):
    out = numbers(WIDTH, 8).T
    x, old = numbers(4, WIDTH), out.clone()
    doubling()(x, out)
    assert torch.equal(out, torch.cat([2 * x, old[4:]]))


def test_sizes_and_strides_change_without_compiling_or_leaving_the_launcher(routes):
    add = adding()
    for trip, (batch, length) in enumerate([(2, 3), (1, 5), (3, 4), (2, 2), (4, 6)]):
        cache = numbers(batch, 3, 7 + trip, WIDTH)
        packed = numbers(batch, length, 3 * (3 + trip) * WIDTH)
        out = packed[..., : 3 * WIDTH].view(batch, length, 3, WIDTH).transpose(1, 2)
        wanted = packed.clone()
        wanted[..., : 3 * WIDTH] += cache[:, :, :length].transpose(1, 2).flatten(2)
        add(cache[:, :, :length], out)
        assert torch.equal(packed, wanted)
    assert routes == ["general"]


def test_one_launcher_is_right_for_any_strides(backend):
    add, rng = adding(), random.Random(0)

    def drawn(shape):
        """Axes of length 1 get any strides."""
        order = rng.choice([(0, 1, 2, 3), (0, 2, 1, 3)])
        strides, end = [1] * 4, WIDTH
        for axis in reversed(order[:-1]):
            strides[axis] = end + 5 * (axis == order[2] or rng.random() < 0.1)
            end = strides[axis] * max(shape[axis], 1)
            if shape[axis] == 1 and rng.random() < 0.5:
                strides[axis] = rng.choice([0, 1, 2**55])
        return numbers(end), strides

    for _ in range(12):
        shape = (rng.randrange(3), 3, rng.randrange(1, 3), WIDTH)
        (source, read), (memory, written) = drawn(shape), drawn(shape)
        x, wanted = source.as_strided(shape, read), memory.clone()
        wanted.as_strided(shape, written).add_(x)
        add(x, memory.as_strided(shape, written))
        assert torch.equal(memory, wanted)


def test_column_slices_of_one_tensor_are_separate_arguments(backend, routes):
    split = splitting()
    for rows in 5, 9:
        x, low, high = numbers(rows, 3 * WIDTH).chunk(3, -1)
        split(x, low, high)
        assert torch.equal(low, x - 1)
        assert torch.equal(high, x + 1)
    assert backend != "cpu" or routes == ["general"]


def test_column_slices_of_one_tensor_share_the_code_of_separate_ones(monkeypatch):
    patterns, split = [], splitting()
    session = hooks.Session(load_kernel=lambda *x: patterns.append(x[1]) or linker.kernel(*x))
    monkeypatch.setattr(hooks, "session", session)
    split(*(numbers(5, 50)[:, :WIDTH] for _ in range(3)))
    split(*numbers(5, 3 * WIDTH).chunk(3, -1))
    assert [x.groups for x in patterns] == [(0, 1, 2)]


@pytest.mark.parametrize("name", ["columns", "transposed"])
def test_one_view_may_be_both_input_and_output(backend, name):
    @pypto.frontend.jit
    def running_sum(x: Rows, out: Rows):
        for i in pypto.loop(1, x.shape[0]):
            out[i : i + 1, :] = x[i : i + 1, :] + x[i - 1 : i, :]

    shape, view = ROWS[name]
    for is_same in False, True, True, False:
        memory, other = numbers(*shape), numbers(*shape)
        old = view(memory).clone()
        running_sum(view(memory), out := view(memory if is_same else other))
        assert torch.equal(out[1:], old.cumsum(0)[1:] if is_same else old[1:] + old[:-1])


def test_one_view_may_come_in_two_shapes(backend):
    @pypto.frontend.jit
    def twice(x: Tensor([4, 2, 3], DT_FP32), out: Tensor([4, 6], DT_FP32)):
        for _ in pypto.loop(2):
            out[:] = pypto.reshape(x + 1, [4, 6])

    memory = torch.zeros(4, 8)
    twice(memory[:, :6].view(4, 2, 3), memory[:, :6])
    assert memory.tolist() == [[2] * 6 + [0] * 2] * 4


@pytest.mark.parametrize(
    ("views", "message"),
    [
        (lambda t: (t[:, :WIDTH], t[0, WIDTH:40].expand(6, -1)), "'out', whose elements overlap"),
        (lambda t: (t[:, :WIDTH] + 0, t[0].unfold(0, WIDTH, 5)), "'out', whose elements overlap"),
        (lambda t: (t[:, :WIDTH], t[:, 19:39]), "'out', which overlaps 'x'"),
        (lambda t: (t[:, 26:46], t.view(-1, WIDTH)[:6]), "'out', which overlaps 'x'"),
        (lambda t: (t[:5, :WIDTH], t[1:, :WIDTH]), "'out', which overlaps 'x'"),
        (lambda t: (t[:5, :WIDTH], t[:, :WIDTH]), "'out', which overlaps 'x'"),
    ],
)
def test_an_output_that_overlaps_is_an_error_in_any_call(backend, views, message):
    double, memory = doubling(), numbers(6, 50)
    double(
        *(x.new_empty(6, 50)[:, :WIDTH] if not x.is_contiguous() else x + 0 for x in views(memory))
    )
    old = memory.clone()
    with pytest.raises(pypto.error.FeError, match=message):
        double(*views(memory))
    assert torch.equal(memory, old)


def test_overlap_is_judged_exactly():
    rng, memory = random.Random(0), torch.arange(200, dtype=torch.int32)
    for _ in range(300):
        a, b = (
            memory.as_strided(
                [rng.randrange(1, 4) for _ in range(3)],
                [rng.randrange(25) for _ in range(3)],
                rng.randrange(9),
            )
            for _ in range(2)
        )
        ours, theirs = a.flatten().tolist(), b.flatten().tolist()
        meet = not set(ours).isdisjoint(theirs) and not (a.is_contiguous() and b.is_contiguous())
        try:
            placement.refuse_overlaps([a, b], [True, False], "ab")
        except pypto.error.FeError:
            assert meet or len(set(ours)) < len(ours)
        else:
            assert (not meet or ours == theirs) and len(set(ours)) == len(ours)


def test_a_repeated_call_notices_every_overlap():
    double, rng = doubling(), random.Random(0)
    for _ in range(300):
        memory, places = numbers(400), torch.arange(400)
        x, out = (
            ((3, WIDTH), (rng.choice([25, 50, 60, 100]), 1), 5 * rng.randrange(20)) for _ in "xo"
        )
        ours, theirs = (set(places.as_strided(*view).flatten().tolist()) for view in (x, out))
        if x != out and ours & theirs:
            with pytest.raises(pypto.error.FeError, match="overlaps"):
                double(memory.as_strided(*x), memory.as_strided(*out))
        else:
            wanted = 2 * memory.as_strided(*x)
            double(memory.as_strided(*x), memory.as_strided(*out))
            assert torch.equal(memory.as_strided(*out), wanted)


@pytest.mark.parametrize(
    ("shape", "is_copied"),
    [([6, 4, 5], False), ([6, 1, 20], False), ([120], True), ([3, 40], True)],
)
def test_a_parameter_is_copied_only_if_a_reshape_crosses_its_gaps(backend, shape, is_copied):
    @pypto.frontend.jit
    def kernel(x: Tensor([2, 3, WIDTH], DT_FP32), out: Tensor([2, 3, WIDTH], DT_FP32)):
        seen, target = (pypto.reshape(t, shape, inplace=True) for t in (x, out))
        pypto.assemble(seen[:2] + 1, [1] + [0] * (len(shape) - 1), target)

    x, memory = numbers(2, 3, 30)[..., :WIDTH], numbers(2, 3, 30)
    wanted, flat = memory.clone(), memory[..., :WIDTH].reshape(shape).clone()
    flat[1:3] = x.reshape(shape)[:2] + 1
    wanted[..., :WIDTH] = flat.view(2, 3, WIDTH)
    with pypto.ir.remarks.listening() as heard:
        kernel(x, memory[..., :WIDTH])
    assert torch.equal(memory, wanted)
    if any(remark.kind == "pass" for remark in heard):
        assert any(remark.kind == "copied" for remark in heard) == is_copied


def test_numpy_arrays_may_run_backwards(backend):
    double = doubling()
    views = [np.s_[:, :WIDTH], np.s_[::-1, :WIDTH], np.s_[:, :-21:-1], np.s_[::-1, ::-2]]
    for read, written in itertools.product(views, repeat=2):
        source, memory = numbers(5, 40).numpy(), numbers(5, 40).numpy()
        wanted = memory.copy()
        wanted[written] = 2 * source[read]
        double(source[read], memory[written])
        assert np.array_equal(memory, wanted)
    x, out = numbers(5, WIDTH).numpy(), np.zeros((5, WIDTH), np.float32)
    for view in x, x[::-1], np.broadcast_to(x[0], x.shape):
        double(view, out)
        assert np.array_equal(out, 2 * view)
    with pytest.raises(pypto.error.FeError, match="overlaps"):
        double(x, x[::-1])
    assert np.array_equal(pypto.prepack(x[::-1]).unpack(), x[::-1])
    with pytest.raises(pypto.error.FeError, match="not all tensors are contiguous"):
        pypto.from_torch(x[::-1])


def test_narrow_and_blocked_tensors_are_copied(backend):
    @pypto.frontend.jit
    def widen(x: Tensor([4, 8], pypto.DT_FP4_E2M1), out: Tensor([4, 8], DT_FP32)):
        out[:] = pypto.cast(x, DT_FP32)

    blocks = Tensor([DYNAMIC, 5], DT_FP32, format=pypto.TileOpFormat.TILEOP_NZ)

    @pypto.frontend.jit
    def blocked(x: blocks, out: blocks):
        out[:3, :5] = x[:3, :5]

    codes, out = torch.randint(256, (4, 9), dtype=torch.uint8)[:, 2:6], torch.zeros(8, 4).T
    widen(codes.view(torch.float4_e2m1fn_x2), out)
    values = torch.stack([codes & 15, codes >> 4], -1).flatten(1).numpy()
    assert np.array_equal(out, values.view(ml_dtypes.float4_e2m1fn).astype(np.float32))
    x, out = numbers(3, 9)[:, 1:6], torch.zeros(3, 8)[:, :5]
    blocked(x, out)
    assert torch.equal(out, x)


@pytest.mark.parametrize("name", ["columns", "transposed"])
def test_autograd_sees_a_strided_output_as_any_other(backend, name):
    double, (shape, view) = doubling(), ROWS[name]
    x, out = torch.ones(7, WIDTH, requires_grad=True) * 1, view(torch.zeros(shape))
    double(x, out)
    with pytest.raises(pypto.error.PyptoRtError, match="has no derivative"):
        out.sum().backward()
    with torch.inference_mode():
        out = view(torch.zeros(shape))
    double(x.detach(), out)
    assert out.eq(2).all()


def test_whole_tensors_and_results_take_any_strides(backend):
    @pypto.frontend.jit
    def centred(x: Tensor([DYNAMIC, DYNAMIC, DYNAMIC], DT_FP32)):
        return x - pypto.amax(x, -1, True)

    t = numbers(4, 6, 10)
    for x in t[..., :5], t.transpose(0, 1), t.permute(2, 0, 1), t[:1, :, 1:2], t[:, :0, :3]:
        assert torch.equal(centred(x), x - x.amax(-1, True))


def test_a_lazy_sign_is_not_lost():
    @pypto.frontend.jit
    def copy(x: Tensor([4, 1], DT_FP32), out: Tensor([4, 1], DT_FP32)):
        out[:] = x

    z = torch.randn(4, 1, dtype=torch.complex64)
    copy(z.imag, out := torch.zeros(4, 1))
    assert torch.equal(out, z.imag)
    with pytest.raises(pypto.error.FeError, match="lazily negated"):
        copy(z.conj().imag, out)


def test_debugging_takes_strides_and_refuses_overlaps(monkeypatch):
    monkeypatch.setenv("PYPTO_DEBUG", "1")
    double, row, out = doubling(), numbers(WIDTH), torch.zeros(WIDTH, 3).T
    double(row.expand(3, -1), out)
    assert torch.equal(out, 2 * row.expand(3, -1))
    with pytest.raises(pypto.error.FeError, match="whose elements overlap"):
        double(out, row.expand(3, -1))
    memory = row.repeat(3, 1)
    with pytest.raises(pypto.error.FeError, match="which overlaps"):
        double(memory[:1].expand(3, -1), memory)
    assert torch.equal(memory, row.expand(3, -1))


def test_a_launch_notes_the_extension(monkeypatch):
    traces, double = [], doubling()
    session = hooks.Session(on_trace=lambda tracing: traces.append(tracing.traced))
    monkeypatch.setattr(hooks, "session", session)
    double(numbers(3, WIDTH), torch.zeros(3, WIDTH))
    assert not traces[0].extensions
    double(numbers(3, WIDTH), torch.zeros(WIDTH, 3).T)
    ((extension, name, position),) = traces[0].extensions
    assert (extension, name, position.file) == (Extension.STRIDES, "out", __file__)

"""Products whose operands and epilogues are fused: their values, and where their data goes."""

import pytest
import torch
import torch.nn.functional as F
from cpu.quantised import PACKINGS, Linear
from generator.memory import guarded

import pypto
from pypto import DT_FP32, Tensor
from pypto.backends.cpu import pipeline
from pypto.backends.cpu.matmul.nodes import Layout, MicroKernel, Stream
from pypto.ir import nests
from pypto.ir import tile as ir
from pypto.runtime import disk_cache


@pytest.fixture
def programs(monkeypatch):
    """The final buffer IR of each kernel that is compiled."""
    found, lower = [], pipeline.lower

    def spy(*arguments):
        found.append(lower(*arguments))
        return found[-1]

    monkeypatch.setattr(pipeline, "lower", spy)
    monkeypatch.setattr(disk_cache, "load", lambda name: None)
    return found


def nodes(block, kind):
    return [node for node in ir.walk(block) if isinstance(node, kind)]


def readers(block, buffer):
    return [node for node in nodes(block, nests.Nest) if buffer in nests.buffers(node)]


def whole(*shape):
    """Sums of products of these are exact in any order."""
    return torch.randint(-4, 5, shape).float()


def check(linear, m, k, n, *, is_prepacked=False):
    arguments, wanted = linear.case(m, k, n)
    x, w, *others = (guarded(x, at_end=True) for x in arguments)
    linear.kernel()(x, pypto.prepack(w) if is_prepacked else w, *others)
    assert torch.equal(others[-1].double(), wanted)


@pytest.mark.sampled(cases=24)
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("rows", [1, 5, 40])
@pytest.mark.parametrize("name", PACKINGS)
def test_quantised_weights_are_decoded_on_the_way(programs, name, rows, transposed):
    dtype = torch.bfloat16 if (rows == 5) == transposed else torch.float32
    check(Linear(PACKINGS[name], dtype, transposed), rows, 384, 160)
    program = programs[-1]
    if rows < 40:
        assert {type(x) for x in readers(program.body, program.params[1].buffer)} == {Stream}
    else:
        assert nodes(program.body, MicroKernel) and not nodes(program.body, Stream)


@pytest.mark.parametrize("name", ["adjacent nibbles", "words", "halves of a group", "INT8"])
def test_an_integer_sum_may_end_inside_the_weights(name):
    """VNNI biases B, and the correction for that must not count A past its end."""
    linear = Linear(PACKINGS[name], torch.int8, transposed=True)
    kernel = linear.kernel(is_cut_short=True)
    for live in 256, 101, 0:
        arguments, wanted = linear.case(2, 256, 40, live)
        kernel(*arguments)
        assert torch.equal(arguments[-1].double(), wanted)


@pytest.mark.parametrize("name", ["words", "words along N", "adjacent nibbles", "halves along N"])
def test_prepacked_codes_are_read_in_strips(programs, name):
    """With so long a sum, a thread takes as few columns as it can."""
    linear = Linear(PACKINGS[name], torch.float32, transposed=False)
    check(linear, 1, 4096, 384, is_prepacked=True)
    assert {x.layout for x in nodes(programs[-1].body, Stream)} == {Layout.STRIPS}
    check(linear, 40, 256, 384, is_prepacked=True)
    assert max(len(x.outputs) for x in nodes(programs[-1].body, nests.Nest)) <= 8


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_what_lies_past_the_end_of_a_sum_is_never_multiplied(dtype, transposed):
    @pypto.jit
    def kernel(a: Tensor(), b: Tensor(), live: Tensor(), out: Tensor()):
        rows = pypto.view(a, a.shape, [0, 0], valid_shape=[live[0], live[1]])
        out[0:, 0:] = pypto.matmul(rows, b, DT_FP32, b_trans=transposed)

    for m, k in (1, 77), (5, 1), (3, 77), (10, 77), (40, 77), (40, 0), (3, 0):
        a, b, out = whole(40, 160).to(dtype), whole(160, 150).to(dtype), torch.ones(40, 150)
        a[:, k:], b[k:] = torch.inf, torch.nan
        kernel(a, b.T.contiguous() if transposed else b, torch.tensor([m, k]).int(), out)
        assert torch.equal(out[:m], a[:m, :k].float() @ b[:k].float())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int8], ids=str)
@pytest.mark.parametrize("rows", [1, 40])
def test_a_sum_of_no_terms_is_zero(rows, dtype):
    @pypto.jit
    def kernel(a: Tensor([rows, -1]), b: Tensor([-1, 300]), out: Tensor()):
        out[:] = pypto.matmul(a[:, 0:512], b[0:512, :], out.dtype) + 1

    out = torch.zeros(rows, 300, dtype=torch.int32 if dtype is torch.int8 else None)
    kernel(torch.ones(rows, 0, dtype=dtype), torch.ones(0, 300, dtype=dtype), out)
    assert out.eq(1).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_bits_of_a_plain_product_depend_on_k_alone(dtype):
    def product(a, b, transposed=False, arrange=lambda b: b):
        @pypto.jit
        def kernel(a: Tensor(), b: Tensor(), out: Tensor()):
            out[:] = pypto.matmul(a, b, DT_FP32, b_trans=transposed)

        out = torch.empty(len(a), b.shape[1])
        kernel(a, arrange((b.T if transposed else b).contiguous()), out)
        return out

    a, b = torch.randn(40, 1031).to(dtype), torch.randn(1031, 90).to(dtype)
    wanted = product(a, b)
    torch.testing.assert_close(wanted.double(), a.double() @ b.double(), rtol=1e-4, atol=1e-3)
    for m, transposed in (1, True), (9, False), (40, True):
        assert torch.equal(product(a[:m], b, transposed), wanted[:m])
        assert torch.equal(product(a[:m], b, transposed, pypto.prepack), wanted[:m])
    assert torch.equal(product(a, b[:, :3]), wanted[:, :3])


@pytest.mark.parametrize("rows", [1, 40])
def test_an_epilogue_leaves_no_copy_of_the_totals(programs, rows):
    @pypto.jit
    def kernel(a: Tensor(), b: Tensor(), bias: Tensor(), out: Tensor()):
        out[:] = pypto.cast(pypto.relu(pypto.matmul(a, b, DT_FP32) + bias), pypto.DT_BF16)

    a, b, bias = whole(rows, 96), whole(96, 2000), whole(1, 2000)
    kernel(a, b, bias, out := torch.empty(rows, 2000, dtype=torch.bfloat16))
    assert torch.equal(out, torch.relu(a @ b + bias).bfloat16())
    (product,) = nodes(programs[-1].body, nests.Contraction)
    assert product.total.buffer.size < out.numel()


@pytest.mark.parametrize("shape", [(1, 1, 4096), (1, 1100, 400), (3, 20, 40)], ids=str)
def test_a_consumer_may_reach_further_than_the_product_is_valid(shape):
    @pypto.jit
    def kernel(a: Tensor(), b: Tensor(), live: Tensor(), out: Tensor()):
        a = pypto.view(a, a.shape, [0, 0, 0], valid_shape=[live[0], live[1], 16])
        b = pypto.view(b, b.shape, [0, 0, 0], valid_shape=[live[0], 16, live[2]])
        out[:] = pypto.view(pypto.matmul(a, b, DT_FP32), shape, [0, 0, 0], valid_shape=shape) + 1.0

    batch, m, n = shape
    a, b = whole(batch, m, 16), whole(batch, 16, n)
    for live in (1, 1, 5), (0, m, n):
        kernel(a, b, torch.tensor(live).int(), out := torch.zeros(shape))
        wanted, box = torch.ones(shape), tuple(map(slice, live))
        wanted[box] += (a @ b)[box]
        assert torch.equal(out, wanted)


@pytest.mark.parametrize("changes", ["nothing", "b", "b by another name"])
def test_weights_are_packed_before_a_loop_unless_it_changes_them(programs, changes):
    @pypto.jit
    def kernel(state: Tensor(), b: Tensor(), other: Tensor(), changes):
        for _ in pypto.loop(5):
            state[:] = pypto.clip(pypto.matmul(state, b, DT_FP32, b_trans=True), -3.0, 3.0)
            if changes != "nothing":
                (b if changes == "b" else other)[0:, 0:] = state

    state, memory = whole(24, 72), whole(80, 72)
    wanted, theirs = state.clone(), memory.clone()
    for _ in range(5):
        wanted = (wanted @ theirs[:72].T).clip(-3, 3)
        if changes != "nothing":
            theirs[0 if changes == "b" else 8 :][:24] = wanted
    kernel(state, memory[:72], memory[8:], changes)
    assert torch.equal(state, wanted)
    program = programs[-1]
    (loop,) = (x for x in nodes(program.body, nests.For) if not x.parallel and x.count.value == 5)
    assert bool(readers(loop.body, program.params[1].buffer)) == (changes != "nothing")


@pytest.mark.parametrize(
    ("inputs", "outputs", "groups", "stride", "dilation"),
    [(3, 40, 1, 2, 1), (16, 24, 1, 1, 2), (12, 12, 12, 1, 1), (8, 4, 2, 3, 1)],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_convolutions(dtype, inputs, outputs, groups, stride, dilation):
    @pypto.jit
    def kernel(x: Tensor(), w: Tensor(), out: Tensor()):
        out[:] = pypto.conv(x, w, x.dtype, [stride] * 2, [1] * 4, [dilation] * 2, groups=groups)

    x, w = whole(2, inputs, 19, 37), whole(outputs, inputs // groups, 3, 3)
    wanted = F.conv2d(x.double(), w.double(), None, stride, 1, dilation, groups).to(dtype)
    kernel(guarded(x.to(dtype), at_end=True), w.to(dtype), out := torch.empty_like(wanted))
    assert torch.equal(out, wanted)


def test_a_known_few_rows_stream_even_small_weights(programs):
    @pypto.jit
    def product(x: Tensor(), w: Tensor()):
        return pypto.matmul(x, w, DT_FP32, b_trans=True)

    x, w = whole(8, 64), whole(48, 64)
    assert torch.equal(product(x, w), x @ w.T)
    body = programs[-1].body
    assert nodes(body, Stream) and not nodes(body, MicroKernel)

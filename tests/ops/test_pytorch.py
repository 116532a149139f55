"""Kernels that are spelt as in torch: the same text runs on torch's tensors as their oracle."""

import inspect

import pytest
import torch
from ops.harness import assert_same, bare, data, run

import pypto
from pypto.error import PyptoError
from pypto.language import ops, pytorch, trace
from pypto.language.extensions import Extension

TEXTS = [
    "abs(x), 2 ** x, 2.0 ** i, 7 % (i + 9), 20 // (i + 9), 1 << (i & 3), 64 >> (i & 3)",
    "~i, i & 6, 5 | i, i ^ i.flip(0), i << 2, i >> 1, ((x > 0) & ~(y > 0) | (x < y)).int()",
    "x.to(torch.float16).float(), x.bfloat16().type_as(y), x.long(), i.double(), i.bool().int()",
    "x.sum(dim=(0, 1), keepdim=True), i.sum(1, dtype=torch.int64), x.half().mean(1, dtype=x.dtype)",
    "x.var(-1, unbiased=False), x.max(dim=1).values, x.min(0).indices, x.max(y)",
    "x.where(x > 0, other=y), x.pow(exponent=2), x.atan2(other=y), x.permute(dims=(1, 0))",
    "x.view(2, -1), x.view((3, 8)), x.reshape(-1), x.view(torch.int32), x.t().contiguous()",
    "x.view(x.size(0), x.numel() // 8, x.ndim), x.view_as(y.T), x.topk(2, sorted=False)[0]",
    "(x + 0).mul_(0.5).add_(y, alpha=2).clamp_(min=0).sqrt_(), x.clone().copy_(i[:1])",
    "x[i[0] % 4, i[1] % 6 - 6], x[1:, i % 6], x[i[:, :1] % 4, i[0] % 6], x[2, i[0] % 6]",
    "i.div(3, rounding_mode='trunc'), i.div(-3, rounding_mode='floor'), x.detach().new_ones(2, 3)",
    "x.scatter_add(1, i.long() % 6, y), x.div(y, rounding_mode='trunc'), i.new_full([2], 7)",
]


@pytest.mark.parametrize("text", TEXTS)
def test_a_text_means_what_it_does_in_torch(text):
    torch.manual_seed(0)
    tensors = torch.randn(4, 6), torch.randn(4, 6), torch.randint(-8, 8, (4, 6), dtype=torch.int32)
    body = eval(f"lambda x, y, i: ({text})")
    results = run(body, *map(data, tensors, ("FP32", "FP32", "INT32")))
    for result, expected in zip(results, body(*tensors), strict=True):
        assert_same(result, expected, 1e-5, 1e-6)


def test_a_base_beyond_the_range_of_fp16_is_not_rounded_to_it():
    assert run(lambda x: 1e6**x, data([0.5, 0], "FP16")).tolist() == [1000, 1]


def test_methods_that_work_in_place_update_parameters(backend):
    def step(p, m, g):
        m.lerp_(g, 0.1)
        p.mul_(0.99).addcdiv_(m, g.abs() + 1, value=-0.5)
        g.zero_()

    @pypto.jit
    def kernel(p: pypto.Tensor(), m: pypto.Tensor(), g: pypto.Tensor()):
        step(p, m, g)

    ours = torch.randn(3, 5, 7, generator=torch.manual_seed(0))
    theirs = ours.clone()
    kernel(*ours)
    step(*theirs)
    torch.testing.assert_close(ours, theirs)


def test_torchs_keywords_do_not_make_such_a_kernel_one_of_an_old_release(backend):
    @pypto.jit
    def kernel(x: pypto.Tensor(), count: pypto.Tensor()):
        total = x.add(x, alpha=2)
        for _ in pypto.loop(count[0]):
            total = pypto.mul(input=total, other=2)
        return total.square()

    assert kernel(torch.ones(2), torch.tensor([2])).tolist() == [144, 144]


def test_a_view_may_be_carried_round_a_loop(backend):
    @pypto.jit
    def kernel(x: pypto.Tensor(), count: pypto.Tensor(), out: pypto.Tensor()):
        y = x.T
        for _ in pypto.loop(count[0]):
            y = (y + x).T
        out.copy_(y)

    x, out = torch.arange(9.0).view(3, 3), torch.empty(3, 3)
    kernel(x, torch.tensor([2]), out)
    assert torch.equal(out, ((x.T + x).T + x).T)


@pytest.mark.parametrize(
    "text",
    [
        "x.T[:] = x.T",
        "x.view(-1)[0:2] = x[0, 0:2]",
        "x.chunk(2)[0].fill_(0)",
        "x[0].add_(1)",
        "x[0:2].copy_(x[2:4])",
        "x.transpose(0, 1).zero_()",
    ],
)
def test_a_write_that_torch_would_pass_on_to_the_source_is_refused(text):
    with pytest.raises(RuntimeError, match="is a copy, so a write to it would not reach"):
        exec(text, {"x": bare([4, 4])})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x.mean((0, -2))", "names an axis twice"),
        ("x.int().mean()", "does not support DT_INT32"),
        ("x.int().clamp(0.5)", "cannot combine DT_INT32 with the float"),
        ("2**40 // x.int()", "DT_INT32"),
        ("x.clamp()", "needs a min or a max"),
        ("x.gelu('fast')", "'none' or 'tanh'"),
        ("x.layer_norm([4])", "needs the size 6, but got 4"),
        ("x.split([1, 2])", "cannot cut dim 0"),
        ("x.narrow(1, 4, 3)", "has no 3 from 4 on"),
        ("x.expand(4, 7)", "needs the size 6, but got 7"),
        ("x.unflatten(1, (5, -1))", "element counts differ"),
        ("pypto.cat([x, x.T])", "cannot join"),
        ("x[0:1].clone().add_(x)", "cannot store its result"),
        ("x.masked_fill(x, 0)", "does not support DT_FP32"),
        ("x.int() @ x.T.int()", "cast the operands"),
        ("x[x > 0]", "a number of elements that data decides"),
        ("x.to('cpu')", "needs a DataType"),
        ("torch.nn.functional.silu(x)", "use pypto.silu"),
    ],
)
def test_mistakes_are_explained(text, message):
    with pytest.raises((PyptoError, RuntimeError, TypeError), match=message):
        eval(text, {"x": bare([4, 6]), "pypto": pypto, "torch": torch})


def test_sizes_one_by_one_never_mix_padding_among_the_elements(backend):
    with pytest.raises(PyptoError, match="would mix the padding"):
        run(lambda x: x.view(-1), data(torch.ones(2, 3), shape=(2, 4)))


def test_each_operation_on_a_tensor_is_a_method():
    for name in {*ops.NAMES, *pytorch.NAMES}:
        first = next(iter(inspect.signature(getattr(pypto, name)).parameters.values()))
        assert hasattr(pypto.Tensor, name) or first.annotation not in ("Tensor", "Operand")
    assert pypto.abs(input=bare([3])).shape == [3]


def test_importing_everything_brings_none_of_torchs_names():
    names = {}
    exec("from pypto import *\nfrom pypto.op import *", names)
    assert {"softmax", "jit", "tensor", "DT_FP32"} <= names.keys()
    assert not names.keys() & pytorch.NAMES


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("pypto.softmax(x.exp() @ x, -1)[0:2].sum(0).reshape([2, 2]) + 1", []),
        ("pypto.add(input=x, other=x)", []),
        ("pypto.linear(x.unsqueeze(0), x, x[0])", ["linear"]),
        ("x.T.float().abs().mean()", ["Tensor.T", "Tensor.float", "Tensor.abs", "mean"]),
        ("pypto.rms_norm(x, eps=0.1).sum()", ["rms_norm(eps=)", "sum along several axes"]),
        ("~(x[None] > 0)", ["None in a subscript", "the operator ~"]),
    ],
)
def test_the_users_own_spellings_are_recorded(text, names):
    x = bare([4, 4])
    with pypto.function("spelt", x):
        eval(text)
        uses = list(trace.current().extensions)
    assert [use.name for use in uses if use.extension is Extension.TORCH_SPELLING] == names

"""The RMS norms and SwiGLU, against their formulas in FP64."""

import pytest
import torch
import torch.nn.functional as F
from npu.operators import checks
from npu.operators.checks import draw

import torch_npu

BF16, FP32 = torch.bfloat16, torch.float32


def rms_norm(x, gamma, epsilon=1e-6):
    inverse = (x.square().mean(list(range(-gamma.dim(), 0)), True) + epsilon) ** -0.5
    return x * inverse * gamma, inverse


def swiglu(x, dim=-1):
    gate, up = x.chunk(2, dim)
    return F.silu(gate) * up


NORMS = [  # the shapes of the input and of gamma, and whether they have gaps
    ((5, 3, 72), (72,), False),
    ((3, 2, 8), (2, 8), True),
    ((0, 3, 72), (72,), False),
    ((1, 1, 72), (72,), False),
    ((40,), (40,), False),
    ((70, 40), (40,), True),
    ((2, 3, 4, 8), (1, 8), False),
]


@pytest.mark.parametrize(("shape", "last", "strided"), checks.sample(3, NORMS))
def test_rms_norm_and_its_gradients(shape, last, strided, dtype):
    given = [draw(*n, dtype=dtype, strided=strided).requires_grad_() for n in (shape, last)]
    ours, wide = checks.to("npu", given), checks.wide(given)
    (y, inverse), (exact, exact_inverse) = torch_npu.npu_rms_norm(*ours, 0.1), rms_norm(*wide, 0.1)
    assert y.is_npu and y.is_contiguous() and not inverse.requires_grad
    checks.close(y, exact, dtype)
    checks.close(inverse, exact_inverse, FP32)
    for got, want in zip(checks.gradients(y, ours), checks.gradients(exact, wide), strict=True):
        checks.close(got, want, dtype, slack=1 + 3 * (1 in last))  # Autograd sums rounded values.


@pytest.mark.parametrize(("shape", "last", "strided"), checks.sample(1, NORMS[:4]))
def test_add_rms_norm_and_its_gradients(shape, last, strided, dtype):
    terms = [draw(*shape, dtype=dtype, strided=strided) for _ in range(2)]
    given = [x.requires_grad_() for x in (*terms, draw(*last))]
    ours, wide = checks.to("npu", given), checks.wide(given)
    y, inverse, total = torch_npu.npu_add_rms_norm(*ours)
    exact, exact_inverse = rms_norm(exact_total := wide[0] + wide[1], wide[2])
    checks.close(y, exact, dtype)
    checks.close(inverse, exact_inverse, FP32)
    checks.close(total, exact_total, dtype)
    got = checks.gradients(torch.stack([y, total]), ours)
    wanted = checks.gradients(torch.stack([exact, exact_total]), wide)
    for gradient, want, leaf in zip(got, wanted, given, strict=True):
        checks.close(gradient, want, leaf.dtype)


@checks.slow
def test_results_may_be_changed_in_place():
    def changed(normalise, gate, x, gamma):
        y, total = normalise(x, x, gamma)[::2]
        return gate(total.add_(y.mul_(2)), 1).mul_(3)

    def formula(x1, x2, gamma):
        return *(result.clone() for result in rms_norm(x1 + x2, gamma)), x1 + x2

    given = draw(3, 2, 8).requires_grad_(), draw(2, 8)
    y = changed(torch_npu.npu_add_rms_norm, torch_npu.npu_swiglu, *given)
    exact = changed(formula, swiglu, *(wide := checks.wide(given)))
    checks.close(*checks.gradients(y, given), *checks.gradients(exact, wide), FP32)


def test_a_frozen_gamma_and_an_expanded_gradient():
    given = draw(5, 3, 72, dtype=BF16).requires_grad_(), draw(72, dtype=BF16)
    wide = checks.wide(given)
    torch_npu.npu_rms_norm(input=given[0], gamma=given[1])[0].sum().backward()
    rms_norm(*wide)[0].sum().backward()
    checks.close(given[0].grad, wide[0].grad, BF16)


@pytest.mark.parametrize(
    ("shape", "dim", "step"),
    checks.sample(
        2,
        [
            ((5, 3, 74), -1, 0),
            ((3, 6, 5), 1, 1),
            ((0, 3, 8), -1, 0),
            ((2, 3, 2), 2, 0),
            ((4, 3), -2, 0),
            ((6,), 0, 2),
            ((3, 0), -1, 0),
        ],
    ),
)
def test_swiglu_and_its_gradient(shape, dim, step, dtype):
    x = draw(*shape, dtype=dtype) * 4
    x = (checks.spread(x, step) if step else x).requires_grad_()
    ours, wide = checks.to("npu", x), checks.wide(x)
    y, exact = torch_npu.npu_swiglu(input=ours, dim=dim), swiglu(wide, dim)
    checks.close(y, exact, dtype)
    checks.close(*checks.gradients(y, ours), *checks.gradients(exact, wide), dtype)


@checks.slow
def test_swiglu_of_large_gates_is_finite():
    x = torch.tensor([[-200.0, 200.0, -1e30, 1.0, 1.0, 1.0]], requires_grad=True)
    y = torch_npu.npu_swiglu(x)
    assert y.tolist() == [[0, 200, 0]]
    assert torch.autograd.grad(y.sum(), x)[0].tolist() == [[0, 1, 0, 0, 200, 0]]


def layer(x, residual, gamma):
    y, _, total = torch_npu.npu_add_rms_norm(x, residual, gamma)
    return torch_npu.npu_swiglu(y), torch_npu.npu_rms_norm(total, gamma)[0]


def arguments(*lengths, trains=False):
    shapes = (*lengths, 72), (*lengths, 72), (72,)
    return [draw(*shape, dtype=BF16).requires_grad_(trains) for shape in shapes]


@checks.slow
def test_lengths_compile_nothing():
    def step(*lengths):
        given = arguments(*lengths, trains=True)
        results = layer(*given)
        torch.autograd.grad(results, given, [torch.ones_like(x) for x in results])

    step(5, 3)
    with checks.no_compilation():
        for lengths in (1, 1), (1, 300), (7, 1), (0, 2):
            step(*lengths)


@checks.slow
def test_opcheck():
    x, residual, gamma = arguments(5, 3, trains=True)
    checks.opcheck(torch_npu.npu_rms_norm, x, gamma)
    checks.opcheck(torch_npu.npu_add_rms_norm, x, residual, gamma)
    checks.opcheck(torch_npu.npu_swiglu, x)


@checks.slow
def test_opcheck_along_other_axes():
    x, gamma = draw(3, 2, 8).requires_grad_(), draw(2, 8).requires_grad_()
    checks.opcheck(torch_npu.npu_rms_norm, x, gamma)
    checks.opcheck(torch_npu.npu_swiglu, x, 1)


def test_graphs():
    checks.compiles(layer, *arguments(5, 3, trains=True), dynamic=True)
    checks.replays(layer, arguments(5, 3), arguments(5, 3))


@pytest.mark.parametrize(
    ("name", "given", "text"),
    [
        ("npu_rms_norm", [(3, 8), (4,)], "gamma has 4 elements, but a row has 8"),
        ("npu_rms_norm", [(3, 8), (2, 8)], r"gamma is \[2, 8\]"),
        ("npu_rms_norm", [(3, 8), ()], r"gamma is \[\]"),
        ("npu_add_rms_norm", [(3, 8), (2, 8), (8,)], "2"),
        ("npu_add_rms_norm", [(3, 2, 8), (3, 8, 2), (2, 8)], "size"),
        ("npu_swiglu", [(3, 7)], "even length"),
        ("npu_swiglu", [()], "even length"),
    ],
)
def test_wrong_shapes(name, given, text):
    with pytest.raises(RuntimeError, match=f"^{name}: .*{text}"):
        getattr(torch_npu, name)(*map(torch.ones, given))


def test_integers_are_refused():
    with pytest.raises(RuntimeError, match=r"^npu_swiglu: it takes floats"):
        torch_npu.npu_swiglu(torch.ones(2, 4, dtype=torch.int32))

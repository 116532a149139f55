"""FP64 keeps its precision through whole kernels. The catalogue has each operation."""

import pytest
import torch
from ops.harness import assert_same, data, run
from torch.nn import functional

import pypto

Rows, Fixed = pypto.Tensor([pypto.DYNAMIC, pypto.STATIC]), pypto.Tensor()


@pypto.jit
def layer_backward(x: Rows, weight: Fixed, grad_output: Rows):
    hidden = x @ weight.T
    grad = (
        grad_output - hidden.tanh().softmax(-1) * grad_output.sum(-1, True)
    ) / hidden.cosh() ** 2
    return grad @ weight, grad.T @ x


@pypto.custom_op("test::double_layer", backward=layer_backward)
@pypto.jit
def layer(x: Rows, weight: Fixed):
    return pypto.linear(x, weight).tanh().log_softmax(-1)


def test_gradcheck_passes_through_products_and_library_functions(backend):
    torch.manual_seed(0)
    x, weight = (torch.randn(n, 3, dtype=torch.double, requires_grad=True) for n in (2, 4))
    expected = functional.linear(x, weight).tanh().log_softmax(-1)
    torch.testing.assert_close(layer(x, weight), expected, rtol=1e-14, atol=0)
    assert torch.autograd.gradcheck(layer, (x, weight), atol=1e-8, rtol=1e-6)


def test_numbers_are_not_rounded_to_fp32(backend):
    def body(x):
        chosen = pypto.where(x > 0.1, x * 0.1 + 1e-50, 0.3)
        return (
            chosen,
            pypto.arange(0.1, 0.35, 0.1, dtype=pypto.DT_FP64),
            x.masked_fill(x < 1, 1e200),
        )

    results = run(body, data([0.1, 0.1 + 2e-17, 7], "DOUBLE"))
    expected = [0.3, (0.1 + 2e-17) * 0.1, 7 * 0.1], [0.1, 0.2, 0.1 * 2 + 0.1], [1e200, 1e200, 7]
    for result, values in zip(results, expected, strict=True):
        assert_same(result, values)


@pytest.mark.parametrize(("m", "k", "n"), [(1, 700, 40), (37, 700, 333)])
def test_products_of_several_blocks(m, k, n):
    @pypto.jit
    def product(a: Rows, b: Fixed):
        return a @ b.T

    torch.manual_seed(0)
    a, b = torch.randn(m, k, dtype=torch.double), torch.randn(n, k, dtype=torch.double)
    torch.testing.assert_close(product(a, b), a @ b.T, rtol=0, atol=1e-12)

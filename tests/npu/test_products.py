"""The device's own matrix products."""

import pytest
import torch
from torch.testing import assert_close

import pypto
import torch_npu  # noqa: F401
from pypto.runtime.linker import statistics


def draw(*shape):
    return torch.randn(shape).npu()


def check(function, *arguments, **options):
    wanted = function(*(x.cpu().double() for x in arguments), **options)
    result = function(*arguments, **options)
    assert result.is_contiguous()
    assert_close(result.cpu(), wanted.float(), atol=1e-4, rtol=1e-4)


def test_fp32_products_have_the_bits_of_a_kernel_at_any_depth():
    @pypto.jit
    def product(a: pypto.Tensor(), b: pypto.Tensor()):
        return pypto.matmul(a, b, pypto.DT_FP32)

    a, b = draw(20, 4200), draw(4200, 19)
    wanted = product(a, b)
    check(torch.mm, a, b)
    assert torch.equal(a @ b, wanted)
    assert torch.equal(a[7] @ b, wanted[7])
    assert torch.equal(b.T @ a[7], wanted[7])


def test_linear_compiles_once_for_all_sizes():
    check(torch.addmm, draw(5), draw(3, 7), draw(5, 7).T)
    before = statistics.compilations
    for m, k, n in (1, 64, 96), (17, 33, 1030), (520, 2, 6), (2, 600, 2):
        check(torch.addmm, draw(n), draw(m, k), draw(n, k).T)
    assert statistics.compilations == before


def test_operands_may_be_strided_expanded_or_negated():
    check(torch.bmm, draw(9, 3, 8).transpose(0, 1), draw(70, 8).T.expand(3, -1, -1))
    check(torch.mm, draw(6, 40).T, torch._neg_view(draw(6, 5)))
    check(torch.mm, draw(40, 6), draw(6, 2))
    check(torch.mv, draw(40, 6), draw(6))


def test_addends_are_broadcast_and_scaled():
    a, b = draw(2, 5, 6), draw(2, 6, 7)
    check(torch.baddbmm, draw(5, 7), a, b, alpha=0.5, beta=2)
    check(torch.baddbmm, torch.full((7,), torch.nan).npu(), a, b, alpha=3, beta=0)
    with pytest.raises(RuntimeError, match="size"):
        torch.addmm(draw(6), a[0], b[0])

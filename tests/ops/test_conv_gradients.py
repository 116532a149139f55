"""The gradients of `conv`. On small whole numbers every order of summation is exact."""

import math
import random

import pytest
import torch
from ops import formats
from ops.catalogue.entries import FLOAT, padded
from ops.catalogue.matrix import convolved
from ops.harness import assert_same, data, run, run_all

import pypto
from pypto import DYNAMIC, Tensor

pytestmark = pytest.mark.usefixtures("backend")


def whole(shape):
    return torch.randint(-2, 3, shape).double()


def gradients(g, x, w, *settings, groups=1):
    """For the input, and for a 2-D filter."""
    found = [pypto.conv_backward_input(g, x.shape, w, g.dtype, *settings, groups=groups)]
    if w.dim == 4:
        found.append(pypto.conv_backward_filter(g, x, w.shape, g.dtype, *settings, groups=groups))
    return found


def check_random_geometry(rng):
    kernel = [rng.randint(1, 4) for _ in range(rng.choice([1, 2, 2, 2, 3]))]
    strides, dilations = ([rng.choice([1, 1, 1, 2, 2, 3, 4, 6]) for _ in kernel] for _ in "sd")
    settings = strides, [rng.randrange(size) for size in kernel for _ in "ab"], dilations
    spatial = [d * (k - 1) + rng.randint(1, 24 // len(kernel)) for k, d in zip(kernel, dilations)]
    groups, channels, filters = (rng.choice([1, 1, 2, 5]) for _ in "gcf")
    image = [rng.randint(1, 3), groups * channels, *spatial]
    weight = [groups * filters, channels, *kernel]
    output = convolved(torch.zeros(image), torch.zeros(weight), None, *settings, groups).shape

    dtype, has_tails, shapes = rng.choice(FLOAT), rng.random() < 0.5, (output, image, weight)
    boxes = [[rng.choice([n, rng.randint(0, n)]) if has_tails else n for n in s] for s in shapes]
    operands = [data(whole(box), dtype, s if has_tails else None) for box, s in zip(boxes, shapes)]
    results = run_all(lambda *tiles: gradients(*tiles, *settings, groups=groups), *operands)

    g, x, w = (padded(y.values, shape).requires_grad_() for y, shape in zip(operands, shapes))
    expected = torch.autograd.grad(convolved(x, w, None, *settings, groups), [x, w], g)
    for result, wanted in zip(results, expected):
        assert has_tails or result.values.shape == wanted.shape
        assert_same(padded(result.values, wanted.shape), formats.held(wanted, dtype))


def test_random_geometries_match_autograd(exhaustive):
    for seed in range(200 if exhaustive else 4):
        try:
            check_random_geometry(random.Random(seed))
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise


@pytest.mark.sampled
@pytest.mark.parametrize(("stride", "dilation"), [(1, 1), (2, 1), (4, 1), (2, 2), (3, 2)])
@pytest.mark.parametrize("groups", [1, 2])
def test_an_overflowed_gradient_reaches_only_its_own_window(stride, dilation, groups):
    x, w = whole([2, 2, 14, 13]), whole([2, 2 // groups, 3, 3])
    settings = stride, 0, dilation, groups
    g = whole(torch.conv2d(x, w, None, *settings).shape)
    g[0, 0, 1, 1], g[1, 0, -1, -1], g[1, 1, 0, 2] = math.inf, math.nan, -math.inf
    ours = [stride] * 2, [0] * 4, [dilation] * 2
    dx, dw = run(lambda *tiles: gradients(*tiles, *ours, groups=groups), *map(data, (g, x, w)))
    assert_same(dx, torch.nn.grad.conv2d_input(x.shape, w, g, *settings))
    assert_same(dw, torch.nn.grad.conv2d_weight(x, w.shape, g, *settings))


@pytest.mark.parametrize("groups", [1, 24])
def test_16_bit_sums_are_rounded_once(groups):
    g, x, w = (whole(s).abs() * 7 for s in ([3, 24, 9, 9], [3, 24, 9, 9], [24, 24 // groups, 3, 3]))
    settings, operands = ([1, 1], [1] * 4, [1, 1]), (data(y, "BF16") for y in (g, x, w))
    dx, dw = run(lambda *tiles: gradients(*tiles, *settings, groups=groups), *operands)
    assert_same(dx, torch.nn.grad.conv2d_input(x.shape, w, g, 1, 1, 1, groups).bfloat16())
    assert_same(dw, torch.nn.grad.conv2d_weight(x, w.shape, g, 1, 1, 1, groups).bfloat16())


def test_tiles_of_a_dynamic_batch():
    images = Tensor([DYNAMIC, ...])

    @pypto.jit
    def kernel(g: images, x: images, w: Tensor(), dx: images, dw: Tensor()):
        for i in pypto.loop(0, x.shape[0], 2):
            tiles = (y[i : i + 2, :, :, :] for y in (g, x))
            for_input, for_filter = gradients(*tiles, w, [2, 2], [1] * 4, [1, 1])
            dx[i:, :, :, :] = for_input
            dw[:] = dw + for_filter

    for batch in 5, 1:
        g, x, w = (whole(s).float() for s in ([batch, 20, 6, 5], [batch, 3, 11, 10], [20, 3, 3, 3]))
        kernel(g, x, w, dx := torch.ones_like(x), dw := torch.zeros_like(w))
        assert torch.equal(dx, torch.nn.grad.conv2d_input(x.shape, w, g, 2, 1))
        assert torch.equal(dw, torch.nn.grad.conv2d_weight(x, w.shape, g, 2, 1))


def test_an_empty_batch_stays_empty():
    settings = [2, 2], [1] * 4, [1, 1]

    @pypto.jit
    def kernel(g: Tensor(), x: Tensor(), w: Tensor()):
        assert pypto.conv(x, w, x.dtype, *settings).shape == g.shape
        x[:], w[:] = gradients(g, x, w, *settings)

    kernel(torch.ones(0, 3, 3, 3), torch.ones(0, 2, 5, 5), w := torch.ones(3, 2, 3, 3))
    assert torch.equal(w, torch.zeros_like(w))

"""Slices with a step. Each body runs in PyTorch too, as its own oracle."""

import pytest
import torch

import pypto
from pypto import DYNAMIC, STATIC, Tensor
from pypto.error import PyptoError

ANNOTATIONS = {"static": Tensor(), "dynamic": Tensor([DYNAMIC, DYNAMIC])}
KEYS = [
    (..., slice(1, None, 2)),
    (slice(None, None, 3), slice(-5, 99, 2)),
    (2, slice(None, -1, 4)),
    (slice(1, None), slice(4, 2, 100)),
]


@pytest.mark.sampled
@pytest.mark.parametrize("key", KEYS, ids=range(len(KEYS)))
@pytest.mark.parametrize("axes", ANNOTATIONS)
def test_reads_and_stores(backend, axes, key):
    Given = ANNOTATIONS[axes]

    def body(x: Given, out: Given):
        out[key] = x[key] * 2
        out[key] += (x + 1)[key]
        return x[key] * 1

    kernel = pypto.jit(body)
    for shape in [(7, 38), (3, 3)][: 1 + (axes == "dynamic")]:
        x, ours, theirs = torch.randn(shape), torch.ones(shape), torch.ones(shape)
        torch.testing.assert_close((kernel(x, ours), ours), (body(x, theirs), theirs))


Rows = Tensor([DYNAMIC, STATIC])


def rotates(x: Rows, angle: Rows):
    even, odd = x[..., ::2], x[..., 1::2]
    x[..., ::2], x[..., 1::2] = (
        even * angle.cos() - odd * angle.sin(),
        odd * angle.cos() + even * angle.sin(),
    )


def spreads(x: Rows, angle: Rows):
    y = x * 2
    y[::2, 1::2] = angle[:1]
    x[1::2] = y[:-1:2]


@pytest.mark.parametrize("body", [rotates, spreads])
def test_updates_in_place(backend, body):
    ours, angle = torch.randn(3001, 20), torch.randn(3001, 8)
    body((theirs := ours.clone())[:, 1:17], angle)
    pypto.jit(body)(ours[:, 1:17], angle)
    torch.testing.assert_close(ours, theirs)


def test_tiles_keep_their_tails(backend):
    @pypto.jit
    def swaps(x: Rows, out: Rows):
        for i in pypto.loop(0, x.shape[0], 8):
            out[i : i + 8 : 2, ::2] = x[i + 1 : i + 9 : 2, 1::2]

    x, out, wanted = torch.randn(21, 6), torch.zeros(21, 6), torch.zeros(21, 6)
    swaps(x, out)
    wanted[:-1:2, ::2] = x[1::2, 1::2]
    torch.testing.assert_close(out, wanted)


@pytest.mark.parametrize(
    ("misuse", "text"),
    [
        (lambda x: x[::-1], "use flip"),
        (lambda x: x[:: x.shape[0]], "positive constant"),
        (lambda x: x.__setitem__((..., slice(0, None, 2)), x), "cannot take"),
        (lambda x: x.__setitem__(slice(0, None, 2), x), "must fill"),
        (lambda x: x[::2].move(x[::2] + 1), "is a copy"),
    ],
)
def test_misuse(misuse, text):
    @pypto.jit
    def kernel(x: Rows):
        misuse(x)

    with pytest.raises(PyptoError, match=text):
        kernel(torch.ones(6, 4))

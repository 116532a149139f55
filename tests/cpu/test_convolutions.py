"""Convolutions whose channels lie side by side, and those that reach into their padding."""

import pytest
import torch
import torch.nn.functional as F
from cpu.techniques import techniques
from generator.memory import guarded

import pypto
from pypto import Tensor


def whole(*shape):
    return torch.randint(-4, 5, shape).float()


def depthwise(x, w, stride, padding, dilation):
    """Both the input and the result have their channels last."""
    rank = x.dim - 2
    x = pypto.permute(x, [0, rank + 1, *range(1, rank + 1)])
    settings = [stride] * rank, [padding] * 2 * rank, [dilation] * rank
    y = pypto.conv(x, w, x.dtype, *settings, groups=w.shape[0])
    return pypto.permute(y, [0, *range(2, rank + 2), 1])


def in_torch(x, w, *settings):
    conv = F.conv1d if x.ndim == 3 else F.conv2d
    return conv(x.movedim(-1, 1).float(), w.float(), None, *settings, len(w)).movedim(1, -1)


@pytest.mark.parametrize(
    ("shape", "taps", "settings", "dtype"),
    [
        ((2, 50, 37), (4,), (1, 3, 1), torch.float32),
        ((1, 300, 16), (3,), (2, 1, 3), torch.bfloat16),
        ((2, 19, 21, 20), (3, 3), (1, 1, 1), torch.float16),
        ((1, 12, 13, 5), (2, 3), (3, 0, 2), torch.float32),
    ],
)
@pytest.mark.parametrize("users", [1, 2])
def test_depthwise(shape, taps, settings, dtype, users):
    """A single user becomes the epilogue, if the product is large enough."""

    @pypto.jit
    def kernel(x: Tensor(), w: Tensor(), out: Tensor(), peaks: Tensor()):
        y = depthwise(x, w, *settings)
        out[:] = pypto.relu(y)
        if users == 2:
            peaks[:] = pypto.amax(y, 1)

    x, w = whole(*shape).to(dtype), whole(shape[-1], 1, *taps).to(dtype)
    wanted = in_torch(x, w, *settings).to(dtype).contiguous()
    out, peaks = torch.empty_like(wanted), torch.empty_like(wanted.amax(1))
    with techniques() as used:
        kernel(guarded(x, at_end=users == 1), w, guarded_out := guarded(out, at_end=True), peaks)
    assert torch.equal(guarded_out, wanted.relu())
    assert users == 1 or torch.equal(peaks, wanted.amax(1))
    assert "depthwise" in used


def test_depthwise_with_sizes_from_the_launch():
    @pypto.jit
    def kernel(x: Tensor([-1, -1, -1]), w: Tensor([-1, 1, 3]), out: Tensor([-1, -1, -1])):
        tile = pypto.view(x, [3, 300, 24], [0, 0, 0])
        out[0:, 0:, 0:] = depthwise(tile, pypto.view(w, [24, 1, 3], [0, 0, 0]), 1, 1, 1)

    with techniques() as used:
        for shape in (3, 300, 24), (1, 1, 1), (2, 17, 19):
            x, w = (guarded(y, at_end=True) for y in (whole(*shape), whole(shape[2], 1, 3)))
            kernel(x, w, out := guarded(torch.empty(shape), at_end=True))
            assert torch.equal(out, in_torch(x, w, 1, 1, 1))
    assert "depthwise" in used


@pytest.mark.parametrize("cpu", ["native", "avx2"])
def test_a_stride_of_three_reads_nothing_past_the_end(monkeypatch, cpu):
    """LLVM once dropped part of the mask of a load whose length was no power of two."""
    monkeypatch.setenv("PYPTO_CPU", cpu)

    @pypto.jit
    def kernel(x: Tensor(), w: Tensor(), out: Tensor()):
        out[:] = pypto.conv(x, w, x.dtype, [2, 3], [0, 0, 1, 2], [1, 3])

    x, w = whole(1, 1, 17, 17), whole(1, 1, 3, 3)
    wanted = F.conv2d(F.pad(x, [1, 2]), w, None, (2, 3), 0, (1, 3))
    kernel(guarded(x, at_end=True), w, out := torch.empty_like(wanted))
    assert torch.equal(out, wanted)

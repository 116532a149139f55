"""One tiny kernel in three spellings, whose time is all in the launch."""

import torch

import pypto
from benchmarks.harness.timing import Call
from pypto import DT_FP32, Tensor

WIDTH = 64
n = pypto.frontend.dynamic("n")


def add_rows(x, y, out):
    pypto.set_vec_tile_shapes(1, WIDTH)
    for i in pypto.loop(x.shape[0]):
        out[i:, :] = x[i : i + 1, :] + y[i : i + 1, :]


wrapped = pypto.jit(add_rows)


@pypto.frontend.jit
def returning(x: Tensor((n, WIDTH), DT_FP32), y: Tensor((n, WIDTH), DT_FP32)) -> Tensor(
    (n, WIDTH), DT_FP32
):
    add_rows(x, y, out)  # noqa: F821 (returning a name declares it)
    return out  # noqa: F821


@pypto.jit
def modern(
    x: Tensor([pypto.DYNAMIC, WIDTH], DT_FP32),
    y: Tensor([pypto.DYNAMIC, WIDTH], DT_FP32),
    out: Tensor([pypto.DYNAMIC, WIDTH], DT_FP32),
):
    add_rows(x, y, out)


def calls() -> dict[str, Call]:
    """Each has been verified."""
    x, y, out = torch.randn(3, 4, WIDTH)
    kept = [pypto.from_torch(tensor, dynamic_axis=[0]) for tensor in (x, y, out)]

    def allocating():
        modern(x, y, result := torch.empty_like(x))
        return result

    found = {
        "modern": lambda: modern(x, y, out),
        "old jit, wrappers kept": lambda: wrapped(*kept),
        "old jit, new wrappers": lambda: wrapped(
            pypto.from_torch(x, dynamic_axis=[0]),
            pypto.from_torch(y, dynamic_axis=[0]),
            pypto.from_torch(out, dynamic_axis=[0]),
        ),
        "modern, allocating": allocating,
        "returning": lambda: returning(x, y),
    }
    for call in found.values():
        out.fill_(torch.nan)
        result = call()
        torch.testing.assert_close(out if result is None else result, x + y)
    return found

"""What a call of a `pypto.custom_op` costs on one row, against torch's own `rms_norm`.

python -m benchmarks.custom_op [WIDTH]
"""

import contextlib
import sys

import torch
from torch.nn import functional

import pypto
from benchmarks.harness import timing
from pypto import Tensor

EPS = 1e-6


def inverse_rms(x, eps):
    return pypto.rsqrt((x * x).sum(-1, keepdim=True) / x.shape[-1] + eps)


@pypto.jit
def returning_backward(x: Tensor(), weight: Tensor(), grad_out: Tensor(), eps):
    scale = inverse_rms(x, eps)
    unit, scaled = x * scale, grad_out * weight
    mean = (scaled * unit).sum(-1, keepdim=True) / x.shape[-1]
    return (scaled - unit * mean) * scale, (grad_out * unit).sum(0)


@pypto.jit
def kernel(x: Tensor(), weight: Tensor(), eps=EPS):
    return x * inverse_rms(x, eps) * weight


@pypto.jit
def writing_kernel(x: Tensor(), weight: Tensor(), out: Tensor(), eps):
    out[:] = kernel(x, weight, eps)


@pypto.jit
def writing_backward(
    x: Tensor(), weight: Tensor(), grad_out: Tensor(), grad_x: Tensor(), grad_weight: Tensor(), eps
):
    grad_x[:], grad_weight[:] = returning_backward(x, weight, grad_out, eps)


returning = pypto.custom_op("benchmark::returning", backward=returning_backward)(kernel)


@pypto.custom_op("benchmark::writing", writing_kernel, backward=writing_backward)
def writing(x: torch.Tensor, weight: torch.Tensor, eps: float = EPS) -> torch.Tensor:
    return torch.empty_like(x)


def main(width=576):
    torch.manual_seed(0)
    row, incoming, gain = torch.randn(1, width), torch.randn(1, width), torch.randn(width)
    leaf, weight, shape = row.clone().requires_grad_(), torch.nn.Parameter(gain), (width,)
    cases = {
        "no tensor needs a gradient": (contextlib.nullcontext, row, gain, False),
        "no_grad, with a Parameter": (torch.no_grad, row, weight, False),
        "inference_mode, with a Parameter": (torch.inference_mode, row, weight, False),
        "recorded by autograd": (contextlib.nullcontext, leaf, weight, False),
        "forward and backward": (contextlib.nullcontext, leaf, weight, True),
    }
    print(f"{'µs a call, and over torch':34}{'torch':>8}{'returning':>16}{'writing':>16}")
    for name, (mode, x, w, differentiates) in cases.items():
        calls = {
            "torch": lambda x=x, w=w: functional.rms_norm(x, shape, w, EPS),
            "returning": lambda x=x, w=w: returning(x, w, EPS),
            "writing": lambda x=x, w=w: writing(x, w, EPS),
        }
        if differentiates:
            calls = {
                key: lambda call=call: torch.autograd.grad(call(), (leaf, weight), incoming)
                for key, call in calls.items()
            }
        with mode():
            for call in calls.values():
                torch.testing.assert_close(call(), calls["torch"]())
            peer, *ours = (1e3 * time for time in timing.best_times(calls, rounds=5).values())
        print(f"{name:34}{peer:8.1f}" + "".join(f"{t:10.1f}{t / peer:6.2f}" for t in ours))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))

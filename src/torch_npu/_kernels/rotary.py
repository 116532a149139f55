"""Rotary embedding, and its gradients."""

import pypto
from torch_npu._kernels import Rows, kernel, widened


def _turned(x, interleaved):
    """Each pair (a, b) becomes (-b, a). A pair is two neighbours, or lies half an axis apart."""
    assert x.shape[-1] % 2 == 0, f"the last axis must be even, but is {x.shape[-1]} long"
    if interleaved:
        return pypto.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)
    a, b = x.chunk(2, -1)
    return pypto.cat([-b, a], -1)


def rotated(x, cos, sin, interleaved=False):
    """In FP32."""
    wide = widened(x)
    return wide * cos.float() + _turned(wide, interleaved) * sin.float()


def unzipped(x):
    return pypto.cat([x[..., ::2], x[..., 1::2]], -1)


@kernel
def rotary(x: Rows, cos: Rows, sin: Rows, interleaved):
    return rotated(x, cos, sin, interleaved).to(x.dtype)


@kernel
def unzipped_rotary(x: Rows, cos: Rows, sin: Rows):
    return rotated(unzipped(x), cos, sin).to(x.dtype)


@kernel
def rotary_in_place(query: Rows, key: Rows, cos: Rows, sin: Rows, interleaved) -> None:
    query[:] = rotated(query, cos, sin, interleaved)
    key[:] = rotated(key, cos, sin, interleaved)


def _summed(gradient, axes, table):
    return (gradient.sum(axes, keepdim=True) if axes else gradient).to(table.dtype)


@kernel
def rotary_backward(
    dy: Rows, x: Rows | None, cos: Rows, sin: Rows, interleaved, cos_axes, sin_axes
):
    """With `x` it also gives the gradients of the tables, summed over the given axes."""
    wide = dy.float()
    dx = (wide * cos.float() - _turned(wide * sin.float(), interleaved)).to(dy.dtype)
    if x is None:
        return dx
    dcos, dsin = wide * x.float(), wide * _turned(x.float(), interleaved)
    return dx, _summed(dcos, cos_axes, cos), _summed(dsin, sin_axes, sin)

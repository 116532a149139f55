"""What `pypto.rms_norm` computes in release 0.1.1, spelt so that every release agrees."""

import pypto


def rms_norm(x: pypto.Tensor, gamma: pypto.Tensor, epsilon: float) -> pypto.Tensor:
    width = x.shape[-1]
    root = pypto.sqrt(pypto.sum(x * x, -1, True) / width)
    return x / (root + epsilon) * pypto.reshape(gamma, [1] * (x.dim - 1) + [width])

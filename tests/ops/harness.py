"""Runs a function of tensors as a kernel, and gives back the valid box of each result."""

import math
from typing import NamedTuple

import torch
from ops import formats

import pypto


class Data(NamedTuple):
    """The valid box of a tensor. Given a `shape`, it is a view whose padding lies over rubbish."""

    values: torch.Tensor
    dtype: str = "FP32"
    shape: tuple | None = None


def data(values, dtype="FP32", shape=None):
    wide = torch.int64 if formats.is_integer(dtype) else torch.float64
    return Data(torch.as_tensor(values, dtype=wide), dtype, shape)


def dt(name):
    return getattr(pypto, f"DT_{name}")


def bare(shape, dtype="FP32", **keywords):
    return pypto.tensor(list(shape), dt(dtype), **keywords)


def box(sizes):
    return tuple(slice(size) for size in sizes)


def listed(results):
    return list(results) if isinstance(results, list | tuple) else [results]


def _memory(x):
    if x.shape is None:
        return formats.to_bytes(x.values, x.dtype)
    rubbish = 113 if formats.is_integer(x.dtype) else math.nan
    whole = torch.full(x.shape, rubbish, dtype=x.values.dtype)
    whole[box(x.values.shape)] = x.values
    return formats.to_bytes(whole, x.dtype)


def launch(*memory):
    """Runs the function that was recorded last."""
    pypto.runtime._device_run_once_data_from_host(*map(pypto.from_torch, memory))


def run_all(body, *operands):
    """The results of `body` as `Data`. Valid shapes, in and out, are known only at run time."""
    declared = [(x.shape or x.values.shape, x.dtype) for x in operands]
    probes = listed(body(*(bare(*spec) for spec in declared)))
    produced = [(tuple(x.shape), x.dtype.name.removeprefix("DT_")) for x in probes]
    extents = torch.zeros(len(declared) + len(produced), 8, dtype=torch.int32)
    for row, x in zip(extents, operands):
        row[: x.values.dim()] = torch.tensor(x.values.shape)

    inputs, outputs = [bare(*spec) for spec in declared], [bare(*spec) for spec in produced]
    table = bare(extents.shape, "INT32")
    with pypto.function("case", table, *inputs, *outputs):
        for row, x in enumerate(operands):
            if x.shape is not None:
                axes = range(len(x.shape))
                valid = [table[row, axis] for axis in axes]
                inputs[row] = pypto.view(inputs[row], x.shape, [0] * len(axes), valid_shape=valid)
        for row, (result, out) in enumerate(zip(listed(body(*inputs)), outputs), len(inputs)):
            pypto.assemble(result, [0] * out.dim, out)
            for axis, extent in enumerate(result.valid_shape):
                table[row, axis] = extent

    written = [formats.to_bytes(torch.ones(shape), dtype) for shape, dtype in produced]
    launch(extents, *map(_memory, operands), *written)
    return [
        Data(formats.from_bytes(raw, dtype, shape)[box(valid[: len(shape)])], dtype, shape)
        for raw, (shape, dtype), valid in zip(written, produced, extents[len(inputs) :].tolist())
    ]


def run(body, *operands):
    """The valid values of the result of `body`, or a list of them if there are several."""
    results = [x.values for x in run_all(body, *operands)]
    return results if len(results) > 1 else results[0]


def assert_same(actual, expected, rtol=0.0, atol=0.0):
    expected = torch.as_tensor(expected, dtype=actual.dtype)
    torch.testing.assert_close(actual, expected, rtol=rtol, atol=atol, equal_nan=True)

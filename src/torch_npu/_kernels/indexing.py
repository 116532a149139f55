"""Scatters and gathers along the middle axis of `[outer, size, inner]`.

Updates of one element are applied in the order of the index. `how` is "set", "add" or "multiply".
An element whose index is out of range is skipped, and sets `bad`.
"""

from collections.abc import Iterator
from typing import Any

import pypto
from torch_npu._kernels import Box, Flat, kernel

RUN = 512  # elements that are handled at once
BLOCK = 16384  # elements of the target that a thread keeps in its cache

Tensor = Scalar = Any


def _flat(x: Tensor) -> Tensor:
    outer, size, inner = x.shape
    return pypto.reshape(x, [outer * size * inner], inplace=True)


def _run(x: Tensor, start: Scalar, length: Scalar, most: int = RUN) -> Tensor:
    return pypto.view(x, [most], [start], valid_shape=[length])


def _places(
    positions: Tensor, size: Scalar, width: Scalar | None, bad: Tensor, dtype: pypto.DataType
) -> Tensor:
    """Where a run goes in a matrix of `size` rows, or in a vector if there is no `width`."""
    places = pypto.cast(positions, dtype)
    if width is not None:
        places = places * width + pypto.cast(pypto.arange(RUN), dtype)
    places = pypto.where(pypto.logical_and(positions >= 0, positions < size), places, -(2**31))
    if pypto.amin(places, 0)[0] < 0:
        bad[0] = 1
    return places


def _update(target: Tensor, places: Tensor, values: Tensor, how: str) -> None:
    if how == "multiply":  # only for runs without duplicates
        values = pypto.index_select(target, 0, places) * values
    pypto.index_put_(target, [places], values, accumulate=how == "add")


def _runs(
    index: Tensor, o: Scalar, first: Scalar, width: Scalar, is_along: bool
) -> Iterator[tuple[Scalar, Scalar]]:
    """The start and length of each run of `index[o, :, first : first + width]`."""
    _, count, inner = index.shape
    if is_along:
        for k in pypto.loop(0, count, RUN):
            yield o * count + k, pypto.min(count - k, RUN)
    else:
        for k in pypto.loop(count):
            yield (o * count + k) * inner + first, width


@kernel
def scatter_in_blocks(
    data: Box,
    index: Box,
    values: Flat,
    out: Box,
    bad: Flat,
    how: str,
    is_along: bool,
    is_uniform: bool,
) -> None:
    """`out` becomes `data` with the updates, in blocks of whole columns, which threads share.

    `is_along` says that `inner` is 1, and `is_uniform` that `values` is one run that serves all.
    """
    outer, size, inner = data.shape
    source, positions, target = _flat(data), _flat(index), _flat(out)
    most = pypto.min(BLOCK // size, RUN)
    blocks = pypto.ceildiv(inner, most)
    for task in pypto.loop(outer * blocks, parallel=True):
        o, first = task // blocks, task % blocks * most
        width = pypto.min(inner - first, most)
        block = pypto.tensor([BLOCK], data.dtype)
        rows, length = (1, size) if is_along else (size, width)
        for k in pypto.loop(rows):
            row = _run(source, (o * size + k) * inner + first, length, BLOCK)
            pypto.assemble(row, [k * length], block)
        for start, n in _runs(index, o, first, width, is_along):
            run = _run(positions, start, n)
            places = _places(run, size, None if is_along else width, bad, pypto.DT_INT32)
            _update(block, places, _run(values, 0 if is_uniform else start, n), how)
        for k in pypto.loop(rows):
            row = _run(block, k * length, length, BLOCK)
            pypto.assemble(row, [(o * size + k) * inner + first], target)


@kernel
def exchange(
    data: Box, index: Box, values: Flat, bad: Flat, how: str, is_along: bool, is_uniform: bool
) -> None:
    """Updates just the named elements of `data`, or, if `how` is "gather", reads them."""
    outer, size, inner = data.shape
    elements, positions = _flat(data), _flat(index)
    blocks = pypto.ceildiv(inner, RUN)
    for task in pypto.loop(outer * blocks, parallel=True):
        o, first = task // blocks, task % blocks * RUN
        for start, n in _runs(index, o, first, pypto.min(inner - first, RUN), is_along):
            run = _run(positions, start, n)
            places = _places(run, size, None if is_along else inner, bad, pypto.DT_INT64)
            places = pypto.where(places < 0, places, places + (o * size * inner + first))
            if how == "gather":
                pypto.assemble(pypto.index_select(elements, 0, places), [start], values)
            else:
                _update(elements, places, _run(values, 0 if is_uniform else start, n), how)


@kernel
def scatter_rows(data: Box, index: Flat, values: Box, how: str) -> None:
    """`data[:, index, :]` is set to `values`, or increased by them. The index is in range."""
    outer, count, inner = values.shape
    shape, blocks = [1, 1, RUN], pypto.ceildiv(inner, RUN)
    for task in pypto.loop(outer * blocks, parallel=True):
        o, first = task // blocks, task % blocks * RUN
        for k in pypto.loop(count):
            row, place = pypto.view(values, shape, [o, k, first]), [o, index[k], first]
            pypto.assemble(
                row + pypto.view(data, shape, place) if how == "add" else row, place, data
            )

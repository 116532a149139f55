"""The scatter family, on kernels of our own. The functions take CPU aliases.

A call that is wrong, empty, 0-d or of an unusual dtype is left to torch, which has the messages.
So are the gathers and the updates of rows that are done sooner than a kernel is prepared.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_npu._device import memory
from torch_npu._device.dispatch import Function, with_out

_WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_HALVES = (torch.float16, torch.bfloat16)
_NUMBERS = (*_HALVES, torch.float32, torch.float64, torch.uint8, *_WORDS.values())
_INDICES = (torch.int32, torch.int64)
_NARROWEST_BLOCK, _SPARSE = 16, 8
# Torch moves fewer elements than these on one thread, so the last duplicate wins there too.
_FEW, _FEW_TO_PUT = 32768, 3000


def _is_plain(x: Tensor, how: str) -> bool:
    known = x.dtype in _NUMBERS or (how == "set" and x.element_size() in _WORDS)
    return known and x.dim() > 0 and x.numel() > 0 and not (x.is_conj() or x.is_neg())


def _may_write(x: Tensor, *inputs: object) -> bool:
    """Whether torch is sure not to complain about overlapping memory."""
    storage = x.untyped_storage()
    return all(step or size == 1 for size, step in zip(x.shape, x.stride())) and not any(
        isinstance(y, Tensor) and y.untyped_storage() is storage for y in inputs
    )


def _box(x: Tensor, first: int, last: int, how: str | None = None) -> Tensor:
    """`x` as `[outer, size, inner]`. What is only moved is seen as integers of its width."""
    x = x.contiguous().view(math.prod(x.shape[:first]), math.prod(x.shape[first : last + 1]), -1)
    return x.view(_WORDS[x.element_size()]) if how == "set" else x


def _corner(x: Tensor, shape: Sequence[int], whole: int | None = None) -> Tensor:
    """The part of `x` that an index of this shape reaches."""
    sizes = [x.shape[k] if k == whole else n for k, n in enumerate(shape)]
    return x if list(x.shape) == sizes else x.as_strided(sizes, x.stride())


def _reaches(index: Tensor, x: Tensor, whole: int | None = None) -> bool:
    within = (k == whole or n <= m for k, (n, m) in enumerate(zip(index.shape, x.shape)))
    return index.dtype in _INDICES and index.numel() > 0 and index.dim() == x.dim() and all(within)


def _flag() -> Tensor:
    return torch.zeros(1, dtype=torch.int32, device=memory.HOST)


def _scatter_elements(
    x: Tensor, dim: int, index: Tensor, src: Tensor, out: Tensor, how: str
) -> bool:
    """Makes `out`, which may be `x`, the result. `src` may be 0-d. False if an index was bad."""
    from torch_npu._kernels import indexing

    data, is_uniform, bad = _box(x, dim, dim, how), src.dim() == 0, _flag()
    target = data if out is x else _box(out, dim, dim, how)
    _, size, inner = data.shape
    positions = _box(index.long(), dim, dim)
    values = _box(src.expand(indexing.RUN) if is_uniform else src, 0, 0, how).view(-1)
    options = how, inner == 1 and how != "multiply", is_uniform
    fits = size * min(inner, _NARROWEST_BLOCK) <= indexing.BLOCK
    if fits and (out is not x or index.shape[dim] * _SPARSE >= size):
        indexing.scatter_in_blocks(data, positions, values, target, bad, *options)
    else:
        indexing.exchange(target.copy_(data), positions, values, bad, *options)
    if not out.is_contiguous():
        out.copy_(target.view(out.dtype).view(out.shape))
    return not bad.item()


def _scatter(
    x: Tensor, dim: int, index: Tensor, src: Any, *, reduce: str = "set", is_in_place: bool
) -> Any:
    if not (reduce in ("set", "add", "multiply") and _is_plain(x, reduce)):
        return NotImplemented
    if not (-x.dim() <= dim < x.dim() and _reaches(index, x, dim := dim % x.dim())):
        return NotImplemented
    if is_in_place and not _may_write(x, index, src):
        return NotImplemented
    if not isinstance(src, Tensor):
        src = x.new_zeros(1).scatter_(0, index.new_zeros(1), src)[0]  # torch's own conversion
    elif src.dtype == x.dtype and _is_plain(src, reduce) and _reaches(index, src):
        src = _corner(src, index.shape)
    else:
        return NotImplemented
    result = x if is_in_place else torch.empty_like(x, memory_format=torch.contiguous_format)
    part = _corner(x, index.shape, dim)
    if part is not x:
        part = _corner(result.copy_(x), index.shape, dim)
    out = result if part is x else part
    if reduce != "set" and x.dtype in _HALVES:  # torch rounds only the totals
        wide = part.float()
        is_good = _scatter_elements(wide, dim, index, src.float(), wide, reduce)
        out.copy_(wide)
    else:
        is_good = _scatter_elements(part, dim, index, src, out, reduce)
    return result if is_good else NotImplemented if not is_in_place else x.scatter(dim, index, 0)


def _gather(x: Tensor, dim: int, index: Tensor, *, sparse_grad: bool = False) -> Any:
    if index.numel() < _FEW or not (_is_plain(x, "set") and -x.dim() <= dim < x.dim()):
        return NotImplemented
    if not _reaches(index, x, dim := dim % x.dim()):
        return NotImplemented
    from torch_npu._kernels import indexing

    data, out, bad = (
        _box(_corner(x, index.shape, dim), dim, dim, "set"),
        x.new_empty(index.shape),
        _flag(),
    )
    values = _box(out, 0, 0, "set").view(-1)
    positions = _box(index.long(), dim, dim)
    indexing.exchange(data, positions, values, bad, "gather", data.shape[2] == 1, False)
    return NotImplemented if bad.item() else out


def _scatter_rows(x: Tensor, first: int, last: int, rows: Tensor, values: Tensor, how: str) -> None:
    """Updates the `rows` that the axes from `first` to `last` make, which are all in range."""
    from torch_npu._kernels import indexing

    data = _box(x, first, last, how)
    outer, _, inner = data.shape
    rows, values = rows.contiguous(), _box(values.reshape(outer, len(rows), inner), 1, 1, how)
    # Torch rounds a 16-bit float after each addition here, and `exchange` would not.
    if inner == 1 and not (how == "add" and x.dtype in _HALVES):
        positions = _box(rows.expand(outer, -1), 1, 1)
        indexing.exchange(data, positions, values.view(-1), _flag(), how, True, False)
    else:
        indexing.scatter_rows(data, rows, values, how)
    if not x.is_contiguous():
        x.copy_(data.view(x.dtype).view(x.shape))


def _is_within(index: Tensor, low: int, high: int) -> bool:
    least, most = index.aminmax()
    return low <= int(least) and int(most) < high


def _index_copy_(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Any:
    if source.numel() < _FEW:
        return NotImplemented
    if not (_is_plain(x, "set") and _is_plain(source, "set") and -x.dim() <= dim < x.dim()):
        return NotImplemented
    dim %= x.dim()
    shape = (*x.shape[:dim], index.numel(), *x.shape[dim + 1 :])
    fits = (source.dtype, source.shape, index.dim(), index.dtype) == (
        x.dtype,
        shape,
        1,
        torch.int64,
    )
    if not (fits and _may_write(x, index, source) and _is_within(index, 0, x.shape[dim])):
        return NotImplemented
    _scatter_rows(x, dim, dim, index, source, "set")
    return x


def _is_put_in_order(x: Tensor, indices: list[Tensor | None]) -> bool:
    """Whether there are too few elements for threads, or too few indices for duplicates."""
    count, width, shapes = 1, x.numel(), []
    for size, index in zip(x.shape, indices):
        if index is not None:
            width //= size or 1
            if (shape := index.shape) not in shapes:  # Others may broadcast.
                shapes.append(shape)
                count *= index.numel()
    return count == 1 or count * width < _FEW_TO_PUT


def _index_put_(
    x: Tensor,
    indices: list[Tensor | None],
    values: Tensor,
    accumulate: bool = False,
    unsafe: bool = False,
) -> Any:
    """For integer indices on neighbouring axes."""
    if _is_put_in_order(x, indices):
        return NotImplemented
    how = "add" if accumulate else "set"
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    if not (given and len(indices) <= x.dim() and _is_plain(x, how) and values.dtype == x.dtype):
        return NotImplemented
    first, last = min(given), max(given)
    if len(given) <= last - first or not _may_write(x, values, *indices):
        return NotImplemented
    rows: Any = 0
    try:
        for axis, index in given.items():
            size = x.shape[axis]
            if not (index.dtype in _INDICES and index.numel() and _is_within(index, -size, size)):
                return NotImplemented
            rows = rows * size + index.long() % size
        values = values.expand(*x.shape[:first], *rows.shape, *x.shape[last + 1 :])
    except RuntimeError:  # the shapes do not broadcast
        return NotImplemented
    _scatter_rows(x, first, last, rows.reshape(-1), values.resolve_conj().resolve_neg(), how)
    return x


def _index_copy(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Any:
    return NotImplemented if source.numel() < _FEW else _index_copy_(x.clone(), dim, index, source)


def _scatter_add(x: Tensor, dim: int, index: Tensor, src: Tensor, *, is_in_place: bool) -> Any:
    return _scatter(x, dim, index, src, reduce="add", is_in_place=is_in_place)


def _forms(name: str, function: Callable[..., Any], out: str) -> dict[str, Function]:
    packet, dot, variant = name.partition(".")
    copying = functools.partial(function, is_in_place=False)
    return {
        name: copying,
        f"{packet}_{dot}{variant}": functools.partial(function, is_in_place=True),
        f"{packet}.{out}": with_out(copying),
    }


KERNELS: dict[str, Function] = {
    **_forms("scatter.src", _scatter, "src_out"),
    **_forms("scatter.value", _scatter, "value_out"),
    **_forms("scatter.reduce", _scatter, "reduce_out"),
    **_forms("scatter.value_reduce", _scatter, "value_reduce_out"),
    **_forms("scatter_add", _scatter_add, "out"),
    "gather": _gather,
    "gather.out": with_out(_gather),
    "_index_put_impl_": _index_put_,
    "index_copy_": _index_copy_,
    "index_copy": _index_copy,
    "index_copy.out": with_out(_index_copy),
}

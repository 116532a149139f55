"""Arguments that are not contiguous: which a kernel takes with strides, and which as copies.

Compiled code checks only how its contiguous arguments overlap. A strided one either has no byte in
common with any other that matters, or is the very same view, and the launch vouches for that.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import torch

from pypto.error import FeError
from pypto.ir.tile import MAX_STRIDE
from pypto.ir.types import Array
from pypto.passes.tile.strides import Spacing, Spacings, Step
from pypto.runtime import dlpack

Shape = Sequence[int | None]  # as declared
Axis = tuple[int, int]  # a length and a stride in bytes

_MAX_WORK = 10**6  # The exact test of overlap is NP-hard, but slices take it a few steps.
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def is_strided(tensor: torch.Tensor) -> bool:
    return not tensor.is_contiguous() or bool(dlpack.flipped(tensor))


def has_dense_rows(tensor: torch.Tensor) -> bool:
    return tensor.stride(-1) == 1 or tensor.size(-1) == 1


class _View(NamedTuple):
    """Some bytes in some order. Views of the same bytes in the same order are equal."""

    address: int  # the lowest
    axes: tuple[Axis, ...]  # outwards from the bytes of an element

    @staticmethod
    def of(tensor: torch.Tensor) -> _View:
        item, flipped = tensor.element_size(), dlpack.flipped(tensor)
        axes = [(item, 1)]
        for axis, (size, stride) in reversed([*enumerate(zip(tensor.shape, tensor.stride()))]):
            (count, step), stride = axes[-1], stride * (-item if axis in flipped else item)
            if stride == count * step:
                axes[-1] = count * size, step
            elif size != 1:
                axes.append((size, stride))
        return _View(tensor.data_ptr(), tuple(axes))

    @property
    def end(self) -> int:
        return self.address + sum((size - 1) * abs(stride) for size, stride in self.axes) + 1

    def array(self) -> Array:
        """Only for its addresses, which may be those of a GPU."""
        shape, strides = zip(*((size, abs(stride)) for size, stride in self.axes))
        fields = {"shape": shape, "strides": strides, "data": (self.address, True)}
        return np.asarray(SimpleNamespace(__array_interface__={**fields, "typestr": "|u1"}))

    def meets(self, other: _View) -> bool:
        is_near = self.address < other.end and other.address < self.end
        return is_near and _share_bytes(self.array(), other.array())

    def meets_itself(self) -> bool:
        """Two indices of one byte first differ along some axis, where the lower may be 0."""
        axes = sorted(((size, abs(stride)) for size, stride in self.axes), key=lambda x: -x[1])
        for k, (size, stride) in enumerate(axes):
            first = _View(self.address, ((1, 0), *axes[k + 1 :]))
            if size > 1 and first.meets(
                _View(self.address + stride, ((size - 1, stride), *first.axes))
            ):
                return True
        return False


def _share_bytes(a: Array, b: Array) -> bool:
    try:
        return bool(np.shares_memory(a, b, max_work=_MAX_WORK))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def is_same_view(a: torch.Tensor, b: torch.Tensor) -> bool:
    """A quick test, which heeds even the strides of axes of length 1."""
    return a is b or (a.data_ptr(), a.shape, a.stride()) == (b.data_ptr(), b.shape, b.stride())


def rivals(
    strided: Sequence[int], present: Sequence[int], written: Sequence[bool]
) -> Iterator[tuple[int, int]]:
    """The pairs among the `present` arguments whose overlap is for the launch to rule out."""
    for a, b in itertools.product(strided, present):
        if (written[a] or written[b]) and (a < b or b not in strided):
            yield a, b


def refuse_overlaps(
    tensors: Sequence[torch.Tensor | None], written: Sequence[bool], names: Sequence[str]
) -> None:
    """None is for an argument that can overlap nothing."""
    given = {k: x for k, x in enumerate(tensors) if x is not None and x.numel()}
    views = {k: _View.of(x) for k, x in given.items()}
    strided = [k for k, x in given.items() if is_strided(x)]
    for k in strided:
        if written[k] and views[k].meets_itself():
            text = f"the kernel writes to '{names[k]}', whose elements overlap in memory"
            shown = f"its shape is {list(given[k].shape)} and its strides {list(given[k].stride())}"
            raise FeError(ValueError(f"{text}: {shown}\nhelp: pass a copy made with .contiguous()"))
    for a, b in rivals(strided, list(given), written):
        if views[a] != views[b] and views[a].meets(views[b]):
            out, other = (a, b) if written[a] else (b, a)
            text = f"the kernel writes to '{names[out]}', which overlaps '{names[other]}'"
            rule = "a tensor that is not contiguous may share elements only with the very same view"
            advice = f"pass a copy of '{names[other]}' made with .clone()"
            raise FeError(ValueError(f"{text}: {rule}\nhelp: {advice}"))


class Placement(NamedTuple):
    spacings: Spacings = ()  # of those that the kernel takes as they lie
    strides: tuple[int, ...] = ()  # that those leave to be given
    copied: tuple[tuple[int, ...], ...] = ()  # the arguments that share each copy


def arrange(
    tensors: Sequence[torch.Tensor], written: Sequence[bool], shapes: Sequence[Shape | None]
) -> Placement:
    """An argument has one of `shapes` if the kernel sees its axes and elements as torch does."""
    twins: dict[_View, list[int]] = defaultdict(list)
    for k, tensor in enumerate(tensors):
        if is_strided(tensor):
            twins[_View.of(tensor)].append(k)
    # What is only read needs no common buffer, and so no code of its own.
    groups = sorted(
        group
        for same in twins.values()
        for group in ([same] if any(written[k] for k in same) else ([k] for k in same))
    )
    spacings, strides, copied = dict[int, Spacing](), list[int](), []
    for group in groups:
        first, shape = tensors[group[0]], shapes[group[0]]
        are_alike = all(
            shapes[k] and (tensors[k].shape, tensors[k].dtype) == (first.shape, first.dtype)
            for k in group
        )
        if shape and are_alike and not dlpack.flipped(first):
            steps, given = _steps(first, shape)
            spacings |= dict.fromkeys(group, Spacing(steps, group[0]))
            strides += given
        else:
            copied.append(tuple(group))
    listed = tuple(map(spacings.get, range(len(written)))) if spacings else ()
    return Placement(listed, tuple(strides), tuple(copied))


def _steps(tensor: torch.Tensor, declared: Shape) -> tuple[tuple[Step, ...], list[int]]:
    """Also the strides that are given. For a repeated call, `bridge_strides` finds those."""
    steps, given, end, is_dense = list[Step](), [], 1, has_dense_rows(tensor)
    for length, size, stride in reversed(list(zip(declared, tensor.shape, tensor.stride()))):
        if length == 1 or (size == 1 and (not steps or stride > MAX_STRIDE)):
            stride, step = end, Step.DENSE
        elif is_dense:
            step = Step.DENSE if stride == end else Step.GIVEN
        else:
            step = Step.UNIT if stride == 1 else Step.GIVEN
        steps.append(step)
        given += [stride] * (step is Step.GIVEN)
        end = stride * size
    return tuple(reversed(steps)), given


class Copy:
    """A contiguous copy of a tensor's bytes."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._original = tensor.detach().view(_WORDS[tensor.element_size()])
        self._flipped = dlpack.flipped(tensor)
        self._memory = self._turned(self._original).clone(memory_format=torch.contiguous_format)

    def _turned(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.flip(self._flipped) if self._flipped else tensor

    def like(self, tensor: torch.Tensor) -> torch.Tensor:
        return self._memory.view(-1).view(tensor.dtype).view(tensor.shape)

    def write_back(self) -> None:
        with torch.inference_mode():  # Only there does torch write to every kind of tensor.
            self._original.copy_(self._turned(self._memory))

"""Puts arguments between guard pages, contiguously or with random strides."""

import ctypes
import mmap

import torch

_GAP = 0xFF  # Floats of such bytes are NaN, so even a product by 0 shows a read of one.

_mprotect = ctypes.CDLL(None).mprotect
_mprotect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def _guarded_bytes(count, at_end):
    page = mmap.PAGESIZE
    room = -(-count // page) * page
    memory = torch.frombuffer(mmap.mmap(-1, room + 2 * page), dtype=torch.uint8)
    for offset in 0, page + room:
        assert _mprotect(memory.data_ptr() + offset, page, 0) == 0
    start = page + (room - count) * at_end
    return memory[start : start + count]


def guarded(data, at_end):
    """A copy with an inaccessible page on each side, touching one of them."""
    return _guarded_bytes(data.nbytes, at_end).view(data.dtype).view(data.shape).copy_(data)


class Strided:
    """Guarded copies of tensors of one shape and dtype, whose rows alternate in memory."""

    def __init__(self, tensors, rng):
        self.originals, (first, *_) = tensors, tensors
        shape, axes = first.shape, list(reversed(range(first.dim())))
        fixed = rng.random() < 0.8  # The last axis mostly stays dense.
        if rng.random() < 0.4 or not fixed:
            axes[fixed:] = rng.sample(axes[fixed:], len(axes) - fixed)
        strides, end = [0] * len(axes), 1 if fixed else rng.choice([1, 1, 2])
        for axis in axes:
            strides[axis], end = end, end * shape[axis]
            if axis == axes[0]:
                row, end = end, end * len(tensors) + rng.choice([1, 3, 16, end])
            else:
                end += rng.choice([0, 0, 5])
        starts = [row * k for k in range(len(tensors))]
        count = starts[-1] + sum((n - 1) * stride for n, stride in zip(shape, strides)) + 1
        self.memory = _guarded_bytes(count * first.itemsize, rng.random() < 0.7).fill_(_GAP)
        elements = self.memory.view(first.dtype)
        self.views = [elements[start:].as_strided(shape, strides) for start in starts]
        for view, original in zip(self.views, tensors):
            _bytes(view).copy_(_bytes(original))

    def bring_back(self):
        for view, original in zip(self.views, self.originals):
            _bytes(original).copy_(_bytes(view))
            _bytes(view).fill_(_GAP)
        assert (self.memory == _GAP).all(), "a store has reached the memory between two rows"


def _bytes(tensor):
    return tensor[..., None].view(torch.uint8)


def spread(tensors, rng):
    """Copies of most of these, and what to pass. Those that overlap in part stay as they are."""
    views = [(x.data_ptr(), x.shape, x.dtype) for x in tensors]
    spans = {view: (view[0], view[0] + x.nbytes) for view, x in zip(views, tensors)}
    groups = {}
    for view, (start, stop) in spans.items():
        is_alone = sum(a < stop and start < b for a, b in spans.values()) == 1
        if is_alone and start < stop and rng.random() < 0.8:
            groups.setdefault(view[1:] if rng.random() < 0.5 else view, []).append(view)
    copies, moved = [], {}
    for group in groups.values():
        copies.append(Strided([tensors[views.index(view)] for view in group], rng))
        moved |= zip(group, copies[-1].views)
    return copies, [moved.get(view, x) for view, x in zip(views, tensors)]

"""The sums of a convolution and of its gradients, as matrix products with gathered patches."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from pypto.ir import scalar
from pypto.ir.expr import Expr, Int
from pypto.ir.types import Type
from pypto.language.ops.value import Value, iota, join, splat


class Slide(NamedTuple):
    """How the kernel moves along one spatial axis."""

    kernel: int
    stride: int
    dilation: int
    before: int
    after: int = 0

    def steps(self, length: Int) -> Expr:
        room = length + self.before + self.after - self.dilation * (self.kernel - 1)
        return scalar.maximum(scalar.ceil_divide(room, self.stride), 0)


class Geometry(NamedTuple):
    """One convolution: the shapes of its three tensors, and how their elements meet."""

    input: Sequence[int]
    weight: Sequence[int]
    groups: int
    slides: Sequence[Slide]

    @property
    def output(self) -> list[int]:
        sizes = (slide.steps(length).const for slide, length in zip(self.slides, self.input[2:]))
        return [self.input[0], self.weight[0], *sizes]

    @property
    def filters(self) -> int:
        """The output channels of one group."""
        return self.weight[0] // self.groups


def convolved(x: Value, w: Value, conv: Geometry) -> Value:
    filters = w.reshape([1, conv.groups, conv.filters, math.prod(w.shape[1:])])
    valid = [slide.steps(n) for slide, n in zip(conv.slides, x.valid[2:])]
    patches = _patches(x, conv.groups, conv.slides, conv.output[2:], valid)
    return (filters @ _matrices(patches)).reshape(conv.output, [x.valid[0], w.valid[0], *valid])


def filter_gradient(grad: Value, x: Value, conv: Geometry) -> Value:
    """Each tap's sum runs over the batch and the positions."""
    batch, channels, sizes = grad.valid[0], [conv.groups, conv.filters], grad.shape[2:]
    patches = _patches(x, conv.groups, conv.slides, sizes, grad.valid[2:])
    if conv.filters == 1:
        # A matrix product would copy the patches, only to use each element once.
        units = [conv.groups, *[1] * (x.rank - 1)]
        factors = grad.reshape([grad.shape[0], *units, *sizes], [batch, *units, *grad.valid[2:]])
        sums = patches.widened() * factors.widened()
        for axis in (*range(sums.rank - len(sizes), sums.rank - 1), 0, sums.rank - 1):
            sums = sums.reduce("add", axis)
    else:
        count = math.prod(sizes)
        rows = grad.reshape([grad.shape[0], *channels, count], [batch, *channels, count])
        a, b = (y.transpose([1, 2, 0, 3]).merge(2) for y in (rows, _matrices(patches)))
        # The second factor lies along K, and has to be turned. The gradient is usually smaller.
        sums = (b @ a.swap(1, 2)).swap(1, 2)
    return sums.reshape(conv.weight, [grad.valid[1], x.valid[1], *conv.weight[2:]])


class _Phases(NamedTuple):
    """Neighbouring places within a stride of the input, which the same positions read."""

    places: int
    taps: range  # of the first place. Each further one has the taps after those.
    slide: Slide  # over the output's gradient


def _phases(slide: Slide) -> list[_Phases]:
    """Only every few taps reach a place of the input, and which ones repeats with the stride."""
    kernel, stride, dilation, before, _ = slide
    period, spacing = (n // math.gcd(stride, dilation) for n in (stride, dilation))

    def sources(place: int) -> dict[int, int]:
        """The tap by which each position of the output reads the place, in ascending order."""
        starts = ((place + before - tap * dilation, tap) for tap in reversed(range(kernel)))
        return {start // stride: tap for start, tap in starts if start % stride == 0}

    found = []
    for positions, run in itertools.groupby(map(sources, range(stride)), list):
        first, *others = run
        taps = range(max(first.values(), default=-1), -1, -period)
        over_output = Slide(len(taps), 1, spacing, -min(positions, default=0))
        found.append(_Phases(1 + len(others), taps, over_output))
    return found


def input_gradient(grad: Value, w: Value, conv: Geometry) -> Value:
    """Each phase of the strides is a convolution of its own, so no zeros between them multiply."""
    sizes = [-(-length // slide.stride) for slide, length in zip(conv.slides, conv.input[2:])]

    def joined(*chosen: _Phases) -> Value:
        if (axis := len(chosen)) == len(sizes):
            return _phase_gradient(grad, w, conv, chosen, sizes)
        parts = [joined(*chosen, phases) for phases in _phases(conv.slides[axis])]
        return join(parts, 3 + 2 * axis) if len(parts) > 1 else parts[0]

    out = joined()
    lengths = [size * slide.stride for size, slide in zip(sizes, conv.slides)]
    out = out.reshape([*conv.input[:2], *lengths], [*out.valid[:2], *lengths])
    last_group = scalar.maximum(scalar.ceil_divide(w.valid[0], conv.filters) - 1, 0)
    channels = last_group * w.shape[1] + w.valid[1]
    return out.window(conv.input, [grad.valid[0], channels, *conv.input[2:]])


def _phase_gradient(
    grad: Value, w: Value, conv: Geometry, chosen: Sequence[_Phases], sizes: Sequence[int]
) -> Value:
    """`[N, Cin, strides, places, strides, places, ...]`, for some phases of each spatial axis."""
    rank, counts = len(sizes), [phases.places for phases in chosen]
    shape = [*conv.input[:2], *counts, *sizes]
    rows = [w.shape[1], *counts]
    depth = [conv.filters, *(len(phases.taps) for phases in chosen)]
    if all(phases.taps for phases in chosen):
        box = [conv.groups, *rows, *depth]
        group, channel, *rest = _iotas(box)
        taps = [
            step * phases.taps.step + (place + phases.taps.start)
            for phases, place, step in zip(chosen, rest, rest[rank + 1 :])
        ]
        filters = w.gather([group * conv.filters + rest[rank], channel, *taps], box)
        filters = filters.reshape([1, conv.groups, math.prod(rows), math.prod(depth)])
        patches = _patches(grad, conv.groups, [phases.slide for phases in chosen], sizes, sizes)
        sums = (filters @ _matrices(patches)).reshape(shape, [grad.valid[0], *shape[1:]])
    else:
        sums = splat(0, Type.F32 if w.type.is_half else w.type, len(shape)).broadcast(shape)
    return sums.transpose([0, 1, *(axis for k in range(2, 2 + rank) for axis in (k + rank, k))])


def _iotas(shape: Sequence[int]) -> list[Value]:
    return [iota(len(shape), axis, size) for axis, size in enumerate(shape)]


def _patches(
    x: Value, groups: int, slides: Sequence[Slide], sizes: Sequence[int], valid: Sequence[Int]
) -> Value:
    """`[N, groups, channels, *kernel, *positions]`. Reading outside `x` gives the padding."""
    taps = [x.shape[1] // groups, *(slide.kernel for slide in slides)]
    batch, group, channel, *rest = _iotas([x.shape[0], groups, *taps, *sizes])
    places = [
        step * slide.stride + (tap * slide.dilation - slide.before)
        for slide, tap, step in zip(slides, rest, rest[len(slides) :])
    ]
    indices = [batch, group * taps[0] + channel, *places]
    return x.gather(indices, [x.valid[0], groups, *taps, *valid])


def _matrices(patches: Value) -> Value:
    """`[N, groups, channels * kernel, positions]`."""
    first = (patches.rank + 3) // 2  # the outermost axis of positions
    inner = [patches.shape[1], math.prod(patches.shape[2:first])]
    row = math.prod(patches.shape[first + 1 :])
    return patches.reshape(
        [patches.shape[0], *inner, patches.shape[first] * row],
        [patches.valid[0], *inner, patches.valid[first] * row],
    )

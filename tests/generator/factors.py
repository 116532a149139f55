"""Writes the operands of a product, in the forms in which kernels fetch and decode them.

Each form declares the parameters that it reads. The interpreter says what a program means, so the
forms need agree only in their shapes and types.
"""

import math
from typing import NamedTuple

from generator import bit_fields
from generator.writer import FOUR_BITS, NUMBERS, Parameter, Writer, is_among

FLOATS = ("FP32", "FP32", "BF16", "FP16")
FP8 = ("FP8E4M3", "FP8E5M2")
BYTES, SCALES = range(256), range(-2, 4)


class Span(NamedTuple):
    """The part of one axis that a tile covers."""

    total: int
    size: int
    start: str = "0"
    valid: str | None = None
    extent: str | None = None  # This variable holds the total, if that is dynamic.

    def divided(self, n):
        """The same part of an axis that has one element for every `n` of this one."""
        valid = self.valid and f"({self.valid} + {n - 1}) // {n}"
        return Span(-(-self.total // n), -(-self.size // n), f"({self.start}) // {n}", valid)


def whole(size):
    return Span(size, size)


def listed(items):
    return f"[{', '.join(map(str, items))}]"


def spliced(items, axis, *new):
    return [*items[:axis], *new, *items[axis + 1 :]]


def sizes(spans):
    return [span.size for span in spans]


class Factors(Writer):
    def __init__(self, rng, recorded):
        super().__init__(rng, real=False, recorded=recorded)
        self.params = []
        self.plainness = self.pick(0.15, 0.15, 0.6)  # This share of operands is read as it lies.
        self.is_in_words = False  # All weights are codes in words, like those of GPTQ.
        self.extents = {}  # This gives each variable that holds a dynamic size its definition.

    # Parameters

    def parameter(self, spans, dtype, values=NUMBERS):
        """One in twenty axes is too short, so that views leave the tensor."""
        shape = [max(x.total - self.pick(1, 3) * self.chance(0.05), 1) for x in spans]
        if dtype in FOUR_BITS:
            shape[-1], values = shape[-1] + shape[-1] % 2, BYTES
        dynamic = tuple(k for k, span in enumerate(spans) if span.extent)
        x = Parameter(self.fresh("x"), shape, dtype, dynamic, values)
        for k in dynamic:
            self.extents.setdefault(spans[k].extent, f"{x.name}.shape[{k}]")
        self.params.append(x)
        return x

    def view(self, x, spans):
        text = f"p.view({x.name}, {sizes(spans)}, {listed(span.start for span in spans)}"
        if not any(span.valid for span in spans):
            return self.let(f"{text})")
        # A constant valid extent may not exceed the source.
        valid = (
            f"p.min({span.valid or span.size}, {n})" if n < span.size else span.valid or span.size
            for span, n in zip(spans, x.shape)
        )
        return self.let(f"{text}, valid_shape={listed(valid)})")

    def load(self, spans, dtype, values=NUMBERS):
        return self.view(self.parameter(spans, dtype, values), spans)

    def cast(self, x, dtype):
        return self.let(f"p.cast({x}, p.DT_{dtype})")

    def joined(self, x, shape, axis, count=2):
        """Merges `count` axes of a tile into one."""
        inner = math.prod(shape[axis + 1 : axis + count])
        valid = [f"{x}.valid_shape[{k}]" for k in range(len(shape))]
        valid[axis : axis + count] = [f"{valid[axis]} * {inner}"]
        shape = [*shape[:axis], shape[axis] * inner, *shape[axis + count :]]
        return self.let(f"p.reshape({x}, {shape}, valid_shape={listed(valid)})")

    def parted(self, x, shape, axis, inner):
        """Splits an axis of a tile in two."""
        valid = [f"{x}.valid_shape[{k}]" for k in range(len(shape))]
        valid = spliced(valid, axis, f"({valid[axis]} + {inner - 1}) // {inner}", inner)
        shape = spliced(shape, axis, shape[axis] // inner, inner)
        return self.let(f"p.reshape({x}, {shape}, valid_shape={listed(valid)})")

    def divisor(self, size, among=(2, 3, 4, 8, 16, 32, 64)):
        return self.rng.choice([n for n in among if size % n == 0] or [size])

    # Forms. Each gives the name of a tile that covers `spans`, and works along `axis`.

    def factor(self, spans, dtype, depth=0):
        if self.chance(self.plainness + 0.45 * depth):
            return self.load(spans, dtype)
        axis = len(spans) - self.pick(1, 2)
        forms = [self.sliced, self.paged, self.paged, self.regrouped]
        if dtype not in FOUR_BITS:
            forms += [self.converted, self.transposed, self.concatenated, self.gathered]
        if is_among(dtype, FLOATS):
            forms += [self.converted, self.scaled]
        if is_among(dtype, (*FLOATS, "INT8")) and depth == 0:
            # Weights are usually quantised, and activations seldom.
            forms += [self.quantised] * (8 if spans[axis].size % 8 == 0 else 1)
        return self.rng.choice(forms)(spans, dtype, axis, depth + 1)

    def converted(self, spans, dtype, axis, depth):
        source = self.pick(*FLOATS, *(("INT8", "INT8", *FP8) if is_among(dtype, FLOATS) else ()))
        return self.cast(self.factor(spans, source, depth), dtype)

    def scaled(self, spans, dtype, axis, depth):
        x = self.factor(spans, dtype, depth)
        if self.chance(0.4):
            return self.let(f"{x} {self.pick('* 2.0', '* -3.0', '+ 1.0', '* 0.5')}")
        return self.let(f"{x} * {self.load(spliced(spans, axis, whole(1)), dtype, SCALES)}")

    def transposed(self, spans, dtype, axis, depth):
        other, spans = self.pick(*(k for k in range(len(spans)) if k != axis)), list(spans)
        spans[axis], spans[other] = spans[other], spans[axis]
        return self.let(f"p.transpose({self.factor(spans, dtype, depth)}, {axis}, {other})")

    def sliced(self, spans, dtype, axis, depth):
        """A part of a larger tensor or tile, often at an odd offset."""
        span, skip = spans[axis], self.pick(1, 1, 2, 3, 16)
        if self.chance(0.5):
            moved = Span(span.total + skip, span.size, f"{span.start} + {skip}", span.valid)
            return self.factor(spliced(spans, axis, moved), dtype, depth)
        wider = Span(span.total + 2 * skip, span.size + 2 * skip, span.start)
        x = self.factor(spliced(spans, axis, wider), dtype, depth)
        offsets = spliced([0] * len(spans), axis, skip)
        return self.let(f"p.view({x}, {sizes(spans)}, {offsets})")

    def concatenated(self, spans, dtype, axis, depth):
        span = spans[axis]
        cut = self.pick(span.size // 2, self.rng.randrange(span.size))
        parts = [
            self.factor(spliced(spans, axis, span._replace(size=n, valid=None)), dtype, depth)
            for n in (cut, span.size - cut)
            if n
        ]
        return self.let(f"p.concat({listed(parts)}, {axis})")

    def regrouped(self, spans, dtype, axis, depth):
        """The tile comes from two axes that merge, such as heads, or from one that splits."""
        if self.chance(0.7):
            inner = self.divisor(spans[axis].size)
            # The parameter may have more in each group than the tile takes.
            part = Span(inner + self.pick(0, 0, 2), inner)
            spans = spliced(spans, axis, spans[axis].divided(inner), part)
            return self.joined(self.load(spans, dtype), sizes(spans), axis)
        *batch, rows, columns = spans
        start = f"({rows.start}) * {columns.size}"
        spans = [*batch, Span(rows.total * columns.size, rows.size * columns.size, start)]
        return self.parted(self.load(spans, dtype), sizes(spans), len(batch), columns.size)

    def indices(self, span, count):
        """Now and then some are out of range."""
        values = range(-1, count + 1) if self.chance(0.15) else range(count)
        return self.parameter([span], "INT32", values)

    def gathered(self, spans, dtype, axis, depth):
        count = self.rng.randint(1, 20)
        source = self.load(spliced(spans, axis, whole(count)), dtype)
        rows = self.view(self.indices(spans[axis], count), [spans[axis]])
        return self.let(f"p.index_select({source}, {axis}, {rows})")

    def paged(self, spans, dtype, axis, depth):
        """A local is filled page by page, perhaps only in part, from where a table says."""
        span = spans[axis]
        pages = self.divisor(span.size, (1, 2, 2, 3, 4, 8, 32))
        length, slots = span.size // pages, span.divided(span.size // pages)
        table = self.indices(whole(slots.total), 5)
        local = self.let(f"p.tensor({sizes(spans)}, p.DT_{dtype})")
        count = self.pick(pages, pages, pages, max(pages - 1, 1), slots.valid or pages)
        unrolls = isinstance(count, int) and count <= 4 and self.chance(0.5)
        i = self.fresh("i")
        with self.nested(f"for {i} in {'range' if unrolls else 'p.loop'}({count}):"):
            slot = f"p.min({slots.start} + {i}, {table.shape[0] - 1})"
            page = Span(5 * length, length, f"{table.name}[{slot}] * {length}")
            x = self.load(spliced(spans, axis, page), dtype)
            offsets = spliced([0] * len(spans), axis, f"{i} * {length}")
            self.line(f"p.assemble({x}, {listed(offsets)}, {local})")
        inside = [x._replace(start="0") for x in spans]
        return self.view(Parameter(local, sizes(spans), dtype), inside)

    # Quantised weights

    def weights(self, spans, dtype, axis):
        """They come straight from their parameters, in one part or in two of unlike lengths."""
        size = spans[axis].size
        if size > 32 and self.chance(0.15):
            cut = self.rng.randrange(32, size, 32)
            boxes = (spliced(spans, axis, whole(n)) for n in (cut, size - cut))
            parts = [self.weights(box, dtype, axis) for box in boxes]
            return self.let(f"p.concat({listed(parts)}, {axis})")
        if self.chance(0.35) and not self.is_in_words:
            return self.load(spans, dtype)
        return self.quantised(spans, dtype, axis, depth=2)

    def quantised(self, spans, dtype, axis, depth):
        """Codes are decoded in FP32 or in the product's type, or in integers for INT8."""
        wide = "INT32" if dtype == "INT8" else self.pick("FP32", dtype)
        if spans[axis].size % 2 or (self.chance(0.3) and not self.is_in_words):
            kinds = ("INT4",) if dtype == "INT8" else ("INT4", *FOUR_BITS, "INT8", *FP8)
            x = self.factor(spans, self.pick(*kinds), depth)
        else:
            x = self.codes(spans, axis)
            if self.chance(0.25):
                x = self.looked_up(x, sizes(spans), wide)
        x = self.cast(x, wide)
        if self.chance(0.25):
            x = self.let(f"{x} - 8")
        if self.chance(0.8):
            x = self.by_groups(x, spans, wide, self.pick(axis, axis, 2 * len(spans) - 3 - axis))
        return x if wide == dtype else self.cast(x, dtype)

    def codes(self, spans, axis):
        """Codes from bytes or words, in which they are adjacent or a stride apart."""
        span = spans[axis]
        fitting = [x for x in bit_fields.PACKINGS if span.size % x.count == 0]
        packing = self.pick(*[x for x in fitting if x.width > 8 and self.is_in_words] or fitting)
        dtype, bits, count = packing
        packed = spliced(spans, axis, span.divided(count))
        x, shape = self.load(packed, dtype, packing.values), sizes(packed)
        strides = self.divisor(shape[axis]), self.divisor(shape[axis], (16, 32))
        stride = 1 if self.is_in_words else self.pick(1, 1, 1, *strides)
        is_adjacent = stride == 1 and axis == len(spans) - 1
        if (packing.width, bits) == (8, 4) and is_adjacent and self.chance(0.3):
            return self.let(f"p.view({x}, dtype=p.DT_INT4)")
        x, along = self.parted(x, shape, axis, stride), axis + 1
        if self.chance(0.45 if count > 2 else 0.15):
            shifts = self.shifts(packing, spliced([1] * (len(shape) + 2), along, count))
            x = f"p.bitwise_right_shift(p.unsqueeze({x}, {along}), {shifts})"
            x = self.let(f"p.bitwise_and({x}, {2**bits - 1})")
            shape = spliced(shape, axis, shape[axis] // stride, count, stride)
            return self.joined(x, shape, axis, 3)
        if packing.width == 8 and self.chance(0.4):
            parts, _ = bit_fields.by_arithmetic(self, x, bits, count)
        else:
            parts = bit_fields.by_shifts(self, x, packing)
        codes = f"p.concat({listed(parts[:: self.pick(1, 1, 1, 1, -1)])}, {along})"
        shape = spliced(shape, axis, shape[axis] // stride, count * stride)
        return self.joined(self.let(codes), shape, axis)

    def shifts(self, packing, shape):
        """Where each code starts. The kernel counts that out, or is told."""
        dtype, bits, count = packing
        if self.chance(0.3):
            starts = self.load([whole(count)], dtype, range(packing.width))
        else:
            starts = self.cast(f"p.arange(0, {bits * count}, {bits})", dtype)
        return self.let(f"p.reshape({starts}, {shape})")

    def looked_up(self, codes, shape, dtype):
        table = self.load([whole(self.pick(16, 16, 16, 16, 4, 8, 11, 17))], dtype)
        flat = self.joined(self.cast(codes, "INT32"), shape, 0, len(shape))
        found = self.let(self.pick("p.gather", "p.index_select") + f"({table}, 0, {flat})")
        return self.let(f"p.reshape({found}, {shape}, valid_shape={codes}.valid_shape)")

    def by_groups(self, x, spans, dtype, axis):
        """Applies a zero point, a scale or both to each group along `axis`."""
        group = self.divisor(spans[axis].size, (8, 16, 32, 32, 64, 128, 128))
        each = spliced(spans, axis, spans[axis].divided(group), whole(1))
        x = self.parted(x, sizes(spans), axis, group)
        for op in self.pick("*", "*", "-*", "-*", "*+", "-"):
            stored = "UINT8" if op == "-" and self.chance(0.5) else self.pick(dtype, "BF16")
            term = self.load(each, stored, SCALES if op == "*" else range(16))
            x = self.let(f"{x} {op} {term if stored == dtype else self.cast(term, dtype)}")
        return self.joined(x, spliced(sizes(each), axis + 1, group), axis)

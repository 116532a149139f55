"""Checks a call of attention, and reduces its layouts, lengths and mode to a table."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence as Items
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor

from torch_npu._kernels.attention import Form, Sequence
from torch_npu._operators.arguments import FLOATS, INTEGERS, expect_indices
from torch_npu._operators.definition import Invalid, LeftOut

Shape = tuple[int, ...]
Lengths = tuple[int, ...] | None
Span = tuple[int, int]  # the first position, and how many

TRAINING = "BSH", "SBH", "BSND", "BNSD", "TND"
INFERENCE = (
    *("BSH", "BSND", "BNSD", "TND", "NTD", "NSD", "BNSD_BSND", "BSH_BNSD", "BSND_BNSD"),
    *("BSH_NBSD", "BSND_NBSD", "BNSD_NBSD", "TND_NTD", "NTD_TND"),
)
ALL = 2**31 - 1  # tokens before and after a query
_MASKS = torch.bool, torch.int8, torch.uint8
_CACHES = {3: "BSH", 4: "BNSD", 5: "BNCSD"}  # by rank


class Call(NamedTuple):
    """The shapes and the options of a call. Only on fake tensors may a size be symbolic."""

    is_training: bool
    layout: str
    query: Shape
    key: Shape
    value: Shape
    mask: Shape | None
    query_rope: Shape | None
    key_rope: Shape | None
    table: Shape | None
    # The private operators take the rest as one list of options.
    heads: int
    mode: int
    before: int
    after: int
    groups_statistics: int  # With T, they lie in one (N, Lq) block for each sequence.
    key_heads: int = 0
    page: int = 0


def describe(
    is_training: bool,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    layout: str,
    options: list[int],
    query_rope: Tensor | None = None,
    key_rope: Tensor | None = None,
    table: Tensor | None = None,
) -> Call:
    for x in query, key, value, query_rope, key_rope:
        if x is not None and x.dtype not in FLOATS:
            if x.itemsize == 1 and not is_training:
                raise LeftOut(f"quantised inputs, such as {x.dtype}")
            raise Invalid(f"it takes float16, bfloat16 or float32, not {x.dtype}")
    if mask is not None and mask.dtype not in _MASKS:
        raise Invalid(f"atten_mask must be bool, int8 or uint8, but is {mask.dtype}")
    if table is not None:
        expect_indices("block_table", table)
    optional: list[Any] = [
        None if x is None else x.shape for x in (mask, query_rope, key_rope, table)
    ]
    return Call(is_training, layout, query.shape, key.shape, value.shape, *optional, *options)


def split(lengths: list[int] | Tensor | None) -> tuple[list[int] | None, Tensor | None]:
    """Lengths that come as a tensor stay one, for a graph to read each time that it runs."""
    return (None, lengths) if isinstance(lengths, Tensor) else (lengths, None)


def read(listed: list[int] | None, held: Tensor | None) -> Lengths:
    if held is None:
        return None if listed is None else tuple(listed)
    if held.dtype not in INTEGERS or held.dim() != 1:
        raise Invalid("lengths must be a list or a vector of int32 or int64")
    return tuple(held.tolist())


class _Operand(NamedTuple):
    layout: str
    batch: int
    length: int
    heads: int
    width: int


class Geometry:
    """What follows from the shapes alone."""

    def __init__(self, call: Call) -> None:
        self.call, layout = call, call.layout.upper()
        if layout not in (known := TRAINING if call.is_training else INFERENCE):
            raise Invalid(f"input_layout must be one of {', '.join(known)}, not {call.layout!r}")
        if call.mode > 4:
            raise LeftOut(f"sparse_mode {call.mode}")
        if call.mode < 0:
            raise Invalid(f"there is no sparse_mode {call.mode}")
        self.is_packed = "T" in layout
        first, _, second = layout.replace("T", "S").partition("_")
        self.query = q = _operand("query", call.query, first, heads=call.heads)
        self.key = k = self._cached("key", call.key, heads=call.key_heads, width=q.width)
        if k.heads < 1 or q.heads % k.heads:
            raise Invalid(f"the key's {k.heads} heads must divide the query's {q.heads}")
        if call.table is None and k.batch != q.batch:
            raise Invalid(f"the query has a batch of {q.batch}, but the key one of {k.batch}")
        if call.table is not None and (len(call.table) != 2 or call.page not in (0, k.length)):
            raise Invalid(f"block_table must be 2-D, and block_size the cache's {k.length}")
        v = _beside("key", k, self._cached("value", call.value, heads=k.heads))
        rope = k
        if call.query_rope is not None and call.key_rope is not None:
            turned = _beside("query", q, _operand("query_rope", call.query_rope, first, q.heads))
            rope = _beside("key", k, self._cached("key_rope", call.key_rope, k.heads, turned.width))
        elif call.query_rope is not None or call.key_rope is not None:
            raise Invalid("query_rope and key_rope must come together")
        layouts = first, k.layout, v.layout, rope.layout, second or first
        flags = self.is_packed, call.table is not None, call.is_training
        self.form = Form(q.heads, k.heads, *layouts, *flags)
        self.out, self.rows = self.form.results(q.batch, q.length, v.width)

    def _cached(self, name: str, shape: Shape, heads: int = 0, width: int = 0) -> _Operand:
        layout = self.query.layout if self.call.table is None else _CACHES.get(len(shape), "BNSD")
        return _operand(name, shape, layout, heads, width)


def _operand(name: str, shape: Shape, layout: str, heads: int = 0, width: int = 0) -> _Operand:
    """`heads` and `width` are what it must have, or 0 if either will do."""
    if len(shape) != len(layout):
        raise Invalid(f"{name} must have {len(layout)} axes, but its shape is {list(shape)}")
    sizes = dict(zip(layout, shape))
    if "H" in layout:
        n = heads or (width and sizes["H"] // width)
        d = sizes["H"] // n if n > 0 and sizes["H"] % n == 0 else 0
    else:
        n, d = sizes["N"], sizes["D"] * sizes.get("C", 1)
    if min(n, d) < 1 or (heads and n != heads) or (width and d != width):
        wanted = f"{heads or 'its'} heads" + (f" of {width} channels" if width else "")
        raise Invalid(f"{name}, of shape {list(shape)}, does not hold {wanted}")
    return _Operand(layout, sizes.get("B", 1), sizes["S"], n, d)


def _beside(name: str, model: _Operand, x: _Operand) -> _Operand:
    if (x.batch, x.length) != (model.batch, model.length):
        sizes = f"{x.batch} x {x.length} positions, but that has {model.batch} x {model.length}"
        raise Invalid(f"a tensor that goes with the {name} has {sizes}")
    return x


class Plan(Geometry):
    """What follows from the lengths too."""

    def __init__(self, call: Call, query_lengths: Lengths, key_lengths: Lengths) -> None:
        super().__init__(call)
        self._is_decoding = not (call.is_training or self.is_packed) and self.query.length == 1
        if self.is_packed or call.table is not None:
            if key_lengths is None or (self.is_packed and query_lengths is None):
                raise Invalid("the lengths of the sequences are needed with T, and with pages")
        elif call.is_training:
            query_lengths = key_lengths = None
        queries = self._spans("query", None if self._is_decoding else query_lengths, self.query)
        if call.table is None:
            keys = self._spans("key", key_lengths, self.key)
        else:
            used = max((b + 1 for b, (_, n) in enumerate(queries) if n), default=0)
            keys = _plain("key", key_lengths, used, call.table[1] * self.key.length)
        if any(n for _, n in (*queries[len(keys) :], *keys[len(queries) :])):
            raise Invalid(f"there are {len(queries)} query lengths, but {len(keys)} key lengths")
        rows = [self._sequence(b, *spans) for b, spans in enumerate(zip(queries, keys))]
        while rows and not rows[-1].queries:
            rows.pop()
        # A sequence that only pads the batch has no keys, and needs no pages.
        if call.table is not None and any(x.keys for x in rows[call.table[0] :]):
            raise Invalid(f"block_table has {call.table[0]} rows for {len(rows)} sequences")
        self._mask_shapes = self._mask(rows) if call.mask is not None and call.mode < 2 else None
        table = numpy.array(rows, numpy.int64).reshape(len(rows), len(Sequence._fields))
        self.sequences = torch.from_numpy(table)

    def broadcast(self, mask: Tensor | None) -> Tensor | None:
        """The mask as the kernels take it, if they are to read it."""
        if mask is None or self._mask_shapes is None:
            return None
        return mask.view(self._mask_shapes[0]).expand(self._mask_shapes[1])

    def _spans(self, name: str, lengths: Lengths, x: _Operand) -> list[Span]:
        if not self.is_packed:
            return _plain(name, lengths or (x.length,), x.batch, x.length)
        ends = list(itertools.accumulate(lengths or (), max, initial=0))
        if ends[-1] > x.length:
            raise Invalid(f"the {name} lengths run to {ends[-1]}, but there are {x.length} rows")
        return [(start, end - start) for start, end in itertools.pairwise(ends)]

    def _sequence(self, b: int, queries: Span, keys: Span) -> Sequence:
        (start, count), q = queries, self.query
        if not self.is_packed:
            statistics = b * q.heads * q.length, q.length, 1
        else:
            statistics = (
                start * q.heads,
                *((count, 1) if self.call.groups_statistics else (1, q.heads)),
            )
        low, high = (min(max(x, -count), keys[1]) for x in self._band(count, keys[1]))
        return Sequence(0 if self.is_packed else b, *queries, *keys, low, high, *statistics)

    def _band(self, queries: int, keys: int) -> tuple[int, int]:
        call, shift = self.call, keys - queries
        if call.mask is None or call.mode == 1 or (self._is_decoding and call.key_rope is None):
            return -queries, keys
        if call.mode in (2, 3):
            return -queries, shift * (call.mode == 3)
        return shift * (call.mode == 4) - call.before, shift * (call.mode == 4) + call.after

    def _mask(self, rows: Items[Sequence]) -> tuple[Shape, Shape]:
        """Its shape with four axes, and that with a row for each query."""
        shape = own = self.call.mask or ()
        if len(shape) == 2:
            own = (shape[0], 1, 1, shape[1]) if self._is_decoding else (1, 1, *shape)
        elif len(shape) == 3:
            own = shape[0], 1, *shape[1:]
        queries = max((x.queries for x in rows), default=0)
        keys = max((x.keys for x in rows if x.queries), default=0)
        least = len(rows), self.query.heads, queries, keys
        full = (*(m if n == 1 else n for n, m in zip(own[:3], least)), *own[3:])
        if len(own) != 4 or full[1] != least[1] or any(n < m for n, m in zip(full, least)):
            raise Invalid(f"atten_mask, of shape {list(shape)}, does not cover {list(least)}")
        return own, (*own[:2], *full[2:])


def _plain(name: str, lengths: Lengths, batch: int, most: int) -> list[Span]:
    lengths = lengths or ()
    lengths = lengths * batch if len(lengths) == 1 else lengths[:batch]
    if len(lengths) < batch or not all(0 <= n <= most for n in lengths):
        raise Invalid(f"it needs {batch} {name} lengths in 0..{most}, but got {list(lengths)}")
    return [(0, n) for n in lengths]


# The layers of a model make the same call, one after another.
plan = functools.lru_cache(maxsize=32)(Plan)

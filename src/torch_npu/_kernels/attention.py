"""Attention and its gradients, a block of scores at a time. All weights and sums are FP32."""

# The kernels' annotations are computed from the layouts, so they must not be postponed.
import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

import pypto
from pypto import DT_FP32, DYNAMIC, SymInt, Tensor
from torch_npu._kernels import kernel
from torch_npu._kernels.heads import Heads, Run, annotation

ROWS, KEYS = 192, 128  # of a block of scores
DECODING_KEYS = 512  # The block of a single query is wider.
LOWEST = torch.finfo(torch.float32).min
COPIES = 8  # of each statistic, for training


class Sequence(NamedTuple):
    """A row of the kernels' table."""

    batch: Any
    first_query: Any
    queries: Any
    first_key: Any
    keys: Any
    # Query i sees no key outside [i + low, i + high].
    low: Any
    high: Any
    # The statistics of a head and a query lie at the sum of these, in a flat array.
    origin: Any
    head_stride: Any
    query_stride: Any


class Form(NamedTuple):
    """What a kernel is compiled for, beside its tensors' widths and dtypes."""

    heads: int
    key_heads: int
    query: str
    key: str
    value: str
    key_rope: str
    out: str
    is_packed: bool  # The sequences lie end to end.
    is_paged: bool
    is_training: bool

    @property
    def group(self) -> int:
        return self.heads // self.key_heads

    @property
    def queries_at_once(self) -> int:
        return max(ROWS // self.group, 1)

    def results(self, batch: Any, length: Any, width: int) -> tuple[tuple[Any, ...], ...]:
        """The shape of the output, and that of a statistic without its last axis."""
        sizes = {"B": batch, "S": length, "N": self.heads, "D": width, "H": self.heads * width}
        layouts = self.out, "SN" if self.is_packed else "BNS"
        return tuple(tuple(sizes[axis] for axis in layout) for layout in layouts)

    def queries(self, tensor: Tensor, layout: str = "") -> Heads:
        return Heads(tensor, layout or self.query, self.key_heads, self.group)

    def keys(self, tensor: Tensor, layout: str = "") -> Heads:
        return Heads(tensor, layout or self.key, self.key_heads)

    def cache(self, layout: str) -> Any:
        return annotation(layout, "B" if self.is_paged else "BS")


Sequences = Tensor([DYNAMIC, len(Sequence._fields)], pypto.DT_INT64)
Mask = annotation("BNSS")  # of queries and keys. One sequence or head serves all.
Table = Tensor([DYNAMIC] * 2)


def _each(sequences: Tensor) -> Iterator[tuple[SymInt, Sequence]]:
    for b in pypto.loop(sequences.shape[0], parallel=True):
        yield b, Sequence(*[sequences[b, k] for k in range(len(Sequence._fields))])


class _Block:
    """Up to `capacity` queries of sequence `b` from `i` on, in the heads of key head `h`."""

    def __init__(
        self, form: Form, b: SymInt, sequence: Sequence, h: SymInt, i: Any, capacity: int
    ) -> None:
        self.form, self.b, self.sequence, self.h, self.i = form, b, sequence, h, i
        count = 1 if capacity == 1 else (sequence.queries - i).min(capacity)
        self.run = Run(sequence.batch, sequence.first_query + i, count, capacity)
        self.rows, self.live = capacity * form.group, count * form.group
        self.positions = self._along_rows(_counting(capacity, count, i).reshape(capacity, 1, 1))

    def read(self, tensor: Tensor) -> Tensor:
        return self.form.queries(tensor).read(self.run, self.h)

    def full(self, width: int, value: float) -> Tensor:
        return pypto.full([self.rows, width], value, DT_FP32, valid_shape=[self.live, width])

    def per_head(self, values: Tensor) -> Tensor:
        """A column, from a vector with an element for each query head."""
        group = self.form.group
        return self._along_rows(pypto.view(values, [group], [self.h * group]).reshape(1, group, 1))

    def places(self) -> Tensor:
        """Where the statistics of each row are."""
        *_, origin, head_stride, query_stride = self.sequence
        heads = self.per_head(pypto.arange(self.form.heads)).long()
        places = heads * head_stride + self.positions.long() * query_stride + origin
        return pypto.reshape(places, [self.rows], valid_shape=[self.live])

    def steps(self, size: int, mask: Tensor | None) -> Iterator[tuple[Run, Tensor]]:
        """Each run of the sequence's keys that is not all hidden, and which of it rows see."""
        s = self.sequence
        first, stop = (self.i + s.low).max(0), (self.i + self.run.count + s.high).min(s.keys)
        for j in pypto.loop(first // size * size, stop, size):
            keys = Run(s.batch, j, (stop - j).min(size), size)
            columns = _counting(size, keys.count, j)[None]
            in_band = (columns >= self.positions + s.low) & (columns <= self.positions + s.high)
            if mask is None:
                yield keys, in_band
            elif (hidden := self._part(mask, keys)).view(torch.uint8).amin([0, 1, 2])[0] == 0:
                yield keys, in_band & (self._along_rows(hidden, keys.count) == 0)

    def _part(self, mask: Tensor, keys: Run) -> Tensor:
        run, group = self.run, self.form.group
        heads, first = (1, 0) if mask.shape[1] == 1 else (group, self.h * group)
        shape, valid = [run.capacity, heads, keys.capacity], [run.count, heads, keys.count]
        at = [self.b.min(mask.shape[0] - 1), first, self.i, keys.start]
        box, filled = ([1, n, queries, columns] for queries, n, columns in (shape, valid))
        tile = pypto.view(mask, box, at, valid_shape=filled).permute(0, 2, 1, 3)
        return pypto.reshape(tile, shape, valid_shape=valid)

    def _along_rows(self, x: Tensor, columns: Any = 1) -> Tensor:
        """`x` broadcasts to (query, head, column)."""
        run, group, width = self.run, self.form.group, x.shape[2]
        x = pypto.expand_clone(
            x, [run.capacity, group, width], valid_shape=[run.count, group, columns]
        )
        return pypto.reshape(x, [self.rows, width], valid_shape=[self.live, columns])


def _counting(capacity: int, count: SymInt, start: SymInt) -> Tensor:
    return pypto.view(pypto.arange(capacity), [capacity], [0], valid_shape=[count]) + start


def _product(a: Tensor, b: Tensor, **transposed: Any) -> Tensor:
    if a.dtype != b.dtype:
        a, b = a.float(), b.float()
    return pypto.matmul(a, b, DT_FP32, **transposed)


@functools.cache
def forward(form: Form) -> Any:
    @kernel
    def attention(
        sequences: Sequences,
        query: annotation(form.query),
        key: form.cache(form.key),
        value: form.cache(form.value),
        mask: Mask = None,
        query_rope: annotation(form.query) = None,
        key_rope: form.cache(form.key_rope) = None,
        table: Table = None,
        sink: Tensor([form.heads]) = None,
        scale: float = 1.0,
        gives_lse: bool = False,
    ) -> tuple[Tensor, ...]:
        queries, keys, values = form.queries(query), form.keys(key), form.keys(value, form.value)
        shape, rows = form.results(queries.sizes.get("B", 1), queries.sizes["S"], values.width)
        out = pypto.tensor(list(shape), query.dtype)
        widths = [COPIES, COPIES] if form.is_training else [1] * gives_lse
        statistics = [pypto.tensor([*rows, width], DT_FP32) for width in widths]
        flat = [x.reshape([math.prod(rows), x.shape[-1]], inplace=True) for x in statistics]

        page = 0 if table is None else keys.sizes["S"]

        def locate(block: _Block, step: Run) -> Run:
            if table is None:
                return step._replace(start=block.sequence.first_key + step.start)
            number = table[block.b, step.start // page]
            assert 0 <= number < key.shape[0], f"block_table names the block {number}"
            return step._replace(
                batch=number, start=0 if step.capacity == page else step.start % page
            )

        def attend(block: _Block, size: int) -> None:
            q, h, total = block.read(query), block.h, block.full(values.width, 0.0)
            if sink is None:
                peak, mass = block.full(1, LOWEST), block.full(1, 0.0)
            else:
                peak, mass = block.per_head(sink.float()).clamp(min=LOWEST), block.full(1, 1.0)
            for step, visible in block.steps(page if page % size else size, mask):
                run = locate(block, step)
                scores = _product(q, keys.read(run, h), b_trans=True)
                if key_rope is not None:
                    ropes = form.keys(key_rope, form.key_rope).read(run, h)
                    scores = scores + _product(block.read(query_rope), ropes, b_trans=True)
                scores = pypto.where(visible, scores * scale, -math.inf)
                higher = pypto.maximum(peak, scores.amax(-1, True))
                weights, decay = (scores - higher).exp(), (peak - higher).exp()
                mass = mass * decay + weights.sum(-1, True)
                total = total * decay + _product(weights, values.read(run, h))
                peak = higher
            # The mass of a row is 0 if it sees no key, and otherwise at least 1.
            form.queries(out, form.out).write(block.run, h, total * (1 / mass.clamp(min=1)))
            lse = pypto.where(mass == 0, math.inf, peak + mass.log())
            for target, column in zip(flat, [peak, mass] if form.is_training else [lse]):
                target[block.places()] = column.expand(-1, target.shape[1])

        for b, sequence in _each(sequences):
            # Products of a known, small number of rows are much quicker.
            if sequence.queries == 1:
                for h in pypto.loop(form.key_heads, parallel=True):
                    attend(_Block(form, b, sequence, h, 0, 1), DECODING_KEYS)
            else:
                for h in pypto.loop(form.key_heads, parallel=True):
                    for i in pypto.loop(0, sequence.queries, form.queries_at_once, parallel=True):
                        attend(_Block(form, b, sequence, h, i, form.queries_at_once), KEYS)
        return out, *(statistics or [pypto.tensor([0], DT_FP32)])

    return attention


@functools.cache
def backward(form: Form) -> Any:
    Operand = annotation(form.query)

    @kernel
    def attention_gradients(
        sequences: Sequences,
        query: Operand,
        key: Operand,
        value: Operand,
        mask: Mask | None,
        d_out: Operand,
        out: Operand,
        peaks: Tensor([DYNAMIC, COPIES]),
        masses: Tensor([DYNAMIC, COPIES]),
        scale: float,
    ) -> tuple[Tensor, ...]:
        d_query, d_key, d_value = (pypto.tensor(x.shape, x.dtype) for x in (query, key, value))
        keys, values = form.keys(key), form.keys(value)
        for b, sequence in _each(sequences):
            for h in pypto.loop(form.key_heads, parallel=True):
                dk, dv = (pypto.tensor([sequence.keys, x.width], DT_FP32) for x in (keys, values))
                for i in pypto.loop(0, sequence.queries, form.queries_at_once):
                    block = _Block(form, b, sequence, h, i, form.queries_at_once)
                    q, dy, dq = block.read(query), block.read(d_out), block.full(keys.width, 0.0)
                    peak, mass = (x[block.places()][:, :1] for x in (peaks, masses))
                    share = pypto.where(mass == 0, 0.0, 1 / mass)
                    mean = (block.read(out).float() * dy.float()).sum(-1, True)
                    for step, visible in block.steps(KEYS, mask):
                        run = step._replace(start=sequence.first_key + step.start)
                        k, v = keys.read(run, h), values.read(run, h)
                        p = (_product(q, k, b_trans=True) * scale - peak).exp() * share
                        p = pypto.where(visible, p, 0.0)
                        ds = p * (_product(dy, v, b_trans=True) - mean) * scale
                        dq = dq + _product(ds, k)
                        pypto.atomic_add(_product(ds, q, a_trans=True), [step.start, 0], dk)
                        pypto.atomic_add(_product(p, dy, a_trans=True), [step.start, 0], dv)
                    form.queries(d_query).write(block.run, h, dq)
                for j in pypto.loop(0, sequence.keys, KEYS):
                    count = (sequence.keys - j).min(KEYS)
                    run = Run(sequence.batch, sequence.first_key + j, count, KEYS)
                    for sums, result in (dk, d_key), (dv, d_value):
                        form.keys(result).write(run, h, sums[j : j + KEYS])
        return d_query, d_key, d_value

    return attention_gradients

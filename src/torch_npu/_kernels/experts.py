"""Chooses experts, and moves tokens to them and back. A negative index names a row of zeros."""

from typing import Any

import pypto
from pypto import DYNAMIC, STATIC
from torch_npu._kernels import Flat, kernel

Tensor = Any

_FEW = 8  # So many rows are read side by side.

_tokens = pypto.frontend.dynamic("tokens")
Tokens = pypto.Tensor([_tokens, STATIC])
PerToken = pypto.Tensor([_tokens])
Table = pypto.Tensor([DYNAMIC, STATIC])


@kernel
def softmax_top_k(x: Tokens, finished: PerToken | None, k: int) -> tuple[Tensor, Tensor, Tensor]:
    count, experts = x.shape
    y, chosen = x.float().softmax(1).topk(k)
    if finished is not None:
        chosen = pypto.where(finished[:, None], experts, chosen)
    return y.to(x.dtype), chosen, pypto.arange(count)[:, None] + pypto.arange(k) * count


def _in_best_groups(scores: Tensor, groups: int, kept: int, summed: int) -> Tensor:
    """The experts, in order, of the `kept` groups whose `summed` best scores are largest."""
    size = scores.shape[1] // groups
    runs = scores.unflatten(1, [groups, size])
    merits = runs.amax(2) if min(summed, size) == 1 else runs.topk(summed)[0].sum(2)
    best = merits.topk(kept)[1].topk(kept, largest=False)[0]
    return (best[:, :, None] * size + pypto.arange(size)).flatten(1)


@kernel
def grouped_top_k(
    x: Tokens,
    bias: pypto.Tensor([STATIC]) | None,
    k: int,
    groups: int,
    kept: int,
    summed: int,
    is_sigmoid: bool,
    factor: float,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    p = x.float().sigmoid() if is_sigmoid else x.float().softmax(1)
    scores = p if bias is None else p + bias.float()
    if kept < groups:
        candidates = _in_best_groups(scores, groups, kept, summed)
        chosen = candidates.gather(1, scores.gather(1, candidates).topk(k)[1])
    else:
        chosen = scores.topk(k)[1]
    y = p.gather(1, chosen)
    if is_sigmoid:
        y = y / (y.sum(1, keepdim=True) + eps)
    return (y * factor).to(x.dtype), chosen, p


def _picked(rows: Tensor, index: Tensor, drops: bool) -> Tensor:
    """With `drops`, an index past the end is no error."""
    return rows.index_select(0, pypto.where(index < rows.shape[0], index, -1) if drops else index)


@kernel
def places_of_pairs(
    experts: PerToken, order: PerToken, k: int, start: int, end: int, counted: int
) -> tuple[Tensor, Tensor, Tensor]:
    """From pairs in the `order` of their `experts`: their tokens, the inverse order, the counts."""
    is_inside = experts < end
    tokens = pypto.where(is_inside, pypto.floor_div(order, k), -1)
    places = pypto.where(is_inside, pypto.arange(order.shape[0]), -1)
    bins = pypto.where(experts < start + counted, experts - start, -1)
    counts = pypto.zeros(counted, dtype=pypto.DT_INT64).index_add(
        0, bins, order.new_ones(order.shape)
    )
    return tokens, places.scatter(0, order, places), counts


@kernel
def gather(rows: Table, index: Flat) -> Tensor:
    return _picked(rows, index, drops=True)


@kernel
def combine(
    rows: Table,
    index: Tokens,
    weights: Tokens | None,
    bias: Table | None,
    experts: Tokens | None,
    skip1: Tokens | None,
    skip2: Tokens | None,
    drops: bool,
) -> Tensor:
    """The weighted sum of the rows that each token names."""

    def weighted(token: slice, choices: Any) -> Tensor:
        terms = _picked(rows, index[token, choices], drops).float()
        if bias is not None:
            terms = terms + bias[experts[token, choices]].float()
        if weights is None:
            return terms
        factors = weights[token, choices].float()
        return terms * pypto.where(index[token, choices] < rows.shape[0], factors, 0.0)[..., None]

    count, k = index.shape
    out = pypto.tensor([count, rows.shape[1]], rows.dtype)
    for t in pypto.loop(count):
        token = slice(t, t + 1)
        if 0 < k <= _FEW:
            total = sum(weighted(token, j) for j in range(k))
        else:
            total = weighted(token, slice(k)).sum(1)
        for skip in skip1, skip2:
            total = total if skip is None else total + skip[token].float()
        out[token] = total.to(rows.dtype)
    return out


def _gradient_of_rows(grad: Tensor, index: Tensor, weights: Tensor | None, count: Any) -> Tensor:
    """Each row sums over a linked list of the pairs that named it, so threads share no sum."""
    tokens, k = index.shape
    uses, latest = (pypto.tensor([count], pypto.DT_INT32) for _ in range(2))
    earlier = pypto.tensor([tokens * k], pypto.DT_INT32)
    for pair in pypto.loop(tokens * k):
        if 0 <= (i := index[pair // k, pair % k]) < count:
            earlier[pair], latest[i], uses[i] = latest[i], pair, uses[i] + 1

    def term(pair: Any) -> Tensor:
        r, j = pair // k, pair % k
        row = grad[r : r + 1].float()
        return row if weights is None else row * weights[r : r + 1, j : j + 1].float()

    out = pypto.tensor([count, grad.shape[1]], grad.dtype)
    for i in pypto.loop(count):
        if uses[i] == 1:  # as in every permutation
            out[i:] = term(latest[i]).to(grad.dtype)
        else:
            total, pair = pypto.zeros(1, grad.shape[1]), latest[i]
            for _ in pypto.loop(uses[i]):
                total, pair = total + term(pair), earlier[pair]
            out[i:] = total.to(grad.dtype)
    return out


@kernel
def combine_gradients(
    grad: Tokens, rows: Table, index: Tokens, weights: Tokens | None, for_weights: bool
) -> tuple[Tensor, Tensor | None]:
    of_rows = _gradient_of_rows(grad, index, weights, rows.shape[0])
    if weights is None or not for_weights:
        return of_rows, None
    products = _picked(rows, index, drops=True).float() * grad[:, None].float()
    return of_rows, products.sum(2).to(weights.dtype)


@kernel
def transposed_runs(sizes: pypto.Tensor([DYNAMIC, DYNAMIC]), sources: Flat) -> None:
    """The old place of each element, once runs that lie row by row lie column by column."""
    ranks, experts = sizes.shape
    lengths = sizes.flatten()
    assert lengths.amin(0)[0] >= 0, "a run has a negative length"
    total = lengths.long().sum(0)[0]
    assert total == sources.shape[0], f"the runs have {total} rows, not {sources.shape[0]}"
    starts, place = lengths.cumsum(0) - lengths.long(), 0
    for expert in pypto.loop(experts):
        for rank in pypto.loop(ranks):
            for n in pypto.loop(sizes[rank, expert].min(sources.shape[0] - place)):
                sources[place] = starts[rank * experts + expert] + n
                place += 1

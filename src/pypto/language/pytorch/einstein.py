"""Sums of products in Einstein's notation."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from pypto.language import ops
from pypto.language.ops import operands as check
from pypto.language.pytorch import products, shapes
from pypto.language.pytorch.arguments import listed
from pypto.language.pytorch.registry import operation

if TYPE_CHECKING:
    from pypto.language.tensor import Tensor

_TERM = re.compile(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*")
_HIDDEN = "9876543210"  # These name the axes that an ellipsis stands for, up to the last.
_UNIT = "_"  # It names an axis of length 1 that only stands in for a missing one.


class _Term(NamedTuple):
    tensor: Tensor
    labels: str

    def arranged(self, labels: str) -> Tensor:
        """With its axes in this order, and one of length 1 for each label that it lacks."""
        own = self.labels.replace(_UNIT, "")
        order = [self.labels.index(label) for label in labels if label in own]
        spare = [axis for axis, label in enumerate(self.labels) if label not in own]
        x = check.held("einsum", ops.permute(self.tensor, [*order, *spare]))
        axes = zip(x.shape, x.valid)
        shape, valid = zip(*(next(axes) if k in own else (1, 1) for k in labels or _UNIT))
        return check.result(x.reshape(shape, valid), self.tensor.dtype)

    def summed(self, kept: str) -> _Term:
        gone = [label not in kept for label in self.labels]
        total = self.tensor
        for axis in (axis for axis, is_gone in enumerate(gone) if is_gone):
            total = ops.sum(total, axis, keepdim=True)
        return _Term(total, "".join(_UNIT if x else k for k, x in zip(self.labels, gone)))


def _product(first: _Term, second: _Term, kept: str) -> _Term:
    a, b = first.summed(kept + second.labels), second.summed(kept + first.labels)
    labels = "".join(dict.fromkeys((a.labels + b.labels).replace(_UNIT, "")))
    depth = "".join(label for label in labels if label not in kept)
    if not depth:
        return _Term(a.arranged(labels) * b.arranged(labels), labels or _UNIT)
    # Any further axis that only one factor has is a batch axis, along which the other stretches.
    m, n = ([_UNIT, *(k for k in labels if k not in other.labels)][-1] for other in (b, a))
    batch = "".join(label for label in labels if label not in depth + m + n)
    left = shapes.flatten(a.arranged(batch + m + depth), len(batch) + 1)
    right = shapes.flatten(b.arranged(batch + depth + n), len(batch), -2)
    dtype = products.implied_dtype("einsum", right)
    return _Term(products.product("einsum", left, right, dtype), batch + m + n)


def _labels(text: str, rank: int) -> str:
    hidden = rank - len(text) + 3 if "..." in text else 0
    labels = text.replace("...", _HIDDEN[len(_HIDDEN) - hidden :])
    if not _TERM.fullmatch(text) or not len(set(labels)) == len(labels) == rank:
        raise RuntimeError(f"einsum: {text!r} does not give {rank} axes a letter of their own")
    return labels


@operation
def einsum(equation: str, *operands: Tensor | Sequence[Tensor]) -> Tensor:
    """The sum of products that `equation` spells, from left to right. It takes no diagonals."""
    tensors = [check.tensor("einsum", x) for x in listed(operands)]
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    if len(texts := inputs.split(",")) != len(tensors):
        raise RuntimeError(f"einsum: {equation!r} does not have {len(tensors)} operands")
    terms = [_Term(x, _labels(text, x.dim)) for x, text in zip(tensors, texts)]
    named = "".join(term.labels for term in terms)
    if not arrow:
        output = "..." + "".join(sorted(k for k in inputs if k.isalpha() and named.count(k) == 1))
    output = output.replace("...", "".join(k for k in _HIDDEN if k in named))
    if len(set(output) & set(named)) != len(output):
        raise RuntimeError(f"einsum: the result of {equation!r} needs distinct letters of operands")
    total, *rest = terms
    while rest:
        term = rest.pop(0)
        total = _product(total, term, output + "".join(later.labels for later in rest))
    return total.summed(output).arranged(output)

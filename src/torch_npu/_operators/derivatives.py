"""The derivative of an operator."""

from __future__ import annotations

import inspect
import itertools
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch

Function = Callable[..., Any]
Gradients = Mapping[str, torch.Tensor | None]
Rule = Callable[..., Gradients]


class Derivative:
    """The rule returns gradients by the names of the arguments. Only what it takes is saved:

    - an argument of the operator, or only its shape as `<argument>_shape`;
    - `result0`, `result1` and so on;
    - `grad0`, `grad1` and so on. The other results have no gradient;
    - `needed`, the names of the arguments that want a gradient.

    `apply(run, *arguments)` calls `run(*arguments)`, and records that. So does `apply_plainly`,
    outside the transforms of `torch.func`.
    """

    def __init__(self, name: str, arguments: Sequence[str], rule: Rule) -> None:
        self._arguments, self._rule = arguments, rule
        taken = inspect.signature(rule).parameters
        places = {x: k for k, x in enumerate(arguments)}
        places |= {x: len(arguments) + k for k, x in _numbered("result", taken).items()}
        self._saved = [(x, k) for x, k in places.items() if x in taken]
        self._shapes = [(f"{x}_shape", k) for x, k in places.items() if f"{x}_shape" in taken]
        self._gradients, self._takes_needed = _numbered("grad", taken), "needed" in taken
        methods = {"forward": staticmethod(self._forward), "backward": staticmethod(self._backward)}
        function: Any = type(name, (torch.autograd.Function,), methods)
        self.apply: Function = function.apply
        self.apply_plainly: Function = super(torch.autograd.Function, function).apply  # type: ignore[misc]

    def _forward(self, ctx: Any, run: Function, *values: Any) -> Any:
        result = run(*values)
        is_bare = not isinstance(result, tuple)
        results = tuple(map(_without_base, (result,) if is_bare else result))
        known = values + results
        tensors: dict[str, torch.Tensor] = {}
        others: dict[str, Any] = {}
        for name, k in self._saved:
            (tensors if isinstance(known[k], torch.Tensor) else others)[name] = known[k]
        for name, k in self._shapes:
            others[name] = known[k].shape
        ctx.tensor_names, ctx.others = list(tensors), others
        ctx.save_for_backward(*tensors.values())
        if len(results) > len(self._gradients):
            constant = [x for k, x in enumerate(results) if k not in self._gradients]
            ctx.mark_non_differentiable(*filter(torch.is_tensor, constant))
            ctx._materialize_non_diff_grads = False  # Torch would fill one with zeros for each.
        return results[0] if is_bare else results

    def _backward(self, ctx: Any, *gradients: Any) -> tuple[torch.Tensor | None, ...]:
        wants = ctx.needs_input_grad[1:]
        given = dict(zip(ctx.tensor_names, ctx.saved_tensors), **ctx.others)
        for k, name in self._gradients.items():
            given[name] = gradients[k]
        if self._takes_needed:
            given["needed"] = set(itertools.compress(self._arguments, wants))
        found = self._rule(**given)
        return None, *[
            found.get(x) if wanted else None for x, wanted in zip(self._arguments, wants)
        ]


def _without_base(result: Any) -> Any:
    """Torch forbids writes to a view that an `autograd.Function` has returned."""
    return result.detach() if getattr(result, "_base", None) is not None else result


def _numbered(word: str, names: Iterable[str]) -> dict[int, str]:
    return {int(match[1]): x for x in names if (match := re.fullmatch(rf"{word}(\d+)", x))}

"""The derivative of an operator."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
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

    `apply(run, *arguments)` calls `run(*arguments)`, and records that.
    """

    def __init__(self, name: str, arguments: Sequence[str], rule: Rule) -> None:
        self._arguments, self._rule = arguments, rule
        self._taken = list(inspect.signature(rule).parameters)
        methods = {"forward": staticmethod(self._forward), "backward": staticmethod(self._backward)}
        self.apply: Function = type(name, (torch.autograd.Function,), methods).apply  # type: ignore[attr-defined]

    def _forward(self, ctx: Any, run: Function, *values: Any) -> Any:
        result = run(*values)
        results = result if isinstance(result, tuple) else (result,)
        known = dict(zip(self._arguments, values))
        known |= {f"result{k}": x for k, x in enumerate(results)}
        tensors: dict[str, torch.Tensor] = {}
        ctx.others = {}
        for name in self._taken:
            if name in known:
                (tensors if torch.is_tensor(known[name]) else ctx.others)[name] = known[name]
            elif name.endswith("_shape"):
                ctx.others[name] = known[name.removesuffix("_shape")].shape
        ctx.tensor_names = list(tensors)
        ctx.save_for_backward(*tensors.values())
        constant = (x for k, x in enumerate(results) if f"grad{k}" not in self._taken)
        ctx.mark_non_differentiable(*filter(torch.is_tensor, constant))
        return result

    def _backward(self, ctx: Any, *gradients: Any) -> tuple[torch.Tensor | None, ...]:
        needed = {name for name, wants in zip(self._arguments, ctx.needs_input_grad[1:]) if wants}
        known = {**ctx.others, **dict(zip(ctx.tensor_names, ctx.saved_tensors)), "needed": needed}
        known |= {f"grad{k}": x for k, x in enumerate(gradients)}
        found = self._rule(**{name: known[name] for name in self._taken})
        return None, *(found.get(name) if name in needed else None for name in self._arguments)

"""The signature of an operator, as a jit kernel's own signature and source give it."""

from __future__ import annotations

import ast
import inspect
import typing
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any

import torch
from torch.types import Number

from pypto.frontend.jit.rewriting import scopes, source
from pypto.frontend.signature import Signature

Function = Callable[..., Any]


def returned(kernel: Function) -> list[str]:
    """For each value of the kernel's last `return`, its variable or else an empty string."""
    *_, last = [], *_returns(kernel)
    return [item.id if isinstance(item, ast.Name) else "" for item in last]


def is_misplaced(kernel: Function, variable: str, position: int) -> bool:
    """Whether some `return` has the variable in other values, but not in the one at `position`."""

    def has(item: ast.expr) -> bool:
        return any(isinstance(x, ast.Name) and x.id == variable for x in ast.walk(item))

    listed = (items for items in _returns(kernel) if position < len(items))
    return any(any(map(has, items)) and not has(items[position]) for items in listed)


def _returns(kernel: Function) -> Iterator[list[ast.expr]]:
    """The values of each `return` that has any, and of both sides of a conditional one."""
    body = inspect.unwrap(kernel)
    if not (found := source.find(body) if isinstance(body, FunctionType) else None):
        return
    statements: list[Any] = scopes.body_of(found.definition)
    values = [x.value for x in scopes.own_nodes(statements) if isinstance(x, ast.Return)]
    for value in statements if isinstance(found.definition, ast.Lambda) else values:
        yield from _alternatives(value)


def _alternatives(value: ast.expr | None) -> Iterator[list[ast.expr]]:
    if isinstance(value, ast.IfExp):
        yield from _alternatives(value.orelse)
        yield from _alternatives(value.body)
    elif value and not isinstance(value, ast.Constant):
        yield value.elts if isinstance(value, ast.Tuple | ast.List) else [value]


def of_kernel(kernel: Function, signature: Signature) -> Function:
    """A function with the kernel's parameters, annotated as `torch.library` needs them."""
    parameters = list(signature.python.parameters.values())
    # Torch has no keyword-only tensors.
    last = max((k for k, x in enumerate(parameters) if x.name in signature.tensors), default=-1)
    for k, x in enumerate(parameters):
        kind = x.POSITIONAL_OR_KEYWORD if k <= last and x.kind is x.KEYWORD_ONLY else x.kind
        parameters[k] = x.replace(kind=kind, annotation=_annotation(signature, x))
    declared = signature.returns
    items = declared if isinstance(declared, tuple) else typing.get_args(declared)
    count = len(items or returned(kernel))
    result = [None, torch.Tensor][count] if count < 2 else tuple[(torch.Tensor,) * count]  # type: ignore[misc]

    def prototype() -> None: ...

    vars(prototype)["__signature__"] = inspect.Signature(parameters, return_annotation=result)
    return prototype


def _annotation(signature: Signature, parameter: inspect.Parameter) -> Any:
    """A constant without an annotation is like its default, or else any number."""
    name, default = parameter.name, parameter.default
    if name in signature.tensors:
        return torch.Tensor | None if name in signature.optional else torch.Tensor
    if (own := signature.annotations.get(name, parameter.empty)) is not parameter.empty:
        return own | None if default is None and hasattr(own, "__or__") else own
    if default is None:
        return Number | None
    return Number if default is parameter.empty or type(default) is int else type(default)

"""A `torch.library` operator that is called through a shortcut, and answers for its derivative."""

from __future__ import annotations

import importlib
import inspect
import re
from collections.abc import Callable
from typing import Any

import torch
from torch._library.autograd import make_autograd_impl
from torch._library.custom_ops import OPDEFS, CustomOpDef
from torch.autograd import forward_ad
from torch.utils._pytree import tree_leaves

from openpto._dynamo import replace_for_dynamo
from pypto.runtime import graphs, shortcuts

Function = Callable[..., Any]

_C: Any = torch._C


class Operator(CustomOpDef):
    """`run` takes every argument by position, and must return new tensors."""

    def __init__(
        self, name: str, schema: str, signature: inspect.Signature, run: Function, fake: Function
    ) -> None:
        self.__signature__, self._run, self._values = signature, run, shortcuts.binder(signature)
        self._rule: Function | None = None
        self._apply: Function | None = None
        namespace, own_name = name.split("::")
        super().__init__(namespace, own_name, schema, self._dispatched, ())
        super().register_kernel(None)(self._dispatched)
        self.register_fake(lambda *args, **kwargs: fake(*self._values(*args, **kwargs)))
        described = self._opoverload._schema.arguments
        self.mutated = [x.name for x in described if x.alias_info and x.alias_info.is_write]
        self.types = {x: _type_in(schema, x) for x in signature.parameters}
        self._record = make_autograd_impl(self._opoverload, self)
        for backend in shortcuts.BACKENDS:
            self._lib.impl(own_name, self._with_autograd, f"Autograd{backend}", with_keyset=True)  # type: ignore[no-untyped-call]
        self._call = shortcuts.shortcut(
            signature, self.types.values(), run, self._opoverload, self._recorder
        )
        self._call.__qualname__ = self._qualname

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)

    def __reduce__(self) -> tuple[Function, tuple[str, str]]:
        """By name, as a function is, so that a module which holds it can be copied and saved."""
        return _defined, (self.__module__, self._qualname)

    def register_kernel(self, device_types: Any, fn: Function | None = None, /) -> Function:
        self._call = self._opoverload  # Only the dispatcher knows which kernel is meant.
        return super().register_kernel(device_types, fn)

    def differentiate(self, save: Function, rule: Function) -> None:
        """`save(ctx, arguments, result)` prepares for `rule(ctx, *gradients)`.

        That gives a gradient for each item of `ctx.needs_input_grad`.
        """

        def setup(ctx: Any, inputs: Any, output: Any, keyword_only_inputs: Any = None) -> None:
            save(ctx, self._values(*inputs, **keyword_only_inputs or {}), output)

        def forward(ctx: Any, *values: Any) -> Any:
            save(ctx, values, result := self._run(*values))
            return result

        def backward(ctx: Any, *gradients: Any) -> Any:
            return rule(ctx, *gradients)  # Compiled autograd takes only a plain function.

        self.register_autograd(rule, setup_context=setup)
        if not self._schema.endswith("[]"):  # Torch's own rule takes a list apart.
            methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
            function = type(self._name, (torch.autograd.Function,), methods)
            # The `apply` in between only serves `torch.func`.
            self._apply = super(torch.autograd.Function, function).apply  # type: ignore[misc]
            self._rule = rule

    def _dispatched(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._run(*self._values(*args, **kwargs))

    def _with_autograd(self, keys: object, /, *args: Any, **kwargs: Any) -> Any:
        """Torch's own rule drops tangents, and leaves mutated tensors with their old history."""
        name = self._qualname
        if forward_ad._current_level >= 0:
            graphs.refuse_tangents(name, filter(torch.is_tensor, tree_leaves(args)))
        result = self._record(keys, *args, **kwargs)
        if self.mutated and torch.is_grad_enabled() and _C._any_requires_grad(*args):
            given = dict(zip(self.types, self._values(*args, **kwargs)))
            written = [x for name in self.mutated for x in graphs.listed(given[name])]
            text = f"a gradient has reached what {name} mutated, but that has no derivative"
            advice = "make the result an output of the pypto.custom_op, with a backward kernel"
            tensors = list(filter(torch.is_tensor, tree_leaves(args)))
            graphs.block_gradients(written, tensors, f"{text}\nhelp: {advice}")
        return result

    def _recorder(self) -> Function | None:
        """The `autograd.Function` that does what the rule does, unless the user has set another."""
        return self._apply if self._backward_fn is self._rule else None


def _defined(module: str, name: str) -> CustomOpDef:
    if name not in OPDEFS:
        importlib.import_module(module)
    if (found := OPDEFS.get(name)) is None:
        raise LookupError(f"the operator {name} is not defined, even by importing {module}")
    operator: CustomOpDef = found
    return operator


def _call_in_dynamo(self: Operator, /, *args: Any, **kwargs: Any) -> Any:
    return self._opoverload(*args, **kwargs)


replace_for_dynamo(Operator.__call__, _call_in_dynamo)


def _type_in(schema: str, name: str) -> str:
    """The type of an argument as the schema spells it, without the mark of a mutated one."""
    found = re.search(rf"(\S+) {name}[=,)]", re.sub(r"\(\w+!\)", "", schema[1:]))
    assert found
    return found[1]

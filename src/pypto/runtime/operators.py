"""A `torch.library` operator whose calls go round the dispatcher where that would add nothing.

The dispatcher, with the layers of Python that torch puts in it, takes many times as long as a small
kernel. So a generated function of the operator's signature finds out whether anything could tell:

    def call(x, eps=defaults[1]):
        if type(x) in tensors and is_plain[keys(x).raw_repr()] and ... and is_unwatched():
            if not (is_grad_enabled() and any_requires_grad(x)):
                return run(x, float(eps))
            ...
        return dispatch(x, eps)
"""

from __future__ import annotations

import builtins
import functools
import importlib
import inspect
import re
from collections.abc import Callable
from typing import Any

import torch
from torch._library.autograd import make_autograd_impl
from torch._library.custom_ops import OPDEFS, CustomOpDef
from torch.autograd import forward_ad, profiler
from torch.utils._pytree import tree_leaves

from openpto._dynamo import replace_for_dynamo
from pypto.frontend.jit.guards.builder import generate
from pypto.runtime import graphs

Function = Callable[..., Any]

_C: Any = torch._C
_BACKENDS = "CPU", "CUDA", "PrivateUse1"
_BASIC_KEYS = "BackendSelect", "ADInplaceOrView"
_NUMBERS = "type({0}) is float or type({0}) is int"
# For each type of a schema, the values that need no dispatcher, and what that would make of them.
_TYPES = {
    "Tensor": ("type({0}) in tensors and is_plain[keys({0}).raw_repr()]", "{0}"),
    "float": (_NUMBERS, "float({0})"),
    "Scalar": (f"{_NUMBERS} or type({{0}}) is bool", "{0}"),
    "SymInt": ("type({0}) is int", "{0}"),
    "int": ("type({0}) is int", "{0}"),
    "bool": ("type({0}) is bool", "{0}"),
    "str": ("type({0}) is str", "{0}"),
    "ScalarType": ("type({0}) is dtype", "{0}"),
    "SymInt[]": ("type({0}) in sequences and all(type(n) is int for n in {0})", "[*{0}]"),
}
_CALL = """
def call({parameters}):
    if {checks} and is_unwatched():
        if not (is_grad_enabled() and any_requires_grad({variables})):
            return run({values})
        if operator._backward_fn is derivative.rule and derivative.apply:
            return derivative.apply({values})
    return dispatch({arguments})
"""


class _PlainKeys(dict[int, bool]):
    """Whether a set of dispatch keys, given by its bits, is that of an ordinary dense tensor."""

    def __missing__(self, bits: int) -> bool:
        layers = "", "Autograd", "Autocast"
        plain = _bits(*_BASIC_KEYS, *(layer + name for layer in layers for name in _BACKENDS))
        return self.setdefault(bits, not bits & ~plain)


def _bits(*names: str) -> int:
    sets = (_C.DispatchKeySet(_C._parse_dispatch_key(name)) for name in names)
    return int(functools.reduce(lambda a, b: a | b, sets).raw_repr())


is_plain_keys = _PlainKeys()
_OTHER_KEYS = ~_bits(*_BASIC_KEYS)
_included_keys = _C._dispatch_tls_local_include_set
_has_function_mode = _C._is_torch_function_mode_enabled
_is_autocasting = _C._is_any_autocast_enabled


def _is_unwatched() -> bool:
    """Tracers, dispatch modes and the transforms of `torch.func` each add a key to the thread."""
    return not (
        _included_keys().raw_repr() & _OTHER_KEYS
        or _has_function_mode()
        or _is_autocasting()
        or profiler._is_profiler_enabled
        or forward_ad._current_level >= 0
    )


class _Derivative:
    """The rule that is registered with torch, and the `autograd.Function` that does the same."""

    rule: Function | None = None
    apply: Function | None = None


class Operator(CustomOpDef):
    """`run` takes every argument by position, and must return new tensors."""

    def __init__(
        self, name: str, schema: str, signature: inspect.Signature, run: Function, fake: Function
    ) -> None:
        self.__signature__, self._run, self._derivative = signature, run, _Derivative()
        self._values = self._generate("def values({parameters}): return ({variables})", {})
        namespace, own_name = name.split("::")
        super().__init__(namespace, own_name, schema, self._dispatched, ())
        super().register_kernel(None)(self._dispatched)
        self.register_fake(lambda *args, **kwargs: fake(*self._values(*args, **kwargs)))
        described = self._opoverload._schema.arguments
        self.mutated = [x.name for x in described if x.alias_info and x.alias_info.is_write]
        self.types = {x: _type_in(schema, x) for x in signature.parameters}
        self._record = make_autograd_impl(self._opoverload, self)
        for backend in _BACKENDS:
            self._lib.impl(own_name, self._with_autograd, f"Autograd{backend}", with_keyset=True)  # type: ignore[no-untyped-call]
        self._call = self._shortcut()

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
            self._derivative.apply = super(torch.autograd.Function, function).apply  # type: ignore[misc]
            self._derivative.rule = rule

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

    def _shortcut(self) -> Function:
        checks, values = [], []
        for k, kind in enumerate(self.types.values()):
            check, value = (
                x.format(f"a{k}") for x in _TYPES.get(kind.rstrip("?"), ("False", "{}"))
            )
            is_optional = kind.endswith("?")
            checks.append(f"(a{k} is None or {check})" if is_optional else f"({check})")
            values.append(f"None if a{k} is None else {value}" if is_optional else value)
        names = {
            "any_requires_grad": _C._any_requires_grad,
            "derivative": self._derivative,
            "dispatch": self._opoverload,
            "dtype": torch.dtype,
            "is_grad_enabled": torch.is_grad_enabled,
            "is_plain": is_plain_keys,
            "is_unwatched": _is_unwatched,
            "keys": _C._dispatch_keys,
            "operator": self,
            "run": self._run,
            "sequences": (list, tuple, torch.Size),
            "tensors": (torch.Tensor, torch.nn.Parameter),
        }
        fields = {"checks": " and ".join(checks) or "True", "values": ", ".join(values)}
        call = self._generate(_CALL, names, **fields)
        call.__qualname__ = self._qualname
        return call

    def _generate(self, template: str, names: dict[str, Any], **fields: str) -> Function:
        """A function of the operator's signature, whose text calls the arguments `a0`, `a1`..."""
        parameters = list(self.__signature__.parameters.values())
        variables = [f"a{k}" for k in range(len(parameters))]
        keywords = {a: x for a, x in zip(variables, parameters) if x.kind is x.KEYWORD_ONLY}
        bare = [inspect.Parameter(a, x.kind) for a, x in zip(variables, parameters)]
        text = template.format(
            parameters=str(inspect.Signature(bare))[1:-1],
            variables="".join(f"{a}, " for a in variables),
            arguments=", ".join(
                f"{keywords[a].name}={a}" if a in keywords else a for a in variables
            ),
            **fields,
        )
        function = generate(text, {"__builtins__": builtins, **names})
        # The parameters get their names only now, so that those can hide no name in the text.
        own = dict(zip(variables, self.__signature__.parameters))
        code = function.__code__
        function.__code__ = code.replace(co_varnames=tuple(own.get(x, x) for x in code.co_varnames))
        optional = [x for x in parameters if x.default is not x.empty]
        function.__defaults__ = tuple(x.default for x in optional if x.kind is not x.KEYWORD_ONLY)
        function.__kwdefaults__ = {x.name: x.default for x in optional if x.kind is x.KEYWORD_ONLY}
        return function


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

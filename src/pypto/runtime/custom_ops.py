"""Kernels as `torch.library` operators, which autograd and `torch.compile` understand."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch._library.autograd import make_autograd_impl
from torch.utils._pytree import tree_leaves

from pypto.error import FeError
from pypto.runtime import graphs

Function = Callable[..., Any]
_GRAD = "grad_"


def custom_op(
    name: str,
    kernel: Function,
    *,
    backward: Function | None = None,
    mutates_args: Iterable[str] | str = (),
) -> Callable[[Function], Any]:
    """Makes `kernel` the operator `name`, such as "mylib::rms_norm".

    The decorated function gives the operator's signature, and returns newly allocated outputs.
    The kernel gets the operator's arguments by name, and the outputs in its other parameters.

    `backward` is a kernel that names any of those parameters, `grad_<output>` for each gradient
    that it reads, and `grad_<argument>` for each that it writes; these start as zeros. A
    derivative that it does not give is an error when it is needed.
    """

    def decorate(allocate: Function) -> Any:
        mutated = mutates_args if isinstance(mutates_args, str) else tuple(mutates_args)
        forward = _Forward(name, kernel, allocate, mutated)
        if backward is not None:
            _Backward(name, backward, forward).attach()
        return forward.op

    return decorate


class _Forward:
    def __init__(
        self, name: str, kernel: Function, allocate: Function, mutated: Sequence[str] | str
    ) -> None:
        self._name, self._kernel, self._allocate = name, kernel, allocate
        self.signature = inspect.signature(allocate)
        self.outputs = [n for n in _required(kernel) if n not in self.signature.parameters]
        schema = torch.library.infer_schema(allocate, mutates_args=mutated)
        self.arguments = torch._C.parse_schema(name + schema).arguments
        self._mutated = [x.name for x in self.arguments if x.alias_info and x.alias_info.is_write]
        self.op = torch.library.custom_op(
            name, self._run, mutates_args=self._mutated, schema=schema
        )
        self.op.register_fake(lambda *args, **kwargs: self._prepare(self._bind(args, kwargs))[1])
        self._passed = set(inspect.signature(kernel).parameters)
        self._record = make_autograd_impl(self.op._opoverload, self.op)
        for key in "AutogradCPU", "AutogradCUDA", "AutogradPrivateUse1":
            self.op._lib.impl(name, self._with_autograd, key, with_keyset=True)  # type: ignore[no-untyped-call]

    def _with_autograd(self, keys: object, /, *args: Any, **kwargs: Any) -> Any:
        """Torch's own rule drops tangents, and leaves mutated tensors with their old history."""
        tensors = [x for x in tree_leaves(args) if torch.is_tensor(x)]
        graphs.refuse_tangents(self._name, tensors)
        result = self._record(keys, *args, **kwargs)
        if self._mutated and torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
            given = self._bind(args, kwargs)
            written = [x for name in self._mutated for x in _listed(given[name])]
            text = f"a gradient has reached what {self._name} mutated, but that has no derivative"
            advice = "make the result an output of the pypto.custom_op, with a backward kernel"
            graphs.block_gradients(written, tensors, f"{text}\nhelp: {advice}")
        return result

    def _bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        bound = self.signature.bind(*args, **kwargs)
        bound.apply_defaults()
        return bound.arguments

    def _prepare(self, given: Mapping[str, Any]) -> tuple[dict[str, Any], Any]:
        """The arguments as a kernel takes them, and the operator's result."""
        arguments = {name: _contiguous(value) for name, value in given.items()}
        result = self._allocate(**arguments)
        if (count := len(_listed(result))) != len(self.outputs):
            text = f"{self._name} allocates {count} outputs, but its kernel has the parameters"
            raise FeError(TypeError(f"{text} {self.outputs} besides the operator's arguments"))
        return arguments, result

    def _run(self, *args: Any, **kwargs: Any) -> Any:
        arguments, result = self._prepare(given := self._bind(args, kwargs))
        inputs = {name: value for name, value in arguments.items() if name in self._passed}
        mutated = {name: inputs.pop(name) for name in self._mutated if name in inputs}
        copies = {name: _version(x) for name, x in mutated.items() if x is not given[name]}
        _launch(self._name, self._kernel, inputs, mutated | self.named(result))
        for name, version in copies.items():
            if version is None or version != _version(mutated[name]):
                given[name].copy_(mutated[name])
        return result

    def named(self, outputs: Any) -> dict[str, Any]:
        return dict(zip(self.outputs, _listed(outputs)))


class _Backward:
    """An operator too, so that compiled graphs can hold it."""

    def __init__(self, name: str, kernel: Function, forward: _Forward) -> None:
        self._name, self._kernel, self._forward = f"{name}_backward", kernel, forward
        tensors = [a.name for a in forward.arguments if "Tensor" in str(a.type)]
        types = {a.name: str(a.type) for a in forward.arguments}
        types |= {prefix + n: "Tensor" for n in forward.outputs for prefix in ("", _GRAD)}
        wanted = list(inspect.signature(kernel).parameters)
        self._targets = [n for n in tensors if _GRAD + n in wanted and _GRAD + n not in types]
        known = [*types, *(_GRAD + n for n in tensors)]
        if not self._targets or not set(_required(kernel)) <= set(known):
            text = f"the backward kernel of {name} must write a gradient, and can take only {known}"
            raise FeError(TypeError(f"{text}, but it takes {wanted}"))
        # A gradient has the shape of its argument, so that is passed even if it is not read.
        self._inputs = [n for n in types if n in wanted or n in self._targets]
        self._passed = set(wanted)
        self._schema = "({}) -> Tensor[]".format(", ".join(f"{types[n]} {n}" for n in self._inputs))

    def attach(self) -> None:
        self._op = torch.library.custom_op(
            self._name, self._run, mutates_args=(), schema=self._schema
        )
        self._op.register_fake(self._allocate)
        self._forward.op.register_autograd(self._differentiate, setup_context=self._save)

    def _allocate(self, *args: Any) -> list[torch.Tensor]:
        given = dict(zip(self._inputs, args))
        return [given[name].new_zeros(given[name].shape) for name in self._targets]

    def _run(self, *args: Any) -> list[torch.Tensor]:
        inputs = {n: _contiguous(x) for n, x in zip(self._inputs, args) if n in self._passed}
        gradients = self._allocate(*args)
        written = {_GRAD + name: tensor for name, tensor in zip(self._targets, gradients)}
        _launch(self._name, self._kernel, inputs, written)
        return gradients

    def _save(
        self, ctx: Any, inputs: Sequence[Any], output: Any, keyword_only_inputs: Any = None
    ) -> None:
        ctx.positional = list(self._forward.signature.parameters)[: len(inputs)]
        values = dict(zip(ctx.positional, inputs)) | (keyword_only_inputs or {})
        values |= (outputs := self._forward.named(output))
        ctx.set_materialize_grads(False)  # an output that nobody used then needs no test
        ctx.outputs = {
            n: (x.shape, {"dtype": x.dtype, "device": x.device}) for n, x in outputs.items()
        }
        kept = {name: values[name] for name in self._inputs if name in values}
        ctx.saved_names = [name for name, value in kept.items() if torch.is_tensor(value)]
        ctx.save_for_backward(*(kept.pop(name) for name in ctx.saved_names))
        ctx.constants = kept

    def _differentiate(self, ctx: Any, *incoming: Any) -> tuple[torch.Tensor | None, ...]:
        for name, is_needed in zip(ctx.positional, ctx.needs_input_grad):
            if is_needed and name not in self._targets:
                text = f"'{name}' requires a gradient, but the kernel of {self._name} has no"
                raise FeError(RuntimeError(f"{text} parameter '{_GRAD}{name}'"))
        values = ctx.constants | dict(zip(ctx.saved_names, ctx.saved_tensors))
        zeros = []
        for name, gradient in zip(self._forward.outputs, tree_leaves(incoming), strict=True):
            if _GRAD + name in self._passed:
                shape, options = ctx.outputs[name]
                is_unused = gradient is None
                values[_GRAD + name] = torch.zeros(shape, **options) if is_unused else gradient
            elif gradient is not None:
                text = f"a gradient has reached the output '{name}' of a pypto.custom_op, but"
                text += f" the kernel of {self._name} has no parameter '{_GRAD}{name}'"
                advice = "add that parameter, or detach() the output"
                zeros.append(graphs.require_zero(gradient, f"{text}\nhelp: {advice}"))
        results = self._op(*(values[name] for name in self._inputs))
        # The results depend on the tests, or else a compiler would drop those as unused.
        gradients = {name: sum(zeros, start=x) for name, x in zip(self._targets, results)}
        return tuple(gradients.get(name) for name in ctx.positional)


def _launch(
    operator: str, kernel: Function, inputs: Mapping[str, Any], written: Mapping[str, Any]
) -> None:
    """Compiled graphs would silently go wrong after a write that the operator does not declare."""
    watched = {
        name: _version(tensor)
        for name, tensor in inputs.items()
        if torch.is_tensor(tensor)
        and not any(tensor.untyped_storage() is x.untyped_storage() for x in written.values())
    }
    kernel(**inputs, **written)
    for name, version in watched.items():
        if _version(inputs[name]) != version:
            text = f"the kernel of {operator} writes to '{name}', which is not in mutates_args"
            raise FeError(RuntimeError(text))


def _version(tensor: torch.Tensor) -> int | None:
    return None if tensor.is_inference() else tensor._version


def _required(kernel: Function) -> list[str]:
    return [p.name for p in inspect.signature(kernel).parameters.values() if p.default is p.empty]


def _contiguous(value: Any) -> Any:
    return value.contiguous() if torch.is_tensor(value) else value


def _listed(outputs: Any) -> list[torch.Tensor]:
    return [] if outputs is None else [outputs] if torch.is_tensor(outputs) else list(outputs)

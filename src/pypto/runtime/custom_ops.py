"""Kernels as `torch.library` operators, which autograd and `torch.compile` understand."""

from __future__ import annotations

import builtins
import inspect
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NoReturn

import torch

from pypto.error import FeError
from pypto.frontend.jit.guards.builder import generate
from pypto.runtime import captured, graphs, prototypes
from pypto.runtime.graphs import listed
from pypto.runtime.jit import JitCallableWrapper
from pypto.runtime.operators import Operator

Function = Callable[..., Any]

_C: Any = torch._C
_GRAD = "grad_"
_TENSORS = "Tensor", "Tensor?"
_has_alias = _C._any_output_is_alias_to_input_or_output
_LAUNCH = """
def launch({values}):{before}
    result = kernel({arguments}){after}
    return result
"""
_BEFORE = "\n    {0}_version = None if {0} is None or {0}.is_inference() else {0}._version"
_AFTER = "\n    if {0}_version is not None and {0}_version != {0}._version: refuse({1!r}, {2})"


def custom_op(
    name: str,
    kernel: Function | None = None,
    *,
    backward: Function | None = None,
    mutates_args: Iterable[str] | str = (),
) -> Callable[[Function], Any]:
    """Makes a kernel the operator `name`, such as "mylib::rms_norm".

    Without `kernel` it decorates the kernel itself, which returns its results. Otherwise the
    decorated function gives the operator's signature, and returns newly allocated outputs. The
    kernel then gets the operator's arguments by name, and the outputs in its other parameters.

    `backward` is a kernel that names any arguments and outputs, and `grad_<output>` for each
    gradient that it reads. It returns a gradient or None for each tensor argument, or else has a
    `grad_<argument>` for each that it writes; these start as zeros. A derivative that it does not
    give is an error when it is needed.
    """

    def decorate(function: Function, /, *others: object, **named: object) -> Any:
        if others or named or not callable(function):
            text = f"custom_op gives a decorator, and {name} is not an operator yet"
            advice = f"for a kernel that returns its results, use custom_op({name!r})(kernel)"
            raise FeError(TypeError(f"{text}\nhelp: {advice}"))
        mutated = mutates_args if isinstance(mutates_args, str) else tuple(mutates_args)
        forward = _Forward(name, kernel or function, function if kernel else None, mutated)
        if backward is not None:
            _Backward(name, backward, forward)
        for attribute in "__module__", "__name__", "__doc__":
            setattr(forward.op, attribute, getattr(function, attribute, name))
        return forward.op

    return decorate


class _Kernel:
    """A jit kernel, or a function that calls some."""

    def __init__(self, operator: str, function: Function) -> None:
        self._operator, self.function = operator, function
        self.parameters = inspect.signature(function).parameters
        self.required = [x.name for x in self.parameters.values() if x.default is x.empty]
        self.jit = function if isinstance(function, JitCallableWrapper) else None
        if self.jit:
            self.optional = self.jit._definition.signature.optional
        else:
            self.optional = [x.name for x in self.parameters.values() if x.default is None]

    def launcher(self, names: Sequence[str], inputs: Sequence[str]) -> Function:
        """A function of the values of `names`, which passes on those that the kernel takes.

        That may not write the `inputs`: compiled graphs would silently go wrong.
        """

        def refuse(name: str, *values: Any) -> None:
            tensor = values[names.index(name)]
            written = (x for k, x in zip(names, values) if k not in inputs and k in self.parameters)
            if not any(torch.is_tensor(x) and _C._is_alias_of(tensor, x) for x in written):
                self.refuse_write(name)

        variables = {name: f"a{k}" for k, name in enumerate(names)}
        values, watched = ", ".join(variables.values()), [(variables[x], x) for x in inputs]
        text = _LAUNCH.format(
            values=values,
            before="".join(_BEFORE.format(a) for a, _ in watched),
            arguments=_spelt(self.parameters, variables),
            after="".join(_AFTER.format(a, name, values) for a, name in watched),
        )
        kernel = self.jit or self._below_autograd
        return generate(text, {"__builtins__": builtins, "kernel": kernel, "refuse": refuse})

    def refuse_write(self, name: str) -> NoReturn:
        text = f"the kernel of {self._operator} writes to '{name}', which is not in mutates_args"
        raise FeError(RuntimeError(text))

    def _below_autograd(self, /, *args: Any, **kwargs: Any) -> Any:
        with _C._AutoDispatchBelowAutograd():
            return self.function(*args, **kwargs)


class _Forward:
    def __init__(
        self, name: str, kernel: Function, declared: Function | None, mutated: Sequence[str] | str
    ) -> None:
        self._name, self.kernel = name, _Kernel(name, kernel)
        self._declared = declared and _by_position(declared)
        jit = self.kernel.jit
        try:
            prototype = declared or kernel
            if jit and not declared:
                prototype = prototypes.of_kernel(jit, jit._definition.signature)
            schema = torch.library.infer_schema(prototype, mutates_args=mutated)
        except ValueError as error:
            if declared:
                raise
            reason = str(error).partition(" The valid types")[0]  # The list fills a screen.
            text = f"torch cannot make {name} an operator of its kernel's signature: {reason}"
            advice = "an operator takes tensors, numbers, strings, torch's dtypes and lists"
            raise FeError(TypeError(f"{text}\nhelp: {advice}")) from None
        self.op = Operator(name, schema, inspect.signature(prototype), self._run, self._fake)
        self.names = list(self.op.types)
        self.tensors = [name for name, kind in self.op.types.items() if kind in _TENSORS]
        self.count = len(self.op._opoverload._schema.returns)
        self._is_list = schema.endswith("[]")
        self.outputs = [name for name in self.kernel.required if name not in self.names]
        if jit and len(self.outputs) < self.count and not prototypes.returned(jit):
            self.outputs += [name for name in self.kernel.optional if name not in self.names]
        self.returns = bool(self.count) and not self.outputs
        self._returns_one = self.returns and self.count == 1 and not self._is_list
        read_only = (x for x in self.tensors if x not in self.op.mutated)
        inputs = [name for name in read_only if name in self.kernel.parameters]
        self._launch = self.kernel.launcher([*self.names, *self.outputs], inputs)

    def _run(self, *values: Any) -> Any:
        if self.returns:
            result = self._checked(self._launch(*values))
            if self.kernel.jit:
                return result  # Its tensors are new.
        else:
            result, made = self._allocate(values)
            if (returned := self._launch(*values, *made)) is not None and self.kernel.jit:
                self._checked(returned)
        if _has_alias(values, {}, made if self.outputs else tuple(listed(result))):
            text = f"an output of {self._name} shares memory with an argument or another output"
            raise FeError(RuntimeError(f"{text}\nhelp: return new tensors, or clone() them"))
        return result

    def _allocate(self, values: Sequence[Any]) -> tuple[Any, tuple[torch.Tensor, ...]]:
        """The operator's result, and the tensors in it.

        `empty_like` keeps the order of a transposed argument, which would cost each reader a copy.
        """
        result = self._declared(*values) if self._declared else None
        if isinstance(result, torch.Tensor):
            made: tuple[torch.Tensor, ...] = (result := result.contiguous(),)
        else:
            made = tuple([x.contiguous() for x in result or ()])
            result = list(made) if self._is_list else made or None
        if len(made) != len(self.outputs):
            text = f"{self._name} allocates {len(made)} outputs, but its kernel has the parameters"
            raise FeError(TypeError(f"{text} {self.outputs} besides the operator's arguments"))
        return result, made

    def _checked(self, returned: Any) -> Any:
        """What the kernel has returned, as the schema has it."""
        if self._returns_one and isinstance(returned, torch.Tensor):
            return returned
        results, count = listed(returned), self.count * self.returns
        if self._is_list and self.returns:
            return results
        if len(results) != count or not all(map(torch.is_tensor, results)):
            given = sum(map(torch.is_tensor, results))
            text = f"the kernel of {self._name} must return {count} tensors, but returns {given}"
            advice = "annotate the result, as in `-> tuple[pypto.Tensor, pypto.Tensor]`"
            raise FeError(TypeError(text if self._declared else f"{text}\nhelp: {advice}"))
        return tuple(results) if count > 1 else results[0]

    def _fake(self, *values: Any) -> Any:
        if not self.returns:
            return self._allocate(values)[0]
        passed = {name: x for name, x in zip(self.names, values) if name in self.kernel.parameters}
        if self.kernel.jit:
            returned, written = captured.imitated(self.kernel.jit, (), passed)
            # A launch could not tell in inference mode, whose tensors have no versions.
            for name in (x for x in written if x not in self.op.mutated):
                self.kernel.refuse_write(name)
            return self._checked(returned)
        result = self._declared(*values) if self._declared else None
        return self._checked(self.kernel.function(**passed) if result is None else result)


class _Backward:
    """An operator too, so that compiled graphs can hold it.

    Its last argument has a bit for each tensor argument of the forward one that needs a gradient.
    """

    def __init__(self, name: str, kernel: Function, forward: _Forward) -> None:
        self._name, self._forward = f"{name}_backward", forward
        self._kernel = _Kernel(self._name, kernel)
        wanted = self._kernel.parameters
        self._outputs = self._result_names() if forward.returns else forward.outputs
        types = {
            x: "Tensor?" if x in forward.tensors else kind for x, kind in forward.op.types.items()
        }
        types |= {prefix + n: "Tensor" for n in self._outputs for prefix in ("", _GRAD)}
        self._written = [
            n for n in forward.tensors if _GRAD + n in wanted and _GRAD + n not in types
        ]
        known = [*types, *(_GRAD + n for n in forward.tensors)]
        is_giving = self._written or prototypes.returned(kernel)
        if not is_giving or not set(self._kernel.required) <= set(known):
            text = f"the backward kernel of {name} must write or return a gradient, and can take"
            raise FeError(TypeError(f"{text} only {known}, but it takes {[*wanted]}"))
        self._targets = self._written or forward.tensors
        self._always = {n for n in self._written if _GRAD + n not in self._kernel.optional}
        # A gradient has the shape of its argument, so that is passed even if it is not read.
        self._names = [n for n in types if n in wanted or n in self._targets]
        self._tensors = [n for n in self._names if n in wanted and types[n] in _TENSORS]
        gradients = [_GRAD + name for name in self._written]
        self._launch = self._kernel.launcher([*self._names, *gradients], self._tensors)
        spelt = [f"{types[n]} {n}" for n in self._names]
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        signature = inspect.Signature(
            [inspect.Parameter(n, kind) for n in (*self._names, "_needed")]
        )
        schema = f"({', '.join(spelt)}, int _needed) -> Tensor[]"
        self._op = Operator(self._name, schema, signature, self._run, self._fake)
        forward.op.differentiate(self._save, self._differentiate)

    def _result_names(self) -> list[str]:
        """The variables that the forward kernel returns, unless this one names all results."""
        forward = self._forward
        variables = prototypes.returned(forward.kernel.function)
        variables = variables if len(variables) == forward.count else [""] * forward.count
        names = [
            name
            if name and name not in forward.names
            else f"result{k if forward.count > 1 else ''}"
            for k, name in enumerate(variables)
        ]
        gradients = (x.removeprefix(_GRAD) for x in self._kernel.parameters if x.startswith(_GRAD))
        own = [x for x in gradients if x not in forward.names and _GRAD + x not in forward.names]
        names = own if len(own) == len(names) and not {*own} & {*names} else names
        taken = {x.removeprefix(_GRAD) for x in self._kernel.parameters}
        for k, name in enumerate(names):
            if name in taken and prototypes.is_misplaced(forward.kernel.function, name, k):
                text = f"the kernel of {self._name} would take result {k} for '{name}', but the"
                text += f" forward kernel returns '{name}' in another place"
                advice = "return the same variables in the same order from every `return`"
                raise FeError(TypeError(f"{text}\nhelp: {advice}"))
        return names

    def _needed(self, bits: int) -> list[str]:
        return [name for k, name in enumerate(self._targets) if bits >> k & 1]

    def _fake(self, *values: Any) -> list[torch.Tensor]:
        given = dict(zip(self._names, values))
        return [given[name].new_empty(given[name].shape) for name in self._needed(values[-1])]

    def _run(self, *values: Any) -> list[torch.Tensor]:
        given, needed = dict(zip(self._names, values)), self._needed(values[-1])
        written = {
            name: like.new_zeros(like.shape)
            for name in self._written
            if (like := given[name]) is not None and (name in needed or name in self._always)
        }
        returned = self._launch(*values[:-1], *map(written.get, self._written))
        if self._written:
            return [written[name] for name in needed]
        if len(results := listed(returned)) > len(self._targets):
            text = f"the kernel of {self._name} returns {len(results)} gradients, but the tensor"
            raise FeError(TypeError(f"{text} arguments are {self._targets}"))
        named = dict(zip(self._targets, results))
        gradients = [self._fitted(name, named.get(name), given[name]) for name in needed]
        is_shared = not self._kernel.jit and _has_alias(values, {}, tuple(gradients))
        return [x.clone() for x in gradients] if is_shared else gradients

    def _fitted(self, name: str, gradient: Any, argument: torch.Tensor) -> torch.Tensor:
        """As in autograd, a gradient is summed along the axes that broadcast its argument."""
        if not isinstance(gradient, torch.Tensor):
            text = (
                f"'{name}' requires a gradient, but the kernel of {self._name} returns none for it"
            )
            advice = f"return a gradient or None for each of {self._targets}, in that order"
            raise FeError(RuntimeError(f"{text}\nhelp: {advice}"))
        if gradient.shape != argument.shape:
            sizes = zip(reversed(argument.shape), reversed(gradient.shape))
            if gradient.dim() < argument.dim() or any(a not in (1, b) for a, b in sizes):
                text = f"the kernel of {self._name} returns a gradient of shape {[*gradient.shape]}"
                raise FeError(ValueError(f"{text} for '{name}', of shape {[*argument.shape]}"))
            gradient = gradient.sum_to_size(argument.shape)
        fitted: torch.Tensor = gradient.to(argument.dtype)
        return fitted.contiguous()

    def _save(self, ctx: Any, inputs: Sequence[Any], result: Any) -> None:
        values, outputs = dict(zip(self._forward.names, inputs)), listed(result)
        values.update(zip(self._outputs, outputs))
        ctx.set_materialize_grads(False)  # an output that nobody used then needs no test
        ctx.outputs = [(x.shape, x.dtype, x.device) for x in outputs]
        saved, ctx.values = {}, {}
        for name in self._names:
            if not isinstance(value := values.get(name), torch.Tensor):
                ctx.values[name] = value
            elif name in self._tensors or name in self._always or value.requires_grad:
                saved[name] = value
            else:
                ctx.values[name] = None
        ctx.saved_names = [*saved]
        ctx.save_for_backward(*saved.values())

    def _differentiate(self, ctx: Any, *incoming: Any) -> tuple[torch.Tensor | None, ...]:
        names, bits = self._forward.names[: len(needs := ctx.needs_input_grad)], 0
        for name, is_needed in zip(names, needs):
            if not (any(is_needed) if isinstance(is_needed, list) else is_needed):
                continue
            if name not in self._targets:
                text = f"'{name}' requires a gradient, but the kernel of {self._name} has no"
                raise FeError(RuntimeError(f"{text} parameter '{_GRAD}{name}'"))
            bits |= 1 << self._targets.index(name)
        values, zeros = ctx.values | dict(zip(ctx.saved_names, ctx.saved_tensors)), []
        incoming = tuple(incoming[0]) if isinstance(incoming[0], list) else incoming
        for name, gradient, like in zip(self._outputs, incoming, ctx.outputs, strict=True):
            if _GRAD + name in self._tensors:
                if gradient is None:
                    gradient = torch.zeros(like[0], dtype=like[1], device=like[2])
                values[_GRAD + name] = gradient
            elif gradient is not None:
                text = f"a gradient has reached the output '{name}' of a pypto.custom_op, but"
                text += f" the kernel of {self._name} has no parameter '{_GRAD}{name}'"
                advice = "add that parameter, or detach() the output"
                zeros.append(graphs.require_zero(gradient, f"{text}\nhelp: {advice}"))
        results = self._op(*map(values.get, self._names), bits)
        # The results depend on the tests, or else a compiler would drop those as unused.
        gradients = {name: sum(zeros, start=x) for name, x in zip(self._needed(bits), results)}
        return tuple(map(gradients.get, names))


def _spelt(parameters: Mapping[str, inspect.Parameter], variables: Mapping[str, str]) -> str:
    """The arguments of a call that passes the variables by position where it can, as is quicker."""
    leading = itertools.takewhile(
        lambda x: x.name in variables and x.kind <= x.POSITIONAL_OR_KEYWORD, parameters.values()
    )
    positional = [parameter.name for parameter in leading]
    named = [f"{x}={variables[x]}" for x in parameters if x in variables and x not in positional]
    return ", ".join([*map(variables.__getitem__, positional), *named])


def _by_position(function: Function) -> Function:
    """The same function, but it takes its keyword-only arguments by position too."""
    parameters = inspect.signature(function).parameters
    variables = {name: f"a{k}" for k, name in enumerate(parameters)}
    if all(x.kind is not x.KEYWORD_ONLY for x in parameters.values()):
        return function
    text = f"def call({', '.join(variables.values())}): return f({_spelt(parameters, variables)})"
    return generate(text, {"__builtins__": builtins, "f": function})

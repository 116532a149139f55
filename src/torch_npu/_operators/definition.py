"""Makes a Python function an operator of `torch.ops.npu`. Its annotations give the schema.

The function checks its arguments, allocates, and calls kernels and torch. It also runs on fake
tensors, where a kernel does nothing; one that reads values on the host needs `Operator.fake`.
"""

from __future__ import annotations

import functools
import inspect
import operator as builtin_operators
import re
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any, Generic, ParamSpec, TypeVar

import torch
from torch.utils._pytree import tree_leaves

from openpto._dynamo import hide_from_dynamo
from pypto.error import PyptoError
from pypto.runtime import graphs, shortcuts
from torch_npu import _codes
from torch_npu._device import registration
from torch_npu._operators import schemas
from torch_npu._operators.derivatives import Derivative

Function = Callable[..., Any]

_P = ParamSpec("_P")
_R = TypeVar("_R")
_C: Any = torch._C
_library = registration.library("npu", "FRAGMENT")
_defined: dict[str, _Defined[..., Any]] = {}


class Invalid(RuntimeError):
    """A wrong argument. The operator puts its name before the text."""


class LeftOut(NotImplementedError):
    """A mode of the real operator that ours lacks. The text names it."""


def operator(
    *, name: str = "", mutates: Sequence[str] = (), left_out: Sequence[str] = ()
) -> Callable[[Callable[_P, _R]], Operator[_P, _R]]:
    """One node of a traced graph, whose results are new tensors.

    The parameters in `left_out` take only their defaults.
    """
    return lambda function: Operator(function, name, mutates, (), left_out)


def composite(
    *,
    name: str = "",
    mutates: Sequence[str] = (),
    returns: Sequence[str] = (),
    left_out: Sequence[str] = (),
) -> Callable[[Callable[_P, _R]], Composite[_P, _R]]:
    """Tracers and autograd see the operators that this one calls.

    So it may return arguments: its first results are those in `returns`. `name` is for an overload,
    which must follow the default one. A `list[int]` may arrive as a tensor.
    """
    return lambda function: Composite(function, name, mutates, returns, left_out)


class _Defined(Generic[_P, _R]):
    _call: Callable[_P, _R]
    _resolve: Function

    def __init__(
        self,
        function: Function,
        name: str,
        mutates: Sequence[str],
        returns: Sequence[str],
        left_out: Sequence[str],
    ) -> None:
        self.name, self.signature = name or function.__name__, inspect.signature(function)
        self._names = list(self.signature.parameters)
        self._values = shortcuts.binder(self.signature)
        self._mutated = [self._names.index(x) for x in mutates]
        self._left_out = left_out
        self._run = self._checking(function)
        # The library's own `define` would look the name up first, and so ask for all operators.
        _library.m.define(self.name + schemas.text(self.signature, mutates, returns), "", ())
        packet_name, _, overload = self.name.partition(".")
        self.packet = getattr(torch.ops.npu, packet_name)
        if overload:
            self._join(_defined[packet_name])
        self.overload = getattr(self.packet, overload or "default")
        self._owner = self.overload if overload else self.packet
        self._resolve = self._owner._op  # A packet's chooses among the overloads.
        _defined[self.name] = self

    def __call__(self, /, *args: _P.args, **kwargs: _P.kwargs) -> _R:
        return self._call(*args, **kwargs)

    def _join(self, default: _Defined[..., Any]) -> None:
        """The packet takes the default's shortcut, unless a keyword is only this overload's."""
        torch._ops._refresh_packet(self.packet)  # type: ignore[no-untyped-call]
        default._resolve = self.packet._op
        own = set(self._names) - set(default._names)

        @functools.wraps(default._call)
        def choose(*args: Any, **kwargs: Any) -> Any:
            return (default if own.isdisjoint(kwargs) else self)._call(*args, **kwargs)

        hide_from_dynamo(choose)
        self.packet._op = choose if own else default._call

    def _take_shortcut(self, run: Function, recorder: Callable[[], Function | None]) -> None:
        kinds = map(schemas.kind, self.signature.parameters.values())
        call = shortcuts.shortcut(self.signature, kinds, run, self._dispatch, recorder)
        call.__name__ = call.__qualname__ = self.packet.__name__
        call.__module__ = self._resolve.__module__
        hide_from_dynamo(call)
        self._owner._op = self._call = call

    def _dispatch(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._resolve(*args, **kwargs)

    def _checking(self, function: Function) -> Function:
        """`function`, for all arguments by position as the schema has them.

        It may take them as `*values`, if it is a fake or has a `__signature__`.
        """
        parameters, code = self.signature.parameters, function.__code__
        code = code.replace(
            co_argcount=code.co_argcount + code.co_kwonlyargcount, co_kwonlyargcount=0
        )
        plain = types.FunctionType(code, function.__globals__, closure=function.__closure__)
        coded = [k for k, x in enumerate(parameters.values()) if schemas.is_code(x)]
        places = [self._names.index(x) for x in self._left_out]
        pick = builtin_operators.itemgetter(*places, *places[:1]) if places else None
        defaults = pick and pick([x.default for x in parameters.values()])

        def run(*given: Any) -> Any:
            values: Any = given
            try:
                if pick and pick(values) != defaults:
                    self._refuse_left_out(values)
                if coded:
                    values = list(values)
                    for k in coded:
                        values[k] = _codes.decoded(values[k])
                return plain(*values)
            except LeftOut as error:
                text = f"OpenPTO's {self.name.lstrip('_')} does not have {error}"
                raise NotImplementedError(text) from None
            except Exception as error:
                if (reason := self._missing(given) or _complaint(error)) is None:
                    raise
                cause = error if sys.flags.dev_mode else None
                raise RuntimeError(f"{self.name.lstrip('_')}: {reason}") from cause

        return run

    def _missing(self, values: Sequence[Any]) -> str | None:
        """The dispatcher takes None for any tensor."""
        pairs = zip(self.signature.parameters.values(), values)
        absent = (x.name for x, value in pairs if value is None and schemas.kind(x) == "Tensor")
        return next((f"{name} must be a tensor, and not None" for name in absent), None)

    def _refuse_left_out(self, values: Sequence[Any]) -> None:
        for name in self._left_out:
            value = values[self._names.index(name)]
            if value not in (self.signature.parameters[name].default, None, []):
                raise LeftOut(f"the parameter '{name}'")


class Composite(_Defined[_P, _R]):
    def __init__(self, function: Function, *options: Any) -> None:
        super().__init__(function, *options)

        def kernel(*args: Any, **kwargs: Any) -> Any:
            return self._run(*self._values(*args, **kwargs))

        hide_from_dynamo(kernel)
        _library.impl(self.name, kernel, "CompositeImplicitAutograd")
        self._take_shortcut(self._run, lambda: self._run)

    def run(self, *values: Any) -> Any:
        """Serves an overload, which has all the arguments by position."""
        return self._run(*values)

    def _dispatch(self, /, *args: Any, **kwargs: Any) -> Any:
        """The dispatcher would read a tensor that stands for a list, which a tracer cannot."""
        values = self._values(*args, **kwargs)
        kinds = map(schemas.kind, self.signature.parameters.values())
        if any(
            torch.is_tensor(x) and kind.startswith("SymInt[]") for x, kind in zip(values, kinds)
        ):
            return self._run(*values)
        return self._resolve(*args, **kwargs)


class Operator(_Defined[_P, _R]):
    def __init__(self, function: Function, *options: Any) -> None:
        super().__init__(function, *options)
        self._fake = self._run
        self._derivative: Derivative | None = None
        self._recorded: Function | None = None

        def kernel(*args: Any, **kwargs: Any) -> Any:
            with _C._DisableAutocast():
                return self._run(*self._values(*args, **kwargs))

        def fake(*args: Any, **kwargs: Any) -> Any:
            with _C._DisableAutocast():
                return self._fake(*self._values(*args, **kwargs))

        def with_autograd(*args: Any, **kwargs: Any) -> Any:
            return self._with_autograd(self._values(*args, **kwargs))

        hide_from_dynamo(kernel, with_autograd)
        _library.impl(self.name, kernel, "CompositeExplicitAutograd")
        _library.impl(self.name, with_autograd, "Autograd")
        torch.library.register_fake(self.overload, fake, lib=_library)
        self._take_shortcut(self._run, lambda: self._recorded)

    def fake(self, function: Function) -> None:
        """Decorates what runs on fake tensors instead. It has the operator's parameters."""
        self._fake = self._checking(function)

    def backward(self, function: Function) -> None:
        """Decorates the rule of a `Derivative`."""
        self._derivative = Derivative(self.name, self._names, function)
        self._recorded = functools.partial(self._derivative.apply_plainly, self._run)

    def _written(self, values: Sequence[Any]) -> list[torch.Tensor]:
        return _tensors([values[k] for k in self._mutated])

    def _redispatch(self, *values: Any) -> Any:
        call = inspect.BoundArguments(self.signature, dict(zip(self._names, values)))
        with _C._AutoDispatchBelowAutograd():
            return self.overload(*call.args, **call.kwargs)

    def _with_autograd(self, values: Sequence[Any]) -> Any:
        tensors = _tensors(values)
        graphs.refuse_tangents(self.name, tensors)
        if not (torch.is_grad_enabled() and _C._any_requires_grad(*tensors)):
            return self._redispatch(*values)
        if self._derivative:
            return self._derivative.apply(self._redispatch, *values)
        result = self._redispatch(*values)
        text = f"a gradient has reached a result of {self.name}, which has no derivative"
        graphs.block_gradients([*_tensors(result), *self._written(values)], tensors, text)
        return result


def _complaint(error: Exception) -> str | None:
    """Without the name of an inner operator, or a kernel's error code, source line and advice."""
    if isinstance(error, PyptoError):
        return re.sub(r"^ErrCode: \w+, (\w+Error: )?", "", str(error)).partition("\n")[0]
    if type(error) not in (Invalid, RuntimeError, IndexError, ValueError):
        return None  # Tracers have classes of their own, which they catch.
    name, colon, text = str(error).partition(": ")
    return text if colon and {name, f"_{name}"} & _defined.keys() else str(error)


def _tensors(values: object) -> list[torch.Tensor]:
    return [x for x in tree_leaves(values) if isinstance(x, torch.Tensor)]

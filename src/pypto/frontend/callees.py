"""Decides what a call in a kernel really calls: the user's functions are rewritten on the way."""

from __future__ import annotations

import builtins
import functools
import inspect
from collections.abc import Callable, Hashable, Iterable
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch

from pypto.frontend import captures, escapes, source
from pypto.frontend.captures import Capture
from pypto.frontend.rewrite import HOOKS
from pypto.language import arithmetic, control
from pypto.language.symbolic import SymbolicScalar


def _extreme(builtin: Callable[..., Any], symbolic: Callable[..., Any]) -> Callable[..., Any]:
    def extreme(*args: Any, **kwargs: Any) -> Any:
        items = list(args[0]) if len(args) == 1 else args
        if not kwargs and any(isinstance(item, SymbolicScalar) for item in items):
            return functools.reduce(symbolic, items)
        return builtin(items, **kwargs) if args else builtin(**kwargs)

    return extreme


def _enumerate(iterable: Any, start: Any = 0) -> Any:
    """Python's own would count how often a run-time loop's body is traced."""
    if isinstance(iterable, control.Indices):
        return ((index._trips + start, index) for index in iterable)
    return enumerate(iterable, start)


_MIN, _MAX = _extreme(builtins.min, arithmetic.min), _extreme(builtins.max, arithmetic.max)


class Callees:
    """The functions that one trace has called."""

    def __init__(self, hooks: ModuleType) -> None:
        self._hooks = CellType(hooks)
        self._adapted: dict[FunctionType, FunctionType] = {}
        self._called: list[FunctionType] = []
        self.sourceless: list[CodeType] = []

    def captures(self, changed: Iterable[tuple[int, Hashable]] = ()) -> list[Capture]:
        """What they depend on, as it is now: the trace itself may have changed some of it.

        `changed` has the places of the integers that it did change.
        """
        read = [capture for function in self._called for capture in captures.captured(function)]
        escaped = [capture.value for capture in read if capture.escapes]
        for function in self._called[1:]:  # the kernel's own defaults are arguments
            escaped += *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()
        read += escapes.within(escaped, names := escapes.names_in(self._called))
        counters = {place for place in changed if place[1] in names.incremented}
        read = [captures.counter(x) if (id(x.holder), x.key) in counters else x for x in read]
        return read + list(map(captures.code_of, self._called[1:]))  # the first is the kernel

    def adapt(self, callee: Any) -> Any:
        if isinstance(callee, FunctionType):
            if source.is_rewritten(callee.__code__):
                return callee
            if callee not in self._adapted:
                self._adapted[callee] = self._function(callee)
            return self._adapted[callee]
        if isinstance(callee, MethodType):
            return MethodType(self.adapt(callee.__func__), callee.__self__)
        if type(callee) is functools.partial:
            return functools.partial(self.adapt(callee.func), *callee.args, **callee.keywords)
        if callee is builtins.min or callee is builtins.max:
            return _MIN if callee is builtins.min else _MAX
        if callee is enumerate:
            return _enumerate
        if callee is map or callee is functools.reduce:
            return lambda function, *args: callee(self.adapt(function), *args)
        if _is_users(call := inspect.getattr_static(type(callee), "__call__", None)):
            return MethodType(self.adapt(call), callee)
        if type(callee).__call__ is torch.nn.Module.__call__ and not _has_hooks(callee):
            is_chain = type(callee).forward is torch.nn.Sequential.forward
            return (
                functools.partial(self._chain, callee) if is_chain else self.adapt(callee.forward)
            )
        if type(callee).__call__ is type.__call__ and _is_users(callee.__init__):
            return functools.partial(self._construct, callee)
        return callee

    def _chain(self, modules: Iterable[Any], input: Any) -> Any:
        for module in modules:
            input = self.adapt(module)(input)
        return input

    def _construct(self, cls: Any, /, *args: Any, **kwargs: Any) -> Any:
        made = cls.__new__(cls, *args, **kwargs)
        if isinstance(made, cls):
            self.adapt(type(made).__init__)(made, *args, **kwargs)
        return made

    def _function(self, function: FunctionType) -> FunctionType:
        code, closure = function.__code__, function.__closure__ or ()
        if not _is_users(function):
            # A library's decorator must call the rewritten form of the function that it wraps.
            inner = getattr(function, "__wrapped__", None)
            if inner is None or (adapted := self.adapt(inner)) is inner:
                return function
            cells = [CellType(adapted) if captures.lookup(c, None) is inner else c for c in closure]
        else:
            self._called.append(function)
            if (found := source.find(function)) is None:
                self.sourceless.append(code)
                return function
            named = {HOOKS: self._hooks, **dict(zip(code.co_freevars, closure))}
            code = found.rewritten
            cells = [named.get(name) or CellType() for name in code.co_freevars]
        made = FunctionType(code, function.__globals__, None, function.__defaults__, tuple(cells))
        made.__kwdefaults__ = function.__kwdefaults__
        return made


def _has_hooks(module: torch.nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def _is_users(function: object) -> bool:
    return isinstance(function, FunctionType) and not captures.is_library(
        function.__code__.co_filename
    )

"""The `jit` decorator: compiles a kernel when a call needs it, and remembers it."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import CellType, FunctionType
from typing import Any, ClassVar

import torch

from openpto._dynamo import hide_from_dynamo
from pypto import _switches
from pypto.error import FeError, for_user
from pypto.frontend import source
from pypto.frontend.captures import Capture, captured, is_plain
from pypto.frontend.hooks import call as inlined
from pypto.frontend.signature import Signature
from pypto.frontend.tracing import trace_kernel
from pypto.language import config, options, trace
from pypto.language.enums import RunMode
from pypto.language.interface import Parameter
from pypto.language.platform import platform
from pypto.language.tensor import Tensor
from pypto.runtime import arguments, executable, hooks
from pypto.runtime.fingerprints import fingerprint
from pypto.runtime.kernel import Kernel
from pypto.runtime.launcher import Launcher, LauncherBuilder, is_ready

Group = Mapping[str, Any] | None

_CACHED_KERNELS = 1024  # in the process; beyond that the oldest are forgotten
_LAUNCHERS = 64  # per function; other calls take the slower way to the cache


@dataclass
class _Entry:
    kernel: Kernel
    captures: list[Capture]
    kept: list[object]  # the objects whose addresses are in the key


class JitCallableWrapper:
    """A kernel of the jit form. A call with torch tensors compiles it if need be, and runs it."""

    _kernel_module_cache: ClassVar[dict[str, _Entry]] = {}

    def __init__(
        self, function: Callable[..., Any], groups: dict[str, Group], new_ir: bool
    ) -> None:
        if not callable(function):
            raise FeError(
                TypeError(f"jit takes a function, and options by keyword; got {function!r}")
            )
        functools.update_wrapper(self, function)
        self._function, self._new_ir = function, new_ir
        self._signature = Signature(function)
        # The dicts themselves are kept: programs change them between decorating and calling.
        self._groups = {name: group for name, group in groups.items() if group is not None}
        self._launchers: tuple[Launcher, ...] = ()
        self._backend = ""
        # One-time costs are paid here, and before anyone can edit the file.
        body = inspect.unwrap(function)
        if isinstance(body, FunctionType):
            source.prepare(body)
        executable.warm_up()

    def __call__(self, /, *args: Any, **kwargs: Any) -> None:
        try:
            for launch in self._launchers:
                if launch(args, kwargs):
                    return
            self._call(args, kwargs)
        except Exception as caught:
            # As `boundary` does, whose own frame would add a fifth to a small launch.
            error = for_user(caught, FeError)
            shown = error.__traceback__
            try:
                raise error
            finally:
                error.__traceback__ = shown

    def __reduce__(self) -> str:
        """By name, as a function is, so that spawned workers can have it."""
        return str(getattr(self, "__qualname__", "kernel"))

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if trace.active() and any(isinstance(x, Tensor) for x in (*args, *kwargs.values())):
            with self._signature.inlining(args, kwargs):
                inlined(self._function)(*args, **kwargs)
            return
        bound = self._signature.bind(args, kwargs)
        tensors, parameters = arguments.bind(self._signature, bound, new_ir=self._new_ir)
        with trace.lock():
            key, entry, own = self._entry(bound, parameters)
            builder = self._guards(args, kwargs, bound, parameters, tensors)
            captures = [*entry.captures, *own]
            builder.require_captures(c for c in captures if c.holder is not options.defaults)
            cache = builder.constant(self._kernel_module_cache)
            builder.require(f"{cache}[{builder.constant(key)}] is {builder.constant(entry)}")
        entry.kernel.launch(tensors)
        if is_ready(entry.kernel, tensors):
            self._launchers = (builder.build(entry.kernel), *self._launchers[: _LAUNCHERS - 1])

    def _entry(
        self, bound: inspect.BoundArguments, parameters: dict[str, Parameter]
    ) -> tuple[str, _Entry, list[Capture]]:
        """The kernel for this call, its key, and what this very function has captured."""
        function, cache, annotations = (
            self._function,
            self._kernel_module_cache,
            self._signature.tensors,
        )
        self._backend = self._backend or _switches.backend()
        kept: list[object] = [function]
        identity: list[object] = [id(function)]
        if isinstance(function, FunctionType):
            # A factory's kernels are one kernel if they close over the same values.
            closure = [c.value for c in captured(function) if isinstance(c.holder, CellType)]
            identity = [id(function.__code__), id(function.__globals__)]
            identity += [(value,) if is_plain(value) else id(value) for value in closure]
            kept += closure
        values = {name: value for name, value in bound.arguments.items() if name not in parameters}
        with options.scope(**self._groups):
            described = [
                self._backend,
                debugs := _switches.debug(),
                self._new_ir,
                repr(annotations),
                repr(parameters),
            ]
            key = fingerprint([identity, described, options.settings(), values], kept)
            entry = cache.get(key)
            if entry is None or not all(capture.holds() for capture in entry.captures):
                tensors = self._signature.declare(parameters)
                tracer = self._tracer(debugs)
                traced, captures = tracer(function, bound, tensors, new_ir=self._new_ir)
                entry = cache[key] = _Entry(Kernel(traced), captures + _ambient(), kept)
                if hooks.on_trace:
                    facts = parameters | values, options.settings(), entry.captures
                    hooks.on_trace(hooks.Tracing(function, traced, *facts))
        while len(cache) > _CACHED_KERNELS:
            del cache[next(iter(cache))]
        return key, entry, captured(function) if isinstance(function, FunctionType) else []

    def _tracer(self, debugs: bool) -> Callable[..., Any]:
        return _deferring() if debugs else trace_kernel

    def _guards(
        self,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        bound: inspect.BoundArguments,
        parameters: dict[str, Parameter],
        tensors: list[torch.Tensor],
    ) -> LauncherBuilder:
        """What makes another call's arguments and options as good as these."""
        builder = LauncherBuilder(args, kwargs)
        names = [*list(parameters)[: len(args)], *[""] * (len(args) - len(parameters)), *kwargs]
        given = {name: f"a{k}" for k, name in enumerate(names)}
        for name, tensor in zip(parameters, tensors):
            argument = bound.arguments[name]
            variable = given.get(name) or builder.constant(argument)
            builder.require_tensor(variable, argument, tensor)
        for k, (name, value) in enumerate(zip(names, [*args, *kwargs.values()])):
            if name not in parameters:
                builder.require_value(f"a{k}", value)
        for name, declared in self._signature.python.parameters.items():
            default = declared.default
            if name not in parameters and default is not declared.empty and not is_plain(default):
                builder.require_value(builder.constant(default), default)
        builder.require_equal(f"{builder.constant(options.settings)}()", options.settings())
        builder.require_equal(f"{builder.constant(config)}.revision", config.revision)
        for group in self._groups.values():
            builder.require_equal(builder.constant(group), group)
        return builder


hide_from_dynamo(JitCallableWrapper.__call__)


def _deferring() -> Callable[..., Any]:
    from pypto.runtime.debugging import defer_kernel

    return defer_kernel


def _ambient() -> list[Capture]:
    """The process-wide settings that decide what a trace gives."""
    keys = [("host", "compile_stage"), ("verify", "enable_pass_verify"), ("runtime", "run_mode")]
    chip = Capture(vars(platform), "npuarch", platform.npuarch)
    return [chip, *(Capture(options.defaults, key, options.defaults[key]) for key in keys)]


def jit(
    func: Callable[..., Any] | None = None,
    *,
    host_options: Group = None,
    codegen_options: Group = None,
    pass_options: Group = None,
    runtime_options: Group = None,
    verify_options: Group = None,
    debug_options: Group = None,
    new_ir: bool = True,
    create_new_logical_tensor: bool = False,
) -> Any:
    """Makes a kernel of a function. It is compiled by its first call, and for each new static size.

    Parameters annotated with a `Tensor` come first and take contiguous torch tensors; the others
    are compile-time values. `new_ir=False` selects the older, narrower dialect.
    """
    groups = {name: value for name, value in locals().items() if name.endswith("_options")}
    mode = runtime_options.get("run_mode") if isinstance(runtime_options, Mapping) else None
    if mode not in (None, *RunMode):
        text = f"Invalid run mode: runtime.run_mode {mode!r} doesn't within the value range"
        raise FeError(ValueError(f"{text}; it must be RunMode.NPU or RunMode.SIM"))
    decorate = functools.partial(JitCallableWrapper, groups=groups, new_ir=new_ir)
    return decorate if func is None else decorate(func)

"""The `jit` decorator: compiles a kernel when a call needs it, and remembers it."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping
from types import FunctionType
from typing import Any, ClassVar

from openpto._dynamo import hide_from_dynamo
from pypto import _switches
from pypto.error import FeError, for_user
from pypto.frontend.jit.hooks import call as inlined
from pypto.frontend.jit.rewriting import source
from pypto.frontend.jit.tracing import trace_kernel
from pypto.frontend.signature import Signature
from pypto.language import config, options, trace
from pypto.language.enums import RunMode
from pypto.language.interface import Parameter
from pypto.language.tensor import Tensor
from pypto.runtime import arguments, executable, hooks
from pypto.runtime.kernel_cache import Entry, KernelCache
from pypto.runtime.launcher import Launcher, LauncherBuilder, is_ready
from pypto.runtime.prepacked import Argument

Group = Mapping[str, Any] | None

_LAUNCHERS = 64  # per function; other calls take the slower way to the cache


class JitCallableWrapper:
    """A kernel of the jit form. A call with torch tensors compiles it if need be, and runs it."""

    _kernel_module_cache: ClassVar[KernelCache] = KernelCache()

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
        # The latest launcher stands apart, so that a repeated call pays for no loop.
        self._latest: Launcher = lambda args, kwargs: False
        self._earlier: tuple[Launcher, ...] = ()
        self._backend = ""
        # One-time costs are paid here, and before anyone can edit the file.
        body = inspect.unwrap(function)
        if isinstance(body, FunctionType):
            source.prepare(body)
        executable.warm_up()

    def __call__(self, /, *args: Any, **kwargs: Any) -> None:
        try:
            latest = self._latest  # Python would look for a method first, which is slower.
            if latest(args, kwargs):
                return
            for launch in self._earlier:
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
            builder = self._launcher(args, kwargs, bound, tensors)
            entry = self._entry(bound, parameters)
        entry.kernel.launch(tensors)
        if entry.guards.check and is_ready(entry.kernel, tensors):
            cached = builder.constant(self._kernel_module_cache.keys())
            builder.require(f"{builder.constant(entry.number)} in {cached}")
            builder.require_guards(entry.guards.check, self._function)
            self._earlier = (self._latest, *self._earlier[: _LAUNCHERS - 2])
            self._latest = builder.build(entry.kernel)

    def _entry(self, bound: inspect.BoundArguments, parameters: dict[str, Parameter]) -> Entry:
        """The kernel for this call, which is traced unless an earlier trace still holds."""
        function, cache = self._function, self._kernel_module_cache
        self._backend = self._backend or _switches.backend()
        values = {name: value for name, value in bound.arguments.items() if name not in parameters}
        with options.scope(**self._groups):
            # The kernels of a factory have one code object, so guards decide what they share.
            body = id(getattr(function, "__code__", function)), getattr(function, "__name__", "")
            debugs = _switches.debug()
            modes = self._backend, _switches.cpu(), debugs, self._new_ir, config.revision
            settings = options.settings()
            key = repr([body, modes, self._signature.tensors, parameters, [*values], settings])
            if entry := cache.find(key, [function, *values.values()]):
                return entry
            tensors = self._signature.declare(parameters)
            traced, guards = self._tracer(debugs)(function, bound, tensors, new_ir=self._new_ir)
            if hooks.on_trace:
                hooks.on_trace(hooks.Tracing(function, traced, parameters, settings, guards))
            return cache.add(key, traced, guards)

    def _tracer(self, debugs: bool) -> Callable[..., Any]:
        if not debugs:
            return trace_kernel
        from pypto.runtime.debugging import defer_kernel

        return defer_kernel

    def _launcher(
        self,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        bound: inspect.BoundArguments,
        tensors: list[Argument],
    ) -> LauncherBuilder:
        """Requires of another call that it has the same kinds of tensors, and the same options."""
        builder = LauncherBuilder(bound, args, kwargs)
        for name, tensor in zip(self._signature.tensors, tensors):
            builder.require_tensor(name, bound.arguments[name], tensor)
        builder.require_equal(f"{builder.constant(config)}.revision", config.revision)
        # This is `options.settings()` without the call, which would add a twentieth to a launch.
        now = f"{builder.constant(options.scopes)}.stack[-1].settings"
        settings = builder.constant(options.settings())
        builder.require(f"((settings := {now}) is {settings} or settings == {settings})")
        for group in self._groups.values():
            builder.require_equal(builder.constant(group), group)
        return builder


hide_from_dynamo(JitCallableWrapper.__call__)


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

"""The `jit` decorator: compiles a kernel when a call needs it, and remembers it."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

from torch.utils import _python_dispatch as dispatch_modes

from openpto._dynamo import hide_from_dynamo, replace_for_dynamo
from pypto import _switches
from pypto.compat import config
from pypto.compat.definition import Binding, Decorator, Definition
from pypto.compat.tracing import DialectCall
from pypto.error import FeError, for_user
from pypto.frontend.jit.guards.builder import Guards
from pypto.frontend.jit.guards.open_numbers import History
from pypto.frontend.jit.hooks import call as inlined
from pypto.frontend.jit.tracing import Call
from pypto.frontend.traced import Traced
from pypto.language import options, trace
from pypto.language.enums import RunMode
from pypto.language.interface import Parameter
from pypto.language.tensor import Tensor
from pypto.runtime import arguments, captured, executable, graphs, hooks
from pypto.runtime.kernel import prepare_results
from pypto.runtime.kernel_cache import Entry, KernelCache
from pypto.runtime.launcher import Launcher, LauncherBuilder
from pypto.runtime.prepacked import Argument

Group = Mapping[str, Any] | None

_LAUNCHERS = 64  # per function; other calls take the slower way to the cache


class JitCallableWrapper:
    """A kernel of the jit form. A call with torch tensors compiles it if need be, and runs it."""

    _kernel_module_cache: ClassVar[KernelCache] = KernelCache()

    def __init__(self, function: Callable[..., Any], decorator: Decorator) -> None:
        definition = Definition(function, decorator)
        functools.update_wrapper(self, function)
        self._definition = definition
        # The latest launcher stands apart, so that a repeated call pays for no loop.
        self._latest: Launcher = lambda args, kwargs: False
        self._earlier: tuple[Launcher, ...] = ()
        self._backend, self._history = "", History()
        captured.defined.add(self)
        executable.warm_up()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        try:
            if dispatch_modes._is_in_torch_dispatch_mode and graphs.is_capturing():
                return self._call(args, kwargs)
            latest = self._latest  # Python would look for a method first, which is slower.
            if (results := latest(args, kwargs)) is not False:
                return results
            for launch in self._earlier:
                if (results := launch(args, kwargs)) is not False:
                    return results
            for launch in session.kept(self, list[Launcher]) if (session := hooks.session) else ():
                if (results := launch(args, kwargs)) is not False:
                    return results
            return self._call(args, kwargs)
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

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        definition = self._definition
        if trace.active() and any(isinstance(x, Tensor) for x in (*args, *kwargs.values())):
            definition.note_inlined()
            with definition.signature.inlining(args, kwargs):
                return inlined(definition.function)(*args, **kwargs)
        if graphs.is_capturing() or any(map(graphs.has_no_data, (*args, *kwargs.values()))):
            return captured.record(self, args, kwargs)
        binding = definition.bind(args, kwargs, arguments.is_tensor)
        with trace.lock():
            with definition.scope():
                given = binding.bound.arguments
                tensors, parameters, stand_ins = arguments.bind(binding.signature, given)
                entry, floats = self._entry(binding, parameters)
            builder = self._launcher(args, kwargs, binding, tensors)
        results = entry.kernel.launch(tensors, None, stand_ins, floats)
        if entry.guards.check and not stand_ins and builder.is_ready(entry.kernel):
            cached = builder.constant(self._kernel_module_cache.keys())
            builder.require(f"{builder.constant(entry.number)} in {cached}")
            builder.require_guards(entry.guards.check, definition.roots)
            self._keep(builder.build(entry.kernel), builder.session)
        return results

    def _keep(self, launcher: Launcher, session: hooks.Session | None) -> None:
        """Those of a session stand apart, so that they slow no call after it."""
        if session:
            launchers = session.kept(self, list[Launcher])
            launchers[:] = launcher, *launchers[: _LAUNCHERS - 1]
        else:
            self._earlier = (self._latest, *self._earlier[: _LAUNCHERS - 2])
            self._latest = launcher

    def _entry(
        self, binding: Binding, parameters: dict[str, Parameter]
    ) -> tuple[Entry, Sequence[float]]:
        """The kernel for this call, and its floats. It is traced unless an earlier trace holds."""
        definition, cache = self._definition, self._kernel_module_cache
        self._backend = self._backend or _switches.backend()
        debugs, settings = _switches.debug(), options.settings()
        modes = self._backend, _switches.cpu(), debugs, config.revision
        key = repr([definition.key(binding), modes, parameters, settings])
        roots = [*definition.roots, *binding.constants.values()]
        if found := cache.find(key, roots, parameters.values()):
            return found
        call = DialectCall(definition, binding, binding.signature.declare(parameters))
        call.history = self._history
        traced, guards = self._trace(call, debugs)
        prepare_results(traced)
        body = inspect.unwrap(definition.function)
        source, defaults = getattr(body, "__code__", id(body)), options.defaults.copy()
        tracing = hooks.Tracing(source, traced, parameters, settings, defaults, guards)
        if session := hooks.session:
            session.on_trace(tracing)
        return cache.add(key, tracing), traced.floats

    def _trace(self, call: Call, debugs: bool) -> tuple[Traced, Guards]:
        if not debugs:
            return call.trace()
        from pypto.runtime.debugging import defer_kernel

        return defer_kernel(call)

    def _launcher(
        self,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        binding: Binding,
        tensors: list[Argument],
    ) -> LauncherBuilder:
        """Requires of another call that it has the same kinds of tensors, and the same options."""
        builder = LauncherBuilder(binding.bound, args, kwargs)
        for (name, annotation), tensor in zip(binding.signature.tensors.items(), tensors):
            argument = binding.bound.arguments[name]
            builder.require_tensor(name, argument, tensor, annotation.format is arguments.ND)
        for name in self._definition.signature.tensors.keys() - binding.signature.tensors.keys():
            if not binding.is_old_jit:
                builder.require_absent(name)
        self._require_options(builder)
        return builder

    def _require_options(self, builder: LauncherBuilder) -> None:
        builder.require_equal(f"{builder.constant(config)}.revision", config.revision)
        # This is `options.settings()` without the call, which would add a twentieth to a launch.
        now = f"{builder.constant(options.scopes)}.stack[-1].settings"
        settings = builder.constant(options.settings())
        builder.require(f"((settings := {now}) is {settings} or settings == {settings})")
        for group in self._definition.decorator.groups.values():
            builder.require_equal(builder.constant(group), group)


def _call_in_dynamo(self: JitCallableWrapper, /, *args: Any, **kwargs: Any) -> Any:
    from pypto.runtime import dynamo

    return dynamo.call(self, args, kwargs)[0]


replace_for_dynamo(JitCallableWrapper.__call__, _call_in_dynamo)


def jit(
    func: Callable[..., Any] | None = None,
    *,
    host_options: Group = None,
    codegen_options: Group = None,
    pass_options: Group = None,
    runtime_options: Group = None,
    verify_options: Group = None,
    debug_options: Group = None,
    operation_options: Group = None,
    generic_options: Group = None,
    new_ir: bool = True,
    create_new_logical_tensor: bool = False,
    **older: Any,
) -> Any:
    """Makes a kernel of a function. It is compiled by its first call, and for each new static size.

    Parameters annotated with a `Tensor` take torch tensors, and come first unless they may be None;
    the others are compile-time values, except for floats that it only computes with.
    `new_ir=False` selects the older, narrower parser, and `older` are keywords of earlier releases.
    """
    given = {name: value for name, value in locals().items() if value is not None}
    mode = runtime_options.get("run_mode") if isinstance(runtime_options, Mapping) else None
    if mode not in (None, *RunMode):
        text = f"Invalid run mode: runtime.run_mode {mode!r} doesn't within the value range"
        raise FeError(ValueError(f"{text}; it must be RunMode.NPU or RunMode.SIM"))
    groups = {name: value for name, value in given.items() if name.endswith("_options")}
    decorator = Decorator(groups, new_ir, older)
    decorator.check(list(jit.__kwdefaults__ or ()))
    decorate = functools.partial(JitCallableWrapper, decorator=decorator)
    return decorate if func is None else decorate(func)


hide_from_dynamo(jit, JitCallableWrapper.__init__)

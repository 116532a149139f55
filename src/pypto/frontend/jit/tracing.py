"""Traces a kernel of the jit form."""

from __future__ import annotations

import contextlib
import inspect
import traceback
from collections.abc import Callable, Iterator, Mapping
from types import FunctionType
from typing import Any, TypeVar

from pypto.error import FeError, Span
from pypto.frontend.jit import hooks, legacy
from pypto.frontend.jit.guards.builder import Guards
from pypto.frontend.jit.guards.reads import Reads
from pypto.frontend.jit.rewriting import source
from pypto.frontend.jit.structured import Structured
from pypto.frontend.traced import Traced
from pypto.ir.expr import ZERO
from pypto.language import choices, observing
from pypto.language.cells import PathDependent
from pypto.language.handle import Handle
from pypto.language.memory import Storage
from pypto.language.parameters import Parameters
from pypto.language.symbolic import NotConcrete
from pypto.language.tensor import Tensor

T = TypeVar("T")
Finish = Callable[[Structured, Parameters], T]


class Call:
    """A kernel with its arguments, in which `tensors` stand for those of their names."""

    def __init__(
        self,
        kernel: Callable[..., Any],
        arguments: inspect.BoundArguments,
        tensors: Mapping[str, Tensor],
        *,
        new_ir: bool,
    ) -> None:
        self.name = getattr(kernel, "__name__", "kernel")
        self._kernel, self._tensors, self._new_ir = kernel, tensors, new_ir
        self._constants = {k: x for k, x in arguments.arguments.items() if k not in tensors}
        self._signature, body = arguments.signature, inspect.unwrap(kernel)
        self._source = source.find(body) if isinstance(body, FunctionType) else None
        if self._source and not new_ir:
            legacy.check(self._source, tensors)

    def reads(self) -> Reads:
        reads = Reads(self._kernel, self._constants)
        for name, value in self._constants.items():
            parameter = self._signature.parameters[name]
            if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                reads.contents(value)  # The call unpacks it.
        return reads

    def parameters(self) -> dict[str, Tensor]:
        """Tensors that are declared like the kernel's own, and have not been in any trace."""
        return {name: _renewed(tensor) for name, tensor in self._tensors.items()}

    def run(self, form: Structured) -> Parameters:
        """Runs the kernel's Python in `form`, which has been entered."""
        form.kernel = self._source.rewritten if self._source else None
        parameters, tensors = Parameters(form), self.parameters()
        for tensor in tensors.values():
            parameters.add(tensor)
        bound = inspect.BoundArguments(self._signature, self._constants | tensors)
        with _noting_missing_source(form):
            hooks.call(self._kernel)(*bound.args, **bound.kwargs)
        if form.conflict:
            raise form.conflict
        form.integers.finish()
        _refuse_lost_outputs(form, tensors, parameters)
        return parameters

    def trace(self) -> tuple[Traced, Guards]:
        def finish(form: Structured, parameters: Parameters) -> Traced:
            return Traced.finish(form, self.name, parameters)

        try:
            traced, reads = self._in_dialect(finish, is_rehearsal=False)
        except Exception as error:
            if self._source and not self._new_ir:
                raise legacy.blame(self._source, error) from None
            raise
        return traced, reads.finish()

    def rehearse(self) -> None:
        """Raises what tracing would. It prints nothing, and undoes what the kernel assigns."""
        self._in_dialect(lambda form, _: form.finish(self.name), is_rehearsal=True)

    def _in_dialect(self, finish: Finish[T], *, is_rehearsal: bool) -> tuple[T, Reads]:
        try:
            return self._once(finish, is_rehearsal, replays=False)
        except PathDependent:
            if self._new_ir:
                raise
        # The older dialect traces each path by itself, so a name's type may depend on it, and
        # assignment carries nothing round a loop.
        return self._once(finish, is_rehearsal, replays=True)

    def _once(self, finish: Finish[T], is_rehearsal: bool, *, replays: bool) -> tuple[T, Reads]:
        form = Structured(self.reads(), new_ir=self._new_ir, replays=replays)
        form.is_quiet, has_failed = is_rehearsal, True
        leave = form.enter()
        try:
            if is_rehearsal or not (self._new_ir or replays):
                form.state.open(False, (), ())  # so that all of it can be undone
            result, has_failed = finish(form, self.run(form)), False
        finally:
            leave()
            form.state.release(undo=is_rehearsal or has_failed)
        return result, form.reads


def trace_kernel(
    kernel: Callable[..., Any],
    arguments: inspect.BoundArguments,
    tensors: Mapping[str, Tensor],
    *,
    new_ir: bool,
) -> tuple[Traced, Guards]:
    """Runs the kernel's Python code, with `tensors` in place of the arguments of their names."""
    return Call(kernel, arguments, tensors, new_ir=new_ir).trace()


def _renewed(tensor: Tensor) -> Tensor:
    made = Tensor._holding(Handle(tensor._handle.type), tensor.name)
    made._declared, made._is_vector = tensor._declared, tensor._is_vector
    return made


def _refuse_lost_outputs(
    form: Structured, tensors: Mapping[str, Tensor], parameters: Parameters
) -> None:
    """`out += x` only rebinds a name. If that is all that happens to `out`, it meant to write."""
    for name, (value, position) in form.rebound.items():
        memory = parameters.memories.get(tensors[name].id) if name in tensors else None
        if (
            memory
            and not memory.version
            and any(_is_lost(x, memory) for x in choices.options(value))
        ):
            text = (
                f"this only rebinds the name '{name}', and the kernel never writes that parameter"
            )
            text += f"\nhelp: write `{name}[:] = ...` to store the result"
            if observing.observer and observing.observer.interprets:
                form.require(ZERO, text, position)  # the checker reports it, and goes on
            else:
                error = FeError(ValueError(text))
                raise error.at(Span(*position)) if position else error


def _is_lost(value: Tensor, parameter: Storage) -> bool:
    """Whether a tensor that the parameter's name was given serves nothing under any other name."""
    handle = value._handle
    if (storage := handle.storage) and storage.home is None:
        return storage is not parameter and not storage.version
    return not storage


@contextlib.contextmanager
def _noting_missing_source(form: Structured) -> Iterator[None]:
    try:
        yield
    except NotConcrete as error:
        codes = (frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__))
        if plain := [code.co_name for code in codes if code in form.sourceless]:
            note = f"the source of {plain[-1]} is not available, so a branch on a run-time value"
            error.args = (f"{error}\nnote: {note} there needs pypto.cond, inside a pypto.loop",)
        raise

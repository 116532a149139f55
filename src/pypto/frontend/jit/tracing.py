"""Traces a kernel of the jit form."""

from __future__ import annotations

import contextlib
import inspect
import traceback
from collections.abc import Callable, Iterator, Mapping
from types import FunctionType
from typing import Any, TypeVar

from pypto.error import FeError, Span
from pypto.frontend.jit import hooks, results
from pypto.frontend.jit.guards.builder import Guards
from pypto.frontend.jit.guards.open_numbers import History
from pypto.frontend.jit.guards.reads import Reads
from pypto.frontend.jit.hooks import items
from pypto.frontend.jit.rewriting import source
from pypto.frontend.jit.structured import Structured
from pypto.frontend.traced import Traced
from pypto.ir.expr import ZERO
from pypto.language import choices, observing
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
    ) -> None:
        self.name = getattr(kernel, "__name__", "kernel")
        self.kernel, self.tensors = kernel, tensors
        self.constants = {k: x for k, x in arguments.arguments.items() if k not in tensors}
        self.history: History | None = None  # Without one, all numbers are constants.
        self.captured: Mapping[str, object] = {}
        self.is_settled = False  # Only its arguments differ from one call to the next.
        self._signature, self.body = arguments.signature, inspect.unwrap(kernel)
        self.source = source.find(self.body) if isinstance(self.body, FunctionType) else None
        self.latest: Parameters | None = None  # those of the latest run, which may have failed

    def reads(self, history: History | None = None) -> Reads:
        """The guards take the kernel, the `captured` values and its constant arguments."""
        reads = Reads(self.kernel, self.captured, self.constants, history)
        if self.is_settled:
            reads.outside.settle()
        return reads

    def parameters(self) -> dict[str, Tensor]:
        """Tensors that are declared like the kernel's own, and have not been in any trace."""
        return {name: _renewed(tensor) for name, tensor in self.tensors.items()}

    def run(self, form: Structured) -> Parameters:
        """Runs the kernel's Python in `form`, which has been entered."""
        if self.source:
            form.sources[self.body], form.kernel = self.source, self.source.rewritten
        parameters = self.latest = Parameters(form)
        for tensor in (tensors := self.parameters()).values():
            parameters.add(tensor)
        arguments = form.reads.outside.arguments | tensors
        for name, parameter in self._signature.parameters.items():
            is_packed = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
            if is_packed and name in arguments:
                arguments[name] = items.unpacked(arguments[name])
        bound = inspect.BoundArguments(self._signature, arguments)
        with _noting_missing_source(form):
            self.invoke(form, bound, parameters)
        if form.conflict:
            raise form.conflict
        form.integers.finish()
        for stand_in in form.state.frozen.values():  # Reads of one have stood for all the others.
            form.reads.escape(stand_in)
        if self.expects_writes(parameters):
            _refuse_lost_outputs(form, tensors, parameters)
        return parameters

    def trace(self) -> tuple[Traced, Guards]:
        def finish(form: Structured, parameters: Parameters) -> Traced:
            return Traced.finish(form, self.name, parameters)

        # The checker is to see the numbers, which are constants on Ascend.
        history = None if observing.observer else self.history
        traced, reads = self._traced(finish, history, is_rehearsal=False)
        return traced, reads.finish(traced.floats)

    def rehearse(self) -> None:
        """Raises what tracing would. It prints nothing, and undoes what the kernel assigns."""
        self.rehearsed(lambda form, _: form.finish(self.name))

    def rehearsed(self, finish: Finish[T], history: History | None = None) -> T:
        """What `finish` makes of a rehearsal, before that is undone."""
        return self._traced(finish, history, is_rehearsal=True)[0]

    def _traced(
        self, finish: Finish[T], history: History | None, *, is_rehearsal: bool
    ) -> tuple[T, Reads]:
        while True:
            form = Structured(self.reads(history))
            form.is_quiet = is_undone = is_rehearsal
            leave = form.enter()
            try:
                if is_rehearsal or self.may_start_over:
                    form.state.log_all()
                return finish(form, self.run(form)), form.reads
            except Exception as error:
                if not self.starts_over(form, error):
                    raise
                is_undone = True
            finally:
                leave()
                form.state.release(undo=is_undone)

    # What a dialect may do otherwise

    def invoke(
        self, form: Structured, bound: inspect.BoundArguments, parameters: Parameters
    ) -> None:
        """Calls the kernel's function. What that returns becomes the results of the launch."""
        returned = hooks.call(self.kernel)(*bound.args, **bound.kwargs)
        results.deliver(parameters, returned, self.body, form.return_line)

    def expects_writes(self, parameters: Parameters) -> bool:
        """Whether an assignment to a parameter's name, which is never read, must be a mistake."""
        return True

    @property
    def may_start_over(self) -> bool:
        """Whether it is worth logging all that the next trace assigns, to be able to undo it."""
        return False

    def starts_over(self, form: Structured, error: Exception) -> bool:
        """Whether a trace that has failed is to be followed by another."""
        return False


def _renewed(tensor: Tensor) -> Tensor:
    made = Tensor._holding(Handle(tensor._handle.type), tensor.name)
    made._declared, made._is_vector = tensor._declared, tensor._is_vector
    made._example = tensor._example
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

"""Traces a jit kernel in its dialect.

Tracing starts over when the kernel turns out to be for another release than its earlier lines
assumed. In the releases to 9.1.0, and with `new_ir=False`, assignment carries nothing round a loop
and each path is traced by itself. Most kernels mean the same either way, so they are traced as
head's are, and only those that fail there get their paths replayed.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Mapping

from pypto.compat import refusals, translation
from pypto.compat.definition import Binding, Definition
from pypto.compat.dialect import Dialect
from pypto.compat.meanings import UNCARRIED, UNSCALED_FACTOR
from pypto.compat.releases import TO_0_2_0, Release
from pypto.compat.replayed import ReplayedLoop
from pypto.compat.results import Results
from pypto.frontend.jit import hooks
from pypto.frontend.jit.flow.phis import StaleField
from pypto.frontend.jit.guards.builder import Guards
from pypto.frontend.jit.structured import Structured
from pypto.frontend.jit.tracing import Call
from pypto.frontend.traced import Traced
from pypto.ir.tile import Position
from pypto.language.cells import PathDependent
from pypto.language.control import Loop
from pypto.language.extensions import Extension
from pypto.language.parameters import Parameters
from pypto.language.tensor import Tensor
from pypto.language.trace import Use


class DialectCall(Call):
    """It is made in the scope of the kernel's options."""

    def __init__(
        self, definition: Definition, binding: Binding, tensors: Mapping[str, Tensor]
    ) -> None:
        super().__init__(definition.function, binding.bound, tensors)
        self._definition, self._is_old_jit = definition, binding.is_old_jit
        self.captured = definition.enclosing
        self._results = [] if binding.is_old_jit else definition.results
        self._optional = [] if binding.is_old_jit else definition.signature.extended(tensors)
        self._batched = [k for k, x in binding.signature.tensors.items() if x.is_batched]
        self._replays, self._dialect = False, Dialect(definition.decorator.position)
        for feature in definition.features(binding):
            self._dialect.note(feature, definition.decorator.position)
        self._has_old_parser = not definition.decorator.new_ir
        if self._has_old_parser:
            self._dialect.chosen = {UNCARRIED, UNSCALED_FACTOR}
        self._names: tuple[str | None, ...] = ()
        if self.source:
            if self._has_old_parser:
                refusals.check(self.source, tensors)
            self._names = translation.returned_names(self.source, len(self._results))
            named = tuple(filter(None, self._names))
            self.source = translation.translated(self.source, tuple(definition.enclosing), named)

    def trace(self) -> tuple[Traced, Guards]:
        try:
            return super().trace()
        except Exception as error:
            if self.source and self._has_old_parser:
                raise refusals.blame(self.source, error) from None
            raise

    def invoke(
        self, form: Structured, bound: inspect.BoundArguments, parameters: Parameters
    ) -> None:
        self._dialect.attach(form)
        position = self._definition.decorator.position
        form.extensions += [Use(Extension.OPTIONAL_TENSOR, x, position) for x in self._optional]
        form.extensions += [Use(Extension.BATCH_AXES, x, position) for x in self._batched]
        results = Results(parameters, self._results, self._names)
        form.supplied = {
            "enclosing": self._definition.enclosing.get,
            "result": results.result,
            "assign": results.assign,
        }
        carried: list[str] = []
        form.on_carry = functools.partial(self._on_carry, form, carried)
        form.replayed_loop = ReplayedLoop if self._replays else None
        for _ in form.explore(Loop.once(form)) if self._replays else [None]:
            if self._is_old_jit:
                hooks.call(self.kernel)(*bound.args, **bound.kwargs)
            else:
                super().invoke(form, bound, parameters)
        if carried:  # Only now, so that the rest of the kernel has had its chance to be refused.
            raise PathDependent(f"the variable '{carried[0]}' is carried round a loop")

    def _on_carry(
        self, form: Structured, carried: list[str], name: str, position: Position | None
    ) -> None:
        if self._dialect.departs(UNCARRIED, position):
            form.has_paths = True
            carried.append(name)

    def expects_writes(self, parameters: Parameters) -> bool:
        """The older releases use a parameter's name as any other, unless that is all they do."""
        release = self._dialect.release
        has_effect = any(memory.version for memory in parameters.memories.values())
        return not (release and TO_0_2_0.has(release) and has_effect)

    @property
    def may_start_over(self) -> bool:
        return self._dialect.release is not Release.HEAD or self._has_old_parser

    def starts_over(self, form: Structured, error: Exception) -> bool:
        if not (form.state.logs_all or form.reads.can_be_repeated()):
            return False
        if self._dialect.has_misled:
            return True
        is_of_paths = form.has_paths or isinstance(error, PathDependent)
        is_old = self._has_old_parser or any(self._dialect.meanings(UNCARRIED))
        if self._replays or isinstance(error, StaleField) or not (is_of_paths and is_old):
            return False
        self._replays = True
        return True

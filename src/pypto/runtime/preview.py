"""What a call of a jit kernel would do, found from tensors that may have no data.

The trace is only a rehearsal: it compiles nothing, and undoes what the kernel's Python assigns.
"""

from __future__ import annotations

import contextlib
import hashlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.utils._python_dispatch import _disable_current_modes

from pypto._locks import cached_property
from pypto.compat.definition import Binding, Definition
from pypto.compat.tracing import DialectCall
from pypto.error import FeError
from pypto.frontend.jit.guards.builder import Guards
from pypto.frontend.jit.guards.open_numbers import History
from pypto.frontend.jit.structured import Structured
from pypto.frontend.signature import Annotation
from pypto.frontend.traced import Traced
from pypto.ir import printer
from pypto.ir.expr import EVALUATE, Atom, Call, Expr, Sym
from pypto.language import observing, options, trace, verification
from pypto.language.interface import Broadcast, Parameter
from pypto.language.parameters import Parameters
from pypto.runtime import arguments
from pypto.runtime.kernel import Kernel, result_shapes
from pypto.runtime.prepacked import Argument, Prepacked, outline

_KEPT = 64  # previews of one function

_previews: WeakKeyDictionary[Definition, list[Preview]] = WeakKeyDictionary()


class Preview:
    def __init__(
        self, key: str, parameters: Mapping[str, Parameter], traced: Traced, guards: Guards
    ) -> None:
        self.key, self.parameters, self.guards = key, parameters, guards
        self._kernel, self.interface = Kernel(traced), traced.interface
        self.read = [name for name, is_so in zip(parameters, self._kernel.read) if is_so]
        self.written = [name for name, is_so in zip(parameters, self._kernel.written) if is_so]

    @property
    def obstacle(self) -> str:
        """Why a compiler that moves, merges or drops launches would change the meaning."""
        if not self.guards.check:
            return f"whose Python must run at each call: {self.guards.reason}"
        return "which prints or communicates" if self._kernel.traced.function.callbacks else ""

    @cached_property
    def effects(self) -> str:
        """All that a graph assumes about the launch."""
        return repr([self.read, self.written, self._returned])

    @property
    def _returned(self) -> str:
        made = self.interface.parameters[len(self.parameters) :]
        return repr([made, self.interface.results, self.interface.gaps])

    def is_within(self, other: Preview) -> bool:
        """Whether it returns the like, and reads and writes no further tensors."""
        does_less = {*self.read} <= {*other.read} and {*self.written} <= {*other.written}
        return does_less and self._returned == other._returned

    @cached_property
    def program(self) -> str:
        """A hash of what it computes, which is the same in every process."""
        text = printer.text(self._kernel.traced.function) + self.effects
        return hashlib.sha256(text.encode()).hexdigest()[:16]

    def results(self, given: Sequence[Argument]) -> list[torch.Tensor]:
        """Tensors like those that the launch returns. No symbolic axis gets a guard."""
        interface, tensors = self.interface, list(map(outline, given))
        sizes: dict[Sym, Any] = {}
        for dim, (position, axis) in zip(interface.dims, interface.dynamic_axes):
            if position < len(tensors):
                dtype = interface.parameters[position].dtype
                sizes[dim] = arguments.seen_shape(tensors[position], dtype, arguments.ND)[axis]
        known = {dim: size for dim, size in sizes.items() if isinstance(size, int)}
        for equality in interface.equalities:  # The launch checks the others.
            if all(
                e.syms <= known.keys() for e in (equality.left, equality.right, *equality.shown)
            ):
                equality.check(known)
        for broadcast in interface.broadcasts:
            _guard_broadcast(broadcast, sizes)
        return [
            torch.empty([_evaluate(size, sizes) for size in shape], **kind)
            for shape, kind in zip(result_shapes(interface), self._kernel.result_options(given))
        ]


def of_call(definition: Definition, binding: Binding) -> Preview:
    """For the sizes of this call, which decide the axes that are broadcast."""
    return of_parameters(definition, binding, _parameters(binding), opens_floats=False)


def of_any_sizes(definition: Definition, binding: Binding, opens_floats: bool) -> Preview:
    """With `opens_floats`, it serves any value of a float that the kernel only computes with."""
    parameters = {name: replace(x, example=()) for name, x in _parameters(binding).items()}
    return of_parameters(definition, binding, parameters, opens_floats)


def of_parameters(
    definition: Definition,
    binding: Binding,
    parameters: Mapping[str, Parameter],
    opens_floats: bool,
) -> Preview:
    """The tensors of `binding` do not count."""
    with trace.lock(), definition.scope(), _real_torch():
        key = repr([definition.key(binding), parameters, options.settings(), opens_floats])
        roots = [*definition.roots, *binding.constants.values()]
        earlier = _previews.setdefault(definition, [])
        for preview in (x for x in earlier if x.key == key):
            check = preview.interface.suits(parameters.values()) and preview.guards.check
            if check and check.holds(*roots):
                return preview
        call = DialectCall(definition, binding, binding.signature.declare(parameters))

        def finish(form: Structured, declared: Parameters) -> Preview:
            traced = Traced.finish(form, call.name, declared)
            return Preview(key, parameters, traced, form.reads.finish(traced.floats))

        with unobserved():
            preview = call.rehearsed(finish, History() if opens_floats else None)
        earlier[:] = [preview, *earlier[: _KEPT - 1]]
        return preview


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """For a trace that is no part of the program. The caller holds the trace lock."""
    observer, observing.observer = observing.observer, None
    goldens = verification.take_goldens()
    try:
        yield
    finally:
        observing.observer = observer
        verification.set_verify_golden_data(goldens=goldens)


@contextlib.contextmanager
def _real_torch() -> Iterator[None]:
    """What a kernel's Python does with torch is no part of the graph that is being captured."""
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        yield


def _parameters(binding: Binding) -> dict[str, Parameter]:
    given, tensors = binding.bound.arguments, binding.signature.tensors
    return {name: _parameter(annotation, given[name]) for name, annotation in tensors.items()}


def _parameter(annotation: Annotation, argument: object) -> Parameter:
    """A symbolic size gets a guard unless its axis is dynamic."""
    if isinstance(argument, Prepacked):
        return arguments.describe(annotation, argument)
    if not isinstance(argument, torch.Tensor):
        text = f"argument '{annotation.name}' must be a torch tensor where a graph is captured,"
        raise FeError(TypeError(f"{text} but is a {type(argument).__name__}"))
    is_dynamic = annotation.ranked(argument.dim()).is_dynamic
    hints = [_hint(size) if is_dynamic(k) else int(size) for k, size in enumerate(argument.shape)]
    with _real_torch():
        shape = [1 if hint is None else hint for hint in hints]
        model = torch.empty(shape, dtype=argument.dtype, device="meta")
        made = arguments.describe(annotation, model)
    return replace(made, example=tuple(hint and n for hint, n in zip(hints, made.example)))


def _hint(size: Any) -> int | None:
    hint = size if isinstance(size, int) else size.node.hint
    return None if hint is None else int(hint)


def _guard_broadcast(broadcast: Broadcast, sizes: Mapping[Sym, Any]) -> None:
    """Torch has no symbol for an axis of size 1, but a size that stems from one may be 1."""
    if broadcast.size.atom in sizes or not isinstance(
        size := _evaluate(broadcast.size, sizes), torch.SymInt
    ):
        return
    from torch.fx.experimental.symbolic_shapes import guard_or_false, statically_known_true

    others = [_evaluate(x, sizes) for x in broadcast.others if x.syms <= sizes.keys()]
    if not (others and all(statically_known_true(size == other) for other in others)):
        guard_or_false(size == 1)


def _evaluate(e: Expr, sizes: Mapping[Sym, Any]) -> Any:
    """As `scalar.evaluate`, but the sizes may be torch's symbolic ones."""

    def factor(atom: Atom) -> Any:
        if isinstance(atom, Sym):
            return sizes[atom]
        assert isinstance(atom, Call)
        is_plain = atom.op not in ("div", "mod") or atom.args[1].lo > 0
        function = (_SYMBOLIC.get(atom.op) if is_plain else None) or EVALUATE[atom.op]
        return function(*(_evaluate(arg, sizes) for arg in atom.args))

    return sum((math.prod(map(factor, atoms), start=c) for atoms, c in e.terms), e.const)


def _quotient(a: Any, b: Any) -> Any:
    """It rounds toward zero, and `b` is positive."""
    return _SYMBOLIC["max"](a, 0) // b - _SYMBOLIC["max"](-a, 0) // b


_SYMBOLIC: dict[str, Callable[..., Any]] = {
    "min": torch.sym_min,
    "max": torch.sym_max,
    "div": _quotient,
    "mod": lambda a, b: a - b * _quotient(a, b),
}

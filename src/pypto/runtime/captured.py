"""Calls of plain jit kernels as operators, so that the graphs which torch captures hold them.

    torch.ops.openpto.scale_rw0(x, out, '{"kernel": "scale", "args": [["tensor"], ...], ...}')

The name gives the schema: each tensor is read or written, and a number of new ones is returned. So
an operator can be registered when it is first looked up, also by a process that loads a graph. The
text stands for a `Call`, which has the kernel and its other arguments.
"""

from __future__ import annotations

import copy
import functools
import itertools
import json
import re
import threading
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import torch
from torch._library.effects import EffectType
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.utils._pytree import tree_map_only

from pypto.compat.definition import Definition
from pypto.error import FeError, PyptoError, PyptoRtError, boundary
from pypto.runtime import arguments, constants, graphs, hooks, preview
from pypto.runtime.shortcuts import is_plain_keys

_NAMESPACE = "openpto"
_NAME = re.compile(r"\w+_([rw]*)(\d+)")
_TENSOR = ["tensor"]

Floats = Mapping[int, float]  # by the position of the argument


class JitKernel(Protocol):
    _definition: Definition

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any: ...


defined: weakref.WeakSet[JitKernel] = weakref.WeakSet()  # A loaded graph looks for its own here.
_calls: dict[str, Call] = {}
_registered: set[str] = set()
_lock = threading.RLock()


class _Weak(weakref.ref[Any]):
    """Tells our references from any that are arguments themselves."""


class Call:
    """A kernel with all its arguments but the torch tensors, which each launch supplies.

    A launch is an ordinary call. With `is_guarded`, the graph's owner asks `holds()` before each
    run, and drops the graph if one of the objects in `borrowed` dies. Otherwise the graph stands
    for the program that was captured, and a launch raises if the kernel has come to mean another.

    `changing` are the positions of floats, counted on through the keywords, that the owner would
    rather not guard. Those in `varying` follow the tensors of each launch, as tensors without axes.
    """

    def __init__(
        self,
        kernel: JitKernel,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        *,
        is_guarded: bool = False,
        borrowed: Sequence[object] = (),
        changing: Sequence[int] = (),
    ) -> None:
        def held(value: object) -> object:
            is_weak = any(value is x for x in borrowed) and type(value).__weakrefoffset__
            return _Weak(value) if is_weak else value

        definition, values = kernel._definition, [*args, *kwargs.values()]
        binding = definition.bind(args, kwargs, arguments.is_tensor)
        self.name, self._is_guarded = definition.signature.name, is_guarded
        self._opens_floats = bool(changing)
        self.preview = preview.of_any_sizes(definition, binding, self._opens_floats)
        self._latest = self.preview  # the last that was found to fit the graph
        self.is_passing = False  # whether no graph will hold it
        if obstacle := self.preview.obstacle:
            text = f"no graph can hold the kernel {self.name}, {obstacle}"
            advice = "call it outside the graph, or wrap the kernel in pypto.custom_op"
            raise FeError(RuntimeError(f"{text}\nhelp: {advice}"))
        self._kernel, self._count, self._keys = held(kernel), len(args), [*kwargs]
        self._slots = [k for k, value in enumerate(values) if isinstance(value, torch.Tensor)]
        self._values: list[Any] = [
            None if k in self._slots else held(x) for k, x in enumerate(values)
        ]
        self._constants = {name: held(value) for name, value in binding.constants.items()}
        names = dict(enumerate(definition.signature.python.parameters))
        self._names = [*map(names.get, range(len(args))), *kwargs]
        self.varying = [k for k in changing if self._may_vary(k)]

    def _may_vary(self, position: int) -> bool:
        """Whether the trace serves quite other values too. Each launch asks about its own."""
        check, value = self.preview.guards.check, self._values[position]
        if not (
            check and self._constants.get(self._names[position] or "") is self._values[position]
        ):
            return False  # It is an item of `*args` or `**kwargs`.
        if not all(
            check.holds(*self.roots({position: x})) for x in (value / 1024, value / 2 + 0.5)
        ):
            return False
        return all(self._admits({position: x}) for x in (0.0, 1.0, -value, value * 1024))

    def _admits(self, floats: Floats) -> bool:
        try:
            return self.holds(floats)
        except Exception:
            return True  # A launch raises the same.

    def operator(self, tensors: Sequence[torch.Tensor]) -> tuple[Any, str]:
        """The operator for these tensors, and its last argument."""
        # A compiler may give the kernel a copy of what it writes, and must keep the aliases there.
        written = self.among(self.preview.written, tensors)
        is_shared = ([torch._C._is_alias_of(x, y) for y in written] for x in tensors)  # type: ignore[attr-defined]
        roles = "".join("w" if any(x) else "r" for x in is_shared) + "r" * len(self.varying)
        name = re.sub(r"(?a)\W", "", self.name).strip("_0123456789") or "kernel"
        packet = getattr(_namespace, f"{name}_{roles}{len(self.preview.interface.results)}")
        return packet.default, self._register(tensors)

    def among(self, names: Sequence[str], tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        return [tensor for k, tensor in zip(self._slots, tensors) if self._names[k] in names]

    def _register(self, tensors: Sequence[torch.Tensor]) -> str:
        values = [_TENSOR if k in self._slots else _encoded(x) for k, x in enumerate(self._held())]
        described = {
            "kernel": self.name,
            "program": self.preview.program,
            "args": values[: self._count],
            "kwargs": dict(zip(self._keys, values[self._count :])),
            "varying": self.varying,
            "leaves": [k for k, x in enumerate(tensors) if x.requires_grad and x.is_leaf],
        }
        texts = (json.dumps(described | {"number": number}) for number in itertools.count())
        with _lock:
            for text in [text for text, call in _calls.copy().items() if call._is_dead]:
                del _calls[text]
            return next(text for text in texts if _calls.setdefault(text, self)._is_like(self))

    @property
    def _is_dead(self) -> bool:
        return any(type(x) is _Weak and x() is None for x in (self._kernel, *self._values))

    def _is_like(self, other: Call) -> bool:
        """Their texts are equal, so only what a text cannot tell apart is compared."""
        if self.is_passing or other.is_passing:
            return self is other
        pairs = zip(self._held(), other._held())
        return (
            _strong(self._kernel) is _strong(other._kernel)
            and (self._is_guarded, self.preview.key) == (other._is_guarded, other.preview.key)
            and all(a is b or (type(a) is type(b) and is_plain(b) and a == b) for a, b in pairs)
        )

    def _held(self) -> list[Any]:
        return list(map(_strong, self._values))

    def _arguments(
        self, tensors: Sequence[object], floats: Floats
    ) -> tuple[list[Any], dict[str, Any]]:
        values = self._held()
        for k, value in (*zip(self._slots, tensors), *floats.items()):
            values[k] = value
        return values[: self._count], dict(zip(self._keys, values[self._count :]))

    def roots(self, floats: Floats) -> list[object]:
        """What the guards of the preview take."""
        given = self._constants | {self._names[k]: value for k, value in floats.items()}
        return [*_strong(self._kernel)._definition.roots, *map(_strong, given.values())]

    def holds(self, floats: Floats) -> bool:
        """Whether what the kernel reads from outside still lets it do what the graph assumes.

        It raises what tracing the kernel now would.
        """
        if (kernel := _strong(self._kernel)) is None:
            return False
        if (check := self._latest.guards.check) and check.holds(*self.roots(floats)):
            return True
        definition = kernel._definition
        args, kwargs = self._arguments([...] * len(self._slots), floats)
        binding = definition.bind(args, kwargs, arguments.is_tensor)
        now = preview.of_parameters(
            definition, binding, self.preview.parameters, self._opens_floats
        )
        is_same = self._is_guarded or now.program == self.preview.program
        # Where floats vary, it is too late for another graph.
        fits = now.is_within(self.preview) if floats else now.effects == self.preview.effects
        if now.obstacle or not (fits and is_same):
            return False
        self._latest = now
        return True

    def launch(self, tensors: Sequence[torch.Tensor]) -> Any:
        floats = {k: x.item() for k, x in zip(self.varying, tensors[len(self._slots) :])}
        if (floats or not self._is_guarded) and not self.holds(floats):
            text = f"the kernel {self.name} reads a value that has changed since it was captured"
            advice = "capture the graph again"
            if floats:
                text = f"for the floats {[*floats.values()]}, the kernel {self.name} reads, writes"
                text += " or returns other tensors than the compiled graph assumes"
                advice = "let a bool argument make that choice"
            raise PyptoRtError(RuntimeError(f"{text}\nhelp: {advice}"))
        args, kwargs = self._arguments(tensors, floats)
        returned = _without_gaps(_strong(self._kernel)(*args, **kwargs))
        if returned is not None and hooks.is_nz and any(map(_is_padded, tensors)):
            self._compare_shapes(returned, imitated(_strong(self._kernel), args, kwargs)[0])
        return returned

    def _compare_shapes(self, returned: Any, assumed: Any) -> None:
        """A tensor without data has no format, so the graph knows nothing of NZ's padding."""
        pairs = zip(graphs.listed(returned), graphs.listed(_without_gaps(assumed)))
        if any(real.shape != fake.shape for real, fake in pairs):
            text = (
                f"the padding of an NZ argument changes a shape that the kernel {self.name} returns"
            )
            advice = "declare the format in the annotation, or call the kernel outside the graph"
            raise PyptoRtError(RuntimeError(f"{text}\nhelp: {advice}"))

    def imitate(self, tensors: Sequence[torch.Tensor]) -> Any:
        return _without_gaps(imitated(_strong(self._kernel), *self._arguments(tensors, {}))[0])


def _is_padded(tensor: torch.Tensor) -> bool:
    return arguments.stored_shape(tensor, arguments.tagged_format(tensor)) != [*tensor.shape]


def _without_gaps(returned: Any) -> Any:
    """An operator returns only the tensors."""
    if type(returned) is not tuple:
        return returned
    tensors = tuple(x for x in returned if x is not None)
    return tensors if len(tensors) > 1 else tensors[0]


def imitated(
    kernel: JitKernel, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[Any, list[str]]:
    """What the call would return, for fake or meta tensors, and the parameters it would write."""
    definition, (args, kwargs) = kernel._definition, _concrete((args, kwargs))
    binding = definition.bind(args, kwargs, arguments.is_tensor)
    given = [binding.bound.arguments[name] for name in binding.signature.tensors]
    found = preview.of_call(definition, binding)
    return found.interface.returned(found.results(given)), found.written


def record(kernel: JitKernel, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Makes the call through its operator, where torch's tracers and modes see it."""
    args, kwargs = _concrete((args, kwargs))
    tensors = [x for x in (*args, *kwargs.values()) if isinstance(x, torch.Tensor)]
    if len({tensor.is_meta for tensor in tensors}) > 1:
        raise FeError(ValueError("only some arguments are on the device 'meta', which has no data"))
    call = Call(kernel, list(map(_snapshot, args)), {k: _snapshot(x) for k, x in kwargs.items()})
    call.is_passing = not graphs.is_exporting()
    operator, text = call.operator(tensors)
    try:
        return call.preview.interface.returned(graphs.listed(operator(*tensors, text)))
    finally:
        if call.is_passing:
            del _calls[text]


def _concrete(values: Any) -> Any:
    """A kernel is compiled for the values of its constants, so a symbolic one gets a guard."""
    kinds = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}
    return tree_map_only(tuple(kinds), lambda x: kinds[type(x)](x), values)


def _strong(value: Any) -> Any:
    return value() if type(value) is _Weak else value


def _encoded(value: object) -> Any:
    try:
        return constants.encoded(value)
    except (constants.Opaque, RecursionError):
        return ["object", f"a {type(value).__name__}"]


def is_plain(value: object) -> bool:
    return not (isinstance(data := _encoded(value), list) and data[0] == "object")


def _snapshot(value: Any) -> Any:
    return copy.deepcopy(value) if is_plain(value) and not callable(value) else value


def _call(text: str, tensors: Sequence[torch.Tensor]) -> Call:
    return _calls.get(text) or _calls.setdefault(text, _loaded(text, tensors))


def _loaded(text: str, tensors: Sequence[torch.Tensor]) -> Call:
    """The call in a graph of another process. Its kernel must give the same program here."""
    described, remaining = json.loads(text), iter(tensors)
    name = described["kernel"]

    def decoded(data: object) -> Any:
        return next(remaining) if data == _TENSOR else constants.decoded(data)

    try:
        args = list(map(decoded, described["args"]))
        kwargs = {key: decoded(data) for key, data in described["kwargs"].items()}
    except constants.Opaque as error:
        reason = f"the graph gives the kernel {name} {error}, which this process does not have"
        advice = "pass numbers, strings, tuples or dataclasses, and import what defines those"
        raise PyptoRtError(RuntimeError(f"{reason}\nhelp: {advice}")) from None
    for kernel in [x for x in defined if x._definition.signature.name == name]:
        try:
            if (call := Call(kernel, args, kwargs)).preview.program == described["program"]:
                return call
        except (PyptoError, RuntimeError):
            continue  # It is another kernel of that name.
    reason = f"the graph calls a kernel {name}, but this process has none that computes the same"
    advice = "define it first, with the same source and under the same release of OpenPTO"
    raise PyptoRtError(RuntimeError(f"{reason}\nhelp: {advice}"))


@boundary(FeError)
def _launch(*args: Any) -> Any:
    return _call(args[-1], args[:-1]).launch(args[:-1])


@boundary(FeError)
def _imitate(*args: Any) -> Any:
    return _call(args[-1], args[:-1]).imitate(args[:-1])


def _with_autograd(operator: Any, keys: Any, *args: Any) -> Any:
    """Autograd learns what a plain launch tells it."""
    tensors = args[:-1]
    call = _call(args[-1], tensors)
    graphs.refuse_tangents(f"the kernel {call.name}", tensors)
    is_recorded = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    if not is_recorded and is_plain_keys(keys):
        return _launch(*args)  # A second dispatch would lead there too.
    with torch._C._AutoDispatchBelowAutograd():
        result = operator.redispatch(keys & torch._C._after_autograd_keyset, *args)
    written = call.among(call.preview.written, tensors)
    torch._C._increment_version(written)
    if is_recorded:
        read = call.among(call.preview.read, tensors)
        if any(isinstance(tensor, FunctionalTensor) for tensor in read):
            # While torch derives a backward graph, no tensor looks like a leaf.
            leaves = {id(tensors[k]) for k in json.loads(args[-1])["leaves"]}
            read = [] if all(id(x) in leaves for x in read if x.requires_grad) else read
        graphs.note_launch(call.name, read, written, tensors, graphs.listed(result))
    return result


@functools.cache
def _library() -> Any:
    return torch.library.Library(_NAMESPACE, "FRAGMENT")  # type: ignore[no-untyped-call]


def _define(name: str, roles: str, results: int) -> None:
    library = _library()
    tensors = (f"Tensor{f'(a{k}!)' * (x == 'w')} t{k}, " for k, x in enumerate(roles))
    schema = f"{name}({''.join(tensors)}str call) -> ({', '.join(['Tensor'] * results)})"
    library.define(schema, tags=[torch.Tag.pt2_compliant_tag])
    operator = getattr(_namespace, name).default
    library.impl(name, _launch, "CompositeExplicitAutograd")
    library.impl(name, functools.partial(_with_autograd, operator), "Autograd", with_keyset=True)
    library._register_fake(name, _imitate)
    if not (results or "w" in roles):  # It may still assert, so a compiler must not drop it.
        library._register_effectful_op(f"{_NAMESPACE}::{name}", EffectType.ORDERED)


class _Namespace(torch._ops._OpNamespace):
    __module__ = torch._ops._OpNamespace.__module__  # A saved graph names its operators by this.

    def __getattr__(self, name: str) -> Any:
        with _lock:
            if (match := _NAME.fullmatch(name)) and name not in _registered:
                _registered.add(name)  # Defining an operator looks it up.
                _define(name, match[1], int(match[2]))
        return vars(self).get(name) or super().__getattr__(name)


_namespace = _Namespace(_NAMESPACE)
setattr(torch.ops, _NAMESPACE, _namespace)

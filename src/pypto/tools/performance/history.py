"""What a kernel's traces say of it: its dialect, and why it was compiled again."""

import reprlib
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from pypto.compat import dialect
from pypto.frontend.jit.guards.builder import Identity
from pypto.frontend.jit.guards.plain import MISSING
from pypto.ir import tile as ir
from pypto.language.interface import Parameter
from pypto.passes.tile.aliasing import Pattern
from pypto.passes.tile.strides import Step
from pypto.runtime import recorded
from pypto.runtime.hooks import Tracing
from pypto.runtime.jit import JitCallableWrapper

_COMPARED = 64  # of a function's latest traces
_STEPS = {Step.DENSE: "dense", Step.GIVEN: "any", Step.UNIT: "1"}


class _Fact(NamedTuple):
    identity: object
    text: str
    value: Any


_Facts = dict[str, _Fact]


class History:
    """The traces in a block. Those before it are known for as long as their kernels are kept."""

    def __init__(self) -> None:
        self._earlier: dict[object, list[Tracing]] = {}  # by the source
        self._seen: dict[ir.Function, tuple[Tracing, list[Tracing]]] = {}
        self._patterns: dict[ir.Function, Pattern] = {}

    def add(self, tracing: Tracing) -> None:
        source, function = tracing.source, tracing.traced.function
        earlier = self._earlier.get(source) or [x for x in _kept() if x.source == source]
        self._seen[function] = tracing, earlier
        self._earlier[source] = [*earlier[1 - _COMPARED :], tracing]

    def notes(self, function: ir.Function, pattern: Pattern) -> Iterator[str]:
        """On compiling `function` for this pattern."""
        kept = next((x for x in _kept() if x.traced.function is function), None)
        tracing, earlier = self._seen.get(function, (kept, []))
        traces = [tracing.traced] if tracing else [x.traced for x in recorded.kernels.values()]
        yield from (f"dialect: {x.dialect}" for x in traces if x.function is function and x.dialect)
        if (first := self._patterns.setdefault(function, pattern)) != pattern:
            kinds = _prepacked, _strided, _aliases
            states = [(say(function, pattern), say(function, first)) for say in kinds]
            now, before = next((x for x in states if x[0] != x[1]), states[-1])
            yield f"compiled again: {now}; before, {before}"
        elif tracing and earlier:
            yield from (f"compiled again: {reason}" for reason in _reasons(tracing, earlier))
        if tracing and tracing.guards.reason:
            yield f"traced at each launch: {tracing.guards.reason}"


def _kept() -> list[Tracing]:
    return [entry.tracing for entry in list(JitCallableWrapper._kernel_module_cache.values())]


def _reasons(tracing: Tracing, earlier: list[Tracing]) -> list[str]:
    """How it differs from the most similar of the earlier traces."""
    facts = _facts(tracing)
    changes = min((_changes(_facts(old), facts) for old in reversed(earlier)), key=len)
    otherwise = "the function was defined again, or its kernel had been forgotten"
    return changes or [tracing.guards.reason or otherwise]


def _facts(tracing: Tracing) -> _Facts:
    facts = {f"argument {name}": _fact(value) for name, value in tracing.parameters.items()}
    for key, value in tracing.settings.items():
        facts |= {} if key[0] == dialect.EVIDENCE else {f"option {'.'.join(key)}": _fact(value)}
    for key, value in tracing.defaults.items():
        facts[f"the default of {'.'.join(key)}"] = _fact(value)
    stretched = [str(x.size) for x in tracing.traced.interface.broadcasts if x.is_stretched]
    text = ", ".join(stretched) or "no dynamic axis"
    facts["what is broadcast"] = _Fact(text, text, None)
    return facts | {name: _fact(value) for name, value in tracing.guards.expected.items()}


def _fact(value: Any) -> _Fact:
    if isinstance(value, Identity):
        return _Fact(value, "", value)
    if isinstance(value, Parameter):
        shape = ", ".join("?" if size is None else str(size) for size in value.shape)
        text = f"{value.dtype.name}[{shape}]" + " NZ" * value.format.name.endswith("NZ")
        return _Fact(value, text, value)
    return _Fact(repr(value), "unset" if value is MISSING else reprlib.repr(value), value)


def _changes(old: _Facts, new: _Facts) -> list[str]:
    found, unset = [], _Fact(None, "unset", None)
    for name in old | new:
        before, now = old.get(name, unset), new.get(name, unset)
        # What only one of the traces happened to read is an effect, not a cause.
        is_read_by_one = None in (before.identity, now.identity) and not name.startswith("option")
        if before.identity == now.identity or is_read_by_one:
            continue
        is_shown = before.text and now.text and before.text != now.text
        text = f"{name} was {before.text}, and is {now.text}" if is_shown else f"{name} has changed"
        found.append(text + _advice(before.value, now.value))
    return found


def _advice(before: object, now: object) -> str:
    if isinstance(before, Parameter) and isinstance(now, Parameter):
        axes = [k for k, (a, b) in enumerate(zip(before.shape, now.shape)) if a != b]
        if axes and len(before.shape) == len(now.shape):
            return f" (annotating axis {axes[0]} as pypto.DYNAMIC would allow any size)"
    return ""


def _prepacked(function: ir.Function, pattern: Pattern) -> str:
    names = [function.params[k].buffer.name for k in pattern.constants]
    return f"{' and '.join(names) or 'nothing'} {'are' if names[1:] else 'is'} prepacked"


def _strided(function: ir.Function, pattern: Pattern) -> str:
    texts = [
        f"{ref.buffer.name} has the strides [{', '.join(_STEPS[x] for x in spacing.steps)}]"
        for ref, spacing in zip(function.params, pattern.spacings)
        if spacing
    ]
    return ", ".join(texts) or "all arguments are contiguous"


def _aliases(function: ir.Function, pattern: Pattern) -> str:
    groups = defaultdict(list)
    for ref, group in zip(function.params, pattern.groups):
        groups[group].append(ref.buffer.name)
    ragged = {group for group, leader in zip(pattern.groups, pattern.leaders) if group != leader}
    texts = [
        f"{' and '.join(names)} {'overlap' if group in ragged else 'are the same memory'}"
        for group, names in groups.items()
        if len(names) > 1
    ]
    return ", ".join(texts) or "no arguments share memory"

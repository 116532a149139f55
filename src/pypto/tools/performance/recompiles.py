"""Says why a kernel was compiled again."""

import inspect
import reprlib
from collections import defaultdict
from typing import Any, NamedTuple

from pypto.compat import dialect
from pypto.frontend.jit.guards.builder import Identity
from pypto.frontend.jit.guards.plain import MISSING
from pypto.ir import tile as ir
from pypto.language import options
from pypto.language.interface import Parameter
from pypto.passes.tile.aliasing import Pattern
from pypto.runtime.hooks import Tracing
from pypto.tools.terminal import printable

_COMPARED = 64  # of a function's latest traces


class _Fact(NamedTuple):
    identity: object
    text: str
    value: Any


_Facts = dict[str, _Fact]


class History:
    def __init__(self) -> None:
        self._facts: dict[object, list[_Facts]] = defaultdict(list)
        self._reasons: dict[ir.Function, list[str]] = {}
        self._unguarded: dict[ir.Function, str] = {}
        self._patterns: dict[ir.Function, Pattern] = {}

    def traced(self, tracing: Tracing) -> None:
        """Compares it with the most similar of the same source's earlier traces."""
        body = inspect.unwrap(tracing.function)
        earlier, facts = self._facts[getattr(body, "__code__", id(body))], _facts(tracing)
        if reason := tracing.guards.reason:
            self._unguarded[tracing.traced.function] = printable(reason)
        if earlier:
            changes = min((_changes(old, facts) for old in reversed(earlier)), key=len)
            self._reasons[tracing.traced.function] = changes or [
                printable(reason)
                or "the function was defined again, or its kernel had been forgotten"
            ]
        earlier[:] = *earlier[1 - _COMPARED :], facts

    def why_unguarded(self, function: ir.Function) -> str:
        """Why the kernel is traced at each launch, if it is."""
        return self._unguarded.get(function, "")

    def reasons(self, function: ir.Function, pattern: Pattern) -> list[str]:
        """For compiling `function` now. There are none the first time."""
        if (first := self._patterns.setdefault(function, pattern)) == pattern:
            return self._reasons.get(function, [])
        describe = _aliases if first.constants == pattern.constants else _prepacked
        return [f"{describe(function, pattern)}; before, {describe(function, first)}"]


def _facts(tracing: Tracing) -> _Facts:
    facts = {f"argument {name}": _fact(value) for name, value in tracing.parameters.items()}
    for key, value in tracing.settings.items():
        facts |= {} if key[0] == dialect.EVIDENCE else {f"option {'.'.join(key)}": _fact(value)}
    for key, value in options.defaults.items():
        facts[f"the default of {'.'.join(key)}"] = _fact(value)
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
        found.append(printable(text) + _advice(before.value, now.value))
    return found


def _advice(before: object, now: object) -> str:
    if isinstance(before, Parameter) and isinstance(now, Parameter):
        axes = [k for k, (a, b) in enumerate(zip(before.shape, now.shape)) if a != b]
        if axes and len(before.shape) == len(now.shape):
            return f" (annotating axis {axes[0]} as pypto.DYNAMIC would allow any size)"
    return ""


def _prepacked(function: ir.Function, pattern: Pattern) -> str:
    names = [function.params[k].buffer.name for k in pattern.constants]
    return printable(f"{' and '.join(names) or 'nothing'} {'are' if names[1:] else 'is'} prepacked")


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
    return printable(", ".join(texts)) or "no arguments share memory"

"""What code that is not rewritten can read and change: the objects that it is given."""

from __future__ import annotations

import contextlib
import dis
import enum
import gc
import logging
import operator
from collections import OrderedDict
from collections.abc import Callable, ItemsView, Iterable, Iterator, KeysView, ValuesView
from types import (
    CellType,
    CodeType,
    FrameType,
    FunctionType,
    GeneratorType,
    MemberDescriptorType,
    ModuleType,
)
from typing import Any

import numpy as np
import torch

from pypto.frontend.jit import library
from pypto.frontend.jit.flow import places
from pypto.frontend.jit.flow.phis import Conflict, Phi
from pypto.frontend.jit.flow.places import UNBOUND, Element, Entry, Field, Place, Variable, Whole
from pypto.frontend.jit.rewriting import source
from pypto.language.floats import RunTimeFloat
from pypto.language.symbolic import SymbolicScalar
from pypto.language.symbolic_floats import SymbolicFloat
from pypto.language.tensor import Tensor

# Values of these types hold nothing that a kernel can assign.
ATOMS = frozenset(
    {int, float, bool, complex, str, bytes, range, slice, type(None), type(...)}
    | {Tensor, SymbolicScalar, SymbolicFloat, RunTimeFloat}
)
SIMPLE = (*ATOMS, enum.Enum)  # The same holds for their subclasses.
# A logger has state, but none that a kernel computes with.
_CLOSED = (
    *(*SIMPLE, Phi, Conflict, np.generic, logging.Logger),
    *(CodeType, FrameType, GeneratorType),
)

Change = tuple[Place, Any]  # a place that has changed, and what it held before


def objects(roots: Iterable[object], *, deep: bool = True) -> Iterator[Any]:
    """The objects among the roots, and the single places that a function among them names.

    The search enters an object only after it was yielded, so the caller may first resolve what
    that holds.
    """
    pending = [root for root in roots if type(root) not in ATOMS]
    seen: dict[int, object] = {}
    while pending:
        if type(value := pending.pop()) in library.PROXIES:
            with contextlib.suppress(ReferenceError):
                pending.append(library.referent(value))
        elif id(value) not in seen and not _is_closed(value):
            seen[id(value)] = value
            yield value
            parts = _parts(value) if deep else _own_containers(value)
            pending += [part for part in parts if type(part) not in ATOMS]


def _own_containers(value: Any) -> Iterable[object]:
    """The containers in which an object keeps its direct items and attributes."""
    if isinstance(value, KeysView | ValuesView | ItemsView):
        return [*gc.get_referents(value), getattr(value, "_mapping", None)]
    return [places.attributes(value), value.data if isinstance(value, places.WRAPPERS) else None]


def _is_closed(value: object) -> bool:
    if isinstance(value, FunctionType):
        code = value.__code__
        return source.is_rewritten(code) or source.is_library(code.co_filename)
    if isinstance(value, type | ModuleType):
        return bool(library.package(value))
    is_ours = str(type(value).__module__).startswith("pypto.") and not isinstance(value, Place)
    return is_ours or isinstance(value, _CLOSED)


def _parts(value: Any) -> Iterable[object]:
    if type(value) in (list, tuple):
        return value  # type: ignore[no-any-return]
    if isinstance(value, Place):
        # Of a class or a module, a function can reach only the attributes that it names.
        return [] if isinstance(held := value.get(), type | ModuleType) else [held]
    if isinstance(value, type | ModuleType):
        fields = (name for name, x in vars(value).items() if not (callable(x) or name[:2] == "__"))
        bases = value.__bases__ if isinstance(value, type) else ()
        return [*bases, *(places.own_attribute(value, name) for name in fields)]
    if isinstance(value, FunctionType):
        return [
            *named_by(value.__code__, value.__globals__, value.__closure__ or ()),
            value.__defaults__,
            value.__kwdefaults__,
        ]
    if isinstance(value, np.ndarray | torch.Tensor):
        return ()
    if type(value) is library.CACHED_FUNCTION:  # What it has cached is its own affair.
        return [value.__wrapped__]
    return [places.attributes(value), *gc.get_referents(value)]


def named_by(
    code: CodeType, scope: dict[str, Any], cells: Iterable[CellType] = ()
) -> Iterator[Place]:
    """The globals and closure variables of a function, and their attributes if they are closed."""
    names = dict.fromkeys(name for part in source.nested(code) for name in part.co_names)
    variables: list[Place] = [*map(Variable, cells, code.co_freevars)]
    instructions = (x for part in source.nested(code) for x in dis.get_instructions(part))
    used = dict.fromkeys(x.argval for x in instructions if x.opname.endswith("_GLOBAL"))
    variables += [Entry(scope, name, name) for name in used]
    for variable in variables:
        yield variable
        if isinstance(owner := variable.get(), type | ModuleType):
            fields = (places.own_attribute(owner, name) for name in names if name in vars(owner))
            yield from filter(None, fields)


def _fields(value: object) -> list[Place]:
    if isinstance(value, CellType):
        return [Variable(value, "(a closure variable)")]
    bases = (base for base in type(value).__mro__ if "__slots__" in vars(base))
    fields = (field for base in bases for field in vars(base).items())
    return [Field(value, name, name) for name, x in fields if type(x) is MemberDescriptorType]


def watch(value: Any) -> Callable[[], Iterator[Change]]:
    """Gives a function that says what has changed in one of the `objects` since now."""
    single = [value] if isinstance(value, Place) else _fields(value)
    olds = [place.get() for place in single]
    whole = places.whole_of(value)
    snapshot = whole.get() if whole else None
    # A tensor's storage does not show a change, but the view through which it is made does.
    view = Whole(value) if whole and type(whole.holder) is torch.UntypedStorage else None
    before = view.get() if view else snapshot
    items = dict(dict.items(value)) if isinstance(value, dict) else None
    elements = list(value) if isinstance(value, places.SEQUENCES) else None

    def changes() -> Iterator[Change]:
        if whole and (view or whole).get() != before:
            yield whole, snapshot
            if (moved := places.whole_of(value)) and moved.id != whole.id:
                yield moved, snapshot
        yield from ((place, old) for place, old in zip(single, olds) if place.get() is not old)
        if items is not None:
            yield from _changed_items(value, items)
        if elements is not None and not _are_same(value, elements):
            # Equal neighbours hide a shift, so every element counts as assigned.
            for index in range(max(len(value), len(elements))):
                yield Element(value, index), elements[index] if index < len(elements) else UNBOUND

    return changes


def _changed_items(holder: dict[Any, Any], old: dict[Any, Any]) -> Iterator[Change]:
    for key in old | dict(dict.items(holder)):
        if dict.get(holder, key, UNBOUND) is not (was := old.get(key, UNBOUND)):
            yield Entry(holder, key), was
    if isinstance(holder, OrderedDict) and holder.keys() == old.keys() and [*holder] != [*old]:
        yield Whole(holder), places.Snapshot(list(old))


def _are_same(now: Any, old: list[object]) -> bool:
    return len(now) == len(old) and all(map(operator.is_, now, old))

"""Calls of code that is not rewritten: builtins, libraries, and functions without source.

Such code can read and change only what it is given. So all of that counts as read, and is compared
before and after the call. For the common builtins we know that it is less.
"""

from __future__ import annotations

import copy
import functools
import io
import operator
from collections.abc import Callable, Sequence
from types import BuiltinMethodType
from typing import Any

import torch

from pypto.frontend.jit import library
from pypto.frontend.jit.flow import places
from pypto.frontend.jit.flow.state import State
from pypto.frontend.jit.guards.calls import is_generated_initialiser
from pypto.frontend.jit.library import Effect
from pypto.frontend.jit.structured import active
from pypto.language.unknown import refuse_unknown

# These read no place either, although guards treat them in other ways.
_BLIND = frozenset(map(id, (isinstance, issubclass, id, range)))
# These copy the direct items of their arguments.
_COPYING = frozenset(map(id, (dict, set, copy.copy)))
# These methods of a sequence read inside its items. Its others only move them.
_COMPARING = "sort", "index", "count", "remove"
# These methods pass on nothing of what their container held.
_INSERTING = "insert", "appendleft", "extendleft"
_WRITING = "add", "discard", "update", "append", "extend", "insert", "fill", "clear"


def unseen(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if (form := active()) is None:
        return function(*args, **kwargs)
    numbers = form.reads.numbers
    if any(map(numbers.is_open, (*args, *kwargs.values()))):
        if function is type or function is isinstance:
            return unseen(function, *map(numbers.original, args), **kwargs)
        if not kwargs and numbers.can_compute(function, args):
            return numbers.compute(function, *args)
        # Guards know of the calls that only move an object, but an int may be a count there.
        args = tuple(map(numbers.fix_int, args))
        kwargs = {name: numbers.fix_int(value) for name, value in kwargs.items()}
    values = [*args, *kwargs.values()]
    run = functools.partial(form.reads.call, function, args, kwargs)
    refuse_unknown(values)
    if not form.state.is_watching:
        return run()
    result = form.state.watch(_reach(form.state, function, values), run)
    is_new = _makes_new(function) and not any(result is value for value in values)
    return form.state.born(result) if is_new else result


def _reach(state: State, function: Any, values: Sequence[Any]) -> Sequence[object]:
    """Lets the call read what it may. Gives the objects that it may change."""
    effect = library.effect(function)
    receiver = library.receiver(function)
    if effect is Effect.NONE or id(function) in _BLIND or library.has_trivial_constructor(function):
        return [receiver] if isinstance(receiver, places.MEMORY_FILES) else []
    if effect is Effect.UNKNOWN and _is_torch_random(function):
        values = [*values, torch.default_generator]
    is_wrapper = type(receiver) in places.WRAPPERS and function.__name__[0] != "_"
    method = function.__name__ if is_wrapper or isinstance(function, BuiltinMethodType) else ""
    if function is operator.setitem and isinstance(values[0], places.FLAT):
        receiver, method, *values = values[0], "update", *values[1:]
    for iterator in filter(places.is_iterator, (receiver, *values)):
        state.consume(iterator)
    if method.startswith("read") and isinstance(receiver, io.IOBase):
        state.consume(receiver)
    if isinstance(receiver, places.FLAT) and method in _WRITING:
        state.escape(values)
        return [receiver]
    if function is vars or is_generated_initialiser(function):
        return state.escape(values[:1], deep=False)
    if effect is Effect.ITEMS or id(function) in _COPYING:
        state.escape(values, deep=False)
        return []
    is_container = is_wrapper or isinstance(receiver, (*places.SEQUENCES, dict))
    if is_container and method and method not in _COMPARING:
        state.escape(values, deep=False)
        only_writes = method in _INSERTING and not (is_wrapper or state.drops_elements(receiver))
        return [receiver] if only_writes else state.escape([receiver], deep=False)
    return state.escape([function, *values])


def _is_torch_random(function: Any) -> bool:
    name = getattr(function, "__name__", "")
    return library.package(function) == "torch" and library.is_random(name)


def _makes_new(function: Any) -> bool:
    """Whether the result is known to be a new object. Knowing that saves tracing a loop again."""
    if isinstance(function, type):
        return isinstance(function.__new__, BuiltinMethodType)
    name = function.__name__ if isinstance(function, BuiltinMethodType) else ""
    return name in ("sorted", "iter", "copy", "split", "__new__")

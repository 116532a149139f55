"""All that rewritten code calls. Outside a trace each hook does just what Python would."""

# ruff: noqa: F401
from __future__ import annotations

import contextlib
import functools
import importlib.util
import operator
import sys
from collections.abc import Callable
from typing import Any, TypeVar

from pypto.frontend.jit.hooks import models  # Importing it registers its stand-ins.
from pypto.frontend.jit.hooks.attributes import Attribute, attribute, mangled
from pypto.frontend.jit.hooks.callees import adapt, special
from pypto.frontend.jit.hooks.control import (
    asserted,
    boolean,
    both,
    branch,
    chain,
    choose,
    contents,
    depth,
    either,
    iterate,
    jump,
    negate,
    read,
    recovers,
    sent_on,
    yielded,
)
from pypto.frontend.jit.hooks.items import DICTS, Item, has_key, item, unpacked
from pypto.frontend.jit.hooks.names import Name, name
from pypto.frontend.jit.hooks.operators import equal, escaped, identical, is_none, operate, update
from pypto.frontend.jit.numbers import settled
from pypto.frontend.jit.structured import active
from pypto.ir.builder import user_position
from pypto.language import pitfalls
from pypto.language.symbolic import NotConcrete
from pypto.language.tensor import Tensor

T = TypeVar("T")

call = adapt
Error = Exception  # The user may have given that name another meaning.


def born(value: T) -> T:
    """Gives the object that a display, a comprehension or a class statement has just made."""
    form = active()
    return form.state.born(value) if form else value


def share(mention: Callable[[], Any]) -> None:
    """Notes the variables of a new frame that inner functions assign."""
    for cell in mention.__closure__ or ():
        born(cell)


def importing(module: str, *names: str) -> None:
    """Imports a module ahead of the statement that takes it, or these names from it."""
    if (form := active()) is None:
        return
    module = importlib.util.resolve_name(module, sys._getframe(1).f_globals.get("__package__"))
    try:
        top = __import__(module, fromlist=names)
    except Exception:
        form.reads.give_up(f"it fails to import {module}")
        raise
    form.reads.imported(module, names)
    if not names and top is not sys.modules[module]:
        form.reads.imported(module.partition(".")[0], ())


def key(value: T) -> T:
    """Gives a key of a dict or an element of a set, which Python is about to hash."""
    if form := active():
        form.reads.use_as_key(value)
    return value


def pattern(value: Callable[[], object]) -> None:
    """Notes a value that a `case` names. It need not exist, as an earlier case may match."""
    with contextlib.suppress(NameError, AttributeError):
        escaped(value())


def rebound(parameter: str, value: object) -> None:
    """Notes an assignment to a parameter's name, whose result the function never reads."""
    form = active()
    if form and sys._getframe(1).f_code is form.kernel and isinstance(value, Tensor):
        form.rebound.setdefault(parameter, (value, user_position()))


def supplied(role: str, *args: object) -> Any:
    """Calls one of the functions that a dialect has given the trace for a translated kernel."""
    form = active()
    assert form, "only a trace runs a translated kernel"
    return form.supplied[role](*args)


def contains(element: Any, container: Any) -> Any:
    """`element in container`."""
    if method := special(container, "__contains__"):
        return boolean(method(element))
    if type(container) in DICTS:
        return has_key(container, element)
    if form := active():
        form.state.escape([container, element])
        form.reads.contains(container, element)
        if type(container) in (list, tuple, set, frozenset):
            pitfalls.check_comparison(element, container)
    try:
        return element in container
    except NotConcrete:
        if not (form and isinstance(container, list | tuple)):
            raise
    return functools.reduce(operator.or_, (equal(element, x) for x in container))


class _Entered:
    """A context manager whose methods are the user's, in rewritten form."""

    def __init__(self, manager: Any) -> None:
        self._manager = manager

    def __enter__(self) -> Any:
        return call(self._manager.__enter__)()

    def __exit__(self, *raised: object) -> Any:
        return call(self._manager.__exit__)(*raised)


def entered(manager: Any) -> Any:
    """The context manager of a `with` statement."""
    is_users = special(manager, "__enter__") or special(manager, "__exit__")
    return _Entered(manager) if is_users else escaped(manager)

"""Decides what a call in a kernel really calls. The user's functions are rewritten on the way."""

from __future__ import annotations

import functools
import inspect
import operator
import sys
from collections.abc import Callable, Iterable
from types import BuiltinMethodType, CellType, FunctionType, MethodType, MethodWrapperType
from typing import Any

import torch

from pypto.error import FeError
from pypto.frontend.jit import library
from pypto.frontend.jit.flow import given, places
from pypto.frontend.jit.hooks.unseen import unseen
from pypto.frontend.jit.rewriting import source
from pypto.frontend.jit.rewriting.rewrite import HOOKS
from pypto.frontend.jit.structured import Structured, active
from pypto.ir.builder import PACKAGE_DIR
from pypto.language import floats
from pypto.language.element import Element
from pypto.language.tensor import Tensor
from pypto.language.unknown import refuse_unknown

Callee = Callable[..., Any]

# Stand-ins for the builtins, and for the methods of containers, that would hide an access.
FUNCTIONS: dict[int, Callee] = {}  # by the id of the builtin
METHODS: dict[tuple[type, str], Callee] = {}

# The functions of these packages keep no number for later, so they can take a `RunTimeFloat`.
_COMPUTING = "pypto.language.ops", "pypto.language.pytorch"
# These look at their caller's frame, so they must be called from it.
_INTROSPECTIVE = frozenset(map(id, (super, locals, globals, eval, exec, sys._getframe)))
# A weak proxy's special methods apply these functions to the object behind it.
_FORWARDED: dict[str, Callee] = {
    "__getattribute__": getattr,
    "__setattr__": setattr,
    "__delattr__": delattr,
    "__getitem__": operator.getitem,
    "__setitem__": operator.setitem,
    "__delitem__": operator.delitem,
    "__len__": len,
}


def adapt(callee: Any) -> Any:
    """What to call in the place of `callee`."""
    if (form := active()) is None:
        return callee
    if isinstance(callee, FunctionType):
        if callee not in form.adapted:
            form.adapted[callee] = _function(form, callee)
        return form.adapted[callee]
    if isinstance(callee, MethodType):
        if is_users(callee.__func__) or _is_ours(callee.__func__) or _wraps(callee.__func__):
            return functools.partial(adapt(callee.__func__), callee.__self__)
    elif type(callee) is functools.partial:
        return functools.partial(adapt(callee.func), *callee.args, **callee.keywords)
    if stand_in := FUNCTIONS.get(id(callee)):
        return stand_in
    if id(callee) in _INTROSPECTIVE:
        if callee is not super and callee is not globals:
            form.reads.give_up(f"it calls {callee.__name__}")
        return callee
    if _is_sink(callee):
        return _sink(form, callee)
    if isinstance(callee, BuiltinMethodType | MethodWrapperType | MethodType):
        kind = tuple if isinstance(callee.__self__, tuple) else type(callee.__self__)
        if stand_in := METHODS.get((kind, getattr(callee, "__name__", ""))):
            return functools.partial(stand_in, callee.__self__)
        return functools.partial(unseen, callee)
    return special(callee, "__call__") or _object(form, callee)


def special(owner: object, name: str) -> Callee | None:
    """The special method that Python would call, if it is the user's, adapted and bound."""
    kind = type(owner)
    if kind in given.ATOMS or not kind.__flags__ & library.HEAP_TYPE:
        return _forwarded(owner, name) if kind in library.PROXIES else None
    if not is_users(method := places.class_attribute(kind, name)) and not (
        name in library.ATTRIBUTE_METHODS and library.is_borrowed(method, name)
    ):
        return None
    if form := active():
        form.reads.attribute(type(owner), name, method)
    return functools.partial(adapt(method), owner)


def _forwarded(proxy: object, name: str) -> Callee | None:
    if name not in _FORWARDED or (form := active()) is None:
        return None
    return functools.partial(adapt(_FORWARDED[name]), form.reads.referent(proxy))


def is_users(function: object) -> bool:
    """Whether it is a Python function that belongs to no library, and so is to be rewritten."""
    if not isinstance(function, FunctionType):
        return False
    return not source.is_library(function.__code__.co_filename)


def _is_ours(function: object) -> bool:
    if isinstance(function, FunctionType):
        return function.__code__.co_filename.startswith(PACKAGE_DIR)
    return str(getattr(function, "__module__", "")).startswith("pypto.")


def _is_sink(callee: object) -> bool:
    return library.effect(callee) is library.Effect.SINK


def _sink(form: Structured, function: Callee) -> Callee:
    """What a kernel shows it must show again for other numbers."""
    if form.is_quiet:
        return _silent
    if function is print:
        return functools.partial(_print, form)
    form.reads.numbers.fix_all()  # The others look at their caller, so no hook can come between.
    return function


def _print(form: Structured, /, *args: Any, **kwargs: Any) -> None:
    if form.reads.numbers:
        form.reads.escapes.guard(args, only_own=True)
    print(*args, **kwargs)


def _silent(*args: object, **kwargs: object) -> None:
    """Stands for `print` and its like in a trace that must show nothing."""


def _wraps(function: object) -> bool:
    """Whether a library's decorator has made it round one of the user's functions."""
    if not isinstance(function, FunctionType):
        return False
    inner = getattr(function, "__wrapped__", None)
    if not (is_users(inner) or _wraps(inner)):
        return False
    return any(places.Variable(cell, "").get() is inner for cell in function.__closure__ or ())


def _function(form: Structured, function: FunctionType) -> Callee:
    code, closure = function.__code__, function.__closure__ or ()
    if source.is_rewritten(code):
        made = function
    elif is_users(function) and (found := form.sources.get(function) or source.find(function)):
        form.reads.function(function)
        named = {HOOKS: _hooks(), **dict(zip(code.co_freevars, closure))}
        cells = [named.get(name) or CellType() for name in found.rewritten.co_freevars]
        made = _like(function, found.rewritten, cells)
    elif not is_users(function) and _wraps(function):
        # The decorator must call the rewritten form of the function that it wraps.
        inner = function.__wrapped__  # type: ignore[attr-defined]
        held = (places.Variable(cell, "").get() for cell in closure)
        cells = [CellType(adapt(inner)) if x is inner else cell for x, cell in zip(held, closure)]
        made = _like(function, code, cells)
    elif _is_ours(function):
        return functools.partial(_operation, form, function)
    elif _is_sink(function):
        return _sink(form, function)
    else:
        form.sourceless += [code] if is_users(function) else []
        return FUNCTIONS.get(id(function)) or functools.partial(unseen, function)
    if code.co_flags & inspect.CO_GENERATOR:
        return lambda *args, **kwargs: form.state.born(made(*args, **kwargs))
    return made


def _like(function: FunctionType, code: Any, cells: Iterable[CellType]) -> FunctionType:
    made = FunctionType(code, function.__globals__, None, function.__defaults__, tuple(cells))
    made.__kwdefaults__ = function.__kwdefaults__
    return made


@functools.cache
def _hooks() -> CellType:
    return CellType(sys.modules[str(__package__)])


def operand(form: Structured, value: Any) -> Any:
    """What an operation on tensors gets for a value, which may be an open number."""
    return form.reads.numbers.fix(floats.lent(value))


def _operation(form: Structured, function: Callee, /, *args: Any, **kwargs: Any) -> Any:
    """Calls a function of the language, which reads its arguments and changes none."""
    if form.reads.numbers:
        computes = function is Element or function.__module__.startswith(_COMPUTING)
        take = functools.partial(operand, form) if computes else form.reads.numbers.fix
        args, kwargs = tuple(map(take, args)), {name: take(x) for name, x in kwargs.items()}
    values = [x for x in (*args, *kwargs.values()) if not isinstance(x, given.SIMPLE)]
    refuse_unknown([*args, *kwargs.values()])
    if values:
        form.state.escape(values)
        form.reads.escape(values)
    result = function(*args, **kwargs)
    return form.state.born(result) if type(result) is list else result


def _object(form: Structured, callee: Any) -> Callee:
    kind = type(callee)
    if isinstance(callee, type):
        if _is_ours(callee):
            return functools.partial(_operation, form, callee)
        initialiser = places.class_attribute(callee, "__init__")
        if kind.__call__ is type.__call__ and is_users(initialiser):
            return functools.partial(_construct, form, callee)
    elif str(kind.__module__).startswith("pypto."):
        return callee  # type: ignore[no-any-return]
    elif kind is library.CACHED_FUNCTION:
        return functools.partial(_cached, form, callee)
    elif stand_in := METHODS.get((kind, "__call__")):
        return functools.partial(stand_in, callee)
    elif kind.__call__ is torch.nn.Module.__call__:
        return functools.partial(FUNCTIONS[id(torch.nn.Module.__call__)], callee)
    return functools.partial(unseen, callee)


def _construct(form: Structured, cls: Any, /, *args: Any, **kwargs: Any) -> Any:
    if cls.__new__ is object.__new__:
        made = form.state.born(object.__new__(cls))
    else:
        made = adapt(cls.__new__)(cls, *args, **kwargs)
    if isinstance(made, cls) and (initialise := special(made, "__init__")):
        initialise(*args, **kwargs)
    return made


def _cached(form: Structured, function: Callee, /, *args: Any, **kwargs: Any) -> Any:
    """Calls a cached function, which may give a tensor that it has computed on another path."""
    result = unseen(function, *args, **kwargs)
    for tensor in result if isinstance(result, tuple | list) else [result]:
        if isinstance(tensor, Tensor) and not tensor._handle.cell.home.block.encloses(form.block):
            text = "this cached function gives a tensor that it made inside another loop or branch"
            raise FeError(ValueError(f"{text}\nhelp: call it once before those, or drop the cache"))
    return result

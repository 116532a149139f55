"""Stand-ins for the builtins and methods that would hide an access or a call from the hooks."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import operator
from collections import OrderedDict, UserDict, defaultdict, deque
from collections.abc import Callable, Iterator
from types import GeneratorType
from typing import Any, TypeVar

import torch

from pypto.error import FeError
from pypto.frontend.jit import library
from pypto.frontend.jit.flow import places, records
from pypto.frontend.jit.flow.phis import Stale
from pypto.frontend.jit.flow.places import UNBOUND
from pypto.frontend.jit.guards.open_numbers import is_number
from pypto.frontend.jit.hooks import attributes, control, items
from pypto.frontend.jit.hooks.attributes import Attribute
from pypto.frontend.jit.hooks.callees import FUNCTIONS, METHODS, adapt, special
from pypto.frontend.jit.hooks.items import DICTS, Item
from pypto.frontend.jit.hooks.unseen import unseen
from pypto.frontend.jit.rewriting import source
from pypto.frontend.jit.structured import Structured, active
from pypto.language import arithmetic
from pypto.language.control import Iterations
from pypto.language.symbolic import SymbolicScalar

F = TypeVar("F", bound=Callable[..., Any])


def _models(original: object) -> Callable[[F], F]:
    def register(model: F) -> F:
        FUNCTIONS[id(original)] = model
        return model

    return register


def _models_method(name: str, *kinds: type) -> Callable[[F], F]:
    def register(model: F) -> F:
        METHODS.update({(kind, name): model for kind in kinds})
        return model

    return register


def _form() -> Structured:
    form = active()
    assert form, "only a trace hands out these stand-ins"
    return form


# Scalars


def _extreme(
    builtin: Callable[..., Any], symbolic: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    values = list(control.iterate(args[0])) if len(args) == 1 else args
    if not kwargs and any(isinstance(item, SymbolicScalar) for item in values):
        return functools.reduce(symbolic, values)
    if not kwargs and len(values) > 1 and all(map(is_number, values)):
        return _form().reads.numbers.compute(builtin, *values)
    return unseen(builtin, *([values] if args else []), **kwargs)


_models(min)(functools.partial(_extreme, min, arithmetic.min))
_models(max)(functools.partial(_extreme, max, arithmetic.max))


@_models(bool)
def _bool(value: object = False) -> Any:
    return control.boolean(value)


def _quantified(decisive: bool, iterable: Any, /) -> Any:
    """`any` or `all`. The items after a run-time one are evaluated only where Python would."""
    items = iter(control.iterate(iterable))

    def rest() -> Any:
        if places.is_iterator(iterable):
            _form().state.consume(iterable)
        for test in map(control.boolean, items):
            if isinstance(test, SymbolicScalar):
                return (control.either if decisive else control.both)(test, rest)
            if test is decisive:
                return decisive
        return not decisive

    return rest()


_models(any)(functools.partial(_quantified, True))
_models(all)(functools.partial(_quantified, False))


@_models(len)
def _len(value: Any) -> Any:
    if method := special(value, "__len__"):
        return method()
    if not isinstance(value, control.CONTAINERS):
        return unseen(len, value)
    _form().reads.length(value)
    _form().state.read_keys(value)
    return len(value)


# Iterators. Python's own would count how often a run-time loop's body is traced.


def _may_run_a_loop(iterable: object) -> bool:
    if isinstance(iterable, GeneratorType):
        return source.is_rewritten(iterable.gi_code) or iterable.gi_code.co_filename == __file__
    return isinstance(iterable, Iterations) or special(iterable, "__iter__") is not None


def _nothing() -> None:
    """The `mention` for the loops below, which assign no variables of the user's."""


@_models(iter)
def _iter(iterable: Any, *sentinel: Any) -> Any:
    if not isinstance(iterable, Iterations):
        return unseen(iter, iterable, *sentinel)
    return _form().state.born(control.yielded(x) for x in control.iterate(iterable, _nothing))


@_models(enumerate)
def _enumerate(iterable: Any, start: Any = 0) -> Any:
    if isinstance(iterable, Iterations):
        return iterable.enumerated(start)
    if not _may_run_a_loop(iterable):
        return unseen(enumerate, iterable, start)
    return _form().state.born(_counted(iterable, start))


def _counted(iterable: Any, start: Any) -> Iterator[Any]:
    form = _form()
    count, depth = Item(form.state.born({"count": start}), "count"), form.depth
    for item in control.iterate(iterable, _nothing):
        if form.replays and form.depth > depth:
            raise FeError(
                SyntaxError("where loops carry nothing, enumerate cannot count a generator's trips")
            )
        yield control.yielded((count.get(), item))
        count[...] = count.get() + 1


@_models(map)
def _map(function: Any, *iterables: Any, **kwargs: Any) -> Any:
    if len(iterables) != 1 or kwargs:
        return map(adapt(function), *map(control.contents, iterables), **kwargs)
    values = control.iterate(iterables[0], _nothing)
    return _form().state.born(control.yielded(adapt(function)(item)) for item in values)


@_models(functools.reduce)
def _reduce(function: Any, iterable: Any, *initial: Any) -> Any:
    return functools.reduce(adapt(function), control.iterate(iterable), *initial)


@_models_method("callback", contextlib.ExitStack)
def _callback(stack: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    unseen(stack.callback, adapt(function), *args, **kwargs)
    return function


# Attributes


@_models(getattr)
def _getattr(owner: Any, name: str, default: Any = UNBOUND) -> Any:
    if default is UNBOUND:
        return attributes.attribute(owner, name)
    if (exists := attributes.attribute_exists(owner, name)) is not None:
        return control.choose(exists, lambda: attributes.attribute(owner, name), lambda: default)
    try:
        return attributes.attribute(owner, name)
    except AttributeError:
        return default


@_models(hasattr)
def _hasattr(owner: Any, name: str) -> Any:
    if (exists := attributes.attribute_exists(owner, name)) is not None:
        return exists
    return _getattr(owner, name, missing := object()) is not missing


@_models(setattr)
def _setattr(owner: Any, name: str, value: Any) -> None:
    Attribute(owner, name)[...] = value


@_models(delattr)
def _delattr(owner: Any, name: str) -> None:
    del Attribute(owner, name)[...]


@_models_method("__call__", operator.attrgetter)
def _get_attributes(getter: Any, owner: Any) -> Any:
    paths = (path.split(".") for path in getter.__reduce__()[1])
    _form().reads.escape(getter)
    values = tuple(functools.reduce(attributes.attribute, path, owner) for path in paths)
    return values if len(values) > 1 else values[0]


# Copies of records, which take a stale field along without looking at it.


def _stale_fields(record: object) -> dict[str, Stale]:
    return {k: x for k, x in (records.fields(record) or {}).items() if isinstance(x, Stale)}


@_models(dataclasses.replace)
def _replace(original: Any, /, **changes: Any) -> Any:
    stale = _stale_fields(original)
    for name in (x.name for x in dataclasses.fields(original) if x.init and x.name not in changes):
        changes[name] = stale[name] if name in stale else attributes.attribute(original, name)
    return adapt(unseen(type, original))(**changes)


def _copied(copier: Callable[..., Any], record: Any, /, **changes: Any) -> Any:
    if not _stale_fields(record):
        return unseen(copier, record, **changes)
    _form().state.escape([record], deep=False, copies=True)
    return _form().state.born(_form().reads.call(copier, [record], changes))


_models(copy.copy)(functools.partial(_copied, copy.copy))


@_models_method("_replace", tuple)
def _replace_items(record: Any, /, **changes: Any) -> Any:
    return _copied(type(record)._replace, record, **changes)


# Modules


@_models(torch.nn.Module.__call__)
def _call_module(module: Any, /, *args: Any, **kwargs: Any) -> Any:
    def has_hooks(owner: object, prefix: str) -> bool:
        names = f"{prefix}_forward_hooks", f"{prefix}_forward_pre_hooks"
        return any(control.truth(attributes.attribute(owner, name)) for name in names)

    reads, registry = _form().reads, torch.nn.modules.module
    reads.imported(registry.__name__, ())
    if has_hooks(registry, "_global"):
        reads.give_up("torch has hooks for all modules")
    if has_hooks(registry, "_global") or has_hooks(module, ""):
        return unseen(module, *args, **kwargs)
    forward = attributes.attribute(module, "forward")
    if getattr(forward, "__func__", None) is not torch.nn.Sequential.forward:
        return adapt(forward)(*args, **kwargs)
    layers = attributes.attribute(forward.__self__, "_modules")
    (value,) = (*args, *kwargs.values())
    for key in control.iterate(layers):
        value = adapt(items.item(layers, key))(value)
    return value


# Items

_models(operator.getitem)(items.item)


@_models(operator.setitem)
def _setitem(container: Any, key: Any, value: Any) -> None:
    Item(container, key)[...] = value


@_models(operator.delitem)
def _delitem(container: Any, key: Any) -> None:
    del Item(container, key)[...]


for _kind in (*DICTS, *places.SEQUENCES, *places.WRAPPERS):
    _models_method("__getitem__", _kind)(items.item)
    _models_method("__setitem__", _kind)(_setitem)
    _models_method("__delitem__", _kind)(_delitem)


# Methods of containers that touch only some of their places

_models_method("get", *DICTS)(items.get)


def _of_dict(name: str, container: Any, *args: Any) -> Any:
    """A method that is taken from `dict` itself, as in `__setattr__ = dict.__setitem__`."""
    method = getattr(dict, name)
    if library.is_container(container) and getattr(type(container), name, None) is method:
        return METHODS[dict, name](container, *args)
    return unseen(method, container, *args)


for _name in "__getitem__", "__setitem__", "__delitem__", "get":
    _models(getattr(dict, _name))(functools.partial(_of_dict, _name))


@_models_method("setdefault", *DICTS)
def _setdefault(container: Any, key: Any, default: Any = None) -> Any:
    return items.set_default(container, key, lambda: default)


@_models_method("pop", *DICTS)
def _pop(container: Any, key: Any, default: Any = UNBOUND) -> Any:
    def take() -> Any:
        value = items.entry(container, key)
        del Item(container, key)[...]
        return value

    exists = items.has_key(container, key)
    if default is UNBOUND and exists is False:
        raise KeyError(key)
    return take() if default is UNBOUND else control.choose(exists, take, lambda: default)


@_models_method("clear", *DICTS)
def _clear_items(container: Any) -> None:
    _form().reads.contents(container)
    _form().state.expose_all(container)
    for key in list(container):
        del Item(container, key)[...]


@_models_method("update", dict, OrderedDict, defaultdict, UserDict)  # A `Counter` adds instead.
def _update(container: Any, /, *args: Any, **kwargs: Any) -> None:
    # An iterable of pairs is unpacked one level deeper than a dict is.
    given = (control.contents(x, 1 if isinstance(x, dict) else 2) for x in args)
    for key, value in (dict(*given) | kwargs).items():
        Item(container, key)[...] = value


def _adding(name: str, container: Any, *args: Any) -> None:
    form, method = _form(), getattr(container, name)
    is_bounded = getattr(container, "maxlen", None) is not None
    if form.state.drops_elements(container) or (is_bounded and name == "extend"):
        unseen(method, *args)
        return
    args = tuple(form.reads.kept(container, x) for x in args)
    if name == "extend":
        args = tuple(list(control.iterate(added)) for added in args)
    form.state.extend(container, lambda: form.reads.call(method, args, {}))


for _name in "append", "extend":
    _models_method(_name, list, deque)(functools.partial(_adding, _name))


@_models_method("clear", list, deque, set)
def _clear(container: Any) -> None:
    form = _form()
    form.state.clear(container, lambda: form.reads.call(container.clear, (), {}))

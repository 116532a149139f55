"""The hooks for items. The user's `__getitem__` and its like run in rewritten form."""

from __future__ import annotations

import functools
import operator
from collections import Counter, OrderedDict, defaultdict
from typing import Any

from pypto.frontend.jit import library
from pypto.frontend.jit.flow import places
from pypto.frontend.jit.flow.places import UNBOUND, Element, Entry, Place
from pypto.frontend.jit.guards.plain import MISSING, is_plain
from pypto.frontend.jit.hooks import control
from pypto.frontend.jit.hooks.access import Reference, presence, read_first
from pypto.frontend.jit.hooks.callees import adapt, special
from pypto.frontend.jit.hooks.control import Thunk
from pypto.frontend.jit.hooks.unseen import unseen
from pypto.frontend.jit.structured import Structured, active
from pypto.language import floats
from pypto.language.tensor import Tensor
from pypto.language.unknown import refuse_unknown

DICTS = dict, OrderedDict, defaultdict, Counter


def item(container: Any, key: Any) -> Any:
    if (form := active()) is None:
        return container[key]
    key = form.reads.numbers.fix(key)
    if isinstance(container, Tensor):
        form.reads.escape(key)
        return container[key]
    refuse_unknown([key])
    if type(container) in places.WRAPPERS and type(key) is not slice:
        return item(_field(form, container, "data"), key)
    if method := special(container, "__getitem__"):
        return method(key)
    if type(container) in (defaultdict, Counter):
        return _item_or_default(form, container, key)
    return _plain_item(form, container, key)


def unpacked(value: Any) -> Any:
    """What Python is to unpack for `value`. Floats from outside stay open if read one by one."""
    form, kind = active(), type(value)
    if form and form.reads.outside.path(value) and library.is_container(value):
        numbers = form.reads.numbers
        if (kind is list or issubclass(kind, tuple)) and numbers.may_open_some(value):
            form.reads.length(value)
            return tuple(item(value, index) for index in range(len(value)))
        if kind is dict and numbers.may_open_some(value.values()) and is_plain(keys := (*value,)):
            form.state.read_keys(value)
            form.reads.outside.check_steady(value)
            form.reads.outside.repeat(tuple, [value], keys)
            return {key: item(value, key) for key in keys}
    return control.contents(value)


def _plain_item(form: Structured, container: Any, key: Any) -> Any:
    if (place := _item_place(form, container, key)) is None:
        is_sequence = isinstance(container, (tuple, *places.SEQUENCES))
        form.state.escape([container, key], deep=not is_sequence)

    def native() -> Any:
        value = MISSING
        try:
            value = container[key]
        finally:
            value = form.reads.item(container, key, value, opens=True)
        is_new = type(key) is slice and type(value) is list
        return form.state.born(value) if is_new else control.read(value)

    return read_first(form, [place] if place else [], native, (container, key, False))


def _item_place(form: Structured, container: Any, key: Any) -> Place | None:
    kind = type(container)
    if kind in DICTS or (isinstance(container, dict) and kind.__setitem__ is dict.__setitem__):
        return Entry(container, key)
    if isinstance(container, places.SEQUENCES) and hasattr(type(key), "__index__"):
        form.state.read_whole(container)
        index = operator.index(key)
        index += len(container) if index < 0 else 0
        return Element(container, index) if 0 <= index < len(container) else None
    return None


def _item_or_default(form: Structured, container: Any, key: Any) -> Any:
    if isinstance(container, Counter):
        return get(container, key, 0)
    factory = _field(form, container, "default_factory")
    return entry(container, key) if factory is None else set_default(container, key, adapt(factory))


def _field(form: Structured, container: object, name: str) -> Any:
    """An attribute through which a library's container does its work."""
    value = getattr(container, name)
    form.reads.attribute(container, name, value)
    return control.read(value)


class Item(Reference):
    __slots__ = ()

    def __init__(self, container: Any, key: Any) -> None:
        if type(container) in places.WRAPPERS and (form := active()):
            container = _field(form, container, "data")
        super().__init__(container, floats.watcher.get().fix(key))

    def get(self) -> Any:
        return item(self.holder, self.key)

    def place(self, form: Structured) -> Place | None:
        container = self.holder
        if any(special(container, name) for name in ("__getitem__", "__setitem__", "__delitem__")):
            return None
        return _item_place(form, container, self.key)

    def put(self, value: Any) -> None:
        if value is UNBOUND:
            del self.holder[self.key]
        else:
            self.holder[self.key] = value

    def put_by_code(self, value: Any) -> None:
        name, values = ("delitem", ()) if value is UNBOUND else ("setitem", (value,))
        native = functools.partial(unseen, getattr(operator, name), self.holder)
        (special(self.holder, f"__{name}__") or native)(self.key, *values)

    def __setitem__(self, _: object, value: Any) -> None:
        container, form = self.holder, active()
        if value is UNBOUND and isinstance(container, places.SEQUENCES):
            self.put_by_code(value)  # The later elements move up.
            return
        if type(container) is list and type(self.key) is slice and form:
            form.state.read_whole(container)
            indices, value = range(len(container))[self.key], list(control.iterate(value))
            if len(indices) == len(value):  # So the other elements stay where they are.
                for index, element in zip(indices, value):
                    Item(container, index)[...] = element
                return
        super().__setitem__(..., value)


# The methods of a dict that take one key, for which it may depend on the path whether it is there


def entry(container: Any, key: Any) -> Any:
    """`container[key]`, without a default."""
    form = active()
    return _plain_item(form, container, key) if form else container[key]


def has_key(container: Any, key: Any) -> Any:
    form = active()
    named = container, key, False
    if form and (exists := presence(form, [Entry(container, key)], named)) is not None:
        return exists
    if form and form.state.pending(Entry(container, key)) is None:
        form.reads.contains(container, key)
    return dict.__contains__(container, key)


def get(container: Any, key: Any, default: Any = None) -> Any:
    return control.choose(has_key(container, key), lambda: entry(container, key), lambda: default)


def set_default(container: Any, key: Any, make: Thunk) -> Any:
    def store() -> None:
        Item(container, key)[...] = make()

    control.choose(has_key(container, key), lambda: None, store)
    return entry(container, key)

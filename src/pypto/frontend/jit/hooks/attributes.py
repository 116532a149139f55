"""The hooks for attributes. The user's properties and descriptors run in rewritten form."""

from __future__ import annotations

import functools
from types import FunctionType, ModuleType
from typing import Any

import torch

from pypto.frontend.jit import library
from pypto.frontend.jit.flow import places
from pypto.frontend.jit.flow.places import UNBOUND, Field, Place
from pypto.frontend.jit.guards.plain import MISSING
from pypto.frontend.jit.hooks import control, items
from pypto.frontend.jit.hooks.access import OURS, Reference, presence, read_first
from pypto.frontend.jit.hooks.callees import adapt, is_users, special
from pypto.frontend.jit.hooks.control import Thunk
from pypto.frontend.jit.hooks.unseen import unseen
from pypto.frontend.jit.structured import Structured, active
from pypto.language.symbolic import SymbolicScalar

_REGISTERED = torch.nn.Module, torch.Tensor  # A torch module may move these to its registries.


def attribute(owner: Any, name: str) -> Any:
    if (form := active()) is None:
        return getattr(owner, name)
    if isinstance(owner, OURS):
        value = getattr(owner, name)
        return form.state.born(value) if type(value) is list else value  # A shape is a new list.
    if type(owner) is ModuleType and owner.__name__ == "pypto":  # Nobody assigns its attributes.
        return _stored_attribute(form, owner, name)
    if method := special(owner, "__getattribute__"):
        return method(name)
    descriptor = places.class_attribute(type(owner), name)
    if getter := _getter(form, owner, name, descriptor):
        form.reads.inherited(type(owner), name)
        return getter()
    if isinstance(descriptor, property):
        form.state.escape([owner])  # a library's property may read any of it
    native = functools.partial(_stored_attribute, form, owner, name)
    return read_first(form, _attribute_places(form, owner, name), native, (owner, name, True))


def _stored_attribute(form: Structured, owner: Any, name: str) -> Any:
    fallback = special(owner, "__getattr__")
    try:
        value = owner.__getattribute__(name) if fallback else getattr(owner, name)
    except AttributeError:
        form.reads.attribute(owner, name, MISSING)
        if fallback is None:
            raise
    else:
        return control.read(form.reads.attribute(owner, name, value, opens=True))
    return fallback(name)


def _getter(form: Structured, owner: object, name: str, descriptor: Any) -> Thunk | None:
    """The user's own code that computes the attribute, if there is any."""
    if isinstance(descriptor, property) and is_users(descriptor.fget):
        return functools.partial(adapt(descriptor.fget), owner)
    if isinstance(descriptor, FunctionType) or descriptor is UNBOUND:
        return None
    fields = places.attributes(owner)
    if isinstance(descriptor, functools.cached_property) and is_users(descriptor.func):
        compute = functools.partial(adapt(descriptor.func), owner)
        form.reads.attribute(owner, "__dict__", fields)
        return lambda: items.set_default(fields, name, compute)
    if not is_users(places.class_attribute(type(descriptor), "__get__")):
        return None
    if fields is not None and not hasattr(descriptor, "__set__"):
        form.reads.attribute(owner, "__dict__", fields)
        form.reads.contains(fields, name)
        if name in fields:
            return None
    return lambda: adapt(attribute(descriptor, "__get__"))(owner, type(owner))


def _attribute_places(form: Structured, owner: object, name: str) -> list[Place]:
    """The places in which Python looks for an attribute, in order."""
    if not form.state.is_watching:
        return []
    if isinstance(owner, type):
        return [Field(base, name, name) for base in owner.__mro__]
    own = places.own_attribute(owner, name)
    if isinstance(own, Field):
        return [own]
    if own is None and isinstance(owner, places.C_DATA):
        form.state.read_keys(owner)  # Its fields are parts of its memory.
    return [*([own] if own else []), *(Field(base, name, name) for base in type(owner).__mro__)]


def attribute_exists(owner: Any, name: str) -> SymbolicScalar | None:
    """Whether the object has the attribute, if that depends on the path."""
    if (form := active()) is None:
        return None
    owner = form.reads.referent(owner) if type(owner) in library.PROXIES else owner
    return presence(form, _attribute_places(form, owner, name), (owner, name, True))


def mangled(mention: FunctionType) -> str:
    """A private attribute's name, as the compiler has spelt it in the lambda."""
    return mention.__code__.co_names[0]


class Attribute(Reference):
    __slots__ = ()
    is_attribute = True

    def get(self) -> Any:
        return attribute(self.holder, self.key)

    def place(self, form: Structured) -> Place | None:
        owner = self.holder
        if special(owner, "__setattr__") or special(owner, "__delattr__"):
            return None
        return places.own_attribute(owner, self.key)

    def put(self, value: Any) -> None:
        if value is UNBOUND:
            delattr(self.holder, self.key)
        elif isinstance(value, _REGISTERED) and (form := active()):
            store = functools.partial(setattr, self.holder, self.key, value)
            form.state.watch(places.registries(self.holder), store)
        else:
            setattr(self.holder, self.key, value)

    def put_by_code(self, value: Any) -> None:
        owner, name, form = self.holder, self.key, active()
        if value is UNBOUND:
            (special(owner, "__delattr__") or functools.partial(unseen, delattr, owner))(name)
            return
        if method := special(owner, "__setattr__"):
            method(name, value)
            return
        descriptor = form and form.reads.inherited(type(owner), name)
        if isinstance(descriptor, property) and is_users(descriptor.fset):
            adapt(descriptor.fset)(owner, value)
        elif method := special(descriptor, "__set__"):
            method(owner, value)
        else:
            unseen(setattr, owner, name, value)

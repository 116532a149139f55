"""The hooks through which rewritten code reads and assigns globals, attributes and items.

Each access is told to two observers. `Reads` makes the guards from it, and `State` follows it
through run-time control flow. A store is spelt `Reference(...)[...] = value`, which is a valid
target in any statement.
"""

from __future__ import annotations

import abc
import functools
import operator
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Sequence
from types import FunctionType, ModuleType
from typing import Any

from pypto.frontend.jit import control, operators, places
from pypto.frontend.jit.callees import adapt, is_users, special
from pypto.frontend.jit.numbers import settled
from pypto.frontend.jit.phis import Conflict, Phi, Presence, sample_of
from pypto.frontend.jit.places import UNBOUND, Element, Entry, Field, Place, Variable
from pypto.frontend.jit.reads import MISSING
from pypto.frontend.jit.structured import Structured, active
from pypto.frontend.jit.unseen import unseen
from pypto.language.symbolic import SymbolicScalar
from pypto.language.tensor import Tensor
from pypto.language.unknown import refuse_unknown

Thunk = Callable[[], Any]
Named = tuple[
    Any, Any, bool
]  # how `Reads` names a place: a holder, a key, and if that is an attribute

DICTS = dict, OrderedDict, defaultdict, Counter
_OURS = Tensor, SymbolicScalar


def _value(
    form: Structured, places: Sequence[Place], native: Thunk, named: Named | None = None
) -> Any:
    """Reads the first of the places that exists. `native` does so wherever none holds a phi."""
    for at, place in enumerate(places) if form.state.is_watching else ():
        form.state.expose(place.holder, place.key)
        if (phi := form.state.pending(place)) is not None:
            if named:
                _report_merged(form, named, place, phi, form.tests_for_none)
            return _merged_value(form, phi, places[at + 1 :])
        if place.get() is not UNBOUND:
            break
    return native()


def _report_merged(
    form: Structured, named: Named, place: Place, phi: Phi | Conflict, is_tested: bool
) -> None:
    """A tensor from before the trace cannot be merged, so only its presence may matter."""
    matters = is_tested or not isinstance(sample_of(phi), Tensor)
    holder, key, is_attribute = named
    holder = place.holder if isinstance(place, Field) else holder
    may_be_old = matters and not form.state.is_defined(place)
    form.reads.merged(holder, key, is_attribute, phi, may_be_old=may_be_old)


def _merged_value(form: Structured, phi: Phi | Conflict, defaults: Sequence[Place]) -> Any:
    """On the paths where an attribute does not exist, that of its class counts."""
    if isinstance(phi, Conflict) or form.tests_for_none:
        return control.read(phi)
    default = next((place for place in defaults if place.get() is not UNBOUND), None)
    if default and Presence.UNBOUND in phi.absences:
        return control.choose(_exists(phi), phi.read, lambda: _value(form, defaults, default.get))
    return phi.read([Presence.NONE, Presence.UNBOUND])


def _exists(phi: Phi) -> SymbolicScalar:
    return SymbolicScalar._of(phi.presence()) != int(Presence.UNBOUND)


def _presence(form: Structured, places: Sequence[Place], named: Named) -> SymbolicScalar | None:
    """Whether any of the places exists, if that depends on the path."""
    tests = []
    for place in places if form.state.is_watching else ():
        form.state.expose(place.holder, place.key)
        phi = form.state.pending(place)
        if isinstance(phi, Phi) and not (exists := _exists(phi)).is_concrete():
            _report_merged(form, named, place, phi, is_tested=True)
            tests.append(exists)
        elif isinstance(phi, Conflict):
            phi.refuse()
        elif place.get() is not UNBOUND:
            return None
    return functools.reduce(operator.or_, tests) if tests else None


class Reference(abc.ABC):
    """A target of an assignment."""

    __slots__ = ()

    @abc.abstractmethod
    def get(self) -> Any: ...

    @abc.abstractmethod
    def _place(self, form: Structured) -> Place | None:
        """Where the value is kept, unless some code decides that."""

    @abc.abstractmethod
    def _native(self) -> tuple[Callable[..., Any], Callable[..., Any], tuple[Any, ...]]:
        """The functions that assign and delete it, and their first arguments."""

    @abc.abstractmethod
    def _guarded(self) -> Named:
        """How `Reads` names it."""

    def __setitem__(self, _: object, value: Any) -> None:
        store, _, arguments = self._native()
        self._change(store, *arguments, value)

    def __delitem__(self, _: object) -> None:
        _, delete, arguments = self._native()
        self._change(delete, *arguments)

    def assign(self, value: Any) -> Any:
        self[...] = value
        return value

    def _change(self, function: Callable[..., Any], *arguments: Any) -> None:
        form = active()
        if form is None:
            function(*arguments)
        elif isinstance(arguments[0], _OURS):
            form.reads.escape(arguments)
            function(*arguments)
        elif (place := self._place(form)) is None:
            self._change_by_code(function, *arguments)
        else:
            form.reads.write(*self._guarded(), form.state.lifetime())
            old = form.state.get(place)
            if isinstance(place, Entry) and form.state.regions and function in _DELETIONS:
                keys = list(place.holder)
                place.followers = keys[keys.index(place.key) + 1 :] if old is not UNBOUND else []
            function(*arguments)
            form.state.wrote(place, old)

    def _change_by_code(self, function: Callable[..., Any], owner: Any, *arguments: Any) -> None:
        method = special(owner, _METHODS[function])
        if method:
            method(*arguments)
        else:
            unseen(function, owner, *arguments)

    def updating(self, operation: str) -> Callable[[Any], None]:
        """An augmented assignment: this reads the target, and the result takes the operand."""
        form = active()
        place = self._place(form) if form and not isinstance(self._guarded()[0], _OURS) else None
        old = form.state.get(place) if form and place else UNBOUND
        if not (form and place and operators.is_number_or_text(old)):
            value = self.get()
            return lambda other: self.__setitem__(..., operators.operate(operation, value, other))
        # A counter that the kernel never reads must neither make it stale nor be an error.
        form.reads.update(*self._guarded())
        is_followed = operators.is_followed(old)
        if is_followed:
            old = _value(form, [place], lambda: old)

        def update(other: Any) -> None:
            before = form.state.get(place)
            place.put(operators.update(operation, old, other))
            form.state.wrote(place, before, defines=is_followed)

        return update


_METHODS: dict[object, str] = {
    setattr: "__setattr__",
    delattr: "__delattr__",
    operator.setitem: "__setitem__",
    operator.delitem: "__delitem__",
}
_DELETIONS = delattr, operator.delitem


# Globals and closure variables, which a lambda names so that Python's compiler finds their scope


def name(mention: FunctionType) -> Any:
    if (form := active()) is None:
        return mention()
    place = _variable(mention)
    if form.state.is_watching:
        form.state.expose(place.holder, place.key)
        if (phi := form.state.pending(place)) is not None:
            _report_merged(form, (place.holder, place.name, False), place, phi, form.tests_for_none)
            return control.read(phi)
    value = MISSING
    try:
        value = mention()
    finally:
        form.reads.variable(place.holder, place.name, value)
    return control.read(value)


def _variable(mention: FunctionType) -> Place:
    code = mention.__code__
    if mention.__closure__:
        return Variable(mention.__closure__[0], code.co_freevars[0])
    return Entry(mention.__globals__, code.co_names[0], code.co_names[0])


class Name(Reference):
    __slots__ = ("_mention", "_variable")

    def __init__(self, mention: FunctionType) -> None:
        self._mention, self._variable = mention, _variable(mention)

    def get(self) -> Any:
        return name(self._mention)

    def _place(self, form: Structured) -> Place:
        return self._variable

    def _native(self) -> tuple[Callable[..., Any], Callable[..., Any], tuple[Any, ...]]:
        return _bind, _unbind, (self._variable,)

    def _guarded(self) -> Named:
        return self._variable.holder, self._variable.name, False


def _bind(variable: Place, value: Any) -> None:
    variable.put(settled(value))


def _unbind(variable: Place) -> None:
    if variable.get() is UNBOUND:
        raise NameError(f"name '{variable.name}' is not defined")
    variable.put(UNBOUND)


# Attributes


def attribute(owner: Any, name: str) -> Any:
    if (form := active()) is None:
        return getattr(owner, name)
    if isinstance(owner, _OURS):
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
    return _value(form, _attribute_places(form, owner, name), native, (owner, name, True))


def _stored_attribute(form: Structured, owner: Any, name: str) -> Any:
    fallback = special(owner, "__getattr__")
    try:
        value = owner.__getattribute__(name) if fallback else getattr(owner, name)
    except AttributeError:
        form.reads.attribute(owner, name, MISSING)
        if fallback is None:
            raise
    else:
        form.reads.attribute(owner, name, value)
        return control.read(value)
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
        return lambda: set_default(fields, name, compute)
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
    return [*([own] if own else []), *(Field(base, name, name) for base in type(owner).__mro__)]


def attribute_exists(owner: Any, name: str) -> SymbolicScalar | None:
    """Whether the object has the attribute, if that depends on the path."""
    form = active()
    named = owner, name, True
    return _presence(form, _attribute_places(form, owner, name), named) if form else None


def mangled(mention: FunctionType) -> str:
    """A private attribute's name, as the compiler has spelt it in the lambda."""
    return mention.__code__.co_names[0]


class Attribute(Reference):
    __slots__ = ("_name", "_owner")

    def __init__(self, owner: Any, name: str) -> None:
        self._owner, self._name = owner, name

    def get(self) -> Any:
        return attribute(self._owner, self._name)

    def _place(self, form: Structured) -> Place | None:
        owner = self._owner
        if special(owner, "__setattr__") or special(owner, "__delattr__"):
            return None
        return places.own_attribute(owner, self._name)

    def _native(self) -> tuple[Callable[..., Any], Callable[..., Any], tuple[Any, ...]]:
        return setattr, delattr, (self._owner, self._name)

    def _guarded(self) -> Named:
        return self._owner, self._name, True

    def _change_by_code(self, function: Callable[..., Any], owner: Any, *arguments: Any) -> None:
        descriptor, value = places.class_attribute(type(owner), self._name), arguments[1:]
        if function is setattr and not special(owner, "__setattr__"):
            if form := active():
                form.reads.inherited(type(owner), self._name)
            if isinstance(descriptor, property) and is_users(descriptor.fset):
                adapt(descriptor.fset)(owner, *value)
                return
            if method := special(descriptor, "__set__"):
                method(owner, *value)
                return
        super()._change_by_code(function, owner, *arguments)


# Items


def item(container: Any, key: Any) -> Any:
    if (form := active()) is None:
        return container[key]
    if isinstance(container, Tensor):
        form.reads.escape(key)
        return container[key]
    refuse_unknown([key])
    if type(container) in places.WRAPPERS and type(key) is not slice:
        return item(attribute(container, "data"), key)
    if method := special(container, "__getitem__"):
        return method(key)
    if type(container) in (defaultdict, Counter):
        return _item_or_default(container, key)
    return _plain_item(form, container, key)


def _plain_item(form: Structured, container: Any, key: Any) -> Any:
    if (place := _item_place(form, container, key)) is None:
        is_sequence = isinstance(container, (tuple, *places.SEQUENCES))
        form.state.escape([container, key], deep=not is_sequence)

    def native() -> Any:
        value = MISSING
        try:
            value = container[key]
        finally:
            form.reads.item(container, key, value)
        return (
            form.state.born(value)
            if type(key) is slice and type(value) is list
            else control.read(value)
        )

    return _value(form, [place] if place else [], native, (container, key, False))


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


def _item_or_default(container: Any, key: Any) -> Any:
    if isinstance(container, Counter):
        return get(container, key, 0)
    factory = attribute(container, "default_factory")
    return entry(container, key) if factory is None else set_default(container, key, adapt(factory))


class Item(Reference):
    __slots__ = ("_container", "_key")

    def __init__(self, container: Any, key: Any) -> None:
        is_wrapper = type(container) in places.WRAPPERS
        self._container, self._key = attribute(container, "data") if is_wrapper else container, key

    def get(self) -> Any:
        return item(self._container, self._key)

    def _place(self, form: Structured) -> Place | None:
        container = self._container
        if any(special(container, name) for name in ("__getitem__", "__setitem__", "__delitem__")):
            return None
        return _item_place(form, container, self._key)

    def _native(self) -> tuple[Callable[..., Any], Callable[..., Any], tuple[Any, ...]]:
        return operator.setitem, operator.delitem, (self._container, self._key)

    def _guarded(self) -> Named:
        return self._container, self._key, False

    def __setitem__(self, _: object, value: Any) -> None:
        container, key = self._container, self._key
        if type(container) is list and type(key) is slice and (form := active()):
            form.state.read_whole(container)
            indices, value = range(len(container))[key], list(control.iterate(value))
            if len(indices) == len(value):  # so the other elements stay where they are
                for index, element in zip(indices, value):
                    Item(container, index)[...] = element
                return
        super().__setitem__(..., value)

    def __delitem__(self, _: object) -> None:
        if isinstance(self._container, places.SEQUENCES):  # the later elements move up
            self._change_by_code(operator.delitem, self._container, self._key)
        else:
            super().__delitem__(...)


# The methods of a dict that take one key, for which it may depend on the path whether it is there


def entry(container: Any, key: Any) -> Any:
    """`container[key]`, without a default."""
    form = active()
    return _plain_item(form, container, key) if form else container[key]


def has_key(container: Any, key: Any) -> Any:
    form = active()
    if (
        form
        and (exists := _presence(form, [Entry(container, key)], (container, key, False)))
        is not None
    ):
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

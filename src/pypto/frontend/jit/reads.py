"""Turns what the hooks observe during one trace into the guards of that trace.

A read that rewritten code makes is guarded exactly. Code that is not rewritten is judged by what
`library.py` knows of it: guards cover all that it was given, or repeat the call. If neither is
enough, the kernel is traced again at each launch, which is slow but never stale.
"""

from __future__ import annotations

import collections
import inspect
import os
import sys
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from pypto.frontend.jit import library, plain
from pypto.frontend.jit.escapes import Escapes
from pypto.frontend.jit.guards import Guards
from pypto.frontend.jit.library import Effect
from pypto.frontend.jit.outside import Outside, is_mapping
from pypto.frontend.jit.plain import is_plain
from pypto.language.tensor import Tensor

MISSING = plain.MISSING

_BUILT_IN = (*library.SEQUENCES, *library.MAPPINGS)
# The items of these can be listed, and are the same objects each time.
_CONTAINERS = (
    *_BUILT_IN,
    collections.UserDict,
    collections.UserList,
    collections.ChainMap,
    type(os.environ),
    torch.nn.Sequential,
    torch.nn.ModuleList,
    torch.nn.ModuleDict,
    torch.nn.ParameterList,
    torch.nn.ParameterDict,
)
_PROTOCOL = "__iter__", "__next__", "__len__", "__bool__", "__getitem__", "__contains__"
_LISTING = frozenset({"keys", "values", "items", "copy", "reverse", "__iter__", "__len__"})
_TAKING = frozenset({"pop", "popleft", "popitem", "setdefault"})
_ADDING = frozenset({"append", "appendleft", "insert", "clear"})
_EXTENDING = frozenset({"extend", "extendleft", "update", "add", "discard"})
_INERT = {Tensor, float}


class Reads:
    MISSING = MISSING

    def __init__(self, kernel: Callable[..., Any], arguments: Mapping[str, object]) -> None:
        self._outside = Outside(kernel, arguments)
        self._escapes = Escapes(self._outside)
        self._is_called_back = False  # whether unobserved code gets what rewritten code returns

    def finish(self) -> Guards:
        return self._outside.finish()

    def is_outside(self, holder: object) -> bool:
        """Whether the object is known to have existed before the trace."""
        return self._outside.path(holder) is not None

    # What rewritten code reads

    def function(self, function: types.FunctionType) -> None:
        """A function of the user's is about to be called in rewritten form."""
        self._outside.pin(function.__qualname__, function)

    def variable(self, holder: dict[str, Any] | types.CellType, name: str, value: object) -> None:
        """A global was read from the dict `holder`, or a closure variable from that cell."""
        self._outside.variable(holder, name, value)
        if self._is_called_back:
            self._hand_back(value)

    def attribute(self, owner: Any, name: str, value: Any) -> None:
        outside, kind = self._outside, type(owner)
        if kind is types.ModuleType and owner.__name__.partition(".")[0] == "pypto":
            # Nobody rebinds these, but some of them have state, as `pypto.platform` has.
            if not (callable(value) or is_plain(value)):
                outside.pin(f"{owner.__name__}.{name}", value)
        elif (
            type(value) is types.BuiltinMethodType
            and value.__self__ is owner
            and kind is not types.ModuleType
            and value.__name__ == name
        ):
            pass  # The type of the owner settles it.
        elif outside.path(owner):
            outside.attribute(owner, name, value)
        elif kind is super:
            self._inherit(owner.__self_class__, owner.__thisclass__, owner.__self__, name)
        elif kind not in plain.EXACT:
            self._inherit(owner if isinstance(owner, type) else kind, None, owner, name)
        if self._is_called_back:
            self._hand_back(value)

    def _inherit(self, cls: type, after: type | None, owner: object, name: str) -> None:
        """Guards the search for an attribute through the classes of `owner`, beyond `after`."""
        bases = cls.__mro__[cls.__mro__.index(after) + 1 :] if after else cls.__mro__
        if not any(map(self._outside.path, bases)):
            return
        found = MISSING
        for base in bases:
            found = vars(base).get(name, MISSING)
            if not library.package(base) and (base is not cls or self._outside.path(cls)):
                self._outside.entry(base, name)
            if found is not MISSING:
                break
        is_computed = hasattr(type(found), "__get__") and not isinstance(found, _TRANSPARENT)
        if is_computed or not library.package(cls.__getattribute__):
            self.escape(owner)

    def item(self, container: object, key: object, value: object) -> None:
        if not (self._outside.path(container) and self._outside.item(container, key, value)):
            self._miss(container, key)
        if self._is_called_back:
            self._hand_back(value)

    def contains(self, container: object, key: object) -> None:
        """`key in container` is about to be evaluated."""
        is_keyed = _is_container(container) and (
            is_mapping(container) or isinstance(container, set | frozenset)
        )
        if not is_keyed:
            self.escape(container)
            self.escape(key)
        elif not (self._outside.path(container) and self._outside.has(container, key)):
            self._miss(container, key)

    def _miss(self, container: object, key: object) -> None:
        """Guards a look-up that cannot be repeated, because the trace made the container or the key."""
        if self._outside.path(container) or not _is_container(container):
            self.escape(container)
        self._use_as_key(key)

    def _use_as_key(self, key: Any) -> None:
        kind = type(key)
        if kind is tuple and not self._outside.path(key):
            for part in key:
                self._use_as_key(part)
        elif kind.__eq__ is object.__eq__ and not hasattr(kind, "__index__"):
            self._outside.distinguish(key)
        else:
            self.escape(key)

    def contents(self, container: object) -> None:
        """The length, the keys or the direct items of the value are read."""
        kind = type(container)
        if kind in plain.EXACT or kind in _INERT:
            return
        is_outside = self._outside.path(container)
        if _is_container(container):
            if is_outside:
                self._outside.items(container)
        elif any(hasattr(kind, name) for name in _PROTOCOL):
            if is_outside or not library.package(kind):
                self.escape(container)

    def escape(self, value: object) -> None:
        """The value, with all that it holds, goes to code that is not observed."""
        if type(value) not in plain.EXACT and type(value) not in _INERT:
            self._escapes.guard(value)

    def identity(self, left: object, right: object) -> None:
        """`left is right` was evaluated."""
        if left is not right and self._outside.path(left) and self._outside.path(right):
            self._outside.distinguish(left)
            self._outside.distinguish(right)

    def imported(self, value: object) -> None:
        """An `import` statement has found this module."""
        name = getattr(value, "__name__", None) if isinstance(value, types.ModuleType) else None
        if sys.modules.get(name or "") is value:
            self._outside.pin("sys.modules", sys.modules)
            self._outside.item(sys.modules, name, value)
        else:
            self._outside.give_up("it imports something that is not in sys.modules")

    # What rewritten code writes

    def write(self, holder: object, key: object, is_attribute: bool) -> None:
        """A place is about to be assigned or deleted."""
        if not is_attribute:
            self._use_as_key(key)
        if self._outside.path(holder):
            self._outside.write(holder, key, is_attribute)
            self._changing(holder)

    def update(self, holder: Any, key: Any, is_attribute: bool, old: object) -> None:
        """An augmented assignment has read `old` from a place, and is about to write there.

        A kernel that only counts something does not depend on the count.
        """
        is_simple = is_attribute or isinstance(holder, dict | list | types.CellType)
        if self._outside.path(holder) and is_simple and (is_plain(old) or type(old) is list):
            self._outside.count(holder, key, is_attribute)
            self._outside.accumulate(old) if type(old) is list and self.is_outside(old) else None
            return
        (self.attribute if is_attribute else self.item)(holder, key, old)
        self.escape(old)
        self.write(holder, key, is_attribute)

    def _changing(self, holder: object) -> None:
        if id(holder) in self._escapes.guarded:  # It may come to hold more than was guarded.
            self._escapes.guarded.clear()

    # Calls of code that is not rewritten

    def call(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Makes the call, and guards what its result depends on."""
        if self._outside.reason or self._guard_method(function, args, kwargs):
            return function(*args, **kwargs)
        effect = self._effect(function, args)
        if effect is Effect.NONE:
            return function(*args, **kwargs)
        if effect is Effect.ITEMS and not any(map(_is_function, args)):
            for argument in args:
                self.contents(argument)
            return function(*args, **kwargs)
        if effect in (Effect.LOOKUP, Effect.QUERY):
            return self._call_repeatably(effect, function, args, kwargs)
        if effect is Effect.UNKNOWN:
            self._outside.give_up(f"it calls {library.name_of(function)}")
            return function(*args, **kwargs)
        return self._call_on_whole(function, args, kwargs)

    def _effect(self, function: Any, args: Sequence[Any]) -> Effect:
        if function is len and args and self.is_outside(args[0]):
            return (
                Effect.LOOKUP
                if library.package(getattr(type(args[0]), "__len__", len))
                else Effect.WHOLE
            )
        if function is dict and all(is_mapping(x) and _is_container(x) for x in args):
            return Effect.ITEMS
        if isinstance(function, type) and issubclass(function, BaseException):
            return Effect.NONE if library.package(function.__init__) else Effect.WHOLE
        if library.package(function):
            return library.effect(function)
        if _only_stores(function):
            self._guard_constructor(function)
            return Effect.NONE
        return Effect.WHOLE

    def _guard_constructor(self, function: Any) -> None:
        if not isinstance(function, type):
            self.escape(function)
        elif self.is_outside(function):
            self._outside.fields(function, ["__new__", "__init__"])

    def _guard_method(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        """Guards a method of a container that needs less than all of it. False for other calls."""
        owner = library.receiver(function)
        if type(function) is types.MethodDescriptorType and args:
            owner, *args = args
        if owner is None or not (_is_container(owner) and library.package(function)):
            return False
        name, is_outside = function.__name__, self.is_outside(owner)
        if name in ("get", "__contains__") and args:
            self.contains(owner, key := args[0])
            if name == "get" and key in owner:
                self.item(owner, key, owner[key])
        elif name in _LISTING or name in _TAKING:
            self.contents(owner)
            for key in args[:1]:
                self._use_as_key(key)
        elif (name in _ADDING or name in _EXTENDING) and isinstance(owner, _BUILT_IN):
            for argument in args if name in _EXTENDING else ():
                is_shallow = name.startswith("extend") or (
                    name == "update" and is_mapping(argument)
                )
                (self.contents if is_shallow and _is_container(argument) else self.escape)(argument)
            if is_outside:
                is_idempotent = type(owner) in (dict, set)
                (self._outside.change if is_idempotent else self._outside.accumulate)(owner)
                self._changing(owner)
        else:
            return False
        return True

    def _call_repeatably(
        self, effect: Effect, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        outside, owner = self._outside, library.receiver(function)
        operands = [x for x in (owner, *args, *kwargs.values()) if outside.path(x)]
        if effect is Effect.LOOKUP and not operands:
            return function(*args, **kwargs)
        for operand in operands if function is len else ():
            outside.check_steady(operand)
        name = library.name_of(function)
        try:
            result = function(*args, **kwargs)
        except Exception:
            outside.give_up(f"its call of {name} raised an exception")
            raise
        if not outside.repeat("", function, args, result, kwargs):
            outside.give_up(f"it calls {name} with an object that it has made")
        return result

    def _call_on_whole(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        package = library.package(function)
        if package == "torch":
            self.call(torch.get_default_dtype, (), {})
        given, has_callback = list(args), self._escapes.guard(function)
        for k, argument in enumerate([*args, *kwargs.values()]):
            is_own_iterator = isinstance(argument, Iterator) and not self.is_outside(argument)
            if package and k < len(args) and is_own_iterator and library.package(type(argument)):
                # Only what it yields is consumed, which may be far less than what it looks at.
                given[k] = map(self._escaping, argument)
            else:
                has_callback |= self._escapes.guard(argument)
        outer, self._is_called_back = self._is_called_back, has_callback
        try:
            return function(*given, **kwargs)
        finally:
            self._is_called_back = outer

    def _escaping(self, value: object) -> object:
        self.escape(value)
        return value

    def _hand_back(self, value: object) -> None:
        """Rewritten code that unobserved code has called may return any data that it reads."""
        if not (callable(value) or isinstance(value, types.ModuleType)):
            self.escape(value)


_TRANSPARENT = (
    types.FunctionType,
    staticmethod,
    classmethod,
    types.MethodDescriptorType,
    types.WrapperDescriptorType,
    types.ClassMethodDescriptorType,
    *library.ACCESSORS,
)


def _is_function(value: object) -> bool:
    return inspect.isroutine(value)


def _is_container(value: object) -> bool:
    """Whether it is a container whose methods are a library's, and so do what their names say."""
    kind = type(value)
    if kind in _BUILT_IN:
        return True
    if not issubclass(kind, _CONTAINERS):
        return False
    own = (vars(base) for base in kind.__mro__ if not library.package(base))
    return all(x.keys().isdisjoint((*_PROTOCOL, *_LISTING, "__missing__")) for x in own)


def _only_stores(function: Any) -> bool:
    """Whether it is a generated or inherited constructor, which looks at none of its arguments."""
    if type(function) is type:
        new = function.__new__
        is_tuple = str(getattr(new, "__globals__", {}).get("__name__")).startswith("namedtuple_")
        return (new is object.__new__ or is_tuple) and function.__init__ is object.__init__
    code = getattr(function, "__code__", None) if type(function) is types.FunctionType else None
    is_generated = code and code.co_qualname == "__create_fn__.<locals>.__init__"
    return bool(code and is_generated and "__post_init__" not in code.co_names)

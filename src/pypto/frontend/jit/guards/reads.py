"""Turns what the hooks observe during one trace into the guards of that trace.

`outside.py` guards single reads, `escapes.py` whole objects, and `calls.py` the calls of code
that is not rewritten. Where none of them can, the kernel is traced again at each launch, which is
slow but never stale.
"""

from __future__ import annotations

import sys
import types
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from pypto.frontend.jit import library
from pypto.frontend.jit.guards import calls, plain
from pypto.frontend.jit.guards.builder import Guards
from pypto.frontend.jit.guards.escapes import Escapes
from pypto.frontend.jit.guards.open_numbers import History
from pypto.frontend.jit.guards.outside import NO_PATH, Outside
from pypto.frontend.jit.guards.plain import MISSING, is_plain
from pypto.language.tensor import Tensor

_INERT = {Tensor, float}  # As with `plain.EXACT`, there is nothing to guard inside these.
# These descriptors run no code of the user's.
_TRANSPARENT = (
    types.FunctionType,
    staticmethod,
    classmethod,
    types.MethodDescriptorType,
    types.WrapperDescriptorType,
    types.ClassMethodDescriptorType,
    *library.ACCESSORS,
)


class Reads:
    """Rewritten code must go on with what a read gives, in which numbers may be open."""

    def __init__(
        self,
        kernel: Callable[..., Any],
        captured: Mapping[str, object],
        arguments: Mapping[str, object],
        history: History | None,
    ) -> None:
        self.outside = Outside(kernel, captured, arguments, history)
        self.escapes, self.numbers = Escapes(self.outside), self.outside.numbers
        self._kept: list[object] = []
        self.is_called_back = False  # whether unobserved code gets what rewritten code returns

    def finish(self, floats: Sequence[float] = ()) -> Guards:
        """`floats` are those that a launch must pass."""
        for scalar in self.outside.scalars:  # The hooks let their operators run unobserved.
            self.escape(scalar)
        if self.numbers:  # Another number would have left something else behind.
            self.escapes.guard(self._kept, only_own=True)
        return self.outside.finish(floats)

    def can_be_repeated(self) -> bool:
        """Whether the trace so far has left all that it read as it was. This ends it."""
        if self.outside.reason:
            return not self.outside.has_written
        return self.finish().check is not None

    def give_up(self, reason: str) -> None:
        """The trace depends on something that no guard can check."""
        self.outside.give_up(reason)

    # What rewritten code reads

    def function(self, function: types.FunctionType) -> None:
        """A function of the user's is about to be called in rewritten form."""
        self.outside.pin(function.__qualname__, function)

    def variable(self, holder: dict[str, Any] | types.CellType, name: str, value: object) -> Any:
        """A global was read from the dict `holder`, or a closure variable from that cell."""
        return self._handed(self.outside.variable(holder, name, value, opens=True))

    def attribute(self, owner: Any, name: str, value: Any, *, opens: bool = False) -> Any:
        """An attribute was read. Its value is `MISSING` if it is not there."""
        outside, kind = self.outside, type(owner)
        if self.numbers.is_open(owner):
            self.numbers.fix(owner)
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
            value = outside.attribute(owner, name, value, opens=opens)
        elif kind is super:
            self._inherit(owner.__self_class__, owner.__thisclass__, owner.__self__, name)
        elif kind not in plain.EXACT:
            self._inherit(owner if isinstance(owner, type) else kind, None, owner, name)
        return self._handed(value)

    def referent(self, proxy: object) -> object:
        """Gives the object behind a weak proxy."""
        found = library.referent(proxy)
        if self.outside.path(proxy):
            self.outside.repeat(library.referent, [proxy], found)
        return found

    def inherited(self, cls: type, name: str, after: type | None = None) -> object:
        """Guards the search for a name through a class and its bases, and gives what that finds.

        With `after`, the search starts beyond that base, as that of `super()` does.
        """
        for base in cls.__mro__[cls.__mro__.index(after) + 1 :] if after else cls.__mro__:
            if self.outside.path(base) and not library.package(base):
                self.outside.entry(base, name)
            if name in vars(base):
                return vars(base)[name]
        return MISSING

    def _inherit(self, cls: type, after: type | None, owner: object, name: str) -> None:
        """An object that the trace has made may get an attribute from a class that it has not."""
        if any(map(self.outside.path, cls.__mro__[:-1])):
            found = self.inherited(cls, name, after)
            if hasattr(type(found), "__get__") and not isinstance(found, _TRANSPARENT):
                self.escape(owner)  # The descriptor has run unobserved.

    def merged(
        self, holder: object, key: object, is_attribute: bool, phi: object, *, may_be_old: bool
    ) -> None:
        """A value that depends on the run-time path was read from a place.

        With `may_be_old`, it is on some path what the place held before the trace. The trace has
        overwritten that, so no guard on it could hold.
        """
        self.outside.check_uncounted(holder, key, is_attribute, phi)
        if may_be_old and (path := self.outside.path(holder)):
            name = key if isinstance(key, str) else f"an item of {path.name}"
            self.give_up(f"it assigns {name} on some run-time paths only, and then reads it")

    def item(self, container: object, key: object, value: object, *, opens: bool = False) -> Any:
        """An item was read. Its value is `MISSING` if it is not there."""
        key, found = self.numbers.fix(key), NO_PATH
        if self.outside.path(container):
            found = self.outside.item(container, key, value, opens=opens)
        if found is NO_PATH:
            self._miss(container, key)
        return self._handed(value if found is NO_PATH else found)

    def contains(self, container: object, key: object) -> None:
        """`key in container` is about to be evaluated."""
        key = self.numbers.fix(key)
        is_keyed = library.is_container(container) and (
            library.is_mapping(container) or isinstance(container, set | frozenset)
        )
        if not is_keyed:
            self.escape(container)
            self.escape(key)
        elif not (self.outside.path(container) and self.outside.has(container, key)):
            self._miss(container, key)

    def _miss(self, container: object, key: object) -> None:
        """Guards a look-up that cannot be repeated, as the trace made the container or the key."""
        if self.outside.path(container) or not library.is_container(container):
            self.escape(container)
        self.use_as_key(key)

    def use_as_key(self, key: Any) -> None:
        """The value is hashed and compared, or serves as an index."""
        kind = type(key)
        if kind is tuple and not self.outside.path(key):
            for part in key:
                self.use_as_key(part)
        elif library.compares_by_identity(kind) and not hasattr(kind, "__index__"):
            self.outside.distinguish(key)
        else:
            self.escape(key)

    def contents(self, container: object) -> None:
        """The length, the keys or the direct items of the value are read."""
        kind = type(container)
        if kind in plain.EXACT or kind in _INERT:
            return
        is_outside = self.outside.path(container)
        if library.is_container(container):
            if is_outside:
                self.outside.items(container)
        elif is_outside or not library.package(kind):
            if any(hasattr(kind, name) for name in library.PROTOCOL):
                self.escape(container)
            else:  # It is true, until its class gets one of these.
                self.inherited(kind, "__bool__")
                self.inherited(kind, "__len__")

    def length(self, container: Any) -> None:
        """The length of the value is read."""
        if not self.outside.path(container):
            self.contents(container)
        elif isinstance(container, np.ndarray | torch.Tensor):
            self.outside.fields(container, ["shape"])
        elif library.is_container(container):
            self.outside.check_steady(container)
            self.outside.repeat(len, [container], len(container))
        else:
            self.escape(container)

    def escape(self, value: object) -> None:
        """The value, with all that it holds, goes to code that is not observed."""
        if type(value) is float:
            self.numbers.fix(value)
        elif type(value) not in plain.EXACT and type(value) not in _INERT:
            self.escapes.guard(value)

    def identity(self, left: object, right: object) -> None:
        """`left is right` was evaluated."""
        if left is not right and self.outside.path(left) and self.outside.path(right):
            self.outside.distinguish(left)
            self.outside.distinguish(right)

    def imported(self, module: str, names: Iterable[str]) -> None:
        """An `import` statement has found a module, and has taken these names from it."""
        self.outside.pin("sys.modules", sys.modules)
        self.outside.item(sys.modules, module, found := sys.modules[module])
        for name in names:
            self.attribute(found, name, getattr(found, name, MISSING))

    # What rewritten code writes

    def write(
        self, holder: object, key: object, is_attribute: bool, is_in_force: Callable[[], bool]
    ) -> None:
        """A place is about to be assigned or deleted.

        Reads of it need no guard while `is_in_force()`: until the run-time loop or branch ends.
        """
        if not is_attribute:
            self.use_as_key(key)
        if self.outside.path(holder):
            self.outside.write(holder, key, is_attribute, is_in_force)
            self.changing(holder)

    def kept(self, holder: object, value: object) -> Any:
        """Gives the value to put into an object, where it stays if that is from outside."""
        if not self.outside.path(holder):
            return value
        self._kept.append(value)
        return self.numbers.fix_int(value)

    def update(self, holder: object, key: object, is_attribute: bool) -> None:
        """An augmented assignment is about to change a number or a text.

        A kernel that only counts something does not depend on the count.
        """
        if self.outside.path(holder):
            self.outside.count(holder, key, is_attribute)
            self.changing(holder)

    def changing(self, holder: object) -> None:
        """An outside object may come to hold more than was guarded when it last escaped."""
        if id(holder) in self.escapes.guarded:
            self.escapes.guarded.clear()

    # Code that is not rewritten

    def call(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Makes the call, and guards what its result depends on."""
        if self.outside.reason:
            return function(*args, **kwargs)
        return calls.call(self, function, args, kwargs)

    def _handed(self, value: object) -> Any:
        """Rewritten code that unobserved code has called may return any data that it reads."""
        if self.is_called_back and not (callable(value) or isinstance(value, types.ModuleType)):
            self.escape(value)
        return value

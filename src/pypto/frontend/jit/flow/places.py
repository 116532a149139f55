"""The places where Python keeps a value: names, attributes and items."""

from __future__ import annotations

import abc
import array
import contextlib
import copy
import ctypes
import io
import itertools
import mmap
import pickle
import random
import threading
from collections import OrderedDict, UserDict, UserList, deque
from collections.abc import Hashable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import CellType, MemberDescriptorType
from typing import Any

import numpy as np
import torch

from pypto.frontend.jit.guards.plain import digest

UNBOUND: Any = object()  # what a place holds while it does not exist
WHOLE = object()  # the key of a `Whole`

Key = tuple[int, Hashable]

SEQUENCES = list, deque
WRAPPERS = UserDict, UserList  # Their items are those of their attribute `data`.
FLAT = set, bytearray, np.ndarray  # These have no places, so they change only as a whole.
_RANDOM = random.Random, np.random.Generator, np.random.RandomState
MEMORY_FILES = io.StringIO, io.BytesIO
C_DATA = ctypes.Array.__mro__[1]  # the base of all the types of `ctypes`
_BUFFERS = array.array, memoryview, mmap.mmap, C_DATA
_VIEWS = np.ndarray, np.flatiter, torch.Tensor, memoryview, C_DATA
_STATEFUL = (
    *(*SEQUENCES, *FLAT, *_RANDOM, *MEMORY_FILES, *_BUFFERS, *_VIEWS),
    *(torch.UntypedStorage, torch.Generator, ContextVar),
)


class Place(abc.ABC):
    """`get` and `put` go to the memory itself, past any method that a subclass overrides."""

    __slots__ = ("holder", "id", "key", "name")

    def __init__(self, holder: Any, key: Any, name: str = "") -> None:
        self.holder, self.key, self.name = holder, key, name
        self.id: Key = id(holder), key

    def __str__(self) -> str:
        return self.name or f"[{self.key!r}]"

    @abc.abstractmethod
    def get(self) -> Any: ...

    @abc.abstractmethod
    def put(self, value: Any) -> None: ...


class Variable(Place):
    """A function's variable, reached through its cell."""

    __slots__ = ()

    def __init__(self, cell: CellType, name: str) -> None:
        super().__init__(cell, None, name)

    def get(self) -> Any:
        try:
            return self.holder.cell_contents
        except ValueError:
            return UNBOUND

    def put(self, value: Any) -> None:
        self.holder.cell_contents = value
        if value is UNBOUND:
            del self.holder.cell_contents


class Local(Variable):
    """A variable that only its own function assigns, in statements that name it."""

    __slots__ = ()


class Entry(Place):
    """An item of a dict, which may be a module's globals or an object's attributes."""

    __slots__ = ("_followers",)

    def __init__(self, holder: dict[Any, Any], key: Any, name: str = "") -> None:
        super().__init__(holder, key, name)
        self._followers: Sequence[Any] = ()

    def remember_order(self) -> None:
        """Lets the entry take its present position again, if it is deleted and then put back."""
        later = itertools.dropwhile(lambda key: key != self.key, self.holder)
        self._followers = list(later)[1:]

    def get(self) -> Any:
        return dict.get(self.holder, self.key, UNBOUND)

    def put(self, value: Any) -> None:
        holder, base = self.holder, OrderedDict if isinstance(self.holder, OrderedDict) else dict
        if value is UNBOUND:
            base.pop(holder, self.key, None)
            return
        is_new = not dict.__contains__(holder, self.key)
        base.__setitem__(holder, self.key, value)
        for key in self._followers if is_new else ():
            if dict.__contains__(holder, key):
                base.__setitem__(holder, key, base.pop(holder, key))


class Element(Place):
    """An item of a list or a deque. Whether it exists is up to the `Whole`."""

    __slots__ = ()

    def get(self) -> Any:
        base = _base(self.holder)
        exists = self.key < base.__len__(self.holder)
        return base.__getitem__(self.holder, self.key) if exists else UNBOUND

    def put(self, value: Any) -> None:
        base = _base(self.holder)
        if self.key < base.__len__(self.holder):
            base.__setitem__(self.holder, self.key, value)


class Field(Place):
    """An attribute of a class, or one in an object's `__slots__`."""

    __slots__ = ()

    def get(self) -> Any:
        if isinstance(self.holder, type):
            return vars(self.holder).get(self.key, UNBOUND)
        try:
            return object.__getattribute__(self.holder, self.key)
        except AttributeError:
            return UNBOUND

    def put(self, value: Any) -> None:
        base: Any = type if isinstance(self.holder, type) else object
        if value is not UNBOUND:
            base.__setattr__(self.holder, self.key, value)
        else:
            with contextlib.suppress(AttributeError):
                base.__delattr__(self.holder, self.key)


@dataclass(frozen=True)
class Snapshot:
    """The value of a `Whole`. It can be put back only if it has a `copy`."""

    summary: object
    copy: Any = field(default=None, compare=False)


class Whole(Place):
    """What an object holds besides places: a list's length, an array's data, an iterator's state.

    No variable can hold that, so it is an error to read it where it depends on the path.
    """

    __slots__ = ()

    def __init__(self, holder: Any) -> None:
        super().__init__(holder, WHOLE)

    def __str__(self) -> str:
        what = "length" if isinstance(self.holder, SEQUENCES) else "state"
        kind = torch.Tensor if type(self.holder) is torch.UntypedStorage else type(self.holder)
        return f"(the {what} of this {kind.__name__})"

    def get(self) -> Snapshot:
        holder = self.holder
        if isinstance(holder, SEQUENCES):
            return Snapshot(length := _base(holder).__len__(holder), length)
        if isinstance(holder, np.ndarray):
            return Snapshot((holder.shape, holder.tobytes()), holder.copy())
        if isinstance(holder, FLAT):
            return Snapshot(kept := copy.copy(holder), kept)
        if isinstance(holder, torch.Tensor):
            is_counted = not holder.is_inference()  # Torch counts the writes to other tensors.
            return Snapshot(
                (id(_viewed(holder)), holder._version if is_counted else digest(holder))
            )
        if isinstance(holder, torch.Generator):
            return Snapshot(digest(holder.get_state()))
        if isinstance(holder, ContextVar):
            return Snapshot(id(held := holder.get(UNBOUND)), None if held is UNBOUND else [held])
        if isinstance(holder, (*_BUFFERS, *MEMORY_FILES)):
            return Snapshot(_data(holder))
        if isinstance(holder, _RANDOM) and not isinstance(holder, random.SystemRandom):
            return Snapshot(pickle.dumps(holder))
        if isinstance(holder, dict):
            return Snapshot(list(holder))
        return Snapshot(object())  # an iterator hides its state, so it counts as changed

    def put(self, value: Snapshot) -> None:
        holder = self.holder
        if isinstance(holder, SEQUENCES):
            base = _base(holder)
            while base.__len__(holder) > value.copy:
                base.pop(holder)
            base.extend(holder, [UNBOUND] * (value.copy - base.__len__(holder)))
        elif isinstance(holder, set):
            holder &= value.copy
            holder |= value.copy
        elif isinstance(holder, ContextVar):
            holder.set(*value.copy)
        else:
            holder[... if isinstance(holder, np.ndarray) else slice(None)] = value.copy


def whole_of(value: object) -> Whole | None:
    """The place for the rest of an object's state, if it has any. Views of one memory share it."""
    if type(value) in (list, dict, tuple):  # These are by far the most common.
        return Whole(value) if type(value) is list else None
    while isinstance(value, _VIEWS) and isinstance(base := _viewed(value), _STATEFUL):
        value = base
    return Whole(value) if isinstance(value, _STATEFUL) else None


def _viewed(view: Any) -> object:
    """The object whose memory the view shares, or None."""
    with contextlib.suppress(RuntimeError, ValueError):  # It may be sparse, or have been released.
        if isinstance(view, torch.Tensor):
            return view.untyped_storage()
        if isinstance(view, memoryview):
            return view.obj
        return view.base if isinstance(view, np.ndarray | np.flatiter) else view._b_base_
    return None


def _data(holder: Any) -> object:
    """What a buffer or a file in memory holds, or None once it is closed."""
    with contextlib.suppress(ValueError):
        is_file = isinstance(holder, MEMORY_FILES)
        return (holder.getvalue(), holder.tell()) if is_file else bytes(memoryview(holder))
    return None


def is_iterator(value: object) -> bool:
    """Files are left out, since printing to one changes nothing that a kernel computes."""
    return isinstance(value, Iterator) and not isinstance(value, io.IOBase)


def own_attribute(owner: object, name: str) -> Place | None:
    """Where assigning the attribute stores it, unless a descriptor decides that."""
    if isinstance(owner, type):
        return Field(owner, name, name)
    descriptor = class_attribute(type(owner), name)
    if type(descriptor) is MemberDescriptorType:
        return Field(owner, name, name)
    fields = attributes(owner)
    if fields is None or hasattr(descriptor, "__set__"):
        return None
    if descriptor is UNBOUND and name not in fields:
        fields = next((registry for registry in registries(owner) if name in registry), fields)
    return Entry(fields, name, name)


def registries(owner: object) -> list[dict[str, Any]]:
    """The dicts in which a torch module keeps the attributes that are tensors or modules."""
    fields = vars(owner) if isinstance(owner, torch.nn.Module) else {}
    return [fields[name] for name in ("_parameters", "_buffers", "_modules") if name in fields]


def attributes(owner: Any) -> dict[str, Any] | None:
    """The `__dict__` of an object that is no class, if it has one."""
    if issubclass(type(owner), threading.local):  # It has one for each thread.
        return threading.local.__getattribute__(owner, "__dict__")  # type: ignore[no-any-return]
    has_dict = type(owner).__dictoffset__ != 0 and not isinstance(owner, type)
    with contextlib.suppress(AttributeError):
        return object.__getattribute__(owner, "__dict__") if has_dict else None
    return None


def class_attribute(cls: type, name: str) -> Any:
    for base in cls.__mro__:
        if name in (fields := base.__dict__):
            return fields[name]
    return UNBOUND


def _base(sequence: object) -> Any:
    return list if isinstance(sequence, list) else deque

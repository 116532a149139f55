"""The objects from outside a kernel that a trace has reached, and the guards on its reads of them.

Every such object that the trace can hold has a path here, so an object without one was made by the
trace. A new object is guarded by its type alone. Each read of it then adds a guard on the result.

All guards are checked in the state before a launch, although some were recorded after the trace had
written to that state. For a plain store this is sound, as running it again would store the same. An
accumulation, such as `+=` or `append`, is different: a trace that reads its result is never reused.
"""

from __future__ import annotations

import builtins
import collections
import enum
import functools
import gc
import keyword
import marshal
import os
import reprlib
import types
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

from pypto.frontend.jit import library
from pypto.frontend.jit.guards import plain
from pypto.frontend.jit.guards.builder import GuardBuilder, Guards, Identity, Path
from pypto.frontend.jit.guards.open_numbers import History, OpenNumbers
from pypto.frontend.jit.guards.plain import MISSING, is_plain
from pypto.ir.builder import user_position
from pypto.language.tensor import Tensor

# A place is known by its holder's id, by whether its key is an attribute, and by that key.
_PlaceId = tuple[int, bool, Hashable]

NO_PATH = object()

_MARSHALLED = {int, bool, float, str, type(None)}
_EXACT_CONTAINERS = list, tuple, dict


class Outside:
    """Knows the path of each outside object, and which of its places were read or written."""

    def __init__(
        self,
        kernel: object,
        captured: Mapping[str, object],
        arguments: Mapping[str, object],
        history: History | None,
    ) -> None:
        self.guards = GuardBuilder()
        self.numbers = OpenNumbers(self.guards, history)
        self.reason = ""  # why no guards can vouch for this trace
        self.scalars: list[object] = []  # the numbers and strings whose classes are the user's
        self._roots = kernel, *captured.values(), *arguments.values()
        self._objects: dict[int, tuple[Any, Path]] = {}  # Holding them keeps their ids unique.
        self._read: dict[_PlaceId, object] = {}
        self._copies: dict[_PlaceId, object] = {}  # what the kernel got for a place's numbers
        self._listed: set[int] = set()
        self._written: dict[_PlaceId, Callable[[], bool]] = {}  # whether each is in force
        self._changed: dict[int, int] = {}  # a glance at each object before the trace changed it
        self._accumulators: set[int] = set()
        self._counters: dict[Hashable, list[tuple[Any, bool]]] = {}  # their holders, by key
        self._distinct: set[int] = set()
        names = "the kernel", *(f"argument {name}" for name in captured)
        fixed = [*map(self.guards.parameter, names)]
        given = [self.guards.parameter(f"argument {name}", is_argument=True) for name in arguments]
        self._parameters = fixed + given
        for path, value in zip(fixed, self._roots):
            self.admit(path, value)
        # What the kernel is to be called with.
        self.arguments = dict(zip(arguments, map(self._open, given, arguments.values())))

    @property
    def has_written(self) -> bool:
        return bool(self._changed)

    def settle(self) -> None:
        """The kernel's helpers, globals and closure never change, so its identity guards them."""
        self.guards.require_identity(self._parameters[0], self._roots[0])
        self.guards.only_arguments = True

    def give_up(self, reason: str) -> None:
        """No guards can vouch for this trace, so it will serve one launch only."""
        if not self.reason:
            at = user_position()
            self.reason = f"{reason} ({os.path.basename(at.file)}:{at.line})" if at else reason

    def finish(self, floats: Sequence[float]) -> Guards:
        paths = self.numbers.finish(floats)
        if self.reason:
            return self.guards.abandon(self.reason)
        self._guard_effects()
        self._guard_distinctness()
        self._guard_special_methods()
        return self.guards.finish(self._roots, paths)

    def _guard_effects(self) -> None:
        """Has a kernel traced if it keeps another log or counter, which must be updated too.

        A list takes no weak reference, and a new one may get the address of an old one. So another
        kernel shares this trace only if the object at that address shows a change.
        """
        constant, [own, *arguments] = self.guards.constant, self._parameters
        for key, glance in self._changed.items():
            root = path = self._objects[key][1]
            while root.operands:
                root = root.operands[0]
            if root not in arguments:
                template = "id({0}) == {1} and ({2} is {3} or {4}({0}) != {5})"
                kernel = self.guards.reference("", self._roots[0])
                operands = path, constant(key), own, kernel, constant(_glance), constant(glance)
                self.guards.require(f"the object {path.name}", Identity(key), template, *operands)

    def _guard_distinctness(self) -> None:
        # A write to one object would show in another, should the two ever be the same.
        kinds = {type(self._objects[key][0]) for key in self._changed}
        paths = [
            path
            for key, (value, path) in self._objects.items()
            if key in self._distinct
            or (type(value) in kinds and (path.variable or key in self._changed))
        ]
        if len(paths) > 1:
            template = f"len({{{{{'id({}), ' * len(paths)}}}}}) == {len(paths)}"
            self.guards.require("which of its objects are the same", None, template, *paths)

    def _guard_special_methods(self) -> None:
        """The hooks guard the special methods that they find, so this guards the lack of others."""
        for cls, path in self._objects.values():
            if issubclass(type(cls), type) and not library.package(cls):
                constants = len(vars(cls)), _special_methods, _special_methods(cls)
                template = "len({0}.__dict__) == {1} or {2}({0}) == {3}"
                operands = map(self.guards.constant, constants)
                self.guards.require(f"the class {path.name}", None, template, path, *operands)

    # Objects

    def path(self, value: Any) -> Path | None:
        """None for a plain value, and for an object that the trace has made."""
        if found := self._objects.get(id(value)):
            return found[1]
        # An enum hands out its members in many ways, and is itself guarded by its identity.
        if isinstance(kind := type(value), enum.EnumType) and id(kind) in self._objects:
            return None if is_plain(value) else self.pin(f"{kind.__name__}.{value._name_}", value)
        return None

    def _path(self, value: object) -> Path:
        return self._objects[id(value)][1]

    def pin(self, name: str, value: object) -> Path:
        """The path of an object that is known to be the same one at each launch."""
        if id(value) not in self._objects:
            self._register(self.guards.reference(name, value), value)
        return self._path(value)

    def admit(self, path: Path, value: Any) -> None:
        """Guards a value that the trace has found at the end of a path."""
        if found := self._objects.get(id(value)):
            self.guards.require(path.name, Identity(found[1].name), "{} is {}", path, found[1])
        elif is_plain(value):
            self.guards.require_equal(path, value)
        else:
            if _is_known_by_identity(value):
                self.guards.require_identity(path, value)
            elif type(value) is not types.FunctionType:
                self.guards.require_type(path, type(value))
            self._register(path, value)

    def _open(self, path: Path, value: Any) -> Any:
        """The same for a value that goes to rewritten code, which is to get the result instead."""
        if is_plain(value):
            return self.numbers.opened(path, value)
        self.admit(path, value)
        return value

    def _register(self, path: Path, value: Any) -> None:
        """Also guards the parts of the object that Python uses without a visible read."""
        kind = type(value)
        self._objects[id(value)] = value, path
        if kind is types.FunctionType:
            if not library.package(value):
                self._register_function(path, value)
            return
        for cls in (kind, *value.__bases__) if issubclass(kind, type) else (kind,):
            if id(cls) not in self._objects and not library.package(cls):
                self.pin(cls.__name__, cls)
        if kind in (types.BuiltinMethodType, types.MethodWrapperType):
            if library.receiver(value) is not None:
                self.fields(value, ("__qualname__", "__self__"))
        elif kind in library.FIELDS:
            self.fields(value, library.FIELDS[kind])
            if kind is functools.partial:
                for container in filter(self.path, (value.args, value.keywords)):
                    self.items(container)
        elif issubclass(kind, library.SCALARS):
            self.scalars += [] if library.package(kind) else [value]
            if not issubclass(kind, enum.Enum):
                base: Any = next(x for x in library.SCALARS if issubclass(kind, x))
                self.repeat(base.__getnewargs__, [value], base.__getnewargs__(value))

    def _register_function(self, path: Path, function: types.FunctionType) -> None:
        code, require = function.__code__, self.guards.require
        require(path.name, Identity(code), "{}.__code__ is {}", path, self.guards.constant(code))
        self._link(Path("globals()", "{}.__globals__", [path]), function.__globals__)
        for k, (name, cell) in enumerate(zip(code.co_freevars, function.__closure__ or ())):
            self._link(Path(name, f"{{}}.__closure__[{k}]", [path]), cell)
        if function is not self._roots[0]:  # The defaults of the kernel are among its arguments.
            names = ["__defaults__"] * bool(code.co_argcount)
            names += ["__kwdefaults__"] * bool(code.co_kwonlyargcount)
            for defaults in self.fields(function, names):
                if self.path(defaults):
                    self.items(defaults)

    def _link(self, path: Path, holder: object) -> None:
        """Registers a holder of variables, which needs no guard until one of them is read."""
        if id(holder) in self._objects:
            self.admit(path, holder)
        else:
            self._objects[id(holder)] = holder, path

    def spell(self, value: Any) -> Path | None:
        """A path that leads to the value or to its equal, if there is one."""
        if path := self.path(value):
            return path
        if is_plain(value):
            return Path(reprlib.repr(value), "", (), self.guards.constant(value).variable)
        if library.is_routine(value) or (
            isinstance(value, library.DEFINITIONS) and library.package(value)
        ):
            return self.pin(library.name_of(value), value)
        if type(value) not in (tuple, slice):
            return None
        parts = value if type(value) is tuple else (value.start, value.stop, value.step)
        if (paths := self._spell_all(parts)) is None:
            return None
        prefix, separator = ("slice", ":") if type(value) is slice else ("", ", ")
        name = separator.join(x.name for x in paths)
        return Path(name, f"{prefix}({'{}, ' * len(paths)})", paths)

    def _spell_all(self, values: Iterable[object]) -> list[Path] | None:
        paths = [self.spell(value) for value in values]
        return None if None in paths else list(filter(None, paths))

    def distinguish(self, value: object) -> None:
        """The trace relies on this object's being no other one that is distinguished."""
        if self.path(value) and not _is_known_by_identity(value):
            self._distinct.add(id(value))

    # Reads

    def _is_new(self, place: _PlaceId, value: Any) -> bool:
        """Whether the read needs a guard. It does again if another thread has changed the value."""
        if self._is_written(place):
            return False
        self._check_counters(place, value)
        if place in self._read:
            known: Any = self._read[place]
            if known is value:
                return False
            if type(known) is type(value) is types.MethodType and known == value:
                self._objects.setdefault(id(value), (value, self._path(known)))
                return False
            if _are_interchangeable(known, value):
                return False
        self._read[place] = value
        return True

    def _found(self, place: _PlaceId, value: Any, read: Callable[[], Path], opens: bool) -> Any:
        """Guards the read of a place. With `opens`, the reader takes the result for the value."""
        copy = self._copies.get(place, MISSING) if opens else MISSING
        is_same = copy is not MISSING and _are_interchangeable(self.numbers.original(copy), value)
        if is_same and not self._is_written(place):
            self._check_counters(place, value)
            return copy
        if not self._is_new(place, value):
            return value
        if not opens:
            self.admit(read(), value)
        elif (copy := self._open(read(), value)) is not value:
            self._copies[place] = copy
            del self._read[place]  # Any other reader still needs the guard on its value.
            return copy
        return value

    def variable(self, holder: Any, name: str, value: object, *, opens: bool = False) -> Any:
        if not (path := self.path(holder)):
            return value
        place = _place(holder, name, False)
        if type(holder) is types.CellType:
            read = Path(name, "{}.cell_contents", [path])
            if value is MISSING:
                read = Path(name, "{}({})", [self.guards.constant(cell_value), path])
            return self._found(place, value, lambda: read, opens)
        if value is MISSING:
            if self._is_new(place, value):
                self.guards.require(name, MISSING, f"{name!r} not in {{}}", path)
        elif name in holder:
            return self._found(place, value, lambda: Path(name, f"{{}}[{name!r}]", [path]), opens)
        else:
            self.variable(holder, name, MISSING)
            self.pin("builtins", builtins)
            self.fields(builtins, [name])
        return value

    def attribute(self, owner: object, name: str, value: object, *, opens: bool = False) -> Any:
        read = functools.partial(self._attribute_path, owner, name, value)
        return self._found((id(owner), True, name), value, read, opens)

    def _attribute_path(self, owner: object, name: str, value: object) -> Path:
        path = self._path(owner)
        if (
            value is not MISSING
            and name.isascii()
            and name.isidentifier()
            and not keyword.iskeyword(name)
        ):
            return Path(f"{path.name}.{name}", f"{{}}.{name}", [path])
        operands = [path, *map(self.guards.constant, (name, MISSING))]
        # The hooks go on to observe a `__getattr__` that is the user's own.
        fallback = getattr(type(owner), "__getattr__", None)
        is_own = fallback and (
            not library.package(fallback) or library.is_borrowed(fallback, "__getattr__")
        )
        operands.insert(0, self.guards.constant(_stored if is_own else getattr))
        return Path(f"{path.name}.{name}", "{}({}, {}, {})", operands)

    def fields(self, owner: object, names: Iterable[str]) -> list[Any]:
        """Reads attributes of an outside object, and gives their values."""
        values = []
        for name in names:
            values.append(value := getattr(owner, name, MISSING))
            self.attribute(owner, name, value)
        return values

    def entry(self, cls: type, name: str) -> None:
        """Guards what a class itself holds under a name, and runs no descriptor."""
        value, path = vars(cls).get(name, MISSING), self.pin(cls.__name__, cls)
        if self._is_new((id(cls), False, name), value):
            operands = [path, *map(self.guards.constant, (name, MISSING))]
            self.admit(Path(f"{path.name}.{name}", "{}.__dict__.get({}, {})", operands), value)

    def item(self, container: object, key: object, value: object, *, opens: bool = False) -> Any:
        """Guards `container[key]`. The result is `NO_PATH` if the key has none."""
        if not isinstance(container, dict):
            self.check_steady(container)
        place = _place(container, key, False)
        if (index := self.spell(key)) is None:
            return NO_PATH if self._is_new(place, value) else value
        path = self._path(container)
        read = Path(f"{path.name}[{index.name}]", "{}[{}]", [path, index])
        if value is MISSING:
            read = Path(read.name, "{}({}, {})", [self.guards.constant(_item), path, index])
        return self._found(place, value, lambda: read, opens)

    def has(self, container: Any, key: object) -> bool:
        """Guards `key in container`. The result is False if the key has no path."""
        if not isinstance(container, dict):
            self.check_steady(container)
        place = id(container), False, _key(key)
        if self._is_written(place) or (id(container), True, place) in self._read:
            return True
        if (index := self.spell(key)) is None:
            return False
        path = self._path(container)
        self._read[id(container), True, place] = found = key in container
        self.admit(Path(f"{index.name} in {path.name}", "{} in {}", [index, path]), found)
        return True

    def items(self, container: Any) -> list[object]:
        """Guards the length, keys and direct items of an outside container, and gives them."""
        self.check_steady(container)
        values, kind = _items(container), type(container)
        if id(container) in self._listed:
            return values
        self._listed.add(id(container))
        path, constant = self._path(container), self.guards.constant
        name, whole = f"the contents of {path.name}", path
        listed = path if kind in (list, tuple) else Path(name, "{}({})", [constant(_items), path])
        if _MARSHALLED.issuperset(map(type, values)):
            # This is the quickest comparison that tells 1 from True, and 0.0 from -0.0.
            shown, whole = (
                (kind(container), path) if kind in _EXACT_CONTAINERS else (values, listed)
            )
            operands = constant(marshal.dumps), whole, constant(marshal.dumps(shown, 2))
            self.guards.require(name, shown, "{}({}, 2) == {}", *operands)
            return values
        self.admit(Path(f"len({path.name})", "len({})", [listed]), len(values))
        labels = [f"{path.name}[{k}]" for k in range(len(values))]
        if library.is_mapping(container):
            keys = values[: len(values) // 2]
            labels = [f"key {k} of {path.name}" for k in range(len(keys))]
            labels += [f"{path.name}[{reprlib.repr(x) if is_plain(x) else '…'}]" for x in keys]
        for k, (label, value) in enumerate(zip(labels, values)):
            self.admit(Path(label, f"{{}}[{k}]", [listed]), value)
        return values

    def repeat(
        self,
        function: object,
        args: Iterable[object],
        result: object,
        kwargs: Mapping[str, object] = types.MappingProxyType({}),
    ) -> bool:
        """Guards a call by making it again. The result is False if an operand has no path."""
        operands = [function, *args, *kwargs.values()]
        if (paths := self._spell_all(operands)) is None or not all(map(str.isidentifier, kwargs)):
            return False
        place = id(function), False, (*map(_key, operands), *kwargs)
        if self._is_new(place, result):
            slots = ["{}"] * (len(paths) - 1 - len(kwargs)) + [f"{key}={{}}" for key in kwargs]
            name = f"{paths[0].name}({', '.join(x.name for x in paths[1:])})"
            self.admit(Path(name, f"{{}}({', '.join(slots)})", paths), result)
        return True

    # Writes

    def write(
        self, holder: object, key: object, is_attribute: bool, is_in_force: Callable[[], bool]
    ) -> None:
        self.change(holder)
        if not self._is_written(place := _place(holder, key, is_attribute)):
            self._written[place] = is_in_force

    def _is_written(self, place: _PlaceId) -> bool:
        return place in self._written and self._written[place]()

    def count(self, holder: object, key: object, is_attribute: bool) -> None:
        """The trace accumulates in a place, and has not looked at what it held."""
        if not self._is_written(place := _place(holder, key, is_attribute)):
            self.accumulate(holder)
            self._counters.setdefault(place[2], []).append((holder, is_attribute))

    def change(self, holder: object) -> None:
        """The trace is about to change the object, in a way that a second run would not add to."""
        if id(holder) not in self._changed:
            self._changed[id(holder)] = _glance(holder)

    def accumulate(self, holder: object) -> None:
        self.change(holder)
        self._accumulators.add(id(holder))

    def check_steady(self, holder: object) -> None:
        """Gives up if the trace has accumulated in any part of the object."""
        if id(holder) in self._accumulators:
            self.give_up(f"it adds to {self._path(holder).name}, and then reads it")

    def check_uncounted(
        self, holder: object, key: object, is_attribute: bool, value: object
    ) -> None:
        """Gives up if the value, which was read from a place, is that of a counter."""
        if isinstance(holder, list | collections.deque):
            self.check_steady(holder)
        if not self._is_written(place := _place(holder, key, is_attribute)):
            self._check_counters(place, value)

    def _check_counters(self, place: _PlaceId, value: object) -> None:
        """A counter may be read through another holder, as a class's is through an instance."""
        key: Any = place[2]
        for holder, is_attribute in self._counters.get(key, ()):
            if id(holder) == place[0] or (
                isinstance(key, str)
                and value is (getattr(holder, key, MISSING) if is_attribute else holder.get(key))
            ):
                name = key if isinstance(key, str) else self._path(holder).name
                self.give_up(f"it adds to {name}, and then reads it")


def _are_interchangeable(a: object, b: object) -> bool:
    return is_plain(a) and is_plain(b) and plain.token(a) == plain.token(b)


def _is_known_by_identity(value: Any) -> bool:
    """Whether guards demand this very object, as no reads of it would tell it from another."""
    kind = type(value)
    if kind is types.FunctionType:
        return bool(library.package(value))
    if issubclass(kind, type | types.ModuleType | enum.Enum | Tensor) or library.is_routine(value):
        return True
    return callable(value) and library.package(kind) == "pypto"


def _key(key: object) -> Hashable:
    if type(key) is str:
        return key
    if type(key) is slice:
        return slice, _key(key.start), _key(key.stop), _key(key.step)
    if type(key) is tuple:
        return tuple, *map(_key, key)
    return plain.token(key) if is_plain(key) else _Same(key)


class _Same:
    """Makes a key of an object's identity."""

    def __init__(self, value: object) -> None:
        self._value = value

    def __hash__(self) -> int:
        return id(self._value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other._value is self._value


def _place(holder: object, key: object, is_attribute: bool) -> _PlaceId:
    return id(holder), is_attribute, None if type(holder) is types.CellType else _key(key)


def _items(container: Any) -> list[object]:
    """The items of a container; for a mapping, its keys and then its values.

    The methods of a built-in class are called directly, as a subclass may override them.
    """
    kind: Any
    for kind in library.MAPPINGS:
        if isinstance(container, kind):
            return [*kind.keys(container), *kind.values(container)]
    for kind in library.SEQUENCES:
        if isinstance(container, kind):
            return [*kind.__iter__(container)]
    return (
        [*container.keys(), *container.values()] if library.is_mapping(container) else [*container]
    )


def _glance(holder: Any) -> int:
    """A hash of which objects a cell, a container or an instance holds directly."""
    fields = vars(holder) if type(holder).__dictoffset__ else None
    return hash(tuple(map(id, gc.get_referents(holder, fields))))


def _special_methods(cls: type) -> set[str]:
    return {name for name, x in vars(cls).items() if name.startswith("__") and callable(x)}


def _stored(owner: Any, name: str, default: object) -> object:
    kind: Any = type(owner)
    try:
        return kind.__getattribute__(owner, name)
    except AttributeError:
        return default


def _item(container: Any, key: object) -> object:
    try:
        return container[key]
    except LookupError:
        return MISSING


def cell_value(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING

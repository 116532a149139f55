"""Guards everything inside a value that is given to code which the trace cannot observe."""

from __future__ import annotations

import builtins
import dis
import enum
import functools
import gc
import types
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch

from pypto.frontend.jit import library
from pypto.frontend.jit.guards import plain
from pypto.frontend.jit.guards.builder import Identity, Path
from pypto.frontend.jit.guards.outside import Outside, cell_value
from pypto.frontend.jit.guards.plain import MISSING
from pypto.frontend.jit.library import Effect
from pypto.frontend.jit.rewriting import source
from pypto.language.tensor import Tensor

# These entries of a class describe it, or give access to fields that are guarded anyway.
_METADATA = frozenset(
    "__module__ __doc__ __annotations__ __dataclass_fields__ __dataclass_params__ __match_args__"  # noqa: SIM905
    " __orig_bases__ __parameters__ __abstractmethods__ _abc_impl __slots__ __slotnames__".split()
)
_LEAVES = float, types.ModuleType, types.CodeType, types.FrameType, types.TracebackType


class Escapes:
    def __init__(self, outside: Outside) -> None:
        self._outside = outside
        self.guarded: set[int] = set()  # the outside objects that are guarded whole

    def guard(self, value: object, *, only_own: bool = False) -> bool:
        """Says whether the value holds a function or a generator that the trace has made.

        With `only_own`, it passes over objects from outside, and so guards only open numbers.
        """
        outside, waiting, seen, has_callback = self._outside, [value], set[int](), False
        while waiting and not outside.reason:
            value = waiting.pop()
            if type(value) in plain.EXACT or id(value) in self.guarded or id(value) in seen:
                continue
            if outside.numbers.is_open(value):
                outside.numbers.fix(value)
            elif path := outside.path(value):
                if only_own:
                    continue
                self.guarded.add(id(value))
                outside.check_steady(value)
                waiting += self._parts(value, path)
            else:
                seen.add(id(value))
                has_callback |= type(value) in (types.FunctionType, types.GeneratorType)
                waiting += self._parts_of_own(value)
        if has_callback:  # No hook sees it read the variables of the function that made it.
            outside.numbers.fix_all()
        return has_callback

    def _parts_of_own(self, value: Any) -> Iterable[object]:
        """What an object that the trace has made holds. Some of that may be from outside."""
        kind = type(value)
        if kind in (list, tuple):
            return value  # type: ignore[no-any-return]
        if kind is types.FunctionType:
            # The hooks report what a rewritten function reads from its closure.
            cells = () if source.is_rewritten(value.__code__) else value.__closure__ or ()
            defaults = value.__defaults__, value.__kwdefaults__
            return *defaults, *map(cell_value, cells)
        if kind is types.GeneratorType:
            return value.gi_frame.f_locals.values() if value.gi_frame else ()
        if issubclass(kind, type):
            return () if library.package(value) else (*vars(value).values(), *value.__bases__)
        if (
            issubclass(kind, _LEAVES)
            or library.is_routine(value)
            or library.package(kind) == "pypto"
        ):
            return ()
        return gc.get_referents(value)

    def _parts(self, value: Any, path: Path) -> Iterable[object]:
        """Guards what an outside object holds directly, and gives that."""
        kind, outside = type(value), self._outside
        if kind in (list, tuple, dict):
            return outside.items(value)
        if issubclass(kind, types.ModuleType):
            if library.package(value) != "pypto":
                outside.give_up(f"it passes the module {value.__name__} to code without source")
            return ()
        if issubclass(kind, type) and not library.package(value):
            return self._parts_of_class(value, path)
        if kind is types.FunctionType and not library.package(value):
            return self._parts_of_function(value)
        if issubclass(kind, library.DEFINITIONS) or library.is_routine(value):
            return self._parts_of_library_function(value)
        if kind in (types.BuiltinMethodType, types.MethodWrapperType):
            return *self._parts_of_library_function(value), value.__self__
        if issubclass(kind, Tensor):
            return ()
        if callable(value) and library.package(kind) == "pypto":
            return outside.fields(value, ["__wrapped__"])
        if issubclass(kind, enum.Enum):
            names = [name for name in vars(value) if not _is_enum_machinery(name)]
            return kind, *outside.fields(value, ["_value_", *names])
        return self._parts_of_instance(value, path)

    def _parts_of_instance(self, value: Any, path: Path) -> Iterator[object]:
        kind, outside = type(value), self._outside
        if not all(map(library.is_readable, kind.__mro__)):
            outside.give_up(
                f"it uses {path.name}, and guards cannot see into {library.name_of(kind)}"
            )
            return
        if isinstance(value, np.ndarray | torch.Tensor):
            self._guard_elements(value, path)
            if isinstance(value, torch.Tensor) and value.is_leaf:
                yield from outside.fields(value, ["grad"])
        elif library.compares_by_identity(kind):
            outside.distinguish(value)
        if isinstance(value, (*library.SEQUENCES, *library.MAPPINGS)):
            yield from outside.items(value)
        for base in kind.__mro__:
            yield from outside.fields(value, library.FIELDS.get(base, ()))
            if "__slots__" in vars(base):
                slots = [k for k, x in vars(base).items() if type(x) is types.MemberDescriptorType]
                yield from outside.fields(value, slots)
        if kind.__dictoffset__:
            yield from outside.fields(value, ["__dict__"])
        yield kind

    def _guard_elements(self, array: object, path: Path) -> None:
        guards, name = self._outside.guards, f"the contents of {path.name}"
        if (digest := plain.digest(array)) is None:
            self._outside.give_up(f"{name} cannot be checked")
        operands = guards.constant(plain.digest), path, guards.constant(digest)
        guards.require(name, Identity(digest), "{}({}) == {}", *operands)

    def _parts_of_class(self, cls: type, path: Path) -> Iterator[object]:
        outside = self._outside
        count = outside.guards.constant(len(vars(cls)))
        outside.guards.require(
            f"the class {path.name}", None, "len({}.__dict__) == {}", path, count
        )
        for name, value in list(vars(cls).items()):
            is_member = isinstance(cls, enum.EnumType) and (
                _is_enum_machinery(name) or name in cls.__members__
            )
            if not (name in _METADATA or isinstance(value, library.ACCESSORS) or is_member):
                outside.entry(cls, name)
                yield value
        for base in *cls.__bases__, type(cls):
            if not library.package(base):
                yield base
            elif not issubclass(base, type) and not all(map(library.is_readable, base.__mro__)):
                outside.give_up(f"it uses {path.name}, a kind of {library.name_of(base)}")

    def _parts_of_function(self, function: types.FunctionType) -> Iterator[object]:
        """Python runs the function as it is, so it may read all that its code names."""
        outside, code = self._outside, function.__code__
        yield from outside.fields(function, ["__defaults__", "__kwdefaults__", "__dict__"])
        cells = dict(zip(code.co_freevars, function.__closure__ or ()))
        chains, hazard = _scan(code)
        if hazard:
            outside.give_up(f"it runs {function.__qualname__} unobserved, which {hazard}")
        for name, *attributes in chains:
            if name in cells:
                outside.variable(cells[name], name, value := cell_value(cells[name]))
            else:
                value = function.__globals__.get(name, getattr(builtins, name, MISSING))
                outside.variable(function.__globals__, name, value)
            while attributes and isinstance(value, types.ModuleType) and outside.path(value):
                [value] = outside.fields(value, [attributes.pop(0)])
            yield value

    def _parts_of_library_function(self, function: Any) -> Iterable[object]:
        outside = self._outside
        if library.effect(function) in (Effect.QUERY, Effect.UNKNOWN):
            outside.give_up(f"it uses {library.name_of(function)}")
        if type(function) is not types.FunctionType or not function.__closure__:
            return ()
        if library.package(function) == "pypto":
            return outside.fields(function, ["__wrapped__"])
        [cells] = outside.fields(function, ["__closure__"])
        values = [cell_value(cell) for cell in outside.items(cells)]  # type: ignore[arg-type]
        for name, cell, value in zip(function.__code__.co_freevars, cells, values):
            outside.variable(cell, name, value)
        return values


def _is_enum_machinery(name: str) -> bool:
    is_reserved = name[0] == name[-1] == "_" and not name.startswith("__")
    return is_reserved or name in ("__objclass__", "__new__", "__new_member__")


@functools.lru_cache(maxsize=256)
def _scan(code: types.CodeType) -> tuple[list[tuple[str, ...]], str]:
    """Finds the outer variables that code loads, each with the attributes that it takes at once.

    It also says what the code does that no guard can cover, if anything.
    """
    chains: list[list[str]] = []
    hazard = ""
    for part in source.nested(code):
        chain: list[str] = []
        for instruction in dis.get_instructions(part):
            operation, name = instruction.opname, instruction.argval
            if operation in ("LOAD_ATTR", "LOAD_METHOD"):
                chain.append(name)
                if hasattr(torch.Tensor, name) and library.is_random(name):
                    hazard = "may draw random numbers"
            elif operation != "EXTENDED_ARG":
                chain = [name]
                is_free = operation.endswith("DEREF") and name in code.co_freevars
                if operation.startswith("LOAD") and (
                    is_free or operation.endswith(("GLOBAL", "GLOBALS", "NAME"))
                ):
                    chains.append(chain)
                elif operation == "IMPORT_NAME":
                    hazard = "has an import"
    return list(dict.fromkeys(map(tuple, chains))), hazard

"""What is known about library code, whose reads a trace cannot observe.

The tables list what is safe. Whatever they omit may depend on anything, such as a clock or a file,
so a kernel that uses it is traced at each launch.
"""

from __future__ import annotations

import collections
import enum
import functools
import os
import sys
import types
import weakref
from typing import Any

import numpy as np
import torch

from pypto.frontend.jit.rewriting.texts import is_library


class Effect(enum.Enum):
    """Says what the result of a call depends on, and so how it is guarded."""

    SINK = enum.auto()  # It only shows its arguments to a person, and has no result.
    NONE = enum.auto()  # It depends on the arguments' types at most.
    ITEMS = enum.auto()  # It depends on the direct items of the arguments.
    LOOKUP = enum.auto()  # It depends on a small part of an argument, so guards repeat the call.
    WHOLE = enum.auto()  # It may depend on anything inside the arguments.
    QUERY = enum.auto()  # It depends on the state of the process, so guards repeat the call.
    UNKNOWN = enum.auto()


# For each package, the names that are exceptions to the rule in `_PURE`.
_NAMES = {
    Effect.SINK: {
        "builtins": "print breakpoint",
        "logging": "debug info warning warn error exception critical log",
        "pdb": "set_trace",
        "pprint": "pprint pp",
        "traceback": "print_exc print_stack",
        "warnings": "warn",
    },
    Effect.NONE: {
        "builtins": "callable type slice super object staticmethod"
        " classmethod property object.__init__ object.__new__ __build_class__",
        "functools": "partial",
        "io": "write flush",
        "time": "sleep",
        "torch": "Module.__init__",
        "types": "SimpleNamespace",
        "typing": "cast",
    },
    Effect.ITEMS: {
        "builtins": "len bool list tuple zip enumerate reversed iter next",
        "itertools": "chain combinations cycle islice pairwise permutations product zip_longest",
    },
    Effect.LOOKUP: {
        "builtins": "id vars __getattribute__ __getitem__",
        "numpy": "shape ndim size",
        "torch": "Module.__getattr__ size dim ndimension numel nelement stride element_size"
        " is_contiguous is_floating_point data_ptr storage_offset is_tensor",
    },
    Effect.QUERY: {
        "contextvars": "get",
        "importlib": "import_module",
        "logging": "getLogger isEnabledFor getEffectiveLevel",
        "os": "getenv cpu_count",
        "posix": "cpu_count getpid getcwd",
        "torch": "get_default_dtype get_default_device get_num_threads is_grad_enabled is_available"
        " is_initialized device_count current_device get_rank get_world_size get_last_lr",
    },
    Effect.WHOLE: {
        "contextlib": "contextmanager helper nullcontext suppress ExitStack",
        "torch": "Tensor Size device finfo iinfo",
    },
    Effect.UNKNOWN: {
        "builtins": "open input eval exec globals locals dir __import__ __subclasses__",
        "numpy": "load loadtxt genfromtxt fromfile fromregex memmap open_memmap datetime64"
        " get_printoptions geterr",
        "torch": "from_file",
        "typing": "get_type_hints",
    },
}
_EFFECTS = {
    (package, name): effect
    for effect, packages in _NAMES.items()
    for package, names in packages.items()
    for name in names.split()
}
# The functions of these packages depend on their arguments alone.
_PURE = frozenset(
    "abc bisect builtins cmath collections copy dataclasses enum fractions functools heapq"  # noqa: SIM905
    " itertools json math numbers numpy operator pypto re reprlib statistics string struct"
    " textwrap types typing".split()
)
_ALIASES = {"collections_abc": "collections", "sre": "re"}

# Instances of these classes keep state that is not in a `__dict__`, under the given names.
FIELDS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    functools.partial: ("func", "args", "keywords"),
    property: ("fget", "fset", "fdel"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    slice: ("start", "stop", "step"),
    collections.defaultdict: ("default_factory",),
    collections.deque: ("maxlen",),
    types.UnionType: ("__args__",),
    types.GenericAlias: ("__origin__", "__args__"),
    torch.finfo: ("dtype",),
    torch.iinfo: ("dtype",),
}
# These descriptors merely give access to a field.
ACCESSORS = (
    types.MemberDescriptorType,
    types.GetSetDescriptorType,
    type(vars(collections.namedtuple("Pair", "first second"))["first"]),
)
DEFINITIONS = types.ModuleType, type, types.FunctionType
SEQUENCES = list, tuple, set, frozenset, collections.deque
MAPPINGS = collections.OrderedDict, dict, types.MappingProxyType
SCALARS = int, float, complex, str, bytes
BUILT_IN = (*SEQUENCES, *MAPPINGS)
# The items of these can be listed, and are the same objects each time.
_CONTAINERS = (
    *BUILT_IN,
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
PROTOCOL = "__iter__", "__next__", "__len__", "__bool__", "__getitem__", "__contains__", "__index__"
LISTING = frozenset({"keys", "values", "items", "copy", "reverse", "__iter__", "__len__"})
# Guards can read all the state of these classes, although they are written in C.
_READABLE = {*FIELDS, *SEQUENCES, *MAPPINGS, *SCALARS, *torch.Tensor.__mro__}
_READABLE |= {np.ndarray, torch.Size, types.SimpleNamespace}
HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8
CACHED_FUNCTION = functools._lru_cache_wrapper
PROXIES = frozenset(weakref.ProxyTypes)
ATTRIBUTE_METHODS = frozenset({"__getattr__", "__setattr__", "__delattr__"})


@functools.lru_cache(maxsize=1024)
def _package(module: str) -> str:
    top = module.partition(".")[0]
    file = getattr(sys.modules.get(top), "__file__", None)
    if not (is_library(file) if file else top in sys.builtin_module_names):
        return ""
    return _ALIASES.get(top.lstrip("_"), top.lstrip("_"))


def is_native(cls: type) -> bool:
    """Whether the class is written in C."""
    is_fixed = not cls.__flags__ & HEAP_TYPE or cls.__flags__ & _IMMUTABLE_TYPE
    return bool(is_fixed) or isinstance(vars(cls).get("__new__"), types.BuiltinFunctionType)


def receiver(function: Any) -> Any:
    """The object to which a method is bound, or None."""
    if type(function) in (types.MethodType, types.BuiltinMethodType, types.MethodWrapperType):
        return None if isinstance(function.__self__, types.ModuleType) else function.__self__
    return None


def unbound(function: Any) -> tuple[Any, ...]:
    """The function behind a method, followed by what it is bound to."""
    if type(function) is types.MethodType:
        return function.__func__, function.__self__
    if (owner := receiver(function)) is None or isinstance(owner, type):
        return (function,)
    # The method may have come through `super()`, so the instance's own class is not asked.
    found = (vars(base).get(function.__name__) for base in type(owner).__mro__ if is_native(base))
    return next(((x, owner) for x in found if type(x) in _ROUTINES), (function,))


def _module(thing: Any) -> str:
    """The name of the module that defines a module, a class or a function."""
    kind = type(thing)
    if kind is types.MethodType:
        return _module(thing.__func__)
    if kind is types.FunctionType:
        in_library = is_library(thing.__code__.co_filename)
        return str(thing.__globals__.get("__name__")) if in_library else ""
    if issubclass(kind, types.ModuleType):
        return str(vars(thing).get("__name__"))
    if issubclass(kind, type):
        # A class that is made at run time may claim to be of `types` or `builtins`.
        members = getattr(sys.modules.get(name := str(thing.__module__)), "__dict__", {})
        return name if members.get(thing.__name__) is thing or is_native(thing) else ""
    if (owner := receiver(thing)) is not None:
        bases = (owner if isinstance(owner, type) else type(owner)).__mro__
        defining = (x for x in bases if thing.__name__ in vars(x) and is_native(x))
        return _module(next(defining, type(owner)))
    if kind in (types.MethodDescriptorType, types.WrapperDescriptorType):
        return _module(thing.__objclass__)
    return str(thing.__module__) if kind is types.BuiltinFunctionType else _module(kind)


def package(thing: object) -> str:
    """The library that defines a module, a class or a function. It is empty for a user's own."""
    return _package(_module(thing))


def is_container(value: object) -> bool:
    """Whether it is a container whose methods are a library's, and so do what their names say."""
    kind = type(value)
    if kind in BUILT_IN:
        return True
    if not issubclass(kind, _CONTAINERS):
        return False
    own = (vars(base) for base in kind.__mro__ if not package(base))
    return all(x.keys().isdisjoint((*PROTOCOL, *LISTING, "__missing__")) for x in own)


def is_mapping(container: object) -> bool:
    return hasattr(type(container), "keys")


def compares_by_identity(cls: Any) -> bool:
    return cls.__eq__ is object.__eq__


def is_routine(value: object) -> bool:
    """Whether the value is a function that is written in C, and is bound to nothing."""
    return type(value) in _ROUTINES and receiver(value) is None


_ROUTINES = {
    types.BuiltinFunctionType,
    types.MethodDescriptorType,
    types.WrapperDescriptorType,
    np.ufunc,
    type(np.sum),
}


def name_of(function: Any) -> str:
    """The name by which a report calls a class or a function."""
    name = getattr(function, "__name__", None) or type(function).__name__
    prefix = package(function)
    return name if prefix in ("", "builtins") else f"{prefix}.{name}"


def is_cached(function: object) -> bool:
    return type(unbound(function)[0]) is CACHED_FUNCTION


def is_borrowed(method: object, name: str) -> bool:
    """Whether a class has the method under another name, as in `__getattr__ = dict.get`."""
    return getattr(method, "__name__", name) != name and hasattr(method, "__get__")


def referent(proxy: Any) -> Any:
    """The object behind a weak proxy, which hands out methods that are bound to that object."""
    return proxy.__getattribute__.__self__


def has_trivial_constructor(cls: Any) -> bool:
    """Whether it is a named tuple, or a class with no constructor of its own."""
    if type(cls) is not type:
        return False
    new, initialise = (getattr(cls, name) for name in ("__new__", "__init__"))
    is_tuple = str(getattr(new, "__globals__", {}).get("__name__")).startswith("namedtuple_")
    return (new is object.__new__ or is_tuple) and initialise is object.__init__


def effect(function: Any) -> Effect:
    """What a call of a library's function, method or class depends on."""
    if is_cached(function):
        return Effect.QUERY
    if not (library := _package(module := _module(function))):
        return Effect.UNKNOWN
    name = getattr(function, "__name__", "")
    for key in getattr(function, "__qualname__", ""), name:
        if found := _EFFECTS.get((library, key)):
            return found
    if library == "torch":
        is_method = isinstance(receiver(function), torch.Tensor | torch.Size)
        is_operator = is_method or getattr(torch._C._VariableFunctions, name, None) is function
        return Effect.WHOLE if is_operator and not is_random(name) else Effect.UNKNOWN
    is_pure = library in _PURE and not module.startswith("numpy.random")
    return Effect.WHOLE if is_pure else Effect.UNKNOWN


@functools.lru_cache(maxsize=1024)
def is_random(name: str) -> bool:
    """Whether torch has an operator of this name that draws random numbers."""
    packet: Any = getattr(torch.ops.aten, name, None) if not name.startswith("__") else None
    if not hasattr(packet, "overloads"):
        return False
    seeded = torch.Tag.nondeterministic_seeded
    return any(seeded in getattr(packet, overload).tags for overload in packet.overloads())


def is_readable(cls: type) -> bool:
    """Whether guards can read all the state that this class adds to an instance."""
    if cls in _READABLE:
        return True
    if is_native(cls):
        return cls.__module__ == "typing"
    module = _module(cls)
    return _package(module) in ("", *_PURE) or module.startswith("torch.nn.")

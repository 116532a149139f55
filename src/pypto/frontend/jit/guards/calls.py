"""Guards a call of code that is not rewritten, and whose reads the trace therefore cannot see.

The guards cover what that code was given, or they repeat the call. `library.py` says which of the
two is enough for a library's function. A user's function without source gets the first, and what
it was given includes the globals that it names.
"""

from __future__ import annotations

import inspect
import types
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch

from pypto.frontend.jit import library
from pypto.frontend.jit.library import Effect

if TYPE_CHECKING:
    from pypto.frontend.jit.guards.reads import Reads

Arguments = Sequence[Any]
Keywords = Mapping[str, Any]

# These methods of containers do not look inside the items.
_TAKING = frozenset({"pop", "popleft", "popitem", "setdefault"})
_ADDING = frozenset({"append", "appendleft", "insert", "clear"})
_EXTENDING = frozenset({"extend", "extendleft", "update", "add", "discard"})


def call(reads: Reads, function: Any, args: Arguments, kwargs: Keywords) -> Any:
    """Makes the call, and guards what its result depends on."""
    if _guard_method(reads, function, args) or _guard_special_case(reads, function, args):
        return function(*args, **kwargs)
    effect = _effect(reads, function, args)
    if effect in (Effect.SINK, Effect.LOOKUP, Effect.QUERY) and reads.numbers:
        reads.escapes.guard([args, kwargs], only_own=True)
    if effect in (Effect.LOOKUP, Effect.QUERY):
        return _call_repeatably(reads, effect, function, args, kwargs)
    if effect is Effect.WHOLE:
        return _call_on_whole(reads, function, args, kwargs)
    if effect is Effect.UNKNOWN:
        reads.give_up(f"it calls {library.name_of(function)}")
    if effect is Effect.ITEMS:
        for argument in args if function is dict else (*args, *kwargs.values()):
            reads.contents(argument)
    return function(*args, **kwargs)


def _effect(reads: Reads, function: Any, args: Arguments) -> Effect:
    if isinstance(function, type) and issubclass(function, BaseException):
        return Effect.NONE if library.package(function.__init__) else Effect.WHOLE
    if function is type and len(args) > 1:  # It makes a class.
        return Effect.WHOLE
    if function is dict and all(library.is_mapping(x) and library.is_container(x) for x in args):
        return Effect.ITEMS
    if library.is_cached(function) and not reads.outside.path(library.unbound(function)[0]):
        return Effect.WHOLE  # The trace has made this cache, so guards cannot call it.
    if not library.package(function):
        return Effect.WHOLE
    effect = library.effect(function)
    # `iter` can take a function, which it calls.
    return Effect.WHOLE if effect is Effect.ITEMS and any(map(inspect.isroutine, args)) else effect


def _guard_special_case(reads: Reads, function: Any, args: Arguments) -> bool:
    """Guards some common calls that need less than their `Effect` says. False for any other."""
    if function is len and args:
        reads.length(args[0])
    elif function is callable and args:
        reads.inherited(type(args[0]), "__call__")
    elif function is isinstance or function is issubclass:
        for classes in args[1:]:
            _guard_class_test(reads, function, args[0], classes)
    elif is_generated_initialiser(function):
        reads.escape(function)
    elif library.has_trivial_constructor(function):
        if reads.outside.path(function):
            reads.outside.fields(function, ["__new__", "__init__"])
    else:
        return False
    return True


def _guard_class_test(reads: Reads, test: Any, subject: object, classes: Any) -> None:
    """Types decide `isinstance`, except for an abstract class or a protocol of the user's."""
    if type(classes) is tuple:
        reads.contents(classes)
        for cls in classes:
            _guard_class_test(reads, test, subject, cls)
    elif type(classes) is not type and isinstance(classes, type) and not library.package(classes):
        reads.outside.repeat(test, [subject, classes], test(subject, classes))


def is_generated_initialiser(function: Any) -> bool:
    """Whether it is the `__init__` of a dataclass, and only stores its arguments."""
    if type(function) is not types.FunctionType:
        return False
    code = function.__code__
    is_generated = code.co_qualname == "__create_fn__.<locals>.__init__"
    return is_generated and "__post_init__" not in code.co_names


def _guard_method(reads: Reads, function: Any, args: Arguments) -> bool:
    """Guards a method of a container that needs less than all of it. False for any other call."""
    owner = library.receiver(function)
    if type(function) is types.MethodDescriptorType and args:
        owner, *args = args
    if owner is None or not (library.is_container(owner) and library.package(function)):
        return False
    name = function.__name__
    if name in ("get", "__contains__") and args:
        reads.contains(owner, key := args[0])
        if name == "get" and key in owner:
            reads.item(owner, key, owner[key])
    elif name in library.LISTING or name in _TAKING:
        reads.contents(owner)
        reads.kept(owner, args[1:])
        for key in args[:1]:
            reads.use_as_key(key)
    elif (name in _ADDING or name in _EXTENDING) and isinstance(owner, library.BUILT_IN):
        _guard_addition(reads, owner, name, args)
    else:
        return False
    return True


def _guard_addition(reads: Reads, owner: object, method: str, args: Arguments) -> None:
    """To add to a container is not to read it, so a kernel that keeps a log is not traced again."""
    for argument in args if method in _EXTENDING else ():
        is_copied = method.startswith("extend") or library.is_mapping(argument)
        (reads.contents if is_copied and library.is_container(argument) else reads.escape)(argument)
    reads.kept(owner, args)
    if reads.outside.path(owner):
        is_idempotent = type(owner) in (dict, set)
        (reads.outside.change if is_idempotent else reads.outside.accumulate)(owner)
        reads.changing(owner)


def _call_repeatably(
    reads: Reads, effect: Effect, function: Any, args: Arguments, kwargs: Keywords
) -> Any:
    outside, (unbound, *operands) = reads.outside, (*library.unbound(function), *args)
    if unbound is object.__getattribute__ and len(operands) == 2 and not outside.path(operands[0]):
        reads.attribute(operands[0], operands[1], None)  # It may come from the class.
    if effect is Effect.LOOKUP and not any(map(outside.path, operands)):
        return function(*args, **kwargs)
    reason = f"it calls {library.name_of(function)} with an object that it has made"
    try:
        result = function(*args, **kwargs)
    except Exception as error:
        if not outside.repeat(_raised, [unbound, *operands], type(error), kwargs):
            reads.give_up(reason)
        raise
    if effect is Effect.LOOKUP and len(operands) == 2:
        holder, key = operands
        outside.check_uncounted(holder, key, unbound is object.__getattribute__, result)
    if not outside.repeat(unbound, operands, result, kwargs):
        reads.give_up(reason)
    return result


def _raised(function: Any, /, *args: Any, **kwargs: Any) -> type | None:
    try:
        function(*args, **kwargs)
    except Exception as error:
        return type(error)
    return None


def _call_on_whole(reads: Reads, function: Any, args: Arguments, kwargs: Keywords) -> Any:
    def escaping(value: object) -> object:
        reads.escape(value)
        return value

    if (package := library.package(function)) == "torch":
        call(reads, torch.get_default_dtype, (), {})
    is_lazy = isinstance(function, type) and issubclass(function, Iterator)
    has_callback = reads.escapes.guard(function)

    def give(argument: Any) -> object:
        nonlocal has_callback
        is_own = package and not reads.outside.path(argument)
        is_stream = isinstance(argument, Iterator) and not hasattr(argument, "__getitem__")
        if is_own and is_stream and library.package(type(argument)):
            # Only what it yields is consumed, which may be far less than what it looks at.
            return map(escaping, argument)
        has_callback |= reads.escapes.guard(argument)
        if is_own and is_lazy and callable(argument):  # `filter` calls it after it has returned.
            return lambda *operands: escaping(argument(*operands))
        return argument

    args, kwargs = [*map(give, args)], {name: give(value) for name, value in kwargs.items()}
    outer, reads.is_called_back = reads.is_called_back, has_callback
    try:
        return function(*args, **kwargs)
    finally:
        reads.is_called_back = outer

"""The hooks for operators, which may read their operands or run the user's code."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

from pypto.frontend.jit.flow import given, integers
from pypto.frontend.jit.flow.phis import Conflict, Phi, is_integer, sample_of
from pypto.frontend.jit.guards.open_numbers import is_number
from pypto.frontend.jit.hooks import callees, control, fractions
from pypto.frontend.jit.hooks.callees import adapt, special
from pypto.frontend.jit.hooks.unseen import unseen
from pypto.frontend.jit.numbers import settled
from pypto.frontend.jit.structured import active
from pypto.language import assertions, choices, floats, pitfalls, symbolic
from pypto.language.symbolic import NotConcrete, SymbolicScalar
from pypto.language.tensor import Tensor
from pypto.language.unknown import Unknown

_ATOMS = tuple(given.ATOMS)  # Unlike `given.SIMPLE`, this leaves out enums.
_MIRRORED = {"lt": "gt", "gt": "lt", "le": "ge", "ge": "le", "eq": "eq", "ne": "ne"}


def operate(name: str, *operands: Any) -> Any:
    """Applies the operator whose method is `__name__`."""
    function = getattr(operator, f"__{name}__")
    if name == "mod" and type(operands[0]) is str and symbolic.quote.get():
        function = assertions.interpolated
    if (form := active()) and (result := fractions.operate(form, name, operands)) is not None:
        return result
    if form and (numbers := form.reads.numbers):
        if any(map(numbers.is_open, operands)) and all(map(is_number, operands)):
            return numbers.compute(function, *operands)
        has_tensor = any(type(x) is Tensor for x in operands)
        take = functools.partial(callees.operand, form) if has_tensor else numbers.fix
        operands = tuple(map(take, operands))
    for operand in operands:
        if isinstance(operand, Unknown):
            return _on_unknown(function, operand, operands)
        if not isinstance(operand, _ATOMS):
            return _on_objects(name, function, *operands)
    if name in integers.RULES and form and form.phi_inputs:
        form.integers.note(name, operands)
    return function(*operands)


def _on_unknown(function: Callable[..., Any], unknown: Unknown, operands: Sequence[Any]) -> Any:
    """Arithmetic gives another unknown number, so that a counter which nothing uses is no error."""
    is_symbolic = any(isinstance(operand, SymbolicScalar) for operand in operands)
    result = unknown if is_symbolic else function(*operands)
    if not isinstance(result, Unknown):
        unknown.on_use()
    return result


def _on_objects(name: str, function: Callable[..., Any], *operands: Any) -> Any:
    if (form := active()) is None:
        return function(*operands)
    first, *rest = operands
    if name in ("eq", "ne"):
        pitfalls.check_comparison(first, rest)
    is_in_place = name[0] == "i" and name != "invert"
    plain = name[1:] if is_in_place else name
    attempts = [(first, x, rest) for x in dict.fromkeys([name, plain])]
    for other in rest:
        reflected = _MIRRORED.get(plain, f"r{plain}")
        position = len(attempts) - _goes_first(type(other), type(first), reflected)
        attempts.insert(position, (other, reflected, [first]))
    if any(special(owner, f"__{method}__") for owner, method, _ in attempts):
        for owner, method, others in attempts:
            bound = special(owner, f"__{method}__") or getattr(owner, f"__{method}__", None)
            if bound and (result := adapt(bound)(*others)) is not NotImplemented:
                return result
    if name == "iadd" and isinstance(first, list):
        adapt(first.extend)(*rest)
        return first
    if is_in_place and hasattr(first, f"__{name}__"):
        return unseen(function, *operands)
    try:
        result = function(*map(escaped, operands))
    except NotConcrete:
        if name not in ("eq", "ne") or not all(isinstance(x, list | tuple) for x in operands):
            raise
        return equal(*operands) if name == "eq" else control.negate(equal(*operands))
    is_new = not (isinstance(result, _ATOMS) or any(result is x for x in operands))
    return form.state.born(result) if is_new else result


def equal(a: Any, b: Any) -> Any:
    """`a == b` as a bool or a scalar, where they may be lists or tuples of run-time scalars."""
    if not any(isinstance(a, kind) and isinstance(b, kind) for kind in (list, tuple)):
        return a is b or control.boolean(a == b)
    return len(a) == len(b) and functools.reduce(operator.and_, map(equal, a, b), True)


def _goes_first(right: type, left: type, reflected: str) -> bool:
    """Python asks a subclass on the right first: if it compares, or has a method of its own."""
    own, inherited = (getattr(kind, f"__{reflected}__", None) for kind in (right, left))
    is_subclass = right is not left and left in right.__mro__
    return is_subclass and (reflected in _MIRRORED or own is not inherited)


def escaped(value: Any) -> Any:
    """Gives `value`, which Python is about to read in some way that no hook sees."""
    if (form := active()) is None:
        return value
    if not isinstance(value, _ATOMS):
        form.state.escape([value])
        form.reads.escape(value)
    return form.reads.numbers.fix(value)


def is_number_or_text(value: object) -> bool:
    """Whether an augmented assignment would replace the value on every path, not change it."""
    sample = sample_of(value)
    return is_integer(sample) or isinstance(sample, float | str | bytes | tuple)


def is_followed(value: object) -> bool:
    """Whether a variable can hold it, so that an update of it has to be traced."""
    return not isinstance(value, Conflict) and is_integer(sample_of(value))


def update(name: str, old: Any, other: Any) -> Any:
    """The result of an augmented assignment to a place that holds `old`.

    It is no error to update what no variable can hold, as long as nothing reads the result.
    """
    is_lost = isinstance(old, Phi | Conflict) and not is_followed(old)
    other = floats.watcher.get().fix(other) if is_lost else other
    if not (is_lost and is_number_or_text(old) and type(other) in (int, float, str, bytes, tuple)):
        return settled(operate(name, control.read(old), other))
    sample = operate(name, old.sample, other)
    return (
        Conflict(old.text, sample)
        if isinstance(old, Conflict)
        else Conflict.of(old.name, old.sample, sample)
    )


def identical(a: Any, b: Any) -> Any:
    """`a is b`."""
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return choices.identical(a, b)
    if (form := active()) and form.reads.numbers:
        a, b = form.reads.numbers.for_identity(a, b)
    if any(map(control.is_run_time, (a, b))) and bool in (type(a), type(b)):
        return a == b  # a flag that the paths set differently has become a scalar
    if form and not (isinstance(a, _ATOMS) or isinstance(b, _ATOMS)):
        form.reads.identity(a, b)
        if a is not b and type(a) is type(b) and form.state.frozen.keys() & {id(a), id(b)}:
            Conflict.of("(an operand of `is`)", a, b).refuse()
    return a is b


def is_none(operand: Callable[[], Any]) -> bool:
    """`operand() is None`, which must not depend on the path."""
    if (form := active()) is None:
        return operand() is None
    outer, form.tests_for_none = form.tests_for_none, True
    try:
        return operand() is None
    finally:
        form.tests_for_none = outer

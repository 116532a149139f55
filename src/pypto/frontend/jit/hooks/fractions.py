"""Float arithmetic on scalars, which PyPTO refuses, and only a kernel's own Python gets."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pypto.frontend.jit.hooks.callees import FUNCTIONS, operand
from pypto.frontend.jit.hooks.unseen import unseen
from pypto.frontend.jit.structured import Structured, active
from pypto.language.extensions import Extension
from pypto.language.symbolic import Quotient, SymbolicScalar
from pypto.language.symbolic_floats import SymbolicFloat, is_real
from pypto.language.unknown import Unknown

_OPERATORS = {"add": "add", "sub": "sub", "mul": "mul", "truediv": "div", "pow": "pow"}
_FUNCTIONS: dict[Any, str] = {float: "", math.pow: "pow"} | {
    getattr(module, name): name for module in (math, np) for name in ("sqrt", "exp", "log", "log2")
}
_LARGEST_POWER = 8  # of a scalar, that is still worth a product


def operate(form: Structured, name: str, operands: Sequence[Any]) -> Any:
    """The result of an operator, or None unless it is such arithmetic."""
    primitive = _OPERATORS.get(name.removeprefix("i"))
    if not (primitive and _are_symbolic(operands)):
        return None
    if any(map(_is_float, operands)):
        return _applied(form, primitive, operands)
    if primitive != "pow" or not isinstance(operands[1], int):
        return None
    base, exponent = operands[0], form.reads.numbers.fix(operands[1])
    if exponent < 0:
        return _applied(form, primitive, operands)
    return math.prod([base] * exponent) if exponent <= _LARGEST_POWER else None


def _is_float(x: object) -> bool:
    """PyPTO has a `Quotient` as an integer where it meets a scalar."""
    return isinstance(x, float | np.floating | SymbolicFloat) and not isinstance(x, Quotient)


def _are_symbolic(operands: Sequence[object]) -> bool:
    return any(isinstance(x, SymbolicScalar | SymbolicFloat) for x in operands) and all(
        is_real(x) and not isinstance(x, Unknown) for x in operands
    )


def _applied(form: Structured, primitive: str, operands: Sequence[Any]) -> SymbolicFloat:
    form.uses(Extension.SCALAR_FLOAT)
    return SymbolicFloat(primitive, *(operand(form, x) for x in operands))


def _call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """A scalar that is known while compiling serves as an int, as it does in PyPTO."""
    form, primitive = active(), _FUNCTIONS[function]
    fits = not kwargs and len(args) == 1 + (primitive == "pow") and _are_symbolic(args)
    if not (form and fits) or all(_is_known(form, x) for x in args):
        return unseen(function, *args, **kwargs)
    return _applied(form, primitive, args)


def _is_known(form: Structured, x: object) -> bool:
    if isinstance(x, SymbolicScalar):
        return x.is_concrete() or form.guesses.value(x._expr) is not None
    return not isinstance(x, SymbolicFloat)


FUNCTIONS.update({id(function): functools.partial(_call, function) for function in _FUNCTIONS})

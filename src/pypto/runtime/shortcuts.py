"""Calls of an operator that go round torch's dispatcher where that would add nothing.

The dispatcher, with the layers of Python that torch puts in it, takes many times as long as a small
kernel. So a generated function of the operator's signature finds out whether anything could tell:

    def call(x, eps=defaults[1]):
        if (type(eps) is float or type(eps) is int) and is_unwatched():
            if screen(sieve, x) == PLAIN:
                return run(x, float(eps))
            ...
        return dispatch(x, eps)
"""

from __future__ import annotations

import builtins
import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.autograd import forward_ad, profiler

from pypto.frontend.jit.guards.builder import generate
from pypto.runtime import bridge

Function = Callable[..., Any]

_C: Any = torch._C
BACKENDS = "CPU", "CUDA", "PrivateUse1"
_BASIC_KEYS = "BackendSelect", "ADInplaceOrView"
_NUMBERS = "type({0}) is float or type({0}) is int"
# For each type of a schema, the values that need no dispatcher, and what that would make of them.
# Tensors are left to `screen`.
_TYPES = {
    "Tensor": ("True", "{0}"),
    "float": (_NUMBERS, "float({0})"),
    "Scalar": (f"{_NUMBERS} or type({{0}}) is bool", "{0}"),
    "SymInt": ("type({0}) is int", "{0}"),
    "int": ("type({0}) is int", "{0}"),
    "bool": ("type({0}) is bool", "{0}"),
    "str": ("type({0}) is str", "{0}"),
    "ScalarType": ("type({0}) is dtype", "{0}"),
    "SymInt[]": ("type({0}) in sequences and all(type(n) is int for n in {0})", "[*{0}]"),
    "Tensor[]": ("type({0}) in sequences", "[*{0}]"),
    # A dtype is a number to a schema's `int`, but it is passed on as it is.
    "int or dtype": ("type({0}) is int or type({0}) is dtype", "{0}"),
}
_CALL = """
def call({parameters}):
    if {checks} and is_unwatched():
        if (verdict := screen(sieve, {tensors})) == {bridge.PLAIN}:
            return run({values})
        if verdict == {bridge.NEEDS_GRADIENT} and (apply := recorder()):
            return apply({values})
    return dispatch({arguments})
"""


def _bits(*names: str) -> int:
    sets = (_C.DispatchKeySet(_C._parse_dispatch_key(name)) for name in names)
    return int(functools.reduce(lambda a, b: a | b, sets).raw_repr())


_LAYERS = "", "Autograd", "Autocast"
_PLAIN_KEYS = _bits(*_BASIC_KEYS, *(layer + name for layer in _LAYERS for name in BACKENDS))
_OTHER_KEYS = ~_bits(*_BASIC_KEYS)
_included_keys = _C._dispatch_tls_local_include_set
_has_function_mode = _C._is_torch_function_mode_enabled
_is_autocasting = _C._is_any_autocast_enabled


def is_plain_keys(keys: Any) -> bool:
    """Whether a set of dispatch keys is that of an ordinary dense tensor."""
    return not keys.raw_repr() & ~_PLAIN_KEYS


def _is_unwatched() -> bool:
    """Tracers, dispatch modes and the transforms of `torch.func` each add a key to the thread."""
    return not (
        _included_keys().raw_repr() & _OTHER_KEYS
        or _has_function_mode()
        or _is_autocasting()
        or profiler._is_profiler_enabled
        or forward_ad._current_level >= 0
    )


def shortcut(
    signature: inspect.Signature,
    types: Iterable[str],
    run: Function,
    dispatch: Function,
    recorder: Callable[[], Function | None],
) -> Function:
    """`run` takes every argument by position. So does what `recorder` gives, which tells autograd.

    `types` are those of the parameters, as the operator's schema spells them.
    """
    checks, values, optional, required = [], [], list[str](), list[str]()
    for k, kind in enumerate(types):
        check, value = (x.format(f"a{k}") for x in _TYPES.get(kind.rstrip("?"), ("False", "{}")))
        is_optional = kind.endswith("?")
        if check != "True":
            checks.append(f"(a{k} is None or {check})" if is_optional else f"({check})")
        values.append(f"None if a{k} is None else {value}" if is_optional else value)
        if kind.startswith("Tensor[]"):
            required.append(f"*(a{k} or ())")
        elif kind in ("Tensor", "Tensor?"):
            (optional if is_optional else required).append(f"a{k}")
    names = {
        "dispatch": dispatch,
        "dtype": torch.dtype,
        "is_unwatched": _is_unwatched,
        "recorder": recorder,
        "run": run,
        "sequences": (list, tuple, torch.Size),
        "screen": bridge.builtins().screen,
        "sieve": bridge.sieve(_PLAIN_KEYS, len(optional)),
    }
    fields = {
        "values": ", ".join(values),
        "tensors": ", ".join(optional + required),
        "bridge": bridge,
    }
    return _generate(signature, _CALL, names, checks=" and ".join(checks) or "True", **fields)


def binder(signature: inspect.Signature) -> Function:
    """A function of this signature, which gives all its arguments as a tuple."""
    return _generate(signature, "def values({parameters}): return ({variables})", {})


def _generate(
    signature: inspect.Signature, template: str, names: dict[str, Any], **fields: object
) -> Function:
    """A function of this signature, whose text calls the arguments `a0`, `a1`..."""
    parameters = list(signature.parameters.values())
    variables = [f"a{k}" for k in range(len(parameters))]
    keywords = {a: x for a, x in zip(variables, parameters) if x.kind is x.KEYWORD_ONLY}
    bare = [inspect.Parameter(a, x.kind) for a, x in zip(variables, parameters)]
    text = template.format(
        parameters=str(inspect.Signature(bare))[1:-1],
        variables="".join(f"{a}, " for a in variables),
        arguments=", ".join(f"{keywords[a].name}={a}" if a in keywords else a for a in variables),
        **fields,
    )
    function = generate(text, {"__builtins__": builtins, **names})
    # The parameters get their names only now, so that those can hide no name in the text.
    own = dict(zip(variables, signature.parameters))
    code = function.__code__
    function.__code__ = code.replace(co_varnames=tuple(own.get(x, x) for x in code.co_varnames))
    optional = [x for x in parameters if x.default is not x.empty]
    function.__defaults__ = tuple(x.default for x in optional if x.kind is not x.KEYWORD_ONLY)
    function.__kwdefaults__ = {x.name: x.default for x in optional if x.kind is x.KEYWORD_ONLY}
    return function

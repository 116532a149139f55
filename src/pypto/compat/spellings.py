"""The names and keywords that other releases have for what the language does."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

from pypto.compat import dialect
from pypto.compat.options import LOAD_HINT_KEYWORDS, with_load_hint
from pypto.compat.releases import (
    ALL,
    FROM_0_3_0,
    ONLY_0_1_0,
    ONLY_0_1_1,
    TO_0_2_0,
    Feature,
    Releases,
)
from pypto.language import ops
from pypto.language.arithmetic import ceildiv
from pypto.language.calls import parameters, rename, translate
from pypto.language.dtypes import DataType
from pypto.language.element import Element
from pypto.language.tensor import Tensor

Function = Callable[..., Any]

_PASS_CONFIGS = "set_pass_config get_pass_config get_pass_configs"
_LABELS = "file", "lineno"
_EXTREMES = "amax amin argmax argmin maximum minimum Tensor.argmax Tensor.argmin"

# These functions take another keyword for a parameter, which is given by its name or its position.
# Those that only some releases have are torch's.
_RENAMED: list[tuple[str, str, str | int, Releases]] = [
    ("from_torch", "tensor", 0, ALL),
    (_PASS_CONFIGS, "identifier", "name", ALL),
    ("get_pass_config get_pass_default_config", "default_value", "default", ALL),
    ("add sub mul pow sin cos pad fillpad", "input", 0, TO_0_2_0),
    ("pad", "pad", 1, TO_0_2_0),
]
# These functions, or their keywords, are in some releases only.
_LIMITED: list[tuple[str, str | None, Releases]] = [
    ("load", None, ONLY_0_1_1),
    ("digamma conv_backward_input conv_backward_filter assume_divisible", None, FROM_0_3_0),
    (_EXTREMES, "propagate_nan", FROM_0_3_0),
]


def _note(name: str, releases: Releases, is_torchs: bool = False) -> None:
    if releases != ALL:
        dialect.uses(Feature(name, releases), is_torchs)


def alias(name: str, function: Function, releases: Releases) -> Function:
    """`function` under a name that only some releases have."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        _note(name, releases)
        return function(*args, **kwargs)

    return call


def _noting(name: str, keyword: str | None, releases: Releases) -> Function:
    def translation(function: Function, /, *args: Any, **kwargs: Any) -> Any:
        if keyword is None or keyword in (*kwargs, *parameters(function)[: len(args)]):
            _note(f"{name}({keyword}=)" if keyword else name, releases)
        return function(*args, **kwargs)

    return translation


def _with_alpha(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    """`input + alpha * other`, and the same for a difference."""
    if "alpha" not in kwargs:
        return function(*args, **kwargs)
    _note(f"{function.__name__}(alpha=)", TO_0_2_0, is_torchs=True)
    alpha = _plain(kwargs.pop("alpha"))
    try:
        input, other = inspect.signature(function).bind(*args, **kwargs).args
    except TypeError:
        return function(*args, **kwargs)  # It has the better words for a wrong call.
    if isinstance(alpha, int | float) and alpha == 1:
        return function(input, other)
    is_tensor = isinstance(other, Tensor)
    return function(input, ops.mul(other, alpha) if is_tensor else _plain(other) * alpha)


def _plain(number: Any) -> Any:
    return number.value if isinstance(number, Element) else number


def _ceil_of_quotient(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    given = [*args, *kwargs.values()]
    if len(given) != 2 or any(isinstance(x, Tensor) for x in given):
        return function(*args, **kwargs)
    _note("ceil of two scalars", ONLY_0_1_0)
    return ceildiv(*args, **kwargs)


def _without_labels(cond: Function, /, *args: Any, **kwargs: Any) -> Any:
    others = {key: value for key, value in kwargs.items() if key not in _LABELS}
    return cond(*args[:1], *args[1 + len(_LABELS) :], **others)


def _quant_mx(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    if (args[1] if args[1:] else kwargs.get("quant_dtype")) is DataType.DT_FP4_E2M1:
        _note("quant_mx to DT_FP4_E2M1", FROM_0_3_0)
    return function(*args, **kwargs)


translate("add", _with_alpha, ["alpha"])
translate("sub", _with_alpha, ["alpha"])
translate("ceil", _ceil_of_quotient)
translate("cond", _without_labels, _LABELS)
translate("quant_mx", _quant_mx)
translate("set_cube_tile_shapes", with_load_hint, LOAD_HINT_KEYWORDS)
for _names, _keyword, _parameter, _releases in _RENAMED:
    for _name in _names.split():
        _noted = functools.partial(_note, f"{_name}({_keyword}=)", _releases, is_torchs=True)
        rename(_name, _keyword, _parameter, _noted)
for _names, _limited, _releases in _LIMITED:
    for _name in _names.split():
        translate(_name, _noting(_name, _limited, _releases))

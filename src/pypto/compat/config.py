"""Settings of the whole process, which no scope undoes."""

import copy
import dataclasses
from enum import Enum
from typing import Any

from pypto.compat import options_schema as schema
from pypto.error import FeError, PassError, suggestion
from pypto.language.calls import public
from pypto.language.enums import PassConfigKey
from pypto.language.options import defaults

__all__ = [
    "get_global_config",
    "get_pass_config",
    "get_pass_configs",
    "get_pass_default_config",
    "set_global_config",
    "set_pass_config",
    "set_pass_default_config",
    "set_print_options",
]

defaults |= {
    ("platform", "enable_cost_model"): False,
    ("codegen", "parallel_compile"): 128,
    ("simulation", "accuracy_level"): 1,
}
_pass_defaults: dict[PassConfigKey, bool] = {}
_pass_configs: dict[tuple[str, str, PassConfigKey], bool] = {}
revision = 0  # It counts the changes of settings, so that kernels which read one are traced again.


def _store(settings: dict[Any, Any], key: object, value: object) -> None:
    global revision
    is_same = (
        key in settings
        and isinstance(value, int | float | str | Enum)
        and repr(settings[key]) == repr(value)
    )
    settings[key], revision = value, revision + (not is_same)


@public
def set_global_config(key: str, value: Any) -> None:
    """Stores a value under a dotted key. If that names an option, this is its new default."""
    group, _, name = key.partition(".")
    if name not in schema.GROUPS.get(group, ()):
        _store(defaults, (group, name), copy.deepcopy(value))
    elif value is not None:
        _store(defaults, (group, name), schema.entry(group, name).check(key, value))


@public
def get_global_config(key: str) -> Any:
    """The value stored under a dotted key, or the default of the option that it names."""
    group, _, name = key.partition(".")
    if (group, name) not in defaults:
        advice = suggestion(key, map(".".join, defaults))
        raise FeError(ValueError(f"key: {key} does not exist.{advice}"))
    return copy.deepcopy(defaults[group, name])


@public
def set_print_options(
    *,
    edgeitems: int | None = None,
    precision: int | None = None,
    threshold: int | None = None,
    linewidth: int | None = None,
) -> None:
    """Stores how Ascend prints tensors. None leaves a setting as it is."""
    for key, value in dict(locals()).items():
        if value is not None:
            _store(defaults, ("print", key), value)


@dataclasses.dataclass
class PassConfigs:
    """The switches of one of Ascend's compiler passes."""

    printGraph: bool = False
    dumpGraph: bool = False
    dumpPassTimeCost: bool = False
    preCheck: bool = False
    postCheck: bool = False
    disablePass: bool = False
    healthCheck: bool = False


def _check_switch(key: object, value: object) -> None:
    if not isinstance(key, PassConfigKey):
        raise PassError(ValueError(f"Expected a PassConfigKey, but received {key!r}"))
    if not isinstance(value, bool):
        kind = type(value).__name__
        raise PassError(TypeError(f"Expected boolean type, but received {kind}: {value!r}"))


@public
def set_pass_default_config(key: PassConfigKey, value: bool) -> None:
    """Stores a switch for all of Ascend's passes."""
    _check_switch(key, value)
    _store(_pass_defaults, key, value)


@public
def get_pass_default_config(key: PassConfigKey, default: bool) -> bool:
    """The switch stored for all passes, or `default` if there is none."""
    _check_switch(key, default)
    return _pass_defaults.get(key, default)


@public
def set_pass_config(strategy: str, name: str, key: PassConfigKey, value: bool) -> None:
    """Stores a switch for one pass of one strategy."""
    _check_switch(key, value)
    _store(_pass_configs, (strategy, name, key), value)


@public
def get_pass_config(strategy: str, name: str, key: PassConfigKey, default: bool) -> bool:
    """The switch stored for this pass, or else for all passes, or else `default`."""
    fallback = get_pass_default_config(key, default)
    return _pass_configs.get((strategy, name, key), fallback)


@public
def get_pass_configs(strategy: str, name: str) -> PassConfigs:
    """All the switches of one pass."""
    dump = get_pass_config(strategy, name, PassConfigKey.KEY_DUMP_GRAPH, False)
    return PassConfigs(dumpGraph=dump)

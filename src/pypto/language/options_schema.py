"""Every option, with its default and the values that it accepts."""

import enum
import numbers
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from pypto.error import FeError
from pypto.ir.expr import INT_MAX
from pypto.language.enums import CompStage, RunMode

# Takes the dotted key and the user's value, and gives the value to store.
Check = Callable[[str, Any], Any]

FUNCTION_KEY = re.compile(r"func\d+_\d+")
_MAX_SCOPE_ID = 2**31 - 1


class Option(NamedTuple):
    default: Any
    check: Check


def _is_integer(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def _type_name(value: object) -> str:
    if isinstance(value, list | tuple):
        return f"list[{_type_name(value[0])}]" if value else "list"
    if isinstance(value, Mapping):
        pairs = (f"dict[{_type_name(k)}, {_type_name(v)}]" for k, v in value.items())
        return next(pairs, "dict")
    name = type(value).__name__
    return "int64" if _is_integer(value) else {"str": "string", "float": "double"}.get(name, name)


def _wrong_type(key: str, expected: str, value: object) -> FeError:
    heading = "CHECK FAILED: ErrCode: F00001! Enum: ExternalError::INVALID_TYPE"
    text = f"Option '{key}' has invalid type. Expected {expected}, but got {_type_name(value)}"
    return FeError(TypeError(f"{heading}\n{text}: {value!r}"))


def _out_of_range(key: str, value: object, allowed: str) -> FeError:
    text = f"Option '{key}' is {value!r}, which doesn't within the value range: {allowed}"
    return FeError(ValueError(text))


def _integer(default: int, low: int = 0, high: int = INT_MAX) -> Option:
    def check(key: str, value: Any) -> int:
        value = value.value if isinstance(value, enum.Enum) else value
        if not _is_integer(value):
            raise _wrong_type(key, "int64", value)
        if not low <= value <= high:
            raise _out_of_range(key, value, f"{low} to {high}" if high < INT_MAX else f">= {low}")
        return int(value)

    return Option(default, check)


def _flag(default: bool) -> Option:
    def check(key: str, value: object) -> bool:
        if not isinstance(value, bool | np.bool_):
            raise _wrong_type(key, "bool", value)
        return bool(value)

    return Option(default, check)


def _text(default: str = "", *others: str) -> Option:
    def check(key: str, value: object) -> str:
        if not isinstance(value, str):
            raise _wrong_type(key, "string", value)
        if others and value not in (default, *others):
            raise _out_of_range(key, value, ", ".join(map(repr, (default, *others))))
        return value

    return Option(default, check)


def _items(key: str, value: object, kind: type, accepted: type) -> list[Any]:
    """A list of `kind`, made from instances of `accepted`."""
    if not isinstance(value, list | tuple) or (
        len({type(item) for item in value}) == 1 and not isinstance(value[0], accepted)
    ):
        raise _wrong_type(key, _type_name([kind()]), value)
    for index, item in enumerate(value):
        if not isinstance(item, accepted):
            mismatch = f"Expected {kind.__name__}, but got {type(item).__name__}: {item!r}"
            text = f"Option '{key}' has invalid list element type at index {index}. {mismatch}"
            raise FeError(TypeError(text))
    return [kind(item) for item in value]


def _tolerances(key: str, value: object) -> list[float]:
    tolerances = _items(key, value, float, numbers.Real)
    if len(tolerances) != 2 or not all(tolerance >= 0 for tolerance in tolerances):
        raise _out_of_range(key, value, "two tolerances >= 0")
    return tolerances


def _counts(default: dict[int, int], lowest_key: int = -1, sides: tuple[str, ...] = ()) -> Option:
    """A count for each subgraph. With `sides`, a count may be paired with one of them."""

    def count(key: str, name: object, value: Any) -> int | tuple[int, str]:
        if sides and isinstance(value, list | tuple):
            if len(value) != 2 or not _is_integer(value[0]) or value[1] not in sides:
                raise _out_of_range(key, {name: value}, f"a count, or (count, one of {sides})")
            return int(value[0]), value[1]
        if not _is_integer(value) or not (_is_integer(name) or isinstance(name, str)):
            raise _wrong_type(key, "dict[int64, int64]", {name: value})
        return int(value)

    def check(key: str, value: object) -> dict[Any, Any]:
        if not isinstance(value, Mapping):
            raise _wrong_type(key, "dict[int64, int64]", value)
        counts = {name: count(key, name, item) for name, item in value.items()}
        numbered = [name for name in counts if _is_integer(name)]
        if any(name < lowest_key for name in numbered):
            raise _out_of_range(key, value, f"integer keys >= {lowest_key}")
        if numbered and any(k == "DEFAULT" or FUNCTION_KEY.fullmatch(str(k)) for k in counts):
            text = f"Option '{key}' cannot mix integer keys with DEFAULT or func keys: {value!r}"
            raise FeError(ValueError(text))
        return counts

    return Option(default, check)


def _subgraph_scope(key: str, value: Any) -> tuple[int, bool, bool]:
    def wrong_type(part: str, expected: str, item: object) -> FeError:
        mismatch = f"Expected {expected}, but got {type(item).__name__}."
        return FeError(TypeError(f"Option '{key}'{part} has invalid type. {mismatch}"))

    if _is_integer(value):
        value = (value, False, False)
    if not isinstance(value, list | tuple):
        raise wrong_type("", "int64 or tuple", value)
    if len(value) != 3:
        raise FeError(ValueError(f"Option '{key}' is {value!r}. Expected 3 elements."))
    if not _is_integer(scope_id := value[0]):
        raise wrong_type(" scope_id", "int64", scope_id)
    if not -1 <= scope_id <= _MAX_SCOPE_ID:
        text = f"Option '{key}' scope_id {scope_id} is out of range. Expected -1~{_MAX_SCOPE_ID}."
        raise FeError(ValueError(text))
    for index in (1, 2):
        if not isinstance(value[index], bool):
            raise wrong_type(f" element {index}", "bool", value[index])
    return int(scope_id), value[1], value[2]


def _reordering_scope(key: str, value: Any) -> int:
    if not _is_integer(value) or not (value == -1 or 1 <= value <= 100000):
        expected = "Expected -1 or an integer in [1, 100000]."
        raise ValueError(f"Invalid sg_set_ooo_scope: '{value}'. {expected}")
    return int(value)


_NAMES = Option([], lambda key, value: _items(key, value, str, str))

GROUPS: dict[str, dict[str, Option]] = {
    "runtime": {
        "run_mode": _integer(0, high=len(RunMode) - 1),
        "device_sched_mode": _integer(0, high=3),
        "stitch_function_max_num": _integer(128, 1, 1024),
        "max_workspace_kb": _integer(0),
        "valid_shape_optimize": _integer(0, high=1),
        "ready_on_host_tensors": _NAMES,
        "device_sched_parallelism": _integer(1, 1, 8),
        "launch_sched_aicpu_num": _integer(7, 1, 7),
        "launch_early_mode": _integer(0, high=2),
    },
    "host": {
        "compile_stage": _integer(0, high=len(CompStage) - 1),
        "compile_monitor_enable": _integer(1, high=2),
        "compile_timeout": _integer(600),
        "compile_timeout_stage": _integer(0),
        "compile_monitor_print_interval": _integer(60),
    },
    "pass": {
        "vec_nbuffer_setting": _counts({}, lowest_key=-2),
        "cube_l1_reuse_setting": _counts({}, sides=("left", "right", "auto")),
        "cube_nbuffer_setting": _counts({-1: 1}),
        "sg_set_scope": Option((-1, False, False), _subgraph_scope),
        "sg_set_ooo_scope": Option(-1, _reordering_scope),
        "ooo_sched_mode": _text("", "GAPMIN", "HLF"),
        "auto_mix_partition": _integer(0, high=1),
        "sg_set_tunevf_mode": _integer(0, high=2),
        "enable_slice": _flag(False),
        "pg_parallel_lower_bound": _integer(20),
        "pg_lower_bound": _integer(512),
        "pg_partition_algorithm": _text("Iso"),
        "mg_copyin_upper_bound": _integer(104857600),
        "mg_vec_parallel_lb": _integer(48),
        "copyout_resolve_coalescing": _integer(0),
        "ooo_sort_mode_aic": _text(),
        "ooo_sort_mode_aiv": _text(),
    },
    "codegen": {
        "support_dynamic_aligned": _flag(False),
        "soc_version": _text(),
        "enable_pmu_trace": _flag(False),
        "vf_options": _text(),
    },
    "verify": {
        "enable_pass_verify": _flag(False),
        "pass_verify_save_tensor": _flag(False),
        "pass_verify_save_tensor_dir": _text(),
        "pass_verify_pass_filter": _NAMES,
        "pass_verify_error_tol": Option([1e-3, 1e-3], _tolerances),
    },
    "debug": {
        "compile_debug_mode": _integer(0, high=2),
        "runtime_debug_mode": _integer(0, high=4),
        "dump_pass_graph": _NAMES,
    },
    "operation": {"combine_axis": _flag(True)},
}


def checked(group: str, key: str, value: object) -> Any:
    """The value to store for an option, or None to leave it unchanged."""
    if key not in GROUPS[group]:
        known = ", ".join(GROUPS[group])
        raise FeError(ValueError(f"key: {group}.{key} does not exist.\nhelp: choose from {known}"))
    return None if value is None else GROUPS[group][key].check(f"{group}.{key}", value)

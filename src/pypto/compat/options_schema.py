"""Every option, with its default, the values that it accepts and the releases that have it."""

import copy
import enum
import numbers
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from pypto.compat.releases import (
    ALL,
    FROM_0_3_0,
    ONLY_0_1_0,
    ONLY_0_2_0,
    TO_0_1_1,
    TO_0_2_0,
    TO_HEAD,
    Feature,
    Release,
    Releases,
)
from pypto.error import FeError, FeValueError, suggestion
from pypto.ir.expr import INT_MAX, INT_MIN
from pypto.language.enums import CompStage, RunMode

# Takes the dotted key and the user's value, and gives the value to store.
Check = Callable[[str, Any], Any]

FUNCTION_KEY = re.compile(r"func\d+_\d+")
_ATOMIC_SCOPE = "sg_set_atomic_scope"
_MAX_SCOPE_ID = 2**31 - 1


class Option(NamedTuple):
    default: Any
    check: Check
    releases: Releases = ALL
    # Describes a value that fewer releases take than have the key.
    limited: Callable[[Any], Feature | None] = lambda value: None

    def feature(self, key: str, value: object) -> Feature:
        """What a program uses by giving this value."""
        if kind := self.limited(value):
            return Feature(f"{kind.name} in {key}", kind.releases)
        return Feature(key, self.releases)


def _only(releases: Releases, **options: Option) -> dict[str, Option]:
    return {key: option._replace(releases=releases) for key, option in options.items()}


def _also(option: Option, kind: Feature, admits: Callable[[Any], bool]) -> Option:
    """`option`, with further values that it takes as they are in some releases."""
    return Option(
        option.default,
        lambda key, value: copy.deepcopy(value) if admits(value) else option.check(key, value),
        limited=lambda value: kind if admits(value) else None,
    )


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
    return FeValueError(ValueError(text))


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


def _scope_id(name: str, value: Any, highest: int) -> int:
    if not _is_integer(value) or not (value == -1 or 1 <= value <= highest):
        expected = f"Expected -1 or an integer in [1, {highest}]."
        raise FeValueError(ValueError(f"Invalid {name}: '{value}'. {expected}"))
    return int(value)


def _experimental(key: str, value: object) -> dict[str, int]:
    if not isinstance(value, Mapping):
        raise _wrong_type(key, "dict", value)
    for name in value.keys() - {_ATOMIC_SCOPE}:
        advice = suggestion(str(name), [_ATOMIC_SCOPE])
        raise FeValueError(ValueError(f"key: {key}.{name} does not exist.{advice}"))
    return {name: _scope_id(name, scope, 10000) for name, scope in value.items()}


def _pool_sizes(key: str, value: Any) -> list[int]:
    sizes = value if isinstance(value, list | tuple) else ()
    if len(sizes) != 3 or not all(_is_integer(size) and 0 <= size <= 1024 for size in sizes):
        raise _out_of_range(key, value, "three ints from 0 to 1024")
    return list(map(int, sizes))


def _has_pairs(names: object) -> bool:
    """Whether it is a list of names, of which some come in twos."""
    items = names if isinstance(names, list | tuple) else ()
    pairs = [item for item in items if not isinstance(item, str)]
    return bool(pairs) and all(
        isinstance(pair, list | tuple) and [*map(type, pair)] == [str, str] for pair in pairs
    )


_NAMES = Option([], lambda key, value: _items(key, value, str, str))

GROUPS: dict[str, dict[str, Option]] = {
    "runtime": {
        "run_mode": _integer(0, high=len(RunMode) - 1),
        "device_sched_mode": _integer(0, high=3),
        "stitch_function_max_num": _integer(128, 1, 1024),
        "max_workspace_kb": _integer(0),
        "valid_shape_optimize": _integer(0, high=1),
        "ready_on_host_tensors": _also(_NAMES, Feature("a pair", FROM_0_3_0), _has_pairs),
        "device_sched_parallelism": _integer(1, 1, 8),
        "launch_sched_aicpu_num": _integer(7, 1, 7),
        **_only(TO_HEAD, launch_early_mode=_integer(0, high=2)),
        **_only(
            TO_0_2_0,
            stitch_function_inner_memory=_integer(10),
            stitch_function_outcast_memory=_integer(50),
            stitch_function_num_initial=_integer(128),
            stitch_function_num_step=_integer(0),
            stitch_function_size=_integer(20000),
            stitch_cfgcache_size=_integer(0),
            triple_stream_sched=_flag(False),
        ),
        **_only(
            ONLY_0_1_0,
            cfgcache_device_task_num=_integer(0),
            cfgcache_root_task_num=_integer(0),
            cfgcache_leaf_task_num=_integer(0),
        ),
        **_only(FROM_0_3_0, stitch_function_num_per_pool=Option([0, 0, 0], _pool_sizes)),
    },
    "host": {
        "compile_stage": _integer(0, high=len(CompStage) - 1),
        "compile_monitor_enable": _also(
            _integer(1, high=2), Feature("a bool", ONLY_0_2_0), lambda x: type(x) is bool
        ),
        "compile_timeout": _integer(600),
        "compile_timeout_stage": _also(
            _integer(0),
            Feature("-1", Releases(Release.V0_2_0, Release.V9_1_0)),
            lambda x: _is_integer(x) and x == -1,
        ),
        "compile_monitor_print_interval": _integer(60),
        **_only(ONLY_0_1_0, only_codegen=_flag(False)),
    },
    "pass": {
        "vec_nbuffer_setting": _counts({}, lowest_key=-2),
        "cube_l1_reuse_setting": _counts({}, sides=("left", "right", "auto")),
        "cube_nbuffer_setting": _counts({-1: 1}),
        "sg_set_scope": Option((-1, False, False), _subgraph_scope),
        "sg_set_ooo_scope": Option(
            -1, lambda _, value: _scope_id("sg_set_ooo_scope", value, 100000)
        ),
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
        **_only(TO_0_2_0, pg_upper_bound=_integer(10000), pg_skip_partition=_flag(False)),
        **_only(
            TO_0_1_1,
            vec_nbuffer_mode=_integer(1, INT_MIN),
            cube_nbuffer_mode=_integer(0, INT_MIN),
            cube_l1_reuse_mode=_integer(1, INT_MIN),
        ),
        **_only(ONLY_0_1_0, sg_cube_parallel_num=_integer(1, 1, 24)),
        **_only(FROM_0_3_0, experimental=Option({}, _experimental)),
    },
    "codegen": {
        "support_dynamic_aligned": _flag(False),
        "soc_version": _text(),
        "enable_pmu_trace": _flag(False),
        "vf_options": _text(),
        **_only(ONLY_0_1_0, codegen_expression_fusion=_flag(False)),
        **_only(FROM_0_3_0, vf_compiler=_flag(True)),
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
        **_only(ONLY_0_1_0, profile_enable=_flag(False)),
        **_only(FROM_0_3_0, simd_printf_fifo_size_per_core=_integer(0)),
    },
    "operation": {"combine_axis": _flag(True), **_only(TO_0_2_0, force_combine_axis=_flag(False))},
    "generic": _only(
        FROM_0_3_0, experimental_pgo_path=_text(), experimental_pgo_update=_flag(False)
    ),
}


def listed(group: str, releases: Releases = ALL) -> list[str]:
    """The keys that a function of these releases shows: those of the release nearest to head."""
    if group == "pass":
        return [*GROUPS[group]][:9]  # Programs expect just these.
    return [key for key, entry in GROUPS[group].items() if entry.releases.has(releases.nearest)]


def unknown(group: str, key: object) -> FeError:
    homes = [other for other, entries in GROUPS.items() if key in entries]
    advice = f"\nhelp: it is one of the {homes[0]}_options" if homes else ""
    text = f"key: {group}.{key} does not exist.{advice or suggestion(str(key), GROUPS[group])}"
    return FeValueError(ValueError(text))


def entry(group: str, key: str) -> Option:
    if key not in GROUPS[group]:
        raise unknown(group, key)
    return GROUPS[group][key]


def check_together(group: str, values: Mapping[str, Any]) -> None:
    """Refuses options that exclude each other."""
    if (
        group == "pass"
        and values.get("experimental")
        and values.get("sg_set_ooo_scope") is not None
    ):
        text = f"{_ATOMIC_SCOPE} and sg_set_ooo_scope cannot be given together"
        raise FeValueError(ValueError(text))

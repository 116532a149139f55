"""Options and tile shapes, and the scopes that they live in.

Each thread has its own stack of scopes. The main thread's outermost scope is the process's: any
other thread sees it too, until it sets something outside all scopes itself.
"""

from __future__ import annotations

import copy
import functools
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ParamSpec, Self, TypeVar

from pypto.error import FeError
from pypto.language import options_schema as schema
from pypto.language import options_tiles as tiles
from pypto.language.enums import CompStage
from pypto.language.options_tiles import ConvTile, CubeTile, TileL0Info, TileL1Info
from pypto.language.symbolic import SymInt

__all__ = [
    "get_codegen_options", "get_conv_tile_shapes", "get_cube_tile_shapes", "get_debug_options",
    "get_host_options", "get_pass_options", "get_vec_tile_shapes", "get_verify_options", "options",
    "reset_options", "set_codegen_options", "set_conv_tile_shapes", "set_cube_tile_shapes",
    "set_debug_options", "set_host_options", "set_matrix_size", "set_options", "set_pass_options",
    "set_semantic_label", "set_vec_tile_shapes", "set_verify_options",
]  # fmt: skip

P = ParamSpec("P")
R = TypeVar("R")

Group = Mapping[str, Any] | None
Settings = dict[tuple[str, str], Any]

# Tile shapes and other hints are settings of the group "hint".
_HINTS: dict[str, Callable[[object], object]] = {
    "vec_tile_shapes": tiles.vec,
    "cube_tile_shapes": tiles.cube,
    "conv_tile_shapes": tiles.conv,
    "matrix_size": tiles.matrix,
}

defaults: Settings = {
    (group, key): entry.default
    for group, entries in schema.GROUPS.items()
    for key, entry in entries.items()
} | {
    ("hint", "vec_tile_shapes"): [],
    ("hint", "cube_tile_shapes"): ([0, 0], [0, 0, 0], [0, 0], False),
    ("hint", "conv_tile_shapes"): (TileL1Info(), TileL0Info(), False),
    ("hint", "split_k_by_position"): False,
    ("hint", "matrix_size"): [],
    ("hint", "semantic_label"): "",
}


@dataclass(slots=True)
class _Level:
    owner: Scope | None
    settings: Settings  # what differs from the defaults; shared, so replaced and never changed


_process = _Level(None, {})


class _Scopes(threading.local):
    def __init__(self) -> None:
        self.stack = [_process]


scopes = _Scopes()


def option(group: str, key: str) -> Any:
    """The current value of an option, which the caller must not change."""
    value = scopes.stack[-1].settings.get((group, key))
    return defaults[group, key] if value is None else value


def settings() -> Settings:
    """Everything that differs from the defaults now. The dict never changes afterwards."""
    return scopes.stack[-1].settings


def _replace(settings: Settings) -> None:
    stack = scopes.stack
    if stack[-1] is _process and threading.current_thread() is not threading.main_thread():
        stack[-1] = _Level(None, settings)
    else:
        stack[-1].settings = settings


def _update(changes: Settings) -> None:
    _replace(scopes.stack[-1].settings | changes)


def _checked(overrides: Mapping[str, Any]) -> Settings:
    changes: Settings = {}
    for keyword, given in overrides.items():
        if given is None:
            continue
        if keyword in _HINTS:
            changes["hint", keyword] = _HINTS[keyword](given)
        elif isinstance(given, Mapping):
            group = keyword.removesuffix("_options")
            for key, value in given.items():
                if (stored := schema.checked(group, key, value)) is not None:
                    changes[group, key] = stored
        else:
            raise FeError(TypeError(f"{keyword} must be a dict, got {given!r}"))
    return changes


class Scope:
    """A context manager and decorator that undoes the changes made within it. It is reusable."""

    def __init__(self, changes: Settings) -> None:
        self._changes = changes

    def __enter__(self) -> Self:
        stack = scopes.stack
        stack.append(_Level(self, stack[-1].settings | self._changes))
        return self

    def __exit__(self, *exception: object) -> None:
        # An abandoned loop leaves its scope open, and closes it whenever it is collected.
        stack = scopes.stack
        for depth in reversed(range(len(stack))):
            if stack[depth].owner is self:
                del stack[depth:]
                return

    def __call__(self, function: Callable[P, R]) -> Callable[P, R]:
        @functools.wraps(function)
        def scoped(*args: P.args, **kwargs: P.kwargs) -> R:
            with self:
                return function(*args, **kwargs)

        return scoped


def scope(**overrides: Any) -> Scope:
    """A scope with the keywords of `set_options`, which are checked at once."""
    return Scope(_checked(overrides))


def options(
    name: str = "",
    codegen_options: Group = None,
    host_options: Group = None,
    pass_options: Group = None,
    runtime_options: Group = None,
    verify_options: Group = None,
    operation_options: Group = None,
    debug_options: Group = None,
    vec_tile_shapes: Sequence[SymInt] | None = None,
    cube_tile_shapes: Sequence[Any] | None = None,
    conv_tile_shapes: Sequence[Any] | None = None,
    matrix_size: Sequence[SymInt] | None = None,
) -> Scope:
    """A scope with these settings, for use as a context manager or as a decorator."""
    overrides = dict(locals())
    if callable(overrides.pop("name")):
        raise FeError(TypeError("decorate with @pypto.options(), parentheses included"))
    return scope(**overrides)


def set_options(
    codegen_options: Group = None,
    host_options: Group = None,
    pass_options: Group = None,
    runtime_options: Group = None,
    verify_options: Group = None,
    operation_options: Group = None,
    debug_options: Group = None,
    vec_tile_shapes: Sequence[SymInt] | None = None,
    cube_tile_shapes: Sequence[Any] | None = None,
    conv_tile_shapes: Sequence[Any] | None = None,
    matrix_size: Sequence[SymInt] | None = None,
) -> None:
    """Changes settings until the current scope ends. None leaves a setting as it is."""
    _update(_checked(locals()))


def reset_options() -> None:
    """Restores the default of every option and tile shape in the current scope."""
    _replace({})


def _read(group: str, key: str) -> Any:
    return copy.deepcopy(option(group, key))


def _read_group(group: str) -> dict[str, Any]:
    return {key: _read(group, key) for key in schema.GROUPS[group]}


def set_vec_tile_shapes(*shapes: SymInt) -> None:
    """Sets the tile of vector operations: a hint for Ascend, which changes no result."""
    given = shapes[0] if len(shapes) == 1 and isinstance(shapes[0], list | tuple) else shapes
    _update({("hint", "vec_tile_shapes"): tiles.vec(given)})


def get_vec_tile_shapes() -> list[int]:
    """The tile of vector operations."""
    return list(option("hint", "vec_tile_shapes"))


def set_cube_tile_shapes(
    m: Sequence[SymInt], k: Sequence[SymInt], n: Sequence[SymInt], enable_split_k: bool = False
) -> None:
    """Sets the `[L0, L1]` tiles of matrix products; `k` may add the right operand's L1 size."""
    _update({("hint", "cube_tile_shapes"): tiles.cube((m, k, n, enable_split_k))})


def get_cube_tile_shapes() -> CubeTile:
    """The tiles of matrix products, as `(m, k, n, enable_split_k)`."""
    m, k, n, split = option("hint", "cube_tile_shapes")
    return list(m), list(k), list(n), split


def set_conv_tile_shapes(tile_l1_info: TileL1Info, tile_l0_info: TileL0Info | None = None) -> None:
    """Sets the tiles of convolutions."""
    set_options(conv_tile_shapes=(tile_l1_info, tile_l0_info))


def get_conv_tile_shapes() -> ConvTile:
    """The L1 and L0 tiles of convolutions, and whether the latter was given."""
    l1, l0, given = _read("hint", "conv_tile_shapes")
    return l1, l0, given


def set_matrix_size(size: Sequence[SymInt]) -> None:
    """Tells Ascend the `[m, k, n]` of a product whose operands were reshaped."""
    set_options(matrix_size=size)


def set_semantic_label(label: str) -> None:
    """Labels the operations that follow, for profiles and for the pass settings."""
    if not isinstance(label, str):
        raise FeError(TypeError(f"a semantic label is a string, got {label!r}"))
    if schema.FUNCTION_KEY.fullmatch(label):
        text = f"Semantic label '{label}' conflicts with function-granularity hashOrder keys"
        raise FeError(ValueError(text))
    _update({("hint", "semantic_label"): label})


def set_pass_options(
    *,
    vec_nbuffer_setting: Mapping[Any, int] | None = None,
    cube_l1_reuse_setting: Mapping[Any, int | tuple[int, str]] | None = None,
    cube_nbuffer_setting: Mapping[Any, int] | None = None,
    sg_set_scope: int | tuple[int, bool, bool] | None = None,
    sg_set_ooo_scope: int | None = None,
    ooo_sched_mode: str | None = None,
    auto_mix_partition: int | None = None,
    sg_set_tunevf_mode: int | None = None,
    enable_slice: bool | None = None,
) -> None:
    """Sets options of Ascend's compiler passes, which are checked and stored."""
    set_options(pass_options=locals())


def get_pass_options() -> dict[str, Any]:
    """The options that `set_pass_options` takes."""
    return {key: _read("pass", key) for key in set_pass_options.__kwdefaults__ or ()}


def set_host_options(
    *,
    compile_stage: CompStage | int | None = None,
    compile_monitor_enable: int | None = None,
    compile_timeout: int | None = None,
    compile_timeout_stage: int | None = None,
    compile_monitor_print_interval: int | None = None,
) -> None:
    """Sets options of compilation. Kernels run only if `compile_stage` is `ALL_COMPLETE`."""
    set_options(host_options=locals())


def get_host_options() -> dict[str, Any]:
    """The options that `set_host_options` takes."""
    return _read_group("host")


def set_codegen_options(
    *,
    support_dynamic_aligned: bool | None = None,
    soc_version: str | None = None,
    enable_pmu_trace: bool | None = None,
    vf_options: str | None = None,
) -> None:
    """Sets options of Ascend's code generator, which are checked and stored."""
    set_options(codegen_options=locals())


def get_codegen_options() -> dict[str, Any]:
    """The options that `set_codegen_options` takes."""
    return _read_group("codegen")


def set_verify_options(
    *,
    enable_pass_verify: bool | None = None,
    pass_verify_save_tensor: bool | None = None,
    pass_verify_save_tensor_dir: str | None = None,
    pass_verify_pass_filter: Sequence[str] | None = None,
    pass_verify_error_tol: Sequence[float] | None = None,
) -> None:
    """Turns the comparison with golden data on or off, and sets its tolerances."""
    set_options(verify_options=locals())


def get_verify_options() -> dict[str, Any]:
    """The options that `set_verify_options` takes."""
    return _read_group("verify")


def set_debug_options(
    *,
    compile_debug_mode: int | None = None,
    runtime_debug_mode: int | None = None,
    dump_pass_graph: Sequence[str] | None = None,
) -> None:
    """Sets Ascend's diagnostic options, which are checked and stored."""
    set_options(debug_options=locals())


def get_debug_options() -> dict[str, Any]:
    """The options that `set_debug_options` takes."""
    return _read_group("debug")


def set_operation_options(*, combine_axis: bool | None = None) -> None:
    """Sets options of Ascend's operations, which are checked and stored."""
    set_options(operation_options=locals())


def get_operation_options() -> dict[str, Any]:
    """The options that `set_operation_options` takes."""
    return _read_group("operation")

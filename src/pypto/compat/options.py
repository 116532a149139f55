"""The functions that set and get Ascend's options and tile shapes."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self

from pypto.compat import dialect
from pypto.compat import options_schema as schema
from pypto.compat import options_tiles as tiles
from pypto.compat.options_tiles import (
    ConvBpTileL0Info,
    ConvBpTileL1Info,
    ConvTile,
    CubeTile,
    GradientTile,
    TileL0Info,
    TileL1Info,
)
from pypto.compat.releases import ALL, FROM_0_3_0, ONLY_0_1_0, TO_0_1_1, TO_HEAD, Feature, Releases
from pypto.error import FeError, FeValueError, suggestion
from pypto.ir.builder import user_position
from pypto.ir.tile import Position
from pypto.language import options as scopes
from pypto.language import trace
from pypto.language.calls import public
from pypto.language.options import Settings, option
from pypto.language.symbolic import SymInt

__all__ = [
    "TileL0Info", "TileL1Info", "get_codegen_options", "get_conv_tile_shapes",
    "get_convbp_filter_tile_shapes", "get_convbp_input_tile_shapes", "get_cube_tile_shapes",
    "get_current_scope", "get_debug_options", "get_generic_options", "get_host_options",
    "get_options_tree", "get_pass_options", "get_runtime_options", "get_vec_tile_shapes",
    "get_verify_options", "options", "reset_options", "set_codegen_options",
    "set_conv_tile_shapes", "set_convbp_filter_tile_shapes", "set_convbp_input_tile_shapes",
    "set_cube_tile_shapes", "set_debug_options", "set_generic_options", "set_host_options",
    "set_matrix_size", "set_options", "set_pass_options", "set_runtime_options",
    "set_semantic_label", "set_vec_tile_shapes", "set_verify_options",
]  # fmt: skip

Group = Mapping[str, Any] | None

# Tile shapes and other hints are settings of the group "hint".
_HINTS: dict[str, schema.Option] = {
    "vec_tile_shapes": schema.Option([], tiles.vec),
    "cube_tile_shapes": schema.Option(([0, 0], [0, 0, 0], [0, 0], False), tiles.cube),
    "conv_tile_shapes": schema.Option((TileL1Info(), TileL0Info(), False), tiles.conv),
    "matrix_size": schema.Option([], tiles.matrix),
    **dict.fromkeys(
        ["convbp_input_tile_shapes", "convbp_filter_tile_shapes"],
        schema.Option((ConvBpTileL1Info(), ConvBpTileL0Info()), tiles.gradient, FROM_0_3_0),
    ),
}
LOAD_HINT_KEYWORDS = {"enable_multi_data_load": TO_0_1_1, "set_l1_tile": ONLY_0_1_0}
_LOAD_HINT = Feature("a cube tile of five items", TO_0_1_1)
# The group's setter takes these keys in some releases only.
_SETTER_KEYS = {("pass", "auto_mix_partition"): TO_HEAD}

scopes.defaults |= {
    (group, key): entry.default
    for group, entries in (schema.GROUPS | {"hint": _HINTS}).items()
    for key, entry in entries.items()
} | {("hint", "semantic_label"): "", ("hint", "split_k_by_position"): False}


# Scopes


def _evidence(feature: Feature, position: Position | None = None) -> Settings:
    """The setting by which a kernel learns that the options in force took a feature to set."""
    if feature.releases == ALL:
        return {}
    return {(dialect.EVIDENCE, feature.name): (feature, position or user_position())}


def _entries(overrides: Mapping[str, Any]) -> Iterator[tuple[str, str, Any]]:
    for keyword, given in overrides.items():
        if keyword in _HINTS:
            yield "hint", keyword, given
        elif isinstance(given, Mapping):
            group = keyword.removesuffix("_options")
            schema.check_together(group, given)
            yield from ((group, key, value) for key, value in given.items())
        elif given is not None:
            raise FeError(TypeError(f"{keyword} must be a dict, got {given!r}"))


def _checked(overrides: Mapping[str, Any], position: Position | None = None) -> Settings:
    """The settings for the keywords of `set_options`. None leaves a setting as it is."""
    changes: Settings = {}
    for group, key, value in _entries(overrides):
        entry = _HINTS[key] if group == "hint" else schema.entry(group, key)
        if value is not None:
            name = key if group == "hint" else f"{group}.{key}"
            changes[group, key] = entry.check(name, value)
            changes |= _evidence(entry.feature(name, value), position)
    if (cube := overrides.get("cube_tile_shapes")) is not None:
        changes["hint", "split_k_by_position"] = len(cube) == 4
        changes |= _evidence(_LOAD_HINT, position) if len(cube) == 5 else {}
    return changes


def _tell_kernel(changes: Settings) -> None:
    if trace.active():
        dialect.current().note_settings(changes)


def _update(changes: Settings) -> None:
    _tell_kernel(changes)
    scopes.replace(scopes.settings() | changes)


class Scope(scopes.Scope):
    """A context manager and decorator that undoes the changes made within it. It is reusable."""

    def __enter__(self) -> Self:
        _tell_kernel(self._changes)
        return super().__enter__()


def scope(overrides: Mapping[str, Any], position: Position | None = None) -> Scope:
    """A scope with the keywords of `set_options`, which were written at `position` or here."""
    return Scope(_checked(overrides, position))


@public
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
    *,
    generic_options: Group = None,
    convbp_input_tile_shapes: Sequence[Any] | None = None,
    convbp_filter_tile_shapes: Sequence[Any] | None = None,
) -> Scope:
    """A scope with these settings, for use as a context manager or as a decorator."""
    overrides = dict(locals())
    if callable(overrides.pop("name")):
        raise FeError(TypeError("decorate with @pypto.options(), parentheses included"))
    return scope(overrides)


@public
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
    *,
    generic_options: Group = None,
    convbp_input_tile_shapes: Sequence[Any] | None = None,
    convbp_filter_tile_shapes: Sequence[Any] | None = None,
) -> None:
    """Changes settings until the current scope ends. None leaves a setting as it is."""
    _update(_checked(locals()))


def reset_options() -> None:
    """Restores the default of every option and tile shape in the current scope."""
    scopes.replace({})


def _read(group: str, key: str) -> Any:
    return copy.deepcopy(option(group, key))


class CurrentScope:
    """A view of the settings in force."""

    @public
    def get_options_prefix(self, key: str) -> Any:
        """The value of a hint or of a dotted key. The name of a group gives a dict."""
        group, _, name = key.partition(".")
        if key == "cube_tile_shapes":
            return tiles.NamedCubeTile(*get_cube_tile_shapes())
        if key in _HINTS:
            return _read("hint", key)
        if key in schema.GROUPS:
            return _Group(key, [*schema.GROUPS[key]])
        if (group, name) not in scopes.defaults:
            dotted = (".".join(x) for x in scopes.defaults if x[0] != "hint")
            advice = suggestion(key, [*dotted, *_HINTS, *schema.GROUPS])
            raise FeValueError(ValueError(f"key: {key} does not exist.{advice}"))
        return _read(group, name)


def get_current_scope() -> CurrentScope:
    """An object whose `get_options_prefix(key)` gives the value of a hint or of a dotted key."""
    return CurrentScope()


def get_options_tree() -> str:
    """The options in force, as text."""
    keys = ((group, key) for group, entries in schema.GROUPS.items() for key in entries)
    return "\n".join(f"{group}.{key} = {option(group, key)!r}" for group, key in keys)


# Groups


class _Group(dict[str, Any]):
    """Programs compare the keys with those of their release, but may look up any other."""

    def __init__(self, group: str, listed: Sequence[str]) -> None:
        super().__init__({key: _read(group, key) for key in listed})
        self._group = group
        self._others = {key: _read(group, key) for key in schema.GROUPS[group] if key not in self}

    def __missing__(self, key: str) -> Any:
        if key not in self._others:
            raise schema.unknown(self._group, key)
        return self._others[key]

    def get(self, key: str, default: Any = None, /) -> Any:
        return super().get(key, self._others.get(key, default))


def _published(function: Any, name: str, doc: str) -> Any:
    function.__name__ = function.__qualname__ = name
    function.__doc__ = doc
    return function


def _setter(
    group: str, name: str = "", releases: Releases = ALL, listed: Sequence[str] = ()
) -> Callable[..., None]:
    """It takes every key of the group, though its signature has only those of its release."""
    name = name or f"set_{group}_options"

    def set_group(**keys: Any) -> None:
        changes = _checked({f"{group}_options": keys}) | _evidence(Feature(name, releases))
        if keys.keys() == schema.GROUPS[group].keys():
            # The program restores what a getter gave it, so these keys say nothing about it.
            for key in keys.keys() - schema.listed(group, releases):
                changes.pop((dialect.EVIDENCE, f"{group}.{key}"), None)
        for key in keys:
            if keys[key] is not None and (limited := _SETTER_KEYS.get((group, key))):
                changes |= _evidence(Feature(f"{name}({key}=)", limited))
        _update(changes)

    setter = _published(set_group, name, f"Sets `{group}` options. None leaves one as it is.")
    kind, keys = inspect.Parameter.KEYWORD_ONLY, listed or schema.listed(group, releases)
    setter.__signature__ = inspect.Signature(
        [inspect.Parameter(x, kind, default=None) for x in keys]
    )
    return setter  # type: ignore[no-any-return]


def _getter(
    group: str, releases: Releases = ALL, listed: Sequence[str] = ()
) -> Callable[[], dict[str, Any]]:
    """Unless others are `listed`, its dict has the keys of that release and all that are set."""
    name = f"get_{group}_options"

    def get_group() -> dict[str, Any]:
        if releases != ALL:
            dialect.uses(Feature(name, releases))
        given = (key for key in schema.GROUPS[group] if (group, key) in scopes.settings())
        return _Group(group, listed or [*schema.listed(group, releases), *given])

    return _published(get_group, name, f"The `{group}` options.")  # type: ignore[no-any-return]


set_pass_options = _setter("pass")
get_pass_options = _getter("pass", listed=schema.listed("pass"))
set_host_options, get_host_options = _setter("host"), _getter("host")
set_codegen_options, get_codegen_options = _setter("codegen"), _getter("codegen")
set_verify_options, get_verify_options = _setter("verify"), _getter("verify")
set_debug_options, get_debug_options = _setter("debug"), _getter("debug")
set_generic_options = _setter("generic", releases=FROM_0_3_0)
get_generic_options = _getter("generic", FROM_0_3_0)
set_runtime_options = _setter("runtime", releases=TO_0_1_1)
get_runtime_options = _getter("runtime", TO_0_1_1, [*schema.GROUPS["runtime"]])

# These are names of `pypto.experimental`.
set_operation_options, get_operation_options = _setter("operation"), _getter("operation")
set_operation_config = _setter("operation", "set_operation_config", ONLY_0_1_0)
_POOLS = ["stitch_function_num_per_pool"]
set_newer_runtime_options = _setter("runtime", releases=FROM_0_3_0, listed=_POOLS)
get_newer_runtime_options = _getter("runtime", FROM_0_3_0, _POOLS)


@public
def auto_mix_partition(value: int) -> None:
    """Sets the `pass` option of this name, to 0 or 1."""
    if type(value) is not int or value not in (0, 1):
        raise FeValueError(ValueError(f"auto_mix_partition takes the int 0 or 1, got {value!r}"))
    feature = Feature("experimental.auto_mix_partition", FROM_0_3_0)
    _update({("pass", "auto_mix_partition"): value} | _evidence(feature))


# Hints


def set_vec_tile_shapes(*shapes: SymInt) -> None:
    """Sets the tile of vector operations: a hint for Ascend, which changes no result."""
    given = shapes[0] if len(shapes) == 1 and isinstance(shapes[0], list | tuple) else shapes
    _update(_checked({"vec_tile_shapes": given}))


def get_vec_tile_shapes() -> list[int]:
    """The tile of vector operations."""
    return list(option("hint", "vec_tile_shapes"))


@public
def set_cube_tile_shapes(
    m: Sequence[SymInt], k: Sequence[SymInt], n: Sequence[SymInt], enable_split_k: bool = False
) -> None:
    """Sets the `[L0, L1]` tiles of matrix products; `k` may add the right operand's L1 size."""
    changes = _checked({"cube_tile_shapes": (m, k, n, enable_split_k)})
    _update(changes | {("hint", "split_k_by_position"): False})


def with_load_hint(function: Callable[..., None], /, *args: Any, **keywords: Any) -> None:
    """Translates `set_cube_tile_shapes`, which to 0.1.1 has another flag before the last."""
    hints = LOAD_HINT_KEYWORDS
    used = [Feature(f"the keyword {x}", hints[x]) for x in hints if x in keywords]
    if len(args) + ("enable_split_k" in keywords) >= 5:
        args, used = (*args[:3], *args[4:]), [*used, _LOAD_HINT]
    function(*args, **{key: value for key, value in keywords.items() if key not in hints})
    changes: Settings = {("hint", "split_k_by_position"): len(args) == 4 and not used}
    for feature in used:
        changes |= _evidence(feature)
    _update(changes)


def get_cube_tile_shapes() -> CubeTile:
    """The tiles of matrix products, as `(m, k, n, enable_split_k)`."""
    m, k, n, split = option("hint", "cube_tile_shapes")
    return list(m), list(k), list(n), split


@public
def set_conv_tile_shapes(tile_l1_info: TileL1Info, tile_l0_info: TileL0Info | None = None) -> None:
    """Sets the tiles of convolutions."""
    set_options(conv_tile_shapes=(tile_l1_info, tile_l0_info))


def get_conv_tile_shapes() -> ConvTile:
    """The L1 and L0 tiles of convolutions, and whether the latter was given."""
    l1, l0, given = _read("hint", "conv_tile_shapes")
    return l1, l0, given


@public
def set_convbp_input_tile_shapes(
    tile_l1_info: ConvBpTileL1Info, tile_l0_info: ConvBpTileL0Info
) -> None:
    """Sets the tiles of `conv_backward_input`."""
    set_options(convbp_input_tile_shapes=(tile_l1_info, tile_l0_info))


def get_convbp_input_tile_shapes() -> GradientTile:
    """The L1 and L0 tiles of `conv_backward_input`."""
    return _gradient_tile("convbp_input_tile_shapes")


@public
def set_convbp_filter_tile_shapes(
    tile_l1_info: ConvBpTileL1Info, tile_l0_info: ConvBpTileL0Info
) -> None:
    """Sets the tiles of `conv_backward_filter`."""
    set_options(convbp_filter_tile_shapes=(tile_l1_info, tile_l0_info))


def get_convbp_filter_tile_shapes() -> GradientTile:
    """The L1 and L0 tiles of `conv_backward_filter`."""
    return _gradient_tile("convbp_filter_tile_shapes")


def _gradient_tile(key: str) -> GradientTile:
    dialect.uses(Feature(f"get_{key}", FROM_0_3_0))
    l1, l0 = _read("hint", key)
    return l1, l0


@public
def set_matrix_size(size: Sequence[SymInt]) -> None:
    """Tells Ascend the `[m, k, n]` of a product whose operands were reshaped."""
    set_options(matrix_size=size)


@public
def set_semantic_label(label: str) -> None:
    """Labels the operations that follow, for profiles and for the pass settings."""
    if not isinstance(label, str):
        raise FeError(TypeError(f"a semantic label is a string, got {label!r}"))
    if schema.FUNCTION_KEY.fullmatch(label):
        text = f"Semantic label '{label}' conflicts with function-granularity hashOrder keys"
        raise FeError(ValueError(text))
    _update({("hint", "semantic_label"): label})

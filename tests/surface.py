"""The public surface as the code has it, and as it was promised. As a script, promises it."""

import argparse
import enum
import importlib
import inspect
import sys
from pathlib import Path

import torch

from pypto.compat import options_schema
from pypto.tools import cli

FILE = Path(__file__).with_suffix(".txt")
MODULES = """pypto pypto.frontend pypto.frontend.parser.entry pypto.runtime pypto.operation
    pypto.converter pypto.tensor pypto.symbolic_scalar pypto._controller pypto.pypto_impl
    pypto.error pypto.experimental pypto.distributed pypto.export pypto.tools.checker torch_npu
    torch_npu.npu torch_npu.profiler torch_npu.testing.testcase torch_npu.testing.common_utils
    torchair torchair.configs.compiler_config pypto.op pypto.operator"""
PRIVATE = "Finding.as_json", "Finding.render", "Prepacked.__init__"
PRIVATE += ("JitCallableWrapper.__init__",)
_MARKS = {
    inspect.Parameter.VAR_POSITIONAL: "*",
    inspect.Parameter.VAR_KEYWORD: "**",
    inspect.Parameter.KEYWORD_ONLY: ":",
}


def _is_ours(value):
    package = (getattr(value, "__module__", None) or "").partition(".")[0]
    return package in ("pypto", "torch_npu", "torchair")


def _word(parameter):
    word, default = _MARKS.get(parameter.kind, "") + parameter.name, parameter.default
    if default is parameter.empty:
        return word
    if isinstance(default, enum.Enum):
        return f"{word}={default.name}"
    is_plain = isinstance(default, int | float | str | None)
    return f"{word}={''.join(repr(default).split()) if is_plain else '?'}"


def _entries(name, value, seen):
    """A function or class with several names is described under the first."""
    if isinstance(value, torch._ops.OpOverloadPacket):
        value = value._op
    elif not (_is_ours(value) and callable(value)) or id(value) in seen:
        yield name, []
        return
    seen[id(value)] = value
    if not inspect.isclass(value):
        yield name, [_word(x) for x in inspect.signature(value).parameters.values()]
        return
    yield name, []
    members = {k: v for cls in value.__mro__[::-1] if _is_ours(cls) for k, v in vars(cls).items()}
    for key, member in (members | getattr(value, "__members__", {})).items():
        if not key.startswith("_") or (key == "__init__" and _is_ours(member)):
            yield from _entries(f"{name}.{key}", member, seen)


def live():
    """For each name, its parameters. One that takes only a keyword starts with a colon."""
    found, seen = {}, {}
    for module in map(importlib.import_module, MODULES.split()):
        names = {k: getattr(module, k) for k in dir(module)}
        own = [k for k, v in names.items() if k[0] != "_" and not inspect.ismodule(v)]
        if module.__name__ not in ("pypto", "torch_npu", "torch_npu.npu"):
            own = [k for k in own if getattr(names[k], "__module__", "") == module.__name__]
        is_whole = module.__name__ in ("pypto", "torch_npu")
        for key in sorted(own if is_whole else getattr(module, "__all__", own)):
            found.update(_entries(f"{module.__name__}.{key}", getattr(module, key), seen))
    for group, options in options_schema.GROUPS.items():
        found |= {f"option:{group}.{key}": [] for key in options}
    for command in cli.COMMANDS:
        parser = argparse.ArgumentParser()
        importlib.import_module(f"pypto.tools.{command}").add_arguments(parser)
        found |= {f"openpto:{command}:{flag}": [] for flag in parser._option_string_actions}
    return {name: words for name, words in found.items() if not name.endswith(PRIVATE)}


def promised():
    return {name: words for name, *words in map(str.split, FILE.read_text("utf-8").splitlines())}


def keeps(old, new):
    """Whether every call that fits the parameters `old` means the same with `new`."""
    placed = [word for word in old if word[0] not in ":*"]
    added = [word for word in new if word not in old]
    optional = all("=" in word or word[0] == "*" for word in added)
    return new[: len(placed)] == placed and set(old) <= set(new) and optional


def broken(old, new):
    return [name for name in old if name not in new or not keeps(old[name], new[name])]


if __name__ == "__main__":
    if lost := broken(promised(), now := live()):
        sys.exit(f"these were promised, and are gone or changed: {', '.join(lost)}")
    FILE.write_text("".join(" ".join([name, *now[name]]) + "\n" for name in sorted(now)), "utf-8")

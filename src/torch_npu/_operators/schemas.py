"""The schema of an operator, from the annotations of its function."""

from __future__ import annotations

import inspect
import json
from collections.abc import Sequence
from string import ascii_lowercase

Length = int  # An integer that a traced graph may keep symbolic.

_CODE = "int or dtype"
_KINDS = {
    "Tensor": "Tensor",
    "list[Tensor]": "Tensor[]",
    "list[int]": "SymInt[]",
    "Length": "SymInt",
    "Code": _CODE,
    **{name: name for name in ("int", "float", "bool", "str")},
}


def kind(parameter: inspect.Parameter) -> str:
    """The type as `shortcuts` knows it."""
    name, _, none = parameter.annotation.partition(" | ")
    return _KINDS[name] + "?" * bool(none)


def is_code(parameter: inspect.Parameter) -> bool:
    return kind(parameter).startswith(_CODE)


def text(signature: inspect.Signature, mutates: Sequence[str], returns: Sequence[str]) -> str:
    """The first results are the arguments in `returns`."""
    marks = {name: f"Tensor({letter}!)" for name, letter in zip(mutates, ascii_lowercase)}
    words: list[str] = []
    for name, parameter in signature.parameters.items():
        if parameter.kind is parameter.KEYWORD_ONLY and "*" not in words:
            words.append("*")
        spelt = kind(parameter).replace(_CODE, "int").replace("Tensor", marks.get(name, "Tensor"))
        default = parameter.default
        value = json.dumps(default) if isinstance(default, str) else repr(default)
        words.append(f"{spelt} {name}" + f"={value}" * (default is not parameter.empty))
    annotation = signature.return_annotation
    names = annotation[len("tuple[") : -1] if annotation.startswith("tuple") else annotation
    results = [_KINDS[name] for name in names.split(", ") if name != "None"]
    results[: len(returns)] = [marks[name] for name in returns]
    return f"({', '.join(words)}) -> ({', '.join(results)})"

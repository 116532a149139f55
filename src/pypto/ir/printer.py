"""Prints the tile IR and the buffer IR.

The text holds every field but names and source positions, and numbers things by first use. Equal
programs therefore print alike in every process, and the compile cache is keyed on it.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

from pypto.ir import tile as ir
from pypto.ir.expr import Atom, Call, Expr, Sym


def text(function: Any) -> str:
    """The text of a `tile.Function` or a `nests.Program`."""
    return _Printer().function(function)


class _Printer:
    def __init__(self) -> None:
        self.names: dict[object, str] = {}
        self.lines: list[str] = []
        self.indent = ""

    def function(self, function: Any) -> str:
        given = *function.dims, *getattr(function, "floats", ())
        self.lines.append(f"kernel{self.show(function.params)} dims {self.show(given)}:")
        self.block(function.body)
        return "\n".join(self.lines) + "\n"

    def block(self, nodes: Sequence[Any]) -> None:
        self.indent += "  "
        for node in nodes:
            fields = {name: getattr(node, name) for name in ir.field_names(node)}
            inner = {name: value for name, value in fields.items() if isinstance(value, list)}
            words = [f"{key}={self.show(fields[key])}" for key in fields if key not in inner]
            result = f"{self.name(node, '%')} = " if isinstance(node, ir.Tile) else ""
            self.line(f"{result}{type(node).__name__.lower()} {' '.join(words)}")
            for name, body in inner.items():
                self.line(f"{name}:")
                self.block(body)
        self.indent = self.indent[:-2]

    def line(self, content: str) -> None:
        self.lines.append(self.indent + content)

    def name(self, thing: object, prefix: str, definition: str = "") -> str:
        name = self.names[thing] = f"{prefix}{len(self.names)}"
        if definition:
            self.line(f"{name} := {definition}")
        return name

    def show(self, value: Any) -> str:
        if isinstance(value, tuple):
            return f"({', '.join(map(self.show, value))})"
        if isinstance(value, Expr):
            terms = ["*".join([*map(self.show, m), *[str(c)][c == 1 :]]) for m, c in value.terms]
            return " + ".join([*terms, str(value.const)] if value.const else terms) or "0"
        if isinstance(value, ir.Ref):
            steps = f" by {self.show(value.steps)}" if value.steps else ""
            return f"{self.show(value.buffer)}{self.show(value.shape)}{steps}"
        if isinstance(value, Atom) or dataclasses.is_dataclass(value):
            return self.names.get(value) or self.define(value)
        return str(value)

    def define(self, value: Any) -> str:
        """Shared things get a line of their own, which keeps the text linear in size."""
        if isinstance(value, Sym):
            return self.name(value, "s")
        if isinstance(value, Call):
            return self.name(value, "e", f"{value.op}{self.show(value.args)}")
        fields = tuple(getattr(value, key) for key in ir.field_names(value) if key != "name")
        kind = type(value).__name__.lower()
        return self.name(value, kind[0], f"{kind}{self.show(fields)}")

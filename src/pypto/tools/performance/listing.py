"""How the reports name kernels and lines."""

import linecache
import os
from collections.abc import Iterable

from pypto.ir import tile as ir
from pypto.ir.expr import Expr
from pypto.tools.terminal import printable


def line_of(position: ir.Position | None) -> ir.Position:
    """Without what a tool has attached, and never None."""
    return ir.Position(*position) if position else ir.Position("", 0)


def signature(function: ir.Function) -> str:
    parameters = (f"{x.buffer.name}: {x.buffer.dtype}{shape(x.shape)}" for x in function.params)
    return printable(f"{function.name}({', '.join(parameters)})")


def shape(sizes: Iterable[Expr]) -> str:
    return f"[{', '.join('?' if size.value is None else str(size.value) for size in sizes)}]"


def place(line: ir.Position) -> str:
    return printable(f"{os.path.basename(line.file)}:{line.line}") if line.file else "-"


def text(line: ir.Position) -> str:
    return linecache.getline(line.file, line.line).strip()


def shortened(source: str, width: int = 100) -> str:
    source = printable(source)
    return source if len(source) <= width else source[: width - 3] + "..."


def lines(others: Iterable[ir.Position], here: ir.Position) -> str:
    """As they are referred to from `here`."""
    names = [str(x.line) if x.file == here.file else place(x) for x in sorted(set(others))]
    return f"line{'s' * (len(names) > 1)} {', '.join(names)}"

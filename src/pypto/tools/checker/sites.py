"""Places in the user's program, and the source that stands there."""

from __future__ import annotations

import ast
import functools
import linecache
import warnings
from collections.abc import Sequence
from typing import TypeVar

from pypto.error import Span
from pypto.ir import tile as ir

N = TypeVar("N", bound=ast.stmt)


class Site(ir.Position):
    """The position of a node that a call of the user's made. Other nodes are plumbing."""

    op: str
    span: Span
    subject: str  # the name of the first tensor operand, if it has one
    states_valid_shape = False  # whether the call is given a `valid_shape`

    @staticmethod
    def of(span: Span, op: str = "", subject: str = "") -> Site:
        site = Site(span.file, span.line)
        site.op, site.span, site.subject = op, span, subject
        return site


class LoopIndex(ir.Var):
    """Is set to the index that the user sees, at the top of a loop's body."""


def op_of(node: ir.Node) -> str:
    return node.position.op if isinstance(node.position, Site) else ""


def span_of(position: ir.Position) -> Span:
    return position.span if isinstance(position, Site) else Span(*position)


def site_of(file: str, node: ast.stmt | ast.expr | ast.arg) -> Site:
    end = node.end_col_offset if node.end_lineno == node.lineno else None
    return Site.of(Span(file, node.lineno, node.col_offset, end))


def statement(at: ir.Position, kind: type[N]) -> N | None:
    """The innermost statement of this kind whose heading holds the line, if there is source."""
    found = None
    for node in _statements("".join(linecache.getlines(at.file))):
        if isinstance(node, kind):
            first = min(n.lineno for n in [node, *getattr(node, "decorator_list", ())])
            if first <= at.line <= max(node.lineno, node.body[0].lineno - 1):  # type: ignore[attr-defined]
                found = node
    return found


@functools.lru_cache(maxsize=32)
def _statements(source: str) -> Sequence[ast.stmt]:
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(source)
    except (SyntaxError, ValueError):  # the file has changed since it was run
        return ()
    kinds = ast.For, ast.With, ast.FunctionDef
    return [node for node in ast.walk(tree) if isinstance(node, kinds)]

"""What the older parser, which `new_ir=False` selects, refuses, and how it words its errors."""

from __future__ import annotations

import ast
import traceback
from collections.abc import Collection

from pypto.error import ParserError, RenderedParserError, Span, user_span
from pypto.frontend.jit.rewriting.scopes import own_nodes
from pypto.frontend.jit.rewriting.source import Source

_JUMPS: dict[type, str] = {
    ast.Return: "Return statements are not allowed",
    ast.Break: "Break is not supported by the PTO parser",
    ast.Continue: "Continue is not supported by the PTO parser",
}


def check(source: Source, tensors: Collection[str]) -> None:
    definition = source.definition
    for packed, what in [
        (definition.args.vararg, "Variable-length arguments (*args) are"),
        (definition.args.kwarg, "Keyword argument packing (**kwargs) is"),
    ]:
        if packed:
            raise _refusal(source, packed, NotImplementedError(f"{what} not supported"))
    for node in own_nodes(definition.body if isinstance(definition.body, list) else []):
        if type(node) in _JUMPS:
            raise _refusal(source, node, NotImplementedError(_JUMPS[type(node)]))
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store) and node.id in tensors:
            text = f"Input tensor '{node.id}' cannot be reassigned; write `{node.id}[:] = ...`"
            raise _refusal(source, node, ValueError(text))


def blame(source: Source, error: Exception) -> ParserError:
    """`error`, as a refusal of the kernel's statement that led to it."""
    steps = traceback.walk_tb(error.__traceback__)
    line = next((line for frame, line in steps if frame.f_code is source.rewritten), 0)
    node: ast.AST = source.definition
    for inner in ast.walk(source.definition):
        if isinstance(inner, ast.stmt) and inner.lineno <= line <= (inner.end_lineno or 0):
            node = inner
    refusal = _refusal(source, node, error, user_span(error))
    return refusal.with_traceback(error.__traceback__)


def _refusal(
    source: Source, node: ast.AST, cause: Exception, inner: Span | None = None
) -> ParserError:
    assert isinstance(node, ast.stmt | ast.expr | ast.arg)
    end = node.end_col_offset if node.end_lineno == node.lineno else None
    span = Span(source.original.co_filename, node.lineno, node.col_offset, end)
    error = RenderedParserError(node, cause)
    print(f"error: {error}\n{span.excerpt()}")
    return error.at(inner or span)

"""Rewrites the text of a kernel whose names mean something else than in Python.

    def twice(x):                        def twice(x):
        scale = scale * 2                    scale = supplied("enclosing", "scale")
        y = x * scale            =>          y = supplied("result", "y")
        return y                             scale = scale * 2
                                             y = x * scale
                                             [y] = supplied("assign", ["y"], y)
                                             return y

A name that is read before it is assigned begins with its value outside the kernel. A name that is
returned, under an annotation that declares the results, begins as its result.
"""

from __future__ import annotations

import ast
import copy
import functools
import inspect
import sys
from collections.abc import Iterable, Iterator, Sequence
from types import CodeType, FrameType
from typing import Any

from pypto.frontend.jit.rewriting import scopes
from pypto.frontend.jit.rewriting.rewrite import HOOKS
from pypto.frontend.jit.rewriting.source import Source

_FROM_GLOBALS = """
def {hooks}global():
    global {name}
    return {name}
try:
    {name} = {hooks}global()
except NameError:
    pass
"""
_FROM_ENCLOSING = "{name} = {hooks}.supplied('enclosing', '{name}')"
_FROM_RESULT = "{name} = {hooks}.supplied('result', '{name}')"


@functools.lru_cache(maxsize=256)
def outer_names(source: Source) -> list[str]:
    """The local variables that the kernel first mentions by reading them."""
    body, seen, found = scopes.body_of(source.definition), set(), []
    own = scopes.assigned(body) - scopes.parameters(source.definition)
    own -= scopes.declared(scopes.own_nodes(body), ast.Global, ast.Nonlocal)
    for name, is_read in _mentions(body, set(), set()):
        if name in own and name not in seen and is_read:
            found.append(name)
        seen.add(name)
    return found


def _mentions(
    nodes: Iterable[ast.AST], repeated: set[str], carried: set[str]
) -> Iterator[tuple[str, bool]]:
    """Each name in the order of evaluation, and whether it must have a value by then.

    The loops around give first values to the names in `repeated`. Under a condition there, such a
    name is `carried`: it may be read only once an earlier iteration has assigned it.
    """
    for node in nodes:
        if isinstance(node, ast.Name):
            yield node.id, isinstance(node.ctx, ast.Load) and node.id not in carried
        elif isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
            yield node.target.id, node.target.id not in carried
            yield from _mentions([node.value], repeated, carried)
        elif isinstance(node, ast.For | ast.While):
            head = [node.iter, node.target] if isinstance(node, ast.For) else [node.test]
            yield from _mentions(head, repeated, carried)
            yield from _mentions(node.body + node.orelse, repeated | _started(node), carried)
        elif isinstance(node, ast.If | ast.IfExp):
            test, *sides = ast.iter_child_nodes(node)
            yield from _mentions([test], repeated, carried)
            yield from _mentions(sides, repeated, carried | repeated)
        elif isinstance(node, scopes.Comprehension):
            inner = scopes.assigned(clause.target for clause in node.generators)
            found = _mentions(ast.iter_child_nodes(node), repeated, carried)
            yield from (mention for mention in found if mention[0] not in inner)
        elif isinstance(node, scopes.Definition | ast.ClassDef | ast.alias):
            yield from ((name, False) for name in scopes.assigned([node]))
        else:
            parts = list(ast.iter_child_nodes(node))
            binds = isinstance(node, ast.Assign | ast.AnnAssign | ast.NamedExpr)
            yield from _mentions(parts[::-1] if binds else parts, repeated, carried)


def _started(loop: ast.stmt) -> set[str]:
    """The names that a statement in the loop assigns without reading them."""
    found = set()
    for node in ast.walk(loop):
        if isinstance(node, ast.Assign | ast.AnnAssign | ast.NamedExpr):
            names = [x for x in ast.walk(node) if isinstance(x, ast.Name)]
            found |= scopes.assigned([node]) - {x.id for x in names if isinstance(x.ctx, ast.Load)}
    return found


def enclosing_values(code: CodeType, names: Sequence[str]) -> dict[str, Any]:
    """What these names hold in the functions whose text holds `code`, and which are running.

    Python makes no closure for a name that the kernel assigns, so this is asked at its definition.
    """
    found: dict[str, Any] = {}
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and names:
        if any(constant is code for constant in frame.f_code.co_consts):
            code = frame.f_code
            variables = frame.f_locals if code.co_flags & inspect.CO_OPTIMIZED else {}
            found = {name: variables[name] for name in names if name in variables} | found
        frame = frame.f_back
    return found


def returned_names(source: Source, count: int) -> tuple[str | None, ...]:
    """The variable of each of `count` results, if the kernel ends by returning plain names."""
    last = scopes.body_of(source.definition)[-1]
    value = last.value if isinstance(last, ast.Return) else None
    items = value.elts if isinstance(value, ast.Tuple | ast.List) else [value]
    names = [item.id for item in items if isinstance(item, ast.Name)]
    if not len(set(names)) == len(items) == count:
        return ()
    taken = scopes.parameters(source.definition)
    taken |= scopes.declared(ast.walk(source.definition), ast.Global)
    return tuple(None if name in taken else name for name in names)


@functools.lru_cache(maxsize=256)
def translated(source: Source, enclosing: tuple[str, ...], results: tuple[str, ...]) -> Source:
    """`enclosing` are those of the `outer_names` that are no globals."""
    prologue = {
        x: _FROM_ENCLOSING if x in enclosing else _FROM_GLOBALS for x in outer_names(source)
    }
    prologue |= dict.fromkeys(results, _FROM_RESULT)
    if not prologue or isinstance(source.definition, ast.Lambda):
        return source
    definition = copy.deepcopy(source.definition)
    _Assignments(results).generic_visit(definition)
    text = "\n".join(template.format(hooks=HOOKS, name=x) for x, template in prologue.items())
    definition.body[:0] = _parsed(text, definition.body[0])
    return Source(definition, source.original)


def _parsed(text: str, place: ast.stmt) -> list[ast.stmt]:
    statements = ast.parse(text).body
    for statement in statements:
        for node in ast.walk(statement):
            ast.copy_location(node, place)
    return statements


class _Assignments(ast.NodeTransformer):
    def __init__(self, results: Sequence[str]) -> None:
        self._results = results

    def _assignment(self, node: ast.Assign | ast.AugAssign | ast.AnnAssign) -> list[ast.stmt]:
        if not (names := [name for name in self._results if name in scopes.assigned([node])]):
            return [node]
        listed = ", ".join(names)
        return [node, *_parsed(f"[{listed}] = {HOOKS}.supplied('assign', {names}, {listed})", node)]

    def _other_scope(self, node: Any) -> Any:
        return node

    visit_Assign = visit_AugAssign = visit_AnnAssign = _assignment
    visit_FunctionDef = visit_AsyncFunctionDef = visit_ClassDef = _other_scope

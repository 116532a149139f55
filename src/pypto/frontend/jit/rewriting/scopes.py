"""What a function's text says about its names: who owns each, and where it is assigned and read."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator

Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
Comprehension = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp


def own_nodes(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """The nodes and all that they hold, in order, short of entering another scope."""
    pending = list(nodes)[::-1]
    while pending:
        yield (node := pending.pop())
        if not isinstance(node, Definition | ast.ClassDef | Comprehension):
            pending += list(ast.iter_child_nodes(node))[::-1]


def body_of(definition: Definition) -> list[ast.AST]:
    return [*definition.body] if isinstance(definition.body, list) else [definition.body]


def parameters(definition: Definition) -> set[str]:
    listed = definition.args
    every = *listed.posonlyargs, *listed.args, listed.vararg, *listed.kwonlyargs, listed.kwarg
    return {parameter.arg for parameter in every if parameter}


def assigned(nodes: Iterable[ast.AST]) -> set[str]:
    """The names that the nodes bind or delete in their own scope."""
    names: set[str | None] = set()
    for node in own_nodes(nodes):
        match node:
            case ast.Name(ctx=ast.Store() | ast.Del()):
                names.add(node.id)
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                names.add(node.name)
            case ast.MatchAs() | ast.MatchStar() | ast.ExceptHandler():
                names.add(node.name)
            case ast.MatchMapping():
                names.add(node.rest)
            case ast.alias():
                names.add(imported_name(node))
            case ast.ListComp() | ast.SetComp() | ast.DictComp() | ast.GeneratorExp():
                names |= assigned_by_expressions([node])
    return {name for name in names if name}


def imported_name(alias: ast.alias) -> str:
    return alias.asname or alias.name.partition(".")[0]


def declared(nodes: Iterable[ast.AST], *kinds: type[ast.Nonlocal | ast.Global]) -> set[str]:
    return {name for node in nodes if isinstance(node, kinds) for name in node.names}


def assigned_by_expressions(nodes: Iterable[ast.AST]) -> set[str]:
    """The targets of `:=` in the nodes."""
    inner = (node for root in nodes for node in ast.walk(root))
    return {node.target.id for node in inner if isinstance(node, ast.NamedExpr)}


def needs_frame(nodes: Iterable[ast.expr]) -> bool:
    """Whether the expressions act on the frame that evaluates them."""
    return any(
        isinstance(node, ast.Yield | ast.YieldFrom | ast.Await)
        or (isinstance(node, ast.Name) and node.id in ("super", "locals"))
        for root in nodes
        for node in ast.walk(root)
    )


def _written(node: ast.AST) -> ast.expr | None:
    """The tensor that the node stores into, if it is a store."""
    match node:
        case ast.Subscript(target, ctx=ast.Store()) | ast.Attribute(target, "move"):
            return target
        case ast.Call(ast.Attribute(attr="assemble") | ast.Name("assemble"), [_, _, target]):
            return target
    return None


def unread_rebindings(definition: Definition) -> dict[ast.AST, set[str]]:
    """The statements that assign to a parameter a value which only such statements can read."""
    nodes, found = list(own_nodes(body_of(definition))), dict[ast.AST, set[str]]()
    statements = [x for x in nodes if isinstance(x, ast.Assign | ast.AugAssign | ast.AnnAssign)]
    for name in parameters(definition) & assigned(statements):
        stores = [statement for statement in statements if name in assigned([statement])]
        loops = (x for x in nodes if isinstance(x, ast.For | ast.While) and name in assigned([x]))
        first = min((x.lineno, x.col_offset) for x in (*stores, *loops))
        earlier = {x for x in nodes if isinstance(x, ast.Name) and (x.lineno, x.col_offset) < first}
        harmless = earlier.union(*map(ast.walk, stores), filter(None, map(_written, nodes)))
        uses = (x for x in ast.walk(definition) if isinstance(x, ast.Name) and x.id == name)
        if harmless.issuperset(x for x in uses if isinstance(x.ctx, ast.Load)):
            for statement in stores:
                found.setdefault(statement, set()).add(name)
    return found

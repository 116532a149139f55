"""Rewrites a function so that its control flow and its calls go through `hooks`.

Python still runs all of it. A hook reaches the variables that a statement assigns through the
closure of a lambda that mentions them.
"""

from __future__ import annotations

import ast
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

HOOKS = "_pypto_"

Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
N = TypeVar("N", bound=ast.AST)

_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


def own_nodes(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """The nodes and all that they hold, in order, short of entering another scope."""
    for node in nodes:
        yield node
        if not isinstance(node, _SCOPES + _COMPREHENSIONS):
            yield from own_nodes(ast.iter_child_nodes(node))


def _assigned(nodes: Iterable[ast.AST]) -> set[str]:
    names = set()
    for node in own_nodes(nodes):
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            names.add(node.id)
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            names.add(node.name)
        elif isinstance(node, _COMPREHENSIONS):
            names |= {x.target.id for x in ast.walk(node) if isinstance(x, ast.NamedExpr)}
    return names


def _routes(nodes: Iterable[ast.AST]) -> set[tuple[str | None, ...]]:
    """The items and attributes that are assigned: each a variable, and the steps from there."""
    routes = set()
    for node in own_nodes(nodes):
        if isinstance(node, ast.Subscript | ast.Attribute) and isinstance(node.ctx, ast.Store):
            steps: list[str | None] = []
            while isinstance(node, ast.Subscript | ast.Attribute):
                steps.insert(0, node.attr if isinstance(node, ast.Attribute) else None)
                node = node.value
            if isinstance(node, ast.Name):
                routes.add((node.id, *steps))
    return routes


def _declared(nodes: Iterable[ast.AST], *kinds: type[ast.Nonlocal | ast.Global]) -> set[str]:
    return {name for node in nodes if isinstance(node, kinds) for name in node.names}


def _can_defer(nodes: Iterable[ast.expr]) -> bool:
    """Whether the expressions mean the same inside a lambda."""
    return not any(
        isinstance(node, ast.NamedExpr | ast.Yield | ast.YieldFrom | ast.Await)
        or (isinstance(node, ast.Name) and node.id in ("super", "locals"))
        for root in nodes
        for node in ast.walk(root)
    )


def _load(name: str) -> ast.Name:
    return ast.Name(name, ast.Load())


def _method(owner: str, name: str, *args: ast.expr) -> ast.Call:
    return ast.Call(ast.Attribute(_load(owner), name, ast.Load()), list(args), [])


def _hook(name: str, *args: ast.expr) -> ast.Call:
    return _method(HOOKS, name, *args)


def _set(name: str, value: ast.expr) -> ast.stmt:
    return ast.Assign([ast.Name(name, ast.Store())], value)


def _lambda(body: ast.expr, *names: str) -> ast.Lambda:
    return ast.Lambda(ast.arguments([], list(map(ast.arg, names)), None, [], [], None, []), body)


def _mention(names: Iterable[str]) -> ast.Lambda:
    return _lambda(ast.Tuple([_load(name) for name in sorted(names)], ast.Load()))


def _at(place: ast.AST, node: N) -> N:
    return ast.copy_location(node, place)


@dataclass
class _Scope:
    is_class: bool = False  # a lambda cannot see the variables of a class body
    outer_names: set[str] = field(default_factory=set)
    depth: str = ""  # the variable that holds the depth of run-time control flow on entry
    loops: list[str] = field(default_factory=list)  # the same for the open loops


def rewrite(definition: Definition) -> None:
    """Changes the function's body in place."""
    _Rewriter(definition).visit(definition)


class _Rewriter(ast.NodeTransformer):
    def __init__(self, root: Definition) -> None:
        nodes = list(ast.walk(root))
        self._deferred = _assigned(n for n in nodes if isinstance(n, ast.If | ast.For))
        self._deferred |= _declared(nodes, ast.Nonlocal)
        self._scope = _Scope()
        self._temporaries = (f"{HOOKS}{number}" for number in itertools.count())

    def _block(self, statements: Sequence[ast.stmt]) -> list[ast.stmt]:
        results = (self.visit(statement) for statement in statements)
        return [node for new in results for node in (new if isinstance(new, list) else [new])]

    def _own(self, nodes: Iterable[ast.AST]) -> set[str]:
        return _assigned(nodes) - self._scope.outer_names

    def _targets(self, nodes: Sequence[ast.AST]) -> list[ast.expr]:
        """What `targets.Targets` is told of the statements of a loop or a branch."""
        routes, own = sorted(_routes(nodes), key=repr), self._own(nodes)
        used = {n.id for root in nodes for n in ast.walk(root) if isinstance(n, ast.Name)}
        constants: list[Any] = [tuple(routes), tuple(sorted(used - own))]
        return [_mention(own), _mention(used), *map(ast.Constant, constants)]

    # Scopes

    def visit_FunctionDef(self, node: ast.FunctionDef | ast.AsyncFunctionDef) -> ast.AST:
        node.args = self.visit(node.args)
        node.decorator_list = [self.visit(decorator) for decorator in node.decorator_list]
        own = list(own_nodes(node.body))
        outer_names = _declared(own, ast.Nonlocal, ast.Global)
        outer, self._scope = self._scope, _Scope(False, outer_names, next(self._temporaries))
        prologue: list[ast.stmt] = []
        arguments = {arg.arg for arg in ast.walk(node.args) if isinstance(arg, ast.arg)}
        if shared := _declared(ast.walk(node), ast.Nonlocal) & (self._own(node.body) | arguments):
            prologue.append(_at(node.body[0], ast.Expr(_hook("share", _mention(shared)))))
        if any(isinstance(inner, ast.Return) for inner in own):
            prologue.append(_at(node.body[0], _set(self._scope.depth, _hook("depth"))))
        documented = ast.get_docstring(node) is not None
        node.body = [*node.body[:documented], *prologue, *self._block(node.body[documented:])]
        self._scope = outer
        return node

    visit_AsyncFunctionDef = visit_FunctionDef

    def visit_ClassDef(self, node: ast.ClassDef) -> ast.AST:
        outer, self._scope = self._scope, _Scope(is_class=True)
        self.generic_visit(node)
        self._scope = outer
        return node

    def _unchanged(self, node: Any) -> Any:
        return node

    visit_arg = visit_MatchValue = visit_MatchClass = visit_MatchMapping = _unchanged

    # Statements

    def visit_If(self, node: ast.If) -> ast.AST | list[ast.stmt]:
        if self._scope.is_class:
            return self.generic_visit(node)
        name, place = next(self._temporaries), node.test
        targets = self._targets([*node.body, *node.orelse])
        statements = [
            _set(name, _hook("branch", self.visit(node.test), *targets)),
            ast.If(_method(name, "then"), self._block(node.body), []),
            ast.If(_method(name, "otherwise"), self._block(node.orelse) or [ast.Pass()], []),
            ast.Expr(_method(name, "end")),
        ]
        return [_at(place, statement) for statement in statements]

    def visit_For(self, node: ast.For) -> ast.AST | list[ast.stmt]:
        if self._scope.is_class:
            return self.generic_visit(node)
        targets = self._targets([node.target, *node.body])
        node.iter = _at(node.iter, _hook("iterate", self.visit(node.iter), *targets))
        node.target = self.visit(node.target)
        return self._loop(node)

    def visit_While(self, node: ast.While) -> ast.AST | list[ast.stmt]:
        if self._scope.is_class:
            return self.generic_visit(node)
        node.test = self.visit(node.test)
        return self._loop(node)

    def _loop(self, node: ast.For | ast.While) -> list[ast.stmt]:
        self._scope.loops.append(depth := next(self._temporaries))
        node.body = self._block(node.body)
        self._scope.loops.pop()
        node.orelse = self._block(node.orelse)
        return [_at(node, _set(depth, _hook("depth"))), node]

    def _jump(self, node: ast.Break | ast.Continue | ast.Return) -> list[ast.stmt]:
        scope, keyword = self._scope, ast.Constant(type(node).__name__.lower())
        self.generic_visit(node)
        depths = [scope.depth] if isinstance(node, ast.Return) else scope.loops[-1:]
        return [*(_at(node, ast.Expr(_hook("jump", keyword, _load(d)))) for d in depths), node]

    visit_Break = visit_Continue = visit_Return = _jump

    def _settled(self, node: ast.stmt, targets: Sequence[ast.expr]) -> list[ast.stmt]:
        names = [] if self._scope.is_class else sorted(_assigned(targets))
        return [node, *(_at(node, _set(name, _hook("assigned", _load(name)))) for name in names)]

    def visit_Assign(self, node: ast.Assign) -> list[ast.stmt]:
        self.generic_visit(node)
        return self._settled(node, [] if isinstance(node.value, ast.Constant) else node.targets)

    def visit_AnnAssign(self, node: ast.AnnAssign) -> list[ast.stmt]:
        node.target, node.value = self.visit(node.target), node.value and self.visit(node.value)
        return self._settled(node, [node.target] if node.value else [])

    def visit_AugAssign(self, node: ast.AugAssign) -> list[ast.stmt]:
        self.generic_visit(node)
        names = _assigned([node.target]) & self._deferred
        reads = [_at(node, _set(name, _hook("read", _load(name)))) for name in names]
        return [*reads, *self._settled(node, [node.target])]

    # Expressions

    def visit_Name(self, node: ast.Name) -> ast.AST:
        is_deferred = isinstance(node.ctx, ast.Load) and node.id in self._deferred
        return _at(node, _hook("read", node)) if is_deferred else node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        node.func = _at(node.func, _hook("call", node.func))
        return node

    def _is_plain(self, deferred: Sequence[ast.expr]) -> bool:
        return self._scope.is_class or not _can_defer(deferred)

    def visit_IfExp(self, node: ast.IfExp) -> ast.AST:
        self.generic_visit(node)
        if self._is_plain([node.body, node.orelse]):
            return node
        return _at(node, _hook("choose", node.test, _lambda(node.body), _lambda(node.orelse)))

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        self.generic_visit(node)
        if self._is_plain(node.values[1:]):
            return node
        result, hook = node.values[-1], "both" if isinstance(node.op, ast.And) else "either"
        for value in reversed(node.values[:-1]):
            result = _at(node, _hook(hook, value, _lambda(result)))
        return result

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        self.generic_visit(node)
        return _at(node, _hook("negate", node.operand)) if isinstance(node.op, ast.Not) else node

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        left = node.left
        self.generic_visit(node)
        if isinstance(node.ops[0], ast.Is | ast.IsNot) and isinstance(left, ast.Name):
            node.left = _at(left, _hook("identify", left))
        if len(node.ops) == 1 or self._is_plain(node.comparators):
            return node
        tests = [_lambda(ast.Compare(_load("a"), [op], [_load("b")]), "a", "b") for op in node.ops]
        links = [ast.Tuple([a, _lambda(b)], ast.Load()) for a, b in zip(tests, node.comparators)]
        return _at(node, _hook("chain", node.left, *links))

"""Rewrites a function so that its control flow, calls, reads and writes go through `hooks`.

    if n > 0:                    branch = hooks.branch(hooks.operate("gt", n, 0), lambda: (t,))
        t = cache[key]           if branch.then():
        state.rows += 1              t = hooks.item(cache, key)
                                     hooks.Attribute(state, "rows").updating("iadd")(1)
                                 if branch.otherwise():
                                     pass
                                 branch.end()

Python still runs all of it. A function's local variables stay as they are: a hook reaches those
that a statement assigns through the closure of a lambda that mentions them.
"""

from __future__ import annotations

import ast
import copy
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from pypto.frontend.jit.rewriting import scopes
from pypto.frontend.jit.rewriting.scopes import Comprehension, Definition

HOOKS = "_pypto_"

N = TypeVar("N", bound=ast.AST)

_OPERATORS: dict[type, str] = {
    ast.Add: "add",
    ast.Sub: "sub",
    ast.Mult: "mul",
    ast.Div: "truediv",
    ast.Mod: "mod",
    ast.FloorDiv: "floordiv",
    ast.Pow: "pow",
    ast.MatMult: "matmul",
    ast.BitXor: "xor",
    ast.LShift: "lshift",
    ast.RShift: "rshift",
    ast.BitAnd: "and",
    ast.BitOr: "or",
    ast.Lt: "lt",
    ast.LtE: "le",
    ast.Gt: "gt",
    ast.GtE: "ge",
    ast.Eq: "eq",
    ast.NotEq: "ne",
    ast.USub: "neg",
    ast.UAdd: "pos",
    ast.Invert: "invert",
}
# Python allows 20 nested blocks, so the loops that lie deeper go without a `try` of their own.
_MAX_RECOVERING = 4
# The compiler gives these names a meaning only where they are spelt out.
_RESERVED = "super", "__class__", "__debug__"


def _load(name: str) -> ast.Name:
    return ast.Name(name, ast.Load())


def _at(place: ast.AST, node: N) -> N:
    return ast.copy_location(node, place)


def _method(place: Any, owner: ast.expr, name: str, *args: ast.expr | str | int) -> ast.Call:
    """A call at the position of `place`."""
    # Python puts a method's call on the line where its name ends.
    start = {"lineno": place.lineno, "col_offset": place.col_offset}
    method = ast.Attribute(
        owner, name, ast.Load(), **start, end_lineno=place.lineno, end_col_offset=place.col_offset
    )
    arguments = [x if isinstance(x, ast.expr) else ast.Constant(x) for x in args]
    return _at(place, ast.Call(method, arguments, []))


def _hook(place: ast.AST, name: str, *args: ast.expr | str | int) -> ast.Call:
    return _method(place, _load(HOOKS), name, *args)


def _set(place: ast.AST, name: str, value: ast.expr) -> ast.stmt:
    return _at(place, ast.Assign([ast.Name(name, ast.Store())], value))


def _do(call: ast.Call) -> ast.stmt:
    return _at(call, ast.Expr(call))


def _lambda(body: ast.expr, *names: str) -> ast.Lambda:
    return ast.Lambda(ast.arguments([], list(map(ast.arg, names)), None, [], [], None, []), body)


def _mention(names: Iterable[str]) -> ast.Lambda:
    return _lambda(ast.Tuple([_load(name) for name in sorted(names)], ast.Load()))


def _key(node: ast.expr) -> ast.expr:
    return node if isinstance(node, ast.Constant | ast.Starred) else _hook(node, "key", node)


def _depth(target: ast.expr) -> int:
    """How many levels of its value an assignment to the target unpacks."""
    if isinstance(target, ast.Tuple | ast.List):
        return 1 + max(map(_depth, target.elts), default=0)
    return 0


@dataclass
class _Scope:
    names: set[str]  # its local variables
    globals: set[str] = field(default_factory=set)
    is_class: bool = False  # a lambda cannot see the variables of a class body
    depth: str = ""  # in a `def`, the variable with the depth of run-time control flow on entry
    loops: list[str] = field(default_factory=list)  # the same for the open loops


def rewrite(definition: Definition) -> None:
    """Changes the function's body in place."""
    _Rewriter(definition).visit(definition)


class _Rewriter(ast.NodeTransformer):
    def __init__(self, root: Definition) -> None:
        nodes = list(ast.walk(root))
        # Only these can hold a phi.
        self._merged = scopes.assigned(x for x in nodes if isinstance(x, ast.If | ast.For))
        # Any call may assign these, so they are treated like attributes.
        self._shared = scopes.declared(nodes, ast.Nonlocal)
        # So are those that an operand may assign, since it moves into a lambda.
        operators = (x for x in nodes if isinstance(x, ast.BoolOp | ast.IfExp | ast.Compare))
        self._shared |= scopes.assigned_by_expressions(operators)
        self._unread = scopes.unread_rebindings(root)  # These matter only for a kernel.
        self._scopes: list[_Scope] = []
        self._temporaries = (f"{HOOKS}{number}" for number in itertools.count())

    def _block(self, statements: Sequence[ast.stmt]) -> list[ast.stmt]:
        results = (self.visit(statement) for statement in statements)
        return [node for new in results for node in (new if isinstance(new, list) else [new])]

    # Scopes

    @property
    def _scope(self) -> _Scope:
        return self._scopes[-1]

    def _is_local(self, name: str) -> bool:
        """Whether the name needs no hook: only its own function, which is rewritten, assigns it."""
        for scope in reversed(self._scopes):
            if name in scope.globals:
                break
            if name in scope.names and (scope is self._scope or not scope.is_class):
                return not (scope.depth and name in self._shared)
        return name in _RESERVED

    def _locals(self, nodes: Iterable[ast.AST]) -> set[str]:
        return set(filter(self._is_local, scopes.assigned(nodes)))

    def _enter(self, body: Sequence[ast.AST], parameters: set[str], **fields: Any) -> _Scope:
        own = list(scopes.own_nodes(body))
        outer = scopes.declared(own, ast.Global, ast.Nonlocal)
        names = parameters | scopes.assigned(body) - outer
        self._scopes.append(_Scope(names, scopes.declared(own, ast.Global), **fields))
        return self._scope

    def visit_FunctionDef(self, node: ast.FunctionDef | ast.AsyncFunctionDef) -> ast.AST:
        if self._scopes:
            node.args = self.visit(node.args)
            node.decorator_list = [_hook(x, "call", self.visit(x)) for x in node.decorator_list]
        scope = self._enter(node.body, scopes.parameters(node), depth=next(self._temporaries))
        first, prologue = node.body[0], list[ast.stmt]()
        if shared := sorted(scope.names & self._shared):
            # An annotation keeps a name local, though only hooks now assign it.
            for target in (ast.Name(name, ast.Store()) for name in shared):
                prologue.append(_at(first, ast.AnnAssign(target, ast.Constant(None), None, 1)))
            prologue.append(_do(_hook(first, "share", _mention(shared))))
        if any(isinstance(inner, ast.Return) for inner in scopes.own_nodes(node.body)):
            prologue.append(_set(first, scope.depth, _hook(first, "depth")))
        documented = ast.get_docstring(node) is not None
        node.body = [*node.body[:documented], *prologue, *self._block(node.body[documented:])]
        self._scopes.pop()
        return node

    visit_AsyncFunctionDef = visit_FunctionDef

    def visit_Lambda(self, node: ast.Lambda) -> ast.AST:
        node.args = self.visit(node.args)
        self._enter([node.body], scopes.parameters(node))
        node.body = self.visit(node.body)
        self._scopes.pop()
        return node

    def visit_ClassDef(self, node: ast.ClassDef) -> ast.AST:
        body, node.body = node.body, []
        self.generic_visit(node)
        self._enter(body, set(), is_class=True)
        node.body = self._block(body)
        node.decorator_list.insert(0, _at(node, ast.Attribute(_load(HOOKS), "born", ast.Load())))
        self._scopes.pop()
        return node

    def _comprehension(self, node: Comprehension) -> ast.AST:
        first, *rest = clauses = node.generators
        first.iter = self.visit(first.iter)
        self._scopes.append(_Scope(scopes.assigned(clause.target for clause in clauses)))
        for clause in rest:
            clause.iter = self.visit(clause.iter)
        for clause in clauses:
            # A generator expression may run a loop for the `for` statement that consumes it.
            mention = _mention(()) if isinstance(node, ast.GeneratorExp) else ast.Constant(None)
            clause.iter = _hook(clause.iter, "iterate", clause.iter, mention, _depth(clause.target))
            clause.target = self.visit(clause.target)
            clause.ifs = [self._test(test) for test in clause.ifs]
        if isinstance(node, ast.DictComp):
            node.key, node.value = _key(self.visit(node.key)), self.visit(node.value)
        else:
            node.elt = self.visit(node.elt)
        if isinstance(node, ast.SetComp):
            node.elt = _key(node.elt)
        if isinstance(node, ast.GeneratorExp):
            node.elt = _hook(node.elt, "yielded", node.elt)
        self._scopes.pop()
        return _hook(node, "born", node)

    visit_ListComp = visit_SetComp = visit_DictComp = visit_GeneratorExp = _comprehension

    def _unchanged(self, node: Any) -> Any:
        return node

    visit_arg = visit_Constant = _unchanged

    # Control flow

    def visit_If(self, node: ast.If) -> ast.AST | list[ast.stmt]:
        if self._scope.is_class:
            return self.generic_visit(node)
        name, place = next(self._temporaries), node.test
        mention = _mention(self._locals([*node.body, *node.orelse]))
        then, otherwise, end = (
            _method(place, _load(name), x) for x in ("then", "otherwise", "end")
        )
        return [
            _set(place, name, _hook(place, "branch", self._condition(node.test), mention)),
            _at(place, ast.If(then, self._block(node.body), [])),
            _at(place, ast.If(otherwise, self._block(node.orelse) or [ast.Pass()], [])),
            _do(end),
        ]

    def visit_For(self, node: ast.For) -> ast.AST | list[ast.stmt]:
        if self._scope.is_class:
            return self.generic_visit(node)
        mention, depth = _mention(self._locals([node.target, *node.body])), _depth(node.target)
        node.iter = _hook(node.iter, "iterate", self.visit(node.iter), mention, depth)
        node.target = self.visit(node.target)
        return self._loop(node)

    def visit_While(self, node: ast.While) -> ast.AST | list[ast.stmt]:
        if self._scope.is_class:
            return self.generic_visit(node)
        node.test = self._test(node.test)
        return self._loop(node)

    def _loop(self, node: ast.For | ast.While) -> list[ast.stmt]:
        self._scope.loops.append(depth := next(self._temporaries))
        node.body = self._block(node.body)
        if isinstance(node, ast.For) and len(self._scope.loops) <= _MAX_RECOVERING:
            stops = ast.UnaryOp(ast.Not(), _hook(node, "recovers", _load(depth)))
            kind = ast.Attribute(_load(HOOKS), "Error", ast.Load())
            handler = ast.ExceptHandler(kind, None, [ast.If(stops, [ast.Raise(None, None)], [])])
            node.body = [_at(node, ast.Try(node.body, [handler], [], []))]
        self._scope.loops.pop()
        node.orelse = self._block(node.orelse)
        return [_set(node, depth, _hook(node, "depth")), node]

    def _jump(self, node: ast.Break | ast.Continue | ast.Return) -> list[ast.stmt]:
        scope, keyword = self._scope, type(node).__name__.lower()
        self.generic_visit(node)
        depths = [scope.depth] if isinstance(node, ast.Return) else scope.loops[-1:]
        return [
            *(_do(_hook(node, "jump", keyword, _load(depth))) for depth in depths),
            node,
        ]

    visit_Break = visit_Continue = visit_Return = _jump

    def visit_Yield(self, node: ast.Yield) -> ast.AST:
        node.value = _hook(node, "yielded", self.visit(node.value or ast.Constant(None)))
        return node

    def visit_Expr(self, node: ast.Expr) -> Any:
        if not isinstance(node.value, ast.YieldFrom):
            return self.generic_visit(node)
        # As a `for` statement, it can take part in a run-time loop.
        self._scope.names.add(name := next(self._temporaries))
        step = _at(node, ast.Expr(_at(node, ast.Yield(_at(node, _load(name))))))
        loop = ast.For(ast.Name(name, ast.Store()), node.value.value, [step], [])
        statements = self.visit(_at(node, loop))
        step.value = _hook(node, "sent_on", step.value)
        return statements

    def visit_YieldFrom(self, node: ast.YieldFrom) -> ast.AST:
        node.value = _hook(node, "contents", self.visit(node.value))
        return node

    def _test(self, node: ast.expr) -> ast.expr:
        """An expression of which only the truth matters."""
        if isinstance(node, ast.BoolOp):
            return self._logical(node, self._test)
        return _hook(node, "boolean", self.visit(node))

    def _condition(self, node: ast.expr) -> Any:
        """The same, for a hook that takes the truth of its operand itself."""
        return self._test(node) if isinstance(node, ast.BoolOp) else self.visit(node)

    def _is_plain(self, deferred: Sequence[ast.expr]) -> bool:
        """Whether the expressions would mean something else inside a lambda."""
        binds = any(map(self._is_local, scopes.assigned_by_expressions(deferred)))
        return self._scope.is_class or binds or scopes.needs_frame(deferred)

    def _logical(self, node: ast.BoolOp, operand: Any) -> ast.expr:
        is_plain = self._is_plain(node.values[1:])
        node.values = [operand(value) for value in node.values]
        if is_plain:
            node.values = [_hook(value, "escaped", value) for value in node.values]
            return node
        result, hook = node.values[-1], "both" if isinstance(node.op, ast.And) else "either"
        for value in reversed(node.values[:-1]):
            result = _hook(node, hook, value, _lambda(result))
        return result

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        return self._logical(node, self.visit)

    def visit_IfExp(self, node: ast.IfExp) -> ast.AST:
        is_plain = self._is_plain([node.body, node.orelse])
        node.test = (self._test if is_plain else self._condition)(node.test)
        node.body, node.orelse = self.visit(node.body), self.visit(node.orelse)
        if is_plain:
            return node
        return _hook(node, "choose", node.test, _lambda(node.body), _lambda(node.orelse))

    def visit_Assert(self, node: ast.Assert) -> ast.AST:
        # It stays an `assert`, which Python fails itself if it can, and drops under `-O`.
        source, message = ast.unparse(node.msg or node.test), copy.deepcopy(node.msg)
        deferred = (
            [_lambda(self.visit(message))] if message and not self._is_plain([message]) else []
        )
        test = _hook(node, "asserted", self._condition(node.test), source, *deferred)
        node.test, node.msg = test, node.msg and self.visit(node.msg)
        return node

    def visit_ExceptHandler(self, node: ast.ExceptHandler) -> ast.AST:
        self.generic_visit(node)
        node.type = node.type and _hook(node.type, "contents", node.type)
        return node

    def visit_withitem(self, node: ast.withitem) -> ast.AST:
        self.generic_visit(node)
        node.context_expr = _hook(node.context_expr, "entered", node.context_expr)
        return node

    def visit_Match(self, node: ast.Match) -> list[ast.stmt]:
        # A pattern cannot hold a call, so the dotted names in it are read beforehand.
        parts = [part for case in node.cases for part in ast.walk(case.pattern)]
        named = [x.cls for x in parts if isinstance(x, ast.MatchClass)]
        named += [x.value for x in parts if isinstance(x, ast.MatchValue)]
        named += [key for x in parts if isinstance(x, ast.MatchMapping) for key in x.keys]
        reads = [_hook(x, "pattern", _lambda(self.visit(copy.deepcopy(x)))) for x in named]
        node.subject = _hook(node.subject, "escaped", self.visit(node.subject))
        for case in node.cases:
            case.guard, case.body = case.guard and self._test(case.guard), self._block(case.body)
        return [*map(_do, reads), node]

    # Assignments

    def _after(self, node: ast.stmt, names: Iterable[str]) -> list[ast.stmt]:
        """The statement, and what follows from its assigning the local variables `names`."""
        statements = [node]
        for name in () if self._scope.is_class else sorted(names):
            statements.append(_set(node, name, _hook(node, "settled", _load(name))))
        for name in sorted(self._unread.get(node, ())):
            statements.append(_do(_hook(node, "rebound", name, _load(name))))
        return statements

    def visit_Assign(self, node: ast.Assign) -> list[ast.stmt]:
        match node:
            case ast.Assign([target], ast.BinOp(left, ast.Add() as op, ast.Constant() as step)):
                # `count = count + 1` only counts, as `count += 1` does.
                is_name = isinstance(target, ast.Name) and isinstance(left, ast.Name)
                if is_name and ast.unparse(target) == ast.unparse(left):
                    return self._update(node, target, _OPERATORS[type(op)], step)
        names = () if isinstance(node.value, ast.Constant) else self._locals(node.targets)
        depth = max(map(_depth, node.targets))
        self.generic_visit(node)
        if depth == len(node.targets) == 1 and not isinstance(node.value, ast.Tuple):
            node.value = _hook(node.value, "unpacked", node.value)
        elif depth > isinstance(node.value, ast.Tuple):
            node.value = _hook(node.value, "contents", node.value, depth)
        return self._after(node, names)

    def visit_AnnAssign(self, node: ast.AnnAssign) -> list[ast.stmt]:
        if node.value is None:
            return [node]
        names = self._locals([node.target])
        node.target, node.value = self.visit(node.target), self.visit(node.value)
        node.simple &= isinstance(node.target, ast.Name)
        node.annotation = node.annotation if node.simple else ast.Constant(None)
        return self._after(node, names)

    def visit_AugAssign(self, node: ast.AugAssign) -> list[ast.stmt]:
        return self._update(node, node.target, f"i{_OPERATORS[type(node.op)]}", node.value)

    def _update(
        self, node: ast.stmt, place: ast.expr, operation: str, operand: ast.expr
    ) -> list[ast.stmt]:
        target, value = self.visit(place), self.visit(operand)
        if not isinstance(target, ast.Name):
            updating = _method(node, target.value, "updating", operation)
            return [_do(_at(node, ast.Call(updating, [value], [])))]
        result = _hook(node, "update", operation, _at(target, _load(target.id)), value)
        return [_set(node, target.id, result), *self._after(node, ())[1:]]

    def visit_NamedExpr(self, node: ast.NamedExpr) -> ast.AST:
        target, node.value = self.visit(node.target), self.visit(node.value)
        is_local = isinstance(target, ast.Name)
        return node if is_local else _method(node, target.value, "assign", node.value)

    def visit_Import(self, node: ast.Import) -> list[ast.stmt]:
        # Each module is bound before the next is imported, since that may fail.
        parts = ((_do(_hook(node, "importing", x.name)), ast.Import([x])) for x in node.names)
        return [ast.copy_location(statement, node) for part in parts for statement in part]

    def visit_ImportFrom(self, node: ast.ImportFrom) -> list[ast.stmt]:
        module = "." * node.level + (node.module or "")
        return [_do(_hook(node, "importing", module, *(x.name for x in node.names))), node]

    # Places

    def _access(self, node: Any, load: str, reference: str, *args: ast.expr | str) -> ast.expr:
        if isinstance(node.ctx, ast.Load):
            return _hook(node, load, *args)
        return _at(node, ast.Subscript(_hook(node, reference, *args), ast.Constant(...), node.ctx))

    def visit_Name(self, node: ast.Name) -> ast.AST:
        if not self._is_local(node.id):
            return self._access(node, "name", "Name", _at(node, _lambda(_load(node.id))))
        may_be_phi = isinstance(node.ctx, ast.Load) and node.id in self._merged
        return _hook(node, "read", node) if may_be_phi else node

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        name: ast.expr | str = node.attr
        if node.attr.startswith("__") and not node.attr.endswith("__"):
            private = ast.Attribute(_load("owner"), node.attr, ast.Load())
            name = _hook(node, "mangled", _lambda(private, "owner"))
        return self._access(node, "attribute", "Attribute", self.visit(node.value), name)

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        return self._access(node, "item", "Item", self.visit(node.value), self.visit(node.slice))

    # Other expressions

    def visit_Call(self, node: ast.Call) -> ast.AST:
        match node.func:
            case ast.Attribute(ast.Name(owner)) if owner == HOOKS:  # A translation has put it here.
                node.args = [*map(self.visit, node.args)]
                return node
        self.generic_visit(node)
        node.func = _hook(node.func, "call", node.func)
        return node

    def _unpacked(self, node: Any) -> Any:
        self.generic_visit(node)
        is_read = node.arg is None if isinstance(node, ast.keyword) else type(node.ctx) is ast.Load
        if is_read:
            node.value = _hook(node, "unpacked", node.value)
        return node

    visit_Starred = visit_keyword = _unpacked

    def _display(self, node: ast.List | ast.Set | ast.Dict) -> ast.AST:
        self.generic_visit(node)
        if isinstance(node, ast.Dict):
            pairs = zip(node.keys, node.values)
            node.values = [
                value if key else _hook(value, "contents", value) for key, value in pairs
            ]
            node.keys = [key and _key(key) for key in node.keys]
        if isinstance(node, ast.Set):
            node.elts = [*map(_key, node.elts)]
        is_target = isinstance(node, ast.List) and not isinstance(node.ctx, ast.Load)
        return node if is_target else _hook(node, "born", node)

    visit_List = visit_Set = visit_Dict = _display

    def visit_FormattedValue(self, node: ast.FormattedValue) -> ast.AST:
        self.generic_visit(node)
        node.value = _hook(node.value, "escaped", node.value)
        return node

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        operands = self.visit(node.left), self.visit(node.right)
        return _hook(node, "operate", _OPERATORS[type(node.op)], *operands)

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        if isinstance(node.op, ast.Not):
            return _hook(node, "negate", self._condition(node.operand))
        if isinstance(node.operand, ast.Constant):
            return node
        return _hook(node, "operate", _OPERATORS[type(node.op)], self.visit(node.operand))

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        is_plain = self._is_plain(node.comparators if len(node.ops) > 1 else [node.left])
        left, *rights = map(self.visit, [node.left, *node.comparators])
        if len(rights) == 1:
            return self._comparison(node, node.ops[0], left, rights[0], can_defer=not is_plain)
        if is_plain:
            node.left = _hook(left, "escaped", left)
            node.comparators = [_hook(right, "escaped", right) for right in rights]
            return node
        tests = (self._comparison(node, op, _load("a"), _load("b")) for op in node.ops)
        links = zip((_lambda(test, "a", "b") for test in tests), map(_lambda, rights))
        return _hook(node, "chain", left, *(ast.Tuple(list(link), ast.Load()) for link in links))

    def _comparison(
        self, place: ast.AST, op: ast.cmpop, a: ast.expr, b: ast.expr, *, can_defer: bool = False
    ) -> ast.expr:
        if type(op) in _OPERATORS:
            return _hook(place, "operate", _OPERATORS[type(op)], a, b)
        if isinstance(op, ast.In | ast.NotIn):
            result = _hook(place, "contains", a, b)
        elif can_defer and isinstance(b, ast.Constant) and b.value is None:
            result = _hook(place, "is_none", _lambda(a))
        else:
            result = _hook(place, "identical", a, b)
        return _hook(place, "negate", result) if isinstance(op, ast.NotIn | ast.IsNot) else result

"""Assignments that look carried round a loop, in a form that traces its body just once."""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import Any

from pypto.frontend.jit.flow.phis import alike
from pypto.frontend.jit.structured import Structured
from pypto.ir import tile as ir
from pypto.language.symbolic import SymbolicScalar
from pypto.language.tensor import Tensor
from pypto.language.trace import Trace
from pypto.tools.checker.calls import Call
from pypto.tools.checker.program import Pending
from pypto.tools.checker.sites import Site, site_of

# Applied twice, these give what they give once.
_IDEMPOTENT = ("reshape", "cast", "clone", "fillpad", "expand_clone")
_Top = tuple[dict[str, Any], int]


class Carrying:
    def __init__(self, now: Trace) -> None:
        self.suspects: dict[ir.Position, list[Pending]] = defaultdict(list)
        self._applies = not isinstance(now, Structured) or now.replays
        self._calls: list[Call] = []
        self._makers: dict[int, Call] = {}

    def see(self, call: Call) -> None:
        if self._applies:
            self._calls.append(call)
            for result in call.results:
                self._makers.setdefault(result.id, call)

    def begin_pass(self, frame: FrameType) -> _Top:
        return dict(frame.f_locals) if self._applies else {}, len(self._calls)

    def end_pass(self, top: _Top, frame: FrameType, source: ast.For | None, loop: Site) -> None:
        before, first_call = top
        after = frame.f_locals if before else {}
        for name, old in before.items():
            new: Any = after.get(name, old)
            if not self._could_be_carried(old, new):
                continue
            if source:
                at = _assignment(source, name, is_tensor=isinstance(old, Tensor))
                site = at and site_of(loop.file, at)
            else:  # only the calls tell: the old tensor was read, and the new one made
                reads = (x for call in self._calls[first_call:] for x in call.operands)
                is_read = any(x is old for x in reads) and new.id in self._makers
                site = self._makers[new.id].site if is_read else None
            if site:
                self.suspects[loop].append(_finding(name, isinstance(old, Tensor), site, loop))

    def _could_be_carried(self, old: object, new: object) -> bool:
        if isinstance(old, Tensor) and isinstance(new, Tensor):
            maker = self._makers.get(new.id)
            is_same = maker and maker.op in _IDEMPOTENT and maker.operands[0] is old
            return old is not new and not is_same and old._handle.type.matches(new._handle.type)
        numbers = int | float | SymbolicScalar
        return isinstance(old, numbers) and isinstance(new, numbers) and not alike(old, new)


def _finding(name: str, is_tensor: bool, at: Site, loop: Site) -> Pending:
    text = f"this assignment to {name} is not carried: every iteration starts from the old {name}"
    advice = f"write `{name}[:] = ...`" if is_tensor else "compute it from the loop's index"
    note = loop, "in the recording form, Python runs the body of this loop just once"
    return Pending("not-carried", "error", at, text, f"{advice}, or use @pypto.jit", [note])


def _assignment(loop: ast.For, name: str, is_tensor: bool) -> ast.stmt | None:
    """The statement that rebinds `name`, if an iteration may read it before it is assigned."""
    if _uses(loop.target, name, ast.Store) or not _flow(loop.body, name)[0]:
        return None
    stores = [node for node in _simple(loop.body) if _uses(node, name, ast.Store)]
    others = (n for top in loop.body for n in ast.walk(top) if isinstance(n, ast.Name))
    reads = sum(n.id == name and isinstance(n.ctx, ast.Load) for n in others)
    own_reads = sum(_uses(node, name, ast.Load) for node in stores)
    if not stores or (not is_tensor and reads <= own_reads):  # a mere count of Python's passes
        return None
    return next((node for node in stores if _reads(node, name)), stores[-1])


def _simple(body: Sequence[ast.stmt]) -> Iterator[ast.stmt]:
    kinds = ast.Assign, ast.AugAssign, ast.AnnAssign
    return (node for top in body for node in ast.walk(top) if isinstance(node, kinds))


def _uses(node: ast.AST, name: str, context: type[ast.expr_context]) -> int:
    names = (n for n in ast.walk(node) if isinstance(n, ast.Name))
    return sum(n.id == name and isinstance(n.ctx, context) for n in names)


def _reads(node: ast.AST, name: str) -> bool:
    is_update = isinstance(node, ast.AugAssign) and _uses(node.target, name, ast.Store)
    return bool(is_update or _uses(node, name, ast.Load))


def _flow(body: Sequence[ast.stmt], name: str) -> tuple[bool, bool]:
    """Whether the block may read the name's old value, and whether it surely replaces that."""
    for node in body:
        if isinstance(node, ast.If):
            sides = _flow(node.body, name), _flow(node.orelse, name)
            reads = _reads(node.test, name) or any(side[0] for side in sides)
            replaces = all(side[1] for side in sides)
        elif isinstance(node, ast.For) and _uses(node.target, name, ast.Store):
            reads, replaces = _reads(node.iter, name), True
        elif isinstance(node, ast.For | ast.While | ast.With | ast.Try):
            reads, replaces = _flow(node.body, name)
        elif isinstance(node, ast.FunctionDef):
            continue
        else:
            replaces = _uses(node, name, ast.Store) > 0
            is_bound_inside = any(
                isinstance(n, ast.comprehension) and _uses(n.target, name, ast.Store)
                for n in ast.walk(node)
            )
            reads = _reads(node, name) and not is_bound_inside
        if reads or replaces:
            return reads, replaces
    return False, False

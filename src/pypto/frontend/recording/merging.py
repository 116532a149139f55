"""Merges the separate tracings of a loop's body into one tree of branches.

Paths share their nodes for as long as they agree, and then branch on their next condition.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from pypto.error import FeError, Span
from pypto.ir import scalar
from pypto.ir import tile as ir
from pypto.ir.expr import Expr, Sym
from pypto.language.trace import Mark, Trace


@dataclass(eq=False, slots=True)
class Decision(Mark):
    condition: Expr
    outcome: bool


# Each path numbers its own callbacks and sites, so the line stands in for that number.
_COMPARED: dict[type, tuple[str, ...]] = {
    ir.HostCall: ("tiles", "scalars", "result", "position"),
    ir.Check: ("lows", "highs", "index", "size", "position"),
}


@dataclass
class Tracing:
    """What is left to merge of one path."""

    decisions: Sequence[Decision]
    nodes: deque[ir.Node] = field(default_factory=deque)


class Merger:
    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._twins: dict[Any, Any] = {}  # maps what was dropped to what stands for it

    def _kept(self, thing: Any) -> Any:
        while thing in self._twins:
            thing = self._twins[thing]
        return thing

    def _renamed(self, e: Expr) -> Expr:
        return scalar.substitute(e, {s: self._kept(s).expr for s in e.syms if s in self._twins})

    def merge(self, paths: Sequence[Tracing], depth: int = 0) -> list[ir.Node]:
        """The nodes for `paths`, which agree on their first `depth` decisions."""
        lead, *others = paths
        if not others:
            return list(lead.nodes)
        shared = []
        while self._share(lead, others):
            shared.append(lead.nodes[0])
            for path in paths:
                path.nodes.popleft()
        decision = lead.decisions[depth]
        condition = self._renamed(decision.condition)
        undecided = {ir.defined(node) for node in lead.nodes} & condition.syms
        if undecided or any(
            self._renamed(p.decisions[depth].condition) is not condition for p in others
        ):
            raise diverged(decision.position)
        then, otherwise = (
            self.merge([p for p in paths if p.decisions[depth].outcome is outcome], depth + 1)
            for outcome in (True, False)
        )
        return [*shared, ir.If(condition, then, otherwise, position=decision.position)]

    def _share(self, lead: Tracing, others: Sequence[Tracing]) -> bool:
        before = len(self._twins)
        if all(self._match(lead.nodes[0], path.nodes[0]) for path in others):
            return True
        while len(self._twins) > before:
            self._twins.popitem()
        return False

    def _match(self, a: ir.Node, b: ir.Node) -> bool:
        if type(a) is not type(b):
            return False
        if sym := ir.defined(b):
            self._twins[sym] = ir.defined(a)
        self._twins[b] = a
        names = _COMPARED.get(type(a))
        return all(self._same(getattr(a, n), getattr(b, n)) for n in names or ir.field_names(a))

    def _same(self, a: Any, b: Any) -> bool:
        if a is b:
            return True
        if isinstance(a, list | tuple):
            same = self._match if isinstance(a, list) else self._same
            return len(a) == len(b) and all(map(same, a, b))
        if isinstance(a, Expr):
            return isinstance(b, Expr) and self._renamed(a) is self._renamed(b)
        if isinstance(a, ir.Ref):
            return self._same(a.buffer, b.buffer) and self._same(a.shape, b.shape)
        if isinstance(a, ir.Buffer | ir.Var) and b not in self._twins and self._correspond(a, b):
            self._twins[b] = a
        if isinstance(a, ir.Tile | Sym | ir.Buffer | ir.Var):
            return self._kept(a) is self._kept(b)
        return repr(a) == repr(b)  # tells -0.0 from 0.0, and finds NaN equal to itself

    def _correspond(self, a: ir.Buffer | ir.Var, b: ir.Buffer | ir.Var) -> bool:
        """Whether each path made one of them, at the same point."""
        if repr(a) != repr(b) or any(ref.buffer is a for ref in self._trace.builder.params):
            return False
        first, second = self._trace.homes.get(a), self._trace.homes.get(b)
        if first is None or second is None:
            return first is second  # the scratch of a single operation
        return first.after is not second.after and self._kept(first.after) is self._kept(
            second.after
        )

    def gather_late_nodes(self) -> None:
        """Moves what was added after a dropped node to the node that was kept."""
        late = self._trace.late
        for node in [node for node in late if node in self._twins]:
            late.setdefault(self._kept(node), []).extend(late.pop(node))

    def rename(self, body: list[ir.Node]) -> list[ir.Node]:
        """`body` without any mention of what was dropped."""
        copies: dict[Any, Any] = {}

        def replace(value: Any) -> Any:
            if isinstance(value, Expr):
                changed = (sym for sym in value.syms if sym in self._twins or sym in copies)
                return scalar.substitute(value, {sym: replace(sym).expr for sym in changed})
            kept = self._kept(value)
            return copies.get(kept, kept)

        def block(nodes: list[ir.Node]) -> list[ir.Node]:
            result = []
            for node in nodes:
                copy = copies[node] = ir.remapped(node, replace)
                if isinstance(copy, ir.For):  # a counter knows the symbols of its count
                    copies[copy.index] = scalar.counter(copy.index.name, copy.count)
                    copy.index = copies[copy.index]
                for inner in ir.blocks(copy):
                    inner[:] = block(inner)
                result.append(copy)
            return result

        return block(body) if self._twins else body


def diverged(position: ir.Position | None) -> FeError:
    text = "the body of a loop runs once for each path, and did not reach this condition alike"
    advice = "keep Python state that the body changes out of the code before a condition"
    error = FeError(RuntimeError(f"{text} each time\nhelp: {advice}"))
    return error.at(Span(*position)) if position else error

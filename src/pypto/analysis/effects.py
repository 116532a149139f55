"""What statements of the tile IR do to buffers and variables, and which of those are live."""

from collections.abc import Sequence, Set
from typing import NamedTuple, TypeAlias

from pypto.ir import tile as ir

Storage: TypeAlias = ir.Buffer | ir.Var

_NONE: Set[Storage] = frozenset()


class Summary(NamedTuple):
    exposed: Set[Storage] = _NONE  # may be read before it is replaced
    writes: Set[Storage] = _NONE  # may be written, perhaps through a buffer that overlaps it
    replaces: Set[Storage] = _NONE  # is certainly written whole


class Effects:
    """Summaries, remembered for loops and branches."""

    def __init__(self) -> None:
        self._known: dict[ir.Node, Summary] = {}

    def of(self, node: ir.Node) -> Summary:
        match node:
            case ir.Load():
                return Summary(exposed={node.ref.buffer})
            case ir.Tile():
                return Summary()
            case ir.GetVar():
                return Summary(exposed={node.var})
            case ir.SetVar():
                return Summary(writes={node.var}, replaces={node.var})
            case ir.Declare() | ir.Assign():
                return Summary(writes={node.ref.buffer}, replaces={node.ref.buffer})
            case ir.HostCall(result=ir.Ref(buffer)):
                return Summary(writes={buffer}, replaces={buffer})
            case ir.Store() | ir.Scatter():
                return Summary(writes={node.ref.buffer, *node.ref.buffer.overlaps})
            case ir.For() if node not in self._known:
                self._known[node] = self.of_block(node.body)._replace(replaces=_NONE)
            case ir.If() if node not in self._known:
                a, b = self.of_block(node.then), self.of_block(node.otherwise)
                either = a.exposed | b.exposed, a.writes | b.writes
                self._known[node] = Summary(*either, a.replaces & b.replaces)
        return self._known.get(node, Summary())

    def of_block(self, block: Sequence[ir.Node]) -> Summary:
        exposed: set[Storage] = set()
        writes: set[Storage] = set()
        replaces: set[Storage] = set()
        for summary in map(self.of, block):
            exposed |= summary.exposed - replaces
            writes |= summary.writes
            replaces |= summary.replaces
        return Summary(exposed, writes, replaces)

    def private(self, function: ir.Function) -> dict[ir.For, Set[Storage]]:
        """For each loop, the locals whose contents neither enter nor leave an iteration."""
        found: dict[ir.For, Set[Storage]] = {}

        def visit(block: Sequence[ir.Node], live_after: Set[Storage]) -> None:
            live = set(live_after)
            for node in reversed(block):
                summary = self.of(node)
                if isinstance(node, ir.For):
                    found[node] = summary.writes - summary.exposed - live
                    visit(node.body, live | summary.exposed)
                else:
                    for inner in ir.blocks(node):
                        visit(inner, live)
                live -= summary.replaces
                live |= summary.exposed

        visit(function.body, {ref.buffer for ref in function.params})
        return found

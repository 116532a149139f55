"""Says where the contents of buffers and variables are still needed, in either IR.

Storage is live at a point if some path from there may read it before replacing it. Control flow is
structured, so one walk backwards is enough: the next iteration of a loop needs what its summary
exposes.
"""

from collections.abc import Callable, Iterator, Sequence, Set
from typing import NamedTuple

from pypto.analysis.effects import Effects, Storage
from pypto.ir import nests
from pypto.ir import tile as ir


class Live(NamedTuple):
    before: Set[Storage]
    after: Set[Storage]


def analyse(
    block: Sequence[ir.Node],
    live_out: Set[Storage],
    effects: Effects,
    is_needed: Callable[[ir.Node, Set[Storage]], bool] | None = None,
) -> dict[ir.Node, Live]:
    """What is live round each statement, if `live_out` is live after `block`.

    `is_needed` is asked about each statement, last first, and is told what is live after it. It
    hears of a loop or a branch after what is inside. A statement that it turns down makes nothing
    live, and is left out of the result.
    """
    found: dict[ir.Node, Live] = {}

    def visit(nodes: Sequence[ir.Node], after: Set[Storage]) -> Set[Storage]:
        for node in reversed(nodes):
            if isinstance(node, ir.For):
                before = visit(node.body, after | effects.of(node).exposed)
                before = before if node.always_runs else before | after
            elif isinstance(node, ir.If):
                before = visit(node.then, after) | visit(node.otherwise, after)
            else:
                exposed, _, replaces = effects.of(node)
                before = after - replaces | exposed if exposed or replaces else after
            if is_needed is None or is_needed(node, after):
                found[node], after = Live(before, after), before
        return after

    visit(block, live_out)
    return found


def results(function: ir.Function) -> Set[Storage]:
    """What is live when a kernel ends."""
    return {ref.buffer for ref in function.params}


def private(function: ir.Function, effects: Effects) -> dict[ir.For, Set[Storage]]:
    """For each loop, the locals whose contents neither enter nor leave an iteration."""
    return {
        node: effects.of(node).writes - effects.of(node).exposed - live.after
        for node, live in analyse(function.body, results(function), effects).items()
        if isinstance(node, ir.For)
    }


def steps(block: Sequence[ir.Node]) -> Iterator[ir.Node]:
    """The statements in a row. A loop is one step, since all that it touches lives throughout."""
    for node in block:
        if isinstance(node, ir.If):
            yield from steps([*node.then, *node.otherwise])
        else:
            yield node


def lifetimes(block: Sequence[ir.Node]) -> dict[ir.Buffer | ir.Node, tuple[int, int]]:
    """The first and the last of the `steps` in which each buffer needs its memory, earliest first.

    A local of the buffer IR starts with any contents, so it needs none before its first mention.
    Each step is listed too, for any memory that it has of its own.
    """
    found: dict[ir.Buffer | ir.Node, tuple[int, int]] = {}
    for time, step in enumerate(steps(block)):
        for buffer in (buffer for node in ir.walk([step]) for buffer in nests.buffers(node)):
            found[buffer] = found.get(buffer, (time,))[0], time
        found[step] = time, time
    return found

"""Says what statements read, write, define and use, in the tile IR and the buffer IR alike.

Statements *read* and *write* buffers and variables. They *define* and *use* tiles and symbols,
which never change.
"""

from collections.abc import Iterable, Iterator, Sequence, Set
from typing import NamedTuple, TypeAlias

from pypto.ir import nests
from pypto.ir import tile as ir
from pypto.ir.expr import Expr, Sym

Storage: TypeAlias = ir.Buffer | ir.Var

_NONE: Set[Storage] = frozenset()


def _fetched(node: ir.Node) -> list[ir.Buffer]:
    """The buffers from which `node` itself takes values."""
    match node:
        case ir.Load():
            return [node.ref.buffer]
        case nests.HostCall():
            return nests.buffers(node)
    return [access.buffer for access in nests.fetches(node)]


def _updated(node: ir.Node) -> list[ir.Buffer]:
    """The buffers with whose old contents `node` itself combines what it writes."""
    match node:
        case ir.Store() | ir.Scatter() if node.combine:
            return [node.ref.buffer]
        case nests.Nest():
            return [access.buffer for access in node.updated]
    return []


def _written(node: ir.Node) -> list[ir.Buffer]:
    """The buffers that `node` itself may change, perhaps through one that overlaps them."""
    match node:
        case ir.Alloc() | ir.Assign() | ir.Store() | ir.Scatter():
            named = [node.ref.buffer]
        case ir.HostCall(result=ir.Ref(buffer)):
            named = [buffer]
        case nests.HostCall():
            named = nests.buffers(node)
        case _:
            named = [access.buffer for access in nests.targets(node)]
    return [changed for buffer in named for changed in (buffer, *buffer.overlaps)]


def buffers_read(block: Sequence[ir.Node]) -> set[ir.Buffer]:
    return {buffer for node in ir.walk(block) for buffer in (*_fetched(node), *_updated(node))}


def buffers_written(block: Sequence[ir.Node]) -> set[ir.Buffer]:
    return {buffer for node in ir.walk(block) for buffer in _written(node)}


def syms_defined(block: Sequence[ir.Node]) -> set[Sym]:
    return {sym for sym in map(ir.defined, ir.walk(block)) if sym}


def syms_used(node: ir.Node) -> set[Sym]:
    """The symbols that `node` itself uses, without those of the statements nested in it."""
    found = list(ir.scalars(node))
    if isinstance(node, nests.Nest | nests.Sort):
        axes = node.axes if isinstance(node, nests.Nest) else (*node.axes, node.length, node.count)
        found += (e for axis in axes for e in (axis.lo, axis.hi))
    elif isinstance(node, nests.HostCall):
        found += (e for ref, box in zip(node.tiles, node.valid) for e in (*ref.shape, *box))
    if isinstance(node, nests.Nest | nests.Sort | nests.Let):
        found += _expressions([*nests.operands(node), *nests.targets(node)])
    return {sym for e in found for sym in e.syms}


def value_syms(roots: Iterable[nests.Value]) -> set[Sym]:
    return {sym for e in _expressions(roots) for sym in e.syms}


def _expressions(roots: Iterable[nests.Value]) -> Iterator[Expr]:
    for value in nests.values(roots):
        if isinstance(value, nests.Index):
            yield value.expr
        elif isinstance(value, nests.Within):
            yield from value.limit
        elif isinstance(value, nests.Access):
            yield value.offset
            yield from (e for limit in value.limits for e in limit)
            yield from (e for lookup in value.lookups for e in (lookup.size, lookup.stride))


def uses(block: Sequence[ir.Node]) -> set[ir.Tile | Sym]:
    """The tiles and symbols that the statements use, or any that are nested in them."""
    found: set[ir.Tile | Sym] = set()
    for node in ir.walk(block):
        found.update(ir.inputs(node), syms_used(node))
    return found


class Summary(NamedTuple):
    """What running some statements does to storage.

    A write that combines exposes nothing. Like any partial write, it only passes the old contents
    on to whoever reads them next.
    """

    exposed: Set[Storage] = _NONE  # may be read before it is replaced
    writes: Set[Storage] = _NONE  # may be written, perhaps through a buffer that overlaps it
    replaces: Set[Storage] = _NONE  # is certainly written whole


_NOTHING = Summary()


class Effects:
    """Gives the summaries of statements, and remembers those of loops and branches."""

    def __init__(self) -> None:
        self._known: dict[ir.Node, Summary] = {}

    def of(self, node: ir.Node) -> Summary:
        match node:
            case ir.Tile():
                return Summary(exposed={node.ref.buffer}) if isinstance(node, ir.Load) else _NOTHING
            case ir.GetVar():
                return Summary(exposed={node.var})
            case ir.SetVar():
                return Summary(writes={node.var}, replaces={node.var})
        if node not in self._known:
            self._known[node] = self._summarised(node)
        return self._known[node]

    def _summarised(self, node: ir.Node) -> Summary:
        if isinstance(node, ir.For):
            body = self.of_block(node.body)
            return body if node.always_runs else body._replace(replaces=_NONE)
        if isinstance(node, ir.If):
            a, b = self.of_block(node.then), self.of_block(node.otherwise)
            return Summary(a.exposed | b.exposed, a.writes | b.writes, a.replaces & b.replaces)
        writes = set(_written(node))
        return Summary(set(_fetched(node)), writes, writes if self.replaces(node) else _NONE)

    def replaces(self, node: ir.Node) -> bool:
        """Whether nothing is left of the old contents of what a simple statement writes."""
        return isinstance(node, ir.Alloc | ir.Assign | ir.HostCall)

    def of_block(self, block: Sequence[ir.Node]) -> Summary:
        exposed: set[Storage] = set()
        writes: set[Storage] = set()
        replaces: set[Storage] = set()
        for summary in map(self.of, block):
            exposed |= summary.exposed - replaces
            writes |= summary.writes
            replaces |= summary.replaces
        return Summary(exposed, writes, replaces)

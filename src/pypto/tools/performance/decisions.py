"""Puts the compiler's remarks on a kernel into words, by source line."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from pypto.backends.cpu.matmul.nodes import MicroKernel, Stream
from pypto.ir import nests
from pypto.ir import tile as ir
from pypto.ir.remarks import Remark
from pypto.tools.performance import listing
from pypto.tools.performance.listing import line_of

_FREE = (ir.Load, ir.Splat, ir.Iota, ir.Window, ir.Reshape, ir.Transpose)
_REDUCTIONS = {"add": "sum", "mul": "product", "min": "minimum", "max": "maximum"}


class Decisions:
    def __init__(self, remarks: Sequence[Remark]) -> None:
        self.passes = [x.detail for x in remarks if x.kind == "pass"]
        first, *_, self.program = (x for _, x in self.passes if isinstance(x, nests.Program))
        self._obstacles: dict[ir.Position, list[str | None]] = defaultdict(list)
        self._least: dict[ir.Node, int] = dict(x.detail for x in remarks if x.kind == "threads")
        self._coarsened = [x for x in remarks if x.kind == "tiles"]
        # The line at which each strided parameter has a shape that forces a copy, by its name.
        self.reshaped = {x.detail.name: line_of(x.position) for x in remarks if x.kind == "copied"}
        self._cuts: dict[ir.Position, dict[str, None]] = defaultdict(dict)
        # For each line, the lines whose loop nests do its work, and the operations that they do.
        self._fused: dict[ir.Position, dict[ir.Position, dict[str, None]]] = defaultdict(dict)
        for kind, position, detail in remarks:
            if kind == "cut":
                self._cuts[line_of(position)][str(detail)] = None
            if kind == "loop":
                self._obstacles[line_of(position)].append(detail)
            for tile in detail if kind == "nest" else ():
                if not isinstance(tile, _FREE):
                    name = tile.op if isinstance(tile, ir.Map) else type(tile).__name__.lower()
                    hosts = self._fused[line_of(tile.position)]
                    hosts.setdefault(line_of(position), {})[name] = None
        self._merged = dict(self._mergers(first))
        self._products = [x for x in ir.walk(first.body) if isinstance(x, nests.Contraction)]
        self._arguments = {ref.buffer for ref in first.params}

    def _mergers(self, first: nests.Program) -> Iterator[tuple[ir.Position, ir.Position]]:
        """A line that has lost its nests has them in the last nest before it."""
        kept, host = set(_working_lines(self.program.body)), None
        for line in _working_lines(first.body):
            if line in kept:
                host = line
            elif host:
                yield line, host

    def hosts(self, line: ir.Position) -> set[ir.Position]:
        """The other lines whose time includes work of this one."""
        found = {*self._fused.get(line, ()), *{line}.intersection(self._merged)}
        return {self._merged.get(host, host) for host in found} - {line}

    def guests(self) -> list[ir.Position]:
        return [line for line in {*self._fused, *self._merged} if self.hosts(line)]

    def notes(self) -> dict[ir.Position, list[str]]:
        found: dict[ir.Position, dict[str, None]] = defaultdict(dict)
        for line, text in (*self._loops(), *self._work()):
            found[line][text] = None
        return {line: list(found[line]) for line in sorted(found) if line.file}

    def _loops(self) -> Iterator[tuple[ir.Position, str]]:
        for line, lengths in self._cuts.items():
            yield line, f"whole tensors are cut into tiles of length {', '.join(lengths)}"
        for _, position, (iterations, axes) in self._coarsened:
            along = " and ".join(axes)
            yield line_of(position), f"tiles merged along {along}: {iterations} iterations as one"
        left, independent = dict(self._obstacles), defaultdict(list)
        for node in ir.walk(self.program.body):
            if not isinstance(node, nests.For):
                continue
            line = line_of(node.position)
            left.pop(line, None)
            if not node.parallel:
                verdict = (
                    "parallel if a check at launch rules out that"
                    if node.apart.terms
                    else "sequential:"
                )
                for obstacle in filter(None, self._obstacles.get(line, ())):
                    yield line, f"{verdict} {obstacle}"
            elif line in self._obstacles:
                independent[line].append(node)
            else:
                others = set(_working_lines(node.body))
                others |= {x for x in self.guests() if self.hosts(x) & others}
                company = f" with {listing.lines(others - {line}, line)}" * (len(others) > 1)
                yield line, f"runs in blocks{company}; {self._threads(node, 'blocks')}"
        for line, loops in independent.items():
            yield line, self._shared(loops)
        for line, obstacles in left.items():
            if not any(obstacles):
                yield line, "parallel: joined with the loop around it"

    def _shared(self, loops: Sequence[nests.For]) -> str:
        """One verdict on the independent loops of a line, of which a whole tensor may need many."""
        inner = {node for loop in loops for node in ir.walk(loop.body)}
        outer = [loop for loop in loops if loop not in inner]
        first, *others = dict.fromkeys(self._threads(loop, "iterations") for loop in outer)
        several = f"parallel: threads share each of {len(outer)} loops that has enough work"
        return several if others else first

    def _threads(self, loop: nests.For, parts: str) -> str:
        if loop.count.hi < (least := self._least.get(loop, 2)):
            return f"independent {parts}, but too little work for threads"
        return f"parallel: threads share the {parts}" + (
            f", if there are {least} or more" if loop.count.lo < least else ""
        )

    def _work(self) -> Iterator[tuple[ir.Position, str]]:
        for line, hosts in self._fused.items():
            for host, operations in hosts.items():
                names = ", ".join(operations)
                if host == line:
                    yield line, f"{'fused in one' if len(operations) > 1 else 'a'} loop: {names}"
                else:
                    yield line, f"fused into {listing.lines([host], line)}: {names}"
        for line, host in self._merged.items():
            yield line, f"merged into the loop of {listing.lines([host], line)}"
        for x in self._products:
            sizes = listing.shape([x.m.hi, nests.length(x.n), nests.length(x.k)])
            yield line_of(x.position), f"matmul of {x.factors[0].dtype}: m, n, k = {sizes}"
        for node in ir.walk(self.program.body):
            line = line_of(node.position)
            if isinstance(node, Stream):
                yield line, f"for a few rows, B is streamed ({node.layout.value}) and not packed"
            elif isinstance(node, MicroKernel):
                source = node.factors[1]
                is_own = isinstance(source, nests.Access) and source.buffer in self._arguments
                yield line, f"B is {'read in place' if is_own else 'packed'} for the micro-kernel"
            elif isinstance(node, nests.Sort):
                yield line, "a sort of each row"
            elif isinstance(node, nests.Allocate):
                yield line, f"allocates {node.ref.buffer.name} from the heap"
            elif isinstance(node, nests.Nest):
                yield from ((line, text) for out in node.outputs if (text := self._output(out)))

    def _output(self, out: nests.Output) -> str:
        name = out.target.buffer.name
        if out.mode != "store":
            return f"a {'running ' * (out.mode == 'scan')}{_REDUCTIONS[out.combine or 'add']}"
        if out.target.buffer in self._arguments:
            return f"{'scatters into' if out.target.lookups else 'writes'} {name}"
        if isinstance(out.value, nests.Access) and not out.value.lookups:
            return f"copies from {out.value.buffer.name}"
        return "a fill" if isinstance(out.value, nests.Const) else ""


def _working_lines(block: Sequence[ir.Node]) -> list[ir.Position]:
    kinds = (nests.Nest, nests.Sort)
    return [line_of(node.position) for node in ir.walk(block) if isinstance(node, kinds)]

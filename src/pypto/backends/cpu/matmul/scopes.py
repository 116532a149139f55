"""Emits statements of the buffer IR, and hoists those that do not change out of their loops."""

import dataclasses
from collections.abc import Iterator, Sequence, Set
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from pypto._locks import cached_property
from pypto.analysis import effects
from pypto.ir import nests, scalar
from pypto.ir import tile as ir
from pypto.ir.expr import ONE, Expr, Sym
from pypto.ir.types import Type


@dataclass
class Level:
    """A block that is being built. It runs if `condition` holds, and repeats if it has `locals`."""

    condition: Expr = ONE
    original: Sequence[ir.Node] = ()  # The user's statements in it, before they were lowered.
    index: Sym | None = None
    count: Expr = ONE
    locals: list[ir.Buffer] | None = None
    is_shared: bool = False  # Threads may take its iterations.
    out: list[ir.Node] = field(default_factory=list)

    @cached_property
    def changes(self) -> Set[object]:
        """The symbols and buffers that are not the same inside the block as before it."""
        return {self.index, *_changes(self.original)}


def _changes(block: Sequence[ir.Node]) -> set[object]:
    allocated = (x.ref.buffer for x in ir.walk(block) if isinstance(x, nests.Allocate))
    return {*effects.syms_defined(block), *effects.buffers_written(block), *allocated}


class Site(NamedTuple):
    """A place for statements: the end of the block at `depth`, on condition."""

    depth: int
    condition: Expr = ONE
    trips: Expr = ONE  # The statements would otherwise run so many times.


class Scopes:
    def __init__(self, program: nests.Program) -> None:
        self.levels = [Level(locals=list(program.locals))]
        self.params = {ref.buffer for ref in program.params}
        # The rows of each packed A end in zeros, up to a multiple of so many elements.
        self.padding: dict[ir.Buffer, int] = {}
        self.position: ir.Position | None = None

    def emit(self, node: ir.Node) -> None:
        node.position = node.position or self.position
        self.levels[-1].out.append(node)

    def local(self, name: str, dtype: Type, size: int) -> ir.Buffer:
        owner = next(x.locals for x in reversed(self.levels) if x.locals is not None)
        owner.append(ir.Buffer(name, dtype, size))
        return owner[-1]

    @contextmanager
    def inside(self, level: Level) -> Iterator[Level]:
        self.levels.append(level)
        yield level
        self.levels.pop()

    @contextmanager
    def repeating(self, loop: nests.For) -> Iterator[None]:
        """Emits `loop` with a new body."""
        runs = scalar.less(0, loop.count)
        is_shared = loop.may_be_parallel and loop.count.hi > 1
        level = Level(runs, loop.body, loop.index, loop.count, [*loop.locals], is_shared)
        with self.inside(level):
            yield
        self.emit(dataclasses.replace(loop, body=level.out, locals=tuple(level.locals or ())))

    @contextmanager
    def when(self, condition: Expr) -> Iterator[None]:
        if condition is ONE:
            yield
            return
        with self.inside(Level(condition)) as level:
            yield
        self.emit(ir.If(condition, level.out, []))

    def outermost(self, value: nests.Value, axes: nests.Axes) -> Site:
        """The earliest place at which `value` can be computed over a box, once for all uses."""
        needs: set[object] = {
            x.buffer for x in nests.values([value]) if isinstance(x, nests.Access)
        }
        needs.update(effects.value_syms([value]), *(axis.hi.syms for axis in axes))
        best = site = Site(len(self.levels))
        for level in reversed(self.levels[1:]):
            if not (needs.isdisjoint(level.changes) and needs.isdisjoint(level.locals or ())):
                break
            # What was proved about an address may rest on there being an iteration.
            needs |= level.condition.syms
            condition = scalar.logical_and(site.condition, level.condition)
            site = Site(site.depth - 1, condition, site.trips * level.count)
            best = site if level.index else best
        return best

    @contextmanager
    def at(self, site: Site) -> Iterator[None]:
        """Statements go to `site` for a while. Its locals outlive the loops that it leaves."""
        inner, self.levels = self.levels[site.depth :], self.levels[: site.depth]
        with self.when(site.condition):
            yield
        self.levels += inner

    @contextmanager
    def early(self) -> Iterator[None]:
        """Statements move up past those that they do not depend on, so as to part no chain."""
        with self.inside(Level()) as level:
            yield
        needs: set[object] = set()
        for node in ir.walk(level.out):
            needs.update(nests.buffers(node), effects.syms_used(node))
        out = self.levels[-1].out
        at = len(out)
        while at and needs.isdisjoint(_changes(out[at - 1 : at])):
            at -= 1
        out[at:at] = level.out

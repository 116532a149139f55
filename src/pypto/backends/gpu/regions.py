"""What a run of statements allows, if it becomes one kernel.

Axes of different nests that index a buffer with the same stride are one *dimension*. A local that
every nest indexes by whole dimensions can live in registers. A dimension along which nothing is
combined, and whose points keep to their own memory, can be cut into blocks for different programs.
"""

import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass, field
from typing import NamedTuple

from pypto._locks import cached_property
from pypto.analysis import effects, footprint, liveness
from pypto.backends.gpu import statements
from pypto.backends.gpu.statements import Permutation
from pypto.ir import nests, scalar
from pypto.ir import tile as ir
from pypto.ir.expr import ONE, ZERO, Expr, Sym, expr


class Use(NamedTuple):
    node: ir.Node
    access: nests.Access
    strides: dict[int, Expr]  # by the position of the axis
    is_target: bool

    @property
    def axes(self) -> tuple[nests.Axis, ...]:
        return self.node.axes if isinstance(self.node, nests.Nest) else ()


@dataclass(eq=False)
class Dimension:
    members: list[tuple[nests.Nest, int]] = field(default_factory=list)
    held: int = 0  # its length in registers, if it has one there
    stop: Expr | None = None  # where it ends, if it can be cut

    @cached_property
    def top(self) -> int:
        return max(statements.top(nest.axes[k]) for nest, k in self.members)

    @cached_property
    def least(self) -> int:
        """The shortest block."""
        return max(least_side(nest, k) for nest, k in self.members)


def least_side(nest: nests.Nest, k: int) -> int:
    if not isinstance(nest, nests.Contraction) or k < len(nest.axes) - 3:
        return 1
    return 32 if k == nest.along and nest.factors[0].dtype.size == 1 else 16


class _InRegisters(effects.Effects):
    """A nest that writes a register makes a new value of it, unless it combines with the old."""

    def replaces(self, node: ir.Node) -> bool:
        return isinstance(node, nests.Nest) and not node.updated


class Facts:
    """What is known of single statements. Many regions ask the same questions."""

    def __init__(self) -> None:
        self.uses = functools.cache(_uses)
        self.ordered = functools.cache(_ordered)
        self.effects = _InRegisters()


def _uses(node: ir.Node) -> list[Use]:
    kinds = (nests.fetches(node), False), (nests.targets(node), True)
    return [Use(node, x, statements.strides(node, x), kind) for xs, kind in kinds for x in xs]


def _ordered(nest: nests.Nest) -> list[int]:
    """The axes of a scatter along which points may collide."""
    target = nest.outputs[0].target
    if not target.lookups or isinstance(nest, Permutation):
        return []
    use = Use(nest, target, statements.strides(nest, target), True)
    moving = ((k, statements.top(axis)) for k, axis in enumerate(nest.axes))
    return [k for k, n in moving if n > 1 and _may_collide([(use, k)])]


class Region:
    def __init__(self, body: Sequence[ir.Node], internal: Set[ir.Buffer], facts: Facts) -> None:
        """No other kernel sees the `internal` buffers."""
        self.body, self.facts = body, facts
        self.loops = dict(_enclosing(body, ()))  # round each nest and `Let`
        self.nests = [node for node in self.loops if isinstance(node, nests.Nest)]
        self.has_checks = any(isinstance(node, ir.Check) for node in ir.walk(body))
        self.defined = effects.syms_defined(body)
        self.uses: dict[ir.Buffer, list[Use]] = defaultdict(list)
        for node in self.loops:
            for use in facts.uses(node):
                self.uses[use.access.buffer].append(use)
        self.written = {b for b, uses in self.uses.items() if any(u.is_target for u in uses)}
        self._live = liveness.analyse(body, set(), facts.effects)
        self.keep([b for b in self.uses if b in internal and self._fits_registers(b)])

    def _fits_registers(self, buffer: ir.Buffer) -> bool:
        uses = self.uses[buffer]
        layout = sorted(stride.value or 0 for stride in uses[0].strides.values())
        for node, access, strides, _ in uses:
            axes = node.axes if isinstance(node, nests.Nest) else ()
            base = nests.affine(access.offset, [axis.index for axis in axes])[0]
            runs = sorted((x.value or 0, statements.top(axes[k])) for k, x in strides.items())
            if (
                base is not ZERO
                or access.lookups
                or access.dtype is not buffer.dtype
                or [stride for stride, _ in runs] != layout
                or any(stride <= 0 for stride in layout)
                or any(a * n > b for (a, n), b in zip(runs, layout[1:]))
                or (isinstance(node, nests.Nest) and strides.keys() & self.facts.ordered(node))
            ):
                return False
        return buffer in self.written

    def keep(self, registers: Sequence[ir.Buffer]) -> None:
        """Finds the dimensions, given the buffers that stay in registers."""
        self.of: dict[tuple[ir.Node, int], Dimension] = {
            (nest, k): Dimension([(nest, k)])
            for nest in self.nests
            for k, axis in enumerate(nest.axes)
            if statements.top(axis) > 1
        }
        for buffer in (b for b in self.uses if b in self.written):
            first: dict[Expr, tuple[ir.Node, int]] = {}
            for use in self.uses[buffer]:
                for k, stride in use.strides.items():
                    self._join(first.setdefault(stride, (use.node, k)), (use.node, k))
        self.dimensions = list(dict.fromkeys(self.of.values()))
        self.registers: dict[ir.Buffer, list[Dimension]] = {}
        self.held: set[tuple[ir.Node, int]] = set()
        for buffer in registers:
            for use in self.uses[buffer]:
                self.registers[buffer] = [self.of[use.node, k] for k in in_layout(use.strides)]
                for k in use.strides:
                    self.held.add((use.node, k))
                    dimension = self.of[use.node, k]
                    dimension.held = max(dimension.held, statements.top(use.axes[k]))
        for dimension in filter(self._is_independent, self.dimensions):
            stops = dict.fromkeys(nest.axes[k].hi for nest, k in dimension.members)
            if self.has_checks:  # They need a program to run in, even if no nest has a point.
                stops[ONE] = None
            is_fixed = all(self.defined.isdisjoint(stop.syms) for stop in stops)
            dimension.stop = (
                functools.reduce(scalar.maximum, stops) if is_fixed else expr(dimension.top)
            )

    def _join(self, a: tuple[ir.Node, int], b: tuple[ir.Node, int]) -> None:
        kept, gone = self.of[a], self.of[b]
        if kept is not gone:
            kept.members += gone.members
            self.of |= dict.fromkeys(gone.members, kept)

    def _is_independent(self, dimension: Dimension) -> bool:
        axis_of: dict[ir.Node, int] = dict(dimension.members)
        if len(axis_of) < len(dimension.members) or any(
            k == nest.along or k in self.facts.ordered(nest) for nest, k in dimension.members
        ):
            return False
        volatile = [buffer for buffer in self.uses if buffer.volatile]
        if len(volatile) > 1 and not self.written.isdisjoint(volatile):
            return False
        # Every program repeats what lacks the dimension, so that must stay in its registers.
        for buffer in self.written - self.registers.keys():
            spots = [(use, axis_of.get(use.node, -1)) for use in self.uses[buffer]]
            if _may_collide(spots, self.defined):
                return False
        return True

    def live(self, node: ir.Node) -> tuple[set[ir.Buffer], set[ir.Buffer]]:
        """The registers whose contents are needed before and after `node`."""
        before, after = self._live[node]
        return self.registers.keys() & before, self.registers.keys() & after

    def carriers(self, buffer: ir.Buffer, node: ir.Node) -> Sequence[nests.For]:
        """The loops round `node` whose iterations share `buffer`."""
        loops = self.loops[node]
        owner = next((k for k, loop in enumerate(loops) if buffer in loop.locals), -1)
        return loops[owner + 1 :]

    def is_replaced_whole(self, buffer: ir.Buffer) -> bool:
        """Whether all writes cover the same box, so that what lies outside it never matters."""
        boxes = set()
        for use in (use for use in self.uses[buffer] if use.is_target):
            assert isinstance(use.node, nests.Nest)
            kept = [
                (k, x) for k, x in enumerate(use.axes) if k != use.node.along or k in use.strides
            ]
            boxes.add(frozenset((use.strides.get(k), x.lo, x.hi) for k, x in kept))
            changing = effects.syms_defined(self.carriers(buffer, use.node)[:1])
            if any((x.lo.syms | x.hi.syms) & changing for _, x in kept):
                return False
        return len(boxes) == 1


def in_layout(strides: dict[int, Expr]) -> list[int]:
    """Axes in the order that a register has them."""
    return sorted(strides, key=lambda k: -strides[k].const)


def _enclosing(
    block: Sequence[ir.Node], loops: tuple[nests.For, ...]
) -> Iterator[tuple[ir.Node, tuple[nests.For, ...]]]:
    for node in block:
        if isinstance(node, nests.Nest | nests.Let):
            yield node, loops
        for inner in ir.blocks(node):
            yield from _enclosing(inner, (*loops, node) if isinstance(node, nests.For) else loops)


def _may_collide(spots: Sequence[tuple[Use, int]], changing: Set[Sym] = frozenset()) -> bool:
    """Whether accesses to one buffer may meet where their axes `k` have different indices."""
    if any(k not in use.strides for use, k in spots):
        return True
    touched = [
        footprint.of_access(
            use.access, use.axes, use.axes[k].index, changing, isinstance(use.node, Permutation)
        )
        for use, k in spots
    ]
    writes = [x for x, (use, _) in zip(touched, spots) if use.is_target]
    return footprint.may_overlap(writes, touched)

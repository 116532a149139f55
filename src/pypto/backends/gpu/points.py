"""Writes the reads, arithmetic and stores of a nest at one block of points."""

import functools
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import NamedTuple

from pypto.analysis import effects
from pypto.backends.gpu import elementwise, regions, statements
from pypto.backends.gpu.memory import Memory
from pypto.backends.gpu.source import UNSIGNED, Block, axes_of, spelt
from pypto.ir import nests, scalar
from pypto.ir.expr import ONE, Expr, polynomial
from pypto.ir.prover import at_most
from pypto.ir.types import Type


class Location(NamedTuple):
    pointer: Block
    masks: list[Block]
    looked_up: list[Block]  # the parts of the offset that come from data


class Points:
    """The block starts at `starts`, for the axes that are open, and has the lengths `sides`."""

    def __init__(
        self,
        memory: Memory,
        nest: nests.Nest,
        starts: Mapping[int, Expr],
        sides: Sequence[int],
        looped: Set[int] = frozenset(),
    ) -> None:
        """A block is known to have some points along the `looped` axes."""
        self.memory, self.s, self.nest = memory, memory.source, nest
        self.starts, self.sides, self.looped = starts, sides, looped
        self.axes = tuple(k for k in sorted(starts) if sides[k] > 1)
        self._values: dict[nests.Value, Block] = {}

    # Shapes

    def lanes(self, k: int) -> Block:
        return Block(self.s.let(f"tl.arange(0, {self.sides[k]})"), (k,))

    def spread(self, x: Block, axes: Iterable[int]) -> Block:
        """Repeated along those of `axes` that it lacks."""
        axes = tuple(sorted({*x.axes, *axes}))
        if axes == x.axes:
            return x
        shape = [self.sides[k] for k in axes]
        return Block(self.s.let(f"tl.broadcast_to({x.over(axes)}, {shape})"), axes)

    def all(self, masks: Sequence[Block]) -> Block | None:
        both = functools.partial(self.s.apply, "{} & {}")
        ordered = sorted(dict.fromkeys(masks), key=lambda mask: mask.axes)
        return functools.reduce(both, ordered) if masks else None

    def where(self, masks: Sequence[Block], x: Block, otherwise: Block) -> Block:
        mask = self.all(masks)
        return self.s.apply("tl.where({}, {}, {})", mask, x, otherwise) if mask else x

    # Integers

    def linear(self, e: Expr) -> tuple[Expr, dict[int, Expr]]:
        """`e` at the first point, and its step along each axis of the block."""
        first, steps = nests.affine(e, [self.nest.axes[k].index for k in self.starts])
        first = sum((step * start for step, start in zip(steps, self.starts.values())), first)
        moving = zip(self.starts, steps)
        return first, {k: step for k, step in moving if k in self.axes and step.value != 0}

    def distances(self, steps: Mapping[int, Expr]) -> list[Block]:
        """From the first point, along each axis. They are I32 where that is sure to hold them."""
        found = []
        for k, step in sorted(steps.items()):
            if step.value is not None and abs(step.value) * self.sides[k] < 2**31:
                template = "{}" if step is ONE else f"{{}} * {step.value}"
            else:
                template = f"{{}}.to(tl.int64) * {self.s.integer(step)}"
            found.append(
                self.lanes(k) if template == "{}" else self.s.apply(template, self.lanes(k))
            )
        return found

    def index(self, e: Expr, dtype: Type) -> Block:
        first, steps = self.linear(e)
        total = elementwise.convert(self.s, Block(self.s.integer(first)), Type.I64, dtype)
        for distance in self.distances(steps):
            total = self.s.apply(f"{{}} + {{}}.to({spelt(dtype)})", total, distance)
        return total

    def _at_least(self, e: Expr) -> list[Block]:
        """The mask for `e >= 0`, or none if that is sure."""
        first, steps = self.linear(e)
        if len(steps) > 1 or any(step.value not in (1, -1) for step in steps.values()):
            return [self.s.apply("{} >= 0", self.index(e, Type.I64))]
        if not steps:
            holds = scalar.less_equal(0, first)
            return [] if holds is ONE else [self.s.test(holds)]
        # Lane numbers are compared, which fit 32 bits whatever the positions are.
        ((k, step),) = steps.items()
        edge = scalar.clamp(-first if step is ONE else first + 1, 0, self.sides[k])
        if edge.value == (0 if step is ONE else self.sides[k]):
            return []
        bound = edge.value if edge.value is not None else f"{self.s.integer(edge)}.to(tl.int32)"
        return [self.s.apply(f"{{}} {'>=' if step is ONE else '<'} {bound}", self.lanes(k))]

    def within(self, limits: Iterable[nests.Limit]) -> list[Block]:
        """Right for the points that exist."""
        masks = []
        for place, size in limits:
            masks += [] if at_most(0, place) else self._at_least(place)
            masks += [] if at_most(place + 1, size) else self._at_least(size - 1 - place)
        return masks

    def exists(self, k: int) -> list[Block]:
        index, lo, hi = self.nest.axes[k]
        if k in self.looped and self.sides[k] == 1:
            return []
        return [*self._at_least(index.expr - lo), *self._at_least(hi - 1 - index.expr)]

    def _existing(self, access: nests.Access) -> list[Block]:
        """An access is in range only at points that exist, which takes every axis to have some."""
        syms, masks = effects.value_syms([access]), []
        for k in self.starts:
            index, lo, hi = self.nest.axes[k]
            if index in syms or self.sides[k] == 1:
                masks += self.exists(k)
            elif k not in self.looped and (runs := scalar.less(lo, hi)) is not ONE:
                masks.append(self.s.test(runs))
        return masks

    # Values

    def value(self, node: nests.Value) -> Block:
        """Loads come first. They then wait together, and none for the branch in a division."""
        stack, seen = [node], set()
        while stack:
            if (part := stack.pop()) not in seen:
                seen.add(part)
                if nests.plain_access(part):
                    self._shared(part)
                elif isinstance(part, nests.Apply):
                    stack += reversed(part.operands)
        return self._shared(node)

    def _shared(self, node: nests.Value) -> Block:
        if node not in self._values:
            self._values[node] = self._value(node)
        return self._values[node]

    def _value(self, node: nests.Value) -> Block:
        if access := nests.plain_access(node):
            return self.read(access)
        match node:
            case nests.Const():
                return self.s.constant(node.number, node.dtype)
            case nests.Index() if node.dtype.is_float:
                bits = self.index(node.expr, Type.I64)
                wide = elementwise.apply(self.s, "bitcast", Type.I64, Type.F64, bits)
                return elementwise.convert(self.s, wide, Type.F64, node.dtype)
            case nests.Index():
                return self.index(node.expr, node.dtype)
            case nests.Within():
                return self.all(self.within([node.limit])) or self.s.constant(True, Type.BOOL)
        assert isinstance(node, nests.Apply)
        operands = map(self._shared, node.operands)
        return elementwise.apply(self.s, node.op, node.operands[-1].dtype, node.dtype, *operands)

    # Memory

    def locate(self, access: nests.Access, unit: Type, byte: int = 0) -> Location:
        """As a pointer to `unit`, of which the address must be a multiple."""
        s, size = self.s, unit.size
        first, steps = self.linear(_divided(access.offset + byte, size))
        masks, looked_up = [*self._existing(access), *self.within(access.limits)], []
        for place, length, stride in access.lookups:
            i = elementwise.convert(s, self._shared(place), place.dtype, Type.I64)
            masks.append(s.apply(f"({{0}} >= 0) & ({{0}} < {s.operand(length)})", i))
            looked_up.append(s.apply(f"{{}} * {s.operand(_divided(stride, size))}", i))
        pointer = Block(self.memory.pointer(access.buffer, unit))
        if first.value != 0:
            pointer = s.apply(f"{{}} + {s.operand(first)}", pointer)
        for part in *looked_up, *self.distances(steps):
            pointer = s.apply("{} + {}", pointer, part)
        return Location(self.spread(pointer, axes_of(masks)), masks, looked_up)

    def load(self, where: Location, access: nests.Access, unit: Type) -> Block:
        self.memory.note_load(access.buffer)
        mask, version = self.all(where.masks), self.memory.version(access.buffer)
        if not mask:
            return self.s.apply("tl.load({})", where.pointer, version=version)
        # Only with a plain zero does Triton leave the masking to its copy to shared memory.
        pointer = self.spread(where.pointer, mask.axes)
        return self.s.apply("tl.load({}, {}, 0)", pointer, mask, version=version)

    def store(self, where: Location, access: nests.Access, value: Block) -> None:
        value = elementwise.convert(self.s, value, access.dtype, stored_type(access))
        operands = [where.pointer, value, *filter(None, [self.all(where.masks)])]
        axes = axes_of(operands)
        operands[0] = self.spread(where.pointer, axes)
        self.memory.before_store(access.buffer)
        self.s.line(f"tl.store({', '.join(x.over(axes) for x in operands)})")

    def read(self, access: nests.Access) -> Block:
        s, dtype = self.s, access.dtype
        if register := self.memory.registers.get(access.buffer):
            name = s.let(register.name, self.memory.version(access.buffer))
            order = self._layout(access)
            axes = tuple(sorted(order))
            if order != list(axes):
                name = s.let(f"tl.permute({name}, {[order.index(k) for k in axes]})")
            masks = self.within(access.limits)
            return self.where(masks, Block(name, axes), s.constant(0, dtype))
        if self._is_aligned(access):
            unit = stored_type(access)
            value = self.load(self.locate(access, unit), access, unit)
            return elementwise.convert(s, value, unit, dtype)
        # Bytes that are seen as a wider type may start anywhere, and a GPU faults on that.
        wide = UNSIGNED[dtype.size]
        value = s.constant(0, wide)
        for byte in range(dtype.size):
            part = self.load(self.locate(access, Type.U8, byte), access, Type.U8)
            value = s.apply(f"{{}} | {{}}.to({spelt(wide)}) << {8 * byte}", value, part)
        return elementwise.apply(s, "bitcast", wide, dtype, value)

    def write(self, access: nests.Access, value: Block) -> None:
        register = self.memory.registers.get(access.buffer)
        if register is None:
            self.store(self.locate(access, stored_type(access)), access, value)
            return
        if not register.is_replaced_whole and (masks := self._existing(access)):
            value = self.where(masks, value, self.read(access))
        order = self._layout(access)
        name, axes = self.spread(value, order)
        if order != list(axes):
            name = f"tl.permute({name}, {[axes.index(k) for k in order]})"
        self.s.line(f"{register.name} = {name}")
        self.memory.changed([access.buffer])

    def _layout(self, access: nests.Access) -> list[int]:
        order = regions.in_layout(statements.strides(self.nest, access))
        return [k for k in order if self.sides[k] > 1]

    def _is_aligned(self, access: nests.Access) -> bool:
        parts = access.offset, *(lookup.stride for lookup in access.lookups)
        numbers = [c for e in parts for c in (e.const, *(c for _, c in e.terms))]
        numbers.append(self.memory.addresses[access.buffer].alignment)
        return all(number % access.dtype.size == 0 for number in numbers)


def stored_type(access: nests.Access) -> Type:
    return Type.U8 if access.dtype is Type.BOOL else access.dtype


def _divided(e: Expr, size: int) -> Expr:
    return polynomial({atoms: c // size for atoms, c in (*e.terms, ((), e.const))})

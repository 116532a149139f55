"""Chooses the blocks in which a region runs, by a rough model of the time that they take.

Nothing is timed, so a kernel runs on no data but the caller's, and always the same way.
"""

import math
from collections.abc import Mapping, Set
from dataclasses import dataclass
from typing import NamedTuple

from pypto.analysis import cost, effects
from pypto.backends.gpu import statements
from pypto.backends.gpu.loops import STEP_BYTES, Turns
from pypto.backends.gpu.regions import Dimension, Region, least_side
from pypto.ir import nests, primitives
from pypto.ir import tile as ir
from pypto.ir.expr import Sym
from pypto.ir.types import power_of_two

# Times are in nanoseconds, and rates are those of one multiprocessor of an H100.
LAUNCH = 4000
_START, _LATENCY, _PIPELINED_LATENCY = 30, 500, 120
_BYTES, _CACHED_BYTES, _OPERATIONS, _TENSOR_PRODUCTS = 24, 64, 200, 2800

TILE = 4096  # points that a nest takes at a time, unless registers already hold more
MAX_WORDS = 32768  # in the registers of a program with no matmul
_THREAD_WORDS = 168  # of a thread's 255; the rest go to addresses and operands
_THREAD_POINTS = 16  # that each thread should have, without matmuls
_COLLISIONS = 32  # points of a scatter that are compared with each other


class Machine(NamedTuple):
    capability: int
    processors: int
    shared_bytes: int


H100 = Machine(90, 132, 232448)


@dataclass(frozen=True)
class Setting:
    """Where a region runs."""

    machine: Machine
    guesses: dict[Sym, int]
    known: Set[Sym]  # to the host
    copies: int = 1  # iterations of the loops that form the grid


@dataclass(frozen=True)
class Tiling:
    region: Region
    blocks: Mapping[Dimension, int]  # of those that are cut or held
    cuts: list[Dimension]
    sides: Mapping[nests.Nest, list[int]]  # the points taken at a time along each axis
    warps: int
    stages: int
    time: float


def choose(region: Region, setting: Setting) -> Tiling:
    """Starts from the smallest blocks, and doubles one at a time while that may pay."""
    while True:
        model = _Model(region, setting)
        blocks = {dimension: dimension.least for dimension in model.divisible}
        if best := model.tiling(blocks):
            break
        sizes = {buffer: model.words(buffer, blocks) for buffer in region.registers}
        region.keep([buffer for buffer, size in sizes.items() if size < max(sizes.values())])
    while True:
        growing = (d for d in reversed(blocks) if blocks[d] < d.top)
        trials = (blocks | {d: 2 * blocks[d]} for d in growing)
        found = [(tiling, trial) for trial in trials if (tiling := model.tiling(trial))]
        if not found:
            return best
        tiling, blocks = min(found, key=lambda pair: pair[0].time)
        if tiling.time - LAUNCH > 1.5 * (best.time - LAUNCH):
            return best
        # When it is all the same, fewer programs are better than very small ones.
        # Without matmuls, large blocks save little, and leave too few programs to hide waits.
        points = max(map(math.prod, tiling.sides.values()))
        margin = 1.01 if points <= TILE // 4 else 0.98 if points <= TILE or model.products else 0.75
        if tiling.time < best.time * margin:
            best = tiling


class _Traffic(NamedTuple):
    """An access to memory."""

    axes: list[int]  # that it varies with
    unit: int | None  # the contiguous one
    size: int  # of an element
    weight: int  # of one, in bytes of uncached traffic


class _Nest:
    """What the model needs of one nest, whatever the blocks."""

    def __init__(self, nest: nests.Nest, region: Region, guesses: dict[Sym, int]) -> None:
        self.nest, self.spans = nest, [statements.span(axis) for axis in nest.axes]
        self.lengths = [
            min(cost.likely(axis.hi - axis.lo, guesses, cost.USUAL_LENGTH), span)
            for axis, span in zip(nest.axes, self.spans)
        ]
        self.runs = math.prod(trips(loop, guesses) for loop in region.loops[nest])
        uses = [u for u in region.facts.uses(nest) if u.access.buffer not in region.registers]
        self.traffic = []
        for use in uses:
            size = use.access.dtype.size
            unit = next((k for k, stride in use.strides.items() if stride.value == size), None)
            scattered = use.access.lookups and unit is None
            weight = 16 if scattered else size
            if not use.is_target and use.access.buffer in region.written:
                weight = max(weight * _BYTES // _CACHED_BYTES, 1)
            self.traffic.append(_Traffic(self.axes_of(use.access), unit, size, weight))
        self.loads = [x for x, use in zip(self.traffic, uses) if not use.is_target]
        self.units = {x.unit for x in self.traffic if x.unit is not None}
        self.ordered = region.facts.ordered(nest)
        self.keys = self.axes_of(*(x.place for x in nest.outputs[0].target.lookups))
        values = list(nests.values(nests.operands(nest)))
        costs = (min(primitives.cost(x.op), 20) for x in values if isinstance(x, nests.Apply))
        self.operations = 1 + sum(costs)
        self.width = max(1, max(value.dtype.size for value in values) // 4)

    def axes_of(self, *values: nests.Value) -> list[int]:
        syms = effects.value_syms(values)
        return [k for k, axis in enumerate(self.nest.axes) if axis.index in syms]

    def sides(self, fixed: dict[int, int], room: int) -> list[int]:
        """An axis that is not `fixed` gets a loop, if `room` points do not cover it."""
        nest, sides = self.nest, dict(fixed)
        if isinstance(nest, nests.Contraction):
            m, k, n = range(len(nest.axes))[-3:]
            size = nest.factors[0].dtype.size
            for j in m, n:
                sides.setdefault(j, max(min(self.spans[j], 64), 16))
            step = max(STEP_BYTES, min(2**15 // power_of_two(sides[m] + sides[n]), 512))
            if size == 4:
                step = STEP_BYTES // 2
            elif self.spans[k] * size <= 2 * STEP_BYTES:
                step = 2 * STEP_BYTES
            sides.setdefault(k, max(min(self.spans[k], step // size), least_side(nest, k)))
            return [sides.get(j, 1) for j in range(len(nest.axes))]
        if self.ordered:
            sides |= dict.fromkeys(self.ordered, 1)
            last = self.ordered[-1]
            sides[last] = min(self.spans[last], _COLLISIONS)
            room //= sides[last] if set(self.keys) - set(self.ordered) else 1
        room //= math.prod(sides.values()) * self.width
        free = [k for k in reversed(range(len(nest.axes))) if k not in sides]
        for k in sorted(free, key=lambda k: k not in self.units):
            # A transposition needs some length along both of its axes.
            most = 64 if k in self.units and len(self.units) > 1 else room
            sides[k] = max(min(self.spans[k], room, most), 1)
            room //= sides[k]
        return [sides[k] for k in range(len(nest.axes))]

    def words(self, sides: list[int]) -> int:
        """The registers that it works in."""
        if isinstance(self.nest, nests.Contraction):
            return sides[-3] * sides[-1] * self.nest.total.dtype.size // 4
        pairs = (
            math.prod(sides[k] for k in self.keys) * sides[self.ordered[-1]] if self.ordered else 0
        )
        return max(math.prod(sides) * self.width, pairs)

    def loaded(self, sides: list[int]) -> int:
        """The words that it reads from memory at a time."""
        return sum(math.prod(sides[k] for k in x.axes) * x.size // 4 for x in self.loads)

    def time(self, sides: list[int], fixed: Set[int]) -> tuple[float, float]:
        """How long a program keeps its multiprocessor busy, and how long it waits."""
        steps = [1 if k in fixed else -(-n // sides[k]) for k, n in enumerate(self.lengths)]
        moved = []
        for axes, unit, size, weight in self.traffic:
            run = max(min(self.lengths[unit], 128 // size) / sides[unit], 1) if unit in axes else 1
            lengths = (min(sides[k], self.lengths[k]) * steps[k] for k in axes)
            moved.append(weight * run * math.prod(lengths))
        count, points = math.prod(steps), math.prod(sides)
        if isinstance(self.nest, nests.Contraction):
            # Operands mostly come from the cache, and arrive while earlier ones are multiplied.
            dtype, k = self.nest.factors[0].dtype, len(sides) - 2
            rate = _TENSOR_PRODUCTS * (2 / dtype.size) * min(sides[-3] / 64, 1) ** 0.5
            work = count * points / (_OPERATIONS if dtype.size >= 4 else rate)
            operands = sum(n for n, (axes, *_) in zip(moved, self.traffic) if k in axes)
            totals = (sum(moved) - operands) * (1 + bool(self.nest.initial))
            busy = math.hypot(work, operands / _CACHED_BYTES) + totals / _BYTES
            return self.runs * busy, self.runs * count * _PIPELINED_LATENCY * bool(self.loads)
        busy = sum(moved) / _BYTES + count * points * self.operations / _OPERATIONS
        waits = 2 if self.ordered else bool(self.loads)
        return self.runs * busy, self.runs * count * _LATENCY * waits


def trips(loop: ir.For, guesses: dict[Sym, int]) -> int:
    return 1 if isinstance(loop, Turns) else cost.likely(loop.count, guesses, cost.USUAL_TRIPS)


class _Model:
    def __init__(self, region: Region, setting: Setting) -> None:
        self.region, self.setting = region, setting
        self.nests = [_Nest(nest, region, setting.guesses) for nest in region.nests]
        # The GPU balances programs, and hides their waits, better than it does a loop's trips.
        is_serial = any(loop.parallel for loops in region.loops.values() for loop in loops)
        self.handicap = 1.25 if is_serial else 1
        self.products = [x.nest for x in self.nests if isinstance(x.nest, nests.Contraction)]
        self.divisible = {
            d: cost.likely(d.stop, setting.guesses, min(d.top, cost.USUAL_LENGTH))
            for d in region.dimensions
            if d.stop is not None and (d.stop.syms <= setting.known or d.top < ir.UNBOUNDED)
        }

    def block(self, dimension: Dimension, chosen: Mapping[Dimension, int]) -> int:
        if chosen.get(dimension, dimension.top) < dimension.top:
            return chosen[dimension]
        return max(power_of_two(dimension.held), dimension.least)

    def points(self, buffer: ir.Buffer, chosen: Mapping[Dimension, int]) -> int:
        return math.prod(self.block(d, chosen) for d in self.region.registers[buffer])

    def words(self, buffer: ir.Buffer, chosen: Mapping[Dimension, int]) -> int:
        return max(self.points(buffer, chosen) * max(buffer.dtype.size, 2) // 4, 1)

    def tiling(self, chosen: Mapping[Dimension, int]) -> Tiling | None:
        """None if the blocks are too large for a multiprocessor."""
        region, machine = self.region, self.setting.machine
        cuts = [d for d, block in chosen.items() if block < d.top]
        blocks = {d: self.block(d, chosen) for d in region.dimensions if d.held or d in cuts}
        words = {buffer: self.words(buffer, chosen) for buffer in region.registers}
        room = max([TILE, *map(power_of_two, words.values())])
        sides, busy, waiting, peak = {}, float(_START), 0.0, 0
        for x in self.nests:
            nest = x.nest
            axes = ((k, region.of.get((nest, k))) for k in range(len(nest.axes)))
            fixed = {k: blocks[d] for k, d in axes if d and (d in cuts or (nest, k) in region.held)}
            sides[nest] = x.sides(fixed, room)
            spent = x.time(sides[nest], fixed.keys())
            busy, waiting = busy + spent[0], waiting + spent[1]
            peak = max(peak, self.pressure(x, sides[nest], words))
        shared = max((_operand_bytes(nest, sides[nest]) for nest in self.products), default=0)
        warps = self.warps(peak, sides)
        limit = 32 * warps * _THREAD_WORDS if self.products else MAX_WORDS
        if (words or cuts != [d for d in cuts if chosen[d] == d.least]) and (
            peak > limit
            or 2 * shared > machine.shared_bytes
            or any(side > 1 for nest in self.products for side in sides[nest][:-3])
        ):
            return None
        stages = max(min(machine.shared_bytes // max(shared, 1), 3 + (len(self.products) < 3)), 1)
        programs = self.setting.copies * math.prod(-(-self.divisible[d] // chosen[d]) for d in cuts)
        by_registers = 65536 // (peak + 32 * warps * 32)
        resident = max(min(by_registers, machine.shared_bytes // max(shared * stages, 1), 32), 1)
        rounds = -(-programs // machine.processors)
        time = LAUNCH + (busy * rounds + waiting * -(-rounds // resident)) * self.handicap
        return Tiling(region, blocks, cuts, sides, warps, stages, time)

    def pressure(self, x: _Nest, sides: list[int], words: Mapping[ir.Buffer, int]) -> int:
        """The registers in use while a nest runs."""
        before, after = self.region.live(x.nest)
        target, own = x.nest.outputs[0].target.buffer, x.words(sides)
        through = sum(words[buffer] for buffer in before & after)
        ending = sum(words[buffer] for buffer in before - after)
        if isinstance(x.nest, nests.Contraction):
            return through + ending + (0 if target in before else own)
        # A result takes the place of what ends, and loads are used up as they come.
        result = 0 if target in before else words.get(target, 0)
        return max(through + max(ending + x.loaded(sides) // 2, result), own)

    def warps(self, peak: int, sides: Mapping[nests.Nest, list[int]]) -> int:
        if not self.products:
            wanted = min(max(map(math.prod, sides.values()), default=0) // (32 * _THREAD_POINTS), 8)
            return min(power_of_two(max(wanted, peak // (32 * 64))), 16)
        # Where one matmul feeds another, Triton gives each warp 16 whole rows.
        is_fed = any(
            not self.region.registers.keys().isdisjoint(
                access.buffer for access in nests.fetches(nest)
            )
            for nest in self.products
        )
        rows = max(sides[nest][-3] for nest in self.products)
        return 8 if peak > 12288 and not (is_fed and rows <= 64) else 4


def _operand_bytes(product: nests.Contraction, sides: list[int]) -> int:
    m, k, n = sides[-3:]
    return (m + n) * k * product.factors[0].dtype.size

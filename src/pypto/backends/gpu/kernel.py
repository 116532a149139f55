"""Writes the kernel of a stage: its place in the grid, its control flow and its nests."""

import functools
import re
from collections.abc import Iterable, Mapping, Sequence, Set
from contextlib import ExitStack
from dataclasses import dataclass
from typing import NamedTuple

from pypto.analysis import effects
from pypto.backends.gpu import elementwise, nest, statements
from pypto.backends.gpu.memory import Address, Memory, Register
from pypto.backends.gpu.regions import Dimension
from pypto.backends.gpu.scratch import Frame
from pypto.backends.gpu.source import Source
from pypto.backends.gpu.staging import Opened, Stage
from pypto.ir import nests, scalar
from pypto.ir import tile as ir
from pypto.ir.expr import ONE, ZERO, Expr, Sym

ALIGNMENT = 16  # bytes, the widest load

# Every kernel reports its failed checks in one table of I64s, which the host can read at any time.
# The first word names the site, counting from the kernel's `FIRST_SITE`. Then each of `FAULT_SLOTS`
# holds an index and a size, so that programs which fail at different sites do not mix them up.
FAULT_TABLE, FIRST_SITE = Sym("fault_table"), Sym("first_site")
FAULT_SLOTS = 256

# What a kernel is given: a buffer's address, the scratch memory's (None), or an integer.
Argument = ir.Buffer | Sym | None
# What encloses a stage: a loop, a `Let` before it, or a condition that only the device can test.
Enclosing = Opened | nests.Let | Expr


class Code(NamedTuple):
    """`source` defines the function `name`, which takes I64s."""

    name: str
    source: str
    warps: int
    stages: int


@dataclass(eq=False, slots=True)
class Kernel(ir.Node):
    code: Code
    arguments: tuple[Argument, ...]
    programs: Expr


@dataclass(frozen=True)
class Environment:
    name: str
    frames: Mapping[Opened | None, Frame]
    alignments: Mapping[ir.Buffer, int]  # of the parameters
    round_dims: Set[Sym]  # those that are multiples of `ALIGNMENT`


def fault_slot(site: int) -> int:
    """The word of the fault table that takes the index of a site's check. Its size comes next."""
    return 1 + 2 * (site % FAULT_SLOTS)


def generate(stage: Stage, context: Sequence[Enclosing], environment: Environment) -> Kernel:
    return _Generator(stage, context, environment).kernel()


class _Generator:
    def __init__(self, stage: Stage, context: Sequence[Enclosing], environment: Environment):
        self.stage, self.tiling, self.region = stage, stage.tiling, stage.tiling.region
        self.environment, self.frames = environment, environment.frames
        self.memory = Memory(Source())
        self.s = self.memory.source
        self.arguments: dict[Argument, str] = {}
        self.starts: dict[Dimension, Expr] = {}
        self.position: ir.Position | None = None
        self.context, self.needed = self.pruned(context)

    def pruned(self, context: Sequence[Enclosing]) -> tuple[list[Enclosing], set[Sym]]:
        """Without unused `Let`s, and the symbols that come from outside it."""
        needed: set[Sym] = set()
        kept: list[Enclosing] = []
        for node in ir.walk(self.region.body):
            indices = {axis.index for axis in node.axes} if isinstance(node, nests.Nest) else set()
            needed |= effects.syms_used(node) - indices
        needed -= self.region.defined
        for item in reversed(context):
            if isinstance(item, nests.Let):
                if item.sym not in needed:
                    continue
                needed = needed - {item.sym} | effects.syms_used(item)
            elif isinstance(item, Opened):
                needed |= item.count.syms | {item.index}
                if item.parallel:
                    needed.remove(item.index)
                    needed |= {self.frames[item].first} if item in self.frames else set()
            else:
                needed |= item.syms
            kept.append(item)
        return kept[::-1], needed

    def argument(self, thing: Argument) -> str:
        """Triton's interpreter gives a small integer a narrow type, hence the cast."""
        if thing not in self.arguments:
            self.arguments[thing] = f"{'n' if isinstance(thing, Sym) else 'p'}{len(self.arguments)}"
        return self.s.let(f"{self.arguments[thing]}.to(tl.int64)")

    def kernel(self) -> Kernel:
        s = self.s
        for sym in sorted(self.needed, key=lambda sym: sym.key):
            s.syms[sym] = self.argument(sym)
            if sym in self.environment.round_dims:
                s.syms[sym] = s.let(f"{s.syms[sym]} // {ALIGNMENT} * {ALIGNMENT}")
        loops = [x for x in self.context if isinstance(x, Opened) and x.parallel]
        slots = {loop: Sym("slot", 0, ir.UNBOUNDED) for loop in loops}
        widths = {slots[loop]: self.width(loop) for loop in loops}
        tests = []
        for dimension in self.tiling.cuts:
            stop, block = dimension.stop, self.tiling.blocks[dimension]
            assert stop is not None
            count = scalar.ceil_divide(stop if stop.syms <= self.needed else dimension.top, block)
            index = scalar.counter("block", count)
            widths[index], self.starts[dimension] = count, index.expr * block
            tests.append(scalar.less(index.expr * block, stop))
        # The longest iterations start first, so that none is left to run alone at the end.
        rising = [slots[loop] for loop in loops if self.grows_with(loop.index)]
        self.divide({slot: widths[slot] for slot in rising} | widths)
        for slot in rising:
            s.syms[slot] = s.let(f"{s.integer(widths[slot] - 1)} - {s.syms[slot]}")
        self.place(slots)
        with ExitStack() as suites:
            for item in *self.context, scalar.logical_and(*tests):
                if (condition := self.enter(item, slots)) is not ONE:
                    suites.enter_context(s.suite(f"if {s.test(condition).name}"))
            self.declare(self.region.registers.keys() - statements.locals_of(self.region.body))
            self.block(self.region.body)
        programs = scalar.product(scalar.maximum(width, 0) for width in widths.values())
        return Kernel(self.code(), tuple(self.arguments), programs, position=self.stage.position)

    def code(self) -> Code:
        line = self.stage.position.line if self.stage.position else 0
        name = re.sub(r"\W", "_", f"pypto_{self.environment.name}_{line}", flags=re.ASCII)
        body = "\n".join(self.s.lines)
        functions = [
            f"def combine_{op}(a, b):\n    return {template.format('a', 'b')}"
            for op, template in elementwise.COMBINATIONS.items()
            if f", combine_{op})" in body
        ]
        functions.append(f"def {name}({', '.join(self.arguments.values())}):\n{body}")
        source = "\n\n".join(f"@triton.jit\n{text}\n" for text in functions)
        return Code(name, source, self.tiling.warps, self.tiling.stages)

    def grows_with(self, index: Sym) -> bool:
        counts = (x.count for x in ir.walk(self.region.body) if isinstance(x, nests.For))
        return any(count.split(index)[0].lo > 0 for count in counts)

    def width(self, loop: Opened) -> Expr:
        """The iterations in one launch."""
        frame = self.frames.get(loop)
        return scalar.minimum(loop.bound - frame.first.expr, frame.slots) if frame else loop.bound

    def divide(self, widths: Mapping[Sym, Expr]) -> None:
        """Defines the digits of the program's number. Neighbours differ in the innermost."""
        s, rest = self.s, self.s.let("tl.program_id(0)")
        for k, (digit, width) in reversed(list(enumerate(widths.items()))):
            base = width.value or s.let(f"{s.integer(width)}.to(tl.int32)")
            s.syms[digit] = s.let(
                f"({rest} % {base}).to(tl.int64)" if k else f"{rest}.to(tl.int64)"
            )
            rest = s.let(f"{rest} // {base}") if k else rest

    def place(self, slots: Mapping[Opened, Sym]) -> None:
        offsets: dict[ir.Buffer, Expr] = {}
        start = ZERO
        for loop in None, *slots:
            if frame := self.frames.get(loop):
                start += slots[loop].expr * frame.size if loop else 0
                offsets |= {buffer: start + offset for buffer, offset in frame.offsets.items()}
                start += frame.inner
        lets = (item for item in self.context if isinstance(item, nests.Let))
        for buffer in *self.region.uses, *(b for let in lets for b in nests.buffers(let)):
            if buffer not in self.region.registers:
                base = self.argument(None if buffer in offsets else buffer)
                alignment = self.environment.alignments.get(buffer, ALIGNMENT)
                self.memory.addresses[buffer] = Address(base, offsets.get(buffer, ZERO), alignment)
        for buffer, dimensions in self.region.registers.items():
            shape = [side for d in dimensions if (side := self.tiling.blocks[d]) > 1]
            whole = self.region.is_replaced_whole(buffer)
            self.memory.registers[buffer] = Register(self.s.fresh("r"), shape, whole)

    def enter(self, item: Enclosing, slots: Mapping[Opened, Sym]) -> Expr:
        """Defines what the item does, and gives the condition for going on."""
        if isinstance(item, nests.Let):
            self.block([item])
            return ONE
        if not isinstance(item, Opened):
            return item
        if item.parallel:
            first = self.frames[item].first.expr if item in self.frames else ZERO
            self.s.syms[item.index] = self.s.integer(first + slots[item].expr)
        if item.bound is item.count:
            return ONE
        # The index is known to be below the count, so the test needs a stand-in.
        self.s.syms[index := Sym("index", 0, ir.UNBOUNDED)] = self.s.syms[item.index]
        return scalar.less(index.expr, item.count)

    def declare(self, buffers: Iterable[ir.Buffer]) -> None:
        """Triton carries a name out of a loop or a branch only if it has a value before."""
        wanted = set(buffers)
        for buffer, register in self.memory.registers.items():
            if buffer in wanted:
                zero = self.s.constant(0, buffer.dtype).name
                value = f"tl.broadcast_to({zero}, {register.shape})" if register.shape else zero
                self.s.line(f"{register.name} = {value}")

    def block(self, nodes: Sequence[ir.Node]) -> None:
        s, memory = self.s, self.memory
        for node in nodes:
            if node.position and node.position != self.position:
                self.position = node.position
                s.line(f"# line {node.position.line}")
            match node:
                case nests.Nest():
                    self.nest(node)
                case nests.Let():
                    memory.prepare(nests.buffers(node), [])
                    s.syms[node.sym] = nest.scalar_value(memory, node.value)
                case ir.Check():
                    self.check(node)
                case nests.For():
                    self.loop(node)
                case ir.If():
                    headers = f"if {s.test(node.condition).name}", "else"
                    for header, side in zip(headers, ir.blocks(node)):
                        if side or header != "else":
                            with memory.optional(), s.suite(header):
                                self.block(side)

    def check(self, node: ir.Check) -> None:
        """The stores are masked, since a branch could keep Triton from pipelining the loop."""
        s, slot = self.s, fault_slot(node.site)
        table = s.let(f"{self.argument(FAULT_TABLE)}.to(tl.pointer_type(tl.int64))")
        site = s.let(f"{self.argument(FIRST_SITE)} + {node.site}")
        words = {slot: s.integer(node.index), slot + 1: s.integer(node.size), 0: site}
        fails = s.test(scalar.logical_and(*map(scalar.less_equal, node.lows, node.highs)))
        for word, value in words.items():
            s.line(f"tl.store({table} + {word}, {value}, {fails.name})")

    def nest(self, node: nests.Nest) -> None:
        starts = {}
        for k in range(len(node.axes)):
            dimension = self.region.of.get((node, k))
            if dimension is not None and dimension in self.starts:
                starts[k] = self.starts[dimension]
            elif (node, k) in self.region.held:
                starts[k] = ZERO
        loops = nest.Loops(self.memory, node, starts, self.tiling.sides[node])
        loops.emit(self.region.facts.ordered(node))

    def loop(self, node: nests.For) -> None:
        memory, body = self.memory, node.body
        if node.count is ONE:
            self.s.syms[node.index] = self.s.integer(0)
            self.declare(node.locals)
            self.block(body)
            return
        written = effects.buffers_written(body)
        prepare = functools.partial(memory.prepare, effects.buffers_read(body), written)
        prepare()
        memory.changed(written)
        pipelined = not memory.feeds_itself(body)
        with memory.optional(), self.s.loop(node.index, node.count, pipelined=pipelined):
            self.declare(node.locals)
            self.block(body)
            prepare()  # for the next iteration

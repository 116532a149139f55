"""Generates a kernel: its entry, its control flow, and the calls of its nests.

The entry is `kernel(context, arguments, threads)`, where `arguments` holds the address of each
parameter and then each dynamic axis. It returns one of the statuses in `context`.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass

from pypto._locks import cached_property
from pypto._tuning import options
from pypto.analysis import cost
from pypto.backends.cpu import arena, context, nest, prefetching, sharing, versions
from pypto.backends.cpu.frames import Callee, Frame
from pypto.backends.cpu.loop import Routine, Value, select
from pypto.backends.cpu.loop.printer import Module
from pypto.backends.cpu.matmul import micro_kernel, streaming
from pypto.backends.cpu.matmul.nodes import MicroKernel, Stream
from pypto.backends.cpu.nest import Hints
from pypto.backends.cpu.routines import aliases, checkpoint
from pypto.backends.cpu.target import Target
from pypto.ir import nests, remarks, scalar
from pypto.ir import tile as ir
from pypto.ir.expr import ONE, ZERO, Expr, Sym
from pypto.ir.overflow import Limits
from pypto.ir.types import Type
from pypto.passes.tile import aliasing

ENTRY = "kernel"
_STREAMED_SHARE = 5  # an output is large if so many like it would overflow the caches
_SHORT_ITERATION = 256  # In so few cycles of work, the speed of the control flow shows.
_MAX_BYTES = 2**46  # of one allocation; no machine has more


@dataclass
class Kernel:
    module: Module
    shared_bytes: int
    thread_bytes: int
    layouts: list[ir.Strips | None]  # in which it takes each parameter


# A profiler's code around that of each node, and of the whole program.
Probe = Callable[[Frame, ir.Node | nests.Program], AbstractContextManager[object]]


def no_probe(frame: Frame, node: object) -> AbstractContextManager[object]:
    return nullcontext()


def generate(
    program: nests.Program,
    pattern: aliasing.Pattern,
    written: Sequence[bool],
    limits: Limits,
    target: Target,
    probe: Probe = no_probe,
    progress: Callable[[Module], None] = lambda module: None,
) -> Kernel:
    """`progress` is shown the module as that grows."""
    generator = _Generator(program, target, probe, progress)
    r = Routine(ENTRY, target, is_hot=False)
    own, arguments, threads = r.parameters(3)
    frame = Frame(r, own, arguments)
    # Each argument is loaded where it is used. Keeping hundreds alive would cost LLVM their square.
    names = [*(ref.buffer for ref in program.params), *program.dims]
    frame.captured = {name: slot for slot, name in enumerate(names)}
    expected = aliases.match(frame, program, pattern, written, generator.module)
    r.store(threads, own, context.THREADS)
    fit = _sizes_fit(arguments + 8 * len(program.params), limits)
    status = select(expected, r.const(context.DONE), context.OTHER_ALIASES)
    status = select(fit, status, context.TOO_LARGE)
    r.store(status, own, context.STATUS)
    r.store(context.NO_FAULT, own, context.FAULT)
    with r.when(status.eq(context.DONE)), probe(frame, program):
        generator.weigh_arguments(frame)
        generator.scope(frame, program.locals, program.body)
    if target.is_x86:
        r.fence()
    status, site = (r.load(Type.I64, 1, own, word) for word in (context.STATUS, context.FAULT))
    is_fault = status.eq(context.DONE) & site.ne(context.NO_FAULT)
    r.result = select(is_fault, r.const(context.OUT_OF_RANGE), status)
    generator.module.add(r, export=True)
    scratch = generator.shared.size, context.LOCALS + generator.own.size
    return Kernel(generator.module, *scratch, [ref.buffer.strips for ref in program.params])


def _sizes_fit(sizes: Value, limits: Limits) -> Value:
    """`sizes` is the address of the dynamic axes. Products are floats, which cannot overflow."""
    r = sizes.routine
    fit = r.const(True, Type.BOOL)
    for axes, most in limits.most.items():
        factors = (r.load(Type.I64, 1, sizes, 8 * k).max(1).to(Type.F64) for k in axes)
        fit &= functools.reduce(operator.mul, factors) <= float(most)
    return fit


class _Generator:
    def __init__(
        self,
        program: nests.Program,
        target: Target,
        probe: Probe,
        progress: Callable[[Module], None],
    ) -> None:
        self.target, self.module, self.probe, self.progress = target, Module(), probe, progress
        (self.shared, self.own), self.costs = arena.plan(program), cost.Costs()
        self.sharing = sharing.plan(program, self.costs)
        self.ahead = prefetching.plan(program, self.costs)
        nodes = list(ir.walk(program.body))
        # The slowest kinds of nest are compiled for speed, and the rest for size.
        times = sorted({self.costs.of(node) for node in nodes if isinstance(node, nests.Nest)})
        self.least_major = min(times[-options().major_nests :], default=0)
        read = {access.buffer for node in nodes for access in nests.fetches(node)}
        sizes = {ref.buffer: ref.bytes for ref in program.params}
        # Anything within these may be read, whereas what lies between strided rows is not ours.
        self.sizes = {ref.buffer: sizes[ref.buffer] for ref in program.params if not ref.steps}
        self.write_only = {b: size for b, size in sizes.items() if b not in read}
        footprint = sum(sizes.values(), start=ZERO)
        self.overflows_caches = scalar.less_equal(options().cached_bytes, footprint)

    def weigh_arguments(self, entry: Frame) -> None:
        """Decides once whether they overflow the caches, lest each task capture all their sizes."""
        if self.overflows_caches.value is None:
            r = Routine("overflows_caches", self.target, is_hot=False)
            frame, flag = Frame(r, r.const(0), r.param()), Sym("overflows_caches", 0, 1)
            frame.captured = entry.captured
            r.result = frame.integer(self.overflows_caches)
            entry.defined[flag] = entry.routine.call(self.module.add(r), entry.environment)
            self.overflows_caches = flag.expr

    def scratch(self, frame: Frame, thing: object) -> Value:
        if thing in self.own.offsets:
            return frame.context + (context.LOCALS + self.own.offsets[thing])
        shared = frame.routine.load(Type.I64, 1, frame.context, context.SHARED, invariant=True)
        return shared + self.shared.offsets[thing]

    def scope(self, frame: Frame, own: Sequence[ir.Buffer], body: Sequence[ir.Node]) -> None:
        used = (b for b in own if b in self.own.offsets or b in self.shared.offsets)
        frame.defined |= {buffer: self.scratch(frame, buffer) for buffer in used}
        self.block(frame, body)

    def block(self, frame: Frame, nodes: Sequence[ir.Node]) -> None:
        r = frame.routine
        with ExitStack() as allocations:
            for node in self.probed(frame, nodes):
                match node:
                    case nests.Nest():
                        self.nest(frame, node)
                    case nests.Sort():
                        self.sort(frame, node)
                    case nests.Let():
                        frame.defined[node.sym] = nest.scalar_value(frame, node.value).to(Type.I64)
                    case nests.Allocate():
                        self.allocate(frame, node, allocations)
                    case ir.Check():
                        self.check(frame, node)
                    case nests.HostCall():
                        self.host_call(frame, node)
                    case nests.For():
                        self.loop(frame, node)
                    case ir.If():
                        with r.when(frame.integer(node.condition).ne(0)):
                            self.block(frame, node.then)
                        with r.otherwise():
                            self.block(frame, node.otherwise)

    def probed(self, frame: Frame, nodes: Sequence[ir.Node]) -> Iterator[ir.Node]:
        for node in nodes:
            with self.probe(frame, node):
                yield node

    def nest(self, frame: Frame, node: nests.Nest) -> None:
        axes = tuple(axis for k, axis in enumerate(node.axes) if k != node.along)
        if isinstance(node, nests.Contraction):
            axes = (node.m, *node.n)
        runs = scalar.logical_and(*(scalar.less(axis.lo, axis.hi) for axis in axes))
        with ExitStack() as guard:
            if runs is not ONE:
                guard.enter_context(frame.routine.when(frame.integer(runs).ne(0)))
            if isinstance(node, MicroKernel):
                micro_kernel.call(frame, node)
                return
            if isinstance(node, Stream):
                self.call(frame, streaming.generate(node, frame, self.sizes))
                return
            large = {out.target.buffer: self.is_large_output(out) for out in node.outputs}
            ahead = self.ahead.get(node, prefetching.NOTHING)
            is_minor = self.costs.of(node) < self.least_major
            hints = Hints(self.overflows_caches, large, ahead, is_minor, self.sizes)
            margins, usual = ([], node) if hints.brief else versions.usual(node)
            if not margins:
                self.version(frame, usual, hints)
                return
            with frame.routine.when(
                functools.reduce(operator.or_, map(frame.integer, margins)) >= 0
            ):
                self.version(frame, usual, hints)
            with frame.routine.otherwise():
                self.version(frame, node, Hints(brief=True, sizes=self.sizes))

    def version(self, frame: Frame, node: nests.Nest, hints: Hints) -> None:
        if callee := nest.generate(node, frame, hints):
            self.call(frame, callee)

    def call(self, frame: Frame, callee: Callee) -> None:
        frame.routine.call(self.module.add(callee.routine), *callee.arguments)
        self.progress(self.module)

    def is_large_output(self, out: nests.Output) -> Expr:
        size = self.write_only.get(out.target.buffer)
        if size is None or out.combine or out.target.lookups or not self.target.is_x86:
            return ZERO
        return scalar.less_equal(options().cached_bytes // _STREAMED_SHARE, size)

    def sort(self, frame: Frame, node: nests.Sort) -> None:
        with ExitStack() as rows:
            for index, lo, hi in node.axes:
                row = frame.routine.loop(frame.integer(lo), frame.integer(hi))
                frame.defined[index] = rows.enter_context(row)
            arguments = []
            for access, axis in (node.keys, node.length), (node.result, node.count):
                start = frame.address(access.buffer, access.offset.split(axis.index)[1])
                arguments += [start, frame.integer(axis.hi)]
            frame.routine.call("sort_keys", *arguments, self.scratch(frame, node))

    def allocate(self, frame: Frame, node: nests.Allocate, cleanup: ExitStack) -> None:
        """The rest of the block runs only if there is memory."""
        r, ref = frame.routine, node.ref
        sizes = [frame.integer(size) for size in ref.shape]
        rough = math.prod((size.to(Type.F64) for size in sizes), start=r.const(1, Type.F64))
        count = select(rough < _MAX_BYTES, math.prod(sizes, start=r.const(1)).max(1), -1)
        size = ref.buffer.dtype.size
        memory = r.call("calloc", count, size) if node.is_zeroed else r.call("malloc", count * size)
        frame.defined[ref.buffer] = memory
        with r.when(memory.eq(0)):
            caller = r.load(Type.I64, 1, frame.context, context.CALLER)
            r.store(context.OUT_OF_MEMORY, caller, context.STATUS)
        cleanup.enter_context(r.when(memory.ne(0)))
        cleanup.callback(r.call, "free", memory)

    def check(self, frame: Frame, node: ir.Check) -> None:
        r = frame.routine
        tests = (frame.integer(a) <= frame.integer(b) for a, b in zip(node.lows, node.highs))
        with r.when(functools.reduce(operator.and_, tests, r.const(True, Type.BOOL))):
            operands = map(frame.integer, (node.index, node.size))
            r.call(self.note_fault, frame.context, node.site, *operands)

    @cached_property
    def note_fault(self) -> str:
        """The routine by which any thread reports to the launching one. The first fault stays."""
        r = Routine("note_fault", self.target, is_hot=False)
        own, site, index, size = r.parameters(4)
        record = r.load(Type.I64, 1, own, context.CALLER) + context.FAULT
        with r.when(r.atomic("cmpxchg", record, context.NO_FAULT, site).eq(context.NO_FAULT)):
            r.store(index, record, 8)
            r.store(size, record, 16)
        return self.module.add(r)

    def host_call(self, frame: Frame, node: nests.HostCall) -> None:
        """See `runtime.host` for the message."""
        r = frame.routine
        words = [r.const(node.callback), r.const(len(node.tiles))]
        for ref, valid in zip(node.tiles, node.valid):
            words += [frame.lookup(ref.buffer), r.const(list(Type).index(ref.buffer.dtype))]
            words += [r.const(len(valid)), *map(frame.integer, (*ref.shape, *valid))]
        words += map(frame.integer, node.scalars)
        host = r.load(Type.I64, 1, frame.context, context.HOST)
        with r.when(r.call(host, _spilled(r, words), len(words)).ne(0)):
            r.store(context.STOPPED, frame.context, context.STATUS)

    def loop(self, frame: Frame, node: nests.For) -> None:
        r, count = frame.routine, frame.integer(node.count)
        decision = self.sharing.get(node)
        least = decision.least_iterations if decision else node.count.hi + 1
        remarks.note("threads", node.position, (node, least))
        if decision is None:
            self.iterations(frame, node, r.const(0), count)
            return
        task = Routine("task", self.target, is_hot=False)
        environment, own, start, stop = task.parameters(4)
        inner = Frame(task, own, environment)
        self.iterations(inner, node, start, stop)
        name = self.module.add(task)
        captured = _spilled(r, [frame.lookup(thing) for thing in inner.captured])
        sharing.call(frame, node, decision, name, captured)

    def iterations(self, frame: Frame, node: nests.For, start: Value, stop: Value) -> None:
        fuel = max(self.costs.of_block(node.body), 1)
        frame.routine.is_hot |= fuel < _SHORT_ITERATION and node.count.hi > 1
        may_be_long = node.count.hi > 1 and node.count.hi * fuel > checkpoint.TANK
        goes_on = functools.partial(checkpoint.burn, frame.context, fuel) if may_be_long else None
        with frame.routine.loop(start, stop, goes_on=goes_on) as index:
            frame.defined[node.index] = index
            self.scope(frame, node.locals, node.body)


def _spilled(r: Routine, words: Sequence[Value]) -> Value:
    memory = r.stack(8 * len(words))
    for slot, word in enumerate(words):
        r.store(word, memory, 8 * slot)
    return memory

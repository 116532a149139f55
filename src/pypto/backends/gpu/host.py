"""Writes the Python that launches a schedule's kernels.

`ENTRY` takes the address of each parameter and the value of each dynamic axis. It calls `NAMES`,
and what the runtime gives it:

    kernel0(programs, *arguments), kernel1, ...
    empty(size), zeros(size)        device memory, as a tensor of bytes
    read(memory, offset, dtype, shape, valid)       waits for the device, and gives a NumPy array
    callbacks
    fault_table, first_site         the values of those arguments of a kernel
"""

from collections.abc import Iterable, Sequence

from pypto.backends.gpu.compiler import Repeat, Schedule
from pypto.backends.gpu.kernel import FAULT_TABLE, FIRST_SITE, Argument, Kernel
from pypto.backends.gpu.source import Source
from pypto.backends.gpu.staging import Fetch
from pypto.ir import nests
from pypto.ir import tile as ir
from pypto.ir.expr import EVALUATE, Call, Expr, Int, Sym, expr, wrap
from pypto.ir.types import Type

ENTRY = "run"
NAMES = {**EVALUATE, "wrap": wrap, "Type": Type}


def source(schedule: Schedule) -> str:
    return _Host(schedule).text()


class _Python(Source):
    def integer(self, value: Int) -> str:
        e = expr(value)
        if e.value is not None:
            return str(e.value)
        return self.let(f"wrap({super().integer(e)})") if e.wraps else super().integer(e)

    def call(self, call: Call) -> str:
        text = f"{call.op}({', '.join(map(self.integer, call.args))})"
        return f"wrap({text})" if call.op == "div" and call.args[-1].interval[0] < 0 else text

    def listed(self, values: Iterable[Expr]) -> str:
        return f"[{', '.join(map(self.integer, values))}]"


class _Host:
    def __init__(self, schedule: Schedule) -> None:
        self.schedule, self.s = schedule, _Python()
        self.numbers = {kernel: k for k, kernel in enumerate(schedule.kernels)}
        self.addresses: dict[Argument, str] = {}
        self.memory: dict[Argument, str] = {}  # that the launch allocates

    def text(self) -> str:
        s, program = self.s, self.schedule.program
        addresses = [f"p{k}" for k in range(len(program.params))]
        self.addresses |= {ref.buffer: name for ref, name in zip(program.params, addresses)}
        s.syms |= (dims := {sym: f"n{k}" for k, sym in enumerate(program.dims)})
        s.syms |= {sym: sym.name for sym in (FAULT_TABLE, FIRST_SITE)}
        if self.schedule.scratch.value != 0:
            self.allocate(None, f"empty({s.integer(self.schedule.scratch)})")
        self.block(self.schedule.steps)
        header = f"def {ENTRY}({', '.join([*addresses, *dims.values()])}):"
        return "\n".join([header, *(s.lines or ["    pass"]), ""])

    def allocate(self, owner: Argument, call: str) -> None:
        self.memory[owner] = name = self.s.fresh("memory")
        self.s.line(f"{name} = {call}")
        self.addresses[owner] = self.s.let(f"{name}.data_ptr()")

    def read(self, buffer: ir.Buffer, shape: Sequence[Expr], valid: Sequence[Expr]) -> str:
        offsets, listed = self.schedule.offsets, self.s.listed
        memory, offset = self.memory[None if buffer in offsets else buffer], offsets.get(buffer, 0)
        return (
            f"read({memory}, {offset}, Type.{buffer.dtype.name}, {listed(shape)}, {listed(valid)})"
        )

    def block(self, steps: Sequence[ir.Node]) -> None:
        s = self.s
        for step in steps:
            match step:
                case Kernel():
                    programs = s.integer(step.programs)
                    names = (
                        s.syms[x] if isinstance(x, Sym) else self.addresses[x]
                        for x in step.arguments
                    )
                    s.line(f"kernel{self.numbers[step]}({', '.join([programs, *names])})")
                case Repeat():
                    bounds = f"0, {s.integer(step.count)}, {step.step}"
                    s.syms[step.index] = index = s.fresh("i")
                    with s.suite(f"for {index} in range({bounds})"):
                        self.block(step.body)
                case ir.If():
                    with s.suite(f"if {s.integer(step.condition)}"):
                        self.block(step.then)
                    if step.otherwise:
                        with s.suite("else"):
                            self.block(step.otherwise)
                case nests.Allocate():
                    # Python's product cannot overflow, so a size beyond reason is refused.
                    factors = [*map(s.integer, step.ref.shape), str(step.ref.buffer.dtype.size)]
                    self.allocate(step.ref.buffer, f"zeros({' * '.join(factors)})")
                case Fetch():
                    s.syms[step.sym] = name = s.fresh("n")
                    s.line(f"{name} = {self.read(step.buffer, [], [])}.item()")
                case nests.HostCall():
                    boxes = zip(step.tiles, step.valid)
                    tiles = ", ".join(self.read(x.buffer, x.shape, valid) for x, valid in boxes)
                    s.line(f"callbacks[{step.callback}]([{tiles}], {s.listed(step.scalars)})")

"""Turns a function into the steps that the host takes to run it on a GPU. It needs no Triton."""

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass
from typing import NamedTuple

from pypto.backends.gpu import kernel, scratch, staging
from pypto.backends.gpu.kernel import ALIGNMENT, Enclosing, Kernel
from pypto.backends.gpu.staging import Fetch, Opened, Stage
from pypto.backends.gpu.tiling import Machine
from pypto.ir import nests, scalar
from pypto.ir import tile as ir
from pypto.ir.expr import Expr, Sym

RoughDims = tuple[tuple[int, ...], tuple[bool, ...]]


class Traits(NamedTuple):
    """What a schedule is made for, apart from the aliases. Many launches share one."""

    sizes: tuple[int, ...]  # of the dynamic axes, roughly
    round_dims: tuple[bool, ...]  # which are multiples of `ALIGNMENT`, where that helps
    alignments: tuple[int, ...]  # of the parameters' addresses


def rough(function: ir.Function, dims: Sequence[int]) -> RoughDims:
    """The first two traits. Sizes are rounded up to powers of 4. Any strides follow the axes."""
    last = {ref.shape[-1].atom for ref in function.params if ref.shape}
    helps = [sym in last for sym in function.dims] + [True] * (len(dims) - len(function.dims))
    return (
        tuple(4 ** ((max(n - 1, 0).bit_length() + 1) // 2) for n in dims[: len(function.dims)]),
        tuple(matters and n % ALIGNMENT == 0 for matters, n in zip(helps, dims)),
    )


def alignments(addresses: Sequence[int]) -> tuple[int, ...]:
    return tuple(a & -a if a % ALIGNMENT else ALIGNMENT for a in addresses)


@dataclass(eq=False, slots=True)
class Repeat(ir.For):
    """A loop of the host, over `range(0, count, step)`."""

    step: int = 1


@dataclass
class Schedule:
    """The steps are `Kernel`, `Repeat`, `If`, `Fetch`, `Allocate` and `HostCall`."""

    program: nests.Program
    steps: list[ir.Node]
    scratch: Expr  # bytes
    offsets: Mapping[ir.Buffer, int]  # in it, of the locals that are outside the grid's loops

    @property
    def kernels(self) -> list[Kernel]:
        return [step for step in ir.walk(self.steps) if isinstance(step, Kernel)]


def schedule(program: nests.Program, traits: Traits, machine: Machine) -> Schedule:
    steps = staging.run(program, machine, traits.sizes)
    params = [ref.buffer for ref in program.params]
    frames, size = scratch.plan(steps, set(params), set(program.dims))
    round_dims = {sym for sym, is_round in zip(program.dims, traits.round_dims) if is_round}
    aligned = dict(zip(params, traits.alignments))
    environment = kernel.Environment(program.name, frames, aligned, round_dims)

    def visit(block: Sequence[ir.Node], outer: list[Enclosing], known: Set[Sym]) -> list[ir.Node]:
        out: list[ir.Node] = []
        context = list(outer)
        for step in block:
            match step:
                case Stage():
                    out.append(kernel.generate(step, context, environment))
                case nests.Let():
                    context.append(step)
                case Opened() if not step.parallel:
                    body = visit(step.body, [*context, step], known | {step.index})
                    out.append(Repeat(step.index, step.bound, body))
                case Opened():
                    body = visit(step.body, [*context, step], known)
                    frame = frames.get(step)
                    out += (
                        [Repeat(frame.first, step.bound, body, step=frame.slots)] if frame else body
                    )
                case ir.If() if step.condition.syms <= known:
                    then, otherwise = (visit(side, context, known) for side in ir.blocks(step))
                    out.append(ir.If(step.condition, then, otherwise))
                case ir.If():
                    holds = scalar.truth(step.condition)
                    out += visit(step.then, [*context, holds], known)
                    out += visit(step.otherwise, [*context, 1 - holds], known)
                case _:
                    known = known | {step.sym} if isinstance(step, Fetch) else known
                    out.append(step)
        return out

    return Schedule(program, visit(steps, [], set(program.dims)), size, frames[None].offsets)

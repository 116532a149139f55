"""Gives each local an offset in scratch memory. Locals that are never live together share."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from pypto.analysis import liveness
from pypto.backends.cpu.routines import sort
from pypto.error import FeError, Span
from pypto.ir import nests
from pypto.ir import tile as ir
from pypto.ir.types import LINE

MAX_GIB = 64  # only pages that are touched cost memory


@dataclass
class Plan:
    """Offsets of locals, and of the work area of each sort."""

    size: int = 0
    offsets: dict[object, int] = field(default_factory=dict)


def plan(program: nests.Program) -> tuple[Plan, Plan]:
    """The memory that a launch has once, and that which each of its threads has."""
    per_thread = Plan()
    shared = _scope(program.locals, program.body, per_thread)
    if (size := shared.size + per_thread.size) > MAX_GIB * 2**30:
        raise _too_large(program, size)
    return shared, per_thread


def _too_large(program: nests.Program, size: int) -> FeError:
    """Blames the first line that uses the largest local."""
    params = {ref.buffer for ref in program.params}
    uses = (
        ((buffer.size or 0) * buffer.dtype.size, node.position)
        for node in ir.walk(program.body)
        for buffer in nests.buffers(node)
        if node.position and buffer not in params
    )
    _, position = max(uses, key=lambda use: use[0], default=(0, None))
    text = f"this kernel needs {size / 2**30:,.0f} GiB of scratch memory"
    advice = "work on smaller tiles in a pypto.loop, or give a local the size that a call needs"
    error = FeError(MemoryError(f"{text}, past the limit of {MAX_GIB} GiB\nhelp: {advice}"))
    return error.at(Span(*position)) if position else error


def _scope(own: Sequence[ir.Buffer], body: Sequence[ir.Node], per_thread: Plan | None) -> Plan:
    """Outside all parallel loops, `per_thread` collects the plans of those that are met."""
    sizes: dict[object, int] = {buffer: (buffer.size or 0) * buffer.dtype.size for buffer in own}
    nested: dict[object, Plan] = {}
    for node in liveness.steps(body):
        if isinstance(node, nests.For) and node.may_be_parallel and per_thread:
            inner = _scope(node.locals, node.body, None)
            per_thread.size = max(per_thread.size, inner.size)
            per_thread.offsets |= inner.offsets
        elif isinstance(node, nests.For):
            nested[node] = _scope(node.locals, node.body, per_thread)
            sizes[node] = nested[node].size
        elif isinstance(node, nests.Sort):
            sizes[node] = sort.work_bytes(node.length.capacity)
    result = Plan()
    taken: list[tuple[int, int, int]] = []  # start, stop, and the last step that needs it
    for thing, (first, last) in liveness.lifetimes(body).items():
        if thing not in sizes:
            continue
        # The extra line keeps equal power-of-two buffers out of each other's cache sets.
        size = -(-sizes[thing] // LINE) * LINE + LINE
        taken = sorted(span for span in taken if span[2] >= first)
        offset = 0
        for start, stop, _ in taken:
            if start - offset < size:
                offset = stop
            else:
                break
        taken.append((offset, offset + size, last))
        result.size = max(result.size, offset + size)
        result.offsets[thing] = offset
        if thing in nested:
            result.offsets |= {key: offset + at for key, at in nested[thing].offsets.items()}
    return result

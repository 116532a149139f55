"""Places the locals that pass through memory.

Each iteration of a loop in the grid has a frame of its own, inside that of the enclosing loop. To
bound the memory, a loop with large frames runs in waves of a few iterations.
"""

import functools
from collections.abc import Sequence, Set
from dataclasses import dataclass, field

from pypto.backends.gpu.staging import Fetch, Opened, Stage
from pypto.ir import nests, scalar
from pypto.ir import tile as ir
from pypto.ir.expr import ZERO, Expr, Sym

WAVE_BYTES = 2**30
_ALIGNMENT = 128


@dataclass
class Frame:
    offsets: dict[ir.Buffer, int] = field(default_factory=dict)
    inner: int = 0  # where the frames of nested loops start
    size: int = 0
    slots: int = 1  # the frames of a wave
    first: Sym = field(default_factory=lambda: Sym("first", 0, ir.UNBOUNDED))  # of a wave


def plan(
    steps: Sequence[ir.Node], params: Set[ir.Buffer], dims: Set[Sym]
) -> tuple[dict[Opened | None, Frame], Expr]:
    """The frames that are not empty, with that of the whole launch under None. And their bytes."""
    frames: dict[Opened | None, Frame] = {}

    def place(buffer: ir.Buffer, loops: Sequence[Opened]) -> None:
        owner = next((loop for loop in reversed(loops) if buffer in loop.locals), None)
        frame = frames[owner]
        if buffer not in params and buffer.size is not None and buffer not in frame.offsets:
            frame.offsets[buffer] = frame.inner
            frame.inner += -(-max(buffer.size, 1) * buffer.dtype.size // _ALIGNMENT) * _ALIGNMENT

    def visit(block: Sequence[ir.Node], loops: tuple[Opened, ...]) -> Expr:
        """The most bytes that the frames of one of the block's loops take."""
        nested = [ZERO]
        for step in block:
            for buffer in _in_memory(step):
                place(buffer, loops)
            if isinstance(step, Opened) and step.parallel:
                frames[step] = frame = Frame()
                frame.size = visit(step.body, (*loops, step)).hi + frame.inner
                most = WAVE_BYTES // max(frame.size, 1)
                frame.slots = max(min(step.bound.value or step.likely, most), 1)
                used = step.bound if step.bound.syms <= dims else frame.slots
                nested.append(scalar.clamp(used, 0, frame.slots) * frame.size)
            else:
                nested += (visit(inner, loops) for inner in ir.blocks(step))
        return functools.reduce(scalar.maximum, nested)

    frames[None] = root = Frame()
    size = visit(steps, ()) + root.inner
    return {loop: frame for loop, frame in frames.items() if frame.size or loop is None}, size


def _in_memory(step: ir.Node) -> list[ir.Buffer]:
    if isinstance(step, Stage):
        region = step.tiling.region
        return [buffer for buffer in region.uses if buffer not in region.registers]
    return [step.buffer] if isinstance(step, Fetch) else nests.buffers(step)

"""Places the locals that pass through memory.

Each iteration of a loop in the grid has a frame of its own, inside that of the enclosing loop. To
bound the memory, a loop with large frames runs in waves of a few iterations.
"""

from collections.abc import Sequence, Set
from dataclasses import dataclass, field

from pypto.backends.gpu.staging import Fetch, Opened, Stage
from pypto.ir import nests
from pypto.ir import tile as ir
from pypto.ir.expr import Sym

WAVE_BYTES = 256 * 2**20
_ALIGNMENT = 128


@dataclass
class Frame:
    offsets: dict[ir.Buffer, int] = field(default_factory=dict)
    inner: int = 0  # where the frames of nested loops start
    size: int = 0
    slots: int = 1  # the frames of a wave
    first: Sym = field(default_factory=lambda: Sym("first", 0, ir.UNBOUNDED))  # of a wave


def plan(steps: Sequence[ir.Node], params: Set[ir.Buffer]) -> dict[Opened | None, Frame]:
    """The frames that are not empty, and under None that of the whole launch."""
    frames: dict[Opened | None, Frame] = {}

    def place(buffer: ir.Buffer, loops: Sequence[Opened]) -> None:
        owner = next((loop for loop in reversed(loops) if buffer in loop.locals), None)
        frame = frames[owner]
        if buffer not in params and buffer.size is not None and buffer not in frame.offsets:
            frame.offsets[buffer] = frame.inner
            frame.inner += -(-max(buffer.size, 1) * buffer.dtype.size // _ALIGNMENT) * _ALIGNMENT

    def visit(block: Sequence[ir.Node], loops: tuple[Opened, ...]) -> int:
        """The most bytes that the frames of one of the block's loops take."""
        nested = 0
        for step in block:
            for buffer in _in_memory(step):
                place(buffer, loops)
            if isinstance(step, Opened) and step.parallel:
                frames[step] = frame = Frame()
                frame.size = visit(step.body, (*loops, step)) + frame.inner
                frame.slots = max(min(step.likely, WAVE_BYTES // max(frame.size, 1)), 1)
                nested = max(nested, frame.size * frame.slots)
            else:
                nested = max([nested, *(visit(inner, loops) for inner in ir.blocks(step))])
        return nested

    frames[None] = root = Frame()
    root.size = visit(steps, ()) + root.inner
    return {loop: frame for loop, frame in frames.items() if frame.size or loop is None}


def _in_memory(step: ir.Node) -> list[ir.Buffer]:
    if isinstance(step, Stage):
        region = step.tiling.region
        return [buffer for buffer in region.uses if buffer not in region.registers]
    return [step.buffer] if isinstance(step, Fetch) else nests.buffers(step)

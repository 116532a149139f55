"""Add to a trace what only the reports need. Neither changes the code that is generated."""

from collections.abc import Callable
from typing import Any

from pypto.frontend.recording.paths import user_frame
from pypto.ir import tile as ir
from pypto.language import options, trace
from pypto.language.cells import Cell
from pypto.language.tensor import Tensor


class Labelled(ir.Position):
    label: str


class Labeller:
    """Attaches the semantic label in force to the nodes that each operation makes."""

    interprets = False

    def call(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        now, label = trace.active(), options.option("hint", "semantic_label")
        nodes = now.builder.block.nodes if now and label else []
        count, result = len(nodes), function(*args, **kwargs)
        for node in ir.walk(nodes[count:]):
            if node.position:
                node.position = position = Labelled(*node.position)
                position.label = label
        return result

    def finish(self, traced: Any) -> None:
        pass


class Namer:
    """Names the memory of each local tensor after the first variable that is seen to hold it."""

    interprets = False

    def __init__(self) -> None:
        self._names: dict[Cell, str] = {}

    def call(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        for name, value in user_frame().f_locals.items() if trace.active() else ():
            if isinstance(value, Tensor) and name.isidentifier() and value._handle._cell:
                self._names.setdefault(value._handle._cell, name)
        return function(*args, **kwargs)

    def finish(self, traced: Any) -> None:
        for cell, name in self._names.items():
            for buffer in (slot.storage.ref.buffer for slot in cell.slots.values()):
                buffer.name = name if buffer.name == "local" else buffer.name
        self._names.clear()

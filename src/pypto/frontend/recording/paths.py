"""Control flow without the source: a loop's body is run again for each path through it."""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from types import FrameType

from pypto.error import FeError
from pypto.frontend.recording.merging import Decision, Merger, Tracing, diverged
from pypto.frontend.recording.phis import Phis
from pypto.frontend.recording.places import Reported
from pypto.frontend.recording.survivors import Survivors
from pypto.frontend.recording.uncarried import Uncarried
from pypto.ir import scalar
from pypto.ir import tile as ir
from pypto.ir.builder import PACKAGE_DIR, Block, user_position
from pypto.ir.expr import Expr
from pypto.language.control import Form, Loop
from pypto.language.handle import Retypings

MAX_PATHS = 1024  # through one loop


@dataclass
class Path:
    block: Block
    script: list[bool]  # the outcomes to begin with; further ones are False
    decisions: list[Decision] = field(default_factory=list)
    known: dict[Expr, bool] = field(default_factory=dict)

    def successor(self) -> list[bool]:
        """The next script in order, or an empty one after the last."""
        outcomes = [decision.outcome for decision in self.decisions]
        while outcomes and outcomes[-1]:
            outcomes.pop()
        return [*outcomes[:-1], True] if outcomes else []


class Explorer(Form):
    def __init__(self) -> None:
        super().__init__()
        self._merger, self._phis = Merger(self), Phis()
        self._open_paths: list[Path] = []

    def passes(self, loop: Loop) -> Iterator[None]:
        uncarried = Uncarried(user_frame(), loop)
        for _ in self.explore(loop):
            yield
            uncarried.end_path()
        uncarried.end_loop()

    def explore(self, loop: Loop, reported: Collection[Reported] = ()) -> Iterator[None]:
        """Yields once for each path through the loop's body, and then merges the paths."""
        survivors, retypings = Survivors(self._phis, user_frame(), loop, reported), Retypings(self)
        loop.open()
        paths: list[Path] = []
        script: list[bool] = []
        while script or not paths:
            if len(paths) == MAX_PATHS:
                text = f"the conditions in this loop make more than the limit of {MAX_PATHS} paths"
                raise FeError(ValueError(f"{text}\nhelp: split the loop, or use @pypto.jit"))
            paths.append(path := Path(Block(loop.body), script))
            self.paths.add(self.open(path.block))
            self.here()
            self._open_paths.append(path)
            yield
            end = self.close(path.block)
            self._open_paths.pop()
            if len(path.decisions) < len(script):
                raise diverged(paths[-2].decisions[len(script) - 1].position)
            retypings.end_side(end)
            survivors.end_path(end, is_only=not path.decisions)
            script = path.successor()
        for repair in self.repairs.pop(loop.body, ()):
            repair()
        tracings = [Tracing(path.decisions, deque(path.block.nodes)) for path in paths]
        loop.body.nodes += self._merger.merge(tracings)
        loop.close()
        retypings.join(loop.body, loop.count)
        survivors.end_loop(self.here())
        if len(paths) > 1:
            self.forks.update(path.block for path in paths)

    @property
    def nesting(self) -> int:
        return self.depth + sum(len(path.decisions) - 1 for path in self._open_paths)

    @property
    def is_on_path(self) -> bool:
        """Whether a condition here can have the body of a loop run again."""
        return bool(self._open_paths) and self._open_paths[-1].block is self.block

    def begin_path_outside_loops(self) -> None:
        raise needs_loop()

    def decide(self, condition: Expr) -> bool:
        condition = scalar.truth(condition)
        if not self.is_on_path:
            if condition.value is not None:
                return condition.value != 0
            self.begin_path_outside_loops()
        path = self._open_paths[-1]
        spelling = self.spelling(condition, versions=True)
        # An inner loop may change what an outer one has read, so there the spelling is not enough.
        for candidate, key in [
            (path, spelling),
            *((outer, condition) for outer in self._open_paths),
        ]:
            if key in candidate.known:
                return candidate.known[key]
        self.check_nesting()
        outcome = len(path.decisions) < len(path.script) and path.script[len(path.decisions)]
        for key in (condition, spelling):
            path.known |= {key: outcome, 1 - key: not outcome}
        self.note(condition if outcome else 1 - condition, path.block)
        decision = Decision(self.visible(condition), outcome, position=user_position())
        path.decisions.append(self.builder.emit(decision))
        return outcome

    def finish(self, name: str) -> ir.Function:
        self._merger.gather_late_nodes()
        function = super().finish(name)
        function.body = self._merger.rename(function.body)
        return function


def needs_loop(*notes: str) -> FeError:
    lines = [
        "pypto.cond on a run-time value must be inside a loop",
        *(f"note: {note}" for note in notes),
        "help: put it in `for _ in pypto.loop(1):`",
    ]
    return FeError(RuntimeError("\n".join(lines)))


def user_frame() -> FrameType:
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(PACKAGE_DIR):
        frame = frame.f_back
    return frame

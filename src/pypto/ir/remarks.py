"""What the compiler decided, for tools to show. Unless one listens, nothing is kept."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Literal, NamedTuple

from pypto.ir.tile import Position

Kind = Literal[
    "pass",  # its name and its result
    "tiles",  # how many iterations of a loop have become one, and along which axes of its products
    "cut",  # the length of the parts into which a loop cuts whole tensors
    "copied",  # a strided parameter that this line reshapes as only a contiguous copy allows
    "nest",  # the tiles that are computed in one loop nest
    "loop",  # why the iterations must run in order, or None
    "threads",  # a loop of the final program, and how many iterations are worth sharing out
    "technique",  # the name of one that the code uses, and that no node shows
]


class Remark(NamedTuple):
    kind: Kind
    position: Position | None
    detail: Any


_heard: ContextVar[list[Remark] | None] = ContextVar("remarks", default=None)


def note(kind: Kind, position: Position | None, detail: object) -> None:
    if (heard := _heard.get()) is not None:
        heard.append(Remark(kind, position, detail))


@contextmanager
def listening() -> Iterator[list[Remark]]:
    heard: list[Remark] = []
    token = _heard.set(heard)
    try:
        yield heard
    finally:
        _heard.reset(token)

"""The user's words for parts of a program. Reports use them, and the code never depends on them.

Every trace notes them, since a tool may ask about a kernel long after it was compiled.
"""

import sys
import traceback

from pypto.error import is_users_frame
from pypto.ir.tile import Position
from pypto.language import options


class Labelled(Position):
    label: str


def labelled(position: Position | None) -> Position | None:
    """With the label that `set_semantic_label` has put in force, if any."""
    if not (position and (label := options.settings().get(("hint", "semantic_label")))):
        return position
    made = Labelled(*position)
    made.label = label
    return made


def variable_of(cell: object) -> str:
    """The variable that holds a cell in the user's current function, if any."""
    from pypto.language.tensor import Tensor

    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()) if is_users_frame(frame))
    for name, value in list(frame.f_locals.items()) if (frame := next(frames, None)) else ():
        if type(value) is Tensor and value._handle._cell is cell and name.isidentifier():
            return name
    return ""

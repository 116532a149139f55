"""What the body of a `for` statement reads and assigns, as far as its bytecode shows.

A place is known by its label: `name`, `.attribute`, or either of those with a constant `[key]`.
"""

from __future__ import annotations

import dis
import functools
import itertools
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from types import CodeType
from typing import NamedTuple

_ACCESS = re.compile("(LOAD|STORE)_(FAST|DEREF|CLOSURE|GLOBAL|NAME|ATTR|METHOD)")
_CONSTANTS = "LOAD_CONST", "LOAD_SMALL_INT"
_NO_WAY_ON = "JUMP", "RAISE", "RERAISE", "RETURN"


class _Access(NamedTuple):
    label: str
    is_store: bool


class Body:
    def __init__(self, instructions: Sequence[dis.Instruction], exits: dict[int, int]) -> None:
        self._exits = exits  # where each loop ends, by the offset at which it begins
        self._steps = [
            (x, list(_accesses(x, instructions[k + 1 : k + 3]))) for k, x in enumerate(instructions)
        ]
        accesses = [access for _, found in self._steps for access in found]
        self.names = {label.partition("[")[0] for label, _ in accesses}
        self.assigned = {label for label, is_store in accesses if is_store}

    def updating_line(self, label: str) -> int | None:
        """The line that assigns a place, on a path that has read its value from before the trip."""
        # A path that has not assigned the place yet is a flag: whether it has read it.
        paths, arriving = {False}, defaultdict[int, set[bool]](set)
        whole = label.partition("[")[0]
        for x, accesses in self._steps:
            paths |= arriving.pop(x.offset, set())
            for other, is_store in accesses if paths else ():
                if not is_store and other in (label, whole):
                    paths = {True}
                elif is_store and other in (label, f"{whole}[]" if label != whole else label):
                    if True in paths:
                        return x.positions.lineno if x.positions else None
                    paths = set() if other == label else paths
            if "JUMP" in x.opname:  # An inner loop is taken to run once.
                is_back = x.argval < x.offset
                arriving[self._exits.get(x.argval, -1) if is_back else x.argval] |= paths
            if x.opname.startswith(_NO_WAY_ON) and "_IF_" not in x.opname:
                paths = set()
        return None


def _accesses(x: dis.Instruction, following: Sequence[dis.Instruction]) -> Iterator[_Access]:
    key, use = (*following, x, x)[:2]
    names = x.argval if isinstance(x.argval, tuple) else [x.argval]
    for (verb, kind), name in zip(_ACCESS.findall(x.opname), names):
        label = f".{name}" if kind in ("ATTR", "METHOD") else name
        is_constant = key.opname in _CONSTANTS
        if verb == "STORE" or name != names[-1]:
            yield _Access(label, verb == "STORE")
        elif use.opname == "STORE_SUBSCR":
            yield _Access(f"{label}[{key.argval!r}]" if is_constant else f"{label}[]", True)
        elif is_constant and use.opname == "BINARY_SUBSCR":
            yield _Access(f"{label}[{key.argval!r}]", False)
        elif not (key.opname.endswith("_NONE") or use.opname == "IS_OP"):  # These read no value.
            yield _Access(label, False)
            if use.opname == "COPY":  # This is how `label[key] += ...` begins.
                yield _Access(f"{label}[{key.argval!r}]" if is_constant else f"{label}[]", True)


@functools.lru_cache(maxsize=16)
def _instructions(code: CodeType) -> tuple[list[dis.Instruction], dict[int, int]]:
    found = list(dis.get_instructions(code))
    exits = {x.offset: x.argval for x in found if x.opname == "FOR_ITER"}
    for x, following in reversed(list(itertools.pairwise(found))):
        if x.opname == "EXTENDED_ARG" and following.offset in exits:
            exits[x.offset] = exits[following.offset]
    return [x for x in found if x.opname != "EXTENDED_ARG" or x.is_jump_target], exits


@functools.lru_cache(maxsize=256)
def body_at(code: CodeType, offset: int) -> Body:
    """The body of the `for` statement at an offset. It is empty if something else is there."""
    found, exits = _instructions(code)
    return Body([x for x in found if offset < x.offset < exits.get(offset, 0)], exits)

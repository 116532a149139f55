"""The marks of buffers, and the faults of reading and writing them."""

from __future__ import annotations

import enum
import functools
import math
from collections.abc import Sequence

import numpy as np

from pypto.backends.interpreter import values
from pypto.backends.interpreter.machine import Machine
from pypto.ir import tile as ir
from pypto.ir.types import Array
from pypto.tools.checker import marks
from pypto.tools.checker.faults import Faults
from pypto.tools.checker.marks import CLEAN, FIRST_FAULT, NOTHING, PADDING, UNWRITTEN, Marks
from pypto.tools.checker.outputs import Outputs
from pypto.tools.checker.program import Program
from pypto.tools.checker.races import Place, Races, same_memory
from pypto.tools.checker.sites import op_of
from pypto.tools.checker.subscripts import Axes

_TAIL_ADVICE = "narrow the tail with a view that has a valid_shape: Ascend does not clip"


class Source(enum.IntEnum):
    """What a tile is made of, which tells whether dropping part of it loses anything."""

    CONSTANT = 0
    DATA = 1
    FILLED = 2  # data, and the values that an operation has put round them
    PADDED = 3  # a tail that has lost its valid shape


class Memory:
    def __init__(
        self, program: Program, machine: Machine, faults: Faults, data: Sequence[Array]
    ) -> None:
        self._program, self._machine, self._faults = program, machine, faults
        self._same = same_memory(program, data)
        self.races = Races(program, faults, self._same)
        self.outputs = Outputs(program, machine, faults)
        # Flat. A parameter has marks only once they can matter, and a clean variable has None.
        self._marks: dict[ir.Buffer, Marks] = dict.fromkeys(program.parameters)
        self._sources = {
            b: Source.PADDED if b in program.padded else Source.DATA for b in self._same
        }
        self._dirty: set[ir.Buffer] = set()  # the parameters that a fault has been stored in
        self._results = [
            buffer
            for buffer in dict.fromkeys(self._same.values())
            if self.outputs.is_whole_result([b for b in self._same if self._same[b] is buffer])
        ]
        for buffer in self._results:
            self._marks[buffer] = np.zeros(machine.buffers[buffer].size, np.int32)

    def _shadow(self, buffer: ir.Buffer, shape: Sequence[int]) -> Array:
        if (flat := self._marks.get(buffer)) is None:
            size, is_clean = self._machine.buffers[buffer].size, buffer in self._marks
            make = np.ones if is_clean and buffer not in self._same else np.zeros
            flat = self._marks[buffer] = make(size, np.int32)
        return flat[: math.prod(shape)].reshape(shape)

    def finish(self) -> None:
        for buffer, pending in self._program.unused.items():
            is_alone = sum(first is self._same[buffer] for first in self._same.values()) == 1
            if is_alone and self._machine.buffers[buffer].size:
                self._faults.report._add(*pending)
        for buffer in self._program.parameters:
            if (flat := self._marks[buffer]) is not None:
                self.outputs.report_faults(buffer, flat)
                if buffer in self._results:
                    self.outputs.report_holes(buffer, flat)

    # Faults that tiles share

    def outside(
        self,
        node: ir.Tile,
        name: str,
        whole: Sequence[int],
        offsets: Sequence[int],
        box: Sequence[int],
    ) -> np.int32:
        """Warns of a box that sticks out of a tensor."""
        text = f"{name}{marks.subscript(offsets, box)} is read, but its shape is {list(whole)}"
        finding, advice = "view-out-of-bounds", "check the offsets, and narrow the valid_shape"
        if any(isinstance(user, ir.Extract) for user in self._program.users[node]):
            finding, advice = "index-out-of-bounds", "check the index, or clamp it with .min()"
        fault = self._faults.new(finding, node, text, advice)
        self._faults.tell(fault, "warning")
        return fault

    def stray_index(
        self, node: ir.Node, name: str, whole: Sequence[int], indices: Sequence[Array], stray: Array
    ) -> np.int32:
        first = [int(index[stray][0]) for index in indices]
        text = f"{op_of(node)} addresses {name}{first}, but its shape is {list(whole)}"
        advice = "check the indices, or narrow their valid shape"
        return self._faults.new("index-out-of-bounds", node, text, advice)

    # Reading

    def load(self, node: ir.Load, valid: tuple[int, ...]) -> tuple[Marks, Source]:
        buffer, ints = node.ref.buffer, self._machine.ints
        source, name = self._sources.get(buffer, Source.CONSTANT), self._program.subscripted(buffer)
        if not self._program.users[node]:
            return None, source
        shape, offsets = ints(node.ref.shape), ints(node.offsets)
        if 0 in valid:
            sizes = marks.sizes(node, valid)
            if op_of(node) == "view" and marks.sticks_out(
                shape, offsets, [min(n, 1) for n in sizes]
            ):
                self.outside(node, name, shape, offsets, sizes)
            return None, Source.PADDED
        there, here = values.overlap(shape, offsets, valid)
        place = Place(buffer, shape, there)
        found = self._read(node, place)
        size = self._machine.buffers[buffer].size
        if self.races.loops and (raced := self.races.read(node, place, size)):
            found = np.where(*raced, marks.dense(found, raced[0].shape))
        if marks.sticks_out(shape, offsets, valid):
            fault = self.outside(node, name, shape, offsets, valid) if op_of(node) else CLEAN
            whole = np.full(valid, fault, np.int32)
            whole[here] = CLEAN if found is None else found
            return whole, Source.PADDED
        return found, source

    def _read(self, node: ir.Node, place: Place) -> Marks:
        """The marks of some elements, with a fault for those that hold nothing."""
        buffer = self._same.get(place.buffer, place.buffer)
        is_parameter = buffer in self._same
        if buffer not in self._dirty if is_parameter else self._marks.get(buffer, ()) is None:
            return None
        found: Array = (shadow := self._shadow(buffer, place.shape))[place.key]
        if is_parameter:
            return np.maximum(found, CLEAN)
        if not found.size or found.min() == CLEAN == found.max():
            return None
        found = np.where(found == NOTHING, np.int32(UNWRITTEN), found)
        if not op_of(node):
            return found
        name = self._program.subscripted(buffer)
        if (blank := found == UNWRITTEN).any():
            text = f"{place.describe(name, blank)} is read, but was never written"
            advice = (
                "pypto.tensor does not initialise: use pypto.zeros, or write these elements first"
            )
            found[blank] = fault = self._faults.new("read-before-write", node, text, advice)
            if blank.all() and not shadow.any():
                self._faults.tell(fault, "error" if self._program.is_for_ascend else "warning")
        if (padding := found == PADDING).any():
            text = f"{place.describe(name, padding)} is read, but is padding of the value it holds"
            advice = "keep the view's valid_shape within that of its source"
            found[padding] = self._faults.new("padding-read", node, text, advice)
        return found

    # Writing. Each is called before the data changes.

    def declare(self, node: ir.Declare) -> None:
        self._marks.pop(node.ref.buffer, None)
        self._sources.pop(node.ref.buffer, None)
        self.races.forget(node)

    def receive(self, buffer: ir.Buffer) -> None:
        """The host has filled a local."""
        self._marks[buffer], self._sources[buffer] = None, Source.DATA

    def assign(self, node: ir.Assign, found: Marks, source: Source) -> None:
        buffer, valid, shape = (
            node.ref.buffer,
            self._machine.tiles[node.value].shape,
            node.value.shape,
        )
        if valid != shape:
            whole = np.full(shape, PADDING, np.int32)
            whole[tuple(map(slice, valid))] = CLEAN if found is None else found
            found = whole
        self._marks[buffer] = None if found is None else found.flatten()
        self._sources[buffer] = source
        if self.races.loops:
            self.races.replace(node, math.prod(shape))

    def store(self, node: ir.Store, found: Marks, source: Source) -> None:
        buffer, data = node.ref.buffer, self._machine.tiles[node.value]
        if not data.size:
            return
        shape, offsets = self._machine.array(node.ref).shape, self._machine.ints(node.offsets)
        there, here = values.overlap(shape, offsets, data.shape)
        if op_of(node) and marks.sticks_out(shape, offsets, data.shape):
            self._overhang(node, marks.dense(found, data.shape), here, source)
        if buffer not in self._same:
            self._sources[buffer] = max(source, self._sources.get(buffer, source))
        self._put(
            node, Place(buffer, shape, there), data[here], None if found is None else found[here]
        )

    def store_padding(self, node: ir.Store, longer: Axes) -> None:
        """Marks what a store would overwrite on Ascend, where some axes of its value are full."""
        valid, fault = self._machine.tiles[node.value].shape, min(longer.values())
        box = [node.value.shape[k] if k in longer else n for k, n in enumerate(valid)]
        shape, offsets = map(self._machine.ints, (node.ref.shape, node.offsets))
        if marks.sticks_out(shape, offsets, box):
            where = self._program.subscripted(node.ref.buffer) + marks.subscript(offsets, box)
            text = f"Ascend writes {where} here, but its shape is {list(shape)}"
            self._faults.tell(fault, "warning", (node.position, text))
        there, here = values.overlap(shape, offsets, box)
        is_padding = ~values.window(np.ones(valid, bool), [0] * len(box), box)[here]
        if is_padding.any():
            buffer = self._same.get(node.ref.buffer, node.ref.buffer)
            self._shadow(buffer, shape)[there][is_padding] = fault
            self._reaches(node, buffer, np.array([fault]))

    def _overhang(self, node: ir.Store, found: Array, here: values.Slices, source: Source) -> None:
        shape, offsets = map(self._machine.ints, (node.ref.shape, node.offsets))
        dropped = found == CLEAN
        dropped[here] = False
        is_astray = min(offsets) < 0 or (not found[here].size and source is Source.CONSTANT)
        # Real kernels let padding overhang, and the constants that clear a tail. A tile that was
        # filled on purpose is a result, and past a parameter it lands in the caller's memory.
        trespasses = source is Source.FILLED and node.ref.buffer in self._same
        loses = is_astray or source is Source.DATA
        is_error = dropped.any() and (loses or trespasses)
        where = self._program.subscripted(node.ref.buffer) + marks.subscript(offsets, found.shape)
        self._faults.report._add(
            "store-out-of-bounds",
            "error" if is_error else "warning",
            node.position,
            f"{where} is written, but its shape is {list(shape)}{self._faults.where()}",
            "check the offsets" if loses and is_error else _TAIL_ADVICE,
        )

    def scatter(self, node: ir.Scatter, found: Sequence[Marks]) -> None:
        machine, tiles = self._machine, ir.inputs(node)
        shape, valid = machine.array(node.ref).shape, machine.ints(node.valid)
        if 0 in valid:
            return
        inputs = [machine.tiles[x] for x in tiles]
        data, *indices = values.stretched(tiles, inputs, node.shape, valid)
        inside, _ = values.addresses(shape, indices)
        worst: Marks = None
        if any(m is not None for m in found) or marks.stretches_past(
            tiles, inputs, node.shape, valid
        ):
            shadows = [marks.dense(m, x.shape) for m, x in zip(found, inputs)]
            shadows = values.stretched(tiles, shadows, node.shape, valid)
            worst = functools.reduce(np.maximum, shadows)
            if (padding := (functools.reduce(np.minimum, shadows) == NOTHING) & inside).any():
                text = f"{op_of(node)} writes padding: its index is valid where its source is not"
                advice = "give the index the valid shape of the source"
                worst = np.where(
                    padding, self._faults.new("padding-read", node, text, advice), worst
                )
        # A negative row tells `scatter_update` to skip it.
        stray = ~inside & (indices[0] >= 0) if op_of(node) == "scatter_update" else ~inside
        name = self._program.names.get(node.ref.buffer) or getattr(node.position, "subject", "")
        if node.ref.buffer in self._program.packed:
            # A negative column skips a code that lies in the other nibble.
            stray, name = stray & (indices[-1] >= 0), self._program.subscripted(node.ref.buffer)
        if stray.any():
            self._faults.tell(self.stray_index(node, name, shape, indices, stray), "error")
        place = Place(node.ref.buffer, shape, tuple(index[inside] for index in indices))
        self._put(node, place, data[inside], None if worst is None else worst[inside])

    def _reaches(self, node: ir.Store | ir.Scatter, buffer: ir.Buffer, found: Array) -> None:
        if buffer in self._same and found.max(initial=0) >= FIRST_FAULT:
            self._dirty.add(buffer)
            self.outputs.stored(node, buffer, found)

    def _put(self, node: ir.Store | ir.Scatter, place: Place, data: Array, found: Marks) -> None:
        buffer = self._same.get(place.buffer, place.buffer)
        if self.races.loops:
            self.races.write(node, place, self._machine.buffers[place.buffer], data)
        if node.combine and (old := self._read(node, place)) is not None:
            found = old if found is None else np.maximum(old, found)
        if found is not None:
            self._reaches(node, buffer, found)
        if found is None and self._marks.get(buffer, ()) is None:
            return
        shadow = self._shadow(buffer, place.shape)
        if found is not None and node.combine and isinstance(node, ir.Scatter):
            np.maximum.at(shadow, place.key, found)  # a place may come up more than once
        else:
            shadow[place.key] = CLEAN if found is None else found

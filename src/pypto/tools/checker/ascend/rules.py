"""Sends each call of a kernel to the rules that concern it, and applies those about loops."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from pypto.compat.releases import ALL, ONLY_0_2_0
from pypto.ir import tile as ir
from pypto.ir.expr import Expr
from pypto.language.dtypes import DataType
from pypto.language.enums import TileOpFormat
from pypto.language.ops.operands import FP4
from pypto.language.options import option
from pypto.language.tensor import Tensor
from pypto.tools.checker.ascend import dtypes, gradients, matrix, operations, vector
from pypto.tools.checker.ascend.chips import Chip
from pypto.tools.checker.ascend.problems import (
    BLOCK,
    FROM_9_1_0,
    MAX_ELEMENTS,
    Problems,
    is_static,
    item_size,
    known_valid,
    short,
)
from pypto.tools.checker.calls import Call
from pypto.tools.checker.findings import Note
from pypto.tools.checker.sites import Site
from pypto.tools.checker.verdicts import Placed, Problem

_MATRIX = ("matmul", "scaled_mm", "transposed_batchmatmul")
# These need no vector tile.
MOVES = ("view", "assemble", "atomic_add", "move", "reshape", "unsqueeze", "read", "write")
_OTHERS = ("conv", "gather_in_l1", "nop")


@dataclass
class _Loop:
    call: Call
    viewed: dict[int, Site] = field(default_factory=dict)  # the locals that its body has viewed
    has_inner: bool = False


class Ascend:
    """For one trace of a kernel. `found` has the problems of every release."""

    def __init__(self, chip: Chip) -> None:
        self.found: list[Placed] = []
        self._chip = chip
        self._loops: list[_Loop] = []
        self._made_by: dict[int, Call] = {}
        self._edges: set[Expr] = set()  # the tests for a first or last iteration

    def _tell(self, site: Site, problem: Problem, *notes: Note) -> None:
        self.found.append((site, problem._replace(notes=problem.notes + notes)))

    def see(self, call: Call) -> None:
        if call.op in ("is_loop_begin", "is_loop_end"):
            self._edges |= {call.result._expr, 1 - call.result._expr}
            return
        if not (call.operands or call.results):  # every other rule is about tensors
            return
        for problem in self._problems(call):
            self._tell(call.site, problem)
        if self._loops:
            self._check_cycle(call, self._loops[-1])
        for result in call.results:
            self._made_by.setdefault(result.id, call)

    def _problems(self, call: Call) -> Problems:
        yield from _sizes(call)
        if call.op in _MATRIX:
            makers = {x.id: self._made_by.get(x.id) for x in call.operands}
            reshaped = {k for k, maker in makers.items() if maker and maker.op == "reshape"}
            yield from matrix.problems(call, self._chip, reshaped)
        elif call.op in MOVES:
            yield from self._move_problems(call)
        elif call.op in gradients.OPERATIONS:
            yield from dtypes.problems(call, self._chip)
            yield from gradients.problems(call, self._chip)
        elif call.op not in _OTHERS:
            yield from dtypes.problems(call, self._chip)
            yield from vector.problems(call, self._chip)
            source = self._made_by.get(call.operands[0].id) if call.operands else None
            yield from operations.problems(call, source)

    def _move_problems(self, call: Call) -> Problems:
        op, arguments = call.op, call.arguments
        first = call.operands[0]
        maker = self._made_by.get(first.id)
        is_view = maker is not None and maker.op == "view"
        if op == "read" and not call.results:
            yield from _element(first)
        if op == "reshape" and arguments["inplace"] and is_view:
            text = "this reshapes a view in place, which Ascend may get wrong"
            advice = "reshape the source in place and view that, or drop inplace=True"
            yield Problem("ascend-inplace-view", text, advice, "warning")
        copies = (
            (op == "view" and arguments["dtype"] is not None)
            or (op == "assemble" and isinstance(next(iter(arguments["args"]), []), list | tuple))
            or (op == "reshape" and is_view and not arguments["inplace"] and _is_partial(first))
            or (op == "read" and any(x.dim < first.dim and _is_partial(x) for x in call.results))
        )
        if copies and (tile := option("hint", "vec_tile_shapes")):
            yield from vector.alignment(op, tile, first.dtype, "error")

    def _check_cycle(self, call: Call, loop: _Loop) -> None:
        if call.op == "view" and not call.operands[0]._handle.is_parameter:
            loop.viewed.setdefault(call.operands[0].id, call.site)
        elif call.op == "assemble" and call.operands:
            target = call.target
            if target is not None and (view := loop.viewed.get(target.id)):
                name = view.subject or "a local"
                text = f"{name} is viewed and then assembled into in one loop body, making a cycle"
                problem = Problem("ascend-cycle", text, "assemble into another local", "warning")
                self._tell(call.site, problem, (view, "it is viewed here"))

    # Loops

    def open_loop(self, call: Call) -> None:
        name = call.arguments["idx_name"]
        for outer in self._loops:
            outer.has_inner = True
            note = outer.call.site, "the outer loop is here"
            if call.arguments["parallel"] and outer.call.arguments["parallel"]:
                text = "this parallel loop is inside another"
                advice = "keep parallel=True on one"
                problem = Problem("ascend-nested-parallel", text, advice, releases=FROM_9_1_0)
                if option("runtime", "device_sched_parallelism") == 1:
                    text += ", which matters once device_sched_parallelism is above 1"
                    problem = problem._replace(message=text, severity="warning")
                self._tell(call.site, problem, note)
            if name and name == outer.call.arguments["idx_name"]:
                text = f"nested loops share the idx_name {name!r}"
                self._tell(call.site, Problem("ascend-index-name", text, "rename one"), note)
        self._loops.append(_Loop(call))

    def close_loop(self, nodes: Sequence[ir.For]) -> None:
        loop = self._loops.pop()
        call = loop.call
        given = call.arguments.get("unroll_list") or call.arguments["hints"].get("unroll_list")
        factor = max(given) if isinstance(given, list | tuple | set) and given else 1
        if not isinstance(factor, int) or factor < 2:
            return
        if loop.has_inner and call.op == "loop":
            text = "unroll_list is on a loop that is not the innermost"
            self._tell(call.site, Problem("ascend-unroll", text, "move it inward", "warning"))
        branches = {
            node.position
            for chunk in nodes
            for node in ir.walk(chunk.body)
            if isinstance(node, ir.If) and node.condition not in self._edges
        }
        if branches and call.op == "loop":
            count = len(branches)
            text = f"{count} condition(s) unrolled {factor} times make 2^{count * factor} paths"
            advice = "unroll less, or test only is_loop_begin and is_loop_end"
            self._tell(call.site, Problem("ascend-unroll", text, advice, "warning"))


def _element(x: Tensor) -> Problems:
    if x.dim > 4:
        text = f"an element is read from {x.dim} axes, and Ascend takes up to 4"
        yield Problem("ascend-rank", text, "read it through an in-place reshape")
    if x.dtype is not DataType.DT_INT32:
        what, releases = ("a parameter", ONLY_0_2_0) if x._handle.is_parameter else ("a tile", ALL)
        text = f"an element cannot be read from {what} of {short(x.dtype)}"
        yield Problem("ascend-dtype", text, "make it INT32", releases=releases)


def _is_partial(view: Tensor) -> bool:
    return known_valid(view) != view.shape


def _sizes(call: Call) -> Problems:
    for tensor in (*call.operands, *call.results):
        shape, dtype = tensor._handle.type.shape, tensor._handle.type.dtype
        if not shape:
            continue
        count = math.prod(tensor.shape) if is_static(tensor) else 1
        # A larger tensor may lie in global memory, as long as only parts of it are moved.
        is_whole = call.op not in MOVES or any(tensor is x for x in call.results)
        if count == 0 or (is_whole and count > MAX_ELEMENTS):
            text = f"a tensor of shape {tensor.shape} has {count} elements"
            yield Problem("ascend-size", text, f"Ascend takes 1 to {MAX_ELEMENTS}")
        last = shape[-1].value
        if last is not None and tensor.format is TileOpFormat.TILEOP_NZ:
            if (size := last * item_size(dtype)) % BLOCK:
                text = f"the last axis of an NZ tensor is {size:g} B, no multiple of {BLOCK} B"
                yield Problem(
                    "ascend-nz", text, f"make it a multiple of {BLOCK / item_size(dtype):g}"
                )
        elif last is not None and dtype in FP4 and last % 2:
            text = f"the last axis of an FP4 tensor is {last}, which is odd"
            yield Problem("ascend-size", text, "make it even")

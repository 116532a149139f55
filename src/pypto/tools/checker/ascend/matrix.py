"""The rules of matrix products and their cube tiles."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from pypto.compat.releases import TO_0_2_0
from pypto.language.dtypes import DataType
from pypto.language.enums import TileOpFormat
from pypto.language.ops import epilogue
from pypto.language.ops.operands import MINIFLOATS
from pypto.language.options import option
from pypto.language.tensor import Tensor
from pypto.tools.checker.ascend.chips import Chip
from pypto.tools.checker.ascend.problems import (
    BLOCK,
    Problems,
    amount,
    item_size,
    known_valid,
    round_up,
    short,
    times,
)
from pypto.tools.checker.calls import Call
from pypto.tools.checker.verdicts import Problem

_SMALLER = "use a smaller cube tile"
_MAX_ROW = 65535


def problems(call: Call, chip: Chip, reshaped: Collection[int]) -> Problems:
    yield from _operands(call, chip, reshaped)
    yield from _old_limits(call)
    m, k, n, splits = option("hint", "cube_tile_shapes")
    if min(*m, *k, *n) <= 0:
        text = f"the cube tile is {m}, {k}, {n}" if any([*m, *k, *n]) else "no cube tile is set"
        advice = "call pypto.set_cube_tile_shapes with positive sizes first"
        yield Problem("ascend-no-tile", f"{text} for {call.op}", advice)
        return
    for name, (l0, *l1s) in zip("mkn", (m, k, n)):
        if l1 := next((size for size in l1s if size % l0), 0):
            text = f"the cube tile's {name} is {l0} in L0 and {l1} in L1"
            yield Problem("ascend-cube-tile", text, "make L1 a multiple of L0")
    yield from _alignment(call, m, k, n)
    yield from _capacity(call, chip, m, k, n)
    if splits:
        yield from _split(call)


def _operands(call: Call, chip: Chip, reshaped: Collection[int]) -> Problems:
    a, b = call.operands[:2]
    if a.dtype in MINIFLOATS and not chip.is_950:
        text = f"{call.op} does not take {short(a.dtype)} on {chip.name}"
        yield Problem("ascend-dtype", text, "it needs an Ascend 950")
    for x in a, b:
        if not _is_nz(x) and x.shape[-1] > _MAX_ROW:
            text = f"an ND operand's last axis is {x.shape[-1]}, above {_MAX_ROW}"
            yield Problem("ascend-matmul-operand", text, "cut it up with a pypto.loop")
        if _is_nz(x) and (x.dim > 2 or x.id in reshaped) and not option("hint", "matrix_size"):
            text = f"the NZ operand of shape {x.shape} is reshaped or batched"
            yield Problem("ascend-nz", text, "call pypto.set_matrix_size first", "warning")
    left = known_valid(a)[-2 if call.arguments.get("a_trans") else -1]
    right = known_valid(b)[-1 if call.arguments.get("b_trans") else -2]
    if None not in (left, right) and left != right:
        text = f"the valid K is {left} on the left and {right} on the right"
        yield Problem("ascend-matmul-operand", text, "give both the same valid_shape along K")


def _old_limits(call: Call) -> Problems:
    op, rank, (_, k, _) = call.op, call.result.dim, _sizes(call)
    breaches = []
    if rank > 2 and op == "scaled_mm":
        breaches.append((f"{op} does not take {rank} axes", "loop over the batch"))
    elif rank > 2 and epilogue.given(op, call.arguments.get("extend_params")):
        breaches.append((f"{op} of {rank} axes takes no extend_params", "apply them afterwards"))
    if op == "scaled_mm" and k % 64:
        breaches.append((f"K is {k}, and {op} needs a multiple of 64", "pad the operands"))
    for text, advice in breaches:
        yield Problem("ascend-operation", text, advice, releases=TO_0_2_0)


def _sizes(call: Call) -> tuple[int, int, int]:
    """M, K and N."""
    shape = call.result.shape
    m = shape[0 if call.op == "transposed_batchmatmul" else -2]
    return m, call.operands[0].shape[-2 if call.arguments.get("a_trans") else -1], shape[-1]


def _is_nz(x: Tensor) -> bool:
    return x.format is TileOpFormat.TILEOP_NZ


def _alignment(call: Call, m: Sequence[int], k: Sequence[int], n: Sequence[int]) -> Problems:
    size = item_size(call.operands[0].dtype)
    unit = max(16, int(BLOCK / size))  # 16 elements and 32 bytes
    for name, extents in zip("knm", (k, n, m)):
        if odd := next((extent for extent in extents if extent % unit), 0):
            is_fatal = name != "m" or bool(call.arguments.get("a_trans"))
            is_fatal |= _is_nz(call.operands[0]) and any(extent % 16 for extent in extents)
            text = (
                f"the cube tile's {name} is {odd}, or {times([odd, size])} B = {odd * size:g} B, "
                f"and must be a multiple of 16 elements and of {BLOCK} B"
            )
            advice = f"make it a multiple of {unit}"
            yield Problem("ascend-cube-alignment", text, advice, "error" if is_fatal else "warning")
    if call.op == "scaled_mm" and k[0] % 64:
        text = f"the cube tile's k is {k[0]} in L0, and scaled_mm needs a multiple of 64"
        yield Problem("ascend-cube-alignment", text, "make it a multiple of 64")


def _capacity(
    call: Call, chip: Chip, m: Sequence[int], k: Sequence[int], n: Sequence[int]
) -> Problems:
    a, b = (item_size(x.dtype) for x in call.operands[:2])
    # Ascend cuts each extent to the operand's size before it allocates the buffers.
    m, k, n = ([min(x, size) for x in axis] for axis, size in zip((m, k, n), _sizes(call)))
    (m0, m1), (k0, k1, k2), (n0, n1) = (
        [round_up(extent, 32 if a <= 1 else 16) for extent in axis] for axis in (m, k, n)
    )
    extras = epilogue.given(call.op, call.arguments.get("extend_params"))
    needs: list[tuple[str, Sequence[tuple[int, int, float]], int]] = [
        ("L0A buffer", [(m0, k0, a)], chip.l0a),
        ("L0B buffer", [(n0, k0, b)], chip.l0b),
        ("L0C buffer", [(m0, n0, 4)], chip.l0c),
        ("L1 buffer", [(m1, k1, a), (n1, k2, b)], chip.l1),
        ("bias table", [(1, n[0], 4)] * ("bias_tensor" in extras), chip.bias_table),
        ("fixpipe buffer", [(1, n[0], 8)] * ("scale_tensor" in extras), chip.fixpipe),
    ]
    texts = []
    for buffer, terms, limit in needs:
        if (total := sum(x * y * size for x, y, size in terms)) > limit:
            formula = " + ".join(f"{times(term)} B" for term in terms)
            texts.append(f"{formula} = {amount(total)} of the {amount(limit)} {buffer}")
    if texts:
        yield Problem("ascend-cube-overflow", f"this tile needs {', and '.join(texts)}", _SMALLER)


def _split(call: Call) -> Problems:
    extras = epilogue.given(call.op, call.arguments.get("extend_params"))
    relu = extras.get("relu_type", 0)
    obstacles = {
        f"a {short(call.result.dtype)} result": call.result.dtype
        not in (DataType.DT_FP32, DataType.DT_INT32),
        "a bias": "bias_tensor" in extras,
        "a scale": "scale_tensor" in extras or abs(extras.get("scale", 0)) > 1e-6,
        "a ReLU": getattr(relu, "value", relu) != 0,
        "a batched scaled_mm": call.op == "scaled_mm" and call.result.dim > 2,
    }
    if found := [what for what, holds in obstacles.items() if holds]:
        text = f"enable_split_k does not go with {' or '.join(found)}"
        problem = Problem("ascend-split-k", text, "turn it off, or apply that after the product")
        if option("hint", "split_k_by_position"):
            note = None, "it was set by the fourth argument, which up to 0.1.1 is a hint for loads"
            problem = problem._replace(severity="warning", notes=(note,))
        yield problem

"""The dtypes that each operation takes on Ascend. What follows `+` needs the 950."""

from __future__ import annotations

from pypto.language.dtypes import DataType
from pypto.language.enums import TopKAlgo
from pypto.tools.checker.ascend.chips import Chip
from pypto.tools.checker.ascend.problems import Problem, Problems, short
from pypto.tools.checker.calls import Call

_GROUPS = {
    "F": "FP16 BF16 FP32",
    "I": "INT16 INT32",
    "U": "UINT16 UINT32",
    "B": "INT8 UINT8",
    "L": "INT64 UINT64",
    "F8": "FP8 FP8E4M3 FP8E5M2 FP8E8M0 HF8",
    "F4": "FP4_E2M1X2 FP4_E1M2X2 FP4_E2M1 FP4_E1M2",
}
_OPERATIONS = {
    "F": "exp log log2 log10 log1p sqrt rsqrt reciprocal cbrt tan asin acos atan sinh cosh tanh "
    "asinh acosh atanh erf erfc sigmoid lrelu isnan fmod hypot atan2 expand_exp_dif prelu argmax "
    "argmin var cumprod softmax rms_norm",
    "F + INT8 I": "abs",
    "F I": "neg relu ceil floor trunc round expm1 mul div remainder copysign clip cumsum "
    "index_add_ub index_add__ub",
    "F I INT8": "sign signbit index_add index_add_",
    "F I B": "exp2 pow scatter scatter_",
    "FP16 FP32": "sin cos argsort axpy_",
    "F I U B L": "isfinite concat pack index_put_",
    "F I U B BOOL": "logical_not full zeros ones expand_clone",
    "I U B BOOL": "bitwise_not",
    "F I + B": "add sub where amax amin",
    "F INT32 B": "floor_div",
    "INT32": "ceil_div",
    "F I + U B": "maximum minimum",
    "I B": "gcd",
    "I U B": "bitwise_and bitwise_or bitwise_xor",
    "INT16 UINT16 + INT32 UINT32 B": "bitwise_left_shift bitwise_right_shift",
    "F I B BOOL": "logical_and",
    "FP16 FP32 + INT16": "eq ne lt le gt ge greater",
    "FP32 BF16 I": "sum",
    "FP32 I": "prod",
    "FP32": "topk",
    "INT8 I INT64": "one_hot",
    "F I U B + F8": "transpose",
    "F I U B L BOOL + F8": "permute",
    "F I U B": "pad fillpad",
    "F I INT8 + U": "triu tril",
    "F I U": "gathermask gather",
    "F I U B + BOOL F8": "index_select",
    "+ F I U B": "interleave deinterleave",
    "+ F": "uniform normal",
}
_TAKES = {op: spelling for spelling, ops in _OPERATIONS.items() for op in ops.split()}
_CASTS = {
    "FP32": "FP16 BF16 I INT64 + FP8 FP8E4M3 FP8E5M2 HF8",
    "FP16": "FP32 I B INT4 + HF8",
    "BF16": "FP32 INT32 + FP16 F4",
    "INT32": "FP32 FP16 INT16 INT64 + UINT8 UINT16",
    "INT16": "FP32 FP16 + INT32 UINT32 UINT8",
    "INT8": "FP16 + I",
    "UINT8": "FP16 + UINT16",
    "INT64": "FP32 INT32",
    "INT4": "FP16",
    "UINT32": "+ UINT8 UINT16 INT16",
    **dict.fromkeys(["FP8", "FP8E4M3", "FP8E5M2", "HF8"], "+ FP32"),
    **dict.fromkeys(_GROUPS["F4"].split(), "+ BF16"),
}


def _named(spelling: str, chip: Chip) -> list[str]:
    words = spelling.replace("+", "") if chip.is_950 else spelling.partition("+")[0]
    return [name for word in words.split() for name in _GROUPS.get(word, word).split()]


def problems(call: Call, chip: Chip) -> Problems:
    op, spelling = call.op, _TAKES.get(call.op)
    if op == "cast":
        yield from _cast(call[0].dtype, call.result.dtype, chip)
    elif op == "topk" and call.arguments["algo"] is TopKAlgo.RADIX_SELECT:
        op, spelling = "topk with RADIX_SELECT", "+ F I U B"
    elif op == "index_put_" and call.arguments["accumulate"]:
        op, spelling = "index_put_ with accumulate", "F I INT8"
    if spelling is None:
        return
    dtype = short((call.results if op == "where" else call.operands or call.results)[0].dtype)
    if not (allowed := _named(spelling, chip)):
        yield Problem("ascend-dtype", f"{chip.name} has no {op}", "it needs an Ascend 950")
    elif dtype not in allowed:
        text = f"{op} does not take {dtype} on {chip.name}"
        yield Problem("ascend-dtype", text, f"cast to one of {', '.join(allowed)}")


def _targets(source: str, chip: Chip) -> list[str]:
    listed = _named(_CASTS.get(source, ""), chip)
    return [name for name in listed if not (chip.is_950 and "INT4" in (source, name))]


def _cast(old: DataType, new: DataType, chip: Chip) -> Problems:
    source, target = short(old), short(new)
    direct = _targets(source, chip)
    if source == target or target in direct:
        return
    steps = [name for name in direct if target in _targets(name, chip)]
    advice = f"{source} goes to: {', '.join(direct) or 'nothing'}"
    if source == "BOOL":
        advice = "select numbers with pypto.where"
    elif steps:
        advice = f"cast by way of {steps[0]}"
    yield Problem("ascend-cast", f"{chip.name} has no cast from {source} to {target}", advice)

"""The dtypes that each operation takes on Ascend. What follows `+` needs the 950."""

from __future__ import annotations

from typing import NamedTuple

from pypto.compat.releases import ALL, FROM_0_3_0, TO_0_2_0, Release, Releases
from pypto.language.dtypes import DataType
from pypto.language.enums import TopKAlgo
from pypto.tools.checker.ascend.chips import Chip
from pypto.tools.checker.ascend.problems import FROM_9_1_0, Problems, short
from pypto.tools.checker.calls import Call
from pypto.tools.checker.verdicts import Problem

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
    "F I": "neg relu ceil floor trunc round expm1 mul remainder copysign clip cumsum "
    "index_add_ub index_add__ub",
    "F I INT8": "sign signbit index_add index_add_",
    "F I B": "exp2 pow scatter scatter_",
    "FP16 FP32": "sin cos digamma argsort axpy_",
    "FP16 BF16": "conv_backward_input conv_backward_filter",
    "F I U B L": "isfinite concat pack index_put_",
    "F I U B BOOL": "logical_not full zeros ones expand_clone",
    "I U B BOOL": "bitwise_not",
    "F I + B": "add sub where",
    "F INT32 B": "floor_div",
    "INT32": "ceil_div",
    "F I + U B": "maximum minimum",
    "I B": "gcd",
    "I U B": "bitwise_and bitwise_or bitwise_xor",
    "INT16 UINT16 + INT32 UINT32 B": "bitwise_left_shift bitwise_right_shift",
    "F I B BOOL": "logical_and",
    "FP32 I": "prod",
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


class _Takes(NamedTuple):
    documented: str
    releases: Releases = ALL
    tolerated: str = ""  # neither documented nor known to be refused


_ANY = " ".join(map(short, DataType))
_ONLY_9_1_0 = Releases(Release.V9_1_0, Release.V9_1_0)
_FROM_HEAD = Releases(first=Release.HEAD)
_BY_RELEASE = {
    "sum": [
        _Takes("FP32", TO_0_2_0, _ANY),
        _Takes("FP32 BF16 I", Releases(Release.V9_1_0, Release.HEAD)),
        _Takes("FP32 BF16 I + L", FROM_0_3_0),
    ],
    "amax amin": [_Takes("F", TO_0_2_0, _ANY), _Takes("F I + B", FROM_9_1_0)],
    "div": [_Takes("F", TO_0_2_0, "I U B L"), _Takes("F", _ONLY_9_1_0), _Takes("F I", _FROM_HEAD)],
    "eq ne lt le gt ge greater": [
        _Takes("F + INT16", TO_0_2_0),
        _Takes("FP16 FP32 + INT16", FROM_9_1_0, "BF16"),
    ],
    "topk": [_Takes("FP32", TO_0_2_0), _Takes("F", _ONLY_9_1_0), _Takes("FP32", _FROM_HEAD)],
}
_TAKES = {op: [_Takes(spelling)] for spelling, ops in _OPERATIONS.items() for op in ops.split()}
_TAKES |= {op: rows for ops, rows in _BY_RELEASE.items() for op in ops.split()}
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
    op, rows = call.op, _TAKES.get(call.op, [])
    if op == "cast":
        yield from _cast(call[0].dtype, call.result.dtype, chip)
    elif op == "topk" and call.arguments["algo"] is TopKAlgo.RADIX_SELECT:
        op, rows = "topk with RADIX_SELECT", [_Takes("+ F I U B")]
    elif op == "index_put_" and call.arguments["accumulate"]:
        op, rows = "index_put_ with accumulate", [_Takes("F I INT8")]
    dtype = short((call.results if op == "where" else call.operands or call.results)[0].dtype)
    for documented, releases, tolerated in rows:
        allowed = _named(documented, chip)
        advice = f"cast to one of {', '.join(allowed)}"
        if not allowed:
            yield Problem("ascend-dtype", f"{chip.name} has no {op}", "it needs an Ascend 950")
        elif dtype in allowed:
            continue
        elif dtype in _named(tolerated, chip):
            text = f"{op} is not documented for {dtype} on {chip.name}"
            yield Problem("ascend-dtype", text, advice, "warning", releases)
        else:
            text = f"{op} does not take {dtype} on {chip.name}"
            yield Problem("ascend-dtype", text, advice, "error", releases)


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

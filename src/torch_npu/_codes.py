"""The numbers by which operators name types, including those that torch lacks."""

from __future__ import annotations

import torch

__all__ = [
    "float4_e1m2fn_x2",
    "float4_e2m1fn_x2",
    "float8_e4m3fn",
    "float8_e5m2",
    "float8_e8m0fnu",
    "hifloat8",
    "int4",
]

int4, hifloat8 = 285, 290
float8_e5m2, float8_e4m3fn, float8_e8m0fnu = 291, 292, 293
float4_e2m1fn_x2, float4_e1m2fn_x2 = 296, 297

# An operator's function gets a torch dtype wherever there is one, and otherwise the number.
Code = torch.dtype | int

_TORCHS = {x for x in vars(torch).values() if isinstance(x, torch.dtype)}
_DTYPES: dict[Code | None, Code] = {
    # A schema's `int` receives a dtype as its place in torch's own list.
    **{torch.ops.aten.add.int(dtype, 0): dtype for dtype in _TORCHS},
    float8_e5m2: torch.float8_e5m2,
    float8_e4m3fn: torch.float8_e4m3fn,
    float8_e8m0fnu: torch.float8_e8m0fnu,
}


def decoded(code: Code | None) -> Code | None:
    return _DTYPES.get(code, code)

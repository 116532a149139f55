"""Moves numbers into and out of each dtype's bytes, without the compiler's help."""

import math
import re

import ml_dtypes
import numpy as np
import torch


def _hifloat8(code):
    if code == 0x80:
        return math.nan
    sign, digits = -1 if code & 0x80 else 1, f"{code & 0x7F:07b}"
    if digits == "1101111":
        return sign * math.inf
    if digits.startswith("0000"):
        return sign * 2.0 ** (int(digits, 2) - 23) if code else 0.0
    layouts = {"11(.)(...)(.)": 8, "10(.)(..)(..)": 4, "01(.)(.)(...)": 2, "001(.)()(...)": 1}
    for pattern, first in (layouts | {"0001()()(...)": 0}).items():
        if match := re.fullmatch(pattern, digits):
            negative, exponent, mantissa = match.groups()
            power = (first + int(exponent or "0", 2)) * (-1 if negative == "1" else 1)
            return sign * 2.0**power * (1 + int(mantissa, 2) / 2 ** len(mantissa))
    raise AssertionError(digits)


def _table(numpy_type, count):
    return np.arange(count, dtype=np.uint8).view(numpy_type).astype(np.float64)


# The number that each code stands for.
TABLES = {
    "FP8E4M3": _table(ml_dtypes.float8_e4m3fn, 256),
    "FP8E5M2": _table(ml_dtypes.float8_e5m2, 256),
    "FP8E8M0": _table(ml_dtypes.float8_e8m0fnu, 256),
    "HF8": np.array([_hifloat8(code) for code in range(256)]),
    "FP4_E2M1": _table(ml_dtypes.float4_e2m1fn, 16),
    "FP4_E1M2": np.array([sign * code / 4 for sign in (1.0, -1.0) for code in range(8)]),
    "INT4": np.array([*range(8), *range(-8, 0)], np.float64),
}
TABLES |= {f"{name}X2": TABLES[name] for name in ("FP4_E2M1", "FP4_E1M2")}

TORCH = {
    "FP32": torch.float32,
    "FP16": torch.float16,
    "BF16": torch.bfloat16,
    "DOUBLE": torch.float64,
    "BOOL": torch.bool,
    **{f"INT{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"UINT{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
}


def is_integer(dtype):
    return "INT" in dtype or dtype == "BOOL"


def to_bytes(numbers, dtype):
    """A coded dtype takes the code that is nearest to each number."""
    if dtype in TORCH:
        return numbers.to(TORCH[dtype]).flatten().clone().view(torch.uint8)
    table, flat = TABLES[dtype], numbers.double().numpy().reshape(-1, 1)
    with np.errstate(invalid="ignore"):
        distance = np.nan_to_num(np.abs(flat - table), nan=math.inf, posinf=math.inf)
    same = (flat == table) & (np.signbit(flat) == np.signbit(table))
    distance[same | (np.isnan(flat) & np.isnan(table))] = -1
    codes = torch.from_numpy(distance.argmin(1).astype(np.uint8))
    return codes[0::2] | codes[1::2] << 4 if len(table) == 16 else codes


def from_bytes(raw, dtype, shape):
    """Floats come as float64, and integers as int64."""
    if dtype in TORCH:
        numbers = raw.view(TORCH[dtype])
    else:
        nibbles = torch.stack([raw & 15, raw >> 4], -1)
        codes = nibbles if len(TABLES[dtype]) == 16 else raw
        numbers = torch.from_numpy(TABLES[dtype])[codes.long()]
    return numbers.reshape(shape).to(torch.int64 if is_integer(dtype) else torch.float64)


def held(numbers, dtype):
    """The numbers as `dtype` holds them."""
    return from_bytes(to_bytes(numbers, dtype), dtype, numbers.shape)

"""Random numbers, as pure functions of a key and a counter (Philox4x32-10)."""

from __future__ import annotations

import contextlib
import math
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING

from pypto.ir.types import Type
from pypto.language.dtypes import DataType, storage
from pypto.language.ops import operands as check
from pypto.language.ops.registry import operation
from pypto.language.ops.value import Value, alternate, iota, splat

if TYPE_CHECKING:
    from pypto.language.tensor import Tensor

_MANTISSAS = {DataType.DT_FP32: 23, DataType.DT_FP16: 10, DataType.DT_BF16: 7}
_MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
_KEY_STEPS = 0x9E3779B9, 0xBB67AE85
_ROUNDS = 10


def _halves(x: Value) -> tuple[Value, Value]:
    return x.to(Type.U32), (x >> 32).to(Type.U32)


def _philox(blocks: int, key: int, stream: int) -> list[Value]:
    """The four words of each block."""
    x0, x1 = _halves(iota(1, 0, blocks).to(Type.U64))
    x2, x3 = (splat(word, Type.U32, 1) for word in (stream, stream >> 32))
    k0, k1 = key, key >> 32
    for _ in range(_ROUNDS):
        (p_low, p_high), (r_low, r_high) = (
            _halves(x.to(Type.U64) * factor) for x, factor in zip((x0, x2), _MULTIPLIERS)
        )
        x0, x1, x2, x3 = r_high ^ x1 ^ k0, r_low, p_high ^ x3 ^ k1, p_low
        k0, k1 = k0 + _KEY_STEPS[0], k1 + _KEY_STEPS[1]
    return [x0, x1, x2, x3]


def _words(
    op: str, shape: object, key: object, counter: object, alg: object, dtype: DataType
) -> list[Value]:
    def ints(name: str, items: object, lengths: range, allowed: range | list[int]) -> list[int]:
        if isinstance(items, list | tuple) and len(items) in lengths:
            with contextlib.suppress(TypeError, ValueError):
                values = [operator.index(x) for x in items]
                if all(x in allowed for x in values):
                    return values
        raise check.value_error(f"{op} cannot take {items!r} as its {name}")

    sizes = ints("shape", shape, range(1, 5), range(2**40))
    (seed,) = ints("key", key, range(1, 2), range(2**64))
    if not isinstance(counter, list | tuple) or len(counter) != 2:
        raise check.value_error(f"{op} needs a counter of two ints, but got {counter!r}")
    (stream,) = ints("counter[1]", counter[1:], range(1, 2), range(2**64))
    ints("alg", alg, range(1, 2), [1, 3])
    if dtype not in list(_MANTISSAS):
        raise check.value_error(f"{op} gives FP32, FP16 or BF16, but not {dtype}")
    return _philox(-(-math.prod(sizes) // 4), seed, stream)


def _fraction(word: Value, bits: int) -> Value:
    return (word & (1 << bits) - 1).to(Type.I32).to(Type.F32) * 2.0**-bits


def _laid_out(lanes: Sequence[Value], shape: Sequence[int], dtype: DataType) -> Tensor:
    sizes = check.integers("shape", shape)
    flat = alternate(*lanes).window([math.prod(sizes)])
    return check.result(flat.reshape(sizes).to(storage(dtype)), dtype)


@operation
def uniform(
    shape: Sequence[int],
    key: Sequence[int],
    counter: Sequence[int],
    alg: Sequence[int],
    dtype: DataType,
) -> Tensor:
    """Numbers spread evenly over `[0, 1)`, the same ones for the same `key` and `counter[1]`."""
    words = _words("uniform", shape, key, counter, alg, dtype)
    return _laid_out([_fraction(word, _MANTISSAS[dtype]) for word in words], shape, dtype)


@operation
def normal(
    shape: Sequence[int],
    key: Sequence[int],
    counter: Sequence[int],
    alg: Sequence[int],
    dtype: DataType,
) -> Tensor:
    """Standard normal numbers, the same ones for the same `key` and `counter[1]`."""
    words = _words("normal", shape, key, counter, alg, dtype)
    fractions = [_fraction(word, _MANTISSAS[DataType.DT_FP32]) for word in words]
    lanes = []
    for u, v in (fractions[:2], fractions[2:]):
        radius, angle = (u.max(1e-7).map("log") * -2).map("sqrt"), v * math.tau
        lanes += [radius * angle.map("sin"), radius * angle.map("cos")]
    return _laid_out(lanes, shape, dtype)

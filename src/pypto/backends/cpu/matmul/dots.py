"""How each type multiplies on each target.

Every form is `total = dot(total, a, b)` on 32-bit lanes, where a lane of `a` and of `b` is a unit:
`group` neighbours along K. So the same kernels and packed layouts serve them all.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from pypto.backends.cpu.conversions import convert
from pypto.backends.cpu.loop import Value, fma
from pypto.backends.cpu.loop.builder import Cell
from pypto.backends.cpu.loop.values import Operand
from pypto.backends.cpu.target import Target
from pypto.ir.types import Type

_PAIR_PRODUCTS = {4: "sse2.pmadd.wd", 8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}
_UNSIGNED = {2: Type.U16, 4: Type.U32}


@dataclass(frozen=True)
class Dot:
    dtype: Type
    total: Type  # also the type in which units are loaded
    group: int
    step: Callable[[Value, Value, Value], Value]
    # The instruction wants B unsigned. It gets B + 128, and A's row sums take the excess back.
    biased: bool = False
    tiled: bool = False  # the matrix unit takes the place of `step`

    def accumulate(
        self,
        totals: Sequence[Sequence[Cell]],
        a: Sequence[Value],
        b: Value,
        width: int,
        units: Operand,
    ) -> None:
        """Adds to each row of totals the product of a packed row of A and B, `width` units wide."""
        r, lanes, vectors = b.routine, b.routine.target.lanes, len(totals[0])
        with r.loop(0, r.lift(units) * 4, 4) as at:
            starts = (b + 4 * lanes * number for number in range(vectors))
            right = [r.load(self.total, lanes, start, at * width) for start in starts]
            for row, cells in zip(a, totals):
                left = r.load(self.total, 1, row, at).splat(lanes)
                for total, vector in zip(cells, right):
                    total.value = self.step(total.value, left, vector)

    def members(self, x: Value, stored: Type) -> Value:
        """Elements of the type `stored`, as they stand in units."""
        if stored is self.dtype and stored.size * self.group == 4:
            return x
        if self.total is Type.I32:
            return x.to(Type.I16 if self.group == 2 else Type.I32)
        wide = convert(x, stored, Type.F32)
        return wide if self.group == 1 else (wide.bitcast(Type.U32) >> 16).to(Type.U16)

    def of_rows(self, rows: Sequence[Value], stored: Type) -> Value:
        """A vector of B's units, from `group` rows along N."""
        if stored is Type.I8 and self.total is Type.F32:
            return self._of_bytes([row.to(Type.I32) for row in rows])[0]
        parts = [self.members(row, stored) for row in rows]
        while len(parts) > 1:
            parts = [_zipped(a, b) for a, b in zip(parts[::2], parts[1::2])]
        return self.of_bits(parts[0])

    def of_word(self, word: Value, stored: Type) -> list[Value]:
        """B's units in the order of K, from I32 lanes that each hold neighbours along K."""
        if stored is self.dtype and stored.size * self.group == 4:
            return [self.of_bits(word)]
        if stored is Type.BF16:
            return [self.of_bits(word << 16), self.of_bits(word & 0xFFFF0000)]
        if stored is Type.F16:
            return [self.members((word >> shift).to(Type.U16), stored) for shift in (0, 16)]
        return self._of_bytes([word << 24 - 8 * byte >> 24 for byte in range(4)])

    def _of_bytes(self, elements: Sequence[Value]) -> list[Value]:
        """Units, from neighbours along K that each fill an I32 lane."""
        elements = [x.to(self.total).bitcast(Type.U32) for x in elements]
        if self.group == 1:
            return [self.of_bits(x) for x in elements]
        pairs = zip(elements[::2], elements[1::2])
        if self.total is Type.I32:
            return [self.of_bits(low & 0xFFFF | high << 16) for low, high in pairs]
        # A byte has so few digits that the lower half of its F32 is zero.
        return [self.of_bits(low >> 16 | high) for low, high in pairs]

    def of_bits(self, units: Value) -> Value:
        units = units.bitcast(self.total)
        return units ^ 0x80808080 if self.biased else units


def _zipped(a: Value, b: Value) -> Value:
    """Lanes twice as wide, with `a` in their lower halves."""
    picks = [lane + side * a.lanes for lane in range(a.lanes) for side in range(2)]
    return a.shuffle(picks, b).bitcast(_UNSIGNED[2 * a.dtype.size])


def choose(dtype: Type, target: Target) -> Dot:
    if dtype is Type.BF16 and target.has("amx-bf16"):
        return Dot(dtype, Type.F32, 2, bf16_dot, tiled=True)
    if dtype is Type.I8:
        if target.has("amx-int8"):
            return Dot(dtype, Type.I32, 4, byte_dot, tiled=True)
        if target.has("avx512vnni" if target.lanes == 16 else "avxvnni"):
            return Dot(dtype, Type.I32, 4, byte_dot, biased=True)
        if target.is_x86:
            return Dot(dtype, Type.I32, 2, pair_dot)
        return Dot(dtype, Type.I32, 1, lambda total, a, b: total + a * b)
    # Processors built for AMX run the BF16 dot product at a lower rate than plain FMA.
    if dtype is Type.BF16 and target.has("avx512bf16") and not target.cpu.endswith("rapids"):
        return Dot(dtype, Type.F32, 2, bf16_dot)
    return Dot(dtype, Type.F32, 1, lambda total, a, b: fma(a, b, total))


def _x86(name: str, model: Value, *args: Value) -> Value:
    return model.routine.instruction(f"llvm.x86.{name}", model.dtype, model.lanes, *args)


def byte_dot(total: Value, a: Value, b: Value) -> Value:
    name = f"avx512.vpdpbusd.{32 * total.lanes}"
    return _x86(name, total, total, b.bitcast(Type.I8), a.bitcast(Type.I8))


def pair_dot(total: Value, a: Value, b: Value) -> Value:
    return total + _x86(
        _PAIR_PRODUCTS[total.lanes], total, a.bitcast(Type.I16), b.bitcast(Type.I16)
    )


def bf16_dot(total: Value, a: Value, b: Value) -> Value:
    name = f"avx512bf16.dpbf16ps.{32 * total.lanes}"
    return _x86(name, total, total, a.bitcast(Type.BF16), b.bitcast(Type.BF16))

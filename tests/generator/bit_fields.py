"""Writes the many spellings by which kernels take codes out of integers."""

from typing import NamedTuple

_WIDTHS = {"UINT8": 8, "INT8": 8, "INT16": 16, "INT32": 32, "INT64": 64}


class Packing(NamedTuple):
    """Each integer holds `count` codes of so many `bits`."""

    dtype: str
    bits: int
    count: int

    @property
    def width(self):
        return _WIDTHS[self.dtype]

    @property
    def values(self):
        low = 0 if self.dtype == "UINT8" else -(2 ** (self.width - 1))
        return range(low, min(low + 2**self.width, 2**63 - 1))


PACKINGS = (
    *[Packing("UINT8", 4, 2)] * 6,
    *[Packing("INT32", 4, 8)] * 7,
    *[Packing("INT8", 4, 2), Packing("UINT8", 2, 4), Packing("INT32", 3, 10)] * 2,
    *[Packing("INT8", 2, 4), Packing("UINT8", 1, 8), Packing("UINT8", 3, 2)],
    *[Packing("INT16", 4, 4), Packing("INT16", 2, 8), Packing("INT16", 3, 5)],
    *[Packing("INT32", 2, 16), Packing("INT32", 8, 4), Packing("INT32", 4, 4)],
    Packing("INT64", 4, 16),
)


def by_shifts(writer, x, packing):
    """Gives an expression for each code of `x`, from the lowest up."""
    (dtype, bits, count), width = packing, packing.width
    starts = range(0, bits * count, bits)
    if dtype != "UINT8" and writer.chance(0.25):
        raised = (f"p.bitwise_left_shift({x}, {width - bits - k})" for k in starts)
        return [f"p.bitwise_right_shift({part}, {width - bits})" for part in raised]
    parts = [f"p.bitwise_right_shift({x}, {k})" if k else x for k in starts]
    codes = [f"p.bitwise_and({part}, {2**bits - 1})" for part in parts]
    # The highest code needs no mask, and keeps its sign without one.
    return [*codes[:-1], parts[-1]] if bits * count == width and writer.chance(0.5) else codes


def by_arithmetic(writer, x, bits, count):
    """The same for bytes, with their type. Some spellings only come close to being bit fields."""
    dtype, base = writer.pick("FP32", "FP32", "FP16", "INT16", "INT32"), 2**bits
    quotients = [f"p.floor_div({{}}, {base})"]
    if dtype.startswith("FP"):
        mode = writer.pick("FLOOR", "FLOOR", "TRUNC", "CEIL", "RINT", "ROUND")
        quotients += [
            f"p.floor({{}} / {base})",
            f"p.floor({{}} * {1 / base})",
            f"p.trunc({{}} / {base})",
            f"p.round(({{}} - {(base - 1) / 2}) / {base})",
            f"p.cast(p.cast({{}} / {base}, p.DT_INT32, p.CastMode.CAST_{mode}), p.DT_{dtype})",
        ]
    quotient = writer.pick(*quotients)
    rest = writer.pick(*["{0} - {1} * {2}"] * 2, "p.fmod({0}, {2})", "p.remainder({0}, {2})")
    x, codes = writer.let(f"p.cast({x}, p.DT_{dtype})"), []
    for _ in range(count - 1):
        high = writer.let(quotient.format(x))
        codes.append(rest.format(x, high, base))
        x = high
    return [*codes, x], dtype

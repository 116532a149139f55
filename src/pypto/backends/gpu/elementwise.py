"""The primitives, in Triton."""

from pypto.backends.gpu.source import UNSIGNED, Block, Source, spelt
from pypto.ir.types import Type

# What `tl.reduce` and `tl.associative_scan` combine with. Triton's own `max` drops NaN.
COMBINATIONS = {
    "add": "{0} + {1}",
    "mul": "{0} * {1}",
    "min": "tl.minimum({0}, {1}, tl.PropagateNan.ALL)",
    "max": "tl.maximum({0}, {1}, tl.PropagateNan.ALL)",
}
_TEMPLATES = COMBINATIONS | {
    "sub": "{} - {}",
    "and": "{} & {}",
    "or": "{} | {}",
    "xor": "{} ^ {}",
    "eq": "{} == {}",
    "ne": "{} != {}",
    "lt": "{} < {}",
    "le": "{} <= {}",
    "inside": "(-{1} < {0}) & ({0} < {1})",
    "abs": "tl.abs({})",
    "select": "tl.where({}, {}, {})",
    "div": "libdevice.div_rn({}, {})",
    "sqrt": "libdevice.sqrt_rn({})",
}


def apply(s: Source, op: str, source: Type, result: Type, *operands: Block) -> Block:
    """`source` is the type of the last operand."""
    x = operands[0]
    if op == "convert":
        return convert(s, x, source, result)
    if op == "bitcast":
        if Type.BOOL in (source, result):
            return convert(s, x, source, result)
        return s.apply(f"{{}}.to({spelt(result)}, bitcast=True)", x)
    if op == "neg":  # Triton subtracts from zero, which loses the sign of a zero
        return s.apply("{} * -1.0" if source.is_float else "-{}", x)
    if op in ("shl", "shr"):
        return _shifted(s, op, source, *operands)
    if op in ("floor_div", "floor_mod"):
        return _divided(s, op, source, *operands)
    if op == "gcd":
        return _common_divisor(s, source, *operands)
    template = _TEMPLATES.get(op) or f"libdevice.{op}({', '.join(['{}'] * len(operands))})"
    return s.apply(template, *operands)


def convert(s: Source, x: Block, source: Type, result: Type) -> Block:
    if source is result:
        return x
    if Type.F32 not in (source, result) and (source.is_half or result.is_half):
        return convert(s, convert(s, x, source, Type.F32), Type.F32, result)
    if result is Type.BOOL:
        return s.apply("{} != 0", x)
    cast = s.apply(f"tl.cast({{}}, {spelt(result)})", x)
    if not (source.is_float and result.is_integer):
        return cast
    # Out of range, the cast alone is undefined.
    for limit, sign in zip(result.limits, ("<=", ">=")):
        bounds = s.constant(source.fit(limit), source), s.constant(limit, result)
        cast = s.apply(f"tl.where({{}} {sign} {{}}, {{}}, {{}})", x, *bounds, cast)
    return s.apply("tl.where({0} == {0}, {1}, {2})", x, cast, s.constant(0, result))


def _shifted(s: Source, op: str, dtype: Type, x: Block, count: Block) -> Block:
    most, zero = s.constant(8 * dtype.size - 1, dtype), s.constant(0, dtype)
    fits = s.apply("({0} >= {1}) & ({0} <= {2})", count, zero, most)
    count = s.apply("tl.where({}, {}, {})", fits, count, most)
    shifted = s.apply("{} << {}" if op == "shl" else "{} >> {}", x, count)
    if op == "shr" and dtype.kind == "i":
        return shifted
    return s.apply("tl.where({}, {}, {})", fits, shifted, zero)


def _divided(s: Source, op: str, dtype: Type, a: Block, b: Block) -> Block:
    """By magnitudes. Triton's signed division rounds toward zero and may overflow, and its
    analysis takes a run of negative numbers to divide as a run of positive ones does."""
    unsigned, zero = UNSIGNED[dtype.size], s.constant(0, dtype)
    x, y = (s.apply(f"tl.abs({{}}).to({spelt(unsigned)})", z) for z in (a, b))
    y = s.apply("tl.where({0} == 0, {1}, {0})", y, s.constant(1, unsigned))
    result = s.apply(f"({{}} // {{}}).to({spelt(dtype)})", x, y)
    if dtype.kind == "i":
        below = s.apply(f"-{{}} - ({{}} % {{}} != 0).to({spelt(dtype)})", result, x, y)
        result = s.apply("tl.where(({} < 0) != ({} < 0), {}, {})", a, b, below, result)
    if op == "floor_mod":
        result = s.apply("{} - {} * {}", a, result, b)
    return s.apply("tl.where({} == 0, {}, {})", b, zero, result)


def _common_divisor(s: Source, dtype: Type, a: Block, b: Block) -> Block:
    """Euclid's algorithm, for as many steps as any two numbers of this size can take."""
    unsigned = spelt(UNSIGNED[dtype.size])
    pair = [s.apply(f"(tl.abs({{}}) | {{}} & 0).to({unsigned})", *x) for x in ((a, b), (b, a))]
    x, y, one = s.fresh("a"), s.fresh("b"), s.constant(1, UNSIGNED[dtype.size]).name
    s.line(f"{x}, {y} = {pair[0].name}, {pair[1].name}")
    with s.suite(f"for {s.fresh('i')} in tl.range({12 * dtype.size + 2})"):
        done = s.let(f"{y} == 0")
        s.line(f"{x}, {y} = tl.where({done}, {x}, {y}), {x} % tl.where({done}, {one}, {y})")
    return Block(s.let(f"{x}.to({spelt(dtype)})"), pair[0].axes)

"""Writes the expressions of a random kernel.

Most programs compute on small whole numbers, on which every order of summation is exact. Each value
carries a bound on its magnitude, and is clipped before that could stop being true.
"""

import math
from dataclasses import dataclass, field

from generator import bit_fields
from generator.writer import Writer, is_among, summed_in

SMALL = 64  # the bound of everything in a parameter or a variable
EXACT = 1024
FLOATS = ["FP32", "FP32", "FP32", "BF16", "FP16"]
DTYPES = [*FLOATS, "INT32", "INT32", "INT8", "INT16"]
SIZES = [1, 1, 2, 3, 4, 4, 5, 7, 8, 8, 9, 16, 17, 24, 32, 33, 40, 70, 150]


@dataclass
class Tensor:
    name: str
    shape: list  # a dynamic axis holds its size in the launch
    dtype: str
    bound: float = SMALL
    dynamic: bool = False


@dataclass
class Scope:
    tiles: list = field(default_factory=list)
    memory: list = field(default_factory=list)  # parameters, their aliases, and locals
    variables: list = field(default_factory=list)
    indices: list = field(default_factory=list)
    scalars: list = field(default_factory=list)
    counters: list = field(default_factory=list)

    def inner(self):
        return Scope(*(list(items) for items in vars(self).values()))


class Values(Writer):
    """`real` programs take fractions, and so use only continuous FP32 functions."""

    def __init__(self, rng, real, recorded):
        super().__init__(rng, real, recorded)
        self.params = []  # the first two are matrices
        self.scope = Scope()

    def define(self, text, shape, dtype, bound):
        if bound > EXACT:
            text, bound = f"p.clip({text}, -{SMALL}, {SMALL})", SMALL
        tile = Tensor(self.let(text), list(shape), dtype, bound)
        self.scope.tiles.append(tile)
        return tile

    # Integers

    def size(self):
        return self.rng.choice(SIZES)

    def shape(self, rank=None):
        rank = rank or self.rng.choice([1, 2, 2, 2, 2, 3, 3, 4])
        return [self.size() if k >= rank - 2 else self.rng.randint(1, 4) for k in range(rank)]

    def dtype(self, choices=DTYPES):
        return "FP32" if self.real else self.pick(*choices)

    def scalar(self, top):
        names = self.scope.indices + self.scope.scalars + self.scope.counters
        if not names or self.chance(0.25):
            return str(self.rng.randint(0, top))
        a, b, n = self.rng.choice(names), self.rng.choice(names), self.rng.randint(1, 5)
        forms = [a, f"{top} - {a} * {n}", f"{a} + {n}", f"{a} * {b}", f"p.min({a}, {top})"]
        forms += [f"p.max({a}, 0) * {n}", f"({a} - {n}) // 2", f"({a} + {b}) % {n}"]
        return self.rng.choice(forms)

    def offsets(self, shape):
        """Mostly a tiling by the loops, at times one that overlaps or leaves the tensor."""
        indices, found = list(self.scope.indices), []
        for size in shape:
            if indices and self.chance(0.75):
                step = self.rng.choice([size] * 6 + [size - 1, size + 1])
                found.append(f"{indices.pop(0)} * {step} + {self.rng.choice([0] * 6 + [1, -1])}")
            else:
                found.append(self.scalar(size) if self.chance(0.2) else "0")
        return f"[{', '.join(found)}]"

    def valid(self, shape):
        parts = (f"p.min({self.scalar(n)}, {n})" if self.chance(0.5) else str(n) for n in shape)
        return f"[{', '.join(parts)}]"

    # Operands

    def view(self, source, shape):
        narrows = not source.dynamic and any(map(int.__gt__, shape, source.shape))
        valid = f", valid_shape={self.valid(shape)}" if self.chance(0.3) and not narrows else ""
        offsets = self.offsets(shape) if self.chance(0.8) else [0] * len(shape)
        if valid and source.dynamic and any(map(int.__gt__, shape[1:], source.shape[1:])):
            valid = ""
        return self.define(
            f"p.view({source.name}, {shape}, {offsets}{valid})", shape, source.dtype, source.bound
        )

    def converted(self, x, dtype):
        if x.dtype == dtype:
            return x
        bound = max(x.bound, 128) if dtype == "INT8" and x.bound > 127 else x.bound * 1.01
        return self.define(f"p.cast({x.name}, p.DT_{dtype})", x.shape, dtype, math.floor(bound))

    def tile(self, dtypes=None):
        """Recent values are likelier, which makes chains."""
        pool = self.scope.tiles[-2:] * 4 + self.scope.tiles + self.scope.variables * 2
        if pool and self.chance(0.8):
            x = self.rng.choice(pool)
        else:
            source = self.rng.choice(self.scope.memory)
            x = self.view(
                source,
                [
                    self.rng.choice([n, self.size()]) if n > 4 or k >= len(source.shape) - 2 else 2
                    for k, n in enumerate(source.shape)
                ],
            )
        return (
            x
            if dtypes is None or is_among(x.dtype, dtypes)
            else self.converted(x, self.dtype(dtypes))
        )

    def operand(self, shape, dtype):
        alike = [x for x in self.scope.tiles + self.scope.variables if x.shape == shape]
        pool = self.scope.tiles[-3:] + self.scope.memory * 2
        ranked = [x for x in pool if len(x.shape) == len(shape)]
        if not ranked and len(shape) == 2:
            ranked = self.params[:2]
        if alike and self.chance(0.5):
            x = self.rng.choice(alike[-3:])
        elif ranked:
            x = self.view(self.rng.choice(ranked), shape)
        else:
            flat = self.operand([math.prod(shape[:-1]), shape[-1]], dtype)
            x = self.define(f"p.reshape({flat.name}, {shape})", shape, dtype, flat.bound)
        return self.converted(x, dtype)

    def small(self, x):
        if x.bound <= SMALL:
            return x
        wide = self.converted(x, "INT32" if x.dtype == "INT8" else x.dtype)
        return self.converted(self.define(wide.name, x.shape, wide.dtype, math.inf), x.dtype)

    def index(self, shape):
        """Small numbers of either sign: some are out of range."""
        ranked = self.define(
            f"p.view(table, {[math.prod(shape[:-1]), shape[-1]]}, [0, 0])",
            [math.prod(shape[:-1]), shape[-1]],
            "INT32",
            SMALL,
        )
        if len(shape) == 2:
            return ranked
        return self.define(f"p.reshape({ranked.name}, {shape})", shape, "INT32", SMALL)

    def stretchable(self, shape):
        return [1 if self.chance(0.25) else n for n in shape]

    # Operations. Each makes one new tile.

    def compute(self):
        kinds = [self.binary] * 7 + [self.unary] * 3 + [self.reduce] * 3 + [self.matmul] * 2
        kinds += [self.window, self.window, self.transpose, self.reshape, self.reshape]
        kinds += [self.concat, self.scan, self.constant, self.gather, self.scatter, self.rejoin]
        if not self.real:
            kinds += [self.cast, self.cast, self.where, self.rank, self.reinterpret, self.field]
        return self.rng.choice(kinds)()

    def numeric(self):
        return self.tile([*FLOATS, "INT32"])

    def binary(self):
        a = self.numeric()
        b = self.operand(self.stretchable(a.shape), a.dtype)
        op = self.rng.choice(["add", "add", "sub", "mul", "maximum", "minimum"])
        if op == "mul":
            a, b = self.small(a), self.small(b)
        bound = a.bound * b.bound if op == "mul" else a.bound + b.bound
        first, second = (b, a) if self.chance(0.3) else (a, b)
        return self.define(f"p.{op}({first.name}, {second.name})", a.shape, a.dtype, bound)

    def unary(self):
        x = self.numeric()
        forms = ["{} + 3", "{} * -2", "p.abs({})", "p.relu({})", "p.fillpad({}, 'constant', 5)"]
        forms += ["p.triu({}, 1)"] * (len(x.shape) > 1)
        if self.real and x.dtype in FLOATS:
            forms += ["p.sigmoid({})", "p.softmax({}, -1)"]
        elif is_among(x.dtype, FLOATS):
            forms += ["p.floor({} / 3.0)", "p.round(p.exp(p.clip({}, -2.0, 2.0)))"]
        return self.define(self.rng.choice(forms).format(x.name), x.shape, x.dtype, 2 * x.bound + 8)

    def cast(self):
        return self.converted(self.tile(), self.dtype())

    def where(self):
        a = self.numeric()
        b = self.operand(self.stretchable(a.shape), a.dtype)
        text = f"p.where({a.name} > {b.name}, {b.name}, {a.name} + 1)"
        return self.define(text, a.shape, a.dtype, a.bound + b.bound + 1)

    def reduce(self):
        x = self.numeric()
        axis = self.rng.choice([len(x.shape) - 1, self.rng.randrange(len(x.shape))])
        shape = [1 if k == axis else n for k, n in enumerate(x.shape)]
        op = self.rng.choice(["sum", "sum", "amax", "amin"])
        total = self.define(f"p.{op}({x.name}, {axis}, True)", shape, x.dtype, math.inf)
        if self.chance(0.5):
            return self.define(f"{x.name} - {total.name}", x.shape, x.dtype, x.bound + SMALL)
        return total

    def scan(self):
        x = self.tile(["FP32"])
        axis = self.rng.randrange(len(x.shape))
        return self.define(f"p.cumsum({x.name}, {axis})", x.shape, x.dtype, math.inf)

    def matmul(self):
        a = self.tile([*FLOATS, "INT8"])
        if len(a.shape) == 1:
            a = self.operand(self.shape(2), a.dtype)
        a, flips = self.small(a), (self.chance(0.15), self.chance(0.5))
        m, k = a.shape[-2:][:: -1 if flips[0] else 1]
        n, result = self.size(), summed_in(a.dtype)
        b = self.small(
            self.operand(
                [*self.stretchable(a.shape[:-2]), *((n, k) if flips[1] else (k, n))], a.dtype
            )
        )
        text = (
            f"p.matmul({a.name}, {b.name}, p.DT_{result}, a_trans={flips[0]}, b_trans={flips[1]})"
        )
        return self.define(text, [*a.shape[:-2], m, n], result, math.inf)

    def window(self):
        x = self.tile()
        return self.view(x, [self.rng.choice([n, n, (n + 1) // 2, n + 1]) for n in x.shape])

    def transpose(self):
        x = self.tile()
        axes = self.rng.sample(range(len(x.shape)), len(x.shape))
        return self.define(
            f"p.permute({x.name}, {axes})", [x.shape[k] for k in axes], x.dtype, x.bound
        )

    def reshape(self):
        x = self.tile()
        total = math.prod(x.shape)
        cut = self.rng.choice([n for n in range(1, total + 1) if total % n == 0])
        shape = self.rng.choice([[total], [cut, total // cut], [cut, 1, total // cut]])
        if max(shape) > 300:
            return x
        valid = f", valid_shape={self.valid(shape)}" if self.chance(0.3) else ""
        if shape == [total] and self.chance(0.6):
            valid = f", valid_shape=[math.prod({x.name}.valid_shape)]"
        return self.define(f"p.reshape({x.name}, {shape}{valid})", shape, x.dtype, x.bound)

    def concat(self):
        x = self.tile()
        axis, parts = self.rng.randrange(len(x.shape)), [x]
        for _ in range(self.rng.choice([1, 1, 2, 5]) if x.shape[axis] < 80 else 0):
            shape = [self.rng.randint(1, 9) if k == axis else n for k, n in enumerate(x.shape)]
            parts.append(self.operand(shape, x.dtype))
        shape = [sum(y.shape[k] for y in parts) if k == axis else n for k, n in enumerate(x.shape)]
        text = f"p.concat([{', '.join(y.name for y in parts)}], {axis})"
        return self.define(text, shape, x.dtype, max(y.bound for y in parts))

    def rejoin(self):
        """A tile is cut in two, and joined again in order, or nearly so."""
        x = self.tile()
        axis = self.rng.randrange(len(x.shape))
        if x.shape[axis] == 1:
            return x
        cut, parts = self.rng.randrange(1, x.shape[axis]), []
        for start, size in (0, cut), (cut - self.chance(0.15), x.shape[axis] - cut):
            shape = [size if k == axis else n for k, n in enumerate(x.shape)]
            offsets = [start * (k == axis) for k in range(len(shape))]
            parts.append(f"p.view({x.name}, {shape}, {offsets})")
        text = f"p.concat([{', '.join(parts[:: self.pick(1, 1, 1, -1)])}], {axis})"
        return self.define(text, x.shape, x.dtype, x.bound)

    def field(self):
        x, bits = self.tile(["INT32"]), self.pick(2, 3, 4, 4)
        byte = self.let(f"p.cast({x.name} * 37, p.DT_{self.pick('UINT8', 'INT8')})")
        codes, dtype = bit_fields.by_arithmetic(self, byte, bits, self.pick(2, 8 // bits))
        return self.define(f"{self.pick(*codes)} - {self.pick(0, 0, 8)}", x.shape, dtype, 72)

    def constant(self):
        shape, dtype = self.shape(), self.dtype([*FLOATS, "INT32"])
        if self.chance(0.3):
            return self.converted(
                self.define(f"p.arange({shape[-1]})", shape[-1:], "INT32", shape[-1]), dtype
            )
        value = f"p.max(p.min({self.scalar(9)}, 9), -9)"
        return self.define(
            f"p.full({shape}, {value}, p.DT_{dtype}, valid_shape={self.valid(shape)})",
            shape,
            dtype,
            9,
        )

    def gather(self):
        x = self.tile()
        axis = self.pick(len(x.shape) - 1, self.rng.randrange(len(x.shape)))
        shape = [self.size() if k == axis else n for k, n in enumerate(x.shape)]
        op, places = self.pick(("gather", shape), ("index_select", [shape[axis]]))
        index = self.converted(self.index(places), self.pick("INT32", "INT32", "INT64"))
        text = f"p.{op}({x.name}, {axis}, {index.name})"
        return self.define(text, shape, x.dtype, x.bound)

    def scatter(self):
        x = self.numeric()
        axis = self.rng.randrange(len(x.shape))
        shape = [self.size() if k == axis else n for k, n in enumerate(x.shape)]
        index, source = self.index(shape), self.operand(shape, x.dtype)
        reduce = self.rng.choice([None, "add"])
        text = f"p.scatter({x.name}, {axis}, {index.name}, {source.name}, reduce={reduce!r})"
        return self.define(text, x.shape, x.dtype, math.inf)

    def rank(self):
        x = self.tile(["FP32"])
        k = self.rng.randint(1, x.shape[-1])
        if self.chance(0.3):
            return self.define(
                f"p.argmax({x.name}, -1, True)", [*x.shape[:-1], 1], "INT32", x.shape[-1]
            )
        part = self.rng.randrange(2)
        text = f"p.topk({x.name}, {k}, -1, {self.chance(0.5)})[{part}]"
        return self.define(text, [*x.shape[:-1], k], [x.dtype, "INT32"][part], math.inf)

    def reinterpret(self):
        x = self.tile(["INT16", "INT32"])
        if x.shape[-1] > 80:
            return x
        shape = [*x.shape[:-1], x.shape[-1] * (2 if x.dtype == "INT16" else 4)]
        return self.define(f"p.view({x.name}, dtype=p.DT_INT8)", shape, "INT8", 128)

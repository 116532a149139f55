"""Kernels on whole tensors with dynamic axes. Their lines mean the same in PyTorch.

Every value is a small whole number, so that all orders of summation agree.
"""

import math
import re
import types
from typing import NamedTuple

import torch

from generator.writer import Parameter, Writer

_LARGEST = 6000  # elements of a value


class Axis(NamedTuple):
    name: object  # Axes of one name are equally long by construction, and not by chance.
    size: int
    is_dynamic: bool = True


UNIT = Axis("1", 1, False)


class Value(NamedTuple):
    text: str
    axes: tuple


def _count(axes):
    return math.prod(axis.size for axis in axes)


def _with(axes, k, *new):
    return (*axes[:k], *new, *axes[k + 1 :])


class WholeTensors(Writer):
    def __init__(self, rng):
        super().__init__(rng, real=False, recorded=False)
        lengths = [0, 1, 2, 3, 5, 7, 9, 16, 17, 33] if self.chance(0.15) else [2, 3, 5, 8, 13, 37]
        self.axes = [Axis(name, self.pick(*lengths)) for name in "abc"]
        self.axes += [Axis(name, self.pick(2, 4, 6, 20), False) for name in "de"]
        self.dtypes = self.pick(["FP32"], ["FP32"], ["FP32", "BF16", "FP16", "INT32", "INT8"])
        self.mixes = self.chance(0.15)  # Some arguments declare a dynamic axis with its size.
        self.params, self.arguments, self.values = [], [], []

    def program(self):
        self.float = self.pick("FP32")
        others = self.some_axes(self.pick(0, 1, 1, 2)) if self.chance(0.7) else self.axes[1::2]
        self.values.append(self.operand([self.axes[0], *others]))
        self.statements(self.rng.randint(2, 12))
        self.store(self.values[-1])
        return self.finish(self.params)

    def some_axes(self, count):
        return tuple(self.pick(*self.axes) for _ in range(count))

    def parameter(self, axes, dtype=None, **settings):
        is_dynamic = [
            x.is_dynamic and (x.size == 1 or self.chance(1 - self.mixes / 5)) for x in axes
        ]
        dynamic = tuple(k for k, chosen in enumerate(is_dynamic) if chosen)
        shape, dtype = [axis.size for axis in axes], dtype or self.pick(*self.dtypes)
        self.params.append(Parameter(self.fresh("x"), shape, dtype, dynamic, **settings))
        return self.params[-1]

    def operand(self, axes, *, known=0.6):
        """An earlier value or argument of this shape, or else a new argument."""
        earlier = [x for x in (*self.values, *self.arguments) if x.axes == tuple(axes)]
        if earlier and self.chance(known):
            return self.pick(*earlier)
        x = self.parameter(axes)
        if x.dtype != self.float:
            return Value(f"p.cast({x.name}, p.DT_{self.float})", tuple(axes))
        self.arguments.append(Value(x.name, tuple(axes)))
        return self.arguments[-1]

    def statements(self, count):
        steps = [self.binary] * 4 + [self.reduction, self.product, self.store] * 2
        steps += [self.transpose, self.slice, self.concat, self.reshape, self.scan, self.gather]
        steps += [self.mask, self.control, self.update]
        for _ in range(count):
            x = self.values[-1] if self.chance(0.6) else self.pick(*self.values)
            if (new := self.pick(*steps)(x)) and _count(new.axes) <= _LARGEST:
                self.values.append(Value(self.let(f"p.clip({new.text}, -8.0, 8.0)"), new.axes))
                if self.chance(0.5) and re.fullmatch(r"\w+(\[.*\]|\.(tr|re|uns).*)", new.text):
                    self.values[-1] = Value(self.let(f"{new.text}.clone()"), new.axes)

    def axis(self, x):
        return self.rng.randrange(len(x.axes))

    # Each of these gives a new value, or None.

    def binary(self, x):
        axes = [UNIT if self.chance(0.2) else axis for axis in x.axes]
        y = self.operand(axes[self.axis(x) :] if self.chance(0.3) else axes)
        a, b = self.rng.sample([x.text, y.text], 2)
        forms = f"{a} + {b}", f"{a} - {b}", f"{a} * {b}", f"p.maximum({a}, {b})"
        costly = f"p.floor(p.sqrt({a} * {a}) + p.exp({b} * 0.0))"
        return Value(self.pick(*forms, costly, f"p.where({a} > {b}, {a}, {b} * 0.0)"), x.axes)

    def reduction(self, x):
        k = self.axis(x)
        op = self.pick("sum", "sum", "amax", "amin") if x.axes[k].size else "sum"
        if len(x.axes) > 1 and self.chance(0.3):
            return Value(f"{x.text}.{op}({k})", _with(x.axes, k))
        reduced = f"{x.text}.{op}({k}, keepdim=True)"
        if self.chance(0.5):
            return Value(f"{x.text} - {reduced}", x.axes)
        return Value(reduced, _with(x.axes, k, UNIT))

    def product(self, x):
        if not 2 <= len(x.axes) <= 4:
            return None
        *batch, m, k = x.axes
        n, others = self.pick(*self.axes), [UNIT if self.chance(0.4) else axis for axis in batch]
        if not k.is_dynamic and self.chance(0.7):  # These are weights.
            n, others = self.pick(*self.axes[3:]), [UNIT] * len(batch)
        a, axes = x.text, (*batch, m, n)
        if self.chance(0.3):
            a, axes, k = f"{a}.transpose(-1, -2)", (*batch, k, n), m
        if self.chance(0.5):
            b = f"{self.operand([*others, n, k]).text}.transpose(-1, -2)"
        else:
            b = self.operand([*others, k, n]).text
        if self.chance(0.3) and not self.doubles:
            a, b = (f"p.cast({y}, p.DT_BF16)" for y in (a, b))
        return Value(f"p.matmul({a}, {b}, p.DT_{self.float})", axes)

    def transpose(self, x):
        order = self.rng.sample(range(len(x.axes)), len(x.axes))
        return Value(f"{x.text}.permute({order})", tuple(x.axes[k] for k in order))

    def slice(self, x):
        k = self.axis(x)
        (name, size, is_dynamic), whole = x.axes[k], [":"] * k
        start, stop = self.pick((1, None), (None, -1), (1, -1))
        if size < 3:
            return None
        if is_dynamic and self.chance(0.3):
            key = f"{x.text}.shape[{k}] // 2 :"
            axis = Axis((name, "half"), size - size // 2)
        else:
            key = f"{start or ''}:{stop or ''}"
            length = len(range(size)[start:stop])
            axis = Axis((name, size - length), length, is_dynamic)
        return Value(f"{x.text}[{', '.join([*whole, key])}]", _with(x.axes, k, axis))

    def concat(self, x):
        k, other = self.axis(x), self.pick(*self.axes)
        y, own = self.operand(_with(x.axes, k, other)), x.axes[k]
        axis = Axis((own, other), own.size + other.size, own.is_dynamic or other.is_dynamic)
        parts = ", ".join(self.rng.sample([x.text, y.text], 2))
        return Value(f"p.concat([{parts}], {k})", _with(x.axes, k, axis))

    def reshape(self, x):
        k, sizes = self.axis(x), [f"{x.text}.shape[{k}]" for k in range(len(x.axes))]
        a, b = x.axes[k], x.axes[min(k + 1, len(x.axes) - 1)]
        if isinstance(a.name, frozenset) and len(x.axes) < 4:
            parts = tuple(axis for _, axis in sorted(a.name, key=lambda part: part[0]))
            given = self.parameter(parts).name
            sizes[k : k + 1] = f"{given}.shape[0]", f"{given}.shape[1]"
            axes = _with(x.axes, k, *parts)
        elif k + 1 < len(x.axes) and self.chance(0.7):
            sizes[k : k + 2] = [f"{sizes[k]} * {sizes[k + 1]}"]
            name = frozenset(enumerate([a, b]))
            axes = (*x.axes[:k], Axis(name, _count([a, b]), a[2] or b[2]), *x.axes[k + 2 :])
        elif len(x.axes) < 4:
            return Value(f"{x.text}.unsqueeze({k})", _with(x.axes, k, UNIT, a))
        else:
            return None
        return Value(f"{x.text}.reshape([{', '.join(sizes)}])", axes)

    def scan(self, x):
        return Value(f"{x.text}.cumsum({self.axis(x)})", x.axes)

    def gather(self, x):
        k, other = self.axis(x), self.pick(*self.axes)
        if not x.axes[k].size:
            return None
        op, axes = self.pick(("index_select", [other]), ("gather", _with(x.axes, k, other)))
        index = self.parameter(axes, "INT64", values=range(x.axes[k].size), private=True)
        return Value(f"p.{op}({x.text}, {k}, {index.name})", _with(x.axes, k, other))

    def mask(self, x):
        if len(x.axes) > 1 and self.chance(0.5):
            return Value(f"{x.text}.{self.pick('triu', 'tril')}({self.pick(-1, 0, 2)})", x.axes)
        if not x.axes[-1].size:
            return None
        return Value(f"{x.text} + p.cast(p.arange({x.text}.shape[-1]), p.DT_{self.float})", x.axes)

    def control(self, x):
        """A variable that a run-time loop or branch assigns."""
        if self.depth > 2 or self.mixes:  # A variable cannot go from dynamic to static.
            return None
        name, known, size = self.let(f"{x.text} + 1.0"), len(self.values), f"{x.text}.shape[0]"
        loop = f"for {self.fresh('i')} in p.loop({size} % 3):"
        with self.nested(self.pick(loop, f"if {size} > 4:")):
            self.values.append(Value(name, x.axes))
            self.statements(self.pick(0, 1, 2))
            y = self.operand(x.axes, known=0.9)
            self.line(f"{name}{self.pick('', '[:]')} = p.clip({name} + {y.text}, -8.0, 8.0)")
        del self.values[known:]
        return Value(name, x.axes)

    def store(self, x):
        self.line(f"{self.parameter(x.axes).name}[:] = {x.text}")

    def update(self, x):
        """Writes an argument that the kernel reads too, perhaps one row further on."""
        targets = [y for y in self.arguments if y.axes == x.axes]
        if targets and x.axes[0].size > 2 and self.chance(0.4):
            self.line(f"{self.pick(*targets).text}[1:] = {x.text}[:-1] - 1.0")
        elif targets:
            self.line(f"{self.pick(*targets).text}[:] = {x.text} * -1.0")


def run_in_torch(program, tensors, dtypes):
    """Runs the lines of a program on its arguments, with torch in the place of `pypto`."""
    names = "clip concat exp floor gather index_select maximum sqrt where arange"
    p = types.SimpleNamespace(**{name: getattr(torch, name) for name in names.split()})
    vars(p).update({f"DT_{name}": dtype for name, dtype in dtypes.items()})
    p.cast, p.loop = torch.Tensor.to, range
    p.matmul = lambda a, b, dtype: a.to(dtype) @ b.to(dtype)
    # Torch refuses to copy between tensors that overlap in part.
    lines = re.sub(r"\] = (.*)", r"] = (\1).clone()", program.source.partition("):\n")[2])
    exec(f"if True:\n{lines}", {"p": p} | {x.name: t for x, t in zip(program.params, tensors)})

"""What every kind of random kernel has: parameters, lines of source, and a way to be launched."""

from contextlib import contextmanager
from dataclasses import dataclass

NUMBERS = range(-8, 9)
FOUR_BITS = ("INT4", "FP4_E2M1", "FP4_E1M2")


def summed_in(dtype):
    """The type of a product's totals."""
    return {"INT8": "INT32", "DOUBLE": "DOUBLE"}.get(dtype, "FP32")


def is_among(dtype, dtypes):
    """What holds for FP32 holds for DOUBLE."""
    return dtype in dtypes or (dtype == "DOUBLE" and "FP32" in dtypes)


@dataclass
class Parameter:
    name: str
    shape: list  # A dynamic axis holds its size in the launch.
    dtype: str
    dynamic: tuple = ()  # These axes are dynamic.
    values: range | tuple = NUMBERS  # Elements are drawn from a range, or listed.
    private: bool = False  # It shares memory with no other argument.
    written: bool = False  # Only `Contractions` keeps track of this.
    has_nan: bool = False

    @property
    def annotation(self):
        shape = [-1 if k in self.dynamic else n for k, n in enumerate(self.shape)]
        return f"p.Tensor({shape}, p.DT_{self.dtype})"

    def may_share(self, other):
        alike = (self.dtype, self.values) == (other.dtype, other.values)
        return alike and not (self.private or other.private)


@dataclass
class Program:
    source: str  # It defines `launch(*tensors)`.
    params: list
    shared: tuple | None  # These are the positions of two arguments that overlap.
    real: bool
    recorded: bool
    prepacked: tuple = ()  # The CPU back end gets these arguments from `pypto.prepack`.


class Writer:
    """A `real` program takes fractions, and a `recorded` one is in the recording form."""

    def __init__(self, rng, real, recorded):
        self.rng, self.real, self.recorded = rng, real, recorded
        self.doubles = False  # It draws DOUBLE in place of FP32.
        self.lines, self.depth, self.count = [], 1, 0

    def chance(self, probability):
        return self.rng.random() < probability

    def pick(self, *choices):
        choice = self.rng.choice(choices)
        return "DOUBLE" if self.doubles and choice == "FP32" else choice

    def fresh(self, prefix):
        self.count += 1
        return f"{prefix}{self.count}"

    def line(self, text):
        self.lines.append("    " * self.depth + text)

    def let(self, text):
        name = self.fresh("t")
        self.line(f"{name} = {text}")
        return name

    @contextmanager
    def nested(self, header):
        self.line(header)
        self.depth += 1
        yield
        self.depth -= 1

    def finish(self, params):
        names = ", ".join(x.name for x in params)
        if self.recorded:
            head = [f"{x.name} = {x.annotation}" for x in params]
            head.append(f"with p.function('generated', {names}):")
            run = "p.runtime._device_run_once_data_from_host"
            tail = f"def launch(*tensors):\n    {run}(*map(p.from_torch, tensors))"
        else:
            signature = ", ".join(f"{x.name}: {x.annotation}" for x in params)
            head, tail = ["@p.frontend.jit", f"def launch({signature}):"], ""
        source = "\n".join(["import math", "import pypto as p", *head, *self.lines, tail, ""])
        pairs = [(a, b) for b, x in enumerate(params) for a in range(b) if x.may_share(params[a])]
        shared = self.rng.choice(pairs) if pairs and self.chance(0.4) else None
        return Program(source, params, shared, self.real, self.recorded)

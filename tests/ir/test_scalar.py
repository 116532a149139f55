"""Whatever expressions and the prover claim must hold in plain 64-bit arithmetic."""

import operator
import random

import pytest

from pypto.ir import scalar
from pypto.ir.expr import INT_MAX, INT_MIN, MAX_EXTENT, Sym, expr
from pypto.ir.prover import at_most


def wrap(value):
    return int.from_bytes((value % 2**64).to_bytes(8, "little"), "little", signed=True)


def quotient(a, b):
    return 0 if b == 0 else a // b + (a % b != 0 and (a < 0) != (b < 0))


# Each builder, its number of operands, and its meaning before wrapping.
OPERATIONS = [
    *[(operator.add, 2, operator.add), (operator.sub, 2, operator.sub)] * 3,
    *[(scalar.minimum, 2, min), (scalar.maximum, 2, max)] * 2,
    *[(operator.mul, 2, operator.mul), (scalar.divide, 2, quotient)] * 2,
    (operator.neg, 1, operator.neg),
    (scalar.remainder, 2, lambda a, b: b and a - b * quotient(a, b)),
    (scalar.less, 2, operator.lt),
    (scalar.less_equal, 2, operator.le),
    (scalar.equal, 2, operator.eq),
    (scalar.not_equal, 2, operator.ne),
    (scalar.logical_not, 1, operator.not_),
    (scalar.logical_and, 2, lambda a, b: bool(a and b)),
    (scalar.logical_or, 2, lambda a, b: bool(a or b)),
    (scalar.select, 3, lambda c, a, b: a if c else b),
    (scalar.clamp, 3, lambda x, low, high: max(min(x, high), low)),
]
SMALL = [0, 1, 1, -1, 2, -2, 3, 4, -4, 7, 16]
LARGE = [2**31, -(2**31), 2**30 + 1, 2**24, 2**40, 2**61]
HUGE = [INT_MIN, INT_MIN + 1, INT_MAX, INT_MAX - 1, 2**62, -(2**62), 2**62 + 1, 2**32]


class Program:
    """Random expressions, each with its value in some worlds, which give values to symbols."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.worlds = [{} for _ in range(40)]
        self.values = {}
        self.numbers = SMALL + [[], LARGE, HUGE][seed % 3]
        for name in "nm"[: self.random.randint(1, 2)]:
            self.define(scalar.extent(name), lambda _: self.random.choice([0, 1, 2, 3, 5, 16, 33]))
        lo, hi = self.random.choice([(INT_MIN, INT_MAX), (-(2**31), 2**31 - 1), (0, 255)])
        data = [value for value in (*SMALL, *HUGE, lo, hi) if lo <= value <= hi]
        for name in "xy"[: self.random.randint(0, 2)]:
            self.define(Sym(name, lo, hi, wild=True), lambda _: self.random.choice(data))
        for _ in range(24):
            self.open_loop() if self.random.random() < 0.08 else self.compute()

    def define(self, sym, choose):
        for k, world in enumerate(self.worlds):
            world[sym] = choose(k)
        self.values[sym.expr] = [world[sym] for world in self.worlds]

    def operand(self):
        if self.random.random() < 0.35:
            value = self.random.choice(self.numbers)
            return expr(value), [value] * len(self.worlds)
        return self.random.choice([item for item in self.values.items() if len(item[0].terms) < 6])

    def compute(self):
        build, arity, meaning = self.random.choice(OPERATIONS)
        args, columns = zip(*(self.operand() for _ in range(arity)))
        e, expected = build(*args), [wrap(meaning(*row)) for row in zip(*columns)]
        actual = [scalar.evaluate(e, world) for world in self.worlds]
        assert actual == expected, f"{build.__name__}{args} is not {e}"
        self.values[e] = expected

    def open_loop(self):
        """What follows is in a loop's body, so only the worlds where that runs are left."""
        count, trips = self.operand()
        if kept := [k for k, n in enumerate(trips) if n > 0]:
            self.worlds = [self.worlds[k] for k in kept]
            self.values = {e: [column[k] for k in kept] for e, column in self.values.items()}
            # The IR takes it that no product of dynamic sizes and trip counts reaches 2**32.
            last = [min(trips[k], MAX_EXTENT if count.value else 33) - 1 for k in kept]
            index = scalar.counter("i", count)
            self.define(index, lambda k: self.random.choice([0, last[k] // 2, last[k]]))


@pytest.fixture
def programs(exhaustive):
    return map(Program, range(1500 if exhaustive else 120))


def test_values_lie_in_their_intervals(programs):
    for program in programs:
        for e, values in program.values.items():
            lo, hi = e.interval
            assert lo <= min(values) and max(values) <= hi, e


def test_proved_inequalities_hold(programs):
    proved = 0
    for program in programs:
        for _ in range(60):
            (a, lows), (b, highs) = program.operand(), program.operand()
            if at_most(a, b):
                proved += a is not b and a.interval[1] > b.interval[0]
                assert all(map(operator.le, lows, highs)), f"{a} <= {b}"
    assert proved > 50, "the intervals alone decided nearly everything"


def test_substitution_keeps_values(programs):
    for program in programs:
        world = program.random.choice(program.worlds)
        chosen = {sym: expr(value) for sym, value in world.items() if program.random.random() < 0.6}
        for e in program.values:
            assert scalar.evaluate(scalar.substitute(e, chosen), world) == scalar.evaluate(e, world)


def test_substituting_every_symbol_gives_a_constant(programs):
    for program in programs:
        world = program.worlds[0]
        everything = {sym: expr(value) for sym, value in world.items()}
        for e, values in program.values.items():
            assert scalar.substitute(e, everything).value == values[0], e


def test_tame_and_if_positive_keep_what_matters(programs):
    for program in programs:
        for e, values in program.values.items():
            tamed, positive = scalar.tame(e), scalar.if_positive(e)
            for world, value in zip(program.worlds[:8], values):
                near, other = scalar.evaluate(tamed, world), scalar.evaluate(positive, world)
                assert abs(near) <= 2**56
                assert max(min(near, 2**48), -(2**48)) == max(min(value, 2**48), -(2**48)), e
                assert max(other, 0) == max(value, 0), e


@pytest.mark.parametrize("step", [-3, -1, 1, 2, 5])
def test_trip_count_is_the_length_of_the_range(step):
    a, b, c = syms = [Sym(name, wild=True) for name in "abc"]
    for count in (scalar.trip_count(a.expr, b.expr, s) for s in (step, c.expr)):
        for start in range(-7, 8):
            for stop in range(-7, 8):
                trips = scalar.evaluate(count, dict(zip(syms, (start, stop, step))))
                assert max(trips, 0) == len(range(start, stop, step))


@pytest.mark.parametrize("value", [INT_MIN, INT_MAX])
def test_data_may_overflow_by_one(value):
    x = Sym("x", wild=True)
    for a, b in [(0, 1), (-1, 0)]:
        expected = wrap(value + a) < wrap(value + b)
        assert scalar.evaluate(scalar.less(x.expr + a, x.expr + b), {x: value}) == expected
    assert scalar.evaluate(scalar.equal(x.expr, INT_MAX), {x: value}) == (value == INT_MAX)


def test_large_constants_may_overflow_a_small_index():
    i, j = scalar.counter("i", scalar.extent("n").expr), scalar.counter("j", expr(2**22))
    for e in (scalar.maximum(i.expr * 2**31, 5) * 2**31, scalar.product([j.expr] * 3)):
        assert scalar.evaluate(e, {i: 2, j: 2**21}) < 0 and not at_most(0, e)

"""The overlap test, against sets of addresses that plain Python lists."""

import itertools
import random
from collections import Counter

import pytest

from pypto.analysis import footprint
from pypto.ir import nests, scalar
from pypto.ir import tile as ir
from pypto.ir.expr import ZERO, Sym, expr
from pypto.ir.types import Type

BUFFER = ir.Buffer("x", Type.I8, None)
WIDTH = Sym("width", 1, 4)  # known only at run time


def axis(count):
    return nests.Axis(scalar.counter("i", expr(count)), ZERO, expr(count))


def access(offset, dtype=Type.F32, lookups=()):
    return nests.Access(dtype, BUFFER, offset, (), lookups)


def random_offset(rng, axes):
    strides = [0, 1, 2, 4, 8, 16, 64, 256, -4, -64, WIDTH.expr * 4, WIDTH.expr * 32]
    return sum((x.index.expr * rng.choice(strides) for x in axes), WIDTH.expr * rng.choice([0, 8]))


def touched(x, axes, width):
    """Each byte, with the values of the first index at which it is touched."""
    found, known = {}, {WIDTH: width}
    for point in itertools.product(*(range(scalar.evaluate(a.hi, known)) for a in axes)):
        values = known | {a.index: at for a, at in zip(axes, point)}
        for places in itertools.product(*(range(y.size.value) for y in x.lookups)):
            start = scalar.evaluate(x.offset, values)
            start += sum(at * y.stride.value for at, y in zip(places, x.lookups))
            for byte in range(start, start + x.dtype.size):
                found.setdefault(byte, set()).add(point[0])
    return found


def test_accesses_that_are_called_apart_never_meet(exhaustive):
    rng, answers = random.Random(0), Counter()
    for _ in range(count := 10_000 if exhaustive else 800):
        axes = [axis(rng.choice([2, 3, 4, WIDTH.expr])) for _ in range(rng.randint(1, 3))]
        lookup = nests.Lookup(nests.Const(Type.I64, 0), expr(2), expr(rng.choice([2, 32, 512])))
        offset, across = random_offset(rng, axes), rng.choice([None, axes[0].index])
        other = offset if rng.random() < 0.7 else random_offset(rng, axes)
        a, b = (
            access(start, rng.choice([Type.I8, Type.F32]), (lookup,) * (rng.random() < 0.2))
            for start in (offset, other + rng.choice([0, 1, 3, 4, -4, 8, 15, 16, 32, -64, 1024]))
        )
        if across and a.offset is b.offset and not a.lookups:
            continue  # The test may assume that a nest writes each element only once.
        answer = footprint.may_overlap(*([footprint.of_access(x, axes, across)] for x in (a, b)))
        answers[answer] += 1
        for width in () if answer else range(1, 5):
            ours, theirs = touched(a, axes, width), touched(b, axes, width)
            for byte in ours.keys() & theirs.keys():
                assert across and len(ours[byte] | theirs[byte]) == 1, (a, b, axes, width)
    assert min(answers[True], answers[False]) > count // 5


ROW, COLUMN = axis(scalar.extent("rows").expr), axis(16)
R, C = ROW.index.expr, COLUMN.index.expr


@pytest.mark.parametrize(
    ("written", "read", "across", "meet"),
    [
        pytest.param(R * 128 + C * 4, R * 128 + C * 4 + 64, None, False, id="halves"),
        pytest.param(R * 128 + C * 4, R * 128 + C * 4 + 60, None, True, id="one column shared"),
        pytest.param(R * 128 + C * 4, R * 128 + C * 4 + 60, ROW.index, False, id="in one row"),
        pytest.param(R * 128 + C * 8, R * 128 + C * 8 + 4, None, False, id="alternate"),
        pytest.param(R * 64 + C * 4, R * 64 + C * 4 + 64, ROW.index, True, id="next row"),
        pytest.param(R * 64 + C * 4, R * 64 + C * 4 + 64, COLUMN.index, False, id="one column"),
        pytest.param(R * 64 + C * 4, C * 64 + R * 4, ROW.index, True, id="transposed"),
    ],
)
def test_known_patterns(written, read, across, meet):
    a, b = ([footprint.of_access(access(x), [ROW, COLUMN], across)] for x in (written, read))
    assert footprint.may_overlap(a, b) == meet


def test_rows_of_a_length_known_only_at_run_time_are_apart():
    length = scalar.extent("length").expr
    column = axis(length)
    start, at = R * length * 4, column.index.expr * 4
    forwards = footprint.of_access(access(start + at), [ROW, column], ROW.index)
    for last, meet in (length - 1, False), (length, True):
        backwards = footprint.of_access(access(start + last * 4 - at), [ROW, column], ROW.index)
        assert footprint.may_overlap([forwards], [backwards]) == meet

"""Random bodies that rebind and move tensors in loops that carry nothing by assignment.

The oracle is a model of the documented rules, on plain numbers.
"""

import collections
import dataclasses
import importlib.util
import itertools
import random
from typing import NamedTuple

import pytest
import torch

import pypto
from pypto.error import PyptoError

PLACES = "a", "b", "state.c"
FACTORS = 2, 1
HEADER = """\
from types import SimpleNamespace
from pypto import cond, is_loop_begin, is_loop_end, loop, loop_unroll
def body(x, out):
    n, a, b = x.shape[0] - 2, x[0:1, :] + 1.0, x[0:1, :] + 2.0
    state = SimpleNamespace(c=x[0:1, :] + 3.0)
"""


class Assign(NamedTuple):
    place: str
    is_move: bool
    operands: list[str]
    row: str


class Alias(NamedTuple):
    place: str
    other: str


class Store(NamedTuple):
    place: str
    row: str


class If(NamedTuple):
    test: str
    then: list
    otherwise: list


class For(NamedTuple):
    index: str
    count: str
    is_unrolled: bool
    body: list


def block(rng, indices=(), depth=0):
    return [statement(rng, indices, depth) for _ in range(rng.randint(1, 3))]


def statement(rng, indices, depth):
    row, kind = rng.choice(indices or ["0"]), rng.random()
    if kind < (0.25 if indices else 0.6) and len(indices) < 2 and depth < 3:
        index, count = f"i{depth}", rng.choice("nnnn12")
        return For(index, count, rng.random() < 0.3, block(rng, (*indices, index), depth + 1))
    if kind < 0.45 and depth < 3:
        tests = [f"is_loop_begin({row})", f"is_loop_end({row})", f"{row} == 1"] if indices else []
        test = rng.choice([*tests, "n > 2"])
        return If(test, block(rng, indices, depth + 1), block(rng, indices, depth + 1))
    if 0.45 < kind < 0.52:
        return Alias(*rng.sample(PLACES, 2))
    if kind < 0.85:
        return Assign(rng.choice(PLACES), kind > 0.75, rng.sample(PLACES, rng.randint(0, 2)), row)
    return Store(rng.choice(PLACES), row)


def lines(statements, indent="    "):
    for node in statements:
        match node:
            case Assign(place, is_move, operands, row):
                value = " + ".join([f"x[{row} : {row} + 1, :] * 2.0", *operands])
                yield f"{indent}{place}{'[:]' * is_move} = {value}"
            case Alias(place, other):
                yield f"{indent}{place} = {other}"
            case Store(place, row):
                yield f"{indent}out[{row}:, :] = out[{row} : {row} + 1, :] + {place}"
            case If(test, then, otherwise):
                yield f"{indent}if cond({test}):"
                yield from lines(then, indent + "    ")
                yield f"{indent}else:"
                yield from lines(otherwise, indent + "    ")
            case For(index, count, is_unrolled, body):
                unrolled = f"{index}, _ in loop_unroll({count}, unroll_list={FACTORS})"
                yield f"{indent}for {unrolled if is_unrolled else f'{index} in loop({count})'}:"
                yield from lines(body, indent + "    ")


clock = itertools.count().__next__


@dataclasses.dataclass(eq=False)
class Cell:
    value: float
    inputs: tuple = ()  # the places that the value was computed from, each with its cell
    birth: int = dataclasses.field(default_factory=clock)
    uncarried: tuple = ()  # the places through which it is an error to read it
    may_be_a_copy: bool = False

    def follows(self, place, old, since):
        """Whether it comes from `old` in `place`, through cells made after the time `since`."""
        found = (x == (place, old) or x[1].follows(place, old, since) for x in self.inputs)
        return self.birth > since and any(found)


class UncarriedRead(Exception):
    pass


class Unspecified(Exception):
    pass


def rebound(statements):
    for node in statements:
        match node:
            case Assign(place, False) | Alias(place):
                yield place
            case If(_, then, otherwise):
                yield from rebound(then + otherwise)
            case For(body=body):
                yield from rebound(body)


class Model:
    def __init__(self, n, x):
        self.x, self.out, self.has_repeated = x, [0.0] * len(x), False
        self.cells = {place: Cell(x[0] + k + 1) for k, place in enumerate(PLACES)}
        self.scalars, self.moves, self.aliased, self.entries = {"n": n}, [], [], []

    def read(self, place):
        if place in self.cells[place].uncarried:
            raise UncarriedRead
        return self.cells[place].value

    def scalar(self, text):
        for function in "is_loop_begin", "is_loop_end":
            text = text.replace(f"{function}(", f"({function}_")
        return eval(text, {}, self.scalars)

    def run(self, statements):
        for node in statements:
            match node:
                case Assign(place, is_move, operands, row):
                    value = 2 * self.x[self.scalar(row)] + sum(map(self.read, operands))
                    if is_move:
                        self.move(self.cells[place], value)
                    else:
                        self.cells[place] = Cell(value, tuple((x, self.cells[x]) for x in operands))
                case Alias(place, other):
                    self.cells[place] = self.cells[other]
                    self.aliased.append(place)
                case Store(place, row):
                    self.out[self.scalar(row)] += self.read(place)
                case If(test, then, otherwise):
                    self.run(then if self.scalar(test) else otherwise)
                case For(_, count, is_unrolled, _):
                    start, stop = 0, self.scalar(count)
                    for step in FACTORS if is_unrolled else [1]:
                        self.loop(node, trips := range(start, stop - step + 1, step), stop)
                        start += step * len(trips)

    def move(self, cell, value):
        # Whether such a move reaches the next trip of the outer loop is not documented.
        if cell.may_be_a_copy and any(cell in entries.values() for entries in self.entries):
            raise Unspecified
        self.moves.append(cell)
        cell.value, cell.inputs, cell.uncarried = value, (), ()

    def loop(self, node, trips, stop):
        """Each trip starts from the bindings before the loop. The last assignment outlasts it."""
        before, after, updates = dict(self.cells), dict(self.cells), collections.Counter()
        self.entries.append(before)
        start = clock()
        for i in trips:
            self.cells, moves, aliased = dict(before), len(self.moves), len(self.aliased)
            self.scalars[node.index] = i
            self.scalars[f"is_loop_begin_{node.index}"] = i == 0
            self.scalars[f"is_loop_end_{node.index}"] = i + trips.step >= stop
            self.run(node.body)
            for place, cell in self.cells.items():
                updates[place] += cell.follows(place, before[place], start)
                is_assigned = cell is not before[place] or place in self.aliased[aliased:]
                if is_assigned or cell in self.moves[moves:]:
                    after[place] = cell
        self.entries.pop()
        self.cells, self.has_repeated = after, self.has_repeated or len(trips) > 1
        for place in rebound(node.body):
            after[place].may_be_a_copy |= bool(self.entries)
            if updates[place] > 1 and after[place].follows(place, before[place], start):
                after[place].uncarried += (place,)


def launcher(form, body):
    def wrapped(*tensors):
        return [pypto.from_torch(tensor, dynamic_axis=[0]) for tensor in tensors]

    if form != "recording":
        kernel = pypto.jit(body)
        return lambda *tensors: kernel(*wrapped(*tensors))
    parameters = [pypto.tensor([-1, 8], pypto.DT_FP32) for _ in range(2)]
    with pypto.function("body", *parameters):
        body(*parameters)
    return lambda *tensors: pypto.runtime._device_run_once_data_from_host(*wrapped(*tensors))


def check(form, seed, folder):
    rng = random.Random(seed)
    program = [*block(rng), Store(rng.choice(PLACES), "0")]
    text = HEADER + "\n".join(lines(program)) + "\n"
    (path := folder / f"body{seed}.py").write_text(text)
    spec = importlib.util.spec_from_file_location(path.stem, path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    launch = launcher(form, module.body)
    for n in range(5):
        x = 10.0 * torch.arange(1, n + 3)[:, None].repeat(1, 8)
        model, out = Model(n, x[:, 0].tolist()), torch.zeros_like(x)
        try:
            model.run(program)
        except UncarriedRead:
            model.out = "an error"
        except Unspecified:
            continue
        try:
            launch(x, out)
        except PyptoError as error:
            # The compiler cannot know which paths will be taken, so it may refuse more.
            is_fair = model.has_repeated and "carries nothing" in str(error)
            assert is_fair, f"n = {n}: {error}\n{text}"
        else:
            assert out[:, 0].tolist() == model.out, f"n = {n}\n{text}"


@pytest.mark.filterwarnings("ignore:.*PyPTO 0.1.1")
@pytest.mark.parametrize("form", ["recording", "jit of 0.1.1", "debugged"])
def test_random_bodies_follow_the_rules(form, tmp_path, monkeypatch, exhaustive):
    monkeypatch.setenv("PYPTO_BACKEND", "interpreter")
    monkeypatch.setenv("PYPTO_DEBUG", str(int(form == "debugged")))
    for seed in range(1000 if exhaustive else 5):
        check(form, seed, tmp_path)

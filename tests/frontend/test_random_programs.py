"""Random control flow over names and handles, against the same text run as plain Python."""

import linecache
import random
import types

import pytest
import torch
from forms import run

import pypto

ROWS, WIDTH = 6, 4


class Plain:
    """A handle to a vector, of which only the valid elements are stored."""

    def __init__(self, values):
        self.values = values

    def __add__(self, other):
        if not isinstance(other, Plain):
            return Plain(self.values + other)
        return Plain(self.values + padded(other.values)[: len(self.values)])

    def __setitem__(self, key, other):
        self.values = other.values


def padded(values):
    return torch.cat([values, values.new_zeros(WIDTH - len(values))])


def plain_emit(t, n, log, count):
    row = count[0]
    log[row, : len(t.values)], log[row, WIDTH] = t.values, n
    count[0] += 1


def plain_patch(t, at):
    t.values = padded(t.values)[: max(len(t.values), at + 1)]
    t.values[at] = 7


def traced_emit(t, n, log, count):
    row = count[0]
    log[row:, :] = pypto.unsqueeze(t, 0)
    log[row, WIDTH] = n
    count[0] = row + 1


PLAIN = {
    "loop": range,
    "chunks": lambda n: [(i, 2) for i in range(0, n - 1, 2)] + [(n - 1, 1)] * (n % 2),
    "cond": bool,
    "row": lambda x, r, n: Plain(x[r, :n].clone()),
    "blank": lambda: Plain(torch.zeros(WIDTH, dtype=torch.int32)),
    "at": lambda x, k: int(x[k % ROWS, 0]),
    "emit": plain_emit,
    "patch": plain_patch,
}
TRACED = {
    "loop": pypto.loop,
    "chunks": lambda n: pypto.loop_unroll(n, unroll_list=[2]),
    "cond": pypto.cond,
    "row": lambda x, r, n: pypto.view(x[r], [WIDTH], [0], valid_shape=[n]),
    "blank": lambda: pypto.tensor([WIDTH], pypto.DT_INT32),
    "at": lambda x, k: x[k % ROWS, 0],
    "emit": traced_emit,
    "patch": lambda t, at: t.assemble(pypto.full([1], 7, pypto.DT_INT32), [at]),
}


class Writer:
    """`a` and `b` are rebound and may alias, `p` and `q` are moved into, and `m` is both."""

    def __init__(self, seed, rebinds):
        self.random, self.rebinds = random.Random(seed), rebinds
        self.lines, self.indices, self.conditions = [], [], 0

    def integer(self):
        index = self.random.choice(["1", *self.indices])
        return self.random.choice([index, f"at(x, {index})", f"n + {index}", "k", "2"])

    def value(self):
        pick = self.random.choice
        length = pick([WIDTH, WIDTH, 2, *self.indices])
        fresh = f"row(x, {self.random.randrange(ROWS)}, {length})"
        return pick([fresh, f"{pick('abpqm')} + {pick('abpqm')}", f"{pick('abpqm')} + 1"])

    def statement(self):
        pick = self.random.choice
        options = [
            f"{pick('pqm')}[:] = {pick([self.value(), self.value(), pick('abpq'), 'blank()'])}",
            f"patch({pick('pqm')}, {self.random.randrange(WIDTH)})",
            f"emit({pick('abpqm')}, {self.integer()}, log, count)",
        ]
        if self.rebinds:
            options += [
                f"{pick('abm')} = {pick([self.value()] * 5 + ['blank()'])}",
                pick(["a = b", "b = a", "a, b = b, a", "n, k = k, n", "n += 1"]),
                f"{pick('nk')} = {self.integer()}",
                f"if False: {pick('abpqmnk')} = None",
                f"held[{pick('01')}] = held[{pick('01')}] + {pick('abpqm')}",
                f"emit(held[{pick('01')}], 0, log, count)",
            ]
        return pick(options)

    def block(self, depth):
        for _ in range(self.random.randint(1, 4)):
            indent, kind = "    " * depth, self.random.random() if depth < 4 else 1
            if kind < 0.25:
                count = self.random.choice(["0", "1", "2", "3", "at(x, 1)", "at(x, 2) > 1"])
                header = self.random.choice([" in loop", " in loop", ", _ in chunks"])
                self.lines.append(f"{indent}for i{depth}{header}({count}):")
                self.indices.append(f"i{depth}")
                self.block(depth + 1)
                self.indices.pop()
            elif kind < 0.45 and (self.rebinds or (self.indices and self.conditions < 4)):
                self.conditions += 1
                self.lines.append(f"{indent}if cond(({self.integer()}) % 2 == 1):")
                self.block(depth + 1)
                if self.random.random() < 0.5:
                    self.lines.append(f"{indent}else:")
                    self.block(depth + 1)
            else:
                self.lines.append(indent + self.statement())

    def program(self):
        self.lines += [
            "def body(x, log, count):",
            "    a, b, p, q, m = row(x, 0, 4), row(x, 1, 3), row(x, 2, 4), blank(), row(x, 3, 2)",
            "    n, k, held = 0, at(x, 3), [row(x, 4, 4)] * 2",
        ]
        for _ in range(3):
            self.block(1)
        self.lines += [f"    emit({t}, {n}, log, count)" for t, n in zip("abpqm", "nknkn")]
        self.lines.append("    emit(held[0] + held[1], 0, log, count)")
        return "\n".join(self.lines) + "\n"


def define(text, name, namespace):
    """Defines `body` the way a notebook cell would."""
    linecache.cache[name] = (len(text), None, text.splitlines(True), name)
    module = types.ModuleType(name)
    vars(module).update(namespace)
    exec(compile(text, name, "exec"), vars(module))
    return module.body


@pytest.mark.parametrize("form", ["jit", "recording"])
def test_random_programs_behave_as_in_python(backend, form, exhaustive):
    for seed in range(1500 if exhaustive else 60 if backend == "interpreter" else 8):
        text = Writer(seed, rebinds=form == "jit").program()
        x = torch.randint(4, (ROWS, WIDTH), generator=torch.Generator().manual_seed(seed)).int()
        logs = [torch.full((400, WIDTH + 1), -1, dtype=torch.int32) for _ in range(2)]
        define(text, "<plain>", PLAIN)(x, logs[0], [0])
        body = define(text, f"<cell {form} {seed}>", TRACED)
        try:
            run(form, body, x, logs[1], torch.zeros(1, dtype=torch.int32))
            assert torch.equal(*logs)
        except Exception as error:
            error.add_note(f"seed {seed}:\n{text}")
            raise

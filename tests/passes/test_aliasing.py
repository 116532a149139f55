"""Arguments that share one allocation get the sequential result, and are not copied for it."""

import itertools
import math
import random

import pytest
import torch

import pypto
from pypto import DYNAMIC, STATIC, Tensor
from pypto.backends.cpu import compiler, target
from pypto.backends.cpu import kernel as cpu_kernel
from pypto.ir import nests, scalar
from pypto.ir import tile as ir
from pypto.ir.builder import Builder
from pypto.ir.expr import expr
from pypto.ir.overflow import Limits
from pypto.ir.types import Type
from pypto.passes.bufferize import lowering
from pypto.passes.tile import aliasing
from pypto.runtime import disk_cache, executable, linker

ROWS, TOKENS = 4096, 3


def moved(cache, out, at, row):
    out.move(pypto.scatter_update(cache, -2, at, row))


def assembled(cache, out, at, row):
    whole = pypto.view(cache, cache.shape, [0, 0])
    pypto.assemble(pypto.scatter_update(whole, -2, at, row), [0, 0], out)


def flattened(cache, out, at, row):
    pages = pypto.reshape(cache, [cache.shape[0] // 4, 4, 1, cache.shape[1]], inplace=True)
    out[:] = pypto.scatter_update(pages, -2, at, pypto.reshape(row, [1, 1, *row.shape]))


def reshaped_back(cache, out, at, row):
    pages = pypto.reshape(cache, [cache.shape[0] // 4, 4, 1, cache.shape[1]], inplace=True)
    updated = pypto.scatter_update(pages, -2, at, pypto.reshape(row, [1, 1, *row.shape]))
    out.move(pypto.reshape(updated, cache.shape))


def scattered(cache, out, at, row):
    cache.scatter_(0, pypto.expand_clone(at, row.shape), row)


def scattered_out(cache, out, at, row):
    out.move(pypto.scatter(cache, 0, pypto.expand_clone(at, row.shape), row))


def put(cache, out, at, row):
    pypto.index_put_(cache, [pypto.reshape(at, [1])], row)
    out.move(cache)


def stored(cache, out, at, row):
    pypto.assemble(row, [at[0, 0], 0], cache)


# Each update, and whether it takes a cache of dynamic size.
UPDATES = [(x, True) for x in (moved, flattened, put, stored)]
UPDATES += [
    (x, False) for x in (moved, assembled, flattened, reshaped_back, scattered, scattered_out)
]

# The second view of an allocation whose first is `[ROWS, 16]` of INT32.
VIEWS = {
    "other type": lambda x: x.view(torch.int8),
    "other start": lambda x: x.flatten()[8:-56].view(-1, 16),
    "other shape": lambda x: x.view(-1, 8),
    "all three": lambda x: x.flatten()[4 : 4 + 4 * ROWS].view(torch.int16).view(-1, 8),
}


def work(program, dims):
    """A bound on the elements that a launch computes or allocates."""

    def of(node, known):
        def most(e):
            return max(scalar.substitute(e, known).hi, 0)

        if isinstance(node, nests.Nest):
            return math.prod(most(axis.hi) for axis in node.axes)
        if isinstance(node, nests.Allocate):
            return most(node.ref.bytes)
        if isinstance(node, nests.For):
            trips = (known | {node.index: expr(k)} for k in range(most(node.count)))
            return sum(of(x, trip) for trip in trips for x in node.body)
        if isinstance(node, ir.If):
            then, otherwise = (sum(of(x, known) for x in side) for side in ir.blocks(node))
            return max(then * bool(most(node.condition)), otherwise)
        return 0

    return sum(of(node, dict(zip(program.dims, map(expr, dims)))) for node in program.body)


@pytest.fixture
def programs(monkeypatch):
    """The buffer IR of the kernels that either code generator compiles."""
    found, run = [], lowering.run
    monkeypatch.setattr(lowering, "run", lambda *a, **k: found.append(run(*a, **k)) or found[-1])
    monkeypatch.setattr(disk_cache, "load", lambda name: None)
    return found


@pytest.mark.sampled
@pytest.mark.parametrize("backend", ["cpu", "gpu"], indirect=True)
@pytest.mark.parametrize(
    ("update", "is_dynamic", "view"),
    [(*x, view) for x, view in zip(UPDATES, itertools.cycle(VIEWS))],
)
def test_an_update_costs_its_rows(programs, backend, update, is_dynamic, view):
    Cache = Tensor([DYNAMIC if is_dynamic else STATIC, STATIC])

    @pypto.jit
    def append(a: Cache, b: Cache, a_out: Cache, b_out: Cache, slots: Tensor(), seen: Tensor()):
        for token in pypto.loop(TOKENS):
            at = slots[token : token + 1, :]
            old = pypto.index_select(a, 0, pypto.reshape(at, [1]))
            update(b, b_out, at, pypto.full([1, b.shape[1]], 7, b.dtype))
            seen[token:, :] = old + pypto.index_select(a, 0, pypto.reshape(at, [1]))
            update(a, a_out, at, old + 1)

    a, slots = torch.randint(99, (ROWS, 16), dtype=torch.int32), torch.tensor([[1], [0], [1]])
    b, seen, wanted = VIEWS[view](a), torch.zeros(TOKENS, 16, dtype=torch.int32), a.clone()
    append(a, b, a, b, slots, seen)
    for token, at in enumerate(slots.flatten()):
        old = wanted[at].clone()
        VIEWS[view](wanted)[at] = 7
        assert torch.equal(seen[token], old + wanted[at])
        wanted[at] = old + 1
    assert torch.equal(a, wanted)
    assert work(programs[-1], [len(a), len(b)] * 2) < 500 * TOKENS


@pytest.mark.parametrize("backend", ["cpu", "gpu"], indirect=True)
@pytest.mark.parametrize("twist", ["plain", "reads an output", "ragged loops"])
def test_separate_outputs_get_the_copy_of_the_last_trip(programs, backend, twist):
    @pypto.jit
    def append(a: Tensor(), b: Tensor(), a_out: Tensor(), b_out: Tensor(), slots: Tensor()):
        for batch in pypto.loop(3):
            for token in pypto.loop(2 - batch if twist == "ragged loops" else 2):
                at, row = slots[batch : batch + 1, token : token + 1], a[0:1, :] + 1
                moved(a, a_out, at, row + a_out[0:1, :] if twist == "reads an output" else row)
                moved(b, b_out, at, pypto.full([1, 8], 7, b.dtype))

    a, slots = (
        torch.randint(99, (64, 16), dtype=torch.int32),
        torch.tensor([[0, 3], [0, 1], [5, 2]]),
    )
    outs, wanted, copies = torch.zeros(2, 64, 16).int(), a.clone(), torch.zeros(2, 64, 16).int()
    append(a, a.view(-1, 8), outs[0], outs[1].view(-1, 8), slots)
    for batch in range(3):
        for at in slots[batch, : 2 - batch if twist == "ragged loops" else 2]:
            wanted[at] = wanted[0] + 1 + copies[0, 0] * (twist == "reads an output")
            copies[0] = wanted
            wanted.view(-1, 8)[at] = 7
            copies[1] = wanted
    assert torch.equal(a, wanted) and torch.equal(outs, copies)
    assert twist != "plain" or work(programs[-1], []) < 3 * a.numel()


@pytest.mark.parametrize("backend", ["cpu", "gpu"], indirect=True)
def test_a_write_through_one_view_does_not_change_what_was_read_through_another(backend):
    @pypto.jit
    def kernel(a: Tensor(), b: Tensor(), out: Tensor()):
        first, old = a[4, 0], a[0:8, :]
        b[0:, :] = a[0:8, :] + 1
        pypto.index_put_(b, [pypto.arange(8)], a[1:9, :])
        for i in pypto.loop(8):
            out[i:, :] = old[i : i + 1, :] + a[i : i + 1, :] + first

    memory, out = torch.randint(99, (12, 512), dtype=torch.int32), torch.zeros(8, 512).int()
    wanted, old = memory.clone(), memory.clone()
    kernel(memory[:9], memory[3:], out)
    wanted[3:11] = wanted[:8] + 1
    wanted[3:11] = wanted[1:9].clone()
    assert torch.equal(memory, wanted)
    assert torch.equal(out, old[:8] + wanted[:8] + old[4, 0])


def test_native_code_accepts_just_the_patterns_that_it_can_serve():
    """The oracle tries every pair. Empty spans and equal starts are frequent."""
    rng, cpu = random.Random(0), target.current()
    for count in 1, 2, 3, 5, 40:
        builder, is_written = Builder(), [rng.random() < 0.5 for _ in range(count)]
        for _ in range(count):
            builder.parameter("x", rng.choice([Type.I8, Type.U8]), [scalar.extent("n").expr])
        function = builder.finish("nothing")
        types = [ref.buffer.dtype for ref in function.params]

        def draw(count=count):
            starts = [64 + rng.randrange(count * count // 2 + 3) for _ in range(count)]
            return [(start, start + rng.randrange(4)) for start in starts]

        pattern = aliasing.find(function.params, is_written, spans := draw())
        program = nests.Program("nothing", function.params, function.dims, (), [])
        generated = cpu_kernel.generate(program, pattern, is_written, Limits(function), cpu)
        binary = compiler.Compilation(cpu).of_module(generated.module, 0, 4096)
        loaded = linker.link(binary, lambda name: linker.routine(name, cpu))
        variant = executable.Variant(loaded, function, pattern)
        for _ in range(100):
            trial = [
                rng.choice(x) if rng.random() < 3 / count else x[0] for x in zip(spans, draw())
            ]
            fits = all(trial[k][0] == trial[x][0] for k, x in enumerate(pattern.leaders))
            pairs = [
                (a, b)
                for a, b in itertools.combinations(range(count), 2)
                if trial[a][0] < trial[b][1] and trial[b][0] < trial[a][1]
            ]
            assert sorted(aliasing.overlapping(trial)) == pairs
            for a, b in pairs:
                if pattern.groups[a] != pattern.groups[b]:
                    fits &= not (is_written[a] or is_written[b])
                elif (trial[a][0], types[a]) == (trial[b][0], types[b]):
                    fits &= pattern.leaders[a] == pattern.leaders[b]
            words = [start for start, _ in trial] + [stop - start for start, stop in trial]
            assert variant.run(words, {}) == fits

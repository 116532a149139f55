"""Past a stated limit comes an error that names it and the line, within capped memory and time."""

import gc
import re
import resource
import sys
import types
import weakref
from pathlib import Path

import children
import pytest
import torch

import pypto
from pypto import Tensor, cond, loop
from pypto.backends.cpu import arena, llvm
from pypto.frontend.jit.rewriting import source
from pypto.frontend.recording import paths
from pypto.language import trace
from pypto.runtime import kernel_cache

STATM = Path("/proc/self/statm")


def capped(function, *args):
    """Gives the function 1 GiB more of address space, and a minute of processor time."""

    def child():
        if STATM.exists():
            size = int(STATM.read_text().split()[0]) * resource.getpagesize() + 2**30
            resource.setrlimit(resource.RLIMIT_AS, (size, size))
        resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
        function(*args)

    children.check(child)


def too_many_operations(x, flags):
    while True:
        x = x + 1.0  # blamed


def too_deep(x, flags):
    for _ in loop(flags[0]):  # blamed
        too_deep(x, flags)


def too_much_scratch(x, flags):
    local = pypto.tensor([2**19, 2**19])
    for i in loop(flags[0]):
        local[i, 0:] = x  # blamed
    for i in loop(flags[1]):
        x[:] = local[flags[i], 0:8]  # blamed


def too_many_paths(x, flags):
    for i in loop(2**20):  # blamed
        for k in range(11):
            bool(cond(i == k))


def launch(form, body):
    def kernel(x: Tensor(), flags: Tensor()):
        body(x, flags)

    tensors = torch.ones(8), torch.ones(8, dtype=torch.int32)
    if form == "jit":
        pypto.jit(kernel)(*tensors)
    else:
        with pypto.function("kernel", *(wrapped := list(map(pypto.from_torch, tensors)))):
            body(*wrapped)
        pypto.runtime._device_run_once_data_from_host(*wrapped)


@pytest.mark.parametrize(
    ("form", "body", "module", "name", "text"),
    [
        ("jit", too_many_operations, trace, "MAX_OPERATIONS", "{:,} traced operations"),
        ("jit", too_deep, trace, "MAX_NESTING", "{}"),
        ("recording", too_deep, trace, "MAX_NESTING", "{}"),
        ("jit", too_much_scratch, arena, "MAX_GIB", "{} GiB"),
        ("recording", too_many_paths, paths, "MAX_PATHS", "{} paths"),
    ],
)
def test_a_limit_is_named_with_the_line(exhaustive, form, body, module, name, text):
    stated = getattr(module, name)

    def refused():
        setattr(module, name, limit := stated if exhaustive else min(stated, 100))
        wanted = f"(?s)limit of {text.format(limit)}.*# blamed"
        with pytest.raises(pypto.error.PyptoError, match=wanted):
            launch(form, body)

    capped(refused)
    page = Path(__file__).parents[2] / "docs" / "limits.md"
    assert re.search(rf"\| {text.format(stated)}\b", page.read_text("utf-8"))


def test_loops_nested_nearly_to_the_limit_compile(exhaustive):
    def nested(x, flags, depth=trace.MAX_NESTING - 1 if exhaustive else 30):
        for _ in loop(flags[depth % 8]):
            nested(x, flags, depth - 1) if depth > 1 else x.move(x + 1.0)

    capped(launch, "jit", nested)


@pytest.mark.skipif(not STATM.exists(), reason="needs a cap on memory")
def test_scratch_that_cannot_be_had_is_an_exception():
    def hungry(x, flags):
        local = pypto.tensor([2**16, 2**16])
        for i in loop(flags[0]):
            local[i, 0:] = x
        x[:] = local[flags[1], 0:8]

    def refused():
        with pytest.raises(pypto.error.PyptoError, match=r"MemoryError.*scratch"):
            launch("jit", hungry)
        launch("jit", lambda x, flags: x.move(x * 2.0))

    capped(refused)


def test_launches_keep_no_object():
    @pypto.jit
    def kernel(x: Tensor([pypto.DYNAMIC])):
        x[0:] = x[0:1] + 1.0

    def blocks_after(launches):
        for k in range(launches):
            kernel(torch.zeros(k % 3 + 1))
        gc.collect()
        return sys.getallocatedblocks()

    before = blocks_after(100)
    assert blocks_after(20_000) - before < 100


def test_kernels_that_are_forgotten_give_back_their_code_and_source(monkeypatch):
    monkeypatch.setattr(kernel_cache, "_CAPACITY", 2)
    monkeypatch.setattr(source, "_KEPT_SOURCES", 2)
    monkeypatch.setattr(source, "_sources", {})
    monkeypatch.setattr(llvm, "_LIBRARIES_PER_LINKER", 1)
    made, link = [], llvm._linker
    monkeypatch.setattr(llvm, "_linker", lambda n: made.append(weakref.ref(x := link(n))) or x)

    def body(x: Tensor(), factor):
        x[:] = x * factor

    x = torch.ones(1)
    for factor in range(2, 8):
        fresh = types.FunctionType(body.__code__.replace(), globals())
        fresh.__annotations__ = body.__annotations__
        pypto.jit(fresh)(x, factor)
        gc.collect()
    assert x.item() == 5040
    assert [linker() is None for linker in made[-6:]] == [True] * 4 + [False] * 2
    assert len(source._sources) == 2

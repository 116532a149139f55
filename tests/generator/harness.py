"""Runs a generated program on both back ends, with every optimisation forced on."""

import ctypes
import dataclasses
import io
import linecache
import mmap
import os
import random
from contextlib import contextmanager, redirect_stdout
from typing import NamedTuple
from unittest import mock

import torch

import pypto
from generator import programs
from pypto import _tuning
from pypto.backends.cpu import context, pipeline
from pypto.backends.interpreter.machine import Machine
from pypto.error import PyptoRtError
from pypto.ir import nests, rewriting, scalar
from pypto.ir import tile as ir
from pypto.ir.types import Type
from pypto.runtime import disk_cache, threads

TORCH = {
    "FP32": torch.float32,
    "BF16": torch.bfloat16,
    "FP16": torch.float16,
    "INT8": torch.int8,
    "INT16": torch.int16,
    "INT32": torch.int32,
    "INT64": torch.int64,
}
WILD = [-(2**63), 2**63 - 1, 2**62, -(2**62) - 3, 2**57 - 1, 2**32, -1, 2**31]
REAL_TOLERANCE = 0.02  # absolute, on values of up to 64 that went through reordered sums

_mprotect = ctypes.CDLL(None).mprotect
_mprotect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def guarded(data, at_end):
    """A copy with an inaccessible page on each side, touching one of them."""
    page = mmap.PAGESIZE
    room = -(-data.nbytes // page) * page
    memory = torch.frombuffer(mmap.mmap(-1, room + 2 * page), dtype=torch.uint8)
    for offset in 0, page + room:
        assert _mprotect(memory.data_ptr() + offset, page, 0) == 0
    start = page + (room - data.nbytes) * at_end
    return memory[start : start + data.nbytes].view(data.dtype).view(data.shape).copy_(data)


def arguments(program, seed):
    """The tensors, and whether two of them share memory."""
    rng, generator, tensors = random.Random(seed), torch.Generator().manual_seed(seed), []
    for x in program.params:
        data = torch.randint(
            *((-2, 9) if x is programs.TABLE else (-8, 9)), x.shape, generator=generator
        )
        if x is programs.WILD:
            data = torch.tensor(WILD)
        elif program.real and x.dtype == "FP32":
            data = torch.randn(x.shape, generator=generator)
        tensors.append(guarded(data.to(TORCH[x.dtype]), rng.random() < 0.7))
    pairs = [
        (a, b)
        for b in range(len(tensors) - 2)
        for a in range(b)
        if tensors[a].dtype == tensors[b].dtype
    ]
    if not pairs or rng.random() < 0.6:
        return tensors, False
    a, b = rng.choice(pairs)
    shift = rng.choice([0, 0, 0, 1, tensors[a].shape[-1]])
    both = torch.cat([tensors[a].flatten(), tensors[b].flatten()])
    shared = guarded(both[: max(tensors[a].numel(), shift + tensors[b].numel())], True)
    for k, start in (a, 0), (b, shift):
        tensors[k] = shared[start : start + tensors[k].numel()].view(tensors[k].shape)
    return tensors, True


def _backwards(node):
    """Threads seldom meet in small loops, so independence is also tested by reversing them."""
    if not (isinstance(node, nests.For) and node.may_be_parallel):
        return [node]
    index = scalar.counter("backwards", node.count)
    turned = scalar.select(node.parallel or node.apart, node.count - 1 - index.expr, index.expr)
    flip = nests.Let(node.index, nests.Index(Type.I64, turned))
    return [dataclasses.replace(node, index=index, body=[flip, *node.body])]


def _features(program):
    for node in ir.walk(program.body):
        yield type(node).__name__.lower()
        if isinstance(node, nests.For) and node.parallel and node.count.hi > 1:
            yield "blocked" if node.index.name == "block" else "threaded"
        elif isinstance(node, nests.For) and node.apart.terms:
            yield "inspected"
        if any(buffer.name == "contributions" for buffer in nests.buffers(node)):
            yield "split"
        if sum(isinstance(x, nests.Apply) for x in nests.values(nests.operands(node))) > 1:
            yield "fused"


class Outcome(NamedTuple):
    tensors: list
    aliased: bool
    faults: set  # the messages of all that the interpreter meets, or the one that a back end raises


def run(program, seed, backend, printed=None):
    """A launch runs to its end whatever checks fail, so its results can still be compared."""
    tensors, aliased = arguments(program, seed)
    faults = set()
    name, namespace = "<generated>", {}
    linecache.cache[name] = len(program.source), None, program.source.splitlines(True), name
    with (
        mock.patch.dict(os.environ, PYPTO_BACKEND=backend),
        pypto.options(verify_options={"enable_pass_verify": printed is not None}),
        redirect_stdout(printed),
        mock.patch.object(Machine, "note", lambda m, fault: faults.add(str(fault.error(m.sites)))),
    ):
        exec(compile(program.source, name, "exec"), namespace)
        try:
            namespace["launch"](*tensors)
        except PyptoRtError as error:
            if not ("is out of range" in str(error) or "does not fit" in str(error)):
                raise
            faults.add(str(error))
    return Outcome(tensors, aliased, faults)


@contextmanager
def optimisations_forced(seed, features):
    """Lowers the thresholds that small programs would not reach. Adds to `features`."""
    rng = random.Random(seed)

    def observed(*arguments, lower=pipeline.lower):
        lowered = lower(*arguments)
        features.update(_features(lowered))
        body = rewriting.expanded(lowered.body, _backwards) if seed % 2 else lowered.body
        return dataclasses.replace(lowered, body=body)

    usual = _tuning.options()
    thresholds = _tuning.tuned(
        block_bytes=rng.choice([64, 512, usual.block_bytes]),
        lazy_zeroing_bytes=rng.choice([0, 2**62]),
        partial_zeroing_bytes=0,
        streamed_output_bytes=rng.choice([0, usual.streamed_output_bytes]),
        versioned_points=rng.choice([2, 2, usual.versioned_points]),
        prefetched_points=2,
        inspection_elements=0,
        inspection_elements_per_row=0,
        inspection_run=0,
        split_elements=0,
        split_ratio=0,
        split_iterations=rng.choice([2, 3, 64]),
        major_nests=rng.choice([1, *[usual.major_nests] * 4]),
        threaded_cycles=1,
        chunk_cycles=1,
    )
    with (
        thresholds,
        mock.patch.object(pipeline, "lower", observed),
        # The cache's key knows nothing of reversed loops or planted bugs.
        mock.patch.object(disk_cache, "load", lambda name: None),
        mock.patch.object(disk_cache, "save", lambda name, binary: None),
    ):
        yield


def check(seed):
    """What the program exercised, and what differed, if anything."""
    program = programs.generate(seed)
    features = {"recorded" if program.recorded else "jit"}
    printed = io.StringIO(), io.StringIO()
    wanted = run(program, seed, "interpreter", printed[0])
    for scratch in threads.idle:
        for words in scratch.shared_words, *scratch.words[:, context.LOCALS // 8 :]:
            words[: 2**15] = 0x7B7B7B7B7B7B7B7B  # shows a read of what was never written
    with optimisations_forced(seed, features):
        got = run(program, seed, "cpu", printed[1])
    if printed[0].getvalue() != printed[1].getvalue():
        return features, f"it prints {printed[1].getvalue()}, not {printed[0].getvalue()}"
    return features | traits(wanted), difference(program, got, wanted)


def traits(outcome):
    return set(["aliased"] * outcome.aliased + ["fault"] * bool(outcome.faults))


def difference(program, got, wanted):
    if not got.faults <= wanted.faults or bool(got.faults) != bool(wanted.faults):
        return f"it raises {got.faults or 'nothing'}, but the faults are {wanted.faults or 'none'}"
    for x, ours, theirs in zip(program.params, got.tensors, wanted.tensors):
        close = (ours - theirs).abs() <= REAL_TOLERANCE if program.real else ours == theirs
        if not close.all():
            at = tuple((~close).nonzero()[0].tolist())
            return f"{x.name}{list(at)} is {ours[at]}, not {theirs[at]}"
    return None

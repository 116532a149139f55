"""Runs a generated program on both back ends, with every optimisation forced on."""

import dataclasses
import functools
import io
import linecache
import os
import random
from contextlib import contextmanager, redirect_stdout
from typing import NamedTuple
from unittest import mock

import torch

import pypto
from generator import coverage, programs, whole_tensors
from generator.memory import guarded, spread
from generator.writer import FOUR_BITS
from pypto import _tuning
from pypto.backends.cpu import context, pipeline
from pypto.backends.interpreter.machine import Machine
from pypto.error import PyptoRtError
from pypto.ir import nests, remarks, rewriting, scalar
from pypto.ir.types import Type
from pypto.runtime import disk_cache, threads

TORCH = {
    "DOUBLE": torch.float64,
    "FP32": torch.float32,
    "BF16": torch.bfloat16,
    "FP16": torch.float16,
    "INT8": torch.int8,
    "INT16": torch.int16,
    "INT32": torch.int32,
    "INT64": torch.int64,
    "UINT8": torch.uint8,
    "FP8E4M3": torch.float8_e4m3fn,
    "FP8E5M2": torch.float8_e5m2,
    "FP8E8M0": torch.float8_e8m0fnu,
    **dict.fromkeys(FOUR_BITS, torch.uint8),
}
REAL_TOLERANCE = 0.02  # absolute, on values of up to 64 that went through reordered sums
# Scratch memory is filled with this. It is NaN in each float type, so even a product by 0 shows it.
_NEVER_WRITTEN = 0x7FFB7FFB7FFB7FFB
_FAULTS = "is out of range", "does not fit", "depends on the path taken"

# Each program takes one of these values for a field of `CompileOptions`, so that small programs
# get the plans of large ones. USUAL leaves the field as it is.
USUAL = None
THRESHOLDS = {
    "merged_rows": [8, 40, USUAL, USUAL],
    "merged_columns": [8, 40, USUAL, USUAL],
    "merged_depth": [8, 40, USUAL, USUAL],
    "tiled_elements": [4, 64, 2**13, USUAL],
    "tiled_product_elements": [64, 2**14, USUAL],
    "block_bytes": [64, 512, USUAL],
    "lazy_zeroing_bytes": [0, 2**62],
    "partial_zeroing_bytes": [0],
    "cached_bytes": [0, USUAL],
    "versioned_points": [2, 2, USUAL],
    "prefetched_points": [2],
    "inspection_cycles": [0],
    "inspection_cycles_per_row": [0],
    "inspection_run": [0],
    "split_cycles": [0],
    "split_ratio": [0],
    "split_iterations": [2, 3, 64],
    "streamed_rows": [2, USUAL, USUAL],
    "small_weights": [0, 0, USUAL],
    "near_bytes": [256, 2048, USUAL],
    "pass_lines": [1, 3, USUAL],
    "crowding_bytes": [64, 64, USUAL],
    "block_rows": [7, 24, USUAL],
    "packed_a_bytes": [0, USUAL, USUAL],
    "block_columns": [16, 32, USUAL],
    "packed_b_bytes": [512, 2048, USUAL],
    "hoisted_bytes": [0, USUAL, USUAL],
    "major_nests": [1, USUAL, USUAL, USUAL, USUAL],
    "threaded_cycles": [1],
    "chunk_cycles": [1],
    "part_length": [2048, USUAL, USUAL, USUAL],
}


def _data(x, real, generator):
    if isinstance(x.values, tuple):
        return torch.tensor(x.values)
    if real and x.dtype == "FP32":
        return torch.randn(x.shape, generator=generator)
    # A kernel sees twice as many FP4 elements as torch does, and as many INT4 elements.
    shape = [*x.shape[:-1], x.shape[-1] // (2 if x.dtype.startswith("FP4") else 1)]
    data = torch.randint(x.values.start, x.values.stop, shape, generator=generator)
    if x.has_nan:
        # The last element is the likeliest to lie outside a valid box.
        data = data.float()
        data.view(-1)[[-1, int(torch.randint(data.numel(), (), generator=generator))]] = torch.nan
    return data.to(TORCH[x.dtype])


def arguments(program, seed):
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    tensors = [
        guarded(_data(x, program.real, generator), rng.random() < 0.7) for x in program.params
    ]
    if program.shared:
        a, b = program.shared
        shift = min(rng.choice([0, 0, 0, 1, tensors[a].shape[-1]]), tensors[a].numel())
        both = torch.cat([tensors[a].flatten(), tensors[b].flatten()])
        shared = guarded(both[: max(tensors[a].numel(), shift + tensors[b].numel())], True)
        for k, start in (a, 0), (b, shift):
            tensors[k] = shared[start : start + tensors[k].numel()].view(tensors[k].shape)
    return tensors


def _backwards(node):
    """Threads seldom meet in small loops, so independence is also tested by reversing them."""
    if not (isinstance(node, nests.For) and node.may_be_parallel):
        return [node]
    index = scalar.counter("backwards", node.count)
    turned = scalar.select(node.parallel or node.apart, node.count - 1 - index.expr, index.expr)
    flip = nests.Let(node.index, nests.Index(Type.I64, turned))
    return [dataclasses.replace(node, index=index, body=[flip, *node.body])]


class Outcome(NamedTuple):
    tensors: list
    faults: set  # the messages of all that the interpreter meets, or the one that a back end raises


@functools.lru_cache(maxsize=1)
def _compiled(source):
    """The back ends share one code object, so that the front end rewrites it only once."""
    name = "<generated>"
    linecache.cache[name] = len(source), None, source.splitlines(True), name
    return compile(source, name, "exec")


def is_strided(program, seed):
    """Whether the back ends get strided arguments. The recording form takes none."""
    return not program.recorded and random.Random(f"strided {seed}").random() < 0.4


def run(program, seed, backend, printed=None, strided=False):
    """A launch runs to its end whatever checks fail, so its results can still be compared."""
    tensors, faults, namespace = arguments(program, seed), set(), {}
    copies, given = spread(tensors, random.Random(seed)) if strided else ([], tensors)
    # Printing needs verification to be on, under which prepacked operands keep a plain layout.
    prints = printed is not None and "pass_verify_print" in program.source
    with (
        mock.patch.dict(os.environ, PYPTO_BACKEND=backend),
        pypto.options(verify_options={"enable_pass_verify": prints}),
        redirect_stdout(printed),
        mock.patch.object(Machine, "note", lambda m, fault: faults.add(str(fault.error(m.sites)))),
    ):
        exec(_compiled(program.source), namespace)
        prepacked = program.prepacked if backend == "cpu" else ()
        given = [pypto.prepack(x) if k in prepacked else x for k, x in enumerate(given)]
        try:
            namespace["launch"](*given)
        except PyptoRtError as error:
            if not any(words in str(error) for words in _FAULTS):
                raise
            faults.add(str(error))
    for copy in copies:
        copy.bring_back()
    return Outcome(tensors, faults)


@contextmanager
def optimisations_forced(seed, features):
    """Lowers the thresholds that small programs would not reach. Adds to `features`."""

    def observed(*arguments, lower=pipeline.lower):
        lowered = lower(*arguments)
        body = rewriting.expanded(lowered.body, _backwards) if seed % 2 else lowered.body
        return dataclasses.replace(lowered, body=body)

    # Each field has its own stream, so that a new row in the table changes no other's value.
    drawn = {name: random.Random(f"{name} {seed}").choice(x) for name, x in THRESHOLDS.items()}
    with (
        _tuning.tuned(**{name: value for name, value in drawn.items() if value is not USUAL}),
        remarks.listening() as heard,
        mock.patch.object(pipeline, "lower", observed),
        # The cache's key knows nothing of reversed loops or planted bugs.
        mock.patch.object(disk_cache, "load", lambda name: None),
        mock.patch.object(disk_cache, "save", lambda name, binary: None),
    ):
        yield
    features.update(coverage.features(heard))


def check(seed):
    """What the program exercised, and what differed, if anything."""
    program = programs.generate(seed)
    features = set()
    printed = io.StringIO(), io.StringIO()
    wanted = run(program, seed, "interpreter", printed[0])
    strided = is_strided(program, seed)
    if strided and seed % 4 == 0:
        got = run(program, seed, "interpreter", io.StringIO(), strided)
        if problem := difference(program, got, wanted):
            return features, f"on the interpreter, {problem}"
    if seed >= programs.WHOLE_TENSORS:
        whole_tensors.run_in_torch(program, tensors := arguments(program, seed), TORCH)
        if problem := difference(program, wanted, Outcome(tensors, set())):
            return features, f"beside PyTorch, {problem}"
    for scratch in threads.idle:
        for words in scratch.shared_words, *scratch.words[:, context.LOCALS // 8 :]:
            words[: 2**15] = _NEVER_WRITTEN
    with optimisations_forced(seed, features):
        got = run(program, seed, "cpu", printed[1], strided)
    if printed[0].getvalue() != printed[1].getvalue():
        return features, f"it prints {printed[1].getvalue()}, not {printed[0].getvalue()}"
    return features | traits(program, wanted), difference(program, got, wanted)


def traits(program, outcome):
    form = "recorded" if program.recorded else "jit"
    found = {"aliased": program.shared, "fault": outcome.faults, "fp64": "DOUBLE" in program.source}
    return {form, *filter(found.get, found)}


def difference(program, got, wanted):
    if not got.faults <= wanted.faults or bool(got.faults) != bool(wanted.faults):
        return f"it raises {got.faults or 'nothing'}, but the faults are {wanted.faults or 'none'}"
    return other_value(program, got, wanted)


def other_value(program, got, wanted):
    for x, ours, theirs in zip(program.params, got.tensors, wanted.tensors):
        if torch.equal(ours.view(torch.uint8), theirs.view(torch.uint8)):
            continue
        if ours.is_floating_point():
            ours, theirs = ours.float(), theirs.float()
        close = torch.isclose(ours, theirs, 0, REAL_TOLERANCE * program.real, equal_nan=True)
        if not close.all():
            at = tuple((~close).nonzero()[0].tolist())
            return f"{x.name}{list(at)} is {ours[at]}, not {theirs[at]}"
    return None

"""Interprets a generated program after each tile pass, to find the one that changes its meaning."""

from unittest import mock

import numpy as np

from generator import harness, programs
from pypto.backends import interpreter
from pypto.backends.cpu import pipeline, target
from pypto.backends.gpu import lowering
from pypto.backends.interpreter.machine import Machine
from pypto.ir import remarks, scalar
from pypto.ir import tile as ir
from pypto.passes.tile import aliasing


class _Machine(Machine):
    """Collects every fault, and runs a loop backwards wherever its `apart` allows any order."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.faults = set()

    def note(self, fault):
        self.faults.add(fault)

    def execute(self, node):
        if isinstance(node, ir.For) and scalar.evaluate(node.apart, self.syms):
            for index in reversed(range(scalar.evaluate(node.count, self.syms))):
                self.syms[node.index] = index
                self.block(node.body)
        else:
            super().execute(node)


def _versions(function, memory, seed):
    """The result of each tile pass of one back end, with the name of the first that gave it."""
    spans = [(data.ctypes.data, data.ctypes.data + data.nbytes) for data in memory]
    pattern = aliasing.find(function.params, aliasing.written(function), spans)
    with harness.optimisations_forced(seed, set()), remarks.listening() as heard:
        if seed % 4:
            pipeline.lower(function, pattern, target.current())
        else:
            lowering.lower(function, pattern)
    found = {function: "tracing"}
    for name, result in (remark.detail for remark in heard if remark.kind == "pass"):
        if isinstance(result, ir.Function):
            found.setdefault(result, name)
    return found


def _outcome(function, memory, dims):
    """The final arguments, and the faults. The memory is left as it was."""
    saved = [data.copy() for data in memory]
    with np.errstate(all="ignore"):
        (machine := _Machine(function, memory, dims)).block(function.body)
    results = [data.view(x.buffer.dtype.numpy).copy() for data, x in zip(memory, function.params)]
    for data, old in zip(memory, saved):
        data[:] = old
    return results, machine.faults


def _is_same(got, wanted, real):
    (ours, our_faults), (theirs, their_faults) = got, wanted
    if not our_faults <= their_faults or bool(our_faults) != bool(their_faults):
        return False
    tolerance = harness.REAL_TOLERANCE if real else 0
    return all(
        np.array_equal(a, b, equal_nan=True)
        or (np.abs(a.astype(float) - b.astype(float)) < tolerance).all()
        for a, b in zip(ours, theirs)
    )


def check(seed):
    """The kinds of node that the passes left, and which pass changed the result, if one did."""
    program, features, problems = programs.generate(seed), set(), []

    def compare(function, memory, dims, run=interpreter.run):
        wanted = None
        for version, name in _versions(function, memory, seed).items():
            got = _outcome(version, memory, dims)
            if not _is_same(got, wanted := wanted or got, program.real):
                problems.append(f"the result differs after {name}")
            for node in ir.walk(version.body):
                is_inspected = isinstance(node, ir.For) and node.apart.terms
                features.add("inspected" if is_inspected else type(node).__name__.lower())
        run(function, memory, dims)

    with mock.patch.object(interpreter, "run", compare):
        harness.run(program, seed, "interpreter")
    return features, next(iter(problems), None)

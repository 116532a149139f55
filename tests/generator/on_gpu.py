"""Runs a generated program on the GPU back end, whose model is skewed so that small programs get
the schedules of large ones."""

import random
from contextlib import ExitStack
from unittest import mock

from gpu.running import processors

from generator import harness, programs
from pypto.backends.gpu import compiler, loops, scratch, sorting, tiling
from pypto.ir import tile as ir
from pypto.runtime import hooks


def _features(schedule):
    kernels = schedule.kernels
    texts = {"tl.dot": "dot", "tl.debug_barrier": "barrier", "tl.range": "loop"}
    yield from (name for text, name in texts.items() for x in kernels if text in x.code.source)
    yield from ("grid" for x in kernels if x.programs.value not in (0, 1))
    yield from ("host loop" for x in ir.walk(schedule.steps) if isinstance(x, compiler.Repeat))
    yield from ["stages"] * (len(kernels) > 1) + ["scratch"] * (schedule.scratch.value != 0)


def check(seed):
    """What the program exercised, and what differed, if anything. For use in `gpu_back_end`."""
    program, rng, features = programs.generate(seed), random.Random(seed), set()
    wanted = harness.run(program, seed, "interpreter")
    session = hooks.Session(on_schedule=lambda *seen: features.update(_features(seen[-1])))
    with ExitStack() as patches:
        patches.enter_context(processors(rng.choice([2, 132])))
        for owner, name, value in [
            (hooks, "session", session),
            (tiling, "LAUNCH", rng.choice([1, 200, tiling.LAUNCH])),
            (tiling, "TILE", rng.choice([64, tiling.TILE])),
            (tiling, "MAX_WORDS", rng.choice([16, 256, tiling.MAX_WORDS])),
            (loops, "AHEAD", rng.choice([2, loops.AHEAD])),
            (scratch, "WAVE_BYTES", rng.choice([1, scratch.WAVE_BYTES])),
            (sorting, "MAX_PICKS", rng.choice([0, sorting.MAX_PICKS])),
            (sorting, "RUN", rng.choice([4, sorting.RUN])),
        ]:
            patches.enter_context(mock.patch.object(owner, name, value))
        got = harness.run(program, seed, "gpu", strided=harness.is_strided(program, seed))
    return features | harness.traits(program, wanted), harness.difference(program, got, wanted)

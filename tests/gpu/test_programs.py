"""Random programs and the catalogue, and proof that the sanitizer sees what it is there for."""

import random
from collections import Counter

import pytest
import torch
from generator import on_gpu, programs
from gpu.sanitizer import Fault
from ops.catalogue import CATALOGUE
from ops.test_catalogue import check

import pypto
from pypto.backends.gpu import memory, points, regions, tiling

PARTS = 8
interpreted = pytest.mark.skipif(torch.cuda.is_available(), reason="needs Triton's interpreter")


@pytest.mark.sampled(cases=3)
@pytest.mark.parametrize("part", range(PARTS))
def test_random_programs_agree_with_the_interpreter(gpu, part, exhaustive):
    count = 12 if exhaustive or torch.cuda.is_available() else 1
    seen = Counter()
    for seed in range(part * 100, part * 100 + count):
        features, problem = on_gpu.check(seed)
        assert problem is None, f"seed {seed}:\n{programs.generate(seed).source}"
        seen.update(features)
    assert count < 12 or all(seen[x] for x in ("grid", "stages", "scratch", "barrier", "aliased"))


def test_random_programs_on_whole_tensors(gpu, exhaustive):
    for seed in range(programs.WHOLE_TENSORS, programs.WHOLE_TENSORS + (24 if exhaustive else 1)):
        assert on_gpu.check(seed)[1] is None, f"seed {seed}:\n{programs.generate(seed).source}"


def test_a_sample_of_the_catalogue(gpu):
    """`pytest --gpu tests/ops` runs all of it."""
    rng = random.Random(0)
    for entry in rng.sample(CATALOGUE, 30):
        check(entry, rng.choice(list(entry.dtypes)), tails=rng.random() < 0.5)


@interpreted
@pytest.mark.parametrize(
    ("owner", "name", "bug", "side", "message"),
    [
        (memory.Memory, "barrier", lambda self: None, 8, "barrier is missing"),
        (regions.Region, "_is_independent", lambda *_: True, 256, "race|twice"),
        (points.Points, "exists", lambda *_: [], 7, "out of range"),
    ],
)
def test_the_sanitizer_finds_a_planted_bug(gpu, monkeypatch, owner, name, bug, side, message):
    monkeypatch.setattr(owner, name, bug)
    monkeypatch.setattr(tiling, "LAUNCH", 10**6 if side < 100 else tiling.LAUNCH)

    @pypto.jit
    def kernel(x: pypto.Tensor([side, side])):
        for i in pypto.loop(2):
            x[1:, :] = x[i : i + side - 1, :] + 1.0

    with pytest.raises(Exception, match=message) as caught:
        kernel(torch.zeros(side, side))
    assert Fault.__name__ in str(caught.value)

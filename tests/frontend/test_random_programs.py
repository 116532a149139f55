"""A sample of the programs of `python_programs`, against the same text run as plain Python."""

import itertools

import pytest
from python_programs.judge import Outcome, judge, reproducer
from python_programs.shrink import shrink
from python_programs.writer import generate

from pypto.language import choices


def check(form, count):
    programs = ((seed, generate(seed)) for seed in itertools.count())
    of_form = ((seed, program) for seed, program in programs if form in program.features)
    for seed, program in itertools.islice(of_form, count):
        verdict = judge(program)
        assert verdict.outcome is not Outcome.NO_ANSWER, f"seed {seed}: {verdict}"
        if verdict.is_finding:
            script = reproducer(*shrink(program, verdict))
            pytest.fail(f"seed {seed}: {verdict.outcome.value}\n{script}", pytrace=False)


@pytest.mark.parametrize(("form", "count"), [("jit form", 30), ("recording form", 12)])
def test_random_programs_behave_as_in_python(backend, form, count, exhaustive):
    check(form, 1500 if exhaustive else count if backend == "interpreter" else count // 6)


def test_random_programs_behave_as_in_python_when_no_tile_is_copied(monkeypatch, exhaustive):
    monkeypatch.setenv("PYPTO_BACKEND", "interpreter")
    monkeypatch.setattr(choices, "SMALL", 0)
    check("tangle", 1000 if exhaustive else 10)


def test_random_programs_behave_as_in_python_when_debugged(monkeypatch, exhaustive):
    monkeypatch.setenv("PYPTO_DEBUG", "1")
    check("jit form", 1500 if exhaustive else 10)

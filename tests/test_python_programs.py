"""The front end's program generator: its oracle, its verdicts and its shrinker."""

import contextlib
import io
import runpy
import textwrap
import types
from collections import Counter

import pytest
from python_programs import stand_in
from python_programs.judge import Outcome, Verdict, judge, reproducer, run
from python_programs.shrink import shrink
from python_programs.statements import NEEDED
from python_programs.writer import FEATURES, REFUSABLE, Program, generate

import pypto
from pypto.error import FeError, Span


def program_of(body, excuse=None):
    """A program that calls a kernel once. There `x[r]` is `[2 * r + 3, 2 * r + 4]`."""
    tensors = "x: pypto.Tensor(), n: pypto.Tensor(), log: pypto.Tensor()"
    kernel = f"@pypto.jit{NEEDED}\ndef kernel({tensors}):\n{textwrap.indent(body, '    ')}\n"
    main = textwrap.indent(f"{kernel}yield call(kernel, [0, 1, 2])\n", "    ")
    return Program(f"def main():\n{main}", excuse)


def faulty(**members):
    """The stand-in, with some of its members replaced."""
    return types.SimpleNamespace(**vars(stand_in) | members)


@pytest.mark.parametrize(
    ("body", "rows"),
    [
        ("a = x[0:3, :]; b = a; a[:] = x[5:8, :]; see_tile(log, b)", [13, 15, 17]),
        ("a = x[0:3, :]; b = a; a = x[5:8, :]; see_tile(log, b)", [3, 5, 7]),
        ("a = x[0:3, :]; b = a + 0; b[:] = a; a[1:, :] = x[7:8, :]; see_tile(log, b)", [3, 5, 7]),
        ("a = x[0:3, :]; a[1:, :] = x[7:8, :]; see_tile(log, x[0:3, :])", [3, 5, 7]),
        ("see_tile(log, x[6:9, :] + x[0:3, :])", [18, 22, -1]),
        ("see_tile(log, x[0:3, :] + (x[6:9, :] + 1))", [19, 23, 7]),
        ("a = x[7:10, :]; a[2:, :] = x[0:1, :]; see_tile(log, a)", [17, 0, 3]),
        ("for i, k in pypto.loop_unroll(7, unroll_list=[2, 4]): see(log, 10 * i + k)", [4, 42, 61]),
        ("for i in pypto.loop(1, 6, 2): see(log, pypto.is_loop_end(i))", [0, 0, 1]),
    ],
)
@pytest.mark.parametrize("language", [stand_in, pypto], ids=["oracle", "product"])
def test_the_oracle_follows_the_language(language, body, rows):
    logs, error = run(program_of(body).text, language)
    assert error is None
    assert [row[0] for row in logs[0]] == rows


@pytest.mark.parametrize(
    "body", ["see(log, n[-1])", "see(log, 2**31)", "x[8:11, :]", "x[0:2, :] + x[0:3, :]"]
)
def test_the_oracle_has_no_answer_where_the_language_need_not_agree(body):
    assert judge(program_of(body)).outcome is Outcome.NO_ANSWER


def test_programs_are_valid_python_and_use_every_feature():
    programs = [generate(seed) for seed in range(1500)]
    used = {name for program in programs for name in (*program.features, program.excuse)}
    assert used >= set(FEATURES)
    assert sum(program.excuse is None for program in programs) > 1000
    outcomes = Counter(judge(program, stand_in).outcome for program in programs[:150])
    assert outcomes == {Outcome.RIGHT: 150}


def test_a_feature_can_be_left_out():
    programs = [generate(seed, without=[*REFUSABLE, "loop_unroll"]) for seed in range(100)]
    assert not any(program.excuse or "loop_unroll" in program.text for program in programs)


@pytest.mark.parametrize(
    ("error", "excuse", "outcome"),
    [
        (FeError("no").at(Span("kernel.py", 1)), None, Outcome.UNJUSTIFIED_REFUSAL),
        (FeError("no").at(Span("kernel.py", 1)), "changed float", Outcome.JUSTIFIED_REFUSAL),
        (FeError("no line"), "changed float", Outcome.CRASH),
        (FeError(AssertionError()).at(Span("kernel.py", 1)), "changed float", Outcome.CRASH),
        (ValueError("no"), "changed float", Outcome.CRASH),
    ],
)
def test_errors_are_told_apart(error, excuse, outcome):
    def loop(count):
        raise error

    assert judge(program_of("pypto.loop(2)", excuse), faulty(loop=loop)).outcome is outcome


def judge_faulty(program):
    """Judges a language whose loops make at most one trip."""
    return judge(program, faulty(loop=lambda *bounds, **hints: stand_in.loop(*bounds)[:1]))


def test_an_excuse_does_not_cover_a_wrong_value():
    program = program_of("for i in pypto.loop(2): see(log, i)", "changed float")
    assert judge_faulty(program).outcome is Outcome.WRONG_VALUE


def test_a_planted_fault_is_found_and_shrunk():
    programs = (generate(seed, without=["recording form"]) for seed in range(100))
    found = (program for program in programs if judge_faulty(program).is_finding)
    for program in [next(found) for _ in range(3)]:
        small, verdict = shrink(program, judge_faulty(program), judge_faulty)
        assert verdict == judge_faulty(small) and verdict.outcome is Outcome.WRONG_VALUE
        assert small.text.count("\n") <= 14, small.text


def test_the_shrinker_keeps_the_first_value_of_a_name_that_stays():
    firsts = f"a = 1{NEEDED}\nb = 2{NEEDED}\nb = 3\n"
    program = program_of(f"{firsts}if a:\n    for i in pypto.loop(2): see(log, b + a)")
    small, _ = shrink(program, judge_faulty(program), judge_faulty)
    lines = [line.strip() for line in small.text.splitlines()]
    assert lines[3:-1] == [f"b = 2{NEEDED}", "for i in pypto.loop(2): see(log, b)"]


def test_a_reproducer_runs_by_itself(tmp_path):
    program = program_of("v = Record(n[2], 0)\nsee(log, operator.add(v.a, 1))")
    path = tmp_path / "reproducer.py"
    path.write_text(reproducer(program, Verdict(Outcome.CRASH, detail="two\nlines")))
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        runpy.run_path(str(path))
    assert printed.getvalue() == "[[3, -1]]\n"

"""The benchmarks' harness. These tests time nothing, but show that wrong results cannot pass."""

import itertools
import subprocess
import sys

import pytest

from benchmarks.harness import loading, timing

WORKLOAD = """
import torch
from common import Case, Output

def make(small):
    x, out = torch.ones(4), torch.empty(4)
    run = lambda: out.fill_({value})
    return Case("memory", [x], [Output(out)], run, lambda: [x], {{"copy": lambda: [{peer}]}}, None)
"""


def test_contenders_take_turns_and_short_calls_are_batched():
    now, order = [0.0], []

    def taking(seconds):
        return lambda: now.append(now.pop() + seconds)

    calls = {"quick": taking(1 / 1024), "slow": taking(1)}
    found = timing.by_turns(
        calls, rounds=2, samples=3, batch_ms=125, before=order.append, clock=lambda: now[0]
    )
    assert order == ["quick", "slow"] * 2
    assert found == {"quick": [1000 / 1024] * 6, "slow": [1000] * 6}
    assert now == [2 * ((2 + 3 * 128) / 1024 + 2 + 3)]


def test_workloads_have_names_of_their_own():
    assert len(loading.workloads("all")) == len(list(loading.WORKLOADS.glob("*/*.py")))
    with pytest.raises(SystemExit, match="softmax"):
        loading.workloads("softmix")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "failing"),
    [(["run", "--check"], ["bad_peer", "racy", "wrong"]), (["same_bits"], ["racy"])],
)
def test_a_command_fails_for_what_it_checks(tmp_path, command, failing):
    files = {
        "right": ("1", "x"),
        "wrong": ("2", "x"),
        "bad_peer": ("1", "2 * x"),
        "racy": ("torch.get_num_threads() + 1", "x"),
    }
    for name, (value, peer) in files.items():
        (tmp_path / f"{name}.py").write_text(WORKLOAD.format(value=value, peer=peer))
    module, *options = command
    done = subprocess.run(
        [sys.executable, "-m", f"benchmarks.{module}", *options, tmp_path, "tiny_add"],
        cwd=loading.EXAMPLES.parent,
        capture_output=True,
        text=True,
    )
    failed = [b for a, b in itertools.pairwise(done.stdout.split()) if a == "FAILED"]
    assert (done.returncode, failed) == (1, failing), done.stdout + done.stderr

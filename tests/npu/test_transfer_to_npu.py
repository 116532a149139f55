"""Programs for CUDA, each in a process of its own, since `transfer_to_npu` cannot be undone."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

SCRIPTS = Path(__file__).with_name("cuda_scripts")


def run(*arguments):
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, "-m", *arguments]
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_what_programs_write_for_cuda(exhaustive):
    run(
        "pytest",
        "-p",
        "no:cacheprovider",
        "--tb=short",
        SCRIPTS / "idioms.py",
        *["--all"] * exhaustive,
    )


@pytest.mark.slow
def test_a_script_trains_on_two_ranks(tmp_path):
    launcher = (
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--standalone",
        "--local-addr=127.0.0.1",
    )
    printed = run(*launcher, SCRIPTS / "gpt.py", tmp_path)
    assert all(
        f"npu:{rank} torch.bfloat16 False [3, 4, 5, 6, 7, 8]" in printed for rank in range(2)
    )
    first, second = (torch.load(tmp_path / f"{rank}.pt", "cpu")["model"] for rank in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)

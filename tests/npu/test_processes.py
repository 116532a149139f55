"""What needs a process of its own: importing, and torch's operator samples."""

import subprocess
import sys
from pathlib import Path


def run(*arguments):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_a_program_that_has_not_asked_for_the_device_does_not_get_it():
    run("-c", """if True:
        import torch
        assert not hasattr(torch, "npu")
        def choices():
            torch.manual_seed(1)
            accelerator = torch.accelerator.current_accelerator(), torch._C._get_accelerator()
            return accelerator, torch.accelerator.is_available(), torch.randn(3).tolist()
        before = choices()
        from transformers.utils import is_torch_npu_available
        assert not is_torch_npu_available() and hasattr(torch, "npu")
        assert choices() == before
        import pypto
        assert torch.npu.is_available() != torch.cuda.is_available()
    """)  # fmt: skip


def test_beside_cuda_the_device_waits_for_its_first_use():
    run("-c", """if True:
        import torch
        torch.cuda.device_count = lambda: 1
        import pypto
        assert torch._C._get_privateuse1_backend_name() == "privateuseone"
        assert not torch.npu.is_available()
        assert (torch.ones(2).npu() + 1).tolist() == [2, 2] and torch.npu.is_available()
    """)  # fmt: skip


def test_torchs_operator_samples_agree_with_the_cpu(exhaustive):
    run(Path(__file__).with_name("sweep.py"), *([] if exhaustive else ["--every=7", "--samples=3"]))

"""After this import, what a program asks of `cuda` goes to the npu."""

import torch

from torch_npu.contrib._cuda import module, spelling, wrappers

torch.npu.set_device(torch.npu.current_device())  # type: ignore[attr-defined]
spelling.read_cuda_as_npu()
module.redirect()
wrappers.install()

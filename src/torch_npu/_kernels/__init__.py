"""The device's own PyPTO kernels. They take contiguous tensors of any size without recompiling."""

import pypto

# A program's own options must not stop these kernels, or have them report on themselves.
kernel = pypto.jit(
    host_options={"compile_stage": pypto.CompStage.ALL_COMPLETE},
    runtime_options={"run_mode": pypto.RunMode.NPU},
    verify_options={"enable_pass_verify": False},
)
Flat = pypto.Tensor([pypto.DYNAMIC])
Box = pypto.Tensor([pypto.DYNAMIC] * 3)

"""The `npu` device: torch's PrivateUse1 back end, on host memory."""

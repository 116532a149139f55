"""The fused operators of `torch_npu`, against the best PyTorch formulation on CPU tensors."""

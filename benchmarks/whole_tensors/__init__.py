"""Kernels written on whole tensors, against the tiled workloads that compute the same."""

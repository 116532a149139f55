"""The GPU back end: the buffer IR as a sequence of Triton kernels. `compiler` is its entry."""

"""A mixture-of-experts layer with five results, for the `frontend.jit` that returns tensors."""

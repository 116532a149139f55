"""A W8A8 attention block over a paged cache, for the `pypto.jit` that takes wrapped tensors."""

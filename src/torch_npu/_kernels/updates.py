"""Writes a slice for each batch, as into a cache of keys."""

import pypto
from torch_npu._kernels import Flat, Whole, kernel


@kernel
def scatter_update(
    data: Whole, updates: Whole, batches: Flat | None, starts: Flat, axis: int
) -> None:
    for b in pypto.loop(updates.shape[0]):
        batch, start = b if batches is None else batches[b], starts[b]
        start += (start < 0) * data.shape[axis]
        assert 0 <= batch < data.shape[0], f"there is no batch {batch}"
        assert 0 <= start <= data.shape[axis] - updates.shape[axis], (
            f"{updates.shape[axis]} updates from {starts[b]} on do not fit in {data.shape[axis]}"
        )
        origin = [batch, *(start if k == axis else 0 for k in range(1, data.ndim))]
        pypto.assemble(updates[b : b + 1], origin, data)

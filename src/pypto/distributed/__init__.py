"""One-sided communication between the ranks of a `torch.distributed` group, from inside kernels.

`operations` traces each call as a call of the host, which `session` serves. It reaches the `heap`
of a rank on this machine through shared memory, and that of any other through a `link`.
"""

from pypto.compat.shmem import unknown_names
from pypto.distributed.operations import (
    ShmemTensor,
    create_shmem_signal,
    create_shmem_tensor,
    my_symbolic_pe,
    shmem_barrier_all,
    shmem_clear_data,
    shmem_clear_signal,
    shmem_get,
    shmem_put,
    shmem_signal,
    shmem_view,
    shmem_wait_until,
)

__all__ = [
    "ShmemTensor",
    "create_shmem_signal",
    "create_shmem_tensor",
    "my_symbolic_pe",
    "shmem_barrier_all",
    "shmem_clear_data",
    "shmem_clear_signal",
    "shmem_get",
    "shmem_put",
    "shmem_signal",
    "shmem_view",
    "shmem_wait_until",
]
__getattr__ = unknown_names(__name__)

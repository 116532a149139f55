"""Makes "cuda" a second name of the npu.

Every device string, in Python and in C++, is parsed with one table in torch's libc10. So changing
that table's entry serves all factories, methods and classes, whoever holds a reference to them. It
costs no call anything, and `torch.device` stays the class that Dynamo and pickle know.
"""

import ctypes
import mmap
import re
import struct
from collections.abc import Iterator
from pathlib import Path

import torch

_TYPES = torch._C._autograd.DeviceType
_ENTRY = struct.Struct("Pq")  # the address of a name, and its type of device


def read_cuda_as_npu() -> None:
    for address in _entries_for_cuda():
        _write_constant(address + struct.calcsize("P"), _TYPES.PrivateUse1.value)
    if torch.device("cuda").type != "npu":
        raise ImportError(
            f"transfer_to_npu cannot rename the device in torch {torch.__version__} on this "
            'system; write "npu" for "cuda" in the program instead'
        )


def _entries_for_cuda() -> Iterator[int]:
    segments = dict(_segments("libc10.so"))
    names = [
        start + found.start()
        for start, data in segments.items()
        for found in re.finditer(b"cuda\0", data)
    ]
    for start, data in segments.items():
        for name in names:
            if (offset := data.find(_ENTRY.pack(name, _TYPES.CUDA.value))) >= 0:
                yield start + offset


def _segments(library: str) -> Iterator[tuple[int, bytes]]:
    """The address and the contents of each part of a loaded library that is read-only."""
    maps = Path("/proc/self/maps")
    for line in maps.read_text().splitlines() if maps.exists() else ():
        span, access, *_, file = line.removesuffix(" (deleted)").split()
        if Path(file).name == library and access.startswith("r-"):
            start, end = (int(x, 16) for x in span.split("-"))
            yield start, ctypes.string_at(start, end - start)


def _write_constant(address: int, value: int) -> None:
    protect = ctypes.CDLL(None).mprotect
    page = ctypes.c_void_p(address - address % mmap.PAGESIZE), ctypes.c_size_t(mmap.PAGESIZE)
    if protect(*page, mmap.PROT_READ | mmap.PROT_WRITE) == 0:
        ctypes.c_int8.from_address(address).value = value
        protect(*page, mmap.PROT_READ)

import ctypes
import dataclasses
import mmap

import numpy as np
import pytest
from cpu.lanewise import machine

from pypto.backends.cpu import llvm
from pypto.backends.cpu.routines import sort

LOWEST, HIGHEST = -(2**31), 2**31 - 1
ROWS = {
    "random": lambda rng, n: rng.integers(LOWEST, HIGHEST, n, endpoint=True),
    "floats": lambda rng, n: rng.random(n, np.float32).view(np.int32),
    "ties": lambda rng, n: rng.integers(-3, 3, n),
    "extremes": lambda rng, n: rng.choice([LOWEST, LOWEST + 1, -1, 0, HIGHEST - 1, HIGHEST], n),
    "masked": lambda rng, n: np.where(rng.random(n) < 0.02, rng.integers(0, 999, n), LOWEST),
    "lowest": lambda rng, n: np.full(n, LOWEST),
    "highest": lambda rng, n: np.full(n, HIGHEST),
    "ascending": lambda rng, n: np.arange(n) - n // 2,
    "descending": lambda rng, n: -np.arange(n),
    "periodic": lambda rng, n: (np.arange(n) % 16 << 24) + rng.integers(0, 999, n),
}


class Guarded:
    """Memory between two pages that fault."""

    def __init__(self, size):
        page = mmap.PAGESIZE
        size = -(-size // page) * page
        whole = np.frombuffer(mmap.mmap(-1, size + 2 * page), np.uint8)
        for guard in whole[:page], whole[-page:]:
            assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(guard.ctypes.data), page, 0) == 0
        self.words = whole[page:-page].view(np.int32)

    def take(self, count, at_end):
        return self.words[len(self.words) - count :] if at_end else self.words[:count]


@pytest.fixture(scope="module", params=[("baseline", 4), ("native", 8), ("native", 16)], ids=str)
def check(request):
    cpu, lanes = request.param
    target = dataclasses.replace(machine(cpu), lanes=lanes)
    library = llvm.Library([llvm.object_code(sort.build(target).text(), target)], ["sort_keys"], {})
    signature = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * 5)
    regions = [Guarded(sort.work_bytes(131072)) for _ in range(3)]

    def check(row, count):
        expected = np.argsort(-row.astype(np.int64), kind="stable")[:count]
        sizes = len(row), count, sort.work_bytes(len(row)) // 4
        for at_end, junk in (False, HIGHEST), (True, LOWEST):
            keys, result, work = (r.take(n, at_end) for r, n in zip(regions, sizes))
            keys[:], result[:], work[:] = row, -1, junk
            signature(library["sort_keys"])(
                keys.ctypes.data, len(row), result.ctypes.data, count, work.ctypes.data
            )
            assert np.array_equal(result, expected), (len(row), count)
            assert np.array_equal(keys, row)

    return check


@pytest.mark.parametrize("kind", ROWS)
def test_short_rows_match_a_stable_sort(check, kind, exhaustive):
    rng = np.random.default_rng(0)
    lengths = range(600) if exhaustive else [0, 1, 2, 16, 17, 64, 256, *rng.integers(3, 600, 20)]
    for length in lengths:
        for count in {min(k, length) for k in (0, 1, 8, 33, rng.integers(length + 1), length)}:
            check(ROWS[kind](rng, length), int(count))


@pytest.mark.parametrize("kind", ROWS)
def test_long_rows_match_a_stable_sort(check, kind):
    rng = np.random.default_rng(0)
    for length, count in (131072, 2048), (20011, 3), (4097, 2048), (4096, 2048), (9001, 9001):
        check(ROWS[kind](rng, length), count)

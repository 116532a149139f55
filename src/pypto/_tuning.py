"""The thresholds at which the compiler changes its plan. They decide speed, not meaning.

They are part of the compile cache's key. Tests lower them, so that small programs take every path.
"""

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

KIB, MIB = 2**10, 2**20


@dataclasses.dataclass(frozen=True, kw_only=True)
class CompileOptions:
    # The user's tiles are merged until a product has so many rows, columns and steps along k, or
    # a batch has so many multiplications, or a tile that must be kept in memory is this large.
    merged_rows: int = 512
    merged_columns: int = 1024
    merged_depth: int = 4096
    merged_batch_products: int = 2**16
    merged_tile_bytes: int = 2 * MIB

    # Whole tensors are cut into tiles of so many elements, or so many where there are products.
    tiled_elements: int = 2**15
    tiled_product_elements: int = 2**21

    # A local this large, declared in a loop, is zeroed only as far as it is used.
    lazy_zeroing_bytes: int = 256 * KIB
    # One this large is zeroed only inside the box that is read, as far as that is known in time.
    partial_zeroing_bytes: int = 32 * KIB

    # A loop that accumulates is split this many iterations at a time, if the independent part of
    # an iteration takes so many cycles, and so many times more than the rest.
    split_iterations: int = 64
    split_cycles: int = 2**10
    split_ratio: int = 4

    # A loop is inspected if it takes so many cycles, and so many more for each row that
    # is watched. A scatter in it must write a run of this length for each index.
    inspection_cycles: int = 2**15
    inspection_cycles_per_row: int = 8
    inspection_run: int = 16

    # A product of up to so many rows streams B, unless that has so few elements as to pack quickly.
    streamed_rows: int = 16
    small_weights: int = 128 * 128
    # A stream keeps so many bytes in the first cache. A larger B is prefetched, or takes passes.
    near_bytes: int = 16 * KIB
    # A pass along N reads so many rows of B at a time, which memory keeps up with.
    pass_lines: int = 16
    # Rows that are a multiple of this apart meet in one set of the cache, so streams stagger them.
    crowding_bytes: int = 2 * KIB
    # A product of more rows packs blocks of B, of so many columns and bytes.
    block_columns: int = 256
    packed_b_bytes: int = 256 * KIB
    # The totals of a block have at most so many rows. An A of up to this size is packed only once.
    block_rows: int = 512
    packed_a_bytes: int = 8 * MIB
    # A B of up to this size that a loop uses again and again is packed once, before the loop.
    hoisted_bytes: int = 8 * MIB

    # A chain of nests runs on as many rows at a time as take up this much.
    block_bytes: int = 16 * KIB

    # A nest of so many points is compiled a second time, without its range checks.
    versioned_points: int = 256
    # Only this many kinds of nest, the slowest, are compiled for speed rather than for size.
    major_nests: int = 48
    # An iteration that reads so many elements prefetches those of the next.
    prefetched_points: int = 256
    # Arguments of this size in all do not stay in the caches from one launch to the next. Then
    # inputs are always prefetched, and an output that is a large part of them goes past the caches.
    cached_bytes: int = 40 * MIB

    # Work of so many cycles is worth waking threads for, and a thread claims at least a chunk.
    threaded_cycles: int = 40_000
    chunk_cycles: int = 12_000

    # LLVM is given a kernel in parts of about so many characters, each on a thread of its own.
    part_length: int = 12 * KIB


_options = ContextVar("options", default=CompileOptions())  # noqa: B039 (it is frozen)


def options() -> CompileOptions:
    return _options.get()


@contextmanager
def tuned(**changes: int) -> Iterator[None]:
    """Changes some options for what is compiled inside."""
    token = _options.set(dataclasses.replace(options(), **changes))
    try:
        yield
    finally:
        _options.reset(token)

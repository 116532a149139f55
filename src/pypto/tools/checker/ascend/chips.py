"""The published sizes of each chip's buffers, in bytes per core."""

from dataclasses import dataclass

KIB = 1024


@dataclass(frozen=True)
class Chip:
    name: str
    architecture: str
    ub: int
    l0c: int
    bias_table: int
    fixpipe: int
    is_950: bool
    l1: int = 512 * KIB
    l0a: int = 64 * KIB
    l0b: int = 64 * KIB


CHIPS = {
    "ascend910b": Chip("Ascend 910B", "DAV_2201", 192 * KIB, 128 * KIB, KIB, 2 * KIB, False),
    "ascend950": Chip("Ascend 950", "DAV_3510", 248 * KIB, 256 * KIB, 4 * KIB, 4 * KIB, True),
}

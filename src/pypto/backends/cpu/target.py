"""The processor that code is generated for."""

import ctypes
import functools
import sys
from dataclasses import dataclass

import llvmlite.binding as llvm

from pypto import _switches

_BASELINE = frozenset({"64bit", "cmov", "cx8", "fxsr", "mmx", "sse", "sse2"})
_AVX2 = _BASELINE | {"sse3", "ssse3", "sse4.1", "sse4.2", "popcnt", "avx", "avx2", "f16c", "fma"}


@dataclass(frozen=True)
class Target:
    triple: str
    cpu: str  # chooses LLVM's scheduling model
    features: tuple[str, ...]  # as LLVM spells them: "+avx2", "-avx512f"
    lanes: int  # of 32 bits, in a vector register
    registers: int

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))


def current() -> Target:
    """This machine, narrowed as `PYPTO_CPU` asks."""
    return _host(_switches.cpu())


def _grants_tiles() -> bool:
    """Linux lets a process use AMX only once it has asked, and may refuse."""
    arch_prctl, request_permission, tile_data = map(ctypes.c_long, (158, 0x1023, 18))
    linux = sys.platform == "linux"
    return linux and ctypes.CDLL(None).syscall(arch_prctl, request_permission, tile_data) == 0


@functools.cache
def _host(limit: str) -> Target:
    triple, cpu = llvm.get_process_triple(), llvm.get_host_cpu_name()
    offered = dict(llvm.get_host_cpu_features())
    x86 = triple.startswith("x86_64")
    if offered.get("amx-tile") and not (limit == "native" and _grants_tiles()):
        offered = {name: present and "amx" not in name for name, present in offered.items()}
    if x86 and limit in ("avx2", "baseline"):
        cpu, allowed = ("x86-64-v3", _AVX2) if limit == "avx2" else ("x86-64", _BASELINE)
        offered = {name: present and name in allowed for name, present in offered.items()}
    features = tuple(f"{'+' if offered[name] else '-'}{name}" for name in sorted(offered))
    lanes = 16 if offered.get("avx512bw") else 8 if offered.get("avx2") else 4
    return Target(triple, cpu, features, lanes, 16 if x86 and lanes < 16 else 32)

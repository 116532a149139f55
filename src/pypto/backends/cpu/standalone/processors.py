"""The processors that an object can be built for, and the code that checks for them."""

from typing import NamedTuple

from pypto.backends.cpu import target as host
from pypto.backends.cpu.target import Target


class _Word(NamedTuple):
    """A result of CPUID. Registers count from EAX."""

    leaf: int
    subleaf: int
    register: int


# The bit of each feature that code may use. All others are turned off, even for `native`.
_BITS: dict[_Word, dict[str, int]] = {
    _Word(1, 0, 2): {
        "sse3": 0, "ssse3": 9, "fma": 12, "cx16": 13, "sse4.1": 19, "sse4.2": 20, "crc32": 20,
        "movbe": 22, "popcnt": 23, "xsave": 27, "avx": 28, "f16c": 29,
    },
    _Word(7, 0, 1): {
        "bmi": 3, "avx2": 5, "bmi2": 8, "avx512f": 16, "avx512dq": 17, "avx512cd": 28,
        "avx512bw": 30, "avx512vl": 31,
    },
    _Word(7, 0, 2): {"avx512vbmi": 1, "avx512vbmi2": 6, "gfni": 8, "avx512vnni": 11},
    _Word(7, 0, 3): {"amx-bf16": 22, "amx-tile": 24, "amx-int8": 25},
    _Word(7, 1, 0): {"avxvnni": 4, "avx512bf16": 5},
    _Word(0x8000_0001, 0, 2): {"sahf": 0, "lzcnt": 5},
}  # fmt: skip
_SAVED_STATE = {"avx": 0x6, "avx512f": 0xE6}  # what the system must have enabled in XCR0

_SSE2 = {"64bit", "cmov", "cx8", "fxsr", "mmx", "sse", "sse2"}
_AVX2 = {*_SSE2, *_BITS[_Word(1, 0, 2)], "bmi", "avx2", "bmi2", "sahf", "lzcnt"}
_AVX512 = {*_AVX2, *_BITS[_Word(7, 0, 1)]}
_X86 = {
    "baseline": ("x86-64", _SSE2, 4),
    "avx2": ("x86-64-v3", _AVX2, 8),
    "avx512": ("x86-64-v4", _AVX512, 16),
    "avx512-bf16": ("x86-64-v4", {*_AVX512, "avx512vnni", "avx512bf16"}, 16),
}

# Linux reports each of these features in a bit of an entry of the auxiliary vector.
_AT_HWCAP, _AT_HWCAP2 = 16, 26
_CAPABILITIES = {"dotprod": (_AT_HWCAP, 20), "bf16": (_AT_HWCAP2, 14)}
_ARM = {"aarch64": (), "aarch64-dotprod": ("dotprod",), "aarch64-bf16": ("dotprod", "bf16")}
NAMES = ("native", *_X86, *_ARM)


def named(name: str, *, amx: bool = False) -> Target:
    """An exported object never has AMX, which few processors have and the system must grant."""
    if name not in NAMES:
        raise ValueError(f"there is no target {name!r}; choose from {', '.join(NAMES)}")
    here = host.current()
    if name in _ARM or (name == "native" and not here.is_x86):
        wanted = _ARM[name] if name in _ARM else filter(here.has, _CAPABILITIES)
        features = tuple(f"+{feature}" for feature in ("neon", *wanted))
        return Target("aarch64-unknown-linux-gnu", "generic", features, 4, 32)
    if not here.is_x86:  # the check is inline assembly, and LLVM has only the host's assembler
        raise ValueError(f"the target {name} can be built only on x86-64")
    if name == "native":
        known = {x for x in _SSE2.union(*_BITS.values()) if amx or not x.startswith("amx")}
        features = tuple(x if x[1:] in known else f"-{x[1:]}" for x in here.features)
        return Target(here.triple, here.cpu, features, here.lanes, here.registers)
    cpu, offered, lanes = _X86[name]
    features = tuple(f"+{feature}" for feature in sorted(offered))
    return Target("x86_64-unknown-linux-gnu", cpu, features, lanes, 32 if lanes == 16 else 16)


def required(target: Target) -> list[str]:
    x86 = (name for bits in _BITS.values() for name in bits)
    return list(filter(target.has, [*x86, *_CAPABILITIES]))


def declarations(target: Target) -> str:
    if target.is_arm:
        return "declare i64 @getauxval(i64)\n"
    return "declare i64 @syscall(i64, ...)\n" if target.has("amx-tile") else ""


def probe(target: Target) -> str:
    """The body of an LLVM function that returns 1 if this processor can run `target`, or else 0.

    It stops at the first failure, since each step shows that the next one is meaningful.
    """
    four, steps = "{i32, i32, i32, i32}", []

    def cpuid(word: _Word) -> str:
        registers = "={ax},={bx},={cx},={dx},{ax},{cx}"
        call = f'call {four} asm "cpuid", "{registers}"(i32 {word.leaf}, i32 {word.subleaf})'
        return f"%all# = {call}\n%word# = extractvalue {four} %all#, {word.register}\n"

    def has(mask: int) -> str:
        return f"%set# = and i32 %word#, {mask}\n%ok# = icmp eq i32 %set#, {mask}"

    for word, bits in _BITS.items():
        if mask := sum({1 << bit for name, bit in bits.items() if target.has(name)}):
            highest = cpuid(_Word(word.leaf & 0x8000_0000, 0, 0))
            steps += [f"{highest}%ok# = icmp uge i32 %word#, {word.leaf}", cpuid(word) + has(mask)]
    for name, mask in _SAVED_STATE.items():
        if target.has(name):
            read = 'call i32 asm sideeffect "xgetbv", "={ax},{cx},~{dx}"(i32 0)'
            steps.append(f"%word# = {read}\n{has(mask)}")
    if target.has("amx-tile"):  # arch_prctl(ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA)
        ask = "call i64 (i64, ...) @syscall(i64 158, i64 4131, i64 18)"
        steps.append(f"%word# = {ask}\n%ok# = icmp eq i64 %word#, 0")
    for name, (entry, bit) in _CAPABILITIES.items():
        if target.has(name):
            read = f"%all# = call i64 @getauxval(i64 {entry})\n%word# = trunc i64 %all# to i32"
            steps.append(f"{read}\n{has(1 << bit)}")
    branch = "\nbr i1 %ok#, label %next#, label %no\nnext#:\n"
    checks = "".join((step + branch).replace("#", str(k)) for k, step in enumerate(steps))
    return f"{checks}ret i32 1\nno:\nret i32 0"

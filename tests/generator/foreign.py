"""Compiles a generated program for a processor that is not at hand, where LLVM might abort."""

import io
from unittest import mock

import pytest

from generator import harness, programs
from pypto.backends.cpu import compiler
from pypto.backends.cpu.target import Target
from pypto.runtime import executable, hooks

_AVX2 = "sse2 sse4.1 avx avx2 f16c fma"
_AVX512 = f"{_AVX2} avx512f avx512bw"
_ZEN4 = f"{_AVX512} avx512vnni avx512bf16"


def _x86(cpu, features, lanes):
    """LLVM takes the features that our own code does not ask about from the name."""
    offered = tuple(f"+{feature}" for feature in features.split())
    return Target("x86_64-unknown-linux-gnu", cpu, offered, lanes, 32 if lanes == 16 else 16)


TARGETS = {
    target.cpu: target
    for target in [
        _x86("x86-64", "sse2", 4),
        _x86("znver3", _AVX2, 8),
        _x86("arrowlake", f"{_AVX2} avxvnni", 8),
        _x86("cascadelake", f"{_AVX512} avx512vnni", 16),
        _x86("znver4", _ZEN4, 16),
        _x86("sapphirerapids", f"{_ZEN4} avxvnni amx-tile amx-bf16 amx-int8", 16),
        Target("aarch64-unknown-linux-gnu", "neoverse-v2", ("+neon", "+dotprod", "+bf16"), 4, 32),
    ]
}


class _Compiled(BaseException):
    """Ends the launch before it runs anything."""


def check(target, seed):
    """What the program exercised. A failure is an exception, or the end of the process."""

    def load(function, pattern, _):
        assert compiler.Compilation(target).of_function(function, pattern).objects
        raise _Compiled

    executable.warm_up()  # or its kernel would be the one compiled
    features = set()
    with (
        harness.optimisations_forced(seed, features),
        mock.patch.object(hooks, "session", hooks.Session(load_kernel=load)),
        pytest.raises(_Compiled),
    ):
        harness.run(programs.generate(seed), seed, "cpu", io.StringIO())
    return features, None

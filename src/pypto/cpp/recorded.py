"""Runs what a C++ program has recorded."""

import subprocess
import tempfile
from collections.abc import Sequence

import numpy as np

from pypto import _switches
from pypto._locks import cached_property
from pypto.backends.cpu.standalone import processors
from pypto.export import files
from pypto.frontend.traced import Traced
from pypto.ir import scalar
from pypto.ir.faults import Fault
from pypto.language import dtypes
from pypto.language.tensor import Tensor
from pypto.passes.tile import aliasing
from pypto.runtime.executable import Executable

_ENTRY = "openpto_run"


class Recorded:
    def __init__(
        self, traced: Traced, tensors: Sequence[Tensor], pairs: Sequence[tuple[Tensor, Tensor]]
    ) -> None:
        self._traced = traced
        self._names, self._ids = [x.name for x in tensors], [x.id for x in tensors]
        sources = {output.id: source.id for output, source in pairs}
        self._leaders = [self._ids.index(sources.get(id, id)) for id in self._ids]

    def describe(self) -> list[object]:
        """The name, and a row for each of `openpto::Parameter`."""
        traced = self._traced
        if traced.refusal:
            raise traced.refusal
        columns = zip(
            self._names,
            self._ids,
            self._leaders,
            aliasing.written(traced.function),
            traced.interface.parameters,
        )
        rows = [
            [*row, p.dtype, dtypes.bits(p.dtype), [-1 if n is None else n for n in p.shape]]
            for *row, p in columns
        ]
        return [traced.function.name, rows]

    def load(self, words: Sequence[int]) -> tuple[str, str] | None:
        """A shared library for a launch on these addresses and sizes, and its entry's name.

        The program deletes the file. None means that the kernel can run only in this process.
        """
        function = self._traced.function
        if not self._traced.runs or function.callbacks or _switches.backend() != "cpu":
            return None
        sizes = dict(zip(function.dims, words[len(function.params) :]))
        spans = [
            (at, at + scalar.evaluate(x.bytes, sizes)) for x, at in zip(function.params, words)
        ]
        pattern = aliasing.find(function.params, aliasing.written(function), spans)
        target = processors.named("native", amx=True)
        code = files.object_code(self._traced, pattern, target, _ENTRY, None)
        return _linked(code), _ENTRY

    def fail(self, record: Sequence[int]) -> None:
        """Raises the error of a check that has failed in the library's code."""
        raise Fault(*record).error(self._traced.function.sites)

    def export(self, stem: str, target: str) -> None:
        pairs = [(leader, k) for k, leader in enumerate(self._leaders) if leader != k]
        files.write(self._traced, self._names, pairs, stem, target, None)

    @cached_property
    def _executable(self) -> Executable:
        return Executable(self._traced.function)

    def run(self, words: Sequence[int], contents: Sequence[bytes]) -> list[bytes]:
        """Runs in this process, on copies that overlap as the program's buffers do."""
        copies: dict[int, np.ndarray] = {}
        addresses, sizes = words[: len(contents)], [len(data) for data in contents]
        arena, origin, end = np.empty(sum(sizes) + 64 * len(sizes), np.uint8), 0, 0
        used = 0
        for k in sorted(range(len(contents)), key=addresses.__getitem__):
            if addresses[k] >= end:
                origin = addresses[k] - used - -used % 64
            end = max(end, addresses[k] + sizes[k])
            used = end - origin
            copies[k] = arena[addresses[k] - origin :][: sizes[k]]
            copies[k][:] = np.frombuffer(contents[k], np.uint8)
        ordered = [copies[k] for k in range(len(contents))]
        if self._traced.runs:
            self._executable([*(copy.ctypes.data for copy in ordered), *words[len(contents) :]])
        return [copy.tobytes() for copy in ordered]


def _linked(code: bytes) -> str:
    linker = _switches.c_compiler()
    with tempfile.NamedTemporaryFile(suffix=".o") as source:
        source.write(code)
        source.flush()
        library = source.name.removesuffix(".o") + ".so"
        command = [*linker, "-shared", "-pthread", source.name, "-o", library, "-lm"]
        try:
            subprocess.run(command, check=True, capture_output=True, text=True)
        except (OSError, subprocess.CalledProcessError) as error:
            text = f"cannot link the kernel with {linker[0]}: {getattr(error, 'stderr', error)}"
            raise RuntimeError(f"{text}\nhelp: set CC to a C compiler") from None
    return library

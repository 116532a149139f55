"""Kernels for programs without Python: an object file, and a C header with one function."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from pypto.error import FeError, boundary
from pypto.export import files, tracing
from pypto.export.header import ABI_VERSION

__all__ = ["ABI_VERSION", "export"]


@boundary(FeError)
def export(
    kernel: Any,
    stem: str | os.PathLike[str],
    arguments: Mapping[str, Any] | Sequence[Any] = (),
    *,
    target: str = "native",
    name: str | None = None,
    same: Iterable[tuple[str, str]] = (),
) -> tuple[Path, Path]:
    """Writes `<stem>.o` and `<stem>.h` for a jit kernel or a recording, and gives their paths.

    `arguments` are those of a call, by name or by position. For a tensor, give a torch tensor of
    the right type and shape or a `pypto.Tensor`, unless its annotation says it all. `name` is that
    of the C function, and `same` pairs the tensors that callers will pass the same memory for.
    """
    traced, names = tracing.trace(kernel, arguments)
    pairs = [(_position(names, a), _position(names, b)) for a, b in same]
    return files.write(traced, names, pairs, stem, target, name)


def _position(names: list[str], name: str) -> int:
    if name not in names:
        raise ValueError(f"{name!r} is none of the kernel's tensors: {', '.join(names)}")
    return names.index(name)

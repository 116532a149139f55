"""Builds the object of a traced kernel, and writes it with its header."""

import ctypes.util
import itertools
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path

from pypto.backends.cpu import compiler, standalone
from pypto.backends.cpu.standalone import processors
from pypto.backends.cpu.target import Target
from pypto.export import header
from pypto.frontend.traced import Traced
from pypto.ir import printer
from pypto.ir import tile as ir
from pypto.passes.tile import aliasing
from pypto.runtime import disk_cache, linker


def object_code(
    traced: Traced,
    pattern: aliasing.Pattern,
    target: Target,
    symbol: str,
    slots: Sequence[int] | None,
) -> bytes:
    function, dims = traced.function, traced.interface.dims
    equal = [(x.left, x.right) for x in traced.interface.equalities]
    described = f"object {symbol} {slots} {pattern} {dims} {equal}\n{printer.text(function)}"
    key = disk_cache.key(described, target)
    if binary := disk_cache.load(key):
        return binary.objects[0]
    state = f"openpto_state_{disk_cache.compiler_version().hex()[:16]}"
    with linker.lock:
        code = standalone.build(
            function, pattern, target, symbol=symbol, slots=slots, equal=equal, state=state
        )
    disk_cache.save(key, compiler.Binary([code], [symbol], []))
    return code


def write(
    traced: Traced,
    names: Sequence[str],
    pairs: Sequence[tuple[int, int]],
    stem: str | os.PathLike[str],
    target: str,
    name: str | None,
) -> tuple[Path, Path]:
    function, processor = traced.function, processors.named(target)
    name = header.identifier(function.name) if name is None else name
    if not header.is_identifier(name):
        raise ValueError(f"{name!r} cannot be the name of a C function")
    if _is_in_c_library(name):
        raise ValueError(
            f"{name} is a function of the C library\nhelp: choose another with `name` or --name"
        )
    if traced.refusal:
        raise traced.refusal
    if function.callbacks:
        raise ValueError("a kernel that prints, saves or communicates needs Python to run")
    written = aliasing.written(function)
    arguments = list(map(header.Argument, names, traced.interface.parameters, written))
    needs = " ".join(processors.required(processor))
    text = header.text(
        name, traced.interface, arguments, pairs, f"{target} ({needs})" if needs else target
    )
    pattern = _pattern(function, written, pairs)
    code = object_code(traced, pattern, processor, name, _slots(traced))
    return _publish(_stem(stem, name), {".o": code, ".h": text.encode()})


def _is_in_c_library(name: str) -> bool:
    """Such a function would replace the library's in the whole program."""
    try:
        return bool(ctypes.CDLL(ctypes.util.find_library("m"))[name])
    except AttributeError:
        return name == "pthread_atfork"  # which is linked statically


def _slots(traced: Traced) -> list[int]:
    counts = [parameter.shape.count(None) for parameter in traced.interface.parameters]
    dims = itertools.count(len(counts))
    return [slot for k, count in enumerate(counts) for slot in (k, *itertools.islice(dims, count))]


def _pattern(
    function: ir.Function, written: Sequence[bool], pairs: Sequence[tuple[int, int]]
) -> aliasing.Pattern:
    """That of a launch in which just the pairs share addresses."""
    places = list(range(len(written)))
    for a, b in pairs:
        places = [places[a] if place == places[b] else place for place in places]
    return aliasing.find(function.params, written, [(place, place + 1) for place in places])


def _stem(given: str | os.PathLike[str], name: str) -> Path:
    """Takes a folder, or the name of one of the two files, for what it plainly means."""
    path = Path(given).expanduser()
    if path.is_dir() or os.fspath(given).endswith(os.sep):
        return path / name
    return path.with_suffix("") if path.suffix in (".o", ".h") else path


def _publish(stem: Path, contents: dict[str, bytes]) -> tuple[Path, Path]:
    """Both files are complete before either replaces an older one."""
    code, declarations = (stem.with_name(stem.name + suffix) for suffix in contents)
    if declarations.exists() and not declarations.read_bytes().startswith(header.MARK):
        raise FileExistsError(f"{declarations} exists, and was not generated: choose another name")
    stem.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=stem.parent, prefix=".openpto-") as folder:
        for suffix, data in contents.items():
            Path(folder, suffix).write_bytes(data)
        for suffix, path in zip(contents, (code, declarations)):
            Path(folder, suffix).replace(path)
    return code, declarations

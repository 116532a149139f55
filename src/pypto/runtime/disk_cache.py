"""Compiled code on disk. It is disposable: whatever goes wrong here only costs a compilation.

An entry is a SHA-256 of its key and contents, a line of JSON, and the object files.
"""

import contextlib
import functools
import hashlib
import io
import json
import os
import tempfile
import warnings
from pathlib import Path

import llvmlite

from pypto import _switches
from pypto._tuning import options
from pypto.backends.cpu.compiler import Binary
from pypto.backends.cpu.target import Target

MAX_BYTES = 1024 * 2**20
_SUFFIX = ".kernel"
_DIGEST_BYTES = 32
_SHARD_DIGITS = 2


@functools.cache
def compiler_version() -> bytes:
    """Changes with any edit of the package."""
    digest = hashlib.sha256(llvmlite.__version__.encode())
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.digest()


def key(description: str, target: Target) -> str:
    text = f"{target}\n{options()}\n{description}"
    return hashlib.sha256(compiler_version() + text.encode()).hexdigest()


def _path(name: str) -> Path:
    return _switches.cache_dir() / name[:_SHARD_DIGITS] / (name + _SUFFIX)


def _checksum(name: str, contents: bytes) -> bytes:
    return hashlib.sha256(name.encode() + contents).digest()


def _is_ours(status: os.stat_result) -> bool:
    """Entries are run as code, so one that another user could have written is never loaded."""
    return status.st_uid in (0, os.geteuid()) and not status.st_mode & 0o022


def _check_folders(entry: Path) -> None:
    for folder in entry.parent.parent, entry.parent:
        if not _is_ours(folder.stat()):
            text = f"compiled kernels are not cached, since another user can write to {folder}"
            warnings.warn(f"{text}; restrict it, or set PYPTO_CACHE_DIR", stacklevel=1)
            raise PermissionError(folder)


def load(name: str) -> Binary | None:
    try:
        _check_folders(_path(name))
        with _path(name).open("rb") as file:
            if not _is_ours(os.fstat(file.fileno())):
                return None
            checksum, contents = file.read(_DIGEST_BYTES), file.read()
    except OSError:
        return None
    if checksum != _checksum(name, contents):
        return None
    with contextlib.suppress(OSError):
        _path(name).touch()
    header, _, code = contents.partition(b"\n")
    fields, stream = json.loads(header), io.BytesIO(code)
    return Binary(**fields | {"objects": list(map(stream.read, fields["objects"]))})


def save(name: str, binary: Binary) -> None:
    header = vars(binary) | {"objects": list(map(len, binary.objects))}
    contents = b"".join([json.dumps(header).encode(), b"\n", *binary.objects])
    path = _path(name)
    with contextlib.suppress(OSError):
        for folder in path.parent.parent, path.parent:
            folder.mkdir(0o700, parents=True, exist_ok=True)
        _check_folders(path)
        handle, draft = tempfile.mkstemp(_SUFFIX, "draft-", path.parent)
        try:
            with os.fdopen(handle, "wb") as file:
                file.write(_checksum(name, contents) + contents)
            os.replace(draft, path)
        finally:
            Path(draft).unlink(missing_ok=True)
        _trim(path.parent)


def entries() -> list[Path]:
    """The files that are ours to delete, drafts included. The folder may hold others."""
    shard, name = "[0-9a-f]" * _SHARD_DIGITS, "[0-9a-f]" * 2 * _DIGEST_BYTES
    folder = _switches.cache_dir()
    return [path for stem in (name, "draft-*") for path in folder.glob(f"{shard}/{stem}{_SUFFIX}")]


def _trim(shard: Path) -> None:
    """Drops the least recently used entries. Shards keep this from reading the whole cache."""
    entries = [(entry.stat(), entry) for entry in shard.glob("*" + _SUFFIX)]
    room = MAX_BYTES // 16**_SHARD_DIGITS
    for status, entry in sorted(entries, key=lambda pair: -pair[0].st_mtime):
        room -= status.st_size
        if room < 0:
            entry.unlink(missing_ok=True)

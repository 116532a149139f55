"""What the subcommands print: colour, tables and quantities."""

import io
import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Literal, TextIO, TypeVar

from pypto import _switches

T = TypeVar("T")
Style = Literal["bold", "dim", "red", "green", "yellow", "cyan"]
_CODES = {"bold": 1, "dim": 2, "red": 31, "green": 32, "yellow": 33, "cyan": 36}
_PROGRESS_SECONDS = 5


class CommandError(Exception):
    """Ends the command with this message, no traceback, and the status 2."""


def paint(text: str, style: Style, stream: TextIO | None) -> str:
    """Coloured only if `stream` is a terminal."""
    if not (stream and stream.isatty() and _switches.colour()):
        return text
    return f"\x1b[{_CODES[style]}m{text}\x1b[0m"


def printable(text: str) -> str:
    """A user's text on one line, with no control characters."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def table(rows: Sequence[Sequence[str]], align: str) -> list[str]:
    """The lines of a table. `align` has a `<` or a `>` for each column."""
    widths = [max(map(len, column)) for column in zip(*rows)]
    return [
        "  ".join(f"{cell:{side}{width}}" for cell, side, width in zip(row, align, widths)).rstrip()
        for row in rows
    ]


def duration(seconds: float) -> str:
    for unit, scale in ("s", 1), ("ms", 1e-3):
        if seconds >= scale:
            return f"{seconds / scale:.2f} {unit}"
    return f"{seconds * 1e6:.2f} us"


class _Draft(io.StringIO):
    is_void = False


@contextmanager
def output(path: str | None, default: T) -> Iterator[TextIO | T]:
    """A bad path is refused before the work. An old file is replaced after it, unless `spare`d."""
    if path is None:
        yield default
        return
    file = Path(path).absolute()  # the program may change folder
    if file.is_dir() or not os.access(file if file.exists() else file.parent, os.W_OK):
        raise CommandError(f"cannot write {path!r}")
    yield (draft := _Draft())
    if draft.is_void and file.is_file():
        print(
            f"openpto: there is nothing to report, so {path!r} is left as it was", file=sys.stderr
        )
        return
    try:
        file.write_text(draft.getvalue(), encoding="utf-8")
    except OSError as error:
        raise CommandError(f"cannot write {path!r}: {error.strerror}") from None


def spare(out: TextIO | None) -> None:
    """Keeps the earlier report of an `output`, for a run that failed before any kernel."""
    if isinstance(out, _Draft):
        out.is_void = True


@contextmanager
def progress(describe: Callable[[], str]) -> Iterator[None]:
    """On a terminal, says now and then how far the work has got."""
    done, stream = threading.Event(), sys.stderr

    def tell() -> None:
        while not done.wait(_PROGRESS_SECONDS):
            print(paint(f"openpto: so far {describe()}", "dim", stream), file=stream)

    if stream.isatty():
        threading.Thread(target=tell, daemon=True).start()
    try:
        yield
    finally:
        done.set()


def counted(count: int, noun: str, plural: str = "s") -> str:
    return f"{count} {noun}{plural * (count != 1)}"


def size(count: float) -> str:
    for unit, scale in ("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10):
        if count >= scale:
            return f"{count / scale:.1f} {unit}"
    return f"{count:.0f} B"

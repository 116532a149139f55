"""Shows or clears the compiled kernels on disk. Clearing is safe while programs run."""

import argparse
import contextlib

from pypto import _switches
from pypto.runtime import disk_cache
from pypto.tools import terminal


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "action", nargs="?", choices=["show", "clear"], default="show", help="by default, show"
    )


def run(options: argparse.Namespace) -> int:
    count = total = 0
    for entry in disk_cache.entries():
        try:
            with contextlib.suppress(FileNotFoundError):
                size = entry.stat().st_size
                if options.action == "clear":
                    entry.unlink()
                count, total = count + 1, total + size
        except OSError as error:
            raise terminal.CommandError(f"cannot {options.action} the cache: {error}") from None
    rows = {
        "folder": str(_switches.cache_dir()),
        "removed" if options.action == "clear" else "entries": f"{count} ({terminal.size(total)})",
        "limit": terminal.size(disk_cache.MAX_BYTES),
    }
    print(*terminal.table(list(rows.items()), "<<"), sep="\n")
    return 0

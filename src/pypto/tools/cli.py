"""The `openpto` command.

Each subcommand is the module of its name in this package, imported only when it is chosen. The
module's docstring is its help, and it has `add_arguments(parser)` and `run(options) -> int`.
"""

import argparse
import importlib
import os
import sys
from collections.abc import Sequence

from pypto.tools import terminal

COMMANDS = {
    "demo": "run paged attention, checked and timed against PyTorch",
    "check": "run a program, and report the mistakes in its kernels",
    "profile": "run a program, and show the time of each kernel and of each line",
    "explain": "run a program, and show what the compiler made of each line",
    "info": "show versions, the processor and the settings in force",
    "export": "compile a kernel to an object file and a C header",
    "cache": "show or clear the compiled kernels on disk",
}


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(
        prog="openpto",
        description="Tools for PyPTO kernels.",
        epilog="`openpto COMMAND --help` says more about each.",
    )
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        command = commands.add_parser(
            name,
            help=summary,
            allow_abbrev=False,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        if words[:1] == [name]:
            module = importlib.import_module(f"{__package__}.{name}")
            command.description = module.__doc__
            command.set_defaults(run=module.run)
            module.add_arguments(command)
    options = parser.parse_args(words or ["--help"])
    options.owns_process = argv is None
    try:
        status: int = options.run(options)
        sys.stdout.flush()
    except terminal.CommandError as error:
        print(f"openpto: {terminal.paint('error', 'red', sys.stderr)}: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        # A reader such as `head` has gone, and Python would fail again as it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return status

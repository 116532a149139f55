"""Runs a user's script or module in this process, as `python` would."""

import argparse
import importlib.util
import multiprocessing.util
import os
import runpy
import sys
import threading
import traceback
from pathlib import Path

from pypto.tools.terminal import CommandError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-m",
        dest="module",
        nargs=argparse.REMAINDER,
        help="run a module with its arguments, in place of a script",
    )
    parser.add_argument(
        "script",
        nargs=argparse.REMAINDER,
        metavar="script.py [args]",
        help="the program; all that follows it is passed on to it",
    )
    parser.set_defaults(output=None, owns_process=False)


def run(options: argparse.Namespace) -> int:
    """The program's exit status. If it raises, its traceback is printed and the status is 1.

    `options.output` is the file for the tool's report, if there is one.
    """
    words = [*(options.module or ()), *options.script]
    words = words[1:] if words[:1] == ["--"] else words
    if not words:
        raise CommandError("name a script, or a module with -m")
    name, saved = words[0], (sys.argv, sys.path[:])
    sys.argv = words
    sys.path.insert(0, os.getcwd() if options.module else str(Path(name).resolve().parent))
    try:
        if not options.module and not os.path.exists(name):
            raise CommandError(f"there is no file {name!r}")
        if options.module and not _is_importable(name):
            raise CommandError(f"there is no module {name!r}")
        if options.output and _is_source(Path(options.output), name, bool(options.module)):
            raise CommandError(f"the report would replace the source file {options.output!r}")
        others = set(threading.enumerate())
        status = _status(name, bool(options.module))
        try:
            _wind_down() if options.owns_process else _join_all_but(others)
        except KeyboardInterrupt:
            return 130
        return status
    finally:
        sys.argv, sys.path[:] = saved


def _is_importable(module: str) -> bool:
    """Looks at the top package only, since importing it is part of the program."""
    top = module.partition(".")[0]
    return top in sys.modules or bool(top and importlib.util.find_spec(top))


def _is_source(file: Path, name: str, is_module: bool) -> bool:
    """Whether the file is the program under any name, or Python that the program may import."""
    places = [Path(name)]
    if is_module:
        stems = (os.path.join(folder, *name.split(".")) for folder in sys.path)
        places = [Path(stem + suffix) for stem in stems for suffix in ("", ".py")]
    places = [place / "__main__.py" if os.path.isdir(place) else place for place in places]
    return os.path.isfile(file) and (
        file.resolve().suffix == ".py" or any(map(file.samefile, filter(os.path.exists, places)))
    )


def _wind_down() -> None:
    """Waits for the threads and child processes that are no daemons, by Python's own steps.

    These also end idle executors, and release the threads that wait for the main one.
    """
    threading._shutdown()  # type: ignore[attr-defined]
    multiprocessing.util._exit_function()  # type: ignore[attr-defined]


def _join_all_but(others: set[threading.Thread]) -> None:
    """What can be done of `_wind_down` in a process that goes on afterwards."""

    def ends(thread: threading.Thread) -> bool:
        """An executor's threads wait for work until Python itself ends."""
        code = getattr(thread, "_target", None) or thread
        is_executor = str(getattr(code, "__module__", "")).startswith("concurrent.futures")
        return not (thread.daemon or is_executor or thread in others)

    while thread := next(filter(ends, threading.enumerate()), None):
        thread.join()


def _status(name: str, is_module: bool) -> int:
    try:
        if is_module:
            runpy.run_module(name, run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(name, run_name="__main__")
    except SystemExit as stop:
        if stop.code is None or isinstance(stop.code, int):
            return int(stop.code or 0)
        print(stop.code, file=sys.stderr)
        return 1
    except KeyboardInterrupt:  # what has been found so far is still worth a report
        return 130
    except Exception as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
            frames = frames.tb_next
        traceback.print_exception(type(error), error, frames)
        return 1
    return 0

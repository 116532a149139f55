"""Finds and loads workloads and examples, which are free-standing files and not in any package."""

import argparse
import importlib.util
import runpy
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace

WORKLOADS = Path(__file__).resolve().parents[1] / "workloads"
EXAMPLES = WORKLOADS.parents[1] / "examples"


def workloads(*words: str) -> dict[str, Path]:
    """The files that these words select, by name.

    A word is the name of a workload or of a set, `all`, or the path of a file or a folder.
    """
    known, paths = sorted(WORKLOADS.glob("*/*.py")), []
    for word in words:
        found = [path for path in known if word in ("all", path.stem, path.parent.name)]
        if not found:
            files = sorted(Path(word).glob("*.py")) or [Path(word)]
            found = [path for path in files if path.is_file() and "\ndef make(" in path.read_text()]
        if not found:
            sets = sorted({path.parent.name for path in known})
            names = ", ".join(["all", *sets, *(path.stem for path in known)])
            sys.exit(f"{word!r} is not a path to workloads, nor one of: {names}")
        paths += found
    return {path.stem: path for path in paths}


def add_workloads(parser: argparse.ArgumentParser, *default: str) -> None:
    """Lets a command select workloads. `args.names` is then meant for `workloads`."""
    text = f"workloads, sets of them, or paths (default: {' '.join(default)})"
    parser.add_argument("names", nargs="*", default=default, help=text)


def workload(name: str | Path) -> SimpleNamespace:
    """Runs a workload's file afresh, so that its kernels are new, and gives what it defines."""
    # This import brings in torch, which the benchmark of start-up must not have yet.
    from benchmarks.workloads import common

    sys.modules["common"] = common  # Workloads import it by this name, wherever they lie.
    (path,) = workloads(str(name)).values()
    return SimpleNamespace(**runpy.run_path(str(path)))


def example(name: str) -> ModuleType:
    """Imports `examples/NAME.py` under its bare name, by which other examples import it."""
    path = EXAMPLES / f"{name}.py"
    if path.stem not in sys.modules:
        spec = importlib.util.spec_from_file_location(path.stem, path)
        sys.modules[path.stem] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    return sys.modules[path.stem]

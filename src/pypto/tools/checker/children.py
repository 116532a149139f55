"""Extends a check to the processes that `multiprocessing` starts, such as the ranks of a group."""

from __future__ import annotations

import json
import multiprocessing.util
import os
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

from pypto.tools.checker.findings import Finding, Report

Watch = Callable[[Report], AbstractContextManager[None]]

_KEY = "openpto_check"


class _Heirloom:
    """Starts a check in each child that unpickles or inherits it."""

    def __init__(self, watch: Watch, folder: str) -> None:
        self._watch, self._folder, self._pid = watch, folder, os.getpid()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.start()

    def start(self) -> None:
        if self._pid != os.getpid():
            self._pid, watching = os.getpid(), self._watch(report := Report())
            watching.__enter__()
            # Unlike `atexit`, this also runs in a forked child. It keeps `watching` open.
            at_exit = threading._register_atexit  # type: ignore[attr-defined]
            at_exit(self._hand_in, report, self._pid, watching)

    def _hand_in(self, report: Report, pid: int, watching: object) -> None:
        if pid == os.getpid() and os.path.isdir(self._folder):  # or the check has ended
            draft = Path(self._folder, str(pid))
            draft.write_text(json.dumps([report.launches, list(map(vars, report.findings))]))
            draft.rename(draft.with_suffix(".json"))


def _settings() -> dict[str, Any]:
    """Each new `Process` gets a copy of these."""
    return multiprocessing.current_process()._config  # type: ignore[attr-defined,no-any-return]


@contextmanager
def included(report: Report, watch: Watch) -> Iterator[None]:
    """Children that start in the block are watched. Those that end in it add to the report."""
    outer = _settings().get(_KEY)
    with tempfile.TemporaryDirectory(prefix=_KEY) as folder:
        _settings()[_KEY] = _Heirloom(watch, folder)
        try:
            yield
        finally:
            _settings()[_KEY] = outer
            for file in sorted(Path(folder).glob("*.json")):
                launches, findings = json.loads(file.read_text())
                report.launches += launches
                for fields in findings:
                    found = Finding(**fields | {"notes": tuple(fields["notes"])})
                    report._found.setdefault((found.name, found.file, found.line), found)


def _after_fork(_: object) -> None:
    if heirloom := _settings().get(_KEY):
        heirloom.start()


multiprocessing.util.register_after_fork(_Heirloom, _after_fork)

"""What the checker has to say, and how it is collected and printed."""

from __future__ import annotations

import linecache
import re
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, TextIO

from pypto.error import Span
from pypto.ir.tile import Position
from pypto.tools import terminal
from pypto.tools.checker.sites import span_of
from pypto.tools.terminal import counted

Severity = Literal["error", "warning"]
Note = tuple[Position | None, str]

_SILENCER = re.compile(r"#\s*openpto:\s*ignore\[([^\]]*)\]")


@dataclass(frozen=True)
class Finding:
    """One mistake, at the line where it arises."""

    name: str
    severity: Severity
    file: str
    line: int
    message: str
    help: str
    notes: tuple[str, ...] = ()
    _excerpt: str = ""

    def as_json(self) -> dict[str, Any]:
        fields = {name: value for name, value in vars(self).items() if name[0] != "_"}
        return fields | {"notes": list(self.notes)}

    def render(self, stream: TextIO | None = None) -> str:
        """Coloured if `stream` is a terminal."""
        label = f"{self.severity}[{self.name}]"
        if stream:
            label = terminal.paint(label, "red" if self.severity == "error" else "yellow", stream)
        place, message = map(terminal.printable, (f"{self.file}:{self.line}", self.message))
        rest = [*self._excerpt.splitlines(), *(f"note: {note}" for note in self.notes)]
        rest = list(map(terminal.printable, [*rest, f"help: {self.help}"]))
        return "\n".join([f"{place}: {label}: {message}", *rest])

    __str__ = render


class Report:
    """The findings so far. Each name is reported once for a line."""

    def __init__(self, *, strict: bool = False) -> None:
        self.launches = 0
        self._strict = strict
        self._found: dict[tuple[str, str, int], Finding] = {}
        self._lock = threading.Lock()

    @property
    def findings(self) -> list[Finding]:
        """In the order of their lines."""
        return sorted(self._found.values(), key=lambda f: (f.file, f.line, f.name))

    @property
    def errors(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity == "error"]

    @property
    def failed(self) -> bool:
        """Whether there is an error or, under `strict`, any finding."""
        return bool(self._found if self._strict else self.errors)

    def __str__(self) -> str:
        return "\n\n".join([*map(str, self.findings), self._summary()])

    def _summary(self) -> str:
        errors = len(self.errors)
        counts = [counted(errors, "error"), counted(len(self._found) - errors, "warning")]
        return f"{', '.join(counts)} in {counted(self.launches, 'launch', 'es')}"

    def _has(self, name: str, severity: Severity, at: Position | None) -> bool:
        """Whether such a finding would say nothing new."""
        known = at and self._found.get((name, *at))
        return not at or bool(known and known.severity in ("error", severity))

    def _add(
        self,
        name: str,
        severity: Severity,
        at: Position | None,
        message: str,
        help: str,
        notes: Sequence[Note] = (),
    ) -> None:
        with self._lock:
            if at is None or self._has(name, severity, at) or _is_silenced(name, at):
                return
            texts = tuple(f"{p.file}:{p.line}: {text}" if p else text for p, text in notes)
            finding = Finding(name, severity, *at, message, help, texts, _excerpt(span_of(at)))
            self._found[name, at.file, at.line] = finding


class CheckError(AssertionError):
    """The kernels in a `with check()` block have errors. `report` holds them."""

    def __init__(self, report: Report) -> None:
        super().__init__(f"\n{report}")
        self.report = report


def _excerpt(span: Span) -> str:
    return span.excerpt().partition("\n")[2].replace("\t", " ")


def _is_silenced(name: str, at: Position) -> bool:
    """By a comment on the line, or by one that stands alone just above it."""
    above, line = (linecache.getline(at.file, n) for n in (at.line - 1, at.line))
    comments = _SILENCER.findall(line + above * above.lstrip().startswith("#"))
    return name in re.findall(r"[\w-]+", " ".join(comments))

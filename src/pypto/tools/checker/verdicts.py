"""Judges a kernel by one release, and says what the others make of a line where they differ.

The rules know no release: each problem lists those that it holds in. The choice comes last,
because a kernel's dialect is known only when its trace has finished.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from pypto.compat.dialect import Dialect
from pypto.compat.releases import ALL, Release, Releases
from pypto.ir.tile import Position
from pypto.tools.checker.findings import Note, Report, Severity

_LACKING = "not-in-release"
_VERDICTS: dict[Severity | None, str] = {
    None: "taken by {}",
    "warning": "taken with a warning by {}",
    "error": "refused by {}",
}


class Problem(NamedTuple):
    name: str
    message: str
    help: str
    severity: Severity = "error"
    releases: Releases = ALL
    notes: tuple[Note, ...] = ()


Placed = tuple[Position, Problem]


class Verdicts:
    """For one kernel. `asked` is the release that the user has named, if any."""

    def __init__(self, asked: Release | None, dialect: Dialect) -> None:
        self.release = asked or dialect.release or Release.HEAD
        self._asked, self._dialect = asked, dialect

    def tell(self, found: Iterable[Placed], kernel: Position, report: Report) -> None:
        lines: dict[Position, list[Problem]] = defaultdict(list)
        placed = dict.fromkeys([*found, *self._lacking(kernel)])
        for at, problem in placed:
            lines[at].append(problem)
        for at, problem in placed:
            if problem.releases.has(self.release) and (self._asked or problem.name != _LACKING):
                name, text, advice, severity, _, notes = self._compared(problem, lines[at])
                report._add(name, severity, at, text, advice, notes)

    def _lacking(self, kernel: Position) -> Iterator[Placed]:
        for (name, releases), at in self._dialect.evidence.items():
            text, advice = f"the kernel uses {name}, which is missing", f"it is in {releases}"
            for x in itertools.filterfalse(releases.has, Release):
                yield at or kernel, Problem(_LACKING, text, advice, releases=Releases(x, x))

    def _compared(self, problem: Problem, line: Sequence[Problem]) -> Problem:
        """The problem, with what sets its release apart, if anything does."""
        if problem.releases == ALL:
            return problem
        same = [x for x in line if (x.message, x.severity) == (problem.message, problem.severity)]
        holds = [release for release in Release if _worst(same, release)]
        if len(holds) == len(Release):
            return problem
        text = f"{problem.message} in release {self.release}"
        text += f" (as in {_listed(holds)})" * (len(holds) > 1)
        groups = {key: [x for x in Release if _worst(line, x) == key] for key in _VERDICTS}
        parts = (_VERDICTS[key].format(_listed(group)) for key, group in groups.items() if group)
        notes = *problem.notes, (None, f"this line is {'; '.join(parts)}"), *self._reason()
        is_guess = not (self._asked or self._dialect.release)
        severity: Severity = "warning" if is_guess else problem.severity
        return problem._replace(message=text, severity=severity, notes=notes)

    def _reason(self) -> Iterator[Note]:
        """Why this release is the judge, unless that goes without saying."""
        if self._asked:
            return
        if not self._dialect.release:
            yield None, "no single release has all that the kernel uses: name one with --release"
        elif self.release is not Release.HEAD:
            uses = self._dialect.evidence.items()
            causes = ((at, x.name) for x, at in uses if x.releases.nearest is self.release)
            for at, name in itertools.islice(causes, 1):
                yield at, f"the kernel is taken to be for {self.release}, as it uses {name}"


def _worst(problems: Iterable[Problem], release: Release) -> Severity | None:
    found = {problem.severity for problem in problems if problem.releases.has(release)}
    return "error" if "error" in found else next(iter(found), None)


def _listed(releases: Collection[Release]) -> str:
    runs = (list(run) for is_in, run in itertools.groupby(Release, releases.__contains__) if is_in)
    return " and ".join(str(Releases(run[0], run[-1])) for run in runs)

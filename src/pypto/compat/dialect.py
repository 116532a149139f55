"""The release whose meaning a kernel has.

A kernel means what it means in head, unless it uses something that head lacks. Then it means what
it means in the release nearest to head that has all it uses.

What a kernel uses is known only when it has been traced. So each line whose meaning depends on the
release gets the answer that fits the features so far, and the end of the trace checks the answers.
"""

from __future__ import annotations

import itertools
from typing import NamedTuple
from weakref import WeakKeyDictionary

from pypto.compat.releases import Feature, Release, Releases
from pypto.error import FeError, Span, warn
from pypto.ir.builder import user_position
from pypto.ir.tile import Position
from pypto.language import options, trace
from pypto.language.extensions import Extension

# The group of the settings that record which features have set the options in force.
EVIDENCE = "feature"
_AS_FOR_TORCH = Extension.TORCH_SPELLING, Extension.DYNAMIC_OPERAND


class Difference(NamedTuple):
    """A kind of line that has another meaning in `releases` than in head."""

    releases: Releases
    meaning: str  # what the line does there
    remedy: str  # a spelling that is the same in every release
    refusal: str = ""  # why the line is an error elsewhere, if it is


class Dialect:
    """What a kernel uses, and the answers that its lines have got."""

    def __init__(self, kernel: Position | None) -> None:
        self._features: dict[Feature, Position | None] = {}
        self._torchs: set[Feature] = set()  # those of them that torch has too
        self._extensions: list[list[trace.Use]] = []  # of each trace
        self.chosen: set[Difference] = set()  # departures that the kernel asks for by a keyword
        self._answers: dict[tuple[Difference, Position | None], bool] = {}
        # What another file has set for the whole process says nothing of this kernel.
        for (group, name), value in options.settings().items():
            is_global = options.scopes.stack[0].settings.get((group, name)) is value
            if group == EVIDENCE and (not is_global or _share_file(value[1], kernel)):
                self.note(*value)

    def note(self, feature: Feature, position: Position | None, is_torchs: bool = False) -> None:
        self._features.setdefault(feature, position)
        self._torchs.update([feature] * is_torchs)

    @property
    def evidence(self) -> dict[Feature, Position | None]:
        """Each feature that the kernel uses, with the first line that does.

        In a kernel that is written as for torch, torch's keywords are no sign of a release.
        """
        uses = itertools.chain(*self._extensions) if self._torchs else ()
        if not any(use.extension in _AS_FOR_TORCH for use in uses):
            return self._features
        return {x: at for x, at in self._features.items() if x not in self._torchs}

    def note_settings(self, settings: options.Settings) -> None:
        for (group, _), value in settings.items():
            if group == EVIDENCE:
                self.note(*value)

    def attach(self, now: trace.Trace) -> None:
        """Begins a trace of the kernel. What earlier ones have found stays known."""
        _dialects[now] = self
        self._answers.clear()
        self._extensions.append(now.extensions)
        now.final_checks.append(self._settle)

    # The release

    @property
    def release(self) -> Release | None:
        """The release nearest to head that has all that the kernel uses, if there is one."""
        nearest = (feature.releases.nearest for feature in self.evidence)
        fitting = (x for x in (Release.HEAD, *nearest) if self._has_all(x))
        return next(fitting, None)

    def _has_all(self, release: Release) -> bool:
        return all(feature.releases.has(release) for feature in self.evidence)

    def _extremes(self) -> list[Feature]:
        """The feature that ends first and the one that begins last, which no release may share."""
        return [
            min(self.evidence, key=lambda feature: feature.releases.last),
            max(self.evidence, key=lambda feature: feature.releases.first),
        ]

    def _use(self, feature: Feature) -> str:
        at = self.evidence[feature]
        return f"{feature.name} ({at.file}:{at.line})" if at else feature.name

    def __str__(self) -> str:
        if (release := self.release) is None:
            old, new = (f"{self._use(x)} is in {x.releases}" for x in self._extremes())
            return f"no single release: {old}, but {new}"
        if release is Release.HEAD:
            return str(release)
        cause = next(x for x in self.evidence if x.releases.nearest is release)
        return f"{release}, as it uses {self._use(cause)}"

    # Meanings

    def meanings(self, difference: Difference) -> set[bool]:
        """Whether such a line departs from head, in each release that the kernel may be for."""
        release = self.release
        candidates = [release] if release else [x.releases.nearest for x in self.evidence]
        return set(map(difference.releases.has, candidates))

    def departs(self, difference: Difference, position: Position | None = None) -> bool:
        """Whether the current line is to have the meaning that head does not give it."""
        if difference in self.chosen:
            return True
        answer = any(self.meanings(difference)) or bool(difference.refusal)
        return self._answers.setdefault((difference, position or user_position()), answer)

    @property
    def has_misled(self) -> bool:
        """Whether a later line has shown an answer to be wrong, so that tracing must start over."""
        return any(
            self.meanings(difference) == {not answer} and not difference.refusal
            for (difference, _), answer in self._answers.items()
        )

    def _settle(self) -> None:
        for (difference, position), answer in self._answers.items():
            if (meanings := self.meanings(difference)) != {answer}:
                text = self._doubt(difference)
                if difference.refusal and meanings == {False}:
                    text = difference.refusal
                error = FeError(ValueError(f"{text}\nhelp: {difference.remedy}"))
                raise error.at(Span(*position)) if position else error
        for (difference, position), answer in self._answers.items():
            if answer:
                text = f"{difference.meaning}, since the kernel is for PyPTO {self}"
                warn(f"{text}; for one meaning in every release, {difference.remedy}", position)
        trace.current().dialect = "" if self.release is Release.HEAD else str(self)

    def _doubt(self, difference: Difference) -> str:
        text = f"{difference.meaning} in PyPTO {difference.releases} only"
        if self.release is None:
            return f"{text}, and the kernel fits {self}"
        return f"{text}, and only a later line shows that the kernel is for {self}"


def _share_file(a: Position | None, b: Position | None) -> bool:
    return bool(a and b and a.file == b.file)


_dialects: WeakKeyDictionary[trace.Trace, Dialect] = WeakKeyDictionary()


def current() -> Dialect:
    """The dialect of the kernel that is being traced. It is final once the trace has finished."""
    if (now := trace.active()) is None:
        return Dialect(user_position())
    if now not in _dialects:
        Dialect(user_position()).attach(now)
    return _dialects[now]


def uses(feature: Feature, is_torchs: bool = False) -> None:
    """Notes that the current line uses a feature."""
    current().note(feature, user_position(), is_torchs)

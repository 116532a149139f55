"""`pypto.profile`: the time of each kernel and of each of its lines, as data and as text."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

from pypto.ir.tile import Position
from pypto.tools import terminal
from pypto.tools.performance import listing, probed, timeline
from pypto.tools.performance.probed import Cost, Probed
from pypto.tools.performance.session import Tool

_MOST_LINES = 40  # of a kernel: the slowest
_SOURCE_WIDTH = 64


@dataclass(frozen=True)
class ProfiledLine:
    """Totals over all calls. What no line explains has the `file` "" and the `line` 0."""

    file: str
    line: int
    source: str
    seconds: float
    bytes: int
    flops: int
    counted_in: tuple[tuple[str, int], ...]  # the other lines whose figures include its work


@dataclass(frozen=True)
class ProfiledKernel:
    """Totals over all calls of one compilation. `fastest` is the seconds of a single call."""

    name: str
    signature: str
    calls: int
    seconds: float
    fastest: float
    bytes: int
    flops: int
    lines: tuple[ProfiledLine, ...]


class profile(Tool):
    """Times the kernels that any thread launches in the block, line by line.

    The end of the block prints the report, unless `quiet`. The object has it too: `str()` gives the
    text, and `kernels` the figures. With `timeline`, it keeps spans for `save_timeline`.
    """

    _wants_probes = True

    def __init__(self, *, timeline: bool = False, quiet: bool = False) -> None:
        if not isinstance(timeline, bool):
            raise TypeError("timeline is True or False; give the file to save_timeline()")
        super().__init__(quiet)
        self._wants_timeline = timeline
        self._compiled: list[Probed] = []

    @property
    def kernels(self) -> list[ProfiledKernel]:
        """Those that have run, with the most time first."""
        # A kernel is compiled again for each block, and whenever another opens or ends meanwhile.
        same = defaultdict(list)
        for x in self._compiled[:]:
            same[x.function, x.pattern].append(x)
        return sorted(filter(None, map(_summed, same.values())), key=lambda x: -x.seconds)

    def save_timeline(self, path: str | os.PathLike[str]) -> None:
        """Writes what each thread did as a Chrome trace, which Perfetto opens."""
        if not self._wants_timeline:
            raise RuntimeError("no timeline was kept\nhelp: use pypto.profile(timeline=True)")
        Path(path).write_text(self._chrome_trace(), encoding="utf-8")

    def _probed(self, kernel: Probed) -> None:
        self._compiled.append(kernel)

    def _timelines(self) -> set[timeline.Timeline]:
        return {x.timeline for x in self._compiled[:] if x.timeline and self._wants_timeline}

    def _chrome_trace(self) -> str:
        return timeline.chrome_trace(self._timelines())

    def _text(self, stream: TextIO | None) -> str:
        lines = list(_report(self.kernels, stream))
        if any(x.is_full for x in self._timelines()):
            lines.append(f"\nThe timeline holds only the first {timeline.Timeline.CAPACITY} spans.")
        return "\n".join(lines)


def _summed(versions: Sequence[Probed]) -> ProfiledKernel | None:
    launches = [x for x in map(Probed.launches, versions) if x[1]]
    if not launches:
        return None
    function, decisions = versions[0].function, versions[0].decisions
    costs, lines = probed.by_line(versions), []
    for at in sorted({*costs, *decisions.guests()}):
        time, moved, flops = costs.get(at, Cost())
        if (hosts := tuple(sorted(decisions.hosts(at) & costs.keys()))) or at in costs:
            lines.append(ProfiledLine(*at, listing.text(at), time / 1e9, moved, flops, hosts))
    whole, (calls, times) = probed.total(costs.values()), zip(*launches)
    return ProfiledKernel(
        function.name,
        listing.signature(function),
        sum(calls),
        whole.nanoseconds / 1e9,
        min(times) / 1e9,
        whole.bytes,
        whole.flops,
        tuple(lines),
    )


def _report(kernels: Sequence[ProfiledKernel], stream: TextIO | None) -> Iterator[str]:
    if not kernels:
        yield "No kernel ran on the CPU back end."
        return
    rows = [["kernel", "calls", "total", "mean", "fastest", "GB/s", "GFLOP/s"]]
    for x in kernels:
        times = map(terminal.duration, (x.seconds, x.seconds / x.calls, x.fastest))
        rows.append([terminal.printable(x.name), str(x.calls), *times, *_rates(x)])
    yield from _table(rows, "<>>>>>>", stream)
    for x in kernels:
        yield "\n" + terminal.paint(x.signature, "bold", stream)
        yield from _table(_lines(x), "<>>>><", stream)


def _lines(kernel: ProfiledKernel) -> list[list[str]]:
    """In the order of the source, with times for one call."""
    own = [x for x in kernel.lines if x.seconds or not x.counted_in]
    slowest = sorted(own, key=lambda x: -x.seconds)[:_MOST_LINES]
    shown = {(x.file, x.line) for x in slowest if x.file or x.seconds > kernel.seconds / 200}
    rows = [["line", "time", "share", "GB/s", "GFLOP/s", ""]]
    for x in kernel.lines:
        if (at := Position(x.file, x.line)) in shown:
            share = f"{x.seconds / kernel.seconds:.0%}"
            figures = [terminal.duration(x.seconds / kernel.calls), share, *_rates(x)]
        elif shown.intersection(x.counted_in):
            hosts = listing.lines(map(Position._make, x.counted_in), at)
            figures = [f"in {hosts.partition(' ')[2]}", "", "", ""]
        else:
            continue
        source = listing.shortened(x.source, _SOURCE_WIDTH) if x.file else "(between the lines)"
        rows.append([listing.place(at), *figures, source])
    return rows


def _rates(x: ProfiledKernel | ProfiledLine) -> list[str]:
    return [f"{n / x.seconds / 1e9:.1f}" if n and x.seconds else "" for n in (x.bytes, x.flops)]


def _table(rows: list[list[str]], align: str, stream: TextIO | None) -> list[str]:
    heading, *rest = terminal.table(rows, align)
    return [terminal.paint(heading, "dim", stream), *rest]

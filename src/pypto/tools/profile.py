"""Runs a program, and shows the time of each kernel and of each of its lines.

GB/s counts the reads and writes of a kernel's arguments, and GFLOP/s its matmuls and its
floating-point operations, with `exp` and the like as one each.
"""

import argparse
from collections.abc import Iterator, Sequence

from pypto.tools import script, terminal
from pypto.tools.performance import listing
from pypto.tools.performance.profiler import Cost, Profile, Profiler
from pypto.tools.performance.timeline import Timeline

_MOST_LINES = 40  # of a kernel: the slowest
_SOURCE_WIDTH = 64


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-o", "--output", metavar="FILE", help="also write a timeline of each thread, for Perfetto"
    )
    script.add_arguments(parser)


def run(options: argparse.Namespace) -> int:
    with terminal.output(options.output, None) as out:
        timeline = Timeline() if out else None
        profiler = Profiler(timeline)
        with (
            profiler.installed(),
            terminal.progress(lambda: terminal.counted(len(profiler.profiles), "kernel")),
        ):
            status = script.run(options)
        if status and not profiler.profiles:
            terminal.spare(out)
        print(*_report(profiler.profiles), sep="\n")
        if timeline and out:
            timeline.write(profiler.names, out)
            if timeline.dropped:
                print(f"\nThe timeline holds only the first {timeline.CAPACITY} spans.")
    return status


def _total(profile: Profile) -> Cost:
    return Cost(*map(sum, zip(*(vars(cost).values() for cost in profile.lines().values()))))


def _rates(cost: Cost) -> list[str]:
    return [
        f"{n / cost.nanoseconds:.1f}" if n and cost.nanoseconds else ""
        for n in (cost.bytes, cost.flops)
    ]


def _report(profiles: Sequence[Profile]) -> Iterator[str]:
    totals = {profile: _total(profile) for profile in profiles if profile.launches()[0]}
    if not totals:
        yield "No kernel ran on the CPU back end."
        return
    ranked = sorted(totals, key=lambda profile: -totals[profile].nanoseconds)
    rows = [["kernel", "calls", "total", "mean", "fastest", "GB/s", "GFLOP/s"]]
    for profile in ranked:
        (calls, fastest), total = profile.launches(), totals[profile]
        times = map(terminal.duration, (total.nanoseconds, total.nanoseconds / calls, fastest))
        rows.append([terminal.printable(profile.function.name), str(calls), *times, *_rates(total)])
    yield from _table(rows, "<>>>>>>")
    for profile in ranked:
        yield "\n" + terminal.paint(listing.signature(profile.function), "bold")
        yield from _table(_lines(profile, totals[profile].nanoseconds), "<>>>><")


def _lines(profile: Profile, whole: float) -> list[list[str]]:
    """In the order of the source, with times for one call."""
    costs, (calls, _) = profile.lines(), profile.launches()
    shown = set(sorted(costs, key=lambda line: -costs[line].nanoseconds)[:_MOST_LINES])
    shown = {line for line in shown if line.file or costs[line].nanoseconds > whole / 200}
    rows = [["line", "time", "share", "GB/s", "GFLOP/s", ""]]
    guests = {x for x in profile.decisions.guests() if profile.decisions.hosts(x) & shown}
    for line in sorted(shown | guests):
        source = listing.source(line, _SOURCE_WIDTH) if line.file else "(between the lines)"
        if line in shown:
            time = costs[line].nanoseconds
            figures = [terminal.duration(time / calls), f"{time / whole:.0%}", *_rates(costs[line])]
        else:
            hosts = listing.lines(profile.decisions.hosts(line), line)
            figures = [f"in {hosts.partition(' ')[2]}", "", "", ""]
        rows.append([listing.place(line), *figures, source])
    return rows


def _table(rows: list[list[str]], align: str) -> list[str]:
    heading, *rest = terminal.table(rows, align)
    return [terminal.paint(heading, "dim"), *rest]
